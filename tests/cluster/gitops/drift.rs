//! Self-heal, and differences that do not count as drift.

use super::*;

/// Refreshes `app` twice, and asserts that it stays Synced with no write to its resources.
#[track_caller]
fn assert_no_resource_writes(fixture: &GitOpsFixture, app: &ApplicationHandle) {
    app.refresh().wait_for_condition("Synced", &[]);
    let before = fixture.list_api_writes().len();
    app.refresh().refresh();
    let mut writes = fixture.list_api_writes().split_off(before);
    writes.retain(|write| !write.contains("/applications/"));
    assert_eq!(writes, [""; 0]);
    assert_eq!(get_string(&app.get_status()["sync"]["status"]), "Synced");
}

#[test]
fn self_heal_reverts_edit_deletion_and_label_removal_without_git_fetch() {
    let fixture = GitOpsFixture::new("heal");
    let app = fixture.deploy_manifests(
        "app",
        &[
            build_config_map("settings", "git"),
            build_deployment("web", 0),
        ],
    );
    let fetch_count = fixture.repo.count_fetches();
    fixture.patch_object(
        "configmaps/settings",
        json!({"data": {"value": "edited", "extra": "theirs"}}),
    );
    fixture.wait_for_config_map_value("settings", "git");
    assert_eq!(
        fixture.get_object("configmaps/settings")["data"]["extra"],
        "theirs"
    );
    app.wait_for_event("Healed");

    fixture.patch_object(
        "configmaps/settings",
        json!({"metadata": {"labels": null}, "data": null}),
    );
    fixture.wait_for_config_map_value("settings", "git");
    fixture.delete_object("configmaps/settings");
    fixture.wait_for_config_map_value("settings", "git");
    fixture.run_kubectl(&["scale", "deployment/web", "--replicas=1"]);
    wait_until("self-heal restores the replica count", || {
        fixture.get_object("deployments/web")["spec"]["replicas"] == 0
    });
    assert_eq!(fixture.repo.count_fetches(), fetch_count);
}

#[test]
fn defaults_quantities_and_empty_fields_are_not_drift() {
    let fixture = GitOpsFixture::new("defaults");
    let mut web = build_deployment("web", 0);
    web["metadata"]["creationTimestamp"] = Value::Null;
    web["status"] = json!({});
    web["spec"]["template"]["spec"]["hostNetwork"] = false.into();
    web["spec"]["template"]["spec"]["containers"][0] = json!({
        "name": "main",
        "image": "lab.test/busybox:1",
        "args": [],
        "env": [{"name": "EMPTY", "value": ""}],
        "ports": [{"containerPort": 80}],
        "securityContext": null,
        "resources": {"requests": {"cpu": 0.5, "memory": "1024Mi"}, "limits": {"cpu": "1000m"}},
    });
    let mut db = build_workload("StatefulSet", "db");
    db["spec"]["replicas"] = 0.into();
    db["spec"]["volumeClaimTemplates"] =
        json!([{"metadata": {"name": "data"}, "spec": build_pvc("data")["spec"]}]);
    let service = build_object(
        "v1",
        "Service",
        "web",
        json!({"spec": {"clusterIP": "", "ports": [{"port": 80}]}}),
    );
    let aggregated = build_cluster_role(&fixture.name).with_patch(json!({
        "rules": [],
        "aggregationRule": {
            "clusterRoleSelectors": [{
                "matchLabels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"},
            }],
        },
    }));
    let app = fixture.deploy_manifests(
        "app",
        &[
            web,
            db,
            service,
            aggregated,
            build_secret("plain", json!({"key": "value"})),
        ],
    );
    assert_no_resource_writes(&fixture, &app);
    assert_eq!(
        fixture.get_object("deployments/web")["metadata"]["generation"],
        1
    );
}

#[test]
fn autoscaled_replicas_are_preserved_by_self_heal_and_sync() {
    let fixture = GitOpsFixture::new("autoscaled");
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let spec = json!({"spec": {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 3}});
    let scaler = build_object("autoscaling/v2", "HorizontalPodAutoscaler", "web", spec);
    let build_web = |seconds: u32| {
        let unschedulable = json!({"spec": {"nodeSelector": {"node": "none"}}});
        build_deployment("web", 1)
            .with_patch(json!({"spec": {"minReadySeconds": seconds, "template": unschedulable}}))
    };
    fixture
        .write_manifests("app", &[build_web(1), scaler.clone()])
        .commit();
    let app = fixture.create_application("app", json!({}));
    let get_spec = || fixture.get_object("deployments/web")["spec"].clone();
    wait_until("the autoscaler scales the Deployment up", || {
        get_spec()["replicas"] == 2
    });
    assert_no_resource_writes(&fixture, &app);

    fixture
        .write_manifests("app", &[build_web(2), scaler])
        .commit();
    app.refresh();
    wait_until("the commit is applied", || {
        get_spec()["minReadySeconds"] == 2
    });
    assert_eq!(get_spec()["replicas"], 2);
    assert_eq!(
        fixture.get_object("deployments/web")["metadata"]["generation"],
        3
    );
}

#[test]
fn rollout_restart_annotation_is_not_drift() {
    let fixture = GitOpsFixture::new("restarted");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "one"),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let pod = fixture.build_pod("web", "app");
    let template = json!({
        "metadata": {"annotations": {"keymount.dev/on-change": "restart"}},
        "spec": pod["spec"],
    });
    let app = fixture.deploy_manifests(
        "app",
        &[build_deployment("web", 1).with_patch(json!({"spec": {"template": template}}))],
    );
    fixture.write_secret_entry("value", "two");
    fixture.wait_for_replicas("web", 1, |pod| {
        pod["metadata"]["annotations"]["keymount.dev/restarted-at"].is_string()
    });
    assert_no_resource_writes(&fixture, &app);
    assert_eq!(
        fixture.get_object("deployments/web")["metadata"]["generation"],
        2
    );
}

#[test]
fn random_chart_value_is_stable_across_refreshes_self_heal_and_commits() {
    let fixture = GitOpsFixture::new("random");
    fixture
        .write_chart(
            "app",
            "1.0.0",
            &build_config_map_template("random", "randAlphaNum 16"),
        )
        .commit();
    let app = fixture
        .create_application("app", json!({}))
        .wait_until_ready();
    let first = fixture.get_config_map_value("random");
    fixture.set_config_map_value("random", "edited");
    fixture.wait_for_config_map_value("random", &first);
    fixture
        .repo
        .write_file("elsewhere/README.md", "Unrelated.")
        .commit();
    assert_no_resource_writes(&fixture, &app);
    assert_eq!(fixture.get_config_map_value("random"), first);
}

#[test]
fn ignored_fields_are_applied_once_and_keep_live_values() {
    let fixture = GitOpsFixture::new("ignored");
    let build_objects = |value: &str| {
        let data = json!({"data": {"pointer": "git", "managed": "git"}});
        [
            build_config_map("settings", value).with_patch(data),
            build_deployment("web", 0),
        ]
    };
    fixture
        .write_manifests("app", &build_objects("one"))
        .commit();
    let image = r#".spec.template.spec.containers[] | select(.name == "main") | .image"#;
    let rules = json!([
        {"kind": "ConfigMap", "name": "settings", "jsonPointers": ["/data/pointer"]},
        {"group": "apps", "kind": "Deployment", "jqPathExpressions": [image]},
        {"group": "*", "kind": "*", "managedFieldsManagers": ["injector"]},
    ]);
    let app = fixture
        .create_application("app", json!({"ignoreDifferences": rules}))
        .wait_until_ready();
    assert_eq!(
        fixture.get_object("configmaps/settings")["data"]["pointer"],
        "git"
    );

    fixture.patch_object("configmaps/settings", json!({"data": {"pointer": "live"}}));
    fixture.patch_object(
        "configmaps/settings?fieldManager=injector",
        json!({"data": {"managed": "live"}}),
    );
    fixture.run_kubectl(&["set", "image", "deployment/web", "main=live"]);
    assert_no_resource_writes(&fixture, &app);
    fixture
        .write_manifests("app", &build_objects("two"))
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(
        fixture.get_object("configmaps/settings")["data"],
        json!({"value": "two", "pointer": "live", "managed": "live"})
    );
    assert_eq!(
        fixture.get_object("deployments/web")["spec"]["template"]["spec"]["containers"][0]["image"],
        "live"
    );
}

#[test]
fn new_api_kind_changes_only_capability_dependent_output() {
    let fixture = GitOpsFixture::new("new-kind");
    let group = format!("{}.test", fixture.name);
    let hook = build_config_map("hook-NAME", "x")
        .with_argo_annotation("hook", "PreSync")
        .to_string();
    let templates = [
        build_config_map_template("time", "now | unixEpoch"),
        build_config_map_template(
            "served",
            &format!(".Capabilities.APIVersions.Has \"{group}/v1\""),
        ),
        hook.replace("NAME", "{{ randAlpha 8 | lower }}"),
    ];
    fixture
        .write_chart("app", "1.0.0", &templates.join("\n---\n"))
        .commit();
    let app = fixture
        .create_application("app", json!({}))
        .wait_until_ready();
    let names = fixture.list_config_maps();
    let time = fixture.get_config_map_value("time");
    wait_until("the time has changed", || {
        run_command(&["date", "+%s"]).trim() != time
    });

    apply_manifest(&build_crd(&group, "Widget", "v1"));
    run_command(&[
        "kubectl",
        "wait",
        &format!("crd/widgets.{group}"),
        "--for=condition=Established",
    ]);
    // The first render of a chart refreshes the discovery cache.
    fixture.write_chart("other", "1.0.0", "").commit();
    fixture
        .create_application("other", json!({}))
        .wait_until_ready();
    app.refresh();
    fixture.wait_for_config_map_value("served", "true");
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.list_config_maps(), names);
    assert_eq!(fixture.get_config_map_value("time"), time);
}
