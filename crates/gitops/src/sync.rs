//! The sync stage: runs the steps of a sync operation as far as they can go in one reconcile.

mod apply;
pub(crate) mod hooks;
pub(crate) mod lifecycle;
pub(crate) mod namespace;
pub(crate) mod operation;
mod reservation;
pub(crate) mod self_heal;

use std::time::{Duration, Instant};

use keymount_api::application_status::HealthStatus;

use self::operation::{OperationKind, StepFailure, SyncOperation, SyncStep, list_stages};
use self::reservation::reserve_resources;
use crate::cycle::ReconcileCycle;
use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::model::sync_annotations::{SyncPhase, SyncStage};
use crate::progress::{FailedHook, StepProgress, SyncError, UnhealthyResource, WaitReason};
use crate::prune::{PruneRequest, PruneScope};
use crate::state::ApplicationState;
use crate::{diff, prune};

/// The default retry limit after a hook fails. Retrying a failing migration without limit could do harm.
const HOOK_RETRY_LIMIT: u32 = 5;
/// The shortest requeue interval while an earlier object of the same name is terminating.
const MIN_RECREATE_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Runs the steps of `operation` that can run now. Returns its result, or `None` if it is not finished.
pub(crate) async fn advance_operation(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: &mut SyncOperation,
) -> Option<Result<(), SyncError>> {
    let timeout = cycle.context.spec.timeout;
    while let Some(step) = operation.current_step() {
        operation.start_retry_if_due();
        let mut retry_at = None;
        if let Some(StepFailure {
            error,
            retry_at: Some(time),
        }) = &operation.failure
        {
            cycle.requeue_at(*time);
            // A wait that timed out is still checked, so that it ends as soon as its condition holds.
            if !matches!(error, SyncError::Timeout { .. }) {
                return None;
            }
            retry_at = Some(*time);
        }

        let error = match run_step(state, cycle, operation, step).await {
            StepProgress::Done => {
                operation.complete_step();
                continue;
            }
            StepProgress::Waiting(reason)
                if retry_at.is_some() || operation.step_started_at.elapsed() < timeout =>
            {
                operation.wait_reason = Some(reason);
                cycle.requeue_at(retry_at.unwrap_or(operation.step_started_at + timeout));
                return None;
            }
            StepProgress::Waiting(reason) => SyncError::Timeout { timeout, reason },
            StepProgress::Failed(error) => error,
        };
        return handle_step_failure(state, cycle, operation, error)
            .await
            .map(Err);
    }
    Some(Ok(()))
}

/// Runs the SyncFail hooks and schedules a retry. Returns `error` if no retry is left.
async fn handle_step_failure(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: &mut SyncOperation,
    error: SyncError,
) -> Option<SyncError> {
    let spec = &cycle.context.spec;
    let has_hook_failed = matches!(error, SyncError::Hooks(_));
    if has_hook_failed {
        operation.rewind_to_apply_step();
    }
    let default_limit = match operation.manual_request() {
        Some(_) => Some(0),
        None if has_hook_failed => Some(HOOK_RETRY_LIMIT),
        None => None,
    };
    let mut retry_delay = spec.compute_retry_delay(operation.retry_count, default_limit);
    if operation.is_cascade() {
        // A cascading deletion never gives up.
        retry_delay = retry_delay.or(Some(spec.timeout));
    } else {
        start_sync_fail_hooks(state, cycle, operation).await;
    }

    let Some(retry_delay) = retry_delay else {
        return Some(error);
    };
    let retry_at = Instant::now() + retry_delay;
    operation.failure = Some(StepFailure {
        error,
        retry_at: Some(retry_at),
    });
    cycle.requeue_at(retry_at);
    None
}

async fn run_step(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: &mut SyncOperation,
    step: SyncStep,
) -> StepProgress {
    let Some(desired) = state.clone_desired_state() else {
        return StepProgress::Done;
    };
    match step {
        SyncStep::Prepare => match prepare_sync(state, cycle, operation, &desired).await {
            Ok(()) => StepProgress::Done,
            Err(error) => StepProgress::Failed(error),
        },
        SyncStep::Apply(stage) => apply_stage(state, cycle, operation, &desired, stage).await,
        SyncStep::AwaitHealth(stage) => {
            check_stage_health(state, cycle, operation, &desired, stage)
        }
        SyncStep::Prune => run_prune_step(state, cycle, operation).await,
        SyncStep::UndeclareHooks => {
            state.renderer.retain_desired_resources(|_| false);
            diff::update_inventory(state, cycle).await;
            StepProgress::Done
        }
    }
}

/// Reserves the resources of all waves in one status write, and creates the destination namespace.
async fn prepare_sync(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: &SyncOperation,
    desired: &DesiredState,
) -> Result<(), SyncError> {
    let resources: Vec<_> = desired.iter_non_hooks().collect();
    reserve_resources(state, cycle, Some(operation), &resources).await?;
    namespace::create_namespace_if_enabled(cycle.context, desired).await
}

/// Applies the resources of `stage` that differ, and starts its hooks.
async fn apply_stage(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: &mut SyncOperation,
    desired: &DesiredState,
    stage: SyncStage,
) -> StepProgress {
    let is_due = |resource: &&DesiredResource| {
        let Some(entry) = state.inventory.get(&resource.key) else {
            return false;
        };
        if resource.is_hook() {
            entry.conflict.is_none() && operation.should_start_hook(&resource.key, stage.phase)
        } else {
            entry.needs_apply(cycle.context, &resource.key)
        }
    };
    let due: Vec<_> = desired.iter_stage(stage).filter(is_due).collect();
    if let Err(error) = reserve_resources(state, cycle, Some(operation), &due).await {
        return StepProgress::Failed(error.into());
    }

    let result = apply::apply_resources(cycle.context, due, &mut state.inventory).await;
    operation.applied_count += result.applied.len();
    for resource in result
        .applied
        .into_iter()
        .filter(|resource| resource.is_hook())
    {
        operation
            .started_hooks
            .insert((resource.key.clone(), stage.phase));
    }
    if matches!(result.progress, StepProgress::Waiting(_)) {
        cycle
            .requeue_after(MIN_RECREATE_POLL_INTERVAL.max(operation.step_started_at.elapsed() / 4));
    }
    result.progress
}

/// Checks whether the resources of `stage` are healthy. A failed hook is marked to run again on retry.
fn check_stage_health(
    state: &ApplicationState,
    cycle: &ReconcileCycle,
    operation: &mut SyncOperation,
    desired: &DesiredState,
    stage: SyncStage,
) -> StepProgress {
    let context = cycle.context;
    if context.spec.raw.compare_only {
        return StepProgress::Done;
    }
    let mut unhealthy = Vec::new();
    let mut failed_hooks = Vec::new();
    for resource in desired.iter_stage(stage) {
        let key = &resource.key;
        let Some(entry) = state.inventory.get(key) else {
            continue;
        };
        if !entry.is_owned() || (entry.is_hook && operation.skips_hooks) {
            continue;
        }
        let Some(health) = entry.compute_health() else {
            continue;
        };
        if health.is_healthy_or_suspended()
            || context.registry.is_self_or_ancestor(&context.id, key)
        {
            continue;
        }
        if resource.is_hook()
            && matches!(
                health.status,
                HealthStatus::Degraded | HealthStatus::Missing
            )
        {
            operation.started_hooks.remove(&(key.clone(), stage.phase));
            failed_hooks.push(FailedHook {
                key: key.clone(),
                health,
            });
        } else {
            unhealthy.push(UnhealthyResource {
                key: key.clone(),
                health,
            });
        }
    }
    if !failed_hooks.is_empty() {
        StepProgress::Failed(SyncError::Hooks(failed_hooks))
    } else if !unhealthy.is_empty() {
        StepProgress::Waiting(WaitReason::Health(unhealthy))
    } else {
        StepProgress::Done
    }
}

async fn run_prune_step(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: &mut SyncOperation,
) -> StepProgress {
    let manual_request = match &operation.kind {
        // The confirmation for a cascading deletion arrives after it has started.
        OperationKind::Cascade => cycle
            .request
            .operation
            .as_ref()
            .and_then(|parsed| parsed.as_ref().ok()),
        OperationKind::Sync { manual_request, .. } => manual_request.as_ref(),
    };
    let prunes_all = operation.is_cascade()
        || cycle.context.spec.is_auto_prune_enabled()
        || manual_request.is_some_and(|request| request.sync.prune);
    let request = PruneRequest {
        scope: if prunes_all {
            PruneScope::AllResources
        } else {
            PruneScope::HookRuns
        },
        confirmed_uids: manual_request.map_or_default(|request| request.sync.confirm.as_slice()),
        step_started_at: Some(operation.step_started_at),
    };
    let result = prune::prune_resources(state, cycle, request).await;
    operation.deleted_count += result.deleted_count;
    result.progress
}

/// Starts the SyncFail hooks. Each runs once for an operation, and is not awaited.
async fn start_sync_fail_hooks(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: &mut SyncOperation,
) {
    let Some(desired) = state.clone_desired_state() else {
        return;
    };
    for stage in list_stages(&desired, &[SyncPhase::SyncFail]) {
        if let StepProgress::Failed(error) =
            apply_stage(state, cycle, operation, &desired, stage).await
        {
            tracing::warn!(app = cycle.context.id.as_str(), %error, "cannot run a SyncFail hook");
        }
    }
}
