//! One tenant's Application, whose source is a directory and whose destination is the mock API server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ObjectReference;
use keymount_api::application::ApplicationOperation;
use keymount_api::application_status::{ApplicationStatus, MAX_RESOURCES, ResourceStatus};
use keymount_gitops::{
    ApplicationContext, ApplicationId, ApplicationReconciler, Cluster, Permissions,
    ReconcileRequest, ReconcileResult, StatusStore, ValidatedSpec,
};
use keymount_source::{SourceAccess, SourceCache};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::api_server::{MockApiServer, WriteRequest};

const REPOSITORY_URL: &str = "https://git.test/shop";
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct ApplicationFixture {
    pub(crate) server: MockApiServer,
    /// The request of the next reconcile.
    pub(crate) request: ReconcileRequest,
    context: Arc<ApplicationContext>,
    reconciler: ApplicationReconciler,
    source_directory: TempDir,
    _work_directory: TempDir,
}

impl ApplicationFixture {
    pub(crate) fn new(sync_policy: Value) -> Self {
        let server = MockApiServer::default();
        let cluster = Arc::new(Cluster::local(server.create_client()));
        let source_directory = TempDir::new().unwrap();
        let work_directory = TempDir::new().unwrap();
        let mut sources = SourceCache::new(work_directory.path()).unwrap();
        sources.use_checkout(REPOSITORY_URL, source_directory.path());
        let spec = json!({
            "source": {"repoURL": REPOSITORY_URL, "path": "."},
            "destination": {"name": "in-cluster", "namespace": "shop"},
            "syncPolicy": sync_policy,
        });
        let context = Arc::new(ApplicationContext {
            id: ApplicationId::new("shop", "app"),
            name: "app".into(),
            namespace: "shop".into(),
            generation: 1,
            spec: ValidatedSpec::parse(&spec).unwrap(),
            permissions: Permissions::default(),
            guard: Default::default(),
            max_objects: MAX_RESOURCES,
            waivers: Default::default(),
            access: SourceAccess::for_local_user(),
            sources: Arc::new(sources),
            client: cluster.create_client(Some("shop")),
            local_cluster: cluster,
            registry: Arc::default(),
        });
        Self {
            server,
            request: ReconcileRequest {
                generation: 1,
                resolve_after: Instant::now(),
                refresh: false,
                hard_refresh: false,
                operation: None,
                cascade: false,
            },
            reconciler: create_reconciler(&context, ApplicationStatus::default()),
            context,
            source_directory,
            _work_directory: work_directory,
        }
    }

    pub(crate) fn write_manifests(&self, manifests: &[Value]) {
        let documents: Vec<_> = manifests
            .iter()
            .map(|manifest| format!("---\n{manifest}\n"))
            .collect();
        std::fs::write(
            self.source_directory.path().join("all.yaml"),
            documents.concat(),
        )
        .unwrap();
    }

    /// Requests a manual sync that confirms the deletion of `confirmed_uids`.
    pub(crate) fn request_sync(&mut self, confirmed_uids: Vec<String>) {
        let mut operation = ApplicationOperation::new_manual_sync(true);
        operation.sync.confirm = confirmed_uids;
        self.request.generation += 1;
        self.request.operation = Some(Ok(operation));
    }

    /// Replaces the reconciler by one that knows only the stored status.
    pub(crate) fn restart_reconciler(&mut self) {
        self.reconciler = create_reconciler(&self.context, self.status().clone());
    }

    /// Reconciles until the status reflects the current manifests.
    pub(crate) async fn reconcile_latest(&mut self) -> ReconcileResult {
        let context = &self.context;
        self.request.resolve_after = Instant::now();
        self.request.refresh = true;
        let info = context.spec.to_application_info();
        let wakeup =
            context
                .registry
                .register_application(&context.id, info, self.request.resolve_after);
        loop {
            let result = require_send(self.reconciler.reconcile(context, &self.request)).await;
            assert!(result.status_error.is_none(), "{:?}", result.status_error);
            if result.is_status_current {
                return result;
            }
            tokio::time::timeout(RECONCILE_TIMEOUT, wakeup.notified())
                .await
                .unwrap();
        }
    }

    pub(crate) fn status(&self) -> &ApplicationStatus {
        self.reconciler.status()
    }

    pub(crate) fn find_resource(&self, name: &str) -> Option<&ResourceStatus> {
        self.status()
            .resources
            .iter()
            .find(|resource| resource.key.name == name)
    }

    /// Removes and returns the recorded writes, apart from Events.
    pub(crate) fn take_writes(&self) -> Vec<WriteRequest> {
        let mut writes = std::mem::take(&mut self.server.lock_state().writes);
        writes.retain(|write| !write.path.contains("/events"));
        writes
    }

    /// Like [`Self::take_writes`], without status writes, and formatted as `METHOD NAME`.
    pub(crate) fn take_object_writes(&self) -> Vec<String> {
        let writes = self
            .take_writes()
            .into_iter()
            .filter(|write| !write.path.ends_with("/status"));
        writes
            .map(|write| {
                format!(
                    "{} {}",
                    write.method,
                    write.path.rsplit('/').next().unwrap()
                )
            })
            .collect()
    }
}

fn create_reconciler(
    context: &ApplicationContext,
    status: ApplicationStatus,
) -> ApplicationReconciler {
    let object_reference = Box::new(ObjectReference {
        namespace: Some("shop".into()),
        name: Some("app".into()),
        uid: Some("app-uid".into()),
        ..ObjectReference::default()
    });
    let client = context.local_cluster.create_client(None);
    ApplicationReconciler::new(
        StatusStore::Application {
            client,
            object_reference,
        },
        status,
    )
}

/// The controller runs each reconciler in a spawned task.
fn require_send<F: Future + Send>(future: F) -> F {
    future
}
