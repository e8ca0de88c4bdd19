//! Warnings about unknown parameters and annotations.

use keymount_common::text;

/// Finding the closest match is slow, so a manifest gets no more warnings than a user would read.
const MAX_WARNINGS: usize = 100;

/// Warns that `name` is not one of `known_names`. `kind` says what it is, such as "parameter".
pub(crate) fn warn_unknown_name(
    warnings: &mut Vec<String>,
    kind: &str,
    name: &str,
    known_names: &[&str],
) {
    if warnings.len() >= MAX_WARNINGS {
        return;
    }
    let suggestion =
        text::find_closest_match(name, known_names.iter().copied()).unwrap_or_default();
    let name = text::truncate_bytes(name, 64);
    warnings.push(format!(
        "{kind} {name:?} is unknown and has no effect; did you mean {suggestion:?}?"
    ));
}
