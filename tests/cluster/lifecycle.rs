//! A volume from its first publish to its last unpublish.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use keymount_harness::*;

#[test]
fn deleting_last_pod_removes_mounts_tokens_and_statuses() {
    let fixture = TestFixture::new("cleanup");
    fixture.apply_class(
        "app",
        &(fixture.write_secret_entry("value", "x")
            + &fixture.build_certificate_entries(&fixture.enable_pki(), "1h")),
    );
    fixture.apply_workload("Deployment", "app", "app", 3, |_| {});
    let pods = fixture.wait_for_replicas("app", 3, |_| true);
    assert!(!fixture.vault.list_token_accessors(&fixture.name).is_empty());

    fixture.delete_object("deployments/app");
    let read_mounts = || fs::read_to_string("/proc/mounts").unwrap();
    wait_until("all volumes are unmounted", || {
        pods.iter().all(|pod| !read_mounts().contains(&pod.uid))
    });
    wait_until("all tokens are revoked", || {
        fixture.vault.list_token_accessors(&fixture.name).is_empty()
    });
    wait_until("all pod statuses are deleted", || {
        get_array(&fixture.get_object("secretproviderclasspodstatuses")["items"]).is_empty()
    });
}

#[test]
fn unbound_service_account_fails_new_mounts_but_running_pods_refresh() {
    let fixture = TestFixture::new("unbound");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "one"),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let running = fixture.create_pod("running", "app").wait_until_running();
    fixture.write_role(
        &fixture.name,
        json!({"bound_service_account_names": "someone"}),
    );
    // The guarantee under test is a time limit, so the test must sleep.
    std::thread::sleep(Duration::from_secs(10));

    assert_contains_all(
        &fixture.create_pod("late", "app").wait_for_mount_error(),
        &["not bound to this service account"],
    );
    fixture.write_secret_entry("value", "two");
    running.wait_for_file_content("value", "two");
}

#[test]
fn upstream_driver_volume_is_adopted_without_losing_files() {
    let fixture = TestFixture::new("takeover");
    // Without a class the publish fails. Meanwhile, the test creates the volume as the upstream
    // driver leaves it.
    let pod = fixture.create_pod("app", "app");
    pod.wait_for_mount_error();
    let staged = tempfile::tempdir().unwrap();
    run_command(&[
        "mount",
        "-t",
        "tmpfs",
        "tmpfs",
        staged.path().to_str().unwrap(),
    ]);
    fs::create_dir(staged.path().join("..2020_01_01_00_00_00.1")).unwrap();
    symlink("..2020_01_01_00_00_00.1", staged.path().join("..data")).unwrap();
    for name in ["value", "dropped"] {
        fs::write(staged.path().join("..data").join(name), "upstream").unwrap();
        symlink(format!("..data/{name}"), staged.path().join(name)).unwrap();
    }
    wait_until("the upstream volume is mounted", || {
        let bind = [
            "mount",
            "--bind",
            staged.path().to_str().unwrap(),
            &pod.get_volume_directory().display().to_string(),
        ];
        fs::create_dir_all(pod.get_volume_directory()).is_ok() && try_run_command(&bind, "").is_ok()
    });
    run_command(&["umount", staged.path().to_str().unwrap()]);

    let pod = pod.wait_until_running();
    assert_eq!(pod.exec_shell("cat /secrets/value"), "upstream");
    let managed = json!({"name": "app", "labels": {"secrets-store.csi.k8s.io/managed": "true"}});
    let upstream_secret = fixture.create_object(
        "secrets",
        json!({"metadata": managed, "stringData": {"value": "upstream"}}),
    );
    fixture.set_granted_paths(&["nothing"]);
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "keymount"),
        json!({"parameters": {"refreshInterval": "1s"}, "secretObjects": [{"secretName": "app"}]}),
    );
    fixture.wait_for_event("app", "SecretsStale", "permission denied");
    fixture.run_refresh("pod/app").unwrap_err();
    assert_eq!(fixture.get_object("secrets/app"), upstream_secret);

    fixture.set_granted_paths(&[&format!("secret/data/{}/*", fixture.name)]);
    pod.wait_for_file_content("value", "keymount");
    wait_until("the upstream Secret is adopted", || {
        fixture.get_secret_value("app", "value").unwrap() == "keymount"
    });
    assert_eq!(
        pod.exec_shell("cat /secrets/value /secrets/dropped"),
        "keymountupstream"
    );
    pod.delete_and_wait();
}
