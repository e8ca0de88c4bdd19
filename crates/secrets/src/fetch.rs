//! The I/O step of a mount or a reissue: it sends requests to Vault and returns the responses.
//!
//! A static secret is read through the shared session. Any other secret is issued with a token
//! that belongs to the secret set. Nothing here modifies a secret set.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use keymount_common::clock;
use keymount_common::json::Json;
use keymount_plan::LoginConfig;
use keymount_vault::{EngineMount, EngineType, SerializedResponse, VaultRequest, VaultResponse};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::content_error::ContentError;
use crate::error::Error;
use crate::identity::VaultIdentity;
use crate::manager::SecretManager;
use crate::notifier::RenewalNotifier;
use crate::refresh_strategy::RefreshStrategy;
use crate::session::{MAX_SHARED_LOGIN_AGE, ReadResult, SharedReader, SharedSession};
use crate::token::Token;

/// One secret to fetch.
pub(crate) struct FetchRequest<'a> {
    pub identity: &'a VaultIdentity,
    pub login: &'a Arc<LoginConfig>,
    pub request: &'a VaultRequest,
    /// Whether errors must omit the path, because a template may have built it from a secret.
    pub redact_request: bool,
    /// Whether the secret must not share its token with other secrets.
    pub needs_dedicated_token: bool,
    /// Whether a lease is acceptable. It is not if the secret set is lost when the process exits.
    pub allows_lease: bool,
    /// The token of the lease that this fetch replaces, if any.
    pub current_token: Option<&'a Arc<Token>>,
}

/// How a secret is fetched, which depends on the engine that serves its path.
pub(crate) enum FetchRoute {
    /// The request only reads stored data, so the pods of a session share it.
    SharedRead(EngineMount),
    /// The request may create a credential. The mount is `None` if Vault does not disclose it.
    Issue(Option<EngineMount>),
}

/// The result of a fetch, for the secret set to store.
pub(crate) enum FetchOutcome {
    /// A shared read, which may itself have failed.
    Read {
        reader: Arc<SharedReader>,
        result: ReadResult,
    },
    Issued(Box<IssuedSecret>),
    Failed(Error),
}

/// A response that was requested with a token of the secret set.
pub(crate) struct IssuedSecret {
    pub sent_at: SystemTime,
    pub response: SerializedResponse,
    pub strategy: RefreshStrategy,
    pub token: Arc<Token>,
    /// Set if the response has turned out to be static.
    pub reader: Option<Arc<SharedReader>>,
    /// Set if the response has a lease.
    pub renewal_task: Option<AbortOnDropHandle<()>>,
}

type MemoizedResults<K, T> = Mutex<HashMap<K, Result<T, Error>>>;

/// Fetches the secrets of one mount or refresh, and makes each login and mount lookup at most once.
///
/// Each fetcher logs in again, so that the leases that it issues have a token with a full TTL.
pub(crate) struct SecretFetcher<'a> {
    manager: &'a SecretManager,
    notifier: Arc<RenewalNotifier>,
    sessions: MemoizedResults<Arc<LoginConfig>, Arc<SharedSession>>,
    tokens: MemoizedResults<Arc<LoginConfig>, Arc<Token>>,
    /// Keyed by login and request path.
    mounts: MemoizedResults<(Arc<LoginConfig>, String), Option<EngineMount>>,
}

impl<'a> SecretFetcher<'a> {
    /// `notifier` receives the renewals of the leases that this fetcher issues.
    pub(crate) fn new(manager: &'a SecretManager, notifier: Arc<RenewalNotifier>) -> Self {
        Self {
            manager,
            notifier,
            sessions: Mutex::default(),
            tokens: Mutex::default(),
            mounts: Mutex::default(),
        }
    }

    /// Determines whether `secret` is read or issued.
    pub(crate) async fn resolve_route(
        &self,
        secret: &FetchRequest<'_>,
    ) -> Result<FetchRoute, Error> {
        Ok(match self.resolve_mount(secret).await? {
            Some(mount) if mount.is_static_read(secret.request) => FetchRoute::SharedRead(mount),
            mount => FetchRoute::Issue(mount),
        })
    }

    /// Reads or issues `secret`. It resolves the route itself, because the lookup for another path
    /// may have cached the mount after this path's lookup failed.
    pub(crate) async fn fetch_secret(&self, secret: FetchRequest<'_>) -> FetchOutcome {
        let result = match self.resolve_route(&secret).await {
            Ok(FetchRoute::SharedRead(mount)) => self.read_secret(&secret, mount).await,
            Ok(FetchRoute::Issue(mount)) => self.issue_secret(&secret, mount).await,
            Err(error) => Err(error),
        };
        result.unwrap_or_else(FetchOutcome::Failed)
    }

    async fn read_secret(
        &self,
        secret: &FetchRequest<'_>,
        mount: EngineMount,
    ) -> Result<FetchOutcome, Error> {
        let reader = self
            .join_session(secret)
            .await?
            .get_or_create_reader(secret.request);
        let result = reader
            .read_secret(
                &self.manager.client,
                secret.identity,
                clock::now(),
                Some(mount),
            )
            .await;
        Ok(FetchOutcome::Read { reader, result })
    }

    async fn issue_secret(
        &self,
        secret: &FetchRequest<'_>,
        mount: Option<EngineMount>,
    ) -> Result<FetchOutcome, Error> {
        let request = secret.request;
        if !secret.allows_lease && expects_lease(request, mount.as_ref()) {
            return Err(build_lease_error(secret));
        }
        let token = self.acquire_token(secret).await?;
        let sent_at = clock::now();
        let response = if *request == VaultRequest::for_pod_token() {
            build_token_response(&token)
        } else {
            self.manager
                .client
                .send_request(&token, request, mount.as_ref())
                .await?
        };

        let mut strategy = RefreshStrategy::from_response(request, &response, sent_at, &token.id);
        let mut reader = None;
        let mut renewal_task = None;
        match &mut strategy {
            RefreshStrategy::Polled {
                private_session, ..
            } => {
                let session = self.join_session(secret).await?;
                *private_session = session.key.is_private();
                reader = Some(session.get_or_create_reader(request));
            }
            RefreshStrategy::Leased { lease, .. } => {
                if !secret.allows_lease && response.data().get("certificate").is_null() {
                    return Err(build_lease_error(secret));
                }
                // Renewal starts now, because the other fetches of this batch may be slow.
                token.start_renewal(&self.notifier);
                renewal_task = Some(lease.spawn_renewal(&token, &self.notifier));
            }
            RefreshStrategy::Pending
            | RefreshStrategy::Fixed
            | RefreshStrategy::Expiring { .. } => {}
        }
        Ok(FetchOutcome::Issued(Box::new(IssuedSecret {
            sent_at,
            response: response.to_serialized(),
            strategy,
            token,
            reader,
            renewal_task,
        })))
    }

    /// Returns the engine mount that serves `secret`, or `None` if Vault does not disclose it.
    async fn resolve_mount(&self, secret: &FetchRequest<'_>) -> Result<Option<EngineMount>, Error> {
        let FetchRequest {
            identity,
            login,
            request,
            ..
        } = *secret;
        if *request == VaultRequest::for_pod_token() {
            return Ok(None);
        }
        let client = &self.manager.client;
        // The lock is taken first, so that concurrent fetches below one mount make one lookup.
        let mut lookups = self.mounts.lock().await;
        if let Some(mount) = client.get_cached_mount(&login.endpoint, &request.path) {
            return Ok(Some(mount));
        }
        let key = (login.clone(), request.path.clone());
        if let Some(result) = lookups.get(&key) {
            return result.clone();
        }
        let token = match self.join_session(secret).await?.peek_token().await {
            Some(token) => token,
            None => client.log_in(identity, login, None).await?,
        };
        let result = client.lookup_mount(&token, request).await;
        lookups.insert(key, result.clone());
        result
    }

    async fn join_session(&self, secret: &FetchRequest<'_>) -> Result<Arc<SharedSession>, Error> {
        let mut memoized = self.sessions.lock().await;
        if let Some(result) = memoized.get(secret.login) {
            return result.clone();
        }
        let SecretManager {
            client, sessions, ..
        } = self.manager;
        let not_before = clock::now() - MAX_SHARED_LOGIN_AGE;
        let result = sessions
            .join_session(client, secret.identity, secret.login, not_before)
            .await;
        memoized.insert(secret.login.clone(), result.clone());
        result
    }

    /// Returns a token from a new login, or the current token of `secret` if the login fails.
    async fn acquire_token(&self, secret: &FetchRequest<'_>) -> Result<Arc<Token>, Error> {
        // A login needs the API server, so during its outage only the current token can work. That
        // token must still be renewing, or its new lease would immediately be due for reissue.
        let fallback_token = secret.current_token.filter(|token| {
            let lease = token.lease_state();
            lease.renew_at.is_some() && lease.renewal_failure.is_none()
        });
        match self.log_in(secret).await {
            Ok(token) => Ok(token),
            Err(error) => fallback_token.cloned().ok_or(error),
        }
    }

    async fn log_in(&self, secret: &FetchRequest<'_>) -> Result<Arc<Token>, Error> {
        let FetchRequest {
            identity, login, ..
        } = *secret;
        let client = &self.manager.client;
        if secret.needs_dedicated_token {
            return client.log_in(identity, login, None).await;
        }
        let mut memoized = self.tokens.lock().await;
        if let Some(result) = memoized.get(login) {
            return result.clone();
        }
        let result = client.log_in(identity, login, None).await;
        if !result.as_ref().is_ok_and(|token| token.is_use_limited) {
            memoized.insert(login.clone(), result.clone());
        }
        result
    }
}

/// Whether `request` is expected to return a lease for something other than a certificate.
fn expects_lease(request: &VaultRequest, mount: Option<&EngineMount>) -> bool {
    // Without a mount the request will be denied, and that denial is the more useful error.
    let Some(mount) = mount else { return false };
    mount.engine != EngineType::Pki && !request.path.contains("/static-cred")
}

fn build_lease_error(secret: &FetchRequest<'_>) -> Error {
    let path = if secret.redact_request {
        None
    } else {
        Some(secret.request.path.clone())
    };
    ContentError::LeaseRequiresPod { path }.into()
}

/// Builds the response to [`VaultRequest::for_pod_token`], which is never sent to Vault.
fn build_token_response(token: &Token) -> VaultResponse {
    let data = Json::from([("token", token.secret.expose_secret().into())]);
    VaultResponse(Json::from([("data", data)]).into())
}
