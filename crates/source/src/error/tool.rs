//! Errors of external programs.

use std::time::Duration;

/// The reason why git, Helm or Kustomize failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ToolError {
    /// No directory on `PATH` contains the program.
    #[error("it is not on PATH; install it")]
    NotInstalled,
    /// Spawning the process failed with this I/O error message.
    #[error("it did not start: {0}")]
    Spawn(String),
    /// Reading from or waiting for the process failed with this I/O error message.
    #[error("{0}")]
    Io(String),
    /// The process ran for longer than this timeout.
    #[error("it took more than {} s", .0.as_secs())]
    Timeout(Duration),
    /// The process wrote this number of bytes to one pipe, which is the limit.
    #[error("it wrote more than {} MiB", .0 >> 20)]
    OutputTooLarge(u64),
    /// A sandbox is required, and the kernel has no Landlock.
    #[error("this kernel has no Landlock, which is required for tenants and restricted projects")]
    SandboxUnavailable,
    /// Applying the Landlock rules failed with this message.
    #[error("it could not be sandboxed: {0}")]
    SandboxSetup(String),
    /// A renderer exited with an error. The value is a summary of stderr that contains no values.
    #[error("{0} (run it yourself for the full message, which may quote values)")]
    Render(String),
    /// git exited with an error.
    #[error(transparent)]
    Git(GitError),
}

/// A failure of git, classified from its stderr. A `String` is git's own message.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum GitError {
    /// The SSH host key does not match the known hosts.
    #[error(
        "its SSH host key is unknown or has changed; put it in the ConfigMap argocd-ssh-known-hosts-cm"
    )]
    UnknownHostKey,
    /// ssh cannot load the private key.
    #[error("its sshPrivateKey is malformed or has a passphrase")]
    InvalidSshKey,
    /// The server rejected the credentials, or there are none.
    #[error(
        "it rejected the credentials, or requires some; check the repository Secret for this URL"
    )]
    AuthenticationFailed,
    /// The server redirected an authenticated request.
    #[error(
        "it redirects, and credentials do not follow; use the final URL, which may end in .git"
    )]
    Redirected,
    /// The server's certificate failed verification.
    #[error("its TLS certificate is not trusted; put its CA in the ConfigMap argocd-tls-certs-cm")]
    UntrustedCertificate,
    /// The server serves only commits that a ref points to.
    #[error("{0}")]
    UnadvertisedObject(String),
    /// The server has no such ref or commit.
    #[error("{0}")]
    RefNotFound(String),
    /// Any other failure.
    #[error("{0}")]
    Other(String),
}
