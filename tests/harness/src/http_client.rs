//! Blocking HTTP requests to the lab's servers.

use std::sync::LazyLock;
use std::time::Duration;

use serde_json::Value;

use crate::lab::{HOST, read_pki_file};

/// The Tokio runtime on which the synchronous tests run futures and mock servers.
pub static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    keymount_common::install_crypto_provider();
    tokio::runtime::Runtime::new().unwrap()
});

/// A client that trusts the lab's CA and presents the cluster admin's certificate.
pub static HTTP_CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
    let _runtime = RUNTIME.enter();
    let identity_pem = read_pki_file("admin.crt") + &read_pki_file("admin.key");
    let identity = reqwest::Identity::from_pem(identity_pem.as_bytes()).unwrap();
    let ca = reqwest::Certificate::from_pem(read_pki_file("ca.crt").as_bytes()).unwrap();
    reqwest::Client::builder()
        .tls_certs_only([ca])
        .identity(identity)
        .timeout(Duration::from_secs(60))
        .build()
        .unwrap()
});

/// The result of an HTTP request.
#[derive(Debug)]
pub struct HttpResponse {
    /// The status code, or 0 if there was no response.
    pub status: u16,
    /// The response body, or the transport error if there was no response.
    pub body: String,
}

impl HttpResponse {
    /// Returns whether the status code is 2xx.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Parses the body. A body that is not JSON becomes a JSON string.
    pub(crate) fn into_json(self) -> Value {
        serde_json::from_str(&self.body).unwrap_or(Value::String(self.body))
    }
}

/// Sends `request` and blocks until the whole response has arrived.
pub fn send_request(request: reqwest::RequestBuilder) -> HttpResponse {
    let exchange = async {
        let response = request.send().await?;
        let status = response.status().as_u16();
        let body = response.text().await?;
        Ok::<_, reqwest::Error>(HttpResponse { status, body })
    };
    RUNTIME
        .block_on(exchange)
        .unwrap_or_else(|error| HttpResponse {
            status: 0,
            body: format!("{error:?}"),
        })
}

/// Calls the API server as the cluster admin. A `PATCH` is a JSON merge patch.
///
/// Returns `Null` for a 404 response, and panics on any other error.
pub fn call_api(method: &str, path: &str, body: Value) -> Value {
    call_api_url(method, &format_api_url(path), body)
}

/// Returns the URL of `path` on the lab's API server.
pub(crate) fn format_api_url(path: &str) -> String {
    format!("https://{HOST}:6443{path}")
}

/// Like [`call_api`], for any API server.
pub(crate) fn call_api_url(method: &str, url: &str, body: Value) -> Value {
    let mut request = HTTP_CLIENT.request(method.parse().unwrap(), url);
    if !body.is_null() {
        let content_type = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        request = request
            .header("Content-Type", content_type)
            .body(body.to_string());
    }
    let response = send_request(request);
    if response.status == 404 {
        return Value::Null;
    }
    assert!(
        response.is_success(),
        "{method} {url}: {} {}",
        response.status,
        response.body
    );
    response.into_json()
}
