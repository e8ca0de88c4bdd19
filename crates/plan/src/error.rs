//! The reasons that a manifest produces no Plan.

mod annotation;
mod class;
mod injection;

use keymount_vault::InvalidRequest;

pub(crate) use self::annotation::AnnotationError;
pub(crate) use self::class::ClassError;
pub(crate) use self::injection::InjectionError;
use crate::file_name::InvalidFileName;
use crate::pod_info::PlaceholderError;
use crate::reference::ReferenceError;
use crate::secret_objects::error::SecretObjectError;
use crate::vault_config::ConfigError;

/// An invalid field of a manifest.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {reason}")]
pub struct Error {
    /// The parameter, annotation or part of the pod that is invalid.
    pub field: String,
    /// What is wrong with the field, and what to change.
    pub reason: ErrorReason,
}

impl Error {
    /// Attributes `reason` to `field`.
    pub fn new(field: impl Into<String>, reason: impl Into<ErrorReason>) -> Self {
        Self {
            field: field.into(),
            reason: reason.into(),
        }
    }
}

/// What is wrong with a field. Each message is written to follow the field's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ErrorReason {
    /// A parameter of a SecretProviderClass, or an entry of its `objects`, is invalid.
    #[error(transparent)]
    Class(#[from] ClassError),
    /// An entry of `secretObjects` is invalid.
    #[error(transparent)]
    SecretObject(#[from] SecretObjectError),
    /// A pod annotation is invalid or unsupported.
    #[error(transparent)]
    Annotation(#[from] AnnotationError),
    /// The pod cannot be given the volumes that it requests.
    #[error(transparent)]
    Injection(#[from] InjectionError),
    /// A connection setting is invalid, or the admin does not allow it.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A `{pod.…}` placeholder cannot be expanded.
    #[error(transparent)]
    Placeholder(#[from] PlaceholderError),
    /// A `vault:` reference is invalid.
    #[error(transparent)]
    Reference(#[from] ReferenceError),
    /// A file name is invalid.
    #[error(transparent)]
    FileName(#[from] InvalidFileName),
    /// A Vault path or method is invalid.
    #[error(transparent)]
    Request(#[from] InvalidRequest),
    /// A template does not parse.
    #[error("{message}")]
    InvalidTemplate {
        /// The template parser's message, which includes the position.
        message: String,
    },
    /// The webhook could not read the entrypoint of a container's image.
    #[error(
        "it has no command, and its image's entrypoint cannot be read: {cause}. Set its command"
    )]
    EntrypointUnavailable {
        /// The message of the registry lookup.
        cause: String,
    },
    /// The webhook could not read a ConfigMap or Secret that the pod uses.
    #[error("{message}")]
    SourceReadFailed {
        /// The API server's message.
        message: String,
    },
    /// The webhook timed out reading a ConfigMap or Secret that the pod uses.
    #[error("the API server is too busy to return it")]
    SourceReadTimedOut,
}

impl ErrorReason {
    /// Returns whether a `{pod.…}` placeholder is the cause, so that the error may depend on the pod.
    pub fn is_placeholder_error(&self) -> bool {
        matches!(
            self,
            Self::Placeholder(_) | Self::Reference(ReferenceError::Placeholder(_))
        )
    }
}

impl From<keymount_template::Error> for ErrorReason {
    fn from(error: keymount_template::Error) -> Self {
        Self::InvalidTemplate {
            message: error.to_string(),
        }
    }
}

/// Attaches the name of a field to an error.
pub(crate) trait FieldContext<T> {
    fn in_field(self, field: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<ErrorReason>> FieldContext<T> for Result<T, E> {
    fn in_field(self, field: impl Into<String>) -> Result<T, Error> {
        self.map_err(|reason| Error::new(field, reason))
    }
}
