//! Argo CD's Applications and projects, validated by the code of the reconciler.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use keymount_api::project::AppProject;
use keymount_gitops::{ProjectIndex, ValidatedSpec};
use kube::ResourceExt;
use kube::api::DynamicObject;
use regex::Regex;

use super::cluster_inventory::ClusterInventory;
use super::object::{ObjectMessage, ObjectRef};
use super::workload::Workload;

const DEFAULT_NAMESPACE: &str = "argocd";

static URL_CREDENTIALS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"://[^/\s]*@").expect("the pattern is valid"));

/// The Argo CD instances of a cluster, and their Applications.
pub(super) struct ArgoInstallation {
    /// The Application and ApplicationSet controllers.
    pub(super) controllers: Vec<ObjectRef>,
    /// At most Argo CD's own namespace: whoever can write a project in one is a cluster admin.
    pub(super) trusted_namespaces: BTreeSet<String>,
    /// The Applications that no other migrated Application deploys.
    pub(super) root_applications: Vec<ObjectRef>,
    /// The names of the Applications that deploy Argo CD itself, which are not migrated.
    pub(super) self_managing_applications: BTreeSet<String>,
    /// The namespaces that have Applications.
    pub(super) application_namespaces: BTreeSet<String>,
    pub(super) rejections: Vec<ObjectMessage>,
}

impl ArgoInstallation {
    pub(super) fn from_inventory(inventory: &ClusterInventory, install_namespace: &str) -> Self {
        let controllers: Vec<_> = inventory
            .workloads
            .iter()
            .filter(|workload| is_argo_controller(workload))
            .map(|workload| workload.object.clone())
            .collect();
        let trusted_namespaces = select_trusted_namespaces(
            controllers
                .iter()
                .map(|controller| controller.namespace.clone())
                .collect(),
        );
        let projects = build_project_index(inventory, install_namespace, &trusted_namespaces);

        let applications = &inventory.argo_applications;
        let self_managing_applications = applications
            .iter()
            .filter(|application| {
                iter_managed_resources(application).any(|resource| controllers.contains(&resource))
            })
            .map(|application| build_application_ref(application).name)
            .collect();
        Self {
            root_applications: find_root_applications(applications, &self_managing_applications),
            application_namespaces: applications
                .iter()
                .filter_map(ResourceExt::namespace)
                .collect(),
            rejections: list_rejections(inventory, &projects),
            controllers,
            trusted_namespaces,
            self_managing_applications,
        }
    }

    /// Returns the controllers, each with the name of its product.
    pub(super) fn describe_workloads(&self) -> impl Iterator<Item = ObjectMessage> {
        self.controllers
            .iter()
            .map(|controller| controller.with_message("Argo CD"))
    }

    /// Returns the points that an admin must review.
    pub(super) fn list_notes(&self, install_namespace: &str) -> Vec<String> {
        let mut notes = Vec::new();
        for namespace in self
            .application_namespaces
            .difference(&self.trusted_namespaces)
        {
            if namespace != install_namespace {
                notes.push(format!(
                    "Applications in {namespace} will be a tenant's: give the ServiceAccount \
                     {namespace}/keymount-deployer their permissions, and put their repository Secrets there"
                ));
            }
        }
        for namespace in &self.trusted_namespaces {
            notes.push(format!(
                "Whoever can write Applications, Secrets or pods in {namespace} will be a cluster admin. \
                 Unless its Argo CD is one today, take it out of gitops.trustedNamespaces"
            ));
        }
        for name in &self.self_managing_applications {
            notes.push(format!(
                "The Application {name} deploys Argo CD, and is not migrated. Move anything else that it \
                 deploys to another Application"
            ));
        }
        notes
    }
}

fn is_argo_controller(workload: &Workload) -> bool {
    workload.get_label("app.kubernetes.io/part-of") == "argocd"
        && matches!(
            workload.get_label("app.kubernetes.io/component"),
            "application-controller" | "applicationset-controller"
        )
}

/// Of several instances, most belong to teams and have permissions in only a few namespaces. Only
/// the one in the default namespace is then assumed to be the admin's.
fn select_trusted_namespaces(mut controller_namespaces: BTreeSet<String>) -> BTreeSet<String> {
    if controller_namespaces.len() > 1 {
        controller_namespaces.retain(|namespace| namespace == DEFAULT_NAMESPACE);
    }
    controller_namespaces
}

/// Indexes Argo CD's projects as keymount would once they are copied.
fn build_project_index(
    inventory: &ClusterInventory,
    install_namespace: &str,
    trusted_namespaces: &BTreeSet<String>,
) -> Arc<ProjectIndex> {
    let projects: Vec<_> = inventory
        .argo_projects
        .iter()
        .map(|project| AppProject {
            metadata: project.metadata.clone(),
            spec: project.data["spec"].clone(),
        })
        .collect();
    let namespaces =
        std::iter::once(install_namespace.to_owned()).chain(trusted_namespaces.iter().cloned());
    Arc::new(ProjectIndex::new(namespaces.collect(), &projects))
}

fn list_rejections(
    inventory: &ClusterInventory,
    projects: &Arc<ProjectIndex>,
) -> Vec<ObjectMessage> {
    let mut rejections = Vec::new();
    for application in &inventory.argo_applications {
        if let Err(error) = validate_application(application, projects) {
            let message = error.to_string();
            rejections.push(
                build_application_ref(application)
                    .with_message(URL_CREDENTIALS.replace_all(&message, "://")),
            );
        }
    }
    for application_set in &inventory.argo_application_sets {
        let message = "there are no ApplicationSets. Commit the Applications that it makes, or a chart of them";
        rejections.push(
            ObjectRef::new("ApplicationSet", &application_set.metadata).with_message(message),
        );
    }
    rejections
}

fn validate_application(
    application: &DynamicObject,
    projects: &Arc<ProjectIndex>,
) -> Result<(), tower::BoxError> {
    let spec = ValidatedSpec::parse(&application.data["spec"])?;
    let permissions = projects.resolve_permissions(&application.metadata, &spec.raw.project)?;
    for source in &spec.sources {
        keymount_source::validate_source(source)?;
        permissions.check_repository(&source.repo_url)?;
    }
    Ok(())
}

/// The Applications in `skipped_names` are not migrated, so their children become roots.
fn find_root_applications(
    applications: &[DynamicObject],
    skipped_names: &BTreeSet<String>,
) -> Vec<ObjectRef> {
    let mut candidates = Vec::new();
    let mut children = BTreeSet::new();
    for application in applications {
        let object = build_application_ref(application);
        if skipped_names.contains(&object.name) {
            continue;
        }
        let resources = iter_managed_resources(application);
        children.extend(
            resources.filter(|resource| resource.kind == "Application" && *resource != object),
        );
        candidates.push(object);
    }
    candidates.retain(|candidate| !children.contains(candidate));
    candidates
}

fn build_application_ref(application: &DynamicObject) -> ObjectRef {
    ObjectRef::new("Application", &application.metadata)
}

fn iter_managed_resources(application: &DynamicObject) -> impl Iterator<Item = ObjectRef> {
    application.data["status"]["resources"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|resource| {
            let get_field = |name: &str| resource[name].as_str().unwrap_or_default().to_owned();
            ObjectRef {
                namespace: get_field("namespace"),
                kind: get_field("kind"),
                name: get_field("name"),
            }
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_trusted_namespaces(controller_namespaces: &[&str]) -> Vec<String> {
        let namespaces = controller_namespaces
            .iter()
            .map(ToString::to_string)
            .collect();
        select_trusted_namespaces(namespaces).into_iter().collect()
    }

    #[test]
    fn only_sole_or_default_argo_cd_namespace_is_trusted() {
        assert_eq!(list_trusted_namespaces(&["gitops"]), ["gitops"]);
        assert_eq!(list_trusted_namespaces(&["argocd", "shop"]), ["argocd"]);
        assert!(list_trusted_namespaces(&["gitops", "shop"]).is_empty());
    }
}
