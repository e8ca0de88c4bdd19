//! API discovery: the kinds that a cluster serves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_api::application_status::ResourceKey;
use keymount_source::Capabilities;

use super::api_error::ApiError;
use super::api_resource::{ApiResource, format_api_version};

/// The maximum age of a discovery result that has every kind that an Application needs.
pub(crate) const DISCOVERY_MAX_AGE: Duration = Duration::from_secs(60);
/// The retry interval until the first request succeeds.
const INITIAL_RETRY_INTERVAL: Duration = Duration::from_secs(2);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(20);

/// The API resources that a cluster served at one time.
pub(crate) struct Discovery {
    pub(crate) requested_at: Instant,
    /// The versions of each group and kind, with the preferred version first.
    resources: BTreeMap<(String, String), Vec<Arc<ApiResource>>>,
    /// The groups whose API server did not respond, so that their kinds are unknown.
    pub(crate) unavailable_groups: BTreeSet<String>,
    pub(crate) capabilities: Arc<Capabilities>,
}

/// API discovery has never succeeded for a cluster.
#[derive(Debug, thiserror::Error)]
#[error("cannot list the kinds of {server}: {failure}")]
pub struct DiscoveryError {
    server: String,
    failure: DiscoveryFailure,
}

#[derive(Clone, Debug, thiserror::Error)]
enum DiscoveryFailure {
    #[error("no response")]
    Timeout,
    #[error("it is Kubernetes {0}, and 1.30 or later is needed")]
    UnsupportedVersion(String),
    #[error("{0}")]
    Api(Arc<ApiError>),
}

/// The last discovery result of a cluster. Concurrent callers share one request.
#[derive(Default)]
pub(super) struct DiscoveryCache(tokio::sync::Mutex<Option<CachedDiscovery>>);

struct CachedDiscovery {
    checked_at: Instant,
    /// The last success, or the last failure if there has been no success.
    result: Result<Arc<Discovery>, DiscoveryFailure>,
}

impl Discovery {
    fn new(
        requested_at: Instant,
        kubernetes_version: String,
        served: Vec<ApiResource>,
        unavailable_groups: BTreeSet<String>,
    ) -> Self {
        let mut api_names = BTreeSet::new();
        let mut resources = BTreeMap::<_, Vec<_>>::new();
        for resource in served {
            let api_version = format_api_version(&resource.group, &resource.version);
            api_names.insert(format!("{api_version}/{}", resource.kind));
            api_names.insert(api_version);
            let group_kind = (resource.group.clone(), resource.kind.clone());
            resources
                .entry(group_kind)
                .or_default()
                .push(Arc::new(resource));
        }
        let capabilities = Capabilities {
            version: kubernetes_version,
            apis: api_names.into_iter().collect(),
        };
        Self {
            requested_at,
            resources,
            unavailable_groups,
            capabilities: Arc::new(capabilities),
        }
    }

    /// Returns the served versions of a kind, with the preferred version first.
    pub(crate) fn list_versions(&self, group: &str, kind: &str) -> &[Arc<ApiResource>] {
        self.resources
            .get(&(group.into(), kind.into()))
            .map_or(&[], Vec::as_slice)
    }

    /// Finds `version` of the kind of `key`, or its preferred version if that one is no longer served.
    pub(crate) fn find_version_or_preferred(
        &self,
        key: &ResourceKey,
        version: &str,
    ) -> Option<Arc<ApiResource>> {
        let versions = self.list_versions(&key.group, &key.kind);
        let exact = versions.iter().find(|resource| resource.version == version);
        exact.or(versions.first()).cloned()
    }

    /// Iterates over the preferred version of each kind.
    pub(crate) fn iter_preferred(&self) -> impl Iterator<Item = &Arc<ApiResource>> {
        self.resources
            .values()
            .filter_map(|versions| versions.first())
    }
}

impl DiscoveryCache {
    /// Returns a result that is at most `max_age` old, or the last success if the request fails.
    pub(super) async fn get_or_fetch(
        &self,
        client: &kube::Client,
        server: &str,
        max_age: Duration,
    ) -> Result<Arc<Discovery>, DiscoveryError> {
        let now = Instant::now();
        let mut cached = self.0.lock().await;
        let result = match &*cached {
            Some(entry) if entry.is_fresh(max_age, now) => entry.result.clone(),
            expired => {
                let last_success = expired.as_ref().and_then(|entry| entry.result.clone().ok());
                let entry = CachedDiscovery::fetch(client, last_success).await;
                cached.insert(entry).result.clone()
            }
        };
        result.map_err(|failure| DiscoveryError {
            server: server.into(),
            failure,
        })
    }
}

impl CachedDiscovery {
    fn is_fresh(&self, max_age: Duration, now: Instant) -> bool {
        let max_age = match self.result {
            Ok(_) => max_age,
            Err(_) => max_age.min(INITIAL_RETRY_INTERVAL),
        };
        self.checked_at + max_age >= now
    }

    async fn fetch(client: &kube::Client, last_success: Option<Arc<Discovery>>) -> Self {
        let response =
            tokio::time::timeout(DISCOVERY_TIMEOUT, Box::pin(fetch_discovery(client))).await;
        match response.unwrap_or(Err(DiscoveryFailure::Timeout)) {
            Ok(mut discovery) => {
                // A render compares its capabilities by pointer, so equal ones must stay the same `Arc`.
                if let Some(previous) = last_success
                    && previous.capabilities == discovery.capabilities
                {
                    discovery.capabilities = previous.capabilities.clone();
                }
                Self {
                    checked_at: discovery.requested_at,
                    result: Ok(Arc::new(discovery)),
                }
            }
            // The time of the failure, so that callers that queued behind this request share it.
            Err(failure) => Self {
                checked_at: Instant::now(),
                result: last_success.ok_or(failure),
            },
        }
    }
}

async fn fetch_discovery(client: &kube::Client) -> Result<Discovery, DiscoveryFailure> {
    let requested_at = Instant::now();
    let (server_version, core_group, named_groups) = tokio::try_join!(
        client.apiserver_version(),
        client.list_core_api_versions_aggregated(),
        client.list_api_groups_aggregated(),
    )
    .map_err(|error| DiscoveryFailure::Api(Arc::new(error.into())))?;
    // The response of an older server parses as no kinds at all, which would mean that every object is gone.
    if core_group.items.is_empty() {
        return Err(DiscoveryFailure::UnsupportedVersion(
            server_version.git_version,
        ));
    }

    let mut served = Vec::new();
    let mut unavailable_groups = BTreeSet::new();
    for group in core_group.items.into_iter().chain(named_groups.items) {
        let group_name = group
            .metadata
            .and_then(|metadata| metadata.name)
            .unwrap_or_default();
        for version in group.versions {
            if version.freshness.as_deref() == Some("Stale") {
                unavailable_groups.insert(group_name.clone());
            }
            served.extend(version.resources.into_iter().filter_map(|resource| {
                let has_verb = |name: &str| resource.verbs.iter().any(|verb| verb == name);
                Some(ApiResource {
                    is_persisted: has_verb("list") && has_verb("delete"),
                    group: group_name.clone(),
                    version: version.version.clone()?,
                    kind: resource.response_kind?.kind?,
                    plural: resource.resource?,
                    is_namespaced: resource.scope? == "Namespaced",
                })
            }));
        }
    }
    Ok(Discovery::new(
        requested_at,
        server_version.git_version,
        served,
        unavailable_groups,
    ))
}

#[cfg(test)]
mod tests {
    use crate::cluster::Cluster;

    #[tokio::test]
    async fn server_without_aggregated_discovery_is_rejected() {
        let server = tower::service_fn(async |_| {
            let response =
                serde_json::json!({"gitVersion": "v1.29.4", "versions": ["v1"], "groups": []});
            http::Response::builder()
                .body(kube::client::Body::from(response.to_string().into_bytes()))
        });
        let cluster = Cluster::local(kube::Client::new(server, "system"));
        let error = cluster
            .fetch_capabilities()
            .await
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.contains("Kubernetes v1.29.4, and 1.30 or later"),
            "{error}"
        );
    }
}
