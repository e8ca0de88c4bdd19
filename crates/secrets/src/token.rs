//! Vault tokens, and the store that persists each of them from login to revocation.
//!
//! Sessions, secret sets, fetches and renewal tasks share a [`Token`] by reference counting. When
//! the last reference is dropped, the token is *released*: its record moves to a queue in the
//! [`TokenStore`]. Releasing performs no I/O. Only the [`Revoker`](crate::Revoker) revokes tokens.

use std::cmp::Reverse;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use keymount_common::clock;
use keymount_common::credential::Credential;
use keymount_plan::LoginConfig;
use keymount_vault::{LoginResponse, VaultClient};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::identity::SessionKey;
use crate::lease_state::LeaseState;
use crate::notifier::RenewalNotifier;
use crate::state_store::{LoadError, StateStore};

/// The persisted data of a Vault token.
#[derive(Serialize, Deserialize)]
pub(crate) struct TokenRecord {
    /// A random identifier that is unrelated to `secret`.
    #[serde(rename = "id")]
    pub id: String,
    #[serde(rename = "login")]
    pub login: Arc<LoginConfig>,
    #[serde(rename = "secret")]
    pub secret: Credential,
    #[serde(rename = "obtained")]
    pub issued_at: SystemTime,
    /// A use-limited token makes only one request, because its last use would revoke its leases.
    #[serde(rename = "use_limited")]
    pub is_use_limited: bool,
    /// The session that polls with this token, or `None` if the token belongs to one secret set.
    #[serde(rename = "owner")]
    pub session: Option<SessionKey>,
    #[serde(rename = "state")]
    state: Mutex<TokenState>,
}

#[derive(Serialize, Deserialize)]
struct TokenState {
    #[serde(rename = "term")]
    lease: LeaseState,
    /// The delay between release and revocation. `None` lets the token expire instead.
    #[serde(rename = "revoke_after")]
    revocation_delay: Option<Duration>,
}

impl TokenRecord {
    pub(crate) fn lease_state(&self) -> LeaseState {
        self.state.lock().lease.clone()
    }

    pub(crate) fn revocation_delay(&self) -> Option<Duration> {
        self.state.lock().revocation_delay
    }
}

/// A Vault token that is in use.
pub(crate) struct Token {
    record: Arc<TokenRecord>,
    store: Arc<TokenStore>,
    renewal_task: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Deref for Token {
    type Target = TokenRecord;

    fn deref(&self) -> &TokenRecord {
        &self.record
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.store.enqueue_released_token(self.record.clone());
    }
}

impl Token {
    pub(crate) fn vault(&self) -> &VaultClient {
        &self.store.vault
    }

    /// Requests the usual TTL, or `min_ttl` if that is longer, and persists the result.
    pub(crate) async fn renew_ttl(&self, min_ttl: Duration) {
        let sent_at = clock::now();
        let increment = self.lease_state().ttl.max(min_ttl);
        let result = self
            .vault()
            .renew_token(&self.login.endpoint, &self.secret, increment)
            .await;
        self.state.lock().lease.record_renewal(sent_at, result);
        self.store.save_record(self);
    }

    /// Renews the token in its own task until it is released. Does nothing if that task exists.
    pub(crate) fn start_renewal(self: &Arc<Self>, notifier: &Arc<RenewalNotifier>) {
        // The reference is weak, so that the task does not prevent the release.
        let weak_token = Arc::downgrade(self);
        let notifier = notifier.clone();
        let renewal_loop = async move {
            while let Some(renew_at) = weak_token
                .upgrade()
                .and_then(|token| token.lease_state().renew_at)
            {
                clock::sleep_until(Some(renew_at)).await;
                let Some(token) = weak_token.upgrade() else {
                    return;
                };
                // The future is boxed, so that a sleeping task does not hold its memory.
                Box::pin(token.renew_ttl(Duration::ZERO)).await;
                notifier.notify_renewal(&token.lease_state());
            }
        };
        self.renewal_task
            .lock()
            .get_or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(renewal_loop)));
    }

    pub(crate) fn stop_renewal(&self) {
        *self.renewal_task.lock() = None;
    }

    /// Raises the revocation delay to `delay`, because the token's leases may be in use after its
    /// release. `None` disables revocation permanently.
    pub(crate) fn defer_revocation(&self, delay: Option<Duration>) {
        let mut state = self.state.lock();
        let new_delay = match (state.revocation_delay, delay) {
            (Some(current), Some(requested)) => Some(current.max(requested)),
            _ => None,
        };
        if state.revocation_delay != new_delay {
            state.revocation_delay = new_delay;
            // Serializing the record locks `state`.
            drop(state);
            self.store.save_record(self);
        }
    }
}

/// The tokens of the previous process, newest first.
pub struct RecoveredTokens(Vec<Arc<Token>>);

impl RecoveredTokens {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Token>> {
        self.0.iter()
    }
}

/// A token that is no longer in use. It counts as a pending revocation until it is dropped.
pub(crate) struct ReleasedToken {
    pub record: Arc<TokenRecord>,
    _pending: TaskTrackerToken,
}

/// Persists tokens, and queues released tokens for revocation.
pub(crate) struct TokenStore {
    pub vault: Arc<VaultClient>,
    records: Option<StateStore>,
    released: Mutex<Vec<ReleasedToken>>,
    on_release: Notify,
    pending_revocations: TaskTracker,
}

impl TokenStore {
    pub(crate) fn new(vault: Arc<VaultClient>, records: Option<StateStore>) -> Self {
        Self {
            vault,
            records,
            released: Mutex::default(),
            on_release: Notify::new(),
            pending_revocations: TaskTracker::new(),
        }
    }

    /// Persists and returns the token of a login request that was sent at `sent_at`.
    pub(crate) fn register_login(
        self: &Arc<Self>,
        response: LoginResponse,
        login: Arc<LoginConfig>,
        session: Option<SessionKey>,
        sent_at: SystemTime,
    ) -> Arc<Token> {
        let lease = if response.ttl.is_zero() {
            LeaseState::new_unlimited(sent_at)
        } else {
            LeaseState::new(
                sent_at,
                response.ttl,
                response.is_renewable && !response.is_use_limited,
            )
        };
        // Vault cannot revoke a batch token.
        let revocation_delay = if response.is_batch {
            None
        } else {
            Some(Duration::ZERO)
        };
        let token = self.create_token(TokenRecord {
            id: format!("{:032x}", fastrand::u128(..)),
            login,
            secret: response.token,
            issued_at: sent_at,
            is_use_limited: response.is_use_limited,
            session,
            state: Mutex::new(TokenState {
                lease,
                revocation_delay,
            }),
        });
        self.save_record(&token);
        token
    }

    pub(crate) fn recover_tokens(self: &Arc<Self>) -> Result<RecoveredTokens, LoadError> {
        let mut records: Vec<TokenRecord> = match &self.records {
            Some(store) => store.load_records()?,
            None => Vec::new(),
        };
        records.sort_by_key(|record| Reverse(record.issued_at));
        let tokens = records.into_iter().map(|record| self.create_token(record));
        Ok(RecoveredTokens(tokens.collect()))
    }

    /// Waits until the queue of released tokens is not empty, and empties it. It is cancel safe.
    pub(crate) async fn take_released_tokens(&self) -> Vec<ReleasedToken> {
        loop {
            let released = std::mem::take(&mut *self.released.lock());
            if !released.is_empty() {
                return released;
            }
            self.on_release.notified().await;
        }
    }

    pub(crate) fn pending_revocation_count(&self) -> usize {
        self.pending_revocations.len()
    }

    pub(crate) fn remove_record(&self, record: &TokenRecord) {
        if let Some(store) = &self.records {
            store.remove_record(&record.id);
        }
    }

    fn save_record(&self, record: &TokenRecord) {
        if let Some(store) = &self.records
            && let Err(error) = store.save_record(&record.id, record)
        {
            tracing::error!(%error, "cannot record a Vault token; it will not outlive this process");
        }
    }

    fn create_token(self: &Arc<Self>, record: TokenRecord) -> Arc<Token> {
        Arc::new(Token {
            record: Arc::new(record),
            store: self.clone(),
            renewal_task: Mutex::default(),
        })
    }

    fn enqueue_released_token(&self, record: Arc<TokenRecord>) {
        let token = ReleasedToken {
            record,
            _pending: self.pending_revocations.token(),
        };
        self.released.lock().push(token);
        self.on_release.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asserts that the format 1 record in the fixture `directory` is read with nothing lost.
    fn assert_record_round_trips(directory: &str) {
        let path = format!(
            "{}/../../tests/state-1/{directory}",
            env!("CARGO_MANIFEST_DIR")
        );
        let store = StateStore::open(path.into()).unwrap();
        let expected = store.load_records::<serde_json::Value>().unwrap();
        let parsed = store.load_records::<TokenRecord>().unwrap();
        assert_eq!(expected.len(), 1);
        assert_eq!(serde_json::json!(parsed), serde_json::json!(expected));
    }

    #[test]
    fn token_record_round_trips() {
        assert_record_round_trips("tokens");
    }

    #[test]
    fn shared_token_record_round_trips() {
        assert_record_round_trips("token-variants");
    }
}
