//! Adoption of the fields that kubectl, Helm or Argo CD applied before keymount did.

use keymount_common::object::{array_or_empty, str_or_empty};
use serde_json::{Value, json};

use super::field_set::{has_common_field, merge_sets, remove_fields, restrict_to_value};
use super::managed_fields::{
    is_deployment_tool_entry, is_sync_entry, list_entries, replace_entries,
};

/// The annotation in which a client-side apply stores the whole manifest.
pub(crate) const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Returns the `managedFields` to set before applying `desired`, or `None` if they need no change.
///
/// A field that is shared with another deployment tool would remain after git drops it, so that tool's
/// entry is removed. A field with no owner keeps its value. On the first apply, keymount inherits the
/// fields of the tools that would have pruned them.
pub(super) fn adopt_managed_fields(
    live: &Value,
    desired: &Value,
    is_first_apply: bool,
) -> Option<Value> {
    let sync_entry = list_entries(live).iter().find(|entry| is_sync_entry(entry));
    let owned_set = sync_entry.map_or(&Value::Null, |entry| &entry["fieldsV1"]);
    let is_removed = |entry: &Value| {
        is_deployment_tool_entry(entry)
            && (is_first_apply || has_common_field(&entry["fieldsV1"], owned_set))
    };
    let last_applied = parse_last_applied(live);
    let get_inherited_set = |entry: &Value| {
        if !is_first_apply || !is_pruning_manager(entry) {
            return None;
        }
        let set = &entry["fieldsV1"];
        match &last_applied {
            // A client-side apply also owns the defaults that the server set, but would not have removed them.
            Some(manifest) if entry["operation"] == "Update" => {
                Some(restrict_to_value(set, manifest))
            }
            _ => Some(set.clone()),
        }
    };
    replace_entries(live, desired, Value::Null, is_removed, get_inherited_set)
}

/// Removes from `dry_run_result` the fields that a real first apply of `body` to `live` would remove
/// after adopting them. The tracking labels and annotations of the previous tools are retained.
pub(super) fn remove_adopted_fields(live: &Value, body: &Value, dry_run_result: &mut Value) {
    let Some(adopted_entries) = adopt_managed_fields(live, body, true) else {
        return;
    };
    let mut retained_set = json!({"f:status": {}, "f:metadata": {
        "f:annotations": {format!("f:{LAST_APPLIED_ANNOTATION}"): {}, "f:argocd.argoproj.io/tracking-id": {}},
        "f:labels": {"f:app.kubernetes.io/instance": {}, "f:argocd.argoproj.io/instance": {}},
    }});
    for entry in list_entries(dry_run_result) {
        if !is_deployment_tool_entry(entry) {
            merge_sets(&mut retained_set, &entry["fieldsV1"]);
        }
    }
    if let Some(sync_entry) = array_or_empty(&adopted_entries).last() {
        remove_fields(dry_run_result, &sync_entry["fieldsV1"], &retained_set);
    }
}

/// Returns whether the manager of `entry` removes the fields that its manifest no longer has.
fn is_pruning_manager(entry: &Value) -> bool {
    match str_or_empty(&entry["manager"]) {
        "argocd-controller" | "argocd-application-controller" | "kubectl-client-side-apply" => true,
        "kubectl" => entry["operation"] == "Apply",
        _ => false,
    }
}

/// Returns the fields that a client-side apply declared, including its own annotation.
fn parse_last_applied(live: &Value) -> Option<Value> {
    let annotation = live["metadata"]["annotations"][LAST_APPLIED_ANNOTATION].as_str()?;
    let mut manifest: Value = serde_json::from_str(annotation.trim()).ok()?;
    let metadata = manifest.get_mut("metadata")?.as_object_mut()?;
    let annotations = metadata.entry("annotations").or_insert(Value::Null);
    merge_sets(annotations, &json!({LAST_APPLIED_ANNOTATION: {}}));
    if let Some(string_data) = manifest.get("stringData").cloned() {
        merge_sets(&mut manifest["data"], &string_data);
    }
    Some(manifest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ssa::managed_fields::SYNC_FIELD_MANAGER;
    use crate::ssa::managed_fields::tests::build_entry;

    #[test]
    fn fields_are_inherited_only_from_managers_that_prune() {
        let data_set = |key: &str| json!({"f:data": {format!("f:{key}"): {}}});
        let operator_entry = build_entry("operator", "Update", data_set("c"));
        let sync_entry = build_entry(SYNC_FIELD_MANAGER, "Apply", data_set("a"));
        let entries = [
            build_entry("argocd-controller", "Update", data_set("a")),
            build_entry("kubectl-create", "Update", data_set("b")),
            operator_entry.clone(),
        ];
        let desired = json!({"apiVersion": "v1"});
        let live = json!({"metadata": {"managedFields": entries}});
        assert_eq!(
            adopt_managed_fields(&live, &desired, true),
            Some(json!([operator_entry, sync_entry]))
        );

        let apply_with_kubectl = |key| {
            let kubectl_entry = build_entry("kubectl", "Apply", data_set(key));
            json!({"metadata": {"managedFields": [sync_entry, kubectl_entry]}})
        };
        assert_eq!(
            adopt_managed_fields(&apply_with_kubectl("a"), &desired, false),
            Some(json!([sync_entry]))
        );
        assert_eq!(
            adopt_managed_fields(&apply_with_kubectl("z"), &desired, false),
            None
        );
    }
}
