//! Renders the files of a volume from its source, and writes them to its tmpfs.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, SystemTime};

use keymount_api::ClassSpec;
use keymount_api::event::EventReason;
use keymount_common::{clock, text};
use keymount_plan::{FileName, SecretFile, VolumeLayout};
use keymount_secrets::{ErrorKind, RenderRequest, RenderResult};

use super::{PodContext, Volume, VolumeSource};
use crate::error::VolumeError;
use crate::filesystem::{FileDigests, run_blocking};

const WRITE_RETRY_DELAY: Duration = Duration::from_secs(10);
const MAX_QUOTED_PROVIDER_BYTES: usize = 64;

/// Whether a render is for a new or an existing volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RenderPhase {
    /// A pod that waits for its files gets all of them or none.
    InitialMount,
    /// The outputs that succeed are written even if others fail.
    Refresh,
}

/// The files that are in the volume after a write.
struct WrittenFiles {
    files: Vec<SecretFile>,
    /// The sorted names of the files whose content has changed.
    changed_names: Vec<FileName>,
    digests: FileDigests,
}

impl Volume {
    /// Produces the volume's files, from its Plan or by calling its provider plug-in.
    pub(crate) async fn render_files(
        &mut self,
        context: &mut PodContext<'_>,
        phase: RenderPhase,
    ) -> Result<RenderResult, VolumeError> {
        self.runtime.render_due_at = None;
        let node = context.node;
        match &self.source {
            None => Ok(RenderResult::default()),
            Some(VolumeSource::Vault(plan)) => {
                if let VolumeLayout::Writable {
                    restore_deleted: true,
                    ..
                } = plan.layout
                {
                    self.runtime.render_due_at =
                        Some(clock::now() + plan.refresh_policy.poll_interval);
                }
                let is_initial = phase == RenderPhase::InitialMount && plan.blocking;
                let is_synced_file =
                    |name: &str| ClassSpec::is_file_synced(&self.secret_objects, name);
                let request = RenderRequest {
                    volume_id: &self.compute_id(),
                    plan,
                    env: &context.build_pod_info().build_template_environment(),
                    is_initial,
                    is_synced_file: self.has_secret_objects().then_some(&is_synced_file),
                };
                let rendered = context
                    .secrets
                    .render_plan(&node.secret_manager, request)
                    .await;
                match rendered.failure {
                    Some(source) if is_initial => Err(VolumeError::Render {
                        origin: self.describe_origin(),
                        source,
                    }),
                    _ => Ok(rendered),
                }
            }
            Some(VolumeSource::Plugin(plugin)) => {
                let jittered_interval =
                    plugin.refresh_interval.mul_f64(0.9 + fastrand::f64() * 0.2);
                self.runtime.render_due_at = Some(clock::now() + jittered_interval);
                let response = plugin
                    .call_mount(
                        &node.config.provider_dirs,
                        &self.target,
                        &self.provider_data,
                        &self.versions,
                    )
                    .await
                    .map_err(|source| VolumeError::Provider {
                        provider: text::truncate_bytes(&plugin.name, MAX_QUOTED_PROVIDER_BYTES)
                            .to_owned(),
                        source,
                    })?;
                self.secret_sync_due |=
                    response.versions != self.versions && self.has_secret_objects();
                self.versions = response.versions;
                Ok(RenderResult {
                    files: response.files,
                    ..RenderResult::default()
                })
            }
        }
    }

    /// Writes the `rendered` files and reports what changed. Then returns the render's failure, if
    /// any.
    pub(crate) async fn write_files(
        &mut self,
        rendered: RenderResult,
        context: &PodContext<'_>,
    ) -> Result<(), VolumeError> {
        let WrittenFiles {
            files,
            changed_names,
            digests,
        } = match self.write_to_tmpfs(rendered.files).await {
            Ok(written) => written,
            Err(error) => {
                self.runtime.render_due_at = Some(clock::now() + WRITE_RETRY_DELAY);
                return Err(error.into());
            }
        };
        self.digests = digests;

        let now = clock::now();
        if !self.uses_plugin() {
            self.update_versions(&files, &changed_names, now);
        }
        // Only a complete render shows which files the class no longer produces.
        if rendered.failure.is_none() && self.source.is_some() {
            let previous_files = self
                .current_files
                .replace(BTreeMap::new())
                .unwrap_or_default();
            self.report_missing_files(previous_files, &files, context);
        }
        if let Some(current_files) = &mut self.current_files {
            for file in files
                .iter()
                .filter(|file| !rendered.retired_files.contains(&file.name))
            {
                current_files.insert(file.name.clone(), file.per_pod);
            }
        }
        self.secret_sync_due |= changed_names.iter().any(|name| self.is_file_synced(name));

        if self.is_started && !changed_names.is_empty() {
            self.changed_at = Some(now);
            self.report_rotation(&changed_names, context);
        }
        if let Some(read_at) = rendered.peer_read_at {
            let message = format!(
                "Vault is unreachable, so the pod starts with another replica's values, read at {}",
                clock::format_rfc3339(read_at)
            );
            context.emit_event(EventReason::StartedDuringOutage, &message);
        }
        match rendered.failure {
            Some(source) => Err(VolumeError::Render {
                origin: self.describe_origin(),
                source,
            }),
            None => Ok(()),
        }
    }

    async fn write_to_tmpfs(&self, files: Vec<SecretFile>) -> io::Result<WrittenFiles> {
        let target = self.target.clone();
        let layout = self.layout();
        let fs_group = self.fs_group;
        let mut digests = self.digests.clone();
        // A plug-in that returns no files has written them to the target itself.
        let is_written_by_plugin = self.uses_plugin() && files.is_empty();
        run_blocking(move || {
            if is_written_by_plugin {
                let names = target.list_files()?;
                let files = names
                    .into_iter()
                    .map(|name| SecretFile::new(name, 0, Vec::new()))
                    .collect();
                return Ok(WrittenFiles {
                    files,
                    changed_names: Vec::new(),
                    digests,
                });
            }
            let changed_names = target.write_files(&files, &layout, fs_group, &mut digests)?;
            Ok(WrittenFiles {
                files,
                changed_names,
                digests,
            })
        })
        .await
    }

    /// Gives each new or changed file a new version: its KV version if that has changed, or `now`.
    ///
    /// A version is never a hash, which would let anyone who can read the status verify guesses.
    fn update_versions(
        &mut self,
        files: &[SecretFile],
        changed_names: &[FileName],
        now: SystemTime,
    ) {
        for file in files {
            let previous_version = self.versions.get(file.name.as_str());
            if previous_version.is_some() && changed_names.binary_search(&file.name).is_err() {
                continue;
            }
            let version = match &file.version {
                Some(version) if Some(version) != previous_version => version.clone(),
                _ => clock::format_rfc3339(now),
            };
            self.versions.insert(file.name.as_str().to_owned(), version);
        }
    }

    /// Reports each of `previous_files` that is not among the new `files`. The pod keeps them.
    fn report_missing_files(
        &mut self,
        mut previous_files: BTreeMap<FileName, bool>,
        files: &[SecretFile],
        context: &PodContext<'_>,
    ) {
        for file in files {
            previous_files.remove(&file.name);
        }
        if previous_files.is_empty() {
            return;
        }
        let names = text::format_quoted_list(previous_files.keys().map(FileName::as_str));
        let message = format!(
            "The pod keeps its files. {}: there is no longer a value for {names}",
            self.describe_origin()
        );
        context.emit_event(EventReason::SecretsStale, &message);
        context
            .node
            .metrics
            .record_refresh_failure(ErrorKind::MissingKey.as_str());
        self.secret_sync_due |= self.has_secret_objects();
    }

    fn report_rotation(&self, changed_names: &[FileName], context: &PodContext<'_>) {
        context
            .node
            .metrics
            .record_rotation(self.get_provider_label(context.node));
        tracing::info!(pod = %context.pod, class = self.class, files = changed_names.len(), "rotated");
        let names = text::format_quoted_list(changed_names.iter().map(FileName::as_str));
        let message = format!("{}: new content in {names}", self.describe_origin());
        context.emit_event(EventReason::SecretsRotated, &message);
    }
}
