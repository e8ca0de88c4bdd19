//! The fixture for GitOps tests: a namespace, a git repository, and Applications that connect them.

use std::ops::Deref;
use std::thread;

use serde_json::{Value, json};

use crate::application::{ApplicationHandle, KEYMOUNT_API_PATH};
use crate::assertions::wait_until;
use crate::chart;
use crate::command::{CommandResult, run_keymount};
use crate::git_server::GitRepository;
use crate::http_client::{HTTP_CLIENT, format_api_url, send_request};
use crate::json_value::{get_array, get_string, merge_json};
use crate::lab::SYSTEM_NAMESPACE;
use crate::manifests::{IN_CLUSTER_SERVER, ManifestExt, build_object, join_documents};
use crate::test_fixture::TestFixture;

/// A [`TestFixture`] with its own git repository.
///
/// The names of its Applications, and of any additional namespaces, start with the fixture's name.
/// Dropping the fixture deletes those Applications.
pub struct GitOpsFixture {
    /// The repository that the fixture's Applications deploy from.
    pub repo: GitRepository,
    base: TestFixture,
}

impl Deref for GitOpsFixture {
    type Target = TestFixture;

    fn deref(&self) -> &TestFixture {
        &self.base
    }
}

impl GitOpsFixture {
    /// Creates a fixture that shares the cluster with other tests.
    pub fn new(name: &str) -> Self {
        Self {
            base: TestFixture::new(name),
            repo: GitRepository::new_public(),
        }
    }

    /// Creates a fixture that has exclusive use of the cluster.
    pub fn new_exclusive(name: &str) -> Self {
        Self {
            base: TestFixture::new_exclusive(name),
            repo: GitRepository::new_public(),
        }
    }

    /// Returns `<fixture name>-<name>`, which is unique in the cluster.
    pub fn prefix_name(&self, name: &str) -> String {
        format!("{}-{name}", self.name)
    }

    /// Replaces `<directory>/objects.yaml` in the working tree with `objects`.
    pub fn write_manifests(&self, directory: &str, objects: &[Value]) -> &GitRepository {
        self.repo.write_file(
            &format!("{directory}/objects.yaml"),
            join_documents(objects),
        )
    }

    /// Writes a chart with one template, `templates/all.yaml`, to `directory` in the working tree.
    pub fn write_chart(&self, directory: &str, version: &str, template: &str) -> &GitRepository {
        let name = directory.rsplit('/').next().unwrap();
        let metadata = format!("apiVersion: v2\nname: {name}\nversion: {version}\n");
        self.repo
            .write_file(&format!("{directory}/Chart.yaml"), metadata)
            .write_file(&format!("{directory}/templates/all.yaml"), template)
    }

    /// Builds an Application that syncs `directory` to the fixture's namespace.
    ///
    /// `spec` is merged into the defaults, which are automated sync with prune and self-heal. The
    /// Application has the cascade finalizer, and is named `<fixture name>-<directory>`.
    pub fn build_application(&self, directory: &str, spec: Value) -> Value {
        let defaults = json!({
            "source": {"repoURL": self.repo.get_url(), "path": directory, "targetRevision": "main"},
            "destination": {"server": IN_CLUSTER_SERVER, "namespace": self.name},
            "syncPolicy": {"automated": {"prune": true, "selfHeal": true}},
        });
        let fields = json!({
            "metadata": {"finalizers": ["keymount.dev/cascade"]},
            "spec": merge_json(defaults, spec),
        });
        build_object(
            "keymount.dev/v1alpha1",
            "Application",
            &self.prefix_name(directory),
            fields,
        )
        .with_namespace(SYSTEM_NAMESPACE)
    }

    /// Creates the Application that [`Self::build_application`] builds.
    pub fn create_application(&self, directory: &str, spec: Value) -> ApplicationHandle {
        ApplicationHandle::create(self.build_application(directory, spec))
    }

    /// Commits `objects` to `directory`, creates its Application, and waits until that is Ready.
    #[track_caller]
    pub fn deploy_manifests(&self, directory: &str, objects: &[Value]) -> ApplicationHandle {
        self.write_manifests(directory, objects).commit();
        self.create_application(directory, json!({}))
            .wait_until_ready()
    }

    /// Returns a handle to the Application of `directory`, such as one that a parent creates.
    pub fn get_application(&self, directory: &str) -> ApplicationHandle {
        ApplicationHandle {
            namespace: SYSTEM_NAMESPACE.into(),
            name: self.prefix_name(directory),
        }
    }

    /// Returns `data.value` of a ConfigMap, or an empty string if it does not exist.
    pub fn get_config_map_value(&self, name: &str) -> String {
        get_string(&self.get_object(&format!("configmaps/{name}"))["data"]["value"])
    }

    /// Sets `data.value` of a ConfigMap in the cluster, bypassing git.
    pub fn set_config_map_value(&self, name: &str, value: &str) {
        self.patch_object(
            &format!("configmaps/{name}"),
            json!({"data": {"value": value}}),
        );
    }

    /// Waits until `data.value` of a ConfigMap is `expected`.
    #[track_caller]
    pub fn wait_for_config_map_value(&self, name: &str, expected: &str) {
        wait_until(
            &format!("ConfigMap {name} has the value {expected:?}"),
            || self.get_config_map_value(name) == expected,
        );
    }

    /// Returns the sorted names of the namespace's ConfigMaps, except `kube-root-ca.crt`.
    pub fn list_config_maps(&self) -> Vec<String> {
        let config_maps = self.get_object("configmaps");
        get_array(&config_maps["items"])
            .iter()
            .map(|config_map| get_string(&config_map["metadata"]["name"]))
            .filter(|name| name != "kube-root-ca.crt")
            .collect()
    }

    /// Waits for a Service from [`build_pending_service`](crate::manifests::build_pending_service)
    /// to exist, and assigns it a load balancer address.
    #[track_caller]
    pub fn mark_service_healthy(&self, name: &str) {
        wait_until(&format!("Service {name} exists"), || {
            self.has_object(&format!("services/{name}"))
        });
        let status = json!({"status": {"loadBalancer": {"ingress": [{"hostname": "lb.test"}]}}});
        self.patch_object(&format!("services/{name}/status"), status);
    }

    /// Returns keymount's API writes whose path contains the fixture's name, in order. Dry runs are
    /// excluded.
    pub fn list_api_writes(&self) -> Vec<String> {
        let mut writes = chart::list_api_writes();
        writes.retain(|write| write.contains(&self.name) && !write.contains("dryRun"));
        writes
    }

    /// Creates the ServiceAccount that tenant Applications in the fixture's namespace impersonate,
    /// and binds it to the `admin` role there.
    pub fn create_deployer_account(&self) {
        self.create_service_account("keymount-deployer");
        let subject = format!("--serviceaccount={}:keymount-deployer", self.name);
        self.run_kubectl(&[
            "create",
            "rolebinding",
            "deployer",
            "--clusterrole=admin",
            &subject,
        ]);
    }

    /// Runs the `keymount` CLI in the working tree.
    pub fn run_keymount(&self, arguments: &[&str]) -> CommandResult {
        run_keymount(self.repo.directory(), arguments)
    }

    /// Lists the fixture's Applications in all namespaces. An API error yields none, because this
    /// runs during a drop.
    fn list_applications(&self) -> Vec<Value> {
        let url = format_api_url(&format!("{KEYMOUNT_API_PATH}/applications"));
        let response = send_request(HTTP_CLIENT.get(url)).into_json();
        get_array(&response["items"])
            .iter()
            .filter(|object| get_string(&object["metadata"]["name"]).starts_with(&self.name))
            .cloned()
            .collect()
    }
}

impl Drop for GitOpsFixture {
    fn drop(&mut self) {
        // The deletion repeats, because a parent may recreate a deleted child.
        loop {
            let remaining = self.list_applications();
            if remaining.is_empty() {
                return;
            }
            for object in remaining {
                let application = ApplicationHandle::from_manifest(&object);
                if thread::panicking() {
                    eprintln!("{}: {}", application.name, object["status"]);
                }
                application.delete_without_cascade();
            }
        }
    }
}
