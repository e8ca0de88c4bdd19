//! `POST /api/webhook`, which refreshes the Applications that a Git push affects. A replica that is
//! not the leader forwards the request to the leader.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Secret};
use keymount_gitops::ApplicationRegistry;
use keymount_source::compute_repository_key;
use kube::Api;
use kube::runtime::reflector::Store;
use tokio::sync::Semaphore;
use tower::BoxError;

use super::push_event::{self, MAX_BODY_BYTES, PushEvent, WebhookError};
use crate::context::ControllerContext;
use crate::object_cache::{ReflectorSet, select_by_name};

const WEBHOOK_PATH: &str = "/api/webhook";
/// The Secrets, in any trusted namespace, that can contain the providers' shared secrets.
const WEBHOOK_SECRET_NAMES: [&str; 2] = ["keymount-webhook", "argocd-secret"];
/// Marks a forwarded request, so that it is not forwarded again.
const FORWARDED_HEADER: &str = "x-keymount-relayed";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A body must be in memory before it can be verified, so few large ones are read concurrently.
const MAX_SMALL_BODY_BYTES: usize = 256 << 10;
const MAX_CONCURRENT_SMALL_BODIES: usize = 128;
const MAX_CONCURRENT_LARGE_BODIES: usize = 2;

#[derive(Debug, thiserror::Error)]
enum PushRequestError {
    #[error(transparent)]
    Rejected(#[from] WebhookError),
    #[error("reading the body timed out")]
    ReadTimedOut,
    #[error("the body is too large")]
    UnreadableBody,
    #[error("no replica is currently the leader; polling will find the commit")]
    LeaderUnavailable,
}

impl IntoResponse for PushRequestError {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::Rejected(error) => error.status_code(),
            Self::ReadTimedOut => StatusCode::REQUEST_TIMEOUT,
            Self::UnreadableBody => StatusCode::PAYLOAD_TOO_LARGE,
            Self::LeaderUnavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, self.to_string()).into_response()
    }
}

struct PushWebhook {
    context: Arc<ControllerContext>,
    secret_stores: Vec<Store<Secret>>,
    small_body_permits: Semaphore,
    large_body_permits: Semaphore,
    http_client: reqwest::Client,
    _reflectors: ReflectorSet,
}

/// Starts the watches for the webhook's Secrets, and returns its route.
pub(crate) fn build_router(context: Arc<ControllerContext>) -> Result<Router, BoxError> {
    let mut reflectors = ReflectorSet::default();
    let mut secret_stores = Vec::new();
    for namespace in context.list_trusted_namespaces() {
        for name in WEBHOOK_SECRET_NAMES {
            secret_stores.push(
                reflectors.spawn_reflector(context.create_api(&namespace), select_by_name(name)),
            );
        }
    }
    let http_client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(REQUEST_TIMEOUT)
        .build()?;
    let webhook = PushWebhook {
        context,
        secret_stores,
        small_body_permits: Semaphore::new(MAX_CONCURRENT_SMALL_BODIES),
        large_body_permits: Semaphore::new(MAX_CONCURRENT_LARGE_BODIES),
        http_client,
        _reflectors: reflectors,
    };
    Ok(Router::new()
        .route(WEBHOOK_PATH, post(handle_push))
        .with_state(Arc::new(webhook)))
}

async fn handle_push(
    State(webhook): State<Arc<PushWebhook>>,
    headers: HeaderMap,
    body: Body,
) -> Result<String, PushRequestError> {
    let secrets: Vec<_> = webhook
        .secret_stores
        .iter()
        .flat_map(Store::state)
        .collect();
    push_event::validate_headers(&headers, &secrets)?;

    let permits = match push_event::parse_content_length(&headers) {
        Some(length) if length <= MAX_SMALL_BODY_BYTES => &webhook.small_body_permits,
        _ => &webhook.large_body_permits,
    };
    let read = async {
        let permit = permits.acquire().await;
        (permit, axum::body::to_bytes(body, MAX_BODY_BYTES).await)
    };
    let (_permit, body) = tokio::time::timeout(REQUEST_TIMEOUT, read)
        .await
        .map_err(|_| PushRequestError::ReadTimedOut)?;
    let body = body.map_err(|_| PushRequestError::UnreadableBody)?;
    let Some(event) = push_event::verify_request(&headers, &body, &secrets)? else {
        return Ok("not a push\n".into());
    };

    let registry = webhook.context.application_registry.lock().upgrade();
    match registry {
        Some(registry) => Ok(format!(
            "refreshing {} Applications\n",
            refresh_applications(&registry, &event)
        )),
        None => webhook
            .forward_to_leader(&headers, body)
            .await
            .ok_or(PushRequestError::LeaderUnavailable),
    }
}

/// Refreshes the Applications that `event` may affect, and returns their number.
fn refresh_applications(registry: &ApplicationRegistry, event: &PushEvent) -> usize {
    let now = Instant::now();
    let repositories: BTreeSet<_> = event
        .urls
        .iter()
        .map(|url| compute_repository_key(url))
        .collect();
    let mut application_count = 0;
    for repository in &repositories {
        application_count += registry.refresh_repository(
            repository,
            |revision| event.may_affect_revision(revision),
            now,
        );
    }
    application_count
}

impl PushWebhook {
    /// Returns the body of the leader's response, or `None` if the request did not succeed.
    async fn forward_to_leader(&self, headers: &HeaderMap, body: Bytes) -> Option<String> {
        if headers.contains_key(FORWARDED_HEADER) {
            return None;
        }
        let address = self.fetch_leader_address().await?;
        let provider_headers = headers
            .iter()
            .filter(|(name, _)| name.as_str().starts_with("x-") || *name == CONTENT_TYPE)
            .map(|(name, value)| (name.clone(), value.clone()));
        let request = self
            .http_client
            .post(format!("http://{address}{WEBHOOK_PATH}"))
            .header(FORWARDED_HEADER, "true")
            .headers(provider_headers.collect())
            .body(body);
        let response = request.send().await.ok()?.error_for_status().ok()?;
        response.text().await.ok()
    }

    async fn fetch_leader_address(&self) -> Option<SocketAddr> {
        let ControllerContext { client, config, .. } = &*self.context;
        let lease = Api::<Lease>::default_namespaced(client.clone())
            .get(&config.service)
            .await
            .ok()?;
        let pod_name = lease.spec?.holder_identity?;
        let pod = Api::<Pod>::default_namespaced(client.clone())
            .get(&pod_name)
            .await
            .ok()?;
        let pod_ip = pod.status?.pod_ip?.parse().ok()?;
        Some(SocketAddr::new(pod_ip, config.gitops.push_port))
    }
}
