//! The inputs of one call of `reconcile`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_api::application::{ApplicationOperation, FieldError};
use parking_lot::Mutex;

use crate::cluster::discovery::Discovery;
use crate::context::ApplicationContext;

/// The requeue interval for a change that no watch reports, such as Argo CD releasing a resource.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// What an Application's own object requests at present.
#[derive(Clone)]
pub struct ReconcileRequest {
    /// `metadata.generation`.
    pub generation: i64,
    /// A render counts for this request only if its revisions were resolved at or after this time.
    pub resolve_after: Instant,
    /// Writes the revision to the status, even if nothing else has changed.
    pub refresh: bool,
    /// Renders again, even if the sources have not changed.
    pub hard_refresh: bool,
    /// The requested manual sync, or why it cannot be parsed.
    pub operation: Option<Result<ApplicationOperation, FieldError>>,
    /// Deletes all of the Application's resources.
    pub cascade: bool,
}

/// What every stage of one reconcile reads, and the requeue time that they collect.
pub(crate) struct ReconcileCycle<'a> {
    pub(crate) context: &'a ApplicationContext,
    pub(crate) request: &'a ReconcileRequest,
    /// `None` if API discovery has never succeeded for the destination.
    pub(crate) discovery: Option<Arc<Discovery>>,
    /// Whether the last render, or its error, is recent enough for `request`.
    pub(crate) is_render_current: bool,
    requeue_time: Mutex<Option<Instant>>,
}

impl<'a> ReconcileCycle<'a> {
    pub(crate) fn new(
        context: &'a ApplicationContext,
        request: &'a ReconcileRequest,
        discovery: Option<Arc<Discovery>>,
        is_render_current: bool,
    ) -> Self {
        Self {
            context,
            request,
            discovery,
            is_render_current,
            requeue_time: Mutex::default(),
        }
    }

    /// Requests another reconcile at `time` at the latest.
    pub(crate) fn requeue_at(&self, time: Instant) {
        let mut earliest = self.requeue_time.lock();
        *earliest = Some(earliest.map_or(time, |earliest| earliest.min(time)));
    }

    /// Requests another reconcile after `delay` at the latest.
    pub(crate) fn requeue_after(&self, delay: Duration) {
        self.requeue_at(Instant::now() + delay);
    }

    /// Returns the earliest time that any stage has requested.
    pub(crate) fn get_requeue_time(&self) -> Option<Instant> {
        *self.requeue_time.lock()
    }
}
