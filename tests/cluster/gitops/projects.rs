//! An AppProject limits its Applications, and all their descendants.

use super::*;

/// Builds a project that permits only the fixture's repository and namespace. `spec` is merged in.
fn build_restricted_project(fixture: &GitOpsFixture, spec: Value) -> Value {
    let defaults = json!({
        "sourceRepos": [format!("{}/*", fixture.repo.owner.get_url())],
        "destinations": [{"server": IN_CLUSTER_SERVER, "namespace": fixture.name}],
    });
    build_project(&fixture.name, defaults.with_patch(spec))
}

fn has_cluster_role(name: &str) -> bool {
    !call_api(
        "GET",
        &format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/{name}"),
        Value::Null,
    )
    .is_null()
}

#[test]
fn project_restricts_repositories_destinations_and_kinds() {
    let fixture = GitOpsFixture::new("project");
    let blacklist = json!({"namespaceResourceBlacklist": [{"group": "", "kind": "Secret"}]});
    fixture
        .write_manifests("app", &[build_config_map("allowed", "one")])
        .commit();
    let app = fixture.create_application("app", json!({"project": fixture.name}));
    app.wait_for_condition("InvalidSpecError", &[&fixture.name]);
    apply_manifest(&build_restricted_project(&fixture, blacklist.clone()));
    let app = app.wait_until_ready();

    let other = GitRepository::new_public();
    other
        .write_file("source/map.yaml", build_config_map("foreign", "x"))
        .commit();
    fixture
        .create_application(
            "source",
            json!({"project": fixture.name, "source": {"repoURL": other.get_url()}}),
        )
        .wait_for_condition("InvalidSpecError", &["sourceRepos"]);
    let other_destination = json!({
        "project": fixture.name,
        "source": {"path": "app"},
        "destination": {"namespace": "kube-public"},
    });
    fixture
        .create_application("destination", other_destination)
        .wait_for_condition("InvalidSpecError", &["kube-public"]);
    assert_eq!(other.count_fetches(), 0);

    for (forbidden, expected) in [
        (
            build_config_map("stray", "x").with_namespace("kube-public"),
            "kube-public",
        ),
        (build_secret("key", json!({})), "Secret"),
        (build_cluster_role(&fixture.name), "ClusterRole"),
    ] {
        fixture
            .write_manifests("app", &[build_config_map("allowed", "two"), forbidden])
            .commit();
        app.refresh()
            .wait_for_condition("ComparisonError", &[expected, &fixture.name]);
        assert_eq!(fixture.get_config_map_value("allowed"), "one");
    }
    let roles = json!({"clusterResourceWhitelist": [{"group": "rbac.*", "kind": "ClusterRole"}]});
    apply_manifest(&build_restricted_project(
        &fixture,
        blacklist.with_patch(roles),
    ));
    fixture.wait_for_config_map_value("allowed", "two");
    wait_until("the role exists", || has_cluster_role(&fixture.name));
}

#[test]
fn unsupported_project_restriction_rejects_its_applications() {
    let fixture = GitOpsFixture::new("windows");
    apply_manifest(&build_restricted_project(
        &fixture,
        json!({"syncWindows": [{"kind": "deny", "schedule": "* * * * *", "duration": "1h"}]}),
    ));
    fixture
        .write_manifests("app", &[build_config_map("never", "x")])
        .commit();
    fixture
        .create_application("app", json!({"project": fixture.name}))
        .wait_for_condition("InvalidSpecError", &["syncWindows"]);
    assert_eq!(fixture.list_config_maps(), NO_NAMES);
}

#[test]
fn child_cannot_escalate_permissions_through_another_project() {
    let fixture = GitOpsFixture::new("bounds");
    let destinations = json!([
        {"server": IN_CLUSTER_SERVER, "namespace": fixture.name},
        {"server": IN_CLUSTER_SERVER, "namespace": SYSTEM_NAMESPACE},
    ]);
    apply_manifest(&build_restricted_project(
        &fixture,
        json!({"destinations": destinations}),
    ));
    let unrestricted_spec = json!({
        "sourceRepos": ["*"],
        "destinations": [{"server": "*", "namespace": "*"}],
        "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
    });
    let unrestricted_project = fixture.prefix_name("wide");
    let build_child = |name, project: &str| {
        fixture.build_application(
            name,
            json!({"project": project, "source": {"path": "role"}}),
        )
    };
    let empty_bounds = json!({"metadata": {"annotations": {"keymount.dev/bounds": "{}"}}});
    fixture.write_manifests("role", &[build_cluster_role(&fixture.name)]);
    fixture.write_manifests("modest", &[build_config_map("modest", "x")]);
    let objects = [
        build_project(&unrestricted_project, unrestricted_spec.clone()),
        build_child("default", "default"),
        build_child("own", &unrestricted_project),
        build_child("unmarked", "default").with_patch(empty_bounds),
        fixture.build_application("modest", json!({"project": unrestricted_project})),
    ];
    fixture.write_manifests("root", &objects).commit();
    let root = fixture.create_application("root", json!({"project": fixture.name}));
    for name in ["default", "own", "unmarked"] {
        fixture
            .get_application(name)
            .wait_for_rejection(&["ClusterRole"]);
    }
    fixture.wait_for_config_map_value("modest", "x");

    for name in [fixture.name.as_str(), "default"] {
        fixture
            .write_manifests("root", &[build_project(name, unrestricted_spec.clone())])
            .commit();
        wait_until("the project is rejected", || {
            root.refresh();
            ["ComparisonError", "SyncError"]
                .iter()
                .filter_map(|kind| root.get_condition_message(kind))
                .any(|message| message.contains("AppProject") && message.contains(name))
        });
    }
    root.delete_without_cascade();
    fixture
        .get_application("default")
        .refresh()
        .wait_for_rejection(&["ClusterRole"]);
    assert!(!has_cluster_role(&fixture.name));
}
