//! Parses YAML and JSON to values, as the Go libraries of Kubernetes do.
//!
//! The values are built from parser events, because serde-saphyr interprets plain scalars and keys
//! differently from Go, and its errors quote the text.

mod scalar;

use std::collections::HashMap;

use keymount_common::text::decode_text;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, StrInput};

use crate::error::{Error, FileError, YamlError};

pub(crate) const MAX_DEPTH: usize = 100;
/// The approximate memory that the values of one file, or of one render, may use.
pub(crate) const MAX_PARSED_BYTES: usize = 192 << 20;
/// The approximate memory that copies for anchors and aliases may add to one file.
const MAX_COPIED_BYTES: usize = 16 << 20;
const ESTIMATED_VALUE_BYTES: usize = 32;
const ESTIMATED_MAPPING_BYTES: usize = 640;

/// One document of a YAML or JSON file.
pub(crate) struct YamlDocument {
    /// The line on which the document starts, from 1.
    pub(crate) line: usize,
    pub(crate) value: Value,
}

/// Returns the first document of a file such as `Chart.yaml`, or null if it has none.
pub fn parse_first_document(bytes: &[u8]) -> Result<Value, Error> {
    parse_config("", bytes)
}

/// Like [`parse_first_document`], with errors that name `file`.
pub(crate) fn parse_config(file: &str, bytes: &[u8]) -> Result<Value, Error> {
    let first_document = parse_documents(file, bytes)?.into_iter().next();
    Ok(first_document.map_or_default(|document| document.value))
}

/// Returns the documents in `bytes` that are not empty. Errors name `file`.
pub(crate) fn parse_documents(file: &str, bytes: &[u8]) -> Result<Vec<YamlDocument>, Error> {
    let text = match decode_text(bytes) {
        Ok(text) if !text.contains('\0') => text,
        _ => return Err(Error::in_file(file, FileError::NotText)),
    };
    match parse_json_stream(&text) {
        Some(documents) => Ok(documents),
        None => ValueBuilder::new(file, &text).read_documents(),
    }
}

/// Returns a parser that skips comments.
pub(crate) fn create_event_parser(text: &str) -> Parser<'_, StrInput<'_>> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    Parser::new_from_str_with_options(text, options)
}

/// Estimates the memory that `value` uses. Returns `usize::MAX` if the value, placed at `depth`,
/// is nested deeper than [`MAX_DEPTH`].
pub(crate) fn estimate_size(value: &Value, depth: usize) -> usize {
    if depth > MAX_DEPTH {
        return usize::MAX;
    }
    match value {
        Value::String(text) => ESTIMATED_VALUE_BYTES + text.len(),
        Value::Array(items) => {
            let item_sizes = items.iter().map(|item| estimate_size(item, depth + 1));
            item_sizes.fold(ESTIMATED_VALUE_BYTES, usize::saturating_add)
        }
        Value::Object(fields) => {
            let field_sizes = fields
                .iter()
                .map(|(key, value)| estimate_size(value, depth + 1).saturating_add(key.len()));
            field_sizes.fold(ESTIMATED_MAPPING_BYTES, usize::saturating_add)
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => ESTIMATED_VALUE_BYTES,
    }
}

/// Parses concatenated JSON objects, which are not valid YAML. Returns `None` for any other text.
fn parse_json_stream(text: &str) -> Option<Vec<YamlDocument>> {
    if !text.trim_start().starts_with('{') || estimate_json_size(text) > MAX_PARSED_BYTES {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter();
    let mut documents = Vec::new();
    let mut line = 1;
    let mut previous_start = 0;
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[previous_start..start].matches('\n').count();
        previous_start = start;
        let Some(result) = stream.next() else {
            return Some(documents);
        };
        documents.push(YamlDocument {
            line,
            value: scalar::normalize_numbers(result.ok()?),
        });
    }
}

fn estimate_json_size(text: &str) -> usize {
    let mapping_count = text.matches('{').count();
    let value_count = text.matches([',', '[']).count();
    mapping_count * ESTIMATED_MAPPING_BYTES + value_count * ESTIMATED_VALUE_BYTES
}

/// Builds values from parser events, within the limits on depth and memory.
struct ValueBuilder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    file: &'a str,
    /// The line of the last event.
    line: usize,
    anchors: HashMap<usize, Value>,
    parsed_bytes: usize,
    copied_bytes: usize,
}

impl<'a> ValueBuilder<'a> {
    fn new(file: &'a str, text: &'a str) -> Self {
        Self {
            parser: create_event_parser(text),
            file,
            line: 0,
            anchors: HashMap::new(),
            parsed_bytes: 0,
            copied_bytes: 0,
        }
    }

    fn read_documents(&mut self) -> Result<Vec<YamlDocument>, Error> {
        let mut documents = Vec::new();
        loop {
            let event = self.read_event()?;
            if matches!(event, Event::StreamEnd { .. }) {
                return Ok(documents);
            }
            if event.is_node() {
                let line = self.line;
                let value = self.read_node(event, 0)?;
                if !value.is_null() {
                    documents.push(YamlDocument { line, value });
                }
            }
        }
    }

    fn read_event(&mut self) -> Result<Event<'a>, Error> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                Err(self.build_error(match error.kind() {
                    // The parser's message would quote the character.
                    ErrorKind::UnexpectedCharacter { .. } => YamlError::UnexpectedCharacter,
                    kind => YamlError::Syntax(kind.to_string()),
                }))
            }
            None => Err(self.build_error(YamlError::UnexpectedEnd)),
        }
    }

    /// Reads the node that starts with `event`.
    fn read_node(&mut self, event: Event<'a>, depth: usize) -> Result<Value, Error> {
        if depth > MAX_DEPTH {
            return Err(self.build_error(YamlError::TooDeep(MAX_DEPTH)));
        }
        self.parsed_bytes += match event {
            Event::MappingStart { .. } => ESTIMATED_MAPPING_BYTES,
            _ => ESTIMATED_VALUE_BYTES,
        };
        if self.parsed_bytes > MAX_PARSED_BYTES {
            return Err(Error::in_file(self.file, FileError::TooManyValues));
        }

        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar {
                value, style, tag, ..
            } => scalar::parse_scalar(&value, style, tag.as_deref())
                .map_err(|reason| self.build_error(reason))?,
            Event::SequenceStart { .. } => Value::Array(self.read_sequence(depth + 1)?),
            Event::MappingStart { .. } => Value::Object(self.read_mapping(depth + 1)?),
            alias => self.resolve_alias(&alias, depth)?,
        };
        if let Some(anchor) = anchor {
            self.account_for_copy(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn read_sequence(&mut self, depth: usize) -> Result<Vec<Value>, Error> {
        let mut items = Vec::new();
        loop {
            match self.read_event()? {
                Event::SequenceEnd { .. } => return Ok(items),
                event => items.push(self.read_node(event, depth)?),
            }
        }
    }

    /// As in Go, a later entry takes precedence, whether it is a repeated key or a merge key.
    fn read_mapping(&mut self, depth: usize) -> Result<Map<String, Value>, Error> {
        let mut fields = Map::new();
        loop {
            let key_event = self.read_event()?;
            if matches!(key_event, Event::MappingEnd { .. }) {
                return Ok(fields);
            }
            if matches!(key_event.scalar(), Some(("<<", ScalarStyle::Plain { .. }))) {
                self.read_merge(&mut fields, depth)?;
                continue;
            }
            let key = match self.read_node(key_event, depth)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => return Err(self.build_error(YamlError::InvalidKey)),
            };
            let value_event = self.read_event()?;
            fields.insert(key, self.read_node(value_event, depth)?);
        }
    }

    /// Reads the value of a `<<` key into `fields`. In a sequence, an earlier mapping takes
    /// precedence.
    fn read_merge(&mut self, fields: &mut Map<String, Value>, depth: usize) -> Result<(), Error> {
        let event = self.read_event()?;
        let mappings = match self.read_node(event, depth)? {
            Value::Array(mappings) => mappings,
            mapping => vec![mapping],
        };
        for mapping in mappings.into_iter().rev() {
            let Value::Object(merged_fields) = mapping else {
                return Err(self.build_error(YamlError::InvalidMerge));
            };
            fields.extend(merged_fields);
        }
        Ok(())
    }

    fn resolve_alias(&mut self, alias: &Event, depth: usize) -> Result<Value, Error> {
        // An anchor is registered when its node ends, so it is missing only inside that node.
        let Some(value) = alias
            .alias_id()
            .and_then(|id| self.anchors.get(&id))
            .cloned()
        else {
            return Err(self.build_error(YamlError::RecursiveAnchor));
        };
        self.account_for_copy(&value, depth)?;
        Ok(value)
    }

    fn account_for_copy(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.copied_bytes = self
            .copied_bytes
            .saturating_add(estimate_size(value, depth));
        if self.copied_bytes > MAX_COPIED_BYTES {
            return Err(self.build_error(YamlError::AliasExpansionLimit));
        }
        Ok(())
    }

    fn build_error(&self, reason: YamlError) -> Error {
        Error::at_line(self.file, self.line, FileError::InvalidYaml(reason))
    }
}
