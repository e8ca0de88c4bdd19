//! Reports the errors and warnings that the injector and the node would return for a pod.

use k8s_openapi::api::core::v1::{CSIVolumeSource, Container, VolumeMount};
use keymount_plan::AnnotationDialect;
use keymount_plan::injected_volume::{VolumeKind, parse_volume_kind};
use kube::ResourceExt;

use super::checker::{ClassMount, RuleChecker, SecretRead};
use crate::finding::{FindingLocation, Rule, Severity};
use crate::json::join_pointer;
use crate::object_index::ObjectKind;
use crate::workload::{ClassVolume, InjectionError, Workload};

impl RuleChecker<'_> {
    /// Checks the annotations, volumes and containers of the pod of `workload`.
    pub(super) fn check_pod(&mut self, workload: &Workload) {
        let mut rotating_volumes = self.check_injection(workload);
        rotating_volumes.extend(self.check_csi_volumes(workload));
        rotating_volumes.extend(self.check_secret_volumes(workload));

        let restarts_on_change = workload
            .pod
            .annotations()
            .get("keymount.dev/on-change")
            .is_some_and(|policy| policy.trim() == "restart");
        for (pointer, container) in workload.iter_containers() {
            if !restarts_on_change {
                self.check_sub_paths(workload, &pointer, container, &rotating_volumes);
            }
            if is_vault_agent(container) {
                let location =
                    FindingLocation::new(workload.manifest_index, pointer, &container.name);
                let message = "runs its own Vault Agent. keymount can render its templates, given \
                    as annotations or in a SecretProviderClass";
                self.report_warning(&location, Rule::NeedsAgent, message);
            }
        }
    }

    /// Simulates the mutating webhook, and returns the names of the volumes that it would add.
    fn check_injection(&mut self, workload: &Workload) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut volume_names = Vec::new();
        match workload.simulate_injection(self.objects, self.vault_config, &mut warnings) {
            Ok(volumes) => {
                for volume in volumes {
                    if let Some(class_volume) = ClassVolume::from_volume(&volume) {
                        // The injector also mounts each volume that it adds.
                        let location = locate_annotation(workload, "keymount.dev/class");
                        self.record_class_mount(
                            workload,
                            class_volume,
                            location,
                            estimate_pod_count(workload),
                        );
                    }
                    volume_names.push(volume.name);
                }
            }
            Err(error) => self.report_injection_error(workload, &error),
        }

        warnings.dedup();
        for warning in warnings {
            let location = FindingLocation::new(
                workload.manifest_index,
                get_annotations_pointer(workload),
                "annotations",
            );
            self.report_warning(&location, Rule::Doubtful, warning);
        }
        volume_names
    }

    fn report_injection_error(&mut self, workload: &Workload, error: &InjectionError) {
        let field = &error.cause.field;
        let rule = if AnnotationDialect::requires_agent(field) {
            Rule::NeedsAgent
        } else {
            Rule::Refused
        };
        if !workload.pod.annotations().contains_key(field) {
            self.report_error(
                &locate_rejected_field(workload, field),
                rule,
                error.to_string(),
            );
            return;
        }
        let severity = if error.is_template_source_missing {
            Severity::Warning
        } else {
            Severity::Error
        };
        let location = locate_annotation(workload, field);
        self.findings
            .push(location.create_finding(rule, severity, error.cause.reason.to_string()));
    }

    /// Validates the CSI volumes that the pod declares, and returns their names.
    fn check_csi_volumes(&mut self, workload: &Workload) -> Vec<String> {
        let mut volume_names = Vec::new();
        for (pointer, volume, csi) in workload.iter_csi_volumes() {
            let locate_field = |field: &str| {
                FindingLocation::new(
                    workload.manifest_index,
                    format!("{pointer}/{field}"),
                    &volume.name,
                )
            };
            if let Some(message) = self.find_volume_error(workload, csi) {
                self.report_error(&locate_field("csi"), Rule::Refused, message);
            }
            if let Some(class_volume) = ClassVolume::from_volume(volume) {
                // Kubelet does not publish a volume that no container mounts.
                let pod_count = if is_volume_mounted(workload, &volume.name) {
                    estimate_pod_count(workload)
                } else {
                    0
                };
                let location = locate_field("csi/volumeAttributes/secretProviderClass");
                self.record_class_mount(workload, class_volume, location, pod_count);
            }
            volume_names.push(volume.name.clone());
        }
        volume_names
    }

    /// Returns the message with which the node would reject the attributes of `csi`.
    fn find_volume_error(&self, workload: &Workload, csi: &CSIVolumeSource) -> Option<String> {
        let attributes = csi.volume_attributes.clone().unwrap_or_default();
        match parse_volume_kind(&attributes, csi.read_only == Some(true)) {
            Ok(VolumeKind::Injected) => {
                let pod = workload.get_pod_info();
                let result = keymount_plan::from_injected(
                    &attributes,
                    None,
                    &pod,
                    self.vault_config,
                    &mut Vec::new(),
                );
                result.err().map(|error| error.to_string())
            }
            Ok(_) => None,
            Err(error) => Some(error.to_string()),
        }
    }

    /// Records that `volume` uses its SecretProviderClass, or reports that the class is missing.
    fn record_class_mount(
        &mut self,
        workload: &Workload,
        volume: ClassVolume,
        location: FindingLocation,
        pod_count: u64,
    ) {
        let ClassVolume {
            class_name,
            attributes,
            ..
        } = volume;
        let Some(class_index) = self.objects.resolve_reference(
            ObjectKind::SecretProviderClass,
            &class_name,
            workload.manifest_index,
        ) else {
            let message = format!(
                "names the SecretProviderClass {class_name}, which is not in these manifests. \
                 Unless it comes from elsewhere, add it or correct the name"
            );
            self.report_warning(&location, Rule::MissingClass, message);
            return;
        };
        self.class_mounts.push(ClassMount {
            class_index,
            location,
            pod: workload.get_pod_info(),
            attributes,
            pod_count,
        });
    }

    /// Records the volumes of Secrets that a SecretProviderClass syncs, and returns their names.
    ///
    /// Such a Secret changes whenever the files of the class change.
    fn check_secret_volumes(&mut self, workload: &Workload) -> Vec<String> {
        let mut volume_names = Vec::new();
        for (index, volume) in workload.pod_spec().volumes.iter().flatten().enumerate() {
            if let Some(secret) = &volume.secret
                && let Some(secret_name) = &secret.secret_name
                && let Some(provider_index) = self.objects.resolve_reference(
                    ObjectKind::Secret,
                    secret_name,
                    workload.manifest_index,
                )
                && self.objects.manifests[provider_index].kind() == "SecretProviderClass"
            {
                let pointer = format!("{}/spec/volumes/{index}", workload.pointer);
                self.secret_reads.push(SecretRead {
                    provider_index,
                    location: FindingLocation::new(workload.manifest_index, pointer, &volume.name),
                    secret_name: secret_name.clone(),
                });
                volume_names.push(volume.name.clone());
            }
        }
        volume_names
    }

    fn check_sub_paths(
        &mut self,
        workload: &Workload,
        container_pointer: &str,
        container: &Container,
        rotating_volumes: &[String],
    ) {
        for (index, mount) in container.volume_mounts.iter().flatten().enumerate() {
            if has_sub_path(mount) && rotating_volumes.contains(&mount.name) {
                let pointer = format!("{container_pointer}/volumeMounts/{index}/subPath");
                let location = FindingLocation::new(workload.manifest_index, pointer, &mount.name);
                let message = "is mounted with subPath, which may keep an old value after a \
                    rotation. Mount the whole volume, or set keymount.dev/on-change: restart";
                self.report_warning(&location, Rule::SubPath, message);
            }
        }
    }
}

/// Counts a DaemonSet as several pods, and a workload that is scaled to zero as one.
fn estimate_pod_count(workload: &Workload) -> u64 {
    workload.replicas.unwrap_or(2).max(1)
}

fn is_volume_mounted(workload: &Workload, volume_name: &str) -> bool {
    workload
        .iter_containers()
        .flat_map(|(_, container)| container.volume_mounts.iter().flatten())
        .any(|mount| mount.name == volume_name)
}

fn has_sub_path(mount: &VolumeMount) -> bool {
    mount
        .sub_path
        .iter()
        .chain(&mount.sub_path_expr)
        .any(|path| !path.is_empty())
}

/// Returns whether `container` runs `vault agent`, by its command or by its image's entrypoint.
fn is_vault_agent(container: &Container) -> bool {
    let arguments = container.command.iter().chain(&container.args).flatten();
    let words: Vec<_> = arguments
        .flat_map(|argument| argument.split_whitespace())
        .collect();
    let has_agent_command = words
        .array_windows()
        .any(|&[program, subcommand]| is_vault_program(program) && subcommand == "agent");
    has_agent_command
        || (words.first() == Some(&"agent")
            && container.image.as_deref().is_some_and(is_vault_program))
}

/// Returns whether an executable path or an image reference names Vault or OpenBao.
fn is_vault_program(reference: &str) -> bool {
    let last_segment = reference.rsplit('/').next().unwrap_or_default();
    matches!(
        last_segment.split([':', '@']).next(),
        Some("vault" | "bao" | "openbao")
    )
}

fn get_annotations_pointer(workload: &Workload) -> String {
    format!("{}/metadata/annotations", workload.pointer)
}

fn locate_annotation(workload: &Workload, key: &str) -> FindingLocation {
    FindingLocation::new(
        workload.manifest_index,
        join_pointer(&get_annotations_pointer(workload), key),
        key,
    )
}

/// Returns the location of the `field` of an injector error, such as `container "name", VARIABLE`.
fn locate_rejected_field(workload: &Workload, field: &str) -> FindingLocation {
    for (container_pointer, container) in workload.iter_containers() {
        let Some(suffix) = field.strip_prefix(&format!("container {:?}", container.name)) else {
            continue;
        };
        let subfield = suffix.trim_start_matches(", ");
        let variable_index = container
            .env
            .iter()
            .flatten()
            .position(|variable| variable.name == subfield);
        let pointer = match variable_index {
            Some(index) => format!("{container_pointer}/env/{index}/value"),
            None => format!("{container_pointer}/{subfield}"),
        };
        let key = if subfield.is_empty() {
            &container.name
        } else {
            subfield
        };
        return FindingLocation::new(workload.manifest_index, pointer, key);
    }
    FindingLocation::new(
        workload.manifest_index,
        get_annotations_pointer(workload),
        field,
    )
}
