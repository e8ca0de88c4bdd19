//! The errors of an extraction.

use std::io;

use keymount_vault::CliClientError;

use crate::repo;

/// A failed extraction. Each message says whether files were changed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The manifests could not be read.
    #[error(transparent)]
    Repo(#[from] repo::Error),
    /// A Vault request failed.
    #[error("no file was changed: {0}")]
    Vault(#[from] CliClientError),
    /// This Vault path is not in a KV engine that the token can access.
    #[error(
        "no file was changed: {0} is in no KV engine that the Vault token may use. Choose one \
         with --prefix"
    )]
    NoKvEngine(String),
    /// Each of these `PATH#KEY`s already has a different value.
    #[error(
        "no file was changed: Vault has another value at {}. Make the two agree, or choose \
         another --prefix",
        .0.join(", ")
    )]
    Conflict(Vec<String>),
    /// Reading this Vault path did not return the values that were written to it.
    #[error("no file was changed: {0} does not read back as it was written")]
    VerificationFailed(String),
    /// A file could not be replaced, after the values were stored.
    #[error(
        "{file}: {cause}. The values are in Vault, and every pod still gets its own; run this \
         again to finish"
    )]
    WriteFile {
        /// The path of the file.
        file: String,
        /// The I/O error.
        cause: io::Error,
    },
}
