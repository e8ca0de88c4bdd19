//! Hands the node's pods over from one process to the next, without interrupting their leases.

use futures::future::join_all;
use keymount_common::clock;
use keymount_plan::injected_volume::VolumeKind;
use keymount_secrets::{LeaseDisposal, LoadError};

use super::CsiDriver;
use crate::pod::PodState;

impl CsiDriver {
    /// Resumes the pods of the previous process, and releases the tokens that none of them uses.
    pub(crate) async fn resume_pods(&self) -> Result<(), LoadError> {
        // Pods are loaded first: if one record is unreadable, no token may be released.
        let records = self.node.pod_store.load_records::<PodState>()?;
        let tokens = self.node.secret_manager.recover_tokens()?;
        tracing::info!(pods = records.len(), "resuming");

        for mut record in records {
            record
                .secrets
                .resume_renewals(&self.node.secret_manager, &tokens);
            self.resume_volumes(&mut record);
            let worker = self.get_or_create_worker(record.pod.uid.clone());
            let mut state = worker.lock_state().await;
            *state = record;
            worker.wake_task(&mut state, &self.node);
        }
        Ok(())
    }

    fn resume_volumes(&self, record: &mut PodState) {
        for volume in &mut record.volumes {
            if volume.kind == VolumeKind::Class {
                volume.runtime.class_watch = Some(
                    self.node
                        .classes
                        .watch_class(&record.pod.namespace, &volume.class),
                );
                // The upstream driver has run since, and its files are newer than these responses.
                if volume.target.is_from_another_driver() {
                    record
                        .secrets
                        .release_volume(&volume.compute_id(), LeaseDisposal::KeepUntilExpiry);
                }
            }
            // The previous process may have exited between saving the record and acting on it.
            let _ = volume.target.mark_complete();
            volume.runtime.render_due_at = Some(clock::now());
            volume.secret_sync_due = volume.has_secret_objects();
        }
    }

    /// Extends short leases so that they last until the next process runs, and stops every worker.
    pub(crate) async fn prepare_shutdown(&self) {
        let workers = self.pods.collect_live_values();
        join_all(workers.iter().map(|worker| worker.stop_task(&self.node))).await;
    }
}
