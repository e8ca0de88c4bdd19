//! Accessors for untyped JSON that treat a missing field as empty.

use serde_json::Value;

/// Returns the elements of `value`, or an empty slice if it is not an array.
pub fn get_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the string in `value`, or an empty string if it is not a string.
pub fn get_string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Merges `patch` into `base`. As in a JSON merge patch, a `null` removes its field.
///
/// Unlike in a merge patch, an object that replaces a non-object keeps its own `null` fields.
pub fn merge_json(base: Value, patch: Value) -> Value {
    match (base, patch) {
        (Value::Object(mut fields), Value::Object(changes)) => {
            for (key, change) in changes {
                let previous = fields.remove(&key).unwrap_or_default();
                if !change.is_null() {
                    fields.insert(key, merge_json(previous, change));
                }
            }
            Value::Object(fields)
        }
        (_, replacement) => replacement,
    }
}
