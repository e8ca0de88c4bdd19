//! The error of a volume operation, with its metric label and its gRPC code.

use std::io;

use keymount_api::class_cache::ClassLookupError;
use keymount_secrets::{ErrorKind, RenderFailure};
use tonic::{Code, Status};

use crate::controller_client::SecretSyncError;
use crate::provider::ProviderError;
use crate::request::RequestError;

/// Why a volume cannot be published, refreshed or unpublished. The pod's Events show the message.
///
/// An `origin` names the class or the injected volume.
#[derive(Debug, thiserror::Error)]
pub(crate) enum VolumeError {
    #[error(transparent)]
    InvalidRequest(#[from] RequestError),
    #[error(transparent)]
    ClassLookup(#[from] ClassLookupError),
    #[error("{origin}: {source}{}", warning.as_ref().map_or_default(|text| format!(". Also, {text}")))]
    InvalidClass {
        origin: String,
        source: Box<keymount_plan::Error>,
        warning: Option<String>,
    },
    #[error("{origin}: {source}")]
    Render {
        origin: String,
        source: RenderFailure,
    },
    #[error("provider {provider:?}: {source}")]
    Provider {
        provider: String,
        source: ProviderError,
    },
    #[error("cannot write the secretObjects of SecretProviderClass {class:?}: {source}")]
    SecretSync {
        class: String,
        source: SecretSyncError,
    },
    #[error("cannot prepare the volume's tmpfs: {0}")]
    Filesystem(#[from] io::Error),
}

impl VolumeError {
    /// Returns the `error_type` and `cause` label. It is upstream's name where upstream has one.
    pub(crate) fn metric_label(&self) -> &'static str {
        match self {
            Self::InvalidRequest(_) => "InvalidRequest",
            Self::ClassLookup(ClassLookupError::Missing { .. }) => "SecretProviderClassNotFound",
            Self::ClassLookup(ClassLookupError::Api { .. }) => "ApiServerUnreachable",
            Self::InvalidClass { .. } => "InvalidClass",
            Self::Render { source, .. } => source.kind.as_str(),
            Self::Provider { .. } => "GRPCProviderError",
            Self::SecretSync { .. } => "FailedToCreateSecret",
            Self::Filesystem(_) => "FileWriteError",
        }
    }

    fn grpc_code(&self) -> Code {
        match self {
            Self::InvalidRequest(_) | Self::InvalidClass { .. } => Code::InvalidArgument,
            Self::ClassLookup(ClassLookupError::Missing { .. }) => Code::NotFound,
            Self::ClassLookup(ClassLookupError::Api { .. }) | Self::Provider { .. } => {
                Code::Unavailable
            }
            // The volume stays mounted, and kubelet unpublishes only after a code that is not
            // final.
            Self::SecretSync { .. } | Self::Filesystem(_) => Code::Unavailable,
            Self::Render { source, .. } => match source.kind {
                ErrorKind::Unreachable | ErrorKind::Sealed | ErrorKind::RateLimited => {
                    Code::Unavailable
                }
                ErrorKind::UnknownRole
                | ErrorKind::UnboundServiceAccount
                | ErrorKind::WrongAudience
                | ErrorKind::LoginRejected => Code::Unauthenticated,
                ErrorKind::Denied | ErrorKind::AddressNotAllowed => Code::PermissionDenied,
                ErrorKind::MissingPath | ErrorKind::MissingKey => Code::NotFound,
                ErrorKind::Certificate | ErrorKind::Rejected | ErrorKind::Content => {
                    Code::FailedPrecondition
                }
            },
        }
    }
}

impl From<VolumeError> for Status {
    fn from(error: VolumeError) -> Self {
        Self::new(error.grpc_code(), error.to_string())
    }
}
