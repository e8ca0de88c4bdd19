//! Sessions, through which the pods of one identity share a token and their reads of static
//! secrets.
//!
//! Each read has a `not_before` time, and reuses the previous result if its request was sent at or
//! after that time. A new pod passes the current time, and a poll passes its tick.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use keymount_common::clock;
use keymount_common::weak_map::WeakMap;
use keymount_plan::LoginConfig;
use keymount_vault::{EngineMount, SerializedResponse, VaultError, VaultRequest, VaultResponse};
use tokio::sync::Mutex;

use crate::client::CachingClient;
use crate::error::Error;
use crate::identity::{SessionKey, VaultIdentity};
use crate::token::{RecoveredTokens, Token};

/// A token stays valid after its role is unbound, so a new pod shares only a login younger than
/// this.
pub(crate) const MAX_SHARED_LOGIN_AGE: Duration = Duration::from_secs(10);

/// The sessions that are in use in this process.
#[derive(Default)]
pub(crate) struct SessionRegistry {
    sessions: WeakMap<SessionKey, SharedSession>,
}

impl SessionRegistry {
    /// Returns the session of `identity` once Vault has accepted that identity: either by a new
    /// login, or by one that another pod made at or after `not_before`.
    pub(crate) async fn join_session(
        &self,
        client: &CachingClient,
        identity: &VaultIdentity,
        login: &Arc<LoginConfig>,
        not_before: SystemTime,
    ) -> Result<Arc<SharedSession>, Error> {
        let shared_key = SessionKey::new(identity, login);
        let private_key = shared_key.to_private(identity);
        let mut session = match self.sessions.get(&private_key) {
            Some(private_session) => private_session,
            None => self.get_or_create_session(shared_key),
        };
        let requested_at = clock::now();
        loop {
            let mut state = session.login_state.lock().await;
            if state.is_unshareable {
                drop(state);
                session = self.get_or_create_session(private_key.clone());
                continue;
            }
            if !state
                .token
                .as_ref()
                .is_some_and(|token| is_joinable(token, not_before))
            {
                let token = state
                    .log_in(client, identity, &session.key, requested_at)
                    .await?;
                // The role can distinguish pods, so the token moves to a private session.
                if token.session.as_ref() != Some(&session.key) {
                    state.is_unshareable = true;
                    state.token = None;
                    let private_session = self.get_or_create_session(private_key);
                    private_session.login_state.lock().await.token = Some(token);
                    return Ok(private_session);
                }
            }
            drop(state);
            return Ok(session);
        }
    }

    /// Returns the session with `key` that a previous process had, with its newest token.
    pub(crate) fn resume_session(
        &self,
        key: SessionKey,
        tokens: &RecoveredTokens,
    ) -> Arc<SharedSession> {
        let session = self.get_or_create_session(key);
        if let Ok(mut state) = session.login_state.try_lock()
            && state.token.is_none()
        {
            state.token = tokens
                .iter()
                .find(|token| token.session.as_ref() == Some(&session.key) && !token.is_use_limited)
                .cloned();
        }
        session
    }

    /// Returns the response to `request` that a running pod of the session with `key` has, unless
    /// it is older than `max_age` or Vault has since rejected the identity.
    pub(crate) async fn find_peer_response(
        &self,
        key: &SessionKey,
        request: &VaultRequest,
        max_age: Duration,
    ) -> Option<(Arc<SharedReader>, ReadResult)> {
        let session = self.sessions.get(key)?;
        let reader = session.readers.get(request)?;
        let ValidResponse { sent_at, response } = reader.cache.lock().await.last_valid.clone()?;
        if session.login_state.lock().await.is_rejected || clock::elapsed_since(sent_at) > max_age {
            return None;
        }
        Some((
            reader,
            ReadResult {
                sent_at,
                response: Ok(response),
                time_until_rotation: None,
            },
        ))
    }

    fn get_or_create_session(&self, key: SessionKey) -> Arc<SharedSession> {
        self.sessions.get_or_create(key, |key| SharedSession {
            key: key.clone(),
            poll_phase: fastrand::f64(),
            login_state: Mutex::default(),
            readers: WeakMap::default(),
        })
    }
}

/// Whether a pod that requires a login at or after `not_before` may share `token`.
fn is_joinable(token: &Token, not_before: SystemTime) -> bool {
    let lease = token.lease_state();
    token.issued_at >= not_before
        && clock::elapsed_since(token.issued_at) < MAX_SHARED_LOGIN_AGE
        && clock::duration_until(lease.expires_at) > lease.ttl.min(MAX_SHARED_LOGIN_AGE) / 3
}

/// The token and the static reads that the pods with one [`SessionKey`] share.
pub(crate) struct SharedSession {
    pub key: SessionKey,
    /// The offset of this session's polls within each period, from 0 to 1.
    pub poll_phase: f64,
    login_state: Mutex<LoginState>,
    readers: WeakMap<VaultRequest, SharedReader>,
}

impl SharedSession {
    pub(crate) fn get_or_create_reader(
        self: &Arc<Self>,
        request: &VaultRequest,
    ) -> Arc<SharedReader> {
        self.readers
            .get_or_create(request.clone(), |request| SharedReader {
                session: self.clone(),
                request: request.clone(),
                cache: Mutex::default(),
            })
    }

    /// Returns the current token, for a request that does not count against a use limit.
    pub(crate) async fn peek_token(&self) -> Option<Arc<Token>> {
        self.login_state.lock().await.token.clone()
    }

    /// Returns a valid token other than `rejected_token`, and logs in if there is none.
    ///
    /// The token is renewed here, on use, so that a session needs no timer.
    async fn acquire_token(
        &self,
        client: &CachingClient,
        identity: &VaultIdentity,
        rejected_token: Option<&Token>,
    ) -> Result<Arc<Token>, Error> {
        let requested_at = clock::now();
        let mut state = self.login_state.lock().await;
        let current_token = state
            .token
            .clone()
            .filter(|token| rejected_token.is_none_or(|rejected| rejected.id != token.id));
        if let Some(token) = &current_token
            && is_renewal_due(token, requested_at)
        {
            // A failure is ignored, because the read that follows reports any outage.
            token.renew_ttl(Duration::ZERO).await;
        }
        let token = match current_token.filter(|token| !is_near_expiry(token)) {
            Some(token) => token,
            None => {
                state
                    .log_in(client, identity, &self.key, requested_at)
                    .await?
            }
        };
        // A use-limited token serves only this one request.
        state.token.take_if(|token| token.is_use_limited);
        Ok(token)
    }
}

fn is_renewal_due(token: &Token, time: SystemTime) -> bool {
    let lease = token.lease_state();
    lease
        .renew_at
        .is_some_and(|renew_at| (renew_at..lease.expires_at).contains(&time))
}

fn is_near_expiry(token: &Token) -> bool {
    let lease = token.lease_state();
    clock::duration_until(lease.expires_at) < (lease.ttl / 4).min(MAX_SHARED_LOGIN_AGE)
}

#[derive(Default)]
struct LoginState {
    token: Option<Arc<Token>>,
    /// Set if the most recent login failed.
    last_failure: Option<LoginFailure>,
    /// Whether Vault has rejected this identity since it last accepted it.
    is_rejected: bool,
    /// Whether the role has turned out to distinguish pods, so that each needs a private session.
    is_unshareable: bool,
}

struct LoginFailure {
    failed_at: SystemTime,
    error: Error,
}

impl LoginState {
    /// Logs in for a caller that has waited since `requested_at`.
    ///
    /// The previous token is kept if the login fails, so that running pods can continue to use it.
    async fn log_in(
        &mut self,
        client: &CachingClient,
        identity: &VaultIdentity,
        key: &SessionKey,
        requested_at: SystemTime,
    ) -> Result<Arc<Token>, Error> {
        // Callers that queued behind a login during an outage share its error, and not its timeout.
        if let Some(failure) = &self.last_failure
            && failure.failed_at > requested_at
            && !failure.error.is_rejection()
        {
            return Err(failure.error.clone());
        }
        match client.log_in(identity, &key.login, Some(key)).await {
            Ok(token) => {
                self.last_failure = None;
                self.is_rejected = false;
                self.token = Some(token.clone());
                Ok(token)
            }
            Err(error) => {
                self.last_failure = Some(LoginFailure {
                    failed_at: clock::now(),
                    error: error.clone(),
                });
                self.is_rejected |= error.is_rejection();
                Err(error)
            }
        }
    }
}

/// Reads one static secret for all pods of a session, with at most one request in flight.
pub(crate) struct SharedReader {
    pub session: Arc<SharedSession>,
    request: VaultRequest,
    cache: Mutex<ReadCache>,
}

#[derive(Default)]
struct ReadCache {
    last_result: Option<ReadResult>,
    /// The most recent response, unless Vault has rejected the request since.
    last_valid: Option<ValidResponse>,
}

#[derive(Clone)]
struct ValidResponse {
    sent_at: SystemTime,
    response: SerializedResponse,
}

/// The result of one read of a static secret.
#[derive(Clone)]
pub(crate) struct ReadResult {
    pub sent_at: SystemTime,
    pub response: Result<SerializedResponse, Error>,
    pub time_until_rotation: Option<Duration>,
}

impl SharedReader {
    /// Returns the result of a request that was sent at or after `not_before`.
    ///
    /// `mount` is the engine mount of the path, if the caller has resolved it.
    pub(crate) async fn read_secret(
        &self,
        client: &CachingClient,
        identity: &VaultIdentity,
        not_before: SystemTime,
        mount: Option<EngineMount>,
    ) -> ReadResult {
        let mut cache = self.cache.lock().await;
        if let Some(last_result) = &cache.last_result
            && last_result.sent_at >= not_before
        {
            return last_result.clone();
        }
        let sent_at = clock::now().max(not_before);
        // The future is boxed, so that callers that wait for the lock do not hold its memory.
        let result = Box::pin(self.send_request(client, identity, mount)).await;
        cache.store_result(sent_at, result)
    }

    async fn send_request(
        &self,
        client: &CachingClient,
        identity: &VaultIdentity,
        mount: Option<EngineMount>,
    ) -> Result<VaultResponse, Error> {
        let token = self.session.acquire_token(client, identity, None).await?;
        let result = client
            .read_static_secret(&token, &self.request, mount)
            .await;

        // The token may have been revoked, or may predate a change to the role's policies.
        if let Err(Error::Request {
            source: denial @ VaultError::PermissionDenied(_),
            ..
        }) = &result
            && (denial.is_invalid_token()
                || clock::elapsed_since(token.issued_at) >= MAX_SHARED_LOGIN_AGE)
        {
            let new_token = self
                .session
                .acquire_token(client, identity, Some(&token))
                .await?;
            return client
                .read_static_secret(&new_token, &self.request, None)
                .await;
        }
        result
    }
}

impl ReadCache {
    fn store_result(
        &mut self,
        sent_at: SystemTime,
        result: Result<VaultResponse, Error>,
    ) -> ReadResult {
        let time_until_rotation = result
            .as_ref()
            .ok()
            .and_then(VaultResponse::parse_rotation_ttl);
        let mut response = result.map(|response| response.to_serialized());
        match &mut response {
            Ok(response) => {
                // Unchanged data keeps its allocation, so that all secret sets share one copy.
                if time_until_rotation.is_none()
                    && let Some(previous) = &self.last_valid
                    && previous.response.has_same_data(response)
                {
                    *response = previous.response.clone();
                }
                self.last_valid = Some(ValidResponse {
                    sent_at,
                    response: response.clone(),
                });
            }
            Err(error) if error.is_rejection() => self.last_valid = None,
            Err(_) => {}
        }
        let result = ReadResult {
            sent_at,
            response,
            time_until_rotation,
        };
        self.last_result = Some(result.clone());
        result
    }
}
