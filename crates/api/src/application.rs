//! The `Application` custom resource and its spec.
//!
//! Doc comments on types that derive `JsonSchema` become descriptions in the CRD.

use std::collections::BTreeMap;

use keymount_common::clock;
use kube::Api;
use kube::api::{ObjectMeta, Patch, PatchParams};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::application_status::ApplicationStatus;
use crate::resource::impl_resource;
use crate::source::{ApplicationSource, TemplateResourceRef};

/// The API group of keymount's custom resources.
pub const GROUP: &str = "keymount.dev";
/// The annotation that makes the controller resolve an Application's revisions again.
pub const REFRESH_ANNOTATION: &str = "argocd.argoproj.io/refresh";
/// The `destination.server` that denotes the controller's own cluster.
pub const IN_CLUSTER_SERVER: &str = "https://kubernetes.default.svc";

/// Deploys manifests from git or a chart repository, and keeps a cluster in sync with them.
// `spec` and `operation` are parsed later, so that one invalid Application does not fail a list.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Application {
    /// Standard object metadata.
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// The sources, destination and sync policy.
    #[schemars(with = "ApplicationSpec")]
    pub spec: Value,
    /// Requests a sync. The controller removes this field when the sync has finished.
    #[schemars(with = "ApplicationOperation")]
    pub operation: Value,
    /// The observed state, written by the controller.
    pub status: ApplicationStatus,
}

impl_resource!(
    Application,
    "keymount.dev",
    "v1alpha1",
    "Application",
    "applications"
);

/// The sources, destination and sync policy of an Application.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ApplicationSpec {
    /// The AppProject that restricts this Application. Defaults to `default`.
    pub project: String,
    /// The location of the manifests.
    pub source: Option<ApplicationSource>,
    /// Several sources, whose manifests are combined. Overrides `source`.
    pub sources: Vec<ApplicationSource>,
    /// If not empty, `helm.values` is a Go template that can read these objects.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub template_resource_refs: Vec<TemplateResourceRef>,
    /// The cluster and namespace to deploy to.
    pub destination: ApplicationDestination,
    /// When and how to sync.
    pub sync_policy: SyncPolicy,
    /// Fields that keep their live values.
    pub ignore_differences: Vec<IgnoreDifferencesRule>,
    /// If two Applications declare the same resource, the one with the higher priority owns it.
    pub priority: i32,
    /// Applies nothing while another Application owns one of this Application's resources.
    pub stop_on_conflict: bool,
    /// Pins descendant Applications from the same repository to this Application's commit.
    pub pin_children: bool,
    /// Name patterns of descendant Applications to omit.
    pub skip_children: Vec<String>,
    /// Writes only Applications and AppProjects, in this Application and all its descendants.
    pub compare_only: bool,
    /// The number of entries to keep in `status.history`.
    pub revision_history_limit: Option<u16>,
    /// Informational name-value pairs. They have no effect.
    pub info: Vec<BTreeMap<String, String>>,
}

/// A cluster and a namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApplicationDestination {
    /// The URL of the cluster's API server.
    pub server: String,
    /// The cluster's name, as an alternative to `server`.
    pub name: String,
    /// The namespace for namespaced resources that specify none.
    pub namespace: String,
}

/// When and how an Application syncs.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SyncPolicy {
    /// Syncs each new revision. If absent, the Application syncs only on request.
    pub automated: Option<AutomatedSyncPolicy>,
    /// Options of the form `Name=value`, such as `CreateNamespace=true`.
    pub sync_options: Vec<String>,
    /// How a failed sync is retried.
    pub retry: RetryStrategy,
    /// Metadata for the namespace that `CreateNamespace=true` creates.
    pub managed_namespace_metadata: Option<NamespaceMetadata>,
    /// The timeout of each wait during a sync. Defaults to 10m.
    pub timeout: String,
}

/// The settings of automated sync.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AutomatedSyncPolicy {
    /// Set to false to disable automated sync.
    pub enabled: Option<bool>,
    /// Deletes resources that are no longer in the source.
    pub prune: bool,
    /// Reverts changes made in the cluster.
    pub self_heal: bool,
    /// Prunes without confirmation when the source renders no resources.
    pub allow_empty: bool,
}

/// How a failed sync is retried.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RetryStrategy {
    /// The maximum number of retries. A negative value means no limit.
    pub limit: Option<i32>,
    /// The delay between retries.
    pub backoff: RetryBackoff,
    /// Has no effect: a retry always uses the newest revision.
    pub refresh: bool,
}

/// An exponential backoff.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct RetryBackoff {
    /// The delay before the first retry. Defaults to 5s.
    pub duration: String,
    /// The multiplier of the delay after each retry. Defaults to 2.
    pub factor: Option<u16>,
    /// The maximum delay. Defaults to 3m.
    pub max_duration: String,
}

/// The labels and annotations of a namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NamespaceMetadata {
    /// Labels to set on the namespace.
    pub labels: BTreeMap<String, String>,
    /// Annotations to set on the namespace.
    pub annotations: BTreeMap<String, String>,
}

/// Selects resources, and the fields in them that keep their live values.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct IgnoreDifferencesRule {
    /// The API group of the resources.
    pub group: String,
    /// The kind of the resources.
    pub kind: String,
    /// Restricts the rule to resources with this name.
    pub name: String,
    /// Restricts the rule to resources in this namespace.
    pub namespace: String,
    /// The fields to ignore, as JSON pointers.
    pub json_pointers: Vec<String>,
    /// The fields to ignore, as jq path expressions.
    pub jq_path_expressions: Vec<String>,
    /// Field managers whose fields are ignored.
    pub managed_fields_managers: Vec<String>,
}

/// A request for a sync.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ApplicationOperation {
    /// The parameters of the sync.
    pub sync: SyncRequest,
    /// Who requested the sync.
    pub initiated_by: OperationInitiator,
    /// Informational name-value pairs.
    pub info: Vec<BTreeMap<String, String>>,
}

/// The parameters of a requested sync.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SyncRequest {
    /// Deletes resources that are no longer in the source.
    pub prune: bool,
    /// The UIDs of resources whose deletion is confirmed.
    pub confirm: Vec<String>,
    /// If set, the sync fails unless this is the target revision or the commit that it resolves to.
    pub revision: String,
    /// Accepted for compatibility with Argo CD.
    pub sync_strategy: SyncStrategy,
}

/// Argo CD's sync strategy. Only `hook` is supported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SyncStrategy {
    /// Runs hooks, which is the default.
    pub hook: HookSyncStrategy,
}

/// The `hook` sync strategy, which has no options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HookSyncStrategy {}

/// Who requested an operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OperationInitiator {
    /// The name of the requesting user.
    pub username: String,
    /// Whether automation requested the operation.
    pub automated: bool,
}

impl ApplicationOperation {
    /// Returns a request for a manual sync.
    pub fn new_manual_sync(prune: bool) -> Self {
        // The timestamp distinguishes this request from an earlier one that is still pending.
        let requested_at = BTreeMap::from([
            ("name".into(), "asked".into()),
            ("value".into(), clock::format_rfc3339(clock::now())),
        ]);
        Self {
            sync: SyncRequest {
                prune,
                ..SyncRequest::default()
            },
            info: vec![requested_at],
            ..Self::default()
        }
    }

    /// Sets this operation on the Application `name`. Returns the generation whose status will
    /// report the result.
    pub async fn submit_request(&self, api: &Api<Application>, name: &str) -> kube::Result<i64> {
        let patch = Patch::Merge(json!({"operation": self}));
        let application = api.patch(name, &PatchParams::default(), &patch).await?;
        Ok(application.metadata.generation.unwrap_or_default())
    }
}

impl Application {
    /// Returns `namespace/name`, which identifies the owner of a deployed resource.
    pub fn id(&self) -> String {
        let namespace = self.metadata.namespace.as_deref().unwrap_or_default();
        let name = self.metadata.name.as_deref().unwrap_or_default();
        format!("{namespace}/{name}")
    }
}

/// Returns whether `finalizer` requests that an Application's resources are deleted with it.
pub fn is_cascade_finalizer(finalizer: &str) -> bool {
    finalizer == "keymount.dev/cascade"
        || finalizer.split('/').next() == Some("resources-finalizer.argocd.argoproj.io")
}

/// Returns whether keymount must remove `finalizer`, because no other controller will.
pub fn is_managed_finalizer(finalizer: &str) -> bool {
    is_cascade_finalizer(finalizer) || finalizer.contains("-finalizer.argocd.argoproj.io")
}

/// An invalid field of a custom resource. `path` starts at the top-level field, such as `spec`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FieldError {
    /// The field is unknown or not implemented.
    #[error("{path} is not supported; remove it")]
    Unsupported {
        /// The dotted path of the field.
        path: String,
    },
    /// The field's value has the wrong type or is out of range.
    #[error("{path}: {message}")]
    InvalidValue {
        /// The dotted path of the field.
        path: String,
        /// The deserializer's message.
        message: String,
    },
}

/// Deserializes `value`, which is the top-level field `name` of a custom resource.
pub fn parse_field<T: DeserializeOwned + Default>(
    name: &str,
    value: &Value,
) -> Result<T, FieldError> {
    if value.is_null() {
        return Ok(T::default());
    }
    let mut value = value.clone();
    remove_null_fields(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = format!("{name}.{}", error.path());
        let message = error.inner().to_string();
        // serde_json has no error category for `deny_unknown_fields`, only this message.
        if message.starts_with("unknown field") {
            FieldError::Unsupported { path }
        } else {
            FieldError::InvalidValue { path, message }
        }
    })
}

/// Recursively removes null fields, which Kubernetes treats as absent.
///
/// The content of `valuesObject` is preserved, because a null Helm value deletes a chart default.
pub fn remove_null_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (name, field) in fields {
                if name != "valuesObject" {
                    remove_null_fields(field);
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(remove_null_fields),
        _ => {}
    }
}
