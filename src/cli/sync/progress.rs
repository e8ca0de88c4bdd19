//! Prints the progress of a sync from successive statuses, and decides when the command ends.

use std::collections::BTreeSet;

use keymount_api::application::ApplicationOperation;
use keymount_api::application_status::{
    ApplicationStatus, HealthStatus, OperationPhase, ResourceStatus, SyncStatus,
};

use crate::cli::CommandOutcome;
use crate::cli::color::{TextStyle, sanitize_text};

/// How far the requested operation has progressed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OperationProgress {
    /// The status predates the request.
    NotObserved,
    Running,
    Finished,
}

impl OperationProgress {
    pub(super) fn new(is_observed: bool, is_finished: bool) -> Self {
        match (is_observed, is_finished) {
            (false, _) => Self::NotObserved,
            (true, false) => Self::Running,
            (true, true) => Self::Finished,
        }
    }
}

/// What the command must do after a status update.
pub(super) enum NextAction {
    Wait,
    Submit(ApplicationOperation),
    Exit(CommandOutcome),
}

/// The state of one `keymount sync` across status updates.
pub(super) struct ProgressReporter {
    prune: bool,
    /// Cleared after one confirmation, so that nothing is deleted that was not listed by then.
    may_confirm: bool,
    printed_lines: BTreeSet<String>,
}

impl ProgressReporter {
    pub(super) fn new(prune: bool, may_confirm: bool) -> Self {
        Self {
            prune,
            may_confirm,
            printed_lines: BTreeSet::new(),
        }
    }

    /// Returns a sync operation. With `--confirm`, it confirms the pending deletions in `status`.
    pub(super) fn build_operation(&mut self, status: &ApplicationStatus) -> ApplicationOperation {
        let mut operation = ApplicationOperation::new_manual_sync(self.prune);
        if !self.may_confirm {
            return operation;
        }
        for resource in status
            .resources
            .iter()
            .filter(|resource| resource.needs_confirmation)
        {
            let message = format!(
                "confirming the deletion of {}: {}",
                resource.key, resource.message
            );
            anstream::println!("{}", TextStyle::Yellow.apply_to(message));
            operation.sync.confirm.push(resource.uid.clone());
            self.may_confirm = false;
        }
        operation
    }

    /// Prints `line`, unless it has already been printed.
    pub(super) fn print_once(&mut self, line: String) {
        if !self.printed_lines.contains(&line) {
            anstream::println!("{line}");
            self.printed_lines.insert(line);
        }
    }

    /// Prints what is new in `status`, and returns the next action.
    pub(super) fn observe_status(
        &mut self,
        status: &ApplicationStatus,
        progress: OperationProgress,
    ) -> NextAction {
        if progress == OperationProgress::NotObserved {
            return NextAction::Wait;
        }
        let Some(operation) = &status.operation_state else {
            return NextAction::Wait;
        };
        for resource in &status.resources {
            self.print_resource(resource, progress);
        }
        if !operation.message.is_empty() {
            self.print_once(match operation.phase {
                OperationPhase::Failed => TextStyle::Red.apply_to(&operation.message),
                _ => sanitize_text(&operation.message),
            });
        }
        if progress == OperationProgress::Running {
            return NextAction::Wait;
        }

        if self.may_confirm
            && status
                .resources
                .iter()
                .any(|resource| resource.needs_confirmation)
        {
            return NextAction::Submit(self.build_operation(status));
        }
        for condition in status.iter_problem_conditions() {
            if condition.message != operation.message {
                self.print_once(
                    TextStyle::Yellow
                        .apply_to(format!("{}: {}", condition.r#type, condition.message)),
                );
            }
        }

        let has_succeeded = operation.phase == OperationPhase::Succeeded;
        if has_succeeded && may_become_healthy(status) {
            self.print_once(
                TextStyle::Dim.apply_to(format!("waiting for {}", status.health.message)),
            );
            return NextAction::Wait;
        }
        self.print_summary(status);
        NextAction::Exit(CommandOutcome::from_success(
            has_succeeded && status.is_ready(),
        ))
    }

    fn print_resource(&mut self, resource: &ResourceStatus, progress: OperationProgress) {
        if resource.hook || resource.needs_confirmation {
            return;
        }
        let key = sanitize_text(&resource.key);
        if resource.status == SyncStatus::Synced {
            self.print_once(format!("{} {key}", TextStyle::Green.apply_to("synced")));
            return;
        }
        if progress != OperationProgress::Finished || !resource.requires_pruning {
            return;
        }
        let reason = match resource.message.as_str() {
            // The deletion is in progress.
            "" if self.prune => return,
            "" => "--prune deletes it".to_owned(),
            message => sanitize_text(message),
        };
        self.print_once(format!(
            "{} {key} ({reason})",
            TextStyle::Yellow.apply_to("requires pruning")
        ));
    }

    fn print_summary(&mut self, status: &ApplicationStatus) {
        let style = if status.is_ready() {
            TextStyle::Green
        } else {
            TextStyle::Red
        };
        let summary = format!(
            "{}, {} {}",
            status.sync.status, status.health.status, status.health.message
        );
        self.print_once(style.apply_to(summary.trim()));
    }
}

/// Returns whether the health can still improve without another sync.
fn may_become_healthy(status: &ApplicationStatus) -> bool {
    match status.health.status {
        HealthStatus::Progressing => true,
        HealthStatus::Missing | HealthStatus::Unknown => status.sync.status == SyncStatus::Synced,
        HealthStatus::Healthy | HealthStatus::Suspended | HealthStatus::Degraded => false,
    }
}
