//! The pods and workloads of a [`TestFixture`].

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::assertions::{wait_for_value, wait_until};
use crate::command::{CommandError, KEYMOUNT_BINARY, try_run_command};
use crate::http_client::{HTTP_CLIENT, RUNTIME, call_api, format_api_url, send_request};
use crate::json_value::{get_array, get_string};
use crate::kubelet::KubeletPauseGuard;
use crate::lab::{DRIVER_NAME, generate_random_hex};
use crate::manifests::{ManifestExt, build_object};
use crate::test_fixture::TestFixture;

/// A pod that passed admission.
#[derive(Debug)]
pub struct AdmittedPod {
    /// The pod after all mutating webhooks.
    pub pod: Value,
    /// The concatenated `Warning` headers of the response.
    pub warnings: String,
}

/// The API server rejected a pod.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct AdmissionError {
    /// The message of the API server's `Status` response.
    pub message: String,
}

impl TestFixture {
    /// Builds a pod that runs as the account `app`, mounts `class` at `/secrets`, and sleeps.
    pub fn build_pod(&self, name: &str, class: &str) -> Value {
        let csi = json!({
            "driver": DRIVER_NAME,
            "readOnly": true,
            "volumeAttributes": {"secretProviderClass": class},
        });
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": name}},
            "spec": {
                "serviceAccountName": "app",
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1,
                "containers": [{
                    "name": "main",
                    "image": "lab.test/busybox:1",
                    "command": ["sh", "-c", "trap exit TERM; sleep 9999 & wait"],
                    "volumeMounts": [{"name": "secrets", "mountPath": "/secrets", "readOnly": true}],
                }],
                "volumes": [{"name": "secrets", "csi": csi}],
            },
        })
    }

    /// Builds a pod with `annotations` and no volume. `container_patch` is merged into its container.
    pub fn build_annotated_pod(
        &self,
        name: &str,
        annotations: Value,
        container_patch: Value,
    ) -> Value {
        let mut pod = self.build_pod(name, "");
        let container = &mut pod["spec"]["containers"][0];
        *container = container
            .take()
            .with_patch(json!({"volumeMounts": null}))
            .with_patch(container_patch);
        pod.with_patch(json!({"metadata": {"annotations": annotations}, "spec": {"volumes": null}}))
    }

    /// Creates the pod that [`Self::build_pod`] builds, and does not wait for it to start.
    pub fn create_pod(&self, name: &str, class: &str) -> PodHandle<'_> {
        self.create_pod_with(name, class, |_| {})
    }

    /// Like [`Self::create_pod`], and first applies `edit` to the manifest.
    pub fn create_pod_with(
        &self,
        name: &str,
        class: &str,
        edit: impl FnOnce(&mut Value),
    ) -> PodHandle<'_> {
        let mut manifest = self.build_pod(name, class);
        edit(&mut manifest);
        self.create_pod_from(manifest)
    }

    /// Creates the pod in `manifest`, and does not wait for it to start.
    pub fn create_pod_from(&self, manifest: Value) -> PodHandle<'_> {
        PodHandle::from_object(self, &self.create_object("pods", manifest))
    }

    /// Runs `action` with all of the namespace's pods bound to the node.
    ///
    /// Kubelet is paused meanwhile, and the pods are deleted before it can start them.
    pub fn with_pods_bound(&self, action: impl FnOnce()) {
        let _paused_kubelet = KubeletPauseGuard::new();
        for pod in get_array(&self.get_object("pods")["items"]) {
            let name = get_string(&pod["metadata"]["name"]);
            let binding = json!({"metadata": {"name": name}, "target": {"name": "lab"}});
            self.create_object(&format!("pods/{name}/binding"), binding);
        }
        action();
        call_api(
            "DELETE",
            &self.get_api_path("pods"),
            json!({"gracePeriodSeconds": 0}),
        );
    }

    /// Sends `pod` through admission with a dry-run create.
    pub fn dry_run_pod(&self, pod: &Value) -> Result<AdmittedPod, AdmissionError> {
        let request = HTTP_CLIENT
            .post(format_api_url(&self.get_api_path("pods?dryRun=All")))
            .header("Content-Type", "application/json")
            .body(pod.to_string());
        let response = RUNTIME.block_on(async { request.send().await }).unwrap();
        let is_admitted = response.status().is_success();
        let warning_headers = response.headers().get_all("Warning");
        let warnings = warning_headers
            .iter()
            .map(|warning| warning.to_str().unwrap())
            .collect();
        let body: Value =
            serde_json::from_slice(&RUNTIME.block_on(response.bytes()).unwrap()).unwrap();
        if !is_admitted {
            return Err(AdmissionError {
                message: get_string(&body["message"]),
            });
        }
        Ok(AdmittedPod {
            pod: body,
            warnings,
        })
    }

    /// Creates or updates a Deployment, StatefulSet or DaemonSet.
    ///
    /// Its pod template is that of [`Self::build_pod`], after `edit`. A DaemonSet ignores `replicas`.
    pub fn apply_workload(
        &self,
        kind: &str,
        name: &str,
        class: &str,
        replicas: usize,
        edit: impl FnOnce(&mut Value),
    ) {
        let mut pod = self.build_pod(name, class);
        edit(&mut pod);
        pod["metadata"].as_object_mut().unwrap().remove("name");
        let mut spec = json!({
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": pod["metadata"], "spec": pod["spec"]},
        });
        if kind != "DaemonSet" {
            spec["replicas"] = replicas.into();
        }
        self.apply_manifest(build_object("apps/v1", kind, name, json!({"spec": spec})));
    }

    /// Waits until `workload` has exactly `count` pods, all of which run and satisfy `predicate`.
    pub fn wait_for_replicas(
        &self,
        workload: &str,
        count: usize,
        predicate: impl Fn(&Value) -> bool,
    ) -> Vec<PodHandle<'_>> {
        wait_for_value(&format!("{workload} has {count} running pods"), || {
            let list = self.get_object(&format!("pods?labelSelector=app={workload}"));
            let pods = get_array(&list["items"]);
            let are_ready = pods
                .iter()
                .all(|pod| pod["status"]["phase"] == "Running" && predicate(pod));
            if pods.len() != count || !are_ready {
                return None;
            }
            Some(
                pods.iter()
                    .map(|pod| PodHandle::from_object(self, pod))
                    .collect(),
            )
        })
    }

    /// Runs `keymount refresh` on `target`, which is `pod/<name>` or `class/<name>`, and returns its
    /// stdout.
    pub fn run_refresh(&self, target: &str) -> Result<String, CommandError> {
        // The command finds pods by their SecretProviderClassPodStatus, which the node writes after
        // the pod has started.
        wait_until(
            "each targeted pod has a SecretProviderClassPodStatus",
            || {
                let pods = self.get_object("pods");
                let statuses = self.get_object("secretproviderclasspodstatuses");
                let has_status = |pod: &Value| {
                    get_array(&statuses["items"])
                        .iter()
                        .any(|status| status["status"]["podName"] == pod["metadata"]["name"])
                };
                get_array(&pods["items"])
                    .iter()
                    .filter(|pod| is_refresh_target(pod, target))
                    .all(has_status)
            },
        );
        let command = [
            KEYMOUNT_BINARY.as_str(),
            "refresh",
            target,
            "-n",
            &self.name,
            "--timeout=120s",
        ];
        let stdout = try_run_command(&command, "")?;
        Ok(String::from_utf8(stdout).unwrap())
    }
}

/// Returns whether `pod` is running, and mounts a class that `keymount refresh <target>` refreshes.
fn is_refresh_target(pod: &Value, target: &str) -> bool {
    if pod["status"]["phase"] != "Running" || !pod["metadata"]["deletionTimestamp"].is_null() {
        return false;
    }
    let pod_target = format!("pod/{}", get_string(&pod["metadata"]["name"]));
    get_array(&pod["spec"]["volumes"])
        .iter()
        .filter_map(|volume| volume["csi"]["volumeAttributes"]["secretProviderClass"].as_str())
        .any(|class| target == pod_target || target == format!("class/{class}"))
}

/// Identifies a pod in a fixture's namespace.
pub struct PodHandle<'a> {
    fixture: &'a TestFixture,
    /// The pod's `metadata.name`.
    pub name: String,
    /// The pod's `metadata.uid`.
    pub uid: String,
}

impl<'a> PodHandle<'a> {
    /// Creates a handle to `pod`, an object that the API server returned.
    pub fn from_object(fixture: &'a TestFixture, pod: &Value) -> Self {
        Self {
            fixture,
            name: get_string(&pod["metadata"]["name"]),
            uid: get_string(&pod["metadata"]["uid"]),
        }
    }

    /// Returns the pod, or `Null` if it does not exist.
    pub fn get_object(&self) -> Value {
        self.fixture.get_object(&format!("pods/{}", self.name))
    }

    /// Returns the pod's `status.phase`.
    pub fn get_phase(&self) -> String {
        get_string(&self.get_object()["status"]["phase"])
    }

    /// Waits until the pod terminates, asserts that it succeeded, and returns its log.
    #[track_caller]
    pub fn wait_for_output(&self) -> String {
        let phase = wait_for_value(&format!("{} terminates", self.name), || {
            let phase = self.get_phase();
            matches!(phase.as_str(), "Succeeded" | "Failed").then_some(phase)
        });
        assert_eq!(phase, "Succeeded", "{}", self.read_log());
        self.read_log()
    }

    /// Waits until the pod's phase is Running.
    #[track_caller]
    pub fn wait_until_running(self) -> Self {
        wait_until(&format!("{} is running", self.name), || {
            self.get_phase() == "Running"
        });
        self
    }

    /// Waits for a FailedMount Event from the driver, asserts that the pod is still Pending, and
    /// returns the Event's message.
    #[track_caller]
    pub fn wait_for_mount_error(&self) -> String {
        let message = self
            .fixture
            .wait_for_event(&self.name, "FailedMount", "rpc error");
        assert_eq!(self.get_phase(), "Pending");
        message
    }

    /// Runs the shell `script` in the pod, asserts that it succeeds, and returns its stdout.
    pub fn exec_bytes(&self, script: &str) -> Vec<u8> {
        let command = [
            "kubectl",
            "-n",
            &self.fixture.name,
            "exec",
            &self.name,
            "--",
            "sh",
            "-c",
            script,
        ];
        try_run_command(&command, "").unwrap()
    }

    /// Like [`Self::exec_bytes`], for UTF-8 output.
    pub fn exec_shell(&self, script: &str) -> String {
        String::from_utf8(self.exec_bytes(script)).unwrap()
    }

    /// Returns the container's log, or the API server's error if there is none yet.
    pub fn read_log(&self) -> String {
        let path = self
            .fixture
            .get_api_path(&format!("pods/{}/log", self.name));
        send_request(HTTP_CLIENT.get(format_api_url(&path))).body
    }

    /// Returns the host path of the volume `secrets`. Polling it is cheaper than `kubectl exec`.
    pub fn get_volume_directory(&self) -> PathBuf {
        format!(
            "/var/lib/kubelet/pods/{}/volumes/kubernetes.io~csi/secrets/mount",
            self.uid
        )
        .into()
    }

    /// Reads the file `name` of the volume `secrets`, from the host.
    #[track_caller]
    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_volume_directory().join(name)).expect(name)
    }

    /// Waits until the content of the file `name` of the volume `secrets` is `expected`.
    #[track_caller]
    pub fn wait_for_file_content(&self, name: &str, expected: &str) {
        let path = self.get_volume_directory().join(name);
        wait_until(&format!("{name} of {} is {expected:?}", self.name), || {
            fs::read_to_string(&path).is_ok_and(|content| content == expected)
        });
    }

    /// Waits for the pod's SecretProviderClassPodStatus for `class`, and returns it.
    pub fn wait_for_class_status(&self, class: &str) -> Value {
        let resource = format!(
            "secretproviderclasspodstatuses/{}-{}-{class}",
            self.name, self.fixture.name
        );
        wait_for_value(&format!("{resource} exists"), || {
            let status = self.fixture.get_object(&resource);
            (!status.is_null()).then_some(status)
        })
    }

    /// Changes an annotation, so that kubelet syncs the pod now and republishes its volumes.
    pub fn trigger_pod_sync(&self) {
        let patch = json!({"metadata": {"annotations": {"sync-trigger": generate_random_hex()}}});
        self.fixture
            .patch_object(&format!("pods/{}", self.name), patch);
    }

    /// Deletes the pod, and waits until both the pod and its volume directory are removed.
    pub fn delete_and_wait(&self) {
        self.fixture.delete_object(&format!("pods/{}", self.name));
        wait_until(&format!("{} is deleted", self.name), || {
            self.get_object().is_null() && !self.get_volume_directory().exists()
        });
    }
}
