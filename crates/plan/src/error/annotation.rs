//! Errors in a pod's annotations, and in the volume attributes that are copied from them.

/// An invalid or unsupported annotation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AnnotationError {
    #[error("is not an annotation that keymount knows; did you mean {suggestion:?}?")]
    Unknown { suggestion: &'static str },
    #[error("{advice}")]
    Unsupported { advice: &'static str },

    #[error("must be \"true\" or \"false\"")]
    InvalidBool,
    #[error("must be a number")]
    InvalidNumber,
    #[error("must be a numeric id")]
    InvalidId,
    #[error("must be a duration, such as 30s or 5m")]
    InvalidDuration,
    #[error("must be an octal mode, such as \"0640\"")]
    InvalidMode,
    #[error("must be above 0 and at most 1")]
    InvalidThreshold,
    #[error("must be a directory in the container, such as /vault/secrets")]
    InvalidMountPath,
    #[error("must be map or json")]
    InvalidDefaultTemplate,
    #[error("must be restart or none")]
    InvalidChangeAction,
    #[error("must be the name of one SecretProviderClass")]
    InvalidClassName,
    #[error("must be files, environment or wrapper")]
    InvalidVolumeKind,
    #[error("is malformed")]
    MalformedVariables,

    #[error("there are more than {max_count} secrets")]
    TooManySecrets { max_count: usize },
    #[error("there are too many env-from paths for this many containers")]
    TooManyEnvFromPaths,
    #[error("two secrets are both written to {path}. Give one an agent-inject-file-NAME")]
    ConflictingFileName { path: String },
    #[error("names a file that is not in a ConfigMap of the pod")]
    UnresolvedTemplateFile,
    #[error("cannot be set with agent-pre-populate: \"false\"")]
    RequiresPrePopulate,

    #[error(
        "must be kubernetes or jwt: other methods need credentials that only the pod has. Bind its \
         service account to a role"
    )]
    UnsupportedAuthMethod,
    #[error("must be vault. Use a SecretProviderClass for other providers")]
    UnsupportedProvider,
    #[error("cannot be used with a TLS server name. Remove one")]
    ProxyWithServerName,
    #[error("client-cert and client-key must be set together")]
    IncompleteClientIdentity,
    #[error("the Secret has no key {key:?}; its keys are {available_keys}")]
    MissingTlsKey { key: String, available_keys: String },
}
