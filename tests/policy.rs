//! Tests of `keymount policy generate` and the limits file that need no Vault.
//! The others are in `cluster/policy`.

use std::fs;
use std::process::Command;

use keymount_policy::acl::AclPolicy;
use serde_json::{Value, json};

const LIMITS_FILE: &str = "kv2: [kv]\nnamespaces: {'*': ['kv/{namespace}']}";

#[derive(Debug)]
struct CommandOutput {
    exit_code: i32,
    stdout: String,
    stderr: String,
}

/// Runs keymount in a directory that has `objects` in `all.yaml`, and the limits in `limits.txt`.
fn run_keymount(objects: &[Value], arguments: &str) -> CommandOutput {
    let directory = tempfile::tempdir().unwrap();
    let manifests: String = objects
        .iter()
        .map(|object| format!("---\n{object}\n"))
        .collect();
    fs::write(directory.path().join("all.yaml"), manifests).unwrap();
    fs::write(directory.path().join("limits.txt"), LIMITS_FILE).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_keymount"))
        .args(arguments.split(' '))
        .env_clear()
        .current_dir(&directory)
        .output()
        .unwrap();
    CommandOutput {
        exit_code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// Runs `policy generate`, and returns `PATH [CAPABILITIES]` for each rule, then `SEVERITY RULE`
/// for each finding. It asserts that the exit code is 1 exactly if there is an error finding.
fn generate_summary(objects: &[Value], flags: &[&str]) -> Vec<String> {
    let arguments = [&["policy generate . --kv kv=2,old=1 --format json"], flags].concat();
    let output = run_keymount(objects, &arguments.join(" "));
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let findings = report["findings"].as_array().unwrap();
    let has_error = findings
        .iter()
        .any(|finding| finding["severity"] == "error");
    assert_eq!(output.exit_code, if has_error { 1 } else { 0 });

    let mut lines = Vec::new();
    for policy in report["policies"].as_array().unwrap() {
        for rule in policy["rules"].as_array().unwrap() {
            lines.push(format!("{} {}", rule["path"], rule["capabilities"]));
        }
    }
    for finding in findings {
        lines.push(format!("{} {}", finding["severity"], finding["rule"]));
    }
    lines.iter().map(|line| line.replace('"', "")).collect()
}

fn build_workload(kind: &str, namespace: &str, service_account: &str, annotations: Value) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": "web", "namespace": namespace},
        "spec": {
            "replicas": 2,
            "template": {
                "metadata": {"annotations": annotations},
                "spec": {
                    "serviceAccountName": service_account,
                    "containers": [{"name": "main", "command": ["run"]}],
                },
            },
        },
    })
}

/// Returns a Deployment that logs in as the role `web`, and reads the comma-separated `paths`.
fn build_deployment(namespace: &str, service_account: &str, paths: &str) -> Value {
    let annotations = json!({
        "keymount.dev/inject": "true",
        "keymount.dev/role": "web",
        "keymount.dev/env-from": paths,
    });
    build_workload("Deployment", namespace, service_account, annotations)
}

/// Returns the SecretProviderClass `shop/c`, with the role `web`.
fn build_class(objects: Value) -> Value {
    json!({
        "apiVersion": "secrets-store.csi.x-k8s.io/v1",
        "kind": "SecretProviderClass",
        "metadata": {"name": "c", "namespace": "shop"},
        "spec": {
            "provider": "vault",
            "parameters": {"roleName": "web", "objects": objects.to_string()},
        },
    })
}

#[test]
fn each_declaration_syntax_grants_exactly_its_paths() {
    let class = build_class(json!([
        {"objectName": "a", "secretPath": "kv/node-{pod.index}"},
        {"objectName": "b", "secretPath": "old/data/b?version=2"},
        {"objectName": "c", "secretPath": "kv/directory", "method": "LIST"},
        {"objectName": "d", "secretPath": "kv/written", "method": "PUT"},
        {"objectName": "e", "secretPath": "transit/encrypt/k", "method": "POST"},
    ]));
    let template = r#"{{ secret (print "old/" (env "POD_NAME")) }}"#;
    let annotations = json!({
        "keymount.dev/class": "c",
        "keymount.dev/mount-path": "/class",
        "keymount.dev/role": "web",
        "vault.hashicorp.com/agent-inject": "true",
        "vault.hashicorp.com/agent-inject-template-t": template,
    });
    let mut stateful_set = build_workload("StatefulSet", "shop", "web", annotations);
    stateful_set["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "A", "value": "vault:kv/data/{pod.namespace}#a"}]);

    let expected = [
        "kv/data/node-0 [read]",
        "kv/data/node-1 [read]",
        "kv/data/shop [read]",
        "kv/data/written [create,update]",
        "kv/metadata/directory/ [list]",
        "old/data/b [read]",
        "old/web-0 [read]",
        "old/web-1 [read]",
        "transit/encrypt/k [update]",
    ];
    assert_eq!(generate_summary(&[class, stateful_set], &[]), expected);
}

#[test]
fn service_account_that_syncs_class_is_granted_its_paths() {
    let class = build_class(json!([{"objectName": "a", "secretPath": "kv/a"}]));
    let service_account = json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {
            "name": "sync",
            "namespace": "shop",
            "annotations": {"keymount.dev/mirror": "c"},
        },
    });
    assert_eq!(
        generate_summary(&[class.clone(), service_account], &[]),
        ["kv/data/a [read]"]
    );
    assert_eq!(generate_summary(&[class], &[]), ["note unused-class"]);
}

#[test]
fn unresolved_path_is_reported_instead_of_granted_by_wildcard() {
    let with_generated_name = [build_deployment("shop", "web", "kv/{pod.name},kv/a")];
    assert_eq!(
        generate_summary(&with_generated_name, &[]),
        ["kv/data/a [read]", "note computed-path"]
    );

    let without_namespace = [build_deployment("", "web", "kv/{pod.namespace}")];
    assert_eq!(
        generate_summary(&without_namespace, &[]),
        ["error no-namespace"]
    );
    assert_eq!(
        generate_summary(&without_namespace, &["-n", "shop"]),
        ["kv/data/shop [read]"]
    );

    let output = run_keymount(&without_namespace, "policy generate . -n shop");
    assert_eq!(output.exit_code, 2, "{output:?}");
    assert!(output.stderr.contains("--kv kv=2"), "{output:?}");
}

#[test]
fn manifest_text_cannot_inject_pattern_or_hcl() {
    for path in [
        "kv/*",
        "kv/+/a",
        "kv/{{identity.entity.id}}",
        "kv/${a}",
        "kv/%{if}",
    ] {
        let summary = generate_summary(&[build_deployment("shop", "web", path)], &[]);
        assert_eq!(summary, ["error not-literal"], "{path}");
    }
    for (namespace, service_account) in [("*", "web"), ("shop", "*"), ("shop", "a,b")] {
        let summary =
            generate_summary(&[build_deployment(namespace, service_account, "kv/a")], &[]);
        assert_eq!(summary, ["error not-literal"]);
    }

    let path = r#"old/é\" {} path "a+b"#;
    let output = run_keymount(
        &[build_deployment("shop", "web", path)],
        "policy generate . --kv old=1",
    );
    let policy = AclPolicy::parse("p", &output.stdout).unwrap();
    let rule_paths: Vec<_> = policy.rules.iter().map(|rule| &rule.path).collect();
    assert_eq!(rule_paths, [path]);
}

#[test]
fn role_binds_only_service_accounts_that_use_it() {
    let mut objects = vec![
        build_deployment("shop", "web", "kv/a"),
        build_deployment("bank", "api", "kv/a"),
    ];
    let output = run_keymount(&objects, "policy generate . --kv kv=2");
    assert_eq!(output.exit_code, 1, "{output:?}");
    assert_eq!(output.stdout, "");
    assert!(
        output.stderr.contains("would also admit bank/web"),
        "{output:?}"
    );

    let output = run_keymount(&objects, "policy generate . --kv kv=2 --jwt kubernetes");
    let expected_claims =
        r#"{"sub":["system:serviceaccount:bank:api","system:serviceaccount:shop:web"]}"#;
    assert!(output.stdout.contains(expected_claims), "{output:?}");

    objects.extend([
        build_deployment("shop", "api", "kv/a"),
        build_deployment("bank", "web", "kv/a"),
    ]);
    let expected = r#"resource "vault_policy" "keymount_kubernetes_web" {
  name   = "keymount.kubernetes.web"
  policy = <<-EOT
    # For auth/kubernetes/role/web

    path "kv/data/a" {
      capabilities = ["read"]
    }
  EOT
}

resource "vault_kubernetes_auth_backend_role" "keymount_kubernetes_web" {
  backend                          = "kubernetes"
  role_name                        = "web"
  audience                         = "vault"
  bound_service_account_names      = ["api", "web"]
  bound_service_account_namespaces = ["bank", "shop"]
  token_policies                   = [vault_policy.keymount_kubernetes_web.name]
}
"#;
    let arguments = "policy generate . --kv kv=2 --format terraform";
    assert_eq!(run_keymount(&objects, arguments).stdout, expected);
    objects.reverse();
    assert_eq!(run_keymount(&objects, arguments).stdout, expected);
}

#[test]
fn check_and_generate_enforce_limits_despite_waivers_and_shared_roles() {
    let mut waived = build_deployment("shop", "web", "kv/bank/db");
    waived["metadata"]["annotations"] = json!({"keymount.dev/waive": "kv/bank/db: mine"});
    let shared_role = vec![
        build_deployment("shop", "web", "kv/shop/db"),
        build_deployment("bank", "web", "kv/bank/db"),
    ];
    for (objects, expected_exit_code, expected_message) in [
        (
            vec![build_deployment("shop", "web", "kv/data/shop/db")],
            0,
            "",
        ),
        (vec![waived], 1, "requests kv/bank/db"),
        (shared_role, 1, "would get kv/bank/db"),
        (
            vec![build_deployment("", "web", "kv/shop/db")],
            1,
            "has no namespace",
        ),
    ] {
        for command in ["check", "policy generate --kv kv=2"] {
            let output = run_keymount(&objects, &format!("{command} . --limits limits.txt"));
            let messages = output.stdout + &output.stderr;
            assert_eq!(output.exit_code, expected_exit_code, "{messages}");
            assert!(messages.contains(expected_message), "{messages}");
        }
    }
    assert_eq!(
        run_keymount(&[], "check . --limits absent.yaml").exit_code,
        2
    );
}

#[test]
fn generate_fails_for_path_with_unknown_engine() {
    for path in ["secret/shop/cert", "secret/creds/db", "team/app/data/db"] {
        let output = run_keymount(
            &[build_deployment("shop", "web", path)],
            "policy generate . --kv kv=2",
        );
        assert_eq!(output.exit_code, 2, "{path}: {output:?}");
        assert_eq!(output.stdout, "", "{path}");
        assert!(
            output.stderr.contains("depends on its engine"),
            "{path}: {output:?}"
        );
    }
}
