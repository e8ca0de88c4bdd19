//! Reports the health of a pod's volumes as Events, pod statuses and metrics.

use std::time::SystemTime;

use keymount_api::event::EventReason;
use keymount_api::{ObjectVersion, PodRef, VolumeReport, VolumeStatus};
use keymount_common::clock;
use keymount_plan::VolumeLayout;
use keymount_secrets::{SecretHealth, Staleness};

use super::PodState;
use crate::context::NodeContext;
use crate::metrics::VolumeMetrics;
use crate::volume::{Volume, VolumeStep};

/// The oldest ongoing failure of a volume.
struct VolumeFailure {
    staleness: Staleness,
    /// The step that failed, or `None` if a secret cannot be refreshed.
    step: Option<VolumeStep>,
}

impl PodState {
    /// Reports each change of a started volume to the API server, and returns the gauge inputs.
    pub(super) fn report_volumes(&mut self, node: &NodeContext) -> Vec<VolumeMetrics> {
        let mut metrics = Vec::with_capacity(self.volumes.len());
        let mut reported_classes = Vec::new();
        for volume in self.volumes.iter_mut().filter(|volume| volume.is_started) {
            let health = self.secrets.compute_health(&volume.compute_id());
            let failure = find_oldest_failure(volume, &health);
            emit_event_on_change(node, &self.pod, volume, failure.as_ref());

            let staleness = failure.map(|failure| failure.staleness);
            metrics.push(VolumeMetrics {
                namespace: self.pod.namespace.clone(),
                stale_since: staleness.as_ref().map(|staleness| staleness.since),
                nearest_expiry: health.nearest_expiry,
            });
            // Volumes of the same class share one pod status.
            if !reported_classes.contains(&&volume.class) {
                node.statuses
                    .enqueue_write(build_report(&self.pod, volume, &health, staleness));
                reported_classes.push(&volume.class);
            }
        }
        metrics
    }
}

fn find_oldest_failure(volume: &Volume, health: &SecretHealth) -> Option<VolumeFailure> {
    let step_failures = volume
        .runtime
        .failed_steps
        .iter()
        .map(|(step, staleness)| VolumeFailure {
            staleness: staleness.clone(),
            step: Some(*step),
        });
    let secret_failure = health.stale.as_ref().map(|stale| VolumeFailure {
        staleness: Staleness {
            since: stale.since,
            message: format!("{}: {}", volume.describe_origin(), stale.message),
        },
        step: None,
    });
    step_failures
        .chain(secret_failure)
        .min_by(|left, right| left.staleness.cmp(&right.staleness))
}

/// Emits an Event if `failure` differs from the one that the previous Event reported.
fn emit_event_on_change(
    node: &NodeContext,
    pod: &PodRef,
    volume: &mut Volume,
    failure: Option<&VolumeFailure>,
) {
    let error = failure.map(|failure| &failure.staleness.message);
    if error == volume.runtime.reported_error.as_ref() {
        return;
    }
    let (reason, message) = match failure {
        None => (
            EventReason::SecretsRecovered,
            format!("{} refreshes again", volume.describe_origin()),
        ),
        Some(VolumeFailure {
            staleness,
            step: Some(VolumeStep::SyncSecrets),
        }) => (EventReason::SecretSyncFailed, staleness.message.clone()),
        Some(VolumeFailure { staleness, .. }) => (
            EventReason::SecretsStale,
            format!("The pod keeps its files. {}", staleness.message),
        ),
    };
    tracing::warn!(%pod, "{message}");
    node.emit_pod_event(pod, reason, &message);
    volume.runtime.reported_error = error.cloned();
}

fn build_report(
    pod: &PodRef,
    volume: &Volume,
    health: &SecretHealth,
    staleness: Option<Staleness>,
) -> VolumeReport {
    let format_time = |time: Option<SystemTime>| time.map(clock::format_rfc3339);
    // Only a process that has the secrets in its environment needs a rollout to get new ones.
    let rollout_at = if volume.layout() == VolumeLayout::Variables {
        health.rollout_at
    } else {
        None
    };
    let objects = volume
        .versions
        .iter()
        .map(|(id, version)| ObjectVersion {
            id: id.clone(),
            version: version.clone(),
        })
        .collect();
    VolumeReport {
        pod: pod.clone(),
        class: volume.class.clone(),
        secret_names: volume.list_secret_names(),
        target_path: volume.target.path().display().to_string(),
        objects,
        status: VolumeStatus {
            expires_at: format_time(health.final_expiry),
            stale_since: format_time(staleness.as_ref().map(|staleness| staleness.since)),
            error: staleness.map(|staleness| staleness.message),
            changed_at: format_time(volume.changed_at),
            rollout_at: format_time(rollout_at),
            handled_refresh_requests: volume.handled_refresh_requests.format_list(),
            login_error: volume.login_error.clone(),
        },
    }
}
