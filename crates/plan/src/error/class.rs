//! Errors in the parameters of a SecretProviderClass.

/// An invalid parameter, or an invalid entry of `objects`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClassError {
    #[error("is required: the role to log in as")]
    MissingRole,
    #[error("cannot be set with vaultKubernetesMountPath; keep one")]
    ConflictingAuthMounts,
    #[error("must be ASCII, with no spaces")]
    InvalidNamespace,
    #[error("must be set together with vaultTLSClientKeyPath")]
    IncompleteClientIdentity,
    #[error("must be true or false")]
    InvalidBool,
    #[error("a volume cannot override its class's connection or role; set it in a class")]
    ForbiddenOverride,

    #[error("is required: a YAML list of entries")]
    MissingObjects,
    #[error("is larger than {} KiB; split the class", .max_bytes >> 10)]
    ObjectsTooLarge { max_bytes: usize },
    #[error("is not a YAML list of entries: {message}")]
    InvalidYaml { message: String },
    #[error("must have from 1 to {max_count} entries")]
    InvalidEntryCount { max_count: usize },
    #[error("its requests total more than {} MiB; split the class", .max_bytes >> 20)]
    RequestsTooLarge { max_bytes: usize },
    #[error("objectName {name:?} is used twice, or as both file and directory")]
    ConflictingObjectName { name: String },

    #[error("is required: the name of the file")]
    MissingObjectName,
    #[error("is required, unless there is a template")]
    MissingSecretPath,
    #[error("cannot be set with template, which makes its own requests")]
    ConflictsWithTemplate,
    #[error("total more than {} MiB", .max_bytes >> 20)]
    ArgumentsTooLarge { max_bytes: usize },
    #[error("must be utf-8, base64 or hex")]
    InvalidEncoding,
    #[error("applies only to one secretKey, or to format: files")]
    InapplicableEncoding,
    #[error("must be files, dotenv, json, yaml or properties, with no secretKey; or pem, with one")]
    InvalidFormat,
    #[error("{value:?} is not a mode from 0000 to 0777")]
    InvalidMode { value: String },
}
