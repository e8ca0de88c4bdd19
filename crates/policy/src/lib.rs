//! Derives, applies and audits Vault policies, and explains why a pod can or cannot read its
//! secrets.
//!
//! - [`requirements`] finds the roles and paths that workloads use.
//! - [`desired_state`] turns them into least-privilege roles and policies, which [`output`]
//!   formats.
//! - [`snapshot`] reads the roles and policies that Vault has. [`acl`] evaluates them as Vault
//!   does.
//! - [`diff`] compares the two, and [`apply`] writes the changes.
//! - [`audit`], [`path_access`], [`path_allowlist`] and [`explain`] only report.
//!
//! See `docs/how-to/policies.md` for the commands.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

pub mod acl;
pub mod apply;
pub mod audit;
mod concurrency;
pub mod desired_state;
pub mod diff;
pub mod explain;
pub mod finding;
mod ids;
pub mod live_state;
pub mod mount_table;
pub mod output;
pub mod path_access;
pub mod path_allowlist;
pub mod requirements;
pub mod role_usage;
pub mod snapshot;
