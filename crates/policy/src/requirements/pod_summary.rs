//! Reduces a cluster's pod to the fields that determine its Vault requests.
//!
//! The pod has passed the injector, so its CSI volumes declare all its requests.

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{NotUsed, Object};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpecSummary {
    service_account_name: String,
    init_containers: Vec<ContainerSummary>,
    containers: Vec<ContainerSummary>,
    volumes: Vec<VolumeSummary>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerSummary {
    name: String,
    volume_mounts: Vec<VolumeMountSummary>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct VolumeMountSummary {
    name: String,
    mount_path: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct VolumeSummary {
    name: String,
    csi: Option<Value>,
}

/// Returns the pod with only its CSI volumes, or `None` if it equals a replica in `seen_replicas`.
pub(super) fn summarize_pod(
    pod: Object<PodSpecSummary, NotUsed>,
    seen_replicas: &mut HashSet<String>,
) -> Option<Value> {
    let Object {
        mut metadata,
        mut spec,
        ..
    } = pod;
    metadata.annotations = None;
    spec.retain_csi_volumes();

    let mut owners = metadata.owner_references.iter().flatten();
    if let Some(owner) = owners.find(|owner| is_interchangeable_replica(&metadata, &spec, owner))
        && !seen_replicas.insert(json!([owner.uid, spec]).to_string())
    {
        return None;
    }
    Some(json!({"metadata": metadata, "spec": spec}))
}

impl PodSpecSummary {
    /// Removes all other volumes, their mounts, and the containers that then have no mount.
    fn retain_csi_volumes(&mut self) {
        self.volumes.retain(|volume| volume.csi.is_some());
        for containers in [&mut self.init_containers, &mut self.containers] {
            for container in containers.iter_mut() {
                container
                    .volume_mounts
                    .retain(|mount| self.volumes.iter().any(|volume| volume.name == mount.name));
            }
            containers.retain(|container| !container.volume_mounts.is_empty());
        }
    }
}

/// Returns whether the pod's own name is irrelevant: it is in no path, and the pod is reported as
/// `owner`.
fn is_interchangeable_replica(
    metadata: &ObjectMeta,
    spec: &PodSpecSummary,
    owner: &OwnerReference,
) -> bool {
    if owner.controller != Some(true) || metadata.generate_name.is_none() {
        return false;
    }
    match (owner.api_version.as_str(), owner.kind.as_str()) {
        ("apps/v1", "ReplicaSet") => metadata
            .labels
            .as_ref()
            .is_some_and(|labels| labels.contains_key("pod-template-hash")),
        ("apps/v1", "StatefulSet") => spec.volumes.is_empty(),
        ("apps/v1", "DaemonSet") | ("batch/v1", "Job") => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Summarizes six replicas, each of which mounts the class that `get_class` returns for its
    /// index.
    fn count_retained_pods(owner_kind: &str, get_class: fn(usize) -> Option<usize>) -> usize {
        let owner = json!({
            "apiVersion": "apps/v1",
            "kind": owner_kind,
            "name": "a",
            "uid": "1",
            "controller": true,
        });
        let mut seen_replicas = HashSet::new();
        let mut summaries = Vec::new();
        for index in 0..6 {
            let token_volume = format!("kube-api-access-{index}");
            let mounts = json!([
                {"name": token_volume, "mountPath": "/t"},
                {"name": "s", "mountPath": "/s"},
            ]);
            let csi = get_class(index)
                .map(|class| json!({"volumeAttributes": {"secretProviderClass": class}}));
            let pod = json!({
                "metadata": {
                    "name": format!("a-{index}"),
                    "generateName": "a-",
                    "labels": {"pod-template-hash": "h"},
                    "ownerReferences": [owner],
                },
                "spec": {
                    "containers": [{"volumeMounts": mounts}],
                    "volumes": [{"name": token_volume}, {"name": "s", "csi": csi}],
                },
            });
            summaries.extend(summarize_pod(
                serde_json::from_value(pod).unwrap(),
                &mut seen_replicas,
            ));
        }
        summaries.len()
    }

    #[test]
    fn replicas_are_deduplicated_unless_their_requests_may_differ() {
        assert_eq!(count_retained_pods("ReplicaSet", |_| None), 1);
        assert_eq!(
            count_retained_pods("ReplicaSet", |index| Some(index % 2)),
            2
        );
        assert_eq!(count_retained_pods("StatefulSet", |_| None), 1);
        assert_eq!(count_retained_pods("StatefulSet", |_| Some(0)), 6);
        assert_eq!(count_retained_pods("Workflow", |_| None), 6);
    }
}
