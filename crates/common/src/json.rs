//! JSON that is parsed and encoded as in Go, so that secret files match those of the Go tools.
//!
//! `serde_json::Value` is unsuitable for Vault responses: it normalizes numbers (`1.10`, `1e3`,
//! 30 digits), and its `Debug` output would contain secrets.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use serde::Deserialize;
use serde_json::value::RawValue;

const MAX_DEPTH: usize = 64;

/// A JSON value that may contain secrets. `Debug` prints none of its content.
#[derive(Clone, Default, PartialEq, Eq)]
pub enum Json {
    /// `null`.
    #[default]
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// A number, as its source text.
    Number(String),
    /// A string, unescaped.
    String(String),
    /// An array.
    Array(Vec<Json>),
    /// An object, sorted by key.
    Object(BTreeMap<String, Json>),
}

/// A parse error. It omits the input, which may be secret.
#[derive(Debug, thiserror::Error)]
#[error("not JSON, or nested deeper than {MAX_DEPTH} levels")]
pub struct InvalidJson;

impl Json {
    /// Parses one JSON document, with a limit on its nesting depth.
    pub fn parse(bytes: &[u8]) -> Result<Self, InvalidJson> {
        let raw = serde_json::from_slice(bytes).map_err(|_| InvalidJson)?;
        Self::from_raw(raw, 0)
    }

    fn from_raw(raw: &RawValue, depth: usize) -> Result<Self, InvalidJson> {
        if depth > MAX_DEPTH {
            return Err(InvalidJson);
        }
        let source = raw.get();
        match source.as_bytes().first() {
            Some(b'{') => {
                let raw_fields: BTreeMap<String, &RawValue> = deserialize_str(source)?;
                let fields = raw_fields
                    .into_iter()
                    .map(|(key, value)| Ok((key, Self::from_raw(value, depth + 1)?)));
                fields.collect::<Result<_, _>>().map(Self::Object)
            }
            Some(b'[') => {
                let raw_items: Vec<&RawValue> = deserialize_str(source)?;
                let items = raw_items
                    .into_iter()
                    .map(|item| Self::from_raw(item, depth + 1));
                items.collect::<Result<_, _>>().map(Self::Array)
            }
            Some(b'"') => deserialize_str(source).map(Self::String),
            Some(b't' | b'f') => deserialize_str(source).map(Self::Bool),
            Some(b'n') => Ok(Self::Null),
            _ => Ok(Self::Number(source.to_owned())),
        }
    }

    /// Returns the field `key`, or `Null` if it is absent or this is not an object.
    pub fn get(&self, key: &str) -> &Self {
        self.as_object()
            .and_then(|fields| fields.get(key))
            .unwrap_or(&Self::Null)
    }

    /// Returns whether this is `null`.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// Returns whether this is the boolean `true`.
    pub fn is_true(&self) -> bool {
        matches!(self, Self::Bool(true))
    }

    /// Returns the value if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(value) => Some(value),
            _ => None,
        }
    }

    /// Returns the value if this is an integer in the range of `u64`.
    pub fn as_u64(&self) -> Option<u64> {
        match self {
            Self::Number(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    /// Returns the fields if this is an object.
    pub fn as_object(&self) -> Option<&BTreeMap<String, Self>> {
        match self {
            Self::Object(fields) => Some(fields),
            _ => None,
        }
    }

    /// Iterates over the string elements of an array. The iterator is empty for other values.
    pub fn iter_strings(&self) -> impl Iterator<Item = &str> {
        let items = match self {
            Self::Array(items) => items.as_slice(),
            _ => &[],
        };
        items.iter().filter_map(Self::as_str)
    }

    /// Encodes the value like Go's `json.Marshal`: compact, with sorted keys and HTML escapes.
    pub fn encode(&self) -> String {
        let mut output = String::new();
        self.encode_into(&mut output);
        output
    }

    fn encode_into(&self, output: &mut String) {
        match self {
            Self::Null => output.push_str("null"),
            Self::Bool(true) => output.push_str("true"),
            Self::Bool(false) => output.push_str("false"),
            Self::Number(digits) => output.push_str(digits),
            Self::String(value) => encode_string(value, output),
            Self::Array(items) => {
                output.push('[');
                for (index, item) in items.iter().enumerate() {
                    if index > 0 {
                        output.push(',');
                    }
                    item.encode_into(output);
                }
                output.push(']');
            }
            Self::Object(fields) => {
                let fields = fields.iter().map(|(key, value)| (key.as_str(), value));
                encode_fields(fields, output);
            }
        }
    }
}

fn deserialize_str<'a, T: Deserialize<'a>>(source: &'a str) -> Result<T, InvalidJson> {
    serde_json::from_str(source).map_err(|_| InvalidJson)
}

/// Appends an object to `output` with `fields` in the given order, as Go encodes a struct.
pub fn encode_fields<'a>(
    fields: impl IntoIterator<Item = (&'a str, &'a Json)>,
    output: &mut String,
) {
    output.push('{');
    for (index, (key, value)) in fields.into_iter().enumerate() {
        if index > 0 {
            output.push(',');
        }
        encode_string(key, output);
        output.push(':');
        value.encode_into(output);
    }
    output.push('}');
}

/// Appends `value` to `output` as a JSON string, with the escape sequences that Go uses.
pub fn encode_string(value: &str, output: &mut String) {
    output.push('"');
    for character in value.chars() {
        match character {
            '"' => output.push_str("\\\""),
            '\\' => output.push_str("\\\\"),
            '\u{8}' => output.push_str("\\b"),
            '\u{c}' => output.push_str("\\f"),
            '\n' => output.push_str("\\n"),
            '\r' => output.push_str("\\r"),
            '\t' => output.push_str("\\t"),
            '\0'..='\u{1f}' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                let _ = write!(output, "\\u{:04x}", u32::from(character));
            }
            _ => output.push(character),
        }
    }
    output.push('"');
}

impl fmt::Debug for Json {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Json(..)")
    }
}

impl From<&str> for Json {
    fn from(value: &str) -> Self {
        Self::String(value.to_owned())
    }
}

impl<const N: usize> From<[(&str, Json); N]> for Json {
    fn from(fields: [(&str, Json); N]) -> Self {
        let fields = fields
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value));
        Self::Object(fields.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encode_matches_go_json_marshal() {
        let input = r#" {"z": [1.10, 1e3, 123456789012345678901234567890], "a": "<é&>\u2028\b", "n": null} "#;
        assert_eq!(
            Json::parse(input.as_bytes()).unwrap().encode(),
            r#"{"a":"\u003cé\u0026\u003e\u2028\b","n":null,"z":[1.10,1e3,123456789012345678901234567890]}"#
        );
    }

    #[test]
    fn parse_rejects_deep_nesting() {
        let nest_arrays = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
        assert!(Json::parse(nest_arrays(MAX_DEPTH).as_bytes()).is_ok());
        assert!(Json::parse(nest_arrays(100_000).as_bytes()).is_err());
    }
}
