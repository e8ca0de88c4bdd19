//! Sync: its triggers, its order, and the status that it reports.

use super::*;

#[test]
fn commit_is_synced_and_revert_prunes_it() {
    let fixture = GitOpsFixture::new("follow");
    let first = fixture
        .write_manifests("app", &[build_config_map("kept", "one")])
        .commit();
    let app = fixture.create_application("app", json!({}));
    let name = format!("application.keymount.dev/{}", app.name);
    chart::run_kubectl(&["wait", &name, "--for=condition=Ready", "--timeout=120s"]);
    assert_eq!(fixture.get_config_map_value("kept"), "one");
    assert_eq!(get_string(&app.get_status()["sync"]["revision"]), first);
    assert_contains_all(
        &chart::run_kubectl(&["get", &name]),
        &["SYNC", "HEALTH", "Synced", "Healthy"],
    );
    assert_eq!(
        app.get_resource_status("kept")["uid"],
        fixture.get_uid("configmaps/kept")
    );
    assert_eq!(
        app.get_object()["metadata"]["generation"],
        1,
        "the status is a subresource"
    );
    app.wait_for_event("Synced");

    let second = fixture
        .write_manifests(
            "app",
            &[
                build_config_map("kept", "two"),
                build_deployment("added", 0),
            ],
        )
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("kept"), "two");
    assert!(fixture.has_object("deployments/added"));
    assert_eq!(
        app.get_status()["operationState"]["syncResult"]["revision"],
        second
    );

    let revert = fixture.repo.revert_commit(&second);
    app.refresh_and_wait_until_ready();
    fixture.wait_until_deleted("deployments/added");
    assert_eq!(fixture.get_config_map_value("kept"), "one");
    let history = app.get_status()["history"].take();
    assert_eq!(get_array(&history).len(), 3);
    assert_eq!(history[2]["revision"], json!(revert));
}

#[test]
fn manual_application_syncs_and_prunes_only_on_request() {
    let fixture = GitOpsFixture::new("manual");
    fixture
        .write_manifests(
            "app",
            &[
                build_config_map("kept", "one"),
                build_config_map("dropped", "x"),
            ],
        )
        .commit();
    let app = fixture.create_application("app", build_manual_sync_spec());
    app.wait_for_status_field("/sync/status", "OutOfSync");
    app.refresh();
    assert_eq!(fixture.list_config_maps(), NO_NAMES);

    let sync_and_wait = |options: Value| {
        app.patch(json!({"operation": {"sync": options}}));
        wait_until("the sync has finished", || {
            app.get_object()["operation"].is_null()
        });
    };
    sync_and_wait(json!({}));
    assert_eq!(fixture.list_config_maps(), ["dropped", "kept"]);

    fixture
        .write_manifests("app", &[build_config_map("kept", "two")])
        .commit();
    app.refresh()
        .wait_for_status_field("/sync/status", "OutOfSync");
    assert_eq!(fixture.get_config_map_value("kept"), "one");
    sync_and_wait(json!({}));
    assert_eq!(fixture.get_config_map_value("kept"), "two");
    assert_eq!(app.get_resource_status("dropped")["requiresPruning"], true);
    sync_and_wait(json!({"prune": true}));
    app.wait_for_condition("Ready", &[]);
    fixture.wait_until_deleted("configmaps/dropped");
}

#[test]
fn automated_sync_prunes_and_heals_only_if_enabled_and_can_be_paused() {
    let fixture = GitOpsFixture::new("plain-auto");
    fixture
        .write_manifests(
            "app",
            &[
                build_config_map("kept", "one"),
                build_config_map("dropped", "x"),
            ],
        )
        .commit();
    let app = fixture
        .create_application(
            "app",
            json!({"syncPolicy": {"automated": {"prune": null, "selfHeal": null}}}),
        )
        .wait_until_ready();
    fixture.set_config_map_value("kept", "by hand");
    app.wait_for_status_field("/sync/status", "OutOfSync");
    app.refresh();
    assert_eq!(fixture.get_config_map_value("kept"), "by hand");

    fixture
        .write_manifests("app", &[build_config_map("kept", "two")])
        .commit();
    app.refresh();
    fixture.wait_for_config_map_value("kept", "two");
    app.refresh()
        .wait_for_status_field("/sync/status", "OutOfSync");
    assert_eq!(fixture.get_config_map_value("dropped"), "x");

    app.pause();
    app.patch_spec(json!({"syncPolicy": {"automated": {"prune": true}}}));
    fixture.deploy_manifests("witness", &[build_config_map("witness", "x")]);
    assert_eq!(fixture.get_config_map_value("dropped"), "x");
    app.resume();
    fixture.wait_until_deleted("configmaps/dropped");
}

#[test]
fn namespaces_and_crds_are_applied_before_their_resources() {
    let fixture = GitOpsFixture::new("order");
    let created = fixture.prefix_name("created");
    let declared = fixture.prefix_name("declared");
    let group = format!("{}.test", fixture.name);
    let objects = [
        build_object(&format!("{group}/v1"), "Widget", "early", json!({}))
            .with_argo_annotation("sync-wave", "-1"),
        build_config_map("defaulted", "x"),
        build_config_map("explicit", "x")
            .with_namespace(&declared)
            .with_argo_annotation("sync-wave", "-1"),
        build_cluster_role(&fixture.name).with_namespace("ignored"),
        build_namespace(&declared),
        build_crd(&group, "Widget", "v1"),
    ];
    fixture.write_manifests("app", &objects).commit();
    let policy = json!({
        "syncOptions": ["CreateNamespace=true"],
        "managedNamespaceMetadata": {"labels": {"team": "shop"}},
    });
    let app = fixture
        .create_application(
            "app",
            json!({"destination": {"namespace": created}, "syncPolicy": policy}),
        )
        .wait_until_ready();

    let get_object = |path: String| call_api("GET", &path, Value::Null);
    assert_eq!(
        get_object(format!("/api/v1/namespaces/{created}"))["metadata"]["labels"]["team"],
        "shop"
    );
    for path in [
        format!("/apis/{group}/v1/namespaces/{created}/widgets/early"),
        format!("/api/v1/namespaces/{created}/configmaps/defaulted"),
        format!("/api/v1/namespaces/{declared}/configmaps/explicit"),
        format!(
            "/apis/rbac.authorization.k8s.io/v1/clusterroles/{}",
            fixture.name
        ),
    ] {
        assert!(!get_object(path.clone()).is_null(), "there is no {path}");
    }
    assert_eq!(
        app.get_status()["operationState"]["retryCount"]
            .as_u64()
            .unwrap_or(0),
        0
    );
}

#[test]
fn wave_waits_for_previous_wave_and_newer_commit_supersedes_blocked_sync() {
    let fixture = GitOpsFixture::new("waves");
    let build_second_wave =
        |value| build_config_map("later", value).with_argo_annotation("sync-wave", "1");
    fixture
        .write_manifests(
            "app",
            &[build_second_wave("one"), build_pending_service("first")],
        )
        .commit();
    let app = fixture.create_application("app", json!({}));
    app.wait_for_status_field("/operationState/phase", "Running");
    wait_until("the first wave is applied", || {
        fixture.has_object("services/first")
    });
    app.refresh();
    assert_eq!(fixture.get_config_map_value("later"), "");
    assert_eq!(app.get_condition_message("Ready"), None);
    fixture.mark_service_healthy("first");
    fixture.wait_for_config_map_value("later", "one");

    fixture
        .write_manifests(
            "app",
            &[build_second_wave("two"), build_pending_service("stuck")],
        )
        .commit();
    app.refresh();
    wait_until("the sync is blocked on the Service", || {
        fixture.has_object("services/stuck")
    });
    assert!(
        fixture.has_object("services/first"),
        "pruning follows the last wave"
    );
    fixture
        .write_manifests("app", &[build_second_wave("three")])
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("later"), "three");
    wait_until("both Services are pruned", || {
        !fixture.has_object("services/stuck") && !fixture.has_object("services/first")
    });
}

#[test]
fn sync_times_out_and_is_retried_up_to_limit() {
    let fixture = GitOpsFixture::new("retry");
    fixture.write_manifests(
        "slow",
        &[
            build_pending_service("never"),
            build_config_map("after", "x").with_argo_annotation("sync-wave", "1"),
        ],
    );
    let missing = fixture.prefix_name("missing");
    fixture
        .write_manifests(
            "patient",
            &[build_config_map("patient", "x").with_namespace(&missing)],
        )
        .commit();
    let backoff = json!({"duration": "1s", "factor": 1});
    let slow = fixture.create_application(
        "slow",
        json!({"syncPolicy": {"timeout": "1s", "retry": {"limit": 2, "backoff": backoff}}}),
    );
    let retrying = fixture.create_application(
        "patient",
        json!({"syncPolicy": {"retry": {"limit": -1, "backoff": backoff}}}),
    );

    retrying.wait_for_condition("SyncError", &[&missing]);
    apply_manifest(&build_namespace(&missing));
    assert_eq!(
        retrying
            .wait_until_ready()
            .get_condition_message("SyncError"),
        None
    );

    slow.wait_for_condition("SyncError", &["never"]);
    wait_until("the retries are exhausted", || {
        let state = &slow.get_status()["operationState"];
        state["phase"] == "Failed" && state["retryCount"] == 2
    });
    slow.wait_for_event("SyncError");
    assert_eq!(fixture.get_config_map_value("after"), "");
}

#[test]
fn immutable_field_change_fails_unless_forced() {
    let fixture = GitOpsFixture::new("force");
    let build_immutable =
        |value| build_config_map("frozen", value).with_patch(json!({"immutable": true}));
    let app = fixture.deploy_manifests("app", &[build_immutable("one")]);
    fixture
        .write_manifests("app", &[build_immutable("two")])
        .commit();
    app.refresh()
        .wait_for_condition("SyncError", &["frozen", "immutable"]);
    fixture
        .write_manifests(
            "app",
            &[build_immutable("two").with_argo_annotation("sync-options", "Force=true")],
        )
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("frozen"), "two");
}

#[test]
fn unsupported_features_are_rejected_by_name() {
    let fixture = GitOpsFixture::new("refused");
    fixture.write_manifests("app", &[build_config_map("never", "x")]);
    fixture
        .write_manifests(
            "hook",
            &[build_config_map("never", "x").with_argo_annotation("hook", "MidSync")],
        )
        .commit();
    let app = fixture.create_application("hook", json!({}));
    app.wait_for_rejection(&["MidSync"]);
    for (index, (spec, name)) in [
        (json!({"source": {"plugin": {"name": "sops"}}}), "plugin"),
        (
            json!({"source": {"directory": {"jsonnet": {"libs": ["vendor"]}}}}),
            "jsonnet",
        ),
        (
            json!({"sourceHydrator": {"drySource": {"path": "app"}}}),
            "sourceHydrator",
        ),
        (
            json!({"syncPolicy": {"syncOptions": ["Teleport=true"]}}),
            "Teleport",
        ),
        (
            json!({"syncPolicy": {"automated": {"selfheal": true}}}),
            "selfheal",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let spec = spec.with_patch(json!({"source": {"path": "app"}}));
        fixture
            .create_application(&index.to_string(), spec)
            .wait_for_rejection(&[name]);
    }
    assert_eq!(fixture.list_config_maps(), NO_NAMES);
}

#[test]
fn commit_writes_only_changed_resource_and_application_status() {
    let fixture = GitOpsFixture::new("touch");
    fixture.deploy_manifests("bystander", &[build_config_map("other", "x")]);
    let app = fixture.deploy_manifests(
        "touched",
        &[
            build_config_map("changed", "one"),
            build_config_map("same", "x"),
        ],
    );
    let writes = fixture.list_api_writes().len();
    let fetch_count = fixture.repo.count_fetches();
    fixture
        .write_manifests(
            "touched",
            &[
                build_config_map("changed", "two"),
                build_config_map("same", "x"),
            ],
        )
        .commit();
    // The test sends the webhook itself, because Gitea may still have the earlier pushes queued.
    assert!(send_request(chart::build_push_webhook(&fixture.repo.get_url())).is_success());
    fixture.wait_for_config_map_value("changed", "two");
    app.wait_for_condition("Ready", &[]);

    let mut writes = fixture.list_api_writes().split_off(writes);
    writes.retain(|write| !write.contains(&app.name));
    assert_eq!(writes.len(), 1, "{writes:?}");
    assert!(writes[0].contains("/configmaps/changed"), "{writes:?}");
    assert_eq!(fixture.repo.count_fetches() - fetch_count, 1);
}
