//! Detects sensitive values in text, with no knowledge of Kubernetes.
//!
//! A value is sensitive because of its format (`token_patterns`) or because of the name that it is
//! assigned to (`key_names`), unless it is evidently not a secret (`values`). `key_value_pairs` and
//! `cli_arguments` locate such names inside files and command lines.

mod binary;
mod cli_arguments;
mod detection;
mod key_names;
mod key_value_pairs;
mod placeholders;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod token_patterns;
mod value_shape;
mod values;

use std::ops::Range;

pub(crate) use self::binary::scan_binary;
pub use self::detection::Detection;
use self::detection::merge_overlapping;
pub use self::key_names::is_secret_name;
use self::key_names::{NameContext, classify_name};
pub(crate) use self::values::is_literal;

/// Scans the value of an environment variable or of a ConfigMap key, which may be a whole file.
///
/// The detections are sorted by position and do not overlap.
pub fn scan_value(name: &str, value: &str) -> Vec<Detection> {
    let mut detections = Vec::new();
    token_patterns::scan_tokens(value, &mut detections);

    let trimmed = value.trim();
    let secret_name = classify_name(name, NameContext::TopLevel);
    if !trimmed.contains('\n')
        && let Some(secret_name) = secret_name
        && let Some(secret) = values::extract_secret(secret_name.requirement, trimmed)
        && (detections.is_empty() || !trimmed.contains(' '))
        && !key_value_pairs::is_key_value_pair(trimmed)
    {
        detections.push(Detection::from_substring(
            value,
            secret,
            secret_name.description,
        ));
    }

    let mut positional = Vec::new();
    cli_arguments::scan_commands(value, &mut positional);
    cli_arguments::scan_account_file(name, value, &mut positional);
    let known_secrets = merge_overlapping([&detections[..], &positional].concat());
    key_value_pairs::scan_pairs(name, value, &known_secrets, &mut detections);
    detections.extend(positional);

    if detections.is_empty() {
        if let Some(secret_name) = secret_name
            && let Some(key) = values::extract_json_key(trimmed)
        {
            detections.push(Detection::from_substring(
                value,
                key,
                secret_name.description,
            ));
        } else if let Some(password) = token_patterns::extract_address_password(trimmed) {
            detections.push(Detection::from_substring(
                value,
                password,
                "a password in an address",
            ));
        }
    }
    merge_overlapping(detections)
}

/// Scans a command and its arguments.
///
/// Returns each detection with the index of its argument. The range is relative to that argument.
pub(crate) fn scan_command(arguments: &[&str]) -> Vec<(usize, Detection)> {
    let mut command_line = String::new();
    let mut offsets = Vec::new();
    for argument in arguments {
        // A script starts on a new line, so that its first line is scanned like the others.
        let is_script = argument.contains(char::is_whitespace);
        command_line.push(if is_script { '\n' } else { ' ' });
        offsets.push(command_line.len());
        command_line.push_str(argument);
    }

    let mut detections = Vec::new();
    for Detection { range, description } in scan_value("", &command_line) {
        let started_count = offsets.partition_point(|offset| *offset <= range.start);
        let Some(index) = started_count.checked_sub(1) else {
            continue;
        };
        let offset = offsets[index];
        let range = adjust_range_end(arguments[index], range.start - offset..range.end - offset);
        if !range.is_empty() {
            detections.push((index, Detection { range, description }));
        }
    }
    detections.dedup_by(|(index, detection), (previous_index, previous)| {
        index == previous_index && detection.range.start < previous.range.end
    });
    detections
}

/// Adjusts the end of `range`, which was found with shell syntax, to the value in `argument`.
fn adjust_range_end(argument: &str, range: Range<usize>) -> Range<usize> {
    // No shell parses an argument such as `--password=it's`, so the value extends to its end.
    let is_flag_value = argument.starts_with('-')
        && argument
            .find('=')
            .is_some_and(|index| index + 1 == range.start)
        && !argument.contains([' ', '\n']);
    let is_whole_argument = range.start == 0 && !argument.contains(['=', ' ', '\n']);
    if is_flag_value || is_whole_argument {
        range.start..argument.len()
    } else {
        range.start..range.end.min(argument.len())
    }
}
