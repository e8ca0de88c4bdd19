//! Operations on `FieldsV1`, the JSON encoding of a set of fields in `managedFields`.
//!
//! A member is `f:NAME` for a field, `k:KEYS` or `v:VALUE` for a list item, or `.` for the value
//! itself. A member with an empty set stands for its whole value.

use keymount_common::object::array_or_empty;
use serde_json::{Map, Value, json};

/// Builds the set of all fields of `value`.
pub(super) fn build_field_set(value: &Value) -> Value {
    let fields = value.as_object().into_iter().flatten();
    let mut set: Map<_, _> = fields
        .map(|(name, field)| (format!("f:{name}"), build_field_set(field)))
        .collect();
    if !set.is_empty() {
        set.insert(".".into(), json!({}));
    }
    set.into()
}

/// Adds the members of `other` to `set`.
pub(super) fn merge_sets(set: &mut Value, other: &Value) {
    if !set.is_object() {
        *set = json!({});
    }
    for (member, subset) in other.as_object().into_iter().flatten() {
        merge_sets(&mut set[member], subset);
    }
}

/// Returns whether two sets have a leaf in common.
pub(super) fn has_common_field(left: &Value, right: &Value) -> bool {
    let (Some(left), Some(right)) = (left.as_object(), right.as_object()) else {
        return false;
    };
    if left.is_empty() && right.is_empty() {
        return true;
    }
    left.iter().any(|(member, left_subset)| {
        member != "."
            && right
                .get(member)
                .is_some_and(|right_subset| has_common_field(left_subset, right_subset))
    })
}

/// Returns whether `set` has every field of `value`.
pub(super) fn covers_value(set: &Value, value: &Value) -> bool {
    let Some(members) = set.as_object() else {
        return value.is_null();
    };
    if members.is_empty() {
        return true;
    }
    match value {
        Value::Object(fields) => fields
            .iter()
            .all(|(name, field)| covers_value(&set[format!("f:{name}")], field)),
        Value::Array(items) => items.iter().all(|item| {
            members.iter().any(|(member, subset)| {
                matches_list_item(member, item) && covers_value(subset, item)
            })
        }),
        _ => false,
    }
}

/// Returns the part of `set` that `value` has.
pub(super) fn restrict_to_value(set: &Value, value: &Value) -> Value {
    let mut restricted = Map::new();
    for (member, subset) in set.as_object().into_iter().flatten() {
        if member == "." {
            restricted.insert(member.clone(), subset.clone());
            continue;
        }
        let child = match member.strip_prefix("f:") {
            Some(name) => value.get(name).filter(|field| !field.is_null()),
            None => array_or_empty(value)
                .iter()
                .find(|item| matches_list_item(member, item)),
        };
        let Some(child) = child else { continue };
        let restricted_subset = restrict_to_value(subset, child);
        // A subset that has become empty would stand for the whole field.
        if restricted_subset == *subset || restricted_subset != json!({}) {
            restricted.insert(member.clone(), restricted_subset);
        }
    }
    restricted.into()
}

/// Removes from `value` the fields that `removed_set` has and `retained_set` lacks.
pub(super) fn remove_fields(value: &mut Value, removed_set: &Value, retained_set: &Value) {
    for (member, removed_subset) in removed_set.as_object().into_iter().flatten() {
        match (
            &mut *value,
            member.strip_prefix("f:"),
            retained_set.get(member),
        ) {
            (Value::Object(fields), Some(name), None) => {
                fields.remove(name);
            }
            (Value::Object(fields), Some(name), Some(retained_subset)) => {
                if let Some(field) = fields.get_mut(name) {
                    remove_fields(field, removed_subset, retained_subset);
                }
            }
            (Value::Array(items), None, None) => {
                items.retain(|item| !matches_list_item(member, item))
            }
            (Value::Array(items), None, Some(retained_subset)) => {
                for item in items
                    .iter_mut()
                    .filter(|item| matches_list_item(member, item))
                {
                    remove_fields(item, removed_subset, retained_subset);
                }
            }
            _ => {}
        }
    }
}

/// Returns whether `member`, such as `k:{"name":"web"}`, identifies the list item `item`.
fn matches_list_item(member: &str, item: &Value) -> bool {
    match member.split_once(':') {
        Some(("v", encoded)) => {
            serde_json::from_str::<Value>(encoded).is_ok_and(|value| value == *item)
        }
        // `item` may omit a key that has a default, such as a port's protocol.
        Some(("k", encoded)) => serde_json::from_str::<Map<_, _>>(encoded).is_ok_and(|keys| {
            keys.iter()
                .all(|(name, key)| item.get(name).is_none_or(|value| value == key))
        }),
        _ => false,
    }
}
