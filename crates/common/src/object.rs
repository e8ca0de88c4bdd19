//! Accessors for untyped Kubernetes objects, in which any field may be absent or of another type.

use serde_json::Value;

/// Returns the string in `value`, or `""` if `value` is not a string.
pub fn str_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the elements of `value`, or an empty slice if `value` is not an array.
pub fn array_or_empty(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
