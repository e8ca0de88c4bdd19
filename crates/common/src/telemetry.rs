//! Logging, health and metrics endpoints, and shutdown signals for the node and the controller.

use std::io::{self, IsTerminal};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use prometheus_client::registry::Registry;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Longer than the idle timeout of clients, so that the client closes an idle connection first.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(120);

const OPENMETRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The format of log lines.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    /// Human-readable lines
    Text,
    /// One JSON object per line
    Json,
}

/// Installs the global subscriber, which writes keymount's events at `level` or above to stderr.
pub fn init_logging(level: Level, format: LogFormat) {
    // Libraries are disabled at every level, because they log headers, frames and bodies. Their
    // errors are returned as values. The target is a prefix, so it matches every workspace crate.
    let filter = Targets::new()
        .with_default(LevelFilter::OFF)
        .with_target("keymount", level);
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .init();
}

/// Binds `port` on all addresses: dual-stack if the pod has IPv6, and otherwise IPv4.
pub async fn bind_listener(port: u16) -> io::Result<TcpListener> {
    let addresses = [
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)),
        SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)),
    ];
    TcpListener::bind(addresses.as_slice())
        .await
        .map_err(|error| io::Error::other(format!("cannot listen on port {port}: {error}")))
}

/// Serves `router` on every connection to `listener`. Never returns.
///
/// `axum::serve` is not used, because it never closes the connection of a stalled client.
pub async fn serve_http(mut listener: TcpListener, router: Router) {
    loop {
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        tokio::spawn(serve_connection(stream, router.clone()));
    }
}

/// Serves `router` over HTTP/1 on one connection, until it closes or its request headers time out.
pub async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    router: Router,
) {
    let mut builder = auto::Builder::new(TokioExecutor::new()).http1_only();
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_READ_TIMEOUT);
    let service = TowerToHyperService::new(router);
    let _ = builder
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// Builds the router for `/healthz`, `/readyz` and `/metrics`.
///
/// `get_unready_reason` returns `None` when the process is ready.
pub fn build_router(
    metrics: Registry,
    get_unready_reason: impl Fn() -> Option<&'static str> + Clone + Send + Sync + 'static,
) -> Router {
    let metrics = Arc::new(metrics);
    let handle_readiness = move || {
        std::future::ready(match get_unready_reason() {
            None => (StatusCode::OK, "ok"),
            Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason),
        })
    };
    let handle_metrics = move || async move { encode_metrics(&metrics) };
    Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/readyz", get(handle_readiness))
        .route("/metrics", get(handle_metrics))
}

fn encode_metrics(metrics: &Registry) -> Response {
    let mut body = String::new();
    match prometheus_client::encoding::text::encode(&mut body, metrics) {
        Ok(()) => ([(CONTENT_TYPE, OPENMETRICS_CONTENT_TYPE)], body).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Returns a future that completes on the first SIGTERM or SIGINT received after this call.
pub fn listen_for_shutdown() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stalled_connection_is_closed_after_timeout() {
        for sent in [
            "",
            "GET /metrics HTTP/1.1\r\nHost: a",
            "GET / HTTP/1.1\r\n\r\n",
        ] {
            let (mut client, server) = tokio::io::duplex(1024);
            client.write_all(sent.as_bytes()).await.unwrap();
            let connection = serve_connection(server, Router::new());
            tokio::time::timeout(2 * HEADER_READ_TIMEOUT, connection)
                .await
                .unwrap();
        }
    }
}
