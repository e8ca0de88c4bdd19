//! A recursive descent parser from tokens to a syntax tree.
//!
//! The parser of the `gotmpl` crate is unsuitable: it accepts a missing or an extra `end`, and
//! recurses without a limit on `else if`.

use std::collections::BTreeMap;

use crate::error::{ErrorKind, OffsetError, SyntaxError, WithOffset};
use crate::functions::{TemplateFunction, find_function};
use crate::lexer::{Token, tokenize};
use crate::limits::{LimitExceeded, MAX_DEPTH, MAX_SOURCE_BYTES, MAX_VARIABLES};
use crate::options::TemplateOptions;
use crate::syntax_tree::{
    BranchKeyword, BranchNode, Expr, ExprKind, NodeKind, Pipeline, SyntaxNode, SyntaxTree,
    VariableSlot,
};
use crate::value::{GoString, Value};

/// Returns the function with a given name.
type FunctionResolver = fn(&str) -> Result<&'static TemplateFunction, ErrorKind>;

/// Parses `source` with the functions of the Vault Agent.
pub(crate) fn parse_template<'src>(
    source: &'src str,
    options: &TemplateOptions,
) -> Result<SyntaxTree<'src>, OffsetError> {
    parse_with_resolver(source, options, find_function)
}

/// Parses `source` with the functions that `resolve_function` provides.
pub(crate) fn parse_with_resolver<'src>(
    source: &'src str,
    options: &TemplateOptions,
    resolve_function: FunctionResolver,
) -> Result<SyntaxTree<'src>, OffsetError> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(OffsetError::new(MAX_SOURCE_BYTES, LimitExceeded::Source));
    }
    let mut parser = Parser {
        tokens: tokenize(source, options)?,
        position: 0,
        resolve_function,
        variables: vec!["$"],
        depth: 0,
        is_in_range: false,
        definitions: BTreeMap::new(),
    };
    let root = parser.parse_nodes()?;
    match parser.peek_token(0) {
        Token::EndOfInput => Ok(SyntaxTree {
            root,
            definitions: parser.definitions,
        }),
        _ => Err(parser.create_error(SyntaxError::UnexpectedElseOrEnd)),
    }
}

struct Parser<'src> {
    tokens: Vec<(usize, Token<'src>)>,
    /// The index of the next token.
    position: usize,
    resolve_function: FunctionResolver,
    /// The names of the variables in scope, indexed by [`VariableSlot`].
    variables: Vec<&'src str>,
    depth: usize,
    /// Whether `break` and `continue` are valid.
    is_in_range: bool,
    definitions: BTreeMap<GoString, Vec<SyntaxNode<'src>>>,
}

/// The `$a, $b :=` or `$a =` at the start of a pipeline.
#[derive(Default)]
struct PipelineTargets<'src> {
    names: Vec<&'src str>,
    is_declaration: bool,
}

impl<'src> Parser<'src> {
    fn peek_token(&self, lookahead: usize) -> Token<'src> {
        self.tokens
            .get(self.position + lookahead)
            .map_or(Token::EndOfInput, |(_, token)| token.clone())
    }

    fn next_token(&mut self) -> Token<'src> {
        let token = self.peek_token(0);
        self.position += 1;
        token
    }

    /// Returns the source offset of the next token, or of the last one at the end of the input.
    fn offset(&self) -> usize {
        self.tokens
            .get(self.position)
            .or(self.tokens.last())
            .map_or(0, |(offset, _)| *offset)
    }

    /// Consumes the next token if it is the word or symbol `expected`.
    fn consume_token(&mut self, expected: &str) -> bool {
        match self.peek_token(0) {
            Token::Word(text) | Token::Symbol(text) if text == expected => {
                self.position += 1;
                true
            }
            _ => false,
        }
    }

    fn consume_branch_keyword(&mut self) -> Option<BranchKeyword> {
        let keyword = match self.peek_token(0) {
            Token::Word("if") => BranchKeyword::If,
            Token::Word("with") => BranchKeyword::With,
            Token::Word("range") => BranchKeyword::Range,
            _ => return None,
        };
        self.position += 1;
        Some(keyword)
    }

    /// Creates an error at the next token.
    fn create_error(&self, kind: impl Into<ErrorKind>) -> OffsetError {
        OffsetError::new(self.offset(), kind)
    }

    fn expect_right_delimiter(&mut self) -> Result<(), OffsetError> {
        if !matches!(self.peek_token(0), Token::RightDelimiter) {
            return Err(self.create_error(SyntaxError::ExpectedRightDelimiter));
        }
        self.position += 1;
        Ok(())
    }

    /// Consumes the `end` of the block that starts at `block_offset`.
    fn expect_end(&mut self, block_offset: usize) -> Result<(), OffsetError> {
        if !self.consume_token("end") {
            return Err(OffsetError::new(block_offset, SyntaxError::UnclosedBlock));
        }
        self.expect_right_delimiter()
    }

    /// Runs `parse` one level deeper. Every recursive call goes through here, to enforce the limit.
    fn parse_nested<T>(
        &mut self,
        parse: impl FnOnce(&mut Self) -> Result<T, OffsetError>,
    ) -> Result<T, OffsetError> {
        if self.depth == MAX_DEPTH {
            return Err(self.create_error(LimitExceeded::Depth));
        }
        self.depth += 1;
        let result = parse(self);
        self.depth -= 1;
        result
    }

    /// Parses nodes until the next token is `else`, `end` or the end of the input.
    fn parse_nodes(&mut self) -> Result<Vec<SyntaxNode<'src>>, OffsetError> {
        let outer_variable_count = self.variables.len();
        let mut nodes = Vec::new();
        loop {
            let offset = self.offset();
            match self.next_token() {
                Token::Text("") => {}
                Token::Text(text) => nodes.push(SyntaxNode {
                    offset,
                    kind: NodeKind::Text(text),
                }),
                Token::LeftDelimiter
                    if !matches!(self.peek_token(0), Token::Word("else" | "end")) =>
                {
                    if let Some(kind) = self.parse_action(offset)? {
                        nodes.push(SyntaxNode { offset, kind });
                    }
                }
                _ => break,
            }
        }
        self.variables.truncate(outer_variable_count);
        Ok(nodes)
    }

    /// Parses the action at `offset`. Returns `None` for a `define`, which produces no node.
    fn parse_action(&mut self, offset: usize) -> Result<Option<NodeKind<'src>>, OffsetError> {
        if let Some(keyword) = self.consume_branch_keyword() {
            return self
                .parse_nested(|parser| parser.parse_branch(offset, keyword))
                .map(Some);
        }
        if self.consume_token("define") {
            let name = self.parse_template_name()?;
            self.expect_right_delimiter()?;
            self.parse_nested(|parser| parser.parse_definition(offset, name))?;
            return Ok(None);
        }
        if self.consume_token("block") {
            let name = self.parse_template_name()?;
            let argument = self.parse_template_argument()?;
            self.expect_right_delimiter()?;
            self.parse_nested(|parser| parser.parse_definition(offset, name.clone()))?;
            return Ok(Some(NodeKind::TemplateCall { name, argument }));
        }
        let kind = self.parse_simple_action()?;
        self.expect_right_delimiter()?;
        Ok(Some(kind))
    }

    /// Parses an action that has no body.
    fn parse_simple_action(&mut self) -> Result<NodeKind<'src>, OffsetError> {
        if !self.is_in_range && matches!(self.peek_token(0), Token::Word("break" | "continue")) {
            return Err(self.create_error(SyntaxError::LoopControlOutsideRange));
        }
        if self.consume_token("break") {
            Ok(NodeKind::Break)
        } else if self.consume_token("continue") {
            Ok(NodeKind::Continue)
        } else if self.consume_token("template") {
            let name = self.parse_template_name()?;
            let argument = self.parse_template_argument()?;
            Ok(NodeKind::TemplateCall { name, argument })
        } else {
            Ok(NodeKind::Action(self.parse_pipeline(1)?))
        }
    }

    /// Parses the block at `offset`, from after its `keyword` through its `end`.
    fn parse_branch(
        &mut self,
        offset: usize,
        keyword: BranchKeyword,
    ) -> Result<NodeKind<'src>, OffsetError> {
        let outer_variable_count = self.variables.len();
        let is_range = keyword == BranchKeyword::Range;
        let pipeline = self.parse_pipeline(if is_range { 2 } else { 1 })?;
        self.expect_right_delimiter()?;

        let was_in_range = self.is_in_range;
        self.is_in_range |= is_range;
        let body = self.parse_nodes()?;
        self.is_in_range = was_in_range;

        let else_body = self.parse_else_and_end(offset)?;
        self.variables.truncate(outer_variable_count);
        Ok(NodeKind::Branch(Box::new(BranchNode {
            keyword,
            pipeline,
            body,
            else_body,
        })))
    }

    /// Parses the optional `else` part and the `end` of the block at `block_offset`.
    fn parse_else_and_end(
        &mut self,
        block_offset: usize,
    ) -> Result<Vec<SyntaxNode<'src>>, OffsetError> {
        let mut else_body = Vec::new();
        if self.consume_token("else") {
            if let Some(keyword) = self.consume_branch_keyword() {
                // An `else if` shares its `end` with the enclosing block.
                let offset = self.offset();
                let kind =
                    self.parse_nested(|parser| parser.parse_branch(block_offset, keyword))?;
                return Ok(vec![SyntaxNode { offset, kind }]);
            }
            self.expect_right_delimiter()?;
            else_body = self.parse_nodes()?;
        }
        self.expect_end(block_offset)?;
        Ok(else_body)
    }

    fn parse_template_name(&mut self) -> Result<GoString, OffsetError> {
        let offset = self.offset();
        match self.next_token() {
            Token::Literal(Value::String(name)) => Ok(name),
            _ => Err(OffsetError::new(offset, SyntaxError::ExpectedTemplateName)),
        }
    }

    fn parse_template_argument(&mut self) -> Result<Option<Pipeline<'src>>, OffsetError> {
        match self.peek_token(0) {
            Token::RightDelimiter => Ok(None),
            _ => self.parse_pipeline(1).map(Some),
        }
    }

    /// Parses the body of the `define` or `block` at `offset`, which has its own variable scope.
    fn parse_definition(&mut self, offset: usize, name: GoString) -> Result<(), OffsetError> {
        let outer_variables = std::mem::replace(&mut self.variables, vec!["$"]);
        let was_in_range = std::mem::replace(&mut self.is_in_range, false);
        let body = self.parse_nodes()?;
        self.expect_end(offset)?;
        self.variables = outer_variables;
        self.is_in_range = was_in_range;

        match self.definitions.insert(name, body) {
            Some(previous) if !previous.is_empty() => {
                Err(OffsetError::new(offset, SyntaxError::DuplicateTemplate))
            }
            _ => Ok(()),
        }
    }

    fn parse_pipeline(&mut self, max_targets: usize) -> Result<Pipeline<'src>, OffsetError> {
        let offset = self.offset();
        let PipelineTargets {
            names,
            is_declaration,
        } = self.parse_targets(max_targets)?;
        let mut commands = vec![self.parse_command(0)?];
        while self.consume_token("|") {
            commands.push(self.parse_command(1)?);
        }
        // The variables are declared after the commands, so that `$x := $x` reads the outer `$x`.
        if is_declaration {
            self.variables.extend(&names);
        }
        if self.variables.len() > MAX_VARIABLES {
            return Err(OffsetError::new(offset, LimitExceeded::Variables));
        }
        let targets: Result<_, _> = names
            .iter()
            .map(|name| self.resolve_variable(name))
            .collect();
        Ok(Pipeline {
            targets: targets.with_offset(offset)?,
            commands,
        })
    }

    fn parse_targets(&mut self, max_targets: usize) -> Result<PipelineTargets<'src>, OffsetError> {
        let mut targets = PipelineTargets::default();
        while let Token::Variable(name) = self.peek_token(0)
            && let Token::Symbol(symbol @ ("," | ":=" | "=")) = self.peek_token(1)
        {
            targets.names.push(name);
            let is_last = symbol != ",";
            if !is_last && targets.names.len() >= max_targets {
                return Err(self.create_error(SyntaxError::TooManyVariables));
            }
            self.position += 2;
            if is_last {
                targets.is_declaration = symbol == ":=";
                break;
            }
        }
        Ok(targets)
    }

    fn resolve_variable(&self, name: &str) -> Result<VariableSlot, ErrorKind> {
        self.variables
            .iter()
            .rposition(|variable| *variable == name)
            .ok_or_else(|| ErrorKind::UnknownVariable(name.into()))
    }

    /// Parses a command that receives `piped_argument_count` more arguments from its pipeline.
    fn parse_command(&mut self, piped_argument_count: usize) -> Result<Expr<'src>, OffsetError> {
        let mut command = self.parse_operand()?;
        while !matches!(
            self.peek_token(0),
            Token::RightDelimiter | Token::Symbol("|" | ")")
        ) {
            let argument = self.parse_operand()?;
            check_argument_count(&argument, 0)?;
            command.args.push(argument);
        }
        check_argument_count(&command, command.args.len() + piped_argument_count)?;
        Ok(command)
    }

    /// Parses a term and the fields that follow it.
    fn parse_operand(&mut self) -> Result<Expr<'src>, OffsetError> {
        let offset = self.offset();
        let term = Expr {
            offset,
            kind: self.parse_term()?,
            args: Vec::new(),
        };
        let mut names = Vec::new();
        while let Token::Field(name) = self.peek_token(0) {
            self.position += 1;
            names.push(name);
        }
        if names.is_empty() {
            return Ok(term);
        }
        check_argument_count(&term, 0)?;
        Ok(Expr {
            offset,
            kind: ExprKind::FieldChain {
                receiver: Box::new(term),
                names,
            },
            args: Vec::new(),
        })
    }

    fn parse_term(&mut self) -> Result<ExprKind<'src>, OffsetError> {
        let offset = self.offset();
        match self.next_token() {
            Token::Literal(value) => Ok(ExprKind::Literal(value)),
            Token::Dot => Ok(ExprKind::Dot),
            Token::Variable(name) => self
                .resolve_variable(name)
                .map(ExprKind::Variable)
                .with_offset(offset),
            Token::Word(name) => (self.resolve_function)(name)
                .map(ExprKind::Call)
                .with_offset(offset),
            Token::Symbol("(") => {
                let pipeline = self.parse_nested(|parser| parser.parse_pipeline(1))?;
                if !self.consume_token(")") {
                    return Err(OffsetError::new(offset, SyntaxError::UnclosedParenthesis));
                }
                Ok(ExprKind::Parenthesized(pipeline))
            }
            _ => Err(OffsetError::new(offset, SyntaxError::ExpectedOperand)),
        }
    }
}

fn check_argument_count(expr: &Expr, count: usize) -> Result<(), OffsetError> {
    match expr.kind {
        ExprKind::Call(function) => function
            .check_arity(count)
            .map_err(|kind| OffsetError::from_function_call(expr.offset, function.name, kind)),
        // Whether a field is a method depends on its receiver, which is known only at evaluation.
        ExprKind::FieldChain { .. } => Ok(()),
        _ if count == 0 => Ok(()),
        _ => Err(OffsetError::new(
            expr.offset,
            SyntaxError::UnexpectedArguments,
        )),
    }
}
