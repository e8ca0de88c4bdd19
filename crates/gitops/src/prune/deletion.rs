//! Evaluates each candidate of a prune, and deletes those that may be deleted, in dependency order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use keymount_api::application::GROUP;
use keymount_api::application_status::ResourceKey;
use kube::api::PropagationPolicy;
use serde_json::Value;

use super::protection::{VolumeClaimOwners, find_namespace_protection, find_protection};
use super::{PruneRequest, PruneResult};
use crate::cluster::api_resource::ApiResource;
use crate::cluster::discovery::DISCOVERY_MAX_AGE;
use crate::context::ApplicationContext;
use crate::error::{Error, ResourceError};
use crate::inventory::blocker::{ConfirmationReason, DeletionTrigger, KeepReason, SyncBlocker};
use crate::inventory::{Inventory, InventoryEntry, Ownership};
use crate::model::live_summary::DeletionState;
use crate::model::sync_annotations::SyncAnnotations;
use crate::model::sync_options::DeletionPolicy;
use crate::progress::{PendingDeletion, StepProgress, SyncError};
use crate::registry::prune_barrier::{PossibleMove, PruneBarrier};
use crate::util::run_concurrently;

/// One prune that has passed the barrier.
pub(super) struct Pruner<'a> {
    pub(super) context: &'a ApplicationContext,
    pub(super) request: PruneRequest<'a>,
    pub(super) trigger: DeletionTrigger,
    pub(super) barrier: PruneBarrier,
    /// The desired state is empty without `allowEmpty`, so every deletion requires confirmation.
    pub(super) is_unexpectedly_empty: bool,
}

/// A live object that is cleared for deletion.
struct PruneTarget {
    api_resource: Arc<ApiResource>,
    live: Value,
    propagation: PropagationPolicy,
}

/// A resource that is cleared for deletion, or that is already terminating.
struct PlannedDeletion<'a> {
    key: &'a ResourceKey,
    entry: &'a mut InventoryEntry,
    /// `None` if it is already terminating.
    target: Option<PruneTarget>,
}

/// The position of a resource in the order of deletion. The fields are compared in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DeletionOrder {
    is_namespace: bool,
    wave: Reverse<i32>,
    group: DeletionGroup,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum DeletionGroup {
    /// First, because deleting a child needs its project and credentials.
    Applications,
    OtherKinds,
    Crds,
}

impl Pruner<'_> {
    /// Deletes the candidates in `inventory`, and removes the entries that are no longer owned.
    ///
    /// It is done when every object that may be deleted is gone or terminating. A cascading deletion also
    /// waits for the terminating ones.
    pub(super) async fn delete_candidates(&self, inventory: &mut Inventory) -> PruneResult {
        let mut candidates: Vec<_> = inventory
            .iter_mut()
            .filter(|(key, entry)| self.request.selects_resource(self.context, key, entry))
            .collect();
        let namespaces = candidates
            .iter()
            .map(|(key, _)| key.namespace.as_str())
            .collect();
        let claim_owners = match VolumeClaimOwners::fetch(self.context, namespaces).await {
            Ok(claim_owners) => claim_owners,
            Err(error) => {
                return PruneResult::without_deletions(StepProgress::Failed(
                    SyncError::ListVolumeClaims(error),
                ));
            }
        };
        let requests = candidates
            .iter_mut()
            .map(|(key, entry)| self.evaluate_candidate(&claim_owners, key, entry))
            .collect();
        let evaluations = run_concurrently(requests).await;

        let mut errors = Vec::new();
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for ((key, entry), evaluation) in candidates.into_iter().zip(evaluations) {
            match evaluation {
                Err(error) => errors.push(Error::for_resource(key, error)),
                Ok(None) if !entry.is_terminating() => {}
                Ok(target) => {
                    let order = DeletionOrder::new(key, entry);
                    batches
                        .entry(order)
                        .or_default()
                        .push(PlannedDeletion { key, entry, target });
                }
            }
        }
        let result = self
            .delete_batches(batches.into_values().collect(), errors)
            .await;
        inventory.retain(|_, entry| entry.is_owned() || !entry.requires_pruning());
        result
    }

    /// Deletes `batches` in order. A batch starts only when the objects of the previous one are gone.
    async fn delete_batches(
        &self,
        batches: Vec<Vec<PlannedDeletion<'_>>>,
        mut errors: Vec<Error>,
    ) -> PruneResult {
        let mut deleted_count = 0;
        let mut pending_deletions = Vec::new();
        let mut must_wait = self.trigger == DeletionTrigger::Cascade;
        for mut batch in batches {
            if !pending_deletions.is_empty() {
                must_wait = true;
                break;
            }
            let requests = batch
                .iter_mut()
                .map(|deletion| self.delete_resource(deletion))
                .collect();
            let results = run_concurrently(requests).await;
            for (PlannedDeletion { key, entry, .. }, result) in batch.into_iter().zip(results) {
                match result {
                    Ok(true) => deleted_count += 1,
                    Ok(false) => {}
                    Err(error) => errors.push(Error::for_resource(key, error)),
                }
                if entry.is_owned() && !entry.needs_confirmation() {
                    pending_deletions.push(PendingDeletion {
                        key: key.clone(),
                        blocker: find_deletion_blocker(entry),
                    });
                    must_wait |= !entry.is_terminating();
                }
            }
        }
        if !must_wait {
            pending_deletions.clear();
        }
        PruneResult {
            progress: StepProgress::from_results(errors, pending_deletions),
            deleted_count,
        }
    }

    /// Reads the object `key` again, and returns it if it may be deleted now. Otherwise it is gone, not
    /// owned or terminating, or `entry` gets the blocker that says why it stays.
    async fn evaluate_candidate(
        &self,
        claim_owners: &VolumeClaimOwners,
        key: &ResourceKey,
        entry: &mut InventoryEntry,
    ) -> Result<Option<PruneTarget>, ResourceError> {
        let context = self.context;
        entry.live.require_known()?;
        let discovery = context
            .destination()
            .discover_resources(DISCOVERY_MAX_AGE)
            .await?;
        let api_resource = discovery
            .find_version_or_preferred(key, &entry.version)
            .ok_or(ResourceError::KindNotServed)?;
        let live = context.client.get(&api_resource.to_endpoint(key)).await?;
        self.record_live_object(key, entry, &api_resource, live.as_ref());
        entry.clear_blocker();
        entry.may_have_moved = false;
        let Some(live) = live else { return Ok(None) };
        if !entry.is_owned() || entry.is_terminating() {
            return Ok(None);
        }

        let options = SyncAnnotations::parse(&live, &context.spec.options)?.options;
        let policy = match self.trigger {
            DeletionTrigger::Prune => options.prune,
            DeletionTrigger::Cascade => options.delete,
        };
        if let Some(reason) = self.find_keep_reason(key, policy) {
            entry.set_blocker(SyncBlocker::Kept(reason));
            // A cascading deletion releases what it keeps, so that it can finish.
            if self.trigger == DeletionTrigger::Cascade {
                entry.ownership = Ownership::Unowned;
            }
            return Ok(None);
        }
        context.check_write(key)?;

        let possible_move = self.find_possible_move(entry);
        entry.may_have_moved = possible_move.is_some();
        let reason = match find_protection(context, claim_owners, key, &live) {
            Some(protection) => Some(ConfirmationReason::Protected(protection)),
            None if policy == DeletionPolicy::Confirm => {
                Some(ConfirmationReason::SyncOption(self.trigger))
            }
            None if self.is_unexpectedly_empty && !entry.is_hook => {
                Some(ConfirmationReason::EmptyDesiredState)
            }
            None => possible_move.map(ConfirmationReason::PossibleMove),
        };
        if let Some(reason) = reason
            && !self.request.is_confirmed(entry)
        {
            entry.set_blocker(SyncBlocker::AwaitingConfirmation(reason));
            return Ok(None);
        }
        Ok(Some(PruneTarget {
            api_resource,
            live,
            propagation: options.propagation,
        }))
    }

    /// Returns why the resource `key` is not deleted even with a confirmation.
    fn find_keep_reason(&self, key: &ResourceKey, policy: DeletionPolicy) -> Option<KeepReason> {
        let context = self.context;
        if let Some(claimant) =
            context
                .registry
                .find_other_claimant(&context.id, &context.destination().server, key)
        {
            return Some(KeepReason::DeclaredBy(claimant));
        }
        let is_deleting_itself =
            self.trigger == DeletionTrigger::Cascade && context.id.matches_key(key);
        (policy == DeletionPolicy::Never || is_deleting_itself)
            .then_some(KeepReason::SyncOption(self.trigger))
    }

    fn find_possible_move(&self, entry: &InventoryEntry) -> Option<PossibleMove> {
        // Hooks do not move between Applications.
        if entry.is_hook {
            return None;
        }
        self.barrier.find_possible_move(entry.removal_window?)
    }

    /// Deletes the target of `deletion`. Returns whether this call has removed it or made it terminate.
    async fn delete_resource(
        &self,
        deletion: &mut PlannedDeletion<'_>,
    ) -> Result<bool, ResourceError> {
        let PlannedDeletion { key, entry, target } = deletion;
        let Some(PruneTarget {
            api_resource,
            live,
            propagation,
        }) = target.take()
        else {
            return Ok(false);
        };
        // A Namespace is checked only now, after the earlier batches have deleted its resources.
        if key.group_kind() == ("", "Namespace")
            && !self.request.is_confirmed(entry)
            && let Some(protection) = find_namespace_protection(self.context, &key.name).await?
        {
            entry.set_blocker(SyncBlocker::AwaitingConfirmation(
                ConfirmationReason::Protected(protection),
            ));
            return Ok(false);
        }
        let remaining = self
            .context
            .client
            .delete_if_unchanged(&api_resource.to_endpoint(key), &live, propagation)
            .await?;
        self.record_live_object(key, entry, &api_resource, remaining.as_ref());
        Ok(!entry.is_owned() || entry.is_terminating())
    }

    /// Stores `live` in `entry`, and releases the resource if its object is gone, replaced or adopted.
    fn record_live_object(
        &self,
        key: &ResourceKey,
        entry: &mut InventoryEntry,
        api_resource: &Arc<ApiResource>,
        live: Option<&Value>,
    ) {
        entry.update_live_state(self.context, key, api_resource, live);
        if !entry.is_live_object_owned_by(&self.context.id) {
            entry.ownership = Ownership::Unowned;
        }
    }
}

/// Returns the health message of `entry`, if that says why its deletion does not finish.
fn find_deletion_blocker(entry: &InventoryEntry) -> Option<String> {
    let is_blocked = entry.live_summary()?.deletion == DeletionState::Blocked;
    if !is_blocked && entry.mount_error.is_none() {
        return None;
    }
    let health = entry
        .compute_health()
        .filter(|health| !health.is_healthy_or_suspended())?;
    Some(health.message)
}

impl DeletionOrder {
    fn new(key: &ResourceKey, entry: &InventoryEntry) -> Self {
        let group = match key.group_kind() {
            (GROUP, "Application") => DeletionGroup::Applications,
            ("apiextensions.k8s.io", _) => DeletionGroup::Crds,
            _ => DeletionGroup::OtherKinds,
        };
        Self {
            is_namespace: key.group_kind() == ("", "Namespace"),
            wave: Reverse(entry.wave),
            group,
        }
    }
}
