//! `keymount migrate`, against manifests of the tools that it replaces. They are on the second API
//! server, which runs no pods.

use std::fs;

use keymount_harness::manifests::*;
use keymount_harness::*;

const VAULT_ADDRESS: &str = "https://vault.vault.svc:8200";
const SECRET_VALUE: &str = "Zq7x-never-shown";

fn run_remote_kubectl(arguments: &[&str], input: &str) -> String {
    let command = [
        &["kubectl", "--server", remote_cluster::get_server_url()],
        arguments,
    ]
    .concat();
    String::from_utf8(try_run_command(&command, input).unwrap()).unwrap()
}

fn create_remote_objects(objects: &[Value]) {
    run_remote_kubectl(&["create", "-f", "-"], &join_documents(objects));
}

/// Builds the workload `id` (`<namespace>/<name>`), and merges `container` and `template` into it.
fn build_patched_workload(kind: &str, id: &str, container: Value, template: Value) -> Value {
    let (namespace, name) = id.split_once('/').unwrap();
    let mut object = build_workload(kind, name)
        .with_namespace(namespace)
        .with_patch(json!({"spec": {"template": template}}));
    let first_container = &mut object["spec"]["template"]["spec"]["containers"][0];
    *first_container = first_container.take().with_patch(container);
    object
}

fn build_container_env(variables: &[(&str, &str)]) -> Value {
    let env: Value = variables
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    json!({"env": env})
}

/// Builds the upstream CSI driver, its Vault provider, both injectors and Argo CD.
fn build_legacy_components() -> Vec<Value> {
    let build_release_annotation =
        |name| json!({"metadata": {"annotations": {"meta.helm.sh/release-name": name}}});
    let driver = json!({"args": [
        "--provider-volume=/var/run/secrets-store-csi-providers",
        "--rotation-poll-interval=30s",
        "--kubelet-registration-path=/var/lib/k0s/kubelet/plugins/csi-secrets-store/csi.sock",
    ]});
    let provider = build_container_env(&[("VAULT_ADDR", "unix:///var/run/vault/agent.sock")])
        .with_patch(json!({
            "args": [
                "--endpoint=/provider/vault.sock",
                "-vault-mount",
                "east",
                "-config=/etc/vault/config.hcl",
            ],
            "volumeMounts": [
                {"name": "config", "mountPath": "/etc/vault/config.hcl", "subPath": "config.hcl"},
                {"name": "tls", "mountPath": "/vault/tls"},
                {"name": "partner", "mountPath": "/partner"},
            ],
        }));
    let volumes = json!({"spec": {"volumes": [
        {"name": "config", "configMap": {"name": "agent"}},
        {"name": "tls", "secret": {"secretName": "vault-tls"}},
        {"name": "partner", "configMap": {"name": "partner-ca"}},
    ]}});
    let agent = build_container_env(&[
        ("AGENT_INJECT_LISTEN", ":8080"),
        ("AGENT_INJECT_VAULT_ADDR", VAULT_ADDRESS),
        ("AGENT_INJECT_VAULT_AUTH_PATH", "auth/east"),
    ]);
    let bank = build_container_env(&[
        ("VAULT_ENV_IMAGE", "vault-env"),
        ("VAULT_ADDR", VAULT_ADDRESS),
    ]);
    let argo = json!({
        "app.kubernetes.io/part-of": "argocd",
        "app.kubernetes.io/component": "application-controller",
    });
    let hcl = format!(
        "vault {{\n  \"address\" = \"{VAULT_ADDRESS}\"\n}}\nlistener \"unix\" {{\n  address = \"/agent.sock\"\n}}"
    );
    vec![
        build_object(
            "storage.k8s.io/v1",
            "CSIDriver",
            DRIVER_NAME,
            json!({"spec": {"tokenRequests": [{"audience": "sts.amazonaws.com"}]}}),
        ),
        build_patched_workload("DaemonSet", "kube-system/csi", driver, json!({}))
            .with_patch(build_release_annotation("csi-secrets-store")),
        build_patched_workload("DaemonSet", "vault/provider", provider, volumes)
            .with_patch(build_release_annotation("vault")),
        build_object(
            "v1",
            "ConfigMap",
            "agent",
            json!({"data": {"config.hcl": hcl}}),
        )
        .with_namespace("vault"),
        build_config_map("partner-ca", "x").with_namespace("vault"),
        build_secret(
            "vault-tls",
            json!({"ca.crt": read_pki_file("ca.crt"), "tls.key": SECRET_VALUE}),
        )
        .with_namespace("vault"),
        build_patched_workload("Deployment", "vault/injector", agent, json!({}))
            .with_patch(build_release_annotation("vault")),
        build_patched_workload("Deployment", "vault/bank", bank, json!({})),
        build_patched_workload("StatefulSet", "argocd/controller", json!({}), json!({}))
            .with_patch(json!({"metadata": {"labels": argo}})),
    ]
}

fn build_class(name: &str, parameters: Value) -> Value {
    let defaults = json!({
        "roleName": "shop",
        "objects": "- {objectName: a, secretPath: secret/data/a, secretKey: a}",
    });
    let spec =
        json!({"spec": {"provider": "vault", "parameters": defaults.with_patch(parameters)}});
    build_object(
        "secrets-store.csi.x-k8s.io/v1",
        "SecretProviderClass",
        name,
        spec,
    )
    .with_namespace("shop")
}

/// Builds the classes, workloads and pods that use the legacy components.
fn build_vault_consumers() -> Vec<Value> {
    let build_mounting_deployment = |name: &str| {
        let csi = json!({
            "driver": DRIVER_NAME,
            "readOnly": true,
            "volumeAttributes": {"secretProviderClass": name},
        });
        build_patched_workload(
            "Deployment",
            &format!("shop/{name}"),
            json!({}),
            json!({"spec": {"volumes": [{"name": "a", "csi": csi}]}}),
        )
    };
    let build_agent_metadata = |extra_annotations: Value| {
        let defaults = json!({
            "vault.hashicorp.com/agent-inject": "true",
            "vault.hashicorp.com/role": "shop",
            "vault.hashicorp.com/agent-inject-secret-a": "secret/a",
        });
        json!({"metadata": {"annotations": defaults.with_patch(extra_annotations)}})
    };
    let references =
        build_container_env(&[("A", "vault:secret/data/a#a"), ("PASSWORD", SECRET_VALUE)]);
    let bank =
        json!({"metadata": {"annotations": {"vault.security.banzaicloud.io/vault-role": "shop"}}});
    let mounts = json!([{"name": "vault-secrets", "mountPath": "/vault/secrets"}]);
    let injected = json!({
        "spec": {
            "containers": [
                {"name": "main", "image": "a", "volumeMounts": mounts},
                {"name": "vault-agent", "image": "a"},
            ],
            "volumes": [{"name": "vault-secrets", "emptyDir": {}}],
        },
    });
    vec![
        build_class(
            "static",
            json!({
                "vaultAddress": "https://vault.vault:8200",
                "vaultCACertPath": "/vault/tls/ca.crt",
                "audience": "shop",
            }),
        ),
        build_class(
            "leased",
            json!({
                "objects": "- {objectName: a, secretPath: database/creds/a, secretKey: password}",
            }),
        ),
        build_class(
            "partner",
            json!({"vaultAddress": "https://partner.test", "vaultCACertPath": "/partner/value"}),
        ),
        build_class("unchecked", json!({"vaultSkipTLSVerify": "true"})),
        build_mounting_deployment("static"),
        build_mounting_deployment("leased"),
        build_patched_workload(
            "Deployment",
            "shop/command",
            json!({}),
            build_agent_metadata(
                json!({"vault.hashicorp.com/agent-inject-command-a": SECRET_VALUE}),
            ),
        ),
        build_patched_workload(
            "Deployment",
            "shop/default-role",
            references.clone(),
            json!({}),
        ),
        build_patched_workload("Deployment", "shop/other-mount", references, bank),
        build_object("v1", "ServiceAccount", "default", json!({})).with_namespace("shop"),
        build_object("v1", "Pod", "bare", injected)
            .with_namespace("shop")
            .with_patch(build_agent_metadata(
                json!({"vault.hashicorp.com/agent-inject-status": "injected"}),
            )),
    ]
}

fn build_argo_applications() -> Vec<Value> {
    let build_argo_object = |kind, name, rest| {
        build_object("argoproj.io/v1alpha1", kind, name, rest).with_namespace("argocd")
    };
    let source = json!({"repoURL": "https://git.test/deploy.git", "path": "apps"});
    let build_application = |name, spec: Value, resources: Value| {
        let defaults = json!({
            "project": "shop",
            "source": source,
            "destination": {"server": IN_CLUSTER_SERVER},
        });
        build_argo_object(
            "Application",
            name,
            json!({"spec": defaults.with_patch(spec), "status": {"resources": resources}}),
        )
    };
    let build_child_entry =
        |name| json!({"kind": "Application", "namespace": "argocd", "name": name});
    let children = ["argocd", "plugin", "foreign"].map(build_child_entry);
    vec![
        build_argo_object(
            "AppProject",
            "shop",
            json!({"spec": {"sourceRepos": ["https://git.test/*"]}}),
        ),
        build_application(
            "root",
            json!({"source": {"helm": {"values": format!("password: {SECRET_VALUE}")}}}),
            json!(children),
        ),
        build_application(
            "argocd",
            json!({}),
            json!([
                {"kind": "StatefulSet", "namespace": "argocd", "name": "controller"},
                build_child_entry("stepchild"),
            ]),
        ),
        build_application("stepchild", json!({}), json!([])),
        build_application(
            "plugin",
            json!({"source": {"plugin": {"name": "sops"}}}),
            json!([]),
        ),
        build_application(
            "foreign",
            json!({"source": {"repoURL": format!("https://me:{SECRET_VALUE}@other.test/a.git")}}),
            json!([]),
        ),
        build_argo_object("ApplicationSet", "fleet", json!({})),
    ]
}

/// Returns a token that can get and list everything except Secrets, and cannot write.
fn create_read_only_token() -> String {
    let verbs = ["get", "list"];
    let groups = [
        "apps",
        "batch",
        "storage.k8s.io",
        "admissionregistration.k8s.io",
        "argoproj.io",
        "secrets-store.csi.x-k8s.io",
    ];
    let rules = json!([
        {"apiGroups": [""], "resources": ["pods", "configmaps"], "verbs": verbs},
        {"apiGroups": groups, "resources": ["*"], "verbs": verbs},
    ]);
    create_remote_objects(&[
        build_cluster_role("surveyor").with_patch(json!({"rules": rules})),
        build_object("v1", "ServiceAccount", "surveyor", json!({})).with_namespace("vault"),
    ]);
    run_remote_kubectl(
        &[
            "create",
            "clusterrolebinding",
            "surveyor",
            "--clusterrole=surveyor",
            "--serviceaccount=vault:surveyor",
        ],
        "",
    );
    run_remote_kubectl(&["-n", "vault", "create", "token", "surveyor"], "")
        .trim()
        .into()
}

/// Creates the tools, workloads and Applications that `keymount migrate` inspects.
fn create_legacy_installation() {
    let namespaces = ["vault", "shop", "argocd"].map(build_namespace);
    let argo_crds = ["Application", "AppProject", "ApplicationSet"]
        .map(|kind| build_crd("argoproj.io", kind, "v1alpha1"));
    create_remote_objects(
        &[
            &namespaces[..],
            &argo_crds,
            &keymount_api::generate_upstream_crds(),
        ]
        .concat(),
    );
    run_remote_kubectl(&["wait", "--for=condition=Established", "crd", "--all"], "");
    create_remote_objects(
        &[
            build_legacy_components(),
            build_vault_consumers(),
            build_argo_applications(),
        ]
        .concat(),
    );
    // These classes sort first, and fill the first page of the list.
    for index in 0..500 {
        let url = "/apis/secrets-store.csi.x-k8s.io/v1/namespaces/shop/secretproviderclasses";
        remote_cluster::call_api("POST", url, build_class(&format!("a{index}"), json!({})));
    }
}

fn assert_chart_values(plan: &Value) {
    let values = json!({
        "vault": {
            "address": VAULT_ADDRESS,
            "addressAliases": ["https://vault.vault:8200", "unix:///var/run/vault/agent.sock"],
            "allowedAddresses": ["https://partner.test"],
            "authMount": "east",
            "audiences": ["shop", "sts.amazonaws.com"],
            "caCertSecret": {"name": "vault-tls", "key": "ca.crt"},
            "caCertAliases": ["/vault/tls/ca.crt"],
            "tlsMounts": [{"mountPath": "/partner", "configMapName": "partner-ca"}],
            "refreshInterval": "30s",
        },
        "node": {"kubeletDir": "/var/lib/k0s/kubelet"},
        "gitops": {"trustedNamespaces": ["argocd"]},
    });
    assert_eq!(plan["values"], values);
}

fn assert_rejections_and_restarts(plan: &Value) {
    let expected_rejections = [
        ("foreign", "sourceRepos"),
        ("plugin", "source.plugin"),
        ("fleet", "no ApplicationSets"),
        ("command", "agent-inject-command-a"),
        ("default-role", "vault-role: \"default\""),
        (
            "other-mount",
            "auth mount would change from kubernetes to east",
        ),
        ("unchecked", "vault.allowSkipVerify"),
    ];
    let list_names = |list: &str| {
        Vec::from_iter(
            get_array(&plan[list])
                .iter()
                .map(|item| get_string(&item["name"])),
        )
    };
    assert_eq!(
        list_names("refusals"),
        expected_rejections.map(|(name, _)| name),
        "{plan:#}"
    );
    for (rejection, (_, expected)) in get_array(&plan["refusals"]).iter().zip(expected_rejections) {
        assert_contains_all(&get_string(&rejection["message"]), &[expected]);
    }
    assert_eq!(
        list_names("restarts"),
        ["command", "default-role", "leased", "other-mount", "bare"]
    );
}

fn assert_step_order(output: &str) {
    let ordered_steps = [
        "helm template",
        "get secret vault-tls",
        "helm uninstall csi-secrets-store -n kube-system",
        "helm install",
        "rollout restart deployment/leased",
        "csi.enabled=false",
        "label namespace shop",
        "injector.enabled=false",
        r#"applications.argoproj.io/root -o json"#,
        r#""skipChildren":["argocd"]"#,
        "scale statefulset/controller",
        "\"finalizers\": null",
        "delete applications.argoproj.io",
    ];
    assert!(
        ordered_steps
            .map(|expected| output.find(expected).expect(expected))
            .is_sorted(),
        "{output}"
    );
}

/// Runs the commands in `plan` that copy objects, and checks the copies.
fn assert_copy_commands_work(plan: &Value) {
    create_remote_objects(&keymount_api::generate_keymount_crds());
    run_remote_kubectl(&["wait", "--for=condition=Established", "crd", "--all"], "");
    let commands = get_array(&plan["steps"])
        .iter()
        .flat_map(|step| get_array(&step["commands"]))
        .map(get_string);
    for command in
        commands.filter(|command| command.contains("| jq") || command.contains("create namespace"))
    {
        run_command(&[
            "bash",
            "-o",
            "pipefail",
            "-c",
            &command.replace(
                "kubectl",
                &format!("kubectl --server {}", remote_cluster::get_server_url()),
            ),
        ]);
    }
    let copy = remote_cluster::call_api(
        "GET",
        &format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/secrets/vault-tls"),
        Value::Null,
    );
    assert_eq!(
        Vec::from_iter(copy["data"].as_object().unwrap().keys()),
        ["ca.crt"]
    );
    let copied_applications = remote_cluster::call_api(
        "GET",
        "/apis/keymount.dev/v1alpha1/namespaces/argocd/applications",
        Value::Null,
    );
    let copied_applications = get_array(&copied_applications["items"])
        .iter()
        .map(|item| json!([item["metadata"]["name"], item["spec"]["compareOnly"]]));
    assert_eq!(
        Value::from_iter(copied_applications),
        json!([["root", true], ["stepchild", true]])
    );
}

#[test]
fn migrate_reports_values_rejections_restarts_and_steps_with_read_only_token() {
    let directory = tempfile::tempdir().unwrap();
    create_legacy_installation();
    let config = write_kubeconfig(
        directory.path(),
        remote_cluster::get_server_url(),
        &create_read_only_token(),
    );
    let run_migrate = |flags: &[&str]| {
        run_keymount_with_env(
            &[&["migrate", "--context=lab"], flags].concat(),
            &[("KUBECONFIG", &config)],
        )
        .assert_redacted(SECRET_VALUE)
    };
    wait_until("the read-only token's role is in effect", || {
        run_migrate(&["--values"]).exit_code == 0
    });

    let CommandResult { exit_code, output } = run_migrate(&["--format=json"]);
    let plan: Value = serde_json::from_str(&output).expect(&output);
    assert_eq!(exit_code, 1, "{output}");
    assert_eq!(get_array(&plan["found"]).len(), 5, "{output}");
    assert_chart_values(&plan);
    assert_rejections_and_restarts(&plan);
    run_migrate(&["-n", "vault"]).assert_exit_code(0);

    let file = directory.path().join("values.yaml");
    fs::write(&file, run_migrate(&["--values"]).output).unwrap();
    let rendered = run_command(&[
        "helm",
        "template",
        "keymount",
        "charts/keymount",
        "-f",
        file.to_str().unwrap(),
    ]);
    assert_contains_all(
        &rendered,
        &[
            "--vault-auth-mount=east",
            "--vault-tls-dir=/partner",
            "--refresh-interval=30s",
        ],
    );

    assert_step_order(&run_migrate(&[]).output);
    assert_copy_commands_work(&plan);

    // In a partial migration, the installed node's defaults apply, and classes are already
    // migrated.
    run_remote_kubectl(&["-n", "kube-system", "delete", "daemonset", "csi"], "");
    let node = json!({
        "args": [
            "node",
            format!("--vault-address={VAULT_ADDRESS}"),
            "--vault-auth-mount=kubernetes",
        ],
    });
    let labels = json!({"metadata": {"labels": {"app.kubernetes.io/name": "keymount"}}});
    create_remote_objects(&[build_patched_workload(
        "DaemonSet",
        &format!("{SYSTEM_NAMESPACE}/keymount-node"),
        node,
        json!({}),
    )
    .with_patch(labels)]);
    let output = run_migrate(&[]).output;
    assert_contains_all(
        &output,
        &["Pod shop/bare: its default auth mount would change from east to kubernetes"],
    );
    assert!(!output.contains("keymount-values.yaml"), "{output}");
    assert!(!output.contains("shop/unchecked"), "{output}");
}
