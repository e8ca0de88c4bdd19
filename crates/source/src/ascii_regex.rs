//! Regular expressions with ASCII character classes.

use regex::Regex;

/// Compiles a constant `pattern`, restricting `\w`, `\d` and `\b` to ASCII.
pub(crate) fn compile_ascii_regex(pattern: &str) -> Regex {
    let ascii_pattern = pattern
        .replace(r"\w", "[0-9A-Za-z_]")
        .replace(r"\d", "[0-9]")
        .replace(r"\b", r"(?-u:\b)");
    Regex::new(&ascii_pattern).expect("the pattern is a constant")
}
