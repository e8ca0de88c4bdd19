//! The content, mode and ownership of mounted files.

use keymount_harness::*;

/// Returns whether the PEM private `key` belongs to the PEM `certificate`.
pub(crate) fn is_key_pair(certificate: &str, key: &str) -> bool {
    let public_key = rcgen::KeyPair::from_pem(key)
        .unwrap()
        .public_key_raw()
        .to_vec();
    pem::parse(certificate)
        .unwrap()
        .contents()
        .windows(public_key.len())
        .any(|window| window == public_key)
}

#[test]
fn deployment_and_stateful_set_read_kv_and_pki_secrets() {
    let fixture = TestFixture::new("mount");
    let data = r#"{"text": "größe 🔑\n", "empty": "", "binary": "AP/+\ngA==", "hex": "00fF", "port": 5432,
        "nested": {"z": [1.5, null, true], "a": "<&>"}}"#;
    let v2 = fixture.write_kv_secret("app", data);
    let v1 = fixture.enable_engine("v1", json!({"type": "kv"}));
    let pki = fixture.enable_pki();
    fixture.vault.write(
        &format!("{v1}/app"),
        r#"{"password": "one", "big": 12345678901234567890.10}"#,
    );
    fixture.write_kv_secret("versioned", json!({"value": "old"}));
    let versioned = fixture.write_kv_secret("versioned", json!({"value": "new"}));
    let issue = format!("secretPath: {pki}/issue/web, method: POST");
    let objects = format!(
        "{}
- {{objectName: chain, {issue}, secretKey: ca_chain, format: pem}}
- {{objectName: other.crt, {issue}, secretKey: certificate, secretArgs: {{common_name: other.test}}}}
- {{objectName: other.key, {issue}, secretKey: private_key}}
- {{objectName: ca.pem, secretPath: {pki}/ca/pem}}
- {{objectName: text, secretPath: {v2}, secretKey: text}}
- {{objectName: empty, secretPath: /v1/{v2}, secretKey: empty}}
- {{objectName: sub/binary, secretPath: {v2}, secretKey: binary, encoding: Base64}}
- {{objectName: sub/hex, secretPath: {v2}, secretKey: hex, encoding: hex, filePermission: 0600}}
- {{objectName: big, secretPath: {v1}/app, secretKey: big}}
- {{objectName: a-port, secretPath: {v2}, secretKey: port}}
- {{objectName: nested, secretPath: {v2}, secretKey: nested}}
- {{objectName: short, secretPath: secret/{}/versioned, secretKey: value}}
- {{objectName: pinned, secretPath: '{versioned}?version=1', secretKey: value}}
- {{objectName: v1, secretPath: {v1}/app, secretKey: password}}
- {{objectName: whole, secretPath: {v1}/app}}",
        fixture.build_certificate_entries(&pki, "1h"),
        fixture.name
    );
    fixture.apply_class("all", &objects);
    fixture.apply_workload("Deployment", "web", "all", 1, |_| {});
    fixture.apply_workload("StatefulSet", "db", "all", 1, |_| {});

    let ca = get_string(&fixture.vault.read(&format!("{pki}/cert/ca"))["data"]["certificate"]);
    for pod in ["web", "db"]
        .into_iter()
        .flat_map(|app| fixture.wait_for_replicas(app, 1, |_| true))
    {
        assert_eq!(
            pod.exec_bytes("cd /secrets; cat sub/binary sub/hex"),
            [0, 0xff, 0xfe, 0x80, 0, 0xff]
        );
        assert_eq!(
            pod.exec_shell(
                "cd /secrets; for f in text empty a-port big nested short pinned v1; do cat $f; echo -n '|'; done"
            ),
            "größe 🔑\n||5432|12345678901234567890.10|{\"a\":\"\\u003c\\u0026\\u003e\",\"z\":[1.5,null,true]}|new|old|one|"
        );
        let full_response = pod.read_file("whole");
        assert!(
            full_response.starts_with(r#"{"request_id":""#),
            "{full_response}"
        );
        assert!(full_response.ends_with(r#""lease_id":"","lease_duration":2764800,"renewable":false,"data":{"big":12345678901234567890.10,"password":"one"},"warnings":null,"mount_type":"kv"}"#), "{full_response}");
        assert!(is_key_pair(
            &pod.read_file("tls.crt"),
            &pod.read_file("tls.key")
        ));
        assert!(is_key_pair(
            &pod.read_file("other.crt"),
            &pod.read_file("other.key")
        ));
        assert_ne!(pod.read_file("tls.key"), pod.read_file("other.key"));
        assert_eq!(pod.read_file("chain"), format!("{}\n", ca.trim()));
        assert_eq!(pod.read_file("ca.pem").trim(), ca.trim());

        assert_eq!(
            pod.exec_shell("cd /secrets; stat -Lc '%a %u:%g' text sub/hex; readlink text"),
            "644 0:0\n600 0:0\n..data/text\n"
        );
        assert_contains_all(
            &pod.exec_shell("grep ' /secrets ' /proc/mounts"),
            &["tmpfs ro,", "size="],
        );
        assert_contains_all(
            &run_command(&[
                "findmnt",
                "-no",
                "OPTIONS",
                pod.get_volume_directory().to_str().unwrap(),
            ]),
            &["nosuid,nodev,noexec"],
        );
        let status = pod.wait_for_class_status("all");
        assert_eq!(status["metadata"]["ownerReferences"][0]["uid"], pod.uid);
        assert_eq!(
            status["metadata"]["labels"]["internal.secrets-store.csi.k8s.io/node-name"],
            "lab"
        );
        assert_eq!(status["status"]["mounted"], true);
        assert_eq!(
            status["status"]["objects"][0],
            json!({"id": "a-port", "version": "v1"})
        );
        assert_eq!(
            status["status"]["targetPath"],
            pod.get_volume_directory().to_str().unwrap()
        );
    }
}

#[test]
fn formats_expand_all_keys_and_paths_expand_pod_fields() {
    let fixture = TestFixture::new("formats");
    let path = fixture.write_kv_secret("app", json!({"db-user": "it's $me", "port": 5432}));
    for index in 0..2 {
        fixture.write_kv_secret(
            &format!("node-{index}"),
            json!({"key": format!("key {index}")}),
        );
    }
    let objects = format!(
        "
- {{objectName: keys, secretPath: {path}, format: files}}
- {{objectName: app.env, secretPath: {path}, format: dotenv}}
- {{objectName: app.json, secretPath: {path}, format: json}}
- {{objectName: app.yaml, secretPath: {path}, format: yaml}}
- {{objectName: app.properties, secretPath: {path}, format: properties}}
- {{objectName: no-path, secretPath: {path}-absent, secretKey: x, optional: true}}
- {{objectName: no-key, secretPath: {path}, secretKey: absent, optional: true}}
- secretPath: secret/{{pod.namespace}}/node-{{pod.index}}
  format: files
- objectName: by-name
  secretPath: secret/{{pod.namespace}}/{{pod.name}}
  secretKey: key"
    );
    fixture.apply_class("all", &objects);
    fixture.apply_workload("StatefulSet", "node", "all", 2, |_| {});

    for (index, pod) in fixture
        .wait_for_replicas("node", 2, |_| true)
        .iter()
        .enumerate()
    {
        assert_eq!(
            pod.exec_shell("ls /secrets | xargs"),
            "app.env app.json app.properties app.yaml by-name key keys\n"
        );
        assert_eq!(pod.read_file("key"), format!("key {index}"));
        assert_eq!(pod.read_file("by-name"), format!("key {index}"));
        assert_eq!(pod.read_file("keys/db-user"), "it's $me");
        assert_eq!(pod.read_file("keys/port"), "5432");
        assert_eq!(
            pod.exec_shell(". /secrets/app.env; echo \"$db_user $port\""),
            "it's $me 5432\n"
        );
        assert_eq!(
            pod.read_file("app.json"),
            "{\"db-user\":\"it's $me\",\"port\":5432}\n"
        );
        assert_eq!(
            pod.read_file("app.yaml"),
            "\"db-user\": \"it's $me\"\n\"port\": 5432\n"
        );
        assert_eq!(
            pod.read_file("app.properties"),
            "db-user=it's $me\nport=5432\n"
        );
    }
}

#[test]
fn restricted_pod_reads_group_readable_file() {
    let fixture = TestFixture::new("restricted");
    run_command(&[
        "kubectl",
        "label",
        "namespace",
        &fixture.name,
        "pod-security.kubernetes.io/enforce=restricted",
    ]);
    fixture.apply_class(
        "app",
        &fixture
            .write_secret_entry("token", "for the group")
            .replace('}', ", filePermission: 0440}"),
    );
    let pod = fixture.create_pod_with("app", "app", |pod| {
        pod["spec"]["securityContext"] = json!({
            "runAsNonRoot": true,
            "runAsUser": 1000,
            "runAsGroup": 1000,
            "fsGroup": 2000,
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        pod["spec"]["containers"][0]["securityContext"] =
            json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    });
    assert_eq!(
        pod.wait_until_running()
            .exec_shell("id -u; stat -Lc '%a %u:%g' /secrets/token; cat /secrets/token"),
        "1000\n440 0:2000\nfor the group"
    );
}

#[test]
fn class_tolerates_whitespace_and_bom_and_warns_about_unknown_fields() {
    let fixture = TestFixture::new("saved");
    let path = fixture.write_kv_secret("app", json!({"value": "same"}));
    let class = format!(
        r#"apiVersion: secrets-store.csi.x-k8s.io/v1alpha1
kind: SecretProviderClass
metadata: {{name: app}}
spec:
  provider: "vault "
  parameters:
    roleName: " {} "
    vaultAdress: https://elsewhere.test
    objects: |
      - objectName: " plain "
        secretPath: " {path} "
        secretKey: "value "
        filePermission: 0600   
        encodng: hex
      - {{objectName: quoted, secretPath: {path}, secretKey: value, filePermission: "0600"}}
      - {{objectName: decimal, secretPath: {path}, secretKey: value, filePermission: 384}}
"#,
        fixture.name
    );
    fixture.apply_manifest(format!("\u{feff}{}", class.replace('\n', "\r\n")));
    let pod = fixture.create_pod("app", "app").wait_until_running();
    assert_eq!(
        pod.exec_shell("cd /secrets; stat -Lc %a plain quoted decimal; cat plain quoted decimal"),
        "600\n600\n600\nsamesamesame"
    );
    assert_contains_all(
        &fixture.wait_for_event("app", "ClassWarning", ""),
        &[
            "\"vaultAdress\"",
            "mean \"vaultAddress\"",
            "\"encodng\"",
            "mean \"encoding\"",
        ],
    );
}

#[test]
fn role_accepts_any_audience_requested_by_kubelet() {
    let fixture = TestFixture::new("audience");
    let objects = fixture.write_secret_entry("value", "read");
    let api_audience = "https://kubernetes.default.svc";
    let cases = [
        ("default", api_audience, Value::Null),
        ("named", api_audience, api_audience.into()),
        ("extra", "extra", "extra".into()),
    ];
    let pods = cases.map(|(name, role_audience, class_audience)| {
        let role = format!("{}-{name}", fixture.name);
        fixture.write_role(&role, json!({"audience": role_audience}));
        fixture.apply_class_with(
            name,
            &objects,
            json!({"parameters": {"roleName": role, "audience": class_audience}}),
        );
        fixture.create_pod(name, name)
    });
    for pod in pods {
        assert_eq!(pod.wait_until_running().read_file("value"), "read");
    }
}

#[test]
fn jwt_role_logs_in_per_pod_and_openbao_parameters_are_accepted() {
    let fixture = TestFixture::new("jwt");
    let public_key = run_command(&[
        "openssl",
        "rsa",
        "-pubout",
        "-in",
        get_lab_path("pki/sa.key").to_str().unwrap(),
    ]);
    fixture.vault.write(
        &format!("sys/auth/{}", fixture.name),
        json!({"type": "jwt"}),
    );
    fixture.vault.write(
        &format!("auth/{}/config", fixture.name),
        json!({"jwt_validation_pubkeys": public_key}),
    );
    let role = json!({
        "role_type": "jwt",
        "user_claim": "sub",
        "bound_audiences": "vault",
        "token_policies": fixture.name,
        "bound_claims": {"/kubernetes.io/pod/name": "allowed"},
    });
    fixture
        .vault
        .write(&format!("auth/{0}/role/{0}", fixture.name), role);
    let parameters = json!({"baoAuthMountPath": fixture.name, "vaultAuthMountPath": "outranked"});
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "read"),
        json!({"provider": "openbao", "parameters": parameters}),
    );

    let allowed = fixture.create_pod("allowed", "app");
    let other = fixture.create_pod("other", "app");
    assert_eq!(allowed.wait_until_running().read_file("value"), "read");
    assert_contains_all(&other.wait_for_mount_error(), &["not bound"]);
}
