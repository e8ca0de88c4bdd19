//! Caches what administrators configure for Applications: AppProjects, repository credentials,
//! trusted certificates and host keys, and clusters.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keymount_api::application::ApplicationSpec;
use keymount_api::project::AppProject;
use keymount_gitops::{
    Cluster, ClusterSecret, ClusterSecretError, Error, Permissions, ProjectIndex,
};
use keymount_source::{RepositoryCredentials, SECRET_TYPE_LABEL, SourceAccess};
use kube::runtime::reflector::Store;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::context::ControllerContext;
use crate::object_cache::{ReflectorSet, select_by_name};

/// Every new snapshot causes every Application to be reconciled, so snapshots are rate-limited.
const MIN_SNAPSHOT_INTERVAL: Duration = Duration::from_millis(100);

/// Starts the watches and waits for their first lists. Returns a receiver of snapshots, and the
/// handle of the task that produces them.
pub(super) async fn watch_config(
    context: &ControllerContext,
    local_cluster: Arc<Cluster>,
) -> (watch::Receiver<Arc<ConfigSnapshot>>, AbortOnDropHandle<()>) {
    let client = &context.client;
    let mut reflectors = ReflectorSet::default();
    let labelled_secrets = watcher::Config::default().labels(SECRET_TYPE_LABEL);
    let stores = ConfigStores {
        projects: reflectors.spawn_reflector(Api::all(client.clone()), watcher::Config::default()),
        secrets: reflectors.spawn_reflector(Api::all(client.clone()), labelled_secrets),
        known_hosts: reflectors.spawn_reflector(
            Api::all(client.clone()),
            select_by_name("argocd-ssh-known-hosts-cm"),
        ),
        tls_certificates: reflectors.spawn_reflector(
            Api::all(client.clone()),
            select_by_name("argocd-tls-certs-cm"),
        ),
        trusted_namespaces: context.list_trusted_namespaces(),
        local_cluster,
    };
    let _ = tokio::join!(
        stores.projects.wait_until_ready(),
        stores.secrets.wait_until_ready(),
        stores.known_hosts.wait_until_ready(),
        stores.tls_certificates.wait_until_ready(),
    );

    let (sender, receiver) = watch::channel(Arc::new(stores.build_snapshot(&[])));
    let task = tokio::spawn(async move {
        loop {
            reflectors.wait_for_change().await;
            sender.send_modify(|snapshot| {
                *snapshot = Arc::new(stores.build_snapshot(&snapshot.clusters))
            });
            tokio::time::sleep(MIN_SNAPSHOT_INTERVAL).await;
        }
    });
    (receiver, AbortOnDropHandle::new(task))
}

/// The inputs of a [`ConfigSnapshot`].
struct ConfigStores {
    projects: Store<AppProject>,
    secrets: Store<Secret>,
    known_hosts: Store<ConfigMap>,
    tls_certificates: Store<ConfigMap>,
    trusted_namespaces: Vec<String>,
    local_cluster: Arc<Cluster>,
}

impl ConfigStores {
    /// Builds a snapshot. A cluster whose Secret is unchanged keeps its client from
    /// `previous_clusters`.
    fn build_snapshot(&self, previous_clusters: &[RegisteredCluster]) -> ConfigSnapshot {
        let mut secrets = self.secrets.state();
        secrets.sort_by_key(|secret| (secret.name_any(), secret.namespace()));
        let mut trust_config_maps = self.known_hosts.state();
        trust_config_maps.extend(self.tls_certificates.state());
        trust_config_maps.sort_by_key(|config_map| (config_map.name_any(), config_map.namespace()));

        let mut clusters = Vec::new();
        for secret in secrets
            .iter()
            .filter(|secret| self.is_trusted_cluster_secret(secret))
        {
            let connection = match previous_clusters
                .iter()
                .find(|cluster| cluster.secret.data == secret.data)
            {
                Some(unchanged) => unchanged.connection.clone(),
                None => ClusterSecret(secret)
                    .connect(&self.local_cluster)
                    .map(Arc::new),
            };
            clusters.push(RegisteredCluster {
                secret: secret.clone(),
                connection,
            });
        }

        let projects = self.projects.state();
        let projects = ProjectIndex::new(
            self.trusted_namespaces.clone(),
            projects.iter().map(Arc::as_ref),
        );
        ConfigSnapshot {
            projects: Arc::new(projects),
            local_cluster: self.local_cluster.clone(),
            secrets,
            trust_config_maps,
            clusters,
            credentials: Mutex::default(),
        }
    }

    fn is_trusted_cluster_secret(&self, secret: &Secret) -> bool {
        secret
            .labels()
            .get(SECRET_TYPE_LABEL)
            .is_some_and(|secret_type| secret_type == "cluster")
            && self
                .trusted_namespaces
                .contains(&secret.namespace().unwrap_or_default())
    }
}

/// The configuration at one point in time.
pub(super) struct ConfigSnapshot {
    pub(super) projects: Arc<ProjectIndex>,
    local_cluster: Arc<Cluster>,
    /// Repository and cluster Secrets, sorted by name and namespace.
    secrets: Vec<Arc<Secret>>,
    /// SSH host keys and TLS certificates, sorted by name and namespace.
    trust_config_maps: Vec<Arc<ConfigMap>>,
    clusters: Vec<RegisteredCluster>,
    /// Parsed on first use.
    credentials: Mutex<HashMap<CredentialScope, Arc<RepositoryCredentials>>>,
}

/// A cluster Secret, and the result of creating a client from it.
struct RegisteredCluster {
    secret: Arc<Secret>,
    connection: Result<Arc<Cluster>, ClusterSecretError>,
}

/// Determines which Secrets an Application may use.
#[derive(PartialEq, Eq, Hash)]
struct CredentialScope {
    tenant: Option<String>,
    /// The AppProject whose project-scoped Secrets are included.
    project: Option<String>,
}

impl CredentialScope {
    fn new(project: &str, permissions: &Permissions) -> Self {
        Self {
            tenant: permissions.tenant().map(str::to_owned),
            project: permissions
                .is_only_bound_by(project)
                .then(|| project.to_owned()),
        }
    }

    /// Returns whether `secret` is scoped to no project, or to the project of this scope.
    fn matches_project(&self, secret: &Secret) -> bool {
        let project = ClusterSecret(secret).get_value("project");
        project.is_empty() || self.project.as_deref() == Some(project)
    }
}

impl ConfigSnapshot {
    /// Returns the destination cluster of `spec`, among those that `permissions` allow.
    pub(super) fn select_cluster(
        &self,
        spec: &ApplicationSpec,
        permissions: &Permissions,
    ) -> Result<Arc<Cluster>, Error> {
        let scope = CredentialScope::new(&spec.project, permissions);
        let is_available = |secret: &Secret| {
            let is_local = ClusterSecret(secret).server() == self.local_cluster.server;
            scope.matches_project(secret) && (scope.tenant.is_none() || is_local)
        };
        let candidates = self
            .clusters
            .iter()
            .filter(|cluster| is_available(&cluster.secret))
            .map(|cluster| (ClusterSecret(&cluster.secret), cluster.connection.clone()));
        let result = self
            .local_cluster
            .select_destination(&spec.destination, candidates);
        result.map_err(|error| match scope.tenant {
            Some(tenant) => Error::TenantDestination { tenant, error },
            None => error.into(),
        })
    }

    /// Returns the credentials and restrictions for fetching the sources of an Application.
    pub(super) fn build_source_access(
        &self,
        project: &str,
        permissions: &Permissions,
    ) -> SourceAccess {
        let credentials = self
            .credentials
            .lock()
            .entry(CredentialScope::new(project, permissions))
            .or_insert_with_key(|scope| Arc::new(self.parse_credentials(scope)))
            .clone();
        let permissions = permissions.clone();
        SourceAccess {
            credentials,
            require_sandbox: permissions.is_restricted(),
            allow_local_urls: !permissions.is_restricted(),
            is_repository_allowed: Arc::new(move |url| permissions.check_repository(url).is_ok()),
        }
    }

    /// A tenant gets only the Secrets of its own namespace, but also the host keys and certificates
    /// of the trusted namespaces.
    fn parse_credentials(&self, scope: &CredentialScope) -> RepositoryCredentials {
        let is_trusted = |namespace: &String| self.projects.trusted_namespaces.contains(namespace);
        let is_in_scope = |namespace: &String| match &scope.tenant {
            Some(tenant) => tenant == namespace,
            None => is_trusted(namespace),
        };
        let secrets = self.secrets.iter().filter(|secret| {
            secret.metadata.namespace.as_ref().is_some_and(is_in_scope)
                && scope.matches_project(secret)
        });
        let config_maps = self.trust_config_maps.iter().filter(|config_map| {
            let namespace = config_map.metadata.namespace.as_ref();
            namespace.is_some_and(|namespace| is_in_scope(namespace) || is_trusted(namespace))
        });
        RepositoryCredentials::new(secrets.map(Arc::as_ref), config_maps.map(Arc::as_ref))
    }
}
