//! The reconciler during outages of git, the API server or keymount itself.

use keymount_harness::manifests::*;
use keymount_harness::*;

/// Runs a closure on drop, which restores the cluster for the next test even after a failure.
struct CleanupGuard<F: FnMut()>(F);

impl<F: FnMut()> Drop for CleanupGuard<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

#[test]
fn self_heal_uses_last_revision_while_git_is_unreachable() {
    let fixture = GitOpsFixture::new_exclusive("no-git");
    let app = fixture.deploy_manifests(
        "app",
        &[
            build_config_map("kept", "old"),
            build_config_map("dropped", "x"),
        ],
    );
    let outage = CleanupGuard(|| drop(run_command(&["lab", "start", "gitea"])));
    run_command(&["lab", "stop", "gitea"]);
    fixture
        .write_manifests("app", &[build_config_map("kept", "new")])
        .commit();
    app.refresh().wait_for_condition("ComparisonError", &[HOST]);
    fixture.set_config_map_value("kept", "drift");
    fixture.wait_for_config_map_value("kept", "old");

    // A new controller process has no cached render.
    chart::recreate_pods("controller");
    app.refresh().wait_for_condition("ComparisonError", &[HOST]);
    assert_eq!(fixture.list_config_maps(), ["dropped", "kept"]);
    drop(outage);
    app.refresh_and_wait_until_ready();
    wait_until("the cluster has converged", || {
        fixture.list_config_maps() == ["kept"] && fixture.get_config_map_value("kept") == "new"
    });
}

#[test]
fn controller_kill_during_sync_orphans_nothing_and_prunes_correctly() {
    let fixture = GitOpsFixture::new_exclusive("killed");
    let app = fixture.deploy_manifests("app", &[build_config_map("kept", "x")]);
    let uid = fixture.get_uid("configmaps/kept");
    let mut objects: Vec<_> = (0..400)
        .map(|index| build_config_map(&format!("many-{index:03}"), "x"))
        .collect();
    objects.extend([
        build_config_map("kept", "x"),
        build_pending_service("gate"),
        build_config_map("never", "x").with_argo_annotation("sync-wave", "1"),
    ]);
    let added_commit = fixture.write_manifests("app", &objects).commit();
    let leader = chart::get_leader_pid();
    app.patch(json!({}).with_argo_annotation("refresh", "normal"));
    fixture.wait_for_config_map_value("many-000", "x");
    run_command(&["kill", "-9", &leader]);

    // The next leader never sees the commit that added the resources that it must prune.
    fixture.repo.revert_commit(&added_commit);
    app.refresh_and_wait_until_ready();
    wait_until("only the original ConfigMap remains", || {
        fixture.list_config_maps() == ["kept"] && !fixture.has_object("services/gate")
    });
    assert_eq!(fixture.get_uid("configmaps/kept"), uid);
    chart::wait_until_ready();
}

#[test]
fn failed_discovery_blocks_only_affected_kinds_and_keeps_inventory() {
    let fixture = GitOpsFixture::new_exclusive("discovery");
    let group = format!("{}.test", fixture.name);
    apply_manifest(&build_crd(&group, "Widget", "v1"));
    let build_widget = |name| build_object(&format!("{group}/v1"), "Widget", name, json!({}));
    let get_widget_uid = |name| {
        get_string(
            &call_api(
                "GET",
                &format!(
                    "/apis/{group}/v1/namespaces/{}/widgets/{name}",
                    fixture.name
                ),
                Value::Null,
            )["metadata"]["uid"],
        )
    };
    let app = fixture.deploy_manifests(
        "app",
        &[
            build_widget("kept"),
            build_widget("dropped"),
            build_config_map("settings", "x"),
        ],
    );
    let uid = get_widget_uid("kept");

    // This delegates the group to an aggregated API server that does not exist.
    let service = format!("/apis/apiregistration.k8s.io/v1/apiservices/v1.{group}");
    let outage = CleanupGuard(|| drop(call_api("DELETE", &service, Value::Null)));
    let absent = json!({
        "service": {"namespace": fixture.name, "name": "absent"},
        "insecureSkipTLSVerify": true,
    });
    call_api(
        "PATCH",
        &service,
        json!({"metadata": {"labels": null}, "spec": absent}),
    );
    wait_until("discovery fails", || {
        send_request(HTTP_CLIENT.get(format!("https://{HOST}:6443/apis/{group}/v1"))).status == 503
    });
    fixture
        .write_manifests(
            "app",
            &[build_widget("kept"), build_config_map("settings", "x")],
        )
        .commit();
    chart::recreate_pods("controller");
    fixture.deploy_manifests("other", &[build_config_map("other", "x")]);
    app.refresh();
    assert_eq!(app.get_condition_message("Ready"), None);
    assert_eq!(app.get_resource_status("dropped")["owned"], true);

    drop(outage);
    wait_until("discovery works", || {
        send_request(HTTP_CLIENT.get(format!("https://{HOST}:6443/apis/{group}/v1"))).status == 200
    });
    app.refresh_and_wait_until_ready();
    wait_until("the widget is pruned", || {
        get_widget_uid("dropped").is_empty()
    });
    assert_eq!(get_widget_uid("kept"), uid);
    assert_eq!(fixture.get_config_map_value("settings"), "x");
}

fn delete_crds() {
    run_command(&[
        "kubectl",
        "delete",
        "crd",
        "applications.keymount.dev",
        "appprojects.keymount.dev",
        "--timeout=120s",
    ]);
}

#[test]
fn deleting_crd_or_application_namespace_does_not_cascade() {
    let fixture = GitOpsFixture::new_exclusive("no-crd");
    let restore = CleanupGuard(|| {
        run_command(&[
            "kubectl",
            "apply",
            "--server-side",
            "-f",
            "charts/keymount/crds",
        ]);
        run_command(&[
            "kubectl",
            "wait",
            "--for=condition=Established",
            "-f",
            "charts/keymount/crds",
        ]);
        apply_manifest(&build_namespace("argocd"));
    });
    fixture.write_manifests("leaf", &[build_config_map("leaf", "x")]);
    fixture.write_manifests("housed", &[build_config_map("housed", "x")]);
    fixture.deploy_manifests("root", &[fixture.build_application("leaf", json!({}))]);
    let uid = fixture.get_uid("configmaps/leaf");
    ApplicationHandle::create(
        fixture
            .build_application("housed", json!({}))
            .with_namespace("argocd"),
    )
    .wait_until_ready();
    run_command(&["kubectl", "delete", "namespace", "argocd", "--timeout=120s"]);
    delete_crds();
    assert_eq!(fixture.list_config_maps(), ["housed", "leaf"]);

    drop(restore);
    fixture
        .create_application("root", json!({}))
        .wait_until_ready();
    assert_eq!(
        fixture.get_application("leaf").get_resource_status("leaf")["uid"],
        uid
    );
}

#[test]
fn install_bootstraps_cluster_with_sealed_vault_and_manages_itself() {
    let fixture = GitOpsFixture::new_exclusive("bootstrap");
    let _restore = CleanupGuard(|| {
        fixture.vault.unseal();
        chart::uninstall();
        chart::install_for_tests();
    });
    fixture.apply_class("app", &fixture.write_secret_entry("value", "x"));
    let pod = json!({"spec": {"template": {"spec": fixture.build_pod("web", "app")["spec"]}}});
    fixture.write_manifests(
        "web",
        &[
            build_deployment("web", 1).with_patch(pod),
            build_config_map("later", "x").with_argo_annotation("sync-wave", "1"),
        ],
    );
    let web = fixture.build_application("web", json!({"syncPolicy": {"timeout": "2s"}}));
    fixture
        .write_manifests("root", std::slice::from_ref(&web))
        .commit();
    chart::uninstall();
    delete_crds();
    fixture.vault.seal();

    let root = json!({
        "name": fixture.prefix_name("root"),
        "spec": {"source": {"repoURL": fixture.repo.get_url(), "path": "root"}},
    });
    chart::install(chart::build_test_values().with_patch(json!({"gitops": {"root": root}})));
    let root = fixture.get_application("root");
    fixture
        .get_application("web")
        .wait_for_condition("SyncError", &["web"]);
    wait_until("the health message reports the sealed Vault", || {
        get_string(&fixture.get_application("web").get_status()["health"]["message"])
            .contains("sealed")
    });
    fixture.vault.unseal();
    let root = root.wait_until_ready();
    assert_eq!(fixture.get_config_map_value("later"), "x");

    run_command(&[
        "cp",
        "-r",
        "charts/keymount",
        fixture.repo.directory().to_str().unwrap(),
    ]);
    let values: Value = serde_json::from_str(&run_command(&[
        "helm",
        "get",
        "values",
        "keymount",
        "-n",
        SYSTEM_NAMESPACE,
        "-o",
        "json",
    ]))
    .unwrap();
    let helm = json!({"releaseName": "keymount", "valueFiles": ["/values.json"]});
    let keymount_app = fixture.build_application(
        "keymount",
        json!({"source": {"helm": helm}, "destination": {"namespace": SYSTEM_NAMESPACE}}),
    );
    fixture
        .write_manifests("root", &[web.clone(), keymount_app])
        .write_file("values.json", &values)
        .commit();
    let leader_pid = chart::get_leader_pid();
    root.refresh_and_wait_until_ready();
    assert_eq!(
        chart::get_leader_pid(),
        leader_pid,
        "adopting its own resources restarts nothing"
    );

    let upgraded = values.with_patch(json!({"controller": {"podAnnotations": {"from": "git"}}}));
    fixture.repo.write_file("values.json", upgraded).commit();
    let keymount_app = fixture.get_application("keymount");
    keymount_app.refresh_and_wait_until_ready();
    assert!(
        chart::list_pods("controller")
            .iter()
            .all(|pod| pod["metadata"]["annotations"]["from"] == "git")
    );

    fixture.write_manifests("root", &[web]).commit();
    root.refresh();
    keymount_app.wait_for_condition("ConfirmationRequired", &["--confirm"]);
    let installed = run_command(&[
        "helm",
        "get",
        "manifest",
        "keymount",
        "-n",
        SYSTEM_NAMESPACE,
    ]);
    try_run_command(&["kubectl", "get", "-f", "-"], &installed).unwrap();
    keymount_app.delete_without_cascade();

    chart::uninstall();
    assert!(fixture.has_object("deployments/web"));
    assert!(!fixture.get_application("web").get_object().is_null());
    chart::install_for_tests();
}

#[test]
fn polling_detects_commit_and_writes_nothing_when_idle() {
    let fixture = GitOpsFixture::new_exclusive("polled");
    let _restore = CleanupGuard(chart::install_for_tests);
    wait_until("the other tests' volumes are unpublished", || {
        chart::get_node_metric("keymount_volumes") == 0.0
    });
    fixture.write_chart(
        "chart",
        "1.0.0",
        &join_documents(&[build_config_map("random", "{{ randAlphaNum 16 }}")]),
    );
    fixture.write_manifests(
        "broken",
        &[build_config_map("broken", "x").with_argo_annotation("hook", "Never")],
    );
    let apps = [
        fixture.deploy_manifests(
            "folder",
            &[
                build_config_map("polled", "one"),
                build_deployment("web", 0),
            ],
        ),
        fixture
            .create_application("chart", json!({}))
            .wait_until_ready(),
    ];
    fixture
        .create_application("broken", json!({}))
        .wait_for_rejection(&["Never"]);
    let random_value = fixture.get_config_map_value("random");

    chart::install(
        chart::build_test_values().with_patch(json!({"gitops": {"pollInterval": "1s"}})),
    );
    fixture
        .write_manifests(
            "folder",
            &[
                build_config_map("polled", "two"),
                build_deployment("web", 0),
            ],
        )
        .commit();
    fixture.wait_for_config_map_value("polled", "two");
    for app in apps {
        app.wait_until_ready();
    }
    assert_eq!(
        fixture.get_config_map_value("random"),
        random_value,
        "a new process keeps what the last one rendered"
    );

    let wait_for_polls = |count| {
        let fetch_count = fixture.repo.count_fetches();
        wait_until("the repository is polled", || {
            fixture.repo.count_fetches() >= fetch_count + count
        });
    };
    wait_for_polls(2);
    let writes = chart::list_api_writes().len();
    wait_for_polls(5);
    fixture
        .repo
        .write_file("README.md", "No app reads this.")
        .commit();
    wait_for_polls(3);
    assert_eq!(chart::list_api_writes()[writes..], [""; 0]);
}

#[test]
fn self_heal_uses_revision_before_rejected_one_after_restart() {
    let fixture = GitOpsFixture::new_exclusive("guard-restart");
    let app = fixture.deploy_manifests("app", &[build_config_map("settings", "good")]);
    let leak = json!({
        "data": {"DB_PASSWORD": format!("Xq7{}{}", generate_random_hex(), generate_random_hex())},
    });
    fixture
        .write_manifests(
            "app",
            &[build_config_map("settings", "bad").with_patch(leak)],
        )
        .commit();
    app.refresh()
        .wait_for_condition("GuardError", &["DB_PASSWORD"]);
    chart::recreate_pods("controller");
    fixture.set_config_map_value("settings", "drift");
    fixture.wait_for_config_map_value("settings", "good");
    app.refresh()
        .wait_for_condition("GuardError", &["DB_PASSWORD"]);
}
