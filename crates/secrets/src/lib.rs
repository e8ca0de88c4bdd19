//! Executes Plans against Vault, and renews, reissues and revokes the resulting secrets.
//!
//! A [`SecretSet`] holds the secrets of one pod or ServiceAccount. It reads static secrets through
//! a session that all pods of one identity share, and issues all other secrets with its own tokens.
//! The [`SecretManager`] holds the client and the caches that all sets in a process share.
//!
//! Start reading at [`SecretSet::render_plan`]. It is a loop over two steps:
//!
//! 1. `render` turns responses into files, or returns the requests whose responses it needs. It
//!    performs no I/O.
//! 2. `fetch` sends those requests to Vault. It does not modify the set.
//!
//! [`SecretSet::refresh_due_secrets`] then keeps the responses current, and the [`Revoker`] revokes
//! each token that is no longer referenced.
//!
//! The serialized names in this crate are node state format 1. They must not change, because both
//! an upgraded and a rolled-back node read the records.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

mod cached_secret;
mod client;
mod content_error;
mod error;
mod fetch;
mod identity;
mod lease;
mod lease_state;
mod manager;
mod notifier;
mod refresh_strategy;
mod render;
mod retry_state;
mod revoker;
mod schedule;
mod secret_set;
mod session;
mod state_store;
#[cfg(test)]
mod test_support;
mod token;

pub use error::{Error, ErrorKind};
pub use identity::{TokenRequester, VaultIdentity};
pub use manager::SecretManager;
pub use notifier::RenewalNotifier;
pub use render::{RenderFailure, RenderResult};
pub use revoker::Revoker;
pub use secret_set::{
    LeaseDisposal, RefreshMode, RenderRequest, SecretHealth, SecretSet, Staleness, StatelessMode,
};
pub use state_store::{LoadError, StateStore};
pub use token::RecoveredTokens;
