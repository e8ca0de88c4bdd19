//! Converts JSON to template values, and encodes values as Go's `encoding/json` does.

use keymount_common::json::{Json, encode_string};

use crate::budget::{OutputBuffer, RenderBudget};
use crate::error::ErrorKind;
use crate::format::print_value;
use crate::strconv::format_scientific;
use crate::value::Value;

/// Converts the text of a JSON number to a value.
type NumberConverter = fn(&str, &RenderBudget) -> Result<Value, ErrorKind>;

/// Converts `json` to a value. `convert_number` determines the type of its numbers.
pub(crate) fn convert_json(
    json: &Json,
    budget: &RenderBudget,
    convert_number: NumberConverter,
) -> Result<Value, ErrorKind> {
    match json {
        Json::Null => Ok(Value::Nil),
        Json::Bool(value) => Ok(Value::Bool(*value)),
        Json::Number(text) => convert_number(text, budget),
        Json::String(text) => budget.new_string(text),
        Json::Array(items) => budget.try_new_list(
            items
                .iter()
                .map(|item| convert_json(item, budget, convert_number)),
        ),
        Json::Object(fields) => {
            let map = budget.new_map(Value::Nil)?;
            for (key, value) in fields {
                let key = budget.new_bytes(key)?;
                let value = convert_json(value, budget, convert_number)?;
                budget.insert_entry(&map, key, value)?;
            }
            Ok(Value::Map(map))
        }
    }
}

/// The formatting options of JSON output.
#[derive(Clone, Copy)]
pub(crate) struct JsonStyle {
    /// The current indentation level, or `None` for compact output.
    indent_level: Option<usize>,
    escapes_html: bool,
}

impl JsonStyle {
    pub(crate) const COMPACT: Self = Self {
        indent_level: None,
        escapes_html: true,
    };
    pub(crate) const PRETTY: Self = Self {
        indent_level: Some(0),
        escapes_html: true,
    };

    pub(crate) fn without_html_escaping(self) -> Self {
        Self {
            escapes_html: false,
            ..self
        }
    }

    pub(crate) fn write_value(
        self,
        output: &mut OutputBuffer,
        value: &Value,
    ) -> Result<(), ErrorKind> {
        let _depth_guard = output.budget.enter_level()?;
        match value {
            Value::Nil | Value::List(None) => output.push("null"),
            Value::Bool(_) | Value::Int(_) | Value::Number(_) => print_value(output, value),
            Value::Float(number) if number.is_finite() => output.push(format_json_float(*number)),
            Value::Float(_) | Value::ScratchPad => Err(value.to_type_error("encode")),
            Value::String(bytes) => self.write_string(output, bytes),
            Value::List(Some(items)) => {
                self.write_members(output, ["[", "]"], items.iter().map(|item| (None, item)))
            }
            Value::Map(map) => {
                let entries = output.budget.copy_entries(map)?;
                let members = entries.iter().map(|(key, value)| (Some(&**key), value));
                self.write_members(output, ["{", "}"], members)
            }
            Value::Struct(value) => {
                let members = value
                    .fields
                    .iter()
                    .map(|(name, value)| (Some(name.as_bytes()), value));
                self.write_members(output, ["{", "}"], members)
            }
        }
    }

    /// Writes an object, or an array, whose `members` have no keys.
    fn write_members<'a>(
        self,
        output: &mut OutputBuffer,
        [open, close]: [&str; 2],
        members: impl ExactSizeIterator<Item = (Option<&'a [u8]>, &'a Value)>,
    ) -> Result<(), ErrorKind> {
        let nested = Self {
            indent_level: self.indent_level.map(|level| level + 1),
            ..self
        };
        let key_separator = if self.indent_level.is_some() {
            ": "
        } else {
            ":"
        };
        let is_empty = members.len() == 0;

        output.push(open)?;
        output.push_joined(",", members, |output, (key, value)| {
            nested.write_newline(output)?;
            if let Some(key) = key {
                self.write_string(output, key)?;
                output.push(key_separator)?;
            }
            nested.write_value(output, value)
        })?;
        if !is_empty {
            self.write_newline(output)?;
        }
        output.push(close)
    }

    fn write_newline(self, output: &mut OutputBuffer) -> Result<(), ErrorKind> {
        if let Some(level) = self.indent_level {
            output.push("\n")?;
            output.push_repeated("  ", level)?;
        }
        Ok(())
    }

    fn write_string(self, output: &mut OutputBuffer, bytes: &[u8]) -> Result<(), ErrorKind> {
        // `encode_string` always escapes these characters, so they must bypass it.
        let is_verbatim = |character| !self.escapes_html && matches!(character, '<' | '>' | '&');

        output.budget.charge_decode(bytes)?;
        output.push("\"")?;
        for chunk in bytes.utf8_chunks() {
            for segment in chunk.valid().split_inclusive(is_verbatim) {
                output.budget.charge_steps(1)?;
                let text = segment.trim_end_matches(is_verbatim);
                let mut quoted = String::new();
                encode_string(text, &mut quoted);
                output.push(&quoted[1..quoted.len() - 1])?;
                output.push(&segment[text.len()..])?;
            }
            output.budget.charge_steps(1)?;
            output.push_repeated("\\ufffd", chunk.invalid().len())?;
        }
        output.push("\"")
    }
}

/// Go uses an exponent only for a very small or very large `number`, and does not pad it.
fn format_json_float(number: f64) -> String {
    let (scientific, exponent) = format_scientific(number, None);
    if (-6..21).contains(&exponent) {
        number.to_string()
    } else {
        scientific.replace("e-0", "e-")
    }
}
