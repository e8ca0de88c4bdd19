//! Argo CD's cluster Secrets, which hold the address and credentials of a destination.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1::Secret;
use keymount_api::application::IN_CLUSTER_SERVER;
use keymount_common::text::parse_bool;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;

use super::Cluster;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A Secret in Argo CD's format that describes a cluster.
#[derive(Clone, Copy)]
pub struct ClusterSecret<'a>(pub &'a Secret);

/// A cluster Secret that cannot be used. The message never quotes a credential.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the cluster Secret {name}: {reason}")]
pub struct ClusterSecretError {
    name: String,
    reason: ConnectionConfigError,
}

#[derive(Clone, Debug, thiserror::Error)]
enum ConnectionConfigError {
    #[error("its key config is not the JSON that Argo CD writes")]
    MalformedJson,
    #[error("config.{0} is not supported; use a token or a client certificate")]
    UnsupportedField(String),
    #[error("its server is not an https URL")]
    InvalidServerUrl,
    #[error("its caData is not PEM in base64")]
    InvalidCaData,
    #[error("its token, certificate or key is malformed")]
    InvalidCredentials,
}

/// The JSON under the Secret's key `config`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConnectionConfig {
    bearer_token: String,
    tls_client_config: TlsClientConfig,
    #[serde(flatten)]
    other_fields: serde_json::Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TlsClientConfig {
    insecure: bool,
    server_name: Option<String>,
    ca_data: Option<String>,
    cert_data: Option<String>,
    key_data: Option<String>,
}

impl<'a> ClusterSecret<'a> {
    /// Returns the trimmed value of `key`, or an empty string if it is absent or not UTF-8.
    pub fn get_value(&self, key: &str) -> &'a str {
        let value = self.0.data.as_ref().and_then(|data| data.get(key));
        value
            .and_then(|value| str::from_utf8(&value.0).ok())
            .unwrap_or_default()
            .trim()
    }

    /// Returns the URL of the API server, without a trailing slash.
    pub fn server(&self) -> &str {
        self.get_value("server").trim_end_matches('/')
    }

    /// Creates the cluster that the Secret describes. If it only names or restricts the local cluster,
    /// the result shares the connection of `local_cluster`.
    pub fn connect(&self, local_cluster: &Cluster) -> Result<Cluster, ClusterSecretError> {
        let kube_client = if self.server() == IN_CLUSTER_SERVER {
            local_cluster.kube_client.clone()
        } else {
            self.build_client().map_err(|reason| ClusterSecretError {
                name: self.0.name_any(),
                reason,
            })?
        };
        let namespaces = self
            .get_value("namespaces")
            .split(',')
            .map(str::trim)
            .filter(|namespace| !namespace.is_empty());
        Ok(Cluster {
            server: self.server().into(),
            name: self.get_value("name").into(),
            namespaces: namespaces.map(String::from).collect(),
            allows_cluster_resources: parse_bool(self.get_value("clusterResources")) == Some(true),
            ..Cluster::local(kube_client)
        })
    }

    fn build_client(&self) -> Result<kube::Client, ConnectionConfigError> {
        // The parser's error is dropped, because it could quote the token.
        let connection: ConnectionConfig = serde_json::from_str(self.get_value("config"))
            .map_err(|_| ConnectionConfigError::MalformedJson)?;
        for (name, value) in &connection.other_fields {
            let is_unset = value.is_null() || *value == "" || *value == false;
            if !is_unset && name != "disableCompression" {
                return Err(ConnectionConfigError::UnsupportedField(name.clone()));
            }
        }
        let server = self.server();
        if !server.starts_with("https://") || server.contains('@') {
            return Err(ConnectionConfigError::InvalidServerUrl);
        }
        let url = server
            .parse()
            .map_err(|_| ConnectionConfigError::InvalidServerUrl)?;

        let tls = connection.tls_client_config;
        let token = connection.bearer_token.trim().to_owned();
        let mut config = kube::Config::new(url);
        if let Some(ca_data) = discard_empty_string(tls.ca_data) {
            config.root_cert = Some(decode_certificates(&ca_data)?);
        }
        config.accept_invalid_certs = tls.insecure;
        config.tls_server_name = discard_empty_string(tls.server_name);
        config.auth_info.token = discard_empty_string(Some(token)).map(Into::into);
        config.auth_info.client_certificate_data = discard_empty_string(tls.cert_data);
        config.auth_info.client_key_data = discard_empty_string(tls.key_data).map(Into::into);
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config
            .try_into()
            .map_err(|_| ConnectionConfigError::InvalidCredentials)
    }
}

fn discard_empty_string(value: Option<String>) -> Option<String> {
    value.filter(|value| !value.is_empty())
}

/// Decodes base64-encoded PEM into DER certificates.
fn decode_certificates(ca_data: &str) -> Result<Vec<Vec<u8>>, ConnectionConfigError> {
    let bundle = BASE64_STANDARD
        .decode(ca_data)
        .map_err(|_| ConnectionConfigError::InvalidCaData)?;
    let certificates = pem::parse_many(bundle).map_err(|_| ConnectionConfigError::InvalidCaData)?;
    Ok(certificates
        .into_iter()
        .map(pem::Pem::into_contents)
        .collect())
}
