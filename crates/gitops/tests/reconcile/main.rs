//! Tests of the requests that a reconcile sends, against an in-memory API server.

mod api_server;
mod fixture;

use keymount_api::application_status::{OperationPhase, SyncStatus};
use serde_json::{Value, json};

use crate::fixture::ApplicationFixture;

const WEB_PATH: &str = "/api/v1/namespaces/shop/configmaps/web";
const MIGRATE_PATH: &str = "/apis/batch/v1/namespaces/shop/jobs/migrate";
const NO_WRITES: [&str; 0] = [];

fn build_manifest(kind: &str, name: &str, annotations: Value) -> Value {
    let api_version = if kind == "Job" { "batch/v1" } else { "v1" };
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "annotations": annotations}})
}

fn build_config_map(name: &str) -> Value {
    build_manifest("ConfigMap", name, json!({}))
}

fn build_hook(kind: &str, name: &str, phase: &str) -> Value {
    build_manifest(kind, name, json!({"argocd.argoproj.io/hook": phase}))
}

/// Creates an automated Application that has synced `manifests`.
async fn deploy_manifests(manifests: &[Value]) -> ApplicationFixture {
    let mut fixture =
        ApplicationFixture::new(json!({"automated": {"prune": true, "selfHeal": true}}));
    fixture.write_manifests(manifests);
    fixture.reconcile_latest().await;
    assert!(fixture.status().is_ready(), "{:?}", fixture.status());
    fixture.take_writes();
    fixture
}

fn finish_migration_job(fixture: &ApplicationFixture, condition_type: &str) {
    let mut state = fixture.server.lock_state();
    let job = state.objects.get_mut(MIGRATE_PATH).unwrap();
    job["status"] = json!({"conditions": [{"type": condition_type, "status": "True"}]});
}

#[tokio::test]
async fn sync_stores_inventory_before_applying_as_tenant() {
    let mut fixture = ApplicationFixture::new(json!({"automated": {}}));
    fixture.write_manifests(&[build_config_map("web")]);
    fixture.reconcile_latest().await;

    let writes = fixture.take_writes();
    let [reservation, apply, result] = &writes[..] else {
        panic!("{} writes", writes.len())
    };
    assert_eq!(
        reservation.path,
        "/apis/keymount.dev/v1alpha1/namespaces/shop/applications/app/status"
    );
    assert_eq!(reservation.impersonated_user, None);
    assert_eq!(
        reservation.body[0],
        json!({"op": "test", "path": "/metadata/uid", "value": "app-uid"})
    );
    let reserved = &reservation.body[1]["value"]["resources"][0];
    assert_eq!(
        (&reserved["owned"], &reserved["uid"]),
        (&json!(true), &Value::Null)
    );

    assert_eq!(apply.path, WEB_PATH);
    assert_eq!(
        apply.query,
        "&force=true&fieldManager=keymount-sync&fieldValidation=Ignore"
    );
    assert_eq!(
        apply.impersonated_user.as_deref(),
        Some("system:serviceaccount:shop:keymount-deployer")
    );
    assert_eq!(
        apply.body["metadata"]["annotations"]["keymount.dev/owner"],
        "shop/app:/ConfigMap:shop/web"
    );

    let live_uid = fixture.server.lock_state().objects[WEB_PATH]["metadata"]["uid"].clone();
    assert_eq!(result.body[1]["value"]["resources"][0]["uid"], live_uid);
}

#[tokio::test]
async fn synced_application_writes_nothing_even_after_restart() {
    let mut fixture = deploy_manifests(&[build_config_map("web")]).await;
    fixture.reconcile_latest().await;
    fixture.restart_reconciler();
    fixture.reconcile_latest().await;
    assert_eq!(fixture.take_writes().len(), 0);
}

#[tokio::test]
async fn self_heal_restores_deleted_object_while_render_fails() {
    let mut fixture = deploy_manifests(&[build_config_map("web")]).await;
    fixture.write_manifests(&[build_config_map("")]);
    fixture.server.lock_state().objects.remove(WEB_PATH);
    fixture.reconcile_latest().await;
    assert_eq!(fixture.take_object_writes(), ["PATCH web"]);
    assert_eq!(fixture.status().sync.status, SyncStatus::Unknown);
}

#[tokio::test]
async fn prune_deletes_with_preconditions() {
    let mut fixture = deploy_manifests(&[build_config_map("db"), build_config_map("web")]).await;
    let metadata = fixture.server.lock_state().objects[WEB_PATH]["metadata"].clone();
    fixture.write_manifests(&[build_config_map("db")]);
    fixture.reconcile_latest().await;

    let delete = &fixture.take_writes()[0];
    assert_eq!(
        (delete.method.as_str(), delete.path.as_str()),
        ("DELETE", WEB_PATH)
    );
    let preconditions =
        json!({"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]});
    assert_eq!(
        delete.body,
        json!({"preconditions": preconditions, "propagationPolicy": "Background"})
    );
    assert!(fixture.find_resource("web").is_none());
}

#[tokio::test]
async fn prune_releases_object_that_was_replaced() {
    let mut fixture = deploy_manifests(&[build_config_map("db"), build_config_map("web")]).await;
    fixture
        .server
        .lock_state()
        .objects
        .get_mut(WEB_PATH)
        .unwrap()["metadata"]["uid"] = "other".into();
    // Otherwise a diff against the previous render could adopt the identical copy.
    fixture.restart_reconciler();
    fixture.write_manifests(&[build_config_map("db")]);
    fixture.reconcile_latest().await;
    assert_eq!(fixture.take_object_writes(), NO_WRITES);
    assert!(fixture.find_resource("web").is_none());
}

#[tokio::test]
async fn not_found_without_object_name_keeps_inventory_entry() {
    let mut fixture = deploy_manifests(&[build_config_map("db"), build_config_map("web")]).await;
    fixture.server.lock_state().unroutable_path = Some(WEB_PATH.into());
    fixture.restart_reconciler();
    fixture.write_manifests(&[build_config_map("db")]);
    fixture.reconcile_latest().await;
    let web = fixture.find_resource("web").unwrap();
    assert!(web.owned && web.requires_pruning);
    assert_eq!(web.status, SyncStatus::Unknown);
}

#[tokio::test]
async fn volume_claim_is_pruned_only_after_confirmation() {
    let mut claim = build_manifest("PersistentVolumeClaim", "data", json!({}));
    claim["status"] = json!({"phase": "Bound"});
    let mut fixture = deploy_manifests(&[build_config_map("web"), claim]).await;
    fixture.write_manifests(&[build_config_map("web")]);
    fixture.reconcile_latest().await;
    let blocked = fixture.find_resource("data").unwrap().clone();
    assert!(blocked.needs_confirmation);
    assert_eq!(blocked.message, "it holds data");
    assert_eq!(fixture.take_object_writes(), NO_WRITES);

    fixture.restart_reconciler();
    fixture.reconcile_latest().await;
    assert_eq!(fixture.take_writes().len(), 0);

    fixture.request_sync(vec![blocked.uid]);
    assert!(fixture.reconcile_latest().await.is_operation_finished);
    assert_eq!(fixture.take_object_writes(), ["DELETE data"]);
}

#[tokio::test]
async fn failed_hook_stops_sync_and_runs_again_in_next_sync() {
    let mut fixture = ApplicationFixture::new(json!({}));
    fixture.write_manifests(&[
        build_hook("Job", "migrate", "PreSync"),
        build_hook("ConfigMap", "alert", "SyncFail"),
        build_config_map("web"),
    ]);
    fixture.request_sync(Vec::new());
    assert!(!fixture.reconcile_latest().await.is_operation_finished);
    assert_eq!(fixture.take_object_writes(), ["PATCH migrate"]);

    finish_migration_job(&fixture, "Failed");
    assert!(fixture.reconcile_latest().await.is_operation_finished);
    assert_eq!(fixture.take_object_writes(), ["PATCH alert"]);
    let operation = fixture.status().operation_state.clone().unwrap();
    assert_eq!(operation.phase, OperationPhase::Failed);
    assert_eq!(operation.message, "the hook Job shop/migrate failed");

    fixture.request_sync(Vec::new());
    fixture.reconcile_latest().await;
    assert_eq!(
        fixture.take_object_writes(),
        ["DELETE migrate", "PATCH migrate"]
    );
    finish_migration_job(&fixture, "Complete");
    assert!(fixture.reconcile_latest().await.is_operation_finished);
    assert_eq!(fixture.take_object_writes(), ["PATCH web"]);
}

#[tokio::test]
async fn cascade_deletes_in_reverse_wave_order_between_hooks() {
    let mut fixture = deploy_manifests(&[
        build_config_map("db"),
        build_manifest(
            "ConfigMap",
            "web",
            json!({"argocd.argoproj.io/sync-wave": "1"}),
        ),
        build_manifest(
            "ConfigMap",
            "kept",
            json!({"helm.sh/resource-policy": "keep"}),
        ),
        build_hook("ConfigMap", "before", "PreDelete"),
        build_hook("ConfigMap", "after", "PostDelete"),
    ])
    .await;
    fixture.request.cascade = true;
    assert!(fixture.reconcile_latest().await.is_operation_finished);
    assert_eq!(
        fixture.take_object_writes(),
        [
            "PATCH before",
            "DELETE web",
            "DELETE db",
            "PATCH after",
            "DELETE after",
            "DELETE before"
        ]
    );
}
