//! The state that Applications share: which one declares which resource, and which revisions each has
//! resolved. It also holds the handles that wake their workers.

pub(crate) mod claims;
pub(crate) mod prune_barrier;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use keymount_api::application_status::ResourceKey;
use keymount_source::compute_repository_key;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::claims::{ClusterResourceKey, DeclaredResources};
use self::prune_barrier::{
    AppliedChild, BlockedReason, BlockedState, ParentSpecChange, UnblockedTimes,
};
use crate::model::application_id::ApplicationId;
use crate::model::application_info::ApplicationInfo;

/// Bounds the walk over ancestors, which may form a cycle.
const MAX_ANCESTOR_COUNT: usize = 64;
/// Takes the place of a source fingerprint while an Application's spec is rejected.
const REJECTED_SPEC_FINGERPRINT: &str = "rejected spec";

/// The state that all Applications of one process share.
#[derive(Default)]
pub struct ApplicationRegistry {
    state: Mutex<RegistryState>,
    is_standalone: bool,
}

#[derive(Default)]
struct RegistryState {
    applications: HashMap<ApplicationId, ApplicationEntry>,
    /// The Applications that declare each resource, in the order in which they first did.
    claimants: HashMap<ClusterResourceKey, Vec<ApplicationId>>,
    /// The Applications that read each repository.
    repository_readers: HashMap<String, BTreeSet<ApplicationId>>,
    /// The Applications whose desired state is not known.
    blocked: BTreeMap<(ApplicationId, BlockedReason), BlockedState>,
    /// For each repository, the last refresh time that a blocked Application passed to its other readers.
    propagated_refreshes: HashMap<String, Instant>,
}

/// The result of one render attempt, as other Applications see it.
pub(crate) struct RenderReport {
    /// The generation of the Application that was rendered.
    pub(crate) generation: i64,
    /// The revisions were resolved at or after this time.
    pub(crate) resolved_after: Instant,
    /// The resolved revision of each source.
    pub(crate) revisions: Vec<String>,
    /// `None` if there is no successful render, in which case the previous claims remain.
    pub(crate) declared: Option<DeclaredResources>,
    /// The fingerprint of the sources, if they failed to render.
    pub(crate) failed_fingerprint: Option<String>,
    /// Whether the previous report was for another spec.
    pub(crate) has_spec_changed: bool,
}

struct SourceReference {
    repository: String,
    target_revision: String,
}

struct ApplicationEntry {
    /// Its `sources` are moved to the field below.
    info: ApplicationInfo,
    sources: Vec<SourceReference>,
    wakeup: Arc<Notify>,
    is_spec_rejected: bool,
    /// Its next render must resolve revisions at or after this time.
    resolve_after: Instant,
    /// The time of the oldest refresh request that no report covers.
    oldest_pending_refresh: Option<Instant>,

    // From its last report.
    resolved_after: Option<Instant>,
    /// The time of the oldest refresh request that the report covers.
    render_requested_at: Instant,
    rendered_generation: Option<i64>,
    revisions: Vec<String>,
    declared: Option<DeclaredResources>,

    // For the prune barrier.
    last_unblocked: UnblockedTimes,
    parent_change: Option<ParentSpecChange>,
    /// The last change of its desired state for which it refreshed the other Applications.
    announced_change: Option<Instant>,
    /// It is about to apply children, or has not diffed them yet.
    is_applying_children: bool,
    /// The children that it has applied, whose new generation is not registered yet.
    unobserved_children: Vec<AppliedChild>,
}

impl ApplicationEntry {
    fn new(resolve_after: Instant) -> Self {
        Self {
            info: ApplicationInfo::default(),
            sources: Vec::new(),
            wakeup: Arc::default(),
            is_spec_rejected: false,
            resolve_after,
            oldest_pending_refresh: None,
            resolved_after: None,
            render_requested_at: resolve_after,
            rendered_generation: None,
            revisions: Vec::new(),
            declared: None,
            last_unblocked: UnblockedTimes::default(),
            parent_change: None,
            announced_change: None,
            is_applying_children: false,
            unobserved_children: Vec::new(),
        }
    }

    fn request_refresh(&mut self, resolve_after: Instant) {
        self.resolve_after = self.resolve_after.max(resolve_after);
        if self.oldest_pending_refresh.is_none() && self.resolved_after < Some(resolve_after) {
            self.oldest_pending_refresh = Some(resolve_after);
        }
        self.wakeup.notify_one();
    }
}

impl RegistryState {
    /// Iterates over the Application `id`, and then its ancestors.
    fn iter_ancestors<'a>(
        &'a self,
        id: &ApplicationId,
    ) -> impl Iterator<Item = (&'a ApplicationId, &'a ApplicationEntry)> + Clone + use<'a> {
        let first = self.applications.get_key_value(id);
        std::iter::successors(first, |(_, entry)| {
            self.applications.get_key_value(entry.info.parent.as_ref()?)
        })
        .take(MAX_ANCESTOR_COUNT)
    }

    fn wake_application(&self, id: &ApplicationId) {
        if let Some(entry) = self.applications.get(id) {
            entry.wakeup.notify_one();
        }
    }

    fn remove_repository_reader(&mut self, id: &ApplicationId) {
        let Some(entry) = self.applications.get(id) else {
            return;
        };
        for SourceReference { repository, .. } in &entry.sources {
            let Some(readers) = self.repository_readers.get_mut(repository) else {
                continue;
            };
            readers.remove(id);
            if readers.is_empty() {
                self.repository_readers.remove(repository);
                self.propagated_refreshes.remove(repository);
            }
        }
    }
}

impl ApplicationRegistry {
    /// Creates a registry for the command line, which knows only one Application.
    pub(crate) fn new_standalone() -> Self {
        Self {
            is_standalone: true,
            ..Self::default()
        }
    }

    /// Returns whether other Applications may exist that the registry does not know.
    pub(crate) fn is_standalone(&self) -> bool {
        self.is_standalone
    }

    /// Adds or updates the Application `id`, and requests a render that resolves revisions at or after
    /// `resolve_after`. The returned handle is notified whenever the Application must reconcile.
    pub fn register_application(
        &self,
        id: &ApplicationId,
        mut info: ApplicationInfo,
        resolve_after: Instant,
    ) -> Arc<Notify> {
        let mut state = self.state.lock();
        state.remove_repository_reader(id);
        let mut sources = Vec::with_capacity(info.sources.len());
        for source in std::mem::take(&mut info.sources) {
            let repository = compute_repository_key(&source.repo_url);
            state
                .repository_readers
                .entry(repository.clone())
                .or_default()
                .insert(id.clone());
            sources.push(SourceReference {
                repository,
                target_revision: source.target_revision,
            });
        }
        if info.is_deleting {
            state.replace_claims(id, None);
        }
        let entry = state
            .applications
            .entry(id.clone())
            .or_insert_with(|| ApplicationEntry::new(resolve_after));
        entry.info = info;
        entry.sources = sources;
        entry.request_refresh(resolve_after);
        entry.wakeup.clone()
    }

    /// Removes the Application `id` and its claims.
    pub fn unregister_application(&self, id: &ApplicationId) {
        let mut state = self.state.lock();
        state.replace_claims(id, None);
        state.remove_repository_reader(id);
        state.applications.remove(id);
        for reason in [
            BlockedReason::RenderFailed,
            BlockedReason::ChildrenNotApplied,
        ] {
            state.blocked.remove(&(id.clone(), reason));
        }
    }

    /// Records whether the spec of the Application `id` is rejected, so that it will not render.
    pub fn set_spec_rejected(&self, id: &ApplicationId, is_rejected: bool) {
        let mut state = self.state.lock();
        let Some(entry) = state.applications.get_mut(id) else {
            return;
        };
        entry.is_spec_rejected = is_rejected;
        let resolve_after = entry.resolve_after;
        if is_rejected {
            state.rewind_to_parent_change(id);
            let fingerprint = Some(REJECTED_SPEC_FINGERPRINT.into());
            state.update_blocked_state(id, BlockedReason::RenderFailed, fingerprint, resolve_after);
        }
    }

    /// Refreshes the Applications that read `repository` at a target revision for which
    /// `is_affected_revision` is true. Returns their number.
    pub fn refresh_repository(
        &self,
        repository: &str,
        is_affected_revision: impl Fn(&str) -> bool,
        resolve_after: Instant,
    ) -> usize {
        let RegistryState {
            applications,
            repository_readers,
            ..
        } = &mut *self.state.lock();
        let is_affected = |source: &SourceReference| {
            source.repository == repository && is_affected_revision(&source.target_revision)
        };
        let mut refreshed_count = 0;
        for id in repository_readers.get(repository).into_iter().flatten() {
            if let Some(entry) = applications.get_mut(id)
                && entry.sources.iter().any(is_affected)
            {
                entry.request_refresh(resolve_after);
                refreshed_count += 1;
            }
        }
        refreshed_count
    }

    /// Returns the keys of the repositories that any Application reads.
    pub fn list_repositories(&self) -> Vec<String> {
        self.state
            .lock()
            .repository_readers
            .keys()
            .cloned()
            .collect()
    }

    /// Returns the time at or after which the next render of `id` must resolve its revisions.
    pub(crate) fn get_refresh_time(&self, id: &ApplicationId) -> Option<Instant> {
        self.state
            .lock()
            .applications
            .get(id)
            .map(|entry| entry.resolve_after)
    }

    pub(crate) fn request_refresh(&self, id: &ApplicationId, resolve_after: Instant) {
        if let Some(entry) = self.state.lock().applications.get_mut(id) {
            entry.request_refresh(resolve_after);
        }
    }

    pub(crate) fn wake_application(&self, id: &ApplicationId) {
        self.state.lock().wake_application(id);
    }

    pub(crate) fn wake_all_applications(&self) {
        for entry in self.state.lock().applications.values() {
            entry.wakeup.notify_one();
        }
    }

    /// Records the result of a render of the Application `id`.
    pub(crate) fn publish_render(&self, id: &ApplicationId, report: RenderReport) {
        let resolved_after = report.resolved_after;
        let mut state = self.state.lock();
        let parent_requested_at = if report.has_spec_changed {
            state.rewind_to_parent_change(id)
        } else {
            None
        };
        let Some(entry) = state.applications.get_mut(id) else {
            return;
        };
        entry.resolved_after = Some(resolved_after);
        entry.rendered_generation = Some(report.generation);
        entry.revisions = report.revisions;
        let request_times = entry
            .oldest_pending_refresh
            .take()
            .into_iter()
            .chain(parent_requested_at);
        entry.render_requested_at = request_times.fold(resolved_after, Instant::min);
        if entry.resolve_after > resolved_after {
            entry.oldest_pending_refresh = Some(entry.resolve_after);
        }

        if let Some(declared) = report.declared
            && !entry.info.is_deleting
            && entry
                .declared
                .as_ref()
                .is_none_or(|previous| !Arc::ptr_eq(&previous.desired, &declared.desired))
        {
            state.record_pending_child_changes(id, &declared.desired);
            state.replace_claims(id, Some(declared));
        }
        state.update_blocked_state(
            id,
            BlockedReason::RenderFailed,
            report.failed_fingerprint,
            resolved_after,
        );
    }

    /// Returns whether `key` is the Application `id` or one of its ancestors. The health of such a
    /// resource depends on that of `id`, so `id` must not wait for it.
    pub(crate) fn is_self_or_ancestor(&self, id: &ApplicationId, key: &ResourceKey) -> bool {
        let Some(candidate) = ApplicationId::from_resource_key(key) else {
            return false;
        };
        self.state
            .lock()
            .iter_ancestors(id)
            .any(|(ancestor, _)| *ancestor == candidate)
    }
}
