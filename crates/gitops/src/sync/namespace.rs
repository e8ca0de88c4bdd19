//! The destination namespace of `CreateNamespace=true`.

use k8s_openapi::api::core::v1::Namespace;
use keymount_api::application_status::ResourceKey;
use keymount_common::text::compute_stable_digest;
use serde_json::json;

use crate::cluster::api_resource::ObjectEndpoint;
use crate::context::ApplicationContext;
use crate::error::{Error, ResourceError};
use crate::model::desired_state::DesiredState;
use crate::progress::SyncError;

const FIELD_MANAGER_SUFFIX_LENGTH: usize = 8;

/// Creates the destination namespace, and applies `managedNamespaceMetadata` to it.
///
/// The namespace is not in the inventory, and so is never deleted.
pub async fn create_namespace(context: &ApplicationContext) -> Result<(), Error> {
    let key = build_namespace_key(context);
    apply_namespace(context, &key)
        .await
        .map_err(|error| Error::for_resource(&key, error))
}

/// Calls [`create_namespace`] if the sync options ask for it and `desired` does not declare the namespace.
pub(super) async fn create_namespace_if_enabled(
    context: &ApplicationContext,
    desired: &DesiredState,
) -> Result<(), SyncError> {
    let spec = &context.spec;
    let key = build_namespace_key(context);
    let is_enabled =
        spec.options.create_namespace && !key.name.is_empty() && !spec.raw.compare_only;
    if !is_enabled || desired.contains_resource(&key) {
        return Ok(());
    }
    create_namespace(context)
        .await
        .map_err(|error| SyncError::Resources(vec![error]))
}

fn build_namespace_key(context: &ApplicationContext) -> ResourceKey {
    ResourceKey::new("", "Namespace", "", &context.spec.raw.destination.namespace)
}

async fn apply_namespace(
    context: &ApplicationContext,
    key: &ResourceKey,
) -> Result<(), ResourceError> {
    let endpoint = ObjectEndpoint::new::<Namespace>(None, &key.name);
    let exists = match context.client.without_impersonation().get(&endpoint).await {
        Ok(namespace) => namespace.is_some(),
        // Credentials that are limited to a namespace may not read it.
        Err(error) if error.is_forbidden() => true,
        Err(error) => return Err(error.into()),
    };
    let managed_metadata = &context.spec.raw.sync_policy.managed_namespace_metadata;
    if exists && managed_metadata.is_none() {
        return Ok(());
    }
    context.check_write(key)?;

    let mut metadata = json!(managed_metadata.clone().unwrap_or_default());
    metadata["name"] = key.name.clone().into();
    let body = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
    // Each Application has its own field manager, or those that share the namespace would remove each
    // other's labels.
    let id_digest = compute_stable_digest(context.id.as_str());
    let field_manager = format!(
        "keymount-namespace-{}",
        &id_digest[..FIELD_MANAGER_SUFFIX_LENGTH]
    );
    context
        .client
        .apply(&endpoint, &field_manager, &body)
        .await?;
    Ok(())
}
