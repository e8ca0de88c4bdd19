//! Builds the request body that applies a desired resource. The diff and the sync share it.

use serde_json::Value;

use crate::context::ApplicationContext;
use crate::error::ResourceError;
use crate::model::app_of_apps::is_child_resource;
use crate::model::desired_resource::DesiredResource;
use crate::model::manifest::normalize_metadata;
use crate::model::tracking::set_owner;
use crate::ssa::ObjectApplier;
use crate::ssa::field_path::copy_values;

/// The body that updates an existing object. It does not have the owner annotation yet.
pub(crate) struct UpdateBody {
    pub(crate) manifest: Value,
    /// Whether `manifest` may hold values that were copied from the live object.
    pub(crate) has_live_values: bool,
}

/// Builds the body that creates `resource`, marked as owned by the Application.
pub(crate) fn build_create_body(context: &ApplicationContext, resource: &DesiredResource) -> Value {
    let mut manifest = resource.parse_manifest();
    restrict_if_child(context, resource, &mut manifest);
    set_owner(&mut manifest, &resource.key, &context.id);
    manifest
}

/// Builds the body that updates `live` to `resource`. Ignored fields keep their live values.
pub(crate) async fn build_update_body(
    context: &ApplicationContext,
    applier: &ObjectApplier<'_>,
    resource: &DesiredResource,
    live: &Value,
) -> Result<UpdateBody, ResourceError> {
    let mut manifest = resource.parse_manifest();
    let preserved_paths = applier
        .find_preserved_paths(
            live,
            &context.spec.ignore_rules,
            &resource.nondeterministic_paths,
        )
        .await?;
    copy_values(&mut manifest, live, &preserved_paths);
    normalize_metadata(&mut manifest)?;
    restrict_if_child(context, resource, &mut manifest);
    Ok(UpdateBody {
        manifest,
        has_live_values: !preserved_paths.is_empty(),
    })
}

/// This runs after live values are copied, so that `ignoreDifferences` cannot lift a child's restrictions.
fn restrict_if_child(
    context: &ApplicationContext,
    resource: &DesiredResource,
    manifest: &mut Value,
) {
    if context.destination().is_local() && is_child_resource(&resource.key) {
        context.permissions.restrict_child(manifest);
    }
}
