//! The label and annotation that mark an object as managed, and Argo CD's equivalents.

use keymount_api::application_status::ResourceKey;
use kube::api::ObjectMeta;
use serde_json::Value;

use super::application_id::ApplicationId;

/// The label that selects the objects to watch.
pub(crate) const MANAGED_LABEL: &str = "keymount.dev/managed";
/// The annotation that names the Application that applied an object.
pub(crate) const OWNER_ANNOTATION: &str = "keymount.dev/owner";
pub(crate) const ARGO_TRACKING_ANNOTATION: &str = "argocd.argoproj.io/tracking-id";
const ARGO_TRACKING_LABELS: [&str; 2] =
    ["argocd.argoproj.io/instance", "app.kubernetes.io/instance"];

/// Returns the trimmed value of the annotation `name`.
pub(crate) fn get_annotation<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][name]
        .as_str()
        .map(str::trim)
}

/// Marks the manifest `body` of the object `key` as managed by `owner`.
pub(crate) fn set_owner(body: &mut Value, key: &ResourceKey, owner: &ApplicationId) {
    body["metadata"]["labels"][MANAGED_LABEL] = "true".into();
    body["metadata"]["annotations"][OWNER_ANNOTATION] =
        format!("{owner}{}", format_owner_suffix(key)).into();
}

/// Returns the Application that applied `object`.
pub(crate) fn find_owner(key: &ResourceKey, object: &Value) -> Option<ApplicationId> {
    parse_owner_annotation(key, get_annotation(object, OWNER_ANNOTATION)?)
}

/// Like [`find_owner`], for a typed object.
pub(crate) fn find_owner_in_metadata(
    key: &ResourceKey,
    metadata: &ObjectMeta,
) -> Option<ApplicationId> {
    parse_owner_annotation(key, metadata.annotations.as_ref()?.get(OWNER_ANNOTATION)?)
}

/// Returns the Argo CD Application that the tracking annotation of `object` names.
pub(crate) fn find_argo_owner_by_annotation<'a>(
    key: &ResourceKey,
    object: &'a Value,
) -> Option<&'a str> {
    let tracking_id = get_annotation(object, ARGO_TRACKING_ANNOTATION)?;
    let (application, namespaced_name) =
        tracking_id.split_once(&format!(":{}/{}:", key.group, key.kind))?;
    let (_, name) = namespaced_name.split_once('/')?;
    (name == key.name).then_some(application)
}

/// Returns the Argo CD Application that a tracking label of `object` names, as in Argo CD 2.
pub(crate) fn find_argo_owner_by_label(object: &Value) -> Option<&str> {
    ARGO_TRACKING_LABELS
        .iter()
        .find_map(|label| object["metadata"]["labels"][label].as_str())
}

/// The annotation names the object too, because controllers copy annotations to the objects they create.
fn format_owner_suffix(key: &ResourceKey) -> String {
    format!(":{}/{}:{}/{}", key.group, key.kind, key.namespace, key.name)
}

fn parse_owner_annotation(key: &ResourceKey, annotation: &str) -> Option<ApplicationId> {
    annotation
        .strip_suffix(&format_owner_suffix(key))
        .map(ApplicationId::from_stored)
}
