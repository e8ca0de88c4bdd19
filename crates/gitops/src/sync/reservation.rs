//! The write-ahead inventory: a resource is stored as owned before it is applied, so that a crash cannot
//! orphan its object.

use keymount_api::application_status::{ApplicationStatus, ResourceKey};

use super::operation::SyncOperation;
use crate::cycle::ReconcileCycle;
use crate::inventory::Ownership;
use crate::model::desired_resource::DesiredResource;
use crate::state::ApplicationState;
use crate::status::save_status;
use crate::status::store::StatusError;

/// Marks those of `resources` that are about to be applied as owned, and stores the status unless it
/// already covers them.
pub(super) async fn reserve_resources(
    state: &mut ApplicationState,
    cycle: &ReconcileCycle<'_>,
    operation: Option<&SyncOperation>,
    resources: &[&DesiredResource],
) -> Result<(), StatusError> {
    let context = cycle.context;
    let mut needs_write = false;
    for resource in resources {
        let Some(entry) = state.inventory.get_mut(&resource.key) else {
            continue;
        };
        let will_apply = !entry.live.is_unknown()
            && entry.conflict.is_none()
            && (resource.is_hook() || entry.needs_apply(context, &resource.key));
        if !will_apply {
            continue;
        }
        let may_get_new_uid =
            resource.is_hook() || resource.force || !entry.is_live_object_owned_by(&context.id);
        if may_get_new_uid || !entry.is_owned() {
            entry.ownership = Ownership::Reserved;
        }
        if !is_stored_as_owned(
            state.status_writer.stored_status(),
            &resource.key,
            &entry.ownership,
        ) {
            needs_write = true;
        }
    }
    if needs_write {
        save_status(state, cycle, operation).await?;
    }
    Ok(())
}

/// Returns whether `status` records the resource `key` as reserved, or as owned with the same UID.
fn is_stored_as_owned(
    status: &ApplicationStatus,
    key: &ResourceKey,
    ownership: &Ownership,
) -> bool {
    let Ok(index) = status
        .resources
        .binary_search_by(|resource| resource.key.cmp(key))
    else {
        return false;
    };
    let stored = &status.resources[index];
    stored.owned && (stored.uid.is_empty() || stored.uid == ownership.uid())
}
