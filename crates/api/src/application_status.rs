//! The status of an `Application`.
//!
//! The status contains the inventory, so every later version must be able to read it. Doc comments
//! become descriptions in the CRD. Enum variants have none, because schemars would turn a
//! documented variant into a `oneOf` alternative, which a structural schema does not allow.

use std::fmt;

use keymount_common::text;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::source::is_default;

/// The limit on the combined size of the messages of an Application's resources.
const MAX_TOTAL_MESSAGE_BYTES: usize = 128 << 10;
/// The maximum number of resources of an Application, whose status must fit etcd's 1.5 MiB limit.
pub const MAX_RESOURCES: usize = 5000;
/// The maximum number of resources of a synced directory, whose status must fit a 1 MiB ConfigMap.
pub const MAX_DIRECTORY_RESOURCES: usize = 3000;

const COMMIT_SHA_LENGTH: usize = 40;
const SHORT_COMMIT_SHA_LENGTH: usize = 8;

/// The observed state of an Application.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ApplicationStatus {
    /// The generation of the Application that this status describes.
    pub observed_generation: i64,
    /// Whether the live state matches the desired state.
    pub sync: SyncComparison,
    /// The aggregate health of the resources.
    pub health: HealthAssessment,
    /// The Ready, Synced and Healthy conditions, and one for each current error or warning.
    pub conditions: Vec<ApplicationCondition>,
    /// The inventory: the resources that the Application declares or still owns.
    pub resources: Vec<ResourceStatus>,
    /// The running or most recent sync.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation_state: Option<OperationState>,
    /// The most recently deployed revisions.
    pub history: Vec<RevisionHistoryEntry>,
    /// The cluster that contains `resources`.
    pub server: String,
    /// A digest of the render inputs of the last complete sync.
    pub inputs: String,
    /// The first findings of the guard in the newest render, with errors before warnings.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<GuardFinding>,
}

/// The location of a sensitive value in a manifest. It never contains the value.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
pub struct GuardFinding {
    /// An error blocks the sync, and a warning does not.
    pub severity: Severity,
    /// The kind of the resource.
    pub kind: String,
    /// The namespace of the resource.
    pub namespace: String,
    /// The name of the resource.
    pub name: String,
    /// The ConfigMap key, variable name or field that contains the value.
    pub key: String,
    /// Why the value is sensitive, and how to fix the manifest.
    pub message: String,
}

/// Whether a finding is an error or a warning.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "documented variants would change the schema")]
pub enum Severity {
    #[default]
    Error,
    Warning,
}

/// The result of comparing the live state with the desired state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SyncComparison {
    /// Whether the live state matches the desired state.
    pub status: SyncStatus,
    /// The revisions that were compared.
    #[serde(flatten)]
    pub revisions: SourceRevisions,
}

/// The resolved revision of each source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SourceRevisions {
    /// The commit or chart version of the first source.
    pub revision: String,
    /// The revisions of all sources, if there are several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<String>,
}

/// Whether the live state matches the desired state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants would change the schema")]
pub enum SyncStatus {
    Synced,
    OutOfSync,
    #[default]
    Unknown,
}

/// A health status and its reason.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HealthAssessment {
    /// The health status.
    pub status: HealthStatus,
    /// The reason for the status.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// Argo CD's health statuses, ordered from best to worst.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[expect(missing_docs, reason = "documented variants would change the schema")]
pub enum HealthStatus {
    Healthy,
    Suspended,
    Progressing,
    Missing,
    Degraded,
    #[default]
    Unknown,
}

/// A condition of an Application.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ApplicationCondition {
    /// Ready, Synced, Healthy, or the name of an error or warning.
    pub r#type: String,
    /// Whether the condition holds.
    pub status: String,
    /// A machine-readable reason for the status.
    pub reason: String,
    /// A human-readable explanation.
    pub message: String,
    /// The generation of the Application that this condition describes.
    pub observed_generation: i64,
    /// When the status last changed.
    pub last_transition_time: String,
}

/// The identity of a resource within a cluster.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
pub struct ResourceKey {
    /// The API group. It is empty for the core group.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The kind of the resource.
    pub kind: String,
    /// The namespace. It is empty for a cluster-scoped resource.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name of the resource.
    pub name: String,
}

/// The state of one resource in the inventory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceStatus {
    /// The identity of the resource.
    #[serde(flatten)]
    pub key: ResourceKey,
    /// The API version, without the group.
    pub version: String,
    /// Whether the live resource matches its manifest.
    pub status: SyncStatus,
    /// The health of the resource, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<HealthAssessment>,
    /// Whether the Application owns the resource. Set before the first apply, so a crash orphans nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub owned: bool,
    /// The UID of the live resource.
    #[serde(skip_serializing_if = "is_default")]
    pub uid: String,
    /// Whether the resource is a hook.
    #[serde(skip_serializing_if = "is_default")]
    pub hook: bool,
    /// The sync wave. Lower waves are applied first.
    #[serde(skip_serializing_if = "is_default")]
    pub sync_wave: i32,
    /// Whether the resource is no longer in the source.
    #[serde(skip_serializing_if = "is_default")]
    pub requires_pruning: bool,
    /// Whether deleting the resource requires confirmation.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_confirmation: bool,
    /// Details of the sync status.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}

/// The progress or result of a sync.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OperationState {
    /// Whether the sync is running, has succeeded or has failed.
    pub phase: OperationPhase,
    /// Details of the progress or the failure.
    pub message: String,
    /// When the sync started.
    pub started_at: String,
    /// When the sync finished.
    #[serde(skip_serializing_if = "is_default")]
    pub finished_at: String,
    /// The number of retries so far.
    pub retry_count: u32,
    /// The revisions that the sync applies.
    pub sync_result: SourceRevisions,
}

/// Whether a sync is running, has succeeded or has failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants would change the schema")]
pub enum OperationPhase {
    #[default]
    Running,
    Succeeded,
    Failed,
}

/// One successful sync.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RevisionHistoryEntry {
    /// The sequence number of the entry.
    pub id: u32,
    /// The revisions that were deployed.
    #[serde(flatten)]
    pub revisions: SourceRevisions,
    /// When the sync finished.
    pub deployed_at: String,
}

impl SyncStatus {
    /// Returns the name used in the status, in condition reasons and in the `sync` metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Synced => "Synced",
            Self::OutOfSync => "OutOfSync",
            Self::Unknown => "Unknown",
        }
    }
}

impl HealthStatus {
    /// Returns the name used in the status, in condition reasons and in the `health` metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "Healthy",
            Self::Suspended => "Suspended",
            Self::Progressing => "Progressing",
            Self::Missing => "Missing",
            Self::Degraded => "Degraded",
            Self::Unknown => "Unknown",
        }
    }
}

impl ApplicationStatus {
    /// Clears the resource messages that exceed the total size limit. The largest inventory fits
    /// in storage, but not with a message for every resource.
    pub fn trim_messages(&mut self) {
        let mut remaining_bytes = MAX_TOTAL_MESSAGE_BYTES;
        let mut keep_or_clear =
            |message: &mut String| match remaining_bytes.checked_sub(message.len()) {
                Some(remainder) => remaining_bytes = remainder,
                None => message.clear(),
            };
        for resource in &mut self.resources {
            keep_or_clear(&mut resource.message);
            if let Some(health) = &mut resource.health {
                keep_or_clear(&mut health.message);
            }
        }
    }

    /// Returns whether the `Ready` condition is true.
    pub fn is_ready(&self) -> bool {
        self.conditions
            .iter()
            .any(|condition| condition.r#type == "Ready" && condition.status == "True")
    }

    /// Iterates over the error and warning conditions, which exist only while they apply.
    pub fn iter_problem_conditions(&self) -> impl Iterator<Item = &ApplicationCondition> {
        self.conditions.iter().filter(|condition| {
            !matches!(condition.r#type.as_str(), "Ready" | "Synced" | "Healthy")
        })
    }

    /// Iterates over the conditions to show a user: `Ready` if it is false and does not repeat
    /// another condition, and then the errors and warnings.
    pub fn iter_reportable_conditions(&self) -> impl Iterator<Item = &ApplicationCondition> {
        self.conditions
            .iter()
            .filter(|condition| condition.r#type == "Ready" && condition.status != "True")
            .filter(|ready| {
                self.iter_problem_conditions()
                    .all(|problem| problem.r#type != ready.reason)
            })
            .chain(self.iter_problem_conditions())
    }
}

impl ApplicationCondition {
    /// Returns whether this is an error. As in Argo CD, the type of an error ends in `Error`.
    pub fn is_error(&self) -> bool {
        self.r#type.ends_with("Error")
    }
}

impl ResourceStatus {
    /// Formats the flags and messages that are shown beside the sync and health status.
    pub fn format_details(&self) -> String {
        let mut details = Vec::new();
        if self.hook {
            details.push("hook");
        }
        if self.requires_pruning {
            details.push("requires pruning");
        }
        if let Some(health) = &self.health {
            details.push(&health.message);
        }
        details.push(&self.message);
        details.retain(|detail| !detail.is_empty());
        details.join("; ")
    }
}

impl SourceRevisions {
    /// Stores `revisions`, which has one element per source.
    pub fn new(revisions: &[String]) -> Self {
        Self {
            revision: revisions.first().cloned().unwrap_or_default(),
            revisions: if revisions.len() > 1 {
                revisions.to_vec()
            } else {
                Vec::new()
            },
        }
    }

    /// Returns the revision of the first source, abbreviated if it is a commit SHA.
    pub fn abbreviate_revision(&self) -> &str {
        if self.revision.len() >= COMMIT_SHA_LENGTH {
            text::truncate_bytes(&self.revision, SHORT_COMMIT_SHA_LENGTH)
        } else {
            &self.revision
        }
    }

    /// Returns one revision per source.
    pub fn as_slice(&self) -> &[String] {
        if self.revisions.is_empty() {
            std::slice::from_ref(&self.revision)
        } else {
            &self.revisions
        }
    }
}

impl HealthAssessment {
    /// Creates an assessment of `status`, with `message` as its reason.
    pub fn new(status: HealthStatus, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
        }
    }

    /// Returns whether a sync can stop waiting for the resource.
    pub fn is_healthy_or_suspended(&self) -> bool {
        matches!(self.status, HealthStatus::Healthy | HealthStatus::Suspended)
    }
}

impl ResourceKey {
    /// Creates a key. `group` is empty for the core group, and `namespace` for cluster scope.
    pub fn new(group: &str, kind: &str, namespace: &str, name: &str) -> Self {
        Self {
            group: group.into(),
            kind: kind.into(),
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// Returns `(group, kind)`, for pattern matching.
    pub fn group_kind(&self) -> (&str, &str) {
        (&self.group, &self.kind)
    }
}

impl fmt::Display for ResourceKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.namespace.is_empty() {
            write!(formatter, "{} {}", self.kind, self.name)
        } else {
            write!(formatter, "{} {}/{}", self.kind, self.namespace, self.name)
        }
    }
}

impl fmt::Display for GuardFinding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let resource = ResourceKey::new("", &self.kind, &self.namespace, &self.name);
        write!(formatter, "{resource}: {} {}", self.key, self.message)
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for SyncStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl fmt::Display for HealthStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ETCD_LIMIT_BYTES: usize = 1536 << 10;
    const CONFIG_MAP_LIMIT_BYTES: usize = 1 << 20;

    #[test]
    fn largest_status_fits_storage_limit_after_trimming_messages() {
        let resource = ResourceStatus {
            key: ResourceKey::new("apps", "Deployment", &"n".repeat(20), &"d".repeat(40)),
            health: Some(HealthAssessment::new(
                HealthStatus::Degraded,
                "h".repeat(200),
            )),
            owned: true,
            uid: "u".repeat(36),
            message: "m".repeat(400),
            ..ResourceStatus::default()
        };
        for (resource_count, limit_bytes) in [
            (MAX_RESOURCES, ETCD_LIMIT_BYTES),
            (MAX_DIRECTORY_RESOURCES, CONFIG_MAP_LIMIT_BYTES),
        ] {
            let resources = vec![resource.clone(); resource_count];
            let mut status = ApplicationStatus {
                resources,
                ..ApplicationStatus::default()
            };
            status.trim_messages();
            assert_eq!(status.resources[0], resource);
            assert!(serde_json::to_vec(&status).unwrap().len() < limit_bytes);
        }
    }
}
