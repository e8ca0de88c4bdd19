//! HTTP requests to chart repositories and registries, which send credentials only to the URLs
//! that their Secret covers.

use std::io::Write;
use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, LOCATION};
use reqwest::{Certificate, Client, Identity, NoProxy, Proxy, Response};
use ring::digest;
use url::Url;

use crate::credentials::RemoteRepository;
use crate::error::{ChartResource, Error, RemoteError, RequestError};

const MAX_REDIRECTS: usize = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(90);
const ACCEPTED_MEDIA_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, */*";

/// Sends a GET request with the TLS and proxy settings of `remote`, and follows redirects.
///
/// Only a URL for which `is_in_scope` is true gets `authorization` and the client certificate.
pub(crate) async fn send_get_request(
    remote: &RemoteRepository,
    mut url: Url,
    authorization: Option<&str>,
    is_in_scope: impl Fn(&Url) -> bool,
) -> Result<Response, RequestError> {
    for _ in 0..=MAX_REDIRECTS {
        let send_credentials = is_in_scope(&url);
        let client = build_client(remote, &url, send_credentials)
            .map_err(|_| RequestError::InvalidClientSettings)?;
        let mut request = client.get(url.clone()).header(ACCEPT, ACCEPTED_MEDIA_TYPES);
        if send_credentials && let Some(authorization) = authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let response = request.send().await?;
        let Some(redirect_url) = get_redirect_url(&response, &url) else {
            return Ok(response);
        };
        if !keeps_transport_security(&url, &redirect_url) {
            return Err(RequestError::InsecureRedirect);
        }
        url = redirect_url;
    }
    Err(RequestError::TooManyRedirects)
}

/// Returns whether `next` uses HTTPS, or the same scheme as `current`.
pub(crate) fn keeps_transport_security(current: &Url, next: &Url) -> bool {
    next.scheme() == "https" || next.scheme() == current.scheme()
}

fn get_redirect_url(response: &Response, request_url: &Url) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    request_url.join(location).ok()
}

fn build_client(
    remote: &RemoteRepository,
    url: &Url,
    send_credentials: bool,
) -> reqwest::Result<Client> {
    keymount_common::install_crypto_provider();
    let settings = &remote.settings;
    let host = url.host_str().unwrap_or_default();
    let ca_bundle = remote.ca_bundles.get(host).map_or_default(String::as_str);
    let ca_certificates = Certificate::from_pem_bundle(ca_bundle.as_bytes())?;

    let mut builder = Client::builder()
        .user_agent("keymount")
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT)
        .tls_danger_accept_invalid_certs(
            settings.skip_tls_verification && host == remote.location.host(),
        );
    builder = if url.scheme() == "http" {
        builder.tls_certs_only([])
    } else {
        builder.tls_certs_merge(ca_certificates)
    };
    if send_credentials && !settings.client_cert.is_empty() {
        let identity_pem = format!("{}{}", settings.client_cert, settings.client_key);
        builder = builder.identity(Identity::from_pem(identity_pem.as_bytes())?);
    }
    if !settings.proxy.is_empty() {
        let no_proxy = NoProxy::from_string(&settings.no_proxy);
        builder = builder.proxy(Proxy::all(&settings.proxy)?.no_proxy(no_proxy));
    }
    builder.build()
}

/// Copies the body of a successful `response` to `destination`, and returns its SHA-256 in hex.
pub(crate) async fn save_response_body(
    remote: &RemoteRepository,
    resource: &ChartResource,
    mut response: Response,
    max_bytes: usize,
    mut destination: impl Write,
) -> Result<String, Error> {
    let status = response.status();
    if !status.is_success() {
        return Err(remote.build_error(RemoteError::Status {
            resource: resource.clone(),
            status,
        }));
    }
    let mut hasher = digest::Context::new(&digest::SHA256);
    let mut byte_count = 0;
    let convert_error =
        |error: reqwest::Error| remote.build_error(RemoteError::Request(error.into()));
    while let Some(chunk) = response.chunk().await.map_err(convert_error)? {
        byte_count += chunk.len();
        if byte_count > max_bytes {
            return Err(remote.build_error(RemoteError::TooLarge {
                resource: resource.clone(),
                max_bytes,
            }));
        }
        hasher.update(&chunk);
        destination.write_all(&chunk)?;
    }
    Ok(hex::encode(hasher.finish()))
}
