//! `keymount controller`: the work that needs permissions which nodes must not have.
//!
//! Every replica serves the admission webhooks, the nodes' Secret sync requests and the Git push
//! webhook. The leader also runs the reconcilers that `leader::run_reconcilers` lists.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

mod admission;
mod applications;
mod config;
mod context;
mod graceful_shutdown;
mod injector;
mod leader;
mod leader_election;
mod metrics;
mod object_cache;
mod object_key;
mod pod;
mod rollout_restart;
mod secret_sync;
mod tls;
mod validating_webhook;
mod work_queue;

use std::sync::Arc;

use axum::Router;
use keymount_common::telemetry;
use kube_lease_manager::LeaseManagerBuilder;
use tokio::time::timeout;
use tower::BoxError;

pub use crate::applications::push_event;
pub use crate::config::Config;
use crate::context::ControllerContext;
use crate::graceful_shutdown::{DRAIN_PERIOD, GracefulShutdown};
use crate::injector::Injector;
use crate::leader_election::{LEASE_DURATION, RENEWAL_MARGIN};
use crate::tls::CertificateStore;

/// Runs one controller replica until it receives a termination signal.
pub async fn run(config: Config) -> Result<(), BoxError> {
    let shutdown_signal = telemetry::listen_for_shutdown()?;
    let client = keymount_api::create_in_cluster_client()?;
    let context = Arc::new(ControllerContext::new(config, client));
    let ControllerContext { client, config, .. } = &*context;
    let revoker = context.secret_manager.spawn_revoker();
    let certificates = Arc::new(CertificateStore::default());
    let injector = Injector::start(context.clone())?;
    let shutdown = GracefulShutdown::default();

    let http_router = build_telemetry_router(&context, certificates.clone(), injector.clone());
    let http_listener = telemetry::bind_listener(config.http_port).await?;
    let http_server = tokio::spawn(telemetry::serve_http(http_listener, http_router));

    let https_router = secret_sync::endpoint::build_router(context.clone())
        .merge(injector.into_router())
        .merge(validating_webhook::build_router());
    let https_router = shutdown.track_requests(https_router);
    let https_listener = telemetry::bind_listener(config.https_port).await?;
    let https_server = tokio::spawn(tls::serve_https(
        https_listener,
        https_router,
        certificates.clone(),
    ));
    tokio::spawn(tls::maintain_certificate(context.clone(), certificates));

    if config.gitops.gitops_dir.is_some() {
        let listener = telemetry::bind_listener(config.gitops.push_port).await?;
        let router = shutdown.track_requests(applications::webhook::build_router(context.clone())?);
        tokio::spawn(telemetry::serve_http(listener, router));
    }

    let lease_manager = LeaseManagerBuilder::new(client.clone(), &config.service)
        .with_namespace(client.default_namespace())
        .with_identity(&config.pod_name)
        .with_duration(LEASE_DURATION.as_secs())
        .with_grace(RENEWAL_MARGIN.as_secs())
        .build()
        .await?;
    let (mut is_leader, election) = lease_manager.watch().await;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "serving");
    tokio::select! {
        result = http_server => result?,
        result = https_server => result?,
        () = leader::run_while_elected(&context, &mut is_leader) => {
            return Err("the leader's reconcilers stopped unexpectedly".into());
        }
        () = shutdown_signal => tracing::info!("stopping"),
    }

    // Dropping the receiver releases the Lease, so that another replica acquires it immediately.
    drop(is_leader);
    let _ = tokio::join!(
        timeout(DRAIN_PERIOD, election),
        shutdown.drain_connections()
    );
    revoker.stop().await;
    Ok(())
}

/// Returns the routes `/healthz`, `/readyz` and `/metrics`.
fn build_telemetry_router(
    context: &ControllerContext,
    certificates: Arc<CertificateStore>,
    injector: Arc<Injector>,
) -> Router {
    telemetry::build_router(context.metrics.build_registry(), move || {
        if certificates.is_ready() && injector.is_ready() {
            None
        } else {
            Some("waiting for the API server or a certificate")
        }
    })
}
