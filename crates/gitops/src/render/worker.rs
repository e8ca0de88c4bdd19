//! Keeps an Application's render current in a background task, so that a slow git server does not delay
//! self-heal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_api::application_status::{ApplicationStatus, GuardFinding};
use keymount_common::backoff::Backoff;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::{PreviousRender, RenderAttempt, RenderJob, RenderOutput};
use crate::cluster::watch::ValuesWatch;
use crate::context::ApplicationContext;
use crate::error::Error;
use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::registry::RenderReport;
use crate::registry::claims::DeclaredResources;

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(64));

/// The background render of one Application, and its last result.
#[derive(Default)]
pub(crate) struct RenderWorker {
    /// The last output that passed the guard.
    output: Option<RenderOutput>,
    /// Why the last attempt failed.
    error: Option<Error>,
    /// The request of the last attempt.
    completed: Option<RenderRequest>,
    pending: Option<PendingRender>,
    /// These refresh the Application when an object that supplies Helm values changes.
    _values_watches: Vec<Arc<ValuesWatch>>,
    failure_count: u32,
    retry_at: Option<Instant>,
    changed_at: Option<Instant>,
}

/// Reasons to render besides a refresh request or a retry.
#[derive(Clone, Copy, Default)]
pub(crate) struct RenderTriggers {
    /// The cluster's capabilities have changed since the last output.
    pub(crate) has_outdated_capabilities: bool,
    /// A hard refresh is pending, so the previous output must not be reused.
    pub(crate) is_forced: bool,
}

/// What one [`RenderWorker::poll_render`] did.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RenderUpdate {
    /// A render has just started. Its completion wakes the Application.
    Started,
    /// The desired state has changed, or rendering has begun or ceased to fail.
    Changed,
    Unchanged,
}

#[derive(Clone)]
struct RenderRequest {
    context: Arc<ApplicationContext>,
    resolve_after: Instant,
}

struct PendingRender {
    request: RenderRequest,
    result: oneshot::Receiver<RenderAttempt>,
    _task: AbortOnDropHandle<()>,
}

impl RenderWorker {
    /// Returns the last output that passed the guard.
    pub(crate) fn output(&self) -> Option<&RenderOutput> {
        self.output.as_ref()
    }

    /// Returns the desired state of [`Self::output`].
    pub(crate) fn desired(&self) -> Option<&Arc<DesiredState>> {
        self.output.as_ref().map(|output| &output.desired)
    }

    /// Returns why the last attempt failed.
    pub(crate) fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Returns the guard's findings in the newest render, whether or not they rejected it.
    pub(crate) fn findings(&self) -> &[GuardFinding] {
        match (&self.error, &self.output) {
            (Some(Error::Guard(findings)), _) | (_, Some(RenderOutput { findings, .. })) => {
                findings
            }
            _ => &[],
        }
    }

    /// Returns whether the last attempt was for `context`, and resolved at or after `resolve_after`.
    pub(crate) fn has_completed(
        &self,
        context: &Arc<ApplicationContext>,
        resolve_after: Instant,
    ) -> bool {
        self.completed.as_ref().is_some_and(|request| {
            Arc::ptr_eq(&request.context, context) && request.resolve_after >= resolve_after
        })
    }

    /// Returns the time of the next scheduled refresh or retry.
    pub(crate) fn get_next_attempt_time(&self, context: &ApplicationContext) -> Option<Instant> {
        let refresh_at = context
            .registry
            .get_refresh_time(&context.id)
            .filter(|time| *time > Instant::now());
        let retry_at = if self.pending.is_some() {
            None
        } else {
            self.retry_at
        };
        refresh_at.into_iter().chain(retry_at).min()
    }

    /// Collects the result of a finished render, and starts the next one if it is due.
    pub(crate) fn poll_render(
        &mut self,
        context: &Arc<ApplicationContext>,
        status: &ApplicationStatus,
        triggers: RenderTriggers,
    ) -> RenderUpdate {
        // A render for an outdated context is cancelled.
        self.pending
            .take_if(|pending| !Arc::ptr_eq(&pending.request.context, context));
        let mut update = RenderUpdate::Unchanged;
        if let Some(pending) = &mut self.pending {
            let Ok(attempt) = pending.result.try_recv() else {
                return RenderUpdate::Unchanged;
            };
            let request = pending.request.clone();
            update = self.store_attempt(request, attempt);
        }

        let now = Instant::now();
        let resolve_after = self.compute_resolve_time(context, now);
        let is_outdated = triggers.has_outdated_capabilities
            && self.error.is_none()
            && update == RenderUpdate::Unchanged;
        let is_due =
            resolve_after <= now && (is_outdated || !self.has_completed(context, resolve_after));
        if !is_due {
            return update;
        }
        self.spawn_render(
            RenderRequest {
                context: context.clone(),
                resolve_after,
            },
            status,
            triggers.is_forced,
        );
        if update == RenderUpdate::Changed {
            update
        } else {
            RenderUpdate::Started
        }
    }

    /// Returns the latest of the requested refresh, a due retry and the last completed request.
    fn compute_resolve_time(&self, context: &ApplicationContext, now: Instant) -> Instant {
        let refresh_at = context
            .registry
            .get_refresh_time(&context.id)
            .unwrap_or(now);
        let due_retry_at = self.retry_at.filter(|time| *time <= now);
        let completed_at = self.completed.as_ref().map(|request| request.resolve_after);
        due_retry_at
            .into_iter()
            .chain(completed_at)
            .fold(refresh_at, Instant::max)
    }

    fn spawn_render(
        &mut self,
        request: RenderRequest,
        status: &ApplicationStatus,
        is_forced: bool,
    ) {
        let previous = PreviousRender::new(self.output.clone(), status);
        let RenderRequest {
            context,
            resolve_after,
        } = request.clone();
        let (sender, result) = oneshot::channel();
        let task = tokio::spawn(async move {
            let job = RenderJob {
                context: &context,
                previous: &previous,
                resolve_after,
                is_forced,
            };
            // The receiver is gone if the render was cancelled.
            let _ = sender.send(job.render_with_fallback().await);
            context.registry.wake_application(&context.id);
        });
        self.pending = Some(PendingRender {
            request,
            result,
            _task: AbortOnDropHandle::new(task),
        });
    }

    fn store_attempt(&mut self, request: RenderRequest, attempt: RenderAttempt) -> RenderUpdate {
        let RenderAttempt {
            output,
            resolved,
            error,
        } = attempt;
        let context = &request.context;
        let report = RenderReport {
            generation: context.generation,
            resolved_after: request.resolve_after,
            revisions: resolved.revisions,
            declared: output.as_ref().map(|output| DeclaredResources {
                server: context.destination().server.as_str().into(),
                desired: output.desired.clone(),
            }),
            failed_fingerprint: error.is_some().then_some(resolved.fingerprint),
            has_spec_changed: self.has_spec_changed(context),
        };
        context.registry.publish_render(&context.id, report);
        self._values_watches = resolved.watches;

        let new_desired = output.as_ref().map(|output| Arc::as_ptr(&output.desired));
        let has_changed = new_desired != self.desired().map(Arc::as_ptr)
            || error.is_some() != self.error.is_some();
        if has_changed {
            self.record_change_time();
        }
        if error.is_some() {
            self.schedule_retry(request.resolve_after);
        } else {
            self.failure_count = 0;
            self.retry_at = None;
        }
        self.output = output;
        self.error = error;
        self.pending = None;
        self.completed = Some(request);
        if has_changed {
            RenderUpdate::Changed
        } else {
            RenderUpdate::Unchanged
        }
    }

    fn has_spec_changed(&self, context: &ApplicationContext) -> bool {
        self.completed.as_ref().is_some_and(|previous| {
            previous.context.generation != context.generation
                && previous.context.compute_spec_digest() != context.compute_spec_digest()
        })
    }

    /// The delay starts at `requested_at` and has no jitter, so that the Applications of one repository
    /// retry together and share the fetch.
    fn schedule_retry(&mut self, requested_at: Instant) {
        self.failure_count += 1;
        let delay = RETRY_BACKOFF.compute_delay(self.failure_count);
        self.retry_at = Some((requested_at + delay).max(Instant::now() + delay / 2));
    }

    /// Cancels rendering and keeps only the output, for a cascading deletion.
    pub(crate) fn stop_rendering(&mut self) {
        *self = Self {
            output: self.output.take(),
            ..Self::default()
        };
        self.record_change_time();
    }

    /// Replaces the output by one with only the resources that `is_retained` selects, so that the others
    /// require pruning. The new output matches no inputs.
    pub(crate) fn retain_desired_resources(
        &mut self,
        is_retained: impl Fn(&DesiredResource) -> bool,
    ) {
        let previous = self.output.take().unwrap_or_default();
        let resources = previous
            .desired
            .resources
            .iter()
            .filter(|resource| is_retained(resource));
        let desired = DesiredState {
            resources: resources.cloned().collect(),
            skipped: previous.desired.skipped.clone(),
            duplicate_warnings: Vec::new(),
        };
        self.output = Some(RenderOutput {
            desired: Arc::new(desired),
            revisions: previous.revisions,
            ..RenderOutput::default()
        });
    }

    /// Requires the other Applications to resolve their revisions again before this one prunes.
    pub(crate) fn record_change_time(&mut self) {
        self.changed_at = Some(Instant::now());
    }

    /// Returns when the desired state last changed.
    pub(crate) fn get_change_time(&self) -> Instant {
        self.changed_at.unwrap_or_else(Instant::now)
    }
}
