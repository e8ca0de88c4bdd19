//! The worker of one Application. It turns the object into reconcile requests, and removes the
//! operation, refresh annotation and finalizer that each reconciliation has handled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use json_patch::jsonptr::PointerBuf;
use json_patch::{PatchOperation, RemoveOperation, ReplaceOperation, TestOperation};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use keymount_api::application::{
    self, Application, REFRESH_ANNOTATION, is_cascade_finalizer, is_managed_finalizer,
};
use keymount_api::application_status::{ApplicationStatus, MAX_RESOURCES};
use keymount_common::text;
use keymount_gitops::{
    ApiError, ApplicationContext, ApplicationId, ApplicationInfo, ApplicationReconciler,
    ApplicationRegistry, Cluster, ClusterClient, Error, ObjectEndpoint, ReconcileRequest,
    StatusStore, ValidatedSpec,
};
use keymount_source::SourceCache;
use kube::api::Patch;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};

use super::config_cache::ConfigSnapshot;
use crate::context::ControllerContext;
use crate::metrics::GaugeGuard;

const SKIP_RECONCILE_ANNOTATION: &str = "argocd.argoproj.io/skip-reconcile";
const APPLICATION_CRD_NAME: &str = "applications.keymount.dev";
const API_ERROR_RETRY_DELAY: Duration = Duration::from_secs(2);

/// The state that all workers share.
pub(super) struct WorkerContext {
    pub(super) controller: Arc<ControllerContext>,
    pub(super) registry: Arc<ApplicationRegistry>,
    pub(super) local_cluster: Arc<Cluster>,
    pub(super) sources: Arc<SourceCache>,
    pub(super) config: watch::Receiver<Arc<ConfigSnapshot>>,
}

/// The latest version of an Application, as sent to its worker.
#[derive(Clone)]
pub(super) struct ApplicationUpdate {
    pub(super) application: Arc<Application>,
    /// A cached revision lookup is valid for this version only if it was sent after this time.
    pub(super) resolve_after: Instant,
    /// Notified when the registry or a watch requires a reconciliation.
    pub(super) wakeup: Arc<Notify>,
}

/// Returns what the registry stores about `application`. An invalid spec gives no sources.
pub(super) fn build_application_info(
    application: &Application,
    trusted_namespaces: &[String],
) -> ApplicationInfo {
    let info =
        ValidatedSpec::parse(&application.spec).map_or_default(|spec| spec.to_application_info());
    ApplicationInfo {
        generation: application.metadata.generation.unwrap_or_default(),
        parent: keymount_gitops::find_parent_id(application),
        tenant: keymount_gitops::find_tenant(&application.metadata, trusted_namespaces),
        is_deleting: application.metadata.deletion_timestamp.is_some(),
        is_automated: info.is_automated && !is_paused(application),
        ..info
    }
}

fn is_paused(application: &Application) -> bool {
    let value = application.annotations().get(SKIP_RECONCILE_ANNOTATION);
    value.is_some_and(|value| text::parse_bool(value) == Some(true))
}

/// Reconciles one Application until the task is aborted.
pub(super) async fn run_worker(
    shared: Arc<WorkerContext>,
    mut updates: watch::Receiver<ApplicationUpdate>,
) {
    let client = shared.local_cluster.create_client(None);
    let mut config = shared.config.clone();
    let mut reconciler = Box::new(create_reconciler(&shared, &updates.borrow().application));
    let mut _status_gauge = None;
    loop {
        let update = updates.borrow_and_update().clone();
        let id = ApplicationId::from_application(&update.application);
        let context = build_application_context(
            &shared,
            &config.borrow_and_update().clone(),
            &update.application,
        );
        shared.registry.set_spec_rejected(&id, context.is_err());

        // `context` stays valid until the Application or the configuration changes.
        loop {
            // The future is large. Boxing it keeps an idle worker small.
            let reconciliation = Box::pin(reconcile_application(
                &client,
                &mut reconciler,
                &update,
                &context,
            ));
            let requeue_at = match reconciliation.await {
                Ok(requeue_at) => requeue_at,
                Err(error) => {
                    tracing::debug!(app = id.as_str(), %error, "cannot update an Application");
                    Some(Instant::now() + API_ERROR_RETRY_DELAY)
                }
            };
            _status_gauge = Some(record_status_metric(&shared, reconciler.status()));
            tokio::select! {
                biased;
                Ok(()) = updates.changed() => break,
                Ok(()) = config.changed() => break,
                () = update.wakeup.notified() => {}
                () = wait_for_requeue(requeue_at) => {}
            }
        }
    }
}

async fn wait_for_requeue(requeue_at: Option<Instant>) {
    match requeue_at {
        Some(requeue_at) => tokio::time::sleep_until(requeue_at.into()).await,
        None => std::future::pending().await,
    }
}

fn create_reconciler(shared: &WorkerContext, application: &Application) -> ApplicationReconciler {
    let status_store = StatusStore::Application {
        client: shared.local_cluster.create_client(None),
        object_reference: Box::new(application.object_ref(&())),
    };
    ApplicationReconciler::new(status_store, application.status.clone())
}

/// Counts one Application in the series for `status`, until the guard is dropped.
fn record_status_metric(shared: &WorkerContext, status: &ApplicationStatus) -> GaugeGuard {
    let labels = [
        ("sync", status.sync.status.as_str()),
        ("health", status.health.status.as_str()),
    ];
    GaugeGuard::new(
        shared
            .controller
            .metrics
            .applications
            .get_or_create_owned(&labels),
    )
}

/// Validates and authorizes the spec of `application`, and selects its cluster and credentials.
fn build_application_context(
    shared: &WorkerContext,
    config: &ConfigSnapshot,
    application: &Application,
) -> Result<Arc<ApplicationContext>, Error> {
    let spec = ValidatedSpec::parse(&application.spec)?;
    let permissions = config
        .projects
        .resolve_permissions(&application.metadata, &spec.raw.project)?;
    let cluster = config.select_cluster(&spec.raw, &permissions)?;
    permissions.check_destination(&cluster, &spec.raw.destination.namespace)?;
    for (index, source) in spec.sources.iter().enumerate() {
        permissions
            .check_repository(source.repo_url.trim())
            .map_err(|error| Error::SourceNotPermitted {
                number: index + 1,
                error,
            })?;
    }
    Ok(Arc::new(ApplicationContext {
        id: ApplicationId::from_application(application),
        name: application.name_any(),
        namespace: application.namespace().unwrap_or_default(),
        generation: application.metadata.generation.unwrap_or_default(),
        guard: permissions.guard,
        max_objects: MAX_RESOURCES,
        waivers: keymount_gitops::parse_application_waivers(application),
        access: config.build_source_access(&spec.raw.project, &permissions),
        sources: shared.sources.clone(),
        client: cluster.create_client(permissions.tenant()),
        local_cluster: shared.local_cluster.clone(),
        registry: shared.registry.clone(),
        spec,
        permissions,
    }))
}

/// Runs one reconciliation, and returns when the next one is due.
async fn reconcile_application(
    client: &ClusterClient,
    reconciler: &mut ApplicationReconciler,
    update: &ApplicationUpdate,
    context: &Result<Arc<ApplicationContext>, Error>,
) -> Result<Option<Instant>, ApiError> {
    let application = &*update.application;
    let is_deleting = application.metadata.deletion_timestamp.is_some();
    if is_deleting {
        if !application
            .finalizers()
            .iter()
            .any(|finalizer| is_cascade_finalizer(finalizer))
        {
            return Ok(None);
        }
        // Deleting the CRD or the namespace is not a request to delete the Application's resources.
        if is_deleted_implicitly(client, application).await? {
            remove_finalizers(client, application).await?;
            return Ok(None);
        }
    }
    if is_paused(application) {
        let Ok(context) = context else {
            return Ok(None);
        };
        return Ok(reconciler.publish_while_paused(context));
    }

    let request = build_reconcile_request(update);
    let result = match context {
        Ok(context) => reconciler.reconcile(context, &request).await,
        Err(error) => reconciler.report_invalid_spec(&request, error).await,
    };

    if result.is_operation_finished {
        if is_deleting {
            remove_finalizers(client, application).await?;
            return Ok(None);
        }
        patch_if_unchanged(
            client,
            application,
            &["operation"],
            application.operation.clone(),
            None,
        )
        .await?;
    }
    if result.is_status_current
        && let Some(refresh) = application.annotations().get(REFRESH_ANNOTATION)
    {
        let path = ["metadata", "annotations", REFRESH_ANNOTATION];
        patch_if_unchanged(client, application, &path, json!(refresh), None).await?;
    }
    Ok(result.requeue_at)
}

fn build_reconcile_request(update: &ApplicationUpdate) -> ReconcileRequest {
    let application = &update.application;
    let refresh = application.annotations().get(REFRESH_ANNOTATION);
    let operation = match &application.operation {
        Value::Null => None,
        operation => Some(application::parse_field("operation", operation)),
    };
    ReconcileRequest {
        generation: application.metadata.generation.unwrap_or_default(),
        resolve_after: update.resolve_after,
        refresh: refresh.is_some() || operation.is_some(),
        hard_refresh: refresh.is_some_and(|value| value == "hard"),
        operation,
        cascade: application.metadata.deletion_timestamp.is_some(),
    }
}

/// Returns whether the Application CRD or the namespace of `application` is deleted or terminating.
async fn is_deleted_implicitly(
    client: &ClusterClient,
    application: &Application,
) -> Result<bool, ApiError> {
    let namespace = application
        .metadata
        .namespace
        .as_deref()
        .unwrap_or_default();
    for endpoint in [
        ObjectEndpoint::new::<CustomResourceDefinition>(None, APPLICATION_CRD_NAME),
        ObjectEndpoint::new::<Namespace>(None, namespace),
    ] {
        let object = client.get(&endpoint).await?;
        if object.is_none_or(|object| !object["metadata"]["deletionTimestamp"].is_null()) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Removes keymount's finalizers, so that the deletion of `application` can complete.
async fn remove_finalizers(
    client: &ClusterClient,
    application: &Application,
) -> Result<(), ApiError> {
    let finalizers = application.finalizers();
    let remaining = finalizers
        .iter()
        .filter(|finalizer| !is_managed_finalizer(finalizer))
        .cloned()
        .collect();
    patch_if_unchanged(
        client,
        application,
        &["metadata", "finalizers"],
        json!(finalizers),
        Some(remaining),
    )
    .await
}

/// Sets the field at `path` to `replacement`, or removes it if that is `None`.
///
/// Does nothing if the object was recreated or the field no longer equals `expected`, so that a
/// newer request is preserved.
async fn patch_if_unchanged(
    client: &ClusterClient,
    application: &Application,
    path: &[&str],
    expected: Value,
    replacement: Option<Value>,
) -> Result<(), ApiError> {
    let path = PointerBuf::from_tokens(path.iter().copied());
    let uid_path = PointerBuf::from_tokens(["metadata", "uid"]);
    let operations = vec![
        PatchOperation::Test(TestOperation {
            path: uid_path,
            value: json!(application.uid()),
        }),
        PatchOperation::Test(TestOperation {
            path: path.clone(),
            value: expected,
        }),
        match replacement {
            Some(value) => PatchOperation::Replace(ReplaceOperation { path, value }),
            None => PatchOperation::Remove(RemoveOperation { path }),
        },
    ];
    let namespace = application.metadata.namespace.as_deref();
    let name = application.name_any();
    let endpoint = ObjectEndpoint::new::<Application>(namespace, &name);
    match client
        .patch(&endpoint, &Patch::Json(json_patch::Patch(operations)))
        .await
    {
        // The API server responds to a failed `test` operation with status 422.
        Err(error) if !error.is_not_found() && !error.is_invalid() => Err(error),
        _ => Ok(()),
    }
}
