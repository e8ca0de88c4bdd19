//! The secrets of one pod or ServiceAccount.
//!
//! Each request has one response across all volumes of the set, so that a username and its
//! password, or a key and its certificate, always match. Volumes that fetch only once are the
//! exception: they have separate entries.

mod health;
mod mount;
mod refresh;

use std::sync::Arc;
use std::time::SystemTime;

use keymount_common::clock;
use serde::{Deserialize, Serialize};

pub use self::health::{SecretHealth, Staleness};
pub use self::mount::RenderRequest;
pub use self::refresh::RefreshMode;
use crate::cached_secret::CachedSecret;
use crate::error::{Error, ErrorKind};
use crate::fetch::{FetchOutcome, FetchRequest, IssuedSecret};
use crate::identity::{SessionKey, VaultIdentity};
use crate::lease_state::LeaseState;
use crate::manager::SecretManager;
use crate::notifier::RenewalNotifier;
use crate::refresh_strategy::RefreshStrategy;
use crate::schedule;
use crate::session::{ReadResult, SharedReader};
use crate::token::{RecoveredTokens, Token};

/// The responses, leases and tokens of one pod or ServiceAccount.
#[derive(Default, Serialize, Deserialize)]
pub struct SecretSet {
    /// The identity that logs in to Vault.
    #[serde(rename = "identity")]
    pub identity: VaultIdentity,
    /// Set if this set is not persisted.
    #[serde(skip)]
    pub stateless_mode: Option<StatelessMode>,
    #[serde(rename = "held")]
    secrets: Vec<CachedSecret>,
    #[serde(rename = "retired")]
    retired_leases: Vec<RetiredLease>,
    /// The tokens of the current and the retired leases.
    #[serde(skip)]
    tokens: Vec<Arc<Token>>,
    /// Reports background renewals to the owner of this set.
    #[serde(skip)]
    pub notifier: Arc<RenewalNotifier>,
}

/// Restricts a set that is lost when the process exits to static secrets and certificates.
#[derive(Clone, Copy, Default)]
pub struct StatelessMode {
    /// The certificates of a previous process are valid until this time. Until then, outputs that
    /// would issue one are skipped.
    pub issue_not_before: Option<SystemTime>,
}

/// What happens to the leases that a volume stops using.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseDisposal {
    /// Their tokens are released now.
    Revoke,
    /// Their tokens are kept until the leases expire, because a program may still use them.
    KeepUntilExpiry,
}

/// A lease that was replaced or is no longer rendered. Its token is kept until `expires_at`,
/// because a program may still use the credential. It is stored as a two-element array.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "(String, SystemTime)", into = "(String, SystemTime)")]
struct RetiredLease {
    token_id: String,
    expires_at: SystemTime,
}

impl From<(String, SystemTime)> for RetiredLease {
    fn from((token_id, expires_at): (String, SystemTime)) -> Self {
        Self {
            token_id,
            expires_at,
        }
    }
}

impl From<RetiredLease> for (String, SystemTime) {
    fn from(lease: RetiredLease) -> Self {
        (lease.token_id, lease.expires_at)
    }
}

/// An index into [`SecretSet::secrets`]. It is valid until a secret is removed.
type SecretIndex = usize;

impl SecretSet {
    /// Creates an empty set for `identity`.
    pub fn new(identity: VaultIdentity) -> Self {
        Self {
            identity,
            ..Self::default()
        }
    }

    /// Restarts the renewals and rejoins the sessions of a set that was loaded from the state
    /// store.
    pub fn resume_renewals(&mut self, manager: &SecretManager, tokens: &RecoveredTokens) {
        self.tokens = tokens
            .iter()
            .filter(|token| self.uses_token(&token.id))
            .cloned()
            .collect();
        for token in &self.tokens {
            token.start_renewal(&self.notifier);
        }
        for secret in &mut self.secrets {
            match &secret.strategy {
                RefreshStrategy::Leased { token_id, lease } => {
                    if let Some(token) = self.tokens.iter().find(|token| token.id == *token_id) {
                        secret.renewal_task = Some(lease.spawn_renewal(token, &self.notifier));
                    }
                }
                RefreshStrategy::Polled {
                    private_session, ..
                } => {
                    let mut key = SessionKey::new(&self.identity, &secret.login);
                    if *private_session {
                        key = key.to_private(&self.identity);
                    }
                    let session = manager.sessions.resume_session(key, tokens);
                    secret.reader = Some(session.get_or_create_reader(&secret.request));
                }
                RefreshStrategy::Pending
                | RefreshStrategy::Fixed
                | RefreshStrategy::Expiring { .. } => {}
            }
        }
    }

    /// Removes the secrets that only the volume with `volume_id` uses, and releases their tokens.
    pub fn release_volume(&mut self, volume_id: &str, disposal: LeaseDisposal) {
        for secret in &mut self.secrets {
            secret.remove_consumer(volume_id);
        }
        self.remove_unused_secrets(disposal);
    }

    fn remove_unused_secrets(&mut self, disposal: LeaseDisposal) {
        for secret in self
            .secrets
            .extract_if(.., |secret| secret.consumers.is_empty())
        {
            if disposal == LeaseDisposal::KeepUntilExpiry
                && let RefreshStrategy::Leased { token_id, lease } = secret.strategy
            {
                self.retired_leases.push(RetiredLease {
                    token_id,
                    expires_at: lease.state().expires_at,
                });
            }
        }
        self.release_unused_tokens();
    }

    /// Hands the tokens that no unexpired lease depends on to the [`Revoker`](crate::Revoker).
    fn release_unused_tokens(&mut self) {
        self.retired_leases
            .retain(|lease| lease.expires_at > clock::now());
        let tokens = std::mem::take(&mut self.tokens);
        self.tokens = tokens
            .into_iter()
            .filter(|token| self.uses_token(&token.id))
            .collect();
    }

    fn uses_token(&self, token_id: &str) -> bool {
        self.retired_leases
            .iter()
            .any(|lease| lease.token_id == token_id)
            || self
                .secrets
                .iter()
                .any(|secret| secret.strategy.token_id() == Some(token_id))
    }

    /// Returns the token of the lease of `secret`.
    fn find_token(&self, secret: &CachedSecret) -> Option<&Arc<Token>> {
        let token_id = secret.strategy.token_id()?;
        self.tokens.iter().find(|token| token.id == token_id)
    }

    /// Yields the states of the token and the lease of `secret`, which expires with the first of
    /// them.
    fn iter_lease_states(&self, secret: &CachedSecret) -> impl Iterator<Item = LeaseState> {
        let token_state = self.find_token(secret).map(|token| token.lease_state());
        let lease_state = secret.strategy.lease().map(|lease| lease.state());
        token_state.into_iter().chain(lease_state)
    }

    /// Returns the expiry of `secret` if no renewal will extend it.
    fn find_final_expiry(&self, secret: &CachedSecret) -> Option<SystemTime> {
        match &secret.strategy {
            RefreshStrategy::Expiring { expires_at } => Some(*expires_at),
            // The token's record is lost, so the lease counts as expired.
            RefreshStrategy::Leased { .. } if self.find_token(secret).is_none() => {
                Some(secret.fetched_at)
            }
            _ => self
                .iter_lease_states(secret)
                .filter_map(|state| state.final_expiry())
                .min(),
        }
    }

    /// Returns when `secret` must be replaced, because its expiry is final or its renewals fail.
    fn compute_reissue_time(&self, secret: &CachedSecret) -> Option<SystemTime> {
        let percent = secret
            .iter_policies()
            .map(|policy| policy.reissue_percent)
            .min()?;
        let scheduled_time = self.find_final_expiry(secret).map(|expires_at| {
            schedule::compute_reissue_time(secret.fetched_at, expires_at, percent, secret.jitter)
        });
        self.iter_lease_states(secret)
            .filter_map(|state| state.compute_fallback_reissue_time())
            .chain(scheduled_time)
            .min()
    }

    fn build_fetch_request(&self, index: SecretIndex) -> FetchRequest<'_> {
        let secret = &self.secrets[index];
        FetchRequest {
            identity: &self.identity,
            login: &secret.login,
            request: &secret.request,
            redact_request: secret.redact_request,
            needs_dedicated_token: secret.needs_dedicated_token,
            allows_lease: self.stateless_mode.is_none(),
            current_token: self.find_token(secret),
        }
    }

    /// Stores the `outcome` of a fetch. Returns whether a render could now give another result.
    fn store_outcome(&mut self, index: SecretIndex, outcome: FetchOutcome) -> bool {
        self.secrets[index].last_attempt_at = clock::now();
        match outcome {
            FetchOutcome::Read { reader, result } => self.store_read(index, reader, result),
            FetchOutcome::Issued(issued) => self.store_issued_secret(index, *issued),
            FetchOutcome::Failed(error) => self.store_error(index, error),
        }
    }

    fn store_read(
        &mut self,
        index: SecretIndex,
        reader: Arc<SharedReader>,
        result: ReadResult,
    ) -> bool {
        let secret = &mut self.secrets[index];
        let private_session = reader.session.key.is_private();
        secret.reader = Some(reader);
        match result.response {
            Ok(response) => {
                secret.strategy = RefreshStrategy::new_polled(
                    result.time_until_rotation,
                    result.sent_at,
                    private_session,
                );
                secret.record_response(result.sent_at, response)
            }
            Err(error) => {
                if matches!(error, Error::EngineReplaced) {
                    secret.strategy = RefreshStrategy::Pending;
                    secret.reader = None;
                } else if matches!(secret.strategy, RefreshStrategy::Pending) {
                    secret.strategy = RefreshStrategy::Polled {
                        private_session,
                        rotates_at: None,
                    };
                }
                self.store_error(index, error)
            }
        }
    }

    fn store_issued_secret(&mut self, index: SecretIndex, issued: IssuedSecret) -> bool {
        let previous_final_expiry = self.find_final_expiry(&self.secrets[index]);
        let secret = &mut self.secrets[index];
        secret.reader = issued.reader;
        secret.renewal_task = issued.renewal_task;

        let previous_strategy = std::mem::replace(&mut secret.strategy, issued.strategy);
        if let RefreshStrategy::Leased { token_id, lease } = previous_strategy {
            let mut expires_at = lease.state().expires_at;
            if let Some(final_expiry) = previous_final_expiry {
                expires_at = expires_at.min(final_expiry);
            }
            self.retired_leases.push(RetiredLease {
                token_id,
                expires_at,
            });
        }
        if !self.tokens.iter().any(|token| token.id == issued.token.id) {
            self.tokens.push(issued.token);
        }
        secret.record_response(issued.sent_at, issued.response)
    }

    fn store_error(&mut self, index: SecretIndex, error: Error) -> bool {
        let secret = &mut self.secrets[index];
        let kind = error.kind();
        let has_response = secret.response.is_some();
        // A path that has never existed may be optional, so it does not count as a failure.
        if has_response || kind != ErrorKind::MissingPath {
            self.notifier.record_failure(kind);
        }
        let is_new_kind = secret
            .retry_state
            .as_ref()
            .is_none_or(|retry| retry.error.kind() != kind);
        secret.record_error(error);
        // A render sees the error only if there is no earlier response.
        !has_response && is_new_kind
    }
}
