//! Calls other providers over the Secrets Store CSI Driver's gRPC protocol.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keymount_common::text;
use keymount_plan::{FileName, InvalidFileName, SecretFile};
use serde::{Deserialize, Serialize};

use crate::filesystem::TargetPath;
use crate::proto;
use crate::proto::provider::csi_driver_provider_client::CsiDriverProviderClient;
use crate::proto::provider::{MountRequest, MountResponse, ObjectVersion};
use crate::request::ProviderRequestData;

/// This is shorter than kubelet's timeout of two minutes for a publish.
const MOUNT_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_NAME_BYTES: usize = 30;
const MAX_MESSAGE_BYTES: usize = 800;
const MAX_ERROR_CODE_BYTES: usize = 64;
const DEFAULT_FILE_MODE: u32 = 0o644;

/// Why a provider plug-in has returned no files.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ProviderError {
    #[error(
        "it has no socket on this node in {directories:?}. Use provider: vault, install the \
         provider, or add its directory to the chart value node.providerDirs"
    )]
    NotInstalled { directories: Vec<PathBuf> },
    #[error("cannot connect: {}", text::format_root_cause(.0))]
    Connect(tonic::transport::Error),
    #[error("{}", text::truncate_bytes(.0.message(), MAX_MESSAGE_BYTES))]
    Rpc(Box<tonic::Status>),
    #[error("it did not respond in time")]
    TimedOut,
    #[error(
        "it failed with the code {:?}",
        text::truncate_bytes(code, MAX_ERROR_CODE_BYTES)
    )]
    ErrorCode { code: String },
    #[error("it returned no objects")]
    NoObjects,
    #[error(transparent)]
    InvalidFileName(#[from] InvalidFileName),
    #[error("it returned {name:?} twice")]
    DuplicateFileName { name: String },
}

/// The provider that a class names, with the parameters to pass to it.
#[derive(Serialize, Deserialize)]
pub(crate) struct ProviderPlugin {
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "parameters")]
    pub parameters: BTreeMap<String, String>,
    #[serde(rename = "refresh")]
    pub refresh_interval: Duration,
}

/// A validated response to a `Mount` call.
pub(crate) struct ProviderResponse {
    /// Empty if the provider has written to the target itself.
    pub files: Vec<SecretFile>,
    /// The version of each object, keyed by object ID.
    pub versions: BTreeMap<String, String>,
}

impl ProviderPlugin {
    /// Returns the provider's socket in the first of `directories` that has it.
    pub(crate) fn find_socket(&self, directories: &[PathBuf]) -> Option<PathBuf> {
        if !is_valid_provider_name(&self.name) {
            return None;
        }
        let file_name = format!("{}.sock", self.name);
        directories
            .iter()
            .map(|directory| directory.join(&file_name))
            .find(|path| path.exists())
    }

    /// Calls the provider's `Mount` method for the volume at `target`.
    pub(crate) async fn call_mount(
        &self,
        socket_directories: &[PathBuf],
        target: &TargetPath,
        data: &ProviderRequestData,
        current_versions: &BTreeMap<String, String>,
    ) -> Result<ProviderResponse, ProviderError> {
        let Some(socket) = self.find_socket(socket_directories) else {
            return Err(ProviderError::NotInstalled {
                directories: socket_directories.to_vec(),
            });
        };
        let request = self.build_request(target, data, current_versions);
        match tokio::time::timeout(MOUNT_TIMEOUT, send_request(&socket, request)).await {
            Ok(response) => parse_response(response?),
            Err(_) => Err(ProviderError::TimedOut),
        }
    }

    fn build_request(
        &self,
        target: &TargetPath,
        data: &ProviderRequestData,
        current_versions: &BTreeMap<String, String>,
    ) -> MountRequest {
        let mut attributes: BTreeMap<_, _> = self
            .parameters
            .iter()
            .map(|(name, value)| (name, value.as_str()))
            .collect();
        attributes.extend(
            data.context
                .iter()
                .map(|(name, value)| (name, value.expose_secret())),
        );
        MountRequest {
            attributes: serde_json::json!(attributes).to_string(),
            secrets: serde_json::json!(data.secrets).to_string(),
            target_path: target.path().display().to_string(),
            permission: DEFAULT_FILE_MODE.to_string(),
            current_object_version: current_versions
                .iter()
                .map(|(id, version)| ObjectVersion {
                    id: id.clone(),
                    version: version.clone(),
                })
                .collect(),
        }
    }
}

/// Whether `name` is safe to use in a socket path.
fn is_valid_provider_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

async fn send_request(
    socket: &Path,
    request: MountRequest,
) -> Result<MountResponse, ProviderError> {
    let channel = proto::connect_unix_socket(socket)
        .await
        .map_err(ProviderError::Connect)?;
    let mut client = CsiDriverProviderClient::new(channel)
        .max_decoding_message_size(SecretFile::MAX_TOTAL_BYTES);
    match client.mount(request).await {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(ProviderError::Rpc(Box::new(status))),
    }
}

fn parse_response(response: MountResponse) -> Result<ProviderResponse, ProviderError> {
    if let Some(error) = response.error
        && !error.code.is_empty()
    {
        return Err(ProviderError::ErrorCode { code: error.code });
    }
    if response.object_version.is_empty() {
        return Err(ProviderError::NoObjects);
    }
    let mut files = Vec::with_capacity(response.files.len());
    for file in response.files {
        let mode = file.mode.cast_unsigned() & 0o777;
        files.push(SecretFile::new(
            FileName::try_from(file.path)?,
            mode,
            file.contents,
        ));
    }
    if let Some(name) = FileName::find_conflict(files.iter().map(|file| &file.name)) {
        return Err(ProviderError::DuplicateFileName {
            name: name.to_owned(),
        });
    }
    let versions = response
        .object_version
        .into_iter()
        .map(|object| (object.id, object.version))
        .collect();
    Ok(ProviderResponse { files, versions })
}
