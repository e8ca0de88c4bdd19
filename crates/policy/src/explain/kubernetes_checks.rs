//! Reads a pod's state from Kubernetes, and checks its ServiceAccount and the node's reports.

use futures::future::join_all;
use futures::join;
use k8s_openapi::api::core::v1::{Event, Pod, ServiceAccount};
use keymount_api::PodRef;
use keymount_plan::{PodInfo, inject};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::check::{CheckKind, CheckResult};
use super::driver_checks::{DriverInstallations, has_true_condition};
use super::lookup::{LookupResult, get_object, list_objects};
use super::volume_checks::{ObservedVolume, VolumeInputs, list_keymount_volumes};

/// Everything that the user can read about a pod in Kubernetes.
pub(super) struct ObservedPod {
    pub(super) info: PodInfo,
    pub(super) phase: String,
    pub(super) volumes: Vec<ObservedVolume>,
    service_account: LookupResult<Option<ServiceAccount>>,
    failed_mount_events: LookupResult<Vec<Event>>,
    /// Whether kubelet has mounted all the pod's volumes.
    is_mounted: bool,
}

impl ObservedPod {
    pub(super) async fn from_cluster(kube: &Client, pod: &Pod) -> Self {
        let spec = pod.spec.clone().unwrap_or_default();
        let status = pod.status.clone().unwrap_or_default();
        let info = PodInfo {
            host_ip: status.host_ip,
            ..inject::build_pod_info(pod)
        };
        let pod_ref = PodRef {
            namespace: info.namespace.clone(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
        };

        let volume_reads = list_keymount_volumes(&spec)
            .into_iter()
            .map(|volume| VolumeInputs::from_cluster(kube, &pod_ref, volume));
        let event_selector = format!("involvedObject.uid={},reason=FailedMount", pod_ref.uid);
        let (installations, volume_inputs, service_account, failed_mount_events) = join!(
            DriverInstallations::from_cluster(kube, spec.node_name.clone()),
            join_all(volume_reads),
            get_object(
                Api::namespaced(kube.clone(), &info.namespace),
                &info.service_account
            ),
            list_objects(
                Api::namespaced(kube.clone(), &info.namespace),
                ListParams::default().fields(&event_selector)
            ),
        );

        let phase = status.phase.unwrap_or_default();
        Self {
            volumes: volume_inputs
                .into_iter()
                .filter_map(|inputs| inputs.into_observed(&installations, &info))
                .collect(),
            is_mounted: phase != "Pending" || has_true_condition(pod, "PodReadyToStartContainers"),
            info,
            phase,
            service_account,
            failed_mount_events,
        }
    }

    pub(super) fn service_account_uid(&self) -> Option<&str> {
        let Ok(Some(service_account)) = &self.service_account else {
            return None;
        };
        service_account.metadata.uid.as_deref()
    }

    /// Returns the driver and class checks of each volume, and the ServiceAccount check.
    pub(super) fn collect_checks(&self) -> Vec<CheckResult> {
        if self.volumes.is_empty() {
            return Vec::new();
        }
        let mut checks: Vec<_> = self
            .volumes
            .iter()
            .flat_map(|volume| volume.checks.clone())
            .collect();
        checks.push(self.check_service_account());
        checks
    }

    fn check_service_account(&self) -> CheckResult {
        let kind = CheckKind::ServiceAccount;
        let PodInfo {
            namespace,
            service_account: name,
            ..
        } = &self.info;
        match &self.service_account {
            Ok(Some(_)) => CheckResult::new_passed(kind, format!("{namespace}/{name}")),
            Ok(None) => CheckResult::new_failed(
                kind,
                format!("the service account {namespace}/{name} does not exist"),
                format!("kubectl -n {namespace} create serviceaccount {name}"),
            ),
            Err(error) => CheckResult::new_unchecked(kind, error),
        }
    }

    /// Returns the node's own errors. They also cover what no user can check, such as its route to
    /// Vault.
    pub(super) fn check_node_reports(&self, has_failed_check: bool) -> Vec<CheckResult> {
        if self.volumes.is_empty() {
            return Vec::new();
        }
        let fix = if has_failed_check {
            "Fix the first failed check"
        } else {
            "Follow the advice in the node's message. The node retries within two minutes"
        };
        let mut checks: Vec<_> = self
            .volumes
            .iter()
            .filter_map(|volume| check_staleness(volume, fix))
            .collect();
        if !self.is_mounted {
            checks.push(self.check_failed_mounts(fix));
        } else if checks.is_empty() {
            checks.push(CheckResult::new_passed(
                CheckKind::Node,
                "no mount is failing",
            ));
        }
        checks
    }

    /// Reports the latest FailedMount event of a volume that is still not mounted.
    fn check_failed_mounts(&self, fix: &str) -> CheckResult {
        let events = match &self.failed_mount_events {
            Ok(events) => events,
            Err(error) => return CheckResult::new_unchecked(CheckKind::Node, error),
        };
        let latest = events
            .iter()
            .filter(|event| !self.is_for_mounted_volume(event))
            .max_by_key(|event| &event.last_timestamp);
        let Some(message) = latest.and_then(|event| event.message.as_deref()) else {
            return CheckResult::new_unchecked(
                CheckKind::Node,
                "the pod is waiting, and no mount has failed recently",
            );
        };
        // Kubelet prefixes the driver's message with "rpc error: code = ... desc = ".
        let description = message
            .split_once(" desc = ")
            .map_or(message, |(_, description)| description);
        CheckResult::new_failed(CheckKind::Node, format!("FailedMount: {description}"), fix)
    }

    /// Kubelet names the volume only in the event's message.
    fn is_for_mounted_volume(&self, event: &Event) -> bool {
        let message = event.message.as_deref().unwrap_or_default();
        self.volumes.iter().any(|volume| {
            volume.report.is_some() && message.contains(&format!("for volume {:?}", volume.name))
        })
    }
}

fn check_staleness(volume: &ObservedVolume, fix: &str) -> Option<CheckResult> {
    let status = &volume.report.as_ref()?.status;
    let error = status.error.as_ref()?;
    let since = status
        .stale_since
        .as_ref()
        .map_or_default(|time| format!(" since {time}"));
    Some(CheckResult::new_failed(
        CheckKind::Node,
        format!("volume {} is stale{since}: {error}", volume.name),
        fix,
    ))
}
