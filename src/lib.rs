//! The `keymount` command. See `docs/architecture.md` for the crates that it assembles.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

pub mod cli;
mod extract;
mod migrate;
mod repo;
