//! `NodePublishVolume` and `NodeUnpublishVolume`.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_common::clock;
use keymount_plan::injected_volume::VolumeKind;

use super::CsiDriver;
use crate::error::VolumeError;
use crate::filesystem::{TargetPath, run_blocking};
use crate::pod::{PodState, PodWorker};
use crate::request::{PublishRequest, UnpublishRequest};
use crate::volume::{PodContext, RenderPhase, Volume, VolumeStep};

/// A mount proceeds without a permit after this time, so that slow mounts cannot block the others.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The result of the part of a publish that holds the pod's lock.
struct MountAttempt {
    /// The `provider` label of the metrics.
    provider: String,
    status: MountStatus,
}

enum MountStatus {
    Ready,
    /// The files are written, but the pod must not start until its `secretObjects` exist.
    AwaitingSecretSync,
    Failed(VolumeError),
}

impl CsiDriver {
    /// Mounts a volume, writes its files, and has the controller write its `secretObjects`.
    pub(crate) async fn publish_volume(
        self: Arc<Self>,
        request: PublishRequest,
    ) -> Result<(), VolumeError> {
        if request.kind == VolumeKind::Wrapper {
            return self.publish_env_binary(request).await;
        }
        let started_at = Instant::now();
        let target = request.target.clone();
        let pod = request.pod.clone();
        let worker = self.get_or_create_worker(pod.uid.clone());

        let Some(attempt) = self.ensure_mounted(&worker, &target, request).await? else {
            return Ok(());
        };
        let result = match attempt.status {
            MountStatus::Ready => Ok(()),
            MountStatus::AwaitingSecretSync => {
                worker.sync_secret_objects(&self.node, &target).await
            }
            MountStatus::Failed(error) => Err(error),
        };

        self.node
            .metrics
            .record_publish(&attempt.provider, started_at.elapsed(), &result);
        match &result {
            Ok(()) => tracing::info!(%pod, took = ?started_at.elapsed(), "mounted"),
            Err(error) => tracing::warn!(%pod, "cannot mount: {error}"),
        }
        result
    }

    /// Mounts the volume unless it is already usable, and wakes the pod's worker.
    ///
    /// Returns `None` for kubelet's periodic republish of a volume that has started.
    async fn ensure_mounted(
        &self,
        worker: &Arc<PodWorker>,
        target: &TargetPath,
        request: PublishRequest,
    ) -> io::Result<Option<MountAttempt>> {
        let mut state = worker.lock_state().await;
        state.pod = request.pod.clone();
        state.secrets.identity = request.identity.clone();

        let attempt = if is_volume_usable(&state, target)? {
            self.republish_volume(&mut state, request);
            // Kubelet is retrying if the Secret sync of an earlier call has failed.
            let unstarted_volume = state
                .find_volume(target)
                .filter(|volume| !volume.is_started);
            unstarted_volume.map(|volume| MountAttempt {
                provider: volume.get_provider_label(&self.node).to_owned(),
                status: MountStatus::AwaitingSecretSync,
            })
        } else {
            state.remove_volume(target, &self.node);
            // Removing the pod's last volume has reset the secret set.
            state.secrets.identity = request.identity.clone();
            let _permit = tokio::time::timeout(PERMIT_TIMEOUT, self.mount_permits.acquire()).await;
            // The future is boxed, so that a republish does not allocate its memory.
            Some(Box::pin(self.mount_new_volume(&mut state, request)).await)
        };
        worker.wake_task(&mut state, &self.node);
        Ok(attempt)
    }

    /// Mounts a volume for the first time.
    ///
    /// A failure is rolled back completely, because kubelet may never unpublish the volume.
    async fn mount_new_volume(
        &self,
        state: &mut PodState,
        request: PublishRequest,
    ) -> MountAttempt {
        let target = request.target.clone();
        let mut volume = Volume::new(request, &self.node);
        let mut context = PodContext {
            node: &self.node,
            pod: &state.pod,
            secrets: &mut state.secrets,
        };
        let populated = populate_volume(&mut volume, &mut context).await;

        let provider = volume.get_provider_label(&self.node).to_owned();
        let needs_secret_sync = volume.has_secret_objects();
        volume.is_started = !needs_secret_sync;
        state.volumes.reserve_exact(1);
        state.volumes.push(volume);
        // These failures count as publish errors, and not as refresh failures.
        state.secrets.notifier.take_failures();

        let status = match populated.and_then(|()| self.commit_mount(state, &target)) {
            Ok(()) if needs_secret_sync => MountStatus::AwaitingSecretSync,
            Ok(()) => MountStatus::Ready,
            Err(error) => match self.roll_back_mount(state, target).await {
                Ok(()) => MountStatus::Failed(error),
                Err(rollback_error) => MountStatus::Failed(rollback_error.into()),
            },
        };
        MountAttempt { provider, status }
    }

    /// Saves the record first, so that a volume that is marked complete always has a record of its
    /// leases.
    fn commit_mount(&self, state: &PodState, target: &TargetPath) -> Result<(), VolumeError> {
        state.try_save_record(&self.node)?;
        target.mark_complete()?;
        Ok(())
    }

    /// Releases the volume's tokens for revocation, and unmounts it.
    async fn roll_back_mount(&self, state: &mut PodState, target: TargetPath) -> io::Result<()> {
        state.remove_volume(&target, &self.node);
        run_blocking(move || target.remove_mount()).await
    }

    /// Stores kubelet's fresh tokens, or adopts a volume that another driver has mounted.
    ///
    /// This cannot fail, because after an error kubelet would forget a volume that a pod is using.
    fn republish_volume(&self, state: &mut PodState, request: PublishRequest) {
        match state.find_volume_mut(&request.target) {
            // The built-in provider takes its tokens from the identity.
            Some(volume) if volume.plan().is_some() => {}
            Some(volume) => volume.provider_data = request.provider_data,
            None => self.adopt_volume(state, request),
        }
        state.save_record(&self.node);
    }

    fn adopt_volume(&self, state: &mut PodState, request: PublishRequest) {
        tracing::info!(pod = %request.pod, class = request.class, "taking over a mounted volume");
        let mut volume = Volume::new(request, &self.node);
        volume.is_started = true;
        // The pod's worker loads a class when the watch has found it.
        if volume.kind == VolumeKind::Injected {
            let context = PodContext {
                node: &self.node,
                pod: &state.pod,
                secrets: &mut state.secrets,
            };
            let result = volume.load_annotations(&context);
            volume.record_step_result(VolumeStep::LoadSource, &result, &self.node);
            volume.runtime.render_due_at = Some(clock::now());
        }
        state.volumes.push(volume);
    }

    /// Bind-mounts the directory that holds `keymount-env`. Such a volume has no state.
    async fn publish_env_binary(
        self: Arc<Self>,
        request: PublishRequest,
    ) -> Result<(), VolumeError> {
        let worker = self.get_or_create_worker(request.pod.uid);
        let _state = worker.lock_state().await;
        run_blocking(move || request.target.bind_directory(&self.env_binary_directory)).await?;
        Ok(())
    }

    /// Unmounts a volume, and releases the tokens that only it used for revocation.
    pub(crate) async fn unpublish_volume(
        self: Arc<Self>,
        request: UnpublishRequest,
    ) -> Result<(), VolumeError> {
        let UnpublishRequest { target, pod_uid } = request;
        let worker = self.get_or_create_worker(pod_uid);
        let mut state = worker.lock_state().await;

        let mounted_target = target.clone();
        let result = run_blocking(move || mounted_target.remove_mount()).await;
        self.node.metrics.record_unpublish(&result);
        result?;

        state.remove_volume(&target, &self.node);
        worker.wake_task(&mut state, &self.node);
        tracing::info!(target = %target.path().display(), "unmounted");
        Ok(())
    }
}

/// Whether `target` already has files that the pod can run on.
fn is_volume_usable(state: &PodState, target: &TargetPath) -> io::Result<bool> {
    // The record takes precedence over the contents, because a pod may empty a writable volume.
    match state.find_volume(target) {
        Some(volume) => {
            Ok((volume.is_started || !volume.has_missing_files()) && target.is_mounted()?)
        }
        None => target.is_complete(),
    }
}

/// Loads the volume's source, mounts its tmpfs, renders its files and writes them.
async fn populate_volume(
    volume: &mut Volume,
    context: &mut PodContext<'_>,
) -> Result<(), VolumeError> {
    volume.load_initial_source(context).await?;

    let target = volume.target.clone();
    let layout = volume.layout();
    let fs_group = volume.fs_group;
    let create_tmpfs = run_blocking(move || target.create_tmpfs(&layout, fs_group));
    let rendered = if volume.uses_plugin() {
        // A plug-in may write to the target itself, so the tmpfs must be mounted first.
        create_tmpfs.await?;
        volume
            .render_files(context, RenderPhase::InitialMount)
            .await?
    } else {
        let (created, rendered) = tokio::join!(
            create_tmpfs,
            volume.render_files(context, RenderPhase::InitialMount)
        );
        created?;
        rendered?
    };

    let result = volume.write_files(rendered, context).await;
    // A render error reaches this point only if the pod does not wait for its files.
    if matches!(result, Err(VolumeError::Render { .. })) {
        volume.record_step_result(VolumeStep::WriteFiles, &result, context.node);
        return Ok(());
    }
    result
}
