//! Parses and validates kubelet's publish and unpublish requests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use keymount_api::{CLASS_ATTRIBUTE, PodRef, is_valid_name};
use keymount_common::credential::Credential;
use keymount_plan::injected_volume::{self, InvalidVolume, VolumeKind};
use keymount_secrets::VaultIdentity;
use serde::{Deserialize, Serialize};

use crate::filesystem::TargetPath;
use crate::proto::csi::{NodePublishVolumeRequest, NodeUnpublishVolumeRequest};

/// The prefix of the volume context keys that kubelet adds.
const KUBELET_PREFIX: &str = "csi.storage.k8s.io/";
const TOKENS_KEY: &str = "csi.storage.k8s.io/serviceAccount.tokens";

/// Why a request from kubelet is invalid.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error("the request has no volume id")]
    MissingVolumeId,
    #[error(
        "the target {target:?} is not in a pod's directory below {}. If kubelet's directory is \
         elsewhere, set the chart value node.kubeletDir",
        pods_directory.display()
    )]
    InvalidTarget {
        target: String,
        pods_directory: PathBuf,
    },
    #[error("the target is in another pod's directory")]
    TargetOfOtherPod,
    #[error("the request has no mount capability")]
    MissingMountCapability,
    #[error("kubelet sent no {key}. The CSIDriver object needs podInfoOnMount: true")]
    MissingPodInfo { key: &'static str },
    #[error(transparent)]
    InvalidVolume(#[from] InvalidVolume),
    #[error("kubelet's service account tokens are not valid JSON")]
    InvalidTokens,
    #[error("fsGroup is not a group id")]
    InvalidFsGroup,
}

/// A validated `NodePublishVolume` request.
pub(crate) struct PublishRequest {
    pub target: TargetPath,
    pub pod: PodRef,
    pub identity: VaultIdentity,
    pub kind: VolumeKind,
    /// The name of the class. An injected volume has a synthetic name, which its pod status uses.
    pub class: String,
    /// The pod's own `volumeAttributes`, except the class.
    pub attributes: BTreeMap<String, String>,
    pub fs_group: Option<u32>,
    pub provider_data: ProviderRequestData,
}

/// A validated `NodeUnpublishVolume` request.
pub(crate) struct UnpublishRequest {
    pub target: TargetPath,
    pub pod_uid: String,
}

/// Everything that kubelet sent, in the form that provider plug-ins expect.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ProviderRequestData {
    /// The volume context, including the ServiceAccount tokens.
    #[serde(rename = "context")]
    pub context: BTreeMap<String, Credential>,
    /// The data of the volume's `nodePublishSecretRef`.
    #[serde(rename = "secrets")]
    pub secrets: BTreeMap<String, Credential>,
}

#[derive(Deserialize)]
struct ServiceAccountToken {
    token: Credential,
}

impl PublishRequest {
    pub(crate) fn parse(
        request: NodePublishVolumeRequest,
        pods_directory: &Path,
    ) -> Result<Self, RequestError> {
        let (target, target_pod_uid) =
            parse_target(&request.volume_id, &request.target_path, pods_directory)?;
        let Some(mount) = request
            .volume_capability
            .and_then(|capability| capability.mount)
        else {
            return Err(RequestError::MissingMountCapability);
        };
        // Kubelet sends the tokens in either map, depending on the CSIDriver object.
        let mut context = request.volume_context;
        let mut secrets = request.secrets;
        if let Some(tokens) = secrets.remove(TOKENS_KEY) {
            context.insert(TOKENS_KEY.into(), tokens);
        }

        let pod = PodRef {
            namespace: get_pod_info(&context, "pod.namespace")?,
            name: get_pod_info(&context, "pod.name")?,
            uid: get_pod_info(&context, "pod.uid")?,
        };
        if pod.uid != target_pod_uid {
            return Err(RequestError::TargetOfOtherPod);
        }
        let kind = injected_volume::parse_volume_kind(&context, request.readonly)?;
        let class = match kind {
            VolumeKind::Class => context
                .get(CLASS_ATTRIBUTE)
                .map_or_default(|class| class.trim())
                .to_owned(),
            VolumeKind::Injected => format!("injected.{}", target.volume_name()),
            VolumeKind::Wrapper => String::new(),
        };
        let jwts = parse_service_account_tokens(&context)?;
        let service_account = get_pod_info(&context, "serviceAccount.name")?;
        let attributes = context
            .iter()
            .filter(|(key, _)| !key.starts_with(KUBELET_PREFIX) && *key != CLASS_ATTRIBUTE)
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();

        Ok(Self {
            identity: VaultIdentity::from_pod(&pod, service_account, jwts),
            fs_group: parse_fs_group(&mount.volume_mount_group)?,
            provider_data: ProviderRequestData {
                context: into_credentials(context),
                secrets: into_credentials(secrets),
            },
            target,
            pod,
            kind,
            class,
            attributes,
        })
    }
}

impl UnpublishRequest {
    pub(crate) fn parse(
        request: &NodeUnpublishVolumeRequest,
        pods_directory: &Path,
    ) -> Result<Self, RequestError> {
        let (target, pod_uid) =
            parse_target(&request.volume_id, &request.target_path, pods_directory)?;
        Ok(Self { target, pod_uid })
    }
}

/// Returns the target, and the UID of the pod whose directory contains it.
fn parse_target(
    volume_id: &str,
    path: &str,
    pods_directory: &Path,
) -> Result<(TargetPath, String), RequestError> {
    if volume_id.is_empty() {
        return Err(RequestError::MissingVolumeId);
    }
    TargetPath::parse(path, pods_directory).ok_or_else(|| RequestError::InvalidTarget {
        target: path.to_owned(),
        pods_directory: pods_directory.to_owned(),
    })
}

fn get_pod_info(
    context: &BTreeMap<String, String>,
    key: &'static str,
) -> Result<String, RequestError> {
    match context.get(&format!("{KUBELET_PREFIX}{key}")) {
        Some(value) if is_valid_name(value) => Ok(value.clone()),
        _ => Err(RequestError::MissingPodInfo { key }),
    }
}

/// Returns the pod's tokens, keyed by audience.
fn parse_service_account_tokens(
    context: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, Credential>, RequestError> {
    let Some(json) = context.get(TOKENS_KEY) else {
        return Ok(BTreeMap::new());
    };
    let tokens: BTreeMap<String, ServiceAccountToken> =
        serde_json::from_str(json).map_err(|_| RequestError::InvalidTokens)?;
    Ok(tokens
        .into_iter()
        .map(|(audience, entry)| (audience, entry.token))
        .collect())
}

fn parse_fs_group(group: &str) -> Result<Option<u32>, RequestError> {
    if group.is_empty() {
        return Ok(None);
    }
    group
        .parse()
        .map(Some)
        .map_err(|_| RequestError::InvalidFsGroup)
}

fn into_credentials(values: BTreeMap<String, String>) -> BTreeMap<String, Credential> {
    values
        .into_iter()
        .map(|(key, value)| (key, value.as_str().into()))
        .collect()
}
