//! Deletes finished hooks, as their delete policies require.

use std::sync::Arc;

use keymount_api::application_status::{HealthStatus, ResourceKey};

use crate::cluster::api_resource::ApiResource;
use crate::context::ApplicationContext;
use crate::error::ResourceError;
use crate::inventory::blocker::SyncBlocker;
use crate::inventory::{Inventory, InventoryEntry};
use crate::model::desired_state::DesiredState;
use crate::prune::protection::is_safe_to_recreate;

/// Deletes the hooks of `desired` that have `HookFailed` and failed, or `HookSucceeded` and succeeded. A
/// successful hook is kept while the sync or another hook is running, which may need it.
pub(crate) async fn delete_finished_hooks(
    context: &ApplicationContext,
    desired: &DesiredState,
    inventory: &mut Inventory,
    is_sync_running: bool,
) {
    let keeps_successful_hooks = is_sync_running
        || desired
            .iter_hooks()
            .filter_map(|hook| inventory.get(&hook.key))
            .any(|entry| get_hook_health(context, entry) == Some(HealthStatus::Progressing));
    for hook in desired.iter_hooks() {
        let (Some(policy), Some(api_resource), Some(entry)) =
            (hook.hook, &hook.api_resource, inventory.get_mut(&hook.key))
        else {
            continue;
        };
        let is_due = match get_hook_health(context, entry) {
            Some(HealthStatus::Healthy) => policy.on_success && !keeps_successful_hooks,
            Some(HealthStatus::Degraded) => policy.on_failure,
            _ => false,
        };
        if is_due && let Err(error) = delete_hook(context, api_resource, &hook.key, entry).await {
            entry.set_blocker(SyncBlocker::Failed(error));
        }
    }
}

/// Returns `None` unless the hook's object exists, is owned, and is not terminating. A kind with no notion
/// of health counts as healthy.
fn get_hook_health(context: &ApplicationContext, entry: &InventoryEntry) -> Option<HealthStatus> {
    if !entry.is_live_object_owned_by(&context.id) || entry.is_terminating() {
        return None;
    }
    Some(
        entry
            .compute_health()
            .map_or(HealthStatus::Healthy, |health| health.status),
    )
}

async fn delete_hook(
    context: &ApplicationContext,
    api_resource: &Arc<ApiResource>,
    key: &ResourceKey,
    entry: &mut InventoryEntry,
) -> Result<(), ResourceError> {
    let live = context.client.get(&api_resource.to_endpoint(key)).await?;
    entry.update_live_state(context, key, api_resource, live.as_ref());
    if let Some(live) = live
        && entry.is_live_object_owned_by(&context.id)
        && is_safe_to_recreate(context, key, &live).await?
    {
        let remaining = context
            .create_applier(api_resource, key)
            .delete_object(&live)
            .await?;
        entry.update_live_state(context, key, api_resource, remaining.as_ref());
    }
    Ok(())
}
