//! Parse and render errors.
//!
//! These messages are published in Kubernetes Events. An error therefore contains only constants
//! and names from the template source: never a value, its length, or a library's message about it.

use crate::limits::LimitExceeded;
use crate::vault_call::VaultCall;

/// A template is invalid or its render failed. The message includes the line and the column.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "line {line}, column {column}: {}{kind}",
    .function_name.map_or_default(|name| format!("{name}: "))
)]
pub struct Error {
    line: usize,
    column: usize,
    function_name: Option<&'static str>,
    kind: Box<ErrorKind>,
}

/// The cause of an error, without its position.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ErrorKind {
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    #[error("variable {0} is not defined")]
    UnknownVariable(String),
    #[error("function {name} is not available; the nearest name is {suggestion}")]
    UnknownFunction {
        name: String,
        suggestion: &'static str,
    },
    #[error("function {name} is not allowed: {reason}")]
    ForbiddenFunction { name: String, reason: &'static str },
    #[error("no template of that name is defined")]
    UnknownTemplate,
    #[error("got {actual} arguments, but takes {}", describe_arity(*.min, *.max))]
    ArgumentCount {
        actual: usize,
        min: usize,
        max: usize,
    },
    #[error("argument {position} must be {expected}, but is {actual}")]
    ArgumentType {
        position: usize,
        expected: &'static str,
        actual: &'static str,
    },
    #[error("cannot {operation} {type_name}")]
    UnsupportedOperation {
        operation: &'static str,
        type_name: &'static str,
    },
    #[error("cannot compare {left_type} with {right_type}")]
    Incomparable {
        left_type: &'static str,
        right_type: &'static str,
    },
    #[error("{type_name} has no field .{field}")]
    UnknownField {
        field: String,
        type_name: &'static str,
    },
    #[error("cannot read .{field}, since .{parent} is missing")]
    MissingParent { field: String, parent: String },
    #[error("there is no key .{0}")]
    MissingKey(String),
    /// An operand is invalid. The message is a constant, so that it cannot contain a value.
    #[error("{0}")]
    InvalidOperand(&'static str),
    #[error(transparent)]
    Limit(#[from] LimitExceeded),
    /// Unwinds the render, and becomes `RenderOutcome::NeedsResponse` instead of an error.
    #[error("Vault has not responded yet")]
    MissingResponse(VaultCall),
}

fn describe_arity(min: usize, max: usize) -> String {
    if max == usize::MAX {
        format!("at least {min}")
    } else if min == max {
        min.to_string()
    } else {
        format!("{min} to {max}")
    }
}

/// An error of the lexer or the parser.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum SyntaxError {
    #[error("a comment must end with */ and the closing delimiter")]
    UnclosedComment,
    #[error("this action is not closed")]
    UnclosedAction,
    #[error("this string is not closed")]
    UnclosedString,
    #[error("this parenthesis is not closed")]
    UnclosedParenthesis,
    #[error("this block has no end")]
    UnclosedBlock,
    #[error("this is not a number; to read a key that holds a dash, use index")]
    InvalidNumber,
    #[error("single quotes hold one character")]
    InvalidCharacterLiteral,
    #[error("this string holds an invalid escape; backticks need none")]
    InvalidEscape,
    #[error("this character cannot appear in an action")]
    UnexpectedCharacter,
    #[error("this else or end has no block to close")]
    UnexpectedElseOrEnd,
    #[error("only a function takes arguments")]
    UnexpectedArguments,
    #[error("expected the closing delimiter")]
    ExpectedRightDelimiter,
    #[error("expected a template's name, in quotes")]
    ExpectedTemplateName,
    #[error("expected a value or a function")]
    ExpectedOperand,
    #[error("break and continue belong inside a range")]
    LoopControlOutsideRange,
    #[error("a template of this name is already defined")]
    DuplicateTemplate,
    #[error("a range sets up to two variables, and any other action one")]
    TooManyVariables,
}

/// An error at a byte offset of the source, whose line and column are not computed yet.
pub(crate) struct OffsetError {
    offset: usize,
    function_name: Option<&'static str>,
    pub(crate) kind: Box<ErrorKind>,
}

impl OffsetError {
    pub(crate) fn new(offset: usize, kind: impl Into<ErrorKind>) -> Self {
        Self {
            offset,
            function_name: None,
            kind: Box::new(kind.into()),
        }
    }

    pub(crate) fn from_function_call(
        offset: usize,
        function_name: &'static str,
        kind: ErrorKind,
    ) -> Self {
        Self {
            function_name: Some(function_name),
            ..Self::new(offset, kind)
        }
    }

    /// Converts the offset to a line and a column of `source`.
    pub(crate) fn resolve_position(self, source: &str) -> Error {
        let preceding = &source[..source.floor_char_boundary(self.offset)];
        let line_prefix = preceding.rsplit('\n').next().unwrap_or_default();
        Error {
            line: preceding.split('\n').count(),
            column: line_prefix.chars().count() + 1,
            function_name: self.function_name,
            kind: self.kind,
        }
    }
}

/// Attaches a source offset to the error of a `Result`.
pub(crate) trait WithOffset<T> {
    fn with_offset(self, offset: usize) -> Result<T, OffsetError>;
}

impl<T, E: Into<ErrorKind>> WithOffset<T> for Result<T, E> {
    fn with_offset(self, offset: usize) -> Result<T, OffsetError> {
        self.map_err(|kind| OffsetError::new(offset, kind))
    }
}
