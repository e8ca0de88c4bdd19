//! Which pods the webhook rejects, warns about, or leaves unchanged.

use super::*;

#[test]
fn invalid_annotation_or_reference_is_rejected_by_name() {
    let fixture = TestFixture::new("refuse");
    let build_agent_pod = |name: &str, value: &str| {
        fixture.build_annotated_pod(
            "app",
            build_agent_annotations(
                &fixture,
                json!({"agent-inject-secret-app": "kv/app", name: value}),
            ),
            json!({}),
        )
    };
    let build_keymount_pod = |extra_annotations, container| {
        fixture.build_annotated_pod(
            "app",
            merge_json(build_keymount_annotations(&fixture), extra_annotations),
            container,
        )
    };
    let build_pod_with_variable =
        |value| build_keymount_pod(json!({}), json!({"env": build_env([("V", value)])}));
    let build_bank_vaults_pod = |name: &str| {
        fixture.build_annotated_pod(
            "app",
            json!({
                "vault.security.banzaicloud.io/vault-role": "r",
                format!("vault.security.banzaicloud.io/{name}"): "true",
            }),
            json!({}),
        )
    };
    for (pod, expected) in [
        (
            build_agent_pod(
                "agent-inject-template-app",
                "ok\n  {{ with secrt \"p\" }}{{ end }}",
            ),
            vec!["agent-inject-template-app", "line 2", "secrt"],
        ),
        (
            build_agent_pod("agent-inject-template-app", "{{ file \"/etc/passwd\" }}"),
            vec!["agent-inject-template-app", "file"],
        ),
        (
            build_agent_pod("agent-inject", "yep"),
            vec!["agent-inject: must be \"true\" or \"false\""],
        ),
        (
            build_agent_pod("role", ""),
            vec!["vault.hashicorp.com/role: is required"],
        ),
        (
            build_agent_pod("agent-inject-file-app", "../../etc/x"),
            vec!["agent-inject-file-app", "cannot name a file"],
        ),
        (
            build_agent_pod("agent-inject-perms-app", "rw"),
            vec!["agent-inject-perms-app: must be an octal mode"],
        ),
        (
            build_agent_pod("agent-inject-command-app", "kill -HUP 1"),
            vec![
                "agent-inject-command-app",
                "keymount.dev/on-change: restart",
            ],
        ),
        (
            build_agent_pod("agent-configmap", "agent"),
            vec!["agent-configmap: there is no agent"],
        ),
        (
            build_agent_pod("agent-cache-enable", "true"),
            vec!["agent-cache-enable", "agent-inject-token"],
        ),
        (
            build_agent_pod("agent-enable-quit", "true"),
            vec!["agent-enable-quit", "a Job ends by itself"],
        ),
        (
            build_agent_pod("agent-json-patch", "[]"),
            vec!["agent-json-patch"],
        ),
        (
            build_agent_pod("auth-type", "aws"),
            vec!["auth-type: must be kubernetes or jwt"],
        ),
        (
            build_agent_pod("auth-config-token-path", "/etc/shadow"),
            vec!["auth-config-token-path: must lead to a projected"],
        ),
        (
            build_agent_pod("service", "https://other.test"),
            vec![
                "vault.hashicorp.com/service",
                "vault.allowedAddresses={https://other.test}",
            ],
        ),
        (
            build_agent_pod("proxy-address", "http://other.test"),
            vec!["vault.allowedProxies={http://other.test}"],
        ),
        (
            build_agent_pod("tls-skip-verify", "true"),
            vec!["tls-skip-verify", "vault.allowSkipVerify=true"],
        ),
        (
            build_agent_pod("ca-cert", "/etc/keymount/client/tls.key"),
            vec!["ca-cert", "not a file that the admin mounted"],
        ),
        (
            build_agent_pod("agent-run-as-same-user", "true"),
            vec!["must set its own securityContext.runAsUser"],
        ),
        (
            build_agent_pod("agent-inject-template-file-app", "/t/app"),
            vec!["must be a file in a ConfigMap volume"],
        ),
        (
            build_keymount_pod(json!({"keymount.dev/rol": "x"}), json!({})),
            vec!["keymount.dev/rol", "did you mean \"role\"?"],
        ),
        (
            build_keymount_pod(
                json!({}),
                json!({"envFrom": [{"configMapRef": {"name": "absent"}}]}),
            ),
            vec!["ConfigMap \"absent\": it does not exist yet"],
        ),
        (
            build_pod_with_variable("vault:kv/app#key#latest"),
            vec!["container \"main\", V: the version"],
        ),
        (
            build_pod_with_variable("vault:secret/data/app"),
            vec!["a reference needs a key"],
        ),
        (
            build_pod_with_variable("x${vault:secret/app}"),
            vec!["a reference needs a key"],
        ),
        (
            build_pod_with_variable("a${vault:kv/app#key"),
            vec!["never closed"],
        ),
        (
            build_pod_with_variable("vault:kv/app#${.key | upper}"),
            vec!["a template after `#`"],
        ),
        (
            build_bank_vaults_pod("vault-agent"),
            vec!["banzaicloud.io/vault-agent: no container is added"],
        ),
        (
            build_bank_vaults_pod("transit-key-id"),
            vec!["transit-key-id"],
        ),
    ] {
        assert_contains_all(&fixture.dry_run_pod(&pod).unwrap_err().message, &expected);
    }

    fixture.apply_workload("Deployment", "app", "", 1, |template| {
        *template = build_agent_pod("agent-inject-perms-app", "rw")
    });
    wait_until("the ReplicaSet reports the rejection", || {
        fixture
            .get_object("replicasets")
            .to_string()
            .contains("agent-inject-perms-app: must be an octal mode")
    });
}

#[test]
fn secret_and_config_map_content_is_never_copied_into_pod_spec() {
    let fixture = TestFixture::new("stored");
    let canary = generate_random_hex();
    fixture.create_object(
        "secrets",
        json!({"metadata": {"name": "held"}, "stringData": {"HELD": canary}}),
    );
    let write_reference = format!(">>vault:kv/app#key#{{\"password\":\"{canary}\"}}");
    fixture.create_object(
        "secrets",
        json!({"metadata": {"name": "write"}, "stringData": {"V": write_reference}}),
    );
    let write_from_secret = fixture.build_annotated_pod(
        "app",
        build_keymount_annotations(&fixture),
        json!({"envFrom": [{"secretRef": {"name": "write"}}]}),
    );
    fixture.create_object(
        "configmaps",
        json!({"metadata": {"name": "plain"}, "data": {"app": canary}}),
    );
    let expanded_from_secret = fixture.build_annotated_pod(
        "app",
        build_keymount_annotations(&fixture),
        json!({
            "envFrom": [{"secretRef": {"name": "held"}}],
            "env": build_env([("V", "vault:kv/$(HELD)#key")]),
        }),
    );
    let annotations = build_agent_annotations(
        &fixture,
        json!({"agent-inject-template-file-app": "/t/app", "agent-copy-volume-mounts": "main"}),
    );
    let mut template_from_config_map = fixture.build_annotated_pod(
        "app",
        annotations,
        json!({"volumeMounts": [{"name": "t", "mountPath": "/t"}]}),
    );
    template_from_config_map["spec"]["volumes"] =
        json!([{"name": "t", "configMap": {"name": "plain"}}]);
    for (pod, expected) in [
        (
            expanded_from_secret,
            "must have its value in the pod's own env",
        ),
        (template_from_config_map, "makes no Vault request"),
        (write_from_secret, "cannot come from a Secret"),
    ] {
        let message = fixture.dry_run_pod(&pod).unwrap_err().message;
        assert!(message.contains(expected), "{message}");
        assert!(!message.contains(&canary), "{message}");
    }
}

#[test]
fn unresolved_reference_or_unknown_annotation_produces_warning() {
    let fixture = TestFixture::new("warn");
    let admit_with_variable = |value| {
        fixture
            .dry_run_pod(&fixture.build_annotated_pod(
                "app",
                json!({}),
                json!({"env": build_env([("V", value)])}),
            ))
            .unwrap()
    };
    let AdmittedPod { pod, warnings } = admit_with_variable("x${vault:kv/app#key}");
    assert_contains_all(
        &warnings,
        &[
            "V holds a vault: reference that will not be resolved",
            "keymount.dev/inject",
        ],
    );
    assert!(pod["spec"]["volumes"].is_null());
    assert_eq!(admit_with_variable("vault:8200").warnings, "");
    let annotations = merge_json(
        build_keymount_annotations(&fixture),
        json!({"keymount.dev/env-from": "kv/app"}),
    );
    let AdmittedPod { warnings, .. } = fixture
        .dry_run_pod(&fixture.build_annotated_pod(
            "app",
            annotations,
            json!({"env": build_env([("URL", "pg://$(PASS)@db"), ("C", "vault:v1:abc")])}),
        ))
        .unwrap();
    assert_contains_all(
        &warnings,
        &["$(PASS) is not expanded", "C holds transit ciphertext"],
    );
    let AdmittedPod { warnings, .. } = fixture
        .dry_run_pod(&fixture.build_annotated_pod(
            "app",
            build_agent_annotations(&fixture, json!({"agent-prepopulate-only": "true"})),
            json!({}),
        ))
        .unwrap();
    assert_contains_all(
        &warnings,
        &["agent-prepopulate-only", "agent-pre-populate-only"],
    );
}

#[test]
fn mutation_is_minimal_and_idempotent() {
    let fixture = TestFixture::new("twice");
    let container = json!({
        "args": ["$(V)"],
        "env": build_env([("V", "vault:kv/app#key")]),
        "livenessProbe": {"exec": {"command": ["true"]}},
    });
    let annotations = merge_json(
        build_agent_annotations(
            &fixture,
            json!({"agent-inject-secret-app": "kv/app", "agent-share-process-namespace": "true"}),
        ),
        build_keymount_annotations(&fixture),
    );
    let mut manifest = fixture.build_annotated_pod("app", annotations, container);
    manifest["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "plain", "image": "absent.test/no-command"}));
    let admit_pod = |pod: &Value| {
        let pod = fixture.dry_run_pod(pod).unwrap().pod;
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "app", "annotations": pod["metadata"]["annotations"]},
            "spec": pod["spec"],
        })
    };
    let first = admit_pod(&manifest);
    assert_eq!(admit_pod(&first), first);

    let mut reverted_spec = first["spec"].clone();
    let untouched = admit_pod(&merge_json(
        manifest,
        json!({"metadata": {"annotations": {"keymount.dev/inject": "false"}}}),
    ));
    for path in [
        "/containers/0/command",
        "/containers/0/livenessProbe/exec/command",
    ] {
        assert_eq!(
            reverted_spec
                .pointer_mut(path)
                .unwrap()
                .as_array_mut()
                .unwrap()
                .remove(0),
            "/.keymount/bin/keymount-env"
        );
    }
    assert_eq!(
        std::mem::replace(
            &mut reverted_spec["containers"][0]["env"][0]["value"],
            "vault:kv/app#key".into()
        ),
        "${vault:kv/app#key}"
    );
    for (path, field) in [
        ("", "volumes"),
        ("", "shareProcessNamespace"),
        ("/containers/0", "volumeMounts"),
        ("/containers/1", "volumeMounts"),
    ] {
        reverted_spec
            .pointer_mut(path)
            .unwrap()
            .as_object_mut()
            .unwrap()
            .remove(field)
            .unwrap();
    }
    assert_eq!(reverted_spec, untouched["spec"]);

    // This imitates a later webhook that adds a container, after which keymount's is invoked again.
    let mut extended = first.clone();
    extended["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(json!({
            "name": "late",
            "image": "i",
            "command": ["run"],
            "env": build_env([("W", "vault:kv/late#key")]),
        }));
    let extended = admit_pod(&extended);
    assert_eq!(
        extended["spec"]["containers"][0],
        first["spec"]["containers"][0]
    );
    assert_eq!(extended["spec"]["containers"][2]["command"][1], "run");
    assert_eq!(get_array(&extended["spec"]["volumes"]).len(), 3);
    assert!(extended["spec"]["volumes"].to_string().contains("kv/late"));
}
