//! The pods that a manifest creates, and the volumes that the injector would add to them.

mod pod_template;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{CSIVolumeSource, Container, Pod, PodSpec, Volume};
use keymount_api::{CLASS_ATTRIBUTE, DEFAULT_DRIVER_NAME};
use keymount_plan::inject::references::{self, SourceKind, SourceObjects};
use keymount_plan::inject::{self, InjectionRequest, InstalledInjectors, PodMutation};
use keymount_plan::{PodInfo, VaultConfig};
use serde_json::Value;

pub use self::pod_template::InvalidPodTemplate;
use self::pod_template::{PodTemplate, find_pod_templates};
use crate::json::coerce_to_string;
use crate::manifest::LocatedManifest;
use crate::object_index::ObjectIndex;

/// A pod template in a manifest, with the ConfigMaps and Secrets that it reads.
pub struct Workload {
    /// The index of the manifest in [`ObjectIndex::manifests`].
    pub manifest_index: usize,
    /// The JSON pointer to the pod template. It is empty if the manifest is a Pod.
    pub pointer: String,
    /// The first replica, with only the fields that are relevant to secrets.
    pub pod: Pod,
    /// The number of pods, or `None` for a DaemonSet.
    pub replicas: Option<u64>,
    /// The data of the ConfigMaps and Secrets that its environment variables come from. The data is
    /// empty for an object that is not among the manifests.
    pub sources: SourceObjects,
}

/// The injector would reject a pod.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct InjectionError {
    /// The error that the webhook would return.
    pub cause: keymount_plan::Error,
    /// Whether the error may occur only because the ConfigMap with a template is not among the
    /// manifests.
    pub is_template_source_missing: bool,
}

impl From<keymount_plan::Error> for InjectionError {
    fn from(cause: keymount_plan::Error) -> Self {
        Self {
            cause,
            is_template_source_missing: false,
        }
    }
}

impl Workload {
    /// Returns a workload for each pod template of the manifest at `manifest_index`.
    pub fn from_manifest(
        objects: &ObjectIndex,
        manifest_index: usize,
    ) -> Vec<Result<Self, InvalidPodTemplate>> {
        let manifest = &objects.manifests[manifest_index];
        if !manifest.is_complete() {
            return Vec::new();
        }
        find_pod_templates(manifest)
            .into_iter()
            .map(|template| Self::from_template(objects, manifest_index, template))
            .collect()
    }

    fn from_template(
        objects: &ObjectIndex,
        manifest_index: usize,
        template: PodTemplate,
    ) -> Result<Self, InvalidPodTemplate> {
        let manifest = &objects.manifests[manifest_index];
        let mut pod = template.parse_pod()?;
        let name = manifest.name();
        pod.metadata.namespace = Some(manifest.namespace().into());
        match manifest.kind() {
            "Pod" => pod.metadata.name = Some(name.into()),
            "StatefulSet" => {
                pod.metadata.name = Some(format!("{name}-{}", get_start_ordinal(manifest)))
            }
            _ => pod.metadata.generate_name = Some(format!("{name}-")),
        }
        let mut workload = Self {
            manifest_index,
            pointer: template.pointer,
            pod,
            replicas: get_replica_count(manifest),
            sources: SourceObjects::new(),
        };
        workload.sources = workload.read_env_sources(objects);
        Ok(workload)
    }

    fn read_env_sources(&self, objects: &ObjectIndex) -> SourceObjects {
        let referenced: BTreeSet<_> = self
            .iter_containers()
            .flat_map(|(_, container)| references::iter_env_sources(container))
            .map(|source| (source.kind, source.name))
            .collect();
        let mut sources = SourceObjects::new();
        for (kind, name) in referenced {
            let data = self.read_source_data(objects, kind, name);
            sources.insert((kind, name.clone()), data.unwrap_or_default());
        }
        sources
    }

    /// Returns the data of a ConfigMap or a Secret, or `None` if its keys are unknown.
    ///
    /// A value of a Secret is replaced by an empty string, unless it contains a `vault:` reference.
    fn read_source_data(
        &self,
        objects: &ObjectIndex,
        kind: SourceKind,
        name: &str,
    ) -> Option<BTreeMap<String, String>> {
        let index = objects.resolve_reference(kind.into(), name, self.manifest_index)?;
        let object = &objects.manifests[index].object;
        let mut data = BTreeMap::new();
        for key in objects.list_keys(index, name)? {
            let value = match kind {
                SourceKind::ConfigMap => coerce_to_string(&object["data"][key]).into_owned(),
                SourceKind::Secret => match &object["stringData"][key] {
                    Value::String(text) if text.contains("vault:") => text.clone(),
                    _ => String::new(),
                },
            };
            data.insert(key.to_owned(), value);
        }
        Some(data)
    }

    /// Returns the spec of the pod, or an empty spec.
    pub fn pod_spec(&self) -> &PodSpec {
        static EMPTY_SPEC: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
        self.pod.spec.as_ref().unwrap_or_else(|| &EMPTY_SPEC)
    }

    /// Iterates over the init containers and containers, each with its JSON pointer.
    pub fn iter_containers(&self) -> impl Iterator<Item = (String, &Container)> {
        inject::iter_containers(self.pod_spec())
            .map(|item| (format!("{}{}", self.pointer, item.pointer), item.container))
    }

    /// Returns the pod fields that a Plan can use.
    pub fn get_pod_info(&self) -> PodInfo {
        inject::build_pod_info(&self.pod)
    }

    /// Returns the volumes that the mutating webhook would add, and appends its `warnings`.
    pub fn simulate_injection(
        &self,
        objects: &ObjectIndex,
        vault_config: &VaultConfig,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Volume>, InjectionError> {
        let request = InjectionRequest::from_pod(
            &self.pod,
            DEFAULT_DRIVER_NAME,
            InstalledInjectors::default(),
            true,
        )?;
        if !request.is_requested() {
            return Ok(Vec::new());
        }
        let mut sources = self.sources.clone();
        let mut is_source_missing = false;
        for (kind, name) in request.list_required_sources(&self.pod)? {
            let data = self.read_source_data(objects, kind, &name);
            is_source_missing |= data.is_none();
            sources.insert((kind, name), data.unwrap_or_default());
        }
        match PodMutation::from_request(
            &self.pod,
            &request,
            &sources,
            DEFAULT_DRIVER_NAME,
            vault_config,
            warnings,
        ) {
            Ok(mutation) => Ok(mutation.added_volumes),
            Err(cause) => {
                // `field` is the key of the rejected annotation.
                let is_template_source_missing =
                    is_source_missing && cause.field.contains("template-file");
                Err(InjectionError {
                    cause,
                    is_template_source_missing,
                })
            }
        }
    }

    /// Iterates over the pod's own volumes of the Secrets Store driver, each with its JSON pointer.
    pub fn iter_csi_volumes(&self) -> impl Iterator<Item = (String, &Volume, &CSIVolumeSource)> {
        let volumes = self.pod_spec().volumes.iter().flatten();
        volumes.enumerate().filter_map(|(index, volume)| {
            let csi = volume
                .csi
                .as_ref()
                .filter(|csi| is_secrets_store_volume(csi))?;
            Some((
                format!("{}/spec/volumes/{index}", self.pointer),
                volume,
                csi,
            ))
        })
    }
}

/// A CSI volume that names a SecretProviderClass.
pub struct ClassVolume {
    /// The name of the volume.
    pub name: String,
    /// The name of the SecretProviderClass.
    pub class_name: String,
    /// The other `volumeAttributes`.
    pub attributes: BTreeMap<String, String>,
}

impl ClassVolume {
    /// Returns `None` if `volume` names no SecretProviderClass.
    pub fn from_volume(volume: &Volume) -> Option<Self> {
        let mut attributes = volume.csi.as_ref()?.volume_attributes.clone()?;
        let class_name = attributes.remove(CLASS_ATTRIBUTE)?.trim().to_owned();
        Some(Self {
            name: volume.name.clone(),
            class_name,
            attributes,
        })
    }
}

/// The driver can be installed under another name, so naming a SecretProviderClass is sufficient.
fn is_secrets_store_volume(csi: &CSIVolumeSource) -> bool {
    csi.driver == DEFAULT_DRIVER_NAME
        || csi
            .volume_attributes
            .as_ref()
            .is_some_and(|attributes| attributes.contains_key(CLASS_ATTRIBUTE))
}

fn get_replica_count(manifest: &LocatedManifest) -> Option<u64> {
    if manifest.kind() == "DaemonSet" {
        return None;
    }
    let spec = &manifest.object["spec"];
    let count = spec["replicas"].as_u64().or(spec["parallelism"].as_u64());
    Some(count.unwrap_or(1))
}

/// Returns the ordinal of the first pod of a StatefulSet.
pub fn get_start_ordinal(manifest: &LocatedManifest) -> u64 {
    manifest.object["spec"]["ordinals"]["start"]
        .as_u64()
        .unwrap_or(0)
}
