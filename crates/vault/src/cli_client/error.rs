//! The errors of `CliClient`, with advice for a command-line user.

use crate::{InvalidAddress, InvalidServerName, VaultError};

/// Why a command cannot use Vault. No variant contains a token or any part of a request body.
#[derive(Debug, thiserror::Error)]
pub enum CliClientError {
    /// `VAULT_ADDR` is unset or empty.
    #[error(
        "VAULT_ADDR is not set. Set it to Vault's address, such as https://vault.example.com:8200"
    )]
    MissingAddress,
    /// Neither `VAULT_TOKEN` nor `~/.vault-token` has a token.
    #[error("there is no Vault token. Run `vault login`, or set VAULT_TOKEN")]
    MissingToken,
    /// An environment variable or the token file is invalid.
    #[error("{name}: {reason}")]
    InvalidSetting {
        /// The name of the variable or file.
        name: &'static str,
        /// What is wrong with its value.
        reason: SettingError,
    },
    /// A request was attempted and failed.
    #[error("{path}: {}", describe_error(.error, .address))]
    RequestFailed {
        /// The address of Vault.
        address: String,
        /// The API path of the request.
        path: String,
        /// The cause.
        error: VaultError,
    },
}

/// What is wrong with the value of a `VAULT_*` variable or of the token file.
#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    /// The value is not an address.
    #[error(transparent)]
    InvalidAddress(InvalidAddress),
    /// The address is a Unix socket.
    #[error("it must begin with https:// or http://")]
    SocketAddress,
    /// The value is not a DNS name.
    #[error(transparent)]
    InvalidServerName(InvalidServerName),
    /// The value is not a boolean.
    #[error("it must be true or false")]
    InvalidBoolean,
    /// The named variable must be set too.
    #[error("it needs {0}")]
    RequiresVariable(&'static str),
    /// The token is not printable ASCII.
    #[error("it contains characters that are not valid in a token")]
    InvalidToken,
    /// The token file cannot be read.
    #[error(transparent)]
    Unreadable(std::io::Error),
}

impl CliClientError {
    /// Returns why the request failed, or `None` for a configuration error.
    pub fn vault_error(&self) -> Option<&VaultError> {
        match self {
            Self::RequestFailed { error, .. } => Some(error),
            _ => None,
        }
    }

    /// Removes Vault's message, which may echo a request body that contains a secret.
    pub(crate) fn redact_message(self) -> Self {
        match self {
            Self::RequestFailed {
                address,
                path,
                error,
            } => Self::RequestFailed {
                address,
                path,
                error: error.redact_message(),
            },
            other => other,
        }
    }
}

/// Treats a 404 response as an absent value.
pub trait NotFoundExt<T> {
    /// Converts [`VaultError::NotFound`] to `Ok(None)`.
    fn allow_not_found(self) -> Result<Option<T>, CliClientError>;
}

impl<T> NotFoundExt<T> for Result<T, CliClientError> {
    fn allow_not_found(self) -> Result<Option<T>, CliClientError> {
        match self {
            Ok(value) => Ok(Some(value)),
            Err(CliClientError::RequestFailed {
                error: VaultError::NotFound(_),
                ..
            }) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn describe_error(error: &VaultError, address: &str) -> String {
    match error {
        VaultError::PermissionDenied(_) if error.is_invalid_token() => {
            "the Vault token is not valid, or has expired. Run `vault login`".into()
        }
        VaultError::PermissionDenied(_) => {
            "permission denied. The Vault token's policies do not allow this".into()
        }
        VaultError::NotFound(_) => format!("not found in Vault. {}", error.message())
            .trim_end_matches(['.', ' '])
            .into(),
        VaultError::HttpStatus(status, _) => {
            format!("Vault returned {status}. {}", error.message())
                .trim_end()
                .into()
        }
        VaultError::Sealed => format!("Vault at {address} is sealed"),
        VaultError::RateLimited => {
            format!("Vault at {address} is limiting requests. Try again later")
        }
        VaultError::TimedOut => format!("Vault at {address} did not respond in time"),
        VaultError::Unreachable(reason) => format!("cannot reach Vault at {address}: {reason}"),
        VaultError::TlsHandshake(reason) => {
            format!(
                "TLS with {address} failed: {reason}. See VAULT_CACERT and VAULT_TLS_SERVER_NAME"
            )
        }
        VaultError::InvalidTlsFiles(reason) => {
            format!("{reason}. See VAULT_CACERT, VAULT_CLIENT_CERT and VAULT_CLIENT_KEY")
        }
        VaultError::AddressNotAllowed(origin) => {
            format!("{address} redirects to {origin}, which is not encrypted")
        }
        VaultError::ResponseTooLarge => "Vault's response is too large".into(),
        VaultError::MalformedResponse => {
            format!("the response from {address} is not a Vault response")
        }
    }
}
