//! Functions on strings. The string is the last argument, so that a pipeline can supply it.

use std::collections::BTreeSet;

use bstr::ByteSlice;

use super::definition::{FunctionResult, TemplateFunction, VARIADIC, define_function};
use crate::budget::OutputBuffer;
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::format::{format_value, print_formatted, print_value};
use crate::strconv::write_quoted;
use crate::value::Value;

pub(super) const FUNCTIONS: &[TemplateFunction] = &[
    define_function("toLower", 1..=1, |args| map_characters(args, to_lower_char)),
    define_function("sprig_lower", 1..=1, |args| {
        map_characters(args, to_lower_char)
    }),
    define_function("toUpper", 1..=1, |args| map_characters(args, to_upper_char)),
    define_function("sprig_upper", 1..=1, |args| {
        map_characters(args, to_upper_char)
    }),
    define_function("toTitle", 1..=1, to_title_case),
    define_function("sprig_title", 1..=1, to_sprig_title_case),
    define_function("trimSpace", 1..=1, trim_whitespace),
    define_function("sprig_trim", 1..=1, trim_whitespace),
    define_function("trim", 2..=2, trim_cutset),
    define_function("sprig_trimAll", 2..=2, trim_cutset),
    define_function("trimPrefix", 2..=2, trim_prefix),
    define_function("sprig_trimPrefix", 2..=2, trim_prefix),
    define_function("trimSuffix", 2..=2, trim_suffix),
    define_function("sprig_trimSuffix", 2..=2, trim_suffix),
    define_function("replaceAll", 3..=3, replace_all),
    define_function("sprig_replace", 3..=3, replace_all),
    define_function("sprig_nospace", 1..=1, remove_whitespace),
    define_function("sprig_contains", 2..=2, |args| {
        test_substring(args, |text, part| text.contains_str(part))
    }),
    define_function("sprig_hasPrefix", 2..=2, |args| {
        test_substring(args, <[u8]>::starts_with)
    }),
    define_function("sprig_hasSuffix", 2..=2, |args| {
        test_substring(args, <[u8]>::ends_with)
    }),
    define_function("split", 2..=2, |args| {
        let text = args.get_bytes_for_decoding(1)?.trim();
        if text.is_empty() {
            return args.budget.new_list([]);
        }
        args.budget
            .new_string_list(split_string(text, args.get_bytes(0)?))
    }),
    define_function("sprig_splitList", 2..=2, |args| {
        let parts = split_string(args.get_bytes(1)?, args.get_bytes(0)?);
        args.budget.new_string_list(parts)
    }),
    define_function("sprig_split", 2..=2, |args| {
        build_indexed_map(args, split_string(args.get_bytes(1)?, args.get_bytes(0)?))
    }),
    define_function("sprig_splitn", 3..=3, |args| {
        let text = args.get_bytes(2)?;
        let parts = text.splitn_str(args.get_limit(1)?, args.get_bytes(0)?);
        build_indexed_map(args, parts)
    }),
    define_function("splitToMap", 3..=3, split_to_map),
    define_function("join", 2..=2, |args| join_values(args, args.get_list(1)?)),
    define_function("sprig_join", 2..=2, |args| {
        join_values(args, args.values[1].as_list().unwrap_or(&args.values[1..]))
    }),
    define_function("sprig_cat", 0..=VARIADIC, |args| {
        join_arguments(args, print_value)
    }),
    define_function("sprig_quote", 0..=VARIADIC, |args| {
        join_arguments(args, |output, value| {
            write_quoted(output, &format_value(value, output.budget)?)
        })
    }),
    define_function("sprig_squote", 0..=VARIADIC, |args| {
        join_arguments(args, |output, value| {
            print_formatted(output, b"'%v'", std::slice::from_ref(value))
        })
    }),
    define_function("sprig_toString", 1..=1, |args| {
        Ok(Value::String(format_value(&args.values[0], args.budget)?))
    }),
    define_function("indent", 2..=2, |args| {
        indent_lines(args, "", |line| !line.is_empty())
    }),
    define_function("sprig_indent", 2..=2, |args| {
        indent_lines(args, "", |_| true)
    }),
    define_function("sprig_nindent", 2..=2, |args| {
        indent_lines(args, "\n", |_| true)
    }),
    define_function("sprig_repeat", 2..=2, repeat_string),
    define_function("sprig_trunc", 2..=2, truncate_string),
    define_function("sprig_substr", 3..=3, get_substring),
    define_function("sprig_base", 1..=1, get_base_name),
];

/// Go maps each character to exactly one, so `ß` is unchanged, whereas Rust maps it to `SS`.
fn apply_case_mapping(original: char, mut mapped: impl ExactSizeIterator<Item = char>) -> char {
    if mapped.len() == 1 {
        mapped.next().unwrap_or(original)
    } else {
        original
    }
}

fn to_upper_char(character: char) -> char {
    apply_case_mapping(character, character.to_uppercase())
}

fn to_lower_char(character: char) -> char {
    apply_case_mapping(character, character.to_lowercase())
}

fn map_characters(args: &CallArguments, mut map_char: impl FnMut(char) -> char) -> FunctionResult {
    let mut mapped = String::new();
    for character in args.get_bytes_for_decoding(0)?.chars() {
        mapped.push(map_char(character));
    }
    args.budget.new_string(mapped)
}

/// Capitalizes the first letter of each Unicode word, which may contain single punctuation marks:
/// `It's 1St`.
fn to_title_case(args: &CallArguments) -> FunctionResult {
    let mut is_in_word = false;
    let mut follows_punctuation = false;
    map_characters(args, |character| {
        let mapped = if is_in_word {
            character
        } else {
            to_upper_char(character)
        };
        let is_cased = character.is_lowercase() || character.is_uppercase();
        let is_punctuation = "'’.:".contains(character);
        let continues_word = character.is_alphanumeric()
            || character == '_'
            || (is_punctuation && !follows_punctuation);
        is_in_word = is_cased || (is_in_word && continues_word);
        follows_punctuation = is_punctuation;
        mapped
    })
}

/// Capitalizes each character that follows whitespace or ASCII punctuation: `It'S 1st`.
fn to_sprig_title_case(args: &CallArguments) -> FunctionResult {
    let mut is_in_word = false;
    map_characters(args, |character| {
        let mapped = if is_in_word {
            character
        } else {
            to_upper_char(character)
        };
        is_in_word = if character.is_ascii() {
            character.is_alphanumeric() || character == '_'
        } else {
            !character.is_whitespace()
        };
        mapped
    })
}

fn trim_whitespace(args: &CallArguments) -> FunctionResult {
    args.budget.new_string(args.get_bytes(0)?.trim())
}

/// `trim CUTSET TEXT`
fn trim_cutset(args: &CallArguments) -> FunctionResult {
    args.budget.charge_steps(args.get_bytes(0)?.len())?;
    let cutset: BTreeSet<char> = args.get_bytes(0)?.chars().collect();
    let text = args.get_bytes_for_decoding(1)?;
    args.budget
        .new_string(text.trim_with(|character| cutset.contains(&character)))
}

fn trim_prefix(args: &CallArguments) -> FunctionResult {
    let text = args.get_bytes(1)?;
    let prefix: &[u8] = args.get_bytes(0)?;
    args.budget.new_string(text.trim_prefix(prefix))
}

fn trim_suffix(args: &CallArguments) -> FunctionResult {
    let text = args.get_bytes(1)?;
    let suffix: &[u8] = args.get_bytes(0)?;
    args.budget.new_string(text.trim_suffix(suffix))
}

fn remove_whitespace(args: &CallArguments) -> FunctionResult {
    let words = args.get_bytes_for_decoding(0)?.fields();
    args.budget
        .build_string(|output| output.push_joined("", words, |output, word| output.push(word)))
}

/// Calls `predicate` with the text, which is the second argument, and then the first argument.
fn test_substring(args: &CallArguments, predicate: fn(&[u8], &[u8]) -> bool) -> FunctionResult {
    let text = args.get_bytes(1)?;
    Ok(Value::Bool(predicate(text, args.get_bytes(0)?)))
}

/// Implements `strings.Split`, in which an empty `separator` splits `text` into characters.
fn split_string<'a>(
    text: &'a [u8],
    separator: &'a [u8],
) -> Box<dyn Iterator<Item = &'a [u8]> + 'a> {
    if separator.is_empty() {
        Box::new(text.char_indices().map(|(start, end, _)| &text[start..end]))
    } else {
        Box::new(text.split_str(separator))
    }
}

/// `replaceAll OLD NEW TEXT`
fn replace_all(args: &CallArguments) -> FunctionResult {
    let pattern = args.get_bytes(0)?;
    let replacement = args.get_bytes(1)?;
    let text = args.get_bytes(2)?;
    // An empty pattern also matches at both ends of the text.
    let outer_part: Option<&[u8]> = if pattern.is_empty() { Some(&[]) } else { None };
    let parts = outer_part
        .into_iter()
        .chain(split_string(text, pattern))
        .chain(outer_part);
    args.budget.build_string(|output| {
        output.push_joined(replacement, parts, |output, part| output.push(part))
    })
}

/// Returns a map of `parts`, with the keys `_0`, `_1` and so on.
fn build_indexed_map<'a>(
    args: &CallArguments,
    parts: impl Iterator<Item = &'a [u8]>,
) -> FunctionResult {
    let entries = parts
        .enumerate()
        .map(|(index, part)| Some((format!("_{index}"), part)));
    build_string_map(args, entries)
}

/// `splitToMap PAIR_SEPARATOR KEY_SEPARATOR TEXT`
fn split_to_map(args: &CallArguments) -> FunctionResult {
    let key_separator = args.get_bytes(1)?;
    let pairs = split_string(args.get_bytes_for_decoding(2)?.trim(), args.get_bytes(0)?);
    let entries = pairs.map(|pair| {
        // Starting a search scans the whole separator, which is not charged for each pair.
        if pair.len() < key_separator.len() {
            return None;
        }
        pair.split_once_str(key_separator)
    });
    build_string_map(args, entries)
}

/// Builds a map of strings. An entry that is `None` is charged for, and then skipped.
fn build_string_map<'a>(
    args: &CallArguments,
    entries: impl Iterator<Item = Option<(impl AsRef<[u8]>, &'a [u8])>>,
) -> FunctionResult {
    let map = args.budget.new_map(Value::empty_string())?;
    for entry in entries {
        args.budget.charge_steps(2)?;
        if let Some((key, value)) = entry {
            let key = args.budget.new_bytes(key)?;
            let value = args.budget.new_string(value)?;
            args.budget.insert_entry(&map, key, value)?;
        }
    }
    Ok(Value::Map(map))
}

/// Joins the non-nil `items`, with the first argument as the separator.
fn join_values(args: &CallArguments, items: &[Value]) -> FunctionResult {
    args.budget.charge_steps(items.len())?;
    let separator = args.get_bytes(0)?;
    let non_nil_items = items.iter().filter(|item| !item.is_nil());
    args.budget
        .build_string(|output| output.push_joined(separator, non_nil_items, print_value))
}

/// Writes each non-nil argument with `write_value`, separated by spaces.
fn join_arguments(
    args: &CallArguments,
    write_value: fn(&mut OutputBuffer, &Value) -> Result<(), ErrorKind>,
) -> FunctionResult {
    let non_nil_values = args.values.iter().filter(|value| !value.is_nil());
    args.budget
        .build_string(|output| output.push_joined(" ", non_nil_values, write_value))
}

/// `indent WIDTH TEXT`. The result starts with `prefix`.
fn indent_lines(
    args: &CallArguments,
    prefix: &str,
    should_indent: fn(&[u8]) -> bool,
) -> FunctionResult {
    let width = args.get_usize(0)?;
    args.budget.build_string(|output| {
        output.push(prefix)?;
        let lines = args.get_bytes(1)?.split_str("\n");
        output.push_joined("\n", lines, |output, line| {
            if should_indent(line) {
                output.push_repeated(" ", width)?;
            }
            output.push(line)
        })
    })
}

/// `sprig_repeat COUNT TEXT`
fn repeat_string(args: &CallArguments) -> FunctionResult {
    let text = args.get_bytes(1)?;
    let count = args.get_usize(0)?;
    args.budget
        .build_string(|output| output.push_repeated(text, count))
}

/// `sprig_trunc COUNT TEXT`. A negative count keeps the end of the text.
fn truncate_string(args: &CallArguments) -> FunctionResult {
    let count = args.get_int(0)?;
    let text = args.get_bytes(1)?;
    let length = count.unsigned_abs().min(text.len() as u64) as usize;
    let start = if count < 0 { text.len() - length } else { 0 };
    args.budget.new_string(&text[start..start + length])
}

/// `sprig_substr START END TEXT`. A negative bound means the respective end of the text.
fn get_substring(args: &CallArguments) -> FunctionResult {
    let text = args.get_bytes(2)?;
    let start = usize::try_from(args.get_int(0)?).unwrap_or(0);
    let end = args.get_limit(1)?.min(text.len());
    let substring = text
        .get(start..end)
        .ok_or(ErrorKind::InvalidOperand("the start is past the end"))?;
    args.budget.new_string(substring)
}

/// Implements `path.Base`.
fn get_base_name(args: &CallArguments) -> FunctionResult {
    let name = match args.get_str(0)? {
        "" => ".",
        path => path
            .rsplit('/')
            .find(|segment| !segment.is_empty())
            .unwrap_or("/"),
    };
    args.budget.new_string(name)
}
