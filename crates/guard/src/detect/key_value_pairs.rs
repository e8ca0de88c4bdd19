//! Detects secrets in the key-value pairs of a file, a script or a connection string.
//!
//! The text is never parsed as a whole, because ConfigMaps often contain templates, fragments and
//! program-specific formats. The scan finds each name that could imply a secret, and then parses
//! the syntax around that name.

use std::cell::LazyCell;
use std::ops::Range;

use keymount_common::text::truncate_bytes;

use super::detection::Detection;
use super::key_names::{
    NameContext, STEM_SEARCHER, ValueRequirement, classify_name, is_secret_name,
};
use super::syntax::{
    BLANKS, ParsedValue, parse_header_value, parse_quoted, parse_rest_of_line, parse_sibling_value,
    parse_tendermint_key, parse_word, parse_xml_content, parse_yaml_value,
};
use super::text::{
    contains_any, ends_with_any, get_first_line, get_line_prefix, is_in_comment, limit_lookahead,
    starts_with_any, take_while,
};
use super::value_shape::is_random;
use super::values::extract_secret;

const QUOTES: [char; 2] = ['"', '\''];

/// The maximum length of a key name in the description of a detection.
const MAX_DISPLAYED_NAME_BYTES: usize = 80;

/// Returns whether `value` is itself a key-value pair, and not a password that contains `=`.
pub(super) fn is_key_value_pair(value: &str) -> bool {
    let name = take_while(value, is_name_byte);
    let rest = &value[name.len()..];
    rest.starts_with(": ") || (rest.starts_with('=') && is_secret_name(name))
}

/// Appends a detection for each value in `text` whose key implies a secret.
///
/// `known_secrets` are the detections of the other scanners, sorted and not overlapping. A
/// description never quotes a key that overlaps one of them.
pub(super) fn scan_pairs(
    file_name: &str,
    text: &str,
    known_secrets: &[Detection],
    detections: &mut Vec<Detection>,
) {
    // In a translation file, `password=Password` is a label.
    if starts_with_any(file_name, &["messages", "i18n", "locale", "translation"]) {
        return;
    }
    let is_source_code = LazyCell::new(|| is_source_code(file_name, text));
    let mut previous = PreviousSecret::default();
    let mut scanned_end = 0;
    for stem in STEM_SEARCHER.find_iter(text) {
        if stem.start() < scanned_end {
            continue;
        }
        let name_range = find_name_range(text, scanned_end, stem.start());
        scanned_end = name_range.end;

        let key = KeyOccurrence::new(text, name_range.clone());
        let Some(value) = key.parse_value() else {
            continue;
        };
        // In source code, an unquoted value is a variable.
        if !value.is_quoted && !key.is_environment_assignment() && *is_source_code {
            continue;
        }
        let Some(secret_name) = classify_name(key.name, NameContext::Embedded) else {
            continue;
        };
        if is_in_comment(key.before) {
            continue;
        }
        let requirement = key.adjust_requirement(secret_name.requirement, &value);
        let Some(secret) = extract_secret(requirement, value.text) else {
            continue;
        };

        // The apparent key may be another secret, or a part of one.
        let is_name_sensitive = previous.may_extend_to(text, name_range.start)
            || overlaps_any(known_secrets, &name_range)
            || is_random(key.name);
        let displayed_name = if is_name_sensitive {
            "a setting"
        } else {
            truncate_bytes(key.name, MAX_DISPLAYED_NAME_BYTES)
        };
        let description = format!("{} at {displayed_name}", secret_name.description);
        let detection = Detection::from_substring(text, secret, description);
        previous = PreviousSecret {
            end: previous.end.max(detection.range.end),
            key_column: key.before.len(),
        };
        detections.push(detection);
    }
}

fn is_source_code(file_name: &str, text: &str) -> bool {
    const EXTENSIONS: &[&str] = &[
        "py", "js", "mjs", "ts", "lua", "go", "rb", "php", "groovy", "java", "kt", "cs", "rego",
        "jsonnet", "pl", "html",
    ];
    file_name
        .rsplit_once('.')
        .is_some_and(|(_, extension)| EXTENSIONS.contains(&extension))
        || contains_any(text, &["\nimport ", "\nconst ", "\ndef "])
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)
}

/// Returns the range of the name that contains `stem_start`. Its last word starts at or after
/// `min_start`.
fn find_name_range(text: &str, min_start: usize, stem_start: usize) -> Range<usize> {
    let prefix_length = text[min_start..stem_start]
        .bytes()
        .rev()
        .take_while(|byte| is_name_byte(*byte))
        .count();
    let start = stem_start - prefix_length;
    let end = start + take_while(&text[start..], is_name_byte).len();

    // A JSON key may have several words, as in `"Keystore Password":`.
    if text[end..].starts_with("\":")
        && let Some((_, leading_words)) = get_line_prefix(text, start).rsplit_once('"')
        && leading_words.len() < 40
        && leading_words
            .bytes()
            .all(|byte| is_name_byte(byte) || byte == b' ')
    {
        return start - leading_words.len()..end;
    }
    start..end
}

/// Returns whether `range` overlaps one of `detections`, which are sorted and do not overlap.
fn overlaps_any(detections: &[Detection], range: &Range<usize>) -> bool {
    let index = detections.partition_point(|detection| detection.range.end <= range.start);
    detections
        .get(index)
        .is_some_and(|detection| detection.range.start < range.end)
}

/// The position of the last secret that [`scan_pairs`] detected.
#[derive(Default)]
struct PreviousSecret {
    /// The offset after the secret, or 0 if there is none.
    end: usize,
    key_column: usize,
}

impl PreviousSecret {
    /// Returns whether the text at `offset` is inside this secret or continues a multi-line value.
    ///
    /// A line continues a value after a backslash that directly follows the value, or if the
    /// previous line ends with this secret and the indentation exceeds that of its key.
    fn may_extend_to(&self, text: &str, offset: usize) -> bool {
        if offset < self.end {
            return true;
        }
        let indent = get_line_prefix(text, offset);
        if !indent.trim().is_empty() {
            return false;
        }
        let preceding_lines = text[..offset - indent.len()]
            .trim_suffix('\n')
            .trim_suffix('\r');
        let has_line_continuation = preceding_lines
            .strip_suffix('\\')
            .is_some_and(|line| !line.ends_with(BLANKS));
        let follows_secret =
            self.end > 0 && preceding_lines.trim_end_matches([' ', '\\']).len() == self.end;
        has_line_continuation || (follows_secret && indent.len() > self.key_column)
    }
}

/// The quotes around a key.
#[derive(Clone, Copy, PartialEq)]
enum KeyQuoting {
    /// `key`
    Unquoted,
    /// `"key"`
    Quoted,
    /// `"key …"`: the key is the first word of a longer string.
    StartsString,
}

/// A name that may be a key, with the text around it.
struct KeyOccurrence<'a> {
    /// The text between the start of the line and the name.
    before: &'a str,
    name: &'a str,
    /// The text after the name, which may span several lines.
    after: &'a str,
}

impl<'a> KeyOccurrence<'a> {
    fn new(text: &'a str, name_range: Range<usize>) -> Self {
        Self {
            before: get_line_prefix(text, name_range.start),
            after: limit_lookahead(&text[name_range.end..]),
            name: &text[name_range],
        }
    }

    /// Returns whether the key starts a statement, such as `key: …`, `- key: …` or `export KEY=…`.
    fn starts_statement(&self) -> bool {
        let prefix = self.before.trim_matches([' ', '\t', '-', '"', '\'']);
        let is_annotation_prefix = prefix
            .strip_suffix('/')
            .is_some_and(|domain| domain.contains('.') && domain.bytes().all(is_name_byte));
        is_annotation_prefix
            || matches!(prefix, "" | "export" | "set" | "ENV" | "local" | "readonly")
    }

    /// Returns whether only indentation precedes the key on its line.
    fn starts_line(&self) -> bool {
        self.before.trim().is_empty()
    }

    /// Returns whether the key is a dotted name at the start of a line, as in Java properties.
    fn is_java_property(&self) -> bool {
        self.name.contains('.') && self.starts_line()
    }

    fn is_environment_assignment(&self) -> bool {
        self.starts_statement()
            && self.after.starts_with('=')
            && !self.name.contains(char::is_lowercase)
    }

    fn is_http_header(&self) -> bool {
        self.name.eq_ignore_ascii_case("authorization") || starts_with_any(self.name, &["X-", "x-"])
    }

    /// Returns whether the key belongs to an OAuth client in a Keycloak or Dex configuration.
    fn is_in_oauth_client(&self) -> bool {
        const CLIENT_FIELDS: &[&str] = &[
            "clientAuthenticatorType",
            "redirectUris",
            "redirectURIs",
            "serviceAccountsEnabled",
            "publicClient",
        ];
        contains_any(truncate_bytes(self.after, 600), CLIENT_FIELDS)
    }

    /// Adjusts the `requirement` that the name implies to the context of this occurrence.
    fn adjust_requirement(
        &self,
        requirement: ValueRequirement,
        value: &ParsedValue,
    ) -> ValueRequirement {
        match requirement {
            // `token: token` maps a field to its name, whereas `password: password` is a password.
            ValueRequirement::Token if value.text.eq_ignore_ascii_case(self.name) => {
                ValueRequirement::Random
            }
            ValueRequirement::NonIdentifier
                if self.name == "secret" && self.is_in_oauth_client() =>
            {
                ValueRequirement::Any
            }
            _ => requirement,
        }
    }

    /// Parses the value of the key. Returns `None` if the name is not used as a key.
    fn parse_value(&self) -> Option<ParsedValue<'a>> {
        let before = self.before.trim_end_matches(QUOTES).trim_end_matches('\\');
        let is_variable = ends_with_any(before, &["$", "${", "$("]);
        let is_path_segment = before.ends_with('/') && !self.starts_statement();
        if is_variable || is_path_segment {
            return None;
        }
        if before.ends_with('<') {
            return self.parse_xml_element();
        }

        let opening_quote = &self.before[before.len()..];
        let (quoting, after) = if opening_quote.is_empty() {
            (KeyQuoting::Unquoted, self.after)
        } else if let Some(after) = self.after.strip_prefix(opening_quote) {
            (KeyQuoting::Quoted, after.trim_prefix(']'))
        } else {
            (KeyQuoting::StartsString, self.after)
        };
        let rest = after.trim_start_matches(BLANKS);
        let has_space = rest.len() < after.len();

        if let Some(text) = ["=>", ":=", "="]
            .iter()
            .find_map(|operator| rest.strip_prefix(operator))
        {
            return self.parse_assignment(text, has_space);
        }
        if let Some(text) = rest.strip_prefix(':') {
            return self.parse_mapping_value(before, quoting, text);
        }
        if let Some(value) = parse_sibling_value(before, rest) {
            return Some(value);
        }
        if quoting == KeyQuoting::Quoted {
            return self.parse_next_list_item(before, rest);
        }
        if has_space {
            return self.parse_space_separated(rest);
        }
        None
    }

    /// Parses `<key>value</key>`.
    fn parse_xml_element(&self) -> Option<ParsedValue<'a>> {
        let (attributes, content) = self.after.split_once('>')?;
        if attributes.ends_with('/') || attributes.contains('\n') {
            return None;
        }
        parse_xml_content(content.trim_start()).filter(|value| !value.text.contains(['<', '\n']))
    }

    /// Parses `text`, which follows `key:`. `before` precedes the key and its opening quote.
    fn parse_mapping_value(
        &self,
        before: &str,
        quoting: KeyQuoting,
        text: &'a str,
    ) -> Option<ParsedValue<'a>> {
        if quoting == KeyQuoting::Quoted {
            return self.parse_json_value(text);
        }
        let is_separator =
            self.is_java_property() || text.starts_with([' ', '\t', '\r', '\n', '"', '\'']);
        if is_separator && quoting == KeyQuoting::Unquoted && self.starts_statement() {
            return parse_yaml_value(text, self.before.len());
        }
        let is_in_flow_mapping = before.trim_end().ends_with(['{', ',']);
        if is_separator && is_in_flow_mapping {
            return parse_word(text, ",}]");
        }
        if self.is_http_header() {
            return Some(parse_header_value(text));
        }
        None
    }

    /// Parses `text`, which follows `"key":`.
    fn parse_json_value(&self, text: &'a str) -> Option<ParsedValue<'a>> {
        if let Some(key) = parse_tendermint_key(text) {
            return Some(key);
        }
        let trimmed = text.trim_start();
        // Only a plural key takes a list of secrets.
        if (!trimmed.starts_with('[') || self.name.ends_with('s'))
            && let Some(value) = parse_quoted(trimmed.trim_start_matches('[').trim_start())
        {
            return Some(value);
        }
        // A JSON string has quotes, so an unquoted word is a variable in a program.
        parse_word(text, ",}]").filter(|value| value.is_quoted || value.text.parse::<u64>().is_ok())
    }

    /// Parses the second item of `define('DB_PASSWORD', '…')` or `["--password", "…"]`.
    fn parse_next_list_item(&self, before: &str, rest: &'a str) -> Option<ParsedValue<'a>> {
        const KEY_VALUE_CALLS: &[&str] = &["define(", "getenv(", "environ.get(", "setProperty("];
        if !self.name.starts_with("--") && !ends_with_any(before.trim_end(), KEY_VALUE_CALLS) {
            return None;
        }
        let item = rest.strip_prefix(',')?.trim_start();
        parse_quoted(item).filter(|value| !value.text.starts_with('-'))
    }

    /// Parses `text`, which follows `key=`. `has_space` is whether a space precedes the operator.
    fn parse_assignment(&self, text: &'a str, has_space: bool) -> Option<ParsedValue<'a>> {
        let is_comparison = text.starts_with(['=', '~']);
        if is_comparison {
            return None;
        }
        let is_statement = self.starts_statement() && !self.before.ends_with(QUOTES);
        let is_only_property =
            self.is_java_property() && !get_first_line(text).contains(['=', ';']);
        if is_statement && (has_space || is_only_property) {
            return parse_rest_of_line(text);
        }
        if self.is_http_header() && !text.starts_with(QUOTES) {
            return Some(parse_header_value(text));
        }
        let is_empty_value = text.starts_with(BLANKS) && !has_space && !is_statement;
        if is_empty_value || self.is_closing_quote(text) {
            return None;
        }

        let terminators = if is_statement || self.before.ends_with(';') {
            ";"
        } else {
            ";,&)"
        };
        let value = parse_word(text, terminators)?;
        // In an expression or a keyword argument, an unquoted value is a variable.
        let is_keyword_argument =
            ends_with_any(self.before, &["(", ",", ", "]) && self.before.contains('(');
        if !value.is_quoted && (has_space || is_keyword_argument) {
            return None;
        }
        Some(value)
    }

    /// Returns whether `text` starts with the quote that ends a string opened before the key.
    fn is_closing_quote(&self, text: &str) -> bool {
        QUOTES
            .iter()
            .any(|quote| text.starts_with(*quote) && self.before.matches(*quote).count() % 2 == 1)
    }

    /// Parses `text`, which follows the key and a space: a flag value, SQL, or a directive such as
    /// Redis's `requirepass …`.
    fn parse_space_separated(&self, text: &'a str) -> Option<ParsedValue<'a>> {
        let word = parse_word(text, ";")?;
        if self.name.starts_with('-') {
            let is_value =
                self.is_flag_with_value() && !word.text.starts_with(['-', '|', '>', '&']);
            return is_value.then_some(word);
        }
        let is_sql = text.starts_with('\'')
            && self.name.eq_ignore_ascii_case("password")
            && !self.before.contains("echo");
        if is_sql {
            return Some(word);
        }
        let line = parse_rest_of_line(text)?;
        if self.is_http_header() && self.before.trim_end().ends_with("header") {
            return Some(line);
        }
        let is_directive = self.starts_line() && line.text == word.text;
        is_directive.then_some(word)
    }

    fn is_flag_with_value(&self) -> bool {
        const BOOLEAN_FLAG_PREFIXES: &[&str] =
            &["--no-", "--ask-", "--use-", "--skip-", "--with-", "--show-"];
        let is_long_flag = self.name.starts_with("--") || self.name.len() > 4;
        is_long_flag && !starts_with_any(self.name, BOOLEAN_FLAG_PREFIXES)
    }
}
