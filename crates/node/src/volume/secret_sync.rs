//! The `secretObjects` of a volume, which the controller writes as Kubernetes Secrets.

use std::collections::BTreeMap;
use std::io;

use k8s_openapi::ByteString;
use keymount_api::secret_sync::SecretSyncRequest;
use keymount_api::{ClassSpec, PodRef};
use keymount_common::clock;
use keymount_plan::{FileName, Plan};
use keymount_secrets::SecretSet;

use super::{Volume, VolumeStep};
use crate::context::NodeContext;
use crate::error::VolumeError;

impl Volume {
    pub(crate) fn has_secret_objects(&self) -> bool {
        !self.secret_objects.is_empty()
    }

    pub(crate) fn list_secret_names(&self) -> Vec<String> {
        self.secret_objects
            .iter()
            .map(|secret| secret.secret_name.trim().to_owned())
            .collect()
    }

    pub(super) fn is_file_synced(&self, name: &FileName) -> bool {
        ClassSpec::is_file_synced(&self.secret_objects, name.as_str())
    }

    /// Whether the background task must send the files to the controller.
    ///
    /// An adopted volume is not synced until it has all its files, or a Secret could lose keys.
    pub(crate) fn needs_secret_sync(&self) -> bool {
        self.secret_sync_due && self.is_started && self.current_files.is_some()
    }

    /// Builds the request from the files in the tmpfs.
    ///
    /// The tmpfs has the only copy: the node keeps no file content in memory between retries, and
    /// never sees the content that a plug-in writes to the target itself.
    pub(crate) fn build_secret_sync_request(
        &self,
        pod: &PodRef,
        secrets: &SecretSet,
    ) -> io::Result<SecretSyncRequest> {
        let mut files = BTreeMap::new();
        let mut per_pod_files = Vec::new();
        for (name, &is_per_pod) in self.current_files.iter().flatten() {
            if !self.is_file_synced(name) {
                continue;
            }
            files.insert(
                name.as_str().to_owned(),
                ByteString(self.target.read_file(name)?),
            );
            if is_per_pod {
                per_pod_files.push(name.as_str().to_owned());
            }
        }
        let read_at = secrets.compute_health(&self.compute_id()).read_at;
        Ok(SecretSyncRequest {
            pod: pod.clone(),
            class: self.class.clone(),
            spec_version: self.spec_version.clone(),
            files,
            per_pod_files,
            optional_files: self.plan().map_or_default(Plan::list_optional_files),
            age: read_at.map_or_default(clock::elapsed_since),
            is_pod_starting: !self.is_started,
        })
    }

    pub(crate) fn record_secret_sync_result(
        &mut self,
        result: &Result<(), VolumeError>,
        node: &NodeContext,
    ) {
        match result {
            Ok(()) => self.is_started = true,
            Err(_) => self.secret_sync_due = true,
        }
        self.record_step_result(VolumeStep::SyncSecrets, result, node);
    }
}
