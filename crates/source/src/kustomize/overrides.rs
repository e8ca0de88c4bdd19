//! Applies `source.kustomize` to a kustomization, as Argo CD does with `kustomize edit`.

use std::collections::BTreeMap;

use keymount_api::source::KustomizeOptions;
use serde_json::{Map, Value, json};

use crate::error::SpecError;

type KustomizationFields = Map<String, Value>;

pub(super) fn apply_overrides(
    fields: &mut KustomizationFields,
    options: &KustomizeOptions,
) -> Result<(), SpecError> {
    for (field, value) in [
        ("namePrefix", &options.name_prefix),
        ("nameSuffix", &options.name_suffix),
        ("namespace", &options.namespace),
    ] {
        if !value.is_empty() {
            fields.insert(field.into(), json!(value));
        }
    }
    for image in &options.images {
        set_image(fields, image);
    }
    for replicas in &options.replicas {
        let Some(count) = parse_replica_count(&json!(replicas.count)) else {
            return Err(SpecError::InvalidReplicaCount(replicas.name.clone()));
        };
        upsert_list_entry(
            fields,
            "replicas",
            json!({"name": replicas.name, "count": count}),
        );
    }
    for patch in &options.patches {
        upsert_list_entry(fields, "patches", json!(patch));
    }
    for component in &options.components {
        upsert_list_entry(fields, "components", json!(component));
    }
    set_labels(fields, options)?;

    let conflict_policy =
        ConflictPolicy::new(options.force_common_annotations, "forceCommonAnnotations");
    merge_pairs(
        fields,
        "commonAnnotations",
        &options.common_annotations,
        conflict_policy,
    )
}

fn set_labels(
    fields: &mut KustomizationFields,
    options: &KustomizeOptions,
) -> Result<(), SpecError> {
    let labels = &options.common_labels;
    if options.label_without_selector && !labels.is_empty() {
        let entry = json!({"pairs": labels, "includeTemplates": options.label_include_templates});
        upsert_list_entry(fields, "labels", entry);
        return Ok(());
    }
    let conflict_policy = ConflictPolicy::new(options.force_common_labels, "forceCommonLabels");
    merge_pairs(fields, "commonLabels", labels, conflict_policy)
}

fn set_image(fields: &mut KustomizationFields, image: &str) {
    let mut entry = parse_image_override(image);
    let mut existing_entries = fields
        .get("images")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let existing = existing_entries
        .find(|existing| existing["name"] == entry["name"])
        .unwrap_or(&Value::Null);
    // A `*` keeps the value of the kustomization.
    for field in ["newName", "newTag", "digest"] {
        if entry[field] == "*" {
            entry[field] = existing[field].clone();
        }
    }
    upsert_list_entry(fields, "images", entry);
}

/// Converts `[old=]name[:tag][@digest]` to an entry of `images`.
fn parse_image_override(image: &str) -> Value {
    let (old_name, reference) = match image.split_once('=') {
        Some((old_name, reference)) => (Some(old_name), reference),
        None => (None, image),
    };
    let (tagged_name, digest) = match reference.split_once('@') {
        Some((tagged_name, digest)) => (tagged_name, Some(digest)),
        None => (reference, None),
    };
    // A colon before the last slash introduces a port, not a tag.
    let (name, tag) = match tagged_name.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (tagged_name, None),
    };
    let new_name = old_name.and(Some(name));
    json!({"name": old_name.unwrap_or(name), "newName": new_name, "newTag": tag, "digest": digest})
}

/// Accepts an integer, or a string that contains one.
fn parse_replica_count(count: &Value) -> Option<u64> {
    count.as_u64().or_else(|| count.as_str()?.parse().ok())
}

/// Replaces the entry that is equal to `entry` or has the same `name`, or else appends `entry`.
fn upsert_list_entry(fields: &mut KustomizationFields, field: &str, entry: Value) {
    let mut list = fields
        .get(field)
        .and_then(Value::as_array)
        .cloned()
        .unwrap_or_default();
    let has_same_name =
        |existing: &Value| entry["name"].is_string() && existing["name"] == entry["name"];
    match list
        .iter()
        .position(|existing| *existing == entry || has_same_name(existing))
    {
        Some(index) => list[index] = entry,
        None => list.push(entry),
    }
    fields.insert(field.into(), list.into());
}

/// The handling of a label or annotation key that the kustomization already has.
#[derive(Clone, Copy)]
enum ConflictPolicy {
    Replace,
    /// Fails with advice to set `force_option`.
    Reject {
        force_option: &'static str,
    },
}

impl ConflictPolicy {
    fn new(is_forced: bool, force_option: &'static str) -> Self {
        if is_forced {
            Self::Replace
        } else {
            Self::Reject { force_option }
        }
    }
}

fn merge_pairs(
    fields: &mut KustomizationFields,
    field: &'static str,
    pairs: &BTreeMap<String, String>,
    conflict_policy: ConflictPolicy,
) -> Result<(), SpecError> {
    let mut merged = fields
        .get(field)
        .and_then(Value::as_object)
        .cloned()
        .unwrap_or_default();
    for (key, value) in pairs {
        if let ConflictPolicy::Reject { force_option } = conflict_policy
            && merged.contains_key(key)
        {
            return Err(SpecError::KustomizeKeyConflict {
                key: key.clone(),
                field,
                force_option,
            });
        }
        merged.insert(key.clone(), json!(value));
    }
    fields.insert(field.into(), merged.into());
    Ok(())
}
