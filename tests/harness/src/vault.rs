//! The lab's shared Vault, and dedicated servers for tests that seal or disconnect one.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use serde_json::{Value, json};

use crate::assertions::wait_until;
use crate::command::{DaemonProcess, run_command};
use crate::http_client::{HTTP_CLIENT, format_api_url, send_request};
use crate::json_value::{get_array, get_string};
use crate::lab::{HOST, find_free_port, get_lab_path, read_log_entries, read_pki_file};

/// A Vault request that did not return a 2xx status.
#[derive(Debug, thiserror::Error)]
#[error("{method} {path}: {status} {body}")]
pub struct VaultRequestError {
    /// The HTTP method of the request.
    pub method: String,
    /// The request path, relative to `/v1/`.
    pub path: String,
    /// The status code, or 0 if there was no response.
    pub status: u16,
    /// The response body, or the transport error.
    pub body: String,
}

/// A real Vault server, accessed with its root token.
pub struct VaultServer {
    /// The HTTPS URL of the server.
    pub address: String,
    port: u16,
    log_path: PathBuf,
    audit_log_path: PathBuf,
    _process: Option<DaemonProcess>,
}

impl VaultServer {
    /// Returns the Vault that the lab starts, and that the chart uses by default.
    pub fn get_shared() -> Arc<Self> {
        Arc::new(Self {
            address: format!("https://{HOST}:8200"),
            port: 8200,
            log_path: get_lab_path("log/vault.log"),
            audit_log_path: get_lab_path("log/vault-audit.log"),
            _process: None,
        })
    }

    /// Starts a dedicated dev server with an audit log and Kubernetes auth. It is killed on drop.
    ///
    /// `listener_settings` is additional HCL for its TLS listener.
    pub fn start(listener_settings: &str) -> Arc<Self> {
        let port = find_free_port();
        let cluster_port = find_free_port();
        let get_file_path = |extension| get_lab_path(&format!("log/vault-{port}.{extension}"));
        let config_path = get_file_path("hcl");
        let log_path = get_file_path("log");

        let certificate_path = get_lab_path("pki/server.crt");
        let key_path = get_lab_path("pki/server.key");
        let config = format!(
            "listener \"tcp\" {{\n address = \"{HOST}:{port}\"\n cluster_address = \"127.0.0.2:{cluster_port}\"\n \
             tls_cert_file = {certificate_path:?}\n tls_key_file = {key_path:?}\n {listener_settings}\n}}"
        );
        fs::write(&config_path, config).unwrap();

        let process = Command::new("vault")
            .args([
                "server",
                "-dev",
                "-dev-root-token-id=root",
                "-dev-no-store-token",
            ])
            .arg(format!(
                "-dev-listen-address=127.0.{}.{}:8200",
                port / 256,
                port % 256
            ))
            .arg(format!("-config={}", config_path.display()))
            .env_remove("VAULT_TOKEN")
            .stdout(fs::File::create(&log_path).unwrap())
            .stderr(Stdio::null())
            .spawn();
        let vault = Self {
            address: format!("https://{HOST}:{port}"),
            port,
            log_path,
            audit_log_path: get_file_path("audit"),
            _process: Some(DaemonProcess(process.unwrap())),
        };
        wait_until("Vault is ready", || {
            vault.try_call("GET", "secret/config", Value::Null).is_ok()
        });
        vault.write(
            "sys/audit/file",
            json!({"type": "file", "options": {"file_path": vault.audit_log_path}}),
        );
        vault.enable_kubernetes_auth();
        Arc::new(vault)
    }

    fn enable_kubernetes_auth(&self) {
        self.write("sys/auth/kubernetes", json!({"type": "kubernetes"}));
        let reviewer_token = run_command(&[
            "kubectl",
            "-n",
            "kube-system",
            "create",
            "token",
            "vault-reviewer",
        ]);
        let config = json!({
            "kubernetes_host": format_api_url(""),
            "kubernetes_ca_cert": read_pki_file("ca.crt"),
            "token_reviewer_jwt": reviewer_token.trim(),
        });
        self.write("auth/kubernetes/config", config);
    }

    /// Sends a request to `/v1/<path>`, and returns the parsed response.
    pub fn try_call(
        &self,
        method: &str,
        path: &str,
        body: impl ToString,
    ) -> Result<Value, VaultRequestError> {
        let request = HTTP_CLIENT
            .request(
                method.parse().unwrap(),
                format!("{}/v1/{path}", self.address),
            )
            .header("X-Vault-Token", "root")
            .body(body.to_string());
        let response = send_request(request);
        if response.is_success() {
            return Ok(response.into_json());
        }
        Err(VaultRequestError {
            method: method.to_owned(),
            path: path.to_owned(),
            status: response.status,
            body: response.body,
        })
    }

    /// Reads `path`, like `vault read`.
    pub fn read(&self, path: &str) -> Value {
        self.try_call("GET", path, "").unwrap()
    }

    /// Writes `body` to `path`, like `vault write`.
    pub fn write(&self, path: &str, body: impl ToString) -> Value {
        self.try_call("POST", path, body).unwrap()
    }

    /// Deletes `path`, like `vault delete`.
    pub fn delete(&self, path: &str) {
        self.try_call("DELETE", path, "").unwrap();
    }

    /// Lists the keys under `path`, like `vault list`. A path that does not exist has none.
    pub fn list(&self, path: &str) -> Vec<String> {
        match self.try_call("LIST", path, "") {
            Ok(response) => get_array(&response["data"]["keys"])
                .iter()
                .map(get_string)
                .collect(),
            Err(error) if error.status == 404 => Vec::new(),
            Err(error) => panic!("{error}"),
        }
    }

    /// Lists the accessors of the valid tokens of the ServiceAccounts in `namespace`.
    pub fn list_token_accessors(&self, namespace: &str) -> Vec<String> {
        let needle = format!("\"service_account_namespace\":\"{namespace}\"");
        if read_log_entries(&self.audit_log_path, &needle).is_empty() {
            return Vec::new();
        }
        let mut accessors = self.list("auth/token/accessors");
        accessors.retain(|accessor| {
            let lookup = self.try_call(
                "POST",
                "auth/token/lookup-accessor",
                json!({"accessor": accessor}),
            );
            lookup
                .is_ok_and(|token| token["data"]["meta"]["service_account_namespace"] == namespace)
        });
        accessors
    }

    /// Lists the audit log's response entries that contain `needle`, except those for the root token.
    pub fn list_audited_responses(&self, needle: &str) -> Vec<Value> {
        let mut entries = read_log_entries(&self.audit_log_path, needle);
        entries.retain(|entry| {
            entry["type"] == "response" && entry["auth"]["display_name"] != "token"
        });
        entries
    }

    /// Counts the completed requests for `path`, except those made with the root token.
    pub fn count_requests(&self, path: &str) -> usize {
        self.list_audited_responses(&format!("\"path\":\"{path}\""))
            .len()
    }

    /// Counts the logins with the auth `role`.
    pub fn count_logins(&self, role: &str) -> usize {
        let entries = read_log_entries(&self.audit_log_path, &format!("\"role\":\"{role}\""));
        entries
            .iter()
            .filter(|entry| entry["type"] == "response")
            .filter(|entry| get_string(&entry["request"]["path"]).ends_with("/login"))
            .count()
    }

    /// Seals the server.
    pub fn seal(&self) {
        self.write("sys/seal", json!({}));
    }

    /// Unseals the server with the key that it logged at startup.
    pub fn unseal(&self) {
        let log = fs::read_to_string(&self.log_path).unwrap();
        let key = log
            .lines()
            .find_map(|line| line.strip_prefix("Unseal Key: "))
            .unwrap();
        self.write("sys/unseal", json!({"key": key}));
    }

    /// Adds or removes a firewall rule that resets connections from pods. Tests can still connect.
    pub fn set_unreachable(&self, is_unreachable: bool) {
        let operation = if is_unreachable { "-I" } else { "-D" };
        let command = format!(
            "iptables {operation} INPUT -i cni0 -p tcp --dport {} -j REJECT --reject-with tcp-reset",
            self.port
        );
        run_command(&command.split(' ').collect::<Vec<_>>());
    }
}
