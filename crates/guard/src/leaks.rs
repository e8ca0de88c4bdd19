//! Finds the sensitive values of one object, in ConfigMap data, environment variables and commands.

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keymount_common::object::{array_or_empty, str_or_empty};
use serde_json::Value;

use crate::detect::{self, Detection};
use crate::json::{REDACTED, coerce_to_string, iter_fields, join_pointer, push_pointer_token};

/// The length of a key or a JSON pointer above which the scan limits its work.
///
/// Each leak owns a copy of both. No real manifest has longer ones.
const MAX_NAME_BYTES: usize = 1024;

/// The type of field that contains a leak, which determines the recommended fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeakLocation {
    /// A ConfigMap key whose content is a single value.
    ConfigMapValue,
    /// A ConfigMap key whose content is a file.
    ConfigMapFile,
    /// An environment variable of a container.
    Variable,
    /// A single word in the `command` or `args` of a container.
    Argument,
    /// An argument of several words, which a shell is likely to interpret.
    Script,
}

/// A sensitive value in an object. It does not implement `Debug`, because it contains the value.
#[derive(Clone)]
pub struct Leak {
    /// The type of field that contains the value.
    pub location: LeakLocation,
    /// The ConfigMap key, the variable name, `command` or `args`.
    pub key: String,
    /// A JSON pointer to the scalar that contains the value.
    pub pointer: String,
    /// The byte range of the value in that scalar. For `binaryData`, it is the whole scalar.
    pub range: Range<usize>,
    /// The sensitive value.
    pub secret: String,
    description: Cow<'static, str>,
}

impl Leak {
    /// Creates a leak for a `detection` in `text`, the scalar at `pointer`.
    fn new(
        location: LeakLocation,
        key: &str,
        pointer: String,
        text: &str,
        detection: Detection,
    ) -> Self {
        let Detection { range, description } = detection;
        Self {
            location,
            key: key.into(),
            pointer,
            secret: text[range.clone()].to_owned(),
            range,
            description,
        }
    }

    /// Returns whether the value is in a ConfigMap, and not in a container.
    pub fn is_in_config_map(&self) -> bool {
        matches!(
            self.location,
            LeakLocation::ConfigMapValue | LeakLocation::ConfigMapFile
        )
    }

    /// Formats the type of secret and the recommended fix, worded to follow [`Leak::key`].
    pub fn format_message(&self) -> String {
        let fix = match self.location {
            LeakLocation::ConfigMapValue | LeakLocation::Variable => {
                "Move it to Vault with `keymount extract`"
            }
            LeakLocation::ConfigMapFile => {
                "Have a template render this file from Vault, or the program read the value from \
                 a variable"
            }
            LeakLocation::Script => {
                "Have the script read it from a variable that has a vault: reference"
            }
            LeakLocation::Argument => {
                "Write ${vault:PATH#KEY} in its place, as `keymount extract` does"
            }
        };
        format!("holds {}. {fix}", self.description)
    }
}

/// Returns the sensitive values in `object`. The caller applies waivers.
pub fn find_leaks(object: &Value) -> Vec<Leak> {
    match str_or_empty(&object["kind"]) {
        "ConfigMap" => scan_config_map(object),
        "Secret" | "CustomResourceDefinition" => Vec::new(),
        _ => {
            let mut scanner = ContainerScanner::default();
            scanner.visit_value(object);
            scanner.leaks
        }
    }
}

/// Replaces each sensitive value in `object` with a placeholder, so that it can be displayed.
pub fn redact_leaks(object: &mut Value) {
    // In reverse order, a replacement does not shift the ranges of the remaining leaks.
    for leak in find_leaks(object).into_iter().rev() {
        if let Some(value) = object.pointer_mut(&leak.pointer) {
            let mut text = coerce_to_string(value).into_owned();
            text.replace_range(leak.range, REDACTED);
            *value = text.into();
        }
    }
}

/// Scans `value`. If `name` exceeds [`MAX_NAME_BYTES`], all detections are merged into one.
fn scan_named_value(name: &str, value: &str) -> Vec<Detection> {
    let mut detections = detect::scan_value(name, value);
    if name.len() > MAX_NAME_BYTES
        && let [first, .., last] = &mut detections[..]
    {
        first.range.end = last.range.end;
        detections.truncate(1);
    }
    detections
}

fn scan_config_map(config_map: &Value) -> Vec<Leak> {
    let mut leaks = Vec::new();
    for (key, value) in iter_fields(&config_map["data"]) {
        let text = coerce_to_string(value);
        for detection in scan_named_value(key, &text) {
            let location = classify_config_map_value(&text);
            leaks.push(Leak::new(
                location,
                key,
                join_pointer("/data", key),
                &text,
                detection,
            ));
        }
    }
    for (key, value) in iter_fields(&config_map["binaryData"]) {
        let encoded = str_or_empty(value);
        let bytes = BASE64_STANDARD
            .decode(encoded.replace(['\r', '\n'], ""))
            .unwrap_or_default();
        if let Some(description) = detect::scan_binary(key, &bytes) {
            let detection = Detection {
                range: 0..encoded.len(),
                description,
            };
            let pointer = join_pointer("/binaryData", key);
            leaks.push(Leak::new(
                LeakLocation::ConfigMapFile,
                key,
                pointer,
                encoded,
                detection,
            ));
        }
    }
    leaks
}

/// Multi-line content is a file, except a PEM block, which is a single value.
fn classify_config_map_value(text: &str) -> LeakLocation {
    let text = text.trim();
    if text.contains('\n') && !text.starts_with("-----BEGIN") {
        LeakLocation::ConfigMapFile
    } else {
        LeakLocation::ConfigMapValue
    }
}

/// Scans every nested object that has `env`, `command` or `args`.
///
/// Containers are recognized by these fields, because a custom resource can have them at any path.
#[derive(Default)]
struct ContainerScanner {
    /// The JSON pointer to the value being visited.
    pointer: String,
    leaks: Vec<Leak>,
}

impl ContainerScanner {
    fn visit_value(&mut self, value: &Value) {
        let parent_length = self.pointer.len();
        if parent_length > MAX_NAME_BYTES {
            return;
        }
        match value {
            Value::Object(fields) => {
                self.scan_environment(value);
                self.scan_command(value);
                for (name, child) in fields {
                    let is_collection = child.is_object() || child.is_array();
                    if is_collection && !matches!(name.as_str(), "metadata" | "status") {
                        push_pointer_token(&mut self.pointer, name);
                        self.visit_value(child);
                        self.pointer.truncate(parent_length);
                    }
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    if item.is_object() {
                        // Writing to a `String` cannot fail.
                        let _ = write!(self.pointer, "/{index}");
                        self.visit_value(item);
                        self.pointer.truncate(parent_length);
                    }
                }
            }
            _ => {}
        }
    }

    fn scan_environment(&mut self, container: &Value) {
        for (index, variable) in array_or_empty(&container["env"]).iter().enumerate() {
            let name = str_or_empty(&variable["name"]);
            let text = coerce_to_string(&variable["value"]);
            for detection in scan_named_value(name, &text) {
                let pointer = format!("{}/env/{index}/value", self.pointer);
                self.leaks.push(Leak::new(
                    LeakLocation::Variable,
                    name,
                    pointer,
                    &text,
                    detection,
                ));
            }
        }
    }

    /// Scans `command` and `args` as one command line.
    fn scan_command(&mut self, container: &Value) {
        let command = array_or_empty(&container["command"]);
        let args = array_or_empty(&container["args"]);
        if command.is_empty() && args.is_empty() {
            return;
        }
        let texts: Vec<_> = command.iter().chain(args).map(coerce_to_string).collect();
        let arguments: Vec<&str> = texts.iter().map(AsRef::as_ref).collect();
        for (position, detection) in detect::scan_command(&arguments) {
            let (field, index) = match position.checked_sub(command.len()) {
                Some(index) => ("args", index),
                None => ("command", position),
            };
            let text = arguments[position];
            let is_script = text.trim().contains(char::is_whitespace);
            let location = if is_script {
                LeakLocation::Script
            } else {
                LeakLocation::Argument
            };
            let pointer = format!("{}/{field}/{index}", self.pointer);
            self.leaks
                .push(Leak::new(location, field, pointer, text, detection));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn leaks_under_oversized_key_are_merged() {
        let count_leaks = |key: String| {
            find_leaks(&json!({"kind": "ConfigMap", "data": {key: "pwd=abcd1\n".repeat(9)}})).len()
        };
        assert_eq!(count_leaks("a".into()), 9);
        assert_eq!(count_leaks("a".repeat(2000)), 1);
    }
}
