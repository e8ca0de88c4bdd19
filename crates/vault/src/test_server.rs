//! Mock Vault servers on loopback ports, and clients for them.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use http::{Method, Uri};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::{CliClient, TlsConfig, VaultEndpoint};

/// Serves `router` until the test ends, and returns its address.
pub(crate) async fn start_server(router: Router) -> String {
    keymount_common::install_crypto_provider();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, service).into_future());
    address
}

pub(crate) fn create_endpoint(address: &str) -> VaultEndpoint {
    VaultEndpoint {
        address: address.parse().unwrap(),
        namespace: None,
        tls: TlsConfig::default(),
        timeout: None,
        max_attempts: None,
    }
}

pub(crate) fn create_cli_client(address: &str) -> CliClient {
    let read_variable = |name: &str| match name {
        "VAULT_ADDR" => Some(address.to_owned()),
        "VAULT_TOKEN" => Some("user-token".to_owned()),
        _ => None,
    };
    CliClient::from_variables(&read_variable, None).unwrap()
}

/// A server that returns one fixed response, and records each request as `METHOD URI BODY`.
pub(crate) struct RecordingServer {
    pub(crate) address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl RecordingServer {
    pub(crate) async fn start(response: Value) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let recorded = Arc::clone(&requests);
        let handler = move |method: Method, uri: Uri, body: String| {
            recorded
                .lock()
                .push(format!("{method} {uri} {body}").trim_end().to_owned());
            std::future::ready(response.to_string())
        };
        let address = start_server(Router::new().fallback(handler)).await;
        Self { address, requests }
    }

    pub(crate) fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock())
    }
}
