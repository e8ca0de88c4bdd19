//! The position of each value in a YAML or JSON file, for reporting a line and for editing in
//! place.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use json_patch::jsonptr::Token;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span, StrInput};

use crate::yaml;

/// A YAML node with its position in the text.
pub struct YamlNode {
    /// The line on which the node starts, from 1.
    pub line: usize,
    /// The byte range of the node. For a block scalar, it covers only the content.
    pub range: Range<usize>,
    /// The content of the node.
    pub kind: YamlNodeKind,
}

/// The content of a [`YamlNode`].
pub enum YamlNodeKind {
    /// A scalar of any type.
    Scalar {
        /// The value, with quotes and escapes resolved.
        text: String,
        /// Whether the scalar uses the `|` style, which preserves line breaks.
        is_literal_block: bool,
    },
    /// The items of a sequence.
    Sequence(Vec<Rc<YamlNode>>),
    /// The keys and values of a mapping, in file order.
    Mapping(Vec<(Rc<YamlNode>, Rc<YamlNode>)>),
    /// An alias of this anchored node.
    Alias(Rc<YamlNode>),
}

/// Returns the documents in `text`, up to the first syntax error. The caller has validated the
/// text, but it may be a JSON stream, which is not YAML.
pub fn parse_documents(text: &str) -> Vec<Rc<YamlNode>> {
    let mut builder = NodeBuilder {
        parser: yaml::create_event_parser(text),
        anchors: HashMap::new(),
    };
    let mut documents = Vec::new();
    while let Some((event, span)) = builder.read_event() {
        if matches!(event, Event::StreamEnd { .. }) {
            break;
        }
        if event.is_node() {
            let Some(document) = builder.read_node(event, span, 0) else {
                break;
            };
            documents.push(document);
        }
    }
    documents
}

/// Builds nodes from parser events. Each method returns `None` after a syntax error.
struct NodeBuilder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Rc<YamlNode>>,
}

impl<'a> NodeBuilder<'a> {
    fn read_event(&mut self) -> Option<(Event<'a>, Span)> {
        self.parser.next_event()?.ok()
    }

    /// Reads the node that starts with `event`.
    fn read_node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Option<Rc<YamlNode>> {
        if depth > yaml::MAX_DEPTH {
            return None;
        }
        let anchor = event.anchor_id();
        let mut range = span.byte_range()?;
        let kind = match event {
            Event::Scalar { value, style, .. } => YamlNodeKind::Scalar {
                text: value.into_owned(),
                is_literal_block: matches!(style, ScalarStyle::Literal { .. }),
            },
            Event::SequenceStart { .. } => {
                YamlNodeKind::Sequence(self.read_children(&mut range, depth + 1)?)
            }
            Event::MappingStart { .. } => {
                let children = self.read_children(&mut range, depth + 1)?;
                let (pairs, _) = children.as_chunks();
                YamlNodeKind::Mapping(
                    pairs
                        .iter()
                        .cloned()
                        .map(|[key, value]| (key, value))
                        .collect(),
                )
            }
            alias => YamlNodeKind::Alias(self.anchors.get(&alias.alias_id()?)?.clone()),
        };
        let node = Rc::new(YamlNode {
            line: span.start.line(),
            range,
            kind,
        });
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, node.clone());
        }
        Some(node)
    }

    /// Reads the rest of a collection, and extends `range` to its end.
    fn read_children(
        &mut self,
        range: &mut Range<usize>,
        depth: usize,
    ) -> Option<Vec<Rc<YamlNode>>> {
        let mut children = Vec::new();
        loop {
            let (event, span) = self.read_event()?;
            if !matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
                children.push(self.read_node(event, span, depth)?);
                continue;
            }
            // The end of a block collection is an empty span at the start of the next token.
            range.end = match children.last() {
                Some(last_child) if span.is_empty() => last_child.range.end,
                _ => span.end.byte_offset()?,
            };
            return Some(children);
        }
    }
}

impl YamlNode {
    /// Returns the anchored node for an alias, and otherwise this node.
    pub fn resolve_alias(&self) -> &Self {
        match &self.kind {
            YamlNodeKind::Alias(anchored) => anchored,
            _ => self,
        }
    }

    /// Returns the text of a scalar, or an empty string for any other node.
    pub fn as_str(&self) -> &str {
        match &self.resolve_alias().kind {
            YamlNodeKind::Scalar { text, .. } => text,
            _ => "",
        }
    }

    /// Returns the items of a sequence, or an empty slice for any other node.
    pub fn as_sequence(&self) -> &[Rc<Self>] {
        match &self.resolve_alias().kind {
            YamlNodeKind::Sequence(items) => items,
            _ => &[],
        }
    }

    /// Returns the key and the value of the field `name`, which may come from a merge key.
    pub fn get_field(&self, name: &str) -> Option<(&Self, &Self)> {
        self.find_field_recursively(name, &mut HashSet::new())
    }

    /// Nested merge keys can multiply the paths to a mapping, so each is `visited` only once.
    fn find_field_recursively(
        &self,
        name: &str,
        visited: &mut HashSet<*const Self>,
    ) -> Option<(&Self, &Self)> {
        let YamlNodeKind::Mapping(fields) = &self.resolve_alias().kind else {
            return None;
        };
        for (key, value) in fields.iter().rev() {
            if key.as_str() == "<<" {
                for merged in std::iter::once(value).chain(value.as_sequence()) {
                    if visited.insert(merged.resolve_alias())
                        && let Some(field) = merged.find_field_recursively(name, visited)
                    {
                        return Some(field);
                    }
                }
            } else if key.as_str() == name {
                return Some((key, value));
            }
        }
        None
    }

    /// Returns the node at the JSON `pointer`, or else its deepest existing ancestor, with the line
    /// of that node's key.
    pub fn find_nearest(&self, pointer: &str) -> (usize, &Self) {
        let mut nearest = (self.line, self);
        for segment in pointer.split('/').skip(1) {
            let (_, parent) = nearest;
            let Some(child) = parent.find_child(segment) else {
                break;
            };
            nearest = child;
        }
        nearest
    }

    /// Returns the field or the item that one segment of a JSON pointer names, with its line.
    fn find_child(&self, segment: &str) -> Option<(usize, &Self)> {
        // A segment that is not a valid token is taken literally.
        let token = Token::from_encoded(segment).unwrap_or_else(|_| Token::new(segment));
        if let Some((key, value)) = self.get_field(&token.decoded()) {
            return Some((key.line, value));
        }
        let item = self.as_sequence().get(segment.parse::<usize>().ok()?)?;
        Some((item.line, item))
    }

    /// Returns the object with `kind` and `name` in this document, which may be a list of objects.
    /// An empty `name` matches any name.
    pub fn find_object(&self, kind: &str, name: &str) -> Option<&Self> {
        let own_kind = self.get_field("kind").map(|(_, value)| value.as_str());
        if own_kind.is_some_and(|own_kind| own_kind.ends_with("List"))
            && let Some((_, items)) = self.get_field("items")
        {
            return items
                .as_sequence()
                .iter()
                .find_map(|item| item.find_object(kind, name));
        }
        // The items of a typed list have no kind.
        if own_kind.is_some_and(|own_kind| own_kind != kind) {
            return None;
        }
        let (_, name_node) = self.find_nearest("/metadata/name");
        (name.is_empty() || name_node.as_str() == name).then_some(self)
    }
}
