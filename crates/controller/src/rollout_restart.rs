//! Restarts a workload when a running pod needs new secrets.
//!
//! A pod with `keymount.dev/on-change: restart` gets one rollout when its files change. Any pod
//! gets one when a credential in its environment is about to expire, unless the annotation is
//! `none`.
//!
//! Restarts cannot loop: only a pod of the current template counts, and a new pod has seen no
//! change.

mod workload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use keymount_api::event::{EventReason, emit_event};
use keymount_api::{
    PodRef, PodStatus, RefreshResult, VolumeReport, VolumeStatus, describe_error, has_status_code,
    is_valid_name, request_refresh,
};
use keymount_common::clock;
use kube::ResourceExt;
use kube::runtime::controller::{self, Action};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use self::workload::{ON_CHANGE_ANNOTATION, Workload};
use crate::context::ControllerContext;
use crate::object_key::ObjectKey;
use crate::pod;
use crate::secret_sync::cache::SyncCache;
use crate::work_queue::{WorkItem, WorkQueue, requeue_at};

/// The delay after an API error, and after a restart was deferred.
const RETRY_DELAY: Duration = Duration::from_secs(10);
const CONFLICT_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The time that a node has to report the result of a refresh.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(15);

/// A pending check of whether one volume of a pod requires a restart.
struct RestartCheck {
    pod: PodRef,
    class_name: String,
    not_before: Mutex<SystemTime>,
}

impl RestartCheck {
    /// Postpones this check by `delay`, and returns the action that runs it again.
    fn retry_after(&self, delay: Duration) -> Action {
        let retry_at = clock::now() + delay;
        *self.not_before.lock() = retry_at;
        requeue_at(retry_at)
    }
}

/// Schedules checks for the controller that [`create_controller`] returns.
pub(crate) struct RestartQueue(Arc<WorkQueue<RestartCheck>>);

impl RestartQueue {
    /// Schedules a check for now if the volume's files have changed since `previous`, or for its
    /// rollout time if that has changed. A pending check is never postponed.
    pub(crate) fn schedule_if_changed(&self, report: &VolumeReport, previous: &VolumeStatus) {
        let current = &report.status;
        let mut not_before = if current.changed_at != previous.changed_at {
            clock::now()
        } else if current.rollout_at != previous.rollout_at
            && let Some(rollout_at) = current.parse_rollout_time()
        {
            rollout_at
        } else {
            return;
        };

        let key = build_check_key(report);
        if let Some(pending) = self.0.get_item(&key) {
            not_before = not_before.min(*pending.not_before.lock());
        }
        let check = RestartCheck {
            pod: report.pod.clone(),
            class_name: report.class.clone(),
            not_before: Mutex::new(not_before),
        };
        self.0.insert_item(&key, check);
    }

    pub(crate) fn cancel_check(&self, report: &VolumeReport) {
        self.0.remove_item(&build_check_key(report));
    }
}

fn build_check_key(VolumeReport { pod, class, .. }: &VolumeReport) -> ObjectKey {
    ObjectKey::new(&pod.namespace, format!("{}/{}/{class}", pod.name, pod.uid))
}

/// Returns the queue of checks, and the future that runs them one at a time.
pub(crate) fn create_controller(
    context: Arc<ControllerContext>,
    cache: Arc<SyncCache>,
) -> (RestartQueue, impl Future<Output = ()>) {
    let (queue, controller) = WorkQueue::with_controller();
    let reconciler = RestartReconciler {
        context,
        cache,
        queue: queue.clone(),
        deferred_workloads: Mutex::default(),
    };
    let results = controller
        .with_config(controller::Config::default().concurrency(1))
        .run(reconcile_check, handle_error, Arc::new(reconciler));
    (RestartQueue(queue), results.for_each(|_| async {}))
}

async fn reconcile_check(
    check: Arc<WorkItem<RestartCheck>>,
    reconciler: Arc<RestartReconciler>,
) -> kube::Result<Action> {
    let not_before = *check.not_before.lock();
    if not_before > clock::now() {
        return Ok(requeue_at(not_before));
    }
    match reconciler.evaluate_restart(&check).await? {
        RestartOutcome::RetryAfter(delay) => return Ok(check.retry_after(delay)),
        RestartOutcome::Skipped => reconciler.queue.complete_item(&check),
        RestartOutcome::Restarted => {
            reconciler.queue.complete_item(&check);
            // Checks run one at a time, so this also delays the restart of any other workload.
            sleep(reconciler.context.config.restart_pace).await;
        }
    }
    Ok(Action::await_change())
}

fn handle_error(
    check: Arc<WorkItem<RestartCheck>>,
    error: &kube::Error,
    _: Arc<RestartReconciler>,
) -> Action {
    tracing::warn!(pod = %check.pod, error = describe_error(error), "cannot restart yet");
    check.retry_after(RETRY_DELAY)
}

/// The result of one check.
enum RestartOutcome {
    Skipped,
    Restarted,
    RetryAfter(Duration),
}

/// The value of a pod's `keymount.dev/on-change` annotation.
#[derive(Clone, Copy, PartialEq)]
enum RestartPolicy {
    /// `none`.
    Never,
    /// The annotation is absent.
    OnExpiry,
    /// `restart`.
    OnChangeOrExpiry,
}

impl RestartPolicy {
    /// Returns `None` if the annotation has an unknown value.
    fn from_pod(pod: &Pod) -> Option<Self> {
        match pod
            .annotations()
            .get(ON_CHANGE_ANNOTATION)
            .map(|value| value.trim())
        {
            None => Some(Self::OnExpiry),
            Some("none") => Some(Self::Never),
            Some("restart") => Some(Self::OnChangeOrExpiry),
            Some(_) => None,
        }
    }
}

/// The reason that a required restart must wait.
#[derive(Debug, thiserror::Error)]
enum DeferralReason {
    #[error("a rollout is paused or in progress")]
    RolloutInProgress,
    #[error("the pod's node has not confirmed that Vault serves it")]
    RefreshTimedOut,
    #[error("{message}")]
    RefreshFailed { message: String },
}

struct RestartReconciler {
    context: Arc<ControllerContext>,
    cache: Arc<SyncCache>,
    queue: Arc<WorkQueue<RestartCheck>>,
    /// The next attempt for each deferred workload, by UID. A workload is verified once per retry,
    /// regardless of how many pods it has.
    deferred_workloads: Mutex<HashMap<String, SystemTime>>,
}

impl RestartReconciler {
    async fn evaluate_restart(&self, check: &RestartCheck) -> kube::Result<RestartOutcome> {
        let Some(pod) = self.fetch_running_pod(&check.pod).await? else {
            return Ok(RestartOutcome::Skipped);
        };
        let policy = match RestartPolicy::from_pod(&pod) {
            Some(RestartPolicy::Never) => return Ok(RestartOutcome::Skipped),
            Some(policy) => policy,
            None => {
                self.emit_pod_event(
                    &check.pod,
                    &format!("{ON_CHANGE_ANNOTATION} must be restart or none"),
                );
                return Ok(RestartOutcome::Skipped);
            }
        };

        let status = self
            .cache
            .get_volume_status(&check.pod, &check.class_name)
            .unwrap_or_default();
        let time_until_rollout = status.parse_rollout_time().map(clock::duration_until);
        let is_expiring = time_until_rollout == Some(Duration::ZERO);
        let has_changed = policy == RestartPolicy::OnChangeOrExpiry && status.changed_at.is_some();
        if !is_expiring && !has_changed {
            return Ok(
                time_until_rollout.map_or(RestartOutcome::Skipped, RestartOutcome::RetryAfter)
            );
        }

        let Some(workload) = self.find_restartable_workload(&check.pod, &pod).await? else {
            return Ok(RestartOutcome::Skipped);
        };
        let delay = self.compute_restart_delay(&workload, is_expiring);
        if !delay.is_zero() {
            // An expiring credential overrides the restart interval, so check again at its rollout
            // time.
            let delay = match time_until_rollout {
                Some(time_until_rollout) if !is_expiring => delay.min(time_until_rollout),
                _ => delay,
            };
            return Ok(RestartOutcome::RetryAfter(delay));
        }
        if let Some(reason) = self.find_deferral_reason(check, &workload).await? {
            self.defer_restart(&workload, &reason);
            return Ok(RestartOutcome::RetryAfter(RETRY_DELAY));
        }
        self.restart_workload(check, &workload).await
    }

    async fn fetch_running_pod(&self, pod_ref: &PodRef) -> kube::Result<Option<Pod>> {
        if !is_valid_name(&pod_ref.name) {
            return Ok(None);
        }
        let pod = self
            .context
            .create_api::<Pod>(&pod_ref.namespace)
            .get_opt(&pod_ref.name)
            .await?;
        Ok(pod.filter(|pod| pod::has_uid(pod, &pod_ref.uid) && !pod::is_terminated(pod)))
    }

    /// Returns the workload whose rollout would replace `pod`, unless a rollout already does.
    /// Emits an Event if the user has to replace the pod.
    async fn find_restartable_workload(
        &self,
        pod_ref: &PodRef,
        pod: &Pod,
    ) -> kube::Result<Option<Workload>> {
        let Some(workload) = Workload::fetch_owner(&self.context.client, pod).await? else {
            self.emit_pod_event(
                pod_ref,
                "It needs a restart for its secrets, but only a Deployment, StatefulSet \
                 or DaemonSet is restarted",
            );
            return Ok(None);
        };
        if workload.is_excluded_from_rollouts(&pod_ref.name) {
            self.emit_pod_event(
                pod_ref,
                "It needs a restart for its secrets, but its update strategy does not \
                 replace it. Delete the pod",
            );
            return Ok(None);
        }
        if !workload.matches_current_template(pod) {
            return Ok(None);
        }
        Ok(Some(workload))
    }

    /// Returns the time until both `--restart-interval` and any deferral allow a restart.
    fn compute_restart_delay(&self, workload: &Workload, is_expiring: bool) -> Duration {
        let deferred_until = self.deferred_workloads.lock().get(workload.uid()).copied();
        let mut delay = deferred_until.map_or(Duration::ZERO, clock::duration_until);
        if !is_expiring && let Some(restarted_at) = workload.parse_last_restart_time() {
            delay = delay.max(clock::duration_until(
                restarted_at + self.context.config.restart_interval,
            ));
        }
        delay
    }

    /// Verifies that replacement pods could start. The node logs in again and reads each of the
    /// pod's classes, as it would for a new pod.
    async fn find_deferral_reason(
        &self,
        check: &RestartCheck,
        workload: &Workload,
    ) -> kube::Result<Option<DeferralReason>> {
        if workload.is_rollout_in_progress() {
            return Ok(Some(DeferralReason::RolloutInProgress));
        }
        let pod = &check.pod;
        let statuses = self.context.create_api::<PodStatus>(&pod.namespace);
        let mut class_names = self.cache.list_pod_classes(pod);
        class_names.insert(check.class_name.clone());
        for class_name in class_names {
            let request =
                request_refresh(&statuses, &PodStatus::format_name(pod, &class_name)).await?;
            let refresh = self
                .cache
                .wait_for_volume_status(pod, &class_name, |status| {
                    Some(match status.get_refresh_result(&request)? {
                        RefreshResult::Succeeded => Ok(()),
                        RefreshResult::Failed(message) => Err(DeferralReason::RefreshFailed {
                            message: message.to_owned(),
                        }),
                    })
                });
            match timeout(REFRESH_TIMEOUT, refresh).await {
                Ok(Ok(())) => {}
                Ok(Err(reason)) => return Ok(Some(reason)),
                Err(_) => return Ok(Some(DeferralReason::RefreshTimedOut)),
            }
        }
        Ok(None)
    }

    fn defer_restart(&self, workload: &Workload, reason: &DeferralReason) {
        let message =
            format!("It needs a restart for its secrets, but the restart is deferred: {reason}");
        emit_event(
            &self.context.client,
            workload.to_object_reference(),
            EventReason::RestartDeferred,
            &message,
        );

        let now = clock::now();
        let mut deferred_workloads = self.deferred_workloads.lock();
        deferred_workloads.retain(|_, deferred_until| *deferred_until > now);
        deferred_workloads.insert(workload.uid().to_owned(), now + RETRY_DELAY);
    }

    async fn restart_workload(
        &self,
        check: &RestartCheck,
        workload: &Workload,
    ) -> kube::Result<RestartOutcome> {
        match workload.start_rollout().await {
            Err(error) if has_status_code(&error, 409) => {
                return Ok(RestartOutcome::RetryAfter(CONFLICT_RETRY_DELAY));
            }
            result => result?,
        }
        self.context.metrics.restarts.inc();
        tracing::info!(
            namespace = check.pod.namespace,
            kind = workload.kind(),
            name = workload.name(),
            "restarted"
        );
        let message = format!(
            "Pod {} needed new secrets from {:?}",
            check.pod.name, check.class_name
        );
        emit_event(
            &self.context.client,
            workload.to_object_reference(),
            EventReason::Restarted,
            &message,
        );
        Ok(RestartOutcome::Restarted)
    }

    fn emit_pod_event(&self, pod: &PodRef, message: &str) {
        emit_event(
            &self.context.client,
            pod.to_object_reference(),
            EventReason::RestartDeferred,
            message,
        );
    }
}
