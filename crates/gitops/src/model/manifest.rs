//! Validation and normalization of one rendered manifest.

use base64::Engine;
use base64::engine::{GeneralPurpose, general_purpose};
use base64::prelude::BASE64_STANDARD;
use keymount_common::object::str_or_empty;
use keymount_common::text::truncate_bytes;
use keymount_plan::secret_objects::is_valid_key;
use serde_json::{Map, Value};

use super::sync_annotations::AnnotationError;
use super::tracking::{ARGO_TRACKING_ANNOTATION, MANAGED_LABEL, OWNER_ANNOTATION};

const MAX_QUOTED_KEY_BYTES: usize = 253;
const MAX_QUOTED_KEY_PREFIX_BYTES: usize = 32;
/// Accepts non-zero trailing bits, as Go's decoder does.
const GO_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    general_purpose::PAD.with_decode_allow_trailing_bits(true),
);

/// Why a manifest is invalid. The message never quotes a Secret's value.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    /// This field is not a map.
    #[error("{0} must be a map")]
    NotAMap(&'static str),
    /// A map of strings has a value of another type.
    #[error("the key {key:?} of {field} is not a string; quote it")]
    NonStringValue {
        /// The path of the map.
        field: &'static str,
        /// The key of the value.
        key: String,
    },
    /// This field of a Secret has an invalid key without a value, which may itself be a value.
    #[error("{0} has a malformed key with no value; is a colon or a quote missing?")]
    KeyWithoutValue(&'static str),
    /// A Secret has an invalid key.
    #[error("the key of {field} that starts {prefix:?} may hold only letters, digits, -, _ and .")]
    InvalidSecretKey {
        /// `data` or `stringData`.
        field: &'static str,
        /// The valid start of the key.
        prefix: String,
    },
    /// The value of this key of a Secret's `data` is not base64.
    #[error("the key {0:?} of data is not base64; encode it, or use stringData")]
    InvalidBase64(String),
    /// This field of `metadata` is not a string.
    #[error("metadata.{0} is not a string; quote it")]
    NonStringMetadata(&'static str),
    /// The object has no name.
    #[error("it has no name, and only a hook may use generateName")]
    MissingName,
    /// The object is namespaced, and neither it nor the Application names a namespace.
    #[error("it has no namespace; give it one, or set spec.destination.namespace")]
    MissingNamespace,
    /// The name or namespace is not a valid URL path segment.
    #[error("its name or namespace is not a valid one")]
    InvalidName,
    /// An annotation is invalid.
    #[error(transparent)]
    Annotation(#[from] AnnotationError),
}

/// Removes the metadata that an export from a cluster has, and validates labels and annotations.
pub(crate) fn normalize_metadata(object: &mut Value) -> Result<(), ManifestError> {
    let metadata = object["metadata"]
        .as_object_mut()
        .ok_or(ManifestError::NotAMap("metadata"))?;
    for name in [
        "uid",
        "resourceVersion",
        "generation",
        "creationTimestamp",
        "managedFields",
        "selfLink",
    ] {
        metadata.remove(name);
    }
    metadata.retain(|_, value| !value.is_null());
    for (name, field) in [
        ("labels", "metadata.labels"),
        ("annotations", "metadata.annotations"),
    ] {
        let Some(map) = metadata.get_mut(name) else {
            continue;
        };
        let entries = normalize_string_map(field, map)?;
        entries.retain(|key, _| {
            ![OWNER_ANNOTATION, MANAGED_LABEL, ARGO_TRACKING_ANNOTATION].contains(&key.as_str())
        });
    }
    Ok(())
}

/// Moves the `stringData` of `secret` into its `data`. The API server tracks no field manager for
/// `stringData`, so a key that git drops would never be removed.
pub(crate) fn normalize_secret_data(secret: &mut Value) -> Result<(), ManifestError> {
    let mut data = Map::new();
    for field in ["data", "stringData"] {
        let map = secret
            .as_object_mut()
            .and_then(|fields| fields.remove(field));
        let Some(mut map) = map.filter(|map| !map.is_null()) else {
            continue;
        };
        for (key, value) in normalize_string_map(field, &mut map)? {
            let value = str_or_empty(value);
            validate_secret_key(field, key, value)?;
            let bytes = match field {
                "data" => GO_BASE64
                    .decode(value.replace(['\r', '\n'], ""))
                    .map_err(|_| ManifestError::InvalidBase64(key.clone()))?,
                _ => value.into(),
            };
            data.insert(key.clone(), BASE64_STANDARD.encode(bytes).into());
        }
    }
    if !data.is_empty() {
        secret["data"] = data.into();
    }
    Ok(())
}

/// A missing space or colon, or a comma between braces, turns a value into a key. The error therefore
/// quotes at most the valid start of `key`.
fn validate_secret_key(field: &'static str, key: &str, value: &str) -> Result<(), ManifestError> {
    if is_valid_key(key) {
        return Ok(());
    }
    if value.is_empty() {
        return Err(ManifestError::KeyWithoutValue(field));
    }
    let is_invalid =
        |character: char| !character.is_ascii_alphanumeric() && !"-._".contains(character);
    let prefix = key.split(is_invalid).next().unwrap_or_default();
    Err(ManifestError::InvalidSecretKey {
        field,
        prefix: truncate_bytes(prefix, MAX_QUOTED_KEY_PREFIX_BYTES).into(),
    })
}

/// Checks that `map` holds only strings, and replaces nulls by empty strings. The API server's own error
/// would quote the value.
fn normalize_string_map<'a>(
    field: &'static str,
    map: &'a mut Value,
) -> Result<&'a mut Map<String, Value>, ManifestError> {
    let entries = map.as_object_mut().ok_or(ManifestError::NotAMap(field))?;
    for (key, value) in entries.iter_mut() {
        match value {
            Value::Null => *value = "".into(),
            Value::String(_) => {}
            _ => {
                let key = truncate_bytes(key, MAX_QUOTED_KEY_BYTES).into();
                return Err(ManifestError::NonStringValue { field, key });
            }
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ssa::redaction::redact_secret_values;

    #[test]
    fn malformed_secret_error_names_key_but_not_value() {
        let canary = fastrand::u64(1 << 40..);
        for (mut secret, key) in [
            (
                json!({"data": {"password": format!("{canary}!")}}),
                "password",
            ),
            (json!({"stringData": {"pin": canary}}), "pin"),
            (
                json!({"stringData": {"nested": {"a": canary.to_string()}}}),
                "nested",
            ),
            (
                json!({"stringData": {format!("token={canary}"): null}}),
                "stringData",
            ),
            (
                json!({"stringData": {"a": "x", format!("{canary} y"): null}}),
                "stringData",
            ),
            (json!({"stringData": canary.to_string()}), "stringData"),
        ] {
            let error = normalize_secret_data(&mut secret).unwrap_err().to_string();
            assert!(
                error.contains(key) && !error.contains(&canary.to_string()),
                "{error}"
            );
        }
    }

    #[test]
    fn string_data_overrides_data_and_is_redacted_from_errors() {
        let mut secret =
            json!({"data": {"a": "eA==", "b": "eA\n=="}, "stringData": {"a": "plain", "c": null}});
        normalize_secret_data(&mut secret).unwrap();
        assert_eq!(
            secret,
            json!({"data": {"a": "cGxhaW4=", "b": "eA==", "c": ""}})
        );
        assert_eq!(
            redact_secret_values("denied plain (cGxhaW4=): expected map, got x", &secret),
            "denied (hidden) ((hidden)): expected map"
        );
    }
}
