//! Taint tracking: finds the values that a render read from Secrets in the output of that render.

mod encodings;
#[cfg(test)]
mod tests;

use std::slice;

use keymount_api::application_status::{GuardFinding, Severity};
use keymount_common::object::{array_or_empty, str_or_empty};
use keymount_source::{SecretContent, SecretInput};
use serde_json::Value;

use self::encodings::{MIN_DISTINCTIVE_BYTES, list_decodings, list_encodings};
use crate::detect::{is_secret_name, scan_value};
use crate::json::{REDACTED, iter_fields};

/// The values that one render read from Secrets.
///
/// It does not implement `Debug`, because it contains the values.
#[derive(Default)]
pub struct TaintedValues {
    values: Vec<TaintedValue>,
}

struct TaintedValue {
    /// The source of the value, such as "the key password of the Secret shop/db".
    origin: String,
    /// The forms in which a template may write the value.
    encodings: Vec<String>,
    /// Whether the value is shorter than [`MIN_DISTINCTIVE_BYTES`], and matches only a whole word.
    is_short: bool,
}

impl TaintedValues {
    /// Collects the values to track from the Secret keys that a render read.
    pub fn new(inputs: &[SecretInput]) -> Self {
        Self {
            values: inputs.iter().flat_map(collect_tainted_values).collect(),
        }
    }

    /// Returns the source of a tainted value that `text` contains, if there is one.
    pub fn find_origin(&self, text: &str) -> Option<&str> {
        find_tainted_value(&self.values, text).map(|value| value.origin.as_str())
    }

    /// Returns a finding for each field of `object` that contains a tainted value.
    ///
    /// The data of a Secret is exempt.
    pub fn scan_object(&self, object: &Value) -> Vec<GuardFinding> {
        let mut findings = Vec::new();
        if self.values.is_empty() {
            return findings;
        }
        for (field, content) in iter_fields(object) {
            if SECRET_DATA_FIELDS.contains(&field.as_str()) && is_secret(object) {
                continue;
            }
            visit_scalars(content, field, &mut |key, text| {
                if let Some(origin) = self.find_origin(text) {
                    findings.push(self.create_finding(object, key, origin));
                }
            });
            visit_field_names(content, &mut |name| {
                if let Some(origin) = self.find_origin_in_field_name(name) {
                    findings.push(self.create_finding(object, name, origin));
                }
            });
        }
        findings
    }

    /// Replaces each string, number and field name in `value` that contains a tainted value.
    pub fn redact_value(&self, value: &mut Value) {
        if self.values.is_empty() {
            return;
        }
        match value {
            Value::Object(fields) => {
                for (mut name, mut child) in std::mem::take(fields) {
                    self.redact_value(&mut child);
                    if self.find_origin_in_field_name(&name).is_some() {
                        name = REDACTED.into();
                    }
                    fields.insert(name, child);
                }
            }
            Value::Array(items) => {
                for item in items {
                    self.redact_value(item);
                }
            }
            Value::String(text) if self.find_origin(text).is_some() => *value = REDACTED.into(),
            Value::Number(number) if self.find_origin(&number.to_string()).is_some() => {
                *value = REDACTED.into()
            }
            _ => {}
        }
    }

    /// Like [`Self::redact_value`], but if any value is tainted, also redacts all data of a Secret.
    ///
    /// That data may contain a tainted value in an encoding that is not recognized.
    pub fn redact_object(&self, object: &mut Value) {
        if self.values.is_empty() {
            return;
        }
        if is_secret(object) {
            for field in SECRET_DATA_FIELDS {
                if let Some(Value::Object(data)) = object.get_mut(field) {
                    for value in data.values_mut() {
                        *value = REDACTED.into();
                    }
                }
            }
        }
        self.redact_value(object);
    }

    /// Ignores short values, because Kubernetes itself has fields named `key` and `secret`.
    fn find_origin_in_field_name(&self, name: &str) -> Option<&str> {
        let value = find_tainted_value(&self.values, name)?;
        (!value.is_short).then_some(&value.origin)
    }

    fn redact_text(&self, text: &str) -> String {
        match self.find_origin(text) {
            Some(_) => REDACTED.to_owned(),
            None => text.to_owned(),
        }
    }

    fn create_finding(&self, object: &Value, key: &str, origin: &str) -> GuardFinding {
        let metadata = &object["metadata"];
        GuardFinding {
            severity: Severity::Error,
            kind: self.redact_text(str_or_empty(&object["kind"])),
            namespace: self.redact_text(str_or_empty(&metadata["namespace"])),
            name: self.redact_text(str_or_empty(&metadata["name"])),
            key: self.redact_text(key),
            message: format!(
                "holds a value from {origin}, which may appear only in a Secret's data. Use a \
                 secretKeyRef, or a ${{vault:PATH#KEY}} reference, in its place"
            ),
        }
    }
}

impl TaintedValue {
    /// Returns `None` for an empty `value`, and for a short one unless `name` implies a secret.
    fn new(origin: &str, name: &str, value: &[u8]) -> Option<Self> {
        let length = value.trim_ascii().len();
        let is_short = length < MIN_DISTINCTIVE_BYTES;
        if length == 0 || (is_short && !is_secret_name(name)) {
            return None;
        }
        Some(Self {
            origin: origin.into(),
            encodings: list_encodings(value),
            is_short,
        })
    }

    fn occurs_in_text(&self, text: &str) -> bool {
        let is_whole_word = |start: usize, end: usize| {
            !text[..start].ends_with(char::is_alphanumeric)
                && !text[end..].starts_with(char::is_alphanumeric)
        };
        self.encodings.iter().any(|encoding| {
            text.match_indices(encoding)
                .any(|(start, _)| !self.is_short || is_whole_word(start, start + encoding.len()))
        })
    }

    fn occurs_in_json(&self, json: &Value) -> bool {
        let mut is_found = false;
        let mut search_text = |text: &str| {
            is_found |= find_tainted_value(slice::from_ref(self), text).is_some();
        };
        visit_field_names(json, &mut search_text);
        visit_scalars(json, "", &mut |_, text| search_text(text));
        is_found
    }
}

/// The fields of a Secret that may contain a tainted value.
const SECRET_DATA_FIELDS: [&str; 2] = ["data", "stringData"];

fn is_secret(object: &Value) -> bool {
    object["apiVersion"] == "v1" && object["kind"] == "Secret"
}

fn collect_tainted_values(input: &SecretInput) -> Vec<TaintedValue> {
    let SecretInput {
        secret,
        key,
        content,
    } = input;
    let origin = format!("the key {key} of the Secret {secret}");
    let mut values = Vec::new();
    let mut add_value =
        |name: &str, value: &[u8]| values.extend(TaintedValue::new(&origin, name, value));
    match content {
        SecretContent::HelmValues(helm_values) => {
            visit_scalars(helm_values, key, &mut |name, text| {
                add_value(name, text.as_bytes())
            });
        }
        SecretContent::TemplateInput(bytes, helm_values) => {
            add_value(key, bytes);
            // Content that is interpolated into Helm values is parsed as YAML.
            let parsed = keymount_source::parse_first_document(bytes).unwrap_or_default();
            visit_scalars(&parsed, key, &mut |name, text| {
                add_value(name, text.as_bytes())
            });
            // A template may also extract a password from the content.
            let text = String::from_utf8_lossy(bytes);
            for detection in scan_value("", &text) {
                add_value(key, text[detection.range].as_bytes());
            }
            // A value that Helm did not receive can occur in its output only by coincidence.
            values.retain(|value| value.occurs_in_json(helm_values));
        }
    }
    values
}

/// Returns the first of `values` that occurs in `text`, or in a decoded form of `text`.
fn find_tainted_value<'a>(values: &'a [TaintedValue], text: &str) -> Option<&'a TaintedValue> {
    if values.is_empty() {
        return None;
    }
    let decodings = list_decodings(text);
    values.iter().find(|value| {
        value.occurs_in_text(text)
            || decodings
                .iter()
                .any(|decoded| value.occurs_in_text(decoded))
    })
}

/// Calls `visit` with the name and the text of each string and number in `value`.
///
/// The name is that of the enclosing field or, in a `{name, value}` pair, the content of `name`.
fn visit_scalars(value: &Value, name: &str, visit: &mut impl FnMut(&str, &str)) {
    match value {
        Value::Object(fields) => {
            for (field, child) in fields {
                let child_name = match field.as_str() {
                    "value" => value["name"].as_str().unwrap_or(field),
                    _ => field,
                };
                visit_scalars(child, child_name, visit);
            }
        }
        Value::Array(items) => {
            for item in items {
                visit_scalars(item, name, visit);
            }
        }
        Value::String(text) => visit(name, text),
        Value::Number(number) => visit(name, &number.to_string()),
        Value::Null | Value::Bool(_) => {}
    }
}

/// Calls `visit` with each field name in `value`, at any depth.
fn visit_field_names(value: &Value, visit: &mut impl FnMut(&str)) {
    for (name, child) in iter_fields(value) {
        visit(name);
        visit_field_names(child, visit);
    }
    for item in array_or_empty(value) {
        visit_field_names(item, visit);
    }
}
