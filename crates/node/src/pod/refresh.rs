//! One refresh of a running pod: class edits, refresh requests, due secrets and changed files.

use std::time::SystemTime;

use keymount_common::clock;
use keymount_secrets::RefreshMode;

use super::PodState;
use crate::context::NodeContext;
use crate::volume::{PodContext, RenderPhase, Volume, VolumeStep};

impl PodState {
    /// Applies class edits and refresh requests, refreshes due secrets, and rewrites changed files.
    pub(super) async fn refresh_volumes(&mut self, node: &NodeContext, mut mode: RefreshMode) {
        self.remove_unmounted_volumes(node);
        let requested_at = self.apply_updates(node).await;
        if matches!(mode, RefreshMode::Scheduled) {
            if let Some(requested_at) = requested_at {
                mode = RefreshMode::Forced(requested_at);
            } else if !self.secrets.notifier.take_unsaved_changes()
                && !is_due(self.compute_next_refresh_time())
            {
                return;
            }
        }

        let has_changed_secrets = self
            .secrets
            .refresh_due_secrets(&node.secret_manager, mode)
            .await;
        for index in 0..self.volumes.len() {
            let volume = &self.volumes[index];
            if is_due(volume.runtime.render_due_at)
                || (has_changed_secrets && volume.plan().is_some())
            {
                self.rewrite_volume(index, node).await;
            }
        }
        for kind in self.secrets.notifier.take_failures() {
            node.metrics.record_refresh_failure(kind.as_str());
        }
        self.save_record(node);
    }

    /// Returns the earliest time at which a secret or a volume is due.
    pub(super) fn compute_next_refresh_time(&self) -> Option<SystemTime> {
        let render_times = self
            .volumes
            .iter()
            .filter_map(|volume| volume.runtime.render_due_at);
        render_times
            .chain(self.secrets.compute_next_refresh_time())
            .min()
    }

    /// Removes the volumes that kubelet has unmounted itself, as it does after losing its records.
    fn remove_unmounted_volumes(&mut self, node: &NodeContext) {
        let unmounted_targets: Vec<_> = self
            .volumes
            .iter()
            .filter(|volume| matches!(volume.target.is_mounted(), Ok(false)))
            .map(|volume| volume.target.clone())
            .collect();
        for target in unmounted_targets {
            self.remove_volume(&target, node);
        }
    }

    /// Applies new class edits and refresh requests, and returns when the latest was observed.
    async fn apply_updates(&mut self, node: &NodeContext) -> Option<SystemTime> {
        let mut latest_update = None;
        for volume in &mut self.volumes {
            let mut context = PodContext {
                node,
                pod: &self.pod,
                secrets: &mut self.secrets,
            };
            latest_update = latest_update.max(volume.apply_updates(&mut context).await);
        }
        latest_update
    }

    async fn rewrite_volume(&mut self, index: usize, node: &NodeContext) {
        let (volume, mut context) = self.borrow_volume(index, node);
        let rendered = volume
            .render_files(&mut context, RenderPhase::Refresh)
            .await;
        // The record precedes the files: after a crash, a credential without a record is revoked.
        self.save_record(node);

        let (volume, context) = self.borrow_volume(index, node);
        let result = match rendered {
            Ok(rendered) => volume.write_files(rendered, &context).await,
            Err(error) => Err(error),
        };
        volume.record_step_result(VolumeStep::WriteFiles, &result, node);
    }

    fn borrow_volume<'a>(
        &'a mut self,
        index: usize,
        node: &'a NodeContext,
    ) -> (&'a mut Volume, PodContext<'a>) {
        let context = PodContext {
            node,
            pod: &self.pod,
            secrets: &mut self.secrets,
        };
        (&mut self.volumes[index], context)
    }
}

fn is_due(deadline: Option<SystemTime>) -> bool {
    deadline.is_some_and(|deadline| deadline <= clock::now())
}
