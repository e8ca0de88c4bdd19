//! Lists the files and variables of a mounted volume, with their Vault sources and without their
//! values.

use std::collections::BTreeSet;
use std::fmt;

use k8s_openapi::api::core::v1::{EnvVar, Pod};
use keymount_env::{TextSegment, split_variable_value};
use keymount_plan::{ContainerVariables, FileMapping, OutputSource, PlanOutput, inject};
use keymount_vault::VaultRequest;
use serde::Serialize;

use super::volume_checks::ObservedVolume;
use crate::requirements::PlanRequests;

/// The contents of a mounted volume, as the node reports them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeContents {
    /// The name of the volume in the pod.
    pub name: String,
    /// The name of its SecretProviderClass, if it has one.
    pub class: Option<String>,
    /// When the first credential reaches its max TTL, once Vault has revealed that.
    #[serde(rename = "expires")]
    pub expires_at: Option<String>,
    /// When the contents last changed.
    pub changed_at: Option<String>,
    /// When the pod is replaced, because a credential in its variables expires.
    pub rollout_at: Option<String>,
    /// The files and variables.
    pub items: Vec<VolumeItem>,
}

/// One file or variable.
#[derive(Serialize)]
pub struct VolumeItem {
    /// Whether this is a file or a variable.
    pub kind: VolumeItemKind,
    /// The file name, or the container and the variable names.
    pub name: String,
    /// The Vault path and key from which the value comes.
    pub source: String,
    /// The KV version, or else the time at which the node wrote the value.
    pub version: String,
}

/// How a value reaches the container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum VolumeItemKind {
    /// As a file in the volume.
    File,
    /// As an environment variable.
    Variable,
}

impl fmt::Display for VolumeItemKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl VolumeContents {
    /// Returns `None` if the node has not mounted `volume`.
    pub(super) fn from_volume(volume: &ObservedVolume, pod: &Pod) -> Option<Self> {
        let report = volume.report.as_ref()?;
        let outputs = volume
            .plan
            .as_ref()
            .map_or_default(|plan| plan.outputs.as_slice());
        let requests = volume
            .plan
            .as_ref()
            .map_or_default(|plan| PlanRequests::from_plan(plan, &inject::build_pod_info(pod)));
        let find_output = |name: &str| outputs.iter().find(|output| output.display_name() == name);

        let mut items = Vec::new();
        for object in &report.objects {
            // An output may be a directory. That of a container's variables has the container's
            // name.
            let directory = object
                .id
                .rsplit_once('/')
                .map_or(".", |(directory, _)| directory);
            match find_output(&object.id).or_else(|| find_output(directory)) {
                Some(PlanOutput {
                    source: OutputSource::Variables(variables),
                    ..
                }) => {
                    items.extend(list_variables(pod, directory, variables, &object.version));
                }
                output => items.push(VolumeItem {
                    kind: VolumeItemKind::File,
                    name: object.id.clone(),
                    source: output.map_or_default(|output| describe_file_source(output, &requests)),
                    version: object.version.clone(),
                }),
            }
        }
        Some(Self {
            name: volume.name.clone(),
            class: volume.class_name.clone(),
            expires_at: report.status.expires_at.clone(),
            changed_at: report.status.changed_at.clone(),
            rollout_at: report.status.rollout_at.clone(),
            items,
        })
    }
}

/// Formats `path#key`. The request's body is omitted, because it may be confidential.
fn format_reference(request: &VaultRequest, key: &str) -> String {
    if *request == VaultRequest::for_pod_token() {
        "vault:login".into()
    } else {
        format!("{}#{key}", request.path)
    }
}

fn describe_file_source(output: &PlanOutput, requests: &PlanRequests) -> String {
    match &output.source {
        OutputSource::Response {
            request,
            mapping: FileMapping::Key { key, .. } | FileMapping::Pem { key },
        } => format_reference(request, key),
        OutputSource::Response { request, .. } => request.path.clone(),
        _ => {
            let paths: BTreeSet<_> = requests
                .resolved
                .iter()
                .filter(|planned| planned.output_label == output.display_name())
                .map(|planned| planned.request.path.as_str())
                .collect();
            format!("template: {}", Vec::from_iter(paths).join(", "))
        }
    }
}

/// Returns one item for each reference of `container_name`, and one for each path whose keys all
/// become variables.
fn list_variables(
    pod: &Pod,
    container_name: &str,
    variables: &ContainerVariables,
    version: &str,
) -> Vec<VolumeItem> {
    let environment: Vec<_> = pod
        .spec
        .iter()
        .flat_map(inject::iter_containers)
        .filter(|entry| entry.container.name == container_name)
        .flat_map(|entry| entry.container.env.iter().flatten())
        .collect();
    let create_item = |label: &str, source: String| VolumeItem {
        kind: VolumeItemKind::Variable,
        name: format!("{container_name}: {label}"),
        source,
        version: version.into(),
    };
    let mut items = Vec::new();
    for reference in &variables.references {
        let label = format_variable_names(&environment, &reference.text);
        items.push(create_item(
            &label,
            format_reference(&reference.request, &reference.key),
        ));
    }
    for request in &variables.env_from_requests {
        items.push(create_item("(every key)", request.path.clone()));
    }
    items
}

/// Names the variables that contain `reference`. One in an argument, a ConfigMap or a Secret has no
/// name here.
fn format_variable_names(environment: &[&EnvVar], reference: &str) -> String {
    let mut names = Vec::new();
    for variable in environment {
        let value = variable.value.as_deref().unwrap_or_default();
        if split_variable_value(value.as_bytes())
            .contains(&TextSegment::Reference(reference.as_bytes()))
        {
            names.push(format!("${}", variable.name));
        }
    }
    if names.is_empty() {
        "(outside env)".into()
    } else {
        names.join(", ")
    }
}
