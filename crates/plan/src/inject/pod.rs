//! Accessors for the parts of a pod that injection reads, and the names of the volumes that it adds.

use k8s_openapi::api::core::v1::{Container, ExecAction, Pod, PodSpec, Volume};
use keymount_api::MAX_NAME_BYTES;
use keymount_common::text;

use crate::error::{Error, InjectionError};
use crate::injected_volume::VOLUME_ATTRIBUTE;
use crate::pod_info::PodInfo;

/// The volume with the Vault Agent's files. The Vault Agent Injector uses the same name.
pub(super) const FILES_VOLUME: &str = "vault-secrets";
/// The volume that `keymount.dev/class` requests.
pub(super) const CLASS_VOLUME: &str = "keymount-class";
/// The volume with the values file of each container.
pub(super) const VALUES_VOLUME: &str = "keymount-env";
/// The volume with the `keymount-env` binary.
pub(super) const WRAPPER_VOLUME: &str = "keymount-bin";

pub(super) fn require_spec(pod: &Pod) -> Result<&PodSpec, Error> {
    pod.spec
        .as_ref()
        .ok_or_else(|| Error::new("spec", InjectionError::MissingSpec))
}

pub(super) fn find_volume<'a>(spec: &'a PodSpec, name: &str) -> Option<&'a Volume> {
    spec.volumes
        .iter()
        .flatten()
        .find(|volume| volume.name == name)
}

pub(super) fn uses_csi_driver(volume: &Volume, driver_name: &str) -> bool {
    volume
        .csi
        .as_ref()
        .is_some_and(|csi| csi.driver == driver_name)
}

/// Returns whether the webhook added `volume` to its pod.
pub fn is_injected_volume(volume: &Volume) -> bool {
    let attributes = volume
        .csi
        .as_ref()
        .and_then(|csi| csi.volume_attributes.as_ref());
    attributes.is_some_and(|attributes| {
        volume.name == CLASS_VOLUME || attributes.contains_key(VOLUME_ATTRIBUTE)
    })
}

/// A container and its position in a pod.
pub struct PodContainer<'a> {
    /// The JSON pointer from the pod to the container.
    pub pointer: String,
    /// The container's spec.
    pub container: &'a Container,
    /// Whether the container is in `initContainers`.
    pub is_init: bool,
}

/// Iterates over the init containers of `spec`, and then over its regular containers.
pub fn iter_containers(spec: &PodSpec) -> impl Iterator<Item = PodContainer<'_>> {
    let init_containers =
        spec.init_containers
            .iter()
            .flatten()
            .enumerate()
            .map(|(index, container)| PodContainer {
                pointer: format!("/spec/initContainers/{index}"),
                container,
                is_init: true,
            });
    let containers = spec
        .containers
        .iter()
        .enumerate()
        .map(|(index, container)| PodContainer {
            pointer: format!("/spec/containers/{index}"),
            container,
            is_init: false,
        });
    init_containers.chain(containers)
}

/// The command of an exec probe or a lifecycle hook.
pub struct ExecCommand<'a> {
    /// The path from the container to the probe or hook, such as `lifecycle/preStop`.
    pub field: &'static str,
    /// The program and its arguments.
    pub arguments: &'a [String],
    /// Whether this is a probe. Kubelet expands `$(NAME)` in probes, but not in hooks.
    pub is_probe: bool,
}

/// Iterates over the commands that the runtime executes in `container`, besides its main process.
pub fn iter_exec_commands<'a>(container: &'a Container) -> impl Iterator<Item = ExecCommand<'a>> {
    let build_command = |field, exec: Option<&'a ExecAction>, is_probe| {
        Some(ExecCommand {
            field,
            arguments: exec?.command.as_ref()?,
            is_probe,
        })
    };
    let probes = [
        ("livenessProbe", container.liveness_probe.as_ref()),
        ("readinessProbe", container.readiness_probe.as_ref()),
        ("startupProbe", container.startup_probe.as_ref()),
    ];
    let lifecycle = container.lifecycle.as_ref();
    let hooks = [
        (
            "lifecycle/postStart",
            lifecycle.and_then(|hooks| hooks.post_start.as_ref()),
        ),
        (
            "lifecycle/preStop",
            lifecycle.and_then(|hooks| hooks.pre_stop.as_ref()),
        ),
    ];
    let probe_commands =
        probes.map(|(field, probe)| build_command(field, probe?.exec.as_ref(), true));
    let hook_commands = hooks.map(|(field, hook)| build_command(field, hook?.exec.as_ref(), false));
    probe_commands.into_iter().chain(hook_commands).flatten()
}

/// Returns the fields of `pod` that are known at admission.
pub fn build_pod_info(pod: &Pod) -> PodInfo {
    // Admission runs before the API server rejects a longer name, and a path can repeat a name
    // many times.
    let truncate_name = |name: &str| text::truncate_bytes(name, MAX_NAME_BYTES).to_owned();
    let metadata = &pod.metadata;
    let name = match &metadata.name {
        Some(name) => truncate_name(name),
        // The generated suffix is not known yet, and is not an ordinal.
        None => truncate_name(metadata.generate_name.as_deref().unwrap_or_default()) + "xxxxx",
    };
    let service_account = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.service_account_name.as_deref())
        .filter(|name| !name.is_empty())
        .unwrap_or("default");
    PodInfo {
        namespace: truncate_name(metadata.namespace.as_deref().unwrap_or_default()),
        name: Some(name),
        service_account: truncate_name(service_account),
        host_ip: None,
    }
}
