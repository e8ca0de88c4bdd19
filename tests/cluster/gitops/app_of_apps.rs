//! Applications that deploy other Applications.

use super::*;

fn convert_to_argo_application(manifest: Value) -> Value {
    let finalizers = json!({"finalizers": ["resources-finalizer.argocd.argoproj.io"]});
    manifest
        .with_patch(json!({"apiVersion": "argoproj.io/v1alpha1", "metadata": finalizers}))
        .with_namespace("argocd")
}

#[test]
fn children_render_from_directories_charts_and_overlays_and_revert_deletes_them() {
    let fixture = GitOpsFixture::new("tree");
    let root = fixture.deploy_manifests("root", &[build_config_map("root", "x")]);
    fixture.write_manifests(
        "root",
        &[
            fixture.build_application("chart", json!({})),
            build_config_map("root", "x"),
            build_config_map("last", "x").with_argo_annotation("sync-wave", "1"),
        ],
    );
    fixture.write_chart(
        "chart",
        "1.0.0",
        &join_documents(&[convert_to_argo_application(
            fixture.build_application("overlay", json!({"project": "default"})),
        )]),
    );
    fixture
        .write_manifests("overlay", &[fixture.build_application("leaf", json!({}))])
        .write_file("overlay/kustomization.yaml", "resources: [objects.yaml]");
    let added_commit = fixture
        .write_manifests(
            "leaf",
            &[build_config_map("leaf", "x"), build_pending_service("gate")],
        )
        .commit();
    root.refresh();
    fixture.wait_for_config_map_value("leaf", "x");
    root.refresh();
    assert!(
        root.get_condition_message("Healthy").is_none(),
        "a wave waits for descendants"
    );
    assert!(
        fixture.get_config_map_value("last").is_empty(),
        "a wave waits for descendants"
    );
    fixture.mark_service_healthy("gate");
    let root = root.wait_until_ready();
    assert_eq!(fixture.get_config_map_value("last"), "x");

    fixture.patch_object(
        "services/gate/status",
        json!({"status": {"loadBalancer": {"ingress": null}}}),
    );
    root.wait_for_status_field("/health/status", "Progressing");

    fixture.repo.revert_commit(&added_commit);
    root.refresh_and_wait_until_ready();
    for app in [
        fixture.get_application("chart"),
        ApplicationHandle {
            namespace: "argocd".into(),
            name: fixture.prefix_name("overlay"),
        },
        fixture.get_application("leaf"),
    ] {
        app.wait_until_deleted();
    }
    wait_until("only the root's ConfigMap remains", || {
        fixture.list_config_maps() == ["root"] && !fixture.has_object("services/gate")
    });
}

#[test]
fn pinned_parent_pins_and_promotes_descendants_from_same_repository() {
    let fixture = GitOpsFixture::new("pin");
    let other = GitRepository::new_public();
    other
        .write_file("foreign/map.yaml", build_config_map("foreign", "x"))
        .commit();
    fixture.write_manifests(
        "root",
        &[
            fixture.build_application("middle", json!({})),
            fixture.build_application("foreign", json!({"source": {"repoURL": other.get_url()}})),
        ],
    );
    fixture.write_manifests("middle", &[fixture.build_application("leaf", json!({}))]);
    let commits = ["one", "two", "three"].map(|value| {
        fixture
            .write_manifests("leaf", &[build_config_map("leaf", value)])
            .commit()
    });

    let root = fixture
        .create_application(
            "root",
            json!({"pinChildren": true, "source": {"targetRevision": commits[0]}}),
        )
        .wait_until_ready();
    fixture
        .get_application("leaf")
        .refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("leaf"), "one");
    assert_eq!(fixture.get_config_map_value("foreign"), "x");
    fixture
        .repo
        .write_file("leaf.yaml", fixture.build_application("leaf", json!({})));
    let output = fixture
        .run_keymount(&["sync", "leaf.yaml"])
        .assert_exit_code(2);
    assert!(
        output.contains(&format!("app/{}", fixture.prefix_name("leaf"))),
        "{output}"
    );
    root.patch_spec(json!({"source": {"targetRevision": commits[1]}}));
    fixture.wait_for_config_map_value("leaf", "two");
    root.patch_spec(json!({"pinChildren": false}));
    fixture.wait_for_config_map_value("leaf", "three");
}

#[test]
fn argo_cd_migration_supports_compare_only_and_skip_children() {
    let fixture = GitOpsFixture::new("trial");
    fixture.apply_manifest(build_config_map("web", "live"));
    fixture.write_manifests("web", &[build_config_map("web", "git")]);
    fixture.write_manifests("argocd", &[build_config_map("argocd", "x")]);
    fixture
        .write_manifests(
            "root",
            &["web", "argocd"].map(|name| {
                convert_to_argo_application(fixture.build_application(name, json!({})))
            }),
        )
        .commit();
    let root = fixture.create_application(
        "root",
        json!({"compareOnly": true, "skipChildren": ["*-argocd"]}),
    );
    let [web, skipped] = ["web", "argocd"].map(|name| ApplicationHandle {
        namespace: "argocd".into(),
        name: fixture.prefix_name(name),
    });
    web.wait_for_status_field("/sync/status", "OutOfSync");
    web.refresh();
    assert_eq!(fixture.get_config_map_value("web"), "live");

    root.patch_spec(json!({"compareOnly": false}))
        .refresh_and_wait_until_ready();
    fixture.wait_for_config_map_value("web", "git");
    assert!(skipped.get_object().is_null());
    assert_eq!(fixture.list_config_maps(), ["web"]);
}

#[test]
fn self_managed_application_requires_confirmation_to_prune_itself() {
    let fixture = GitOpsFixture::new("itself");
    let root = fixture.deploy_manifests(
        "root",
        &[
            fixture.build_application("root", json!({})),
            build_config_map("kept", "x"),
        ],
    );
    fixture
        .write_manifests("root", &[build_config_map("kept", "x")])
        .commit();
    root.refresh()
        .wait_for_condition("ConfirmationRequired", &[&root.name]);
    assert!(root.get_object()["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(fixture.get_config_map_value("kept"), "x");
}

#[test]
fn child_restored_before_confirmation_keeps_its_pvc() {
    let fixture = GitOpsFixture::new("restore");
    fixture.write_manifests(
        "db",
        &[build_pvc("data"), build_config_map("settings", "x")],
    );
    let root = fixture.deploy_manifests(
        "root",
        &[
            fixture.build_application("db", json!({})),
            build_config_map("root", "x"),
        ],
    );
    let db = fixture.get_application("db");
    let uid = fixture.get_uid("persistentvolumeclaims/data");
    let removal_commit = fixture
        .write_manifests("root", &[build_config_map("root", "x")])
        .commit();
    root.refresh();
    db.wait_for_condition("ConfirmationRequired", &["data", "restore"]);

    fixture.repo.revert_commit(&removal_commit);
    root.refresh_and_wait_until_ready();
    fixture.wait_for_config_map_value("settings", "x");
    assert_eq!(
        db.wait_until_ready().get_resource_status("data")["uid"],
        uid
    );
}

#[test]
fn newly_skipped_resources_are_released_without_deletion() {
    let fixture = GitOpsFixture::new("skip-later");
    fixture.write_manifests("leaf", &[build_config_map("leaf", "x")]);
    let build_objects = |skipped| {
        [
            fixture.build_application("leaf", json!({})),
            build_config_map("root", "x"),
            skipped,
        ]
    };
    let root = fixture.deploy_manifests("root", &build_objects(build_config_map("skipped", "x")));
    fixture
        .write_manifests(
            "root",
            &build_objects(build_config_map("skipped", "x").with_argo_annotation("hook", "Skip")),
        )
        .commit();
    root.patch_spec(json!({"skipChildren": ["*-leaf"]}))
        .refresh_and_wait_until_ready();
    assert_eq!(get_array(&root.get_status()["resources"]).len(), 1);
    assert_eq!(fixture.list_config_maps(), ["leaf", "root", "skipped"]);
    assert!(
        fixture
            .get_application("leaf")
            .wait_until_ready()
            .get_object()["metadata"]["deletionTimestamp"]
            .is_null()
    );
}
