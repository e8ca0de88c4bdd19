//! Self-heal: applies drifted resources outside a sync's waves, and backs off if they keep drifting.

use std::time::{Duration, Instant};

use keymount_api::event::EventReason;
use keymount_common::backoff::Backoff;

use super::apply::apply_resources;
use super::namespace::create_namespace_if_enabled;
use super::operation::SyncOperation;
use super::reservation::reserve_resources;
use crate::context::ApplicationContext;
use crate::cycle::ReconcileCycle;
use crate::inventory::InventoryEntry;
use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::progress::{StepProgress, SyncError};
use crate::render::RenderOutput;
use crate::state::ApplicationState;
use crate::util::join_messages;

/// The number of consecutive attempts after which the backoff starts.
const UNTHROTTLED_ATTEMPTS: u32 = 30;
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));
/// The attempt count is reset after this time without drift, plus twice the current delay.
const BACKOFF_RESET_MARGIN: Duration = Duration::from_secs(10);

/// Corrects drift, with a backoff for the case that another controller keeps reverting a resource.
#[derive(Default)]
pub(crate) struct SelfHealer {
    attempts: Option<ConsecutiveAttempts>,
}

#[derive(Clone, Copy)]
struct ConsecutiveAttempts {
    count: u32,
    last_at: Instant,
}

impl SelfHealer {
    /// Applies the resources of `output` that have drifted, or that another owner has released.
    pub(crate) async fn heal_drift(
        &mut self,
        state: &mut ApplicationState,
        cycle: &ReconcileCycle<'_>,
        output: &RenderOutput,
        operation: Option<&SyncOperation>,
    ) {
        let is_synced = operation.is_none() && state.is_synced(output);
        let drifted: Vec<_> = output
            .desired
            .iter_non_hooks()
            .filter(|resource| {
                let entry = state.inventory.get(&resource.key);
                entry.is_some_and(|entry| needs_healing(cycle.context, resource, entry, is_synced))
            })
            .collect();
        if drifted.is_empty() {
            state.self_heal_error = None;
            return;
        }

        let mut count = 1;
        if let Some(attempts) = self.attempts.filter(ConsecutiveAttempts::is_recent) {
            let next_attempt_at = attempts.last_at + compute_delay(attempts.count);
            if next_attempt_at > Instant::now() {
                cycle.requeue_at(next_attempt_at);
                return;
            }
            count = attempts.count + 1;
        }
        let result = restore_resources(state, cycle, &output.desired, drifted, operation).await;
        if result.is_err() {
            count = count.max(UNTHROTTLED_ATTEMPTS);
            cycle.requeue_after(compute_delay(count));
        }
        state.self_heal_error = result.err();
        self.attempts = Some(ConsecutiveAttempts {
            count,
            last_at: Instant::now(),
        });
    }
}

impl ConsecutiveAttempts {
    fn is_recent(&self) -> bool {
        self.last_at.elapsed() < 2 * compute_delay(self.count) + BACKOFF_RESET_MARGIN
    }
}

/// Returns the delay that follows `attempt_count` consecutive attempts.
fn compute_delay(attempt_count: u32) -> Duration {
    match attempt_count.checked_sub(UNTHROTTLED_ATTEMPTS) {
        Some(excess_count) => BACKOFF.compute_delay(excess_count + 1),
        None => Duration::ZERO,
    }
}

/// `is_synced` says that the render has been synced and that no sync is running.
fn needs_healing(
    context: &ApplicationContext,
    resource: &DesiredResource,
    entry: &InventoryEntry,
    is_synced: bool,
) -> bool {
    if !entry.needs_apply(context, &resource.key)
        || entry.is_terminating()
        || entry.live.is_unknown()
    {
        return false;
    }
    // A manifest that a sync has yet to apply must wait for its wave.
    let was_applied = is_synced || entry.applied_hash == Some(resource.manifest_hash);
    let has_drifted = context.spec.is_self_heal_enabled() && was_applied;
    let was_released = context.spec.automated.is_some() && is_synced && !entry.is_owned();
    has_drifted || was_released
}

async fn restore_resources(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    desired: &DesiredState,
    resources: Vec<&DesiredResource>,
    operation: Option<&SyncOperation>,
) -> Result<(), SyncError> {
    let is_any_absent = resources
        .iter()
        .filter_map(|resource| state.inventory.get(&resource.key))
        .any(|entry| entry.live_summary().is_none());
    reserve_resources(state, cycle, operation, &resources).await?;
    // The namespace may have been deleted with them.
    if is_any_absent {
        create_namespace_if_enabled(cycle.context, desired).await?;
    }
    let result = apply_resources(cycle.context, resources, &mut state.inventory).await;
    if let Some(keys) = join_messages(result.applied.iter().map(|resource| &resource.key)) {
        state
            .status_writer
            .emit_event(EventReason::SelfHealed, &format!("restored {keys}"));
    }
    match result.progress {
        StepProgress::Failed(error) => Err(error),
        StepProgress::Done | StepProgress::Waiting(_) => Ok(()),
    }
}
