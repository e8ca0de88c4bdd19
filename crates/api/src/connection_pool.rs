//! HTTP/2 connections to the API server. The pool has one until watches would exhaust its streams.
//!
//! The server allows 100 streams per connection, and a watch occupies one for minutes. hyper would
//! queue further requests until a stream is free, whereas Go's client opens another connection.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use parking_lot::Mutex;
use tower::BoxError;

/// Half of a connection's streams. The other half is reserved for short requests.
const MAX_WATCHES_PER_CONNECTION: usize = 50;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

type Http2Connection = Client<HttpsConnector<HttpConnector>, Body>;

pub(crate) struct ConnectionPool {
    connector: HttpsConnector<HttpConnector>,
    /// The strong count of each connection is one more than its number of open watches.
    connections: Mutex<Vec<Arc<Http2Connection>>>,
}

impl ConnectionPool {
    pub(crate) fn new(tls: rustls::ClientConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_only()
            .enable_http2()
            .wrap_connector(tcp);
        Self {
            connector,
            connections: Mutex::default(),
        }
    }

    pub(crate) async fn send_request(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<BoxBody<Bytes, BoxError>>, Error> {
        let query = request.uri().query().unwrap_or_default();
        let is_watch = query.split('&').any(|pair| pair == "watch=true");
        let selected = self.select_connection(is_watch);
        let connection = Http2Connection::clone(&selected);
        let watch_guard = is_watch.then_some(selected);

        let response = connection.request(request).await?;
        Ok(response.map(|inner| {
            let body = GuardedBody {
                inner,
                _watch_guard: watch_guard,
            };
            body.map_err(BoxError::from).boxed()
        }))
    }

    fn select_connection(&self, is_watch: bool) -> Arc<Http2Connection> {
        let mut connections = self.connections.lock();
        let available = connections.iter().find(|connection| {
            !is_watch || Arc::strong_count(connection) <= MAX_WATCHES_PER_CONNECTION
        });
        if let Some(connection) = available {
            return connection.clone();
        }
        let connection = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .http2_only(true)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .build(self.connector.clone());
        connections.push_mut(Arc::new(connection)).clone()
    }
}

/// A response body. A watch counts against its connection's limit until its body is dropped.
struct GuardedBody<B> {
    inner: B,
    _watch_guard: Option<Arc<Http2Connection>>,
}

impl<B: http_body::Body + Unpin> http_body::Body for GuardedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, Self::Error>>> {
        Pin::new(&mut self.inner).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
