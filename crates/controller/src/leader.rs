//! The reconcilers that only the leader runs, and the watches that trigger them.

use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use keymount_api::{PodStatus, watch_with_backoff};
use kube::api::PartialObjectMeta;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::applications;
use crate::context::ControllerContext;
use crate::leader_election::{LeaderLease, RENEWAL_MARGIN};
use crate::object_key::ObjectKey;
use crate::rollout_restart::{self, RestartQueue};
use crate::secret_sync::cache::{CachedMount, CachedSecret, SyncCache, WatchedKind};
use crate::secret_sync::provenance::{self, MANAGED_LABEL, SecretProvenance};
use crate::secret_sync::reconciler::{self, ResyncQueue};
use crate::secret_sync::service_account;

/// Runs the reconcilers during each period in which this replica is the leader.
///
/// Returns only if the election or a reconciler stops, which is a failure.
pub(crate) async fn run_while_elected(
    context: &Arc<ControllerContext>,
    is_leader: &mut watch::Receiver<bool>,
) {
    let lease = LeaderLease {
        client: &context.client,
        name: &context.config.service,
        identity: &context.config.pod_name,
    };
    while is_leader.wait_for(|is_leader| *is_leader).await.is_ok() {
        let Ok(expires_at) = timeout(RENEWAL_MARGIN, lease.wait_until_held()).await else {
            continue;
        };
        tracing::info!("acquired leadership");
        context.metrics.leader.set(1);
        let reconcilers = AbortOnDropHandle::new(tokio::spawn(run_reconcilers(context.clone())));
        tokio::select! {
            _ = is_leader.wait_for(|is_leader| !*is_leader) => tracing::warn!("lost leadership"),
            () = lease.wait_until_expired(expires_at) => {
                tracing::warn!("lost leadership: the Lease expired");
            }
            _ = reconcilers => return,
        }
        context.metrics.leader.set(0);
    }
}

/// Runs all reconcilers until one of them stops.
async fn run_reconcilers(context: Arc<ControllerContext>) {
    let cache = Arc::new(SyncCache::default());
    let (resync_queue, resync_controller) =
        reconciler::create_controller(context.clone(), cache.clone());
    let (restart_queue, restart_controller) =
        rollout_restart::create_controller(context.clone(), cache.clone());
    let dispatcher = EventDispatcher {
        cache: cache.clone(),
        resync_queue,
        restart_queue,
    };
    tokio::select! {
        () = dispatcher.dispatch_events(&context.client) => {}
        () = resync_controller => {}
        () = restart_controller => {}
        () = service_account::run_controller(&context, &cache) => {}
        () = applications::run_workers(context.clone()) => {}
    }
}

/// Applies watch events to the cache, and queues the work that each event requires.
///
/// It watches only pod statuses and the metadata of synced Secrets: no Pods and no Secret data.
struct EventDispatcher {
    cache: Arc<SyncCache>,
    resync_queue: ResyncQueue,
    restart_queue: RestartQueue,
}

impl EventDispatcher {
    async fn dispatch_events(&self, client: &Client) {
        let all_objects = watcher::Config::default();
        let managed_objects = watcher::Config::default().labels(&format!("{MANAGED_LABEL}=true"));
        let mut statuses = pin!(watch_with_backoff(Api::all(client.clone()), all_objects));
        let mut secrets = pin!(watch_with_backoff(
            Api::all(client.clone()),
            managed_objects
        ));
        loop {
            // The streams log their own errors and retry.
            tokio::select! {
                Some(result) = statuses.next() => {
                    if let Ok(event) = result {
                        self.handle_status_event(event);
                    }
                }
                Some(result) = secrets.next() => {
                    if let Ok(event) = result {
                        self.handle_secret_event(event);
                    }
                }
                else => return,
            }
        }
    }

    fn handle_status_event(&self, event: Event<PodStatus>) {
        match event {
            Event::Init => self.cache.begin_list(WatchedKind::PodStatus),
            Event::InitDone => self.handle_list_done(WatchedKind::PodStatus),
            Event::InitApply(status) | Event::Apply(status) => self.handle_status_applied(&status),
            Event::Delete(status) => self.handle_status_deleted(&status),
        }
    }

    fn handle_status_applied(&self, status: &PodStatus) {
        let report = status.to_report();
        let class = ObjectKey::new(&report.pod.namespace, &report.class);
        let mount = CachedMount {
            pod: report.pod.clone(),
            secret_names: report.secret_names.clone(),
            created_at: status.creation_timestamp().map(|time| time.0),
            status: report.status.clone(),
        };
        let previous = self.cache.insert_mount(&class, status.name_any(), mount);

        let previous_status = previous.map_or_default(|mount| mount.status);
        self.restart_queue
            .schedule_if_changed(&report, &previous_status);
        if !report.secret_names.is_empty() {
            self.resync_queue.schedule_check(&class);
        }
    }

    fn handle_status_deleted(&self, status: &PodStatus) {
        let report = status.to_report();
        let class = ObjectKey::new(&report.pod.namespace, &report.class);
        self.cache.remove_mount(&class, &status.name_any());

        self.restart_queue.cancel_check(&report);
        if !report.secret_names.is_empty() {
            // The pod may have been a Secret's source, so earlier failures must not delay the
            // check.
            self.resync_queue.reset_backoff(&class);
        }
    }

    fn handle_secret_event(&self, event: Event<PartialObjectMeta<Secret>>) {
        match event {
            Event::Init => self.cache.begin_list(WatchedKind::Secret),
            Event::InitDone => self.handle_list_done(WatchedKind::Secret),
            Event::InitApply(secret) => self.handle_secret_applied(&secret, false),
            Event::Apply(secret) => {
                let has_drifted = provenance::is_data_modified_externally(&secret.metadata);
                self.handle_secret_applied(&secret, has_drifted);
            }
            Event::Delete(secret) => self.handle_secret_deleted(&secret),
        }
    }

    fn handle_secret_applied(&self, secret: &PartialObjectMeta<Secret>, has_drifted: bool) {
        let SecretProvenance {
            class_name, source, ..
        } = SecretProvenance::from_metadata(&secret.metadata);
        let namespace = secret.namespace().unwrap_or_default();
        let key = ObjectKey::new(&namespace, secret.name_any());
        self.cache.insert_secret(
            key,
            CachedSecret {
                source,
                has_drifted,
            },
        );

        let Some(class_name) = class_name else { return };
        let class = ObjectKey::new(namespace, class_name);
        if has_drifted {
            self.handle_drift(&class);
        } else {
            self.resync_queue.schedule_check(&class);
        }
    }

    fn handle_secret_deleted(&self, secret: &PartialObjectMeta<Secret>) {
        let namespace = secret.namespace().unwrap_or_default();
        self.cache
            .remove_secret(&ObjectKey::new(&namespace, secret.name_any()));
        if let Some(class_name) = SecretProvenance::from_metadata(&secret.metadata).class_name {
            self.handle_drift(&ObjectKey::new(namespace, class_name));
        }
    }

    /// Notifies both possible sources that a Secret of `class` was deleted or modified.
    fn handle_drift(&self, class: &ObjectKey) {
        self.cache.notify_drift(class);
        self.resync_queue.reset_backoff(class);
    }

    fn handle_list_done(&self, kind: WatchedKind) {
        self.cache.finish_list(kind);
        for class in self.cache.list_mounted_classes() {
            self.resync_queue.schedule_check(&class);
        }
    }
}

#[cfg(test)]
mod tests;
