//! Encodes values with the layout, quoting, line folding and key order of Go's `yaml.v2`.

use std::sync::LazyLock;

use regex::Regex;

use crate::budget::{OutputBuffer, RenderBudget};
use crate::error::ErrorKind;
use crate::strconv::{find_escape_letter, format_general, parse_integer};
use crate::value::Value;

/// A scalar is folded at the first single space after this column.
const FOLD_COLUMN: usize = 80;
const INDENT_WIDTH: usize = 2;

/// The plain scalars that YAML 1.1 parses as null, a boolean or a special float.
const KEYWORDS: &str = "~ null Null NULL y Y yes Yes YES n N no No NO true True TRUE false False \
    FALSE on On ON off Off OFF .nan .NaN .NAN .inf .Inf .INF +.inf +.Inf +.INF -.inf -.Inf -.INF";

/// Matches the plain scalars that YAML 1.1 parses as a float, a base-60 number or a timestamp.
static NUMERIC_SCALAR: LazyLock<Regex> = LazyLock::new(|| {
    let float = r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?";
    let base_60 = r"[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?";
    let time = r"[0-9]{1,2}:[0-9]{1,2}:[0-9]{1,2}(\.[0-9]+)?";
    let date =
        format!(r"[0-9]{{4}}-[0-9]{{1,2}}-[0-9]{{1,2}}([Tt]{time}(Z|[-+][0-9:]{{5}})| {time})?");
    Regex::new(&format!("^({float}|{base_60}|{date})$")).expect("the pattern is valid")
});

pub(crate) fn encode_yaml(value: &Value, budget: &RenderBudget) -> Result<Vec<u8>, ErrorKind> {
    let mut emitter = YamlEmitter {
        output: OutputBuffer::new(budget),
        column: 0,
    };
    emitter.write_value(value, ValuePosition::Root, 0)?;
    Ok(emitter.output.into_bytes())
}

/// What precedes a value on its line.
#[derive(Clone, Copy, PartialEq)]
enum ValuePosition {
    Root,
    AfterKey,
    AfterDash,
}

/// An entry of a mapping, or an item of a sequence, which has no key.
struct CollectionMember {
    key: Option<String>,
    value: Value,
}

struct YamlEmitter<'a> {
    output: OutputBuffer<'a>,
    column: usize,
}

impl YamlEmitter<'_> {
    fn write_raw(&mut self, text: &str) -> Result<(), ErrorKind> {
        self.column += text.chars().count();
        self.output.push(text)
    }

    fn write_newline(&mut self, indent: usize) -> Result<(), ErrorKind> {
        self.output.push("\n")?;
        self.column = indent;
        self.output.push_repeated(" ", indent)
    }

    /// `indent` is the column of the key or the dash that precedes `value`.
    fn write_value(
        &mut self,
        value: &Value,
        position: ValuePosition,
        indent: usize,
    ) -> Result<(), ErrorKind> {
        let budget = self.output.budget;
        let _depth_guard = budget.enter_level()?;
        let members = list_sorted_members(value, budget)?;
        budget.charge_steps(members.len())?;
        if members.is_empty() {
            if position != ValuePosition::Root {
                self.write_raw(" ")?;
            }
            return self.write_scalar(value, indent + INDENT_WIDTH);
        }

        let member_indent = match (position, value) {
            (ValuePosition::Root, _) | (ValuePosition::AfterKey, Value::List(_)) => indent,
            _ => indent + INDENT_WIDTH,
        };
        for (index, member) in members.iter().enumerate() {
            match (index, position) {
                (0, ValuePosition::Root) => {}
                (0, ValuePosition::AfterDash) => self.write_raw(" ")?,
                // A literal block that ends with a line break has already started a new line.
                _ if self.column == 0 => self.write_raw(&" ".repeat(member_indent))?,
                _ => self.write_newline(member_indent)?,
            }
            self.write_member(member, member_indent)?;
        }
        Ok(())
    }

    fn write_member(&mut self, member: &CollectionMember, indent: usize) -> Result<(), ErrorKind> {
        if let Some(key) = &member.key {
            self.write_string(key, None)?;
            self.write_raw(":")?;
            self.write_value(&member.value, ValuePosition::AfterKey, indent)
        } else {
            self.write_raw("-")?;
            self.write_value(&member.value, ValuePosition::AfterDash, indent)
        }
    }

    /// Writes a scalar or an empty collection.
    fn write_scalar(&mut self, value: &Value, indent: usize) -> Result<(), ErrorKind> {
        match value {
            Value::Nil => self.write_raw("null"),
            Value::Bool(value) => self.write_raw(&value.to_string()),
            Value::Int(value) => self.write_raw(&value.to_string()),
            Value::Float(number) if number.is_finite() => {
                self.write_raw(&format_general(*number, None))
            }
            Value::Number(bytes) => {
                let text = decode_utf8(bytes, self.output.budget)?;
                let number = text
                    .parse()
                    .map(Value::Int)
                    .or_else(|_| text.parse().map(Value::Float));
                self.write_scalar(&number.unwrap_or_default(), indent)
            }
            Value::String(bytes) => {
                self.write_string(decode_utf8(bytes, self.output.budget)?, Some(indent))
            }
            Value::List(_) => self.write_raw("[]"),
            Value::Map(_) | Value::Struct(_) => self.write_raw("{}"),
            Value::Float(_) | Value::ScratchPad => Err(value.to_type_error("encode")),
        }
    }

    /// `indent` is that of continuation lines. It is `None` for a key, which must be on one line.
    fn write_string(&mut self, text: &str, indent: Option<usize>) -> Result<(), ErrorKind> {
        let has_unprintable =
            text.contains(|character| character != '\n' && !is_yaml_printable(character));
        let is_multiline = text.contains('\n');
        if let Some(indent) = indent
            && is_multiline
            && !has_unprintable
            && !text.ends_with(' ')
            && !text.contains(" \n")
        {
            return self.write_literal_block(text, indent);
        }
        if is_multiline || has_unprintable || is_ambiguous_scalar(text) {
            let escaped: String = text.chars().map(escape_char).collect();
            self.write_folded(&escaped, "\"", indent)
        } else if contains_yaml_syntax(text) {
            self.write_folded(&text.replace('\'', "''"), "'", indent)
        } else {
            self.write_folded(text, "", indent)
        }
    }

    /// Writes the already escaped `text` between two `quote`s, and folds long lines at spaces.
    fn write_folded(
        &mut self,
        text: &str,
        quote: &str,
        indent: Option<usize>,
    ) -> Result<(), ErrorKind> {
        self.write_raw(quote)?;
        let mut word_start = 0;
        for (offset, _) in text.match_indices(' ') {
            self.write_raw(&text[word_start..offset])?;
            word_start = offset + 1;

            let before = &text[..offset];
            let after = &text[word_start..];
            // Unfolding removes the leading spaces of a line, unless they are escaped.
            let needs_escape = after.starts_with(' ');
            let can_fold = !before.is_empty()
                && !after.is_empty()
                && !before.ends_with(' ')
                && (!needs_escape || quote == "\"");
            match indent {
                Some(indent) if can_fold && self.column > FOLD_COLUMN => {
                    self.write_newline(indent)?;
                    if needs_escape {
                        self.write_raw("\\")?;
                    }
                }
                _ => self.write_raw(" ")?,
            }
        }
        self.write_raw(&text[word_start..])?;
        self.write_raw(quote)
    }

    fn write_literal_block(&mut self, text: &str, indent: usize) -> Result<(), ErrorKind> {
        let header = if text.starts_with([' ', '\n']) {
            "|2"
        } else {
            "|"
        };
        let chomping_indicator = match text.strip_suffix('\n') {
            None => "-",
            Some(rest) if rest.is_empty() || rest.ends_with('\n') => "+",
            Some(_) => "",
        };
        self.write_raw(header)?;
        self.write_raw(chomping_indicator)?;
        for line in text.split('\n') {
            self.write_newline(if line.is_empty() { 0 } else { indent })?;
            self.write_raw(line)?;
        }
        Ok(())
    }
}

/// Returns the members of a collection in output order. A scalar has none.
fn list_sorted_members(
    value: &Value,
    budget: &RenderBudget,
) -> Result<Vec<CollectionMember>, ErrorKind> {
    let members = match value {
        Value::List(Some(items)) => items
            .iter()
            .map(|item| CollectionMember {
                key: None,
                value: item.clone(),
            })
            .collect(),
        Value::Struct(value) => value
            .fields
            .iter()
            .map(|(name, value)| CollectionMember {
                key: Some(name.to_lowercase()),
                value: value.clone(),
            })
            .collect(),
        Value::Map(map) => {
            let mut members = Vec::new();
            for (key, value) in budget.copy_entries(map)? {
                let key = decode_utf8(&key, budget)?.to_owned();
                members.push(CollectionMember {
                    key: Some(key),
                    value,
                });
            }
            members.sort_by_cached_key(|member| member.key.as_deref().map(compute_sort_key));
            members
        }
        _ => Vec::new(),
    };
    Ok(members)
}

fn decode_utf8<'a>(bytes: &'a [u8], budget: &RenderBudget) -> Result<&'a str, ErrorKind> {
    // Choosing the style of a string takes several passes over it.
    budget.charge_steps(4 + bytes.len())?;
    str::from_utf8(bytes)
        .map_err(|_| ErrorKind::InvalidOperand("a string is not UTF-8; encode it as Base64 first"))
}

fn is_yaml_printable(character: char) -> bool {
    matches!(character, ' '..='~' | '\u{a0}'..='\u{fffd}')
        && !matches!(character, '\u{2028}' | '\u{2029}' | '\u{feff}')
}

/// Returns the form of `character` in a double-quoted scalar.
fn escape_char(character: char) -> String {
    if let Some(letter) = find_escape_letter(character) {
        return format!("\\{letter}");
    }
    match character {
        _ if is_yaml_printable(character) => character.into(),
        '\0' => "\\0".into(),
        '\x1b' => "\\e".into(),
        '\u{85}' => "\\N".into(),
        '\u{2028}' => "\\L".into(),
        '\u{2029}' => "\\P".into(),
        ..='\u{ff}' => format!("\\x{:02X}", character as u32),
        '\u{100}'..='\u{ffff}' => format!("\\u{:04X}", character as u32),
        _ => format!("\\U{:08X}", character as u32),
    }
}

/// Returns whether `text`, if unquoted, would be parsed as a type other than a string.
fn is_ambiguous_scalar(text: &str) -> bool {
    text.is_empty()
        || KEYWORDS.split(' ').any(|keyword| keyword == text)
        || parse_integer(text).is_some()
        || NUMERIC_SCALAR.is_match(text)
}

/// Returns whether a part of `text`, if unquoted, would be parsed as a YAML indicator.
fn contains_yaml_syntax(text: &str) -> bool {
    text.starts_with(|first| " #,[]{}&*!|>'\"%@`".contains(first))
        || text.ends_with([' ', ':'])
        || matches!(text, "-" | "?")
        || ["- ", "? ", "---", "..."]
            .iter()
            .any(|prefix| text.starts_with(prefix))
        || text.contains(": ")
        || text.contains(" #")
}

/// One element of a sort key. The order of the variants is the sort order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum SortKeyPart {
    Symbol(char),
    Number { value: u64, digit_count: usize },
    Letter(char),
}

/// Returns a natural sort key, with which `a2` precedes `a10`.
fn compute_sort_key(key: &str) -> Vec<SortKeyPart> {
    let mut parts = Vec::new();
    for character in key.chars() {
        match (character.to_digit(10), parts.last_mut()) {
            (Some(digit), Some(SortKeyPart::Number { value, digit_count })) => {
                *value = value.saturating_mul(10).saturating_add(digit.into());
                *digit_count += 1;
            }
            (Some(digit), _) => parts.push(SortKeyPart::Number {
                value: digit.into(),
                digit_count: 1,
            }),
            (None, _) if character.is_alphabetic() => parts.push(SortKeyPart::Letter(character)),
            (None, _) => parts.push(SortKeyPart::Symbol(character)),
        }
    }
    parts
}
