//! Mount errors. The pod's FailedMount Event names what failed and what to change.

use keymount_harness::*;

#[test]
fn each_misconfiguration_has_distinct_mount_error() {
    let fixture = TestFixture::new("mistakes");
    let name = &fixture.name;
    let valid_entry = fixture.write_secret_entry("file", "x");
    let path = fixture.write_kv_secret("app", json!({"username": "u", "password": "p"}));
    fixture.write_role(
        &format!("{name}-bound"),
        json!({"bound_service_account_names": "someone"}),
    );
    fixture.write_role(&format!("{name}-audience"), json!({"audience": "nobody"}));
    let build_entry =
        |path: &str, fields: &str| format!("- {{objectName: file, secretPath: {path}, {fields}}}");
    let cases = [
        (
            "role",
            valid_entry.clone(),
            json!({"roleName": "absent"}),
            vec![
                "cannot log in: the role does not exist",
                "create auth/kubernetes/role/absent",
            ],
        ),
        (
            "bound",
            valid_entry.clone(),
            json!({"roleName": format!("{name}-bound")}),
            vec![
                "not bound to this service account",
                "add app and its namespace",
            ],
        ),
        (
            "audience",
            valid_entry.clone(),
            json!({"roleName": format!("{name}-audience")}),
            vec!["expects another audience", "vault.audiences"],
        ),
        (
            "no-token",
            valid_entry.clone(),
            json!({"audience": "unlisted"}),
            vec!["no token for the audience", "vault.audiences={unlisted}"],
        ),
        (
            "mount",
            valid_entry.clone(),
            json!({"vaultAuthMountPath": "absent"}),
            vec!["Check that auth/absent exists"],
        ),
        (
            "denied",
            build_entry("secret/theirs", "optional: true"),
            json!({}),
            vec![
                "cannot read secret/data/theirs: permission denied",
                "capabilities = [\"read\"]",
            ],
        ),
        (
            "path",
            build_entry(&format!("{path}-absent"), ""),
            json!({}),
            vec!["app-absent: nothing is stored there"],
        ),
        (
            "key",
            build_entry(&path, "secretKey: pasword"),
            json!({}),
            vec!["has no key \"pasword\"; its keys are \"password\", \"username\""],
        ),
        (
            "encoding",
            build_entry(&path, "secretKey: password, encoding: hex"),
            json!({}),
            vec!["\"password\" is not hex"],
        ),
        (
            "certificate",
            valid_entry.clone(),
            json!({"vaultCACertPath": "/vault/tls/other-ca.crt"}),
            vec!["certificate check failed", "vault.caCert"],
        ),
        (
            "down",
            valid_entry.clone(),
            json!({"vaultAddress": format!("https://{HOST}:{}", find_free_port())}),
            vec!["Vault is unreachable", "refused"],
        ),
    ];
    let pods = cases.each_ref().map(|(case, objects, parameters, _)| {
        fixture.apply_class_with(case, objects, json!({"parameters": parameters}));
        fixture.create_pod(case, case)
    });
    let pod_without_class = fixture.create_pod("classless", "absent");

    for (pod, (case, _, _, expected)) in pods.iter().zip(&cases) {
        let message = pod.wait_for_mount_error();
        assert_contains_all(&message, expected);
        assert_contains_all(
            &message,
            &[
                &format!("SecretProviderClass \"{case}\": file \"file\""),
                "(role \"",
                " at auth/",
                &format!("service account {name}/app"),
            ],
        );
    }
    assert_contains_all(
        &pod_without_class.wait_for_mount_error(),
        &[&format!(
            "SecretProviderClass \"absent\" does not exist in namespace {name}"
        )],
    );
    assert!(
        chart::get_node_metric(
            "node_publish_error_total{os_type=\"linux\",provider=\"vault\",error_type=\"MissingKey\"}"
        ) >= 1.0
    );
}

#[test]
fn manifest_cannot_bypass_admin_allowlists() {
    let fixture = TestFixture::new("guards");
    let valid_entry = fixture.write_secret_entry("file", "x");
    let escaping = format!(
        "- {{objectName: d, secretPath: {}, format: files}}",
        fixture.write_kv_secret("keys", json!({"../../out": "x"}))
    );
    let too_many_entries = "- {objectName: a, secretPath: b}\n".repeat(2000);
    let token = "/var/run/secrets/kubernetes.io/serviceaccount/token";
    let cases = [
        (
            "address",
            &valid_entry,
            json!({"vaultAddress": "https://other.test:8200/"}),
            "vault.allowedAddresses={https://other.test:8200}",
        ),
        (
            "skip",
            &valid_entry,
            json!({"vaultSkipTLSVerify": "true"}),
            "vault.allowSkipVerify=true",
        ),
        (
            "ca",
            &valid_entry,
            json!({"vaultCACertPath": "/etc/tls/ca.crt"}),
            "vault.caCertAliases={/etc/tls/ca.crt}",
        ),
        (
            "key",
            &valid_entry,
            json!({
                "vaultTLSClientCertPath": "/vault/tls/tls.crt",
                "vaultTLSClientKeyPath": format!("/vault/tls/../..{token}"),
            }),
            "not a file that the admin mounted",
        ),
        (
            "name",
            &valid_entry.replace("objectName: file", "objectName: ../file"),
            json!({}),
            "cannot name a file in the volume",
        ),
        (
            "keys",
            &escaping,
            json!({}),
            "the key \"../../out\" cannot name a file",
        ),
        (
            "many",
            &too_many_entries,
            json!({}),
            "from 1 to 1024 entries",
        ),
    ];
    let pods = cases.each_ref().map(|(case, objects, parameters, _)| {
        fixture.apply_class_with(case, objects, json!({"parameters": parameters}));
        fixture.create_pod(case, case)
    });
    fixture.apply_class("plain", &valid_entry);
    let overriding = fixture.create_pod_with("override", "plain", |pod| {
        pod["spec"]["volumes"][0]["csi"]["volumeAttributes"]["roleName"] = "admin".into()
    });
    let writable = fixture.create_pod_with("writable", "plain", |pod| {
        pod["spec"]["volumes"][0]["csi"]["readOnly"] = false.into()
    });

    for (pod, (.., expected)) in pods.iter().zip(&cases) {
        assert_contains_all(&pod.wait_for_mount_error(), &[expected]);
    }
    assert_contains_all(
        &overriding.wait_for_mount_error(),
        &["volume attribute roleName: a volume cannot override"],
    );
    assert_contains_all(&writable.wait_for_mount_error(), &["readOnly: true"]);

    let mut call = kubelet::CsiCall::new(&fixture, "outside", "app", "plain");
    let outside = tempfile::tempdir().unwrap();
    call.request.target_path = format!("{}/mount", outside.path().display());
    assert_contains_all(
        RUNTIME.block_on(call.publish()).unwrap_err().message(),
        &["is not in a pod's directory"],
    );
    assert_contains_all(
        RUNTIME.block_on(call.unpublish()).unwrap_err().message(),
        &["is not in a pod's directory"],
    );
}
