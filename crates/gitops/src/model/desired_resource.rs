//! One resource of the desired state.

use std::sync::Arc;

use keymount_api::application_status::ResourceKey;
use keymount_common::object::str_or_empty;
use serde_json::Value;

use super::sync_annotations::{HookDeletePolicy, SyncAnnotations, SyncPhase, SyncStage};
use crate::cluster::api_resource::ApiResource;
use crate::ssa::field_path::FieldPath;
use crate::util::compute_transient_hash;

/// An object that should exist, and the stages in which a sync applies it.
#[derive(Clone)]
pub(crate) struct DesiredResource {
    pub(crate) key: ResourceKey,
    pub(crate) version: String,
    /// `None` while the cluster does not serve this version of its kind.
    pub(crate) api_resource: Option<Arc<ApiResource>>,
    /// The manifest as JSON text, which needs a tenth of the memory of a parsed value.
    manifest_json: Arc<str>,
    pub(crate) manifest_hash: u64,
    /// In execution order, and never empty. Only a hook has several.
    pub(crate) stages: Vec<SyncStage>,
    /// `None` unless it is a hook.
    pub(crate) hook: Option<HookDeletePolicy>,
    /// The sync option `Force`.
    pub(crate) force: bool,
    /// The sync option `PruneLast`.
    pub(crate) prune_last: bool,
    /// The fields with a chart's random values, if the values that were applied are no longer known.
    /// They keep their live values.
    pub(crate) nondeterministic_paths: Vec<FieldPath>,
}

impl DesiredResource {
    pub(crate) fn new(
        key: ResourceKey,
        api_resource: Option<Arc<ApiResource>>,
        manifest: &Value,
        annotations: SyncAnnotations,
    ) -> Self {
        let api_version = str_or_empty(&manifest["apiVersion"]);
        let mut resource = Self {
            key,
            version: api_version.rsplit('/').next().unwrap_or_default().into(),
            api_resource,
            manifest_json: Arc::default(),
            manifest_hash: 0,
            stages: annotations.stages,
            hook: annotations.hook,
            force: annotations.options.force,
            prune_last: annotations.options.prune_last,
            nondeterministic_paths: Vec::new(),
        };
        resource.set_manifest(manifest);
        resource
    }

    pub(crate) fn parse_manifest(&self) -> Value {
        serde_json::from_str(&self.manifest_json).unwrap_or_default()
    }

    pub(crate) fn set_manifest(&mut self, manifest: &Value) {
        self.manifest_json = manifest.to_string().into();
        self.manifest_hash = compute_transient_hash(&self.manifest_json);
    }

    pub(crate) fn is_hook(&self) -> bool {
        self.hook.is_some()
    }

    pub(crate) fn first_stage(&self) -> SyncStage {
        self.stages[0]
    }

    /// Moves the resource forward to `stage`, unless that is later or after the Sync phase.
    pub(crate) fn advance_to_stage(&mut self, stage: SyncStage) {
        if stage.phase <= SyncPhase::Sync && stage < self.first_stage() {
            self.stages[0] = stage;
        }
    }
}

/// Returns whether the object `key` is one run of a program, which is replaced rather than updated.
pub(crate) fn is_run_to_completion(key: &ResourceKey) -> bool {
    matches!(
        key.group_kind(),
        ("batch", "Job") | ("", "Pod") | ("argoproj.io", "Workflow")
    )
}
