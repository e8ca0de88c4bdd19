//! The conditions of an Application's status.

use std::time::SystemTime;

use keymount_api::application_status::{
    ApplicationCondition, ApplicationStatus, HealthStatus, OperationPhase, SyncStatus,
};
use keymount_common::text::truncate_bytes;

const MAX_MESSAGE_BYTES: usize = 4096;

/// The type of a condition that is present only while something is wrong.
#[derive(Clone, Copy)]
pub(super) enum ProblemType {
    InvalidSpecError,
    GuardError,
    ComparisonError,
    SyncError,
    DeletionError,
    ConfirmationRequired,
    GuardWarning,
    RepeatedResourceWarning,
    SharedResourceWarning,
}

/// One error or warning.
pub(super) struct StatusProblem {
    pub(super) problem_type: ProblemType,
    pub(super) message: String,
}

/// The errors and warnings of one status, in the order of their conditions.
#[derive(Default)]
pub(super) struct ProblemList(pub(super) Vec<StatusProblem>);

/// A condition without its generation and transition time.
struct ConditionValue<'a> {
    name: &'static str,
    is_true: bool,
    reason: &'a str,
    message: &'a str,
}

impl ProblemType {
    /// Returns the condition type, which is also the reason of the condition and of its Event.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::InvalidSpecError => "InvalidSpecError",
            Self::GuardError => "GuardError",
            Self::ComparisonError => "ComparisonError",
            Self::SyncError => "SyncError",
            Self::DeletionError => "DeletionError",
            Self::ConfirmationRequired => "ConfirmationRequired",
            Self::GuardWarning => "GuardWarning",
            Self::RepeatedResourceWarning => "RepeatedResourceWarning",
            Self::SharedResourceWarning => "SharedResourceWarning",
        }
    }

    /// Returns whether an Application with this problem can still be ready.
    fn is_warning(self) -> bool {
        matches!(
            self,
            Self::GuardWarning | Self::RepeatedResourceWarning | Self::SharedResourceWarning
        )
    }
}

impl ProblemList {
    /// Adds a problem, if there is a `message`.
    pub(super) fn add_problem(&mut self, problem_type: ProblemType, message: Option<String>) {
        if let Some(message) = message {
            self.0.push(StatusProblem {
                problem_type,
                message,
            });
        }
    }
}

/// Builds the conditions of `status`: Ready, Synced, Healthy, and one for each of `problems`. A condition
/// keeps its transition time from `previous` while its status is the same.
pub(super) fn build_conditions(
    status: &ApplicationStatus,
    problems: &ProblemList,
    previous: &[ApplicationCondition],
) -> Vec<ApplicationCondition> {
    let mut values = vec![
        evaluate_readiness(status, problems),
        ConditionValue {
            name: "Synced",
            is_true: status.sync.status == SyncStatus::Synced,
            reason: status.sync.status.as_str(),
            message: "",
        },
        ConditionValue {
            name: "Healthy",
            is_true: status.health.status == HealthStatus::Healthy,
            reason: status.health.status.as_str(),
            message: &status.health.message,
        },
    ];
    for problem in &problems.0 {
        let name = problem.problem_type.as_str();
        values.push(ConditionValue {
            name,
            is_true: true,
            reason: name,
            message: &problem.message,
        });
    }
    values
        .iter()
        .map(|value| value.to_condition(status.observed_generation, previous))
        .collect()
}

/// Formats the current time as the timestamps of a status have it.
pub(super) fn format_current_time() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// Builds the Ready condition, with the first reason why the Application is not ready.
fn evaluate_readiness<'a>(
    status: &'a ApplicationStatus,
    problems: &'a ProblemList,
) -> ConditionValue<'a> {
    let build_unready = |reason, message| ConditionValue {
        name: "Ready",
        is_true: false,
        reason,
        message,
    };
    if let Some(error) = problems
        .0
        .iter()
        .find(|problem| !problem.problem_type.is_warning())
    {
        return build_unready(error.problem_type.as_str(), &error.message);
    }
    if let Some(operation) = &status.operation_state
        && operation.phase == OperationPhase::Running
    {
        return build_unready("Syncing", &operation.message);
    }
    if status.sync.status != SyncStatus::Synced {
        return build_unready(status.sync.status.as_str(), "the cluster differs from git");
    }
    if !status.health.is_healthy_or_suspended() {
        return build_unready(status.health.status.as_str(), &status.health.message);
    }
    ConditionValue {
        name: "Ready",
        is_true: true,
        reason: "Ready",
        message: "",
    }
}

impl ConditionValue<'_> {
    fn to_condition(
        &self,
        observed_generation: i64,
        previous: &[ApplicationCondition],
    ) -> ApplicationCondition {
        let status = if self.is_true { "True" } else { "False" };
        let unchanged = previous
            .iter()
            .find(|condition| condition.r#type == self.name && condition.status == status);
        ApplicationCondition {
            r#type: self.name.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: truncate_bytes(self.message, MAX_MESSAGE_BYTES).into(),
            observed_generation,
            last_transition_time: unchanged.map_or_else(format_current_time, |condition| {
                condition.last_transition_time.clone()
            }),
        }
    }
}
