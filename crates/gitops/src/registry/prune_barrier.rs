//! Delays a prune while the resource may be moving to another Application.
//!
//! A commit changes the Applications that read its repository and, through their specs, their
//! descendants. Two Applications therefore share a repository if they, or ancestors of theirs, read it.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::{ApplicationEntry, ApplicationRegistry, RegistryState};
use crate::model::application_id::ApplicationId;
use crate::model::desired_state::DesiredState;

/// The interval in which an Application found that a resource had left its desired state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RemovalWindow {
    requested_at: Instant,
    rendered_at: Instant,
}

/// Why the desired state of an Application, or of its children, is not known.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BlockedReason {
    /// Its render failed, or its spec is rejected.
    RenderFailed,
    /// It has not applied its children as git declares them.
    ChildrenNotApplied,
}

pub(super) struct BlockedState {
    since: Instant,
    /// Identifies the sources or the children that it is blocked on.
    fingerprint: String,
}

/// For each [`BlockedReason`], the resolve time of an Application's last render without that reason.
#[derive(Clone, Copy, Default)]
pub(super) struct UnblockedTimes {
    rendered: Option<Instant>,
    children_applied: Option<Instant>,
}

/// A parent's change to the spec of a child.
#[derive(Clone, Copy)]
pub(super) struct ParentSpecChange {
    /// When the parent requested the commit.
    requested_at: Instant,
    /// The child's generation, once the change is applied.
    generation: Option<i64>,
}

/// A child Application that exists, and its live generation.
pub(crate) struct AppliedChild {
    pub(crate) id: ApplicationId,
    pub(crate) generation: i64,
}

/// A parent's progress in applying the children that it declares.
#[derive(Default)]
pub(crate) struct ChildSyncState {
    /// A running sync has children left to apply.
    pub(crate) is_applying: bool,
    /// Identifies the children that are left to apply, if there are any.
    pub(crate) unapplied_fingerprint: Option<String>,
    pub(crate) existing: Vec<AppliedChild>,
    /// The children that do not have their new spec yet.
    pub(crate) outdated: BTreeSet<ApplicationId>,
}

/// Where a resource may be moving to.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum PossibleMove {
    #[error("the Application {0}, which fails to render; fix that first")]
    FailedApplication(ApplicationId),
    #[error("a child that the Application {0} has yet to write")]
    UnappliedChildOf(ApplicationId),
    #[error("the Application {0}, which has not reconciled this commit")]
    StaleApplication(ApplicationId),
}

/// A snapshot of what blocks an Application's deletions.
///
/// It is taken under one lock. A move passes from a blocked parent to a stale child, and on to a claim or
/// a blocked child, so two separate queries could both miss it.
pub(crate) struct PruneBarrier {
    /// An Application that has not reconciled the commit yet.
    pub(crate) stale_application: Option<ApplicationId>,
    possible_moves: BTreeMap<RemovalWindow, PossibleMove>,
}

impl PruneBarrier {
    /// Returns where a resource that was removed in `window` may be moving to.
    pub(crate) fn find_possible_move(&self, window: RemovalWindow) -> Option<PossibleMove> {
        let blocked = self.possible_moves.get(&window).cloned();
        blocked.or_else(|| {
            self.stale_application
                .clone()
                .map(PossibleMove::StaleApplication)
        })
    }
}

impl UnblockedTimes {
    fn get_time(&self, reason: BlockedReason) -> Option<Instant> {
        match reason {
            BlockedReason::RenderFailed => self.rendered,
            BlockedReason::ChildrenNotApplied => self.children_applied,
        }
    }

    fn advance_time(&mut self, reason: BlockedReason, time: Instant) {
        let latest = match reason {
            BlockedReason::RenderFailed => &mut self.rendered,
            BlockedReason::ChildrenNotApplied => &mut self.children_applied,
        };
        *latest = (*latest).max(Some(time));
    }

    fn rewind_times(&mut self, time: Instant) {
        self.rendered = self.rendered.min(Some(time));
        self.children_applied = self.children_applied.min(Some(time));
    }
}

impl ApplicationEntry {
    fn will_render(&self) -> bool {
        !(self.info.is_deleting || self.is_spec_rejected)
    }

    /// Returns when its parent requested the commit that changes it, until it has rendered that change.
    fn get_pending_change_time(&self) -> Option<Instant> {
        let change = self.parent_change?;
        let is_pending =
            change.generation.is_none() || self.rendered_generation < change.generation;
        is_pending.then_some(change.requested_at)
    }
}

impl RegistryState {
    /// Returns whether `id`, or an ancestor, is being deleted or is no longer declared by its parent. Its
    /// source directory is usually removed in the same commit.
    fn is_being_removed(&self, id: &ApplicationId) -> bool {
        self.iter_ancestors(id)
            .any(|(id, ApplicationEntry { info, .. })| {
                let parent = info
                    .parent
                    .as_ref()
                    .and_then(|parent| self.applications.get(parent));
                let is_undeclared = match (
                    parent.and_then(|parent| parent.declared.as_ref()),
                    id.to_resource_key(),
                ) {
                    (Some(siblings), Some(key)) => !siblings.desired.contains_resource(&key),
                    _ => false,
                };
                info.is_deleting || is_undeclared
            })
    }

    /// Returns whether `other` may delay a prune of `id`. An Application of another tenant may not, unless
    /// it is a child that `id` declares.
    fn can_block_prune(&self, other: &ApplicationId, id: &ApplicationId) -> bool {
        let (Some(ApplicationEntry { info, .. }), Some(entry)) =
            (self.applications.get(other), self.applications.get(id))
        else {
            return false;
        };
        info.tenant.is_none()
            || info.tenant == entry.info.tenant
            || (info.parent.as_ref() == Some(id) && !self.is_being_removed(other))
    }

    /// Iterates over the repositories that `id` and its ancestors read.
    fn iter_repositories<'a>(
        &'a self,
        id: &ApplicationId,
    ) -> impl Iterator<Item = &'a String> + use<'a> {
        self.iter_ancestors(id)
            .flat_map(|(_, entry)| &entry.sources)
            .map(|source| &source.repository)
    }

    fn share_repository(&self, left: &ApplicationId, right: &ApplicationId) -> bool {
        self.iter_repositories(left).any(|repository| {
            self.iter_repositories(right)
                .any(|other| other == repository)
        })
    }

    fn is_child_observed(&self, child: &AppliedChild) -> bool {
        self.applications
            .get(&child.id)
            .is_some_and(|ApplicationEntry { info, .. }| {
                !info.is_deleting && info.generation >= child.generation
            })
    }

    /// Marks the children that the new render `desired` of `id` changes. Call it before replacing claims.
    pub(super) fn record_pending_child_changes(
        &mut self,
        id: &ApplicationId,
        desired: &DesiredState,
    ) {
        let Some(entry) = self.applications.get_mut(id) else {
            return;
        };
        entry.is_applying_children = desired.iter_child_applications().next().is_some();
        let render_requested_at = entry.render_requested_at;
        let previous = entry.declared.clone();
        for resource in desired.iter_child_applications() {
            // Without a previous render, as after a restart, any child may be about to change.
            let old = previous
                .as_ref()
                .and_then(|previous| previous.desired.get_resource(&resource.key));
            if old.is_none_or(|old| old.manifest_hash != resource.manifest_hash)
                && let Some(child_id) = ApplicationId::from_resource_key(&resource.key)
                && let Some(child) = self.applications.get_mut(&child_id)
            {
                let requested_at = child
                    .get_pending_change_time()
                    .unwrap_or(render_requested_at);
                child.parent_change = Some(ParentSpecChange {
                    requested_at,
                    generation: None,
                });
            }
        }
    }

    /// If the new spec of `id` is one that its parent has applied or is applying, returns when the parent
    /// requested that commit. Renders of the old spec since then say nothing about the new one, and so no
    /// longer count as unblocked.
    pub(super) fn rewind_to_parent_change(&mut self, id: &ApplicationId) -> Option<Instant> {
        let is_being_applied = self
            .iter_ancestors(id)
            .nth(1)
            .is_some_and(|(_, parent)| parent.is_applying_children);
        let entry = self.applications.get_mut(id)?;
        let is_applied = entry.parent_change?.generation.is_some();
        if !is_applied && !is_being_applied {
            return None;
        }
        let requested_at = entry.get_pending_change_time()?;
        entry.last_unblocked.rewind_times(requested_at);
        Some(requested_at)
    }

    /// Marks `id` as blocked for `reason` on `fingerprint`, or as unblocked if that is `None`.
    ///
    /// Another fingerprint than before is a new block. The other readers of its repositories are then
    /// refreshed to the same commit, so that they can tell removals in that commit from later ones.
    pub(super) fn update_blocked_state(
        &mut self,
        id: &ApplicationId,
        reason: BlockedReason,
        fingerprint: Option<String>,
        resolved_after: Instant,
    ) {
        let Some(entry) = self.applications.get_mut(id) else {
            return;
        };
        let key = (id.clone(), reason);
        let Some(fingerprint) = fingerprint else {
            entry.last_unblocked.advance_time(reason, resolved_after);
            self.blocked.remove(&key);
            return;
        };
        if self
            .blocked
            .get(&key)
            .is_some_and(|blocked| blocked.fingerprint == fingerprint)
        {
            return;
        }
        self.blocked.insert(
            key,
            BlockedState {
                since: Instant::now(),
                fingerprint,
            },
        );
        for repository in Vec::from_iter(self.iter_repositories(id).cloned()) {
            if self
                .propagated_refreshes
                .get(&repository)
                .is_some_and(|time| *time >= resolved_after)
            {
                continue;
            }
            for reader_id in self
                .repository_readers
                .get(&repository)
                .into_iter()
                .flatten()
            {
                if reader_id != id
                    && let Some(reader) = self.applications.get_mut(reader_id)
                {
                    reader.request_refresh(resolved_after);
                }
            }
            self.propagated_refreshes.insert(repository, resolved_after);
        }
    }

    /// Finds the Applications that have not resolved a commit that `id`, or an ancestor, had resolved by
    /// `changed_at`.
    fn find_stale_applications<'a>(
        &'a self,
        id: &'a ApplicationId,
        changed_at: Instant,
    ) -> impl Iterator<Item = &'a ApplicationId> {
        let commits = self.iter_ancestors(id).flat_map(|(_, reader)| {
            reader
                .sources
                .iter()
                .enumerate()
                .map(move |(index, source)| {
                    let commit = if reader.info.is_deleting {
                        None
                    } else {
                        reader.revisions.get(index)
                    };
                    (&source.repository, commit)
                })
        });
        commits.flat_map(move |(repository, commit)| {
            self.repository_readers
                .get(repository)
                .into_iter()
                .flatten()
                .filter(move |other| {
                    self.applications.get(*other).is_some_and(|entry| {
                        let has_resolved = commit
                            .is_some_and(|commit| entry.revisions.contains(commit))
                            || entry.resolved_after >= Some(changed_at);
                        !has_resolved
                            && *other != id
                            && entry.will_render()
                            && self.can_block_prune(other, id)
                    })
                })
        })
    }

    /// Finds the Applications that share a repository with `id`, and whose new spec is being applied by a
    /// parent or has not been rendered yet.
    fn find_pending_spec_changes<'a>(
        &'a self,
        id: &'a ApplicationId,
    ) -> impl Iterator<Item = &'a ApplicationId> {
        self.applications.iter().filter_map(move |(other, entry)| {
            let is_pending = entry.is_applying_children
                || entry.rendered_generation < Some(entry.info.generation);
            let pending = if is_pending && other != id {
                other
            } else {
                &entry
                    .unobserved_children
                    .iter()
                    .find(|child| !self.is_child_observed(child))?
                    .id
            };
            let is_relevant = entry.will_render()
                && self.can_block_prune(other, id)
                && self.share_repository(id, other);
            is_relevant.then_some(pending)
        })
    }

    /// Finds an Application that shares a repository with `id`, became blocked with the change that removed
    /// a resource in `window`, and is still blocked.
    fn find_blocked_destination(
        &self,
        id: &ApplicationId,
        window: RemovalWindow,
    ) -> Option<PossibleMove> {
        let ((other, reason), _) = self.blocked.iter().find(|((other, reason), blocked)| {
            let has_recovered_since = |entry: &ApplicationEntry| {
                entry.last_unblocked.get_time(*reason) >= Some(window.rendered_at)
            };
            other != id
                && blocked.since >= window.requested_at
                && self
                    .applications
                    .get(other)
                    .is_some_and(|entry| !has_recovered_since(entry))
                && self.can_block_prune(other, id)
                && self.share_repository(id, other)
                && !self.is_being_removed(other)
        })?;
        Some(match reason {
            BlockedReason::RenderFailed => PossibleMove::FailedApplication(other.clone()),
            BlockedReason::ChildrenNotApplied => PossibleMove::UnappliedChildOf(other.clone()),
        })
    }

    fn refresh_stale_applications(&mut self, id: &ApplicationId, changed_at: Instant) {
        for other in Vec::from_iter(self.find_stale_applications(id, changed_at).cloned()) {
            if let Some(entry) = self.applications.get_mut(&other)
                && entry.resolve_after < changed_at
            {
                entry.request_refresh(changed_at);
            }
        }
    }
}

impl ApplicationRegistry {
    /// Records the progress of the Application `id` in applying its children.
    pub(crate) fn publish_child_state(&self, id: &ApplicationId, children: ChildSyncState) {
        let ChildSyncState {
            is_applying,
            unapplied_fingerprint,
            mut existing,
            outdated,
        } = children;
        let mut state = self.state.lock();
        for child in existing
            .iter()
            .filter(|child| !outdated.contains(&child.id))
        {
            if let Some(change) = state
                .applications
                .get_mut(&child.id)
                .and_then(|entry| entry.parent_change.as_mut())
            {
                change.generation.get_or_insert(child.generation);
            }
        }
        existing.retain(|child| !state.is_child_observed(child));
        existing.shrink_to_fit();
        let Some(entry) = state.applications.get_mut(id) else {
            return;
        };
        entry.is_applying_children = is_applying;
        entry.unobserved_children = existing;
        // The children are those of its last successful render.
        if let Some(resolved_after) = entry.last_unblocked.rendered {
            state.update_blocked_state(
                id,
                BlockedReason::ChildrenNotApplied,
                unapplied_fingerprint,
                resolved_after,
            );
        }
    }

    /// Returns the window of the resources that the latest render of `id` no longer has.
    pub(crate) fn get_removal_window(&self, id: &ApplicationId) -> RemovalWindow {
        let rendered_at = Instant::now();
        let requested_at = self
            .state
            .lock()
            .applications
            .get(id)
            .map_or(rendered_at, |entry| entry.render_requested_at);
        RemovalWindow {
            requested_at,
            rendered_at,
        }
    }

    /// Takes the barrier for the resources that `id` removed in `windows`, and refreshes the stale
    /// Applications. `changed_at` is when the desired state of `id` last changed.
    pub(crate) fn compute_prune_barrier(
        &self,
        id: &ApplicationId,
        changed_at: Instant,
        windows: BTreeSet<RemovalWindow>,
    ) -> PruneBarrier {
        let mut state = self.state.lock();
        let stale = state
            .find_stale_applications(id, changed_at)
            .next()
            .cloned();
        let stale_entry = stale
            .as_ref()
            .and_then(|other| state.applications.get(other));
        if stale_entry.is_some_and(|entry| entry.resolve_after < changed_at) {
            state.refresh_stale_applications(id, changed_at);
        }
        PruneBarrier {
            stale_application: stale
                .or_else(|| state.find_pending_spec_changes(id).next().cloned()),
            possible_moves: windows
                .into_iter()
                .filter_map(|window| Some((window, state.find_blocked_destination(id, window)?)))
                .collect(),
        }
    }

    /// Refreshes the Applications that have not resolved the commit of `id`. It does so once for each
    /// `changed_at`, because it visits every reader of a repository.
    pub(crate) fn refresh_stale_applications(&self, id: &ApplicationId, changed_at: Instant) {
        let mut state = self.state.lock();
        let Some(entry) = state.applications.get_mut(id) else {
            return;
        };
        if entry.announced_change.replace(changed_at) != Some(changed_at) {
            state.refresh_stale_applications(id, changed_at);
        }
    }
}
