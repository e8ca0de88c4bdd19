//! Secrets that expire: leases, certificates and tokens.

use std::collections::HashSet;
use std::fs;

use crate::injector::build_agent_annotations;
use crate::mounting::is_key_pair;
use keymount_harness::postgres::PostgresServer;
use keymount_harness::*;

#[test]
fn database_user_is_revoked_on_pod_deletion_or_job_completion() {
    let fixture = TestFixture::new("revoke");
    let postgres = PostgresServer::start(&fixture, "1h", "2h");
    fixture.apply_class("db", &postgres.build_class_entries("creds/app"));
    let mut job = fixture.build_pod("job", "db")["spec"].take();
    job["restartPolicy"] = "Never".into();
    job["containers"][0]["command"] = json!(["cat", "/secrets/username"]);
    fixture.apply_manifest(json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "job"},
        "spec": {"template": {"spec": job}},
    }));

    let pod = fixture.create_pod("app", "db").wait_until_running();
    let other = fixture.create_pod("other", "db").wait_until_running();
    let user = pod.read_file("username");
    assert!(postgres.accepts_login(&user, &pod.read_file("password")));
    pod.delete_and_wait();
    wait_until("the pod's user is revoked", || !postgres.has_user(&user));
    assert!(postgres.accepts_login(&other.read_file("username"), &other.read_file("password")));

    let finished = wait_for_value("the Job succeeds", || {
        get_array(&fixture.get_object("pods?fieldSelector=status.phase=Succeeded")["items"])
            .first()
            .cloned()
    });
    let user = PodHandle::from_object(&fixture, &finished).read_log();
    assert!(user.starts_with("v-"), "{user}");
    wait_until("the Job's user is revoked", || !postgres.has_user(&user));
}

#[test]
fn pod_volumes_share_credential_and_revoked_lease_is_reissued() {
    let fixture = TestFixture::new("shared");
    let postgres = PostgresServer::start(&fixture, "1h", "2h");
    fixture.apply_class_with(
        "db",
        &postgres.build_class_entries("creds/app"),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let template = format!(
        "{{{{ with secret \"{}/creds/app\" }}}}{{{{ .Data.username }}}}{{{{ end }}}}",
        postgres.mount
    );
    fixture.apply_class(
        "url",
        &format!("- {{objectName: user, template: '{template}'}}"),
    );
    let pod = fixture.create_pod_with("app", "db", |pod| {
        let second = json!({
            "name": "url",
            "csi": {
                "driver": DRIVER_NAME,
                "readOnly": true,
                "volumeAttributes": {"secretProviderClass": "url"},
            },
        });
        pod["spec"]["volumes"].as_array_mut().unwrap().push(second);
        pod["spec"]["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "url", "mountPath": "/url"}));
    });
    let pod = pod.wait_until_running();
    let first = pod.read_file("username");
    assert_eq!(pod.exec_shell("cat /url/user"), first);

    fixture.vault.write(
        &format!("sys/leases/revoke-prefix/{}", postgres.mount),
        json!({}),
    );
    wait_until("a new user is issued", || {
        pod.read_file("username") != first
    });
    assert!(postgres.accepts_login(&pod.read_file("username"), &pod.read_file("password")));
    wait_until("both volumes have the new user", || {
        pod.exec_shell("cat /url/user") == pod.read_file("username")
    });
    assert_eq!(
        fixture
            .vault
            .count_requests(&format!("{}/creds/app", postgres.mount)),
        2
    );
}

#[test]
fn static_role_is_reread_after_rotation() {
    let fixture = TestFixture::new("static");
    let postgres = PostgresServer::start(&fixture, "1h", "2h");
    postgres
        .run_query("postgres", "", "create role fixed login")
        .unwrap();
    fixture.vault.write(
        &format!("{}/static-roles/fixed", postgres.mount),
        json!({"db_name": "main", "username": "fixed", "rotation_period": "8s"}),
    );
    fixture.apply_class_with(
        "db",
        &postgres.build_class_entries("static-creds/fixed"),
        json!({"parameters": {"refreshInterval": "24h"}}),
    );
    let pod = fixture.create_pod("app", "db").wait_until_running();
    let first = pod.read_file("password");
    wait_until("the pod has the next password", || {
        pod.read_file("password") != first
            && postgres.accepts_login("fixed", &pod.read_file("password"))
    });
}

#[test]
fn key_and_certificate_match_across_100_rotations() {
    let fixture = TestFixture::new("rotations");
    fixture.apply_class(
        "tls",
        &fixture.build_certificate_entries(&fixture.enable_pki(), "1s"),
    );
    let pod = fixture.create_pod("app", "tls").wait_until_running();
    let mut certificates = HashSet::new();
    while certificates.len() <= 100 {
        let previous_count = certificates.len();
        wait_until("the certificate is replaced", || {
            let read_key_pair = |directory: std::path::PathBuf| {
                Ok::<_, std::io::Error>((
                    fs::read_to_string(directory.join("tls.crt"))?,
                    fs::read_to_string(directory.join("tls.key"))?,
                ))
            };
            // The directory that `..data` pointed to may have been deleted since, but it is never
            // partially updated.
            if let Ok((certificate, key)) = pod
                .get_volume_directory()
                .join("..data")
                .canonicalize()
                .and_then(read_key_pair)
            {
                assert!(is_key_pair(&certificate, &key));
                certificates.insert(certificate);
            }
            certificates.len() > previous_count
        });
    }
}

#[test]
fn write_without_expiry_is_sent_once() {
    let fixture = TestFixture::new("once");
    let transit = fixture.enable_engine("transit", json!({"type": "transit"}));
    let password_policy = format!("sys/policies/password/{}", fixture.name);
    fixture.vault.write(
        &password_policy,
        json!({"policy": "length = 20\nrule \"charset\" { charset = \"abcdef\" }"}),
    );
    fixture.set_granted_paths(&[
        &format!("secret/data/{}/*", fixture.name),
        &format!("{transit}/*"),
        &format!("{password_policy}/generate"),
    ]);
    let objects = format!(
        "{}- {{objectName: random, secretPath: {transit}/random, method: POST, secretKey: random_bytes}}\n\
         - {{objectName: password, secretPath: {password_policy}/generate, secretKey: password}}",
        fixture.write_secret_entry("value", "one")
    );
    fixture.apply_class_with(
        "app",
        &objects,
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();
    let generated_values = [pod.read_file("random"), pod.read_file("password")];

    pod.wait_for_class_status("app");
    fixture.run_refresh("class/app").unwrap();
    fixture.write_secret_entry("value", "two");
    pod.wait_for_file_content("value", "two");
    assert_eq!(
        [pod.read_file("random"), pod.read_file("password")],
        generated_values
    );
    assert_eq!(
        [
            format!("{transit}/random"),
            format!("{password_policy}/generate")
        ]
        .map(|path| fixture.vault.count_requests(&path)),
        [1, 1]
    );
}

#[test]
fn revocation_is_retried_after_outage_without_blocking_pod_deletion() {
    let fixture = TestFixture::with_vault("queued", || VaultServer::start(""));
    let postgres = PostgresServer::start(&fixture, "1h", "2h");
    fixture.apply_class("db", &postgres.build_class_entries("creds/app"));
    let pod = fixture.create_pod("app", "db").wait_until_running();
    let user = pod.read_file("username");

    fixture.vault.set_unreachable(true);
    pod.delete_and_wait();
    assert!(postgres.has_user(&user));
    assert!(chart::get_node_metric("keymount_pending_revocations") >= 1.0);
    fixture.vault.set_unreachable(false);
    wait_until("the user is revoked", || !postgres.has_user(&user));
}

#[test]
fn lease_is_kept_through_database_outage_and_concurrent_slow_request() {
    let fixture = TestFixture::new("patient");
    let postgres = PostgresServer::start(&fixture, "24s", "1h");
    fixture.apply_class("db", &postgres.build_class_entries("creds/app"));
    let pod = fixture.create_pod("app", "db").wait_until_running();
    let user = pod.read_file("username");
    let password = pod.read_file("password");

    postgres.set_vault_rejected(true);
    fixture.wait_for_event("app", "SecretsStale", "cannot renew");
    postgres.set_vault_rejected(false);
    fixture.wait_for_event("app", "SecretsRecovered", "");

    postgres.configure_connection(&fixture, "other");
    let slow = json!({
        "db_name": "other",
        "creation_statements": "SELECT pg_sleep(26); CREATE ROLE \"{{name}}\";",
    });
    fixture
        .vault
        .write(&format!("{}/roles/slow", postgres.mount), slow);
    let entry = format!(
        "- {{objectName: slow, secretPath: {}/creds/slow, secretKey: username}}",
        postgres.mount
    );
    fixture.apply_class("db", &(postgres.build_class_entries("creds/app") + &entry));
    wait_until("the slow credential is written", || {
        pod.get_volume_directory().join("slow").exists()
    });
    assert_eq!(pod.read_file("username"), user);
    assert!(postgres.accepts_login(&user, &password));
}

#[test]
fn renewable_lease_is_kept_when_lookup_is_denied() {
    let fixture = TestFixture::with_vault("no-lookup", || VaultServer::start(""));
    let postgres = PostgresServer::start(&fixture, "12s", "1h");
    fixture.write_role(&fixture.name, json!({"token_no_default_policy": true}));
    fixture.set_granted_paths(&[
        &format!("{}/creds/app", postgres.mount),
        "sys/leases/renew",
        "auth/token/*",
    ]);
    fixture.apply_class_with(
        "db",
        &postgres.build_class_entries("creds/app"),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let _pod = fixture.create_pod("app", "db").wait_until_running();
    wait_until("the lease has been renewed twice", || {
        fixture.vault.count_requests("sys/leases/renew") >= 2
    });
    assert!(fixture.vault.count_requests("sys/leases/lookup") >= 2);
    assert_eq!(
        fixture
            .vault
            .count_requests(&format!("{}/creds/app", postgres.mount)),
        1
    );
}

#[test]
fn login_attempts_are_bounded_after_role_deletion() {
    let fixture = TestFixture::with_vault("stranded", || VaultServer::start(""));
    fixture.write_role(&fixture.name, json!({"token_ttl": "12s"}));
    let annotations = build_agent_annotations(
        &fixture,
        json!({"agent-inject-token": "true", "service": fixture.vault.address}),
    );
    let _pod = fixture
        .create_pod_from(fixture.build_annotated_pod("app", annotations, json!({})))
        .wait_until_running();
    fixture
        .vault
        .delete(&format!("auth/kubernetes/role/{}", fixture.name));
    wait_until("the token has expired", || {
        fixture.vault.list_token_accessors(&fixture.name).is_empty()
    });
    let logins = fixture.vault.count_requests("auth/kubernetes/login");
    assert!((2..12).contains(&logins), "{logins}");
}

#[test]
fn path_issues_credential_after_kv_engine_is_replaced_by_database_engine() {
    let fixture = TestFixture::new("replaced");
    let mount = fixture.enable_engine("db", json!({"type": "kv"}));
    fixture
        .vault
        .write(&format!("{mount}/creds/app"), json!({"username": "static"}));
    let entry =
        format!("- {{objectName: user, secretPath: {mount}/creds/app, secretKey: username}}");
    fixture.apply_class_with(
        "db",
        &entry,
        json!({"parameters": {"refreshInterval": "24h"}}),
    );
    let pod = fixture.create_pod("app", "db").wait_until_running();
    pod.wait_for_class_status("db");

    fixture.vault.delete(&format!("sys/mounts/{mount}"));
    let postgres = PostgresServer::start(&fixture, "1h", "2h");
    let _ = fixture.run_refresh("pod/app");
    wait_until("the pod has a user", || {
        postgres.has_user(&pod.read_file("user"))
    });
}
