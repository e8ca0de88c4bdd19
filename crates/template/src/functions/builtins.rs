//! Go's built-in functions, and Sprig's conditional and reflection functions.

use std::cmp::Ordering;

use bstr::ByteSlice;

use super::definition::{
    FunctionBody, FunctionResult, TemplateFunction, VARIADIC, define_function,
};
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::format::{format_value, get_go_type, print_formatted, print_value};
use crate::strconv::is_printable;
use crate::value::Value;

const INDEX_OUT_OF_RANGE: ErrorKind = ErrorKind::InvalidOperand("the index is out of range");

pub(super) const FUNCTIONS: &[TemplateFunction] = &[
    TemplateFunction {
        name: "and",
        arity: 1..=VARIADIC,
        body: FunctionBody::ShortCircuit { stop_at: false },
    },
    TemplateFunction {
        name: "or",
        arity: 1..=VARIADIC,
        body: FunctionBody::ShortCircuit { stop_at: true },
    },
    TemplateFunction {
        name: "executeTemplate",
        arity: 1..=2,
        body: FunctionBody::ExecuteTemplate,
    },
    define_function("not", 1..=1, is_empty),
    define_function("eq", 2..=VARIADIC, |args| equals_any(args).map(Value::Bool)),
    define_function("ne", 2..=2, |args| Ok(Value::Bool(!equals_any(args)?))),
    define_function("lt", 2..=2, |args| test_ordering(args, Ordering::is_lt)),
    define_function("le", 2..=2, |args| test_ordering(args, Ordering::is_le)),
    define_function("gt", 2..=2, |args| test_ordering(args, Ordering::is_gt)),
    define_function("ge", 2..=2, |args| test_ordering(args, Ordering::is_ge)),
    define_function("len", 1..=1, |args| match args.values[0].get_length() {
        Some(length) => Ok(Value::Int(length as i64)),
        None => Err(args.values[0].to_type_error("measure")),
    }),
    define_function("index", 1..=VARIADIC, index_value),
    define_function("slice", 1..=3, slice_value),
    define_function("sprig_slice", 1..=3, slice_value),
    define_function("print", 0..=VARIADIC, print_operands),
    define_function("println", 0..=VARIADIC, |args| {
        args.budget.build_string(|output| {
            output.push_joined(" ", args.values, print_value)?;
            output.push("\n")
        })
    }),
    define_function("printf", 1..=VARIADIC, |args| {
        let format = args.get_bytes(0)?;
        args.budget
            .build_string(|output| print_formatted(output, format, &args.values[1..]))
    }),
    define_function("html", 0..=VARIADIC, |args| {
        escape_operands(args, escape_html_char)
    }),
    define_function("js", 0..=VARIADIC, |args| {
        escape_operands(args, escape_js_char)
    }),
    define_function("urlquery", 0..=VARIADIC, |args| {
        escape_operands(args, escape_query_char)
    }),
    define_function("sprig_empty", 1..=1, is_empty),
    define_function("sprig_default", 1..=2, |args| match args.values.get(1) {
        Some(value) if value.is_true() => Ok(value.clone()),
        _ => Ok(args.values[0].clone()),
    }),
    define_function("sprig_coalesce", 0..=VARIADIC, |args| {
        let first_nonempty = args.values.iter().find(|value| value.is_true());
        Ok(first_nonempty.cloned().unwrap_or_default())
    }),
    define_function("sprig_all", 0..=VARIADIC, |args| {
        Ok(Value::Bool(args.values.iter().all(Value::is_true)))
    }),
    define_function("sprig_any", 0..=VARIADIC, |args| {
        Ok(Value::Bool(args.values.iter().any(Value::is_true)))
    }),
    define_function("sprig_ternary", 3..=3, |args| match args.values[2] {
        Value::Bool(true) => Ok(args.values[0].clone()),
        Value::Bool(false) => Ok(args.values[1].clone()),
        _ => Err(args.to_type_error(2, "a boolean")),
    }),
    define_function("sprig_deepEqual", 2..=2, |args| {
        let is_equal = args.values[0].deep_equals(&args.values[1], args.budget)?;
        Ok(Value::Bool(is_equal))
    }),
    define_function("sprig_kindOf", 1..=1, |args| {
        args.budget.new_string(get_reflect_kind(&args.values[0]))
    }),
    define_function("sprig_kindIs", 2..=2, |args| {
        Ok(Value::Bool(
            args.get_str(0)? == get_reflect_kind(&args.values[1]),
        ))
    }),
    define_function("sprig_fail", 1..=1, |_| {
        Err(ErrorKind::InvalidOperand(
            "called; its message may be secret, and is not shown",
        ))
    }),
];

fn is_empty(args: &CallArguments) -> FunctionResult {
    Ok(Value::Bool(!args.values[0].is_true()))
}

/// Returns the name of the `reflect.Kind` of `value`.
fn get_reflect_kind(value: &Value) -> &'static str {
    match value {
        Value::Nil => "invalid",
        Value::Number(_) => "string",
        Value::List(_) => "slice",
        Value::Map(_) => "map",
        Value::Struct(_) | Value::ScratchPad => "ptr",
        Value::Bool(_) | Value::Int(_) | Value::Float(_) | Value::String(_) => get_go_type(value),
    }
}

/// Compares the first argument with the one at `index`. Returns `None` if either is NaN.
fn compare_with_first(args: &CallArguments, index: usize) -> Result<Option<Ordering>, ErrorKind> {
    match (&args.values[0], &args.values[index]) {
        (Value::Int(left), Value::Int(right)) => Ok(left.partial_cmp(right)),
        (Value::Float(left), Value::Float(right)) => Ok(left.partial_cmp(right)),
        (Value::String(_) | Value::Number(_), Value::String(_) | Value::Number(_)) => {
            Ok(args.get_bytes(0)?.partial_cmp(args.get_bytes(index)?))
        }
        (left, right) => Err(ErrorKind::Incomparable {
            left_type: left.type_name(),
            right_type: right.type_name(),
        }),
    }
}

fn test_ordering(args: &CallArguments, predicate: fn(Ordering) -> bool) -> FunctionResult {
    let ordering = compare_with_first(args, 1)?;
    Ok(Value::Bool(ordering.is_some_and(predicate)))
}

/// Returns whether the first argument equals any of the others.
fn equals_any(args: &CallArguments) -> Result<bool, ErrorKind> {
    for index in 1..args.values.len() {
        let is_equal = match (&args.values[0], &args.values[index]) {
            (Value::Nil, other) | (other, Value::Nil) => {
                matches!(other, Value::Nil | Value::List(None))
            }
            (Value::Bool(left), Value::Bool(right)) => left == right,
            _ => compare_with_first(args, index)? == Some(Ordering::Equal),
        };
        if is_equal {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `index COLLECTION KEY…`
fn index_value(args: &CallArguments) -> FunctionResult {
    let mut value = args.values[0].clone();
    for key_index in 1..args.values.len() {
        value = match &value {
            Value::Map(map) => map.get_or_zero(args.get_bytes(key_index)?),
            Value::List(items) => {
                let items = items.as_deref().unwrap_or_default();
                items
                    .get(args.get_usize(key_index)?)
                    .ok_or(INDEX_OUT_OF_RANGE)?
                    .clone()
            }
            Value::String(bytes) => {
                let byte = bytes
                    .get(args.get_usize(key_index)?)
                    .ok_or(INDEX_OUT_OF_RANGE)?;
                Value::Int(i64::from(*byte))
            }
            _ => return Err(value.to_type_error("index")),
        };
    }
    Ok(value)
}

/// `slice STRING_OR_LIST [START [END]]`
fn slice_value(args: &CallArguments) -> FunctionResult {
    let get_bound = |index, default| {
        if index < args.values.len() {
            args.get_usize(index)
        } else {
            Ok(default)
        }
    };
    let start = get_bound(1, 0)?;
    let end = get_bound(2, args.values[0].get_length().unwrap_or(0))?;
    if let Some(bytes) = args.values[0].as_bytes() {
        return args
            .budget
            .new_string(bytes.get(start..end).ok_or(INDEX_OUT_OF_RANGE)?);
    }
    let items = args
        .get_list(0)?
        .get(start..end)
        .ok_or(INDEX_OUT_OF_RANGE)?;
    args.budget.new_list(items.iter().cloned())
}

/// Implements `fmt.Sprint`, which puts a space between two operands only if neither is a string.
fn print_operands(args: &CallArguments) -> FunctionResult {
    args.budget.build_string(|output| {
        let mut follows_non_string = false;
        for value in args.values {
            let is_string = value.as_bytes().is_some();
            if follows_non_string && !is_string {
                output.push(" ")?;
            }
            follows_non_string = !is_string;
            print_value(output, value)?;
        }
        Ok(())
    })
}

/// Returns the replacement of a character, given with its source bytes, if it needs escaping.
type CharEscaper = fn(char, &[u8]) -> Option<String>;

/// Prints the arguments, and applies `escape_char` to each character of the result.
fn escape_operands(args: &CallArguments, escape_char: CharEscaper) -> FunctionResult {
    let mut operands = Vec::with_capacity(args.values.len());
    for value in args.values {
        operands.push(match value {
            Value::Nil => args.budget.new_string("<no value>")?,
            _ => value.clone(),
        });
    }
    let printed = print_operands(&CallArguments::new(&operands, args.context))?;
    let text = format_value(&printed, args.budget)?;
    args.budget.charge_decode(&text)?;

    args.budget.build_string(|output| {
        for (start, end, character) in text.char_indices() {
            let encoded = &text[start..end];
            if let Some(replacement) = escape_char(character, encoded) {
                output.budget.charge_steps(1)?;
                output.push(replacement)?;
            } else {
                output.push(encoded)?;
            }
        }
        Ok(())
    })
}

fn escape_html_char(character: char, _encoded: &[u8]) -> Option<String> {
    match character {
        '"' | '\'' => Some(format!("&#{};", character as u32)),
        '&' => Some("&amp;".into()),
        '<' => Some("&lt;".into()),
        '>' => Some("&gt;".into()),
        '\0' => Some(char::REPLACEMENT_CHARACTER.into()),
        _ => None,
    }
}

fn escape_js_char(character: char, _encoded: &[u8]) -> Option<String> {
    if matches!(character, '\\' | '\'' | '"') {
        return Some(format!("\\{character}"));
    }
    if matches!(character, '<' | '>' | '&' | '=')
        || (character != '\x7f' && !is_printable(character))
    {
        return Some(format!("\\u{:04X}", character as u32));
    }
    None
}

fn escape_query_char(character: char, encoded: &[u8]) -> Option<String> {
    match character {
        'a'..='z' | 'A'..='Z' | '0'..='9' | '-' | '_' | '.' | '~' => None,
        ' ' => Some("+".into()),
        _ => Some(encoded.iter().map(|byte| format!("%{byte:02X}")).collect()),
    }
}
