//! Logins and requests, with process-wide caches of audiences, engine mounts and seal status.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use keymount_common::clock;
use keymount_plan::LoginConfig;
use keymount_vault::{
    EngineMount, ServerAddress, VaultClient, VaultEndpoint, VaultError, VaultRequest, VaultResponse,
};
use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};
use crate::identity::{SessionKey, VaultIdentity};
use crate::token::{Token, TokenStore};

/// Manifests choose roles and TLS settings, so each cache that is keyed by them needs a bound.
const MAX_CACHE_ENTRIES: usize = 1024;

/// A Vault client that caches metadata about each server. It caches no secrets.
pub(crate) struct CachingClient {
    vault: Arc<VaultClient>,
    tokens: Arc<TokenStore>,
    /// The audience of the most recent successful login for each role.
    audiences: Mutex<HashMap<Arc<LoginConfig>, String>>,
    mounts: Mutex<HashMap<VaultEndpoint, Vec<EngineMount>>>,
    /// The servers that have reported being sealed since their last successful response.
    sealed_servers: Mutex<HashSet<ServerAddress>>,
}

impl CachingClient {
    pub(crate) fn new(vault: Arc<VaultClient>, tokens: Arc<TokenStore>) -> Self {
        Self {
            vault,
            tokens,
            audiences: Mutex::default(),
            mounts: Mutex::default(),
            sealed_servers: Mutex::default(),
        }
    }

    /// Logs in with each audience of `login` until Vault accepts one.
    ///
    /// `session` is the session that will keep the token, if any.
    pub(crate) async fn log_in(
        &self,
        identity: &VaultIdentity,
        login: &Arc<LoginConfig>,
        session: Option<&SessionKey>,
    ) -> Result<Arc<Token>, Error> {
        let mut rejection: Option<Error> = None;
        for audience in self.order_audiences(login) {
            let jwt = match identity.get_jwt(audience).await {
                Ok(Some(jwt)) => jwt,
                Ok(None) => continue,
                Err(error) => return Err(Error::TokenRequest(error.to_string())),
            };
            let sent_at = clock::now();
            let result = self
                .vault
                .login(&login.endpoint, &login.mount, &login.role, &jwt)
                .await;
            self.update_seal_status(&login.endpoint, result.as_ref().err());

            let error = match result {
                Ok(response) => {
                    tracing::debug!(
                        role = login.role,
                        account = identity.service_account,
                        audience,
                        "logged in to Vault"
                    );
                    self.cache_audience(login, audience);
                    // Only Kubernetes auth reports the UID, and its roles cannot distinguish pods.
                    let is_shareable = response.service_account_uid.is_some()
                        && response.service_account_uid == identity.service_account_uid;
                    let session = session.map(|key| {
                        if is_shareable {
                            key.clone()
                        } else {
                            key.to_private(identity)
                        }
                    });
                    return Ok(self.tokens.register_login(
                        response,
                        login.clone(),
                        session,
                        sent_at,
                    ));
                }
                Err(source) => Error::Login { source },
            };
            // The audience can also cause a denial without a reason, because Vault may use the
            // token itself to call the TokenReview API.
            if !matches!(
                error.kind(),
                ErrorKind::WrongAudience | ErrorKind::LoginRejected
            ) {
                return Err(error);
            }
            if rejection
                .as_ref()
                .is_none_or(|earlier| earlier.kind() == ErrorKind::WrongAudience)
            {
                rejection = Some(error);
            }
        }
        Err(rejection.unwrap_or(Error::NoToken))
    }

    /// Returns the audiences of `login`, starting with the one that succeeded most recently.
    fn order_audiences<'a>(&self, login: &'a LoginConfig) -> Vec<&'a String> {
        let preferred = self.audiences.lock().get(login).cloned();
        let mut audiences: Vec<_> = login.audiences.iter().collect();
        audiences.sort_by_key(|audience| Some(*audience) != preferred.as_ref());
        audiences
    }

    fn cache_audience(&self, login: &Arc<LoginConfig>, audience: &str) {
        let mut audiences = self.audiences.lock();
        if audiences.len() >= MAX_CACHE_ENTRIES {
            audiences.clear();
        }
        audiences.insert(login.clone(), audience.to_owned());
    }

    pub(crate) fn get_cached_mount(
        &self,
        endpoint: &VaultEndpoint,
        path: &str,
    ) -> Option<EngineMount> {
        let mounts = self.mounts.lock();
        mounts
            .get(endpoint)?
            .iter()
            .find(|mount| mount.contains_path(path))
            .cloned()
    }

    /// Requests and caches the engine mount that serves `request`.
    ///
    /// Returns `None` if Vault does not disclose it, as when `token` has no permission below it.
    pub(crate) async fn lookup_mount(
        &self,
        token: &Token,
        request: &VaultRequest,
    ) -> Result<Option<EngineMount>, Error> {
        let endpoint = &token.login.endpoint;
        match self
            .vault
            .find_mount(endpoint, &token.secret, &request.path)
            .await
        {
            Ok(mount) => {
                self.cache_mount(endpoint, &request.path, mount.clone());
                Ok(Some(mount))
            }
            Err(error) if error.is_rejection() || error == VaultError::MalformedResponse => {
                Ok(None)
            }
            Err(error) => {
                self.update_seal_status(endpoint, Some(&error));
                Err(Error::from_request(request, error))
            }
        }
    }

    /// Caches `mount` as the mount of `path`, and evicts the mounts that overlap it.
    fn cache_mount(&self, endpoint: &VaultEndpoint, path: &str, mount: EngineMount) {
        let mut mounts_by_endpoint = self.mounts.lock();
        if mounts_by_endpoint.len() >= MAX_CACHE_ENTRIES {
            mounts_by_endpoint.clear();
        }
        let mounts = mounts_by_endpoint.entry(endpoint.clone()).or_default();
        mounts.retain(|cached| !cached.contains_path(path) && !mount.contains_path(&cached.prefix));
        mounts.push(mount);
    }

    /// Reads a static secret, whose response other pods may share.
    ///
    /// If `mount` is `None`, as for a poll, it is taken from the cache or looked up again.
    pub(crate) async fn read_static_secret(
        &self,
        token: &Token,
        request: &VaultRequest,
        mount: Option<EngineMount>,
    ) -> Result<VaultResponse, Error> {
        let endpoint = &token.login.endpoint;
        let mount = match mount.or_else(|| self.get_cached_mount(endpoint, &request.path)) {
            Some(mount) => Some(mount),
            None => self.lookup_mount(token, request).await?,
        };
        let response = self.send_request(token, request, mount.as_ref()).await?;
        // Another engine now serves the path. A lease must not be shared, so each pod starts over.
        if response.lease_id().is_some() {
            self.mounts.lock().remove(endpoint);
            return Err(Error::EngineReplaced);
        }
        Ok(response)
    }

    /// Sends `request` in the form that the engine at `mount` expects.
    pub(crate) async fn send_request(
        &self,
        token: &Token,
        request: &VaultRequest,
        mount: Option<&EngineMount>,
    ) -> Result<VaultResponse, Error> {
        let endpoint = &token.login.endpoint;
        let mut sent_request = match mount {
            Some(mount) => mount.rewrite_request(request),
            None => request.clone(),
        };
        let mut result = self
            .vault
            .send_request(endpoint, Some(&token.secret), &sent_request)
            .await;

        // Cached mounts never expire, so an upgrade from KV v1 to v2 is detected here.
        if let Err(VaultError::NotFound(_) | VaultError::PermissionDenied(_)) = result
            && let Ok(Some(current_mount)) = self.lookup_mount(token, request).await
        {
            let corrected_request = current_mount.rewrite_request(request);
            if corrected_request != sent_request {
                sent_request = corrected_request;
                result = self
                    .vault
                    .send_request(endpoint, Some(&token.secret), &sent_request)
                    .await;
            }
        }
        // Vault responds with 404 to a list that has no entries.
        if request.is_list() && matches!(result, Err(VaultError::NotFound(_))) {
            result = Ok(VaultResponse::default());
        }
        self.update_seal_status(endpoint, result.as_ref().err());
        result.map_err(|error| Error::from_request(&sent_request, error))
    }

    pub(crate) fn is_sealed(&self, endpoint: &VaultEndpoint) -> bool {
        self.sealed_servers.lock().contains(&endpoint.address)
    }

    /// Records the result of a request to `endpoint`. `error` is `None` for a success.
    fn update_seal_status(&self, endpoint: &VaultEndpoint, error: Option<&VaultError>) {
        match error {
            None => {
                self.sealed_servers.lock().remove(&endpoint.address);
            }
            Some(VaultError::Sealed) => {
                self.sealed_servers.lock().insert(endpoint.address.clone());
            }
            Some(_) => {}
        }
    }
}
