//! The ways in which a pod requests secrets, and the selection of the pods to keep in memory.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Pod, Volume};
use keymount_api::CLASS_ATTRIBUTE;
use keymount_plan::inject::{self, InstalledInjectors};
use keymount_plan::{AnnotationDialect, PodAnnotations};
use kube::ResourceExt;

use super::object::ObjectRef;
use super::workload::Workload;

/// A CSI volume that the pod's author pointed at a SecretProviderClass.
pub(super) struct ClassVolume<'a> {
    pub(super) name: &'a str,
    pub(super) attributes: &'a BTreeMap<String, String>,
    pub(super) is_read_only: bool,
}

pub(super) fn iter_class_volumes(pod: &Pod) -> impl Iterator<Item = ClassVolume<'_>> {
    pod.spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
        .filter_map(parse_class_volume)
}

fn parse_class_volume(volume: &Volume) -> Option<ClassVolume<'_>> {
    let csi = volume.csi.as_ref()?;
    let attributes = csi.volume_attributes.as_ref()?;
    if !attributes.contains_key(CLASS_ATTRIBUTE) || inject::is_injected_volume(volume) {
        return None;
    }
    Some(ClassVolume {
        name: &volume.name,
        attributes,
        is_read_only: csi.read_only == Some(true),
    })
}

/// Returns whether `pod` opts in to the injector of `dialect`. A malformed annotation counts, so
/// that it is reported.
pub(super) fn may_request_injection(pod: &Pod, dialect: AnnotationDialect) -> bool {
    PodAnnotations(pod.annotations()).requests_injection(dialect) != Ok(false)
}

/// Returns whether `pod` has `vault:` references. An init container of bank-vaults also reveals
/// those in a Secret, which is not read.
pub(super) fn has_vault_references(pod: &Pod) -> bool {
    inject::find_legacy_injector_container(pod).is_some_and(|name| name.starts_with("copy-"))
        || inject::check_unresolved_references(pod, InstalledInjectors::default()).is_some()
}

fn requests_secrets(pod: &Pod) -> bool {
    may_request_injection(pod, AnnotationDialect::VaultAgent)
        || may_request_injection(pod, AnnotationDialect::BankVaults)
        || has_vault_references(pod)
        || iter_class_volumes(pod).next().is_some()
}

/// Returns a running pod as its owner would recreate it, without the Agent Injector's additions.
pub(super) fn strip_agent_injection(pod: &Pod) -> Pod {
    let mut pod = pod.clone();
    pod.annotations_mut()
        .remove("vault.hashicorp.com/agent-inject-status");
    let Some(spec) = &mut pod.spec else {
        return pod;
    };

    if let Some(volumes) = &mut spec.volumes {
        volumes.retain(|volume| !is_agent_volume(&volume.name));
    }
    for containers in spec
        .init_containers
        .iter_mut()
        .chain([&mut spec.containers])
    {
        containers.retain(|container| {
            !inject::LEGACY_INJECTOR_CONTAINERS.contains(&container.name.as_str())
        });
        for mounts in containers
            .iter_mut()
            .filter_map(|container| container.volume_mounts.as_mut())
        {
            mounts.retain(|mount| !is_agent_volume(&mount.name));
        }
    }
    pod
}

fn is_agent_volume(name: &str) -> bool {
    name == "vault-secrets" || name.starts_with("vault-secrets-custom-")
}

/// Infers the workload of `pod` from the names that Deployments and CronJobs give to what they own.
pub(super) fn infer_owning_workload(pod: &Pod) -> Option<ObjectRef> {
    let owner = pod
        .owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))?;
    let name_without_suffix = owner.name.rsplit_once('-').map(|(name, _suffix)| name);
    let (kind, name) = match owner.kind.as_str() {
        "ReplicaSet" => ("Deployment", name_without_suffix?),
        "Job" => ("CronJob", name_without_suffix?),
        kind => (kind, owner.name.as_str()),
    };
    Some(ObjectRef {
        namespace: pod.namespace()?,
        kind: kind.into(),
        name: name.into(),
    })
}

/// Selects the pods that add information to the workloads' templates, so that memory does not grow
/// with the number of replicas.
pub(super) struct PodFilter<'a> {
    workloads: BTreeSet<&'a ObjectRef>,
    /// The workloads of which a pod has been accepted.
    sampled_workloads: BTreeSet<ObjectRef>,
}

impl<'a> PodFilter<'a> {
    pub(super) fn new(workloads: &'a [Workload]) -> Self {
        Self {
            workloads: workloads.iter().map(|workload| &workload.object).collect(),
            sampled_workloads: BTreeSet::new(),
        }
    }

    /// Accepts the first pod of each workload that has references, and every pod without a known
    /// workload that requests secrets.
    pub(super) fn accept_pod(&mut self, pod: &Pod) -> bool {
        match infer_owning_workload(pod) {
            Some(owner) if self.workloads.contains(&owner) => {
                has_vault_references(pod) && self.sampled_workloads.insert(owner)
            }
            _ => requests_secrets(pod),
        }
    }
}
