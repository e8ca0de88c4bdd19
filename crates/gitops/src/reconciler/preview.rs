//! Computes what a sync would change, with dry runs only.

use std::time::Instant;

use keymount_api::application_status::{ApplicationStatus, GuardFinding};
use serde_json::Value;

use super::resource_change::ResourceChange;
use crate::apply_body::build_update_body;
use crate::cluster::discovery::DISCOVERY_MAX_AGE;
use crate::context::ApplicationContext;
use crate::error::{Error, ResourceError};
use crate::inventory::{LiveState, restore_inventory};
use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::model::live_summary::LiveSummary;
use crate::model::sync_annotations::SyncAnnotations;
use crate::model::sync_options::DeletionPolicy;
use crate::model::tracking::{find_owner, set_owner};
use crate::render::{PreviousRender, RenderJob, ResolvedSources};
use crate::util::run_concurrently;

/// Returns the changes that a sync would make, and the guard's findings. `status` is the stored one.
///
/// The changes never hold a Secret's value, or one that the guard finds.
pub async fn preview_sync(
    context: &ApplicationContext,
    status: &ApplicationStatus,
) -> Result<(Vec<ResourceChange>, Vec<GuardFinding>), Error> {
    let previous = PreviousRender::new(None, status);
    let job = RenderJob {
        context,
        previous: &previous,
        resolve_after: Instant::now(),
        is_forced: false,
    };
    let mut resolved = ResolvedSources::default();
    let output = match job.render_and_scan(&mut resolved).await {
        Ok(output) => output,
        // A manifest that exposes a Secret's value is not sent, even for a dry run.
        Err(Error::Guard(findings)) => return Ok((Vec::new(), findings)),
        Err(error) => return Err(error),
    };

    let mut changes = preview_applies(context, &output.desired).await?;
    changes.extend(preview_prunes(context, &output.desired, status).await?);
    changes.retain(|change| change.before != change.after);
    for change in &mut changes {
        change.redact_sensitive_values(&resolved.values.taint);
    }
    Ok((changes, output.findings))
}

async fn preview_applies(
    context: &ApplicationContext,
    desired: &DesiredState,
) -> Result<Vec<ResourceChange>, Error> {
    let requests = desired
        .iter_non_hooks()
        .map(|resource| preview_apply(context, resource))
        .collect();
    let mut changes = Vec::new();
    for (resource, result) in desired
        .iter_non_hooks()
        .zip(run_concurrently(requests).await)
    {
        changes.push(result.map_err(|error| Error::for_resource(&resource.key, error))?);
    }
    Ok(changes)
}

async fn preview_apply(
    context: &ApplicationContext,
    resource: &DesiredResource,
) -> Result<ResourceChange, ResourceError> {
    let key = &resource.key;
    let build_creation =
        || ResourceChange::new(key.clone(), Value::Null, resource.parse_manifest());
    let Some(api_resource) = &resource.api_resource else {
        return Ok(build_creation());
    };
    let Some(live) = context
        .client
        .get_if_served(&api_resource.to_endpoint(key))
        .await?
    else {
        return Ok(build_creation());
    };
    let applier = context.create_applier(api_resource, key);
    let mut body = build_update_body(context, &applier, resource, &live)
        .await?
        .manifest;
    set_owner(&mut body, key, &context.id);
    let is_first_apply = find_owner(key, &live).is_none();
    let after = match applier.predict_update(&live, &body, is_first_apply).await {
        Ok(predicted) => predicted,
        // The sync would recreate the object.
        Err(error) if error.is_invalid() && resource.force => resource.parse_manifest(),
        Err(error) => return Err(error.into()),
    };
    Ok(ResourceChange::new(key.clone(), live, after))
}

/// Lists the owned objects of the inventory in `status` that `desired` no longer has.
async fn preview_prunes(
    context: &ApplicationContext,
    desired: &DesiredState,
    status: &ApplicationStatus,
) -> Result<Vec<ResourceChange>, Error> {
    let discovery = context
        .destination()
        .discover_resources(DISCOVERY_MAX_AGE)
        .await?;
    let mut requests = Vec::new();
    for (key, entry) in restore_inventory(&status.resources) {
        if entry.is_hook
            || desired.contains_resource(&key)
            || desired.skips_resource(&context.spec, &key)
        {
            continue;
        }
        let Some(api_resource) = discovery.find_version_or_preferred(&key, &entry.version) else {
            continue;
        };
        requests.push(async move {
            let result = context
                .client
                .get_if_served(&api_resource.to_endpoint(&key))
                .await;
            (key, entry, result)
        });
    }

    let mut changes = Vec::new();
    for (key, mut entry, result) in run_concurrently(requests).await {
        let Some(live) = result.map_err(|error| Error::for_resource(&key, error))? else {
            continue;
        };
        entry.live = LiveState::Present(LiveSummary::from_object(&key, &live));
        let is_kept = SyncAnnotations::parse(&live, &context.spec.options)
            .is_ok_and(|annotations| annotations.options.prune == DeletionPolicy::Never);
        if entry.is_live_object_owned_by(&context.id) && !is_kept {
            changes.push(ResourceChange::new(key, live, Value::Null));
        }
    }
    Ok(changes)
}
