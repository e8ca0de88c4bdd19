//! Refresh of static secrets. A running pod never loses a file.

use std::fs;

use keymount_harness::*;

fn build_fast_refresh_spec() -> Value {
    json!({"parameters": {"refreshInterval": "1s"}})
}

#[test]
fn full_response_file_changes_only_with_its_data() {
    let fixture = TestFixture::new("steady");
    let path = fixture.write_kv_secret("app", json!({"value": "one"}));
    fixture.apply_class_with(
        "app",
        &format!("- {{objectName: whole, secretPath: {path}}}"),
        build_fast_refresh_spec(),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();
    let read_file_and_link = || {
        (
            pod.read_file("whole"),
            fs::read_link(pod.get_volume_directory().join("..data")).unwrap(),
        )
    };
    let poll_five_times = || {
        let read_count = fixture.vault.count_requests(&path);
        wait_until("the path is read five more times", || {
            fixture.vault.count_requests(&path) >= read_count + 5
        });
    };
    let first = read_file_and_link();
    let status = pod.wait_for_class_status("app");
    poll_five_times();
    assert_eq!(read_file_and_link(), first);
    assert_eq!(pod.wait_for_class_status("app"), status);

    fixture.write_kv_secret("app", json!({"value": "two"}));
    wait_until("the file changes", || {
        pod.read_file("whole").contains("two")
    });
    let second = read_file_and_link();
    poll_five_times();
    assert_eq!(read_file_and_link(), second);
    assert_eq!(
        pod.wait_for_class_status("app")["status"]["objects"],
        json!([{"id": "whole", "version": "v2"}])
    );
}

#[test]
fn replicas_share_reads_and_refresh_on_command() {
    let fixture = TestFixture::new("command");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "one"),
        json!({"parameters": {"refreshInterval": "24h"}}),
    );
    fixture.apply_workload("Deployment", "app", "app", 3, |_| {});
    let pods = fixture.wait_for_replicas("app", 3, |_| true);
    for pod in &pods {
        pod.wait_for_class_status("app");
    }
    let path = fixture.write_kv_secret("value", json!({"value": "two"}));
    let read_count = fixture.vault.count_requests(&path);

    assert_eq!(
        fixture.run_refresh("class/app").unwrap(),
        "refreshed 3 of 3 volumes\n"
    );
    assert!(pods.iter().all(|pod| pod.read_file("value") == "two"));
    assert_eq!(fixture.vault.count_requests(&path), read_count + 1);

    fixture.write_secret_entry("value", "three");
    assert_eq!(
        fixture
            .create_pod("new", "app")
            .wait_until_running()
            .read_file("value"),
        "three",
        "a new pod always gets the current value"
    );
    fixture
        .run_refresh(&format!("pod/{}", pods[0].name))
        .unwrap();
    assert_eq!(pods[0].read_file("value"), "three");
    assert_eq!(pods[1].read_file("value"), "two");
}

#[test]
fn class_edit_applies_immediately_and_removes_no_file() {
    let fixture = TestFixture::new("edit");
    let slow_refresh_spec = json!({"parameters": {"refreshInterval": "24h"}});
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("old", "one"),
        slow_refresh_spec.clone(),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();

    fixture.write_secret_entry("old", "two");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("new", "added"),
        slow_refresh_spec,
    );
    pod.wait_for_file_content("new", "added");
    assert_eq!(pod.read_file("old"), "two", "a dropped entry stays current");

    fixture.apply_class("app", "- [not an entry");
    fixture.wait_for_event("app", "SecretsStale", "objects: is not a YAML list");
    fixture.delete_object("secretproviderclasses/app");
    fixture.write_secret_entry("new", "later");
    assert_contains_all(
        &fixture.run_refresh("pod/app").unwrap_err().output,
        &["not a YAML list"],
    );
    assert_eq!(pod.exec_shell("cat /secrets/old /secrets/new"), "twolater");
}

#[test]
fn deleted_or_denied_secret_keeps_file_while_others_refresh() {
    let fixture = TestFixture::new("stale");
    fixture.apply_class_with(
        "app",
        &(fixture.write_secret_entry("lost", "kept") + &fixture.write_secret_entry("other", "one")),
        build_fast_refresh_spec(),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();
    let [lost, other] =
        ["lost", "other"].map(|name| format!("secret/data/{}/{name}", fixture.name));

    fixture.vault.delete(&lost);
    fixture.wait_for_event("app", "SecretsStale", "this version is deleted");
    wait_until("the metrics report the stale volume", || {
        chart::get_node_metric(&format!(
            "keymount_volumes{{namespace=\"{}\",stale=\"true\"}}",
            fixture.name
        )) == 1.0
    });
    wait_until("the pod status reports the stale volume", || {
        pod.wait_for_class_status("app")["metadata"]["annotations"]["keymount.dev/stale-since"]
            .is_string()
    });
    fixture.write_secret_entry("other", "two");
    pod.wait_for_file_content("other", "two");

    fixture.set_granted_paths(&[&other]);
    fixture.wait_for_event("app", "SecretsStale", "permission denied");
    let before = [&lost, &other].map(|path| fixture.vault.count_requests(path));
    wait_until("the allowed path is read eight times", || {
        fixture.vault.count_requests(&other) >= before[1] + 8
    });
    let [denied, allowed] = [
        fixture.vault.count_requests(&lost) - before[0],
        fixture.vault.count_requests(&other) - before[1],
    ];
    assert!(
        denied * 3 <= allowed * 2,
        "a denied path must back off, but had {denied} reads against {allowed}"
    );
    assert!(chart::get_node_metric("keymount_refresh_failures_total{cause=\"Denied\"}") >= 1.0);
    assert_eq!(pod.read_file("lost"), "kept");

    fixture.set_granted_paths(&[&lost, &other]);
    fixture.write_secret_entry("lost", "back");
    fixture.run_refresh("pod/app").unwrap();
    assert_eq!(pod.read_file("lost"), "back");
    fixture.wait_for_event("app", "SecretsRecovered", "");
}

#[test]
fn replica_starts_from_cached_values_in_outage_but_not_when_vault_is_sealed() {
    let fixture = TestFixture::with_vault("outage", || VaultServer::start(""));
    let entry = fixture.write_secret_entry("value", "one");
    fixture.apply_class_with("app", &entry, build_fast_refresh_spec());
    fixture.apply_class(
        "more",
        &(entry + &fixture.write_secret_entry("unseen", "x")),
    );
    let first = fixture.create_pod("first", "app").wait_until_running();

    fixture.vault.set_unreachable(true);
    let second = fixture.create_pod("second", "app").wait_until_running();
    assert_eq!(second.read_file("value"), "one");
    fixture.wait_for_event("second", "StartedDuringOutage", "another replica's values");
    assert_contains_all(
        &fixture.create_pod("more", "more").wait_for_mount_error(),
        &["unreachable"],
    );
    fixture.vault.set_unreachable(false);
    fixture.write_secret_entry("value", "two");
    for pod in [&first, &second] {
        pod.wait_for_file_content("value", "two");
    }

    fixture.vault.seal();
    assert_contains_all(
        &fixture.create_pod("sealed", "app").wait_for_mount_error(),
        &["Vault is sealed"],
    );
    fixture.vault.set_unreachable(true);
    assert_contains_all(
        &fixture
            .create_pod("sealed-then-down", "app")
            .wait_for_mount_error(),
        &["unreachable"],
    );
    assert_eq!(first.exec_shell("cat /secrets/value"), "two");
}

#[test]
fn refresh_recovers_from_kv_v2_upgrade_and_revoked_token() {
    let fixture = TestFixture::new("upgrade");
    let kv = fixture.enable_engine("kv", json!({"type": "kv"}));
    fixture
        .vault
        .write(&format!("{kv}/app"), json!({"value": "one"}));
    fixture.apply_class_with(
        "app",
        &format!("- {{objectName: value, secretPath: {kv}/app, secretKey: value}}"),
        build_fast_refresh_spec(),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();

    fixture.vault.write(
        &format!("sys/mounts/{kv}/tune"),
        json!({"options": {"version": "2"}}),
    );
    for accessor in fixture.vault.list_token_accessors(&fixture.name) {
        fixture
            .vault
            .write("auth/token/revoke-accessor", json!({"accessor": accessor}));
    }
    wait_for_value("the engine's upgrade completes", || {
        fixture
            .vault
            .try_call(
                "POST",
                &format!("{kv}/data/app"),
                json!({"data": {"value": "two"}}),
            )
            .ok()
    });
    pod.wait_for_file_content("value", "two");
}
