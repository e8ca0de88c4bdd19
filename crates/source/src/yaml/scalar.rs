//! The types of YAML scalars, as Go's YAML 1.1 library resolves them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Number, Value};
use serde_saphyr::granit_parser::{ScalarStyle, Tag};

use crate::error::YamlError;

const CORE_TAG_NAMESPACE: &str = "tag:yaml.org,2002:";

pub(super) fn parse_scalar(
    text: &str,
    style: ScalarStyle,
    tag: Option<&Tag>,
) -> Result<Value, YamlError> {
    let Some(tag) = tag else {
        return match style {
            ScalarStyle::Plain { .. } => parse_plain_scalar(text),
            _ => Ok(text.into()),
        };
    };
    match tag.suffix_in_namespace(CORE_TAG_NAMESPACE).as_deref() {
        Some("int" | "float" | "bool" | "null") => parse_plain_scalar(text),
        Some("binary") => {
            let bytes = BASE64_STANDARD
                .decode(text.replace(['\n', ' '], ""))
                .map_err(|_| YamlError::InvalidBinary)?;
            Ok(String::from_utf8_lossy_owned(bytes).into())
        }
        _ => Ok(text.into()),
    }
}

/// Implements YAML 1.1, except its base-60 numbers.
fn parse_plain_scalar(text: &str) -> Result<Value, YamlError> {
    let may_be_number =
        text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first));
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => {
            false.into()
        }
        _ if !may_be_number => text.into(),
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" | "-.inf" | "-.Inf" | "-.INF"
        | ".nan" | ".NaN" | ".NAN" => return Err(YamlError::NonFiniteNumber),
        _ => parse_number(&text.replace('_', "")).map_or_else(|| text.into(), Value::Number),
    })
}

fn parse_number(text: &str) -> Option<Number> {
    parse_integer(text).or_else(|| convert_float(text.parse().ok()?))
}

fn parse_integer(text: &str) -> Option<Number> {
    let unsigned = text.trim_prefix(['+', '-']);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    // `from_str_radix` would accept a second sign.
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Number::from_i128(if text.starts_with('-') {
        -magnitude
    } else {
        magnitude
    })
}

/// Go serializes 1.0 as `1`, which is then read as an integer.
fn convert_float(value: f64) -> Option<Number> {
    let is_integer = value.fract() == 0.0 && value.abs() < i64::MAX as f64;
    if is_integer {
        Some((value as i64).into())
    } else {
        Number::from_f64(value)
    }
}

/// Converts every float in `value` that has no fraction to an integer.
pub(super) fn normalize_numbers(value: Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => number.as_f64().and_then(convert_float).into(),
        Value::Array(items) => items.into_iter().map(normalize_numbers).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (key, normalize_numbers(value)))
            .collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_go_spellings_of_infinity_and_nan_are_rejected() {
        for text in ["-.inf", ".NaN"] {
            assert_eq!(parse_plain_scalar(text), Err(YamlError::NonFiniteNumber));
        }
        for text in ["--.inf", "+-.Inf", "-.nan"] {
            assert_eq!(parse_plain_scalar(text), Ok(text.into()));
        }
    }
}
