//! Kubernetes Secrets synced from `secretObjects`, for pods and for ServiceAccounts.

use std::fs;

use crate::mounting::is_key_pair;
use keymount_harness::postgres::PostgresServer;
use keymount_harness::*;

/// Builds a class spec that syncs the files `keys` to the Secret `app`.
pub(crate) fn build_secret_objects_spec(keys: &[&str]) -> Value {
    let data: Vec<_> = keys
        .iter()
        .map(|key| json!({"objectName": key, "key": key}))
        .collect();
    json!({"secretObjects": [{"secretName": "app", "type": "Opaque", "data": data}]})
}

fn add_secret_key_variables(pod: &mut Value, keys: &[&str]) {
    let build_variable =
        |key| json!({"name": key, "valueFrom": {"secretKeyRef": {"name": "app", "key": key}}});
    pod["spec"]["containers"][0]["env"] = keys.iter().map(build_variable).collect();
}

#[test]
fn key_added_in_rollout_exists_for_every_new_container() {
    let fixture = TestFixture::new("rollout");
    let first = fixture.write_secret_entry("first", "one");
    fixture.apply_class_with("app", &first, build_secret_objects_spec(&["first"]));
    fixture.apply_workload("Deployment", "app", "app", 2, |pod| {
        add_secret_key_variables(pod, &["first"])
    });
    fixture.wait_for_replicas("app", 2, |_| true);
    let secret = fixture.get_object("secrets/app");
    assert_eq!(
        secret["metadata"]["labels"]["secrets-store.csi.k8s.io/managed"],
        "true"
    );
    assert_eq!(
        secret["metadata"]["ownerReferences"][0]["kind"],
        "ReplicaSet"
    );

    fixture.apply_class_with(
        "app",
        &(first + &fixture.write_secret_entry("second", "two")),
        build_secret_objects_spec(&["first", "second"]),
    );
    fixture.apply_workload("Deployment", "app", "app", 2, |pod| {
        add_secret_key_variables(pod, &["first", "second"])
    });
    for pod in fixture.wait_for_replicas("app", 2, |pod| {
        get_array(&pod["spec"]["containers"][0]["env"]).len() == 2
    }) {
        assert_eq!(pod.exec_shell("echo $first $second"), "one two\n");
    }
    assert_eq!(
        get_array(&fixture.get_object("events?fieldSelector=reason=Failed")["items"]).len(),
        0,
        "no container ever lacked a key"
    );

    fixture.delete_object("deployments/app");
    fixture.wait_until_deleted("secrets/app");
}

#[test]
fn synced_secret_is_written_only_on_change_never_reverted_and_restored_on_drift() {
    let fixture = TestFixture::new("custody");
    let spec = json!({
        "parameters": {"refreshInterval": "24h"},
        "secretObjects": [{"secretName": "app", "labels": {"team": "a"}}],
    });
    fixture.apply_class_with("app", &fixture.write_secret_entry("value", "one"), spec);
    let old = fixture.create_pod("old", "app").wait_until_running();
    let written = fixture.get_object("secrets/app");
    assert_eq!(fixture.get_secret_value("app", "value").unwrap(), "one");
    assert_eq!(written["metadata"]["labels"]["team"], "a");
    old.wait_for_class_status("app");
    fixture.run_refresh("class/app").unwrap();
    assert_eq!(fixture.get_object("secrets/app"), written);

    fixture.write_secret_entry("value", "two");
    let new = fixture.create_pod("new", "app").wait_until_running();
    assert_eq!(old.read_file("value"), "one");
    assert_eq!(fixture.get_secret_value("app", "value").unwrap(), "two");
    // While Vault denies its reads, the old pod's node can send only the value that it read
    // earlier.
    new.delete_and_wait();
    wait_until("the deleted pod's owner reference is removed", || {
        get_array(&fixture.get_object("secrets/app")["metadata"]["ownerReferences"]).len() == 1
    });
    fixture.set_granted_paths(&["nothing"]);
    let before = fixture.get_object("secrets/app");
    fixture.run_refresh("pod/old").unwrap_err();
    fixture.set_granted_paths(&[&format!("secret/data/{}/*", fixture.name)]);
    fixture.run_refresh("pod/old").unwrap();
    assert_eq!(fixture.get_object("secrets/app"), before);

    fixture.delete_object("secrets/app");
    wait_until("the Secret is recreated", || {
        fixture.get_secret_value("app", "value").as_deref() == Some("two")
    });
    fixture.patch_object("secrets/app", json!({"stringData": {"value": "by hand"}}));
    wait_until("the manual edit is reverted", || {
        fixture.get_secret_value("app", "value").as_deref() == Some("two")
    });

    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "two"),
        build_secret_objects_spec(&["value"]),
    );
    wait_until("the removed label is deleted", || {
        fixture.get_object("secrets/app")["metadata"]["labels"]["team"].is_null()
    });
}

#[test]
fn only_secrets_of_upstream_driver_are_adopted() {
    let fixture = TestFixture::new("adopt");
    let objects = fixture.write_secret_entry("value", "ours");
    let cases = [
        ("upstreams", "Opaque"),
        ("theirs", "Opaque"),
        ("token", "kubernetes.io/service-account-token"),
    ];
    for (name, labels) in [
        (
            "upstreams",
            json!({"secrets-store.csi.k8s.io/managed": "true"}),
        ),
        ("theirs", json!({})),
    ] {
        fixture.create_object(
            "secrets",
            json!({
                "metadata": {"name": name, "labels": labels},
                "stringData": {"value": "before"},
            }),
        );
    }
    let [upstream, foreign, token] = cases.map(|(name, kind)| {
        fixture.apply_class_with(
            name,
            &objects,
            json!({"secretObjects": [{"secretName": name, "type": kind}]}),
        );
        fixture.create_pod(name, name)
    });
    upstream.wait_until_running();
    assert_eq!(
        fixture.get_secret_value("upstreams", "value").unwrap(),
        "ours"
    );
    assert_contains_all(
        &foreign.wait_for_mount_error(),
        &["Secret \"theirs\": it exists and is not managed by keymount"],
    );
    assert_eq!(
        fixture.get_secret_value("theirs", "value").unwrap(),
        "before"
    );
    assert_contains_all(&token.wait_for_mount_error(), &["is never written"]);
    token.delete_and_wait();

    // An edit that unblocks the pending pod must not let it start with a file missing.
    let absent = format!(
        "- {{objectName: absent, secretPath: secret/{}/absent, secretKey: k",
        fixture.name
    );
    fixture.apply_class_with(
        "theirs",
        &format!("{objects}{absent}}}"),
        build_secret_objects_spec(&["value"]),
    );
    fixture.wait_for_event("theirs", "FailedMount", "nothing is stored there");
    assert_eq!(foreign.get_phase(), "Pending");
    fixture.apply_class_with(
        "theirs",
        &format!("{objects}{absent}, optional: true}}"),
        build_secret_objects_spec(&["value", "absent"]),
    );
    foreign.wait_until_running();
    assert_eq!(
        fixture.get_secret_value("app", "value"),
        Some("ours".into())
    );
    assert_eq!(fixture.get_secret_value("app", "absent"), None);
}

#[test]
fn synced_lease_is_replaced_by_lease_of_running_pod_and_never_revoked() {
    let fixture = TestFixture::new("handover");
    let postgres = PostgresServer::start(&fixture, "1h", "2h");
    postgres.write_role(&fixture, "private", "1h", "2h");
    let private = format!(
        "- {{objectName: private, secretPath: {}/creds/private, secretKey: username}}",
        postgres.mount
    );
    fixture.apply_class_with(
        "db",
        &(postgres.build_class_entries("creds/app") + &private),
        build_secret_objects_spec(&["username", "password"]),
    );
    let old = fixture.create_pod("old", "db").wait_until_running();
    let new = fixture.create_pod("new", "db").wait_until_running();
    let user = new.read_file("username");
    let password = new.read_file("password");
    assert_eq!(fixture.get_secret_value("app", "username").unwrap(), user);

    let private = new.read_file("private");
    new.delete_and_wait();
    wait_until("the lease that is not synced is revoked", || {
        !postgres.has_user(&private)
    });
    wait_until("the Secret has the running pod's user", || {
        fixture.get_secret_value("app", "username") == Some(old.read_file("username"))
    });
    assert!(postgres.accepts_login(
        &old.read_file("username"),
        &fixture.get_secret_value("app", "password").unwrap()
    ));
    assert!(postgres.accepts_login(&user, &password));
}

#[test]
fn source_annotation_names_running_pod_and_deleted_key_is_removed() {
    let fixture = TestFixture::new("source");
    let transit = fixture.enable_engine("transit", json!({"type": "transit"}));
    let objects = format!(
        "- {{objectName: sum, secretPath: {transit}/hash, method: POST, secretArgs: {{input: YQ==}}, secretKey: sum}}\n\
         - {{secretPath: {}, format: files}}",
        fixture.write_kv_secret("keys", json!({"kept": "1", "deleted": "2"}))
    );
    fixture.apply_class_with(
        "app",
        &objects,
        json!({"secretObjects": [{"secretName": "app"}]}),
    );
    let first = fixture.create_pod("first", "app").wait_until_running();
    let second = fixture.create_pod("second", "app").wait_until_running();
    first.delete_and_wait();
    wait_until("the source annotation names the running pod", || {
        get_string(
            &fixture.get_object("secrets/app")["metadata"]["annotations"]["keymount.dev/source"],
        )
        .ends_with(&second.uid)
    });

    fixture.write_kv_secret("keys", json!({"kept": "1"}));
    fixture.run_refresh("pod/second").unwrap();
    fixture.wait_for_event(
        "second",
        "SecretsStale",
        "no longer a value for \"deleted\"",
    );
    wait_until("the key is removed from the Secret", || {
        fixture.get_secret_value("app", "deleted").is_none()
    });
    assert_eq!(second.read_file("deleted"), "2");
}

#[test]
fn controller_accepts_sync_request_only_from_node_of_pod() {
    let fixture = TestFixture::new("forged");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "true"),
        build_secret_objects_spec(&["value"]),
    );
    fixture.apply_class("plain", &fixture.write_secret_entry("value", "true"));
    let pod_on_other_node = fixture.create_pod_with("far", "app", |pod| {
        pod["spec"]["nodeName"] = "another".into()
    });
    let pod_with_other_class = fixture.create_pod("plain", "plain").wait_until_running();
    let local_pod = fixture.create_pod("near", "app").wait_until_running();

    let (client, url) = chart::create_controller_client();
    let class = fixture.get_object("secretproviderclasses/app")["metadata"].take();
    let send_sync_request = |token: &str, pod: &PodHandle| {
        let request = json!({
            "pod": {"namespace": fixture.name, "name": pod.name, "uid": pod.uid},
            "class": "app",
            "edition": format!("{}/{}", get_string(&class["uid"]), class["generation"]),
            "files": {"value": "c2VudA=="},
            "personal": [],
            "age": {"secs": 0, "nanos": 0},
            "starting": false,
        });
        send_request(
            client
                .post(format!("{url}/v1/mirror"))
                .bearer_auth(token.trim())
                .body(request.to_string()),
        )
        .status
    };
    let node_pod_uid = get_string(&chart::list_pods("node")[0]["metadata"]["uid"]);
    let node_token = fs::read_to_string(format!(
        "/var/lib/kubelet/pods/{node_pod_uid}/volumes/kubernetes.io~projected/controller-token/token"
    ))
    .unwrap();
    let tenant_token = fixture.run_kubectl(&[
        "create",
        "token",
        "app",
        "--audience=keymount-controller",
        "--bound-object-kind=Pod",
        "--bound-object-name=near",
    ]);

    assert_eq!(send_sync_request(&node_token, &pod_on_other_node), 403);
    assert_eq!(send_sync_request(&node_token, &pod_with_other_class), 403);
    assert_eq!(send_sync_request(&tenant_token, &local_pod), 401);
    assert_eq!(send_sync_request("", &local_pod), 401);
    assert_eq!(fixture.get_secret_value("app", "value").unwrap(), "true");
    assert_eq!(send_sync_request(&node_token, &local_pod), 204);
    assert_eq!(fixture.get_secret_value("app", "value").unwrap(), "sent");
}

/// Makes the account `app` sync the TLS Secret `tls` and the image pull Secret `pull`. Returns the
/// Vault path that issues the certificates.
pub(crate) fn sync_service_account_secrets(fixture: &TestFixture, ttl: &str) -> String {
    let pki = fixture.enable_pki();
    let login = fixture.write_kv_secret(
        "login",
        json!({"registry": "r.test", "username": "u", "password": "one"}),
    );
    let objects = format!(
        "{}- {{objectName: ca.crt, secretPath: {pki}/issue/web, method: POST, secretKey: issuing_ca}}\n- {{secretPath: {login}, format: files}}",
        fixture.build_certificate_entries(&pki, ttl)
    );
    let build_secret_object = |name, kind, keys: [&str; 3]| {
        json!({
            "secretName": name,
            "type": kind,
            "data": build_secret_objects_spec(&keys)["secretObjects"][0]["data"],
        })
    };
    let secrets = [
        build_secret_object("tls", "kubernetes.io/tls", ["tls.crt", "tls.key", "ca.crt"]),
        build_secret_object(
            "pull",
            "kubernetes.io/dockerconfigjson",
            ["registry", "username", "password"],
        ),
    ];
    fixture.apply_class_with(
        "app",
        &objects,
        json!({"parameters": {"refreshInterval": "1s"}, "secretObjects": secrets}),
    );
    fixture.patch_object(
        "serviceaccounts/app",
        json!({"metadata": {"annotations": {"keymount.dev/mirror": "app"}}}),
    );
    rotate_pull_secret(fixture);
    format!("{pki}/issue/web")
}

/// Changes the registry password in Vault, and waits until the Secret `pull` has it.
pub(crate) fn rotate_pull_secret(fixture: &TestFixture) {
    let password = generate_random_hex();
    fixture.write_kv_secret(
        "login",
        json!({"registry": "r.test", "username": "u", "password": password}),
    );
    wait_until("the pull Secret has the password", || {
        fixture
            .get_secret_value("pull", ".dockerconfigjson")
            .is_some_and(|config| config.contains(&password))
    });
}

#[test]
fn service_account_secrets_are_synced_without_pod() {
    let fixture = TestFixture::new("podless");
    sync_service_account_secrets(&fixture, "6s");
    let secret = fixture.get_object("secrets/tls");
    assert_eq!(secret["type"], "kubernetes.io/tls");
    assert_eq!(
        secret["metadata"]["ownerReferences"][0]["kind"],
        "ServiceAccount"
    );
    assert!(
        fixture
            .get_secret_value("tls", "ca.crt")
            .unwrap()
            .starts_with("-----BEGIN CERTIFICATE-----")
    );
    wait_until("the certificate is replaced", || {
        fixture.get_object("secrets/tls")["data"] != secret["data"]
    });
    wait_until("the key matches the certificate", || {
        is_key_pair(
            &fixture.get_secret_value("tls", "tls.crt").unwrap(),
            &fixture.get_secret_value("tls", "tls.key").unwrap(),
        )
    });
    fixture.delete_object("secrets/pull");
    wait_until("the Secret is recreated", || {
        !fixture.get_object("secrets/pull").is_null()
    });

    let database = fixture.enable_engine("db", json!({"type": "database"}));
    fixture.apply_class_with(
        "leased",
        &format!("- {{objectName: user, secretPath: {database}/creds/app}}"),
        build_secret_objects_spec(&["user"]),
    );
    fixture.patch_object(
        "serviceaccounts/app",
        json!({"metadata": {"annotations": {"keymount.dev/mirror": "app, leased"}}}),
    );
    fixture.wait_for_event("app", "FailedToCreateSecret", "needs a pod to hold it");
    assert_eq!(
        fixture
            .vault
            .count_requests(&format!("{database}/creds/app")),
        0
    );

    let read = format!(
        "(secret {:?}).Data.data.role",
        fixture.write_kv_secret("role", json!({"role": generate_random_hex()}))
    );
    let template = format!("{{{{ secret (print \"{database}/creds/\" {read}) }}}}");
    fixture.apply_class_with(
        "leased",
        &json!([{"objectName": "user", "template": template}]).to_string(),
        build_secret_objects_spec(&["user"]),
    );
    fixture.wait_for_event(
        "app",
        "FailedToCreateSecret",
        "a path that the template computes is neither",
    );
}
