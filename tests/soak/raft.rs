//! Three Vault servers with Raft storage. They replace the lab's dev server, with the same address
//! and root token.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::SECOND;
use crate::load_balancer::LoadBalancer;
use crate::results::log_progress;
use keymount_harness::*;

/// The API port of each server. Its cluster port is one higher.
pub(crate) const MEMBER_PORTS: [u16; 3] = [8210, 8212, 8214];
pub(crate) const LOAD_BALANCER_PORT: u16 = 8200;
pub(crate) const AUDIT_LOG: &str = "log/vault-raft.audit";
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct RaftCluster {
    pub load_balancer: Arc<LoadBalancer>,
    processes: Mutex<Vec<(u16, DaemonProcess)>>,
    unseal_key: String,
    /// This client opens a new connection for each request, like a new Vault client.
    client: reqwest::Client,
}

impl RaftCluster {
    pub(crate) fn start() -> Self {
        run_command(&["lab", "stop", "vault"]);
        let load_balancer = LoadBalancer::start(LOAD_BALANCER_PORT, MEMBER_PORTS);
        let ca = reqwest::Certificate::from_pem(read_pki_file("ca.crt").as_bytes()).unwrap();
        let client = reqwest::Client::builder()
            .tls_certs_only([ca])
            .pool_max_idle_per_host(0);
        let mut raft = Self {
            load_balancer,
            processes: Mutex::new(MEMBER_PORTS.map(|port| (port, start_server(port))).into()),
            unseal_key: String::new(),
            client: client.build().unwrap(),
        };
        let first = format!("https://{HOST}:{}/v1", MEMBER_PORTS[0]);
        wait_until("a server responds", || {
            raft.try_call(MEMBER_PORTS[0], "GET", "sys/init", Value::Null)
                .is_some()
        });
        let shares = json!({"secret_shares": 1, "secret_threshold": 1});
        let keys = send_request(
            HTTP_CLIENT
                .post(format!("{first}/sys/init"))
                .body(shares.to_string()),
        )
        .body;
        let keys: Value = serde_json::from_str(&keys).unwrap();
        raft.unseal_key = get_string(&keys["keys"][0]);
        raft.unseal(MEMBER_PORTS[0]);
        wait_until("the usual root token exists", || {
            let create = HTTP_CLIENT
                .post(format!("{first}/auth/token/create-orphan"))
                .body(r#"{"id": "root"}"#);
            send_request(create.header("X-Vault-Token", get_string(&keys["root_token"]))).status
                == 200
        });
        raft.recover();
        configure_vault(&VaultServer::get_shared());
        wait_until("all three vote", || {
            let peers = VaultServer::get_shared().read("sys/storage/raft/configuration");
            get_array(&peers["data"]["config"]["servers"])
                .iter()
                .filter(|peer| peer["voter"] == true)
                .count()
                == 3
        });
        raft
    }

    /// Calls the server on `port`. Returns `None` on any failure, or after a timeout of three
    /// seconds.
    pub(crate) fn try_call(
        &self,
        port: u16,
        method: &str,
        path: &str,
        body: Value,
    ) -> Option<Value> {
        let request = self.client.request(
            method.parse().unwrap(),
            format!("https://{HOST}:{port}/v1/{path}"),
        );
        let HttpResponse {
            status,
            body: response_body,
        } = send_request(
            request
                .header("X-Vault-Token", "root")
                .body(body.to_string())
                .timeout(3 * SECOND),
        );
        (200..300)
            .contains(&status)
            .then(|| serde_json::from_str(&response_body).unwrap_or_default())
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.try_call(
            LOAD_BALANCER_PORT,
            "GET",
            "auth/kubernetes/config",
            Value::Null,
        )
        .is_some()
    }

    pub(crate) fn wait_for_leader(&self) -> u16 {
        let is_leader = |port: &u16| {
            self.try_call(*port, "GET", "sys/health", Value::Null)
                .is_some()
        };
        wait_for_value("Vault has a leader", || {
            MEMBER_PORTS.into_iter().find(is_leader)
        })
    }

    /// Seals the active server. Vault cannot seal a standby.
    pub(crate) fn seal_leader(&self) {
        wait_for_value("the leader is sealed", || {
            self.try_call(self.wait_for_leader(), "POST", "sys/seal", json!({}))
        });
    }

    pub(crate) fn get_pid(&self, member: u16) -> u32 {
        self.processes
            .lock()
            .iter()
            .find(|(port, _)| *port == member)
            .unwrap()
            .1
            .0
            .id()
    }

    /// Returns when every server accepts writes. A server that was slowed may remain active without
    /// Raft leadership and fail every write, so the servers are restarted after a timeout.
    pub(crate) fn recover(&self) {
        let policy = json!({"policy": "# Proves that a write works."});
        let accepts_writes = |port: &u16| {
            self.try_call(*port, "PUT", "sys/policy/probe", policy.clone())
                .is_some()
        };
        self.start_and_unseal();
        let start = Instant::now();
        wait_until("every member serves, or one is stuck", || {
            MEMBER_PORTS.iter().all(accepts_writes) || start.elapsed() > RECOVERY_TIMEOUT
        });
        if start.elapsed() > RECOVERY_TIMEOUT {
            log_progress("Vault is stuck, and is restarted");
            for (_, process) in self.processes.lock().iter_mut() {
                process.0.kill().and_then(|()| process.0.wait()).unwrap();
            }
            self.start_and_unseal();
            wait_until("every member serves", || {
                MEMBER_PORTS.iter().all(accepts_writes)
            });
        }
    }

    /// Starts the servers that have exited, and unseals all servers.
    fn start_and_unseal(&self) {
        for (port, process) in self.processes.lock().iter_mut() {
            if process.0.try_wait().unwrap().is_some() {
                *process = start_server(*port);
            }
        }
        MEMBER_PORTS
            .into_iter()
            .for_each(|member| self.unseal(member));
    }

    fn unseal(&self, member: u16) {
        wait_until("a member is unsealed", || {
            let status = self.try_call(
                member,
                "POST",
                "sys/unseal",
                json!({"key": self.unseal_key}),
            );
            status.is_some_and(|status| status["sealed"] == false)
        });
    }
}

fn start_server(port: u16) -> DaemonProcess {
    let directory = get_lab_path(&format!("vault-{port}"));
    fs::create_dir_all(&directory).unwrap();
    let join = json!({"leader_api_addr": format!("https://{HOST}:{}", MEMBER_PORTS[0]), "leader_ca_cert_file": get_lab_path("pki/ca.crt")});
    let settings = json!({
        "api_addr": format!("https://{HOST}:{port}"),
        "cluster_addr": format!("https://{HOST}:{}", port + 1),
        "disable_mlock": true,
        "listener": {"tcp": {"address": format!("{HOST}:{port}"), "tls_cert_file": get_lab_path("pki/server.crt"), "tls_key_file": get_lab_path("pki/server.key")}},
        "storage": {"raft": {"path": directory, "node_id": port.to_string(), "performance_multiplier": "2", "retry_join": [join]}},
    });
    let config = directory.join("config.json");
    fs::write(&config, settings.to_string()).unwrap();
    let log = fs::File::options()
        .create(true)
        .append(true)
        .open(get_lab_path(&format!("log/vault-{port}.log")))
        .unwrap();
    let mut command = Command::new("vault");
    command
        .args(["server", "-config"])
        .arg(config)
        .env_remove("VAULT_TOKEN");
    DaemonProcess(
        command
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap(),
    )
}

fn configure_vault(vault: &VaultServer) {
    wait_until("the address leads to a member", || {
        vault.try_call("GET", "sys/mounts", "").is_ok()
    });
    let audit = json!({"file_path": get_lab_path(AUDIT_LOG), "hmac_accessor": "false"});
    vault.write("sys/audit/file", json!({"type": "file", "options": audit}));
    vault.write("sys/mounts/secret", json!({"type": "kv-v2"}));
    vault.write("sys/auth/kubernetes", json!({"type": "kubernetes"}));
    let reviewer = run_command(&[
        "kubectl",
        "-n",
        "kube-system",
        "create",
        "token",
        "vault-reviewer",
        "--duration=720h",
    ]);
    vault.write(
        "auth/kubernetes/config",
        json!({"kubernetes_host": format!("https://{HOST}:6443"), "kubernetes_ca_cert": read_pki_file("ca.crt"), "token_reviewer_jwt": reviewer.trim()}),
    );
}
