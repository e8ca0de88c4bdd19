//! Flux's source-controller and kustomize-controller on the same apps.
//!
//! They run as plain processes under a ServiceAccount. A Kustomization does not wait for health,
//! and a push is signalled by the annotation that Flux's webhook receiver would set. Both choices
//! favour Flux.

use std::fs::File;
use std::process::Command;
use std::time::Instant;

use crate::fixture::{ManyAppsFixture, print_memory};
use keymount_benches::*;
use keymount_harness::manifests::*;
use keymount_harness::*;

/// The sample count is low, because each push reconciles every Kustomization again.
const SAMPLES: usize = 3;
/// The settings from Flux's guide to vertical scaling, and higher client rate limits.
const SCALED_FLAGS: [&str; 4] = [
    "--concurrent=20",
    "--requeue-dependency=5s",
    "--kube-api-qps=1000",
    "--kube-api-burst=2000",
];

pub(crate) struct FluxControllers {
    source: String,
    kustomize: String,
}

impl FluxControllers {
    pub(crate) fn from_environment() -> Option<Self> {
        let [source, kustomize, crds] =
            ["SOURCE_CONTROLLER", "KUSTOMIZE_CONTROLLER", "FLUX_CRDS"].map(find_peer_path);
        let (source, kustomize, crds) = (source?, kustomize?, crds?);
        run_command(&["kubectl", "apply", "--server-side", "-f", &crds]);
        Some(Self { source, kustomize })
    }

    pub(crate) fn measure_deployment(&self, applications: &ManyAppsFixture, is_scaled: bool) {
        let (fixture, namespace) = (&applications.fixture, &*applications.fixture.name);
        // The guide also puts its working files in memory.
        let work_directory = tempfile::tempdir_in(if is_scaled {
            "/dev/shm".into()
        } else {
            get_lab_path("")
        })
        .unwrap();
        let account = format!("--serviceaccount={namespace}:default");
        run_command(&[
            "kubectl",
            "create",
            "clusterrolebinding",
            namespace,
            "--clusterrole=cluster-admin",
            &account,
        ]);
        let token = run_command(&["kubectl", "-n", namespace, "create", "token", "default"]);
        let config = write_kubeconfig(
            work_directory.path(),
            &format!("https://{HOST}:6443"),
            token.trim(),
        );
        run_command(&[
            "kubectl",
            "--kubeconfig",
            &config,
            "config",
            "use-context",
            "lab",
        ]);

        let start = |program: &str, flags: &[String]| {
            let health = format!("{HOST}:{}", find_free_port());
            let log = File::options()
                .create(true)
                .append(true)
                .open(get_lab_path("log/flux.log"))
                .unwrap();
            let mut command = Command::new(program);
            command
                .args(["--metrics-addr=0", "--health-addr", &health])
                .args(flags);
            command
                .args(if is_scaled { &SCALED_FLAGS[..] } else { &[] })
                .stderr(log);
            command
                .env("KUBECONFIG", &config)
                .env("RUNTIME_NAMESPACE", namespace);
            let daemon = DaemonProcess(
                command
                    .env("TMPDIR", work_directory.path())
                    .spawn()
                    .unwrap(),
            );
            wait_until("Flux is ready", || {
                send_request(HTTP_CLIENT.get(format!("http://{health}/readyz"))).status == 200
            });
            daemon
        };
        let (storage, address) = (
            tempfile::tempdir_in(work_directory.path()).unwrap(),
            format!("{HOST}:{}", find_free_port()),
        );
        let serving = [
            format!("--storage-path={}", storage.path().display()),
            format!("--storage-addr={address}"),
            format!("--storage-adv-addr={address}"),
        ];
        let daemons = [start(&self.source, &serving), start(&self.kustomize, &[])];
        let pids = daemons.each_ref().map(|daemon| daemon.0.id().to_string());

        apply_manifest(
            &build_secret("ca", json!({"ca.crt": read_pki_file("ca.crt")}))
                .with_namespace(namespace),
        );
        let spec = json!({"url": fixture.repo.get_url(), "ref": {"branch": "main"}, "interval": "1m", "secretRef": {"name": "ca"}});
        let repository = build_object(
            "source.toolkit.fluxcd.io/v1",
            "GitRepository",
            "apps",
            json!({"spec": spec}),
        )
        .with_namespace(namespace);
        let app = |index: usize| {
            let spec = json!({
                "sourceRef": {"kind": "GitRepository", "name": "apps"},
                "path": index.to_string(), "targetNamespace": namespace, "prune": true, "interval": "1h",
            });
            build_object(
                "kustomize.toolkit.fluxcd.io/v1",
                "Kustomization",
                &format!("app-{index}"),
                json!({"spec": spec}),
            )
            .with_namespace(namespace)
        };
        let title = format!(
            "Flux, {}: {} apps",
            if is_scaled {
                "limits raised"
            } else {
                "defaults"
            },
            applications.count
        );
        applications.measure_cold_start(
            &title,
            &pids,
            [repository]
                .into_iter()
                .chain((0..applications.count).map(app))
                .collect(),
            "Ready",
        );

        let writes = applications.count_api_writes();
        let url = format!(
            "/apis/source.toolkit.fluxcd.io/v1/namespaces/{namespace}/gitrepositories/apps"
        );
        applications.measure_latency("from a webhook to applied", SAMPLES, |index| {
            let (value, start) = (applications.push_change(index), Instant::now());
            call_api(
                "PATCH",
                &url,
                json!({"metadata": {"annotations": {"reconcile.fluxcd.io/requestedAt": value}}}),
            );
            (start, value)
        });
        print_result(
            "  API writes for each push, at least",
            (applications.count_api_writes() - writes) / SAMPLES,
        );
        print_memory("after the pushes", &pids);

        // Remove the finalizers, or the objects would remain for the next run.
        drop(daemons);
        let collection_path =
            format!("/apis/kustomize.toolkit.fluxcd.io/v1/namespaces/{namespace}/kustomizations");
        for url in (0..applications.count)
            .map(|index| format!("{collection_path}/app-{index}"))
            .chain([url])
        {
            call_api("PATCH", &url, json!({"metadata": {"finalizers": null}}));
            call_api("DELETE", &url, Value::Null);
        }
    }
}
