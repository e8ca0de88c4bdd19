//! Field ownership of a live object, as its `managedFields` records it.

use keymount_common::object::{array_or_empty, str_or_empty};
use serde_json::{Value, json};

use super::field_set::{build_field_set, covers_value, merge_sets};

/// The field manager of every object that a sync applies.
pub(super) const SYNC_FIELD_MANAGER: &str = "keymount-sync";

/// Returns the entries of the `managedFields` of `live`.
pub(super) fn list_entries(live: &Value) -> &[Value] {
    array_or_empty(&live["metadata"]["managedFields"])
}

/// Returns whether `entry` records keymount's own applies.
pub(super) fn is_sync_entry(entry: &Value) -> bool {
    entry["manager"] == SYNC_FIELD_MANAGER && entry["operation"] == "Apply"
}

/// Returns whether `entry` belongs to kubectl, Argo CD or Helm, rather than to a controller.
pub(super) fn is_deployment_tool_entry(entry: &Value) -> bool {
    let manager = str_or_empty(&entry["manager"]);
    entry["subresource"].is_null()
        && (manager.starts_with("kubectl")
            || manager.starts_with("argocd")
            || matches!(manager, "helm" | "before-first-apply"))
}

/// Returns whether the replica count was last set through the `scale` subresource, as autoscalers do.
pub(super) fn was_scaled_by_subresource(live: &Value) -> bool {
    list_entries(live).iter().any(|entry| {
        entry["subresource"] == "scale" && entry["fieldsV1"]["f:spec"]["f:replicas"].is_object()
    })
}

/// Returns whether `live` has every value of `desired`. It may have more fields, such as defaults.
pub fn contains_fields(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .all(|(name, value)| contains_fields(&live[name], value)),
        (Value::Array(live_items), Value::Array(desired_items)) => {
            live_items.len() == desired_items.len()
                && live_items
                    .iter()
                    .zip(desired_items)
                    .all(|(live, desired)| contains_fields(live, desired))
        }
        _ => live == desired,
    }
}

/// Returns whether `live` is provably unchanged since `desired` was applied. If it is not, only a dry
/// run can tell.
///
/// Owning an atomic field proves that no other manager has added to it.
pub(crate) fn is_unchanged_since_apply(live: &Value, desired: &Value) -> bool {
    // `managedFields` never lists these.
    let mut desired = desired.clone();
    if let Some(fields) = desired.as_object_mut() {
        for name in ["apiVersion", "kind", "status"] {
            fields.remove(name);
        }
    }
    if let Some(metadata) = desired.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("name");
        metadata.remove("namespace");
    }
    contains_fields(live, &desired)
        && list_entries(live)
            .iter()
            .any(|entry| is_sync_entry(entry) && covers_value(&entry["fieldsV1"], &desired))
}

/// Returns the `managedFields` under which a rejected apply removes the fields that block it, or `None`
/// if there are none.
///
/// A blocking field is one of `forbidden_fields` that nobody set, such as the default `rollingUpdate`
/// of a Deployment that changes to `Recreate`. If `was_accepted_before`, manual edits block too, such as
/// a new port number under an existing port name.
pub(super) fn claim_blocking_fields(
    live: &Value,
    desired: &Value,
    forbidden_fields: &[String],
    was_accepted_before: bool,
) -> Option<Value> {
    let mut claimed_set = Value::Null;
    for field in forbidden_fields {
        let pointer = format!("/{}", field.replace('.', "/"));
        if let Some(value) = live.pointer(&pointer)
            && desired.pointer(&pointer).is_none()
        {
            let mut set = build_field_set(value);
            for name in field.rsplit('.') {
                set = json!({format!("f:{name}"): set});
            }
            merge_sets(&mut claimed_set, &set);
        }
    }
    let is_manual_edit = |entry: &Value| {
        was_accepted_before
            && is_deployment_tool_entry(entry)
            && entry["manager"] != "kubectl-rollout"
    };
    replace_entries(live, desired, claimed_set, is_manual_edit, |entry| {
        Some(entry["fieldsV1"].clone())
    })
}

/// Returns the `managedFields` of `live` without the entries that `is_removed` selects, or `None` if
/// nothing would change.
///
/// keymount's own entry comes last. It gains `claimed_set`, which is null for no fields, and the set that
/// `get_inherited_set` returns for each removed entry.
pub(super) fn replace_entries(
    live: &Value,
    desired: &Value,
    mut claimed_set: Value,
    is_removed: impl Fn(&Value) -> bool,
    get_inherited_set: impl Fn(&Value) -> Option<Value>,
) -> Option<Value> {
    let entries = list_entries(live);
    if claimed_set.is_null() && !entries.iter().any(&is_removed) {
        return None;
    }
    let sync_entry = entries.iter().find(|entry| is_sync_entry(entry));
    let api_version = &sync_entry.unwrap_or(desired)["apiVersion"];

    let mut new_entries = Vec::new();
    for entry in entries {
        if !is_sync_entry(entry) && !is_removed(entry) {
            new_entries.push(entry.clone());
            continue;
        }
        // A field set is valid only for the API version that it was recorded in.
        if entry["apiVersion"] != *api_version {
            continue;
        }
        if is_sync_entry(entry) {
            merge_sets(&mut claimed_set, &entry["fieldsV1"]);
        } else if let Some(inherited_set) = get_inherited_set(entry) {
            merge_sets(&mut claimed_set, &inherited_set);
        }
    }
    if claimed_set.is_null() {
        claimed_set = json!({});
    }
    new_entries.push(json!({
        "manager": SYNC_FIELD_MANAGER,
        "operation": "Apply",
        "apiVersion": api_version,
        "fieldsType": "FieldsV1",
        "fieldsV1": claimed_set,
    }));
    Some(new_entries.into())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::ssa) fn build_entry(manager: &str, operation: &str, fields: Value) -> Value {
        json!({
            "manager": manager,
            "operation": operation,
            "apiVersion": "v1",
            "fieldsType": "FieldsV1",
            "fieldsV1": fields,
        })
    }

    #[test]
    fn defaults_are_not_changes_but_additions_to_atomic_fields_are() {
        let desired =
            json!({"kind": "Service", "spec": {"selector": {"a": "1"}, "ports": [{"port": 80}]}});
        let ports = json!({"k:{\"port\":80,\"protocol\":\"TCP\"}": {".": {}, "f:port": {}}});
        let build_live = |selector, owned_set| {
            let entry = build_entry(SYNC_FIELD_MANAGER, "Apply", json!({"f:spec": owned_set}));
            json!({
                "metadata": {"managedFields": [entry]},
                "spec": {"selector": selector, "ports": [{"port": 80, "protocol": "TCP"}], "type": "ClusterIP"},
            })
        };
        let defaulted = build_live(
            json!({"a": "1"}),
            json!({"f:selector": {}, "f:ports": ports}),
        );
        assert!(is_unchanged_since_apply(&defaulted, &desired));
        let extended = build_live(json!({"a": "1", "b": "2"}), json!({"f:ports": ports}));
        assert!(!is_unchanged_since_apply(&extended, &desired));
    }
}
