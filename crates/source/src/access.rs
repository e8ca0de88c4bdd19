//! The repositories and credentials that one Application may use.

use std::sync::Arc;

use crate::credentials::RepositoryCredentials;

/// The restrictions and credentials with which the sources of one Application are read.
#[derive(Clone)]
pub struct SourceAccess {
    /// The repository Secrets and trust settings that the Application may use.
    pub credentials: Arc<RepositoryCredentials>,
    /// Rejects Helm and Kustomize on a kernel without Landlock. On a kernel with Landlock they are
    /// always sandboxed.
    pub require_sandbox: bool,
    /// Allows `file://` URLs and plain paths.
    pub allow_local_urls: bool,
    /// Returns whether the project's `sourceRepos` allow a repository URL.
    pub is_repository_allowed: Arc<dyn Fn(&str) -> bool + Send + Sync>,
}

impl SourceAccess {
    /// Returns the access of the command line: any repository, with the user's own credentials.
    pub fn for_local_user() -> Self {
        Self {
            credentials: Arc::new(RepositoryCredentials::for_local_user()),
            require_sandbox: false,
            allow_local_urls: true,
            is_repository_allowed: Arc::new(|_| true),
        }
    }
}
