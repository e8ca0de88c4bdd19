//! Tests of the leader's scheduling, against an in-memory API server and a paused clock.

use std::collections::HashMap;
use std::time::Duration;

use axum::body::Body;
use clap::{Args, FromArgMatches};
use futures::channel::mpsc;
use http::{Method, Request, Response};
use keymount_common::clock;
use keymount_plan::secret_objects::SYNC_ANNOTATION;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tower::BoxError;

use super::*;
use crate::Config;

const STATUSES: &str = "secretproviderclasspodstatuses";
const HOUR: Duration = Duration::from_hours(1);

/// Returns an empty list for every collection, and status 404 for every single object.
#[derive(Default)]
struct MockApiServer {
    /// The open watches of each resource, by plural name. A client reconnects if one is dropped.
    watches: HashMap<String, Vec<mpsc::UnboundedSender<std::io::Result<String>>>>,
    /// Every request other than a list or a watch.
    requests: Vec<RecordedRequest>,
    /// Whether a request for a single object fails with status 500 instead.
    is_failing: bool,
}

struct RecordedRequest {
    method: Method,
    path: String,
    received_at: Instant,
}

impl MockApiServer {
    fn handle_request<B>(&mut self, request: &Request<B>) -> Response<Body> {
        let path = request.uri().path();
        let query = request.uri().query().unwrap_or_default();
        if query.contains("watch=true") {
            let (sender, events) = mpsc::unbounded();
            let resource = path.rsplit('/').next().unwrap().to_owned();
            self.watches.entry(resource).or_default().push(sender);
            return Response::new(Body::from_stream(events));
        }
        if query.contains("limit=") {
            let list = json!({"metadata": {"resourceVersion": "1"}, "items": []});
            return Response::new(list.to_string().into());
        }
        self.requests.push(RecordedRequest {
            method: request.method().clone(),
            path: path.to_owned(),
            received_at: Instant::now(),
        });
        let (code, reason) = if self.is_failing {
            (500, "InternalError")
        } else {
            (404, "NotFound")
        };
        let status = json!({"status": "Failure", "code": code, "reason": reason});
        Response::builder()
            .status(code)
            .body(status.to_string().into())
            .unwrap()
    }
}

struct LeaderFixture {
    server: Arc<Mutex<MockApiServer>>,
    context: Arc<ControllerContext>,
    reconcilers: AbortOnDropHandle<()>,
}

impl LeaderFixture {
    /// Starts the reconcilers, and waits for their first lists.
    async fn start() -> Self {
        let arguments = [
            "controller",
            "--pod-name=a",
            "--service=b",
            "--node-account=c",
        ];
        let matches =
            Config::augment_args(clap::Command::new("controller")).get_matches_from(arguments);
        let config = Config::from_arg_matches(&matches).unwrap();

        let server = Arc::new(Mutex::new(MockApiServer::default()));
        let service = tower::service_fn({
            let server = server.clone();
            move |request| {
                std::future::ready(Ok::<_, BoxError>(server.lock().handle_request(&request)))
            }
        });
        keymount_common::install_crypto_provider();
        let context = Arc::new(ControllerContext::new(
            config,
            Client::new(service, "system"),
        ));
        let reconcilers = AbortOnDropHandle::new(tokio::spawn(run_reconcilers(context.clone())));
        sleep(Duration::from_secs(1)).await;
        Self {
            server,
            context,
            reconcilers,
        }
    }

    fn send_event(&self, resource: &str, event_type: &str, mut object: Value) {
        object["metadata"]["namespace"] = "shop".into();
        object["metadata"]["resourceVersion"] = "2".into();
        let event = json!({"type": event_type, "object": object});
        for watch in &self.server.lock().watches[resource] {
            watch.unbounded_send(Ok(format!("{event}\n"))).unwrap();
        }
    }

    /// Waits for `duration`. Returns the offsets, from the start of the wait, of the requests that
    /// were received meanwhile, and asserts that each has `method` and a path that ends in
    /// `suffix`.
    async fn record_requests(
        &self,
        duration: Duration,
        method: Method,
        suffix: &str,
    ) -> Vec<Duration> {
        let started_at = Instant::now();
        sleep(duration).await;
        let mut offsets = Vec::new();
        for request in self.server.lock().requests.drain(..) {
            assert!(
                request.method == method && request.path.ends_with(suffix),
                "{} {}",
                request.method,
                request.path
            );
            offsets.push(request.received_at - started_at);
        }
        offsets
    }

    async fn assert_no_requests(&self, duration: Duration) {
        sleep(duration).await;
        assert_eq!(self.server.lock().requests.len(), 0);
    }

    fn get_failing_sync_count(&self) -> i64 {
        let labels = [("namespace", "shop".to_owned())];
        self.context
            .metrics
            .failing_account_syncs
            .get_or_create(&labels)
            .get()
    }
}

fn build_pod_status(annotations: Value) -> Value {
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": "1"});
    json!({
        "metadata": {"name": "web-shop-db", "annotations": annotations, "ownerReferences": [owner]},
        "status": {"podName": "web", "secretProviderClassName": "db"},
    })
}

fn build_synced_secret() -> Value {
    json!({"metadata": {"name": "credentials", "annotations": {"keymount.dev/class": "db"}}})
}

fn build_service_account(classes: &str) -> Value {
    json!({"metadata": {"name": "app", "uid": "1", "annotations": {SYNC_ANNOTATION: classes}}})
}

#[tokio::test(start_paused = true)]
async fn missing_secret_is_requested_with_backoff_until_it_exists() {
    let fixture = LeaderFixture::start().await;
    let status = build_pod_status(json!({"keymount.dev/secrets": "credentials"}));
    let record_patches = |seconds| {
        fixture.record_requests(Duration::from_secs(seconds), Method::PATCH, "/web-shop-db")
    };

    fixture.send_event(STATUSES, "ADDED", status.clone());
    let offsets = record_patches(1).await;
    assert_eq!(offsets.len(), 1);
    assert!((500..510).contains(&offsets[0].as_millis()));

    // An unrelated update does not shorten the backoff of two to four seconds.
    fixture.send_event(STATUSES, "MODIFIED", status);
    let offsets = record_patches(4).await;
    assert_eq!(offsets.len(), 1);
    assert!((1500..3520).contains(&offsets[0].as_millis()));

    fixture.send_event("secrets", "ADDED", build_synced_secret());
    fixture.assert_no_requests(Duration::from_secs(60)).await;

    fixture.send_event("secrets", "DELETED", build_synced_secret());
    assert_eq!(record_patches(1).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn restart_is_evaluated_once_at_rollout_time_or_when_files_change() {
    let fixture = LeaderFixture::start().await;
    let rollout_at = clock::format_rfc3339(clock::now() + Duration::from_millis(30_500));
    let record_pod_reads =
        || fixture.record_requests(Duration::from_secs(60), Method::GET, "/pods/web");

    fixture.send_event(
        STATUSES,
        "ADDED",
        build_pod_status(json!({"keymount.dev/rollout-at": rollout_at})),
    );
    let offsets = record_pod_reads().await;
    assert_eq!(
        offsets.iter().map(Duration::as_secs).collect::<Vec<_>>(),
        [30]
    );

    let changed_status = build_pod_status(json!({"keymount.dev/changed-at": rollout_at}));
    fixture.send_event(STATUSES, "MODIFIED", changed_status.clone());
    let offsets = record_pod_reads().await;
    assert_eq!(
        offsets.iter().map(Duration::as_secs).collect::<Vec<_>>(),
        [0]
    );

    fixture.send_event(STATUSES, "MODIFIED", changed_status);
    fixture.assert_no_requests(HOUR).await;
}

#[tokio::test(start_paused = true)]
async fn distant_rollout_time_causes_no_earlier_request() {
    let fixture = LeaderFixture::start().await;
    let rollout_at = clock::format_rfc3339(clock::now() + HOUR + Duration::from_millis(500));
    let status = build_pod_status(json!({"keymount.dev/rollout-at": rollout_at}));

    fixture.send_event(STATUSES, "ADDED", status);
    let offsets = fixture
        .record_requests(2 * HOUR, Method::GET, "/pods/web")
        .await;

    assert_eq!(
        offsets.iter().map(Duration::as_secs).collect::<Vec<_>>(),
        [3600]
    );
}

#[tokio::test(start_paused = true)]
async fn new_rollout_time_keeps_pending_retry_time() {
    let fixture = LeaderFixture::start().await;
    fixture.server.lock().is_failing = true;
    let changed_at = clock::format_rfc3339(clock::now());
    let rollout_at = clock::format_rfc3339(clock::now() + HOUR);
    let record_pod_reads =
        |seconds| fixture.record_requests(Duration::from_secs(seconds), Method::GET, "/pods/web");
    let mut annotations = json!({"keymount.dev/changed-at": changed_at});
    fixture.send_event(STATUSES, "ADDED", build_pod_status(annotations.clone()));
    assert_eq!(record_pod_reads(3).await.len(), 1);

    annotations["keymount.dev/rollout-at"] = rollout_at.into();
    fixture.send_event(STATUSES, "MODIFIED", build_pod_status(annotations));
    let offsets = record_pod_reads(10).await;

    assert_eq!(
        offsets.iter().map(Duration::as_secs).collect::<Vec<_>>(),
        [7]
    );
}

#[tokio::test(start_paused = true)]
async fn deleting_pod_status_cancels_restart_check() {
    let fixture = LeaderFixture::start().await;
    let rollout_at = clock::format_rfc3339(clock::now() + Duration::from_secs(30));
    let status = build_pod_status(json!({"keymount.dev/rollout-at": rollout_at}));

    fixture.send_event(STATUSES, "ADDED", status.clone());
    sleep(Duration::from_secs(1)).await;
    fixture.send_event(STATUSES, "DELETED", status);

    fixture.assert_no_requests(HOUR).await;
}

#[tokio::test(start_paused = true)]
async fn class_sync_retries_until_annotation_is_removed_or_leadership_is_lost() {
    let fixture = LeaderFixture::start().await;

    // Neither class exists, so each attempt emits an Event.
    fixture.send_event(
        "serviceaccounts",
        "ADDED",
        build_service_account("db,cache"),
    );
    let offsets = fixture
        .record_requests(Duration::from_secs(60), Method::POST, "/events")
        .await;
    assert!((12..=14).contains(&offsets.len()), "{offsets:?}");
    assert_eq!(fixture.get_failing_sync_count(), 2);

    fixture.send_event("serviceaccounts", "MODIFIED", build_service_account(""));
    fixture.assert_no_requests(Duration::from_secs(150)).await;
    assert_eq!(fixture.get_failing_sync_count(), 0);

    fixture.send_event("serviceaccounts", "MODIFIED", build_service_account("db"));
    fixture
        .record_requests(Duration::from_secs(1), Method::POST, "/events")
        .await;
    assert_eq!(fixture.get_failing_sync_count(), 1);

    fixture.reconcilers.abort();
    fixture.assert_no_requests(HOUR).await;
    assert_eq!(fixture.get_failing_sync_count(), 0);
}
