//! Functions for arithmetic, ranges and number parsing. Integers wrap on overflow, as in Go.

use std::str::FromStr;

use super::definition::{FunctionResult, TemplateFunction, VARIADIC, define_function};
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::strconv::parse_integer;
use crate::value::Value;

const NOT_AN_INTEGER: &str = "the text is not an integer";

pub(super) const FUNCTIONS: &[TemplateFunction] = &[
    define_function("add", 2..=2, |args| {
        apply_piped_operator(args, BinaryOperator::Add)
    }),
    define_function("subtract", 2..=2, |args| {
        apply_piped_operator(args, BinaryOperator::Subtract)
    }),
    define_function("multiply", 2..=2, |args| {
        apply_piped_operator(args, BinaryOperator::Multiply)
    }),
    define_function("divide", 2..=2, |args| {
        apply_piped_operator(args, BinaryOperator::Divide)
    }),
    define_function("modulo", 2..=2, |args| {
        let remainder = BinaryOperator::Modulo.apply_to_ints(args.get_int(1)?, args.get_int(0)?)?;
        Ok(Value::Int(remainder))
    }),
    define_function("minimum", 2..=2, |args| {
        apply_piped_operator(args, BinaryOperator::Minimum)
    }),
    define_function("maximum", 2..=2, |args| {
        apply_piped_operator(args, BinaryOperator::Maximum)
    }),
    define_function("parseInt", 1..=1, |args| {
        parse_argument(args, NOT_AN_INTEGER).map(Value::Int)
    }),
    define_function("parseUint", 1..=1, |args| {
        match parse_argument(args, NOT_AN_INTEGER)? {
            ..0 => Err(ErrorKind::InvalidOperand("the number is negative")),
            number => Ok(Value::Int(number)),
        }
    }),
    define_function("parseFloat", 1..=1, |args| {
        parse_argument(args, "the text is not a number").map(Value::Float)
    }),
    define_function("parseBool", 1..=1, |args| match args.get_str(0)? {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(Value::Bool(true)),
        "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(Value::Bool(false)),
        _ => Err(ErrorKind::InvalidOperand("the text is not a boolean")),
    }),
    define_function("loop", 1..=2, generate_loop_range),
    define_function("sprig_until", 1..=1, |args| {
        let end = args.get_int(0)?;
        generate_range(args, 0, end, end.signum())
    }),
    define_function("sprig_untilStep", 3..=3, |args| {
        generate_range(args, args.get_int(0)?, args.get_int(1)?, args.get_int(2)?)
    }),
    define_function("sprig_add", 1..=VARIADIC, |args| {
        fold_arguments(args, BinaryOperator::Add)
    }),
    define_function("sprig_add1", 1..=1, |args| {
        Ok(Value::Int(coerce_int(args, 0)?.wrapping_add(1)))
    }),
    define_function("sprig_sub", 2..=2, |args| {
        fold_arguments(args, BinaryOperator::Subtract)
    }),
    define_function("sprig_mul", 1..=VARIADIC, |args| {
        fold_arguments(args, BinaryOperator::Multiply)
    }),
    define_function("sprig_div", 2..=2, |args| {
        fold_arguments(args, BinaryOperator::Divide)
    }),
    define_function("sprig_mod", 2..=2, |args| {
        fold_arguments(args, BinaryOperator::Modulo)
    }),
    define_function("sprig_min", 1..=VARIADIC, |args| {
        fold_arguments(args, BinaryOperator::Minimum)
    }),
    define_function("sprig_max", 1..=VARIADIC, |args| {
        fold_arguments(args, BinaryOperator::Maximum)
    }),
    define_function("sprig_atoi", 1..=1, |args| {
        Ok(Value::Int(args.get_str(0)?.parse().unwrap_or(0)))
    }),
    define_function("sprig_int", 1..=1, |args| {
        coerce_int(args, 0).map(Value::Int)
    }),
    define_function("sprig_int64", 1..=1, |args| {
        coerce_int(args, 0).map(Value::Int)
    }),
    define_function("sprig_float64", 1..=1, |args| {
        coerce_float(args, 0).map(Value::Float)
    }),
    define_function("sprig_floor", 1..=1, |args| {
        Ok(Value::Float(coerce_float(args, 0)?.floor()))
    }),
    define_function("sprig_ceil", 1..=1, |args| {
        Ok(Value::Float(coerce_float(args, 0)?.ceil()))
    }),
];

#[derive(Clone, Copy)]
enum BinaryOperator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
    Minimum,
    Maximum,
}

impl BinaryOperator {
    fn apply_to_ints(self, left: i64, right: i64) -> Result<i64, ErrorKind> {
        Ok(match self {
            Self::Divide | Self::Modulo if right == 0 => {
                return Err(ErrorKind::InvalidOperand("division by zero"));
            }
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::Divide => left.wrapping_div(right),
            Self::Modulo => left.wrapping_rem(right),
            Self::Minimum => left.min(right),
            Self::Maximum => left.max(right),
        })
    }

    fn apply_to_floats(self, left: f64, right: f64) -> f64 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Modulo => left % right,
            Self::Minimum => left.min(right),
            Self::Maximum => left.max(right),
        }
    }
}

/// Applies `operator` in the order of consul-template, in which the left operand is the last
/// argument: `5 | subtract 1` is 4.
fn apply_piped_operator(args: &CallArguments, operator: BinaryOperator) -> FunctionResult {
    if let [Value::Int(right), Value::Int(left)] = args.values {
        return operator.apply_to_ints(*left, *right).map(Value::Int);
    }
    let get_float = |index: usize| match args.values[index] {
        Value::Int(_) | Value::Float(_) => coerce_float(args, index),
        _ => Err(args.to_type_error(index, "an integer or a float")),
    };
    let left = get_float(1)?;
    let right = get_float(0)?;
    Ok(Value::Float(operator.apply_to_floats(left, right)))
}

/// Applies `operator` in the order of Sprig, from left to right.
fn fold_arguments(args: &CallArguments, operator: BinaryOperator) -> FunctionResult {
    let mut result = coerce_int(args, 0)?;
    for index in 1..args.values.len() {
        result = operator.apply_to_ints(result, coerce_int(args, index)?)?;
    }
    Ok(Value::Int(result))
}

/// Parses the first argument. An empty string is zero.
fn parse_argument<T: FromStr + Default>(
    args: &CallArguments,
    error_message: &'static str,
) -> Result<T, ErrorKind> {
    match args.get_str(0)? {
        "" => Ok(T::default()),
        text => text
            .parse()
            .map_err(|_| ErrorKind::InvalidOperand(error_message)),
    }
}

/// Converts an argument of any type to an integer as Sprig does. A non-number is zero.
fn coerce_int(args: &CallArguments, index: usize) -> Result<i64, ErrorKind> {
    match args.values[index] {
        Value::Int(value) => Ok(value),
        Value::String(_) | Value::Number(_) => {
            let text = args.get_str(index)?;
            args.budget.charge_decode(text.as_bytes())?;
            let without_zero_fraction =
                text.trim_end_matches('0').strip_suffix('.').unwrap_or(text);
            Ok(parse_integer(without_zero_fraction).unwrap_or(0))
        }
        _ => Ok(coerce_float(args, index)? as i64),
    }
}

/// Converts an argument of any type to a float as Sprig does. A non-number is zero.
fn coerce_float(args: &CallArguments, index: usize) -> Result<f64, ErrorKind> {
    Ok(match args.values[index] {
        Value::Float(value) => value,
        Value::Int(value) => value as f64,
        Value::Bool(value) => value.into(),
        Value::String(_) | Value::Number(_) => args.get_str(index)?.parse().unwrap_or(0.0),
        _ => 0.0,
    })
}

/// `loop [START] END`, in which a bound is an integer or a string.
fn generate_loop_range(args: &CallArguments) -> FunctionResult {
    let get_bound = |index: usize| match args.values[index] {
        Value::Int(bound) => Ok(bound),
        _ => parse_argument(
            &CallArguments::new(&args.values[index..], args.context),
            "a bound is not an integer",
        ),
    };
    let start = if args.values.len() == 1 {
        0
    } else {
        get_bound(0)?
    };
    let end = get_bound(args.last_index())?;
    generate_range(args, start, end, 1)
}

/// Returns the integers from `start` to `end`, exclusive, in increments of `step`.
fn generate_range(args: &CallArguments, start: i64, end: i64, step: i64) -> FunctionResult {
    let is_before_end = |number: &i64| (step > 0 && *number < end) || (step < 0 && *number > end);
    let numbers = std::iter::successors(Some(start), |number| number.checked_add(step));
    args.budget
        .new_list(numbers.take_while(is_before_end).map(Value::Int))
}
