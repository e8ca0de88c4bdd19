//! Checks that a secret exists only in the pod's tmpfs.

use std::fs;

use keymount_harness::*;

#[test]
fn logs_events_metrics_status_and_disk_contain_no_secret_or_token() {
    let fixture = TestFixture::new("leaks");
    let canary = format!("canary{}", generate_random_hex());
    let entry = fixture.write_secret_entry("value", &canary);
    let source = fixture.write_kv_secret("value", json!({"value": canary}));
    let build_template_entry = |body: &str| {
        format!(
            "- objectName: t\n  template: '{{{{ with secret \"{source}\" }}}}{body}{{{{ end }}}}'"
        )
    };
    let failing = [
        ("encoding", entry.replace('}', ", encoding: hex}")),
        (
            "function",
            build_template_entry("{{ parseInt .Data.data.value }}"),
        ),
        (
            "computed",
            build_template_entry("{{ secret (print \"secret/\" .Data.data.value) }}"),
        ),
        (
            "echoed",
            build_template_entry(&format!(
                "{{{{ secret \"{}/issue/web\" \"common_name=a\" (print \"ttl=\" .Data.data.value) }}}}",
                fixture.enable_pki()
            )),
        ),
    ];
    let failing = failing.map(|(name, objects)| {
        fixture.apply_class(name, &objects);
        fixture.create_pod(name, name)
    });
    fixture.apply_class("app", &entry);
    let pod = fixture.create_pod("app", "app").wait_until_running();
    assert_eq!(pod.read_file("value"), canary);
    pod.wait_for_class_status("app");
    fixture.run_refresh("pod/app").unwrap();
    for pod in &failing {
        pod.wait_for_mount_error();
    }

    // The node's state records provide the tokens to search for.
    let state = format!("/var/lib/kubelet/plugins/{DRIVER_NAME}/state");
    assert_eq!(run_command(&["stat", "-f", "-c", "%T", &state]), "tmpfs\n");
    let record: Value =
        serde_json::from_slice(&fs::read(format!("{state}/pods/{}.json", pod.uid)).unwrap())
            .unwrap();
    let jwts = record["record"]["holder"]["identity"]["jwts"]
        .as_object()
        .unwrap()
        .values();
    let mut needles: Vec<_> = jwts
        .map(|jwt| get_string(jwt).rsplit('.').next().unwrap().to_owned())
        .collect();
    let tokens = fs::read_dir(format!("{state}/tokens"))
        .unwrap()
        .filter_map(|entry| fs::read(entry.ok()?.path()).ok());
    needles.extend(
        tokens
            .filter_map(|bytes| serde_json::from_slice::<Value>(&bytes).ok())
            .map(|token| get_string(&token["record"]["secret"])),
    );
    needles.push(canary);
    assert!(needles.len() >= 5);
    assert!(needles.iter().all(|needle| needle.len() > 20));

    let logs = chart::run_kubectl(&["logs", "daemonset/keymount-node"]);
    assert!(logs.contains("TRACE"));
    let objects = ["events", "secretproviderclasspodstatuses", "pods"]
        .map(|resource| fixture.get_object(resource).to_string())
        .concat();
    for text in [logs, objects, chart::get_endpoint("node", "/metrics").body] {
        assert!(needles.iter().all(|needle| !text.contains(needle)));
    }
    assert_contains_all(
        &search_node_disk(&[generate_random_hex(), pod.uid.clone()]),
        &["/etcd/", "/log/", "/run/containerd/"],
    );
    assert_eq!(search_node_disk(&needles), "");
}

#[test]
fn node_has_no_permissions_on_secrets_or_tokens() {
    let _fixture = TestFixture::new("rights");
    for namespace in ["default", SYSTEM_NAMESPACE] {
        let permissions = run_command(&[
            "kubectl",
            "auth",
            "can-i",
            "--list",
            "-n",
            namespace,
            &format!("--as=system:serviceaccount:{SYSTEM_NAMESPACE}:keymount-node"),
        ]);
        let resources: Vec<_> = permissions
            .lines()
            .filter_map(|line| line.split([' ', '.']).next())
            .collect();
        assert!(resources.contains(&"secretproviderclasses"));
        assert!(
            !resources
                .iter()
                .any(|name| ["secrets", "*", "pods"].contains(name)
                    || name.starts_with("serviceaccounts")),
            "{permissions}"
        );
    }
}
