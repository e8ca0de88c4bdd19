//! Evaluates a syntax tree.

use std::collections::BTreeMap;

use crate::budget::OutputBuffer;
use crate::context::{CallArguments, RenderContext};
use crate::error::{ErrorKind, OffsetError, WithOffset};
use crate::format::print_value;
use crate::functions::{FunctionBody, TemplateFunction, find_scratch_method};
use crate::syntax_tree::{
    BranchKeyword, BranchNode, Expr, ExprKind, LoopControl, NodeKind, Pipeline, ROOT_VARIABLE_SLOT,
    SyntaxNode, SyntaxTree, VariableSlot,
};
use crate::value::{StructKind, Value};

/// Evaluates `tree`, and returns its output.
pub(crate) fn evaluate_template(
    tree: &SyntaxTree,
    context: &RenderContext,
    error_on_missing_key: bool,
) -> Result<Vec<u8>, OffsetError> {
    let mut output = OutputBuffer::new(&context.budget);
    let mut frame = CallFrame {
        tree,
        context,
        error_on_missing_key,
        variables: BTreeMap::new(),
    };
    frame.evaluate_nodes(&tree.root, &Value::Nil, &mut output)?;
    Ok(output.into_bytes())
}

/// One invocation of the root template or of a named template.
///
/// In its methods, `dot` is the value of `.`, and `piped` is the result of the previous command.
struct CallFrame<'a, 'inputs> {
    tree: &'a SyntaxTree<'a>,
    context: &'a RenderContext<'inputs>,
    error_on_missing_key: bool,
    variables: BTreeMap<VariableSlot, Value>,
}

impl CallFrame<'_, '_> {
    fn evaluate_nodes(
        &mut self,
        nodes: &[SyntaxNode],
        dot: &Value,
        output: &mut OutputBuffer,
    ) -> Result<LoopControl, OffsetError> {
        for &SyntaxNode { offset, ref kind } in nodes {
            let _depth_guard = self.context.budget.enter_level().with_offset(offset)?;
            match kind {
                NodeKind::Text(text) => output.push(text).with_offset(offset)?,
                NodeKind::Action(pipeline) => {
                    let value = self.evaluate_pipeline(pipeline, dot)?;
                    if pipeline.targets.is_empty() {
                        print_action_result(output, &value).with_offset(offset)?;
                    }
                }
                NodeKind::Branch(branch) => {
                    let control = self.evaluate_branch(offset, branch, dot, output)?;
                    if control != LoopControl::Proceed {
                        return Ok(control);
                    }
                }
                NodeKind::TemplateCall { name, argument } => {
                    let argument = match argument {
                        Some(pipeline) => self.evaluate_pipeline(pipeline, dot)?,
                        None => Value::Nil,
                    };
                    self.execute_template(offset, name, argument, output)?;
                }
                NodeKind::Break => return Ok(LoopControl::Break),
                NodeKind::Continue => return Ok(LoopControl::Continue),
            }
        }
        Ok(LoopControl::Proceed)
    }

    fn evaluate_branch(
        &mut self,
        offset: usize,
        branch: &BranchNode,
        dot: &Value,
        output: &mut OutputBuffer,
    ) -> Result<LoopControl, OffsetError> {
        let value = self.evaluate_pipeline(&branch.pipeline, dot)?;
        match branch.keyword {
            BranchKeyword::If if value.is_true() => self.evaluate_nodes(&branch.body, dot, output),
            BranchKeyword::With if value.is_true() => {
                self.evaluate_nodes(&branch.body, &value, output)
            }
            BranchKeyword::If | BranchKeyword::With => {
                self.evaluate_nodes(&branch.else_body, dot, output)
            }
            BranchKeyword::Range => {
                let members = value
                    .list_members(&self.context.budget)
                    .with_offset(offset)?;
                self.evaluate_range(branch, members, dot, output)
            }
        }
    }

    fn evaluate_range(
        &mut self,
        branch: &BranchNode,
        members: Vec<(Value, Value)>,
        dot: &Value,
        output: &mut OutputBuffer,
    ) -> Result<LoopControl, OffsetError> {
        if members.is_empty() {
            return self.evaluate_nodes(&branch.else_body, dot, output);
        }
        for (key, element) in members {
            // The last variable receives the element, and the one before it, if any, the key.
            let slots = branch.pipeline.targets.iter().copied().rev();
            self.variables.extend(slots.zip([element.clone(), key]));
            if self.evaluate_nodes(&branch.body, &element, output)? == LoopControl::Break {
                break;
            }
        }
        Ok(LoopControl::Proceed)
    }

    /// Evaluates the template `name` in a new frame, with `argument` as both `.` and `$`.
    fn execute_template(
        &self,
        offset: usize,
        name: &[u8],
        argument: Value,
        output: &mut OutputBuffer,
    ) -> Result<(), OffsetError> {
        self.context.budget.charge_scan(name).with_offset(offset)?;
        let Some(body) = self.tree.definitions.get(name) else {
            return Err(OffsetError::new(offset, ErrorKind::UnknownTemplate));
        };
        let mut frame = Self {
            variables: BTreeMap::from([(ROOT_VARIABLE_SLOT, argument.clone())]),
            ..*self
        };
        frame.evaluate_nodes(body, &argument, output)?;
        Ok(())
    }

    fn evaluate_pipeline(
        &mut self,
        pipeline: &Pipeline,
        dot: &Value,
    ) -> Result<Value, OffsetError> {
        let mut piped = None;
        for command in &pipeline.commands {
            piped = Some(self.evaluate_expression(command, dot, piped)?);
        }
        let value = piped.unwrap_or_default();
        for slot in &pipeline.targets {
            self.variables.insert(*slot, value.clone());
        }
        Ok(value)
    }

    fn evaluate_expression(
        &mut self,
        expr: &Expr,
        dot: &Value,
        piped: Option<Value>,
    ) -> Result<Value, OffsetError> {
        let _depth_guard = self.context.budget.enter_level().with_offset(expr.offset)?;
        match &expr.kind {
            ExprKind::Literal(value) => Ok(value.clone()),
            ExprKind::Dot => Ok(dot.clone()),
            ExprKind::Variable(slot) => Ok(self.variables.get(slot).cloned().unwrap_or_default()),
            ExprKind::Parenthesized(pipeline) => self.evaluate_pipeline(pipeline, dot),
            ExprKind::Call(function) => self.call_function(function, expr, dot, piped),
            ExprKind::FieldChain { receiver, names } => {
                let receiver = self.evaluate_expression(receiver, dot, None)?;
                if let Some(method) = find_scratch_method(&receiver, names) {
                    return self.call_function(method, expr, dot, piped);
                }
                if piped.is_some() || !expr.args.is_empty() {
                    return Err(OffsetError::new(
                        expr.offset,
                        ErrorKind::InvalidOperand("a field takes no arguments"),
                    ));
                }
                self.resolve_fields(receiver, names)
                    .with_offset(expr.offset)
            }
        }
    }

    fn resolve_fields(&self, receiver: Value, names: &[&str]) -> Result<Value, ErrorKind> {
        // Go allows a chain to start from nil, but not to continue after a missing key.
        if receiver.is_nil() && !self.error_on_missing_key {
            return Ok(receiver);
        }
        let mut value = receiver;
        let mut parent_name: Option<&str> = None;
        for &name in names {
            self.context.budget.charge_steps(1)?;
            self.context.budget.charge_scan(name.as_bytes())?;
            if value.is_nil()
                && let Some(parent_name) = parent_name
            {
                return Err(ErrorKind::MissingParent {
                    field: name.into(),
                    parent: parent_name.into(),
                });
            }
            value = self.resolve_field(&value, name)?;
            parent_name = Some(name);
        }
        Ok(value)
    }

    fn resolve_field(&self, receiver: &Value, name: &str) -> Result<Value, ErrorKind> {
        let field = match receiver {
            Value::Map(map) if self.error_on_missing_key => {
                return map
                    .get(name.as_bytes())
                    .ok_or_else(|| ErrorKind::MissingKey(name.into()));
            }
            Value::Map(map) => return Ok(map.get_or_zero(name.as_bytes())),
            // consul-template also exposes the fields of a certificate as `.Data.Cert` and so on.
            Value::Struct(value) if value.kind == StructKind::Certificate && name == "Data" => {
                Some(receiver)
            }
            Value::Struct(value) => value.get_field(name),
            _ => None,
        };
        field.cloned().ok_or_else(|| ErrorKind::UnknownField {
            field: name.into(),
            type_name: receiver.type_name(),
        })
    }

    fn call_function(
        &mut self,
        function: &TemplateFunction,
        call: &Expr,
        dot: &Value,
        piped: Option<Value>,
    ) -> Result<Value, OffsetError> {
        let mut values = Vec::with_capacity(call.args.len() + 1);
        for argument in &call.args {
            let value = self.evaluate_expression(argument, dot, None)?;
            if let FunctionBody::ShortCircuit { stop_at } = function.body
                && value.is_true() == stop_at
            {
                return Ok(value);
            }
            values.push(value);
        }
        values.extend(piped);

        let locate_error = |kind| OffsetError::from_function_call(call.offset, function.name, kind);
        function.check_arity(values.len()).map_err(locate_error)?;
        let args = CallArguments::new(&values, self.context);
        match function.body {
            FunctionBody::Native(implementation) => implementation(&args).map_err(locate_error),
            FunctionBody::ShortCircuit { .. } => Ok(values.pop().unwrap_or_default()),
            FunctionBody::ExecuteTemplate => {
                let name = args.get_bytes(0).map_err(locate_error)?;
                let argument = values.get(1).cloned().unwrap_or_default();
                let mut output = OutputBuffer::new(args.budget);
                self.execute_template(call.offset, name, argument, &mut output)?;
                args.budget
                    .new_string(output.into_bytes())
                    .map_err(locate_error)
            }
        }
    }
}

fn print_action_result(output: &mut OutputBuffer, value: &Value) -> Result<(), ErrorKind> {
    match value {
        Value::Nil => output.push("<no value>"),
        _ => print_value(output, value),
    }
}
