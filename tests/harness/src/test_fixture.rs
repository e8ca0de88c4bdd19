//! The basic fixture: one test's namespace, Vault role and secrets. Its pod methods are in `pods`.

use std::fmt::Display;
use std::sync::{Arc, Once};
use std::thread;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use serde_json::{Value, json};

use crate::assertions::{wait_for_value, wait_until};
use crate::chart;
use crate::command::{run_command, try_run_command};
use crate::http_client::{HTTP_CLIENT, call_api, format_api_url, send_request};
use crate::json_value::{get_array, get_string, merge_json};
use crate::lab::generate_random_hex;
use crate::manifests::build_object;
use crate::vault::VaultServer;

/// Held for reading by tests that share the cluster, and for writing by a test that disrupts it.
static CLUSTER_LOCK: RwLock<()> = RwLock::new(());

/// The resource types that a dropped fixture deletes from its namespace.
const CLEANED_UP_RESOURCES: [&str; 8] = [
    "deployments",
    "statefulsets",
    "daemonsets",
    "replicasets",
    "jobs",
    "pods",
    "services",
    "serviceaccounts",
];

enum ClusterLockGuard {
    Shared {
        _guard: RwLockReadGuard<'static, ()>,
    },
    Exclusive {
        _guard: RwLockWriteGuard<'static, ()>,
    },
}

/// A namespace with the ServiceAccount `app`, and a Vault role and policy for that account.
///
/// The policy initially grants `secret/<name>/...` and every mount named `<name>-...`. The first
/// fixture in a process installs the chart.
///
/// A `resource` parameter is an API path relative to the namespace, such as `configmaps/settings`.
pub struct TestFixture {
    /// The name of the namespace, the Vault role and the Vault policy. It has a random suffix.
    pub name: String,
    /// The Vault server that holds the role and the secrets.
    pub vault: Arc<VaultServer>,
    _cluster_lock: ClusterLockGuard,
}

impl TestFixture {
    /// Creates a fixture that shares the cluster and Vault with other tests.
    pub fn new(name_prefix: &str) -> Self {
        Self::with_vault(name_prefix, VaultServer::get_shared)
    }

    /// Creates a fixture that shares the cluster, and uses the server that `start_vault` returns.
    pub fn with_vault(name_prefix: &str, start_vault: impl FnOnce() -> Arc<VaultServer>) -> Self {
        let cluster_lock = ClusterLockGuard::Shared {
            _guard: CLUSTER_LOCK.read(),
        };
        Self::set_up(name_prefix, start_vault(), cluster_lock)
    }

    /// Waits until no other fixture exists, and creates one that has exclusive use of the cluster.
    pub fn new_exclusive(name_prefix: &str) -> Self {
        let cluster_lock = ClusterLockGuard::Exclusive {
            _guard: CLUSTER_LOCK.write(),
        };
        Self::set_up(name_prefix, VaultServer::get_shared(), cluster_lock)
    }

    fn set_up(name_prefix: &str, vault: Arc<VaultServer>, cluster_lock: ClusterLockGuard) -> Self {
        static INSTALL_CHART: Once = Once::new();
        INSTALL_CHART.call_once(chart::install_for_tests);

        let name = format!("{name_prefix}-{}", &generate_random_hex()[..4]);
        let fixture = Self {
            name,
            vault,
            _cluster_lock: cluster_lock,
        };
        let name = &fixture.name;
        call_api(
            "POST",
            "/api/v1/namespaces",
            json!({"metadata": {"name": name}}),
        );
        fixture.create_service_account("app");
        fixture.set_granted_paths(&[&format!("secret/+/{name}/*"), &format!("{name}-*")]);
        fixture.write_role(name, json!({}));
        fixture
    }

    /// Replaces the fixture's Vault policy with one that grants read, list and update on `paths`.
    pub fn set_granted_paths(&self, paths: &[&str]) {
        let rules: String = paths
            .iter()
            .map(|path| {
                format!("path {path:?} {{ capabilities = [\"read\", \"list\", \"update\"] }}\n")
            })
            .collect();
        self.vault.write(
            &format!("sys/policies/acl/{}", self.name),
            json!({"policy": rules}),
        );
    }

    /// Creates or updates a Kubernetes auth role.
    ///
    /// `settings` is merged into the defaults, which give the account `app` the fixture's policy.
    pub fn write_role(&self, name: &str, settings: Value) {
        let defaults = json!({
            "bound_service_account_names": "app",
            "bound_service_account_namespaces": self.name,
            "audience": "vault",
            "token_policies": self.name,
        });
        self.vault.write(
            &format!("auth/kubernetes/role/{name}"),
            merge_json(defaults, settings),
        );
    }

    /// Writes the JSON `data` as a KV v2 secret, and returns its path, `secret/data/<fixture>/<name>`.
    pub fn write_kv_secret(&self, name: &str, data: impl Display) -> String {
        let path = format!("secret/data/{}/{name}", self.name);
        self.vault.write(&path, format!("{{\"data\": {data}}}"));
        path
    }

    /// Writes a KV secret with the single key `value`, and returns the class entry that mounts it as
    /// the file `name`.
    pub fn write_secret_entry(&self, name: &str, value: &str) -> String {
        let path = self.write_kv_secret(name, json!({"value": value}));
        format!("- {{objectName: {name}, secretPath: {path}, secretKey: value}}\n")
    }

    /// Enables a secrets engine, and returns its mount path, `<fixture>-<name>`.
    pub fn enable_engine(&self, name: &str, settings: Value) -> String {
        let mount = format!("{}-{name}", self.name);
        self.vault.write(&format!("sys/mounts/{mount}"), settings);
        mount
    }

    /// Enables a PKI engine with a root CA and the role `web`, and returns its mount path.
    pub fn enable_pki(&self) -> String {
        let mount = self.enable_engine("pki", json!({"type": "pki"}));
        let root = json!({"common_name": "ca", "key_type": "ec", "ttl": "100h"});
        self.vault
            .write(&format!("{mount}/root/generate/internal"), root);
        let role =
            json!({"allow_any_name": true, "key_type": "ed25519", "ttl": "1h", "no_store": true});
        self.vault.write(&format!("{mount}/roles/web"), role);
        mount
    }

    /// Builds the class entries for the files `tls.crt` and `tls.key`. Only the first entry has
    /// `secretArgs`.
    pub fn build_certificate_entries(&self, pki_mount: &str, ttl: &str) -> String {
        format!(
            "- {{objectName: tls.crt, secretPath: {pki_mount}/issue/web, secretKey: certificate, method: POST, secretArgs: {{common_name: web.test, ttl: {ttl}}}}}\n\
             - {{objectName: tls.key, secretPath: {pki_mount}/issue/web, secretKey: private_key, method: POST}}\n"
        )
    }

    /// Returns the absolute API path of `resource`.
    pub fn get_api_path(&self, resource: &str) -> String {
        let resource_type = resource.split(['/', '?']).next().unwrap();
        let group_version = match resource_type {
            "deployments" | "statefulsets" | "daemonsets" | "replicasets" => "apis/apps/v1",
            "jobs" => "apis/batch/v1",
            "ingresses" => "apis/networking.k8s.io/v1",
            "secretproviderclasses" | "secretproviderclasspodstatuses" => {
                "apis/secrets-store.csi.x-k8s.io/v1"
            }
            _ => "api/v1",
        };
        format!("/{group_version}/namespaces/{}/{resource}", self.name)
    }

    /// Returns the object or list at `resource`, or `Null` if it does not exist.
    pub fn get_object(&self, resource: &str) -> Value {
        call_api("GET", &self.get_api_path(resource), Value::Null)
    }

    /// Returns the UID of `resource`, or an empty string if it does not exist.
    pub fn get_uid(&self, resource: &str) -> String {
        get_string(&self.get_object(resource)["metadata"]["uid"])
    }

    /// Returns whether `resource` exists.
    pub fn has_object(&self, resource: &str) -> bool {
        !self.get_object(resource).is_null()
    }

    /// Posts `object` to the collection `resource`, and returns the response.
    pub fn create_object(&self, resource: &str, object: Value) -> Value {
        call_api("POST", &self.get_api_path(resource), object)
    }

    /// Creates a ServiceAccount.
    pub fn create_service_account(&self, name: &str) {
        self.create_object("serviceaccounts", json!({"metadata": {"name": name}}));
    }

    /// Applies a JSON merge patch to `resource`, which must exist.
    pub fn patch_object(&self, resource: &str, patch: Value) {
        let patched = call_api("PATCH", &self.get_api_path(resource), patch);
        assert!(!patched.is_null(), "{resource} does not exist");
    }

    /// Requests the deletion of `resource` and its dependents, and does not wait for it.
    pub fn delete_object(&self, resource: &str) {
        call_api(
            "DELETE",
            &self.get_api_path(resource),
            json!({"propagationPolicy": "Background"}),
        );
    }

    /// Waits until `resource` does not exist.
    #[track_caller]
    pub fn wait_until_deleted(&self, resource: &str) {
        wait_until(&format!("{resource} is deleted"), || {
            !self.has_object(resource)
        });
    }

    /// Applies YAML or JSON manifests in the namespace, with server-side apply.
    pub fn apply_manifest(&self, manifest: impl ToString) {
        let command = [
            "kubectl",
            "-n",
            &self.name,
            "apply",
            "--server-side",
            "-f",
            "-",
        ];
        try_run_command(&command, &manifest.to_string()).unwrap();
    }

    /// Runs kubectl in the namespace, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn run_kubectl(&self, arguments: &[&str]) -> String {
        run_command(&[&["kubectl", "-n", &self.name], arguments].concat())
    }

    /// Creates or replaces a SecretProviderClass that uses the fixture's role and Vault.
    pub fn apply_class(&self, name: &str, objects: &str) {
        self.apply_class_with(name, objects, json!({}));
    }

    /// Like [`Self::apply_class`], and merges `spec` into the class's spec.
    pub fn apply_class_with(&self, name: &str, objects: &str, spec: Value) {
        let mut defaults =
            json!({"provider": "vault", "parameters": {"roleName": self.name, "objects": objects}});
        if self.vault.address != VaultServer::get_shared().address {
            defaults["parameters"]["vaultAddress"] = self.vault.address.clone().into();
        }
        let spec = merge_json(defaults, spec);

        let resource = format!("secretproviderclasses/{name}");
        let mut class = self.get_object(&resource);
        if class.is_null() {
            let fields = json!({"spec": spec});
            let class = build_object(
                "secrets-store.csi.x-k8s.io/v1",
                "SecretProviderClass",
                name,
                fields,
            );
            self.create_object("secretproviderclasses", class);
        } else {
            class["spec"] = spec;
            call_api("PUT", &self.get_api_path(&resource), class);
        }
    }

    /// Lists the messages of the Events with this `reason` for the object named `object_name`.
    pub fn list_events(&self, object_name: &str, reason: &str) -> Vec<String> {
        let events = self.get_object(&format!(
            "events?fieldSelector=involvedObject.name={object_name},reason={reason}"
        ));
        get_array(&events["items"])
            .iter()
            .map(|event| get_string(&event["message"]))
            .collect()
    }

    /// Waits for an Event whose message contains `fragment`, and returns the message.
    #[track_caller]
    pub fn wait_for_event(&self, object_name: &str, reason: &str, fragment: &str) -> String {
        wait_for_value(
            &format!("{object_name} has a {reason} event with {fragment:?}"),
            || {
                self.list_events(object_name, reason)
                    .into_iter()
                    .find(|message| message.contains(fragment))
            },
        )
    }

    /// Returns the decoded value of `key` in a Kubernetes Secret, if both exist.
    pub fn get_secret_value(&self, name: &str, key: &str) -> Option<String> {
        let secret = self.get_object(&format!("secrets/{name}"));
        let bytes = BASE64_STANDARD
            .decode(secret["data"][key].as_str()?)
            .unwrap();
        Some(String::from_utf8(bytes).unwrap())
    }
}

impl Drop for TestFixture {
    fn drop(&mut self) {
        if thread::panicking() {
            let command = [
                "kubectl",
                "-n",
                &self.name,
                "get",
                "events",
                "--field-selector=type=Warning",
            ];
            let warnings = try_run_command(&command, "").unwrap_or_default();
            eprintln!("{}", String::from_utf8_lossy(&warnings));
        }
        for resource in CLEANED_UP_RESOURCES {
            send_request(HTTP_CLIENT.delete(format_api_url(&self.get_api_path(resource))));
        }
    }
}
