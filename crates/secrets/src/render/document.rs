//! Formats all keys of a secret as one file, escaped so that no value is interpreted as syntax.

use std::collections::BTreeMap;
use std::fmt::Write;

use keymount_common::json::{self, Json};
use keymount_plan::DocumentFormat;

use crate::content_error::ResponseError;

/// Returns a string unchanged, and any other value as compact JSON.
pub(super) fn format_value(value: &Json) -> String {
    match value.as_str() {
        Some(text) => text.to_owned(),
        None => value.encode(),
    }
}

pub(super) fn format_document(
    format: DocumentFormat,
    values: &BTreeMap<String, Json>,
) -> Result<String, ResponseError> {
    match format {
        DocumentFormat::Json => Ok(format_json(values)),
        DocumentFormat::Yaml => Ok(format_yaml(values)),
        DocumentFormat::Properties => Ok(format_properties(values)),
        DocumentFormat::Dotenv => format_dotenv(values),
    }
}

fn format_json(values: &BTreeMap<String, Json>) -> String {
    let mut document = String::new();
    json::encode_fields(
        values.iter().map(|(key, value)| (key.as_str(), value)),
        &mut document,
    );
    document.push('\n');
    document
}

fn format_yaml(values: &BTreeMap<String, Json>) -> String {
    if values.is_empty() {
        return "{}\n".to_owned();
    }
    let mut document = String::new();
    for (key, value) in values {
        let _ = writeln!(
            document,
            "{}: {}",
            encode_yaml(&key.as_str().into()),
            encode_yaml(value)
        );
    }
    document
}

/// JSON is valid YAML, except for a few characters that YAML requires to be escaped.
fn encode_yaml(value: &Json) -> String {
    let mut encoded = String::new();
    for character in value.encode().chars() {
        if matches!(
            character,
            '\u{7f}'..='\u{9f}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        ) {
            let _ = write!(encoded, "\\u{:04x}", u32::from(character));
        } else {
            encoded.push(character);
        }
    }
    encoded
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PropertyPart {
    Key,
    Value,
}

fn format_properties(values: &BTreeMap<String, Json>) -> String {
    let mut document = String::new();
    for (key, value) in values {
        let key = escape_property(key, PropertyPart::Key);
        let value = escape_property(&format_value(value), PropertyPart::Value);
        let _ = writeln!(document, "{key}={value}");
    }
    document
}

/// Produces only ASCII, so that the file decodes identically as Latin-1 and as UTF-8.
fn escape_property(text: &str, part: PropertyPart) -> String {
    let mut escaped = String::new();
    for (index, code_unit) in text.encode_utf16().enumerate() {
        let _ = match u8::try_from(code_unit).map(char::from) {
            Ok('\n') => escaped.write_str("\\n"),
            Ok(' ') if part == PropertyPart::Key || index == 0 => escaped.write_str("\\ "),
            Ok(special @ ('\\' | '=' | ':' | '#' | '!')) => write!(escaped, "\\{special}"),
            Ok(printable @ ' '..='~') => escaped.write_char(printable),
            _ => write!(escaped, "\\u{code_unit:04X}"),
        };
    }
    escaped
}

fn format_dotenv(values: &BTreeMap<String, Json>) -> Result<String, ResponseError> {
    let mut document = String::new();
    let mut keys_by_name = BTreeMap::new();
    for (key, value) in values {
        let name = sanitize_variable_name(key);
        let value = format_value(value);
        if value.contains('\0') {
            return Err(ResponseError::NulInDotenvValue { key: key.clone() });
        }
        let _ = writeln!(document, "{name}={}", quote_for_shell(&value));
        if let Some(first_key) = keys_by_name.insert(name, key) {
            return Err(ResponseError::DuplicateVariableName {
                first_key: first_key.clone(),
                second_key: key.clone(),
            });
        }
    }
    Ok(document)
}

/// A shell would run a line with an invalid name as a command, and print the value in its error.
fn sanitize_variable_name(key: &str) -> String {
    let name = key.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    if name.starts_with(|character: char| !character.is_ascii_digit()) {
        name
    } else {
        format!("_{name}")
    }
}

/// Quotes `value` so that both a POSIX shell and dotenv libraries read it literally.
fn quote_for_shell(value: &str) -> String {
    if !value.contains(['\'', '\\']) {
        return format!("'{value}'");
    }
    let mut quoted = String::from('"');
    for character in value.chars() {
        if matches!(character, '\\' | '"' | '$' | '`') {
            quoted.push('\\');
        }
        quoted.push(character);
    }
    quoted.push('"');
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Generates values from fragments that are special in at least one format.
    fn generate_special_values() -> BTreeMap<String, Json> {
        let fragments = [
            "'", "\"", "\\", "$(id)", "`id`", "\n", "\r", " ", "#", ": ", "é", "🔑", "\u{85}",
            "\u{7f}", "no", "1",
        ];
        let mut random = fastrand::Rng::with_seed(7);
        let mut values = BTreeMap::new();
        for index in 0..300 {
            let fragment_count = random.usize(..6);
            let value = (0..fragment_count)
                .map(|_| fragments[random.usize(..fragments.len())])
                .collect();
            values.insert(format!("K{index:03}"), Json::String(value));
        }
        values
    }

    fn parse_values(json: &str) -> BTreeMap<String, Json> {
        Json::parse(json.as_bytes())
            .unwrap()
            .as_object()
            .unwrap()
            .clone()
    }

    #[test]
    fn dotenv_values_round_trip_through_shell() {
        let values = generate_special_values();
        let mut script = format_document(DocumentFormat::Dotenv, &values).unwrap();
        for key in values.keys() {
            writeln!(script, "printf '%s\\0' \"${key}\"").unwrap();
        }
        let output = std::process::Command::new("sh")
            .args(["-c", &script])
            .output()
            .unwrap();
        let expected: String = values
            .values()
            .map(|value| format_value(value) + "\0")
            .collect();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }

    #[test]
    fn yaml_and_json_values_round_trip_through_parsers() {
        let values = generate_special_values();
        let expected: BTreeMap<_, _> = values
            .iter()
            .map(|(key, value)| (key.clone(), format_value(value)))
            .collect();
        let yaml = format_document(DocumentFormat::Yaml, &values).unwrap();
        assert_eq!(
            serde_saphyr::from_str::<BTreeMap<String, String>>(&yaml).unwrap(),
            expected
        );
        let json = format_document(DocumentFormat::Json, &values).unwrap();
        assert_eq!(
            serde_json::from_str::<BTreeMap<String, String>>(&json).unwrap(),
            expected
        );
    }

    #[test]
    fn special_characters_in_keys_are_escaped() {
        let values = parse_values(r#"{"1 a=b;c": " é\n🔑:", "n": 1.50}"#);
        assert_eq!(
            format_document(DocumentFormat::Dotenv, &values).unwrap(),
            "_1_a_b_c=' é\n🔑:'\nn='1.50'\n"
        );
        assert_eq!(
            format_document(DocumentFormat::Properties, &values).unwrap(),
            "1\\ a\\=b;c=\\ \\u00E9\\n\\uD83D\\uDD11\\:\nn=1.50\n"
        );

        let colliding_values = parse_values(r#"{"a-b": 1, "a.b": 2}"#);
        let error = format_document(DocumentFormat::Dotenv, &colliding_values).unwrap_err();
        assert!(error.to_string().contains("same variable"));
    }
}
