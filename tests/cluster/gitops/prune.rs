//! Prune and cascading deletion. They delete only resources that keymount applied and still owns,
//! and that a complete render no longer contains.

use super::*;

fn build_config_map_with_sync_options(name: &str, options: &str) -> Value {
    build_config_map(name, "x").with_argo_annotation("sync-options", options)
}

/// Returns whether the object at the API `path` exists and is not terminating.
fn is_live(path: &str) -> bool {
    let object = call_api("GET", path, Value::Null);
    !object.is_null() && object["metadata"]["deletionTimestamp"].is_null()
}

#[test]
fn prune_skips_opted_out_replaced_and_copied_resources() {
    let fixture = GitOpsFixture::new("prune");
    let objects = [
        build_config_map("kept", "x"),
        build_config_map("pruned", "x"),
        build_config_map("replaced", "x"),
        build_config_map_with_sync_options("spared", "Prune=false"),
    ];
    fixture.write_manifests("app", &objects).commit();
    let app = fixture
        .create_application(
            "app",
            json!({"syncPolicy": {"automated": {"selfHeal": false}}}),
        )
        .wait_until_ready();

    // These are copies with keymount's label and annotation, as a backup tool or an operator would
    // create.
    let tracking_metadata = fixture.get_object("configmaps/replaced")["metadata"].take();
    fixture.delete_object("configmaps/replaced");
    for name in ["replaced", "copy"] {
        let tracking_metadata = json!({
            "metadata": {
                "labels": tracking_metadata["labels"],
                "annotations": tracking_metadata["annotations"],
            },
        });
        fixture.create_object(
            "configmaps",
            build_config_map(name, "theirs").with_patch(tracking_metadata),
        );
    }
    fixture.write_manifests("app", &objects[..1]).commit();
    app.refresh();
    fixture.wait_until_deleted("configmaps/pruned");
    app.refresh()
        .wait_for_status_field("/sync/status", "OutOfSync");
    assert_eq!(
        fixture.list_config_maps(),
        ["copy", "kept", "replaced", "spared"]
    );
    assert_eq!(
        fixture
            .run_keymount(&["diff", &app.name])
            .assert_exit_code(0),
        ""
    );
    assert_contains_all(
        &app.run_sync(&["--prune"]).output,
        &["spared", "kept by Prune=false"],
    );
}

#[test]
fn application_deletion_cascades_only_with_finalizer() {
    let fixture = GitOpsFixture::new("cascade");
    let finalizers = [
        ("none", json!([])),
        ("ours", json!(["keymount.dev/cascade"])),
        ("argo", json!(["resources-finalizer.argocd.argoproj.io"])),
        (
            "background",
            json!(["resources-finalizer.argocd.argoproj.io/background"]),
        ),
    ];
    for (name, _) in &finalizers {
        fixture.write_manifests(
            name,
            &[
                build_config_map(name, "x"),
                build_config_map_with_sync_options(&format!("{name}-kept"), "Delete=false"),
            ],
        );
    }
    fixture.repo.commit();
    for (name, finalizers) in finalizers {
        let manifest = fixture
            .build_application(name, json!({}))
            .with_patch(json!({"metadata": {"finalizers": finalizers}}));
        ApplicationHandle::create(manifest)
            .wait_until_ready()
            .delete()
            .wait_until_deleted();
    }
    wait_until("only the retained ConfigMaps remain", || {
        fixture.list_config_maps()
            == [
                "argo-kept",
                "background-kept",
                "none",
                "none-kept",
                "ours-kept",
            ]
    });
}

#[test]
fn empty_render_requires_confirmation_unless_allow_empty() {
    let fixture = GitOpsFixture::new("empty");
    let protected = fixture.deploy_manifests("careful", &[build_config_map("careful", "x")]);
    let allowed = fixture.deploy_manifests("allowed", &[build_config_map("allowed", "x")]);
    allowed.patch_spec(json!({"syncPolicy": {"automated": {"allowEmpty": true}}}));
    fixture.write_manifests("careful", &[]);
    fixture.write_manifests("allowed", &[]).commit();
    allowed.refresh();
    fixture.wait_until_deleted("configmaps/allowed");
    protected
        .refresh()
        .wait_for_condition("ConfirmationRequired", &["keymount sync", "--confirm"]);
    protected.run_sync(&["--prune"]).assert_exit_code(1);
    assert_eq!(fixture.get_config_map_value("careful"), "x");
    protected.confirm_deletions();
    fixture.wait_until_deleted("configmaps/careful");
}

#[test]
fn prune_of_protected_resources_requires_confirmation() {
    let fixture = GitOpsFixture::new("confirm");
    let group = format!("{}.test", fixture.name);
    let shared = fixture.prefix_name("shared");
    let exclusive = fixture.prefix_name("own");
    let spec = json!({
        "capacity": {"storage": "1Mi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": "/nowhere"},
    });
    let app = fixture.deploy_manifests(
        "app",
        &[
            build_config_map("kept", "x"),
            build_config_map("plain", "x"),
            build_config_map("database", "x"),
            build_config_map_with_sync_options("careful", "Prune=confirm"),
            build_pvc("data"),
            build_object(
                "v1",
                "PersistentVolume",
                &fixture.name,
                json!({"spec": spec}),
            ),
            build_crd(&group, "Widget", "v1"),
            build_namespace(&shared),
            build_namespace(&exclusive),
            build_config_map("inside", "x").with_namespace(&exclusive),
        ],
    );
    apply_manifest(&build_config_map("theirs", "x").with_namespace(&shared));
    let owner = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "name": "database",
        "uid": fixture.get_uid("configmaps/database"),
    });
    fixture.apply_manifest(
        build_pvc("owned").with_patch(json!({"metadata": {"ownerReferences": [owner]}})),
    );
    let protected_paths = [
        fixture.get_api_path("configmaps/database"),
        fixture.get_api_path("configmaps/careful"),
        fixture.get_api_path("persistentvolumeclaims/data"),
        format!("/api/v1/persistentvolumes/{}", fixture.name),
        format!("{CRD_API_PATH}/widgets.{group}"),
        format!("/api/v1/namespaces/{shared}"),
    ];

    fixture
        .write_manifests("app", &[build_config_map("kept", "x")])
        .commit();
    app.refresh()
        .wait_for_condition("ConfirmationRequired", &["--confirm"]);
    fixture.wait_until_deleted("configmaps/plain");
    wait_until("the Namespace without foreign objects is deleted", || {
        !is_live(&format!("/api/v1/namespaces/{exclusive}"))
    });
    app.refresh();
    assert_eq!(
        protected_paths
            .iter()
            .filter(|path| !is_live(path))
            .collect::<Vec<_>>(),
        NO_NAMES
    );
    assert_eq!(app.get_resource_status("data")["needsConfirmation"], true);

    app.confirm_deletions();
    assert_eq!(
        protected_paths
            .iter()
            .filter(|path| is_live(path))
            .collect::<Vec<_>>(),
        NO_NAMES
    );
    assert_eq!(app.get_condition_message("ConfirmationRequired"), None);
}

#[test]
fn confirmation_excludes_later_deletions_and_cascade_requires_its_own() {
    let fixture = GitOpsFixture::new("confirm-once");
    let app = fixture.deploy_manifests(
        "app",
        &[
            build_config_map("plain", "x"),
            build_pvc("first"),
            build_pvc("second"),
            build_pvc("third"),
        ],
    );
    let get_live_pvcs = || {
        ["first", "second", "third"]
            .map(|name| is_live(&fixture.get_api_path(&format!("persistentvolumeclaims/{name}"))))
    };
    fixture
        .write_manifests(
            "app",
            &[
                build_config_map("plain", "x"),
                build_pvc("second"),
                build_pvc("third"),
            ],
        )
        .commit();
    app.refresh()
        .wait_for_condition("ConfirmationRequired", &["first"]);
    app.confirm_deletions();
    fixture
        .write_manifests("app", &[build_config_map("plain", "x"), build_pvc("third")])
        .commit();
    app.refresh()
        .wait_for_condition("ConfirmationRequired", &["second"]);
    assert_eq!(get_live_pvcs(), [false, true, true]);

    app.delete()
        .wait_for_condition("ConfirmationRequired", &["third"]);
    fixture.wait_until_deleted("configmaps/plain");
    assert_eq!(get_live_pvcs(), [false, true, true]);
    app.confirm_deletions();
    app.wait_until_deleted();
    assert_eq!(get_live_pvcs(), [false; 3]);
}
