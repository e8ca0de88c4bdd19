//! The state of one Application that outlasts a reconcile, and that its stages share.

use std::sync::Arc;
use std::time::Instant;

use crate::context::ApplicationContext;
use crate::inventory::{Inventory, InventoryEntry};
use crate::model::application_id::ApplicationId;
use crate::model::desired_state::DesiredState;
use crate::progress::SyncError;
use crate::registry::prune_barrier::{AppliedChild, ChildSyncState};
use crate::render::RenderOutput;
use crate::render::worker::RenderWorker;
use crate::status::writer::StatusWriter;
use crate::util::compute_transient_hash;

/// Everything that the status is computed from, apart from the running sync operation.
pub(crate) struct ApplicationState {
    pub(crate) renderer: RenderWorker,
    pub(crate) inventory: Inventory,
    pub(crate) status_writer: StatusWriter,
    pub(crate) sync_record: SyncRecord,
    /// When a prune last ran without having to wait. `None` if one is due.
    pub(crate) pruned_at: Option<Instant>,
    /// Why the last self-heal failed.
    pub(crate) self_heal_error: Option<SyncError>,
}

/// What this process remembers of finished syncs.
#[derive(Default)]
pub(crate) struct SyncRecord {
    /// The last render that was synced.
    pub(crate) synced_hashes: Option<ManifestHashes>,
    /// The render whose sync has used up its retries.
    pub(crate) abandoned_render: Option<RenderIdentity>,
    /// The generation whose manual sync has finished.
    pub(crate) served_generation: Option<i64>,
    /// When the last sync ended, if it succeeded.
    pub(crate) succeeded_at: Option<Instant>,
}

/// The hashes of the manifests of one render.
#[derive(Clone, Copy)]
pub(crate) struct ManifestHashes {
    pub(crate) all_resources: u64,
    pub(crate) hooks: u64,
}

/// Identifies a render by its inputs and its result.
#[derive(PartialEq)]
pub(crate) struct RenderIdentity {
    inputs: String,
    resources_hash: u64,
}

impl RenderIdentity {
    pub(crate) fn from_output(output: &RenderOutput) -> Self {
        Self {
            inputs: output.format_inputs(),
            resources_hash: output.desired.hash_resources(),
        }
    }
}

impl SyncRecord {
    /// Returns whether the manual sync of `generation` has finished.
    pub(crate) fn has_finished_manual_sync(&self, generation: i64) -> bool {
        self.served_generation >= Some(generation)
    }
}

impl ApplicationState {
    /// Returns a handle on the desired state, which does not borrow `self`.
    pub(crate) fn clone_desired_state(&self) -> Option<Arc<DesiredState>> {
        self.renderer.desired().cloned()
    }

    pub(crate) fn owns_any_resource(&self) -> bool {
        self.inventory.values().any(InventoryEntry::is_owned)
    }

    /// Returns whether a sync of `output` has succeeded.
    pub(crate) fn is_synced(&self, output: &RenderOutput) -> bool {
        let synced_hashes = self.sync_record.synced_hashes;
        output.format_inputs() == self.status_writer.synced_inputs
            && synced_hashes
                .is_none_or(|hashes| hashes.all_resources == output.desired.hash_resources())
    }

    pub(crate) fn mark_synced(&mut self, output: &RenderOutput) {
        self.status_writer.synced_inputs = output.format_inputs();
        self.sync_record.synced_hashes = Some(ManifestHashes {
            all_resources: output.desired.hash_resources(),
            hooks: output.desired.hash_hooks(),
        });
    }

    /// Returns whether a sync of the current inputs has used up its retries.
    pub(crate) fn is_sync_abandoned(&self) -> bool {
        match (&self.sync_record.abandoned_render, self.renderer.output()) {
            (Some(abandoned), Some(output)) => abandoned.inputs == output.format_inputs(),
            _ => false,
        }
    }

    /// Tells the other Applications which children are applied, for their prune barriers.
    pub(crate) fn publish_child_state(&self, context: &ApplicationContext, is_syncing: bool) {
        context
            .registry
            .publish_child_state(&context.id, self.compute_child_state(context, is_syncing));
    }

    /// Computes which children are applied as the desired state declares them. Drift does not count,
    /// because no commit can move a resource by it.
    pub(crate) fn compute_child_state(
        &self,
        context: &ApplicationContext,
        is_syncing: bool,
    ) -> ChildSyncState {
        let mut children = ChildSyncState::default();
        let Some(desired) = self.renderer.desired() else {
            return children;
        };
        // The registry never learns of the Applications of another cluster.
        if context.registry.is_standalone() || !context.destination().is_local() {
            return children;
        }
        let mut unapplied_hashes = Vec::new();
        for resource in desired.iter_child_applications() {
            let id = ApplicationId::new(&resource.key.namespace, &resource.key.name);
            let entry = self.inventory.get(&resource.key);
            if let Some(live) = entry.and_then(InventoryEntry::live_summary)
                && !live.is_terminating()
            {
                children.existing.push(AppliedChild {
                    id: id.clone(),
                    generation: live.generation,
                });
            }
            if entry.is_some_and(|entry| entry.applied_hash == Some(resource.manifest_hash)) {
                continue;
            }
            children.outdated.insert(id);
            if entry.is_some_and(|entry| entry.conflict.is_some()) {
                continue;
            }
            children.is_applying = is_syncing;
            if !context.spec.raw.pin_children {
                unapplied_hashes.push(resource.manifest_hash);
            } else if entry.is_none_or(|entry| entry.ownership.uid().is_empty()) {
                // Every commit changes a pinned child, so it counts only until it is first applied.
                unapplied_hashes.push(compute_transient_hash(&resource.key));
            }
        }
        if !unapplied_hashes.is_empty() {
            children.unapplied_fingerprint =
                Some(compute_transient_hash(unapplied_hashes).to_string());
        }
        children
    }
}
