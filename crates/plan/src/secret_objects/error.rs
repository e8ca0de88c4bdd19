//! Errors in a `secretObjects` entry.

/// The reason that a `secretObjects` entry produces no Secret. It contains no secret value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SecretObjectError {
    /// `secretName` is not a valid object name.
    #[error("secretName is missing, or is not a valid name")]
    InvalidName,
    /// A Secret of this type is a credential for the cluster.
    #[error(
        "the type {0} would grant permissions in the cluster, and is never written. Use another type"
    )]
    ForbiddenType(String),
    /// This key, which may be truncated, is not valid in a Secret.
    #[error("{0:?} is not a valid key. Give the file a key of letters, digits, `-`, `_` and `.`")]
    InvalidKey(String),
    /// Two files map to this key.
    #[error("the key {0:?} is given twice")]
    DuplicateKey(String),
    /// The volume does not have this file.
    #[error("the volume has no file {0:?}. Add it to objects, or correct objectName")]
    MissingFile(String),
    /// A TLS Secret lacks this required key.
    #[error("a kubernetes.io/tls Secret needs the key {0}")]
    MissingTlsKey(&'static str),
    /// A key of a TLS Secret has no PEM block of the required type.
    #[error(
        "the file for {key} holds no PEM {block_type}. PKCS#12 is not read; a list such as \
         ca_chain needs format: pem"
    )]
    MissingPemBlock {
        /// The key in the Secret.
        key: &'static str,
        /// "certificate" or "private key".
        block_type: &'static str,
    },
    /// The value of `.dockerconfigjson` is not a JSON object.
    #[error("the file for .dockerconfigjson is not a JSON object")]
    InvalidDockerConfig,
    /// A Docker config Secret has neither a config nor the keys to build one from.
    #[error(
        "this type needs the key .dockerconfigjson, or the keys registry, username and password"
    )]
    MissingRegistryCredentials,
}
