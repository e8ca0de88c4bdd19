//! `keymount policy`, with the real Vault and kubelet.

mod precedence;

use std::fs;

use keymount_harness::manifests::*;
use keymount_harness::*;

/// A directory of manifests for `keymount policy`, which runs with the fixture's namespace as `-n`.
/// The workloads use the role `<namespace>.app`.
struct PolicySource<'a> {
    fixture: &'a TestFixture,
    directory: tempfile::TempDir,
}

impl<'a> PolicySource<'a> {
    fn new(fixture: &'a TestFixture, objects: &[Value]) -> Self {
        let source = Self {
            fixture,
            directory: tempfile::tempdir().unwrap(),
        };
        source.write_manifests(objects);
        source
    }

    fn write_manifests(&self, objects: &[Value]) {
        fs::write(
            self.directory.path().join("all.yaml"),
            join_documents(objects),
        )
        .unwrap();
    }

    /// Runs `keymount policy <arguments>`, asserts its exit code and that it printed no secret
    /// value, and returns the output.
    #[track_caller]
    fn run_policy(&self, arguments: &str, expected_exit_code: i32) -> String {
        let command = format!("policy {arguments} -n {}", self.fixture.name);
        let arguments: Vec<_> = command.split(' ').collect();
        run_keymount(self.directory.path(), &arguments)
            .assert_redacted("Zq7x")
            .assert_exit_code(expected_exit_code)
    }

    /// Returns the rule ids of the audit findings for `role`.
    fn list_audit_rules(&self, role: &str) -> Vec<String> {
        let report: Value =
            serde_json::from_str(&self.run_policy("audit . --format json", 1)).unwrap();
        get_array(&report["findings"])
            .iter()
            .filter(|item| item["role"] == role)
            .map(|item| get_string(&item["rule"]))
            .collect()
    }

    fn get_role_path(&self) -> String {
        format!("auth/kubernetes/role/{}.app", self.fixture.name)
    }

    fn get_policy_path(&self) -> String {
        format!(
            "sys/policies/acl/keymount.kubernetes.{}.app",
            self.fixture.name
        )
    }

    /// Returns the capabilities that Vault reports on `path` for the role's policies.
    fn get_capabilities(&self, path: &str) -> String {
        let vault = &self.fixture.vault;
        let role = self.fixture.vault.read(&self.get_role_path());
        let token = vault.write(
            "auth/token/create",
            json!({"policies": role["data"]["token_policies"], "ttl": "1m"}),
        );
        let response = vault.write(
            "sys/capabilities",
            json!({"token": token["auth"]["client_token"], "paths": [path]}),
        );
        Vec::from_iter(get_array(&response["capabilities"]).iter().map(get_string)).join(" ")
    }
}

/// Builds an injected pod with one `vault:` variable for each of `references`.
fn build_pod_with_references(fixture: &TestFixture, references: &[String]) -> Value {
    let env = references.iter().enumerate().map(
        |(index, item)| json!({"name": format!("V{index}"), "value": format!("vault:{item}")}),
    );
    fixture.build_annotated_pod(
        "web",
        json!({"keymount.dev/inject": "true"}),
        json!({"env": Vec::from_iter(env)}),
    )
}

/// Replaces the fixture's policy with `rules`, as an administrator would without keymount.
fn write_unmanaged_policy(fixture: &TestFixture, rules: &[(&str, &[&str])]) {
    let rules = rules.iter().map(|(path, capabilities)| {
        format!("path {path:?} {{ capabilities = {capabilities:?} }}\n")
    });
    fixture.vault.write(
        &format!("sys/policies/acl/{}", fixture.name),
        json!({"policy": String::from_iter(rules)}),
    );
}

#[test]
fn applied_policies_are_sufficient_minimal_and_deleted_with_their_source() {
    let fixture = TestFixture::new("policy");
    let name = &fixture.name;
    let vault = &fixture.vault;
    vault.delete(&format!("auth/kubernetes/role/{name}"));
    let kv_v1_mount = fixture.enable_engine("old", json!({"type": "kv"}));
    let pki = fixture.enable_pki();
    let db = fixture.write_kv_secret("db", json!({"password": "Zq7x1"}));
    let special_path = format!("{kv_v1_mount}/é \"a+b");
    vault.write(&special_path, json!({"key": "Zq7x2"}));
    let objects = format!(
        "{}- {{objectName: list, secretPath: secret/{name}, method: LIST}}\n\
         - {{objectName: put, secretPath: secret/{name}/put, method: PUT, secretArgs: {{a: b}}}}\n",
        fixture.build_certificate_entries(&pki, "1h")
    );
    let spec = json!({
        "spec": {
            "provider": "vault",
            "parameters": {"roleName": format!("{name}.app"), "objects": objects},
        },
    });
    let class = build_object(
        "secrets-store.csi.x-k8s.io/v1",
        "SecretProviderClass",
        "c",
        spec,
    );
    let pod = build_pod_with_references(
        &fixture,
        &[
            format!("secret/{name}/db#password"),
            format!("{special_path}#key"),
        ],
    );
    let pod = pod.with_patch(json!({"metadata": {"annotations": {"keymount.dev/class": "c"}}}));
    let source = PolicySource::new(&fixture, &[class.clone(), pod.clone()]);

    assert_contains_all(
        &source.run_policy("apply .", 1),
        &[
            &format!("+ {db} [read]  ! new, for Pod {name}/web"),
            "--yes",
        ],
    );
    assert!(vault.try_call("GET", &source.get_role_path(), "").is_err());
    source.run_policy("apply . --yes", 0);
    assert_eq!(source.run_policy("apply .", 0), "Vault is up to date.\n");
    fixture.apply_manifest(class);
    fixture.create_pod_from(pod).wait_until_running();
    for (path, expected) in [
        (&db, "read"),
        (&special_path, "read"),
        (&format!("{db}2"), "deny"),
        (&format!("{pki}/issue/web"), "update"),
    ] {
        assert_eq!(source.get_capabilities(path), expected, "{path}");
    }
    assert_eq!(
        source.run_policy("generate --from-cluster", 0),
        source.run_policy("generate .", 0)
    );
    vault.write(
        &format!("sys/policies/acl/{name}"),
        json!({"policy": source.run_policy("generate .", 0)}),
    );

    // The audit may also report the unrestricted roles of other tests.
    let count_issued = || {
        read_log_entries(
            &get_lab_path("log/vault-audit.log"),
            &format!("\"path\":\"{pki}/issue/web\""),
        )
        .len()
    };
    let before = count_issued();
    let report = run_keymount(source.directory.path(), &["policy", "audit", "-n", name]).output;
    assert!(report.contains("0 errors"), "{report}");
    assert!(!report.contains(name), "{report}");
    assert_eq!(count_issued(), before, "{report}");

    fixture.apply_manifest(
        build_deployment("idle", 0)
            .with_patch(json!({"spec": {"template": {"spec": {"serviceAccountName": "app"}}}})),
    );
    let report: Value =
        serde_json::from_str(&source.run_policy(&format!("who secret/{name}/db --format json"), 0))
            .unwrap();
    let readers = get_array(&report["readers"])
        .iter()
        .filter(|item| item["role"] == format!("{name}.app"));
    let readers = Vec::from_iter(
        readers.map(|item| json!([item["workload"]["name"], item["can"], item["asks"]])),
    );
    assert_eq!(
        readers,
        [json!(["idle", true, false]), json!(["web", true, true])]
    );

    let other = PolicySource::new(&fixture, &[]);
    let reduced_manifests = [build_pod_with_references(
        &fixture,
        &[format!("{db}#password")],
    )];
    other.run_policy("apply . --yes", 0);
    other.write_manifests(&reduced_manifests);
    assert_contains_all(
        &other.run_policy("apply . --yes", 1),
        &["another source", "--adopt"],
    );
    source.write_manifests(&[
        reduced_manifests[0].clone(),
        fixture.build_pod("lost", "absent"),
    ]);
    assert_contains_all(
        &source.run_policy("apply . --yes", 1),
        &["incomplete", "--partial"],
    );
    assert_eq!(source.get_capabilities(&special_path), "read");
    source.write_manifests(&reduced_manifests);
    source.run_policy("apply . --yes", 0);
    assert_eq!(source.get_capabilities(&special_path), "deny");
    source.write_manifests(&[]);
    source.run_policy("apply . --yes", 0);
    assert!(
        [source.get_role_path(), source.get_policy_path()]
            .iter()
            .all(|path| vault.try_call("GET", path, "").is_err())
    );
}

#[test]
fn unmanaged_policies_are_never_overridden() {
    let fixture = TestFixture::new("policy-hand");
    let name = &fixture.name;
    let vault = &fixture.vault;
    let [path_a, path_b, path_c] =
        ["a", "b/x", "c/x"].map(|item| fixture.write_kv_secret(item, json!({"k": "Zq7x"})));
    let [glob_b, glob_c] = [&path_b, &path_c].map(|path| path.replace("/x", "/*"));
    let source = PolicySource::new(
        &fixture,
        &[build_pod_with_references(
            &fixture,
            &[&path_a, &path_b, &path_c].map(|path| format!("{path}#k")),
        )],
    );
    fixture.write_role(
        &format!("{name}.app"),
        json!({"bound_service_account_names": "app,other", "token_ttl": 600}),
    );
    write_unmanaged_policy(
        &fixture,
        &[(&glob_b, &["read", "update"]), (&glob_c, &["update"])],
    );
    assert_contains_all(
        &source.run_policy("apply . --yes", 1),
        &["not-ours", &format!("- account {name}/other")],
    );
    assert_contains_all(
        &source.run_policy("apply . --yes --adopt", 1),
        &["hidden-rule", &glob_c, "Nothing has changed"],
    );

    write_unmanaged_policy(&fixture, &[(&glob_b, &["read", "update"])]);
    assert_contains_all(
        &source.run_policy("apply . --yes --adopt", 0),
        &[&format!("= {path_b} [read, update] in effect")],
    );
    assert_eq!(
        [&path_a, &path_b, &path_c].map(|path| source.get_capabilities(path)),
        ["read", "read update", "read"]
    );

    write_unmanaged_policy(&fixture, &[(&glob_b, &["read"]), (&glob_c, &["deny"])]);
    assert_eq!(
        source.list_audit_rules(&format!("{name}.app")),
        ["overridden-deny", "wildcard"]
    );
    assert_contains_all(
        &source.run_policy("apply . --yes", 1),
        &["denied-by-hand", "Changed 1 role"],
    );
    assert_eq!(source.get_capabilities(&path_c), "deny");

    let generated_policy = get_string(&vault.read(&source.get_policy_path())["data"]["policy"]);
    vault.write(
        &source.get_policy_path(),
        json!({
            "policy": format!("{generated_policy}\npath \"mine\" {{ capabilities = [\"read\"] }}"),
        }),
    );
    assert_contains_all(
        &source.run_policy("apply . --yes", 1),
        &["edited manually", "Nothing has changed"],
    );
    vault.write(
        &source.get_policy_path(),
        json!({"policy": generated_policy}),
    );

    let role_sharing_pod = build_pod_with_references(&fixture, &["login".into()]).with_patch(
        json!({"metadata": {"annotations": {"keymount.dev/role": format!("{name}.app")}}}),
    );
    source.write_manifests(&[
        role_sharing_pod.clone(),
        role_sharing_pod.with_namespace("joiner"),
    ]);
    fs::write(
        source.directory.path().join("limits.txt"),
        "namespaces: {'*': ['secret/{namespace}']}",
    )
    .unwrap();
    assert_contains_all(
        &source.run_policy("apply . --yes --limits limits.txt", 1),
        &["beyond-limits", &glob_b, "Nothing has changed"],
    );

    source.write_manifests(&[]);
    source.run_policy("apply . --yes", 0);
    let role = &vault.read(&source.get_role_path())["data"];
    assert_eq!(
        json!([role["token_policies"], role["token_ttl"]]),
        json!([[name], 600])
    );
}

#[test]
fn removal_keeps_adopted_shared_or_referenced_roles() {
    let fixture = TestFixture::new("policy-spare");
    let name = &fixture.name;
    let vault = &fixture.vault;
    let role = format!("{}.app", fixture.name);
    let local_pod = build_pod_with_references(
        &fixture,
        &[format!(
            "{}#k",
            fixture.write_kv_secret("a", json!({"k": "Zq7x"}))
        )],
    );
    let foreign = json!({
        "metadata": {
            "name": "foreign",
            "annotations": {
                "vault.security.banzaicloud.io/vault-role": "foreign",
                "vault.security.banzaicloud.io/vault-addr": "https://partner.test",
            },
        },
    });
    let source = PolicySource::new(
        &fixture,
        &[
            local_pod.clone(),
            build_pod_with_references(&fixture, &["secret/payroll#k".into()]).with_patch(foreign),
        ],
    );
    fixture.write_role(&role, json!({"token_policies": [], "token_ttl": 600}));
    assert_contains_all(
        &source.run_policy("apply . --yes --adopt", 0),
        &["other-vault", "partner.test"],
    );
    assert_eq!(source.get_capabilities("secret/data/payroll"), "deny");

    let spec = json!({"spec": {"provider": "vault", "parameters": {"roleName": role}}});
    source.write_manifests(&[build_object(
        "secrets-store.csi.x-k8s.io/v1",
        "SecretProviderClass",
        "idle",
        spec,
    )]);
    assert_contains_all(
        &source.run_policy("apply . --yes", 1),
        &["incomplete", "--partial"],
    );
    source.write_manifests(&[]);
    fixture.write_role(
        name,
        json!({"token_policies": [format!("keymount.kubernetes.{role}")]}),
    );
    assert_contains_all(
        &source.run_policy("apply . --yes", 1),
        &["also lists the policy"],
    );
    fixture.write_role(name, json!({}));
    source.run_policy("apply . --yes", 0);
    let remaining_role = &vault.read(&source.get_role_path())["data"];
    assert_eq!(
        json!([
            remaining_role["token_policies"],
            remaining_role["token_ttl"]
        ]),
        json!([[], 600])
    );
}

#[test]
fn audit_reports_missing_and_excess_grants() {
    let fixture = TestFixture::new("policy-audit");
    let name = &fixture.name;
    let role = format!("{}.app", fixture.name);
    let db = fixture.write_kv_secret("db", json!({"password": "Zq7x"}));
    let pki = fixture.enable_pki();
    let references = [
        format!("{db}#pasword"),
        format!("{db}2#k"),
        format!("{pki}/issue/absent#certificate"),
    ];
    let source = PolicySource::new(
        &fixture,
        &[build_pod_with_references(&fixture, &references)],
    );
    assert_eq!(
        source.list_audit_rules(&role),
        [
            "missing-role",
            "missing-path",
            "missing-path",
            "missing-key"
        ]
    );
    assert_eq!(
        source.list_audit_rules(name),
        ["wildcard", "wildcard", "unused-role"]
    );

    source.write_manifests(&[build_pod_with_references(
        &fixture,
        &[format!("{db}#password")],
    )]);
    for (rules, settings, expected) in [
        (
            &[("other", &["read"][..])][..],
            json!({}),
            &["missing-grant", "unused-grant"][..],
        ),
        (&[(&*db, &["read", "delete"])], json!({}), &["unused-grant"]),
        (
            &[(&*db, &["read"])],
            json!({"bound_service_account_names": "other"}),
            &["not-bound", "unused-binding"],
        ),
        (
            &[(&*db, &["read"])],
            json!({"bound_service_account_names": "*"}),
            &["open-role"],
        ),
        (
            &[(&*db, &["read"])],
            json!({"audience": "other"}),
            &["wrong-audience"],
        ),
        (
            &[(&*db, &["read"])],
            json!({"token_no_default_policy": true}),
            &["unrenewable"],
        ),
        (
            &[(&*db, &["read"])],
            json!({"token_no_default_policy": false, "token_type": "batch"}),
            &["unrenewable"],
        ),
    ] {
        write_unmanaged_policy(&fixture, rules);
        fixture.write_role(&role, settings);
        assert_eq!(source.list_audit_rules(&role), expected);
    }
}

#[test]
fn jwt_role_binds_each_service_account_explicitly() {
    let fixture = TestFixture::new("policy-jwt");
    let name = &fixture.name;
    let vault = &fixture.vault;
    vault.write(&format!("sys/auth/{name}"), json!({"type": "jwt"}));
    let keys = json!({
        "jwt_validation_pubkeys": [
            run_command(&["openssl", "pkey", "-pubout", "-in", get_lab_path("pki/sa.key").to_str().unwrap()]),
        ],
    });
    vault.write(&format!("auth/{name}/config"), keys);
    let pod = build_pod_with_references(
        &fixture,
        &[format!(
            "{}#k",
            fixture.write_kv_secret("db", json!({"k": "Zq7x"}))
        )],
    );
    let pod = pod.with_patch(json!({
        "metadata": {
            "annotations": {"keymount.dev/auth-mount": name, "keymount.dev/role": "web"},
        },
    }));
    let other = pod
        .clone()
        .with_namespace("elsewhere")
        .with_patch(json!({"spec": {"serviceAccountName": "other"}}));
    let source = PolicySource::new(&fixture, &[pod.clone(), other]);
    source.run_policy("apply . --yes", 0);
    assert_eq!(source.run_policy("apply .", 0), "Vault is up to date.\n");
    let role = format!("auth/{name}/role/web");
    let mut claims = vault.read(&role)["data"]["bound_claims"].take();
    claims["/kubernetes.io/node/name"] = "lab".into();
    vault.write(
        &role,
        json!({"role_type": "jwt", "bound_claims": claims, "user_claim": "iss"}),
    );
    source.write_manifests(std::slice::from_ref(&pod));
    source.run_policy("apply . --yes", 0);
    claims["sub"] = json!([format!("system:serviceaccount:{name}:app")]);
    let remaining_role = vault.read(&role)["data"].take();
    assert_eq!(remaining_role["bound_claims"], claims);
    assert_eq!(remaining_role["user_claim"], "iss");
    fixture.create_pod_from(pod).wait_until_running();
    fixture.create_service_account("other");
    let jwt = run_command(&[
        "kubectl",
        "-n",
        name,
        "create",
        "token",
        "other",
        "--audience",
        "vault",
    ]);
    let login = vault.try_call(
        "POST",
        &format!("auth/{name}/login"),
        json!({"role": "web", "jwt": jwt.trim()}),
    );
    assert_contains_all(&login.unwrap_err().body, &["claim"]);
}
