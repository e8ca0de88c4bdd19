//! `keymount dashboard`.

use std::net::Ipv4Addr;

use keymount_common::telemetry;
use keymount_dashboard::Dashboard;
use tokio::net::TcpListener;
use tower::BoxError;

use super::CommandOutcome;
use super::cluster::ClusterArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount dashboard
  keymount dashboard -n shop
  keymount dashboard --context prod --port 8400")]
pub(super) struct DashboardCommand {
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl DashboardCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let config = self.cluster.load_config().await?;
        let port = self.port.unwrap_or(0);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .await
            .map_err(|error| format!("cannot listen on port {port}: {error}"))?;
        let dashboard = Dashboard::start(config, self.cluster.namespace, listener.local_addr()?)?;

        // Handling the signal lets a diff that is in progress delete its temporary clone.
        let shutdown_signal = telemetry::listen_for_shutdown()?;
        eprintln!(
            "Open this link. It works once, and gives your permissions to that browser \
             until Ctrl-C."
        );
        println!("{}", dashboard.login_url);
        tokio::select! {
            result = axum::serve(listener, dashboard.router) => result?,
            () = shutdown_signal => {}
        }
        Ok(CommandOutcome::Clean)
    }
}
