//! Resource ownership: adoption, duplicates and conflicts.

use super::*;

#[test]
fn resources_from_kubectl_or_argo_cd_are_adopted_in_place_without_stale_fields() {
    let fixture = GitOpsFixture::new("takeover");
    let build_full_config_map =
        |name| build_config_map(name, "x").with_patch(json!({"data": {"later": "x"}}));
    let previous_managers = [
        ("kubectl", &[][..]),
        ("argo-client", &["--field-manager=argocd-controller"]),
        (
            "argo-server",
            &["--field-manager=argocd-controller", "--server-side"],
        ),
        ("kubectl-server", &["--server-side"]),
    ];
    for (name, flags) in previous_managers {
        let old = build_full_config_map(name).with_patch(json!({"data": {"stale": "x"}}));
        try_run_command(
            &[&["kubectl", "-n", &fixture.name, "apply", "-f", "-"], flags].concat(),
            &old.to_string(),
        )
        .unwrap();
    }
    let names = previous_managers.map(|(name, _)| name);
    let get_fields = |pointer: &str| {
        names.map(|name| {
            fixture
                .get_object(&format!("configmaps/{name}"))
                .pointer(pointer)
                .cloned()
                .unwrap()
        })
    };
    let uids = get_fields("/metadata/uid");

    let app = fixture.deploy_manifests("app", &names.map(build_full_config_map));
    assert_eq!(
        get_fields("/data"),
        names.map(|_| json!({"value": "x", "later": "x"}))
    );
    fixture
        .write_manifests("app", &names.map(|name| build_config_map(name, "x")))
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(get_fields("/data"), names.map(|_| json!({"value": "x"})));
    assert_eq!(get_fields("/metadata/uid"), uids);
}

#[test]
fn resource_is_not_adopted_until_argo_cd_application_is_deleted() {
    let fixture = GitOpsFixture::new("beside-argo");
    apply_manifest(&build_crd("argoproj.io", "Application", "v1alpha1"));
    run_command(&[
        "kubectl",
        "wait",
        "crd/applications.argoproj.io",
        "--for=condition=Established",
    ]);
    let argo_application_name = fixture.prefix_name("theirs");
    apply_manifest(
        &build_object(
            "argoproj.io/v1alpha1",
            "Application",
            &argo_application_name,
            json!({}),
        )
        .with_namespace("argocd"),
    );
    let tracking_id = format!("{argo_application_name}:/ConfigMap:{}/shared", fixture.name);
    apply_manifest(
        &build_config_map("shared", "argo")
            .with_namespace(&fixture.name)
            .with_argo_annotation("tracking-id", &tracking_id),
    );
    let uid = fixture.get_uid("configmaps/shared");

    let hook = build_config_map("hook", "x").with_argo_annotation("hook", "PreSync");
    fixture
        .write_manifests(
            "app",
            &[
                build_config_map("shared", "ours"),
                build_config_map("own", "x"),
                hook,
            ],
        )
        .commit();
    let app = fixture.create_application("app", json!({}));
    app.wait_for_condition("SharedResourceWarning", &["shared", &argo_application_name]);
    fixture.wait_for_config_map_value("own", "x");
    assert_eq!(fixture.get_config_map_value("shared"), "argo");
    assert_eq!(fixture.get_config_map_value("hook"), "");

    run_command(&[
        "kubectl",
        "-n",
        "argocd",
        "delete",
        "applications.argoproj.io",
        &argo_application_name,
    ]);
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("shared"), "ours");
    assert_eq!(fixture.get_uid("configmaps/shared"), uid);
    assert_eq!(fixture.get_config_map_value("hook"), "x");
}

#[test]
fn duplicate_resource_warns_and_removing_duplicate_deletes_nothing() {
    let fixture = GitOpsFixture::new("twice");
    fixture.repo.write_file(
        "app/z.yaml",
        build_config_map("twice", "last").with_namespace(&fixture.name),
    );
    let app = fixture.deploy_manifests("app", &[build_config_map("twice", "first")]);
    app.wait_for_condition("RepeatedResourceWarning", &["twice"]);
    app.wait_for_event("RepeatedResourceWarning");
    let uid = fixture.get_uid("configmaps/twice");
    assert_eq!(fixture.get_config_map_value("twice"), "last");

    fixture.repo.remove_path("app/z.yaml").commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("twice"), "first");
    assert_eq!(fixture.get_uid("configmaps/twice"), uid);
    assert_eq!(app.get_condition_message("RepeatedResourceWarning"), None);
}

#[test]
fn ownership_conflict_is_reported_and_resolved_by_priority() {
    let fixture = GitOpsFixture::new("conflict");
    for name in ["equal", "stopping", "higher"] {
        fixture.write_manifests(
            name,
            &[
                build_config_map("shared", name),
                build_config_map(name, "x"),
            ],
        );
    }
    let first = fixture.deploy_manifests("first", &[build_config_map("shared", "first")]);
    let uid = fixture.get_uid("configmaps/shared");
    let equal = fixture.create_application("equal", json!({}));
    let stopping = fixture.create_application("stopping", json!({"stopOnConflict": true}));
    for rejected in [&equal, &stopping] {
        rejected.wait_for_condition("SharedResourceWarning", &["shared", &first.name]);
    }
    fixture.wait_for_config_map_value("equal", "x");
    stopping.refresh();
    assert_eq!(fixture.get_config_map_value("shared"), "first");
    assert_eq!(fixture.get_config_map_value("stopping"), "");

    let higher = fixture
        .create_application("higher", json!({"priority": 1}))
        .wait_until_ready();
    first.wait_for_condition("SharedResourceWarning", &["shared", &higher.name]);
    first.delete().wait_until_deleted();
    equal.refresh();
    assert_eq!(fixture.get_config_map_value("shared"), "higher");
    assert_eq!(fixture.get_uid("configmaps/shared"), uid);
    let writes = fixture
        .list_api_writes()
        .into_iter()
        .filter(|write| write.contains("/configmaps/shared"));
    assert_eq!(writes.count(), 2, "each owner writes the ConfigMap once");
}

#[test]
fn adoption_keeps_server_defaults_and_diff_shows_removed_fields() {
    let fixture = GitOpsFixture::new("takeover-defaults");
    let build_web = |image: &str, env: &[&str]| {
        let mut web = build_deployment("web", 0);
        let env = Vec::from_iter(env.iter().map(|name| json!({"name": name, "value": "x"})));
        web["spec"]["template"]["spec"]["containers"] =
            json!([{"name": "main", "image": image, "env": env}]);
        web
    };
    for image in ["web:latest", "web:1"] {
        let manifest = build_web(image, &["KEPT", "STALE"]).to_string();
        try_run_command(
            &["kubectl", "-n", &fixture.name, "apply", "-f", "-"],
            &manifest,
        )
        .unwrap();
    }
    let get_pod_template = || fixture.get_object("deployments/web")["spec"]["template"].take();
    let before = get_pod_template();
    assert_eq!(before["spec"]["containers"][0]["imagePullPolicy"], "Always");

    fixture
        .write_manifests("app", &[build_web("web:1", &["KEPT"])])
        .commit();
    let app = fixture.create_application("app", json!({"compareOnly": true}));
    app.wait_for_status_field("/sync/status", "OutOfSync");
    let diff = fixture
        .run_keymount(&["diff", &app.name])
        .assert_exit_code(1);
    assert!(diff.contains("STALE"), "{diff}");
    assert!(!diff.contains("IfNotPresent"), "{diff}");

    let hook = build_config_map("hook", "x").with_argo_annotation("hook", "PreSync");
    fixture
        .write_manifests("app", &[build_web("web:1", &["KEPT", "STALE"]), hook])
        .commit();
    app.refresh()
        .wait_for_status_field("/sync/status", "Synced");
    app.patch_spec(json!({"compareOnly": false, "syncPolicy": {"automated": {"enabled": false}}}));
    app.refresh()
        .wait_for_status_field("/sync/status", "OutOfSync");
    assert_contains_all(
        &get_string(&app.get_resource_status("web")["message"]),
        &["not yet adopted"],
    );
    app.patch_spec(json!({"syncPolicy": {"automated": {"enabled": true}}}))
        .refresh_and_wait_until_ready();
    assert_eq!(get_pod_template(), before);
    assert_eq!(app.get_resource_status("web")["owned"].take(), true);
    assert_eq!(
        fixture.list_config_maps(),
        NO_NAMES,
        "an adoption that changes nothing runs no hook"
    );
}
