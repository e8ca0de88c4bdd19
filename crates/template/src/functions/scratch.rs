//! The `scratch` function of consul-template: a mutable map that lasts for one render.

use super::collections::{get_or_insert_map, list_values};
use super::definition::{FunctionResult, TemplateFunction, define_function};
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::value::{GoMap, Value};

pub(super) const FUNCTIONS: &[TemplateFunction] =
    &[define_function("scratch", 0..=0, |_| Ok(Value::ScratchPad))];

/// The methods of the value that `scratch` returns.
pub(crate) const SCRATCH_METHODS: &[TemplateFunction] = &[
    define_function("Key", 1..=1, |args| {
        Ok(Value::Bool(get_scratch_value(args)?.is_some()))
    }),
    define_function("Get", 1..=1, |args| {
        Ok(get_scratch_value(args)?.unwrap_or_default())
    }),
    define_function("Set", 2..=2, |args| {
        set_entry(args, get_scratch_map(args)?, WriteMode::Overwrite)
    }),
    define_function("SetX", 2..=2, |args| {
        set_entry(args, get_scratch_map(args)?, WriteMode::IfAbsent)
    }),
    define_function("MapSet", 3..=3, |args| {
        set_nested_entry(args, WriteMode::Overwrite)
    }),
    define_function("MapSetX", 3..=3, |args| {
        set_nested_entry(args, WriteMode::IfAbsent)
    }),
    define_function("MapValues", 1..=1, |args| match get_scratch_value(args)? {
        Some(Value::Map(map)) => list_values(&map, args.budget),
        _ => Ok(Value::List(None)),
    }),
];

#[derive(PartialEq)]
enum WriteMode {
    Overwrite,
    IfAbsent,
}

/// Returns the method that the field chain `names` selects, if `receiver` is the scratch pad.
pub(crate) fn find_scratch_method(
    receiver: &Value,
    names: &[&str],
) -> Option<&'static TemplateFunction> {
    let (Value::ScratchPad, [name]) = (receiver, names) else {
        return None;
    };
    SCRATCH_METHODS.iter().find(|method| method.name == *name)
}

/// Returns the map of the scratch pad, which is allocated on first use.
fn get_scratch_map<'a>(args: &CallArguments<'a, '_>) -> Result<&'a GoMap, ErrorKind> {
    if let Some(map) = args.context.scratch_map.get() {
        return Ok(map);
    }
    let map = args.budget.new_map(Value::Nil)?;
    Ok(args.context.scratch_map.get_or_init(|| map))
}

/// Returns the value whose key is the first argument.
fn get_scratch_value(args: &CallArguments) -> Result<Option<Value>, ErrorKind> {
    Ok(get_scratch_map(args)?.get(args.get_bytes(0)?))
}

/// Inserts the last two arguments into `map`, as the key and the value.
fn set_entry(args: &CallArguments, map: &GoMap, mode: WriteMode) -> FunctionResult {
    let key = args.get_bytes(args.last_index() - 1)?;
    if mode == WriteMode::Overwrite || map.get(key).is_none() {
        let value = args.values[args.last_index()].clone();
        args.budget.insert_entry(map, key.clone(), value)?;
    }
    Ok(Value::empty_string())
}

/// `scratch.MapSet MAP_KEY KEY VALUE`
fn set_nested_entry(args: &CallArguments, mode: WriteMode) -> FunctionResult {
    let map = get_or_insert_map(get_scratch_map(args)?, args.get_bytes(0)?, args.budget)?;
    set_entry(args, &map, mode)
}
