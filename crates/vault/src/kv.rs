//! Reads and check-and-set writes of KV secrets, for both engine versions.

use std::collections::BTreeMap;

use keymount_common::json::Json;
use vaultrs::api::{kv1, kv2};

use crate::{
    CliClient, CliClientError, EngineMount, EngineType, VaultError, VaultRequest, VaultResponse,
};

/// The contents of a KV secret.
#[derive(Default)]
pub struct KvSecret {
    /// The values by key.
    pub data: BTreeMap<String, Json>,
    /// The current KV v2 version, for check-and-set. It is 0 if the secret never existed, and on KV
    /// v1.
    pub version: u64,
}

impl CliClient {
    /// Reads the secret at `path`, which includes the mount. An absent or deleted secret has no
    /// data.
    pub async fn read_kv_secret(
        &self,
        mount: &EngineMount,
        path: &str,
    ) -> Result<KvSecret, CliClientError> {
        let read_path = mount.resolve_read_path(path);
        let relative_path = mount.strip_prefix(&read_path);
        let error = match self.send_kv_read(mount, relative_path).await {
            Ok(response) => return Ok(parse_secret(&response, mount.engine)),
            Err(error) => error,
        };
        match error.vault_error() {
            // A deleted version still counts for check-and-set.
            Some(cause) if cause.is_deleted_version() => {
                let name = relative_path.get("data/".len()..).unwrap_or_default();
                let version = self.read_current_version(mount, name).await?;
                Ok(KvSecret {
                    data: BTreeMap::new(),
                    version,
                })
            }
            Some(VaultError::NotFound(_)) => Ok(KvSecret::default()),
            _ => Err(error),
        }
    }

    /// Replaces the secret at `path`. On KV v2 this fails with status 400 unless `secret.version`
    /// is current.
    ///
    /// The error has no message from Vault, because that may echo the values.
    pub async fn write_kv_secret(
        &self,
        mount: &EngineMount,
        path: &str,
        secret: KvSecret,
    ) -> Result<(), CliClientError> {
        let mut body = Json::Object(secret.data);
        if mount.engine == EngineType::Kv2 {
            let options = Json::from([("cas", Json::Number(secret.version.to_string()))]);
            body = Json::from([("data", body), ("options", options)]);
        }
        let write_path = mount
            .rewrite_request(&VaultRequest::from_exact_path("POST", path, None))
            .path;
        // The KV v1 request sends its body verbatim, so it serves both versions. The KV v2 request
        // takes a `serde_json::Value`, which would alter existing numbers such as `1.10`.
        let request = kv1::requests::SetSecretRequest {
            mount: mount.name().into(),
            path: mount.strip_prefix(&write_path).into(),
            data: body.encode().into_bytes(),
        };
        self.send_endpoint(request)
            .await
            .map_err(CliClientError::redact_message)?;
        Ok(())
    }

    async fn send_kv_read(
        &self,
        mount: &EngineMount,
        relative_path: &str,
    ) -> Result<VaultResponse, CliClientError> {
        match (mount.engine, relative_path.strip_prefix("data/")) {
            (EngineType::Kv2, Some(name)) => {
                let request = kv2::requests::ReadSecretRequest {
                    mount: mount.name().into(),
                    path: name.into(),
                    version: None,
                };
                self.send_endpoint(request).await
            }
            _ => {
                let request = kv1::requests::GetSecretRequest {
                    mount: mount.name().into(),
                    path: relative_path.into(),
                };
                self.send_endpoint(request).await
            }
        }
    }

    async fn read_current_version(
        &self,
        mount: &EngineMount,
        name: &str,
    ) -> Result<u64, CliClientError> {
        let request = kv2::requests::ReadSecretMetadataRequest {
            mount: mount.name().into(),
            path: name.into(),
        };
        let metadata = self.send_endpoint(request).await?;
        Ok(metadata.data().get("current_version").as_u64().unwrap_or(0))
    }
}

fn parse_secret(response: &VaultResponse, engine: EngineType) -> KvSecret {
    let data = match engine {
        EngineType::Kv2 => response.data().get("data"),
        _ => response.data(),
    };
    KvSecret {
        data: data.as_object().cloned().unwrap_or_default(),
        version: response.kv_version().unwrap_or(0),
    }
}
