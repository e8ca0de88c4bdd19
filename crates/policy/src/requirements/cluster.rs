//! Lists a cluster's workloads as manifests.
//!
//! Secrets are not read, because a pod's volumes already contain the references from them. Most of
//! a large cluster does not use Vault, so each page is reduced before the next one is read.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use futures::future::{try_join, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use keymount_api::{
    DEFAULT_DRIVER_NAME, NON_TERMINAL_PODS, is_valid_name, list_paginated_by_fields,
};
use keymount_common::object::array_or_empty;
use keymount_guard::LocatedManifest;
use keymount_guard::object_index::ObjectIndex;
use keymount_guard::workload::Workload;
use keymount_plan::inject::references::SourceKind;
use keymount_plan::inject::{InjectionRequest, InstalledInjectors};
use keymount_plan::{AnnotationDialect, secret_objects};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::core::DynamicResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::pod_summary::summarize_pod;

const MAX_CONCURRENT_CONFIG_MAP_READS: usize = 16;

/// The group, version and kind of a listed resource.
#[derive(Clone, Copy)]
struct ResourceType {
    group: &'static str,
    version: &'static str,
    kind: &'static str,
}

impl ResourceType {
    const fn new(group: &'static str, version: &'static str, kind: &'static str) -> Self {
        Self {
            group,
            version,
            kind,
        }
    }
}

const POD: ResourceType = ResourceType::new("", "v1", "Pod");
const CONFIG_MAP: ResourceType = ResourceType::new("", "v1", "ConfigMap");

/// The types that declare pods, their replica counts or their secrets.
const DECLARING_TYPES: [ResourceType; 8] = [
    ResourceType::new("secrets-store.csi.x-k8s.io", "v1", "SecretProviderClass"),
    ResourceType::new("", "v1", "ServiceAccount"),
    ResourceType::new("autoscaling", "v2", "HorizontalPodAutoscaler"),
    ResourceType::new("apps", "v1", "Deployment"),
    ResourceType::new("apps", "v1", "StatefulSet"),
    ResourceType::new("apps", "v1", "DaemonSet"),
    ResourceType::new("batch", "v1", "CronJob"),
    ResourceType::new("batch", "v1", "Job"),
];

/// Lists the objects of `namespace`, or of all namespaces, that determine Vault access.
/// The manifests have an empty file name.
pub async fn list_cluster_manifests(
    client: &Client,
    namespace: Option<&str>,
) -> kube::Result<Vec<LocatedManifest>> {
    let file = Arc::<Path>::from(Path::new(""));
    let origin = Arc::default();
    let to_manifest = |object| LocatedManifest {
        object,
        file: file.clone(),
        line: 0,
        origin: Arc::clone(&origin),
    };

    let declaration_lists = DECLARING_TYPES.map(|resource_type| {
        list_objects(
            client,
            namespace,
            resource_type,
            "",
            move |object: DynamicObject| reduce_object(resource_type.kind, json!(object)),
        )
    });
    let mut seen_replicas = HashSet::new();
    let pod_list = list_objects(client, namespace, POD, NON_TERMINAL_PODS, |pod| {
        summarize_pod(pod, &mut seen_replicas)
    });
    let (declarations, pods) = try_join(try_join_all(declaration_lists), pod_list).await?;
    let mut manifests: Vec<_> = declarations
        .into_iter()
        .flatten()
        .map(to_manifest)
        .collect();

    let read_config_map = async |(namespace, name): (String, String)| {
        let field_selector = format!("metadata.name={name}");
        list_objects(
            client,
            Some(&namespace),
            CONFIG_MAP,
            &field_selector,
            |object: DynamicObject| Some(json!(object)),
        )
        .await
    };
    let config_maps: Vec<_> = stream::iter(find_referenced_config_maps(&manifests))
        .map(read_config_map)
        .buffered(MAX_CONCURRENT_CONFIG_MAP_READS)
        .try_concat()
        .await?;
    // Pods come last, so that a requirement that they share with their owner is attributed to the
    // owner.
    manifests.extend(config_maps.into_iter().chain(pods).map(to_manifest));
    Ok(manifests)
}

/// Lists the objects that match `field_selector`, and keeps what `reduce` returns for each.
async fn list_objects<K>(
    client: &Client,
    namespace: Option<&str>,
    ResourceType {
        group,
        version,
        kind,
    }: ResourceType,
    field_selector: &str,
    mut reduce: impl FnMut(K) -> Option<Value>,
) -> kube::Result<Vec<Value>>
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>
        + Clone
        + DeserializeOwned
        + Debug,
{
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    let api = match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    };
    let convert_item = |mut item: K| {
        item.meta_mut().managed_fields = None;
        let mut object = reduce(item)?;
        object["apiVersion"] = resource.api_version.as_str().into();
        object["kind"] = kind.into();
        Some(object)
    };
    list_paginated_by_fields(api, field_selector, convert_item).await
}

/// Drops an object that is irrelevant to Vault access. A workload that uses no secrets keeps its
/// name and ServiceAccount, because a role may still be bound to it.
fn reduce_object(kind: &str, object: Value) -> Option<Value> {
    let metadata = &object["metadata"];
    let spec = &object["spec"];
    let template = match kind {
        "SecretProviderClass" => return Some(object),
        "ServiceAccount" => {
            return metadata["annotations"][secret_objects::SYNC_ANNOTATION]
                .is_string()
                .then_some(object);
        }
        "HorizontalPodAutoscaler" => {
            return (spec["scaleTargetRef"]["kind"] == "StatefulSet").then_some(object);
        }
        "CronJob" => &spec["jobTemplate"]["spec"]["template"],
        _ => &spec["template"],
    };
    if may_use_secrets(template) {
        return Some(object);
    }
    let identity = ["name", "namespace", "uid", "ownerReferences"]
        .map(|field| (field, metadata[field].clone()));
    let pod_spec =
        json!({"serviceAccountName": template["spec"]["serviceAccountName"], "containers": []});
    Some(json!({"metadata": Value::from_iter(identity), "spec": {"template": {"spec": pod_spec}}}))
}

/// Returns whether a pod template has an injector annotation or a CSI volume.
fn may_use_secrets(template: &Value) -> bool {
    let mut annotations = template["metadata"]["annotations"]
        .as_object()
        .into_iter()
        .flatten();
    annotations.any(|(key, _)| {
        AnnotationDialect::ALL
            .iter()
            .any(|dialect| dialect.strip_prefix(key).is_some())
    }) || array_or_empty(&template["spec"]["volumes"])
        .iter()
        .any(|volume| volume["csi"].is_object())
}

/// Returns the namespace and name of each ConfigMap that the injector would read.
fn find_referenced_config_maps(manifests: &[LocatedManifest]) -> BTreeSet<(String, String)> {
    let object_index = ObjectIndex::new(manifests);
    let workloads =
        (0..manifests.len()).flat_map(|index| Workload::from_manifest(&object_index, index));
    let mut config_maps = BTreeSet::new();
    for Workload { pod, .. } in workloads.flatten() {
        let sources = InjectionRequest::from_pod(
            &pod,
            DEFAULT_DRIVER_NAME,
            InstalledInjectors::default(),
            true,
        )
        .and_then(|request| request.list_required_sources(&pod));
        for (kind, name) in sources.into_iter().flatten() {
            if kind == SourceKind::ConfigMap && is_valid_name(&name) {
                config_maps.insert((pod.namespace().unwrap_or_default(), name));
            }
        }
    }
    config_maps
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_deployment(pod_metadata: Value, volume: Value) -> Value {
        let pod_spec = json!({
            "serviceAccountName": "web",
            "containers": [{"image": "irrelevant"}],
            "volumes": [volume],
        });
        let template = json!({"metadata": pod_metadata, "spec": pod_spec});
        json!({"metadata": {"name": "a"}, "spec": {"template": template}})
    }

    #[test]
    fn reduce_object_keeps_only_fields_that_affect_vault_access() {
        let without_secrets = build_deployment(json!({}), json!({"emptyDir": {}}));
        let reduced = reduce_object("Deployment", without_secrets)
            .unwrap()
            .to_string();
        assert!(reduced.contains("web"), "{reduced}");
        assert!(!reduced.contains("irrelevant"), "{reduced}");

        for with_secrets in [
            build_deployment(
                json!({"annotations": {"keymount.dev/class": "a"}}),
                json!({}),
            ),
            build_deployment(json!({}), json!({"csi": {}})),
        ] {
            assert_eq!(
                reduce_object("Deployment", with_secrets.clone()),
                Some(with_secrets)
            );
        }
        assert_eq!(
            reduce_object("ServiceAccount", json!({"metadata": {"name": "a"}})),
            None
        );
    }
}
