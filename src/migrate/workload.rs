//! A workload, and the flags, variables and mounted files of its containers.

use std::path::Path;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, PodTemplateSpec, Volume, VolumeMount};
use keymount_api::{find_node_arguments, is_valid_name};
use keymount_plan::inject::references::SourceKind;
use keymount_plan::{VaultConfig, secret_objects};
use kube::api::ObjectMeta;

use super::object::ObjectRef;

/// A DaemonSet, a Deployment, a StatefulSet or a CronJob.
pub(super) struct Workload {
    pub(super) object: ObjectRef,
    metadata: ObjectMeta,
    /// The pod as it is created from the template, before admission.
    pub(super) pod: Pod,
}

/// A file that a container mounts from a Secret or a ConfigMap.
pub(super) struct MountedFile {
    pub(super) kind: SourceKind,
    pub(super) object_name: String,
    /// The key of the file, or an empty string for the mount directory itself.
    pub(super) key: String,
    /// The mount path, if the key is mounted there under its own name.
    pub(super) directory: Option<String>,
}

impl Workload {
    pub(super) fn new(kind: &str, metadata: ObjectMeta, template: PodTemplateSpec) -> Self {
        let object = ObjectRef::new(kind, &metadata);
        let pod_metadata = ObjectMeta {
            namespace: metadata.namespace.clone(),
            // Only the pods of a StatefulSet have a name at admission.
            name: if kind == "StatefulSet" {
                Some(format!("{}-0", object.name))
            } else {
                None
            },
            generate_name: Some(format!("{}-", object.name)),
            ..template.metadata.unwrap_or_default()
        };
        Self {
            object,
            metadata: ObjectMeta {
                managed_fields: None,
                ..metadata
            },
            pod: Pod {
                metadata: pod_metadata,
                spec: template.spec,
                status: None,
            },
        }
    }

    /// Returns the value of a label, or an empty string.
    pub(super) fn get_label(&self, name: &str) -> &str {
        self.metadata
            .labels
            .as_ref()
            .and_then(|labels| labels.get(name))
            .map_or_default(String::as_str)
    }

    /// Returns the name of the Helm release, if it is safe to use in a command.
    pub(super) fn get_helm_release(&self) -> Option<&str> {
        let name = self
            .metadata
            .annotations
            .as_ref()?
            .get("meta.helm.sh/release-name")?;
        is_valid_name(name).then_some(name)
    }

    /// Returns the last value of a flag, parsed as Go does: with one dash or two, and with `=` or a
    /// space. A flag without a value is `true`.
    pub(super) fn get_flag(&self, name: &str) -> Option<&str> {
        let arguments: Vec<&str> = self
            .iter_containers()
            .flat_map(|container| container.command.iter().chain(&container.args).flatten())
            .map(String::as_str)
            .collect();
        for (index, argument) in arguments.iter().enumerate().rev() {
            if !argument.starts_with('-') {
                continue;
            }
            let Some(suffix) = argument.trim_start_matches('-').strip_prefix(name) else {
                continue;
            };
            if let Some(value) = suffix.strip_prefix('=') {
                return Some(value);
            }
            if suffix.is_empty() {
                let value = arguments
                    .get(index + 1)
                    .copied()
                    .filter(|next| !next.starts_with('-'));
                return Some(value.unwrap_or("true"));
            }
        }
        None
    }

    /// Returns the literal value of an environment variable, unless it is empty.
    pub(super) fn get_variable(&self, name: &str) -> Option<&str> {
        self.iter_containers()
            .flat_map(|container| container.env.iter().flatten())
            .filter(|variable| variable.name == name)
            .find_map(|variable| variable.value.as_deref())
            .filter(|value| !value.is_empty())
    }

    pub(super) fn get_flag_or_variable(&self, flag: &str, variable: &str) -> Option<&str> {
        self.get_flag(flag).or_else(|| self.get_variable(variable))
    }

    /// Returns the Secret or ConfigMap key that is mounted at `path`.
    pub(super) fn find_mounted_file(&self, path: &str) -> Option<MountedFile> {
        let (mount, relative_path) = self.find_innermost_mount(path)?;
        let volume = self
            .iter_volumes()
            .find(|volume| volume.name == mount.name)?;
        let (kind, object_name, items) = match (&volume.secret, &volume.config_map) {
            (Some(secret), _) => (
                SourceKind::Secret,
                secret.secret_name.clone()?,
                &secret.items,
            ),
            (None, Some(config_map)) => (
                SourceKind::ConfigMap,
                config_map.name.clone(),
                &config_map.items,
            ),
            (None, None) => return None,
        };
        let file_name = mount.sub_path.as_deref().unwrap_or(relative_path);
        let key = items
            .iter()
            .flatten()
            .find(|item| item.path == file_name)
            .map_or(file_name, |item| &item.key);

        // The name and the key appear in the printed commands.
        if !is_valid_name(&object_name) || !(key.is_empty() || secret_objects::is_valid_key(key)) {
            return None;
        }
        let is_mounted_by_key = mount.sub_path.is_none() && key == file_name;
        let directory = if is_mounted_by_key {
            Some(mount.mount_path.clone())
        } else {
            None
        };
        Some(MountedFile {
            kind,
            object_name,
            key: key.into(),
            directory,
        })
    }

    /// Returns the deepest mount that contains `path`, and `path` relative to it.
    fn find_innermost_mount<'a>(&self, path: &'a str) -> Option<(&VolumeMount, &'a str)> {
        self.iter_containers()
            .flat_map(|container| container.volume_mounts.iter().flatten())
            .filter_map(|mount| {
                let relative_path = Path::new(path).strip_prefix(&mount.mount_path).ok()?;
                Some((mount, relative_path.to_str()?))
            })
            .min_by_key(|(_, relative_path)| relative_path.len())
    }

    /// Returns whether this is the CSI provider of Vault or OpenBao.
    pub(super) fn is_vault_provider(&self) -> bool {
        self.get_flag("endpoint").is_some_and(|socket| {
            socket.ends_with("/vault.sock") || socket.ends_with("/openbao.sock")
        })
    }

    /// Returns the Vault settings of this workload, if it is keymount's node DaemonSet.
    pub(super) fn parse_node_config(&self) -> Option<VaultConfig> {
        VaultConfig::from_arguments(find_node_arguments(self.pod_spec()?)?).ok()
    }

    pub(super) fn iter_volumes(&self) -> impl Iterator<Item = &Volume> {
        self.pod_spec()
            .into_iter()
            .flat_map(|spec| spec.volumes.iter().flatten())
    }

    fn iter_containers(&self) -> impl Iterator<Item = &Container> {
        self.pod_spec()
            .into_iter()
            .flat_map(|spec| &spec.containers)
    }

    fn pod_spec(&self) -> Option<&PodSpec> {
        self.pod.spec.as_ref()
    }
}
