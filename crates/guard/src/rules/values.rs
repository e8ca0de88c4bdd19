//! Rules about the values of one object: secrets in plaintext, and values that must be strings.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keymount_common::object::{array_or_empty, str_or_empty};
use keymount_plan::secret_objects::is_valid_key;
use serde_json::Value;

use super::checker::RuleChecker;
use crate::detect;
use crate::finding::{FindingLocation, Rule};
use crate::json::{coerce_to_string, iter_fields, join_pointer};
use crate::leaks::find_leaks;

impl RuleChecker<'_> {
    /// Checks the manifest at `index` for sensitive values, and for ConfigMap values of wrong type.
    pub(super) fn check_values(&mut self, index: usize) {
        let manifest = &self.objects.manifests[index];
        for leak in find_leaks(&manifest.object) {
            let location = FindingLocation::new(index, &leak.pointer, &leak.key);
            let finding = location.create_error(Rule::SensitiveValue, leak.format_message());
            self.findings
                .push(finding.with_secret(leak.range.start, leak.secret));
        }
        match manifest.kind() {
            "ConfigMap" => self.check_config_map_types(index, &manifest.object),
            // SOPS encrypts each value and keeps the keys, so its files look like plain Secrets.
            "Secret" if manifest.object["sops"].is_null() => {
                self.check_secret_data(index, &manifest.object)
            }
            _ => {}
        }
    }

    fn check_config_map_types(&mut self, index: usize, config_map: &Value) {
        for (key, value) in iter_fields(&config_map["data"]) {
            if let Some(message) = describe_non_string(value) {
                let location = FindingLocation::new(index, join_pointer("/data", key), key);
                self.report_error(&location, Rule::NonStringValue, message);
            }
        }
    }

    fn check_secret_data(&mut self, index: usize, secret: &Value) {
        for (key, value) in iter_fields(&secret["data"]) {
            let text = coerce_to_string(value);
            match BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")) {
                Ok(bytes) => {
                    self.check_secret_value(index, "/data", key, &String::from_utf8_lossy(&bytes))
                }
                Err(_) => self.check_secret_value(index, "/data", key, &text),
            }
        }
        for (key, value) in iter_fields(&secret["stringData"]) {
            self.check_secret_value(index, "/stringData", key, &coerce_to_string(value));
        }
    }

    fn check_secret_value(&mut self, index: usize, parent_pointer: &str, key: &str, value: &str) {
        if !detect::is_literal(value) {
            return;
        }
        // After a missing space or colon in YAML, an invalid key may contain another value.
        let key = if is_valid_key(key) { key } else { "" };
        let location = FindingLocation::new(index, join_pointer(parent_pointer, key), key);
        let message = "is a Secret's value in git. Store it in Vault, and sync it with the \
            secretObjects of a SecretProviderClass";
        let finding = location.create_error(Rule::SecretInGit, message);
        self.findings
            .push(finding.with_secret(0, value.trim().to_owned()));
    }

    /// Scans the inline Helm values of an Application whose chart cannot be rendered offline.
    pub(super) fn check_inline_helm_values(&mut self, index: usize) {
        let spec = &self.objects.manifests[index].object["spec"];
        for (position, source) in array_or_empty(&spec["sources"]).iter().enumerate() {
            self.scan_helm_options(
                index,
                format!("/spec/sources/{position}/helm"),
                &source["helm"],
            );
        }
        self.scan_helm_options(index, "/spec/source/helm".into(), &spec["source"]["helm"]);
    }

    /// Scans every string in `helm`, under the name of its field or of its `{name, value}` pair.
    fn scan_helm_options(&mut self, index: usize, pointer: String, helm: &Value) {
        let mut pending = vec![(pointer, "", helm)];
        while let Some((pointer, name, value)) = pending.pop() {
            for (field, child) in iter_fields(value) {
                let child_name = match field.as_str() {
                    "value" => value["name"].as_str().unwrap_or(field),
                    _ => field,
                };
                pending.push((join_pointer(&pointer, field), child_name, child));
            }
            for (position, item) in array_or_empty(value).iter().enumerate() {
                pending.push((format!("{pointer}/{position}"), name, item));
            }

            let text = str_or_empty(value);
            for detection in detect::scan_value(name, text) {
                let message = format!(
                    "holds {}. Give the chart a Secret that a SecretProviderClass syncs, or use \
                     helm.valuesFrom",
                    detection.description
                );
                let finding = FindingLocation::new(index, &pointer, name)
                    .create_error(Rule::SecretInGit, message);
                self.findings
                    .push(finding.with_secret(detection.range.start, text[detection.range].into()));
            }
        }
    }

    /// Reports the environment variables of a container whose values are not strings.
    pub(super) fn check_variable_types(&mut self, index: usize, container_pointer: &str) {
        let object = &self.objects.manifests[index].object;
        let Some(variables) = object.pointer(&format!("{container_pointer}/env")) else {
            return;
        };
        for (position, variable) in array_or_empty(variables).iter().enumerate() {
            if let Some(message) = describe_non_string(&variable["value"]) {
                let pointer = format!("{container_pointer}/env/{position}/value");
                let location =
                    FindingLocation::new(index, pointer, str_or_empty(&variable["name"]));
                self.report_error(&location, Rule::NonStringValue, message);
            }
        }
    }
}

/// Returns the error message for a `value` that must be a string, or `None` if it is acceptable.
fn describe_non_string(value: &Value) -> Option<&'static str> {
    match value {
        Value::String(_) | Value::Null => None,
        Value::Bool(_) => Some("is a boolean, and must be a string. Quote it"),
        Value::Number(_) => Some("is a number, and must be a string. Quote it"),
        Value::Array(_) | Value::Object(_) => {
            Some("is a mapping or a list, and must be a string. Put `|` after the key")
        }
    }
}
