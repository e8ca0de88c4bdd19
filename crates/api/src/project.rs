//! The `AppProject` custom resource.

use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::application::ApplicationDestination;
use crate::resource::impl_resource;

/// Restricts the sources, destinations and resource kinds of its Applications.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AppProject {
    /// Standard object metadata.
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// The restrictions.
    #[schemars(with = "ProjectSpec")]
    pub spec: Value,
}

impl_resource!(
    AppProject,
    "keymount.dev",
    "v1alpha1",
    "AppProject",
    "appprojects"
);

/// The restrictions of an AppProject.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ProjectSpec {
    /// A description of the project. It has no effect.
    pub description: String,
    /// Patterns of allowed repository URLs. A leading `!` denies.
    pub source_repos: Vec<String>,
    /// Patterns of allowed clusters and namespaces. A leading `!` denies.
    pub destinations: Vec<ApplicationDestination>,
    /// The allowed cluster-scoped kinds. If empty, none is allowed.
    pub cluster_resource_whitelist: Vec<KindPattern>,
    /// The denied cluster-scoped kinds.
    pub cluster_resource_blacklist: Vec<KindPattern>,
    /// The allowed namespaced kinds. If empty, all are allowed.
    pub namespace_resource_whitelist: Vec<KindPattern>,
    /// The denied namespaced kinds.
    pub namespace_resource_blacklist: Vec<KindPattern>,
    /// Patterns of the tenant namespaces whose Applications may use this project.
    pub source_namespaces: Vec<String>,
    /// `strict` rejects every sensitive value that the guard finds, and `warn` rejects none.
    #[schemars(with = "Option<String>")]
    pub guard: Option<GuardMode>,
    /// Argo CD's project roles, which are accepted and ignored.
    #[schemars(skip)]
    pub roles: Value,
    /// Argo CD's monitoring of orphaned resources, which is accepted and ignored.
    #[schemars(skip)]
    pub orphaned_resources: Value,
}

/// Matches resources by API group, kind and name.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KindPattern {
    /// A pattern of API groups.
    pub group: String,
    /// A pattern of kinds.
    pub kind: String,
    /// An optional pattern of resource names.
    pub name: String,
}

/// How a sensitive value in a manifest is handled. The variants are ordered by strictness.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GuardMode {
    /// Reports sensitive values, and rejects none.
    Warn,
    /// Rejects a sensitive value that is new to a ConfigMap.
    #[default]
    #[serde(skip)]
    Standard,
    /// Rejects every sensitive value.
    Strict,
}
