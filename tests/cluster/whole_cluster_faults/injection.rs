//! The injector during component failures and certificate rotation, and alongside a legacy
//! injector.

use std::collections::HashSet;

use crate::injector::{build_agent_annotations, build_env, build_keymount_annotations};
use keymount_harness::*;

fn build_pod_with_reference(fixture: &TestFixture, annotations: Value) -> Value {
    let reference = format!(
        "vault:{}#value",
        fixture.write_kv_secret("app", json!({"value": "read"}))
    );
    fixture.build_annotated_pod(
        "app",
        annotations,
        json!({
            "command": ["sh", "-c", "echo $V; trap exit TERM; sleep 9999 & wait"],
            "env": build_env([("V", &reference)]),
        }),
    )
}

/// Sets the node DaemonSet's selector label `test`. `Null` removes it.
fn set_node_selector(selector: Value) {
    let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {"test": selector}}}}});
    call_api(
        "PATCH",
        &format!("/apis/apps/v1/namespaces/{SYSTEM_NAMESPACE}/daemonsets/keymount-node"),
        patch,
    );
}

#[test]
fn container_restarts_with_variables_while_node_process_and_vault_are_down() {
    let fixture = TestFixture::new_exclusive("restart-env");
    let pod = fixture
        .create_pod_from(build_pod_with_reference(
            &fixture,
            build_keymount_annotations(&fixture),
        ))
        .wait_until_running();
    fixture.vault.seal();
    set_node_selector("nowhere".into());
    wait_until("the node process exits", || {
        chart::list_pids("node").is_empty()
    });
    pod.trigger_pod_sync();
    fixture.wait_for_event("app", "FailedMount", "");

    // The container's exit may also kill this command, so its exit code is ignored.
    let _ = try_run_command(
        &[
            "kubectl",
            "-n",
            &fixture.name,
            "exec",
            &pod.name,
            "--",
            "kill",
            "1",
        ],
        "",
    );
    wait_until("the container has restarted", || {
        pod.get_object()["status"]["containerStatuses"][0]["restartCount"] == 1
    });
    let log_after_restart = wait_for_value("the container has logged a line", || {
        Some(pod.read_log()).filter(|log| !log.is_empty())
    });
    fixture.vault.unseal();
    set_node_selector(Value::Null);
    chart::wait_until_ready();
    assert_eq!(log_after_restart, "read\n");
    pod.delete_and_wait();
}

#[test]
fn only_annotated_pods_are_rejected_while_controller_is_down() {
    let fixture = TestFixture::new_exclusive("closed");
    chart::scale_controller(0);
    let results = [
        build_keymount_annotations(&fixture),
        build_agent_annotations(&fixture, json!({})),
    ]
    .map(|annotations| fixture.dry_run_pod(&build_pod_with_reference(&fixture, annotations)));
    fixture
        .create_pod_from(build_pod_with_reference(
            &fixture,
            json!({"vault.hashicorp.com/agent-inject": "false"}),
        ))
        .wait_until_running();
    chart::run_kubectl(&["delete", "pods", "-l", "app.kubernetes.io/component=node"]);
    chart::scale_controller(2);
    for result in results {
        assert_contains_all(
            &result.unwrap_err().message,
            &["failed calling webhook \"inject.keymount.dev\""],
        );
    }
}

#[test]
fn admission_succeeds_during_certificate_and_ca_rotation() {
    let fixture = TestFixture::new_exclusive("rotate");
    let pod = build_pod_with_reference(&fixture, build_keymount_annotations(&fixture));
    let replica_ips: Vec<_> = chart::list_pods("controller")
        .iter()
        .map(|pod| get_string(&pod["status"]["podIP"]))
        .collect();
    let read_certificate_fields = |openssl_flags: &str| {
        let read_from_replica = |ip| {
            run_command(&[
                "sh",
                "-c",
                &format!(
                    "openssl s_client -connect {ip}:8443 </dev/null 2>/dev/null | openssl x509 -noout {openssl_flags}"
                ),
            ])
        };
        replica_ips
            .iter()
            .map(read_from_replica)
            .collect::<HashSet<_>>()
    };
    let admit_until_new = |openssl_flags| {
        let old = read_certificate_fields(openssl_flags);
        wait_until("every replica serves a new certificate", || {
            for _ in 0..25 {
                fixture.dry_run_pod(&pod).unwrap();
            }
            read_certificate_fields(openssl_flags).is_disjoint(&old)
        });
    };
    admit_until_new("-fingerprint");
    chart::run_kubectl(&["delete", "secret", "keymount-controller-ca"]);
    admit_until_new("-ext authorityKeyIdentifier");

    // New replicas force new connections, which verify the certificate.
    chart::run_kubectl(&["rollout", "restart", "deployment/keymount-controller"]);
    wait_until("the old replicas are deleted", || {
        for _ in 0..25 {
            fixture.dry_run_pod(&pod).unwrap();
        }
        let pods = call_api(
            "GET",
            &format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods"),
            Value::Null,
        );
        get_array(&pods["items"])
            .iter()
            .all(|pod| !replica_ips.contains(&get_string(&pod["status"]["podIP"])))
    });
}

#[test]
fn legacy_injector_keeps_its_pods_except_in_labelled_namespaces() {
    let fixture = TestFixture::new_exclusive("rivals");
    let agent = fixture.build_annotated_pod(
        "app",
        build_agent_annotations(&fixture, json!({"agent-inject-secret-app": "kv/app"})),
        json!({}),
    );
    let bank = build_pod_with_reference(
        &fixture,
        json!({"vault.security.banzaicloud.io/vault-role": "r"}),
    );
    let own = build_pod_with_reference(&fixture, build_keymount_annotations(&fixture));
    let get_injected_flags = || {
        [&agent, &bank, &own]
            .map(|pod| fixture.dry_run_pod(pod).unwrap().pod["spec"]["volumes"].is_array())
    };
    assert_eq!(get_injected_flags(), [true, true, true]);

    // The legacy webhooks are registered without rules, so that they are never called.
    let build_webhook = |name| {
        json!({
            "name": name,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "clientConfig": {"service": {"name": "old", "namespace": "default"}},
        })
    };
    let configurations = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    let hooks = [
        build_webhook("vault.hashicorp.com"),
        build_webhook("pods.vault-secrets-webhook.admission.banzaicloud.com"),
    ];
    call_api(
        "POST",
        configurations,
        json!({"metadata": {"name": "old"}, "webhooks": hooks}),
    );
    wait_until("keymount skips the legacy injectors' pods", || {
        get_injected_flags() == [false, false, true]
    });

    run_command(&[
        "kubectl",
        "label",
        "namespace",
        &fixture.name,
        "keymount.dev/inject=enabled",
    ]);
    wait_until("keymount injects all pods in the namespace", || {
        get_injected_flags() == [true, true, true]
    });
    let annotations = [&agent, &bank]
        .map(|pod| fixture.dry_run_pod(pod).unwrap().pod["metadata"]["annotations"].take());
    call_api("DELETE", &format!("{configurations}/old"), Value::Null);
    assert_eq!(
        &annotations[0]["vault.hashicorp.com/agent-inject-status"],
        "injected"
    );
    assert_eq!(
        &annotations[1]["vault.security.banzaicloud.io/mutate"],
        "skip"
    );
}
