//! Installs keymount's Helm chart, and inspects its pods and processes.
//!
//! A `component` parameter is `"node"` or `"controller"`.

use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::{Value, json};

use crate::assertions::{wait_for_value, wait_until};
use crate::command::{apply_manifest, run_command, try_run_command};
use crate::http_client::{HTTP_CLIENT, HttpResponse, call_api, send_request};
use crate::json_value::{get_array, get_string};
use crate::lab::{
    HOST, SYSTEM_NAMESPACE, generate_random_hex, get_lab_path, read_log_entries, read_pki_file,
};
use crate::manifests::{ManifestExt, build_namespace, build_object, build_secret};
use crate::vault::VaultServer;

/// The port of the registry mirror for `mirrored.test`. The mirror for `tokens.test` is on the port
/// below it.
pub const MIRROR_PORT: u16 = 19_999;

/// Builds chart values that enable every tested feature, with the most verbose log level.
pub fn build_test_values() -> Value {
    json!({
        "log": {"level": "trace"},
        "vault": {
            "addressAliases": ["https://vault.vault.svc:8200"],
            "allowedAddresses": [format!("https://{HOST}:*"), format!("http://{HOST}:*")],
            "caCertAliases": ["/etc/ssl/vault.pem"],
            "tlsMounts": [{"mountPath": "/vault/tls", "secretName": "class-tls"}],
            "audiences": ["extra"],
            "outageMaxAge": "1h",
            "allowedProxies": [format!("http://{HOST}:*")],
        },
        "injector": {"registry": {
            "caCert": read_pki_file("ca.crt"),
            "mirrors": {
                "mirrored.test": format!("https://{HOST}:{MIRROR_PORT}/team"),
                "tokens.test": format!("http://{HOST}:{}", MIRROR_PORT - 1),
            },
        }},
        // The poll interval is long, so that no test passes by waiting for a poll.
        "gitops": {"pollInterval": "1h", "trustedNamespaces": ["argocd"]},
        "controller": {"restartInterval": "1s", "restartPace": "0s", "tls": {"lifetime": "30s"}},
    })
}

/// Installs or upgrades the chart, and waits until it is ready.
///
/// The Vault address and CA default to those of the shared Vault.
pub fn install(mut values: Value) {
    if values["vault"]["address"].is_null() {
        values["vault"]["address"] = VaultServer::get_shared().address.clone().into();
    }
    if values["vault"]["caCertSecret"].is_null() {
        values["vault"]["caCert"] = read_pki_file("ca.crt").into();
    }
    let command = [
        "helm",
        "upgrade",
        "--install",
        "keymount",
        "charts/keymount",
        "-n",
        SYSTEM_NAMESPACE,
        "--create-namespace",
        "--reset-values",
        "--values",
        "-",
    ];
    try_run_command(&command, &values.to_string()).unwrap();
    wait_until_ready();
}

/// Installs the chart with [`build_test_values`], and the objects that those values refer to.
pub fn install_for_tests() {
    let unrelated_ca = rcgen::generate_simple_self_signed(["other".into()])
        .unwrap()
        .cert
        .pem();
    let tls_files = json!({
        "ca.crt": read_pki_file("ca.crt"),
        "tls.crt": read_pki_file("admin.crt"),
        "tls.key": read_pki_file("admin.key"),
        "other-ca.crt": unrelated_ca,
    });
    let webhook_secrets = json!({
        "webhook.github.secret": get_webhook_secret(),
        "webhook.gitlab.secret": get_webhook_secret(),
        "webhook.gitea.secret": get_webhook_secret(),
    });
    let git_server_ca = json!({"data": {HOST: read_pki_file("ca.crt")}});
    let objects = [
        build_namespace(SYSTEM_NAMESPACE),
        build_secret("class-tls", tls_files).with_namespace(SYSTEM_NAMESPACE),
        build_secret("keymount-webhook", webhook_secrets).with_namespace(SYSTEM_NAMESPACE),
        build_namespace("argocd"),
        build_object("v1", "ConfigMap", "argocd-tls-certs-cm", git_server_ca)
            .with_namespace(SYSTEM_NAMESPACE),
    ];
    apply_manifest(&json!({"apiVersion": "v1", "kind": "List", "items": objects}));
    install(build_test_values());
}

/// Uninstalls the chart, and waits until its pods are deleted.
pub fn uninstall() {
    run_command(&["helm", "uninstall", "keymount", "-n", SYSTEM_NAMESPACE]);
    wait_until("keymount's pods are deleted", || {
        get_array(&get_system_object("pods")["items"]).is_empty()
    });
}

/// Waits until both workloads are rolled out, and the driver is registered with kubelet.
pub fn wait_until_ready() {
    for workload in ["daemonset/keymount-node", "deployment/keymount-controller"] {
        run_kubectl(&["rollout", "status", workload, "--timeout=150s"]);
    }
    wait_until("the driver is registered", || {
        get_endpoint("node", "/readyz").status == 200
    });
}

/// Runs kubectl in the chart's namespace, asserts that it succeeds, and returns its stdout.
#[track_caller]
pub fn run_kubectl(arguments: &[&str]) -> String {
    run_command(&[&["kubectl", "-n", SYSTEM_NAMESPACE], arguments].concat())
}

fn get_system_object(resource: &str) -> Value {
    call_api(
        "GET",
        &format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/{resource}"),
        Value::Null,
    )
}

/// Lists the pods of `component` that are not terminating.
pub fn list_pods(component: &str) -> Vec<Value> {
    let pods = get_system_object(&format!(
        "pods?labelSelector=app.kubernetes.io/component={component}"
    ));
    get_array(&pods["items"])
        .iter()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        .cloned()
        .collect()
}

/// Deletes the pods of `component` and waits for their replacements. This also resets kubelet's
/// crash backoff.
pub fn recreate_pods(component: &str) {
    run_kubectl(&[
        "delete",
        "pods",
        "-l",
        &format!("app.kubernetes.io/component={component}"),
    ]);
    wait_until_ready();
}

/// Scales the controller's Deployment, and waits until the change has taken effect.
pub fn scale_controller(replicas: usize) {
    run_kubectl(&[
        "scale",
        "deployment/keymount-controller",
        &format!("--replicas={replicas}"),
    ]);
    let should_run = replicas > 0;
    wait_until("the controller is scaled", || {
        let is_running = !list_pids("controller").is_empty();
        is_running == should_run
    });
    wait_until_ready();
}

/// Requests `path` from the health and metrics port of the first pod of `component`.
pub fn get_endpoint(component: &str, path: &str) -> HttpResponse {
    let pods = list_pods(component);
    let Some(pod_ip) = pods.first().and_then(|pod| pod["status"]["podIP"].as_str()) else {
        return HttpResponse {
            status: 0,
            body: String::new(),
        };
    };
    send_request(
        HTTP_CLIENT
            .get(format!("http://{pod_ip}:8095{path}"))
            .timeout(Duration::from_secs(2)),
    )
}

/// Returns the sum of the node's metric series that start with `series_prefix`.
pub fn get_node_metric(series_prefix: &str) -> f64 {
    let metrics = get_endpoint("node", "/metrics").body;
    metrics
        .lines()
        .filter(|line| line.starts_with(series_prefix))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

/// Lists the ids of the running processes of `component`.
pub fn list_pids(component: &str) -> Vec<String> {
    let pattern = format!("^/usr/local/bin/keymount {component}");
    let stdout = try_run_command(&["pgrep", "-f", &pattern], "").unwrap_or_default();
    String::from_utf8(stdout)
        .unwrap()
        .lines()
        .map(String::from)
        .collect()
}

/// Waits until the node process runs, and returns its id.
pub fn get_node_pid() -> String {
    wait_for_value("the node process runs", || {
        list_pids("node").into_iter().next()
    })
}

/// Waits until a controller process holds the leader Lease, and returns its id.
pub fn get_leader_pid() -> String {
    let lease_path = format!(
        "/apis/coordination.k8s.io/v1/namespaces/{SYSTEM_NAMESPACE}/leases/keymount-controller"
    );
    wait_for_value("a controller is the leader", || {
        let lease = call_api("GET", &lease_path, Value::Null);
        let leader_variable = format!("POD_NAME={}", get_string(&lease["spec"]["holderIdentity"]));
        list_pids("controller").into_iter().find(|pid| {
            let environment =
                fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment
                .split('\0')
                .any(|variable| variable == leader_variable)
        })
    })
}

fn get_controller_ip() -> String {
    get_string(&get_system_object("services/keymount-controller")["spec"]["clusterIP"])
}

/// Returns the URL to which git providers send push events.
pub fn get_webhook_url() -> String {
    format!("http://{}/api/webhook", get_controller_ip())
}

/// Returns the webhook secret, which is the same for all git providers.
pub fn get_webhook_secret() -> &'static str {
    static SECRET: LazyLock<String> = LazyLock::new(generate_random_hex);
    &SECRET
}

/// Builds the request that GitLab sends for a push to the branch `main` of `repository_url`.
pub fn build_push_webhook(repository_url: &str) -> reqwest::RequestBuilder {
    let event = json!({"ref": "refs/heads/main", "project": {"web_url": repository_url}});
    HTTP_CLIENT
        .post(get_webhook_url())
        .header("X-Gitlab-Event", "Push Hook")
        .header("X-Gitlab-Token", get_webhook_secret())
        .body(event.to_string())
}

/// Returns the concatenated logs of all controller pods.
pub fn read_controller_logs() -> String {
    run_command(&[
        "sh",
        "-c",
        "cat \"$LAB_DIR\"/log/pods/*keymount-controller*/*/*",
    ])
}

/// Returns a client that verifies the controller's certificate as a node does, and the controller's
/// base URL.
pub fn create_controller_client() -> (reqwest::Client, String) {
    let host = format!("keymount-controller.{SYSTEM_NAMESPACE}.svc");
    let ca_bundle =
        get_string(&get_system_object("configmaps/keymount-controller")["data"]["ca.crt"]);
    let certificates = reqwest::Certificate::from_pem_bundle(ca_bundle.as_bytes()).unwrap();
    let address = format!("{}:443", get_controller_ip()).parse().unwrap();
    let client = reqwest::Client::builder()
        .tls_certs_only(certificates)
        .resolve(&host, address)
        .build()
        .unwrap();
    (client, format!("https://{host}"))
}

/// Returns the API server's audit log entries for keymount's ServiceAccounts.
pub fn list_api_requests() -> Vec<Value> {
    let needle = format!("\"username\":\"system:serviceaccount:{SYSTEM_NAMESPACE}:");
    read_log_entries(&get_lab_path("log/kube-audit.log"), &needle)
}

/// Returns each API write by keymount's ServiceAccounts as `<verb> <URI>`. Writes to the leader
/// Lease are excluded.
pub fn list_api_writes() -> Vec<String> {
    let mut writes = Vec::new();
    for request in list_api_requests() {
        let verb = get_string(&request["verb"]);
        let is_read = matches!(verb.as_str(), "get" | "list" | "watch");
        if !is_read && request["objectRef"]["resource"] != "leases" {
            writes.push(format!("{verb} {}", get_string(&request["requestURI"])));
        }
    }
    writes
}
