//! The reasons why a response or a template cannot produce the requested files.
//!
//! No variant holds a secret value.

use keymount_plan::{InvalidFileName, SecretFile};
use keymount_vault::InvalidRequest;

/// Converts to [`Error::Content`](crate::Error::Content), which node state stores as a message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ContentError {
    #[error("{path}: {source}")]
    Response { path: String, source: ResponseError },
    #[error("template: {0}")]
    Template(keymount_template::Error),
    #[error("template: {0}")]
    TemplateRequest(InvalidRequest),
    #[error("template: the renderer failed")]
    TemplatePanicked,
    /// The owner is omitted, because the template may have built it from a secret.
    #[error("writeToFile takes a numeric user and group, or none")]
    WrittenFileOwner,
    /// The path is omitted, because the template may have built it from a secret.
    #[error("writeToFile takes a path in the volume, or below {mount_path}: {}", cause.rule)]
    WrittenFilePath {
        mount_path: String,
        cause: InvalidFileName,
    },
    #[error("{name:?} is given twice, or as both file and directory. Rename one")]
    FileNameConflict { name: String },
    #[error(
        "the volume exceeds {} files or {} MiB. Split the class",
        SecretFile::MAX_COUNT,
        SecretFile::MAX_TOTAL_BYTES >> 20
    )]
    VolumeTooLarge,
    #[error("the pod makes more than {max_count} different requests. Make fewer")]
    TooManyRequests { max_count: usize },
    #[error("the pod's responses exceed {} MiB. Read less", max_bytes >> 20)]
    ResponsesTooLarge { max_bytes: usize },
    /// `path` is `None` if a template may have built it from a secret.
    #[error(
        "{} is neither a static secret nor a certificate, so it needs a pod to hold it. Mount the \
         class in a pod",
        path.as_deref().unwrap_or("a path that the template computes")
    )]
    LeaseRequiresPod { path: Option<String> },
}

/// Why the keys of one response cannot become files or variables.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ResponseError {
    #[error("the response is raw PEM and has no keys. Remove secretKey and format")]
    RawBody,
    #[error("the response holds no data. Check the path and the method")]
    NoData,
    /// The decoder's error is omitted, because it quotes the value.
    #[error("the value of {key:?} is not {encoding}. Correct it, or the encoding")]
    InvalidEncoding { key: String, encoding: &'static str },
    #[error("the value of {key:?} is not PEM. Remove format: pem")]
    InvalidPem { key: String },
    #[error("the key {0}. Rename the key")]
    InvalidFileName(InvalidFileName),
    #[error("the value of {key:?} holds a NUL byte, which no variable can. Use format: files")]
    NulInDotenvValue { key: String },
    #[error("the keys {first_key:?} and {second_key:?} give the same variable name. Rename one")]
    DuplicateVariableName {
        first_key: String,
        second_key: String,
    },
    #[error(
        "the value of {key:?} holds a NUL byte or is over 128 KiB, which no variable can. Use a file"
    )]
    InvalidVariableValue { key: String },
    #[error("the key {key:?} cannot name a variable. Rename it")]
    InvalidVariableName { key: String },
}

impl ResponseError {
    /// Adds the Vault `path` that returned the response.
    pub(crate) fn with_path(self, path: &str) -> ContentError {
        ContentError::Response {
            path: path.to_owned(),
            source: self,
        }
    }
}
