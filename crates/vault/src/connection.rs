//! The connection settings of a request. They are part of the node's stored state.

use std::path::PathBuf;
use std::time::Duration;

use keymount_common::credential::Credential;
use serde::{Deserialize, Serialize};
use url::Host;

use crate::ServerAddress;

/// A Vault server, and how to connect to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VaultEndpoint {
    /// The base URL of the server.
    #[serde(rename = "address")]
    pub address: ServerAddress,
    /// The value of the `X-Vault-Namespace` header.
    #[serde(rename = "namespace")]
    pub namespace: Option<String>,
    /// The TLS and proxy settings.
    #[serde(rename = "tls")]
    pub tls: TlsConfig,
    /// The timeout of one HTTP request, if it is not the default.
    #[serde(rename = "timeout")]
    pub timeout: Option<Duration>,
    /// How often a request is sent at most, if that is not the default.
    #[serde(rename = "attempts")]
    pub max_attempts: Option<u32>,
}

/// The settings that need a separate HTTP client: trust, client identity and proxy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TlsConfig {
    /// The trusted CA certificates. `None` selects the system's roots.
    #[serde(rename = "ca")]
    pub ca: Option<PemSource>,
    /// The client certificate and its key, in that order.
    #[serde(rename = "client")]
    pub client_identity: Option<(PemSource, PemSource)>,
    /// The name against which the server's certificate is verified, instead of the address's host.
    #[serde(rename = "server_name")]
    pub server_name: Option<String>,
    /// Whether any server certificate is accepted.
    #[serde(rename = "skip_verify")]
    pub skip_verify: bool,
    /// The HTTP proxy.
    #[serde(rename = "proxy")]
    pub proxy: Option<ServerAddress>,
}

/// The location of PEM-encoded certificates or keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PemSource {
    /// A file, or a directory of files, that the admin mounted.
    #[serde(rename = "File")]
    File(PathBuf),
    /// The PEM text itself, such as from a Secret of the pod.
    #[serde(rename = "Inline")]
    Inline(Credential),
}

/// A TLS server name that is not a DNS name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} must be a DNS name")]
pub struct InvalidServerName {
    name: String,
}

/// Normalizes a TLS server name.
///
/// An IP address is rejected, because the name replaces the URL's host and the client would connect
/// to it.
pub fn parse_server_name(text: &str) -> Result<String, InvalidServerName> {
    match Host::parse(text) {
        Ok(Host::Domain(name)) => Ok(name),
        _ => Err(InvalidServerName { name: text.into() }),
    }
}
