//! The diff stage: records in the inventory which objects exist, who owns them, and whether they match the
//! desired state. It writes nothing to the cluster.

mod conflicts;

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use keymount_api::application_status::ResourceKey;
use serde_json::Value;

use self::conflicts::ConflictFinder;
use crate::apply_body::build_update_body;
use crate::cluster::api_error::ApiError;
use crate::cluster::discovery::Discovery;
use crate::context::ApplicationContext;
use crate::cycle::ReconcileCycle;
use crate::error::ResourceError;
use crate::inventory::blocker::SyncBlocker;
use crate::inventory::{
    CachedDiff, DeclarationState, Inventory, InventoryEntry, LiveState, Ownership,
};
use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::model::live_summary::compute_content_hash;
use crate::model::tracking::{find_owner, set_owner};
use crate::ssa::ObjectApplier;
use crate::ssa::managed_fields::is_unchanged_since_apply;
use crate::state::ApplicationState;
use crate::util::run_concurrently;

/// The result of comparing a live object with its manifest.
enum Comparison {
    Equal,
    Different,
    /// The API server rejected the dry run, so a sync would fail too.
    Rejected(ApiError),
}

/// Brings the inventory up to date with the desired state and the cluster.
pub(crate) async fn update_inventory(state: &mut ApplicationState, cycle: &ReconcileCycle<'_>) {
    let Some(discovery) = &cycle.discovery else {
        return;
    };
    let context = cycle.context;
    let output = state.renderer.output();
    let desired = output.map(|output| &*output.desired);
    let inventory = &mut state.inventory;

    if let Some(output) = output {
        let is_synced = output.format_inputs() == state.status_writer.synced_inputs;
        add_desired_entries(&output.desired, is_synced, inventory);
        inventory.retain(|key, _| !output.desired.skips_resource(&context.spec, key));
    }
    update_removal_windows(context, desired, inventory);
    refresh_live_states(context, discovery, desired, inventory).await;
    resolve_ownership(context, desired.is_some(), inventory).await;
    inventory
        .retain(|_, entry| entry.is_owned() || (desired.is_some() && !entry.requires_pruning()));
}

/// Records when each resource left `desired`.
pub(crate) fn update_removal_windows(
    context: &ApplicationContext,
    desired: Option<&DesiredState>,
    inventory: &mut Inventory,
) {
    let current_window = LazyCell::new(|| context.registry.get_removal_window(&context.id));
    for (key, entry) in inventory {
        if desired.is_some_and(|desired| !desired.contains_resource(key)) {
            entry.removal_window.get_or_insert_with(|| *current_window);
        } else {
            entry.removal_window = None;
        }
    }
}

/// Gives each resource of `desired` an entry. `is_synced` says that this render has been synced, so that
/// the owned objects have no field that it lacks.
fn add_desired_entries(desired: &DesiredState, is_synced: bool, inventory: &mut Inventory) {
    for resource in &desired.resources {
        // This clones the key only for a new entry.
        let entry = match inventory.get_mut(&resource.key) {
            Some(entry) => entry,
            None => inventory.entry(resource.key.clone()).or_default(),
        };
        if entry.needs_confirmation() || entry.requires_pruning() {
            entry.clear_blocker();
        }
        entry.version.clone_from(&resource.version);
        entry.wave = resource.first_stage().wave;
        entry.is_hook = resource.is_hook();
        if is_synced && entry.is_owned() && entry.applied_hash.is_none() {
            entry.applied_hash = Some(resource.manifest_hash);
        }
    }
}

/// Reads and compares each object that may have changed.
async fn refresh_live_states(
    context: &ApplicationContext,
    discovery: &Discovery,
    desired: Option<&DesiredState>,
    inventory: &mut Inventory,
) {
    let mut requests = Vec::new();
    for (key, entry) in inventory {
        let resource = desired.and_then(|desired| desired.get_resource(key));
        entry.declaration = match (desired, resource) {
            (Some(_), None) => DeclarationState::RequiresPruning,
            _ => DeclarationState::Declared,
        };
        if !refresh_from_watch(entry, key, resource) {
            requests.push(fetch_live_state(context, discovery, key, resource, entry));
        }
    }
    run_concurrently(requests).await;
}

/// Updates `entry` from its watch. Returns whether that makes a request unnecessary.
fn refresh_from_watch(
    entry: &mut InventoryEntry,
    key: &ResourceKey,
    resource: Option<&DesiredResource>,
) -> bool {
    let needs_diff = resource.is_some_and(|resource| {
        !resource.is_hook()
            && entry
                .cached_diff
                .is_none_or(|diff| diff.manifest_hash != resource.manifest_hash)
    });
    let watched = entry
        .watch
        .as_ref()
        .and_then(|watch| watch.get_summary(key));
    match (&entry.live, watched) {
        (LiveState::Present(known), Some(watched)) if !needs_diff => {
            let is_unchanged = known.content_hash == watched.content_hash
                && known.is_terminating() == watched.is_terminating();
            if is_unchanged {
                entry.live = LiveState::Present(watched);
            }
            is_unchanged
        }
        (LiveState::Absent, None) => resource.is_some_and(DesiredResource::is_hook),
        _ => entry.requires_pruning() && !entry.is_owned(),
    }
}

async fn fetch_live_state(
    context: &ApplicationContext,
    discovery: &Discovery,
    key: &ResourceKey,
    resource: Option<&DesiredResource>,
    entry: &mut InventoryEntry,
) {
    let result = match resource {
        Some(resource) => diff_resource(context, resource, entry).await,
        None => fetch_undeclared_resource(context, discovery, key, entry).await,
    };
    let Err(error) = result else { return };
    // A resource that was only ever reserved, and that may not be read, could not be deleted either.
    entry.live =
        if error.is_forbidden() && entry.requires_pruning() && entry.ownership.uid().is_empty() {
            LiveState::Absent
        } else {
            LiveState::FetchFailed(Arc::new(error))
        };
}

/// Reads an object that only the inventory has.
async fn fetch_undeclared_resource(
    context: &ApplicationContext,
    discovery: &Discovery,
    key: &ResourceKey,
    entry: &mut InventoryEntry,
) -> Result<(), ResourceError> {
    if let Some(api_resource) = discovery.find_version_or_preferred(key, &entry.version) {
        match context.client.get(&api_resource.to_endpoint(key)).await {
            Ok(object) => {
                entry.update_live_state(context, key, &api_resource, object.as_ref());
                return Ok(());
            }
            Err(error) if error.is_not_found() => {}
            Err(error) => return Err(error.into()),
        }
    }

    // Only a fresh and complete discovery proves that the kind is gone, and its objects with it.
    let requested_at = Instant::now();
    let discovery = context
        .destination()
        .discover_resources(Duration::ZERO)
        .await?;
    if let Some(api_resource) = discovery.find_version_or_preferred(key, &entry.version) {
        let object = context.client.get(&api_resource.to_endpoint(key)).await?;
        entry.update_live_state(context, key, &api_resource, object.as_ref());
        return Ok(());
    }
    if discovery.requested_at < requested_at || discovery.unavailable_groups.contains(&key.group) {
        return Err(ResourceError::GroupUnavailable(key.group.clone()));
    }
    entry.live = LiveState::Absent;
    Ok(())
}

/// Reads the object of `resource`, and compares it unless the cached diff is still valid.
async fn diff_resource(
    context: &ApplicationContext,
    resource: &DesiredResource,
    entry: &mut InventoryEntry,
) -> Result<(), ResourceError> {
    let key = &resource.key;
    let Some(api_resource) = &resource.api_resource else {
        entry.live = LiveState::Absent;
        entry.set_blocker(SyncBlocker::Failed(ResourceError::for_unserved_version(
            resource,
        )));
        return Ok(());
    };
    let live = context
        .client
        .get_if_served(&api_resource.to_endpoint(key))
        .await?;
    entry.update_live_state(context, key, api_resource, live.as_ref());
    let (Some(live), Some(summary), None) = (&live, entry.live_summary(), resource.hook) else {
        entry.clear_blocker();
        return Ok(());
    };
    let manifest_hash = resource.manifest_hash;
    let content_hash = summary.content_hash;
    if entry.cached_diff.is_some_and(|diff| {
        diff.manifest_hash == manifest_hash && diff.content_hash == content_hash
    }) {
        return Ok(());
    }

    entry.clear_blocker();
    let applier = context.create_applier(api_resource, key);
    let is_equal = match compare_object(
        context,
        &applier,
        resource,
        live,
        content_hash,
        entry.applied_hash,
    )
    .await?
    {
        Comparison::Equal => true,
        Comparison::Different => false,
        Comparison::Rejected(error) => {
            entry.set_blocker(SyncBlocker::Failed(error.into()));
            false
        }
    };
    entry.cached_diff = Some(CachedDiff {
        manifest_hash,
        content_hash,
        is_equal,
    });
    if is_equal {
        entry.applied_hash = Some(manifest_hash);
    }
    Ok(())
}

/// Determines whether applying `resource` would change `live`, with a dry run only where needed.
async fn compare_object(
    context: &ApplicationContext,
    applier: &ObjectApplier<'_>,
    resource: &DesiredResource,
    live: &Value,
    live_content_hash: u64,
    applied_hash: Option<u64>,
) -> Result<Comparison, ResourceError> {
    let owner = find_owner(&resource.key, live);
    let has_other_owner = owner.as_ref().is_some_and(|owner| *owner != context.id);
    let has_new_manifest = applied_hash.is_some_and(|hash| hash != resource.manifest_hash);
    // An automated sync is about to apply a new manifest anyway.
    if has_other_owner || (has_new_manifest && context.spec.applies_automatically()) {
        return Ok(Comparison::Different);
    }

    let mut body = build_update_body(context, applier, resource, live)
        .await?
        .manifest;
    // The owner annotation that an unmanaged object lacks is not a difference.
    let is_managed = owner.is_some();
    if is_managed {
        set_owner(&mut body, &resource.key, &context.id);
        if applied_hash == Some(resource.manifest_hash) && is_unchanged_since_apply(live, &body) {
            return Ok(Comparison::Equal);
        }
    }
    match applier.predict_update(live, &body, !is_managed).await {
        Ok(predicted) if compute_content_hash(&predicted) == live_content_hash => {
            Ok(Comparison::Equal)
        }
        Ok(_) => Ok(Comparison::Different),
        Err(error) if is_manifest_rejection(&error) => Ok(Comparison::Rejected(error)),
        Err(error) => Err(error.into()),
    }
}

/// Returns whether `error` may be caused by the manifest, rather than by an outage or throttling.
fn is_manifest_rejection(error: &ApiError) -> bool {
    matches!(
        error.status_code(),
        Some(
            StatusCode::BAD_REQUEST
                | StatusCode::FORBIDDEN
                | StatusCode::CONFLICT
                | StatusCode::UNPROCESSABLE_ENTITY
                | StatusCode::INTERNAL_SERVER_ERROR
        )
    )
}

/// Determines the owner of each resource, from the live objects and the other Applications.
async fn resolve_ownership(
    context: &ApplicationContext,
    has_desired_state: bool,
    inventory: &mut Inventory,
) {
    let mut conflict_finder = ConflictFinder::new(context);
    for (key, entry) in inventory {
        let is_declared = has_desired_state && !entry.requires_pruning();
        match conflict_finder
            .find_conflict(key, entry.live_summary(), is_declared)
            .await
        {
            Ok(conflict) => entry.conflict = conflict,
            Err(error) => entry.live = LiveState::FetchFailed(Arc::new(error.into())),
        }
        if let Some(ownership) = determine_ownership(context, entry, is_declared) {
            entry.ownership = ownership;
        }
        if is_declared
            && !entry.is_hook
            && entry.matches_desired_state()
            && entry.needs_apply(context, key)
        {
            entry.declaration = DeclarationState::AwaitingAdoption;
        }
    }
}

/// Returns the new ownership of `entry`, or `None` if it stays as it is.
fn determine_ownership(
    context: &ApplicationContext,
    entry: &InventoryEntry,
    is_declared: bool,
) -> Option<Ownership> {
    if entry.live.is_unknown() {
        return None;
    }
    if entry.conflict.is_some() {
        return Some(Ownership::Unowned);
    }
    if let Some(live) = entry.live_summary()
        && live.is_owned_by(&context.id)
    {
        let is_same_object =
            entry.is_live_object_owned_by(&context.id) && (is_declared || entry.is_owned());
        // A copy with the owner annotation, as from a backup, is adopted only if applying would not change it.
        let is_equal_copy = is_declared && entry.matches_desired_state();
        if is_same_object || is_equal_copy {
            return Some(Ownership::from_uid(&live.uid));
        }
    }
    entry.requires_pruning().then_some(Ownership::Unowned)
}
