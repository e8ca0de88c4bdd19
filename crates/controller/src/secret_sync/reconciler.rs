//! Requests the values of a synced Secret from a node again when the Secret is deleted, is modified
//! externally, or contains the lease of a terminated pod.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures::StreamExt;
use keymount_api::{PodStatus, describe_error, request_refresh};
use keymount_common::backoff::Backoff;
use kube::runtime::controller::{self, Action};

use super::cache::SyncCache;
use crate::context::ControllerContext;
use crate::object_key::ObjectKey;
use crate::work_queue::{WorkItem, WorkQueue};

/// The delay before a check, in which the two watches converge and a rolling update progresses.
const DEBOUNCE: Duration = Duration::from_millis(500);
const RESYNC_BACKOFF: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(600));

/// A pending check of the Secrets of one SecretProviderClass.
struct ResyncCheck {
    class: ObjectKey,
    /// The number of consecutive checks that have requested values from a node.
    attempt_count: AtomicU32,
}

/// Schedules checks for the controller that [`create_controller`] returns.
pub(crate) struct ResyncQueue(Arc<WorkQueue<ResyncCheck>>);

impl ResyncQueue {
    /// Schedules a check of `class`. A pending check keeps its time and its backoff.
    pub(crate) fn schedule_check(&self, class: &ObjectKey) {
        if self.0.get_item(class).is_none() {
            self.reset_backoff(class);
        }
    }

    /// Schedules a check of `class` that replaces any pending one.
    pub(crate) fn reset_backoff(&self, class: &ObjectKey) {
        let check = ResyncCheck {
            class: class.clone(),
            attempt_count: AtomicU32::new(0),
        };
        self.0.insert_item(class, check);
    }
}

struct ResyncReconciler {
    context: Arc<ControllerContext>,
    cache: Arc<SyncCache>,
    queue: Arc<WorkQueue<ResyncCheck>>,
}

/// Returns the queue of checks, and the future that runs them one at a time.
pub(crate) fn create_controller(
    context: Arc<ControllerContext>,
    cache: Arc<SyncCache>,
) -> (ResyncQueue, impl Future<Output = ()>) {
    let (queue, controller) = WorkQueue::with_controller();
    let reconciler = Arc::new(ResyncReconciler {
        context,
        cache,
        queue: queue.clone(),
    });
    let results = controller
        .with_config(
            controller::Config::default()
                .debounce(DEBOUNCE)
                .concurrency(1),
        )
        .run(reconcile_class, |_, never, _| *never, reconciler);
    (ResyncQueue(queue), results.for_each(|_| async {}))
}

async fn reconcile_class(
    check: Arc<WorkItem<ResyncCheck>>,
    reconciler: Arc<ResyncReconciler>,
) -> Result<Action, !> {
    let ResyncReconciler {
        context,
        cache,
        queue,
    } = &*reconciler;
    let source = cache.with_complete_state(|state| {
        let source = state.select_resync_source(&check.class);
        if source.is_none() {
            // This happens under the cache's lock, so that any later change schedules a new check.
            queue.complete_item(&check);
        }
        source
    });
    let Some(status) = source.await else {
        return Ok(Action::await_change());
    };

    let namespace = &check.class.namespace;
    tracing::info!(
        namespace,
        status,
        "requesting a Secret's values from a pod's node"
    );
    if let Err(error) = request_refresh(&context.create_api::<PodStatus>(namespace), &status).await
    {
        tracing::debug!(
            namespace,
            status,
            error = describe_error(&error),
            "cannot request a refresh"
        );
    }

    let attempt_count = check.attempt_count.fetch_add(1, Ordering::Relaxed) + 1;
    let delay = RESYNC_BACKOFF.compute_jittered_delay(attempt_count);
    // The controller also adds its debounce to a requeue.
    Ok(Action::requeue(delay.saturating_sub(DEBOUNCE)))
}
