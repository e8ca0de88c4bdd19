//! Parses the value that follows a key, in the file formats that ConfigMaps commonly contain.

use super::text::{ends_with_any, get_first_line, take_while};
use super::value_shape::is_random;

pub(super) const BLANKS: [char; 2] = [' ', '\t'];

/// A value, as a subslice of the scanned text.
pub(super) struct ParsedValue<'a> {
    pub(super) text: &'a str,
    /// Whether quotes or other syntax show that the value is a string, and not a variable name.
    pub(super) is_quoted: bool,
}

impl<'a> ParsedValue<'a> {
    fn new_quoted(text: &'a str) -> Self {
        Self {
            text,
            is_quoted: true,
        }
    }

    fn new_unquoted(text: &'a str) -> Self {
        Self {
            text,
            is_quoted: false,
        }
    }
}

/// Parses the value of an HTTP header that is embedded in other text.
pub(super) fn parse_header_value(text: &str) -> ParsedValue<'_> {
    let line = get_first_line(text).trim_start();
    ParsedValue::new_quoted(take_while(line, |byte| !b"\"'\\,".contains(&byte)).trim_end())
}

/// Parses the content of an XML element, from after its start tag.
pub(super) fn parse_xml_content(content: &str) -> Option<ParsedValue<'_>> {
    if let Some(cdata) = content.strip_prefix("<![CDATA[") {
        let (text, _) = cdata.split_once("]]>")?;
        return Some(ParsedValue::new_quoted(text));
    }
    let (text, _) = content.split_once("</")?;
    Some(ParsedValue::new_quoted(text.trim()))
}

/// Parses the `value` field that follows a `name` field, in YAML, JSON or XML.
///
/// `before` and `after` surround the content of the `name` field.
pub(super) fn parse_sibling_value<'a>(before: &str, after: &'a str) -> Option<ParsedValue<'a>> {
    let label = before.trim_end_matches([' ', ':', '=', '>', '"', '\'', '\\']);
    if !ends_with_any(label, &["name", "key", "type", "Name", "Key"]) {
        return None;
    }
    let sibling =
        skip_xml_end_tag(after).trim_start_matches([' ', '\t', '\r', '\n', ',', '"', '<']);
    let after_label = sibling
        .strip_prefix("value")
        .or(sibling.strip_prefix("Value"))?;
    match after_label
        .trim_start_matches(['"', ' '])
        .split_at_checked(1)?
    {
        (">", content) => parse_xml_content(content.trim_start()),
        (":" | "=", value) => parse_word(value, ",}"),
        _ => None,
    }
}

fn skip_xml_end_tag(text: &str) -> &str {
    match text.strip_prefix("</").and_then(|tag| tag.split_once('>')) {
        Some((_, rest)) => rest,
        None => text,
    }
}

/// Parses Tendermint's private key format, `{"type": "…PrivKey…", "value": "…"}`.
pub(super) fn parse_tendermint_key(text: &str) -> Option<ParsedValue<'_>> {
    let (fields, _) = text.trim_start().strip_prefix('{')?.split_once('}')?;
    let (type_field, value) = fields.split_once("\"value\"")?;
    if !type_field.contains("PrivKey") {
        return None;
    }
    parse_quoted(value.trim_start_matches([' ', ':']))
}

/// Parses the text after a YAML `key:` that starts at `key_column`.
pub(super) fn parse_yaml_value(text: &str, key_column: usize) -> Option<ParsedValue<'_>> {
    let line = get_first_line(text);
    if matches!(line.trim(), "" | "|" | "|-" | ">" | ">-") {
        let next_line = get_first_line(text[line.len()..].trim_start_matches(['\r', '\n']));
        return parse_yaml_block(next_line, key_column);
    }
    let content = line.trim_start();
    if content.starts_with('&') || content.starts_with("!!") {
        let (_anchor_or_tag, value) = content.split_once(' ')?;
        return parse_rest_of_line(value);
    }
    parse_rest_of_line(line)
}

/// Parses the line below a YAML key, which is either a scalar or the first item of a list.
fn parse_yaml_block(line: &str, key_column: usize) -> Option<ParsedValue<'_>> {
    let indent = line.len() - line.trim_start().len();
    let value = match line.trim().strip_prefix("- ") {
        // A list under a secret name often contains names, so the item must be random.
        Some(item) => parse_rest_of_line(item).filter(|value| is_random(value.text)),
        None if indent > key_column => parse_rest_of_line(line),
        None => None,
    };
    value.filter(|value| !value.text.contains([' ', ':']))
}

/// Parses a quoted string, or else the text up to a trailing comment or the end of the line.
pub(super) fn parse_rest_of_line(text: &str) -> Option<ParsedValue<'_>> {
    const TERMINATORS: [&str; 5] = [" #", "\t#", " //", " ;", "\\n"];
    let line = get_first_line(text).trim_start_matches(BLANKS);
    if let Some(value) = parse_quoted(line) {
        return Some(value);
    }
    let end = TERMINATORS
        .iter()
        .filter_map(|terminator| line.find(terminator))
        .min();
    let value = line[..end.unwrap_or(line.len())].trim_end_matches([' ', '\t', ',', ';', '\\']);
    if value.starts_with('#') {
        return None;
    }
    Some(ParsedValue::new_unquoted(value))
}

/// Parses the single-line quoted string at the start of `text`.
pub(super) fn parse_quoted(text: &str) -> Option<ParsedValue<'_>> {
    const QUOTE_STYLES: [&str; 5] = ["\"\"\"", "'''", "\\\"", "\"", "'"];
    let line = get_first_line(text);
    let quote = QUOTE_STYLES
        .into_iter()
        .find(|quote| line.starts_with(quote))?;
    let content = &line[quote.len()..];
    let is_escaped = |offset: usize| quote.len() == 1 && content[..offset].ends_with('\\');
    let (end, _) = content
        .match_indices(quote)
        .find(|(offset, _)| !is_escaped(*offset))?;
    // A string that is concatenated with an expression is not the value.
    let is_concatenated = content[end + quote.len()..]
        .trim_start()
        .starts_with(['+', '$']);
    Some(ParsedValue::new_quoted(if is_concatenated {
        ""
    } else {
        &content[..end]
    }))
}

/// Parses a quoted string, or else the text up to whitespace, a quote or one of `terminators`.
pub(super) fn parse_word<'a>(text: &'a str, terminators: &str) -> Option<ParsedValue<'a>> {
    let text = text.trim_start_matches(BLANKS);
    if let Some(value) = parse_quoted(text) {
        return Some(value);
    }
    let word = take_while(text, |byte| {
        !byte.is_ascii_whitespace()
            && !b"\"'\\".contains(&byte)
            && !terminators.as_bytes().contains(&byte)
    });
    if word.is_empty() {
        return None;
    }
    Some(ParsedValue::new_unquoted(word))
}

/// Parses the first word of a shell command line.
pub(super) fn parse_shell_word(line: &str) -> Option<&str> {
    parse_word(line, ";|&)").map(|value| value.text)
}
