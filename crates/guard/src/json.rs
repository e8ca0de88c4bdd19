//! Helpers for untyped JSON objects and JSON pointers.

use std::borrow::Cow;

use json_patch::jsonptr::Token;
use serde_json::Value;

/// The text that replaces a sensitive value.
pub(crate) const REDACTED: &str = "(hidden)";

/// Appends the field `name` to a JSON pointer, with escaping.
pub(crate) fn push_pointer_token(pointer: &mut String, name: &str) {
    pointer.push('/');
    pointer.push_str(Token::new(name).encoded());
}

/// Returns the JSON pointer to the field `name` of the object at `parent`.
pub(crate) fn join_pointer(parent: &str, name: &str) -> String {
    let mut pointer = String::with_capacity(parent.len() + 1 + name.len());
    pointer.push_str(parent);
    push_pointer_token(&mut pointer, name);
    pointer
}

/// Iterates over the fields of `value`. A value that is not an object has none.
pub(crate) fn iter_fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Returns the text of a value that should be a string, but may be unquoted in its YAML source.
pub(crate) fn coerce_to_string(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        Value::Null => "".into(),
        other => other.to_string().into(),
    }
}
