//! The parsed form of a template, with functions and variables resolved.

use std::collections::BTreeMap;

use crate::functions::TemplateFunction;
use crate::value::{GoString, Value};

/// A parsed template. It borrows text and field names from the source.
pub(crate) struct SyntaxTree<'src> {
    pub(crate) root: Vec<SyntaxNode<'src>>,
    /// The bodies of `define` and `block`, by name.
    pub(crate) definitions: BTreeMap<GoString, Vec<SyntaxNode<'src>>>,
}

/// Literal text or an action.
pub(crate) struct SyntaxNode<'src> {
    /// The byte offset in the source.
    pub(crate) offset: usize,
    pub(crate) kind: NodeKind<'src>,
}

pub(crate) enum NodeKind<'src> {
    Text(&'src str),
    /// Prints the value of the pipeline, unless the pipeline assigns it to a variable.
    Action(Pipeline<'src>),
    Branch(Box<BranchNode<'src>>),
    /// `template "name" argument`, or the call that a `block` implies.
    TemplateCall {
        name: GoString,
        argument: Option<Pipeline<'src>>,
    },
    Break,
    Continue,
}

/// An `if`, `with` or `range` block.
pub(crate) struct BranchNode<'src> {
    pub(crate) keyword: BranchKeyword,
    pub(crate) pipeline: Pipeline<'src>,
    pub(crate) body: Vec<SyntaxNode<'src>>,
    pub(crate) else_body: Vec<SyntaxNode<'src>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BranchKeyword {
    If,
    With,
    Range,
}

/// How the execution of a list of nodes ended.
#[derive(PartialEq)]
pub(crate) enum LoopControl {
    /// All nodes were executed.
    Proceed,
    Break,
    Continue,
}

/// The index of a variable in the stack of the variables in scope.
pub(crate) type VariableSlot = usize;

/// The slot of `$`, the argument of the current template.
pub(crate) const ROOT_VARIABLE_SLOT: VariableSlot = 0;

/// Commands separated by `|`, optionally preceded by a declaration or an assignment.
pub(crate) struct Pipeline<'src> {
    /// The variables that receive the result. Only `range` can have two.
    pub(crate) targets: Vec<VariableSlot>,
    pub(crate) commands: Vec<Expr<'src>>,
}

/// An operand, or a command with its arguments.
pub(crate) struct Expr<'src> {
    /// The byte offset in the source.
    pub(crate) offset: usize,
    pub(crate) kind: ExprKind<'src>,
    /// Empty, except for a function call or a method call.
    pub(crate) args: Vec<Expr<'src>>,
}

pub(crate) enum ExprKind<'src> {
    Literal(Value),
    Dot,
    Variable(VariableSlot),
    Call(&'static TemplateFunction),
    Parenthesized(Pipeline<'src>),
    /// `receiver.a.b`. A single name may also be a method.
    FieldChain {
        receiver: Box<Expr<'src>>,
        names: Vec<&'src str>,
    },
}
