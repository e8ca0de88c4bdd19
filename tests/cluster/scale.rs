//! Checks that keymount's cost does not grow with pods that do not use it. The large-cluster
//! benchmark measures that cost.

use futures::future::try_join_all;

use keymount_harness::kubelet::CsiCall;
use keymount_harness::manifests::*;
use keymount_harness::*;

#[test]
fn pods_config_maps_and_secrets_are_listed_only_with_selectors() {
    let fixture = TestFixture::new("narrow");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("key", "value"),
        crate::secret_sync::build_secret_objects_spec(&["key"]),
    );
    fixture.create_pod("app", "app").wait_until_running();
    let requests = chart::list_api_requests();
    let is_list_or_watch = |request: &&Value| {
        matches!(request["verb"].as_str(), Some("list" | "watch"))
            && matches!(
                request["objectRef"]["resource"].as_str(),
                Some("pods" | "configmaps" | "secrets")
            )
    };
    // Pruning a Namespace lists its objects. Only the prune test's fixture `confirm` does that.
    let is_in_scope = |request: &&Value| {
        let namespace = get_string(&request["objectRef"]["namespace"]);
        !namespace.starts_with("confirm-")
    };
    let urls = Vec::from_iter(
        requests
            .iter()
            .filter(is_list_or_watch)
            .filter(is_in_scope)
            .map(|request| get_string(&request["requestURI"])),
    );
    assert!(!urls.is_empty());
    for url in &urls {
        assert_contains_all(url, &["Selector="]);
    }
}

#[test]
fn workload_listing_keeps_one_replica_and_referenced_config_maps() {
    let fixture = TestFixture::new("survey");
    let apply_workload = |name: &str, annotations: Value| {
        let template = json!({
            "metadata": {"annotations": annotations},
            "spec": {"serviceAccountName": "app", "schedulerName": "none"},
        });
        let mut workload =
            build_deployment(name, 4).with_patch(json!({"spec": {"template": template}}));
        workload["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
            json!([{"configMapRef": {"name": name}}]);
        fixture.apply_manifest(join_documents(&[
            build_config_map(name, "vault:secret/a#b"),
            workload,
        ]));
    };
    apply_workload("user", json!({"keymount.dev/inject": "true"}));
    apply_workload("bystander", json!({}));
    wait_until("the pods exist", || {
        get_array(&fixture.get_object("pods")["items"]).len() == 8
    });

    let list = async {
        keymount_policy::requirements::list_cluster_manifests(
            &kube::Client::try_default().await?,
            Some(&fixture.name),
        )
        .await
    };
    let entries = RUNTIME.block_on(list).unwrap();
    let mut listed = Vec::from_iter(entries.iter().map(|entry| {
        format!(
            "{} {}",
            entry.kind(),
            entry.name().split('-').next().unwrap()
        )
    }));
    listed.sort();
    assert_eq!(
        listed,
        [
            "ConfigMap user",
            "Deployment bystander",
            "Deployment user",
            "Pod bystander",
            "Pod user"
        ]
    );
}

#[test]
fn concurrent_pods_all_become_owners_of_synced_secret() {
    let fixture = TestFixture::new_exclusive("together");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("key", "value"),
        crate::secret_sync::build_secret_objects_spec(&["key"]),
    );
    let calls = Vec::from_iter(
        (0..40).map(|index| CsiCall::new(&fixture, &format!("app-{index}"), "app", "app")),
    );
    fixture.with_pods_bound(|| {
        RUNTIME
            .block_on(try_join_all(calls.iter().map(CsiCall::publish)))
            .unwrap();
        assert_eq!(
            get_array(&fixture.get_object("secrets/app")["metadata"]["ownerReferences"]).len(),
            calls.len()
        );
        RUNTIME
            .block_on(try_join_all(calls.iter().map(CsiCall::unpublish)))
            .unwrap();
    });
}
