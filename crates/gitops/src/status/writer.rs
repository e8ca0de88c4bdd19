//! Holds the parts of a status that outlast a reconcile, and writes a status only if it has changed.

use std::fmt::Display;

use keymount_api::application_status::{
    ApplicationStatus, HealthAssessment, HealthStatus, OperationPhase, OperationState,
    RevisionHistoryEntry, SourceRevisions, SyncStatus,
};
use keymount_api::event::EventReason;

use super::conditions::{
    ProblemList, ProblemType, StatusProblem, build_conditions, format_current_time,
};
use super::store::{StatusError, StatusStore};
use crate::cycle::ReconcileRequest;
use crate::error::Error;
use crate::render::RenderOutput;

const MAX_HISTORY_LENGTH: usize = 100;

/// The stored status of one Application, and its changes that are not stored yet.
pub(crate) struct StatusWriter {
    store: StatusStore,
    stored: ApplicationStatus,
    /// The inputs of the last complete sync, for `status.inputs`.
    pub(crate) synced_inputs: String,
    /// Unless this is set, a new revision alone does not cause a write.
    is_revision_update_requested: bool,
    operation_state: Option<OperationState>,
    history: Vec<RevisionHistoryEntry>,
    /// The cluster that the inventory refers to.
    server: String,
}

impl StatusWriter {
    pub(crate) fn new(store: StatusStore, stored: ApplicationStatus) -> Self {
        Self {
            store,
            synced_inputs: stored.inputs.clone(),
            is_revision_update_requested: false,
            operation_state: stored.operation_state.clone(),
            history: stored.history.clone(),
            server: stored.server.clone(),
            stored,
        }
    }

    pub(crate) fn stored_status(&self) -> &ApplicationStatus {
        &self.stored
    }

    pub(super) fn store(&self) -> &StatusStore {
        &self.store
    }

    /// Makes the next write happen even if only the revision has changed.
    pub(crate) fn request_revision_update(&mut self) {
        self.is_revision_update_requested = true;
    }

    /// Sets the destination cluster. Returns whether the inventory refers to another one.
    pub(crate) fn set_destination(&mut self, server: &str) -> bool {
        let has_moved = !self.server.is_empty() && self.server != server;
        if has_moved {
            let message = format!("its objects in {} stay there", self.server);
            self.emit_event(EventReason::Condition("DestinationChanged"), &message);
        }
        server.clone_into(&mut self.server);
        has_moved
    }

    pub(crate) fn is_operation_running(&self) -> bool {
        self.has_operation_phase(OperationPhase::Running)
    }

    pub(crate) fn has_operation_succeeded(&self) -> bool {
        self.has_operation_phase(OperationPhase::Succeeded)
    }

    fn has_operation_phase(&self, phase: OperationPhase) -> bool {
        self.operation_state
            .as_ref()
            .is_some_and(|operation| operation.phase == phase)
    }

    /// Records the start of an operation on the revisions of `output`.
    pub(crate) fn start_operation(&mut self, output: Option<&RenderOutput>) {
        self.operation_state = Some(OperationState {
            phase: OperationPhase::Running,
            started_at: format_current_time(),
            sync_result: output.map_or_default(|output| SourceRevisions::new(&output.revisions)),
            ..OperationState::default()
        });
    }

    pub(crate) fn set_retry_count(&mut self, retry_count: u32) {
        if let Some(operation) = &mut self.operation_state {
            operation.retry_count = retry_count;
        }
    }

    /// Records the success of the operation, and adds its revisions to the history.
    pub(crate) fn succeed_operation(&mut self, message: String) {
        self.finish_operation(OperationPhase::Succeeded, message);
        if let Some(operation) = &self.operation_state {
            self.history.push(RevisionHistoryEntry {
                id: self
                    .history
                    .last()
                    .map_or(0, |last| last.id.saturating_add(1)),
                revisions: operation.sync_result.clone(),
                deployed_at: format_current_time(),
            });
        }
    }

    pub(crate) fn fail_operation(&mut self, error: &impl Display) {
        self.finish_operation(OperationPhase::Failed, error.to_string());
    }

    fn finish_operation(&mut self, phase: OperationPhase, message: String) {
        if let Some(operation) = &mut self.operation_state {
            operation.phase = phase;
            operation.message = message;
            operation.finished_at = format_current_time();
        }
    }

    /// Keeps the last `limit` history entries, and at least one: after a restart, self-heal renders that
    /// revision if the target revision fails.
    pub(crate) fn trim_history(&mut self, limit: usize) {
        let excess_count = self
            .history
            .len()
            .saturating_sub(limit.clamp(1, MAX_HISTORY_LENGTH));
        self.history.drain(..excess_count);
    }

    pub(crate) fn emit_event(&self, reason: EventReason, message: &str) {
        self.store.emit_event(reason, message);
    }

    /// Stores that the spec is rejected with `error`, which also fails a requested or running operation.
    pub(crate) async fn write_invalid_spec(
        &mut self,
        request: &ReconcileRequest,
        error: &Error,
    ) -> Result<(), StatusError> {
        if request.operation.is_some() && !request.cascade {
            self.start_operation(None);
        }
        if self.is_operation_running() {
            self.fail_operation(error);
        }
        let mut status = self.stored.clone();
        status.observed_generation = request.generation;
        status.sync.status = SyncStatus::Unknown;
        status.health = HealthAssessment::new(HealthStatus::Unknown, error.to_string());
        status.operation_state = self.operation_state.clone();

        let mut problems = ProblemList::default();
        problems.add_problem(ProblemType::InvalidSpecError, Some(error.to_string()));
        if request.cascade {
            let advice = "fix the spec, or remove the finalizer to keep the objects";
            problems.add_problem(ProblemType::DeletionError, Some(advice.into()));
        }
        self.write_status(status, problems).await
    }

    /// Builds a status with only the fields that this writer holds.
    pub(super) fn build_base_status(&self) -> ApplicationStatus {
        ApplicationStatus {
            operation_state: self.operation_state.clone(),
            history: self.history.clone(),
            server: self.server.clone(),
            inputs: self.synced_inputs.clone(),
            ..ApplicationStatus::default()
        }
    }

    /// Adds the conditions to `status`, and stores it if it has changed. Each new problem gets an Event.
    pub(super) async fn write_status(
        &mut self,
        mut status: ApplicationStatus,
        problems: ProblemList,
    ) -> Result<(), StatusError> {
        status.conditions = build_conditions(&status, &problems, &self.stored.conditions);
        status.trim_messages();
        // The revisions are compared separately.
        let revisions = std::mem::replace(
            &mut status.sync.revisions,
            self.stored.sync.revisions.clone(),
        );
        let needs_revision_update =
            self.is_revision_update_requested && revisions != self.stored.sync.revisions;
        if status != self.stored || needs_revision_update {
            status.sync.revisions = revisions;
            self.store.write_status(&status).await?;
            for problem in problems
                .0
                .iter()
                .filter(|problem| !self.is_problem_stored(problem))
            {
                self.emit_event(
                    EventReason::Condition(problem.problem_type.as_str()),
                    &problem.message,
                );
            }
            self.stored = status;
        }
        self.is_revision_update_requested = false;
        Ok(())
    }

    /// The stored message may be truncated, so it is compared as a prefix.
    fn is_problem_stored(&self, problem: &StatusProblem) -> bool {
        self.stored.iter_problem_conditions().any(|condition| {
            condition.r#type == problem.problem_type.as_str()
                && problem.message.starts_with(&condition.message)
        })
    }
}
