//! Utilities that the other keymount crates share: time, backoff, JSON, text and telemetry.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

pub mod backoff;
pub mod clock;
pub mod credential;
pub mod fetch;
pub mod json;
pub mod object;
pub mod server;
pub mod telemetry;
pub mod text;
pub mod weak_map;

/// Returns the provider for every TLS connection. The first call installs it as the process default.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is small and builds quickly"
)]
pub fn install_crypto_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    let provider = rustls::crypto::ring::default_provider();
    let _ = provider.clone().install_default();
    provider.into()
}
