//! The Deployment, StatefulSet or DaemonSet that controls a pod.

use std::time::SystemTime;

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use keymount_api::is_valid_name;
use keymount_common::clock;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

pub(super) const ON_CHANGE_ANNOTATION: &str = "keymount.dev/on-change";
const RESTARTED_AT_ANNOTATION: &str = "keymount.dev/restarted-at";
const RESTART_FIELD_MANAGER: &str = "keymount-restart";

/// A live object of the `apps/v1` API.
pub(super) struct Workload {
    api: Api<DynamicObject>,
    resource: ApiResource,
    object: DynamicObject,
}

impl Workload {
    /// Returns the Deployment, StatefulSet or DaemonSet that controls `pod`, if there is one.
    pub(super) async fn fetch_owner(client: &Client, pod: &Pod) -> kube::Result<Option<Self>> {
        let pod_owner_kinds = ["ReplicaSet", "StatefulSet", "DaemonSet"];
        match Self::fetch_controller(client, &pod.metadata, &pod_owner_kinds).await? {
            Some(replica_set) if replica_set.kind() == "ReplicaSet" => {
                Self::fetch_controller(client, &replica_set.object.metadata, &["Deployment"]).await
            }
            owner => Ok(owner),
        }
    }

    /// Returns the controlling owner of `child`, if it exists and has one of `kinds`.
    async fn fetch_controller(
        client: &Client,
        child: &ObjectMeta,
        kinds: &[&str],
    ) -> kube::Result<Option<Self>> {
        let mut owners = child.owner_references.iter().flatten();
        let Some(owner) = owners.find(|owner| owner.controller == Some(true)) else {
            return Ok(None);
        };
        if owner.api_version != "apps/v1"
            || !kinds.contains(&owner.kind.as_str())
            || !is_valid_name(&owner.name)
        {
            return Ok(None);
        }

        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("apps", "v1", &owner.kind));
        let namespace = child.namespace.as_deref().unwrap_or_default();
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
        let Some(object) = api.get_opt(&owner.name).await? else {
            return Ok(None);
        };
        if object.metadata.uid.as_ref() != Some(&owner.uid) {
            return Ok(None);
        }
        Ok(Some(Self {
            api,
            resource,
            object,
        }))
    }

    pub(super) fn kind(&self) -> &str {
        &self.resource.kind
    }

    pub(super) fn name(&self) -> &str {
        self.object.metadata.name.as_deref().unwrap_or_default()
    }

    pub(super) fn uid(&self) -> &str {
        self.object.metadata.uid.as_deref().unwrap_or_default()
    }

    pub(super) fn to_object_reference(&self) -> ObjectReference {
        self.object.object_ref(&self.resource)
    }

    fn get_template_annotation(&self, key: &str) -> Option<&str> {
        self.object.data["spec"]["template"]["metadata"]["annotations"][key].as_str()
    }

    /// Returns when keymount last restarted this workload.
    pub(super) fn parse_last_restart_time(&self) -> Option<SystemTime> {
        clock::parse_rfc3339(self.get_template_annotation(RESTARTED_AT_ANNOTATION)?)
    }

    /// Returns whether `pod` has the same restart time and restart policy as the pod template.
    pub(super) fn matches_current_template(&self, pod: &Pod) -> bool {
        let get_pod_annotation = |key| pod.annotations().get(key).map(String::as_str);
        let template_policy = self
            .get_template_annotation(ON_CHANGE_ANNOTATION)
            .map(str::trim);
        let pod_policy = get_pod_annotation(ON_CHANGE_ANNOTATION).map(str::trim);
        template_policy == pod_policy
            && self.get_template_annotation(RESTARTED_AT_ANNOTATION)
                == get_pod_annotation(RESTARTED_AT_ANNOTATION)
    }

    /// Returns the number of a StatefulSet's pods that its rollouts do not update.
    fn get_partition(&self) -> i64 {
        self.object.data["spec"]["updateStrategy"]["rollingUpdate"]["partition"]
            .as_i64()
            .unwrap_or(0)
    }

    /// Returns whether a change of the template would leave the pod named `pod_name` running.
    pub(super) fn is_excluded_from_rollouts(&self, pod_name: &str) -> bool {
        let spec = &self.object.data["spec"];
        if spec["updateStrategy"]["type"] == "OnDelete" {
            return true;
        }
        let ordinal = pod_name
            .rsplit('-')
            .next()
            .and_then(|suffix| suffix.parse::<i64>().ok());
        let start_ordinal = spec["ordinals"]["start"].as_i64().unwrap_or(0);
        ordinal.is_some_and(|ordinal| ordinal - start_ordinal < self.get_partition())
    }

    /// Returns whether a rollout is paused or incomplete. Readiness is ignored, because the pods
    /// may be failing until they are restarted.
    pub(super) fn is_rollout_in_progress(&self) -> bool {
        let status = &self.object.data["status"];
        let get_count = |field: &str, daemon_set_field: &str| {
            status[field]
                .as_i64()
                .or(status[daemon_set_field].as_i64())
                .unwrap_or(0)
        };
        let updated_count = get_count("updatedReplicas", "updatedNumberScheduled");
        let total_count = get_count("replicas", "currentNumberScheduled");
        self.object.data["spec"]["paused"] == true
            || status["observedGeneration"].as_i64() < self.object.metadata.generation
            || updated_count < total_count - self.get_partition()
    }

    /// Annotates the pod template with the current time. Fails with a conflict if the workload has
    /// changed since it was read.
    pub(super) async fn start_rollout(&self) -> kube::Result<()> {
        let annotations = json!({RESTARTED_AT_ANNOTATION: clock::format_rfc3339(clock::now())});
        let patch = json!({
            "metadata": {"resourceVersion": self.object.resource_version()},
            "spec": {"template": {"metadata": {"annotations": annotations}}},
        });
        let params = PatchParams {
            field_manager: Some(RESTART_FIELD_MANAGER.into()),
            ..PatchParams::default()
        };
        self.api
            .patch(self.name(), &params, &Patch::Merge(patch))
            .await?;
        Ok(())
    }
}
