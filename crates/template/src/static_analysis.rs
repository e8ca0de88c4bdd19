//! Finds the Vault calls that a template can make, by abstract interpretation.
//!
//! Whatever depends only on the source and the pod is evaluated as in a render. If a condition
//! depends on a Vault response, both branches are analyzed, and each variable on which they differ
//! is unknown afterwards.

mod abstract_value;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use self::abstract_value::{AbstractValue, MAX_NAME_BYTES};
use crate::context::{CallArguments, RenderContext};
use crate::functions::{FunctionBody, NativeFunction, TemplateFunction, find_scratch_method};
use crate::limits::{LimitExceeded, MAX_VAULT_CALLS};
use crate::syntax_tree::{
    BranchKeyword, BranchNode, Expr, ExprKind, LoopControl, NodeKind, Pipeline, ROOT_VARIABLE_SLOT,
    SyntaxNode, SyntaxTree, VariableSlot,
};
use crate::value::Value;
use crate::vault_call::{VaultCall, VaultResponses};

/// The Vault calls that a template can make.
#[derive(Debug, Default)]
pub struct StaticAnalysis {
    /// The calls whose paths are known. The arguments of a write are omitted.
    pub calls: BTreeMap<VaultCall, CallUsage>,
    /// The source lines of the calls whose paths are computed from unknown values.
    pub dynamic_call_lines: BTreeSet<usize>,
}

/// How a template uses one Vault call.
#[derive(Debug, Default)]
pub struct CallUsage {
    /// Whether every render makes the call.
    pub is_unconditional: bool,
    /// The keys of the response data that every render prints.
    pub printed_keys: BTreeSet<String>,
}

/// Analyzes `tree`, which was parsed from `source`.
pub(crate) fn analyze_tree(
    source: &str,
    tree: &SyntaxTree,
    env: &BTreeMap<String, String>,
    unknown_env_names: &[&str],
) -> StaticAnalysis {
    let responses = VaultResponses::new();
    let context = RenderContext::new(env, &responses);
    let mut analyzer = CallAnalyzer {
        source,
        tree,
        context: &context,
        unknown_env_names,
        variables: VariableValues::new(),
        is_unconditional: true,
        are_maps_known: true,
        current_offset: 0,
        analysis: StaticAnalysis::default(),
    };
    if analyzer
        .analyze_nodes(&tree.root, &AbstractValue::from(Value::Nil))
        .is_err()
    {
        // The calls after the point at which a limit was exceeded are unknown.
        analyzer.record_dynamic_call(analyzer.current_offset);
    }
    analyzer.analysis
}

type VariableValues = BTreeMap<VariableSlot, AbstractValue>;

/// The abstract counterpart of `eval::CallFrame`.
struct CallAnalyzer<'a, 'inputs> {
    source: &'a str,
    tree: &'a SyntaxTree<'a>,
    context: &'a RenderContext<'inputs>,
    /// The environment variables that the pod will have, but whose values are not known.
    unknown_env_names: &'a [&'a str],
    variables: VariableValues,
    /// Whether every render reaches the current node.
    is_unconditional: bool,
    /// Becomes false once any map may have been modified in an unknown way.
    are_maps_known: bool,
    /// The source offset of the current node.
    current_offset: usize,
    analysis: StaticAnalysis,
}

impl CallAnalyzer<'_, '_> {
    fn analyze_nodes(
        &mut self,
        nodes: &[SyntaxNode],
        dot: &AbstractValue,
    ) -> Result<LoopControl, LimitExceeded> {
        for node in nodes {
            self.current_offset = node.offset;
            let _depth_guard = self.context.budget.enter_level()?;
            match &node.kind {
                NodeKind::Text(_) => {}
                NodeKind::Action(pipeline) => {
                    let value = self.analyze_pipeline(pipeline, dot)?;
                    if pipeline.targets.is_empty() {
                        self.record_printed_value(&value);
                    }
                }
                NodeKind::Branch(branch) => {
                    let control = self.analyze_branch(branch, dot)?;
                    if control != LoopControl::Proceed {
                        return Ok(control);
                    }
                }
                NodeKind::TemplateCall { name, argument } => {
                    let argument = match argument {
                        Some(pipeline) => self.analyze_pipeline(pipeline, dot)?,
                        None => Value::Nil.into(),
                    };
                    self.analyze_template_call(name, argument)?;
                }
                NodeKind::Break => return Ok(LoopControl::Break),
                NodeKind::Continue => return Ok(LoopControl::Continue),
            }
        }
        Ok(LoopControl::Proceed)
    }

    fn analyze_branch(
        &mut self,
        branch: &BranchNode,
        dot: &AbstractValue,
    ) -> Result<LoopControl, LimitExceeded> {
        let value = self.analyze_pipeline(&branch.pipeline, dot)?;
        let body_dot = match branch.keyword {
            BranchKeyword::If => dot,
            BranchKeyword::With => &value,
            BranchKeyword::Range => return self.analyze_range(branch, &value, dot),
        };
        match value.to_condition() {
            Some(true) => self.analyze_nodes(&branch.body, body_dot),
            Some(false) => self.analyze_nodes(&branch.else_body, dot),
            None => {
                self.analyze_both_bodies(branch, body_dot, dot)?;
                Ok(LoopControl::Proceed)
            }
        }
    }

    fn analyze_range(
        &mut self,
        branch: &BranchNode,
        collection: &AbstractValue,
        dot: &AbstractValue,
    ) -> Result<LoopControl, LimitExceeded> {
        let members = collection
            .as_known()
            .map(|value| value.list_members(&self.context.budget));
        match members {
            Some(Ok(members)) if members.is_empty() => {
                return self.analyze_nodes(&branch.else_body, dot);
            }
            Some(Ok(members)) => self.analyze_known_range(branch, members)?,
            Some(Err(_)) | None => self.analyze_unknown_range(branch, dot)?,
        }
        Ok(LoopControl::Proceed)
    }

    fn analyze_known_range(
        &mut self,
        branch: &BranchNode,
        members: Vec<(Value, Value)>,
    ) -> Result<(), LimitExceeded> {
        let was_unconditional = self.is_unconditional;
        let initial_variables = self.variables.clone();
        for (key, element) in members {
            self.context.budget.charge_steps(1)?;
            let element = AbstractValue::from(element);
            let slots = branch.pipeline.targets.iter().copied().rev();
            self.variables
                .extend(slots.zip([element.clone(), key.into()]));
            if self.analyze_nodes(&branch.body, &element)? == LoopControl::Break {
                break;
            }
        }
        // A conditional `break` or `continue` may have skipped any assignment.
        if !self.is_unconditional {
            self.merge_variables(&initial_variables)?;
        }
        self.is_unconditional = was_unconditional;
        Ok(())
    }

    /// Each iteration depends on the previous one, so the body is analyzed to a fixed point.
    fn analyze_unknown_range(
        &mut self,
        branch: &BranchNode,
        dot: &AbstractValue,
    ) -> Result<(), LimitExceeded> {
        for slot in &branch.pipeline.targets {
            self.variables.insert(*slot, AbstractValue::Unknown);
        }
        let was_unconditional = self.is_unconditional;
        loop {
            let unknown_count = self.count_unknown_variables();
            let were_maps_known = self.are_maps_known;
            self.analyze_both_bodies(branch, &AbstractValue::Unknown, dot)?;
            if self.count_unknown_variables() == unknown_count
                && self.are_maps_known == were_maps_known
            {
                break;
            }
        }
        self.is_unconditional = was_unconditional;
        Ok(())
    }

    /// Analyzes the body and the `else` body from the same state, and merges the resulting states.
    fn analyze_both_bodies(
        &mut self,
        branch: &BranchNode,
        body_dot: &AbstractValue,
        else_dot: &AbstractValue,
    ) -> Result<(), LimitExceeded> {
        let was_unconditional = std::mem::replace(&mut self.is_unconditional, false);
        let initial_variables = self.variables.clone();

        let body_control = self.analyze_nodes(&branch.body, body_dot)?;
        let body_variables = std::mem::replace(&mut self.variables, initial_variables);
        let else_control = self.analyze_nodes(&branch.else_body, else_dot)?;

        self.merge_variables(&body_variables)?;
        self.is_unconditional = was_unconditional
            && body_control == LoopControl::Proceed
            && else_control == LoopControl::Proceed;
        Ok(())
    }

    /// Makes each variable unknown that has a different value in `alternative`.
    fn merge_variables(&mut self, alternative: &VariableValues) -> Result<(), LimitExceeded> {
        for (slot, value) in &mut self.variables {
            if alternative
                .get(slot)
                .is_some_and(|other| !other.is_identical(value))
            {
                *value = AbstractValue::Unknown;
            }
        }
        self.context.budget.charge_steps(alternative.len())
    }

    fn count_unknown_variables(&self) -> usize {
        self.variables
            .values()
            .filter(|value| matches!(value, AbstractValue::Unknown))
            .count()
    }

    fn analyze_template_call(
        &mut self,
        name: &[u8],
        argument: AbstractValue,
    ) -> Result<(), LimitExceeded> {
        let Some(body) = self.tree.definitions.get(name) else {
            return Ok(());
        };
        let callee_variables = VariableValues::from([(ROOT_VARIABLE_SLOT, argument.clone())]);
        let caller_variables = std::mem::replace(&mut self.variables, callee_variables);
        self.analyze_nodes(body, &argument)?;
        self.variables = caller_variables;
        Ok(())
    }

    fn analyze_pipeline(
        &mut self,
        pipeline: &Pipeline,
        dot: &AbstractValue,
    ) -> Result<AbstractValue, LimitExceeded> {
        let mut piped = None;
        for command in &pipeline.commands {
            piped = Some(self.analyze_expression(command, dot, piped)?);
        }
        let value = piped.unwrap_or_default();
        for slot in &pipeline.targets {
            self.variables.insert(*slot, value.clone());
        }
        Ok(value)
    }

    fn analyze_expression(
        &mut self,
        expr: &Expr,
        dot: &AbstractValue,
        piped: Option<AbstractValue>,
    ) -> Result<AbstractValue, LimitExceeded> {
        let _depth_guard = self.context.budget.enter_level()?;
        let value = match &expr.kind {
            ExprKind::Literal(value) => value.clone().into(),
            ExprKind::Dot => dot.clone(),
            ExprKind::Variable(slot) => self.variables.get(slot).cloned().unwrap_or_default(),
            ExprKind::Parenthesized(pipeline) => self.analyze_pipeline(pipeline, dot)?,
            ExprKind::Call(function) => self.analyze_call(function, expr, dot, piped)?,
            ExprKind::FieldChain { receiver, names } => {
                let receiver = self.analyze_expression(receiver, dot, None)?;
                match receiver
                    .as_known()
                    .and_then(|value| find_scratch_method(value, names))
                {
                    Some(method) => self.analyze_call(method, expr, dot, piped)?,
                    None => {
                        self.analyze_arguments(expr, dot)?;
                        names
                            .iter()
                            .fold(receiver, |value, name| value.get_field(name))
                    }
                }
            }
        };
        if value.is_mutable() && !self.are_maps_known {
            return Ok(AbstractValue::Unknown);
        }
        Ok(value)
    }

    fn analyze_arguments(
        &mut self,
        call: &Expr,
        dot: &AbstractValue,
    ) -> Result<Vec<AbstractValue>, LimitExceeded> {
        call.args
            .iter()
            .map(|argument| self.analyze_expression(argument, dot, None))
            .collect()
    }

    fn analyze_call(
        &mut self,
        function: &TemplateFunction,
        call: &Expr,
        dot: &AbstractValue,
        piped: Option<AbstractValue>,
    ) -> Result<AbstractValue, LimitExceeded> {
        if let FunctionBody::ShortCircuit { stop_at } = function.body {
            return self.analyze_short_circuit(call, stop_at, dot, piped);
        }
        let mut arguments = self.analyze_arguments(call, dot)?;
        arguments.extend(piped);

        let FunctionBody::Native(implementation) = function.body else {
            self.analyze_execute_template(&arguments, call.offset)?;
            return Ok(AbstractValue::Unknown);
        };
        match (function.name, &arguments[..]) {
            ("secret" | "secrets" | "pkiCert", _) => {
                self.record_vault_call(function.name, &arguments, call.offset)
            }
            ("env" | "envOrDefault" | "mustEnv", [name, ..]) if self.is_unknown_env_name(name) => {
                Ok(AbstractValue::Unknown)
            }
            ("index", [response @ AbstractValue::Response(_), keys @ ..]) => {
                Ok(response.index_by_keys(keys))
            }
            _ => Ok(self.call_native(function, implementation, call, &arguments)),
        }
    }

    fn is_unknown_env_name(&self, name: &AbstractValue) -> bool {
        name.as_str()
            .is_some_and(|name| self.unknown_env_names.contains(&name))
    }

    fn analyze_execute_template(
        &mut self,
        arguments: &[AbstractValue],
        offset: usize,
    ) -> Result<(), LimitExceeded> {
        let Some(name) = arguments.first().and_then(AbstractValue::as_str) else {
            self.record_dynamic_call(offset);
            return Ok(());
        };
        self.analyze_template_call(
            name.as_bytes(),
            arguments.get(1).cloned().unwrap_or_default(),
        )
    }

    /// Runs `implementation` if all `arguments` are known. Otherwise the result is unknown.
    fn call_native(
        &mut self,
        function: &TemplateFunction,
        implementation: NativeFunction,
        call: &Expr,
        arguments: &[AbstractValue],
    ) -> AbstractValue {
        let values: Option<Vec<_>> = arguments
            .iter()
            .map(|argument| argument.as_known().cloned())
            .collect();

        let is_method = matches!(call.kind, ExprKind::FieldChain { .. });
        let is_read_only = matches!(function.name, "index" | "Get" | "Key" | "sprig_get");
        let may_modify_map =
            !is_read_only && (is_method || arguments.iter().any(AbstractValue::is_mutable));
        if may_modify_map && (!self.is_unconditional || values.is_none()) {
            self.are_maps_known = false;
        }

        if let Some(values) = values
            && function.check_arity(values.len()).is_ok()
            && let Ok(result) = implementation(&CallArguments::new(&values, self.context))
        {
            return result.into();
        }
        AbstractValue::Unknown
    }

    /// Analyzes `and` or `or`. The operands after an unknown one are evaluated only conditionally.
    fn analyze_short_circuit(
        &mut self,
        call: &Expr,
        stop_at: bool,
        dot: &AbstractValue,
        piped: Option<AbstractValue>,
    ) -> Result<AbstractValue, LimitExceeded> {
        let was_unconditional = self.is_unconditional;
        let mut has_unknown_operand = false;
        let mut result = AbstractValue::Unknown;
        for argument in &call.args {
            result = self.analyze_expression(argument, dot, None)?;
            match result.to_condition() {
                Some(condition) if condition == stop_at => break,
                Some(_) => {}
                None => {
                    has_unknown_operand = true;
                    self.is_unconditional = false;
                }
            }
        }
        self.is_unconditional = was_unconditional;

        if has_unknown_operand {
            return Ok(AbstractValue::Unknown);
        }
        match piped {
            Some(piped) if result.to_condition() != Some(stop_at) => Ok(piped),
            _ => Ok(result),
        }
    }

    /// Records a call of `secret`, `secrets` or `pkiCert`, and returns its response.
    fn record_vault_call(
        &mut self,
        function_name: &str,
        arguments: &[AbstractValue],
        offset: usize,
    ) -> Result<AbstractValue, LimitExceeded> {
        let path = match arguments.first().and_then(AbstractValue::as_str) {
            Some("") => return Ok(AbstractValue::Unknown),
            Some(path) if path.len() <= MAX_NAME_BYTES => path.to_owned(),
            _ => {
                self.record_dynamic_call(offset);
                return Ok(AbstractValue::Unknown);
            }
        };
        let args = BTreeMap::new();
        let call = match function_name {
            "secrets" => VaultCall::List { path },
            "pkiCert" => VaultCall::Certificate { path, args },
            _ if arguments.len() == 1 => VaultCall::Read { path },
            _ => VaultCall::Write { path, args },
        };
        let usage = self.analysis.calls.entry(call.clone()).or_default();
        usage.is_unconditional |= self.is_unconditional;
        if self.analysis.calls.len() > MAX_VAULT_CALLS {
            return Err(LimitExceeded::Calls);
        }
        Ok(AbstractValue::from_call(call))
    }

    fn record_dynamic_call(&mut self, offset: usize) {
        let newline_count = self
            .source
            .bytes()
            .take(offset)
            .filter(|byte| *byte == b'\n')
            .count();
        self.analysis.dynamic_call_lines.insert(newline_count + 1);
    }

    fn record_printed_value(&mut self, value: &AbstractValue) {
        if self.is_unconditional
            && let AbstractValue::Response(selection) = value
            && let Some(key) = selection.get_data_key()
            && let Some(usage) = self.analysis.calls.get_mut(&selection.call)
        {
            usage.printed_keys.insert(key.into());
        }
    }
}
