//! The state of a pod that has volumes on this node, and its record in the state store.

mod refresh;
mod report;
mod secret_sync;
mod worker;

use std::io;

use keymount_api::PodRef;
use keymount_secrets::{LeaseDisposal, SecretSet};
use serde::{Deserialize, Serialize};

pub(crate) use self::worker::PodWorker;
use crate::context::NodeContext;
use crate::filesystem::TargetPath;
use crate::volume::Volume;

/// The volumes and secrets of one pod.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PodState {
    #[serde(rename = "pod")]
    pub pod: PodRef,
    #[serde(rename = "holder")]
    pub secrets: SecretSet,
    #[serde(rename = "volumes")]
    pub volumes: Vec<Volume>,
    #[serde(skip)]
    task_status: TaskStatus,
}

/// The status of the background task of a [`PodWorker`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum TaskStatus {
    /// There is no task, because the pod has no volumes.
    #[default]
    Idle,
    Running,
    /// The pod has been handed over to the next process, and must not be modified.
    Stopped,
}

impl PodState {
    pub(crate) fn find_volume(&self, target: &TargetPath) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.target == *target)
    }

    pub(crate) fn find_volume_mut(&mut self, target: &TargetPath) -> Option<&mut Volume> {
        self.volumes
            .iter_mut()
            .find(|volume| volume.target == *target)
    }

    /// Saves the pod's record, or removes it if the pod has no volumes.
    pub(crate) fn try_save_record(&self, node: &NodeContext) -> io::Result<()> {
        if self.volumes.is_empty() {
            node.pod_store.remove_record(&self.pod.uid);
            return Ok(());
        }
        node.pod_store.save_record(&self.pod.uid, self)
    }

    /// Calls [`Self::try_save_record`], and logs a failure.
    pub(crate) fn save_record(&self, node: &NodeContext) {
        if let Err(error) = self.try_save_record(node) {
            tracing::error!(
                pod = %self.pod,
                %error,
                "cannot record the pod; a restart would issue its secrets again"
            );
        }
    }

    /// Removes a volume from the state, and releases the tokens that only it used for revocation.
    pub(crate) fn remove_volume(&mut self, target: &TargetPath, node: &NodeContext) {
        let Some(index) = self
            .volumes
            .iter()
            .position(|volume| volume.target == *target)
        else {
            return;
        };
        let volume = self.volumes.remove(index);
        self.secrets
            .release_volume(&volume.compute_id(), LeaseDisposal::Revoke);
        if self.volumes.iter().all(|other| other.class != volume.class) {
            node.statuses.enqueue_delete(&self.pod, &volume.class);
        }
        self.save_record(node);
        if self.volumes.is_empty() {
            // This also releases the tokens of retired leases.
            self.secrets = SecretSet::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use keymount_secrets::StateStore;

    use super::*;

    /// Asserts that the format 1 record in the fixture `directory` is read with nothing lost.
    fn assert_record_round_trips(directory: &str) {
        let path = format!(
            "{}/../../tests/state-1/{directory}",
            env!("CARGO_MANIFEST_DIR")
        );
        let store = StateStore::open(path.into()).unwrap();
        let expected = store.load_records::<serde_json::Value>().unwrap();
        let parsed = store.load_records::<PodState>().unwrap();
        assert_eq!(expected.len(), 1);
        assert_eq!(serde_json::json!(parsed), serde_json::json!(expected));
    }

    #[test]
    fn pod_record_round_trips() {
        assert_record_round_trips("pods");
    }

    #[test]
    fn every_stored_pod_variant_round_trips() {
        assert_record_round_trips("pod-variants");
    }
}
