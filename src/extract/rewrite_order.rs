//! Converts extractions to file rewrites, ordered so that every pod has its values after each one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use keymount_source::read_file;
use serde_json::{Value, json};

use super::config_map_consumers::EnvChange;
use super::containers::{ContainerLocation, has_opted_in};
use super::edit::{EditOperation, ObjectEdit, TextSplice};
use super::extraction::{ManifestChange, SecretExtraction};
use super::file_rewrite::{FileRewrite, ManifestEdits, apply_edits};
use super::manifest_index::ManifestIndex;

/// The source objects whose text cannot be edited safely.
pub(super) struct UneditableObjects {
    pub(super) source_indexes: BTreeSet<usize>,
}

/// Returns the rewrites of workloads, followed by those of ConfigMaps. A file that has both is
/// rewritten twice.
pub(super) fn plan_rewrites(
    index: &ManifestIndex,
    extractions: &[SecretExtraction],
) -> Result<Vec<FileRewrite>, UneditableObjects> {
    let edits_by_source = collect_edits(index, extractions);
    let mut sources_by_file: BTreeMap<&Path, Vec<usize>> = BTreeMap::new();
    for &source_index in edits_by_source.keys() {
        sources_by_file
            .entry(&index.sources[source_index].file)
            .or_default()
            .push(source_index);
    }

    let mut workload_rewrites = Vec::new();
    let mut config_map_rewrites = Vec::new();
    let mut uneditable = BTreeSet::new();
    for (file, source_indexes) in sources_by_file {
        let original = read_file(file).unwrap_or_default();
        let edit_objects = |selected: &[usize]| {
            let objects: Vec<_> = selected
                .iter()
                .map(|source_index| &edits_by_source[source_index])
                .collect();
            apply_edits(&original, &objects)
        };
        let mut workloads = source_indexes.clone();
        workloads
            .retain(|source_index| index.sources[*source_index].manifest.kind() != "ConfigMap");
        let intermediate = if workloads.is_empty() {
            Some(original.clone())
        } else {
            edit_objects(&workloads)
        };

        if let Some(intermediate) = intermediate
            && let Some(complete) = edit_objects(&source_indexes)
        {
            workload_rewrites.push(FileRewrite {
                file: file.into(),
                before: original,
                after: intermediate.clone(),
            });
            config_map_rewrites.push(FileRewrite {
                file: file.into(),
                before: intermediate,
                after: complete,
            });
        } else {
            let mut failed = source_indexes.clone();
            failed.retain(|source_index| edit_objects(&[*source_index]).is_none());
            // If no object fails in isolation, their edits conflict with each other.
            uneditable.extend(if failed.is_empty() {
                source_indexes
            } else {
                failed
            });
        }
    }
    if !uneditable.is_empty() {
        return Err(UneditableObjects {
            source_indexes: uneditable,
        });
    }
    let rewrites = workload_rewrites.into_iter().chain(config_map_rewrites);
    Ok(rewrites
        .filter(|rewrite| rewrite.before != rewrite.after)
        .collect())
}

/// Returns the edits of `extractions` by source index.
fn collect_edits<'a>(
    index: &ManifestIndex<'a>,
    extractions: &[SecretExtraction],
) -> BTreeMap<usize, ManifestEdits<'a>> {
    let mut edits_by_source = BTreeMap::new();
    let mut add_edit = |source_index: usize, edit: ObjectEdit| {
        let manifest = index.sources[source_index].manifest;
        let object = edits_by_source
            .entry(source_index)
            .or_insert_with(|| ManifestEdits {
                manifest,
                edits: Vec::new(),
            });
        object.edits.push(edit);
    };

    let mut removed_keys: BTreeMap<usize, BTreeSet<String>> = BTreeMap::new();
    let mut added_variables: BTreeMap<&ContainerLocation, Vec<Value>> = BTreeMap::new();
    for extraction in extractions {
        let leak = extraction.site.first_leak();
        match &extraction.change {
            ManifestChange::ReplaceLiteral { ranges, .. } => {
                let replacements = ranges.iter().cloned().zip(extraction.iter_references());
                let splices = replacements
                    .map(|(range, reference)| TextSplice::new(range, reference))
                    .collect();
                let operation = EditOperation::ReplaceSubstrings(splices);
                add_edit(
                    extraction.source_index,
                    ObjectEdit {
                        pointer: leak.pointer.clone(),
                        operation,
                    },
                );
            }
            ManifestChange::RemoveConfigMapKey(consumers) => {
                removed_keys
                    .entry(extraction.source_index)
                    .or_default()
                    .insert(leak.key.clone());
                let reference: String = extraction.iter_references().collect();
                for consumer in consumers {
                    let container = &consumer.container;
                    match &consumer.change {
                        EnvChange::AddVariable(name) => {
                            let variable = json!({"name": name, "value": reference});
                            added_variables.entry(container).or_default().push(variable);
                        }
                        EnvChange::ReplaceValueFrom(env_index) => {
                            let pointer = format!("{}/env/{env_index}", container.pointer);
                            let operation = EditOperation::ReplaceValueFrom(reference.clone());
                            add_edit(container.source_index, ObjectEdit { pointer, operation });
                        }
                    }
                }
            }
        }
    }
    for (source_index, keys) in removed_keys {
        add_edit(
            source_index,
            ObjectEdit {
                pointer: "/data".into(),
                operation: EditOperation::RemoveFields(keys),
            },
        );
    }
    // These edits come after the others, because they shift the indexes in `env`.
    for (container, variables) in added_variables {
        add_edit(
            container.source_index,
            build_variables_edit(index, container, variables),
        );
    }
    for (source_index, template_pointer) in find_templates_without_opt_in(index, extractions) {
        let object = &index.sources[source_index].manifest.object;
        let path = ["metadata", "annotations", "keymount.dev/inject"];
        add_edit(
            source_index,
            ObjectEdit::add_nested_field(object, template_pointer, &path, "true".into()),
        );
    }
    edits_by_source
}

/// Inserts `variables` at the start of `env`, so that every `$(NAME)` can still expand them.
fn build_variables_edit(
    index: &ManifestIndex,
    container: &ContainerLocation,
    variables: Vec<Value>,
) -> ObjectEdit {
    if container.get_value(index)["env"].is_array() {
        ObjectEdit {
            pointer: format!("{}/env", container.pointer),
            operation: EditOperation::PrependItems(variables),
        }
    } else {
        ObjectEdit {
            pointer: container.pointer.clone(),
            operation: EditOperation::AddField {
                name: "env".into(),
                value: variables.into(),
            },
        }
    }
}

/// Returns the source index and pointer of each pod template that needs `keymount.dev/inject`.
fn find_templates_without_opt_in<'a>(
    index: &ManifestIndex,
    extractions: &'a [SecretExtraction],
) -> BTreeSet<(usize, &'a str)> {
    extractions
        .iter()
        .flat_map(SecretExtraction::list_containers)
        .filter(|container| {
            container
                .list_instances(index)
                .iter()
                .any(|instance| !has_opted_in(instance.workload))
        })
        .map(|container| (container.source_index, container.template_pointer.as_str()))
        .collect()
}
