//! The status stage: computes an Application's status from its state, and stores it.

mod conditions;
pub(crate) mod mount_errors;
pub(crate) mod store;
pub(crate) mod writer;

use keymount_api::application_status::{
    ApplicationStatus, GuardFinding, HealthAssessment, HealthStatus, OperationPhase,
    OperationState, ResourceStatus, Severity, SourceRevisions, SyncComparison, SyncStatus,
};
use keymount_common::text::truncate_bytes;

use self::conditions::{ProblemList, ProblemType};
use self::store::StatusError;
use crate::context::ApplicationContext;
use crate::cycle::ReconcileCycle;
use crate::error::{Error, format_findings};
use crate::inventory::{Inventory, LiveState};
use crate::state::ApplicationState;
use crate::sync::operation::{StepFailure, SyncOperation};
use crate::util::join_messages;

const MAX_STORED_FINDINGS: usize = 50;
const MAX_FINDING_FIELD_BYTES: usize = 253;
const MAX_HEALTH_DETAIL_BYTES: usize = 2000;

/// Stores the status, if it has changed. `operation` is the running one.
pub(crate) async fn save_status(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: Option<&SyncOperation>,
) -> Result<(), StatusError> {
    let status = build_status(state, cycle, operation);
    let problems = list_problems(state, cycle, operation, &status);
    state.status_writer.write_status(status, problems).await
}

fn build_status(
    state: &ApplicationState,
    cycle: &ReconcileCycle,
    operation: Option<&SyncOperation>,
) -> ApplicationStatus {
    let stored = state.status_writer.stored_status();
    let mut status = state.status_writer.build_base_status();
    if let (Some(operation_state), Some(operation)) = (&mut status.operation_state, operation) {
        set_operation_progress(operation_state, operation);
    }
    status.observed_generation = if cycle.is_render_current {
        cycle.request.generation
    } else {
        stored.observed_generation
    };
    status.resources = state
        .inventory
        .iter()
        .map(|(key, entry)| entry.to_status(key))
        .collect();
    status.sync = SyncComparison {
        status: aggregate_sync_status(state.renderer.error(), &status.resources),
        revisions: match state.renderer.output() {
            Some(output) => SourceRevisions::new(&output.revisions),
            None => stored.sync.revisions.clone(),
        },
    };
    status.health = match state.renderer.error() {
        Some(error) if state.renderer.output().is_none() && status.resources.is_empty() => {
            HealthAssessment::new(HealthStatus::Unknown, error.to_string())
        }
        _ => aggregate_health(cycle.context, &state.inventory, &status.resources),
    };
    status.findings = state
        .renderer
        .findings()
        .iter()
        .take(MAX_STORED_FINDINGS)
        .map(truncate_finding)
        .collect();
    status
}

fn set_operation_progress(operation_state: &mut OperationState, operation: &SyncOperation) {
    operation_state.retry_count = operation.retry_count;
    if let Some(StepFailure {
        error,
        retry_at: Some(_),
    }) = &operation.failure
    {
        operation_state.phase = OperationPhase::Failed;
        operation_state.message = format!("{error}; it will be retried");
    } else {
        operation_state.phase = OperationPhase::Running;
        operation_state.message = operation
            .wait_reason
            .as_ref()
            .map_or_default(|reason| format!("waiting for {reason}"));
    }
}

fn aggregate_sync_status(render_error: Option<&Error>, resources: &[ResourceStatus]) -> SyncStatus {
    let has_status = |status| resources.iter().any(|resource| resource.status == status);
    match render_error {
        Some(Error::Guard(_)) => SyncStatus::OutOfSync,
        Some(_) => SyncStatus::Unknown,
        None if has_status(SyncStatus::Unknown) => SyncStatus::Unknown,
        None if has_status(SyncStatus::OutOfSync) => SyncStatus::OutOfSync,
        None => SyncStatus::Synced,
    }
}

/// Returns the worst health of `resources`, which are the entries of `inventory`, with a message about the
/// first resource that explains it best.
fn aggregate_health(
    context: &ApplicationContext,
    inventory: &Inventory,
    resources: &[ResourceStatus],
) -> HealthAssessment {
    let mut worst_status = HealthStatus::Healthy;
    let mut cause = None;
    let mut cause_rank = (false, HealthStatus::Healthy);
    for (resource, entry) in resources.iter().zip(inventory.values()) {
        let Some(health) = &resource.health else {
            continue;
        };
        // A resource that requires pruning counts only while it is being deleted.
        let is_ignored = entry.is_hook
            || (entry.requires_pruning() && !entry.is_terminating())
            || context
                .registry
                .is_self_or_ancestor(&context.id, &resource.key);
        if is_ignored {
            continue;
        }
        worst_status = worst_status.max(health.status);
        // A mount error explains more than the resources of later waves, which are missing because of it.
        let has_mount_error = entry.mount_error.is_some() && !health.is_healthy_or_suspended();
        let rank = (has_mount_error, health.status);
        if rank > cause_rank {
            cause_rank = rank;
            cause = Some((&resource.key, health));
        }
    }
    let Some((key, health)) = cause else {
        return HealthAssessment::new(HealthStatus::Healthy, "");
    };
    let detail = match health.message.as_str() {
        "" => format!(" is {}", health.status.as_str()),
        message => format!(": {message}"),
    };
    HealthAssessment::new(
        worst_status,
        format!("{key}{}", truncate_bytes(&detail, MAX_HEALTH_DETAIL_BYTES)),
    )
}

fn truncate_finding(finding: &GuardFinding) -> GuardFinding {
    GuardFinding {
        name: truncate_bytes(&finding.name, MAX_FINDING_FIELD_BYTES).into(),
        key: truncate_bytes(&finding.key, MAX_FINDING_FIELD_BYTES).into(),
        ..finding.clone()
    }
}

/// Lists the errors and then the warnings, in the order of their conditions.
fn list_problems(
    state: &ApplicationState,
    cycle: &ReconcileCycle,
    operation: Option<&SyncOperation>,
    status: &ApplicationStatus,
) -> ProblemList {
    let findings = state.renderer.findings();
    let (spec_error, render_error) = match state.renderer.error() {
        Some(error) if error.is_invalid_spec() => (Some(error.to_string()), None),
        None | Some(Error::Guard(_)) => (None, None),
        Some(error) => (None, Some(error.to_string())),
    };
    let sync_error = format_sync_error(state, operation, status);
    let confirmation = format_confirmation_advice(state, cycle);
    let duplicates = state
        .renderer
        .desired()
        .and_then(|desired| join_messages(&desired.duplicate_warnings));

    let mut problems = ProblemList::default();
    problems.add_problem(ProblemType::InvalidSpecError, spec_error);
    problems.add_problem(
        ProblemType::GuardError,
        format_findings(findings, Severity::Error),
    );
    problems.add_problem(
        ProblemType::ComparisonError,
        render_error.or_else(|| format_fetch_errors(&state.inventory)),
    );
    if !cycle.request.cascade {
        problems.add_problem(ProblemType::SyncError, sync_error);
    } else if confirmation.is_none() {
        // Waiting for a confirmation times out too, which is not an error of its own.
        problems.add_problem(ProblemType::DeletionError, sync_error);
    }
    problems.add_problem(ProblemType::ConfirmationRequired, confirmation);
    problems.add_problem(
        ProblemType::GuardWarning,
        format_findings(findings, Severity::Warning),
    );
    problems.add_problem(ProblemType::RepeatedResourceWarning, duplicates);
    problems.add_problem(
        ProblemType::SharedResourceWarning,
        format_conflicts(&state.inventory),
    );
    problems
}

/// Formats the failure of the running operation, of the last one, or of self-heal.
fn format_sync_error(
    state: &ApplicationState,
    operation: Option<&SyncOperation>,
    status: &ApplicationStatus,
) -> Option<String> {
    if let Some(failure) = operation.and_then(|operation| operation.failure.as_ref()) {
        return Some(failure.error.to_string());
    }
    // A failed sync no longer counts once the cluster matches a newer render.
    if operation.is_none()
        && let Some(finished) = &status.operation_state
        && finished.phase == OperationPhase::Failed
        && (status.sync.status == SyncStatus::OutOfSync || state.is_sync_abandoned())
    {
        return Some(finished.message.clone());
    }
    state.self_heal_error.as_ref().map(ToString::to_string)
}

fn format_confirmation_advice(state: &ApplicationState, cycle: &ReconcileCycle) -> Option<String> {
    let deletions = state
        .inventory
        .iter()
        .filter_map(|(key, entry)| Some(format!("{key} ({})", entry.confirmation_reason()?)));
    let deletions = join_messages(deletions)?;
    let target = state
        .status_writer
        .store()
        .format_sync_target(&cycle.context.name);
    let mut advice = format!("`keymount sync {target} --confirm` deletes {deletions}");
    if cycle.request.cascade {
        advice.push_str(". To keep them, restore the Application in git, or remove its finalizer");
    }
    Some(advice)
}

fn format_fetch_errors(inventory: &Inventory) -> Option<String> {
    join_messages(
        inventory
            .iter()
            .filter_map(|(key, entry)| match &entry.live {
                LiveState::FetchFailed(error) => Some(format!("{key}: {error}")),
                _ => None,
            }),
    )
}

fn format_conflicts(inventory: &Inventory) -> Option<String> {
    join_messages(
        inventory.iter().filter_map(|(key, entry)| {
            Some(format!("{key} belongs to {}", entry.conflict.as_ref()?))
        }),
    )
}
