//! The `SecretProviderClassPodStatus` custom resource, in which a node reports on one volume.
//!
//! The node never restores its own state from it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use keymount_common::{clock, text};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::MAX_NAME_BYTES;
use crate::pod::PodRef;
use crate::resource::impl_resource;

const NODE_LABEL: &str = "internal.secrets-store.csi.k8s.io/node-name";
const MAX_LABEL_VALUE_BYTES: usize = 63;

// These are annotations because the installed CRD may be upstream's, which would prune additional
// status fields.
const EXPIRES_ANNOTATION: &str = "keymount.dev/expires";
const STALE_SINCE_ANNOTATION: &str = "keymount.dev/stale-since";
const ERROR_ANNOTATION: &str = "keymount.dev/problem";
const CHANGED_AT_ANNOTATION: &str = "keymount.dev/changed-at";
const REFRESHED_ANNOTATION: &str = "keymount.dev/refreshed";
const ROLLOUT_AT_ANNOTATION: &str = "keymount.dev/rollout-at";
const SECRETS_ANNOTATION: &str = "keymount.dev/secrets";
const LOGIN_ERROR_ANNOTATION: &str = "keymount.dev/login-problem";

/// Records that a pod mounts a SecretProviderClass, and the versions of its files.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PodStatus {
    /// Standard object metadata.
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// The state of the mount.
    #[serde(default)]
    pub status: MountStatus,
}

impl_resource!(
    PodStatus,
    "secrets-store.csi.x-k8s.io",
    "v1",
    "SecretProviderClassPodStatus",
    "secretproviderclasspodstatuses"
);

/// The state of one pod's mount of a SecretProviderClass.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MountStatus {
    /// The name of the pod.
    pub pod_name: String,
    /// The name of the SecretProviderClass.
    pub secret_provider_class_name: String,
    /// Whether the volume is mounted.
    pub mounted: bool,
    /// The path of the volume on the node.
    pub target_path: String,
    /// The versions of the volume's files.
    pub objects: Vec<ObjectVersion>,
}

/// The version of one file in a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ObjectVersion {
    /// The name of the file, or the provider's ID of the object.
    pub id: String,
    /// An opaque version of the object.
    pub version: String,
}

/// The content of a [`PodStatus`], with its annotations as fields.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VolumeReport {
    /// The pod that mounts the volume.
    pub pod: PodRef,
    /// The name of the SecretProviderClass.
    pub class: String,
    /// The names of the Secrets in the class's `secretObjects`.
    pub secret_names: Vec<String>,
    /// The path of the volume on the node.
    pub target_path: String,
    /// The versions of the volume's files.
    pub objects: Vec<ObjectVersion>,
    /// The freshness of the volume's secrets.
    pub status: VolumeStatus,
}

/// The freshness of a volume's secrets.
///
/// Timestamps are RFC 3339 strings, so that a report is unchanged by a round trip through the API.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VolumeStatus {
    /// When the first credential reaches its max TTL, if that is known.
    pub expires_at: Option<String>,
    /// When refreshes started to fail.
    pub stale_since: Option<String>,
    /// The error of the last refresh.
    pub error: Option<String>,
    /// When the files last changed while the pod was running.
    pub changed_at: Option<String>,
    /// When the pod must be replaced, because a credential in its environment is about to expire.
    pub rollout_at: Option<String>,
    /// The last handled `keymount.dev/refresh` values of the class and the status, comma-separated.
    pub handled_refresh_requests: Option<String>,
    /// Why a new pod could not have logged in at the time of that refresh.
    pub login_error: Option<String>,
}

/// The result of a requested refresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefreshResult<'a> {
    /// The secrets were refreshed, and a new pod could log in.
    Succeeded,
    /// The refresh or the login failed with this message.
    Failed(&'a str),
}

impl VolumeStatus {
    /// Returns `rollout_at` as a time, or `None` if it is absent or malformed.
    pub fn parse_rollout_time(&self) -> Option<SystemTime> {
        self.rollout_at.as_deref().and_then(clock::parse_rfc3339)
    }

    /// Returns the result of the refresh `request_id`, or `None` if the node has not handled it.
    pub fn get_refresh_result(&self, request_id: &str) -> Option<RefreshResult<'_>> {
        let handled_requests = self.handled_refresh_requests.as_deref()?;
        if !handled_requests
            .split(',')
            .any(|handled| handled == request_id)
        {
            return None;
        }
        Some(
            match self.error.as_deref().or(self.login_error.as_deref()) {
                Some(message) => RefreshResult::Failed(message),
                None => RefreshResult::Succeeded,
            },
        )
    }
}

impl PodStatus {
    /// Returns the name of the status object for `pod` and the SecretProviderClass `class`.
    pub fn format_name(pod: &PodRef, class: &str) -> String {
        text::shorten_name(
            &format!("{}-{}-{class}", pod.name, pod.namespace),
            MAX_NAME_BYTES,
        )
    }

    /// Returns a label selector for the status objects of the node `node_name`.
    pub fn format_node_selector(node_name: &str) -> String {
        format!(
            "{NODE_LABEL}={}",
            text::shorten_name(node_name, MAX_LABEL_VALUE_BYTES)
        )
    }

    /// Decodes the status and the annotations.
    pub fn to_report(&self) -> VolumeReport {
        let get_annotation = |key| self.annotations().get(key).cloned();
        VolumeReport {
            pod: PodRef {
                namespace: self.namespace().unwrap_or_default(),
                name: self.status.pod_name.clone(),
                uid: self
                    .owner_references()
                    .last()
                    .map_or_default(|owner| owner.uid.clone()),
            },
            class: self.status.secret_provider_class_name.clone(),
            secret_names: get_annotation(SECRETS_ANNOTATION)
                .map_or_default(|names| names.split(',').map(str::to_owned).collect()),
            target_path: self.status.target_path.clone(),
            objects: self.status.objects.clone(),
            status: VolumeStatus {
                expires_at: get_annotation(EXPIRES_ANNOTATION),
                stale_since: get_annotation(STALE_SINCE_ANNOTATION),
                error: get_annotation(ERROR_ANNOTATION),
                changed_at: get_annotation(CHANGED_AT_ANNOTATION),
                rollout_at: get_annotation(ROLLOUT_AT_ANNOTATION),
                handled_refresh_requests: get_annotation(REFRESHED_ANNOTATION),
                login_error: get_annotation(LOGIN_ERROR_ANNOTATION),
            },
        }
    }
}

impl VolumeReport {
    /// Encodes the report as the object that the node `node_name` writes.
    pub fn into_status(self, node_name: &str) -> PodStatus {
        let mut annotations = BTreeMap::new();
        if !self.secret_names.is_empty() {
            annotations.insert(SECRETS_ANNOTATION.to_owned(), self.secret_names.join(","));
        }
        for (key, value) in [
            (EXPIRES_ANNOTATION, self.status.expires_at),
            (STALE_SINCE_ANNOTATION, self.status.stale_since),
            (ERROR_ANNOTATION, self.status.error),
            (CHANGED_AT_ANNOTATION, self.status.changed_at),
            (ROLLOUT_AT_ANNOTATION, self.status.rollout_at),
            (REFRESHED_ANNOTATION, self.status.handled_refresh_requests),
            (LOGIN_ERROR_ANNOTATION, self.status.login_error),
        ] {
            if let Some(value) = value {
                annotations.insert(key.to_owned(), value);
            }
        }
        let node_label = text::shorten_name(node_name, MAX_LABEL_VALUE_BYTES);
        PodStatus {
            metadata: ObjectMeta {
                name: Some(PodStatus::format_name(&self.pod, &self.class)),
                namespace: Some(self.pod.namespace.clone()),
                labels: Some(BTreeMap::from([(NODE_LABEL.to_owned(), node_label)])),
                annotations: Some(annotations),
                owner_references: Some(vec![self.pod.to_owner_reference()]),
                ..Default::default()
            },
            status: MountStatus {
                pod_name: self.pod.name,
                secret_provider_class_name: self.class,
                mounted: true,
                target_path: self.target_path,
                objects: self.objects,
            },
        }
    }
}
