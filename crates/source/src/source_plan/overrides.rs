//! Argo CD's adjustments to a source: `.argocd-source.yaml` files and build variables.

use std::sync::LazyLock;

use keymount_api::source::ApplicationSource;
use keymount_common::text;
use regex::{Captures, Regex};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ascii_regex::compile_ascii_regex;
use crate::error::{Error, FileError};
use crate::target::RenderTarget;

/// An override file cannot change these fields, which would point the source elsewhere.
const LOCATION_FIELDS: [&str; 5] = ["repoURL", "path", "chart", "targetRevision", "ref"];

/// Matches `$$`, `$NAME` and `${NAME}`.
static VARIABLE_REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| compile_ascii_regex(r"\$(?:\$|(\w+)|\{(\w+)\})"));

/// Applies the JSON merge patch from the `.argocd-source.yaml` at `file`.
pub(super) fn apply_override_file(
    source: &ApplicationSource,
    file: &str,
    mut patch: Value,
) -> Result<ApplicationSource, Error> {
    if let Some(fields) = patch.as_object_mut() {
        fields.retain(|field, _| !LOCATION_FIELDS.contains(&field.as_str()));
    }
    let mut merged = json!(source);
    if !patch.is_null() {
        merge_patch(&mut merged, patch);
    }
    let overridden = ApplicationSource::deserialize(merged)
        .map_err(|error| Error::in_file(file, redact_serde_error(&error)))?;
    if overridden.helm.values_from != source.helm.values_from {
        return Err(Error::in_file(file, FileError::ValuesFromOverride));
    }
    Ok(overridden)
}

/// Unlike `json_patch::merge`, this keeps the nulls inside an object that `base` does not have.
/// In `helm.valuesObject`, such a null removes a default of the chart.
fn merge_patch(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            for (key, value) in patch {
                if value.is_null() {
                    base.remove(&key);
                } else {
                    merge_patch(base.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (base, patch) => *base = patch,
    }
}

/// serde has no error kinds, and its messages quote values, except the one for an unknown field.
fn redact_serde_error(error: &serde_json::Error) -> FileError {
    let message = error.to_string();
    match message.split(',').next() {
        Some(clause) if clause.starts_with("unknown field") => {
            FileError::UnknownOverrideField(clause.into())
        }
        _ => FileError::InvalidOverrideType,
    }
}

/// Expands Argo CD's build variables in the fields where Argo CD does. `$$` becomes `$`, and an
/// unknown variable is left unchanged.
pub(super) fn expand_build_variables(
    source: &mut ApplicationSource,
    revision: &str,
    target: &RenderTarget,
) {
    let ApplicationSource {
        helm,
        kustomize,
        path,
        repo_url,
        target_revision,
        ..
    } = source;
    let get_replacement = |captures: &Captures| {
        let Some(name) = captures.get(1).or(captures.get(2)) else {
            return "$".to_owned();
        };
        let value: &str = match name.as_str() {
            "ARGOCD_APP_NAME" => &target.name,
            "ARGOCD_APP_NAMESPACE" => &target.namespace,
            "ARGOCD_APP_PROJECT_NAME" => &target.project,
            "ARGOCD_APP_REVISION" => revision,
            "ARGOCD_APP_REVISION_SHORT" => text::truncate_bytes(revision, 7),
            "ARGOCD_APP_REVISION_SHORT_8" => text::truncate_bytes(revision, 8),
            "ARGOCD_APP_SOURCE_PATH" => path,
            "ARGOCD_APP_SOURCE_REPO_URL" => repo_url,
            "ARGOCD_APP_SOURCE_TARGET_REVISION" => target_revision,
            _ => &captures[0],
        };
        value.to_owned()
    };

    let mut fields = Vec::new();
    fields.extend(
        helm.parameters
            .iter_mut()
            .map(|parameter| &mut parameter.value),
    );
    fields.extend(&mut helm.value_files);
    fields.extend(
        helm.file_parameters
            .iter_mut()
            .map(|parameter| &mut parameter.path),
    );
    fields.extend(&mut kustomize.images);
    fields.extend(kustomize.common_labels.values_mut());
    if kustomize.common_annotations_envsubst {
        fields.extend(kustomize.common_annotations.values_mut());
    }
    for field in fields {
        if field.contains('$') {
            *field = VARIABLE_REFERENCE
                .replace_all(field, &get_replacement)
                .into_owned();
        }
    }
}
