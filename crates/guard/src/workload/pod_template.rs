//! Finds the pod templates in a manifest, and parses them leniently.

use k8s_openapi::api::core::v1::Pod;
use keymount_common::object::array_or_empty;
use serde_json::{Map, Value, json};

use crate::json::{coerce_to_string, iter_fields, join_pointer};
use crate::manifest::LocatedManifest;

/// The number of levels below `spec` that are searched for pod templates.
const MAX_SEARCH_DEPTH: usize = 6;

/// A field of a pod template has the wrong type.
#[derive(Debug, thiserror::Error)]
#[error("{} has the wrong type", .pointer[1..].replace('/', "."))]
pub struct InvalidPodTemplate {
    /// The JSON pointer to the field.
    pub(crate) pointer: String,
}

/// An unparsed pod template.
pub(super) struct PodTemplate<'a> {
    pub(super) pointer: String,
    json: &'a Value,
}

/// Returns the pod templates of `manifest`. A custom resource can have them at any path.
pub(super) fn find_pod_templates(manifest: &LocatedManifest) -> Vec<PodTemplate<'_>> {
    let mut templates = Vec::new();
    match manifest.kind() {
        "Pod" => templates.push(PodTemplate {
            pointer: String::new(),
            json: &manifest.object,
        }),
        // These kinds contain schemas and patterns that resemble pod templates.
        "CustomResourceDefinition" | "ClusterPolicy" | "Policy" => {}
        _ => collect_pod_templates(&manifest.object["spec"], "/spec", 0, &mut templates),
    }
    templates
}

fn collect_pod_templates<'a>(
    parent: &'a Value,
    parent_pointer: &str,
    depth: usize,
    templates: &mut Vec<PodTemplate<'a>>,
) {
    if depth >= MAX_SEARCH_DEPTH {
        return;
    }
    for (name, child) in iter_fields(parent).filter(|(_, child)| child.is_object()) {
        let pointer = join_pointer(parent_pointer, name);
        if child["spec"]["containers"].is_array() {
            templates.push(PodTemplate {
                pointer,
                json: child,
            });
        } else {
            collect_pod_templates(child, &pointer, depth + 1, templates);
        }
    }
}

impl PodTemplate<'_> {
    /// Parses the fields that are relevant to secrets.
    ///
    /// An error in another field, or an unquoted number, does not prevent the check of the pod.
    pub(super) fn parse_pod(&self) -> Result<Pod, InvalidPodTemplate> {
        let mut annotations = self.json["metadata"]["annotations"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        annotations.values_mut().for_each(convert_to_string);

        // Assignment moves the values, whereas `json!` would copy them.
        let mut pod = json!({"metadata": {}});
        pod["metadata"]["annotations"] = annotations.into();
        pod["spec"] = copy_pod_spec(&self.json["spec"]);

        serde_path_to_error::deserialize(pod).map_err(|error| {
            let path = error
                .path()
                .to_string()
                .replace(['.', '['], "/")
                .replace(']', "");
            InvalidPodTemplate {
                pointer: format!("{}/{path}", self.pointer),
            }
        })
    }
}

fn copy_pod_spec(spec: &Value) -> Value {
    let mut copy = copy_fields(
        spec,
        &["serviceAccountName", "securityContext", "imagePullSecrets"],
    );
    // `serviceAccount` is a deprecated alias.
    if let Some(name) = spec["serviceAccount"].as_str() {
        copy.entry("serviceAccountName").or_insert(name.into());
    }
    for field in ["containers", "initContainers"] {
        let containers = array_or_empty(&spec[field]).iter().map(copy_container);
        copy.insert(field.into(), containers.collect());
    }
    let volumes = array_or_empty(&spec["volumes"]).iter().map(copy_volume);
    copy.insert("volumes".into(), volumes.collect());
    copy.into()
}

fn copy_volume(volume: &Value) -> Value {
    copy_fields(volume, &["name", "csi", "configMap", "projected", "secret"]).into()
}

fn copy_container(container: &Value) -> Value {
    let mut copy = copy_fields(
        container,
        &[
            "name",
            "image",
            "command",
            "args",
            "env",
            "envFrom",
            "volumeMounts",
            "securityContext",
        ],
    );
    for field in ["command", "args"] {
        if let Some(Value::Array(arguments)) = copy.get_mut(field) {
            arguments.iter_mut().for_each(convert_to_string);
        }
    }
    if let Some(Value::Array(variables)) = copy.get_mut("env") {
        for variable in variables {
            if let Some(value) = variable.get_mut("value")
                && !value.is_null()
            {
                convert_to_string(value);
            }
        }
    }
    for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
        if let Some(handler) = copy_exec_handler(&container[probe]) {
            copy.insert(probe.into(), handler);
        }
    }
    for hook in ["postStart", "preStop"] {
        if let Some(handler) = copy_exec_handler(&container["lifecycle"][hook]) {
            let lifecycle = copy.entry("lifecycle").or_insert(json!({}));
            lifecycle[hook] = handler;
        }
    }
    copy.into()
}

/// Copies the `exec` action of a probe or a lifecycle hook, if it has one.
fn copy_exec_handler(handler: &Value) -> Option<Value> {
    if !handler["exec"].is_object() {
        return None;
    }
    Some(copy_fields(handler, &["exec"]).into())
}

/// Copies the non-null fields of `object` that have one of `names`.
fn copy_fields(object: &Value, names: &[&str]) -> Map<String, Value> {
    names
        .iter()
        .filter(|name| !object[name].is_null())
        .map(|name| (name.to_string(), object[name].clone()))
        .collect()
}

fn convert_to_string(value: &mut Value) {
    *value = coerce_to_string(value).into_owned().into();
}
