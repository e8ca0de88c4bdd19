//! The lock of a pod, and the background task that keeps its volumes current.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{pending, select_all};
use keymount_api::class_cache::ClassState;
use keymount_common::backoff::Backoff;
use keymount_common::clock;
use keymount_secrets::RefreshMode;
use tokio::sync::{Mutex, MutexGuard, Notify, watch};

use super::{PodState, TaskStatus};
use crate::context::NodeContext;
use crate::error::VolumeError;
use crate::filesystem::TargetPath;
use crate::metrics::VolumeMetrics;
use crate::volume::Volume;

const SECRET_SYNC_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(250), Duration::from_secs(30));

/// Owns the state of one pod. Its task runs from the first volume's mount to the last one's
/// removal.
#[derive(Default)]
pub(crate) struct PodWorker {
    /// Locked for each publish, unpublish and refresh, so that they cannot interleave.
    state: Mutex<PodState>,
    /// A copy for the gauges, because a scrape must not wait for Vault.
    pub volume_metrics: parking_lot::Mutex<Vec<VolumeMetrics>>,
    refresh_trigger: Notify,
    sync_trigger: Notify,
}

impl PodWorker {
    /// Locks the pod's state. After [`Self::stop_task`], this never completes.
    pub(crate) async fn lock_state(&self) -> MutexGuard<'_, PodState> {
        let state = self.state.lock().await;
        if state.task_status == TaskStatus::Stopped {
            pending::<()>().await;
        }
        state
    }

    /// Makes the task examine `state` again, and spawns the task if it is not running.
    pub(crate) fn wake_task(self: &Arc<Self>, state: &mut PodState, node: &Arc<NodeContext>) {
        if state.task_status != TaskStatus::Idle || state.volumes.is_empty() {
            self.refresh_trigger.notify_one();
            return;
        }
        state.task_status = TaskStatus::Running;
        let worker = self.clone();
        let node = node.clone();
        // The loops run concurrently, so that a slow controller never delays a refresh.
        tokio::spawn(async move {
            tokio::select! {
                () = worker.run_refresh_loop(&node) => {}
                () = worker.run_secret_sync_loop(&node) => {}
            }
        });
    }

    /// Extends the pod's short leases for a restart, and then blocks all further work on the pod.
    pub(crate) async fn stop_task(&self, node: &NodeContext) {
        let mut state = self.lock_state().await;
        Box::pin(state.refresh_volumes(node, RefreshMode::Shutdown)).await;
        state.task_status = TaskStatus::Stopped;
    }

    /// Refreshes and reports the pod's volumes at each deadline or change, until none is left.
    async fn run_refresh_loop(&self, node: &NodeContext) {
        let mut refresh_requests = node.statuses.subscribe_to_refresh_requests();
        loop {
            let mut state = self.lock_state().await;
            // The subscription precedes the refresh, so that no edit during the refresh is missed.
            let mut classes = subscribe_to_classes(&state.volumes);
            // The future is boxed, so that an idle pod does not hold its memory.
            Box::pin(state.refresh_volumes(node, RefreshMode::Scheduled)).await;
            *self.volume_metrics.lock() = state.report_volumes(node);
            if state.volumes.is_empty() {
                state.task_status = TaskStatus::Idle;
                return;
            }
            if state.volumes.iter().any(Volume::needs_secret_sync) {
                self.sync_trigger.notify_one();
            }
            let next_refresh_time = state.compute_next_refresh_time();
            let renewals = state.secrets.notifier.clone();
            drop(state);

            tokio::select! {
                () = clock::sleep_until(next_refresh_time) => {}
                () = self.refresh_trigger.notified() => {}
                () = renewals.notified() => {}
                _ = refresh_requests.changed() => {}
                () = wait_for_class_change(&mut classes) => {}
            }
        }
    }

    /// Syncs the `secretObjects` of each volume that needs it, and retries failures with backoff.
    async fn run_secret_sync_loop(&self, node: &NodeContext) {
        let mut failure_count = 0;
        loop {
            let targets = self.lock_state().await.list_unsynced_targets();
            let mut has_failed = false;
            for target in targets {
                if Box::pin(self.sync_secret_objects(node, &target))
                    .await
                    .is_err()
                {
                    has_failed = true;
                }
            }
            if has_failed {
                failure_count += 1;
                tokio::time::sleep(SECRET_SYNC_BACKOFF.compute_jittered_delay(failure_count)).await;
            } else {
                failure_count = 0;
                self.sync_trigger.notified().await;
            }
        }
    }

    /// Sends a volume's files to the controller. The volume has started once that succeeds.
    ///
    /// The pod's lock is not held during the request.
    pub(crate) async fn sync_secret_objects(
        &self,
        node: &NodeContext,
        target: &TargetPath,
    ) -> Result<(), VolumeError> {
        let Some(pending_sync) = self.lock_state().await.begin_secret_sync(target)? else {
            return Ok(());
        };
        let result = pending_sync.send_request(node).await;

        let mut state = self.lock_state().await;
        if let Some(volume) = state.find_volume_mut(target) {
            volume.record_secret_sync_result(&result, node);
            state.save_record(node);
            self.refresh_trigger.notify_one();
        }
        result
    }
}

fn subscribe_to_classes(volumes: &[Volume]) -> Vec<watch::Receiver<ClassState>> {
    let mut receivers = Vec::new();
    for watch in volumes
        .iter()
        .filter_map(|volume| volume.runtime.class_watch.as_ref())
    {
        let mut receiver = watch.state.clone();
        receiver.mark_unchanged();
        receivers.push(receiver);
    }
    receivers
}

async fn wait_for_class_change(classes: &mut [watch::Receiver<ClassState>]) {
    if classes.is_empty() {
        return pending().await;
    }
    let _ = select_all(classes.iter_mut().map(|class| class.changed().boxed())).await;
}
