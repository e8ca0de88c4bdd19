//! The Kubernetes client, its watches and its errors.

use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::NamespaceResourceScope;
use keymount_common::backoff::Backoff;
use keymount_common::{clock, text};
use kube::api::{Patch, PatchParams};
use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use kube::runtime::watcher::{self, Event, ListSemantic, watcher};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::Instant;
use tower::retry::RetryLayer;
use tower::{BoxError, ServiceBuilder};

use crate::connection_pool::ConnectionPool;
use crate::names::REFRESH_ANNOTATION;

const WATCH_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// A watch that stays open for longer than this shows that the API server is available.
const HEALTHY_WATCH_DURATION: Duration = Duration::from_secs(60);

/// Creates the client of the node and the controller.
///
/// Unlike kube's default client it uses HTTP/2: a node has one watch per SecretProviderClass in
/// use, and they share a connection whose liveness is checked with pings.
pub fn create_in_cluster_client() -> Result<Client, BoxError> {
    let config = Config::incluster()?;
    let pool = Arc::new(ConnectionPool::new(config.rustls_client_config()?));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(build_retry_layer()?)
        .option_layer(config.auth_layer()?)
        .map_err(BoxError::from)
        .service_fn(move |request| pool.clone().send_request(request));
    Ok(Client::new(service, config.default_namespace))
}

/// Retries a throttled request after its `Retry-After` delay, as many times as client-go does.
fn build_retry_layer() -> Result<RetryLayer<RetryPolicy>, BoxError> {
    let policy = RetryPolicy::new(Duration::from_millis(100), Duration::from_secs(1), 10, true)?;
    Ok(RetryLayer::new(policy))
}

/// A failure of a watch, which the watch retries. `Display` gives the root cause.
#[derive(Clone, Debug)]
pub struct WatchError(Arc<watcher::Error>);

impl fmt::Display for WatchError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &*self.0 {
            watcher::Error::InitialListFailed(error)
            | watcher::Error::WatchStartFailed(error)
            | watcher::Error::WatchFailed(error) => formatter.write_str(&describe_error(error)),
            other => write!(formatter, "{other}"),
        }
    }
}

impl std::error::Error for WatchError {}

/// The retry state of one watch.
///
/// kube's own backoff is reset by each `Init` event, so it would retry a failing list every second.
#[derive(Default)]
struct WatchRetryState {
    failure_count: u32,
    next_delay: Option<Duration>,
}

impl WatchRetryState {
    /// Updates the state with `event`, which arrived after `wait_time`.
    fn record_event<K>(&mut self, event: &watcher::Result<Event<K>>, wait_time: Duration) {
        // 410 Gone means that the resource version has expired, so the server is responding.
        let is_expired =
            matches!(event, Err(watcher::Error::WatchError(status)) if status.code == 410);
        if is_expired || wait_time > HEALTHY_WATCH_DURATION {
            self.failure_count = 0;
        }
        match event {
            Ok(Event::Init | Event::InitApply(_)) => {}
            Ok(_) => self.failure_count = 0,
            Err(_) => {
                self.failure_count += 1;
                self.next_delay = Some(WATCH_BACKOFF.compute_jittered_delay(self.failure_count));
            }
        }
    }
}

/// Watches `api` indefinitely. Each failure is yielded, and then retried with exponential backoff.
pub fn watch_with_backoff<K>(
    api: Api<K>,
    mut config: watcher::Config,
) -> impl Stream<Item = Result<Event<K>, WatchError>> + Send
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // With a page size kube requests the latest version regardless of `ListSemantic::Any`. That
    // bypasses the watch cache, and etcd then scans every object of the kind.
    if config.list_semantic == ListSemantic::Any {
        config.page_size = None;
    }
    let initial_state = (Box::pin(watcher(api, config)), WatchRetryState::default());
    stream::unfold(initial_state, |(mut events, mut retry)| async move {
        if let Some(delay) = retry.next_delay.take() {
            tokio::time::sleep(delay).await;
        }
        let started_at = Instant::now();
        let event = events.next().await?;
        retry.record_event(&event, started_at.elapsed());

        let event = event.map_err(|error| WatchError(Arc::new(error)));
        if let Err(error) = &event {
            let kind = std::any::type_name::<K>();
            tracing::debug!(kind, error = error.to_string(), "watch interrupted");
        }
        Some((event, (events, retry)))
    })
}

/// Runs `query` in `namespace`. If `namespace` is `None`, runs it in all namespaces, and falls
/// back to the client's default namespace if that is forbidden.
///
/// Returns the namespace of the last attempt, and its result.
pub async fn query_with_namespace_fallback<'a, T, F: Future<Output = kube::Result<T>>>(
    client: &'a Client,
    namespace: Option<&'a str>,
    query: impl Fn(Option<&'a str>) -> F,
) -> (Option<&'a str>, kube::Result<T>) {
    if namespace.is_none() {
        match query(None).await {
            Err(error) if has_status_code(&error, 403) => {}
            result => return (None, result),
        }
    }
    let namespace = namespace.unwrap_or(client.default_namespace());
    (Some(namespace), query(Some(namespace)).await)
}

/// Returns an `Api` for `namespace`, or for all namespaces if it is `None`.
pub fn create_scoped_api<K>(client: &Client, namespace: Option<&str>) -> Api<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

/// Sets [`REFRESH_ANNOTATION`] on the SecretProviderClass or pod status `name`, so that nodes
/// refresh its pods. Returns the annotation's value, which nodes echo when they have finished.
pub async fn request_refresh<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
) -> kube::Result<String> {
    let request_id = clock::format_rfc3339(clock::now());
    let patch =
        Patch::Merge(json!({"metadata": {"annotations": {REFRESH_ANNOTATION: request_id}}}));
    let params = PatchParams {
        field_manager: Some("keymount-refresh".into()),
        ..Default::default()
    };
    api.patch(name, &params, &patch).await?;
    Ok(request_id)
}

/// Returns the API server's message, or the root cause if the request got no response.
pub fn describe_error(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => text::format_root_cause(other),
    }
}

/// Returns whether `error` is a response with the HTTP status `code`.
pub fn has_status_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::client::Body;
    use parking_lot::Mutex;

    use super::*;

    struct RecordedRequest {
        received_at: Instant,
        uri: String,
    }

    type RequestLog = Arc<Mutex<Vec<RecordedRequest>>>;

    /// Returns an API that responds with each of `statuses` in order, and then repeats the last.
    fn create_mock_api(statuses: &'static [u16]) -> (Api<ConfigMap>, RequestLog) {
        let log = RequestLog::default();
        let handler_log = log.clone();
        let handle_request = move |request: http::Request<Body>| {
            let mut requests = handler_log.lock();
            let status = statuses[requests.len().min(statuses.len() - 1)];
            requests.push(RecordedRequest {
                received_at: Instant::now(),
                uri: request.uri().to_string(),
            });
            let (status, body) = match status {
                410 => (200, r#"{"type": "ERROR", "object": {"code": 410}}"#),
                _ => (
                    status,
                    r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#,
                ),
            };
            let response = http::Response::builder()
                .status(status)
                .header("Retry-After", "2");
            ready(response.body(Body::from(format!("{body}\n").into_bytes())))
        };
        let service = ServiceBuilder::new()
            .layer(build_retry_layer().unwrap())
            .map_err(BoxError::from)
            .service_fn(handle_request);
        (Api::default_namespaced(Client::new(service, "system")), log)
    }

    /// Returns the whole seconds between the request at `index` and the previous one.
    fn get_delay_seconds(log: &RequestLog, index: usize) -> u64 {
        let requests = log.lock();
        (requests[index].received_at - requests[index - 1].received_at).as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn throttled_request_honors_retry_after() {
        let (api, log) = create_mock_api(&[429, 200]);
        api.get("a").await.unwrap();
        assert_eq!(get_delay_seconds(&log, 1), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn failing_list_backs_off_and_reads_from_watch_cache() {
        let (api, log) = create_mock_api(&[500]);
        watch_with_backoff(api, watcher::Config::default().any_semantic())
            .take(20)
            .count()
            .await;
        assert!((15..=30).contains(&get_delay_seconds(&log, 9)));
        let uri = log.lock()[0].uri.clone();
        assert!(uri.contains("resourceVersion=0"), "{uri}");
    }

    #[tokio::test(start_paused = true)]
    async fn expired_watch_relists_without_backoff() {
        let (api, log) = create_mock_api(&[200, 500, 500, 500, 500, 500, 500, 410, 200]);
        let completed_lists = watch_with_backoff(api, watcher::Config::default())
            .filter(|event| ready(matches!(event, Ok(Event::InitDone))));
        completed_lists.take(2).count().await;
        assert!(get_delay_seconds(&log, 7) >= 15);
        assert!(get_delay_seconds(&log, 8) <= 1);
    }
}
