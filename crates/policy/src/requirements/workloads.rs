//! Plans the pods of each manifest as the injector and the node would. It does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet, hash_map};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Volume;
use keymount_guard::LocatedManifest;
use keymount_guard::object_index::{ObjectIndex, ObjectKind};
use keymount_guard::workload::{ClassVolume, Workload, get_start_ordinal};
use keymount_plan::injected_volume::{self, VOLUME_ATTRIBUTE};
use keymount_plan::{PodInfo, VaultConfig, is_built_in_provider, secret_objects};
use rayon::prelude::*;
use serde_json::Value;

use super::model::{AccessRequirements, UnresolvedKind, WorkloadRef};
use super::plan_requests::GENERATED_POD_NAME;
use super::pod_set::{ClassRef, PodSet};

/// The number of owner references that are followed from a pod.
const MAX_OWNER_DEPTH: usize = 3;

impl AccessRequirements {
    /// Finds the requirements of `manifests`. `default_namespace` applies to those that have none.
    pub fn from_manifests(
        manifests: &[LocatedManifest],
        config: &VaultConfig,
        default_namespace: Option<&str>,
    ) -> Self {
        let analyzer =
            ManifestAnalyzer::new(manifests, config, default_namespace.unwrap_or_default());
        let analyses: Vec<_> = (0..manifests.len())
            .into_par_iter()
            .map(|index| analyzer.analyze_manifest(index))
            .collect();
        let used_classes: HashSet<_> = analyses
            .iter()
            .flat_map(|analysis| &analysis.class_indexes)
            .copied()
            .collect();
        let mut requirements =
            merge_requirements(analyses.into_iter().map(|analysis| analysis.requirements));
        analyzer.report_unused_classes(&used_classes, &mut requirements);
        requirements
    }
}

struct ManifestAnalyzer<'a> {
    manifests: &'a [LocatedManifest],
    object_index: ObjectIndex<'a>,
    config: &'a VaultConfig,
    default_namespace: &'a str,
    manifests_by_uid: HashMap<&'a str, &'a LocatedManifest>,
    /// The maximum replica count of each autoscaled StatefulSet, by namespace and name.
    max_replicas: HashMap<(&'a str, &'a str), u64>,
}

/// The result of analyzing one manifest.
#[derive(Default)]
struct ManifestAnalysis {
    requirements: AccessRequirements,
    /// The manifest indexes of the classes that it uses.
    class_indexes: Vec<usize>,
}

impl<'a> ManifestAnalyzer<'a> {
    fn new(
        manifests: &'a [LocatedManifest],
        config: &'a VaultConfig,
        default_namespace: &'a str,
    ) -> Self {
        let mut manifests_by_uid = HashMap::new();
        let mut max_replicas = HashMap::new();
        for manifest in manifests {
            if let Some(uid) = manifest.object["metadata"]["uid"].as_str() {
                manifests_by_uid.insert(uid, manifest);
            }
            // A HorizontalPodAutoscaler has `maxReplicas`, and a KEDA ScaledObject has
            // `maxReplicaCount`.
            let spec = &manifest.object["spec"];
            if spec["scaleTargetRef"]["kind"] == "StatefulSet"
                && let Some(name) = spec["scaleTargetRef"]["name"].as_str()
                && let Some(count) = spec["maxReplicas"]
                    .as_u64()
                    .or(spec["maxReplicaCount"].as_u64())
            {
                max_replicas.insert((manifest.namespace(), name), count);
            }
        }
        Self {
            manifests,
            object_index: ObjectIndex::new(manifests),
            config,
            default_namespace,
            manifests_by_uid,
            max_replicas,
        }
    }

    fn analyze_manifest(&self, index: usize) -> ManifestAnalysis {
        let manifest = &self.manifests[index];
        let mut analysis = ManifestAnalysis::default();
        if manifest.kind() == "ServiceAccount" && manifest.is_complete() {
            self.analyze_service_account(index, &mut analysis);
        }
        for workload in Workload::from_manifest(&self.object_index, index) {
            match workload {
                Ok(workload) => self.analyze_workload(workload, &mut analysis),
                Err(error) => {
                    let workload = self.identify_workload(manifest, "");
                    analysis.requirements.add_unresolved(
                        UnresolvedKind::Rejected,
                        &workload,
                        index,
                        error.to_string(),
                    );
                }
            }
        }
        analysis
    }

    /// Adds the requirements of the classes that the controller syncs to Secrets for a
    /// ServiceAccount.
    fn analyze_service_account(&self, index: usize, analysis: &mut ManifestAnalysis) {
        let manifest = &self.manifests[index];
        let workload = self.identify_workload(manifest, manifest.name());
        let first_pod = PodInfo {
            namespace: workload.namespace.clone(),
            service_account: workload.service_account.clone(),
            ..PodInfo::default()
        };
        let pods = PodSet {
            workload,
            manifest_index: index,
            first_pod,
            other_ordinals: 0..0,
        };
        for class_name in secret_objects::parse_synced_classes(
            manifest.get_annotation(secret_objects::SYNC_ANNOTATION),
        ) {
            analysis
                .requirements
                .workloads
                .insert(pods.workload.clone());
            self.analyze_class(&pods, class_name, &BTreeMap::new(), analysis);
        }
    }

    fn analyze_workload(&self, mut workload: Workload, analysis: &mut ManifestAnalysis) {
        let pods = self.build_pod_set(&workload);
        analysis
            .requirements
            .workloads
            .insert(pods.workload.clone());
        workload.pod.metadata.namespace = Some(pods.workload.namespace.clone());

        let mut volumes = list_mounted_volumes(&workload);
        // A pod from a cluster has already passed the injector, which had more information.
        let manifest = &self.manifests[pods.manifest_index];
        let is_live_pod =
            manifest.kind() == "Pod" && manifest.object["metadata"]["uid"].is_string();
        if !is_live_pod {
            match workload.simulate_injection(&self.object_index, self.config, &mut Vec::new()) {
                Ok(injected_volumes) => volumes.extend(injected_volumes),
                Err(error) => {
                    analysis.requirements.add_unresolved(
                        UnresolvedKind::Rejected,
                        &pods.workload,
                        pods.manifest_index,
                        error.to_string(),
                    );
                }
            }
        }

        for volume in volumes {
            if let Some(volume) = ClassVolume::from_volume(&volume) {
                self.analyze_class(&pods, &volume.class_name, &volume.attributes, analysis);
            } else if let Some(attributes) = volume.csi.and_then(|csi| csi.volume_attributes)
                && attributes
                    .get(VOLUME_ATTRIBUTE)
                    .is_some_and(|kind| kind != injected_volume::WRAPPER)
            {
                pods.add_requirements(&mut analysis.requirements, None, |pod| {
                    keymount_plan::from_injected(
                        &attributes,
                        None,
                        pod,
                        self.config,
                        &mut Vec::new(),
                    )
                });
            }
        }
    }

    fn analyze_class(
        &self,
        pods: &PodSet,
        name: &str,
        attributes: &BTreeMap<String, String>,
        analysis: &mut ManifestAnalysis,
    ) {
        let requirements = &mut analysis.requirements;
        let Some(manifest_index) = self.object_index.resolve_reference(
            ObjectKind::SecretProviderClass,
            name,
            pods.manifest_index,
        ) else {
            let message = format!("names the class {name}, which is not here");
            requirements.add_unresolved(
                UnresolvedKind::MissingClass,
                &pods.workload,
                pods.manifest_index,
                message,
            );
            return;
        };
        analysis.class_indexes.push(manifest_index);
        match self.object_index.parse_class_spec(manifest_index) {
            Ok(spec) if !is_built_in_provider(&spec) => {}
            Ok(spec) => pods.add_requirements(
                requirements,
                Some(ClassRef {
                    name,
                    manifest_index,
                }),
                |pod| {
                    keymount_plan::from_class(&spec, attributes, pod, self.config, &mut Vec::new())
                },
            ),
            Err(error) => {
                let message = format!("class {name}: {error}");
                requirements.add_unresolved(
                    UnresolvedKind::Rejected,
                    &pods.workload,
                    manifest_index,
                    message,
                );
            }
        }
    }

    fn report_unused_classes(
        &self,
        used_classes: &HashSet<usize>,
        requirements: &mut AccessRequirements,
    ) {
        for (index, manifest) in self.manifests.iter().enumerate() {
            let is_unused_vault_class = manifest.kind() == "SecretProviderClass"
                && manifest.is_complete()
                && !used_classes.contains(&index)
                && self
                    .object_index
                    .parse_class_spec(index)
                    .is_ok_and(|spec| is_built_in_provider(&spec));
            if !is_unused_vault_class {
                continue;
            }
            if let Some(role) = manifest.object["spec"]["parameters"]["roleName"].as_str() {
                requirements
                    .unused_class_roles
                    .push(role.trim().to_lowercase());
            }
            let message = "no workload mounts it, so no account is known for its role";
            requirements.add_unresolved(
                UnresolvedKind::UnusedClass,
                &self.identify_workload(manifest, ""),
                index,
                message.into(),
            );
        }
    }

    /// Identifies `manifest` by its top-level owner, so that a cluster's pods and Jobs are reported
    /// as that.
    fn identify_workload(
        &self,
        manifest: &LocatedManifest,
        service_account: &str,
    ) -> Arc<WorkloadRef> {
        let mut root = manifest;
        for _ in 0..MAX_OWNER_DEPTH {
            let Some(owner) = self.find_owner_manifest(root) else {
                break;
            };
            root = owner;
        }
        let (kind, name) = match infer_deployment_name(root) {
            Some(name) => ("Deployment", name),
            None => (root.kind(), root.name()),
        };
        let namespace = match manifest.namespace() {
            "" => self.default_namespace,
            namespace => namespace,
        };
        Arc::new(WorkloadRef {
            namespace: namespace.into(),
            kind: kind.into(),
            name: name.into(),
            service_account: service_account.into(),
        })
    }

    fn find_owner_manifest(&self, manifest: &LocatedManifest) -> Option<&'a LocatedManifest> {
        let uid = find_controller_reference(manifest)?["uid"].as_str()?;
        self.manifests_by_uid.get(uid).copied()
    }

    fn build_pod_set(&self, workload: &Workload) -> PodSet {
        let manifest = &self.manifests[workload.manifest_index];
        let mut first_pod = workload.get_pod_info();
        let workload_ref = self.identify_workload(manifest, &first_pod.service_account);
        first_pod.namespace = workload_ref.namespace.clone();

        let mut other_ordinals = 0..0;
        if manifest.kind() == "StatefulSet" {
            let autoscaler_limit = self
                .max_replicas
                .get(&(manifest.namespace(), manifest.name()))
                .copied();
            let replica_count = workload.replicas.max(autoscaler_limit).unwrap_or(1);
            let start = get_start_ordinal(manifest);
            other_ordinals = start.saturating_add(1)..start.saturating_add(replica_count);
        } else if !is_pod_with_stable_name(manifest) {
            first_pod.name = Some(GENERATED_POD_NAME.into());
        }
        PodSet {
            workload: workload_ref,
            manifest_index: workload.manifest_index,
            first_pod,
            other_ordinals,
        }
    }
}

/// Concatenates `parts` without duplicates. A repeated request is optional only if every occurrence
/// is.
fn merge_requirements(parts: impl Iterator<Item = AccessRequirements>) -> AccessRequirements {
    let mut merged = AccessRequirements::default();
    let mut resolved_indexes = HashMap::<_, usize>::new();
    let mut seen_unresolved = HashSet::new();
    for part in parts {
        merged.workloads.extend(part.workloads);
        for requirement in part.resolved {
            let key = (
                requirement.workload.clone(),
                requirement.login.clone(),
                requirement.request.clone(),
                requirement.key.clone(),
            );
            match resolved_indexes.entry(key) {
                hash_map::Entry::Occupied(index) => {
                    merged.resolved[*index.get()].is_optional &= requirement.is_optional
                }
                hash_map::Entry::Vacant(index) => {
                    index.insert(merged.resolved.len());
                    merged.resolved.push(requirement);
                }
            }
        }
        for unresolved in part.unresolved {
            let key = (
                unresolved.workload.clone(),
                unresolved.login.clone(),
                unresolved.message.clone(),
            );
            if seen_unresolved.insert(key) {
                merged.unresolved.push(unresolved);
            }
        }
    }
    merged
}

/// Returns the workload's keymount volumes that a container mounts. Kubelet skips the others.
fn list_mounted_volumes(workload: &Workload) -> Vec<Volume> {
    let is_mounted = |volume: &Volume| {
        let mut mounts = workload
            .iter_containers()
            .flat_map(|(_, container)| container.volume_mounts.iter().flatten());
        mounts.any(|mount| mount.name == volume.name)
    };
    workload
        .iter_csi_volumes()
        .map(|(_, volume, _)| volume)
        .filter(|volume| is_mounted(volume))
        .cloned()
        .collect()
}

fn find_controller_reference(manifest: &LocatedManifest) -> Option<&Value> {
    let owners = manifest.object["metadata"]["ownerReferences"].as_array()?;
    owners.iter().find(|owner| owner["controller"] == true)
}

/// Derives the name of a pod's Deployment from that of its ReplicaSet, which is `NAME-HASH`.
fn infer_deployment_name(manifest: &LocatedManifest) -> Option<&str> {
    let owner =
        find_controller_reference(manifest).filter(|owner| owner["kind"] == "ReplicaSet")?;
    let hash = manifest.object["metadata"]["labels"]["pod-template-hash"].as_str()?;
    owner["name"]
        .as_str()?
        .strip_suffix(hash)?
        .strip_suffix('-')
}

/// Returns whether `manifest` is a Pod whose replacement would have the same name.
fn is_pod_with_stable_name(manifest: &LocatedManifest) -> bool {
    let has_generated_name = manifest.object["metadata"]["generateName"].is_string();
    let is_stateful =
        find_controller_reference(manifest).is_some_and(|owner| owner["kind"] == "StatefulSet");
    manifest.kind() == "Pod" && (!has_generated_name || is_stateful)
}
