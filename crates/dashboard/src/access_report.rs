//! The Vault paths that each workload requests. A report takes ten list requests, so it is built on
//! demand and cached briefly instead of being watched.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_api::query_with_namespace_fallback;
use keymount_plan::VaultConfig;
use keymount_policy::requirements::{AccessRequirements, list_cluster_manifests};
use kube::Client;
use tokio::sync::Mutex;

use crate::watch_cache::ListError;

pub(crate) const REPORT_TTL: Duration = Duration::from_secs(10);

/// The access requirements of the cluster's workloads at one point in time.
pub(crate) struct AccessReport {
    pub(crate) requirements: Result<AccessRequirements, ListError>,
    /// The namespace to which the report is limited, if any.
    pub(crate) namespace: Option<String>,
    created_at: Instant,
}

/// The latest [`AccessReport`].
pub(crate) struct AccessReportCache {
    client: Client,
    namespace: Option<String>,
    /// Locked while a report is built, so that concurrent requests share it.
    latest: Mutex<Option<Arc<AccessReport>>>,
}

impl AccessReportCache {
    pub(crate) fn new(client: Client, namespace: Option<String>) -> Self {
        Self {
            client,
            namespace,
            latest: Mutex::default(),
        }
    }

    /// Returns a report that is no older than [`REPORT_TTL`].
    pub(crate) async fn load_report(&self) -> Arc<AccessReport> {
        let mut latest = self.latest.lock().await;
        if let Some(report) = &*latest
            && report.created_at.elapsed() < REPORT_TTL
        {
            return report.clone();
        }
        let report = Arc::new(self.build_report().await);
        *latest = Some(report.clone());
        report
    }

    async fn build_report(&self) -> AccessReport {
        let list_manifests = |namespace| list_cluster_manifests(&self.client, namespace);
        let (namespace, manifests) =
            query_with_namespace_fallback(&self.client, self.namespace.as_deref(), list_manifests)
                .await;
        let requirements = tokio::task::block_in_place(|| {
            let vault_config = VaultConfig::default().or_unrestricted();
            Ok(AccessRequirements::from_manifests(
                &manifests?,
                &vault_config,
                None,
            ))
        });
        AccessReport {
            requirements,
            namespace: namespace.map(String::from),
            created_at: Instant::now(),
        }
    }
}
