//! A client for Vault's HTTP API, with bounded responses and retries, and an address allowlist.
//!
//! - [`VaultClient`] is the transport. One instance serves every token of a node or controller.
//! - [`CliClient`] adds a user's own address and token, and the administrative operations.
//! - [`VaultRequest`] and [`VaultResponse`] carry the arbitrary paths that manifests name.
//!
//! Requests for fixed API paths are the typed endpoints of `vaultrs`, sent through [`VaultClient`].
//! The `endpoints` module explains why neither its HTTP client nor its response types are used.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

mod address;
mod admin;
mod auth;
mod cli_client;
mod client;
mod connection;
mod endpoints;
mod error;
mod kv;
mod mounts;
mod pool;
mod request;
mod response;
#[cfg(test)]
mod test_server;

pub use address::{
    AddressAllowlist, AddressPattern, InvalidAddress, InvalidAddressPattern, ServerAddress,
};
pub use admin::{AuthMount, SecretsEngine};
pub use auth::LoginResponse;
pub use cli_client::{CliClient, CliClientError, NotFoundExt, SettingError};
pub use client::VaultClient;
pub use connection::{InvalidServerName, PemSource, TlsConfig, VaultEndpoint, parse_server_name};
pub use error::VaultError;
pub use kv::KvSecret;
pub use mounts::{EngineMount, EngineType};
pub use request::{InvalidRequest, VaultRequest, normalize_path};
pub use response::{SerializedResponse, VaultResponse, parse_seconds};
