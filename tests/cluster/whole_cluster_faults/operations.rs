//! Administrative operations: restarts, reconfiguration and uninstalling.

use std::fs;

use crate::secret_sync::{
    build_secret_objects_spec, rotate_pull_secret, sync_service_account_secrets,
};
use keymount_harness::*;

#[test]
fn node_registers_again_after_kubelet_restart_socket_loss_or_rejection() {
    let fixture = TestFixture::new_exclusive("kubelet");
    fixture.apply_class("app", &fixture.write_secret_entry("value", "x"));
    let before = fixture.create_pod("before", "app").wait_until_running();
    let node_pid = chart::get_node_pid();
    run_command(&["lab", "restart", "kubelet"]);
    assert_eq!(
        fixture
            .create_pod("after", "app")
            .wait_until_running()
            .read_file("value"),
        "x"
    );

    let socket = format!("/var/lib/kubelet/plugins_registry/{DRIVER_NAME}@reg.sock");
    fs::remove_file(&socket).unwrap();
    wait_until("the driver registers again", || {
        fs::exists(&socket).unwrap() && chart::get_endpoint("node", "/readyz").status == 200
    });
    assert_eq!(before.read_file("value"), "x");

    // Kubelet rejects a driver that it cannot add to the CSINode object, and does not retry.
    let rule = json!({
        "operations": ["UPDATE"],
        "apiGroups": ["storage.k8s.io"],
        "apiVersions": ["v1"],
        "resources": ["csinodes"],
    });
    let validation =
        json!({"expression": "has(object.spec.drivers) == false || object.spec.drivers == null"});
    let build_admission_object = |kind, spec| {
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": fixture.name},
            "spec": spec,
        })
    };
    apply_manifest(&build_admission_object(
        "ValidatingAdmissionPolicy",
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
    ));
    apply_manifest(&build_admission_object(
        "ValidatingAdmissionPolicyBinding",
        json!({"policyName": fixture.name, "validationActions": ["Deny"]}),
    ));
    let is_enforced = || {
        try_run_command(
            &[
                "kubectl",
                "annotate",
                "csinode/lab",
                "a=b",
                "--dry-run=server",
            ],
            "",
        )
        .is_err()
    };
    wait_until("the admission policy is enforced", is_enforced);
    fs::remove_file(&socket).unwrap();
    let read_node_log = || chart::run_kubectl(&["logs", "daemonset/keymount-node"]);
    wait_until("kubelet rejects the registration", || {
        read_node_log().contains("kubelet rejected the registration")
    });
    run_command(&[
        "kubectl",
        "delete",
        "validatingadmissionpolicybinding,validatingadmissionpolicy",
        &fixture.name,
    ]);
    wait_until("the driver's retry succeeds", || {
        chart::get_endpoint("node", "/readyz").status == 200
    });
    before.delete_and_wait();
    assert_eq!(chart::get_node_pid(), node_pid);
}

#[test]
fn uninstall_keeps_classes_and_files_and_reinstall_needs_no_vault() {
    let fixture = TestFixture::new_exclusive("uninstall");
    fixture.apply_class("app", &fixture.write_secret_entry("value", "one"));
    fixture.apply_class(
        "tls",
        &fixture.build_certificate_entries(&fixture.enable_pki(), "1h"),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();
    let tls_pod = fixture.create_pod("visited", "tls").wait_until_running();
    chart::uninstall();
    assert!(!fixture.get_object("secretproviderclasses/app").is_null());
    assert_eq!(pod.exec_shell("cat /secrets/value"), "one");

    // This imitates the upstream driver being installed meanwhile, with its own CRD, and rotating a
    // certificate.
    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/secretproviderclasses.secrets-store.csi.x-k8s.io";
    let upstream_metadata = call_api(
        "PATCH",
        crd,
        json!({"metadata": {"annotations": null, "labels": null}}),
    )["metadata"]
        .take();
    let outdated = tls_pod.read_file("tls.crt");
    let rotate =
        "mkdir ..1.1 && echo newer | tee ..1.1/tls.crt >..1.1/tls.key && ln -sfn ..1.1 ..data";
    run_command(&[
        "sh",
        "-c",
        &format!(
            "cd {} && {rotate}",
            tls_pod.get_volume_directory().display()
        ),
    ]);

    chart::install(json!({
        "vault": {
            "address": format!("https://{HOST}:{}", find_free_port()),
            "caCertSecret": {"name": "later"},
        },
    }));
    assert_eq!(pod.exec_shell("cat /secrets/value"), "one");
    chart::install_for_tests();
    fixture.write_secret_entry("value", "two");
    fixture.run_refresh("pod/app").unwrap();
    assert_eq!(pod.read_file("value"), "two");
    pod.delete_and_wait();
    assert_eq!(
        call_api("GET", crd, Value::Null)["metadata"],
        upstream_metadata
    );
    wait_until("keymount has reissued the certificate", || {
        tls_pod.read_file("tls.crt") != "newer\n"
    });
    assert_ne!(tls_pod.read_file("tls.crt"), outdated);
}

#[test]
fn ca_change_needs_no_restart_and_external_certificates_are_accepted() {
    let fixture = TestFixture::new_exclusive("trust");
    let objects = fixture.write_secret_entry("value", "x");
    fixture.apply_class("skip", &objects);
    let skipping = fixture.create_pod("skip", "skip").wait_until_running();
    fixture.apply_class_with(
        "skip",
        &(objects.clone() + &fixture.write_secret_entry("added", "y")),
        json!({"parameters": {"vaultSkipTLSVerify": "true"}}),
    );
    fixture.wait_for_event("skip", "SecretsStale", "vault.allowSkipVerify=true");

    let apply_system_secret = |name: &str, data: Value| {
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "namespace": SYSTEM_NAMESPACE},
            "stringData": data,
        });
        try_run_command(&["kubectl", "apply", "-f", "-"], &secret.to_string()).unwrap();
    };
    // This is the Secret that cert-manager writes for a self-signed issuer.
    let issued =
        rcgen::generate_simple_self_signed([format!("keymount-controller.{SYSTEM_NAMESPACE}.svc")])
            .unwrap();
    apply_system_secret(
        "issued",
        json!({
            "ca.crt": issued.cert.pem(),
            "tls.crt": issued.cert.pem(),
            "tls.key": issued.signing_key.serialize_pem(),
        }),
    );
    apply_system_secret("vault-ca", json!({"ca.crt": issued.cert.pem()}));
    let vault = json!({"caCertSecret": {"name": "vault-ca"}, "allowSkipVerify": true});
    chart::install(json!({
        "vault": vault,
        "controller": {"tls": {"secretName": "issued"}},
        "log": {"format": "json"},
    }));

    // The new allowlist applies to a pod that is already running.
    skipping.wait_for_file_content("added", "y");
    fixture.apply_class_with("app", &objects, build_secret_objects_spec(&["value"]));
    let pod = fixture.create_pod("app", "app");
    let node_pid = chart::get_node_pid();
    assert_contains_all(&pod.wait_for_mount_error(), &["certificate check failed"]);

    apply_system_secret("vault-ca", json!({"ca.crt": read_pki_file("ca.crt")}));
    // A changed annotation makes kubelet project the Secret now, instead of within a minute.
    chart::run_kubectl(&["annotate", "pods", "--all", "sync-trigger=1"]);
    pod.wait_until_running();
    assert_eq!(fixture.get_secret_value("app", "value").unwrap(), "x");
    assert_eq!(chart::get_node_pid(), node_pid);
    let logs = chart::run_kubectl(&["logs", "daemonset/keymount-node"]);
    assert!(
        logs.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .any(|line| line["message"] == "mounted")
    );
    chart::install_for_tests();
}

#[test]
fn only_secret_objects_need_controller_and_its_restart_reissues_nothing() {
    let fixture = TestFixture::new_exclusive("controller");
    let issue = sync_service_account_secrets(&fixture, "1h");
    let certificate = fixture.get_object("secrets/tls");
    chart::scale_controller(0);

    fixture.apply_class("plain", &fixture.write_secret_entry("value", "x"));
    fixture.apply_class_with(
        "mirrored",
        &fixture.write_secret_entry("value", "x"),
        build_secret_objects_spec(&["value"]),
    );
    let plain = fixture.create_pod("plain", "plain");
    let synced = fixture.create_pod("mirrored", "mirrored");
    assert_eq!(plain.wait_until_running().read_file("value"), "x");
    assert_contains_all(
        &synced.wait_for_mount_error(),
        &["the controller is unreachable"],
    );
    fixture.apply_class_with(
        "freed",
        &fixture.write_secret_entry("value", "x"),
        build_secret_objects_spec(&["value"]),
    );
    let unblocked = fixture.create_pod("freed", "freed");
    unblocked.wait_for_mount_error();
    fixture.apply_class("freed", &fixture.write_secret_entry("value", "x"));
    assert!(
        unblocked
            .wait_until_running()
            .wait_for_class_status("freed")["metadata"]["annotations"]["keymount.dev/problem"]
            .is_null()
    );

    chart::scale_controller(2);
    synced.wait_until_running();
    rotate_pull_secret(&fixture);
    assert_eq!(fixture.get_object("secrets/tls"), certificate);
    assert_eq!(fixture.vault.count_requests(&issue), 1);
    fixture.delete_object("secrets/tls");
    wait_until("the certificate is reissued", || {
        fixture.get_secret_value("tls", "tls.key").is_some()
    });
}

#[test]
fn idle_cluster_writes_only_leader_lease() {
    let fixture = TestFixture::new_exclusive("rest");
    wait_until("the other tests' volumes are unpublished", || {
        chart::get_node_metric("keymount_volumes") == 0.0
    });
    sync_service_account_secrets(&fixture, "1h");
    let postgres = postgres::PostgresServer::start(&fixture, "6s", "1h");
    let objects =
        fixture.write_secret_entry("value", "x") + &postgres.build_class_entries("creds/app");
    fixture.apply_class_with(
        "pods",
        &objects,
        merge_json(
            build_secret_objects_spec(&["value", "username"]),
            json!({"parameters": {"refreshInterval": "1s"}}),
        ),
    );
    fixture.apply_workload("Deployment", "app", "pods", 2, |_| {});
    let pods = fixture.wait_for_replicas("app", 2, |_| true);
    for pod in &pods {
        pod.wait_for_class_status("pods");
    }

    let path = format!("secret/data/{}/value", fixture.name);
    let wait_for_polls = |count| {
        let read_count = fixture.vault.count_requests(&path);
        wait_until("the path is polled", || {
            fixture.vault.count_requests(&path) >= read_count + count
        });
    };
    wait_for_polls(3);
    let writes = chart::list_api_writes().len();
    for pod in &pods {
        pod.trigger_pod_sync();
    }
    wait_for_polls(12);
    assert_eq!(chart::list_api_writes()[writes..], [""; 0]);
}
