//! Connection draining, so that stopping a replica fails no request.
//!
//! The API server keeps its connections to a replica that has left the Service, and does not retry
//! a webhook call when a connection breaks. Each connection is therefore closed after a response,
//! when it carries no request.

use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use http::HeaderValue;
use http::header::CONNECTION;
use tokio_util::task::TaskTracker;

/// The time that Services need to stop routing new connections to a terminating replica.
pub(crate) const DRAIN_PERIOD: Duration = Duration::from_secs(3);
/// The maximum wait for requests in flight. It equals the timeout of the webhook configurations.
const IN_FLIGHT_TIMEOUT: Duration = Duration::from_secs(10);

/// Tracks the requests in flight on the routers that it wraps.
#[derive(Default)]
pub(crate) struct GracefulShutdown {
    requests: TaskTracker,
}

impl GracefulShutdown {
    /// Tracks the requests of `router`, and adds `Connection: close` to responses during a drain.
    pub(crate) fn track_requests(&self, router: Router) -> Router {
        let requests = self.requests.clone();
        router.layer(from_fn(move |request: Request, next: Next| {
            let token = requests.token();
            async move {
                let mut response = next.run(request).await;
                if token.task_tracker().is_closed() {
                    response
                        .headers_mut()
                        .insert(CONNECTION, HeaderValue::from_static("close"));
                }
                response
            }
        }))
    }

    /// Waits until clients have moved to other replicas and every request has its response.
    pub(crate) async fn drain_connections(&self) {
        self.requests.close();
        tokio::time::sleep(DRAIN_PERIOD).await;
        let _ = tokio::time::timeout(IN_FLIGHT_TIMEOUT, self.requests.wait()).await;
    }
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn drain_completes_request_in_flight_and_closes_its_connection() {
        let shutdown = GracefulShutdown::default();
        let slow_router =
            Router::new().fallback(async || tokio::time::sleep(2 * DRAIN_PERIOD).await);
        let router = shutdown.track_requests(slow_router);
        let send_request = || router.clone().oneshot(Request::new(Body::empty()));
        assert!(
            !send_request()
                .await
                .unwrap()
                .headers()
                .contains_key(CONNECTION)
        );

        let in_flight = tokio::spawn(send_request());
        shutdown.drain_connections().await;

        assert!(in_flight.is_finished());
        assert_eq!(
            in_flight.await.unwrap().unwrap().headers()[CONNECTION],
            "close"
        );
    }
}
