//! This node's SecretProviderClassPodStatus objects, written in the background and only on change.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use keymount_api::{
    FIELD_MANAGER, PodRef, PodStatus, REFRESH_ANNOTATION, VolumeReport, describe_error,
    has_status_code, watch_with_backoff,
};
use keymount_common::backoff::Backoff;
use keymount_common::clock;
use kube::api::{DeleteParams, Patch, PatchParams, TypeMeta};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, watch};
use tokio_util::task::TaskTracker;

/// How long writes yield to publish and unpublish calls, for which pods are waiting.
const MAX_WRITE_DELAY: Duration = Duration::from_secs(2);
const CALL_POLL_INTERVAL: Duration = Duration::from_millis(20);
const WRITE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// The HTTP statuses of a rejected write, such as in a terminating namespace or by a webhook.
const NON_RETRYABLE_STATUSES: [u16; 5] = [400, 403, 404, 413, 422];

/// A value of the refresh annotation.
#[derive(Clone)]
pub(crate) struct RefreshRequest {
    pub value: String,
    /// When this node first saw the value.
    pub observed_at: SystemTime,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct StatusKey {
    namespace: String,
    name: String,
}

impl StatusKey {
    fn new(pod: &PodRef, class: &str) -> Self {
        Self {
            namespace: pod.namespace.clone(),
            name: PodStatus::format_name(pod, class),
        }
    }
}

/// A summary of a status that the API server has.
#[derive(Default)]
struct LiveStatus {
    report_digest: u64,
    pod_uid: String,
    refresh_request: Option<RefreshRequest>,
}

type LiveStatuses = HashMap<StatusKey, LiveStatus>;

enum StatusChange {
    Write(Box<VolumeReport>),
    Delete { pod_uid: String },
}

#[derive(Default)]
struct WriterState {
    /// `None` until the initial list has completed.
    live_statuses: Option<LiveStatuses>,
    pending_changes: HashMap<StatusKey, StatusChange>,
}

/// A status with the `apiVersion` and `kind` that server-side apply requires.
#[derive(Debug, Serialize)]
struct StatusPatch {
    #[serde(flatten)]
    types: TypeMeta,
    #[serde(flatten)]
    status: PodStatus,
}

/// Queues status changes, writes them one at a time, and watches the statuses for refresh requests.
pub(crate) struct PodStatusWriter {
    kube: Client,
    node_name: String,
    hasher: RandomState,
    state: Mutex<WriterState>,
    write_trigger: Notify,
    refresh_requests: watch::Sender<()>,
}

impl PodStatusWriter {
    /// Starts the watch and the write loop. Writes yield to `active_calls`.
    pub(crate) fn spawn(kube: Client, node_name: String, active_calls: TaskTracker) -> Arc<Self> {
        let writer = Arc::new(Self {
            kube,
            node_name,
            hasher: RandomState::new(),
            state: Mutex::default(),
            write_trigger: Notify::new(),
            refresh_requests: watch::Sender::default(),
        });
        tokio::spawn(writer.clone().run_watch_loop());
        tokio::spawn(writer.clone().run_write_loop(active_calls));
        writer
    }

    pub(crate) fn enqueue_write(&self, report: VolumeReport) {
        let key = StatusKey::new(&report.pod, &report.class);
        self.state
            .lock()
            .pending_changes
            .insert(key, StatusChange::Write(Box::new(report)));
        self.write_trigger.notify_one();
    }

    pub(crate) fn enqueue_delete(&self, pod: &PodRef, class: &str) {
        let key = StatusKey::new(pod, class);
        let mut state = self.state.lock();
        // A StatefulSet's next pod has the same name, and may have queued its status already.
        if let Some(StatusChange::Write(report)) = state.pending_changes.get(&key)
            && report.pod.uid != pod.uid
        {
            return;
        }
        state.pending_changes.insert(
            key,
            StatusChange::Delete {
                pod_uid: pod.uid.clone(),
            },
        );
        self.write_trigger.notify_one();
    }

    pub(crate) fn get_refresh_request(&self, pod: &PodRef, class: &str) -> Option<RefreshRequest> {
        let state = self.state.lock();
        state
            .live_statuses
            .as_ref()?
            .get(&StatusKey::new(pod, class))?
            .refresh_request
            .clone()
    }

    /// Returns a receiver that changes when any status may have a new refresh request.
    pub(crate) fn subscribe_to_refresh_requests(&self) -> watch::Receiver<()> {
        self.refresh_requests.subscribe()
    }

    /// Writes one change at a time, so that a burst of mounts causes no burst of API requests.
    async fn run_write_loop(self: Arc<Self>, active_calls: TaskTracker) {
        let mut failure_count = 0;
        loop {
            let Some((key, change)) = self.take_next_change() else {
                self.write_trigger.notified().await;
                wait_for_idle_calls(&active_calls).await;
                continue;
            };
            match self.apply_change(&key, &change).await {
                Ok(()) => failure_count = 0,
                // The change is dropped. The pod's next report queues it again.
                Err(error)
                    if NON_RETRYABLE_STATUSES
                        .iter()
                        .any(|&code| has_status_code(&error, code)) =>
                {
                    let error = describe_error(&error);
                    tracing::warn!(name = key.name, error, "cannot write a pod status");
                }
                Err(error) => {
                    failure_count += 1;
                    let error = describe_error(&error);
                    tracing::warn!(name = key.name, error, "cannot write a pod status yet");
                    self.state
                        .lock()
                        .pending_changes
                        .entry(key)
                        .or_insert(change);
                    tokio::time::sleep(WRITE_BACKOFF.compute_jittered_delay(failure_count)).await;
                }
            }
        }
    }

    /// Removes and returns a pending change that differs from the live status.
    fn take_next_change(&self) -> Option<(StatusKey, StatusChange)> {
        let WriterState {
            live_statuses,
            pending_changes,
        } = &mut *self.state.lock();
        let live_statuses = live_statuses.as_ref()?;
        loop {
            // The order is random, so that a change that always fails cannot starve the others.
            let key = fastrand::choice(pending_changes.keys())?.clone();
            let change = pending_changes.remove(&key)?;
            let live = live_statuses.get(&key);
            let is_needed = match &change {
                StatusChange::Write(report) => {
                    live.is_none_or(|live| live.report_digest != self.hasher.hash_one(report))
                }
                StatusChange::Delete { pod_uid } => {
                    live.is_some_and(|live| live.pod_uid == *pod_uid)
                }
            };
            if is_needed {
                return Some((key, change));
            }
        }
    }

    async fn apply_change(&self, key: &StatusKey, change: &StatusChange) -> kube::Result<()> {
        let statuses = Api::<PodStatus>::namespaced(self.kube.clone(), &key.namespace);
        match change {
            StatusChange::Delete { .. } => {
                match statuses.delete(&key.name, &DeleteParams::default()).await {
                    Err(error) if !has_status_code(&error, 404) => Err(error),
                    _ => Ok(()),
                }
            }
            StatusChange::Write(report) => {
                let patch = Patch::Apply(StatusPatch {
                    types: TypeMeta::resource::<PodStatus>(),
                    status: report.clone().into_status(&self.node_name),
                });
                let parameters = PatchParams::apply(FIELD_MANAGER).force();
                let written = statuses.patch(&key.name, &parameters, &patch).await?;
                if let Some(live_statuses) = &mut self.state.lock().live_statuses {
                    self.record_live_status(live_statuses, &written);
                }
                Ok(())
            }
        }
    }

    async fn run_watch_loop(self: Arc<Self>) {
        let selector = PodStatus::format_node_selector(&self.node_name);
        let config = watcher::Config::default().labels(&selector).any_semantic();
        let mut events = pin!(watch_with_backoff(
            Api::<PodStatus>::all(self.kube.clone()),
            config
        ));
        let mut listed_statuses = LiveStatuses::new();
        while let Some(event) = events.next().await {
            let Ok(event) = event else { continue };
            let mut state = self.state.lock();
            match (event, &mut state.live_statuses) {
                (Event::Init, _) => listed_statuses.clear(),
                (Event::InitApply(status), _) => {
                    self.record_watched_status(&mut listed_statuses, &status)
                }
                (Event::InitDone, live_statuses) => {
                    *live_statuses = Some(std::mem::take(&mut listed_statuses));
                    self.refresh_requests.send_replace(());
                    self.write_trigger.notify_one();
                }
                (Event::Apply(status), Some(live_statuses)) => {
                    self.record_watched_status(live_statuses, &status)
                }
                (Event::Delete(status), Some(live_statuses)) => {
                    let namespace = status.namespace().unwrap_or_default();
                    live_statuses.remove(&StatusKey {
                        namespace,
                        name: status.name_any(),
                    });
                }
                (Event::Apply(_) | Event::Delete(_), None) => {}
            }
        }
    }

    fn record_live_status<'a>(
        &self,
        statuses: &'a mut LiveStatuses,
        status: &PodStatus,
    ) -> &'a mut LiveStatus {
        let report = status.to_report();
        let key = StatusKey {
            namespace: report.pod.namespace.clone(),
            name: status.name_any(),
        };
        let live = statuses.entry(key).or_default();
        live.report_digest = self.hasher.hash_one(&report);
        live.pod_uid = report.pod.uid;
        live
    }

    /// Also records the refresh annotation. Only the watch does that, because its events are
    /// ordered.
    fn record_watched_status(&self, statuses: &mut LiveStatuses, status: &PodStatus) {
        let live = self.record_live_status(statuses, status);
        let value = status.annotations().get(REFRESH_ANNOTATION);
        if value != live.refresh_request.as_ref().map(|request| &request.value) {
            live.refresh_request = value.map(|value| RefreshRequest {
                value: value.clone(),
                observed_at: clock::now(),
            });
            self.refresh_requests.send_replace(());
        }
    }
}

/// Waits until no publish or unpublish call is running, for at most `MAX_WRITE_DELAY`.
async fn wait_for_idle_calls(active_calls: &TaskTracker) {
    let started_at = clock::now();
    while !active_calls.is_empty() && clock::elapsed_since(started_at) < MAX_WRITE_DELAY {
        tokio::time::sleep(CALL_POLL_INTERVAL).await;
    }
}
