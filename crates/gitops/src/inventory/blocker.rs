//! The reasons why a resource is not applied or not deleted. Their `Display` forms are status messages.

use crate::cluster::api_error::ApiError;
use crate::error::ResourceError;
use crate::model::application_id::ApplicationId;
use crate::registry::prune_barrier::PossibleMove;

/// Why a resource stays as it is.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SyncBlocker {
    /// Its kind is not served, the dry run was rejected, or deleting the finished hook failed.
    #[error(transparent)]
    Failed(ResourceError),
    /// It requires pruning, but is not deleted.
    #[error(transparent)]
    Kept(KeepReason),
    /// It is deleted only after `keymount sync --confirm`.
    #[error(transparent)]
    AwaitingConfirmation(ConfirmationReason),
}

/// Why a resource that requires pruning is kept.
#[derive(Debug, thiserror::Error)]
pub(crate) enum KeepReason {
    #[error("kept for the Application {0}, which declares it")]
    DeclaredBy(ApplicationId),
    #[error("kept by {}=false", .0.option_name())]
    SyncOption(DeletionTrigger),
    /// The message of the stored status, until the next prune evaluates the resource.
    #[error("{0}")]
    Restored(String),
}

/// Why deleting a resource requires confirmation.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfirmationReason {
    #[error(transparent)]
    Protected(DeletionProtection),
    #[error("it has {}=confirm", .0.option_name())]
    SyncOption(DeletionTrigger),
    #[error("the render is empty")]
    EmptyDesiredState,
    #[error("it may have moved to {0}")]
    PossibleMove(PossibleMove),
    /// The message of the stored status, until the next prune evaluates the resource.
    #[error("{0}")]
    Restored(String),
    /// The stored status had no room for the message.
    #[error("")]
    Unrecorded,
}

/// Why applying an object again would not undo its deletion.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DeletionProtection {
    #[error("it holds data")]
    HoldsData,
    #[error("every object of its kind would go with it")]
    DefinesKind,
    #[error("its claims would go with it")]
    DeletesVolumeClaims,
    #[error("it is this Application itself")]
    OwnApplication,
    #[error("it is part of keymount")]
    KeymountComponent,
    #[error("it owns the claim {0}")]
    OwnsVolumeClaim(String),
    #[error("it may own claims, which cannot be listed")]
    UnknownVolumeClaims,
    #[error("it holds {kind} {name}")]
    NamespaceNotEmpty { kind: String, name: String },
    #[error("its {plural} cannot be listed: {error}")]
    NamespaceNotListable { plural: String, error: ApiError },
    #[error("it may hold objects of {0}, which does not respond")]
    NamespaceGroupUnavailable(String),
}

/// Why a resource would be deleted, which selects the sync option that applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DeletionTrigger {
    /// The desired state no longer has it.
    Prune,
    /// The Application is being deleted.
    Cascade,
}

impl DeletionTrigger {
    fn option_name(self) -> &'static str {
        match self {
            Self::Prune => "Prune",
            Self::Cascade => "Delete",
        }
    }
}

/// Another owner of a resource that the Application declares.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConflictingOwner {
    #[error("Argo CD's Application {0}, until that is deleted")]
    ArgoCd(String),
    #[error("the Application {0}")]
    Application(ApplicationId),
}
