//! Compares desired roles with those in Vault, and plans the writes. It does no I/O.

mod ownership_marker;
mod planner;
mod role_change;
mod rule_precedence;

pub(crate) use ownership_marker::OwnershipMarker;
pub use planner::ChangePlanner;
pub(crate) use role_change::WriteOperation;
pub use role_change::{ChangeAction, PathChange, RoleChange, ValueDiff};
