//! Connections to Vault: TLS settings, retries and redirects. A proxy in front of the real Vault
//! imitates a Vault cluster and Vault Enterprise.

use std::sync::Arc;

use axum::body::Bytes;
use axum::response::{IntoResponse, Redirect, Response};
use http::{HeaderMap, Method, StatusCode, Uri};
use parking_lot::Mutex;

use keymount_harness::*;

/// An HTTP proxy to the real Vault. A handler may answer a request in Vault's place, given its
/// zero-based index and its URI.
struct VaultProxy {
    port: u16,
    /// The Vault namespace of each request.
    request_namespaces: Arc<Mutex<Vec<String>>>,
}

impl VaultProxy {
    fn start(
        intercept: impl Fn(usize, &Uri) -> Option<Response> + Clone + Send + Sync + 'static,
    ) -> Self {
        let proxy = Self {
            port: find_free_port(),
            request_namespaces: Arc::default(),
        };
        let request_namespaces = proxy.request_namespaces.clone();
        let handler = move |method: Method, uri: Uri, mut headers: HeaderMap, body: Bytes| async move {
            let namespace = headers
                .remove("X-Vault-Namespace")
                .map(|name| name.to_str().unwrap().to_owned());
            let request_index = request_namespaces.lock().len();
            request_namespaces
                .lock()
                .push(namespace.unwrap_or_default());
            if let Some(response) = intercept(request_index, &uri) {
                return response;
            }
            headers.remove("host");
            let url = format!(
                "{}{}",
                VaultServer::get_shared().address,
                uri.path_and_query().unwrap()
            );
            let response = HTTP_CLIENT
                .request(method, url)
                .headers(headers)
                .body(body)
                .send()
                .await
                .unwrap();
            (
                response.status(),
                [("Content-Type", "application/json")],
                response.bytes().await.unwrap(),
            )
                .into_response()
        };
        let listener = RUNTIME
            .block_on(tokio::net::TcpListener::bind(("0.0.0.0", proxy.port)))
            .unwrap();
        RUNTIME.spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
        proxy
    }

    fn start_redirecting(target_url: String) -> Self {
        Self::start(move |_, uri| {
            Some(Redirect::temporary(&format!("{target_url}{uri}")).into_response())
        })
    }

    fn create_pod<'a>(&self, fixture: &'a TestFixture, name: &str) -> PodHandle<'a> {
        let parameters = json!({
            "vaultAddress": format!("http://{HOST}:{}", self.port),
            "vaultNamespace": "team/a",
        });
        fixture.apply_class_with(
            name,
            &fixture.write_secret_entry("value", "read"),
            json!({"parameters": parameters}),
        );
        fixture.create_pod(name, name)
    }
}

#[test]
fn transient_errors_are_retried_within_one_mount_with_namespace_header() {
    let fixture = TestFixture::new("retries");
    let proxy = VaultProxy::start(|request_index, _| match request_index {
        0 => Some((StatusCode::TOO_MANY_REQUESTS, [("Retry-After", "1")]).into_response()),
        1 => Some(StatusCode::BAD_GATEWAY.into_response()),
        3 => Some(StatusCode::PRECONDITION_FAILED.into_response()),
        _ => None,
    });
    assert_eq!(
        proxy
            .create_pod(&fixture, "app")
            .wait_until_running()
            .read_file("value"),
        "read"
    );
    assert_eq!(fixture.list_events("app", "FailedMount"), [""; 0]);
    assert_eq!(*proxy.request_namespaces.lock(), ["team/a"; 6]);

    let rate_limited =
        VaultProxy::start(|_, _| Some(StatusCode::TOO_MANY_REQUESTS.into_response()));
    assert_contains_all(
        &rate_limited
            .create_pod(&fixture, "limited")
            .wait_for_mount_error(),
        &["rate limit"],
    );
}

#[test]
fn standby_redirect_is_followed_only_to_allowed_address() {
    let fixture = TestFixture::new("standby");
    let active = VaultProxy::start(|_, _| None);
    // This is the same proxy, at the address of the lab's pod bridge, which the chart does not
    // allow.
    let disallowed_address = format!("http://10.244.0.1:{}", active.port);
    let message = VaultProxy::start_redirecting(disallowed_address.clone())
        .create_pod(&fixture, "astray")
        .wait_for_mount_error();
    assert_contains_all(
        &message,
        &[&format!("vault.allowedAddresses={{{disallowed_address}}}")],
    );
    assert_eq!(active.request_namespaces.lock().len(), 0);

    let standby = VaultProxy::start_redirecting(format!("http://{HOST}:{}", active.port));
    assert_eq!(
        standby
            .create_pod(&fixture, "followed")
            .wait_until_running()
            .read_file("value"),
        "read"
    );
}

#[test]
fn html_or_oversized_response_fails_mount() {
    let fixture = TestFixture::new("junk");
    let start_with_body = |body: String| {
        VaultProxy::start(move |_, uri| {
            uri.path()
                .starts_with("/v1/secret")
                .then(|| body.clone().into_response())
        })
    };
    let html_proxy = start_with_body("<html>Sign in</html>".into());
    let oversized_proxy = start_with_body("x".repeat(5 << 20));
    let html_pod = html_proxy.create_pod(&fixture, "page");
    let oversized_pod = oversized_proxy.create_pod(&fixture, "huge");
    assert_contains_all(
        &html_pod.wait_for_mount_error(),
        &["neither Vault's JSON nor PEM"],
    );
    assert_contains_all(
        &oversized_pod.wait_for_mount_error(),
        &["larger than the limit of 4 MiB"],
    );
}

#[test]
fn class_sets_client_certificate_and_tls_server_name() {
    let listener = format!(
        "tls_require_and_verify_client_cert = true\n tls_client_ca_file = {:?}",
        get_lab_path("pki/ca.crt")
    );
    let fixture = TestFixture::with_vault("mutual", || VaultServer::start(&listener));
    let objects = fixture.write_secret_entry("value", "read");
    let create_pod = |name: &'static str, parameters: Value| {
        fixture.apply_class_with(name, &objects, json!({"parameters": parameters}));
        fixture.create_pod(name, name)
    };
    let build_tls_parameters = |name| {
        json!({
            "vaultTLSClientCertPath": "/vault/tls/tls.crt",
            "vaultTLSClientKeyPath": "/vault/tls/tls.key",
            "vaultCADirectory": "/vault/tls",
            "vaultTLSServerName": name,
        })
    };
    let authenticated = create_pod("known", build_tls_parameters("vault"));
    let misnamed = create_pod("misnamed", build_tls_parameters("other.test"));
    let anonymous = create_pod("anonymous", json!({}));
    assert_eq!(
        authenticated.wait_until_running().read_file("value"),
        "read"
    );
    assert_contains_all(
        &misnamed.wait_for_mount_error(),
        &["certificate check failed", "other.test"],
    );
    assert_contains_all(&anonymous.wait_for_mount_error(), &["cannot log in"]);
}

#[test]
fn injected_pod_uses_allowed_proxy() {
    let fixture = TestFixture::new("proxy");
    let proxy = VaultProxy::start(|_, _| None);
    let secret = fixture.write_kv_secret("app", json!({"value": "read"}));
    // The `service` address has no listener, so the read succeeds only through the proxy.
    let annotations = json!({
        "service": format!("http://{HOST}:{}", find_free_port()),
        "proxy-address": format!("http://{HOST}:{}", proxy.port),
        "agent-inject-secret-app": secret,
    });
    let pod = fixture.create_pod_from(fixture.build_annotated_pod(
        "app",
        crate::injector::build_agent_annotations(&fixture, annotations),
        json!({}),
    ));
    assert_contains_all(
        &pod.wait_until_running()
            .exec_shell("cat /vault/secrets/app"),
        &["value:read"],
    );
}

#[test]
fn aliases_resolve_to_default_address_and_ca() {
    let fixture = TestFixture::new("aliases");
    let parameters = json!({
        "vaultAddress": "https://vault.vault.svc:8200/",
        "vaultCACertPath": "/etc/ssl/vault.pem",
        "vaultSkipTLSVerify": "False",
    });
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "read"),
        json!({"parameters": parameters}),
    );
    assert_eq!(
        fixture
            .create_pod("app", "app")
            .wait_until_running()
            .read_file("value"),
        "read"
    );
}
