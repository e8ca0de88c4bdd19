//! The steps and progress of one sync or cascading deletion.

use std::collections::{BTreeSet, HashSet};
use std::time::Instant;

use keymount_api::application::ApplicationOperation;
use keymount_api::application_status::ResourceKey;

use crate::model::desired_state::DesiredState;
use crate::model::spec::ValidatedSpec;
use crate::model::sync_annotations::{SyncPhase, SyncStage};
use crate::progress::{SyncError, WaitReason};
use crate::state::RenderIdentity;

/// One step of an operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SyncStep {
    /// Reserves the resources in the inventory, and creates the destination namespace.
    Prepare,
    Apply(SyncStage),
    /// Waits until the stage's resources are healthy and its hooks have succeeded.
    AwaitHealth(SyncStage),
    Prune,
    /// Empties the desired state at the end of a cascading deletion, so that its hooks are pruned too.
    UndeclareHooks,
}

/// What an operation is for.
pub(super) enum OperationKind {
    Sync {
        render: RenderIdentity,
        /// `None` for an automated sync.
        manual_request: Option<ApplicationOperation>,
    },
    Cascade,
}

/// A running sync or cascading deletion.
pub(crate) struct SyncOperation {
    pub(super) kind: OperationKind,
    steps: Vec<SyncStep>,
    step_index: usize,
    /// When the current step, or its last retry, started.
    pub(super) step_started_at: Instant,
    /// Hooks do not run while resources are being adopted from another tool.
    pub(super) skips_hooks: bool,
    pub(super) started_hooks: HashSet<(ResourceKey, SyncPhase)>,
    pub(super) applied_count: usize,
    pub(super) deleted_count: usize,
    pub(crate) retry_count: u32,
    /// What it waited for last.
    pub(crate) wait_reason: Option<WaitReason>,
    /// The last failure of the current step.
    pub(crate) failure: Option<StepFailure>,
}

/// A failure that will be retried.
pub(crate) struct StepFailure {
    pub(crate) error: SyncError,
    /// `None` once the retry has started.
    pub(crate) retry_at: Option<Instant>,
}

impl SyncOperation {
    pub(super) fn new(kind: OperationKind, steps: Vec<SyncStep>) -> Self {
        Self {
            kind,
            steps,
            step_index: 0,
            step_started_at: Instant::now(),
            skips_hooks: false,
            started_hooks: HashSet::new(),
            applied_count: 0,
            deleted_count: 0,
            retry_count: 0,
            wait_reason: None,
            failure: None,
        }
    }

    pub(crate) fn is_cascade(&self) -> bool {
        matches!(self.kind, OperationKind::Cascade)
    }

    pub(super) fn manual_request(&self) -> Option<&ApplicationOperation> {
        match &self.kind {
            OperationKind::Sync { manual_request, .. } => manual_request.as_ref(),
            OperationKind::Cascade => None,
        }
    }

    /// Returns whether this is a sync of `identity` for `request`.
    pub(super) fn is_sync_of(
        &self,
        identity: &RenderIdentity,
        request: Option<&ApplicationOperation>,
    ) -> bool {
        matches!(&self.kind, OperationKind::Sync { render, .. } if render == identity)
            && self.manual_request() == request
    }

    /// Returns `None` once all steps are complete.
    pub(super) fn current_step(&self) -> Option<SyncStep> {
        self.steps.get(self.step_index).copied()
    }

    pub(super) fn complete_step(&mut self) {
        self.step_index += 1;
        self.step_started_at = Instant::now();
        self.failure = None;
    }

    /// Goes back from awaiting a stage to applying it, so that a retry runs its failed hooks again.
    pub(super) fn rewind_to_apply_step(&mut self) {
        if let Some(SyncStep::AwaitHealth(stage)) = self.current_step()
            && let Some(index) = self
                .steps
                .iter()
                .position(|step| *step == SyncStep::Apply(stage))
        {
            self.step_index = index;
        }
    }

    pub(super) fn start_retry_if_due(&mut self) {
        let now = Instant::now();
        if let Some(failure) = &mut self.failure
            && failure.retry_at.is_some_and(|time| time <= now)
        {
            failure.retry_at = None;
            self.retry_count += 1;
            self.step_started_at = now;
        }
    }

    pub(super) fn should_start_hook(&self, key: &ResourceKey, phase: SyncPhase) -> bool {
        !self.skips_hooks && !self.started_hooks.contains(&(key.clone(), phase))
    }
}

/// Plans the steps that sync `desired`.
pub(super) fn plan_sync_steps(spec: &ValidatedSpec, desired: &DesiredState) -> Vec<SyncStep> {
    let prunes_last =
        spec.options.prune_last || desired.resources.iter().any(|resource| resource.prune_last);
    let mut steps = vec![SyncStep::Prepare];
    steps.extend(plan_phase_steps(
        desired,
        &[SyncPhase::PreSync, SyncPhase::Sync],
    ));
    // The prune does not wait for the health of the last wave, which may depend on it through a quota or a
    // host port. It does wait for hooks.
    let deferred_wait = steps.pop_if(|step| match *step {
        SyncStep::AwaitHealth(stage) => {
            !prunes_last && !desired.iter_stage(stage).any(|resource| resource.is_hook())
        }
        _ => false,
    });
    steps.push(SyncStep::Prune);
    let post_sync_steps = plan_phase_steps(desired, &[SyncPhase::PostSync]);
    if !post_sync_steps.is_empty() {
        steps.extend(deferred_wait);
        steps.extend(post_sync_steps);
    }
    steps
}

/// Plans the steps of a cascading deletion. `hooks` has only the PreDelete and PostDelete hooks.
pub(super) fn plan_deletion_steps(hooks: &DesiredState) -> Vec<SyncStep> {
    let mut steps = plan_phase_steps(hooks, &[SyncPhase::PreDelete]);
    steps.push(SyncStep::Prune);
    steps.extend(plan_phase_steps(hooks, &[SyncPhase::PostDelete]));
    steps.extend([SyncStep::UndeclareHooks, SyncStep::Prune]);
    steps
}

/// Returns the stages of `phases` in which `desired` has a resource.
pub(super) fn list_stages(desired: &DesiredState, phases: &[SyncPhase]) -> BTreeSet<SyncStage> {
    let stages = desired
        .resources
        .iter()
        .flat_map(|resource| &resource.stages);
    stages
        .filter(|stage| phases.contains(&stage.phase))
        .copied()
        .collect()
}

fn plan_phase_steps(desired: &DesiredState, phases: &[SyncPhase]) -> Vec<SyncStep> {
    let stages = list_stages(desired, phases).into_iter();
    stages
        .flat_map(|stage| [SyncStep::Apply(stage), SyncStep::AwaitHealth(stage)])
        .collect()
}
