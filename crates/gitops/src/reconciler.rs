//! The reconcile function: render, guard, diff, sync, prune and status, for one Application.

pub(crate) mod local_context;
pub(crate) mod preview;
pub(crate) mod resource_change;
mod spec_authorization;

use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_api::application_status::{ApplicationStatus, HealthStatus, OperationPhase};

use crate::cluster::discovery::DISCOVERY_MAX_AGE;
use crate::context::ApplicationContext;
use crate::cycle::{POLL_INTERVAL, ReconcileCycle, ReconcileRequest};
use crate::error::Error;
use crate::inventory::restore_inventory;
use crate::registry::prune_barrier::ChildSyncState;
use crate::render::RenderOutput;
use crate::render::worker::{RenderTriggers, RenderUpdate, RenderWorker};
use crate::state::{ApplicationState, SyncRecord};
use crate::status::mount_errors::MountErrorPoller;
use crate::status::store::{StatusError, StatusStore};
use crate::status::writer::StatusWriter;
use crate::sync::operation::SyncOperation;
use crate::sync::self_heal::SelfHealer;
use crate::sync::{hooks, lifecycle};
use crate::{diff, prune, status, sync};

/// How long a reconcile waits for a render that it has started, before it continues with the last one.
const RENDER_WAIT: Duration = Duration::from_secs(1);
/// The maximum age of API discovery while the desired state has a kind that is not served.
const UNSERVED_KIND_DISCOVERY_MAX_AGE: Duration = Duration::from_secs(1);
/// How long the status write after a sync is delayed while its rollout progresses.
const STATUS_DEBOUNCE: Duration = Duration::from_secs(2);

/// Reconciles one Application, and holds its state between reconciles.
pub struct ApplicationReconciler {
    state: ApplicationState,
    /// The running sync or cascading deletion.
    operation: Option<SyncOperation>,
    self_healer: SelfHealer,
    mount_errors: MountErrorPoller,
    was_paused: bool,
}

/// The result of one reconcile.
#[derive(Default)]
pub struct ReconcileResult {
    /// When to reconcile again, unless the registry wakes the Application earlier.
    pub requeue_at: Option<Instant>,
    /// Whether the stored status reflects the request.
    pub is_status_current: bool,
    /// Whether the requested manual sync, or the cascading deletion, has finished.
    pub is_operation_finished: bool,
    /// Why the status could not be stored.
    pub status_error: Option<StatusError>,
}

/// Whether a reconcile can continue after the render stage.
enum RenderReadiness<'a> {
    Ready(ReconcileCycle<'a>),
    Pending { requeue_at: Option<Instant> },
}

/// What the sync stage did.
enum SyncOutcome {
    /// The request was rejected, or there is nothing that may be applied.
    Skipped,
    /// No sync of this render is due.
    Idle(RenderOutput),
    /// A sync of this render ran as far as it could.
    Advanced(RenderOutput),
    DeletionRunning,
    DeletionComplete,
}

impl ApplicationReconciler {
    /// Creates a reconciler that resumes from the stored `status`, and writes to `store`.
    pub fn new(store: StatusStore, status: ApplicationStatus) -> Self {
        let state = ApplicationState {
            renderer: RenderWorker::default(),
            inventory: restore_inventory(&status.resources),
            status_writer: StatusWriter::new(store, status),
            sync_record: SyncRecord::default(),
            pruned_at: None,
            self_heal_error: None,
        };
        Self {
            state,
            operation: None,
            self_healer: SelfHealer::default(),
            mount_errors: MountErrorPoller::default(),
            was_paused: false,
        }
    }

    /// Returns the status as it was last stored.
    pub fn status(&self) -> &ApplicationStatus {
        self.state.status_writer.stored_status()
    }

    /// Returns why the last render failed, or why the guard rejected it.
    pub fn render_error(&self) -> Option<&Error> {
        self.state.renderer.error()
    }

    /// Does all the work that is possible now, and returns when to call it again.
    ///
    /// It does not wait for git, a rollout or a hook. The caller also calls it again whenever the handle
    /// from `ApplicationRegistry::register_application` is notified.
    pub async fn reconcile(
        &mut self,
        context: &Arc<ApplicationContext>,
        request: &ReconcileRequest,
    ) -> ReconcileResult {
        // Render and guard. Both run in a background task, `RenderJob::render_with_fallback`. If the
        // render fails or the guard rejects it, the later stages use the last revision that passed.
        let cycle = match self.render_and_guard(context, request).await {
            RenderReadiness::Ready(cycle) => cycle,
            RenderReadiness::Pending { requeue_at } => {
                return ReconcileResult {
                    requeue_at,
                    ..ReconcileResult::default()
                };
            }
        };
        let _permit = context.destination().reconcile_permits.acquire().await;
        self.begin_cycle(&cycle);

        // Diff: read the live objects, and record their owners and differences in the inventory.
        diff::update_inventory(&mut self.state, &cycle).await;

        // Sync: start or continue an operation, and correct drift.
        let outcome = if request.cascade {
            self.advance_deletion(&cycle).await
        } else {
            self.sync_or_heal(&cycle).await
        };

        // Prune. An operation prunes in one of its steps; between operations, this retries what is left.
        if let SyncOutcome::Idle(output) = &outcome {
            prune::prune_between_syncs(&mut self.state, &cycle, output).await;
        }
        if let SyncOutcome::Idle(output) | SyncOutcome::Advanced(output) = &outcome {
            prune::requeue_for_possible_moves(&self.state, &cycle);
            let is_sync_running = self.operation.is_some();
            hooks::delete_finished_hooks(
                context,
                &output.desired,
                &mut self.state.inventory,
                is_sync_running,
            )
            .await;
        }

        // Status: publish the result to the other Applications, and store it.
        self.update_status(&cycle, &outcome).await
    }

    /// Reconciles an Application whose spec is rejected with `error`. It writes only the status.
    pub async fn report_invalid_spec(
        &mut self,
        request: &ReconcileRequest,
        error: &Error,
    ) -> ReconcileResult {
        self.state.renderer = RenderWorker::default();
        self.operation = None;
        if self
            .state
            .status_writer
            .write_invalid_spec(request, error)
            .await
            .is_err()
        {
            return ReconcileResult {
                requeue_at: Some(Instant::now() + POLL_INTERVAL),
                ..ReconcileResult::default()
            };
        }
        let is_operation_finished = if request.cascade {
            !self.state.owns_any_resource()
        } else {
            request.operation.is_some()
        };
        ReconcileResult {
            is_status_current: true,
            is_operation_finished,
            ..ReconcileResult::default()
        }
    }

    /// Renders a paused Application without writing anything, because the other Applications must know
    /// what it declares before they prune. Returns when to call it again.
    pub fn publish_while_paused(&mut self, context: &Arc<ApplicationContext>) -> Option<Instant> {
        self.poll_renderer(context, RenderTriggers::default());
        let desired = self.state.clone_desired_state();
        diff::update_removal_windows(context, desired.as_deref(), &mut self.state.inventory);
        // It does not read the cluster, where its children may no longer exist.
        let children = ChildSyncState {
            existing: Vec::new(),
            ..self.state.compute_child_state(context, false)
        };
        context.registry.publish_child_state(&context.id, children);
        self.was_paused = true;
        self.state.renderer.get_next_attempt_time(context)
    }

    /// Collects the background render or starts one, and decides whether the reconcile can continue.
    async fn render_and_guard<'a>(
        &mut self,
        context: &'a Arc<ApplicationContext>,
        request: &'a ReconcileRequest,
    ) -> RenderReadiness<'a> {
        if std::mem::take(&mut self.was_paused) {
            self.state.renderer.record_change_time();
        }
        let renderer = &self.state.renderer;
        let max_age = match renderer.desired() {
            Some(desired) if desired.has_unserved_kinds() => UNSERVED_KIND_DISCOVERY_MAX_AGE,
            _ => DISCOVERY_MAX_AGE,
        };
        let discovery = context.destination().discover_resources(max_age).await.ok();
        let triggers = RenderTriggers {
            has_outdated_capabilities: match (renderer.output(), &discovery) {
                (Some(output), Some(discovery)) => output.has_outdated_capabilities(discovery),
                _ => false,
            },
            is_forced: request.hard_refresh
                && !renderer.has_completed(context, request.resolve_after),
        };
        let update = self.poll_renderer(context, triggers);

        let renderer = &self.state.renderer;
        let is_current =
            renderer.has_completed(context, request.resolve_after) || self.is_deleting();
        let cycle = ReconcileCycle::new(context, request, discovery, is_current);
        let next_attempt_at = renderer.get_next_attempt_time(context);
        if let Some(time) = next_attempt_at {
            cycle.requeue_at(time);
        }
        // An older revision of the same spec is good enough for a diff and for self-heal.
        let is_usable = is_current
            || renderer
                .output()
                .is_some_and(|output| output.spec_digest == context.compute_spec_digest());
        if !is_usable {
            return RenderReadiness::Pending {
                requeue_at: next_attempt_at,
            };
        }
        if update == RenderUpdate::Started || (request.cascade && !is_current) {
            // The render usually finishes at once, and wakes the Application.
            cycle.requeue_after(RENDER_WAIT);
            return RenderReadiness::Pending {
                requeue_at: cycle.get_requeue_time(),
            };
        }
        RenderReadiness::Ready(cycle)
    }

    fn poll_renderer(
        &mut self,
        context: &Arc<ApplicationContext>,
        triggers: RenderTriggers,
    ) -> RenderUpdate {
        if self.is_deleting() {
            return RenderUpdate::Unchanged;
        }
        let state = &mut self.state;
        let update =
            state
                .renderer
                .poll_render(context, state.status_writer.stored_status(), triggers);
        if update == RenderUpdate::Changed {
            state.pruned_at = None;
            state.status_writer.request_revision_update();
            for entry in state
                .inventory
                .values_mut()
                .filter(|entry| !entry.matches_desired_state())
            {
                entry.cached_diff = None;
            }
        }
        update
    }

    /// Handles a change of destination, a refresh, and the start of a cascading deletion.
    fn begin_cycle(&mut self, cycle: &ReconcileCycle) {
        let state = &mut self.state;
        let has_moved = state
            .status_writer
            .set_destination(&cycle.context.destination().server);
        if has_moved {
            state.inventory.clear();
        }
        if cycle.request.refresh && cycle.is_render_current {
            state.status_writer.request_revision_update();
        }
        if cycle.request.cascade && !self.is_deleting() {
            self.operation = Some(lifecycle::start_deletion(&mut self.state));
        }
    }

    /// Starts a sync if one is requested or due, corrects drift, and runs the sync as far as it can go.
    async fn sync_or_heal(&mut self, cycle: &ReconcileCycle<'_>) -> SyncOutcome {
        let Some(output) = lifecycle::update_operation(&mut self.state, &mut self.operation, cycle)
        else {
            return SyncOutcome::Skipped;
        };
        self.self_healer
            .heal_drift(&mut self.state, cycle, &output, self.operation.as_ref())
            .await;

        let Some(mut operation) = self.operation.take() else {
            return SyncOutcome::Idle(output);
        };
        // The first child that the sync applies may prune before the next one is applied.
        self.state.publish_child_state(cycle.context, true);
        match sync::advance_operation(&mut self.state, cycle, &mut operation).await {
            Some(result) => {
                lifecycle::finish_sync(&mut self.state, cycle, &output, operation, result)
            }
            None => self.operation = Some(operation),
        }
        SyncOutcome::Advanced(output)
    }

    async fn advance_deletion(&mut self, cycle: &ReconcileCycle<'_>) -> SyncOutcome {
        if let Some(operation) = &mut self.operation
            && cycle.discovery.is_some()
            && sync::advance_operation(&mut self.state, cycle, operation)
                .await
                .is_some()
        {
            return SyncOutcome::DeletionComplete;
        }
        SyncOutcome::DeletionRunning
    }

    async fn update_status(
        &mut self,
        cycle: &ReconcileCycle<'_>,
        outcome: &SyncOutcome,
    ) -> ReconcileResult {
        let operation = self.operation.as_ref();
        self.mount_errors
            .poll_mount_errors(cycle, &mut self.state.inventory, operation.is_some())
            .await;
        let is_syncing = operation.is_some_and(|operation| operation.failure.is_none());
        self.state.publish_child_state(cycle.context, is_syncing);
        if let Some(deadline) = self.find_status_debounce_deadline(cycle.request) {
            cycle.requeue_at(deadline);
            return ReconcileResult {
                requeue_at: cycle.get_requeue_time(),
                ..ReconcileResult::default()
            };
        }

        let status_error = status::save_status(&mut self.state, cycle, operation)
            .await
            .err();
        let is_saved = status_error.is_none();
        if !is_saved
            || self
                .state
                .inventory
                .values()
                .any(|entry| entry.live.is_unknown())
        {
            cycle.requeue_after(POLL_INTERVAL);
        }
        let request = cycle.request;
        let is_finished = match outcome {
            SyncOutcome::DeletionComplete => true,
            SyncOutcome::DeletionRunning => false,
            SyncOutcome::Skipped | SyncOutcome::Idle(_) | SyncOutcome::Advanced(_) => {
                request.operation.is_some()
                    && self
                        .state
                        .sync_record
                        .has_finished_manual_sync(request.generation)
            }
        };
        ReconcileResult {
            requeue_at: cycle.get_requeue_time(),
            is_status_current: is_saved && cycle.is_render_current,
            is_operation_finished: is_saved && is_finished,
            status_error,
        }
    }

    /// Returns until when the status write is delayed, so that a short rollout causes no write of its own.
    ///
    /// The stored status says that a sync is running and lists its resources, so a crash in the meantime
    /// only repeats a sync that has no hooks.
    fn find_status_debounce_deadline(&self, request: &ReconcileRequest) -> Option<Instant> {
        let deadline = self.state.sync_record.succeeded_at? + STATUS_DEBOUNCE;
        let stored_phase = self.status().operation_state.as_ref()?.phase;
        if deadline <= Instant::now() || stored_phase != OperationPhase::Running {
            return None;
        }
        if self.operation.is_some() || request.refresh || request.cascade {
            return None;
        }
        let inventory = &self.state.inventory;
        let has_hooks = inventory.values().any(|entry| entry.is_hook);
        let is_rolling_out = inventory.values().any(|entry| {
            entry
                .compute_health()
                .is_some_and(|health| health.status == HealthStatus::Progressing)
        });
        (is_rolling_out && !has_hooks).then_some(deadline)
    }

    fn is_deleting(&self) -> bool {
        self.operation
            .as_ref()
            .is_some_and(SyncOperation::is_cascade)
    }
}
