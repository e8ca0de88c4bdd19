//! What an Application may do: the intersection of its project, its ancestors' projects and its tenancy.

mod error;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keymount_api::application::{GROUP, parse_field};
use keymount_api::application_status::ResourceKey;
use keymount_api::project::{AppProject, GuardMode, ProjectSpec};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::error::PermissionError;
use super::application_id::ApplicationId;
use super::project_rules;
use super::tracking::find_owner_in_metadata;
use crate::cluster::Cluster;

/// The annotation that holds the [`InheritedRestrictions`] of a child.
pub(crate) const RESTRICTIONS_ANNOTATION: &str = "keymount.dev/bounds";
/// The project that is unrestricted unless it exists.
const DEFAULT_PROJECT: &str = "default";

/// The restrictions that a parent passes to its children. Forging them gains nothing, because they can
/// only add restrictions. The JSON form is stored, and is an input of `status.inputs`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct InheritedRestrictions {
    #[serde(rename = "tenant", skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    /// `NAMESPACE/NAME`: the namespace of the Application that named each project, and that name.
    #[serde(rename = "projects")]
    projects: BTreeSet<String>,
}

struct ValidatedProject {
    name: String,
    spec: ProjectSpec,
    /// The restrictions of the Application that created the project.
    restrictions: InheritedRestrictions,
}

struct ProjectEntry {
    project: Result<Arc<ValidatedProject>, PermissionError>,
    owner: Option<ApplicationId>,
}

/// The AppProjects of the trusted namespaces.
#[derive(Default)]
pub struct ProjectIndex {
    /// The namespaces whose Applications have the controller's permissions, with its own first.
    pub trusted_namespaces: Vec<String>,
    /// The key is a namespace and a name.
    entries: BTreeMap<(String, String), ProjectEntry>,
}

/// The effective permissions of one Application.
///
/// The default allows everything, for the command line, which is limited only by its user's RBAC.
#[derive(Clone, Default)]
pub struct Permissions {
    restrictions: InheritedRestrictions,
    /// The projects that apply and that forbid something.
    restricting_projects: Vec<Arc<ValidatedProject>>,
    index: Arc<ProjectIndex>,
    /// The strictest guard mode of the projects that apply.
    pub guard: GuardMode,
}

/// Returns the namespace whose deployer an Application impersonates, as far as its `metadata` says.
pub fn find_tenant(metadata: &ObjectMeta, trusted_namespaces: &[String]) -> Option<String> {
    match &metadata.namespace {
        Some(namespace) if !trusted_namespaces.contains(namespace) => Some(namespace.clone()),
        _ => InheritedRestrictions::parse(metadata).ok()?.tenant,
    }
}

impl InheritedRestrictions {
    fn parse(metadata: &ObjectMeta) -> Result<Self, PermissionError> {
        let annotations = metadata.annotations.as_ref();
        match annotations.and_then(|annotations| annotations.get(RESTRICTIONS_ANNOTATION)) {
            Some(json) => serde_json::from_str(json)
                .map_err(|_| PermissionError::MalformedAnnotation(RESTRICTIONS_ANNOTATION)),
            None => Ok(Self::default()),
        }
    }

    fn restrict_to_tenant(&mut self, tenant: &str) -> Result<(), PermissionError> {
        let inherited = self.tenant.get_or_insert_with(|| tenant.into());
        if inherited != tenant {
            return Err(PermissionError::TenantMismatch {
                inherited: inherited.clone(),
                requested: tenant.into(),
            });
        }
        Ok(())
    }
}

impl ValidatedProject {
    fn parse(project: &AppProject) -> Result<Self, PermissionError> {
        let mut spec = project.spec.clone();
        // Charts write out unsupported fields with values that restrict nothing.
        if let Some(fields) = spec.as_object_mut() {
            fields.retain(|_, value| *value != false && *value != Value::Array(Vec::new()));
        }
        Ok(Self {
            name: project.name_any(),
            spec: parse_field("spec", &spec)?,
            restrictions: InheritedRestrictions::parse(&project.metadata)?,
        })
    }
}

impl ProjectIndex {
    /// Indexes those of `projects` that are in `trusted_namespaces`.
    pub fn new<'a>(
        trusted_namespaces: Vec<String>,
        projects: impl IntoIterator<Item = &'a AppProject>,
    ) -> Self {
        let mut entries = BTreeMap::new();
        for project in projects {
            let namespace = project.namespace().unwrap_or_default();
            if !trusted_namespaces.contains(&namespace) {
                continue;
            }
            let name = project.name_any();
            let key = ResourceKey::new(GROUP, "AppProject", &namespace, &name);
            let entry = ProjectEntry {
                project: ValidatedProject::parse(project)
                    .map(Arc::new)
                    .map_err(|error| PermissionError::InvalidProject {
                        namespace: namespace.clone(),
                        name: name.clone(),
                        error: Box::new(error),
                    }),
                owner: find_owner_in_metadata(&key, &project.metadata),
            };
            entries.insert((namespace, name), entry);
        }
        Self {
            trusted_namespaces,
            entries,
        }
    }

    /// Resolves the permissions of the Application with `metadata` that names `project_name`.
    pub fn resolve_permissions(
        self: &Arc<Self>,
        metadata: &ObjectMeta,
        project_name: &str,
    ) -> Result<Permissions, PermissionError> {
        let namespace = metadata.namespace.clone().unwrap_or_default();
        let mut restrictions = InheritedRestrictions::parse(metadata)?;
        let is_tenant = !self.trusted_namespaces.contains(&namespace);
        if is_tenant {
            restrictions.restrict_to_tenant(&namespace)?;
        }
        let own_project = self.find_project(&namespace, project_name)?;
        if is_tenant
            && project_name != DEFAULT_PROJECT
            && let Some(project) = own_project
            && !project_rules::allows_source_namespace(&project.spec, &namespace)
        {
            return Err(PermissionError::SourceNamespaceDenied {
                project: project_name.into(),
                namespace,
            });
        }
        let mut guard = own_project
            .and_then(|project| project.spec.guard)
            .unwrap_or_default();

        // A project carries the restrictions of its creator, so they are followed transitively.
        restrictions
            .projects
            .insert(format!("{namespace}/{project_name}"));
        let mut pending = Vec::from_iter(restrictions.projects.clone());
        let mut restricting_projects = Vec::new();
        while let Some(reference) = pending.pop() {
            let (referrer_namespace, name) = reference.split_once('/').unwrap_or(("", &reference));
            let Some(project) = self.find_project(referrer_namespace, name)? else {
                continue;
            };
            if let Some(tenant) = &project.restrictions.tenant {
                restrictions.restrict_to_tenant(tenant)?;
            }
            for inherited in &project.restrictions.projects {
                if restrictions.projects.insert(inherited.clone()) {
                    pending.push(inherited.clone());
                }
            }
            let mut default_guard = GuardMode::Warn;
            if !project_rules::is_unrestricted(&project.spec) {
                default_guard = GuardMode::Standard;
                restricting_projects.push(project.clone());
            }
            guard = guard.max(project.spec.guard.unwrap_or(default_guard));
        }
        Ok(Permissions {
            restrictions,
            restricting_projects,
            index: self.clone(),
            guard,
        })
    }

    /// Finds the project `name` in `referrer_namespace`, or else in the first trusted namespace that has
    /// it. Returns `None` for a default project that does not exist.
    fn find_project(
        &self,
        referrer_namespace: &str,
        name: &str,
    ) -> Result<Option<&Arc<ValidatedProject>>, PermissionError> {
        let trusted = self.trusted_namespaces.iter().map(String::as_str);
        let mut namespaces = std::iter::once(referrer_namespace).chain(trusted);
        match namespaces.find_map(|namespace| self.entries.get(&(namespace.into(), name.into()))) {
            Some(entry) => entry.project.as_ref().map(Some).map_err(Clone::clone),
            None if name == DEFAULT_PROJECT => Ok(None),
            None => Err(PermissionError::ProjectNotFound {
                name: name.into(),
                namespaces: self.trusted_namespaces.clone(),
            }),
        }
    }
}

impl Permissions {
    /// Returns the namespace whose deployer the Application impersonates.
    pub fn tenant(&self) -> Option<&str> {
        self.restrictions.tenant.as_deref()
    }

    /// Returns whether a tenancy or a project forbids the Application anything.
    pub fn is_restricted(&self) -> bool {
        self.tenant().is_some() || !self.restricting_projects.is_empty()
    }

    /// Returns whether no project but `project_name` restricts the Application. Only then may it use the
    /// Secrets that are reserved for that project.
    pub fn is_only_bound_by(&self, project_name: &str) -> bool {
        self.restricting_projects
            .iter()
            .all(|project| project.name == project_name)
    }

    /// Returns the value of [`RESTRICTIONS_ANNOTATION`] for the Application's children.
    pub(crate) fn serialize_restrictions(&self) -> String {
        serde_json::to_string(&self.restrictions).unwrap_or_default()
    }

    /// Passes the Application's restrictions to the manifest `child`.
    pub(crate) fn restrict_child(&self, child: &mut Value) {
        child["metadata"]["annotations"][RESTRICTIONS_ANNOTATION] =
            self.serialize_restrictions().into();
    }

    /// Checks that the Application may read the repository `url`.
    pub fn check_repository(&self, url: &str) -> Result<(), PermissionError> {
        match self.find_denying_project(|spec| project_rules::allows_repository(spec, url)) {
            Some(project) => Err(PermissionError::RepositoryDenied { project }),
            None => Ok(()),
        }
    }

    /// Checks that the Application may deploy to `namespace` of `cluster`. If `namespace` is empty, only
    /// the cluster is checked.
    pub fn check_destination(
        &self,
        cluster: &Cluster,
        namespace: &str,
    ) -> Result<(), PermissionError> {
        match self.find_denying_project(|spec| {
            project_rules::allows_destination(spec, cluster, namespace)
        }) {
            Some(project) => Err(PermissionError::DestinationDenied {
                project,
                namespace: namespace.into(),
                server: cluster.server.clone(),
            }),
            None => Ok(()),
        }
    }

    /// Checks that the Application `id` may apply or delete the resource `key` in `cluster`.
    pub(crate) fn check_write(
        &self,
        id: &ApplicationId,
        cluster: &Cluster,
        key: &ResourceKey,
    ) -> Result<(), PermissionError> {
        if !cluster.allows_namespace(&key.namespace) {
            return Err(PermissionError::OutsideClusterNamespaces(
                cluster.namespaces.clone(),
            ));
        }
        let namespace = if key.group_kind() == ("", "Namespace") {
            &key.name
        } else {
            &key.namespace
        };
        self.check_destination(cluster, namespace)?;
        if let Some(project) =
            self.find_denying_project(|spec| project_rules::allows_resource(spec, key))
        {
            return Err(PermissionError::KindDenied {
                project,
                kind: key.kind.clone(),
            });
        }
        if key.group_kind() == (GROUP, "AppProject")
            && cluster.is_local()
            && self.is_restricted()
            && self.is_protected_project(id, &key.name)
        {
            return Err(PermissionError::ProtectedProject);
        }
        Ok(())
    }

    /// Checks that the Application `id` may take Helm values from the object `key`, which requires that
    /// it could read the object through a workload anyway.
    pub(crate) fn check_values_source(
        &self,
        id: &ApplicationId,
        local_cluster: &Cluster,
        key: &ResourceKey,
    ) -> Result<(), PermissionError> {
        if let Some(tenant) = self.tenant()
            && tenant != key.namespace
        {
            return Err(PermissionError::OutsideTenantNamespace(tenant.into()));
        }
        if self.is_restricted() && self.index.trusted_namespaces.contains(&key.namespace) {
            return Err(PermissionError::TrustedNamespaceRead);
        }
        self.check_write(id, local_cluster, key)?;
        if key.group_kind() != ("", "Secret") {
            return Ok(());
        }
        for (group, kind) in [("", "Pod"), ("apps", "Deployment"), ("apps", "StatefulSet")] {
            let workload = ResourceKey::new(group, kind, &key.namespace, "");
            if self.check_write(id, local_cluster, &workload).is_ok() {
                return Ok(());
            }
        }
        Err(PermissionError::SecretReadWithoutWorkload)
    }

    /// Returns the name of the first restricting project for which `is_allowed` is false.
    fn find_denying_project(&self, is_allowed: impl Fn(&ProjectSpec) -> bool) -> Option<String> {
        let project = self
            .restricting_projects
            .iter()
            .find(|project| !is_allowed(&project.spec))?;
        Some(project.name.clone())
    }

    /// Returns whether the project `name` is the default one, restricts the Application `id`, or exists
    /// without being owned by it.
    fn is_protected_project(&self, id: &ApplicationId, name: &str) -> bool {
        let is_inherited = |reference: &String| reference.rsplit('/').next() == Some(name);
        let mut entries = self.index.entries.iter();
        name == DEFAULT_PROJECT
            || self.restrictions.projects.iter().any(is_inherited)
            || entries.any(|((_, entry_name), entry)| {
                entry_name == name && entry.owner.as_ref() != Some(id)
            })
    }
}
