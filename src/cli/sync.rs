//! `keymount sync`.
//!
//! A directory is reconciled in this process. For an Application, the command requests an operation
//! from the controller and watches the status.

mod progress;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use keymount_api::application::{Application, ApplicationOperation, GROUP};
use keymount_api::application_status::{ApplicationStatus, ResourceKey};
use keymount_api::describe_error;
use keymount_gitops::{
    ApplicationContext, ApplicationId, ApplicationReconciler, Cluster, ReconcileRequest,
    StatusStore, create_namespace, find_parent_id, preview_sync,
};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tower::BoxError;

use self::progress::{NextAction, OperationProgress, ProgressReporter};
use super::CommandOutcome;
use super::color::TextStyle;
use super::target::{ResolvedTarget, TargetArgs, TargetOrigin, find_application};

const CLI_FIELD_MANAGER: &str = "keymount-cli";
/// A directory sync also polls, because the user may lack permission to watch.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount sync overlays/dev -n dev --prune
  keymount sync app/shop
  keymount sync app/shop --confirm")]
pub(super) struct SyncCommand {
    #[command(flatten)]
    target: TargetArgs,
    /// Delete the resources that the source no longer has
    #[arg(long)]
    prune: bool,
    /// Also perform the deletions that require confirmation. Implies --prune
    #[arg(long)]
    confirm: bool,
    /// How long to wait for the sync, and for health
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "10m",
        value_parser = humantime::parse_duration
    )]
    timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the Application {parent} manages {name}, and this file would override it; \
     commit the file, and run `keymount sync app/{name} -n {namespace}`"
)]
struct ManagedByParentError {
    parent: ApplicationId,
    namespace: String,
    name: String,
}

impl SyncCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let mut target = self.target.resolve_target().await?;
        let client = self.target.cluster.create_client().await?;
        let local_cluster = Arc::new(Cluster::local(client.clone()));
        let mut reporter = ProgressReporter::new(self.prune || self.confirm, self.confirm);
        let sync = async {
            let Some(store) = target.create_directory_status_store(&local_cluster) else {
                return sync_application(&target, &client, &mut reporter).await;
            };
            // `--timeout` limits the sync instead.
            target.application.spec["syncPolicy"] = json!({"timeout": "30d"});
            sync_directory(&target, &local_cluster, store, &mut reporter).await
        };

        let Ok(result) = tokio::time::timeout(self.timeout, sync).await else {
            let message = format!(
                "timed out after {}",
                humantime::format_duration(self.timeout)
            );
            anstream::println!("{}", TextStyle::Red.apply_to(message));
            return Ok(CommandOutcome::Findings);
        };
        result
    }
}

async fn sync_directory(
    target: &ResolvedTarget,
    local_cluster: &Arc<Cluster>,
    store: StatusStore,
    reporter: &mut ProgressReporter,
) -> Result<CommandOutcome, BoxError> {
    let (context, wakeup) = target.build_context(local_cluster).await?;
    let status = store.read_status().await?;
    let is_first_sync = status.server.is_empty();
    if is_first_sync {
        create_inventory_namespace(&context, &status).await?;
    }

    let mut request = ReconcileRequest {
        generation: status.observed_generation + 1,
        resolve_after: Instant::now(),
        refresh: true,
        hard_refresh: false,
        operation: Some(Ok(reporter.build_operation(&ApplicationStatus::default()))),
        cascade: false,
    };
    context.registry.register_application(
        &context.id,
        context.spec.to_application_info(),
        request.resolve_after,
    );
    let mut reconciler = ApplicationReconciler::new(store, status);
    loop {
        let result = reconciler.reconcile(&context, &request).await;
        let status = reconciler.status();
        if result.is_status_current
            && let Some(condition) = status
                .iter_problem_conditions()
                .find(|condition| condition.r#type == "GuardError")
        {
            reporter
                .print_once(TextStyle::Red.apply_to(format!("rejected: {}", condition.message)));
            return Ok(CommandOutcome::Findings);
        }
        if let Some(error) = result.status_error {
            return Err(error.into());
        }
        if let Some(error) = reconciler.render_error() {
            return Err(error.to_string().into());
        }

        let progress =
            OperationProgress::new(result.is_status_current, result.is_operation_finished);
        match reporter.observe_status(status, progress) {
            NextAction::Exit(outcome) => return Ok(outcome),
            NextAction::Submit(operation) => {
                request.generation += 1;
                request.operation = Some(Ok(operation));
            }
            NextAction::Wait => {
                let poll_at = Instant::now() + POLL_INTERVAL;
                let deadline = result
                    .requeue_at
                    .map_or(poll_at, |requeue_at| requeue_at.min(poll_at));
                let _ = tokio::time::timeout_at(deadline.into(), wakeup.notified()).await;
            }
        }
    }
}

/// Creates the namespace that stores the inventory. It renders first, so that a directory that
/// fails to render leaves no namespace.
async fn create_inventory_namespace(
    context: &ApplicationContext,
    status: &ApplicationStatus,
) -> Result<(), BoxError> {
    match preview_sync(context, status).await {
        // The render has succeeded. The sync reports an error about one resource again.
        Ok(_) | Err(keymount_gitops::Error::Resource { .. }) => {
            Ok(create_namespace(context).await?)
        }
        Err(error) => Err(error.into()),
    }
}

async fn sync_application(
    target: &ResolvedTarget,
    client: &Client,
    reporter: &mut ProgressReporter,
) -> Result<CommandOutcome, BoxError> {
    let name = target.application.name_any();
    let namespace = target
        .application
        .namespace()
        .unwrap_or_else(|| client.default_namespace().into());
    let api = Api::<Application>::namespaced(client.clone(), &namespace);

    let operation = if let TargetOrigin::File { object } = &target.origin {
        if let Some(parent) = find_managing_parent(client, &namespace, &name).await? {
            return Err(ManagedByParentError {
                parent,
                namespace,
                name,
            }
            .into());
        }
        let params = PatchParams::apply(CLI_FIELD_MANAGER).force();
        let applied = api
            .patch(&name, &params, &Patch::Apply(object))
            .await
            .map_err(|error| describe_error(&error))?;
        reporter.build_operation(&applied.status)
    } else {
        reporter.build_operation(&target.application.status)
    };

    let submit_operation = async |operation: ApplicationOperation| {
        operation
            .submit_request(&api, &name)
            .await
            .map_err(|error| describe_error(&error))
    };
    let mut requested_generation = submit_operation(operation).await?;
    let mut versions = pin!(watch_object(api.clone(), &name));
    while let Some(Some(application)) = versions.try_next().await? {
        let progress = OperationProgress::new(
            application.status.observed_generation >= requested_generation,
            application.operation.is_null() || is_deletion_blocked(&application),
        );
        match reporter.observe_status(&application.status, progress) {
            NextAction::Wait => {}
            NextAction::Submit(operation) => {
                requested_generation = submit_operation(operation).await?
            }
            NextAction::Exit(outcome) => return Ok(outcome),
        }
    }
    println!("{name} is deleted");
    Ok(CommandOutcome::Clean)
}

fn is_deletion_blocked(application: &Application) -> bool {
    let mut conditions = application.status.iter_problem_conditions();
    application.metadata.deletion_timestamp.is_some()
        && conditions.any(|condition| !condition.r#type.ends_with("Warning"))
}

/// Returns the parent Application that has the named Application in its inventory.
async fn find_managing_parent(
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<Option<ApplicationId>, BoxError> {
    let Some(live) = find_application(client, Some(namespace), name).await? else {
        return Ok(None);
    };
    let Some(parent_id) = find_parent_id(&live) else {
        return Ok(None);
    };
    // The owner can also be a synced directory, which is not an Application.
    let Some(parent_key) = parent_id.to_resource_key() else {
        return Ok(None);
    };

    let key = ResourceKey::new(GROUP, "Application", namespace, name);
    let is_managed =
        match find_application(client, Some(&parent_key.namespace), &parent_key.name).await {
            Ok(Some(parent)) => parent
                .status
                .resources
                .iter()
                .any(|resource| resource.key == key && resource.owned),
            Ok(None) => false,
            // A tenant may be unable to read the parent. The owner annotation is then
            // authoritative.
            Err(_) => true,
        };
    Ok(is_managed.then_some(parent_id))
}
