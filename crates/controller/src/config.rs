//! The flags of `keymount controller`. clap derives each flag's name from its field's name.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use keymount_plan::VaultConfig;
use url::Url;

/// The configuration of one controller replica.
#[derive(clap::Args)]
pub struct Config {
    /// This replica's identity in the leader election
    #[arg(long, env = "POD_NAME")]
    pub(crate) pod_name: String,
    /// The name of the controller's Service, and of its Lease and its CA ConfigMap
    #[arg(long, value_name = "NAME")]
    pub(crate) service: String,
    /// The ServiceAccount of the node processes, in this namespace
    #[arg(long, value_name = "NAME")]
    pub(crate) node_account: String,
    /// The CSI driver name that volumes use to select keymount
    #[arg(long, default_value = keymount_api::DEFAULT_DRIVER_NAME)]
    pub(crate) driver_name: String,
    /// A Secret with an externally renewed certificate [default: the controller issues its own]
    #[arg(long, value_name = "NAME")]
    pub(crate) tls_secret: Option<String>,
    /// The lifetime of a certificate that the controller issues itself
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "30d",
        value_parser = humantime::parse_duration
    )]
    pub(crate) certificate_lifetime: Duration,
    /// The minimum time between two restarts of one workload
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "5m",
        value_parser = humantime::parse_duration
    )]
    pub(crate) restart_interval: Duration,
    /// The minimum time between restarts of different workloads
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "5s",
        value_parser = humantime::parse_duration
    )]
    pub(crate) restart_pace: Duration,
    /// The injector's MutatingWebhookConfiguration, whose caBundle the controller maintains
    #[arg(long, value_name = "NAME")]
    pub(crate) webhook: Option<String>,
    /// The guard's ValidatingWebhookConfiguration, whose caBundle the controller maintains
    #[arg(long, value_name = "NAME")]
    pub(crate) guard_webhook: Option<String>,
    /// The port that nodes and the API server call
    #[arg(long, default_value_t = 8443)]
    pub(crate) https_port: u16,
    /// The port of /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8095)]
    pub(crate) http_port: u16,
    #[command(flatten)]
    pub(crate) vault: VaultConfig,
    #[command(flatten)]
    pub(crate) registries: RegistryConfig,
    #[command(flatten)]
    pub(crate) gitops: GitOpsConfig,
}

/// The flags for reading image entrypoints from registries.
#[derive(clap::Args)]
#[command(next_help_heading = "Image registries")]
pub(crate) struct RegistryConfig {
    /// Try URL first for the images of REGISTRY. Also use it for a registry that has no TLS
    #[arg(long = "registry-mirror", value_name = "REGISTRY=URL")]
    pub(crate) mirrors: Vec<RegistryMirror>,
    /// CAs to trust in addition to the public ones
    #[arg(long = "registry-ca-cert", value_name = "FILE")]
    pub(crate) registry_ca_cert: Option<PathBuf>,
}

/// The flags for reconciling Applications.
#[derive(clap::Args)]
pub(crate) struct GitOpsConfig {
    /// Reconcile Applications, using this directory for clones and renders
    #[arg(long, value_name = "DIR")]
    pub(crate) gitops_dir: Option<PathBuf>,
    /// An additional namespace whose Applications act with the controller's permissions
    #[arg(long, value_name = "NAMESPACE")]
    pub(crate) trusted_namespace: Vec<String>,
    /// How often each repository is polled
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "1m",
        value_parser = humantime::parse_duration
    )]
    pub(crate) poll_interval: Duration,
    /// The port of /api/webhook
    #[arg(long, default_value_t = 8080)]
    pub(crate) push_port: u16,
}

/// One value of `--registry-mirror`.
#[derive(Clone)]
pub(crate) struct RegistryMirror {
    /// The mirrored registry, as written in the flag.
    pub(crate) registry: String,
    pub(crate) url: Url,
}

/// The reason that a value of `--registry-mirror` is invalid.
#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidRegistryMirror {
    #[error("expected REGISTRY=URL")]
    MissingSeparator,
    #[error(transparent)]
    Url(#[from] url::ParseError),
}

impl FromStr for RegistryMirror {
    type Err = InvalidRegistryMirror;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (registry, url) = text
            .split_once('=')
            .ok_or(InvalidRegistryMirror::MissingSeparator)?;
        Ok(Self {
            registry: registry.to_owned(),
            url: url.parse()?,
        })
    }
}
