//! Explains why a pod has its secrets or not, by checking each step from the injector to a key.
//!
//! It only reads, with the user's own permissions. It never logs in as the pod, never issues a
//! credential, and keeps no secret value.

mod check;
mod driver_checks;
mod injector_check;
mod kubernetes_checks;
mod lookup;
mod path_checks;
mod policy_checks;
mod role_checks;
mod vault_checks;
mod volume_checks;
mod volume_contents;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use serde::Serialize;

pub use check::{CheckKind, CheckResult, CheckState};
use kubernetes_checks::ObservedPod;
pub use vault_checks::VaultChecker;
pub use volume_contents::{VolumeContents, VolumeItem, VolumeItemKind};

/// The results of all checks for one pod.
#[derive(Serialize)]
pub struct PodExplanation {
    /// The namespace of the pod.
    pub namespace: String,
    /// The name of the pod.
    pub pod: String,
    /// The pod's `status.phase`.
    pub phase: String,
    /// The first failed check.
    pub cause: Option<CheckResult>,
    /// All checks, ordered by kind.
    #[serde(rename = "steps")]
    pub checks: Vec<CheckResult>,
    /// The contents of each mounted volume.
    pub volumes: Vec<VolumeContents>,
}

/// Runs every check for `pod`. A check that the user lacks the permissions for is reported as
/// unchecked.
pub async fn explain_pod(kube: &Client, pod: &Pod, vault_checker: &VaultChecker) -> PodExplanation {
    let observed = ObservedPod::from_cluster(kube, pod).await;
    let vault_checks = join_all(
        observed
            .volumes
            .iter()
            .map(|volume| vault_checker.check_volume(volume, &observed)),
    )
    .await;

    let mut checks = Vec::from_iter(injector_check::check_injection(
        pod,
        !observed.volumes.is_empty(),
    ));
    // Volumes that share a driver, a role or a path produce equal results.
    for check in observed
        .collect_checks()
        .into_iter()
        .chain(vault_checks.into_iter().flatten())
    {
        if !checks.contains(&check) {
            checks.push(check);
        }
    }
    let has_failed_check = checks.iter().any(CheckResult::is_failed);
    checks.extend(observed.check_node_reports(has_failed_check));
    checks.sort_by_key(|check| check.kind);

    PodExplanation {
        namespace: observed.info.namespace.clone(),
        pod: pod.name_any(),
        phase: observed.phase.clone(),
        cause: checks.iter().find(|check| check.is_failed()).cloned(),
        volumes: observed
            .volumes
            .iter()
            .filter_map(|volume| VolumeContents::from_volume(volume, pod))
            .collect(),
        checks,
    }
}
