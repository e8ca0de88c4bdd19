//! A handle for reading, changing and waiting on one Application.

use serde_json::{Value, json};

use crate::assertions::{contains_all, wait_for_value, wait_until};
use crate::command::{CommandResult, run_keymount};
use crate::http_client::call_api;
use crate::json_value::{get_array, get_string};
use crate::lab::get_lab_path;
use crate::manifests::ManifestExt;

/// The API path of keymount's own custom resources.
pub const KEYMOUNT_API_PATH: &str = "/apis/keymount.dev/v1alpha1";

/// Identifies an Application, which need not exist yet. Every method calls the API server.
pub struct ApplicationHandle {
    /// The namespace of the Application object, which may differ from its destination.
    pub namespace: String,
    /// The name of the Application object.
    pub name: String,
}

impl ApplicationHandle {
    pub(crate) fn from_manifest(manifest: &Value) -> Self {
        Self {
            namespace: get_string(&manifest["metadata"]["namespace"]),
            name: get_string(&manifest["metadata"]["name"]),
        }
    }

    /// Creates the Application in `manifest`.
    pub fn create(manifest: Value) -> Self {
        let application = Self::from_manifest(&manifest);
        let created = call_api("POST", &application.get_collection_path(), manifest);
        assert!(
            !created.is_null(),
            "the Application CRD or namespace {} does not exist",
            application.namespace
        );
        application
    }

    fn get_collection_path(&self) -> String {
        format!(
            "{KEYMOUNT_API_PATH}/namespaces/{}/applications",
            self.namespace
        )
    }

    fn call_api(&self, method: &str, body: Value) -> Value {
        call_api(
            method,
            &format!("{}/{}", self.get_collection_path(), self.name),
            body,
        )
    }

    /// Returns the Application, or `Null` if it does not exist.
    pub fn get_object(&self) -> Value {
        self.call_api("GET", Value::Null)
    }

    /// Returns the Application's `status`.
    pub fn get_status(&self) -> Value {
        self.get_object()["status"].clone()
    }

    /// Returns the entry of `status.resources` that has this `name`, or `Null`.
    pub fn get_resource_status(&self, name: &str) -> Value {
        let status = self.get_status();
        let entry = get_array(&status["resources"])
            .iter()
            .find(|entry| entry["name"] == name);
        entry.cloned().unwrap_or_default()
    }

    /// Returns the message of the condition, if it is `True` for the current generation.
    pub fn get_condition_message(&self, condition_type: &str) -> Option<String> {
        let object = self.get_object();
        let is_current = |condition: &Value| {
            let observed = &condition["observedGeneration"];
            observed.is_null() || *observed == object["metadata"]["generation"]
        };
        let condition = get_array(&object["status"]["conditions"])
            .iter()
            .find(|condition| {
                condition["type"] == condition_type
                    && condition["status"] == "True"
                    && is_current(condition)
            })?;
        Some(get_string(&condition["message"]))
    }

    /// Applies a JSON merge patch to the Application.
    pub fn patch(&self, patch: Value) {
        let patched = self.call_api("PATCH", patch);
        assert!(
            !patched.is_null(),
            "Application {} does not exist",
            self.name
        );
    }

    /// Applies a JSON merge patch to the Application's `spec`.
    pub fn patch_spec(&self, spec: Value) -> &Self {
        self.patch(json!({"spec": spec}));
        self
    }

    /// Suspends reconciliation with the `skip-reconcile` annotation.
    pub fn pause(&self) {
        self.patch(json!({}).with_argo_annotation("skip-reconcile", "true"));
    }

    /// Reverts [`Self::pause`].
    pub fn resume(&self) {
        self.patch(json!({}).with_argo_annotation("skip-reconcile", "false"));
    }

    /// Requests deletion, and does not wait for finalizers.
    pub fn delete(&self) -> &Self {
        self.call_api("DELETE", Value::Null);
        self
    }

    /// Removes the finalizers and deletes the Application, which orphans its resources.
    pub fn delete_without_cascade(&self) {
        self.call_api("PATCH", json!({"metadata": {"finalizers": null}}));
        self.delete();
    }

    /// Makes the controller fetch from git now, and waits until the status reflects the result.
    #[track_caller]
    pub fn refresh(&self) -> &Self {
        self.patch(json!({}).with_argo_annotation("refresh", "normal"));
        wait_until(&format!("{} is refreshed", self.name), || {
            self.get_object()["metadata"]["annotations"]["argocd.argoproj.io/refresh"].is_null()
        });
        self
    }

    /// Refreshes the Application, and waits for its `Ready` condition.
    #[track_caller]
    pub fn refresh_and_wait_until_ready(&self) {
        self.refresh().wait_for_condition("Ready", &[]);
    }

    /// Waits for the `Ready` condition.
    #[track_caller]
    pub fn wait_until_ready(self) -> Self {
        self.wait_for_condition("Ready", &[]);
        self
    }

    /// Waits until the Application no longer exists.
    #[track_caller]
    pub fn wait_until_deleted(&self) {
        wait_until(&format!("{} is deleted", self.name), || {
            self.get_object().is_null()
        });
    }

    /// Waits until the status lists the resource named `resource_name` as owned.
    #[track_caller]
    pub fn wait_until_owns(&self, resource_name: &str) {
        wait_until(&format!("{} owns {resource_name}", self.name), || {
            self.get_resource_status(resource_name)["owned"] == true
        });
    }

    /// Waits until the condition is `True` with all `fragments` in its message, and returns the
    /// message.
    #[track_caller]
    pub fn wait_for_condition(&self, condition_type: &str, fragments: &[&str]) -> String {
        self.wait_for_any_condition(&[condition_type], fragments)
    }

    /// Like [`Self::wait_for_condition`], for any one of `condition_types`.
    #[track_caller]
    pub fn wait_for_any_condition(&self, condition_types: &[&str], fragments: &[&str]) -> String {
        let description = format!(
            "{} has a condition in {condition_types:?} with {fragments:?}",
            self.name
        );
        wait_for_value(&description, || {
            condition_types
                .iter()
                .filter_map(|condition_type| self.get_condition_message(condition_type))
                .find(|message| contains_all(message, fragments))
        })
    }

    /// Waits for an error that precedes any sync, with all `fragments` in its message, and returns
    /// the message.
    #[track_caller]
    pub fn wait_for_rejection(&self, fragments: &[&str]) -> String {
        self.wait_for_any_condition(&["InvalidSpecError", "ComparisonError"], fragments)
    }

    /// Waits until the status has the value `expected` at the JSON `pointer`, and returns the status.
    #[track_caller]
    pub fn wait_for_status_field(&self, pointer: &str, expected: &str) -> Value {
        wait_for_value(&format!("{pointer} of {} is {expected}", self.name), || {
            let status = self.get_status();
            let matches = status
                .pointer(pointer)
                .is_some_and(|actual| actual == expected);
            matches.then_some(status)
        })
    }

    /// Waits for an Event with this `reason`, and returns its message.
    #[track_caller]
    pub fn wait_for_event(&self, reason: &str) -> String {
        let path = format!(
            "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.name={},reason={reason}",
            self.namespace, self.name
        );
        wait_for_value(&format!("{} has the event {reason}", self.name), || {
            let events = call_api("GET", &path, Value::Null);
            let event = get_array(&events["items"]).first()?;
            Some(get_string(&event["message"]))
        })
    }

    /// Runs `keymount sync` on the Application, with additional `flags`.
    pub fn run_sync(&self, flags: &[&str]) -> CommandResult {
        let target = format!("app/{}", self.name);
        let mut arguments = vec!["sync", &target, "-n", &self.namespace, "--timeout=120s"];
        arguments.extend(flags);
        run_keymount(&get_lab_path(""), &arguments)
    }

    /// Runs `keymount sync --confirm`, and asserts that it succeeds.
    #[track_caller]
    pub fn confirm_deletions(&self) {
        self.run_sync(&["--confirm"]).assert_exit_code(0);
    }
}
