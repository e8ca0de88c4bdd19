//! A read-only client for OCI registries, which serves Helm charts and image entrypoints.
//!
//! An Application or a pod can name any registry, so every response is limited in size and none is
//! quoted in an error. The `oci-client` crate is not used because it reads manifests without a
//! limit.

use http::StatusCode;
use http::header::{ACCEPT, AUTHORIZATION, LINK, WWW_AUTHENTICATE};
use keymount_common::fetch;
use reqwest::{RequestBuilder, Response};
use serde_json::Value;
use url::Url;

use crate::credentials::RemoteRepository;
use crate::error::RequestError;
use crate::http_client;

/// The name of Docker Hub in an image or chart reference.
pub const DOCKER_HUB: &str = "docker.io";

/// The size limit of a manifest, an image config, a page of tags or a token response.
pub(crate) const MAX_DOCUMENT_BYTES: usize = 4 << 20;

const IMAGE_MANIFEST_MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// Returns the host that serves the API of `registry`. It differs only for Docker Hub.
pub fn resolve_api_host(registry: &str) -> &str {
    if registry == DOCKER_HUB {
        "registry-1.docker.io"
    } else {
        registry
    }
}

/// The reason why a registry request failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The repository or the reference does not form a URL.
    #[error("its name is not valid")]
    InvalidUrl(url::ParseError),
    /// A request got no complete response.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// The registry's Bearer challenge has no realm, or one that drops TLS.
    #[error("it names no token service with TLS")]
    NoTokenService,
    /// The response of the token service is unusable.
    #[error(transparent)]
    TokenResponse(ResponseError),
    /// The response of the registry is unusable.
    #[error(transparent)]
    RegistryResponse(ResponseError),
}

/// The reason why a response does not yield a JSON document.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ResponseError {
    /// The response has this error status.
    #[error("{0}")]
    Status(StatusCode),
    /// The transfer of the body failed.
    #[error(transparent)]
    Transfer(RequestError),
    /// The body exceeds the size limit.
    #[error("its response is too large")]
    TooLarge,
    /// The body does not parse.
    #[error("its response is not JSON")]
    NotJson,
}

/// A client for one repository of a registry. It responds to authentication challenges, and reuses
/// the token for later requests.
pub struct RegistryClient<'a> {
    transport: RegistryTransport<'a>,
    /// `<registry>/v2/<repository>/`.
    base_url: Url,
    repository: &'a str,
    /// The `Authorization` value of the user's credentials, which is sent only after a challenge.
    credentials: Option<&'a str>,
    /// The `Authorization` value that the last challenge led to.
    authorization: Option<String>,
}

/// The way in which requests are sent, which determines the redirect and credential rules.
#[derive(Clone, Copy)]
enum RegistryTransport<'a> {
    /// The caller's client follows redirects, and drops `Authorization` when the host changes.
    Image(&'a reqwest::Client),
    /// The TLS and proxy settings come from a repository Secret. Each redirect is checked, and
    /// credentials are sent only below `base_url` and to the token service.
    Chart(&'a RemoteRepository),
}

/// One page of a repository's tags.
pub(crate) struct TagPage {
    pub(crate) tags: Vec<String>,
    /// The link to pass to [`RegistryClient::fetch_tag_page`] for the next page.
    pub(crate) next_link: Option<String>,
}

impl<'a> RegistryClient<'a> {
    /// Returns a client for the image `repository` at `registry_url`, whose path is ignored.
    ///
    /// `credentials` is the value of an `Authorization` header. `http` determines the timeouts and
    /// the trusted CAs.
    pub fn for_image(
        http: &'a reqwest::Client,
        registry_url: &Url,
        repository: &'a str,
        credentials: Option<&'a str>,
    ) -> Result<Self, Error> {
        Ok(Self {
            transport: RegistryTransport::Image(http),
            base_url: registry_url
                .join(&format!("/v2/{repository}/"))
                .map_err(Error::InvalidUrl)?,
            repository,
            credentials,
            authorization: None,
        })
    }

    /// Returns a client for the chart whose repository is the path of `remote`.
    pub(crate) fn for_chart(remote: &'a RemoteRepository) -> Result<Self, Error> {
        let url = &remote.location.url;
        let scheme = if remote.settings.use_plain_http {
            "http"
        } else {
            "https"
        };
        let host = resolve_api_host(remote.location.host());
        let port = url.port().map_or_default(|port| format!(":{port}"));
        let base_url = format!("{scheme}://{host}{port}/v2{}/", url.path());
        Ok(Self {
            transport: RegistryTransport::Chart(remote),
            base_url: Url::parse(&base_url).map_err(Error::InvalidUrl)?,
            repository: url.path().trim_start_matches('/'),
            credentials: remote.settings.get_authorization(),
            authorization: None,
        })
    }

    /// Returns the manifest or the index for `reference`, which is a tag or a digest.
    pub async fn fetch_manifest(&mut self, reference: &str) -> Result<Value, Error> {
        let response = self.request_path(&format!("manifests/{reference}")).await?;
        read_json(response).await.map_err(Error::RegistryResponse)
    }

    /// Returns a blob that contains JSON, such as an image config.
    pub async fn fetch_json_blob(&mut self, digest: &str) -> Result<Value, Error> {
        let response = self.request_blob(digest).await?;
        read_json(response).await.map_err(Error::RegistryResponse)
    }

    /// Returns the response for a blob. The caller checks the status and limits the size.
    pub(crate) async fn request_blob(&mut self, digest: &str) -> Result<Response, Error> {
        self.request_path(&format!("blobs/{digest}")).await
    }

    /// Returns the page of tags at `link`, or the first page for `None`.
    pub(crate) async fn fetch_tag_page(&mut self, link: Option<&str>) -> Result<TagPage, Error> {
        let response = self.request_path(link.unwrap_or("tags/list")).await?;
        let next_link = get_next_link(&response).map(str::to_owned);
        let document = read_json(response).await.map_err(Error::RegistryResponse)?;
        let tags = document["tags"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        Ok(TagPage {
            tags: tags.map(str::to_owned).collect(),
            next_link,
        })
    }

    /// Requests `path` relative to `base_url`, and repeats the request once after a challenge.
    async fn request_path(&mut self, path: &str) -> Result<Response, Error> {
        let url = self.base_url.join(path).map_err(Error::InvalidUrl)?;
        let response = self.send_registry_request(url.clone()).await?;
        if !self.should_authenticate(&response) {
            return Ok(response);
        }
        self.authorization = self.respond_to_challenge(&response).await?;
        Ok(self.send_registry_request(url).await?)
    }

    /// A challenge from the target of a redirect is not the registry's, and is ignored.
    fn should_authenticate(&self, response: &Response) -> bool {
        if response.status() != StatusCode::UNAUTHORIZED {
            return false;
        }
        match self.transport {
            RegistryTransport::Image(_) => {
                self.authorization.is_none() && response.url().origin() == self.base_url.origin()
            }
            RegistryTransport::Chart(_) => self.is_repository_url(response.url()),
        }
    }

    fn is_repository_url(&self, url: &Url) -> bool {
        url.as_str().starts_with(self.base_url.as_str())
    }

    /// Returns the `Authorization` value for the retry: a token for a Bearer challenge, and the
    /// credentials themselves for any other challenge.
    async fn respond_to_challenge(&self, challenge: &Response) -> Result<Option<String>, Error> {
        let Some(token_url) = parse_token_url(challenge, self.repository)? else {
            return Ok(self.credentials.map(str::to_owned));
        };
        let response = self.send_token_request(token_url).await?;
        let document = read_json(response).await.map_err(Error::TokenResponse)?;
        let token = document["token"]
            .as_str()
            .or(document["access_token"].as_str());
        Ok(token.map(|token| format!("Bearer {token}")))
    }

    async fn send_registry_request(&self, url: Url) -> Result<Response, RequestError> {
        let authorization = self.authorization.as_deref();
        match self.transport {
            RegistryTransport::Image(http) => {
                let request = http.get(url).header(ACCEPT, IMAGE_MANIFEST_MEDIA_TYPES);
                send_with_authorization(request, authorization).await
            }
            RegistryTransport::Chart(remote) => {
                http_client::send_get_request(remote, url, authorization, |url| {
                    self.is_repository_url(url)
                })
                .await
            }
        }
    }

    async fn send_token_request(&self, token_url: Url) -> Result<Response, RequestError> {
        match self.transport {
            RegistryTransport::Image(http) => {
                send_with_authorization(http.get(token_url), self.credentials).await
            }
            RegistryTransport::Chart(remote) => {
                let is_token_url = |url: &Url| *url == token_url;
                http_client::send_get_request(
                    remote,
                    token_url.clone(),
                    self.credentials,
                    is_token_url,
                )
                .await
            }
        }
    }
}

async fn send_with_authorization(
    mut request: RequestBuilder,
    authorization: Option<&str>,
) -> Result<Response, RequestError> {
    if let Some(authorization) = authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    Ok(request.send().await?)
}

async fn read_json(mut response: Response) -> Result<Value, ResponseError> {
    if !response.status().is_success() {
        return Err(ResponseError::Status(response.status()));
    }
    let body = fetch::read_limited_body(&mut response, MAX_DOCUMENT_BYTES)
        .await
        .map_err(|error| ResponseError::Transfer(error.into()))?
        .ok_or(ResponseError::TooLarge)?;
    serde_json::from_slice(&body).map_err(|_| ResponseError::NotJson)
}

/// Returns the URL at which to request a pull token for `repository`, or `None` if the 401
/// `response` has no Bearer challenge.
fn parse_token_url(response: &Response, repository: &str) -> Result<Option<Url>, Error> {
    let header = response.headers().get(WWW_AUTHENTICATE);
    let challenge = header
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    if !challenge.to_ascii_lowercase().starts_with("bearer") {
        return Ok(None);
    }
    let mut token_url = get_challenge_parameter(challenge, "realm")
        .and_then(|realm| Url::parse(realm).ok())
        .filter(|realm| http_client::keeps_transport_security(response.url(), realm))
        .ok_or(Error::NoTokenService)?;
    token_url
        .query_pairs_mut()
        .append_pair("scope", &format!("repository:{repository}:pull"));
    if let Some(service) = get_challenge_parameter(challenge, "service") {
        token_url.query_pairs_mut().append_pair("service", service);
    }
    Ok(Some(token_url))
}

fn get_challenge_parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = challenge.split_once(&format!("{name}=\""))?;
    rest.split('"').next()
}

/// Returns the target of a `Link: <target>; rel="next"` header.
fn get_next_link(response: &Response) -> Option<&str> {
    let header = response.headers().get(LINK)?.to_str().ok()?;
    let (_, rest) = header.split_once('<')?;
    let (target, _) = rest.split_once('>')?;
    Some(target)
}
