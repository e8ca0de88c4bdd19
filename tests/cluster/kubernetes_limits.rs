//! Limits and admission rules of Kubernetes itself.

use keymount_harness::*;

/// Each class needs a watch, and the API server allows 100 streams per connection.
#[test]
fn node_watches_more_classes_than_http2_stream_limit() {
    let fixture = TestFixture::new("classes");
    let objects = fixture.write_secret_entry("value", "x");
    let names = Vec::from_iter((0..105).map(|index| format!("c{index}")));
    for name in &names {
        fixture.apply_class(name, &objects);
    }
    let pod = fixture.create_pod_with("many", "", |pod| {
        let build_volume = |name| {
            json!({
                "name": name,
                "csi": {
                    "driver": DRIVER_NAME,
                    "readOnly": true,
                    "volumeAttributes": {"secretProviderClass": name},
                },
            })
        };
        let build_mount = |name| json!({"name": name, "mountPath": format!("/secrets/{name}")});
        pod["spec"]["volumes"] = names.iter().map(build_volume).collect();
        pod["spec"]["containers"][0]["volumeMounts"] = names.iter().map(build_mount).collect();
    });
    assert_eq!(
        pod.wait_until_running().exec_shell("cat /secrets/*/value"),
        "x".repeat(names.len())
    );
    wait_until("each volume has a status", || {
        get_array(&fixture.get_object("secretproviderclasspodstatuses")["items"]).len()
            == names.len()
    });
}

/// On OpenShift, changing an object's owner references requires permission to delete it.
#[test]
fn controller_role_can_update_secret_owner_references() {
    let fixture = TestFixture::new("owners");
    let run_kubectl = |arguments: &str, input: &str| {
        try_run_command(
            &Vec::from_iter(
                ["kubectl", "-n", &fixture.name]
                    .into_iter()
                    .chain(arguments.split(' ')),
            ),
            input,
        )
    };
    run_kubectl(
        "create rolebinding plain --clusterrole keymount-controller --user plain",
        "",
    )
    .unwrap();
    run_kubectl("create secret generic app", "").unwrap();
    let mut secret = fixture.get_object("secrets/app");
    secret["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "name": "app",
        "uid": fixture.get_uid("serviceaccounts/app"),
    }]);
    wait_until("the role is bound", || {
        run_kubectl("auth can-i update secrets --as plain", "").is_ok()
    });
    run_kubectl("replace --as plain -f -", &secret.to_string()).unwrap();
}
