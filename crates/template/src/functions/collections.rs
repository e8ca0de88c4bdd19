//! Functions on lists and maps.

use std::rc::Rc;

use bstr::ByteSlice;

use super::definition::{FunctionResult, TemplateFunction, VARIADIC, define_function};
use crate::budget::RenderBudget;
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::format::format_value;
use crate::value::{GoMap, GoString, Value};

pub(super) const FUNCTIONS: &[TemplateFunction] = &[
    define_function("in", 2..=2, |args| {
        contains_value(args, 0, &args.values[1]).map(Value::Bool)
    }),
    define_function("contains", 2..=2, |args| {
        contains_value(args, 1, &args.values[0]).map(Value::Bool)
    }),
    define_function("containsAll", 2..=2, |args| {
        Ok(Value::Bool(
            count_contained(args)? == args.get_list(0)?.len(),
        ))
    }),
    define_function("containsNotAll", 2..=2, |args| {
        Ok(Value::Bool(
            count_contained(args)? < args.get_list(0)?.len(),
        ))
    }),
    define_function("containsAny", 2..=2, |args| {
        Ok(Value::Bool(count_contained(args)? > 0))
    }),
    define_function("containsNone", 2..=2, |args| {
        Ok(Value::Bool(count_contained(args)? == 0))
    }),
    define_function("sprig_has", 2..=2, |args| {
        if args.values[1].is_nil() {
            return Ok(Value::Bool(false));
        }
        let is_found = args.values[0].is_in_list(args.get_list(1)?, args.budget)?;
        Ok(Value::Bool(is_found))
    }),
    define_function("sprig_list", 0..=VARIADIC, |args| {
        concat_lists(args, [args.values])
    }),
    define_function("sprig_tuple", 0..=VARIADIC, |args| {
        concat_lists(args, [args.values])
    }),
    define_function("sprig_append", 2..=2, |args| {
        concat_lists(args, [args.get_list(0)?, &args.values[1..]])
    }),
    define_function("sprig_prepend", 2..=2, |args| {
        concat_lists(args, [&args.values[1..], args.get_list(0)?])
    }),
    define_function("sprig_concat", 0..=VARIADIC, |args| {
        let lists = (0..args.values.len()).map(|index| args.get_list(index));
        concat_lists(args, lists.collect::<Result<Vec<_>, _>>()?)
    }),
    define_function("sprig_first", 1..=1, |args| {
        Ok(args.get_list(0)?.first().cloned().unwrap_or_default())
    }),
    define_function("sprig_last", 1..=1, |args| {
        Ok(args.get_list(0)?.last().cloned().unwrap_or_default())
    }),
    define_function("sprig_rest", 1..=1, |args| {
        concat_lists(args, args.get_list(0)?.split_first().map(|(_, rest)| rest))
    }),
    define_function("sprig_initial", 1..=1, |args| {
        concat_lists(args, args.get_list(0)?.split_last().map(|(_, rest)| rest))
    }),
    define_function("sprig_reverse", 1..=1, |args| {
        args.budget
            .new_list(args.get_list(0)?.iter().rev().cloned())
    }),
    define_function("sprig_compact", 1..=1, |args| {
        remove_items(args, |item, _| Ok(!item.is_true()))
    }),
    define_function("sprig_uniq", 1..=1, |args| {
        remove_items(args, |item, retained| {
            item.is_in_list(retained, args.budget)
        })
    }),
    define_function("sprig_without", 1..=VARIADIC, |args| {
        remove_items(args, |item, _| {
            item.is_in_list(&args.values[1..], args.budget)
        })
    }),
    define_function("sprig_toStrings", 1..=1, |args| {
        args.budget
            .new_list(format_items(args)?.into_iter().map(Value::String))
    }),
    define_function("sprig_sortAlpha", 1..=1, sort_strings),
    define_function("sprig_dict", 0..=VARIADIC, build_dict),
    define_function("sprig_get", 2..=2, |args| {
        let value = args.get_map(0)?.get(args.get_bytes(1)?);
        Ok(value.unwrap_or_else(Value::empty_string))
    }),
    define_function("sprig_hasKey", 2..=2, |args| {
        let value = args.get_map(0)?.get(args.get_bytes(1)?);
        Ok(Value::Bool(value.is_some()))
    }),
    define_function("sprig_set", 3..=3, |args| {
        let map = args.get_map(0)?;
        let key = args.get_bytes(1)?.clone();
        args.budget.insert_entry(map, key, args.values[2].clone())?;
        Ok(args.values[0].clone())
    }),
    define_function("sprig_unset", 2..=2, |args| {
        let map = args.get_map(0)?;
        map.entries.borrow_mut().remove(args.get_bytes(1)?);
        Ok(args.values[0].clone())
    }),
    define_function("sprig_keys", 0..=VARIADIC, list_keys),
    define_function("sprig_values", 1..=1, |args| {
        list_values(args.get_map(0)?, args.budget)
    }),
    define_function("sprig_pluck", 1..=VARIADIC, pluck_values),
    define_function("sprig_pick", 1..=VARIADIC, |args| {
        select_entries(args, KeyFilter::Listed)
    }),
    define_function("sprig_omit", 1..=VARIADIC, |args| {
        select_entries(args, KeyFilter::Unlisted)
    }),
    define_function("sprig_dig", 3..=VARIADIC, get_nested_value),
    define_function("mergeMap", 2..=2, |args| {
        merge_arguments(args, MergeMode::FillEmpty)
    }),
    define_function("sprig_merge", 1..=VARIADIC, |args| {
        merge_arguments(args, MergeMode::FillEmpty)
    }),
    define_function("mergeMapWithOverride", 2..=2, |args| {
        merge_arguments(args, MergeMode::Overwrite)
    }),
    define_function("sprig_mergeOverwrite", 1..=VARIADIC, |args| {
        merge_arguments(args, MergeMode::Overwrite)
    }),
    define_function("explodeMap", 1..=1, explode_map),
];

/// Returns whether the argument at `index` contains `needle` as an element or a substring.
fn contains_value(args: &CallArguments, index: usize, needle: &Value) -> Result<bool, ErrorKind> {
    args.budget.charge_steps(1)?;
    match (&args.values[index], needle) {
        (Value::String(_), Value::String(substring)) => {
            args.budget.charge_scan(substring)?;
            Ok(args.get_bytes(index)?.contains_str(substring))
        }
        (haystack, _) => needle.is_in_list(haystack.as_list().unwrap_or_default(), args.budget),
    }
}

/// Counts the elements of the first argument that the second argument contains.
fn count_contained(args: &CallArguments) -> Result<usize, ErrorKind> {
    let mut count = 0;
    for needle in args.get_list(0)? {
        if contains_value(args, 1, needle)? {
            count += 1;
        }
    }
    Ok(count)
}

fn concat_lists<'a>(
    args: &CallArguments,
    lists: impl IntoIterator<Item = &'a [Value]>,
) -> FunctionResult {
    args.budget.new_list(lists.into_iter().flatten().cloned())
}

/// Copies the list in the first argument, without the items that `should_remove` selects.
///
/// `should_remove` also receives the items that have been retained so far.
fn remove_items(
    args: &CallArguments,
    should_remove: impl Fn(&Value, &[Value]) -> Result<bool, ErrorKind>,
) -> FunctionResult {
    let mut retained = Vec::new();
    for item in args.get_list(0)? {
        args.budget.charge_steps(1)?;
        if !should_remove(item, &retained)? {
            retained.push(item.clone());
        }
    }
    args.budget.new_list(retained)
}

/// Formats each non-nil item of the only argument. A scalar counts as a list of one item.
fn format_items(args: &CallArguments) -> Result<Vec<GoString>, ErrorKind> {
    let items = args.values[0].as_list().unwrap_or(args.values);
    args.budget.charge_steps(items.len())?;
    items
        .iter()
        .filter(|item| !item.is_nil())
        .map(|item| format_value(item, args.budget))
        .collect()
}

fn sort_strings(args: &CallArguments) -> FunctionResult {
    const COMPARISONS_PER_STEP: usize = 4;
    let mut strings = format_items(args)?;
    let comparison_count = strings.len() * strings.len().max(1).ilog2() as usize;
    args.budget
        .charge_steps(comparison_count / COMPARISONS_PER_STEP)?;
    strings.sort_unstable();
    args.budget.new_list(strings.into_iter().map(Value::String))
}

/// `sprig_dict KEY VALUE…`
fn build_dict(args: &CallArguments) -> FunctionResult {
    let map = args.budget.new_map(Value::Nil)?;
    for pair in args.values.chunks(2) {
        let key = format_value(&pair[0], args.budget)?;
        let value = pair.get(1).cloned().unwrap_or_else(Value::empty_string);
        args.budget.insert_entry(&map, key, value)?;
    }
    Ok(Value::Map(map))
}

/// Returns the map at `key` of `parent`, and inserts an empty one if the key is missing.
pub(super) fn get_or_insert_map(
    parent: &GoMap,
    key: &GoString,
    budget: &RenderBudget,
) -> Result<Rc<GoMap>, ErrorKind> {
    match parent.get(key) {
        Some(Value::Map(map)) => Ok(map),
        Some(other) => Err(other.to_type_error("add a key to")),
        None => {
            let map = budget.new_map(Value::Nil)?;
            budget.insert_entry(parent, key.clone(), Value::Map(map.clone()))?;
            Ok(map)
        }
    }
}

/// `sprig_keys MAP…`
fn list_keys(args: &CallArguments) -> FunctionResult {
    let mut keys = Vec::new();
    for index in 0..args.values.len() {
        let entries = args.budget.copy_entries(args.get_map(index)?)?;
        keys.extend(entries.into_iter().map(|(key, _)| Value::String(key)));
    }
    args.budget.new_list(keys)
}

pub(super) fn list_values(map: &GoMap, budget: &RenderBudget) -> FunctionResult {
    let entries = budget.copy_entries(map)?;
    budget.new_list(entries.into_iter().map(|(_, value)| value))
}

/// `sprig_pluck KEY MAP…`
fn pluck_values(args: &CallArguments) -> FunctionResult {
    let get_value = |index| Ok(args.get_map(index)?.get(args.get_bytes(0)?));
    let values = (1..args.values.len())
        .map(get_value)
        .filter_map(Result::transpose);
    args.budget.try_new_list(values)
}

/// Whether a selection keeps the keys that are among the arguments, or all other keys.
enum KeyFilter {
    Listed,
    Unlisted,
}

/// `sprig_pick MAP KEY…` and `sprig_omit MAP KEY…`
fn select_entries(args: &CallArguments, filter: KeyFilter) -> FunctionResult {
    let selected = args.budget.new_map(Value::Nil)?;
    for (key, value) in args.budget.copy_entries(args.get_map(0)?)? {
        let is_listed = Value::String(key.clone()).is_in_list(&args.values[1..], args.budget)?;
        let is_selected = match filter {
            KeyFilter::Listed => is_listed,
            KeyFilter::Unlisted => !is_listed,
        };
        if is_selected {
            args.budget.insert_entry(&selected, key, value)?;
        }
    }
    Ok(Value::Map(selected))
}

/// `sprig_dig KEY… DEFAULT MAP`
fn get_nested_value(args: &CallArguments) -> FunctionResult {
    let default_index = args.last_index() - 1;
    let mut value = args.values[args.last_index()].clone();
    for key_index in 0..default_index {
        let map = value
            .as_map()
            .ok_or_else(|| value.to_type_error("dig into"))?;
        match map.get(args.get_bytes(key_index)?) {
            Some(nested) => value = nested,
            None => return Ok(args.values[default_index].clone()),
        }
    }
    Ok(value)
}

/// Which entries of the target map a merge replaces.
#[derive(Clone, Copy)]
enum MergeMode {
    /// Only a missing or an empty value is replaced, and never by nil.
    FillEmpty,
    Overwrite,
}

/// Merges the other arguments into the first one, and returns it.
fn merge_arguments(args: &CallArguments, mode: MergeMode) -> FunctionResult {
    for index in 1..args.values.len() {
        merge_maps(args.get_map(0)?, args.get_map(index)?, mode, args.budget)?;
    }
    Ok(args.values[0].clone())
}

/// Merges `source` into `target`, recursively and in place.
fn merge_maps(
    target: &GoMap,
    source: &GoMap,
    mode: MergeMode,
    budget: &RenderBudget,
) -> Result<(), ErrorKind> {
    let _depth_guard = budget.enter_level()?;
    for (key, value) in budget.copy_entries(source)? {
        budget.charge_scan(&key)?;
        let existing = target.get(&key).unwrap_or_default();
        if let (Value::Map(nested_target), Value::Map(nested_source)) = (&existing, &value) {
            merge_maps(nested_target, nested_source, mode, budget)?;
            continue;
        }
        let should_replace = match mode {
            MergeMode::FillEmpty => !existing.is_true() && !value.is_nil(),
            MergeMode::Overwrite => true,
        };
        if should_replace {
            budget.insert_entry(target, key, value)?;
        }
    }
    Ok(())
}

/// Converts keys such as `a/b` to nested maps.
fn explode_map(args: &CallArguments) -> FunctionResult {
    let root = args.budget.new_map(Value::Nil)?;
    for (path, value) in args.budget.copy_entries(args.get_map(0)?)? {
        args.budget.charge_scan(&path)?;
        let mut segments = path.split_str("/").peekable();
        let mut map = root.clone();
        while let Some(segment) = segments.next() {
            args.budget.charge_steps(1)?;
            let key = args.budget.new_bytes(segment)?;
            if segments.peek().is_some() {
                map = get_or_insert_map(&map, &key, args.budget)?;
            } else if !key.is_empty() {
                args.budget.insert_entry(&map, key, value.clone())?;
            }
        }
    }
    Ok(Value::Map(root))
}
