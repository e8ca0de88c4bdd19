//! The flags that select a cluster and a namespace, as in kubectl.

use kube::config::KubeConfigOptions;
use tower::BoxError;

#[derive(clap::Args)]
pub(super) struct ClusterArgs {
    /// The namespace [default: the context's]
    #[arg(short, long)]
    pub(super) namespace: Option<String>,
    /// The kubeconfig context [default: the current one]
    #[arg(long)]
    pub(super) context: Option<String>,
}

impl ClusterArgs {
    /// Returns a client whose default namespace is the selected one.
    pub(super) async fn create_client(&self) -> Result<kube::Client, BoxError> {
        Ok(self.load_config().await?.try_into()?)
    }

    pub(super) async fn load_config(&self) -> Result<kube::Config, BoxError> {
        let mut config = if self.context.is_some() {
            let options = KubeConfigOptions {
                context: self.context.clone(),
                ..KubeConfigOptions::default()
            };
            kube::Config::from_kubeconfig(&options).await?
        } else {
            kube::Config::infer().await?
        };
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        Ok(config)
    }
}
