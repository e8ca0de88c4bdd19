//! `keymount.dev/on-change: restart`.

use keymount_harness::*;

fn enable_restart_on_change(pod: &mut Value) {
    pod["metadata"]["annotations"] = json!({"keymount.dev/on-change": "restart"});
}

fn was_restarted(pod: &Value) -> bool {
    pod["metadata"]["annotations"]["keymount.dev/restarted-at"].is_string()
}

#[test]
fn secret_change_restarts_each_opted_in_workload_once() {
    let fixture = TestFixture::new("restart");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "one"),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let workloads = [
        ("Deployment", "web", 2),
        ("StatefulSet", "db", 2),
        ("DaemonSet", "agent", 1),
    ];
    for (kind, name, count) in &workloads {
        fixture.apply_workload(kind, name, "app", *count, enable_restart_on_change);
    }
    fixture.apply_workload("Deployment", "bystander", "app", 1, |_| {});
    for (_, name, count) in &workloads {
        fixture.wait_for_replicas(name, *count, |_| true);
    }
    let opted_out = fixture
        .wait_for_replicas("bystander", 1, |_| true)
        .remove(0);

    let path = fixture.write_kv_secret("value", json!({"value": "two"}));
    for (_, name, count) in workloads {
        assert!(
            fixture
                .wait_for_replicas(name, count, was_restarted)
                .iter()
                .all(|pod| pod.read_file("value") == "two")
        );
    }
    let read_count = fixture.vault.count_requests(&path);
    wait_until("the path is polled five more times", || {
        fixture.vault.count_requests(&path) >= read_count + 5
    });
    let generations = [
        "deployments/web",
        "statefulsets/db",
        "daemonsets/agent",
        "deployments/bystander",
    ];
    assert_eq!(
        generations.map(|workload| fixture.get_object(workload)["metadata"]["generation"].take()),
        [2, 2, 2, 1]
    );
    assert_eq!(opted_out.read_file("value"), "two");
}

#[test]
fn restart_is_deferred_while_login_fails() {
    let fixture = TestFixture::new("held");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "one"),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    fixture.apply_workload("Deployment", "web", "app", 1, enable_restart_on_change);
    let pod = fixture.wait_for_replicas("web", 1, |_| true).remove(0);
    pod.wait_for_class_status("app");
    fixture.write_role(
        &fixture.name,
        json!({"bound_service_account_names": "someone"}),
    );

    fixture.write_secret_entry("value", "two");
    fixture.wait_for_event("web", "RestartHeld", "not bound to this service account");
    assert_eq!(pod.read_file("value"), "two");
    assert_eq!(
        fixture.get_object("deployments/web")["metadata"]["generation"],
        1
    );
    fixture.write_role(&fixture.name, json!({}));
    fixture.wait_for_replicas("web", 1, was_restarted);
}

#[test]
fn restart_respects_stateful_set_partition_and_emits_event() {
    let fixture = TestFixture::new("partition");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "0"),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    fixture.apply_workload("StatefulSet", "db", "app", 2, enable_restart_on_change);
    fixture.patch_object(
        "statefulsets/db",
        json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 1}}}}),
    );
    for value in ["1", "2"] {
        let restarted = fixture.wait_for_replicas("db", 2, |_| true).remove(1);
        fixture.write_secret_entry("value", value);
        fixture.wait_for_replicas("db", 2, |pod| pod["metadata"]["uid"] != restarted.uid);
    }
    fixture.wait_for_event("db-0", "RestartHeld", "Delete the pod");
}
