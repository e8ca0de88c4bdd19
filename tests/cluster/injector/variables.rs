//! `vault:` references in a pod's environment.

use std::fs;

use super::*;
use keymount_harness::postgres::PostgresServer;

#[test]
fn references_resolve_in_env_env_from_and_args() {
    let fixture = TestFixture::new("env");
    fixture.write_kv_secret("app", json!({"pass": "old"}));
    let app = fixture.write_kv_secret(
        "app",
        json!({"pass": "short", "password": "long", "port": 5432}),
    );
    let env_from_path =
        fixture.write_kv_secret("all", json!({"FROM_PATH": "path", "PLAIN": "loses"}));
    let format_reference = |key: &str| format!("vault:{app}#{key}");
    fixture.create_object(
        "configmaps",
        json!({
            "metadata": {"name": "config"},
            "data": {
                "MAPPED": format_reference("pass"),
                "ALONE": format_reference("port"),
                "key": format_reference("password"),
            },
        }),
    );
    fixture.create_object(
        "secrets",
        json!({"metadata": {"name": "held"}, "stringData": {"HELD": format_reference("port")}}),
    );
    let mut variables = build_env([
        ("PASS", &format_reference("port")),
        ("EARLY", "a$(PASS)b"),
        ("PASS", &format_reference("pass")),
        ("OLD", &format_reference("pass#1")),
        (
            "INLINE",
            &format!(
                "${{{}}}:${{{}}}",
                format_reference("pass"),
                format_reference("port")
            ),
        ),
        ("URL", "postgres://app:$(PASS)word@db/$(C_MAPPED)"),
        ("NAME", "app"),
        ("BUILT", "vault:secret/{pod.namespace}/$(NAME)#port"),
        ("PLAIN", "vault:8200"),
    ]);
    variables.as_array_mut().unwrap().push(json!({
        "name": "KEYED",
        "valueFrom": {"configMapKeyRef": {"name": "config", "key": "key"}},
    }));
    let container = json!({
        "command": [
            "sh",
            "-c",
            "echo $EARLY $PASS $OLD $INLINE $URL $BUILT $PLAIN $KEYED $C_MAPPED $C_ALONE $HELD $FROM_PATH; echo \"$@\"",
            "sh",
        ],
        "args": ["--node-key", "$(KEYED)", "--key=$(PASS)", "$$(PASS)"],
        "env": variables,
        "envFrom": [
            {"configMapRef": {"name": "config"}, "prefix": "C_"},
            {"secretRef": {"name": "held"}},
        ],
    });
    let annotations = merge_json(
        build_keymount_annotations(&fixture),
        json!({"keymount.dev/env-from": env_from_path}),
    );
    assert_eq!(
        fixture
            .create_pod_from(disable_restart(fixture.build_annotated_pod(
                "app",
                annotations,
                container
            )))
            .wait_for_output(),
        "a5432b short old short:5432 postgres://app:shortword@db/short 5432 vault:8200 long short 5432 5432 path\n--node-key long --key=short $(PASS)\n"
    );
}

#[test]
fn variable_value_is_exact_and_never_persisted() {
    let fixture = TestFixture::new("exact");
    let canary = format!("canary{}", generate_random_hex());
    let path = format!("secret/data/{}/app", fixture.name);
    let value =
        format!("{canary}\n'a' \"b\" $(X) $$ \\ é ${{vault:{path}#other}} vault:{path}#other\n");
    fixture.write_kv_secret("app", json!({"value": value, "other": "never"}));
    let variables = build_env([
        ("X", "never"),
        ("VALUE", &format!("vault:{path}#value")),
        ("OTHER", &format!("vault:{path}#other")),
    ]);
    let container =
        json!({"command": ["sh", "-c", "sleep 9999; true", "$(VALUE)"], "env": variables});
    let pod = fixture
        .create_pod_from(fixture.build_annotated_pod(
            "app",
            build_keymount_annotations(&fixture),
            container,
        ))
        .wait_until_running();

    let process_view = pod.exec_shell("cat /proc/1/environ /proc/1/cmdline");
    assert!(
        process_view.contains(&format!("\0VALUE={value}\0")),
        "{process_view:?}"
    );
    assert!(
        process_view.ends_with(&format!("\0{value}\0")),
        "{process_view:?}"
    );
    let id = get_string(&pod.get_object()["status"]["containerStatuses"][0]["containerID"])
        .replace("containerd://", "");
    let inspected = run_command(&["ctr", "containers", "info", &id]);
    assert!(inspected.contains("VALUE="));
    assert!(!inspected.contains(&canary));
    assert!(!pod.get_object().to_string().contains(&canary));
    assert_eq!(search_node_disk(&[canary]), "");
}

#[test]
fn init_containers_sidecars_probes_and_hooks_receive_own_values() {
    let fixture = TestFixture::new("every");
    let path = fixture.write_kv_secret("app", json!({"init": "1", "sidecar": "2", "main": "3"}));
    let build_container = |name: &str, overrides| {
        let defaults = json!({
            "name": name,
            "image": "lab.test/busybox:1",
            "env": build_env([("KEY", name), ("V", &format!("vault:{path}#$(KEY)"))]),
        });
        merge_json(defaults, overrides)
    };
    let build_probe = |value| {
        json!({
            "exec": {"command": ["sh", "-c", format!("test $V = {value}")]},
            "periodSeconds": 1,
        })
    };
    let build_hook =
        |name| json!({"exec": {"command": ["sh", "-c", format!("echo {name} $V >/proc/1/fd/1")]}});
    let argument_probe =
        json!({"exec": {"command": ["test", "$(V)", "=", "3"]}, "periodSeconds": 1});
    let main = build_container(
        "main",
        json!({
            "readinessProbe": argument_probe,
            "livenessProbe": build_probe(3),
            "lifecycle": {"postStart": build_hook("started"), "preStop": build_hook("stopping")},
        }),
    );
    let mut manifest =
        fixture.build_annotated_pod("app", build_keymount_annotations(&fixture), main);
    manifest["spec"]["initContainers"] = json!([
        build_container("init", json!({"command": ["sh", "-c", "test $V = 1"]})),
        build_container(
            "sidecar",
            json!({
                "command": ["sleep", "9999"],
                "restartPolicy": "Always",
                "startupProbe": build_probe(2),
            })
        ),
    ]);
    manifest["spec"]["terminationGracePeriodSeconds"] = 5.into();
    let pod = fixture.create_pod_from(manifest);
    wait_until("the container is ready", || {
        pod.get_object()["status"]["containerStatuses"][0]["ready"] == true
    });
    let visible = pod.exec_shell("find /.keymount/env -type f | xargs cat");
    assert!(visible.contains("#main"));
    assert!(!visible.contains("#sidecar"));
    fixture.delete_object("pods/app");
    wait_until("both hooks have run", || {
        pod.read_log() == "started 3\nstopping 3\n"
    });
}

#[test]
fn env_binary_runs_in_scratch_image_and_preserves_signals_and_exit_code() {
    let fixture = TestFixture::new("scratch");
    run_command(&[
        "kubectl",
        "label",
        "namespace",
        &fixture.name,
        "pod-security.kubernetes.io/enforce=restricted",
    ]);
    let root = tempfile::tempdir().unwrap();
    fs::copy("/bin/busybox", root.path().join("busybox")).unwrap();
    run_command(&["chmod", "755", root.path().to_str().unwrap()]);
    run_command(&[
        "lab",
        "image",
        "lab.test/scratch:1",
        root.path().to_str().unwrap(),
    ]);
    let container = json!({
        "image": "lab.test/scratch:1",
        "command": [
            "/busybox",
            "sh",
            "-c",
            "trap 'exit $CODE' USR1; /busybox grep SigIgn /proc/1/status; kill -USR1 1; exit 1",
        ],
        "env": build_env([("CODE", &format!("vault:{}#code", fixture.write_kv_secret("app", json!({"code": 42}))))]),
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 4321,
            "readOnlyRootFilesystem": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let pod = fixture.create_pod_from(disable_restart(fixture.build_annotated_pod(
        "app",
        build_keymount_annotations(&fixture),
        container,
    )));
    let exit_code = wait_for_value("the container terminates", || {
        pod.get_object()["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
            .as_i64()
    });
    assert_eq!(exit_code, 42, "{}", pod.read_log());
    let ignored =
        u64::from_str_radix(pod.read_log().trim_start_matches("SigIgn:").trim(), 16).unwrap();
    assert_eq!(ignored & 1 << 12, 0, "SIGPIPE is not left ignored");
}

#[test]
fn process_never_starts_with_unresolved_reference() {
    let fixture = TestFixture::new("unresolved");
    let path = fixture.write_kv_secret("app", json!({"key": "one", "key2": "two"}));
    let missing = fixture.build_annotated_pod(
        "missing",
        build_keymount_annotations(&fixture),
        json!({"env": build_env([("V", &format!("vault:{path}#absent"))])}),
    );
    assert_contains_all(
        &fixture.create_pod_from(missing).wait_for_mount_error(),
        &["injected volume \"keymount-env\"", "has no key \"absent\""],
    );

    fixture.create_object(
        "configmaps",
        json!({"metadata": {"name": "config"}, "data": {"V": format!("vault:{path}#key")}}),
    );
    let manifest = disable_restart(fixture.build_annotated_pod(
        "late",
        build_keymount_annotations(&fixture),
        json!({"command": ["env"], "envFrom": [{"configMapRef": {"name": "config"}}]}),
    ));
    let pod = fixture.create_pod_from(merge_json(
        manifest,
        json!({"spec": {"schedulingGates": [{"name": "test"}]}}),
    ));
    fixture.patch_object(
        "configmaps/config",
        json!({"data": {"V": format!("vault:{path}#key2")}}),
    );
    fixture.patch_object("pods/late", json!({"spec": {"schedulingGates": null}}));
    let early = fixture.create_pod_from(disable_restart(fixture.build_annotated_pod(
        "early",
        build_keymount_annotations(&fixture),
        json!({"command": ["env"], "envFrom": [{"secretRef": {"name": "late"}}]}),
    )));
    fixture.create_object(
        "secrets",
        json!({"metadata": {"name": "late"}, "stringData": {"V": format!("vault:{path}#key")}}),
    );
    for pod in [pod, early] {
        wait_until("the pod fails", || pod.get_phase() == "Failed");
        assert_contains_all(
            &pod.read_log(),
            &["keymount-env: V holds a vault: reference that has no value"],
        );
    }
}

#[test]
fn bank_vaults_pod_runs_unchanged() {
    let fixture = TestFixture::new("bank");
    let env_from_path = fixture.write_kv_secret("all", json!({"FROM_PATH": "path"}));
    let transit = fixture.enable_engine("transit", json!({"type": "transit"}));
    fixture.create_object(
        "secrets",
        json!({"metadata": {"name": "tls"}, "stringData": {"ca.crt": read_pki_file("ca.crt")}}),
    );
    let annotations = [
        ("vault-role", fixture.name.as_str()),
        ("vault-addr", "https://vault.vault.svc:8200"),
        ("vault-path", "kubernetes"),
        ("vault-tls-secret", "tls"),
        ("vault-ignore-missing-secrets", "true"),
        (
            "vault-env-from-path",
            &format!("{env_from_path}#1,{env_from_path}-absent"),
        ),
        ("vault-agent", "false"),
    ];
    let annotations = annotations
        .iter()
        .map(|(name, value)| (format!("vault.security.banzaicloud.io/{name}"), *value))
        .collect();
    let variables = build_env([
        ("GONE", &format!("vault:{env_from_path}-absent#key")),
        (
            "RANDOM_HEX",
            &format!(">>vault:{transit}/random/4#random_bytes#{{\"format\":\"hex\"}}"),
        ),
        ("VAULT_TOKEN", "vault:login"),
    ]);
    let container = json!({
        "command": [
            "sh",
            "-c",
            "echo ${GONE-unset} ${#RANDOM_HEX} $FROM_PATH $VAULT_ADDR $VAULT_TOKEN; sleep 9999",
        ],
        "env": variables,
    });
    let pod = fixture
        .create_pod_from(fixture.build_annotated_pod("app", annotations, container))
        .wait_until_running();
    let log = wait_for_value("the container has logged a line", || {
        Some(pod.read_log()).filter(|log| log.ends_with('\n'))
    });
    let token = log
        .strip_prefix(&format!("unset 8 path {} ", fixture.vault.address))
        .expect(&log)
        .trim();
    assert_eq!(
        fixture
            .vault
            .write("auth/token/lookup", json!({"token": token}))["data"]["meta"]["role"],
        fixture.name
    );
}

#[test]
fn leased_variables_share_credential_and_workload_restarts_before_expiry() {
    let fixture = TestFixture::new("leased");
    let postgres = PostgresServer::start(&fixture, "60s", "60s");
    let format_reference = |key| format!("vault:{}/creds/app#{key}", postgres.mount);
    for (name, policy) in [("fixed", json!("none")), ("rolled", Value::Null)] {
        let annotations = merge_json(
            build_keymount_annotations(&fixture),
            json!({"keymount.dev/on-change": policy}),
        );
        let pod = fixture.build_annotated_pod(name, annotations, json!({
            "env": build_env([("DB_USER", &format_reference("username")), ("DB_PASSWORD", &format_reference("password"))]),
        }));
        fixture.apply_workload("Deployment", name, "", 1, |template| *template = pod);
    }
    let read_credentials = |pod: &PodHandle| {
        ["DB_USER", "DB_PASSWORD"].map(|name| {
            pod.exec_shell(&format!("/.keymount/bin/keymount-env sh -c 'echo ${name}'"))
                .trim()
                .to_owned()
        })
    };
    let first = fixture.wait_for_replicas("rolled", 1, |_| true).remove(0);
    let [user, password] = read_credentials(&first);
    assert!(postgres.accepts_login(&user, &password));

    let second = fixture
        .wait_for_replicas("rolled", 1, |pod| pod["metadata"]["uid"] != first.uid)
        .remove(0);
    let [user, password] = read_credentials(&second);
    assert!(postgres.accepts_login(&user, &password));
    let get_creation_time = |pod: &Value| {
        keymount_common::clock::parse_rfc3339(&get_string(&pod["metadata"]["creationTimestamp"]))
            .unwrap()
    };
    let age_seconds = keymount_common::clock::duration_between(
        get_creation_time(&fixture.get_object("deployments/rolled")),
        get_creation_time(&second.get_object()),
    )
    .as_secs();
    assert!(
        (38..58).contains(&age_seconds),
        "rolled after {age_seconds} s of 60"
    );
    assert_eq!(
        fixture.get_object("deployments/fixed")["metadata"]["generation"],
        1
    );
}
