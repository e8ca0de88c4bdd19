//! Locates a container in a source object, and checks that its pods can use references.

use k8s_openapi::api::core::v1::Container;
use keymount_common::object::str_or_empty;
use keymount_guard::workload::Workload;
use keymount_plan::AnnotationDialect::{BankVaults, Keymount, VaultAgent};
use keymount_plan::PodAnnotations;
use keymount_plan::inject::references::scan_container;
use kube::ResourceExt;
use serde_json::Value;

use super::manifest_index::{ManifestIndex, describe_manifest};
use super::manual_reason::ManualReason;

/// A container in a source object.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ContainerLocation {
    pub(super) source_index: usize,
    /// The JSON pointer to the pod template.
    pub(super) template_pointer: String,
    /// The JSON pointer to the container.
    pub(super) pointer: String,
}

/// A container as it reaches a cluster.
#[derive(Clone, Copy)]
pub(super) struct ContainerInstance<'a> {
    pub(super) workload: &'a Workload,
    pub(super) container: &'a Container,
}

/// Returns whether the references of `workload` are resolved without a further annotation.
pub(super) fn has_opted_in(workload: &Workload) -> bool {
    let annotations = PodAnnotations(workload.pod.annotations());
    annotations.requests_injection(Keymount) == Ok(true)
        || annotations.requests_injection(BankVaults) == Ok(true)
}

impl ContainerLocation {
    /// Returns the container that encloses the value at `pointer`, if there is one.
    pub(super) fn find_enclosing(source_index: usize, pointer: &str) -> Option<Self> {
        let (template_pointer, rest) = pointer
            .rsplit_once("/spec/containers/")
            .or_else(|| pointer.rsplit_once("/spec/initContainers/"))?;
        let index_length = rest.find('/').unwrap_or(rest.len());
        let container_pointer = &pointer[..pointer.len() - rest.len() + index_length];
        Some(Self {
            source_index,
            template_pointer: template_pointer.into(),
            pointer: container_pointer.into(),
        })
    }

    /// Finds `instance`, which is at `instance_pointer` in its manifest, in each of that manifest's
    /// source objects.
    pub(super) fn find_in_sources(
        index: &ManifestIndex,
        instance: ContainerInstance,
        instance_pointer: &str,
    ) -> Vec<Self> {
        let (list_pointer, _) = instance_pointer.rsplit_once('/').unwrap_or_default();
        let find_in_source = |&source_index: &usize| {
            let containers = index.sources[source_index]
                .manifest
                .object
                .pointer(list_pointer)?
                .as_array()?;
            let container_index = containers.iter().position(|container| {
                str_or_empty(&container["name"]) == instance.container.name
            })?;
            Some(Self {
                source_index,
                template_pointer: instance.workload.pointer.clone(),
                pointer: format!("{list_pointer}/{container_index}"),
            })
        };
        index.sources_by_manifest[instance.workload.manifest_index]
            .iter()
            .filter_map(find_in_source)
            .collect()
    }

    pub(super) fn get_value<'a>(&self, index: &ManifestIndex<'a>) -> &'a Value {
        index.sources[self.source_index]
            .manifest
            .object
            .pointer(&self.pointer)
            .unwrap_or(&Value::Null)
    }

    pub(super) fn get_name<'a>(&self, index: &ManifestIndex<'a>) -> &'a str {
        str_or_empty(&self.get_value(index)["name"])
    }

    /// Returns the container in each instance of its source object that has it.
    pub(super) fn list_instances<'a>(
        &self,
        index: &'a ManifestIndex,
    ) -> Vec<ContainerInstance<'a>> {
        let name = self.get_name(index);
        index.sources[self.source_index]
            .instances
            .iter()
            .flat_map(|manifest_index| &index.workloads_by_manifest[*manifest_index])
            .filter(|workload| workload.pointer == self.template_pointer)
            .filter_map(|workload| {
                let (_, container) = workload
                    .iter_containers()
                    .find(|(_, container)| container.name == name)?;
                Some(ContainerInstance {
                    workload,
                    container,
                })
            })
            .collect()
    }

    /// Rejects a container that would not receive its values, or whose pod would change in
    /// another way.
    pub(super) fn check_accepts_references(
        &self,
        index: &ManifestIndex,
    ) -> Result<(), ManualReason> {
        let source = &index.sources[self.source_index];
        index.check_editable(source)?;
        let description = describe_manifest(source.manifest);
        let instances = self.list_instances(index);
        if instances.len() != source.instances.len() {
            return Err(ManualReason::UnreadablePodTemplate {
                workload: description,
            });
        }
        if let Some(patch_file) = index.find_positional_patch(source) {
            return Err(ManualReason::PositionalPatch {
                patch_file,
                workload: description,
            });
        }
        instances
            .iter()
            .try_for_each(|instance| check_can_opt_in(instance.workload, &description))
    }

    /// Rejects the variable `name` if kubelet needs its value, directly or through other variables.
    pub(super) fn check_variable_unused_by_kubelet(
        &self,
        index: &ManifestIndex,
        name: &str,
    ) -> Result<(), ManualReason> {
        for ContainerInstance {
            workload,
            container,
        } in self.list_instances(index)
        {
            let mut expressions = vec![format!("$({name})")];
            for variable in container.env.iter().flatten() {
                if contains_any(variable.value.as_deref(), &expressions) {
                    expressions.push(format!("$({})", variable.name));
                }
            }
            let mut mounts = container.volume_mounts.iter().flatten();
            if mounts.any(|mount| contains_any(mount.sub_path_expr.as_deref(), &expressions)) {
                let workload = describe_manifest(index.get_manifest(workload.manifest_index));
                return Err(ManualReason::UsedInSubPathExpr { workload });
            }
        }
        Ok(())
    }
}

fn contains_any(text: Option<&str>, substrings: &[String]) -> bool {
    text.is_some_and(|text| substrings.iter().any(|substring| text.contains(substring)))
}

/// Rejects a workload that the webhook would reject, or that opting in would change in another way.
fn check_can_opt_in(workload: &Workload, description: &str) -> Result<(), ManualReason> {
    let pod = workload.get_pod_info();
    let mut has_references = false;
    for (_, container) in workload.iter_containers() {
        let scan = scan_container(container, &workload.sources, &pod).map_err(|_| {
            ManualReason::InvalidReference {
                workload: description.to_owned(),
            }
        })?;
        has_references |= !scan.container_references.references.is_empty();
    }
    if has_opted_in(workload) {
        return Ok(());
    }
    let annotations = PodAnnotations(workload.pod.annotations());
    if annotations.get(Keymount, "inject").is_some() {
        return Err(ManualReason::OptedOut {
            workload: description.to_owned(),
        });
    }
    if annotations.requests_injection(VaultAgent) != Ok(false) {
        return Err(ManualReason::UsesVaultAgent {
            workload: description.to_owned(),
        });
    }
    if has_references {
        return Err(ManualReason::UnresolvedReferences {
            workload: description.to_owned(),
        });
    }
    Ok(())
}
