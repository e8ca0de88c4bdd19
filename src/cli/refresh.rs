//! `keymount refresh`.

use std::collections::BTreeMap;
use std::pin::pin;
use std::str::FromStr;
use std::time::Duration;

use futures::StreamExt;
use keymount_api::{
    PodStatus, RefreshResult, SecretProviderClass, describe_error, is_valid_name, request_refresh,
};
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client, ResourceExt};
use tower::BoxError;

use super::CommandOutcome;
use super::cluster::ClusterArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount refresh class/database -n shop
  keymount refresh pod/api-0")]
pub(super) struct RefreshCommand {
    /// class/NAME for every pod and Secret of a class, or pod/NAME for one pod
    #[arg(value_name = "TARGET")]
    target: RefreshTarget,
    /// How long to wait for the pods; 0s only sends the request
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "30s",
        value_parser = humantime::parse_duration
    )]
    timeout: Duration,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, thiserror::Error)]
enum RefreshError {
    #[error("expected class/NAME or pod/NAME")]
    InvalidTarget,
    #[error("no pod {name} with a keymount volume runs in {namespace}")]
    PodNotFound { name: String, namespace: String },
    #[error("{}", describe_error(.0))]
    Api(Box<kube::Error>),
}

impl From<kube::Error> for RefreshError {
    fn from(error: kube::Error) -> Self {
        Self::Api(Box::new(error))
    }
}

#[derive(Clone)]
enum RefreshTarget {
    Class(String),
    Pod(String),
}

impl FromStr for RefreshTarget {
    type Err = RefreshError;

    fn from_str(argument: &str) -> Result<Self, Self::Err> {
        match argument
            .split_once('/')
            .filter(|(_, name)| is_valid_name(name))
        {
            Some(("class" | "spc" | "secretproviderclass", name)) => Ok(Self::Class(name.into())),
            Some(("pod" | "pods" | "po", name)) => Ok(Self::Pod(name.into())),
            _ => Err(RefreshError::InvalidTarget),
        }
    }
}

/// A volume whose node has not yet reported the result of a refresh.
struct PendingRefresh {
    pod_name: String,
    /// The annotation value that the node echoes in the pod status.
    request: String,
}

/// By the name of the pod status.
type PendingRefreshes = BTreeMap<String, PendingRefresh>;

#[derive(Default)]
struct RefreshSummary {
    success_count: usize,
    failure_messages: Vec<String>,
}

impl RefreshCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let client = self.cluster.create_client().await?;
        let api = Api::<PodStatus>::default_namespaced(client.clone());
        let statuses = api
            .list(&ListParams::default())
            .await
            .map_err(RefreshError::from)?;
        let pending = self
            .target
            .request_refreshes(&client, &statuses.items)
            .await?;
        if self.timeout.is_zero() {
            println!("requested a refresh of {} volumes", pending.len());
            return Ok(CommandOutcome::Clean);
        }

        let list_version = statuses
            .metadata
            .resource_version
            .as_deref()
            .unwrap_or_default();
        let RefreshSummary {
            success_count,
            failure_messages,
        } = wait_for_results(&api, list_version, pending, self.timeout).await?;
        for message in &failure_messages {
            println!("{message}");
        }
        println!(
            "refreshed {success_count} of {} volumes",
            success_count + failure_messages.len()
        );
        Ok(CommandOutcome::from_success(failure_messages.is_empty()))
    }
}

impl RefreshTarget {
    /// Annotates the class, or each status of the pod. Returns the affected volumes.
    async fn request_refreshes(
        &self,
        client: &Client,
        statuses: &[PodStatus],
    ) -> Result<PendingRefreshes, RefreshError> {
        let mut pending = PendingRefreshes::new();
        match self {
            Self::Class(name) => {
                let api = Api::<SecretProviderClass>::default_namespaced(client.clone());
                let request = request_refresh(&api, name).await?;
                for status in statuses
                    .iter()
                    .filter(|status| status.status.secret_provider_class_name == *name)
                {
                    let refresh = PendingRefresh {
                        pod_name: status.status.pod_name.clone(),
                        request: request.clone(),
                    };
                    pending.insert(status.name_any(), refresh);
                }
            }
            Self::Pod(name) => {
                let api = Api::<PodStatus>::default_namespaced(client.clone());
                for status in statuses
                    .iter()
                    .filter(|status| status.status.pod_name == *name)
                {
                    let request = request_refresh(&api, &status.name_any()).await?;
                    pending.insert(
                        status.name_any(),
                        PendingRefresh {
                            pod_name: name.clone(),
                            request,
                        },
                    );
                }
                if pending.is_empty() {
                    let namespace = client.default_namespace().to_owned();
                    return Err(RefreshError::PodNotFound {
                        name: name.clone(),
                        namespace,
                    });
                }
            }
        }
        Ok(pending)
    }
}

/// Watches pod statuses from `resource_version` until each pending refresh has a result or its
/// volume is deleted. A refresh with no result after `timeout` is a failure.
async fn wait_for_results(
    api: &Api<PodStatus>,
    resource_version: &str,
    mut pending: PendingRefreshes,
    timeout: Duration,
) -> Result<RefreshSummary, RefreshError> {
    let events = api.watch(&WatchParams::default(), resource_version).await?;
    let mut events = pin!(events.take_until(tokio::time::sleep(timeout)));
    let mut summary = RefreshSummary::default();
    while !pending.is_empty()
        && let Some(event) = events.next().await
    {
        match event? {
            WatchEvent::Deleted(status) => {
                pending.remove(&status.name_any());
            }
            WatchEvent::Modified(status) => {
                let Some(PendingRefresh { pod_name, request }) = pending.get(&status.name_any())
                else {
                    continue;
                };
                match status.to_report().status.get_refresh_result(request) {
                    None => continue,
                    Some(RefreshResult::Succeeded) => summary.success_count += 1,
                    Some(RefreshResult::Failed(message)) => summary
                        .failure_messages
                        .push(format!("pod/{pod_name}: {message}")),
                }
                pending.remove(&status.name_any());
            }
            _ => {}
        }
    }
    for PendingRefresh { pod_name, .. } in pending.values() {
        let message =
            format!("pod/{pod_name}: no response from its node; is keymount running there?");
        summary.failure_messages.push(message);
    }
    Ok(summary)
}
