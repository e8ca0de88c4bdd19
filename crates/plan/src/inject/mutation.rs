//! Computes the patch that gives a pod the volumes, mounts and commands that it requests.
//!
//! The patch is idempotent: computing it again for the patched pod gives no further changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use json_patch::Patch;
use k8s_openapi::api::core::v1::{
    CSIVolumeSource, Container, EnvVar, LocalObjectReference, Pod, PodSpec, Volume, VolumeMount,
};
use keymount_api::{CLASS_ATTRIBUTE, is_valid_name};
use keymount_env::{VALUES_DIRECTORY, WRAPPER_DIRECTORY, WRAPPER_PATH};
use kube::ResourceExt;

use super::agent_annotations::resolve_agent_annotations;
use super::entrypoint::ImageEntrypoint;
use super::env_sources::{EnvSource, SourceKind, SourceObjects, iter_env_sources};
use super::opt_in::InjectionRequest;
use super::patch::{ListField, PatchBuilder};
use super::pod::{
    CLASS_VOLUME, FILES_VOLUME, PodContainer, VALUES_VOLUME, WRAPPER_VOLUME, build_pod_info,
    iter_containers, iter_exec_commands, require_spec, uses_csi_driver,
};
use super::references::{
    MAX_POD_EXPANSION_BYTES, ReferenceScan, VariableLocation, escape_expansion, scan_container,
};
use crate::agent;
use crate::annotations::AnnotationDialect::{BankVaults, Keymount, VaultAgent};
use crate::annotations::{AnnotationDialect, PodAnnotations};
use crate::class::DEFAULT_ROLE_ATTRIBUTE;
use crate::error::{AnnotationError, Error, InjectionError};
use crate::injected_volume::{
    self, VOLUME_ATTRIBUTE, find_tls_secret, from_injected, select_dialects,
};
use crate::pod_info::PodInfo;
use crate::variables::{ContainerReferences, VARIABLES_ATTRIBUTE, parse_env_from_paths};
use crate::vault_config::VaultConfig;

const AGENT_STATUS_ANNOTATION: &str = "vault.hashicorp.com/agent-inject-status";

type VolumeAttributes = BTreeMap<String, String>;

/// The changes to one pod. They are complete once the entrypoints of its images are known.
pub struct PodMutation<'a> {
    spec: &'a PodSpec,
    annotations: PodAnnotations<'a>,
    driver_name: &'a str,
    pod_info: PodInfo,
    patch: PatchBuilder,
    /// The containers whose commands must start with `keymount-env`.
    wrapped_containers: Vec<PodContainer<'a>>,
    /// The volumes that the patched pod has from keymount.
    pub added_volumes: Vec<Volume>,
}

impl<'a> PodMutation<'a> {
    /// Computes the changes for `request`, and rejects a pod whose volumes the node would reject.
    ///
    /// `sources` has the existing objects of [`InjectionRequest::list_required_sources`].
    pub fn from_request(
        pod: &'a Pod,
        request: &InjectionRequest,
        sources: &SourceObjects,
        driver_name: &'a str,
        config: &VaultConfig,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let spec = require_spec(pod)?;
        let annotations = PodAnnotations(pod.annotations());
        let mut mutation = Self {
            spec,
            annotations,
            driver_name,
            pod_info: build_pod_info(pod),
            patch: PatchBuilder::default(),
            wrapped_containers: Vec::new(),
            added_volumes: Vec::new(),
        };
        if !request.is_requested() {
            return Ok(mutation);
        }
        if let Some(action) = annotations.get(Keymount, "on-change")
            && !matches!(action.value(), "restart" | "none")
        {
            return Err(Error::new(action.key, AnnotationError::InvalidChangeAction));
        }
        annotations.validate_dialect(Keymount, warnings)?;

        let mut attributes = copy_annotations(annotations);
        if request.injects_files {
            attributes.insert("vault.hashicorp.com/agent-inject".into(), "true".into());
            resolve_agent_annotations(&mut attributes, annotations, spec, sources)?;
            mutation.add_file_volumes(&attributes, config, warnings)?;
        }
        if request.injects_variables {
            mutation.add_class_volume()?;
            let containers = mutation.select_wrapped_containers(sources, warnings)?;
            mutation.add_variable_volumes(attributes, &containers, config, warnings)?;
            if request.legacy_injectors.bank_vaults && !containers.is_empty() {
                mutation.disable_bank_vaults();
            }
        }
        Ok(mutation)
    }

    /// Adds one volume for each mount path of the Vault Agent's files.
    fn add_file_volumes(
        &mut self,
        attributes: &VolumeAttributes,
        config: &VaultConfig,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        let annotations = self.annotations;
        let mounts = list_file_mounts(annotations)?;
        let selected_names: Option<BTreeSet<_>> = annotations
            .get(VaultAgent, "agent-inject-containers")
            .map(|names| names.value().split(',').map(str::trim).collect());
        let pre_populate = annotations
            .get_bool(VaultAgent, "agent-pre-populate")?
            .unwrap_or(true);

        for mount in mounts {
            let mut attributes = attributes.clone();
            attributes.insert(VOLUME_ATTRIBUTE.into(), injected_volume::FILES.into());
            attributes.insert(agent::DIRECTORY_ATTRIBUTE.into(), mount.mount_path.clone());
            self.add_validated_volume(&mount.name, attributes, config, warnings)?;
            for entry in iter_containers(self.spec) {
                let needs_files = if entry.is_init {
                    pre_populate
                } else {
                    selected_names
                        .as_ref()
                        .is_none_or(|names| names.contains(entry.container.name.as_str()))
                };
                if needs_files {
                    self.add_mount(&entry, &mount)?;
                }
            }
        }

        if let Some(share) = annotations.get_bool(VaultAgent, "agent-share-process-namespace")?
            && pre_populate
            && self.spec.share_process_namespace != Some(share)
        {
            self.patch.set_field("/spec/shareProcessNamespace", share);
        }
        if annotations
            .0
            .get(AGENT_STATUS_ANNOTATION)
            .is_none_or(|status| status != "injected")
        {
            self.patch
                .set_annotation(AGENT_STATUS_ANNOTATION, "injected");
        }
        Ok(())
    }

    /// Mounts the SecretProviderClass that `keymount.dev/class` names in every container.
    fn add_class_volume(&mut self) -> Result<(), Error> {
        let annotations = self.annotations;
        let Some(class) = annotations.get(Keymount, "class") else {
            return Ok(());
        };
        if !is_valid_name(class.value()) {
            return Err(Error::new(class.key, AnnotationError::InvalidClassName));
        }
        let mount_path = annotations
            .get(Keymount, "mount-path")
            .map_or(Ok(agent::DEFAULT_MOUNT_PATH), agent::parse_mount_path)?;
        if annotations.requests_injection(VaultAgent)?
            && agent::resolve_mount_path(annotations, None)? == mount_path
        {
            let reason = InjectionError::ConflictingClassMount {
                mount_path: mount_path.to_owned(),
            };
            return Err(Error::new(class.key, reason));
        }
        let role = match annotations.get(Keymount, "role") {
            Some(role) => role.value().to_owned(),
            None => self.pod_info.format_default_role(),
        };
        let attributes = [
            (CLASS_ATTRIBUTE.into(), class.value().into()),
            (DEFAULT_ROLE_ATTRIBUTE.into(), role),
        ];
        self.add_volume(CLASS_VOLUME, self.build_csi_source(attributes.into()))?;

        let mount = build_read_only_mount(CLASS_VOLUME, mount_path);
        for entry in iter_containers(self.spec) {
            self.add_mount(&entry, &mount)?;
        }
        Ok(())
    }

    /// Finds the containers that need `keymount-env`, and patches their variables and mounts.
    /// Returns their references by container name.
    fn select_wrapped_containers(
        &mut self,
        sources: &SourceObjects,
        warnings: &mut Vec<String>,
    ) -> Result<BTreeMap<&'a str, ContainerReferences>, Error> {
        let has_env_from_paths =
            !parse_env_from_paths(self.annotations, &self.pod_info)?.is_empty();
        let mounts_class = self.mounts_any_class();
        let mut selected = BTreeMap::new();
        let mut expanded_bytes = 0;
        for entry in iter_containers(self.spec) {
            let container = entry.container;
            if let Some(missing) = find_missing_source(container, SourceKind::ConfigMap, sources) {
                return Err(Error::new(
                    format!("ConfigMap {:?}", missing.name),
                    InjectionError::MissingConfigMap,
                ));
            }
            let mut scan = scan_container(container, sources, &self.pod_info)?;
            expanded_bytes += scan.expanded_bytes;
            if expanded_bytes > MAX_POD_EXPANSION_BYTES {
                let reason = InjectionError::PodExpansionTooLarge {
                    max_bytes: MAX_POD_EXPANSION_BYTES,
                };
                return Err(Error::new("containers", reason));
            }
            for name in &scan.ciphertext_variables {
                warnings.push(format!(
                    "{name} holds transit ciphertext, which is passed on as it is"
                ));
            }
            if has_env_from_paths {
                record_declared_names(&mut scan, container);
                warn_undefined_names(&scan, warnings);
            }

            // A Secret that is created later may contain references, and `keymount-env` then fails
            // the container. If the pod mounts a class, the Secret is probably synced from it.
            let has_unscanned_secret = !mounts_class
                && find_missing_source(container, SourceKind::Secret, sources).is_some();
            if scan.container_references.references.is_empty()
                && !has_env_from_paths
                && !has_unscanned_secret
            {
                continue;
            }
            selected.insert(container.name.as_str(), scan.container_references);
            self.set_variables(&entry, scan.delimited_variables);
            self.add_mount(
                &entry,
                &build_read_only_mount(WRAPPER_VOLUME, WRAPPER_DIRECTORY),
            )?;
            let values_mount = VolumeMount {
                sub_path: Some(container.name.clone()),
                ..build_read_only_mount(VALUES_VOLUME, VALUES_DIRECTORY)
            };
            self.add_mount(&entry, &values_mount)?;
            self.wrapped_containers.push(entry);
        }
        Ok(selected)
    }

    fn mounts_any_class(&self) -> bool {
        let volumes = self.spec.volumes.iter().flatten();
        let mut csi_attributes =
            volumes.filter_map(|volume| volume.csi.as_ref()?.volume_attributes.as_ref());
        self.annotations.get(Keymount, "class").is_some()
            || csi_attributes.any(|attributes| attributes.contains_key(CLASS_ATTRIBUTE))
    }

    fn set_variables(&mut self, entry: &PodContainer, values: BTreeMap<VariableLocation, String>) {
        let pointer = format!("{}/env", entry.pointer);
        // Reverse order puts the replacements first, before an insertion shifts the indexes.
        for (location, value) in values.into_iter().rev() {
            let variable = EnvVar {
                name: location.name,
                value: Some(value),
                value_from: None,
            };
            match location.env_index {
                Some(index) => self
                    .patch
                    .replace_item(&format!("{pointer}/{index}"), variable),
                None => {
                    let env = ListField {
                        pointer: &pointer,
                        exists: entry.container.env.is_some(),
                    };
                    self.patch.prepend_item(env, variable);
                }
            }
        }
    }

    /// Adds the volumes with the values files of `containers` and with `keymount-env`.
    fn add_variable_volumes(
        &mut self,
        mut attributes: VolumeAttributes,
        containers: &BTreeMap<&str, ContainerReferences>,
        config: &VaultConfig,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        // Templates are large, and this volume does not use them.
        attributes.retain(|key, _| {
            !VaultAgent
                .strip_prefix(key)
                .is_some_and(|name| name.starts_with("agent-inject-"))
        });
        attributes.insert(VOLUME_ATTRIBUTE.into(), injected_volume::ENVIRONMENT.into());
        attributes.insert(
            VARIABLES_ATTRIBUTE.into(),
            serde_json::json!(containers).to_string(),
        );
        if containers.is_empty() {
            // Invalid annotations are rejected even before the pod has its first reference.
            from_injected(&attributes, None, &self.pod_info, config, warnings)?;
            return Ok(());
        }
        self.add_validated_volume(VALUES_VOLUME, attributes, config, warnings)?;
        let wrapper_attributes = [(VOLUME_ATTRIBUTE.into(), injected_volume::WRAPPER.into())];
        self.add_volume(
            WRAPPER_VOLUME,
            self.build_csi_source(wrapper_attributes.into()),
        )
    }

    /// Stops the bank-vaults webhooks from wrapping the same containers.
    fn disable_bank_vaults(&mut self) {
        for prefix in BankVaults.prefixes() {
            let key = format!("{prefix}mutate");
            if !self.annotations.0.contains_key(&key) {
                self.patch.set_annotation(&key, "skip");
            }
        }
    }

    /// Adds a volume that logs in to Vault, after checking that the node can build its Plan.
    fn add_validated_volume(
        &mut self,
        name: &str,
        attributes: VolumeAttributes,
        config: &VaultConfig,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        from_injected(&attributes, None, &self.pod_info, config, warnings)?;
        let is_files_volume = name != VALUES_VOLUME;
        let dialects = select_dialects(self.annotations, is_files_volume)?;
        let mut csi = self.build_csi_source(attributes);
        if is_files_volume {
            csi.read_only = None;
        }
        if let Some(secret) = find_tls_secret(self.annotations, dialects) {
            csi.node_publish_secret_ref = Some(LocalObjectReference {
                name: secret.annotation.value().into(),
            });
        }
        self.add_volume(name, csi)
    }

    /// Returns the source of a read-only keymount volume.
    fn build_csi_source(&self, attributes: VolumeAttributes) -> CSIVolumeSource {
        CSIVolumeSource {
            driver: self.driver_name.into(),
            read_only: Some(true),
            volume_attributes: Some(attributes),
            ..Default::default()
        }
    }

    fn add_volume(&mut self, name: &str, csi: CSIVolumeSource) -> Result<(), Error> {
        let volume = Volume {
            name: name.into(),
            csi: Some(csi),
            ..Default::default()
        };
        let volumes = self.spec.volumes.as_deref().unwrap_or_default();
        match volumes.iter().position(|existing| existing.name == name) {
            None => {
                let list = ListField {
                    pointer: "/spec/volumes",
                    exists: self.spec.volumes.is_some(),
                };
                self.patch.append_item(list, &volume);
            }
            Some(index) if volumes[index] == volume => {}
            Some(index) if uses_csi_driver(&volumes[index], self.driver_name) => {
                self.patch
                    .replace_item(&format!("/spec/volumes/{index}"), &volume);
            }
            Some(_) => {
                return Err(Error::new(
                    format!("volume {name:?}"),
                    InjectionError::ConflictingVolume,
                ));
            }
        }
        self.added_volumes.push(volume);
        self.patch.check_size()
    }

    fn add_mount(&mut self, entry: &PodContainer, mount: &VolumeMount) -> Result<(), Error> {
        let container = entry.container;
        let mut mounts = container.volume_mounts.iter().flatten();
        match mounts.find(|existing| existing.mount_path.trim_end_matches('/') == mount.mount_path)
        {
            None => {
                let pointer = format!("{}/volumeMounts", entry.pointer);
                let list = ListField {
                    pointer: &pointer,
                    exists: container.volume_mounts.is_some(),
                };
                self.patch.append_item(list, mount);
            }
            Some(existing) if existing.name == mount.name => {}
            Some(existing) => {
                let reason = InjectionError::ConflictingMount {
                    volume: existing.name.clone(),
                    mount_path: mount.mount_path.clone(),
                };
                return Err(Error::new(
                    format!("container {:?}", container.name),
                    reason,
                ));
            }
        }
        self.patch.check_size()
    }

    /// Iterates over the wrapped containers that have no `command`, so that the entrypoint must be
    /// read from their image.
    pub fn iter_containers_without_command(&self) -> impl Iterator<Item = &'a Container> {
        self.wrapped_containers
            .iter()
            .map(|entry| entry.container)
            .filter(|container| container.command.as_ref().is_none_or(Vec::is_empty))
    }

    /// Prefixes the commands of the wrapped containers with `keymount-env`, and returns the patch.
    ///
    /// `entrypoints` has an entry, by name, for each of [`Self::iter_containers_without_command`].
    pub fn into_patch(
        mut self,
        entrypoints: &BTreeMap<String, Arc<ImageEntrypoint>>,
    ) -> Result<Patch, Error> {
        for PodContainer {
            pointer, container, ..
        } in &self.wrapped_containers
        {
            let has_args = container.args.as_ref().is_some_and(|args| !args.is_empty());
            let command = match entrypoints.get(&container.name) {
                Some(image) => image
                    .resolve_command(has_args)
                    .map(|argument| escape_expansion(argument))
                    .collect(),
                None => container.command.clone().unwrap_or_default(),
            };
            if command.is_empty() && !has_args {
                return Err(Error::new(
                    format!("container {:?}", container.name),
                    InjectionError::MissingCommand,
                ));
            }
            wrap_command(&mut self.patch, &format!("{pointer}/command"), &command);
            for exec in iter_exec_commands(container) {
                wrap_command(
                    &mut self.patch,
                    &format!("{pointer}/{}/exec/command", exec.field),
                    exec.arguments,
                );
            }
        }
        Ok(self.patch.into_patch())
    }
}

/// Copies the annotations of all dialects, except the markers that the patch itself sets.
fn copy_annotations(annotations: PodAnnotations) -> VolumeAttributes {
    annotations
        .0
        .iter()
        .filter(|(key, _)| {
            AnnotationDialect::ALL
                .iter()
                .any(|dialect| dialect.strip_prefix(key).is_some())
        })
        .filter(|(key, _)| *key != AGENT_STATUS_ANNOTATION && !key.ends_with("/mutate"))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// Returns a mount for the default path of the Vault Agent's files, and one for each other path.
fn list_file_mounts(annotations: PodAnnotations) -> Result<Vec<VolumeMount>, Error> {
    let default_path = agent::resolve_mount_path(annotations, None)?;
    let mut custom_paths = BTreeSet::new();
    for name in agent::list_secret_names(annotations) {
        custom_paths.insert(agent::resolve_mount_path(annotations, Some(name))?);
    }
    custom_paths.remove(default_path);

    let build_mount = |name, path: &str| VolumeMount {
        name,
        mount_path: path.into(),
        ..Default::default()
    };
    let mut mounts = vec![build_mount(FILES_VOLUME.to_owned(), default_path)];
    for (index, path) in custom_paths.into_iter().enumerate() {
        mounts.push(build_mount(format!("{FILES_VOLUME}-custom-{index}"), path));
    }
    Ok(mounts)
}

fn build_read_only_mount(volume_name: &str, mount_path: &str) -> VolumeMount {
    VolumeMount {
        name: volume_name.into(),
        mount_path: mount_path.into(),
        read_only: Some(true),
        ..Default::default()
    }
}

/// Returns the first object of `kind` that `container` requires and that is not in `sources`.
fn find_missing_source<'a>(
    container: &'a Container,
    kind: SourceKind,
    sources: &SourceObjects,
) -> Option<EnvSource<'a>> {
    iter_env_sources(container).find(|source| {
        source.kind == kind && !source.optional && source.get_data(sources).is_none()
    })
}

/// Records the names in the patched `env`, so that the keys of env-from paths do not override them.
fn record_declared_names(scan: &mut ReferenceScan, container: &Container) {
    let names = &mut scan.container_references.declared_names;
    names.extend(
        container
            .env
            .iter()
            .flatten()
            .map(|variable| variable.name.clone()),
    );
    // The patch adds these to `env`, where a second invocation of the webhook would find them.
    names.extend(
        scan.delimited_variables
            .keys()
            .map(|location| location.name.clone()),
    );
}

fn warn_undefined_names(scan: &ReferenceScan, warnings: &mut Vec<String>) {
    // A name with a space is a shell's command substitution.
    for name in scan
        .undefined_names
        .iter()
        .filter(|name| !name.contains(' '))
    {
        warnings.push(format!(
            "$({name}) is not expanded: it cannot name a key of an env-from path. Write \
             ${{vault:PATH#{name}}}"
        ));
    }
}

fn wrap_command(patch: &mut PatchBuilder, pointer: &str, command: &[String]) {
    if command
        .first()
        .is_none_or(|program| program != WRAPPER_PATH)
    {
        patch.set_field(pointer, [&[WRAPPER_PATH.to_owned()], command].concat());
    }
}
