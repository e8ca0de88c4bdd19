//! The flags of `keymount node`.

use std::path::PathBuf;
use std::time::Duration;

use keymount_plan::VaultConfig;

/// The configuration of the CSI driver.
#[derive(clap::Args)]
pub struct NodeConfig {
    /// This node's name in Kubernetes
    #[arg(long, env = "NODE_NAME")]
    pub(crate) node_name: String,
    /// This node's address, which templates see as HOST_IP
    #[arg(long, env = "HOST_IP")]
    pub(crate) host_ip: Option<String>,
    /// The name by which volumes choose this driver
    #[arg(long, default_value = keymount_api::DEFAULT_DRIVER_NAME)]
    pub(crate) driver_name: String,
    /// Kubelet's root directory, at the same path here as on the host
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub(crate) kubelet_dir: PathBuf,
    /// A directory with the sockets of other providers
    #[arg(long = "provider-dir", value_name = "DIR")]
    pub(crate) provider_dirs: Vec<PathBuf>,
    /// The controller's Service in this namespace; without it, classes with secretObjects are rejected
    #[arg(long, value_name = "NAME", requires = "controller_token")]
    pub(crate) controller_service: Option<String>,
    /// This pod's token for the audience keymount-controller
    #[arg(long, value_name = "FILE")]
    pub(crate) controller_token: Option<PathBuf>,
    /// While Vault is unreachable, let a pod start from another replica's static values up to this old
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(crate) outage_max_age: Option<Duration>,
    /// The port of /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8095)]
    pub(crate) http_port: u16,
    #[command(flatten)]
    pub(crate) vault: VaultConfig,
}
