//! The errors of logins, requests and renders, with their classification and remedies.

use keymount_plan::LoginConfig;
use keymount_vault::{VaultError, VaultRequest};
use serde::{Deserialize, Serialize};

use crate::content_error::ContentError;
use crate::identity::VaultIdentity;

/// Why a secret cannot be fetched or rendered. [`Error::describe`] formats it for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Error {
    /// Kubelet sent no token for any of the login's audiences.
    #[serde(rename = "NoToken")]
    NoToken,
    /// The API server did not issue a ServiceAccount token, for this reason.
    #[serde(rename = "Mint")]
    TokenRequest(String),
    /// The login to Vault failed.
    #[serde(rename = "Login")]
    Login {
        /// The transport error or Vault's response.
        #[serde(rename = "fault")]
        source: VaultError,
    },
    /// A request or a renewal failed.
    #[serde(rename = "Request")]
    Request {
        /// The ACL capability that the request requires.
        #[serde(rename = "capability")]
        capability: String,
        /// The request path, or `None` if a template may have built it from a secret.
        #[serde(rename = "path")]
        path: Option<String>,
        /// The transport error or Vault's response.
        #[serde(rename = "fault")]
        source: VaultError,
    },
    /// The response does not contain the requested key.
    #[serde(rename = "MissingKey")]
    MissingKey {
        /// The request path.
        #[serde(rename = "path")]
        path: String,
        /// The requested key.
        #[serde(rename = "key")]
        key: String,
        /// The keys of the response, formatted as a list.
        #[serde(rename = "existing")]
        existing_keys: String,
    },
    /// A path that held a static secret has returned a lease.
    #[serde(rename = "EngineReplaced")]
    EngineReplaced,
    /// A response or template does not produce the requested file, for this reason.
    #[serde(rename = "Content")]
    Content(String),
}

/// The category of an [`Error`], for metric labels and gRPC codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    /// Vault or the API server did not respond, or failed internally.
    Unreachable,
    /// Vault is sealed.
    Sealed,
    /// Vault's rate limit is exceeded.
    RateLimited,
    /// The TLS handshake failed, or a local TLS file is invalid.
    Certificate,
    /// The address, or a redirect from it, is not on the admin's allowlist.
    AddressNotAllowed,
    /// The auth role does not exist.
    UnknownRole,
    /// The auth role is not bound to the ServiceAccount.
    UnboundServiceAccount,
    /// No ServiceAccount token has the audience that the role expects.
    WrongAudience,
    /// Vault rejected the login for another reason.
    LoginRejected,
    /// No policy of the role allows the request.
    Denied,
    /// Nothing is stored at the path.
    MissingPath,
    /// The response does not contain the requested key.
    MissingKey,
    /// Vault rejected the request for another reason.
    Rejected,
    /// The response or template does not produce the requested file.
    Content,
}

impl ErrorKind {
    /// Returns the value of the `cause` and `error_type` metric labels, which must not change.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unreachable => "Unreachable",
            Self::Sealed => "Sealed",
            Self::RateLimited => "RateLimited",
            Self::Certificate => "Certificate",
            Self::AddressNotAllowed => "AddressNotAllowed",
            Self::UnknownRole => "UnknownRole",
            Self::UnboundServiceAccount => "UnboundAccount",
            Self::WrongAudience => "WrongAudience",
            Self::LoginRejected => "LoginRefused",
            Self::Denied => "Denied",
            Self::MissingPath => "MissingPath",
            Self::MissingKey => "MissingKey",
            Self::Rejected => "Refused",
            Self::Content => "Content",
        }
    }
}

impl From<ContentError> for Error {
    fn from(error: ContentError) -> Self {
        Self::Content(error.to_string())
    }
}

impl Error {
    pub(crate) fn from_request(request: &VaultRequest, source: VaultError) -> Self {
        Self::Request {
            capability: request.determine_required_capability().into(),
            path: Some(request.path.clone()),
            source,
        }
    }

    pub(crate) fn from_renewal(source: &VaultError) -> Self {
        Self::Request {
            capability: "renew".into(),
            path: Some("a token or lease".into()),
            source: source.clone(),
        }
    }

    /// Removes the path and Vault's message, which may both repeat the request.
    pub(crate) fn redact_request(self) -> Self {
        match self {
            Self::Request {
                capability, source, ..
            } => Self::Request {
                capability,
                path: None,
                source: source.redact_message(),
            },
            other => other,
        }
    }

    /// Whether Vault did not respond at all.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self, Self::Login { source } | Self::Request { source, .. } if source.is_outage())
    }

    /// Whether the request was evaluated and rejected, as opposed to failing in transit.
    pub(crate) fn is_rejection(&self) -> bool {
        match self {
            Self::Login { source } | Self::Request { source, .. } => source.is_rejection(),
            Self::TokenRequest(_) | Self::EngineReplaced => false,
            Self::NoToken | Self::MissingKey { .. } | Self::Content(_) => true,
        }
    }

    /// Whether the error persists until someone changes the configuration.
    ///
    /// A login that is denied without a reason may be transient. Vault also responds that way while
    /// the API server cannot review the token, and for the token of a pod that was just deleted.
    pub(crate) fn is_permanent(&self) -> bool {
        self.is_rejection() && self.kind() != ErrorKind::LoginRejected
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        let source = match self {
            Self::NoToken => return ErrorKind::WrongAudience,
            Self::TokenRequest(_) | Self::EngineReplaced => return ErrorKind::Unreachable,
            Self::MissingKey { .. } => return ErrorKind::MissingKey,
            Self::Content(_) => return ErrorKind::Content,
            Self::Login { source } | Self::Request { source, .. } => source,
        };
        match source {
            VaultError::AddressNotAllowed(_) => ErrorKind::AddressNotAllowed,
            VaultError::InvalidTlsFiles(_) | VaultError::TlsHandshake(_) => ErrorKind::Certificate,
            VaultError::Unreachable(_)
            | VaultError::TimedOut
            | VaultError::HttpStatus(412.., _) => ErrorKind::Unreachable,
            VaultError::Sealed => ErrorKind::Sealed,
            VaultError::RateLimited => ErrorKind::RateLimited,
            VaultError::ResponseTooLarge | VaultError::MalformedResponse => ErrorKind::Content,
            _ if matches!(self, Self::Login { .. }) => classify_login_rejection(source),
            VaultError::PermissionDenied(_) => ErrorKind::Denied,
            VaultError::NotFound(_) => ErrorKind::MissingPath,
            VaultError::HttpStatus(..) => ErrorKind::Rejected,
        }
    }

    /// Formats the failed operation, the reason with its remedy, and the role and ServiceAccount.
    pub fn describe(&self, login: &LoginConfig, identity: &VaultIdentity) -> String {
        let LoginConfig {
            role,
            mount,
            endpoint,
            ..
        } = login;
        let operation = match self {
            Self::NoToken | Self::TokenRequest(_) | Self::Login { .. } => {
                "cannot log in: ".to_owned()
            }
            Self::Request {
                capability, path, ..
            } => {
                let path = path
                    .as_deref()
                    .unwrap_or("a path that the template computes");
                format!("cannot {capability} {path}: ")
            }
            Self::MissingKey { .. } | Self::EngineReplaced | Self::Content(_) => String::new(),
        };
        let reason = self.describe_reason(login, identity);
        let vault_namespace = endpoint
            .namespace
            .as_ref()
            .map_or_default(|name| format!(", namespace {name}"));
        format!(
            "{operation}{reason} (role {role:?} at auth/{mount}, service account {}/{}, \
             Vault {}{vault_namespace})",
            identity.namespace, identity.service_account, endpoint.address,
        )
    }

    fn describe_reason(&self, login: &LoginConfig, identity: &VaultIdentity) -> String {
        match self {
            Self::NoToken => {
                let audience = login.audiences.first().map_or_default(String::as_str);
                format!(
                    "kubelet sent no token for the audience {audience:?}. Add it to the chart value \
                     vault.audiences={{{audience}}}"
                )
            }
            Self::TokenRequest(reason) => {
                format!("the API server issued no token for the ServiceAccount: {reason}")
            }
            Self::MissingKey {
                path,
                key,
                existing_keys,
            } => format!(
                "{path} has no key {key:?}; its keys are {existing_keys}. Correct the key, or add \
                 it in Vault"
            ),
            Self::EngineReplaced => {
                "another engine now serves the path. The request will be retried".into()
            }
            Self::Content(reason) => reason.clone(),
            Self::Login { source } | Self::Request { source, .. } => {
                describe_transport_error(source)
                    .unwrap_or_else(|| self.describe_error_response(source, login, identity))
            }
        }
    }

    /// Describes an error status that Vault returned for this particular login or request.
    fn describe_error_response(
        &self,
        source: &VaultError,
        login: &LoginConfig,
        identity: &VaultIdentity,
    ) -> String {
        let LoginConfig {
            role,
            mount,
            audiences,
            ..
        } = login;
        let detail = match source.message() {
            "" => String::new(),
            message => format!(" [Vault: {message}]"),
        };
        match self.kind() {
            ErrorKind::UnknownRole => format!(
                "the role does not exist. Correct the role's name, or create auth/{mount}/role/{role}"
            ),
            ErrorKind::UnboundServiceAccount => format!(
                "the role is not bound to this service account{detail}. Run the pod as an account \
                 that it binds, or add {} and its namespace {} to the role",
                identity.service_account, identity.namespace
            ),
            ErrorKind::WrongAudience => format!(
                "the role expects another audience than {audiences:?}. Set the role's audience to \
                 \"vault\", or name its audience in the class's `audience` and the chart value \
                 vault.audiences"
            ),
            ErrorKind::LoginRejected => format!(
                "Vault rejected the pod's token{detail}. Check that auth/{mount} exists \
                 (vaultAuthMountPath, or the chart value vault.authMount), and that its config \
                 trusts this cluster and can review tokens"
            ),
            ErrorKind::Denied => match self {
                Self::Request {
                    capability,
                    path: Some(path),
                    ..
                } => format!(
                    "permission denied. Check the path, or add to a policy of the role: \
                     path {path:?} {{ capabilities = [{capability:?}] }}"
                ),
                _ => "permission denied. Grant it in a policy of the role".into(),
            },
            ErrorKind::MissingPath => {
                format!("nothing is stored there{detail}. Correct the path, or write the secret")
            }
            ErrorKind::Unreachable => format!("Vault failed{detail}. See its log"),
            _ => format!(
                "Vault rejected the request{detail}. Check its method and arguments, and what is \
                 behind the engine"
            ),
        }
    }
}

/// Vault has no error codes for logins, so its message is the only source of the reason.
fn classify_login_rejection(error: &VaultError) -> ErrorKind {
    let contains_any = |phrases: &[&str]| {
        phrases
            .iter()
            .any(|phrase| error.message().contains(phrase))
    };
    if contains_any(&["invalid role name", "could not be found"]) {
        ErrorKind::UnknownRole
    } else if contains_any(&["audience"]) {
        ErrorKind::WrongAudience
    } else if contains_any(&[
        "not authorized",
        "invalid subject",
        "bound claim",
        "bound_claims",
    ]) {
        ErrorKind::UnboundServiceAccount
    } else {
        ErrorKind::LoginRejected
    }
}

/// Describes an error whose remedy does not depend on the request, or returns `None`.
fn describe_transport_error(error: &VaultError) -> Option<String> {
    let description = match error {
        VaultError::AddressNotAllowed(origin) => format!(
            "Vault is at, or redirects to, {origin}, which the admin does not allow. If that is a \
             Vault server, add the chart value vault.allowedAddresses={{{origin}}}; https never \
             redirects to http"
        ),
        VaultError::InvalidTlsFiles(reason) => {
            format!("{reason}. Check the chart values vault.caCert and vault.tlsMounts")
        }
        VaultError::TlsHandshake(reason) => format!(
            "the TLS certificate check failed: {reason}. Put Vault's CA in the chart value \
             vault.caCert, use a name that its certificate has, and give a client certificate if \
             it asks for one"
        ),
        VaultError::Unreachable(reason) => format!(
            "Vault is unreachable: {reason}. Check that it runs, and that nodes can reach this \
             address"
        ),
        VaultError::TimedOut => {
            "Vault did not respond in time. Check that it runs, and that nodes can reach this \
             address"
                .into()
        }
        VaultError::Sealed => "Vault is sealed. Unseal it; no other action is needed".into(),
        VaultError::RateLimited => {
            "Vault's rate limit is exceeded. Raise the quota if this persists".into()
        }
        VaultError::ResponseTooLarge => {
            "the response is larger than the limit of 4 MiB. Split the secret".into()
        }
        VaultError::MalformedResponse => {
            "the response is neither Vault's JSON nor PEM. Check the address and the path".into()
        }
        VaultError::NotFound(_) | VaultError::PermissionDenied(_) | VaultError::HttpStatus(..) => {
            return None;
        }
    };
    Some(description)
}
