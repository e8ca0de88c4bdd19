//! Decides when a sync operation starts or is cancelled, and records its result.

use std::time::Instant;

use keymount_api::application::{ApplicationOperation, FieldError};
use keymount_api::event::EventReason;

use super::operation::{
    OperationKind, SyncOperation, SyncStep, plan_deletion_steps, plan_sync_steps,
};
use crate::context::ApplicationContext;
use crate::cycle::{POLL_INTERVAL, ReconcileCycle};
use crate::error::Error;
use crate::inventory::{DeclarationState, Inventory, InventoryEntry};
use crate::model::app_of_apps::is_child_resource;
use crate::model::desired_state::DesiredState;
use crate::model::spec::ValidatedSpec;
use crate::model::sync_annotations::SyncPhase;
use crate::progress::SyncError;
use crate::render::RenderOutput;
use crate::render::worker::RenderWorker;
use crate::state::{ApplicationState, RenderIdentity};

const DEFAULT_HISTORY_LIMIT: u16 = 10;

/// Why a manual sync fails without starting.
#[derive(Debug, thiserror::Error)]
enum RequestRejection<'a> {
    #[error("{0}")]
    Malformed(&'a FieldError),
    #[error("{0}")]
    RenderFailed(&'a Error),
    #[error("another Application owns one of its objects, and it stops on a conflict")]
    Conflict,
    #[error(
        "operation.sync.revision is not the target revision; change spec.source.targetRevision instead"
    )]
    RevisionMismatch,
}

/// Why a running sync is cancelled.
#[derive(Debug, thiserror::Error)]
enum CancelReason {
    #[error("stopped: it has nothing to apply")]
    NothingToApply,
    #[error("stopped: it is no longer requested")]
    NotRequested,
}

/// The progress of adopting an Application's resources from the tool that deployed them before.
#[derive(Clone, Copy, PartialEq)]
enum AdoptionState {
    /// Argo CD still owns some resources.
    AwaitingRelease,
    /// Argo CD has just released resources that differ from the desired state.
    ReleasedWithChanges,
    /// No resource is owned yet, and all match the desired state.
    Unchanged,
    NotAdopting,
}

/// Starts, replaces or cancels `operation`, as the request and the diff require.
///
/// Returns the render to sync and heal, or `None` if nothing may be applied in this reconcile.
pub(crate) fn update_operation(
    state: &mut ApplicationState,
    operation: &mut Option<SyncOperation>,
    cycle: &ReconcileCycle,
) -> Option<RenderOutput> {
    let context = cycle.context;
    let has_conflict = state
        .inventory
        .values()
        .any(|entry| entry.conflict.is_some());
    if has_conflict && context.spec.applies_automatically() {
        // The other owner may have dropped the resource in the commit that was just rendered.
        context
            .registry
            .refresh_stale_applications(&context.id, state.renderer.get_change_time());
        cycle.requeue_after(POLL_INTERVAL);
    }
    let is_stopped_by_conflict = has_conflict && context.spec.options.stop_on_conflict;

    let generation = cycle.request.generation;
    let pending_request = if state.sync_record.has_finished_manual_sync(generation) {
        None
    } else {
        cycle.request.operation.as_ref()
    };
    let mut accepted_request = None;
    if let Some(request) = pending_request
        && cycle.is_render_current
    {
        match validate_request(
            &context.spec,
            &state.renderer,
            request,
            is_stopped_by_conflict,
        ) {
            Ok(request) => accepted_request = Some(request),
            Err(rejection) => {
                *operation = None;
                state.sync_record.served_generation = Some(generation);
                state.status_writer.start_operation(state.renderer.output());
                state.status_writer.fail_operation(&rejection);
                return None;
            }
        }
    }

    let output = match state.renderer.output() {
        Some(output) if !is_stopped_by_conflict => output.clone(),
        _ => {
            cancel_sync(state, operation, CancelReason::NothingToApply);
            return None;
        }
    };
    let is_request_awaiting_render = pending_request.is_some() && !cycle.is_render_current;
    if !is_request_awaiting_render {
        start_sync_if_due(state, operation, context, &output, accepted_request);
    }
    Some(output)
}

/// Starts a cascading deletion. It reduces the desired state to the deletion hooks, so that every other
/// resource requires pruning.
pub(crate) fn start_deletion(state: &mut ApplicationState) -> SyncOperation {
    let runs_hooks = state.owns_any_resource();
    state.renderer.retain_desired_resources(|resource| {
        runs_hooks
            && resource
                .stages
                .iter()
                .any(|stage| stage.phase >= SyncPhase::PreDelete)
    });
    state.renderer.stop_rendering();
    state.status_writer.start_operation(None);
    let hooks = state.clone_desired_state().unwrap_or_default();
    SyncOperation::new(OperationKind::Cascade, plan_deletion_steps(&hooks))
}

/// Records the `result` of `operation`, which synced `output`.
pub(crate) fn finish_sync(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle,
    output: &RenderOutput,
    operation: SyncOperation,
    result: Result<(), SyncError>,
) {
    if operation.manual_request().is_some() {
        state.sync_record.served_generation = Some(cycle.request.generation);
    }
    state.status_writer.set_retry_count(operation.retry_count);
    match result {
        Ok(()) => record_success(state, output, &operation),
        Err(error) => {
            state.sync_record.succeeded_at = None;
            state.sync_record.abandoned_render = match operation.kind {
                OperationKind::Sync { render, .. } => Some(render),
                OperationKind::Cascade => None,
            };
            state.status_writer.fail_operation(&error);
        }
    }
    let history_limit = cycle
        .context
        .spec
        .raw
        .revision_history_limit
        .unwrap_or(DEFAULT_HISTORY_LIMIT);
    state.status_writer.trim_history(history_limit.into());
}

fn record_success(state: &mut ApplicationState, output: &RenderOutput, operation: &SyncOperation) {
    state.sync_record.abandoned_render = None;
    state.sync_record.succeeded_at = Some(Instant::now());
    state.mark_synced(output);
    state.pruned_at = Some(Instant::now());
    state.self_heal_error = None;

    let SyncOperation {
        applied_count,
        deleted_count,
        ..
    } = *operation;
    let message = format!("applied {applied_count} and deleted {deleted_count} objects");
    if applied_count > 0 || deleted_count > 0 {
        let revisions = output.revisions.join(", ");
        state
            .status_writer
            .emit_event(EventReason::Synced, &format!("{message}, for {revisions}"));
    }
    state.status_writer.succeed_operation(message);
}

fn validate_request<'request: 'error, 'error>(
    spec: &ValidatedSpec,
    renderer: &'error RenderWorker,
    request: &'request Result<ApplicationOperation, FieldError>,
    is_stopped_by_conflict: bool,
) -> Result<&'request ApplicationOperation, RequestRejection<'error>> {
    let request = request.as_ref().map_err(RequestRejection::Malformed)?;
    if let Some(error) = renderer.error() {
        return Err(RequestRejection::RenderFailed(error));
    }
    if is_stopped_by_conflict {
        return Err(RequestRejection::Conflict);
    }
    match renderer.output() {
        Some(output) if is_target_revision(spec, output, &request.sync.revision) => Ok(request),
        _ => Err(RequestRejection::RevisionMismatch),
    }
}

/// Returns whether `revision` is empty, a source's target revision, or the commit that one resolved to.
fn is_target_revision(spec: &ValidatedSpec, output: &RenderOutput, revision: &str) -> bool {
    let is_target = spec
        .sources
        .iter()
        .any(|source| match source.target_revision.as_str() {
            "" => revision == "HEAD",
            target => revision == target,
        });
    revision.is_empty() || is_target || output.revisions.iter().any(|resolved| resolved == revision)
}

fn cancel_sync(
    state: &mut ApplicationState,
    operation: &mut Option<SyncOperation>,
    reason: CancelReason,
) {
    // After a restart, only the stored status says that a sync is running.
    if operation.take().is_some() || state.status_writer.is_operation_running() {
        state.status_writer.fail_operation(&reason);
    }
}

fn start_sync_if_due(
    state: &mut ApplicationState,
    operation: &mut Option<SyncOperation>,
    context: &ApplicationContext,
    output: &RenderOutput,
    manual_request: Option<&ApplicationOperation>,
) {
    let spec = &context.spec;
    let desired = &*output.desired;
    let render = RenderIdentity::from_output(output);
    if operation
        .as_ref()
        .is_some_and(|running| running.is_sync_of(&render, manual_request))
    {
        return;
    }

    let has_changes = has_pending_changes(context, desired, &state.inventory);
    let adoption = AdoptionState::from_inventory(&state.inventory);
    let has_last_sync_succeeded =
        operation.is_none() && state.status_writer.has_operation_succeeded();
    let has_hooks = desired.iter_hooks().next().is_some();
    if adoption == AdoptionState::ReleasedWithChanges && spec.applies_automatically() && has_hooks {
        // The hooks that were skipped while Argo CD owned the resources are due now.
        state.status_writer.synced_inputs.clear();
    } else if state.is_synced(output)
        || (!has_changes && has_last_sync_succeeded && has_same_hooks(state, output))
    {
        // A change that no resource shows, such as one of the spec, does not run the hooks again.
        state.mark_synced(output);
    }

    let is_synced = state.is_synced(output);
    let is_unfinished = operation.is_some() || state.status_writer.is_operation_running();
    let is_abandoned = state.sync_record.abandoned_render.as_ref() == Some(&render);
    let is_automated_sync_due =
        spec.automated.is_some() && !is_abandoned && (!is_synced || is_unfinished);
    if manual_request.is_none() && !is_automated_sync_due {
        cancel_sync(state, operation, CancelReason::NotRequested);
        return;
    }

    let confirms_deletions = manual_request.is_some_and(|request| !request.sync.confirm.is_empty());
    let steps = if confirms_deletions && is_synced && !has_changes {
        vec![SyncStep::Prune]
    } else {
        plan_sync_steps(spec, desired)
    };
    let mut sync = SyncOperation::new(
        OperationKind::Sync {
            render,
            manual_request: manual_request.cloned(),
        },
        steps,
    );
    sync.skips_hooks = match adoption {
        AdoptionState::AwaitingRelease => true,
        AdoptionState::Unchanged => manual_request.is_none(),
        AdoptionState::ReleasedWithChanges | AdoptionState::NotAdopting => false,
    };
    *operation = Some(sync);
    state.status_writer.start_operation(Some(output));
}

/// Returns whether a sync would apply or prune a resource that is not a hook.
fn has_pending_changes(
    context: &ApplicationContext,
    desired: &DesiredState,
    inventory: &Inventory,
) -> bool {
    inventory
        .iter()
        .any(|(key, entry)| match desired.get_resource(key) {
            Some(resource) => !resource.is_hook() && entry.needs_apply(context, key),
            None => {
                context.spec.is_auto_prune_enabled() && !entry.is_hook && !entry.has_known_blocker()
            }
        })
}

/// Returns whether `output` has the hooks of the last synced render. After a restart, only unchanged
/// sources prove that.
fn has_same_hooks(state: &ApplicationState, output: &RenderOutput) -> bool {
    match state.sync_record.synced_hashes {
        Some(hashes) => hashes.hooks == output.desired.hash_hooks(),
        None => output.has_same_sources(&state.status_writer.synced_inputs),
    }
}

impl AdoptionState {
    fn from_inventory(inventory: &Inventory) -> Self {
        let non_hooks = inventory.iter().filter(|(_, entry)| !entry.is_hook);
        let is_tracked_by_argo = |entry: &InventoryEntry| {
            entry
                .live_summary()
                .is_some_and(|live| live.argo_owner.is_some())
        };
        let mut argo_entries = non_hooks
            .clone()
            .map(|(_, entry)| entry)
            .filter(|entry| is_tracked_by_argo(entry));
        if argo_entries.clone().any(|entry| entry.conflict.is_some()) {
            return Self::AwaitingRelease;
        }
        if argo_entries.any(|entry| !entry.is_owned() && !entry.matches_desired_state()) {
            return Self::ReleasedWithChanges;
        }
        // Children do not count, because they are applied even while their parent only compares.
        let mut entries = non_hooks
            .filter(|(key, _)| !is_child_resource(key))
            .peekable();
        if entries.peek().is_some()
            && entries.all(|(_, entry)| entry.declaration == DeclarationState::AwaitingAdoption)
        {
            return Self::Unchanged;
        }
        Self::NotAdopting
    }
}
