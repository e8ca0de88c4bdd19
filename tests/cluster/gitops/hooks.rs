//! Argo CD's and Helm's hooks.

use super::*;

/// Sorts the ConfigMaps `names` in the order in which they were written.
fn sort_by_resource_version<'a>(fixture: &GitOpsFixture, names: &[&'a str]) -> Vec<&'a str> {
    let get_version = |name: &&str| {
        let version = get_string(
            &fixture.get_object(&format!("configmaps/{name}"))["metadata"]["resourceVersion"],
        );
        version
            .parse::<u64>()
            .unwrap_or_else(|_| panic!("there is no {name}"))
    };
    let mut names = names.to_vec();
    names.sort_by_key(get_version);
    names
}

#[test]
fn hooks_run_in_phase_order_for_new_render_but_not_for_self_heal() {
    let fixture = GitOpsFixture::new("hooks");
    let migration = build_job("migrate", "true")
        .with_patch(json!({"metadata": {"name": null, "generateName": "migrate-"}}))
        .with_argo_annotation("hook", "PreSync")
        .with_argo_annotation("hook-delete-policy", "HookSucceeded");
    let build_objects = |value| {
        [
            build_config_map("after", "x").with_argo_annotation("hook", "PostSync"),
            build_config_map("before", "x")
                .with_argo_annotation("hook", "PreSync")
                .with_argo_annotation("sync-wave", "5"),
            build_config_map("failed", "x").with_argo_annotation("hook", "SyncFail"),
            build_config_map("main", value),
            build_config_map("skipped", "x").with_argo_annotation("hook", "Skip"),
            build_pending_service("gate"),
        ]
    };
    fixture
        .write_manifests("app", &[&build_objects("one")[..], &[migration]].concat())
        .commit();
    let app = fixture.create_application("app", json!({}));
    fixture.wait_for_config_map_value("main", "one");
    app.refresh();
    assert_eq!(
        fixture.list_config_maps(),
        ["before", "main"],
        "PostSync waits for health"
    );
    assert!(
        fixture
            .list_api_writes()
            .iter()
            .any(|write| write.contains("/jobs"))
    );
    fixture.mark_service_healthy("gate");
    let app = app.wait_until_ready();
    assert_eq!(
        sort_by_resource_version(&fixture, &["after", "before", "main"]),
        ["before", "main", "after"]
    );
    wait_until("the Job is deleted", || {
        get_array(&fixture.get_object("jobs")["items"]).is_empty()
    });

    let first_uid = fixture.get_uid("configmaps/before");
    fixture.set_config_map_value("main", "drift");
    fixture.wait_for_config_map_value("main", "one");
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_uid("configmaps/before"), first_uid);
    fixture
        .write_manifests("app", &build_objects("two"))
        .commit();
    app.refresh_and_wait_until_ready();
    assert_ne!(fixture.get_uid("configmaps/before"), first_uid);
    assert_eq!(fixture.list_config_maps(), ["after", "before", "main"]);
}

#[test]
fn failed_hook_aborts_sync_and_runs_sync_fail_hooks() {
    let fixture = GitOpsFixture::new("hook-fails");
    let build_objects = |script| {
        [
            build_job("check", script).with_argo_annotation("hook", "PreSync"),
            build_config_map("main", "x"),
            build_config_map("alarm", "x").with_argo_annotation("hook", "SyncFail"),
        ]
    };
    fixture
        .write_manifests("app", &build_objects("exit 1"))
        .commit();
    let app = fixture.create_application("app", json!({}));
    app.wait_for_condition("SyncError", &["check"]);
    fixture.wait_for_config_map_value("alarm", "x");
    assert_eq!(fixture.get_config_map_value("main"), "");

    fixture
        .write_manifests("app", &build_objects("true"))
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("main"), "x");
}

#[test]
fn helm_hooks_map_to_phases_and_test_hooks_are_skipped() {
    let fixture = GitOpsFixture::new("helm-hooks");
    let build_hook = |name, annotations: Value| {
        build_config_map(name, "x").with_patch(json!({"metadata": {"annotations": annotations}}))
    };
    let objects = [
        build_hook(
            "a-heavy",
            json!({"helm.sh/hook": "pre-install,pre-upgrade", "helm.sh/hook-weight": "5"}),
        ),
        build_hook(
            "b-light",
            json!({"helm.sh/hook": "pre-install", "helm.sh/hook-weight": "-5"}),
        ),
        build_hook("after", json!({"helm.sh/hook": "post-upgrade"})),
        build_hook(
            "brief",
            json!({"helm.sh/hook": "pre-install", "helm.sh/hook-delete-policy": "hook-succeeded"}),
        ),
        build_hook("test", json!({"helm.sh/hook": "test"})),
        build_hook("farewell", json!({"helm.sh/hook": "post-delete"})),
        build_hook("kept", json!({"helm.sh/resource-policy": "keep"})),
        build_config_map("main", "x"),
    ];
    fixture
        .write_chart("app", "1.0.0", &join_documents(&objects))
        .commit();
    let app = fixture
        .create_application("app", json!({}))
        .wait_until_ready();
    fixture.wait_until_deleted("configmaps/brief");
    assert_eq!(
        fixture.list_config_maps(),
        ["a-heavy", "after", "b-light", "kept", "main"]
    );
    assert_eq!(
        sort_by_resource_version(&fixture, &["a-heavy", "after", "b-light", "main"]),
        ["b-light", "a-heavy", "main", "after"]
    );

    app.delete().wait_until_deleted();
    assert!(
        fixture
            .list_api_writes()
            .iter()
            .any(|write| write.contains("/configmaps/farewell"))
    );
    assert_eq!(fixture.get_config_map_value("main"), "");
    assert_eq!(fixture.get_config_map_value("kept"), "x");
}

#[test]
fn cascading_deletion_waits_for_pre_delete_hook() {
    let fixture = GitOpsFixture::new("pre-delete");
    let backup = build_job("backup", "true")
        .with_patch(json!({"spec": {"suspend": true}}))
        .with_argo_annotation("hook", "PreDelete");
    let app = fixture.deploy_manifests("app", &[backup, build_config_map("main", "x")]);
    assert!(!fixture.has_object("jobs/backup"));
    app.delete();
    wait_until("the deletion waits for the hook", || {
        get_string(&app.get_status()["operationState"]["message"]).ends_with("suspended")
    });
    assert_eq!(fixture.get_config_map_value("main"), "x");
    fixture.patch_object("jobs/backup", json!({"spec": {"suspend": false}}));
    app.wait_until_deleted();
    assert_eq!(fixture.get_config_map_value("main"), "");
}
