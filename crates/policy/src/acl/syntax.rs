//! The grammar of a policy: HCL 1, or JSON.
//!
//! The HCL crates parse version 2, which rejects much that Vault stores: commas after fields,
//! quoted names, and several fields or blocks on one line. Vault's JSON allows repeated keys, so
//! one grammar serves both formats.

use winnow::ascii::{line_ending, multispace1, take_escaped, till_line_ending};
use winnow::combinator::{alt, delimited, fail, opt, preceded, repeat, repeat_till, terminated};
use winnow::token::{any, none_of, one_of, take_until, take_while};
use winnow::{Parser, Result};

const MAX_DEPTH: usize = 16;

/// A value in a policy document.
pub(super) enum SyntaxNode {
    /// A string, identifier, number or boolean.
    Scalar(String),
    List(Vec<SyntaxNode>),
    Object(Vec<(String, SyntaxNode)>),
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the text that begins on line {line} is not valid HCL or JSON")]
pub(super) struct SyntaxError {
    line: usize,
}

impl SyntaxNode {
    /// Iterates over the fields of an object, or of every object in a list.
    pub(super) fn iter_fields(&self) -> Box<dyn Iterator<Item = (&str, &SyntaxNode)> + '_> {
        match self {
            Self::Scalar(_) => Box::new(std::iter::empty()),
            Self::List(items) => Box::new(items.iter().flat_map(Self::iter_fields)),
            Self::Object(fields) => {
                Box::new(fields.iter().map(|(key, value)| (key.as_str(), value)))
            }
        }
    }

    /// Returns the scalar itself, or every scalar in a list.
    pub(super) fn collect_scalars(&self) -> Vec<&str> {
        match self {
            Self::Scalar(text) => vec![text],
            Self::List(items) => items.iter().flat_map(Self::collect_scalars).collect(),
            Self::Object(_) => Vec::new(),
        }
    }
}

pub(super) fn parse_document(text: &str) -> Result<SyntaxNode, SyntaxError> {
    let body = alt((
        |input: &mut &str| parse_object(input, 0),
        |input: &mut &str| parse_fields(input, 0),
    ));
    delimited(skip_trivia, body, skip_trivia)
        .parse(text)
        .map_err(|error| {
            let newline_count = text
                .bytes()
                .take(error.offset())
                .filter(|byte| *byte == b'\n')
                .count();
            SyntaxError {
                line: newline_count + 1,
            }
        })
}

/// Skips whitespace and comments.
fn skip_trivia(input: &mut &str) -> Result<()> {
    let line_comment = (
        alt(("#", "//")),
        take_while(0.., |character| character != '\n'),
    )
        .void();
    let block_comment = ("/*", take_until(0.., "*/"), "*/").void();
    repeat(0.., alt((multispace1.void(), line_comment, block_comment))).parse_next(input)
}

/// Skips the optional comma after a field or list item.
fn skip_separator(input: &mut &str) -> Result<()> {
    (skip_trivia, opt(','), skip_trivia)
        .void()
        .parse_next(input)
}

fn parse_scalar(input: &mut &str) -> Result<String> {
    let quoted = ('"', take_escaped(none_of(['"', '\\']), '\\', any), '"').take();
    let unquoted = take_while(1.., |character: char| {
        character.is_alphanumeric() || "_-+.".contains(character)
    });
    alt((
        quoted.try_map(serde_json::from_str::<String>),
        unquoted.map(str::to_owned),
    ))
    .parse_next(input)
}

fn parse_heredoc(input: &mut &str) -> Result<String> {
    let delimiter = delimited(("<<", opt('-')), parse_scalar, line_ending).parse_next(input)?;
    let last_line = till_line_ending.verify(|line: &str| line.trim() == delimiter);
    repeat_till(0.., (till_line_ending, line_ending).take(), last_line)
        .map(|(text, _)| text)
        .parse_next(input)
}

fn parse_value(input: &mut &str, depth: usize) -> Result<SyntaxNode> {
    if depth > MAX_DEPTH {
        return fail.parse_next(input);
    }
    let scalar = alt((parse_scalar, parse_heredoc)).map(SyntaxNode::Scalar);
    let item = terminated(
        |input: &mut &str| parse_value(input, depth + 1),
        skip_separator,
    );
    let list = delimited(('[', skip_trivia), repeat(0.., item), ']').map(SyntaxNode::List);
    let object = |input: &mut &str| parse_object(input, depth);
    alt((scalar, list, object)).parse_next(input)
}

fn parse_object(input: &mut &str, depth: usize) -> Result<SyntaxNode> {
    delimited(
        ('{', skip_trivia),
        |input: &mut &str| parse_fields(input, depth + 1),
        '}',
    )
    .parse_next(input)
}

fn parse_fields(input: &mut &str, depth: usize) -> Result<SyntaxNode> {
    let field = terminated(|input: &mut &str| parse_field(input, depth), skip_separator);
    repeat(0.., field).map(SyntaxNode::Object).parse_next(input)
}

/// Parses an assignment or a block. `a "b" { … }` is equivalent to `a = { b = { … } }`.
fn parse_field(input: &mut &str, depth: usize) -> Result<(String, SyntaxNode)> {
    if depth > MAX_DEPTH {
        return fail.parse_next(input);
    }
    let key = terminated(parse_scalar, skip_trivia);
    let assignment = preceded((one_of(['=', ':']), skip_trivia), |input: &mut &str| {
        parse_value(input, depth)
    });
    let block = |input: &mut &str| parse_object(input, depth);
    let labelled_block = (|input: &mut &str| parse_field(input, depth + 1))
        .map(|field| SyntaxNode::Object(vec![field]));
    (key, alt((assignment, block, labelled_block))).parse_next(input)
}
