//! The result of one step of a sync: done, waiting for something, or failed.

use std::fmt;
use std::time::Duration;

use keymount_api::application_status::{HealthAssessment, HealthStatus, ResourceKey};

use crate::error::{Error, ResourceError};
use crate::model::application_id::ApplicationId;
use crate::status::store::StatusError;
use crate::util::join_messages;

/// How far a step has come.
pub(crate) enum StepProgress {
    Done,
    Waiting(WaitReason),
    Failed(SyncError),
}

/// What a step waits for. Its `Display` form completes "waiting for".
#[derive(Debug)]
pub(crate) enum WaitReason {
    Deletions(Vec<PendingDeletion>),
    Health(Vec<UnhealthyResource>),
    CompleteRender,
    /// This Application may be about to declare a resource that would be pruned.
    OtherApplication(ApplicationId),
    Confirmation,
}

/// Why a sync or a self-heal failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SyncError {
    #[error(transparent)]
    Status(#[from] StatusError),
    /// One error for each resource that could not be applied or deleted.
    #[error("{}", join_messages(.0).unwrap_or_default())]
    Resources(Vec<Error>),
    #[error("{}", join_messages(.0).unwrap_or_default())]
    Hooks(Vec<FailedHook>),
    #[error("cannot list the claims that pruning might delete: {0}")]
    ListVolumeClaims(ResourceError),
    #[error("waited longer than {} for {reason}", humantime::format_duration(*.timeout))]
    Timeout {
        timeout: Duration,
        reason: WaitReason,
    },
}

/// An object that must be gone before a step can finish.
#[derive(Debug)]
pub(crate) struct PendingDeletion {
    pub(crate) key: ResourceKey,
    /// The object's health message, if that says why the deletion does not finish.
    pub(crate) blocker: Option<String>,
}

/// A resource that is neither healthy nor suspended.
#[derive(Debug)]
pub(crate) struct UnhealthyResource {
    pub(crate) key: ResourceKey,
    pub(crate) health: HealthAssessment,
}

/// A hook that is degraded, or that was deleted before it finished.
#[derive(Debug)]
pub(crate) struct FailedHook {
    pub(crate) key: ResourceKey,
    pub(crate) health: HealthAssessment,
}

impl StepProgress {
    /// Fails if there are `errors`, or else waits if there are `pending_deletions`.
    pub(crate) fn from_results(
        errors: Vec<Error>,
        pending_deletions: Vec<PendingDeletion>,
    ) -> Self {
        if !errors.is_empty() {
            Self::Failed(SyncError::Resources(errors))
        } else if !pending_deletions.is_empty() {
            Self::Waiting(WaitReason::Deletions(pending_deletions))
        } else {
            Self::Done
        }
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Deletions(deletions) => {
                formatter.write_str(&join_messages(deletions).unwrap_or_default())
            }
            Self::Health(resources) => {
                formatter.write_str(&join_messages(resources).unwrap_or_default())
            }
            Self::CompleteRender => formatter.write_str("a complete render, before pruning"),
            Self::OtherApplication(id) => {
                write!(
                    formatter,
                    "the Application {id} to reconcile this commit, before pruning"
                )
            }
            Self::Confirmation => formatter.write_str("a confirmation"),
        }
    }
}

impl fmt::Display for PendingDeletion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.blocker {
            Some(blocker) => write!(formatter, "{}, {blocker}", self.key),
            None => write!(formatter, "{} to be deleted", self.key),
        }
    }
}

impl fmt::Display for UnhealthyResource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}, which is {}",
            self.key,
            self.health.status.as_str()
        )?;
        write_health_message(formatter, &self.health)
    }
}

impl fmt::Display for FailedHook {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let outcome = if self.health.status == HealthStatus::Missing {
            "was deleted"
        } else {
            "failed"
        };
        write!(formatter, "the hook {} {outcome}", self.key)?;
        write_health_message(formatter, &self.health)
    }
}

fn write_health_message(formatter: &mut fmt::Formatter, health: &HealthAssessment) -> fmt::Result {
    if health.message.is_empty() {
        return Ok(());
    }
    write!(formatter, ": {}", health.message)
}
