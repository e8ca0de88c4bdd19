//! How each kind of response is kept valid.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use keymount_common::json::Json;
use keymount_vault::{VaultRequest, VaultResponse, parse_seconds};
use serde::{Deserialize, Serialize};

use crate::lease::Lease;
use crate::lease_state::LeaseState;

/// The value key and the TTL key of each credential that expires without a lease: an AppRole
/// secret ID, a cloud access token and an OIDC identity token.
const EXPIRING_CREDENTIAL_KEYS: [(&str, &str); 3] = [
    ("secret_id", "secret_id_ttl"),
    ("token", "token_ttl"),
    ("token", "ttl"),
];

/// Whether a secret is polled, renewed, reissued or never refreshed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum RefreshStrategy {
    /// The secret has not been fetched yet.
    #[serde(rename = "Wanted")]
    Pending,
    /// The secret is created once for a pod, as a generated password is.
    #[serde(rename = "Fixed")]
    Fixed,
    /// The secret is read again at each tick, and just after Vault rotates it.
    #[serde(rename = "Polled")]
    Polled {
        /// Whether the session that polls it is private to this secret set.
        #[serde(rename = "alone")]
        private_session: bool,
        #[serde(rename = "rotation")]
        rotates_at: Option<SystemTime>,
    },
    /// The secret is reissued before it expires, as a certificate is.
    #[serde(rename = "Expiring")]
    Expiring {
        #[serde(rename = "ends")]
        expires_at: SystemTime,
    },
    /// The secret has a lease, which ends no later than the token with `token_id`.
    #[serde(rename = "Leased")]
    Leased {
        #[serde(rename = "token")]
        token_id: String,
        #[serde(rename = "lease")]
        lease: Arc<Lease>,
    },
}

impl RefreshStrategy {
    /// Classifies the `response` to a `request` that the token with `token_id` sent at `sent_at`.
    pub(crate) fn from_response(
        request: &VaultRequest,
        response: &VaultResponse,
        sent_at: SystemTime,
        token_id: &str,
    ) -> Self {
        let body = &response.0;
        if let Some(lease_id) = response.lease_id() {
            let ttl = parse_seconds(body.get("lease_duration")).unwrap_or_default();
            let state = LeaseState::new(sent_at, ttl, body.get("renewable").is_true());
            return Self::new_leased(token_id, Some(lease_id), state);
        }
        if let Some(child_token_ttl) = parse_nonzero_ttl(body.get("auth").get("lease_duration")) {
            return Self::new_leased(
                token_id,
                None,
                LeaseState::new(sent_at, child_token_ttl, false),
            );
        }
        if let Some(expires_at) = find_expiry(request, response, sent_at) {
            return Self::Expiring { expires_at };
        }
        // The data of these paths belongs to the token that requested it.
        if request.path.starts_with("auth/token") || request.path.starts_with("cubbyhole/") {
            return Self::new_leased(token_id, None, LeaseState::new_unlimited(sent_at));
        }
        let generates_password =
            request.path.contains("sys/policies/password/") && request.path.ends_with("/generate");
        if request.is_read() && !generates_password {
            Self::new_polled(response.parse_rotation_ttl(), sent_at, false)
        } else {
            Self::Fixed
        }
    }

    pub(crate) fn new_polled(
        time_until_rotation: Option<Duration>,
        sent_at: SystemTime,
        private_session: bool,
    ) -> Self {
        // At zero the rotation is still in progress and the old password works, so add a second.
        let rotates_at =
            time_until_rotation.map(|remaining| sent_at + remaining + Duration::from_secs(1));
        Self::Polled {
            private_session,
            rotates_at,
        }
    }

    fn new_leased(token_id: &str, lease_id: Option<&str>, state: LeaseState) -> Self {
        Self::Leased {
            token_id: token_id.to_owned(),
            lease: Arc::new(Lease::new(lease_id, state)),
        }
    }

    pub(crate) fn is_polled(&self) -> bool {
        matches!(self, Self::Polled { .. })
    }

    pub(crate) fn lease(&self) -> Option<&Arc<Lease>> {
        match self {
            Self::Leased { lease, .. } => Some(lease),
            _ => None,
        }
    }

    pub(crate) fn token_id(&self) -> Option<&str> {
        match self {
            Self::Leased { token_id, .. } => Some(token_id),
            _ => None,
        }
    }
}

/// Returns the expiry of a credential that has no lease but states its own lifetime.
fn find_expiry(
    request: &VaultRequest,
    response: &VaultResponse,
    sent_at: SystemTime,
) -> Option<SystemTime> {
    let data = response.data();
    if !request.is_read() && !data.get("certificate").is_null() {
        return parse_seconds(data.get("expiration")).map(|since_epoch| UNIX_EPOCH + since_epoch);
    }
    for (value_key, ttl_key) in EXPIRING_CREDENTIAL_KEYS {
        if !data.get(value_key).is_null()
            && let Some(ttl) = parse_nonzero_ttl(data.get(ttl_key))
        {
            return Some(sent_at + ttl);
        }
    }
    None
}

fn parse_nonzero_ttl(value: &Json) -> Option<Duration> {
    parse_seconds(value).filter(|ttl| !ttl.is_zero())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Formats the strategy for a response `body` to a request that was sent at the Unix epoch.
    fn describe_strategy(method: &str, path: &str, body: &str) -> String {
        let request = VaultRequest::new(method, path, None).unwrap();
        let response = VaultResponse(Json::parse(body.as_bytes()).unwrap().into());
        let since_epoch = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap();
        match RefreshStrategy::from_response(&request, &response, UNIX_EPOCH, "t") {
            RefreshStrategy::Leased { lease, .. } => {
                format!(
                    "leased {:?} {}",
                    lease.state().ttl,
                    lease.state().renew_at.is_some()
                )
            }
            RefreshStrategy::Expiring { expires_at } => {
                format!("expires {:?}", since_epoch(expires_at))
            }
            RefreshStrategy::Polled { rotates_at, .. } => {
                format!("polled {:?}", rotates_at.map(since_epoch))
            }
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn strategy_follows_response_type() {
        let cases = [
            (
                "GET",
                "db/creds/r",
                r#"{"lease_id":"x","lease_duration":9,"renewable":true}"#,
                "leased 9s true",
            ),
            (
                "POST",
                "auth/token/create",
                r#"{"auth":{"lease_duration":7}}"#,
                "leased 7s false",
            ),
            (
                "POST",
                "pki/issue/r",
                r#"{"data":{"certificate":"c","expiration":50}}"#,
                "expires 50s",
            ),
            (
                "GET",
                "identity/oidc/token/r",
                r#"{"data":{"token":"t","ttl":60}}"#,
                "expires 60s",
            ),
            (
                "GET",
                "db/static-creds/r",
                r#"{"data":{"last_vault_rotation":"x","ttl":4}}"#,
                "polled Some(5s)",
            ),
            (
                "GET",
                "transit/keys/k",
                r#"{"data":{"name":"k"}}"#,
                "polled None",
            ),
            (
                "POST",
                "transit/encrypt/k",
                r#"{"data":{"ciphertext":"c"}}"#,
                "Fixed",
            ),
            (
                "GET",
                "sys/policies/password/p/generate",
                r#"{"data":{"password":"p"}}"#,
                "Fixed",
            ),
        ];
        for (method, path, body, expected) in cases {
            assert_eq!(
                describe_strategy(method, path, body),
                expected,
                "{method} {path}"
            );
        }
    }
}
