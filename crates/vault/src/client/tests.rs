//! Tests of failover and request queueing.

use std::net::SocketAddr;
use std::sync::OnceLock;

use axum::Router;
use axum::extract::ConnectInfo;
use serde_json::json;

use super::*;
use crate::pool::{MAX_CONCURRENT_REQUESTS, MIN_CLIENT_AGE};
use crate::test_server::{RecordingServer, create_endpoint, start_server};

/// Simulates a load balancer whose first connection reaches a failing server, and all later ones a
/// healthy one.
async fn assert_reconnects_after(status: StatusCode, message: &'static str) {
    let first_peer = Arc::new(OnceLock::new());
    let handler = move |ConnectInfo(peer): ConnectInfo<SocketAddr>| {
        let response = if *first_peer.get_or_init(|| peer) == peer {
            (status, json!({"errors": [message]}).to_string())
        } else {
            (StatusCode::OK, "{}".into())
        };
        std::future::ready(response)
    };
    let address = start_server(Router::new().fallback(handler)).await;
    let endpoint = VaultEndpoint {
        max_attempts: Some(1),
        ..create_endpoint(&address)
    };
    let client = VaultClient::without_allowlist();
    let request = VaultRequest::new("GET", "kv/a", None).unwrap();

    let mut failure_count = 0;
    while client
        .send_request(&endpoint, None, &request)
        .await
        .is_err()
    {
        failure_count += 1;
        assert!(
            failure_count < 50,
            "the client did not reconnect after {message:?}"
        );
        tokio::time::sleep(MIN_CLIENT_AGE / 10).await;
    }
    assert!(failure_count > 0);
}

#[tokio::test]
async fn unavailable_server_causes_reconnect_to_same_address() {
    tokio::join!(
        assert_reconnects_after(StatusCode::SERVICE_UNAVAILABLE, "Vault is sealed"),
        assert_reconnects_after(
            StatusCode::SERVICE_UNAVAILABLE,
            "no active Vault instance found"
        ),
        assert_reconnects_after(StatusCode::INTERNAL_SERVER_ERROR, "internal error"),
    );
}

#[tokio::test]
async fn renewals_do_not_queue_behind_other_requests() {
    let server =
        RecordingServer::start(json!({"lease_duration": 7, "auth": {"lease_duration": 7}})).await;
    let endpoint = create_endpoint(&server.address);
    let client = VaultClient::without_allowlist();
    let token = "token".into();
    let ttl = Duration::from_secs(7);
    let pooled = client
        .pool
        .get_client(&endpoint.tls, endpoint.address.url())
        .unwrap();
    pooled
        .request_permits()
        .forget_permits(MAX_CONCURRENT_REQUESTS);

    let renewals = async {
        assert_eq!(client.renew_token(&endpoint, &token, ttl).await, Ok(ttl));
        assert_eq!(
            client.renew_lease(&endpoint, &token, "lease", ttl).await,
            Ok(ttl)
        );
    };
    tokio::time::timeout(DEFAULT_TIMEOUT, renewals)
        .await
        .unwrap();
}
