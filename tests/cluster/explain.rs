//! `keymount explain`, on pods that fail against a real kubelet and Vault.

use keymount_harness::manifests::ManifestExt;
use keymount_harness::*;

const SECRET_VALUE: &str = "Zq7x-never-shown";

/// Runs `keymount explain`, and asserts that its output does not contain `SECRET_VALUE`.
fn run_explain(
    fixture: &TestFixture,
    pod: &str,
    flags: &[&str],
    variables: &[(&str, &str)],
) -> CommandResult {
    let target = format!("pod/{pod}");
    let arguments = [&["explain", &target, "-n", &fixture.name], flags].concat();
    run_keymount_with_env(&arguments, variables).assert_redacted(SECRET_VALUE)
}

/// Returns the JSON report, and asserts that the exit code is 1 exactly if it names a cause.
fn get_json_report(fixture: &TestFixture, pod: &str, variables: &[(&str, &str)]) -> Value {
    let result = run_explain(fixture, pod, &["--format=json"], variables);
    let report = result.parse_json();
    result.assert_exit_code(if report["cause"].is_null() { 0 } else { 1 });
    report
}

/// Returns the `link` of each step in `state`, without consecutive duplicates.
fn list_check_kinds_in_state(report: &Value, state: &str) -> Vec<String> {
    let steps = get_array(&report["steps"])
        .iter()
        .filter(|step| step["state"] == state);
    let mut links: Vec<_> = steps.map(|step| get_string(&step["link"])).collect();
    links.dedup();
    links
}

/// Creates a Vault token whose policy is the HCL `rules`.
fn create_token(fixture: &TestFixture, name: &str, rules: &str) -> String {
    let policy = format!("{}-{name}", fixture.name);
    fixture.vault.write(
        &format!("sys/policies/acl/{policy}"),
        json!({"policy": rules}),
    );
    let response = fixture.vault.write(
        "auth/token/create",
        json!({"policies": [policy], "display_name": "caller"}),
    );
    get_string(&response["auth"]["client_token"])
}

#[test]
fn explain_reports_first_failed_check_of_each_pod() {
    let fixture = TestFixture::new("explain");
    let name = &fixture.name;
    let pki = fixture.enable_pki();
    let valid_entry = fixture.write_secret_entry("good", SECRET_VALUE);
    let path = format!("secret/data/{name}/good");
    let build_entry =
        |path: &str, fields: &str| format!("- {{objectName: a, secretPath: {path}, {fields}}}");
    let build_pod_with_class = |pod: &str, objects: &str, parameters: Value| {
        fixture.apply_class_with(pod, objects, json!({"parameters": parameters}));
        fixture.build_pod(pod, pod)
    };
    let build_pod_reading = |pod: &str, path: &str, fields: &str| {
        build_pod_with_class(pod, &build_entry(path, fields), json!({}))
    };
    let build_pod_with_role = |pod: &str, settings: Value| {
        fixture.write_role(&format!("{name}-{pod}"), settings);
        build_pod_with_class(
            pod,
            &valid_entry,
            json!({"roleName": format!("{name}-{pod}")}),
        )
    };
    let build_pod_with_volume = |pod: &str, changes: Value| {
        let mut manifest = build_pod_with_class(pod, &valid_entry, json!({}));
        manifest["spec"]["volumes"][0]["csi"] = manifest["spec"]["volumes"][0]["csi"]
            .take()
            .with_patch(changes);
        manifest
    };
    let injected = json!({"keymount.dev/inject": "true", "keymount.dev/role": name});
    let build_container = |key: &str| {
        let reference = format!("vault:secret/{name}/good#{key}");
        json!({"env": [{"name": "A", "value": reference}]})
    };
    let template = json!({
        "vault.hashicorp.com/agent-inject": "true",
        "vault.hashicorp.com/role": name,
        "vault.hashicorp.com/agent-inject-secret-a": "x",
        "vault.hashicorp.com/agent-inject-template-a": r#"{{ range secrets "secret/other" }}{{ . }}{{ end }}"#,
    });
    let deny = format!(r#"path "{path}" {{ capabilities = ["deny"] }}"#);
    fixture.vault.write(
        &format!("sys/policies/acl/{name}-deny"),
        json!({"policy": deny}),
    );
    fixture.create_service_account("gone");
    let webhook_exempt_patch =
        json!({"metadata": {"labels": {"app.kubernetes.io/name": "keymount"}}});
    let unschedulable_patch =
        json!({"spec": {"serviceAccountName": "gone", "nodeSelector": {"no": "node"}}});
    let key = "secretKey: value";
    let mut unmounted = build_pod_with_class("unmounted", &valid_entry, json!({}));
    unmounted["spec"]["containers"][0]["volumeMounts"] = json!([]);

    // These pods fail before kubelet calls keymount's node process.
    let pre_mount_cases = [
        (
            fixture.build_annotated_pod("stray", json!({}), build_container("value")),
            "injector",
            "keymount.dev/inject",
        ),
        (
            fixture.build_annotated_pod("typo", json!({"keymount.dev/injekt": "true"}), json!({})),
            "injector",
            "injekt",
        ),
        (
            fixture
                .build_annotated_pod("unseen", injected.clone(), build_container("value"))
                .with_patch(webhook_exempt_patch),
            "injector",
            "without passing",
        ),
        (
            build_pod_with_volume("driver", json!({"driver": "other.example.com"})),
            "driver",
            "no CSI driver",
        ),
        (
            build_pod_with_class("node", &valid_entry, json!({}))
                .with_patch(json!({"spec": {"nodeName": "absent"}})),
            "driver",
            "node absent",
        ),
        (unmounted, "class", "no container mounts"),
        (
            build_pod_with_class("account", &valid_entry, json!({}))
                .with_patch(unschedulable_patch),
            "account",
            "gone does not exist",
        ),
    ];
    let mount_cases = [
        (
            fixture.build_pod("no-class", "absent"),
            "class",
            "no SecretProviderClass \"absent\"",
        ),
        (
            build_pod_with_volume("writable", json!({"readOnly": false})),
            "class",
            "readOnly: true",
        ),
        (
            build_pod_with_class(
                "address",
                &valid_entry,
                json!({"vaultAddress": "https://other.test"}),
            ),
            "class",
            "vault.allowedAddresses",
        ),
        (
            build_pod_with_class(
                "no-mount",
                &valid_entry,
                json!({"vaultAuthMountPath": "absent"}),
            ),
            "role",
            "auth at auth/absent",
        ),
        (
            build_pod_with_class("no-role", &valid_entry, json!({"roleName": "absent"})),
            "role",
            "role/absent does not exist",
        ),
        (
            build_pod_with_role("unbound", json!({"bound_service_account_names": "other"})),
            "role",
            "does not admit",
        ),
        (
            build_pod_with_role("audience", json!({"audience": "extra"})),
            "audience",
            "expects the audience \"extra\"",
        ),
        (
            build_pod_with_class("no-token", &valid_entry, json!({"audience": "absent"})),
            "audience",
            "kubelet gets pods no token",
        ),
        (
            build_pod_reading("no-grant", "secret/other/a", key),
            "policy",
            "lacks read on secret/data/other/a",
        ),
        (
            build_pod_with_role(
                "denied",
                json!({"token_policies": [name, format!("{name}-deny")]}),
            ),
            "policy",
            "[deny] of policy",
        ),
        (
            fixture.build_annotated_pod("template", template, json!({})),
            "policy",
            "lacks list on secret/metadata/other/",
        ),
        (
            build_pod_reading("no-engine", "absent/a", key),
            "path",
            "no secrets engine",
        ),
        (
            build_pod_reading("no-path", &format!("{path}s"), key),
            "path",
            "nothing is stored",
        ),
        (
            build_pod_reading("no-issuer", &format!("{pki}/issue/absent"), "method: POST"),
            "path",
            "roles/absent",
        ),
        (
            build_pod_reading("no-key", &path, "secretKey: valeu"),
            "key",
            "did you mean \"value\"",
        ),
        (
            fixture.build_annotated_pod("variable", injected, build_container("absent")),
            "key",
            "no key \"absent\"",
        ),
        (
            build_pod_reading("encoding", &path, "secretKey: value, encoding: hex"),
            "node",
            "is not hex",
        ),
    ];
    let assert_cause = |pod: &Value, link: &str, expected: &str| {
        let report = get_json_report(&fixture, &get_string(&pod["metadata"]["name"]), &[]);
        let cause = &report["cause"];
        assert_eq!(cause["link"], link, "{report:#}");
        assert_contains_all(
            &format!(
                "{} {}",
                get_string(&cause["message"]),
                get_string(&cause["fix"])
            ),
            &[expected],
        );
        report
    };
    let pods = mount_cases
        .each_ref()
        .map(|(pod, ..)| fixture.create_pod_from(pod.clone()));
    for (manifest, link, expected) in &pre_mount_cases {
        let pod = fixture.create_pod_from(manifest.clone());
        if pod.name == "account" {
            fixture.delete_object("serviceaccounts/gone");
        }
        assert_cause(manifest, link, expected);
    }
    for (pod, (manifest, link, expected)) in pods.iter().zip(&mount_cases) {
        pod.wait_for_mount_error();
        let report = assert_cause(manifest, link, expected);
        assert!(
            list_check_kinds_in_state(&report, "broken").contains(&"node".into()),
            "{}",
            pod.name
        );
    }
    let output = run_explain(&fixture, "no-grant", &[], &[]).assert_exit_code(1);
    assert_contains_all(
        &output,
        &[
            "▶ broken     policy",
            r#"path "secret/data/other/a" { capabilities = ["read"] }"#,
        ],
    );
    run_explain(&fixture, "absent", &[], &[]).assert_exit_code(2);
}

#[test]
fn explain_describes_healthy_pod_without_issuing_credentials() {
    let fixture = TestFixture::new("explain-well");
    let name = &fixture.name;
    let pki = fixture.enable_pki();
    fixture.apply_class(
        "all",
        &(fixture.write_secret_entry("password", SECRET_VALUE)
            + &fixture.build_certificate_entries(&pki, "1h")),
    );
    let annotations = json!({"keymount.dev/class": "all", "keymount.dev/role": name});
    let env = json!({
        "env": [{"name": "PASSWORD", "value": format!("vault:secret/{name}/password#value")}],
    });
    let pod = fixture
        .create_pod_from(fixture.build_annotated_pod("well", annotations, env))
        .wait_until_running();
    pod.wait_for_class_status("all");
    pod.wait_for_class_status("injected.keymount-env");

    let count_logins_and_issues = || {
        (
            fixture.vault.count_logins(name),
            fixture.vault.count_requests(&format!("{pki}/issue/web")),
        )
    };
    let before = count_logins_and_issues();
    let admin_token = create_token(
        &fixture,
        "admin",
        r#"path "*" { capabilities = ["read", "update"] }"#,
    );
    let report = get_json_report(&fixture, "well", &[("VAULT_TOKEN", &admin_token)]);
    let all_links = [
        "injector", "driver", "class", "account", "vault", "role", "audience", "policy", "path",
        "key", "node",
    ];
    assert_eq!(
        list_check_kinds_in_state(&report, "ok"),
        all_links,
        "{report:#}"
    );
    assert_eq!(
        list_check_kinds_in_state(&report, "unchecked"),
        [""; 0],
        "{report:#}"
    );
    assert_eq!(count_logins_and_issues(), before);

    let [files, variables] = get_array(&report["volumes"]) else {
        panic!("{report:#}")
    };
    let source = format!("secret/data/{name}/password#value");
    assert_eq!(
        files["items"][0],
        json!({"kind": "file", "name": "password", "source": source, "version": "v1"})
    );
    assert_eq!(
        files["items"][2]["source"],
        format!("{pki}/issue/web#private_key")
    );
    assert_eq!(variables["items"][0]["name"], "main: $PASSWORD");
    let output = run_explain(&fixture, "well", &[], &[]).assert_exit_code(0);
    assert_contains_all(
        &output,
        &[
            "Every check passed",
            "keymount-node-",
            "tls.key",
            "$PASSWORD",
            ", expires 2",
        ],
    );
}

#[test]
fn explain_skips_checks_beyond_caller_permissions_and_reports_node_error() {
    let fixture = TestFixture::new("explain-few");
    fixture.apply_class(
        "typo",
        &fixture
            .write_secret_entry("a", SECRET_VALUE)
            .replace("secretKey: value", "secretKey: absent"),
    );
    fixture.create_pod("typo", "typo").wait_for_mount_error();
    let vault_links = ["role", "audience", "policy", "path"].map(String::from);
    let unprivileged_token = create_token(&fixture, "nothing", "# none");
    let home = tempfile::tempdir().unwrap();
    for token in ["", "expired", &unprivileged_token] {
        let report = get_json_report(
            &fixture,
            "typo",
            &[
                ("VAULT_TOKEN", token),
                ("HOME", home.path().to_str().unwrap()),
            ],
        );
        assert!(
            vault_links
                .iter()
                .all(|link| list_check_kinds_in_state(&report, "unchecked").contains(link)),
            "{report:#}"
        );
        assert_contains_all(
            &get_string(&report["cause"]["message"]),
            &["FailedMount", "no key \"absent\""],
        );
    }

    // Listing key names needs no permission to read the values.
    let subkeys_token = create_token(
        &fixture,
        "names",
        r#"path "secret/subkeys/*" { capabilities = ["read"] }"#,
    );
    assert_eq!(
        get_json_report(&fixture, "typo", &[("VAULT_TOKEN", &subkeys_token)])["cause"]["link"],
        "key"
    );

    fixture.run_kubectl(&[
        "create",
        "role",
        "see",
        "--verb=get,list",
        "--resource=pods,events,secretproviderclasses",
    ]);
    let account = format!("--serviceaccount={}:app", fixture.name);
    fixture.run_kubectl(&["create", "rolebinding", "see", "--role=see", &account]);
    let bearer = fixture.run_kubectl(&["create", "token", "app"]);
    let config = write_kubeconfig(home.path(), &format!("https://{HOST}:6443"), bearer.trim());
    let viewer_report = run_explain(
        &fixture,
        "typo",
        &["--context=lab", "--format=json"],
        &[("KUBECONFIG", &config)],
    )
    .parse_json();
    assert_eq!(
        list_check_kinds_in_state(&viewer_report, "unchecked"),
        ["driver", "class", "account", "vault"],
        "{viewer_report:#}"
    );
    assert_eq!(viewer_report["cause"]["link"], "key");

    let other_address = format!("https://{HOST}:{}", find_free_port());
    fixture.apply_class_with(
        "other",
        &fixture.write_secret_entry("a", SECRET_VALUE),
        json!({"parameters": {"vaultAddress": other_address}}),
    );
    fixture.create_pod_with("other", "other", |pod| {
        pod["spec"]["nodeSelector"] = json!({"no": "node"})
    });
    assert_contains_all(
        &run_explain(&fixture, "other", &[], &[]).output,
        &["uses another Vault", &other_address, "unchecked  policy"],
    );
    assert_contains_all(
        &run_explain(&fixture, "other", &["--same-vault"], &[]).output,
        &["ok         policy"],
    );
}

#[test]
fn explain_counts_grant_from_identity_entity() {
    let fixture = TestFixture::new("explain-entity");
    fixture.apply_class("a", &fixture.write_secret_entry("a", SECRET_VALUE));
    fixture.write_role(&fixture.name, json!({"token_policies": "default"}));
    let entity = fixture.vault.write(
        "identity/entity",
        json!({"name": fixture.name, "policies": [fixture.name]}),
    );
    let alias = json!({
        "name": fixture.get_uid("serviceaccounts/app"),
        "canonical_id": entity["data"]["id"],
        "mount_accessor": fixture.vault.read("sys/auth")["data"]["kubernetes/"]["accessor"],
    });
    fixture.vault.write("identity/entity-alias", alias);
    fixture.create_pod("a", "a").wait_until_running();
    let report = get_json_report(&fixture, "a", &[]);
    assert!(report["cause"].is_null(), "{report:#}");
    assert!(
        list_check_kinds_in_state(&report, "ok").contains(&"policy".into()),
        "{report:#}"
    );
}
