//! The HTTP transport: retries, redirects, the address allowlist and the response size limit.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_TYPE, LOCATION, RETRY_AFTER};
use http::{HeaderValue, Method, StatusCode};
use keymount_common::backoff::Backoff;
use keymount_common::credential::Credential;
use keymount_common::{fetch, text};
use reqwest::RequestBuilder;
use tokio::sync::Semaphore;
use url::Url;

use crate::pool::{ConnectionPool, PooledClient};
use crate::{AddressAllowlist, VaultEndpoint, VaultError, VaultRequest, VaultResponse};

const DEFAULT_MAX_ATTEMPTS: u32 = 3;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: u32 = 3;
const MAX_CONCURRENT_RENEWALS: usize = 128;
const MAX_RESPONSE_BYTES: usize = 4 << 20;
const MAX_LOCATION_BYTES: usize = 8192;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(1));
/// A longer `Retry-After` is left to the caller's own backoff.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

/// A Vault client with one connection pool for all endpoints and tokens.
pub struct VaultClient {
    /// `None` for a user's own token, which follows any redirect that their Vault returns.
    allowlist: Option<Arc<dyn AddressAllowlist>>,
    pool: ConnectionPool,
    /// Renewals have their own limit, so that they do not queue behind requests to a slow engine.
    renewal_permits: Semaphore,
}

/// The parts of an HTTP response that the client uses.
struct HttpResponse {
    status: StatusCode,
    location: Option<String>,
    retry_after: Option<Duration>,
    is_json: bool,
    body: Vec<u8>,
}

impl VaultClient {
    /// Creates a client that contacts only the servers and proxies in `allowlist`.
    pub fn new(allowlist: Arc<dyn AddressAllowlist>) -> Self {
        Self {
            allowlist: Some(allowlist),
            ..Self::without_allowlist()
        }
    }

    pub(crate) fn without_allowlist() -> Self {
        Self {
            allowlist: None,
            pool: ConnectionPool::default(),
            renewal_permits: Semaphore::new(MAX_CONCURRENT_RENEWALS),
        }
    }

    /// Sends `request`, following redirects and retrying transient errors. No error contains
    /// `token`.
    pub async fn send_request(
        &self,
        endpoint: &VaultEndpoint,
        token: Option<&Credential>,
        request: &VaultRequest,
    ) -> Result<VaultResponse, VaultError> {
        let max_attempts = endpoint.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS);
        let mut attempt = 1;
        loop {
            let (error, retry_after) = match self.follow_redirects(endpoint, token, request).await {
                Ok(response) if response.status.is_success() => {
                    return VaultResponse::parse(&response.body, response.is_json);
                }
                Ok(response) => (
                    VaultError::from_response(response.status, &response.body),
                    response.retry_after,
                ),
                Err(error) => (error, None),
            };
            if error.should_try_other_server() {
                self.pool
                    .request_reconnect(&endpoint.tls, endpoint.address.url());
            }
            let delay =
                RETRY_BACKOFF.compute_jittered_delay(attempt) + retry_after.unwrap_or_default();
            if attempt >= max_attempts || !error.is_retryable() || delay > MAX_RETRY_DELAY {
                return Err(match token {
                    Some(token) => error.redact_credential(token),
                    None => error,
                });
            }
            tracing::debug!(address = %endpoint.address, attempt, ?delay, "retrying Vault request");
            tokio::time::sleep(delay).await;
            attempt += 1;
        }
    }

    /// Follows redirects explicitly, because reqwest would send the token to any host.
    async fn follow_redirects(
        &self,
        endpoint: &VaultEndpoint,
        token: Option<&Credential>,
        request: &VaultRequest,
    ) -> Result<HttpResponse, VaultError> {
        let mut url = build_url(endpoint, request)?;
        self.check_proxy_allowed(endpoint)?;
        for _ in 0..=MAX_REDIRECTS {
            self.check_url_allowed(endpoint, &url)?;
            let response = self
                .send_http_request(endpoint, token, request, &url)
                .await?;
            match &response.location {
                Some(location) if response.status.is_redirection() => {
                    url = url
                        .join(location)
                        .map_err(|_| VaultError::MalformedResponse)?;
                }
                _ => return Ok(response),
            }
        }
        Err(VaultError::Unreachable("too many redirects".into()))
    }

    fn check_proxy_allowed(&self, endpoint: &VaultEndpoint) -> Result<(), VaultError> {
        if let Some(allowlist) = &self.allowlist
            && let Some(proxy) = &endpoint.tls.proxy
            && !allowlist.allows_proxy(proxy)
        {
            return Err(VaultError::AddressNotAllowed(proxy.to_string()));
        }
        Ok(())
    }

    /// Rejects `url` if it is outside the allowlist, or downgrades an HTTPS endpoint to HTTP.
    fn check_url_allowed(&self, endpoint: &VaultEndpoint, url: &Url) -> Result<(), VaultError> {
        let is_downgrade = endpoint.address.url().scheme() == "https" && url.scheme() != "https";
        let is_allowed = self
            .allowlist
            .as_ref()
            .is_none_or(|allowlist| allowlist.allows_url(url));
        if is_downgrade || !is_allowed {
            return Err(VaultError::AddressNotAllowed(
                url.origin().ascii_serialization(),
            ));
        }
        Ok(())
    }

    async fn send_http_request(
        &self,
        endpoint: &VaultEndpoint,
        token: Option<&Credential>,
        request: &VaultRequest,
        url: &Url,
    ) -> Result<HttpResponse, VaultError> {
        let client = self.pool.get_client(&endpoint.tls, url)?;
        let http_request = build_http_request(&client, endpoint, token, request, url)?;
        let permits = if request.is_renewal() {
            &self.renewal_permits
        } else {
            client.request_permits()
        };
        let _permit = permits.acquire().await.ok();

        let mut http_response = http_request.send().await?;
        let mut response = HttpResponse::from_headers(&http_response);
        response.body = fetch::read_limited_body(&mut http_response, MAX_RESPONSE_BYTES)
            .await?
            .ok_or(VaultError::ResponseTooLarge)?;
        // The path is not logged, because a template may have built it from a secret.
        tracing::trace!(
            method = request.method,
            status = response.status.as_u16(),
            "received Vault response"
        );
        Ok(response)
    }
}

impl HttpResponse {
    /// Reads the status and headers of `response`, and leaves the body empty.
    fn from_headers(response: &reqwest::Response) -> Self {
        let get_header = |name| {
            response
                .headers()
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        Self {
            status: response.status(),
            location: get_header(LOCATION)
                .map(|location| text::truncate_bytes(location, MAX_LOCATION_BYTES).to_owned()),
            retry_after: get_header(RETRY_AFTER)
                .and_then(|value| value.parse::<u16>().ok())
                .map(|seconds| Duration::from_secs(seconds.into())),
            is_json: get_header(CONTENT_TYPE)
                .is_some_and(|content_type| content_type.contains("json")),
            body: Vec::new(),
        }
    }
}

fn build_url(endpoint: &VaultEndpoint, request: &VaultRequest) -> Result<Url, VaultError> {
    let mut url = endpoint.address.url().clone();
    url.path_segments_mut()
        .map_err(|()| VaultError::AddressNotAllowed(endpoint.address.to_string()))?
        .pop_if_empty()
        .push("v1")
        .extend(request.path.split('/'));
    url.set_query(request.query.as_deref());
    if request.method == "LIST" {
        url.query_pairs_mut().append_pair("list", "true");
    }
    Ok(url)
}

fn build_http_request(
    client: &PooledClient,
    endpoint: &VaultEndpoint,
    token: Option<&Credential>,
    request: &VaultRequest,
    url: &Url,
) -> Result<RequestBuilder, VaultError> {
    let method = match request.method.as_str() {
        // Vault's own client also sends `GET ?list=true`, because proxies reject unknown methods.
        "LIST" => Method::GET,
        method => method.parse().map_err(|_| VaultError::MalformedResponse)?,
    };
    let content_type = if method == Method::PATCH {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    let mut builder = client
        .start_request(method, url)
        .header("X-Vault-Request", "true")
        .timeout(endpoint.timeout.unwrap_or(DEFAULT_TIMEOUT));
    if let Some(token) = token {
        let mut value = HeaderValue::from_str(token.expose_secret())
            .map_err(|_| VaultError::MalformedResponse)?;
        value.set_sensitive(true);
        builder = builder.header("X-Vault-Token", value);
    }
    if let Some(namespace) = &endpoint.namespace {
        builder = builder.header("X-Vault-Namespace", namespace);
    }
    if let Some(body) = &request.body {
        builder = builder
            .header(CONTENT_TYPE, content_type)
            .body(body.clone());
    }
    Ok(builder)
}

#[cfg(test)]
mod tests;
