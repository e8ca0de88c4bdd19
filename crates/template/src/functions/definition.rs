//! The definition of a template function: its name, its arity and its implementation.

use std::ops::RangeInclusive;

use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::value::Value;

/// The upper bound of an arity that has no limit.
pub(super) const VARIADIC: usize = usize::MAX;

pub(super) type FunctionResult = Result<Value, ErrorKind>;

/// A function that receives all of its arguments already evaluated.
pub(crate) type NativeFunction = fn(&CallArguments) -> FunctionResult;

pub(crate) struct TemplateFunction {
    pub(crate) name: &'static str,
    /// The valid argument counts, including a piped argument.
    pub(crate) arity: RangeInclusive<usize>,
    pub(crate) body: FunctionBody,
}

pub(crate) enum FunctionBody {
    Native(NativeFunction),
    /// Returns the first argument whose truth value is `stop_at`, and does not evaluate the rest.
    ShortCircuit {
        stop_at: bool,
    },
    /// Evaluates a named template, and returns its output.
    ExecuteTemplate,
}

pub(crate) const fn define_function(
    name: &'static str,
    arity: RangeInclusive<usize>,
    implementation: NativeFunction,
) -> TemplateFunction {
    TemplateFunction {
        name,
        arity,
        body: FunctionBody::Native(implementation),
    }
}

impl TemplateFunction {
    pub(crate) fn check_arity(&self, argument_count: usize) -> Result<(), ErrorKind> {
        if self.arity.contains(&argument_count) {
            return Ok(());
        }
        Err(ErrorKind::ArgumentCount {
            actual: argument_count,
            min: *self.arity.start(),
            max: *self.arity.end(),
        })
    }
}
