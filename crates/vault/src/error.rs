//! Classifies failed requests. Vault has no error codes, so this is the one place that interprets
//! its messages.

use std::error::Error;
use std::io;

use http::StatusCode;
use keymount_common::credential::Credential;
use keymount_common::json::Json;
use keymount_common::text;
use serde::{Deserialize, Serialize};

const MAX_MESSAGE_BYTES: usize = 400;
const MAX_GATEWAY_MESSAGE_BYTES: usize = 200;

/// Why a request failed. It is part of the node's stored state.
///
/// Of a response, it keeps only the messages in Vault's `errors` field, and never the body.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VaultError {
    /// This origin or proxy is outside the allowlist, or a redirect to it would downgrade HTTPS.
    #[serde(rename = "NotAllowed")]
    AddressNotAllowed(String),
    /// A local CA, certificate or key cannot be used.
    #[serde(rename = "TlsFiles")]
    InvalidTlsFiles(String),
    /// The TLS handshake failed.
    #[serde(rename = "Handshake")]
    TlsHandshake(String),
    /// The connection failed, a gateway returned an error, or the cluster has no leader.
    #[serde(rename = "Unreachable")]
    Unreachable(String),
    /// No response arrived before the timeout.
    #[serde(rename = "TimedOut")]
    TimedOut,
    /// The server is sealed.
    #[serde(rename = "Sealed")]
    Sealed,
    /// A rate limit quota was exceeded.
    #[serde(rename = "RateLimited")]
    RateLimited,
    /// Status 404. The message is empty if the path is valid and nothing is stored there.
    #[serde(rename = "NotFound")]
    NotFound(String),
    /// Status 403, with Vault's message.
    #[serde(rename = "Denied")]
    PermissionDenied(String),
    /// Any other status, with Vault's message.
    #[serde(rename = "Refused")]
    HttpStatus(u16, String),
    /// The response body exceeds the size limit.
    #[serde(rename = "TooLarge")]
    ResponseTooLarge,
    /// The response is not one that Vault would send, or the request cannot be encoded.
    #[serde(rename = "Malformed")]
    MalformedResponse,
}

impl VaultError {
    /// Classifies a response whose `status` is not 2xx.
    pub(crate) fn from_response(status: StatusCode, body: &[u8]) -> Self {
        let body = Json::parse(body).unwrap_or_default();
        let words: Vec<_> = body
            .get("errors")
            .iter_strings()
            .flat_map(str::split_whitespace)
            .collect();
        let message = words.join(" ");
        match status.as_u16() {
            403 => Self::PermissionDenied(message),
            404 if body.get("data").get("metadata").as_object().is_some() => {
                Self::NotFound("this version is deleted".into())
            }
            404 => Self::NotFound(message),
            // A lease count quota also returns 429, but a short delay does not resolve it.
            429 if !message.contains("lease count quota") => Self::RateLimited,
            // A standby returns this if its cluster has no leader.
            500 if message.contains("active cluster node not found") => Self::Unreachable(message),
            503 if message.contains("sealed") => Self::Sealed,
            502..=504 => {
                let message = text::truncate_bytes(&message, MAX_GATEWAY_MESSAGE_BYTES);
                Self::Unreachable(format!("{status} {message}").trim().to_owned())
            }
            status => Self::HttpStatus(status, message),
        }
    }

    /// Removes `credential` from the message, in case the server echoed it.
    pub(crate) fn redact_credential(mut self, credential: &Credential) -> Self {
        if let Some(message) = self.message_mut() {
            *message = message.replace(credential.expose_secret(), "…");
        }
        self
    }

    /// Removes the whole message, which may echo a request that was built from a secret.
    pub fn redact_message(mut self) -> Self {
        if let Some(message) = self.message_mut() {
            message.clear();
        }
        self
    }

    fn message_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::NotFound(message)
            | Self::PermissionDenied(message)
            | Self::HttpStatus(_, message)
            | Self::Unreachable(message) => Some(message),
            _ => None,
        }
    }

    /// Returns Vault's message, truncated for display. It is empty if there is none.
    pub fn message(&self) -> &str {
        match self {
            Self::NotFound(message)
            | Self::PermissionDenied(message)
            | Self::HttpStatus(_, message) => text::truncate_bytes(message, MAX_MESSAGE_BYTES),
            _ => "",
        }
    }

    /// Returns whether the same request may succeed after a short delay. 412 is from a standby that
    /// lags.
    pub(crate) fn is_retryable(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(_) | Self::RateLimited | Self::HttpStatus(412 | 500, _)
        )
    }

    /// Returns whether no active Vault server responded.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::TimedOut)
    }

    /// Returns whether another member of the cluster may succeed.
    ///
    /// A member that has lost leadership without noticing fails each write with 500, and reads
    /// stale values.
    pub(crate) fn should_try_other_server(&self) -> bool {
        self.is_outage() || matches!(self, Self::Sealed | Self::HttpStatus(500, _))
    }

    /// Returns whether Vault evaluated the request and rejected it.
    pub fn is_rejection(&self) -> bool {
        matches!(
            self,
            Self::NotFound(_) | Self::PermissionDenied(_) | Self::HttpStatus(400..412, _)
        )
    }

    /// Returns whether the token has expired or was revoked, as opposed to lacking a capability.
    pub fn is_invalid_token(&self) -> bool {
        let Self::PermissionDenied(message) = self else {
            return false;
        };
        message.contains("invalid token") || message.contains("bad token")
    }

    /// Returns whether a KV v2 secret exists, but the requested version is deleted.
    pub(crate) fn is_deleted_version(&self) -> bool {
        matches!(self, Self::NotFound(message) if message.contains("deleted"))
    }
}

impl From<reqwest::Error> for VaultError {
    fn from(error: reqwest::Error) -> Self {
        if let Some(tls_error) = find_tls_error(&error) {
            Self::TlsHandshake(tls_error.to_string())
        } else if error.is_timeout() {
            Self::TimedOut
        } else {
            Self::Unreachable(text::format_root_cause(&error.without_url()))
        }
    }
}

/// Searches the source chain of `error` for a TLS error.
fn find_tls_error<'a>(mut error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    loop {
        if let Some(tls_error) = error.downcast_ref() {
            return Some(tls_error);
        }
        error = match error.downcast_ref::<io::Error>() {
            // `io::Error::source` skips the error that it wraps.
            Some(io_error) => io_error.get_ref()?,
            None => error.source()?,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify_response(status: u16, message: &str) -> VaultError {
        let body = serde_json::json!({"errors": [message]}).to_string();
        VaultError::from_response(status.try_into().unwrap(), body.as_bytes())
    }

    #[test]
    fn ambiguous_status_is_classified_by_error_message() {
        let no_leader = "local node not active but active cluster node not found";
        assert!(classify_response(500, no_leader).is_outage());
        assert!(!classify_response(500, "internal error").is_outage());
        assert!(classify_response(503, "no active Vault instance found").is_outage());
        assert_eq!(
            classify_response(503, "Vault is sealed"),
            VaultError::Sealed
        );
        assert_eq!(
            classify_response(429, "rate limit quota exceeded"),
            VaultError::RateLimited
        );
        assert_eq!(
            classify_response(429, "lease count quota exceeded").message(),
            "lease count quota exceeded"
        );
    }
}
