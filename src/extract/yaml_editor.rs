//! Converts edits to splices of a YAML or JSON file. Text that an edit does not affect keeps
//! its bytes.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use keymount_source::parse_first_document;
use keymount_source::spans::{YamlNode, YamlNodeKind};
use regex::Regex;
use serde_json::{Value, json};

use super::edit::{EditOperation, ObjectEdit, TextSplice, apply_splices};

const DEFAULT_INDENT_WIDTH: usize = 2;

/// Matches the `|` or `>` indicator at the end of the line before a block scalar's content.
static BLOCK_SCALAR_HEADER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\s([|>][-+0-9]*)(\s+#.*)?$").expect("the pattern is valid"));

/// The keys and values of a mapping.
type MappingEntries = [(Rc<YamlNode>, Rc<YamlNode>)];

/// Edits one object in a file. Offsets are in bytes from the start of `text`.
pub(super) struct YamlEditor<'a> {
    /// The whole file, which ends in a line break.
    pub(super) text: &'a str,
    pub(super) newline: &'a str,
    pub(super) object: &'a YamlNode,
}

impl YamlEditor<'_> {
    /// Returns the splices for `edit`, or `None` if the YAML style is not supported. The caller
    /// must verify the result by parsing it.
    pub(super) fn compute_splices(&self, edit: &ObjectEdit) -> Option<Vec<TextSplice>> {
        let (parent_pointer, field_name) = edit.pointer.rsplit_once('/').unwrap_or_default();
        let parent = self.find_node(parent_pointer);
        let node = self.find_node(&edit.pointer);
        match (&edit.operation, &node.kind) {
            (EditOperation::ReplaceSubstrings(splices), YamlNodeKind::Scalar { .. }) => {
                self.replace_substrings(node, splices, self.is_flow(parent))
            }
            (EditOperation::RemoveFields(names), YamlNodeKind::Mapping(entries))
                if self.is_flow(node) =>
            {
                self.remove_flow_fields(entries, names)
            }
            (EditOperation::RemoveFields(names), YamlNodeKind::Mapping(entries)) => {
                let (mapping_key, _) = parent.get_field(field_name)?;
                self.remove_block_fields(mapping_key, entries, names)
            }
            (EditOperation::ReplaceValueFrom(value), _) if node.get_field("value").is_none() => {
                Some(vec![self.replace_value_from(node, value)?])
            }
            (EditOperation::AddField { name, value }, YamlNodeKind::Mapping(entries)) => {
                Some(vec![self.add_field(node, entries, name, value)?])
            }
            (EditOperation::PrependItems(new_items), YamlNodeKind::Sequence(items)) => {
                Some(vec![self.prepend_items(node, items, new_items)?])
            }
            _ => None,
        }
    }

    fn find_node(&self, pointer: &str) -> &YamlNode {
        let (_, node) = self.object.find_nearest(pointer);
        node.resolve_alias()
    }

    /// `splices` have offsets in the parsed value of `scalar`.
    fn replace_substrings(
        &self,
        scalar: &YamlNode,
        splices: &[TextSplice],
        is_in_flow: bool,
    ) -> Option<Vec<TextSplice>> {
        let range = scalar.range.start..self.find_node_end(scalar);
        let source = self.text.get(range.clone())?;
        let new_value = apply_splices(scalar.as_str(), splices)?;
        let block_header = self.find_block_header(range.start);
        let is_quoted = source.starts_with(['"', '\'']);

        // A plain scalar in a flow collection cannot contain the braces of a reference.
        if is_quoted || !is_in_flow {
            let has_escapes = is_quoted && block_header.is_none();
            let in_place: Option<Vec<_>> = splices
                .iter()
                .map(|splice| {
                    let offset = range.start
                        + find_source_offset(scalar.as_str(), source, &splice.range, has_escapes)?;
                    Some(TextSplice::new(
                        offset..offset + splice.range.len(),
                        splice.replacement.clone(),
                    ))
                })
                .collect();
            if in_place.is_some() {
                return in_place;
            }
        }

        Some(match block_header {
            Some(header) => {
                let content = self.find_next_line(header.end)..self.find_next_line(range.end);
                vec![
                    TextSplice::new(header, quote_string(&new_value)),
                    TextSplice::delete_range(content),
                ]
            }
            None if source.starts_with('\'') && !new_value.contains('\n') => {
                vec![TextSplice::new(
                    range,
                    format!("'{}'", new_value.replace('\'', "''")),
                )]
            }
            None => vec![TextSplice::new(range, quote_string(&new_value))],
        })
    }

    /// Returns the range of the indicator if a block scalar's content starts at `content_start`.
    fn find_block_header(&self, content_start: usize) -> Option<Range<usize>> {
        let preceding = self.text[..content_start].trim_end();
        let line_start = self.find_line_start(preceding.len());
        let indicator = BLOCK_SCALAR_HEADER
            .captures(&preceding[line_start..])?
            .get(1)?;
        Some(line_start + indicator.start()..line_start + indicator.end())
    }

    fn remove_block_fields(
        &self,
        mapping_key: &YamlNode,
        entries: &MappingEntries,
        names: &BTreeSet<String>,
    ) -> Option<Vec<TextSplice>> {
        let mut splices = Vec::new();
        for (key, value) in entries
            .iter()
            .filter(|(key, _)| names.contains(key.as_str()))
        {
            let value_end = self.find_node_end(value);
            let next_line = self.find_next_line(value_end);
            // A trailing comment is kept.
            let range = match self.text[value_end..next_line].find('#') {
                Some(comment_offset) => key.range.start..value_end + comment_offset,
                None => self.find_line_start(key.range.start)..next_line,
            };
            splices.push(TextSplice::delete_range(range));
        }
        // A block mapping without entries would parse as null.
        if splices.len() == entries.len() {
            splices.push(TextSplice::insert_at(
                self.find_colon_end(mapping_key)?,
                " {}".into(),
            ));
        }
        Some(splices)
    }

    /// Removes each field with the comma after it, or with the comma before it if no later field
    /// remains. Returns `None` if that would remove a comment.
    fn remove_flow_fields(
        &self,
        entries: &MappingEntries,
        names: &BTreeSet<String>,
    ) -> Option<Vec<TextSplice>> {
        let last_kept_index = entries
            .iter()
            .rposition(|(key, _)| !names.contains(key.as_str()));
        let mut splices = Vec::new();
        for (index, (key, value)) in entries.iter().enumerate() {
            if !names.contains(key.as_str()) {
                continue;
            }
            let field = key.range.start..self.find_node_end(value);
            let (removed, separator) = if last_kept_index.is_some_and(|last_kept| index < last_kept)
            {
                let (next_key, _) = &entries[index + 1];
                (
                    field.start..next_key.range.start,
                    field.end..next_key.range.start,
                )
            } else if index > 0 {
                let (_, previous_value) = &entries[index - 1];
                let previous_end = self.find_node_end(previous_value);
                (previous_end..field.end, previous_end..field.start)
            } else {
                (field, 0..0)
            };
            if self.text.get(separator)?.contains('#') {
                return None;
            }
            splices.push(TextSplice::delete_range(removed));
        }
        Some(splices)
    }

    /// The comments within `valueFrom` are moved above the new `value`.
    fn replace_value_from(&self, variable: &YamlNode, value: &str) -> Option<TextSplice> {
        let (key, value_from) = variable.get_field("valueFrom")?;
        let range = key.range.start..self.find_node_end(value_from);
        let indent = " ".repeat(self.get_column(range.start));
        let mut replacement = String::new();
        for line in self.text.get(range.clone())?.lines() {
            if let Some(comment_start) = line.find('#') {
                replacement.extend([&line[comment_start..], self.newline, &indent]);
            }
        }
        // The new key keeps the quotes of the old one.
        let new_key = self.text[key.range.clone()].replace("valueFrom", "value");
        replacement += &format!("{new_key}: {}", quote_string(value));
        Some(TextSplice::new(range, replacement))
    }

    fn add_field(
        &self,
        mapping: &YamlNode,
        entries: &MappingEntries,
        name: &str,
        value: &Value,
    ) -> Option<TextSplice> {
        let find_entry = |name: &str| entries.iter().find(|(key, _)| key.as_str() == name);
        if let Some((key, null)) = find_entry(name) {
            return self.replace_null(key, null, value);
        }
        if self.is_flow(mapping) {
            let key_prefix = format!("{}: ", quote_string(name));
            return self.prepend_flow_entries(
                mapping,
                !entries.is_empty(),
                &key_prefix,
                std::slice::from_ref(value),
            );
        }

        let (first_key, _) = entries.first()?;
        let first_offset = first_key.range.start;
        let column = self.get_column(first_offset);
        if name == "env"
            && let Some((_, env_from)) = find_entry("envFrom")
        {
            return Some(self.insert_env_after(env_from, column, value));
        }
        let is_first_on_line = self.text[self.find_line_start(first_offset)..first_offset]
            .trim()
            .is_empty();
        let offset = if is_first_on_line {
            self.find_comment_block_start(first_offset)
        } else {
            // The first field shares its line with the dash of a list item.
            let (_, last_value) = entries.last()?;
            self.find_next_line(self.find_node_end(last_value))
        };
        Some(TextSplice::insert_at(
            offset,
            self.format_block(&json!({name: value}), column),
        ))
    }

    fn replace_null(&self, key: &YamlNode, null: &YamlNode, value: &Value) -> Option<TextSplice> {
        let colon_end = self.find_colon_end(key)?;
        let source = self.text[colon_end..].trim_start_matches(' ');
        if source.starts_with("null") || source.starts_with('~') {
            return Some(TextSplice::new(null.range.clone(), value.to_string()));
        }
        let column = self.get_column(key.range.start) + self.detect_indent_width();
        Some(TextSplice::insert_at(
            self.find_next_line(colon_end),
            self.format_block(value, column),
        ))
    }

    /// Inserts `env` at `column` after `env_from`, and indents its items like those of `env_from`.
    fn insert_env_after(
        &self,
        env_from: &YamlNode,
        column: usize,
        variables: &Value,
    ) -> TextSplice {
        let is_block_sequence =
            matches!(env_from.kind, YamlNodeKind::Sequence(_)) && !self.is_flow(env_from);
        let item_column = match env_from
            .as_sequence()
            .first()
            .and_then(|item| self.find_item_dash(item))
        {
            Some(dash) if is_block_sequence => self.get_column(dash),
            _ => column + self.detect_indent_width(),
        };
        let lines = format!(
            "{:column$}env:{}{}",
            "",
            self.newline,
            self.format_block(variables, item_column)
        );
        TextSplice::insert_at(self.find_next_line(self.find_node_end(env_from)), lines)
    }

    fn prepend_items(
        &self,
        sequence: &YamlNode,
        items: &[Rc<YamlNode>],
        new_items: &[Value],
    ) -> Option<TextSplice> {
        if self.is_flow(sequence) {
            return self.prepend_flow_entries(sequence, !items.is_empty(), "", new_items);
        }
        let dash = self.find_item_dash(items.first()?)?;
        let lines = self.format_block(&new_items.into(), self.get_column(dash));
        Some(TextSplice::insert_at(
            self.find_comment_block_start(dash),
            lines,
        ))
    }

    /// Inserts `values` as JSON after the opening bracket of `collection`. They get their own
    /// lines if a line break follows the bracket.
    fn prepend_flow_entries(
        &self,
        collection: &YamlNode,
        has_entries: bool,
        key_prefix: &str,
        values: &[Value],
    ) -> Option<TextSplice> {
        let offset = collection.range.start + 1;
        let rest = self.text.get(offset..)?;
        let whitespace = &rest[..rest.len() - rest.trim_start().len()];
        let line_prefix = whitespace
            .rsplit_once('\n')
            .map(|(_, indent)| [self.newline, indent].concat());
        let format_entry = |value: &Value| match &line_prefix {
            Some(line_prefix) => {
                let indented = format!("{value:#}").replace('\n', line_prefix);
                format!("{line_prefix}{key_prefix}{indented}")
            }
            None => format!("{whitespace}{key_prefix}{value}"),
        };
        let separator = if whitespace.is_empty() { ", " } else { "," };
        let mut text = values
            .iter()
            .map(format_entry)
            .collect::<Vec<_>>()
            .join(separator);
        if has_entries {
            text += separator;
        }
        Some(TextSplice::insert_at(offset, text))
    }

    /// Formats a mapping, or a list of flat mappings, as lines of block YAML at `column`.
    fn format_block(&self, value: &Value, column: usize) -> String {
        let indent = " ".repeat(column);
        let newline = self.newline;
        let format_item = |item| {
            let fields = self.format_block(item, column + "- ".len());
            format!("{indent}- {}", fields.trim_start())
        };
        let format_field = |(name, value): (&String, &Value)| match value {
            Value::String(string) => format!("{indent}{name}: {}{newline}", format_scalar(string)),
            _ => {
                let nested = self.format_block(value, column + self.detect_indent_width());
                format!("{indent}{name}:{newline}{nested}")
            }
        };
        match value {
            Value::Array(items) => items.iter().map(format_item).collect(),
            Value::Object(fields) => fields.iter().map(format_field).collect(),
            _ => String::new(),
        }
    }

    /// Returns the indentation of the fields of `spec` relative to the object's own fields.
    fn detect_indent_width(&self) -> usize {
        if let Some((_, spec)) = self.object.get_field("spec")
            && let Some(inner) = self.find_key_column(spec)
            && let Some(outer) = self.find_key_column(self.object)
            && inner > outer
        {
            return inner - outer;
        }
        DEFAULT_INDENT_WIDTH
    }

    /// Returns the column of the keys of `node`, if it is a block mapping.
    fn find_key_column(&self, node: &YamlNode) -> Option<usize> {
        match &node.kind {
            YamlNodeKind::Mapping(entries) if !self.is_flow(node) => {
                let (first_key, _) = entries.first()?;
                Some(self.get_column(first_key.range.start))
            }
            _ => None,
        }
    }

    fn is_flow(&self, node: &YamlNode) -> bool {
        // The range of a block sequence can start at its first item, which can be a flow mapping.
        let bracket = if matches!(node.kind, YamlNodeKind::Sequence(_)) {
            '['
        } else {
            '{'
        };
        self.text
            .get(node.range.start..)
            .is_some_and(|source| source.starts_with(bracket))
    }

    /// Returns the offset after the last non-whitespace character of `node`.
    fn find_node_end(&self, node: &YamlNode) -> usize {
        self.text
            .get(..node.range.end)
            .unwrap_or(self.text)
            .trim_end_matches([' ', '\t', '\r', '\n'])
            .len()
    }

    /// Returns the offset after the colon that follows `key`.
    fn find_colon_end(&self, key: &YamlNode) -> Option<usize> {
        Some(key.range.end + self.text.get(key.range.end..)?.find(':')? + 1)
    }

    fn find_line_start(&self, offset: usize) -> usize {
        self.text[..offset]
            .rfind('\n')
            .map_or(0, |newline| newline + 1)
    }

    fn find_next_line(&self, offset: usize) -> usize {
        self.text[offset..]
            .find('\n')
            .map_or(self.text.len(), |newline| offset + newline + 1)
    }

    fn get_column(&self, offset: usize) -> usize {
        offset - self.find_line_start(offset)
    }

    fn skip_indentation(&self, line_start: usize) -> usize {
        self.text.len()
            - self.text[line_start..]
                .trim_start_matches([' ', '\t'])
                .len()
    }

    /// Iterates over the start of the line of `offset`, and then of each line above it.
    fn iter_lines_upward(&self, offset: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self.find_line_start(offset)), |line_start| {
            Some(self.find_line_start(line_start.checked_sub(1)?))
        })
    }

    /// Returns the offset of the `-` that introduces `item` in a block sequence.
    fn find_item_dash(&self, item: &YamlNode) -> Option<usize> {
        self.iter_lines_upward(item.range.start)
            .map(|line_start| self.skip_indentation(line_start))
            .find(|offset| self.text[*offset..].starts_with('-'))
    }

    /// Returns the start of the comment lines directly above the line of `offset`, or of that line
    /// if there are none. Inserting there does not separate the line from its comments.
    fn find_comment_block_start(&self, offset: usize) -> usize {
        self.iter_lines_upward(offset)
            .skip(1)
            .take_while(|line_start| {
                self.text[self.skip_indentation(*line_start)..].starts_with('#')
            })
            .last()
            .unwrap_or(self.find_line_start(offset))
    }
}

/// Returns the offset in `source` of the `range` of its parsed `value`, or `None` unless that
/// substring is written literally. `has_escapes` says whether `source` is a quoted scalar.
fn find_source_offset(
    value: &str,
    source: &str,
    range: &Range<usize>,
    has_escapes: bool,
) -> Option<usize> {
    let substring = &value[range.clone()];
    if has_escapes && substring.contains(['\\', '\'', '"']) {
        return None;
    }
    if source.matches(substring).count() != value.matches(substring).count() {
        return None;
    }
    let occurrence = value
        .match_indices(substring)
        .position(|(offset, _)| offset == range.start)?;
    source
        .match_indices(substring)
        .nth(occurrence)
        .map(|(offset, _)| offset)
}

/// Formats a JSON string, which is also a double-quoted YAML scalar.
fn quote_string(value: &str) -> String {
    Value::from(value).to_string()
}

/// Formats `value` without quotes if it is an identifier that parses as the same string.
fn format_scalar(value: &str) -> String {
    let is_identifier = value
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if is_identifier && parse_first_document(value.as_bytes()).is_ok_and(|parsed| parsed == value) {
        value.into()
    } else {
        quote_string(value)
    }
}
