//! A destination cluster: its connection, API discovery and watches.

pub(crate) mod api_error;
pub(crate) mod api_resource;
pub(crate) mod client;
pub(crate) mod discovery;
pub(crate) mod secret;
pub(crate) mod watch;

use std::sync::Arc;
use std::time::Duration;

use keymount_api::application::{ApplicationDestination, IN_CLUSTER_SERVER};
use keymount_source::Capabilities;
use tokio::sync::Semaphore;

use self::client::ClusterClient;
use self::discovery::{Discovery, DiscoveryCache, DiscoveryError};
use self::secret::{ClusterSecret, ClusterSecretError};
use self::watch::WatchSet;

/// The ServiceAccount that a tenant's Applications impersonate, in the tenant's namespace.
const DEPLOYER_SERVICE_ACCOUNT: &str = "keymount-deployer";
const MAX_CONCURRENT_RECONCILES: usize = 12;

/// A Kubernetes cluster, with the caches that all Applications deployed to it share.
pub struct Cluster {
    /// The URL of the API server, as `spec.destination.server` gives it.
    pub server: String,
    /// The name that `spec.destination.name` selects.
    pub name: String,
    pub(crate) kube_client: kube::Client,
    /// The only namespaces that the credentials are valid for. Empty if they are unrestricted.
    pub(crate) namespaces: Vec<String>,
    allows_cluster_resources: bool,
    discovery: DiscoveryCache,
    watches: WatchSet,
    /// Limits concurrent reconciles, so that a slow cluster delays only its own Applications.
    pub(crate) reconcile_permits: Semaphore,
}

/// Why `spec.destination` selects no usable cluster.
#[derive(Debug, thiserror::Error)]
pub enum DestinationError {
    /// Both or neither of `server` and `name` are set.
    #[error("spec.destination needs one of server and name")]
    Ambiguous,
    /// No cluster has this server URL or name.
    #[error("spec.destination: no cluster Secret describes {0:?}")]
    NotFound(String),
    /// The Secret of the selected cluster is invalid.
    #[error(transparent)]
    InvalidSecret(#[from] ClusterSecretError),
}

impl Cluster {
    /// Creates the cluster that holds the Applications.
    pub fn local(kube_client: kube::Client) -> Self {
        Self {
            server: IN_CLUSTER_SERVER.into(),
            name: "in-cluster".into(),
            kube_client,
            namespaces: Vec::new(),
            allows_cluster_resources: true,
            discovery: DiscoveryCache::default(),
            watches: WatchSet::default(),
            reconcile_permits: Semaphore::new(MAX_CONCURRENT_RECONCILES),
        }
    }

    /// Creates a local cluster on which every request fails.
    #[cfg(test)]
    pub(crate) fn new_unreachable() -> Self {
        let service = tower::service_fn(async |_| {
            Err::<http::Response<kube::client::Body>, _>("unreachable")
        });
        Self::local(kube::Client::new(service, "system"))
    }

    /// Selects `destination` from `candidates`, which cluster Secrets describe, or else this cluster.
    pub fn select_destination<'a>(
        self: &Arc<Self>,
        destination: &ApplicationDestination,
        candidates: impl IntoIterator<Item = (ClusterSecret<'a>, Result<Arc<Self>, ClusterSecretError>)>,
    ) -> Result<Arc<Self>, DestinationError> {
        let server = destination.server.trim_end_matches('/');
        let name = destination.name.as_str();
        if server.is_empty() == name.is_empty() {
            return Err(DestinationError::Ambiguous);
        }
        let is_selected = |candidate_server: &str, candidate_name: &str| {
            if name.is_empty() {
                candidate_server == server
            } else {
                candidate_name == name
            }
        };
        for (secret, cluster) in candidates {
            if is_selected(secret.server(), secret.get_value("name")) {
                return Ok(cluster?);
            }
        }
        if is_selected(&self.server, &self.name) {
            return Ok(self.clone());
        }
        Err(DestinationError::NotFound(format!("{server}{name}")))
    }

    /// Returns whether this is the cluster that holds the Applications.
    pub fn is_local(&self) -> bool {
        self.server == IN_CLUSTER_SERVER
    }

    /// Returns whether the cluster's Secret allows `namespace`, which is empty for cluster scope.
    pub(crate) fn allows_namespace(&self, namespace: &str) -> bool {
        self.namespaces.is_empty()
            || self.namespaces.iter().any(|allowed| allowed == namespace)
            || (namespace.is_empty() && self.allows_cluster_resources)
    }

    /// Creates a client that impersonates the deployer of `tenant`, or that has this process's own
    /// permissions if `tenant` is `None`.
    pub fn create_client(self: &Arc<Self>, tenant: Option<&str>) -> ClusterClient {
        let user = tenant.map(|namespace| {
            format!("system:serviceaccount:{namespace}:{DEPLOYER_SERVICE_ACCOUNT}")
        });
        ClusterClient::new(self.clone(), user)
    }

    /// Returns the served API resources, at most `max_age` old. If the request fails, it returns the
    /// last successful result.
    pub(crate) async fn discover_resources(
        &self,
        max_age: Duration,
    ) -> Result<Arc<Discovery>, DiscoveryError> {
        self.discovery
            .get_or_fetch(&self.kube_client, &self.server, max_age)
            .await
    }

    /// Fetches the Kubernetes version and API versions that Helm charts can test for.
    pub async fn fetch_capabilities(&self) -> Result<Arc<Capabilities>, DiscoveryError> {
        let discovery = self.discover_resources(Duration::ZERO).await?;
        Ok(discovery.capabilities.clone())
    }
}
