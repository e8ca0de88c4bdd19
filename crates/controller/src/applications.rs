//! Reconciles Applications. The leader runs one worker for each, and every replica serves the Git
//! push webhook.

mod config_cache;
pub mod push_event;
pub(crate) mod webhook;
mod worker;
mod worker_set;

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use keymount_api::FIELD_MANAGER;
use keymount_common::backoff::Backoff;
use keymount_gitops::{
    ApiError, ApplicationRegistry, Cluster, ClusterClient, ObjectEndpoint, contains_fields,
};
use keymount_source::SourceCache;
use serde_json::Value;
use tokio::time::sleep;
use tower::BoxError;

use self::worker::WorkerContext;
use self::worker_set::WorkerSet;
use crate::context::ControllerContext;

const CRD_UPDATE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The number of parts of the poll interval over which the repositories are distributed.
const POLL_SLOT_COUNT: u32 = 16;

/// Runs the workers of all Applications. Returns only if they cannot start.
pub(crate) async fn run_workers(context: Arc<ControllerContext>) {
    let Some(directory) = &context.config.gitops.gitops_dir else {
        return std::future::pending().await;
    };
    let create_clients = || -> Result<_, BoxError> {
        let sources = SourceCache::new(directory)?;
        // Applies that hang could use every stream of a connection, so they do not share one with
        // the leader election and the injector.
        let local_cluster = Cluster::local(keymount_api::create_in_cluster_client()?);
        Ok((Arc::new(sources), Arc::new(local_cluster)))
    };
    let (sources, local_cluster) = match create_clients() {
        Ok(clients) => clients,
        Err(error) => {
            tracing::error!(%error, "cannot reconcile Applications");
            return;
        }
    };
    let registry = Arc::new(ApplicationRegistry::default());
    *context.application_registry.lock() = Arc::downgrade(&registry);

    update_crds(&local_cluster.create_client(None)).await;
    let (config, _config_task) = config_cache::watch_config(&context, local_cluster.clone()).await;

    let polling = poll_repositories(&registry, context.config.gitops.poll_interval);
    let mut workers = WorkerSet::new(WorkerContext {
        controller: context,
        registry: registry.clone(),
        local_cluster,
        sources,
        config,
    });
    tokio::join!(workers.watch_applications(), polling);
}

/// Updates keymount's CRDs, which Helm installs but never upgrades. Retries until it succeeds.
async fn update_crds(client: &ClusterClient) {
    for crd in keymount_api::generate_keymount_crds() {
        let name = crd["metadata"]["name"].as_str().unwrap_or_default();
        let mut failure_count = 0;
        while let Err(error) = apply_crd_if_outdated(client, name, &crd).await {
            tracing::warn!(name, %error, "cannot update a CRD yet");
            failure_count += 1;
            sleep(CRD_UPDATE_BACKOFF.compute_jittered_delay(failure_count)).await;
        }
    }
}

async fn apply_crd_if_outdated(
    client: &ClusterClient,
    name: &str,
    desired: &Value,
) -> Result<(), ApiError> {
    let endpoint = ObjectEndpoint::new::<CustomResourceDefinition>(None, name);
    let live = client.get(&endpoint).await?;
    if !live.is_some_and(|live| contains_fields(&live["spec"], &desired["spec"])) {
        client.apply(&endpoint, FIELD_MANAGER, desired).await?;
    }
    Ok(())
}

/// Refreshes each repository once in each `interval`, at an offset that depends on its key.
async fn poll_repositories(registry: &ApplicationRegistry, interval: Duration) {
    let slot_duration = interval.max(MIN_POLL_INTERVAL) / POLL_SLOT_COUNT;
    for slot in (0..POLL_SLOT_COUNT).cycle() {
        sleep(slot_duration).await;
        for repository in registry.list_repositories() {
            if compute_poll_slot(&repository) == slot {
                registry.refresh_repository(&repository, |_| true, Instant::now());
            }
        }
    }
}

fn compute_poll_slot(repository: &str) -> u32 {
    repository.bytes().map(u32::from).sum::<u32>() % POLL_SLOT_COUNT
}
