//! Prepares the requests that have the controller write a pod's `secretObjects`.

use keymount_api::secret_sync::SecretSyncRequest;

use super::PodState;
use crate::context::NodeContext;
use crate::controller_client::SecretSyncError;
use crate::error::VolumeError;
use crate::filesystem::TargetPath;

/// A snapshot of one volume's files, which can be sent without holding the pod's lock.
pub(super) struct PendingSecretSync {
    class: String,
    /// `None` if an edit has removed the `secretObjects` that the pod was waiting for.
    request: Option<SecretSyncRequest>,
}

impl PendingSecretSync {
    pub(super) async fn send_request(self, node: &NodeContext) -> Result<(), VolumeError> {
        let Some(request) = &self.request else {
            return Ok(());
        };
        let result = node.controller.sync_secrets(request).await;
        result.map_err(|source| VolumeError::SecretSync {
            class: self.class,
            source,
        })
    }
}

impl PodState {
    pub(super) fn list_unsynced_targets(&self) -> Vec<TargetPath> {
        self.volumes
            .iter()
            .filter(|volume| volume.needs_secret_sync())
            .map(|volume| volume.target.clone())
            .collect()
    }

    /// Takes a snapshot of the volume at `target`, or returns `None` if it has been removed.
    pub(super) fn begin_secret_sync(
        &mut self,
        target: &TargetPath,
    ) -> Result<Option<PendingSecretSync>, VolumeError> {
        let Some(volume) = self
            .volumes
            .iter_mut()
            .find(|volume| volume.target == *target)
        else {
            return Ok(None);
        };
        let class = volume.class.clone();
        if !volume.is_started && volume.has_missing_files() {
            return Err(VolumeError::SecretSync {
                class,
                source: SecretSyncError::ClassChanged,
            });
        }
        let request = if volume.has_secret_objects() {
            Some(volume.build_secret_sync_request(&self.pod, &self.secrets)?)
        } else {
            None
        };
        volume.secret_sync_due = false;
        Ok(Some(PendingSecretSync { class, request }))
    }
}
