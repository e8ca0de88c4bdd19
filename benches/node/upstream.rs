//! The Secrets Store CSI driver and the Vault provider, as plain processes in the lab.
//!
//! They use their defaults, but without their charts' CPU limits, the pod network, and the
//! registrar and liveness sidecars. Neither has a flag for its rate limit. The provider's cache of
//! 1,000 tokens is large enough for every pod here.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use keymount_harness::manifests::build_object;
use tempfile::TempDir;

use super::*;

/// The provider reads a Secret for each mount, and its client allows five requests a second.
pub(crate) const MIN_MOUNT_INTERVAL: Duration = Duration::from_millis(200);
/// The name of upstream's ServiceAccount.
pub(crate) const SERVICE_ACCOUNT_NAME: &str = "upstream";

pub(crate) struct PeerPrograms {
    driver: Option<String>,
    provider: Option<String>,
    pub agent: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum UpstreamSetup {
    /// The setup of the provider's own manifest.
    Plain,
    /// The default setup of Vault's chart: the provider's requests go through a caching Agent.
    Sidecar,
}

impl UpstreamSetup {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Plain => "upstream",
            Self::Sidecar => "upstream with its Agent",
        }
    }
}

pub(crate) struct UpstreamProcesses {
    processes: Vec<DaemonProcess>,
    directory: TempDir,
}

impl PeerPrograms {
    pub(crate) fn from_environment() -> Self {
        let [driver, provider, agent] =
            ["SECRETS_STORE_CSI", "VAULT_CSI_PROVIDER", "VAULT_AGENT"].map(find_peer_path);
        Self {
            driver,
            provider,
            agent,
        }
    }

    /// `None` if a program is missing. `flags` are for the driver.
    pub(crate) fn start(
        &self,
        setup: UpstreamSetup,
        node: &str,
        flags: &[&str],
    ) -> Option<UpstreamProcesses> {
        let (driver, provider) = (self.driver.as_ref()?, self.provider.as_ref()?);
        static ACCOUNT: Once = Once::new();
        ACCOUNT.call_once(create_account);
        let mut upstream = UpstreamProcesses {
            processes: Vec::new(),
            directory: tempfile::tempdir().unwrap(),
        };
        let (directory, mut vault) = (
            upstream.directory.path().display().to_string(),
            VaultServer::get_shared().address.clone(),
        );
        let ca = [("VAULT_CACERT", get_lab_path("pki/ca.crt"))];

        if setup == UpstreamSetup::Sidecar {
            let [socket, config] =
                ["agent.sock", "agent.json"].map(|name| format!("{directory}/{name}"));
            let listener = json!({"type": "unix", "address": socket, "tls_disable": true});
            fs::write(
                &config,
                json!({"vault": {"address": vault}, "cache": {}, "listener": [listener]})
                    .to_string(),
            )
            .unwrap();
            upstream.spawn(
                build_command(self.agent.as_ref()?)
                    .args(["agent", "-config", &config])
                    .envs(ca.clone()),
                "agent",
            );
            vault = format!("unix://{socket}");
        }
        let mut provider = build_command(provider);
        provider.args([
            format!("-endpoint={directory}/vault.sock"),
            format!("-health-addr={HOST}:{}", find_free_port()),
        ]);
        provider
            .env("VAULT_ADDR", vault)
            .envs(ca.into_iter().filter(|_| setup == UpstreamSetup::Plain));
        upstream.spawn(&mut provider, "vault");
        let common_flags = [
            format!("--endpoint=unix://{directory}/csi.sock"),
            format!("--nodeid={node}"),
            format!("--provider-volume={directory}"),
            format!("--additional-provider-volume-paths={directory}"),
            format!("--metrics-addr={HOST}:{}", find_free_port()),
        ];
        upstream.spawn(build_command(driver).args(common_flags).args(flags), "csi");
        Some(upstream)
    }
}

impl UpstreamProcesses {
    /// Waits until the process listens on `<name>.sock`.
    fn spawn(&mut self, command: &mut Command, name: &str) {
        let log = get_lab_path(&format!("log/{SERVICE_ACCOUNT_NAME}-{name}.log"));
        let file = fs::File::options()
            .create(true)
            .append(true)
            .open(&log)
            .unwrap();
        self.processes.push(DaemonProcess(
            command
                .stdout(file.try_clone().unwrap())
                .stderr(file)
                .spawn()
                .unwrap(),
        ));
        let socket = self.directory.path().join(format!("{name}.sock"));
        wait_until(&format!("the writer of {} listens", log.display()), || {
            UnixStream::connect(&socket).is_ok()
        });
    }

    pub(crate) fn get_socket_path(&self) -> PathBuf {
        self.directory.path().join("csi.sock")
    }

    pub(crate) fn list_pids(&self) -> Vec<String> {
        self.processes
            .iter()
            .map(|process| process.0.id().to_string())
            .collect()
    }
}

/// Builds a command with a pod's environment, and without the lab's admin credentials.
fn build_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    command
        .env("KUBERNETES_SERVICE_HOST", HOST)
        .env("KUBERNETES_SERVICE_PORT", "6443");
    command
}

/// One account for both programs, with its token where a pod would have it. /run is the lab's own.
fn create_account() {
    let rule = |group: &str, resource: &str, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let (rbac, store) = ("rbac.authorization.k8s.io/v1", "secrets-store.csi.x-k8s.io");
    let rules = [
        rule("", "pods", &["list", "watch"]),
        rule("", "secrets", &["get", "create"]),
        rule(store, "secretproviderclasses", &["list", "watch"]),
        rule(
            store,
            "secretproviderclasspodstatuses",
            &["get", "list", "watch", "create", "update"],
        ),
    ];
    apply_manifest(&build_object(
        rbac,
        "ClusterRole",
        SERVICE_ACCOUNT_NAME,
        json!({"rules": rules}),
    ));
    run_command(&[
        "kubectl",
        "-n",
        "default",
        "create",
        "serviceaccount",
        SERVICE_ACCOUNT_NAME,
    ]);
    run_command(&[
        "kubectl",
        "create",
        "clusterrolebinding",
        SERVICE_ACCOUNT_NAME,
        "--clusterrole",
        SERVICE_ACCOUNT_NAME,
        "--serviceaccount",
        &format!("default:{SERVICE_ACCOUNT_NAME}"),
    ]);

    let directory = Path::new("/run/secrets/kubernetes.io/serviceaccount");
    fs::create_dir_all(directory).unwrap();
    let token = run_command(&[
        "kubectl",
        "-n",
        "default",
        "create",
        "token",
        SERVICE_ACCOUNT_NAME,
    ]);
    for (name, content) in [
        ("token", token.trim()),
        ("ca.crt", &read_pki_file("ca.crt")),
        ("namespace", "default"),
    ] {
        fs::write(directory.join(name), content).unwrap();
    }
}
