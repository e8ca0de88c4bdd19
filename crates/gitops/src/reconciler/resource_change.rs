//! One previewed change, with its sensitive values redacted.

use std::fmt;

use keymount_api::application::GROUP;
use keymount_api::application_status::ResourceKey;
use keymount_common::object::str_or_empty;
use keymount_guard::detect::scan_value;
use keymount_guard::{TaintedValues, redact_leaks};
use serde_json::{Map, Value};

use crate::error::{Error, ResourceError};
use crate::model::permissions::RESTRICTIONS_ANNOTATION;
use crate::model::tracking::{MANAGED_LABEL, OWNER_ANNOTATION};
use crate::ssa::adoption::LAST_APPLIED_ANNOTATION;

const REDACTED: &str = "(hidden)";

/// The change that a sync would make to one object.
pub struct ResourceChange {
    /// The object.
    pub key: ResourceKey,
    /// The live object. Null if it would be created.
    pub before: Value,
    /// The object after the sync. Null if it would be pruned.
    pub after: Value,
}

/// What a sync would do to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeAction {
    /// It does not exist yet.
    Create,
    /// It differs from the desired state.
    Update,
    /// The desired state no longer has it.
    Prune,
}

impl ChangeAction {
    /// Returns the name that the command line's output uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Update => "change",
            Self::Prune => "prune",
        }
    }
}

impl fmt::Display for ChangeAction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl ResourceChange {
    /// Creates a change without generated fields. Of a Secret's data it shows only which keys change.
    pub(super) fn new(key: ResourceKey, mut before: Value, mut after: Value) -> Self {
        remove_generated_fields(&mut before);
        remove_generated_fields(&mut after);
        if key.group_kind() != ("", "Secret") {
            return Self { key, before, after };
        }
        Self {
            key,
            before: redact_secret(&before, &after, "(hidden, before)"),
            after: redact_secret(&after, &before, "(hidden, changed)"),
        }
    }

    /// Returns what the sync would do.
    pub fn action(&self) -> ChangeAction {
        match (&self.before, &self.after) {
            (Value::Null, _) => ChangeAction::Create,
            (_, Value::Null) => ChangeAction::Prune,
            _ => ChangeAction::Update,
        }
    }

    /// Formats the change as a unified diff of YAML.
    pub fn format_unified_diff(&self) -> Result<String, Error> {
        let before = self.format_yaml(&self.before)?;
        let after = self.format_yaml(&self.after)?;
        if before == after {
            return Ok("(only a hidden value changes)\n".into());
        }
        Ok(similar::TextDiff::from_lines(&before, &after)
            .unified_diff()
            .to_string())
    }

    /// Redacts the values that the guard finds, and the Helm values in `taint`.
    pub(super) fn redact_sensitive_values(&mut self, taint: &TaintedValues) {
        let is_application = self.key.group_kind() == (GROUP, "Application");
        for object in [&mut self.before, &mut self.after] {
            redact_leaks(object);
            taint.redact_value(object);
            if is_application && let Some(spec) = object.get_mut("spec") {
                redact_application_spec("", spec);
            }
        }
    }

    fn format_yaml(&self, object: &Value) -> Result<String, Error> {
        if object.is_null() {
            return Ok(String::new());
        }
        serde_saphyr::to_string(object)
            .map_err(|error| Error::for_resource(&self.key, ResourceError::Yaml(error.into())))
    }
}

/// Redacts credentials in `value`, the field `name` of a child's spec. Its Helm values and URLs may hold
/// what its chart will put in a Secret.
fn redact_application_spec(name: &str, value: &mut Value) {
    match value {
        Value::String(text) => {
            for detection in scan_value(name, text).into_iter().rev() {
                text.replace_range(detection.range, REDACTED);
            }
        }
        Value::Array(items) => {
            for item in items {
                redact_application_spec(name, item);
            }
        }
        Value::Object(fields) => {
            // The `value` of a Helm parameter is scanned under the parameter's `name`.
            let parameter_name = fields.get("name").map(str_or_empty).map(String::from);
            for (field_name, field) in fields {
                match &parameter_name {
                    Some(parameter_name) if field_name == "value" => {
                        redact_application_spec(parameter_name, field)
                    }
                    _ => redact_application_spec(field_name, field),
                }
            }
        }
        _ => {}
    }
}

/// Removes the status and the metadata that the API server and deployment tools add.
fn remove_generated_fields(object: &mut Value) {
    // The last of these holds a copy of a Secret's values.
    const GENERATED_KEYS: [&str; 4] = [
        MANAGED_LABEL,
        OWNER_ANNOTATION,
        RESTRICTIONS_ANNOTATION,
        LAST_APPLIED_ANNOTATION,
    ];

    let Some(fields) = object.as_object_mut() else {
        return;
    };
    fields.remove("status");
    let Some(metadata) = fields.get_mut("metadata").and_then(Value::as_object_mut) else {
        return;
    };
    metadata.retain(|name, _| {
        matches!(
            name.as_str(),
            "name" | "namespace" | "labels" | "annotations" | "finalizers" | "ownerReferences"
        )
    });
    for map in metadata.values_mut().filter_map(Value::as_object_mut) {
        map.retain(|name, _| !GENERATED_KEYS.contains(&name.as_str()));
    }
    metadata.retain(|_, value| !value.as_object().is_some_and(Map::is_empty));
}

/// Returns `secret` without its values. A value that differs in `other` becomes `changed_marker`.
///
/// Every unknown field is redacted too, because a misspelled `stringData` holds values.
fn redact_secret(secret: &Value, other: &Value, changed_marker: &str) -> Value {
    let Some(fields) = secret.as_object() else {
        return Value::Null;
    };
    let mut redacted = Map::new();
    for (name, value) in fields {
        let shown = match (name.as_str(), value) {
            ("data", Value::Object(data)) => {
                redact_secret_data(data, &other["data"], changed_marker)
            }
            ("apiVersion" | "kind" | "type" | "immutable", Value::String(_) | Value::Bool(_)) => {
                value.clone()
            }
            ("metadata", _) => redact_secret_metadata(value.clone()),
            _ => REDACTED.into(),
        };
        redacted.insert(name.clone(), shown);
    }
    redacted.into()
}

fn redact_secret_data(
    data: &Map<String, Value>,
    other_data: &Value,
    changed_marker: &str,
) -> Value {
    let mut redacted = Map::new();
    for (key, value) in data {
        let has_changed = other_data
            .get(key)
            .is_some_and(|other_value| other_value != value);
        let marker = if has_changed {
            changed_marker
        } else {
            REDACTED
        };
        redacted.insert(key.clone(), marker.into());
    }
    redacted.into()
}

/// Redacts the annotations that may hold JSON, in which other tools keep a copy of the whole object.
fn redact_secret_metadata(mut metadata: Value) -> Value {
    if let Some(annotations) = metadata
        .get_mut("annotations")
        .and_then(Value::as_object_mut)
    {
        for annotation in annotations
            .values_mut()
            .filter(|annotation| str_or_empty(annotation).contains('{'))
        {
            *annotation = REDACTED.into();
        }
    }
    metadata
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn passwords_in_child_helm_values_and_url_are_redacted() {
        let canary = format!("Xq7{:x}", fastrand::u64(1 << 60..));
        let helm = json!({
            "values": format!("replicas: 3\ndb:\n  password: {canary}\n"),
            "valuesObject": {"auth": {"adminPassword": canary}},
            "parameters": [{"name": "db.password", "value": canary}, {"name": "image.tag", "value": "v2"}],
        });
        let mut spec = json!({"sources": [{"repoURL": format!("https://me:{canary}@git.test/a"), "helm": helm}]});
        redact_application_spec("", &mut spec);
        let shown = spec.to_string();
        assert!(
            !shown.contains(&canary) && shown.contains("replicas: 3") && shown.contains("v2"),
            "{shown}"
        );
    }

    #[test]
    fn secret_change_shows_only_changed_keys() {
        let canary = fastrand::u64(1 << 40..).to_string();
        let annotations = json!({
            "kubectl.kubernetes.io/last-applied-configuration": canary,
            "copy": json!({"a": canary}).to_string(),
        });
        let before = json!({
            "metadata": {"annotations": annotations},
            "data": {"same": canary, "changed": canary, "gone": canary},
        });
        let after = json!({"stringdata": {"a": canary}, "data": {"same": canary, "changed": "x", "new": canary}});
        let ResourceChange { before, after, .. } =
            ResourceChange::new(ResourceKey::new("", "Secret", "a", "b"), before, after);
        assert!(!format!("{before}{after}").contains(&canary));
        assert_eq!(
            before["data"],
            json!({"same": "(hidden)", "changed": "(hidden, before)", "gone": "(hidden)"})
        );
        assert_eq!(
            after["data"],
            json!({"same": "(hidden)", "changed": "(hidden, changed)", "new": "(hidden)"})
        );
    }
}
