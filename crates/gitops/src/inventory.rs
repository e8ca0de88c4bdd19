//! The inventory: the state of each resource that an Application declares or has applied.
//!
//! It is stored as `status.resources`, and only the resources that it records as owned are ever deleted.

pub(crate) mod blocker;

use std::collections::BTreeMap;
use std::sync::Arc;

use keymount_api::application_status::{
    HealthAssessment, HealthStatus, ResourceKey, ResourceStatus, SyncStatus,
};
use serde_json::Value;

use self::blocker::{ConfirmationReason, ConflictingOwner, KeepReason, SyncBlocker};
use crate::cluster::api_resource::ApiResource;
use crate::cluster::watch::ResourceWatch;
use crate::context::ApplicationContext;
use crate::error::ResourceError;
use crate::model::app_of_apps::is_child_resource;
use crate::model::application_id::ApplicationId;
use crate::model::live_summary::LiveSummary;
use crate::registry::prune_barrier::RemovalWindow;

/// The entries of one Application.
pub(crate) type Inventory = BTreeMap<ResourceKey, InventoryEntry>;

/// The state of one resource.
#[derive(Default)]
pub(crate) struct InventoryEntry {
    pub(crate) version: String,
    pub(crate) wave: i32,
    pub(crate) is_hook: bool,
    pub(crate) ownership: Ownership,
    pub(crate) declaration: DeclarationState,
    pub(crate) live: LiveState,
    pub(crate) cached_diff: Option<CachedDiff>,
    /// The hash of the last manifest that was applied, or found to be applied.
    pub(crate) applied_hash: Option<u64>,
    /// It is separate from `ownership`, which does not change while the live object cannot be read.
    pub(crate) conflict: Option<ConflictingOwner>,
    /// Boxed, because few entries have one.
    blocker: Option<Box<SyncBlocker>>,
    /// When the resource left the desired state.
    pub(crate) removal_window: Option<RemovalWindow>,
    /// The last prune found that the resource may be moving to another Application.
    pub(crate) may_have_moved: bool,
    /// The `FailedMount` Event of one of the workload's pods.
    pub(crate) mount_error: Option<String>,
    pub(crate) watch: Option<Arc<ResourceWatch>>,
}

/// Whether the Application has applied a resource.
#[derive(Debug, Default, PartialEq)]
pub(crate) enum Ownership {
    /// It has not, so it never deletes the object.
    #[default]
    Unowned,
    /// It may be about to create or replace the object. This is stored first, so that a crash cannot
    /// orphan the object.
    Reserved,
    /// It has applied the object with this UID.
    Owned { uid: String },
}

/// How a resource relates to the desired state.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum DeclarationState {
    /// The desired state has it, or there is no desired state to compare with.
    #[default]
    Declared,
    /// The live object matches the desired state, but lacks the owner annotation, and so would never be
    /// pruned.
    AwaitingAdoption,
    /// The desired state no longer has it.
    RequiresPruning,
}

/// What is known of a resource's live object.
#[derive(Default)]
pub(crate) enum LiveState {
    #[default]
    NotFetched,
    FetchFailed(Arc<ResourceError>),
    Absent,
    Present(LiveSummary),
}

/// The result of a diff. It is valid until the manifest or the live object changes.
#[derive(Clone, Copy)]
pub(crate) struct CachedDiff {
    pub(crate) manifest_hash: u64,
    pub(crate) content_hash: u64,
    pub(crate) is_equal: bool,
}

/// Rebuilds the owned entries from the stored `resources`.
pub(crate) fn restore_inventory(resources: &[ResourceStatus]) -> Inventory {
    resources
        .iter()
        .filter(|resource| resource.owned)
        .map(|resource| (resource.key.clone(), InventoryEntry::from_status(resource)))
        .collect()
}

impl Ownership {
    /// Returns the ownership of the object with `uid`, which is empty if it is not known yet.
    pub(crate) fn from_uid(uid: &str) -> Self {
        if uid.is_empty() {
            Self::Reserved
        } else {
            Self::Owned { uid: uid.into() }
        }
    }

    /// Returns the UID as it is stored, which is empty unless an object is owned.
    pub(crate) fn uid(&self) -> &str {
        match self {
            Self::Owned { uid } => uid,
            Self::Unowned | Self::Reserved => "",
        }
    }
}

impl LiveState {
    pub(crate) fn is_unknown(&self) -> bool {
        matches!(self, Self::NotFetched | Self::FetchFailed(_))
    }

    /// Fails unless the diff has read the live object.
    pub(crate) fn require_known(&self) -> Result<(), ResourceError> {
        match self {
            Self::NotFetched => Err(ResourceError::NotFetched),
            Self::FetchFailed(error) => Err(ResourceError::FetchFailed(error.clone())),
            Self::Absent | Self::Present(_) => Ok(()),
        }
    }
}

impl InventoryEntry {
    fn from_status(resource: &ResourceStatus) -> Self {
        let has_prune_message = resource.requires_pruning && !resource.message.is_empty();
        let message = || resource.message.clone();
        let blocker = match (resource.needs_confirmation, has_prune_message) {
            (true, true) => Some(SyncBlocker::AwaitingConfirmation(
                ConfirmationReason::Restored(message()),
            )),
            (true, false) => Some(SyncBlocker::AwaitingConfirmation(
                ConfirmationReason::Unrecorded,
            )),
            (false, true) => Some(SyncBlocker::Kept(KeepReason::Restored(message()))),
            (false, false) => None,
        };
        Self {
            version: resource.version.clone(),
            wave: resource.sync_wave,
            is_hook: resource.hook,
            ownership: Ownership::from_uid(&resource.uid),
            blocker: blocker.map(Box::new),
            ..Self::default()
        }
    }

    /// Converts the entry of the resource `key` to its stored form.
    pub(crate) fn to_status(&self, key: &ResourceKey) -> ResourceStatus {
        // A hook normally has no object between syncs.
        let has_health = !self.is_hook || self.live_summary().is_some();
        ResourceStatus {
            key: key.clone(),
            version: self.version.clone(),
            status: self.compute_sync_status(),
            health: if has_health {
                self.compute_health()
            } else {
                None
            },
            owned: self.is_owned(),
            uid: self.ownership.uid().into(),
            hook: self.is_hook,
            sync_wave: self.wave,
            requires_pruning: self.requires_pruning(),
            needs_confirmation: self.needs_confirmation(),
            message: self.format_message(),
        }
    }

    pub(crate) fn live_summary(&self) -> Option<&LiveSummary> {
        match &self.live {
            LiveState::Present(summary) => Some(summary),
            _ => None,
        }
    }

    /// Returns whether the inventory records the resource as owned or reserved.
    pub(crate) fn is_owned(&self) -> bool {
        self.ownership != Ownership::Unowned
    }

    /// Returns whether the live object names `id` as its owner, and is not a replacement of the object
    /// that was applied.
    pub(crate) fn is_live_object_owned_by(&self, id: &ApplicationId) -> bool {
        let Some(live) = self.live_summary() else {
            return false;
        };
        let has_same_uid = match &self.ownership {
            Ownership::Owned { uid } => *uid == live.uid,
            Ownership::Unowned | Ownership::Reserved => true,
        };
        live.is_owned_by(id) && has_same_uid
    }

    pub(crate) fn is_terminating(&self) -> bool {
        self.live_summary().is_some_and(LiveSummary::is_terminating)
    }

    pub(crate) fn requires_pruning(&self) -> bool {
        self.declaration == DeclarationState::RequiresPruning
    }

    pub(crate) fn matches_desired_state(&self) -> bool {
        self.live_summary().is_some() && self.cached_diff.is_some_and(|diff| diff.is_equal)
    }

    /// Returns whether a sync would apply the resource `key`.
    pub(crate) fn needs_apply(&self, context: &ApplicationContext, key: &ResourceKey) -> bool {
        if !context.spec.allows_write(key) || self.conflict.is_some() {
            return false;
        }
        let is_terminating_child = is_child_resource(key) && self.is_terminating();
        is_terminating_child
            || !self.matches_desired_state()
            || !self.is_live_object_owned_by(&context.id)
    }

    pub(crate) fn set_blocker(&mut self, blocker: SyncBlocker) {
        self.blocker = Some(Box::new(blocker));
    }

    pub(crate) fn clear_blocker(&mut self) {
        self.blocker = None;
    }

    pub(crate) fn confirmation_reason(&self) -> Option<&ConfirmationReason> {
        match self.blocker.as_deref() {
            Some(SyncBlocker::AwaitingConfirmation(reason)) => Some(reason),
            _ => None,
        }
    }

    pub(crate) fn needs_confirmation(&self) -> bool {
        self.confirmation_reason().is_some()
    }

    /// Returns whether the reason why the resource stays as it is has been determined.
    pub(crate) fn has_known_blocker(&self) -> bool {
        self.blocker.is_some()
            && !matches!(
                self.confirmation_reason(),
                Some(ConfirmationReason::Unrecorded)
            )
    }

    /// Records `object` as the live object of the resource `key`, and watches its kind if it is managed.
    pub(crate) fn update_live_state(
        &mut self,
        context: &ApplicationContext,
        key: &ResourceKey,
        api_resource: &Arc<ApiResource>,
        object: Option<&Value>,
    ) {
        let Some(object) = object else {
            self.live = LiveState::Absent;
            return;
        };
        let summary = LiveSummary::from_object(key, object);
        if summary.owner.is_some() {
            self.watch = Some(context.destination().watch_resource(
                api_resource,
                &key.namespace,
                &context.registry,
            ));
        }
        self.live = LiveState::Present(summary);
    }

    /// Returns the health to report, or `None` if the resource's kind has no notion of health.
    pub(crate) fn compute_health(&self) -> Option<HealthAssessment> {
        let health = match &self.live {
            LiveState::NotFetched => return Some(HealthAssessment::new(HealthStatus::Unknown, "")),
            LiveState::FetchFailed(error) => {
                return Some(HealthAssessment::new(
                    HealthStatus::Unknown,
                    error.to_string(),
                ));
            }
            LiveState::Absent => return Some(HealthAssessment::new(HealthStatus::Missing, "")),
            LiveState::Present(summary) => summary.health.as_ref()?,
        };
        if let Some(mount_error) = &self.mount_error
            && !health.is_healthy_or_suspended()
        {
            return Some(HealthAssessment::new(health.status, mount_error));
        }
        // A suspended hook, such as a Job in a queue, has yet to run.
        if self.is_hook && health.status == HealthStatus::Suspended {
            return Some(HealthAssessment::new(
                HealthStatus::Progressing,
                "suspended",
            ));
        }
        Some(health.clone())
    }

    fn compute_sync_status(&self) -> SyncStatus {
        if self.is_hook {
            return SyncStatus::Synced;
        }
        if self.live.is_unknown() {
            return SyncStatus::Unknown;
        }
        let is_synced = match self.declaration {
            DeclarationState::Declared => self.matches_desired_state(),
            DeclarationState::AwaitingAdoption => false,
            DeclarationState::RequiresPruning => self
                .live_summary()
                .is_some_and(|live| live.ignores_extraneous),
        };
        if is_synced {
            SyncStatus::Synced
        } else {
            SyncStatus::OutOfSync
        }
    }

    fn format_message(&self) -> String {
        if let Some(owner) = &self.conflict {
            return format!("it belongs to {owner}");
        }
        if self.declaration == DeclarationState::AwaitingAdoption && !self.is_terminating() {
            return "it matches the desired state, but is not yet adopted; a sync does that".into();
        }
        self.blocker.as_ref().map_or_default(ToString::to_string)
    }
}

#[cfg(test)]
mod tests {
    use keymount_api::application_status::ApplicationStatus;

    use super::*;

    #[test]
    fn stored_format_1_is_restored_without_loss() {
        let stored: Value =
            serde_json::from_str(include_str!("../../../tests/inventory-1.json")).unwrap();
        let status: ApplicationStatus = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(&status).unwrap(), stored);

        let inventory = restore_inventory(&status.resources);
        let restored: Vec<_> = inventory
            .iter()
            .map(|(key, entry)| {
                (
                    key.name.as_str(),
                    entry.ownership.uid().len(),
                    entry.needs_confirmation(),
                )
            })
            .collect();
        assert_eq!(
            restored,
            [
                ("data", 36, true),
                ("web", 36, false),
                ("migrate", 0, false)
            ]
        );
    }
}
