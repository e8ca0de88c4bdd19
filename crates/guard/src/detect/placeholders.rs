//! Recognizes references: text that another tool replaces with the actual value.
//!
//! A generated password can contain the same punctuation, so each form must be well formed and have
//! a plausible identifier.

use super::key_names::is_secret_name;
use super::text::{contains_digit, starts_with_any, take_while};
use super::value_shape::{is_camel_case_boundary, is_readable_name};

/// The prefixes of references to secret stores, environments and program variables.
const REFERENCE_PREFIXES: &[&str] = &[
    "vault:",
    ">>vault:",
    "env:",
    "env.",
    "env/",
    "file:",
    "ref+",
    "secret:",
    "secrets.",
    "arn:",
    "ssm:",
    "os.environ",
    "process.env",
    "system.",
    "self.",
    "this.",
    "var.",
    "local.",
    "$env:",
    "$__",
];

/// The opening and closing delimiters of interpolations in shells and template languages.
const INTERPOLATION_DELIMITERS: [(&str, &str); 9] = [
    ("${", "}"),
    ("{{", "}}"),
    ("{%", "%}"),
    ("<%", "%>"),
    ("#{", "}"),
    ("%{", "}"),
    ("@{", "}"),
    ("{$", "}"),
    ("%(", ")s"),
];

/// The opening and closing delimiters of markers that a tool such as `sed` replaces.
const MARKER_DELIMITERS: [(&str, &str); 7] = [
    ("%", "%"),
    ("@", "@"),
    ("__", "__"),
    ("##", "##"),
    ("xx", "xx"),
    ("((", "))"),
    ("[", "]"),
];

/// Returns whether `value` is a reference. `lowercase` is its start in ASCII lowercase.
pub(super) fn is_reference(value: &str, lowercase: &str) -> bool {
    starts_with_any(lowercase, REFERENCE_PREFIXES)
        || has_interpolation(value)
        || has_command_substitution(value)
        || is_shell_variable(value)
        || is_yaml_alias_or_tag(value)
        || is_substitution_marker(value)
        || is_code_expression(value)
        || is_inline_collection(value)
        || has_encoding_scheme(lowercase)
}

fn is_identifier_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.".contains(&byte)
}

/// Returns whether `name` is a plausible identifier: in a single case, or a few camel-case words.
fn is_identifier(name: &str) -> bool {
    if name.is_empty() || !name.bytes().all(is_identifier_byte) {
        return false;
    }
    let is_mixed_case = name.contains(char::is_lowercase) && name.contains(char::is_uppercase);
    if !is_mixed_case {
        return true;
    }
    let boundary_count = name
        .as_bytes()
        .array_windows()
        .filter(|&&[left, right]| is_camel_case_boundary(left, right))
        .count();
    boundary_count * 4 < name.len() && !contains_digit(name)
}

/// The closing delimiter is optional, because a shell word ends at a space inside an interpolation.
fn has_interpolation(value: &str) -> bool {
    let has_delimiters = INTERPOLATION_DELIMITERS.iter().any(|(open, close)| {
        value
            .split_once(open)
            .is_some_and(|(_, rest)| rest.contains(close) || rest.is_empty() || is_identifier(rest))
    });
    has_delimiters || value == "%s"
}

/// Returns whether `value` contains `$(command)` or starts with `` `command` ``.
fn has_command_substitution(value: &str) -> bool {
    for (offset, open) in value.match_indices("$(") {
        if starts_with_command(&value[offset + open.len()..], offset == 0) {
            return true;
        }
    }
    if let Some(rest) = value.strip_prefix("$(") {
        return rest.ends_with(')') || rest.starts_with('<');
    }
    value
        .strip_prefix('`')
        .is_some_and(|rest| starts_with_command(rest.trim_end_matches('`'), true))
}

/// Returns whether `text` starts with a command name and a `)` or a space.
///
/// With `allows_unterminated`, the name may also end the text.
fn starts_with_command(text: &str, allows_unterminated: bool) -> bool {
    let name = take_while(text, |byte| {
        is_identifier_byte(byte) || b"-/".contains(&byte)
    });
    let rest = &text[name.len()..];
    let is_terminated = rest.starts_with([')', ' ']) || (allows_unterminated && rest.is_empty());
    is_terminated && is_identifier(&name.replace(['-', '/'], "_"))
}

/// Returns whether `value` is `$NAME`, optionally followed by a path or other variables.
fn is_shell_variable(value: &str) -> bool {
    let Some(rest) = value.trim_start_matches('\\').strip_prefix('$') else {
        return false;
    };
    let rest = rest.trim_start_matches('$');
    let name = take_while(rest, is_identifier_byte);
    let suffix = &rest[name.len()..];
    is_identifier(name)
        && suffix
            .bytes()
            .all(|byte| is_identifier_byte(byte) || b":/-$\"'".contains(&byte))
}

/// Returns whether `value` is `*name` or `!tag name`.
fn is_yaml_alias_or_tag(value: &str) -> bool {
    if let Some(alias) = value.strip_prefix('*') {
        return is_readable_name(alias);
    }
    let Some(rest) = value.strip_prefix('!') else {
        return false;
    };
    rest.split_once(' ')
        .is_some_and(|(tag, _)| is_readable_name(tag))
}

/// Returns whether `value` is a marker such as `%NAME%`, or a bare name such as `DB_PASSWORD`.
fn is_substitution_marker(value: &str) -> bool {
    let is_delimited = MARKER_DELIMITERS.iter().any(|(open, close)| {
        value.strip_circumfix(open, close).is_some_and(|name| {
            is_identifier(&name.trim_matches(['%', '@']).replace(['-', ' '], "_"))
        })
    });
    is_delimited
        || (value.contains('_')
            && value
                .bytes()
                .all(|byte| byte.is_ascii_uppercase() || byte == b'_'))
}

/// Returns whether `value` is a call, an index expression or a field such as `config.password`.
fn is_code_expression(value: &str) -> bool {
    let name = take_while(value, is_identifier_byte);
    if name.len() <= 2 || !is_identifier(name) || !is_readable_name(name) {
        return false;
    }
    let rest = &value[name.len()..];
    if rest.is_empty() {
        return name
            .rsplit_once('.')
            .is_some_and(|(_, field)| is_secret_name(field));
    }
    let Some(arguments) = rest.strip_prefix(['(', '[']) else {
        return false;
    };
    // A value such as `Summer(2024)` is a password.
    let is_capitalized_word =
        name.starts_with(char::is_uppercase) && name.chars().skip(1).all(char::is_lowercase);
    if is_capitalized_word {
        return false;
    }
    // A shell word ends at the first quote or space in the arguments.
    let is_truncated_call = name.starts_with(char::is_lowercase)
        && (arguments.is_empty() || is_identifier(arguments.trim_end_matches([',', '('])));
    arguments.ends_with([')', ']']) || is_truncated_call
}

/// Returns whether `value` is a mapping or a list in JSON or YAML flow syntax.
fn is_inline_collection(value: &str) -> bool {
    let Some(rest) = value.strip_prefix(['{', '[']) else {
        return false;
    };
    rest.starts_with(['"', '\'', ' ', '{']) || (rest.ends_with(['}', ']']) && rest.contains(": "))
}

/// Returns whether a value starts with a scheme such as `{SSHA}`. Spring's `{noop}` is plaintext.
fn has_encoding_scheme(lowercase: &str) -> bool {
    let Some(rest) = lowercase.strip_prefix('{') else {
        return false;
    };
    rest.split_once('}')
        .is_some_and(|(scheme, _)| is_readable_name(scheme) && scheme != "noop")
}
