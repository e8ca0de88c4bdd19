//! The settings of a parent that apply to all of its descendants.

use std::collections::BTreeSet;

use keymount_common::object::{array_or_empty, str_or_empty};
use keymount_source::compute_repository_key;
use serde_json::{Map, Value, json};

use crate::model::spec::ValidatedSpec;

/// Copies `compareOnly`, `skipChildren` and `pinChildren` from `parent` into the manifest `child`.
/// `revisions` are the resolved revisions of the parent's sources.
pub(super) fn propagate_parent_spec(
    parent: &ValidatedSpec,
    revisions: &[String],
    child: &mut Value,
) {
    let Some(child_spec) = child["spec"].as_object_mut() else {
        return;
    };
    if parent.raw.compare_only {
        child_spec.insert("compareOnly".into(), true.into());
    }
    if !parent.raw.skip_children.is_empty() {
        let own_patterns = child_spec
            .get("skipChildren")
            .map_or_default(array_or_empty);
        let mut patterns: BTreeSet<_> = own_patterns.iter().map(str_or_empty).collect();
        patterns.extend(parent.raw.skip_children.iter().map(String::as_str));
        child_spec.insert("skipChildren".into(), json!(patterns));
    }
    if parent.raw.pin_children {
        pin_sources(parent, revisions, child_spec);
    }
}

/// Pins each git source of `child_spec` that reads a repository of `parent` to the parent's commit.
fn pin_sources(parent: &ValidatedSpec, revisions: &[String], child_spec: &mut Map<String, Value>) {
    let mut is_pinned = false;
    for (field, value) in child_spec.iter_mut() {
        let sources = match (field.as_str(), value) {
            ("source", source) => std::slice::from_mut(source),
            ("sources", Value::Array(sources)) => sources,
            _ => continue,
        };
        for source in sources {
            if let Some(commit) = find_parent_commit(parent, revisions, source)
                && let Some(fields) = source.as_object_mut()
            {
                fields.insert("targetRevision".into(), commit.into());
                is_pinned = true;
            }
        }
    }
    if is_pinned {
        child_spec.insert("pinChildren".into(), true.into());
    }
}

fn find_parent_commit<'a>(
    parent: &ValidatedSpec,
    revisions: &'a [String],
    child_source: &Value,
) -> Option<&'a str> {
    if !str_or_empty(&child_source["chart"]).is_empty() {
        return None;
    }
    let repository = compute_repository_key(str_or_empty(&child_source["repoURL"]));
    let (_, commit) = parent.sources.iter().zip(revisions).find(|(source, _)| {
        source.chart.is_empty() && compute_repository_key(&source.repo_url) == repository
    })?;
    Some(commit)
}
