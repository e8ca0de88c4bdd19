//! Builds an Application's context from a user's own credentials, for the command line and the dashboard.

use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::Secret;
use keymount_api::application::Application;
use keymount_api::application_status::{MAX_DIRECTORY_RESOURCES, MAX_RESOURCES};
use keymount_api::project::{AppProject, GuardMode};
use keymount_source::{SECRET_TYPE_LABEL, SourceAccess, SourceCache};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::sync::Notify;

use super::spec_authorization::{find_privileged_action, require_accepted_spec};
use crate::cluster::Cluster;
use crate::cluster::secret::ClusterSecret;
use crate::context::ApplicationContext;
use crate::error::Error;
use crate::model::application_id::ApplicationId;
use crate::model::permissions::{Permissions, ProjectIndex};
use crate::model::spec::ValidatedSpec;
use crate::registry::ApplicationRegistry;
use crate::render::guard::parse_application_waivers;

/// Where the Application of a user's command came from.
#[derive(Clone, Copy)]
pub enum ApplicationOrigin<'a> {
    /// It was generated for the user's directory, whose inventory is the ConfigMap of this name.
    Directory(&'a str),
    /// It is the user's own file.
    File,
    /// It was read from the cluster, so someone else may have written it.
    Cluster,
}

impl ApplicationContext {
    /// Builds the context of `application` with the permissions of `local_cluster`'s user.
    ///
    /// The returned handle is notified whenever the Application must reconcile.
    pub async fn for_user(
        application: &Application,
        origin: ApplicationOrigin<'_>,
        sources: Arc<SourceCache>,
        access: SourceAccess,
        local_cluster: &Arc<Cluster>,
    ) -> Result<(Arc<Self>, Arc<Notify>), Error> {
        let spec = ValidatedSpec::parse(&application.spec)?;
        let mut namespace = application.namespace().unwrap_or_default();
        let mut accepted_server = None;
        if let ApplicationOrigin::Cluster = origin
            && let Some(action) = find_privileged_action(&spec, local_cluster, &access)
        {
            accepted_server =
                Some(require_accepted_spec(application, action, &local_cluster.kube_client).await?);
        }
        let destination = resolve_destination(&spec, &namespace, local_cluster).await?;
        // A tenant's own Secret may give the destination's name to another server.
        if let Some(server) = accepted_server
            && server != destination.server
        {
            return Err(Error::DestinationMismatch { server, namespace });
        }

        let (id, guard, max_objects) = match origin {
            ApplicationOrigin::Directory(inventory_name) => (
                ApplicationId::for_directory(&namespace, inventory_name),
                GuardMode::default(),
                MAX_DIRECTORY_RESOURCES,
            ),
            ApplicationOrigin::File | ApplicationOrigin::Cluster => {
                let guard = fetch_guard_mode(application, &spec, local_cluster).await;
                (
                    ApplicationId::from_application(application),
                    guard,
                    MAX_RESOURCES,
                )
            }
        };
        if namespace.is_empty() {
            namespace = local_cluster.kube_client.default_namespace().into();
        }
        let registry = Arc::new(ApplicationRegistry::new_standalone());
        let wakeup = registry.register_application(&id, spec.to_application_info(), Instant::now());
        let context = Self {
            id,
            name: application.name_any(),
            namespace,
            generation: 0,
            spec,
            permissions: Permissions::default(),
            guard,
            max_objects,
            waivers: parse_application_waivers(application),
            access,
            sources,
            client: destination.create_client(None),
            local_cluster: local_cluster.clone(),
            registry,
        };
        Ok((Arc::new(context), wakeup))
    }
}

/// Selects the local cluster, or else one that a cluster Secret in `namespace` describes.
async fn resolve_destination(
    spec: &ValidatedSpec,
    namespace: &str,
    local_cluster: &Arc<Cluster>,
) -> Result<Arc<Cluster>, Error> {
    let destination = &spec.raw.destination;
    if let Ok(cluster) = local_cluster.select_destination(destination, []) {
        return Ok(cluster);
    }
    let params = ListParams::default().labels(&format!("{SECRET_TYPE_LABEL}=cluster"));
    let secrets = Api::<Secret>::namespaced(local_cluster.kube_client.clone(), namespace)
        .list(&params)
        .await
        .map_err(|error| Error::ListClusterSecrets(error.into()))?;
    let candidates = secrets
        .iter()
        .map(ClusterSecret)
        .map(|secret| (secret, secret.connect(local_cluster).map(Arc::new)));
    Ok(local_cluster.select_destination(destination, candidates)?)
}

/// Resolves the guard mode from the projects that the user may list. The controller's result is the one
/// that is enforced.
async fn fetch_guard_mode(
    application: &Application,
    spec: &ValidatedSpec,
    local_cluster: &Cluster,
) -> GuardMode {
    let list = Api::<AppProject>::all(local_cluster.kube_client.clone())
        .list(&ListParams::default())
        .await;
    let projects = list.map_or_default(|list| list.items);
    let trusted_namespaces = projects
        .iter()
        .filter_map(AppProject::namespace)
        .chain(application.namespace())
        .collect();
    let index = Arc::new(ProjectIndex::new(trusted_namespaces, &projects));
    index
        .resolve_permissions(&application.metadata, &spec.raw.project)
        .unwrap_or_default()
        .guard
}
