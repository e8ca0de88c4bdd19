//! The prune stage: deletes the objects that an Application applied and no longer declares.
//!
//! This file decides whether a prune may start. The `deletion` module decides on each object.

mod deletion;
pub(crate) mod protection;

use std::time::{Duration, Instant};

use keymount_api::application_status::ResourceKey;

use self::deletion::Pruner;
use crate::context::ApplicationContext;
use crate::cycle::{POLL_INTERVAL, ReconcileCycle};
use crate::inventory::InventoryEntry;
use crate::inventory::blocker::DeletionTrigger;
use crate::model::desired_resource::is_run_to_completion;
use crate::progress::{StepProgress, WaitReason};
use crate::render::RenderOutput;
use crate::state::ApplicationState;

/// The requeue interval while another Application is stale.
const BARRIER_POLL: PollBackoff = PollBackoff {
    initial: Duration::from_millis(50),
    max_wait: Duration::from_secs(40),
    wait_divisor: 8,
};
/// The requeue interval while a deletion is unfinished, has failed, or awaits confirmation.
const DELETION_POLL: PollBackoff = PollBackoff {
    initial: Duration::from_millis(250),
    max_wait: Duration::from_secs(120),
    wait_divisor: 4,
};

/// The parameters of one prune.
#[derive(Clone, Copy)]
pub(crate) struct PruneRequest<'a> {
    pub(crate) scope: PruneScope,
    /// The objects whose deletion a user has confirmed.
    pub(crate) confirmed_uids: &'a [String],
    /// When the prune step of an operation started. `None` between operations.
    pub(crate) step_started_at: Option<Instant>,
}

/// Which of the resources that require pruning are deleted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PruneScope {
    AllResources,
    /// Only the Jobs, Pods and Workflows of earlier hooks.
    HookRuns,
}

/// The result of one prune.
pub(crate) struct PruneResult {
    pub(crate) progress: StepProgress,
    pub(crate) deleted_count: usize,
}

/// A polling interval that grows by a fraction of the time waited, until that reaches `max_wait`.
struct PollBackoff {
    initial: Duration,
    max_wait: Duration,
    wait_divisor: u32,
}

/// Prunes what the last sync of `output` left behind, at most once in each poll interval.
pub(crate) async fn prune_between_syncs(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    output: &RenderOutput,
) {
    let is_due = cycle.context.spec.is_auto_prune_enabled()
        && state.is_synced(output)
        && state
            .pruned_at
            .is_none_or(|time| time.elapsed() >= POLL_INTERVAL);
    if !is_due {
        return;
    }
    let request = PruneRequest {
        scope: PruneScope::AllResources,
        confirmed_uids: &[],
        step_started_at: None,
    };
    let result = prune_resources(state, cycle, request).await;
    state.pruned_at = match result.progress {
        StepProgress::Waiting(_) => None,
        StepProgress::Done | StepProgress::Failed(_) => Some(Instant::now()),
    };
}

/// Polls while a deletion is blocked by a possible move, because nothing wakes this Application when the
/// other one is fixed or synced.
pub(crate) fn requeue_for_possible_moves(state: &ApplicationState, cycle: &ReconcileCycle) {
    let is_blocked = |entry: &InventoryEntry| entry.needs_confirmation() && entry.may_have_moved;
    if cycle.context.spec.is_auto_prune_enabled() && state.inventory.values().any(is_blocked) {
        cycle.requeue_after(POLL_INTERVAL);
    }
}

/// Deletes the resources that require pruning, once the render is complete and no other Application can
/// be about to declare them.
pub(crate) async fn prune_resources(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    request: PruneRequest<'_>,
) -> PruneResult {
    let context = cycle.context;
    let is_cascade = cycle.request.cascade;
    let candidates: Vec<_> = state
        .inventory
        .iter()
        .filter(|(key, entry)| request.selects_resource(context, key, entry))
        .map(|(_, entry)| entry)
        .collect();
    if candidates.is_empty() {
        return PruneResult::without_deletions(StepProgress::Done);
    }
    if state.renderer.error().is_some() && !is_cascade {
        return PruneResult::without_deletions(StepProgress::Waiting(WaitReason::CompleteRender));
    }

    // The barrier must include the children that this Application has just applied.
    state.publish_child_state(context, true);
    let changed_at = state.renderer.get_change_time();
    let removal_windows = candidates
        .iter()
        .filter_map(|entry| entry.removal_window)
        .collect();
    let barrier = context
        .registry
        .compute_prune_barrier(&context.id, changed_at, removal_windows);
    if let Some(stale) = &barrier.stale_application
        && request.should_wait_at_barrier(&candidates, context.spec.timeout)
    {
        let waited = request.step_started_at.unwrap_or(changed_at).elapsed();
        cycle.requeue_after(BARRIER_POLL.compute_interval(waited));
        return PruneResult::without_deletions(StepProgress::Waiting(
            WaitReason::OtherApplication(stale.clone()),
        ));
    }

    let pruner = Pruner {
        context,
        request,
        trigger: if is_cascade {
            DeletionTrigger::Cascade
        } else {
            DeletionTrigger::Prune
        },
        barrier,
        is_unexpectedly_empty: !is_cascade && is_unexpectedly_empty(state, context),
    };
    let mut result = pruner.delete_candidates(&mut state.inventory).await;
    // A sync finishes without the unconfirmed deletions, but a cascading deletion cannot.
    if is_cascade
        && matches!(result.progress, StepProgress::Done)
        && state
            .inventory
            .values()
            .any(InventoryEntry::needs_confirmation)
    {
        result.progress = StepProgress::Waiting(WaitReason::Confirmation);
    }
    if !matches!(result.progress, StepProgress::Done) {
        cycle.requeue_after(DELETION_POLL.compute_interval(changed_at.elapsed()));
    }
    result
}

/// Returns whether the desired state has only hooks, and the spec lacks `allowEmpty`.
fn is_unexpectedly_empty(state: &ApplicationState, context: &ApplicationContext) -> bool {
    let automated = context.spec.raw.sync_policy.automated.as_ref();
    let allows_empty = automated.is_some_and(|automated| automated.allow_empty);
    !allows_empty
        && state
            .renderer
            .desired()
            .is_none_or(|desired| desired.iter_non_hooks().next().is_none())
}

impl PruneRequest<'_> {
    /// Returns whether the resource `key` is a candidate for deletion.
    fn selects_resource(
        &self,
        context: &ApplicationContext,
        key: &ResourceKey,
        entry: &InventoryEntry,
    ) -> bool {
        let is_in_scope = match self.scope {
            PruneScope::AllResources => true,
            PruneScope::HookRuns => entry.is_hook && is_run_to_completion(key),
        };
        entry.requires_pruning()
            && entry.is_owned()
            && context.spec.allows_write(key)
            && is_in_scope
    }

    fn is_confirmed(&self, entry: &InventoryEntry) -> bool {
        self.confirmed_uids
            .iter()
            .any(|uid| uid == entry.ownership.uid())
    }

    /// Returns whether to wait for a stale Application. Otherwise the prune continues, and the deletions
    /// that may be moves require confirmation.
    fn should_wait_at_barrier(&self, candidates: &[&InventoryEntry], timeout: Duration) -> bool {
        let mut possible_moves = candidates.iter().filter(|entry| entry.may_have_moved);
        match self.step_started_at {
            Some(started_at) => {
                started_at.elapsed() < timeout
                    && !possible_moves.any(|entry| self.is_confirmed(entry))
            }
            // Between syncs, do not wait if a candidate may have moved. Evaluating it again
            // updates the status message that says what blocks its deletion.
            None => possible_moves.next().is_none(),
        }
    }
}

impl PruneResult {
    fn without_deletions(progress: StepProgress) -> Self {
        Self {
            progress,
            deleted_count: 0,
        }
    }
}

impl PollBackoff {
    fn compute_interval(&self, waited: Duration) -> Duration {
        self.initial + waited.min(self.max_wait) / self.wait_divisor
    }
}
