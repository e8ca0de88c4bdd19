//! Selects the parts of a variable or an argument to store in Vault, so that the process receives
//! the same text as before.

use std::ops::Range;

use keymount_env::has_reference;

/// A part of a string that a reference replaces.
pub(super) struct ReplacedSubstring {
    pub(super) range: Range<usize>,
    /// The text after kubelet's expansion, which is the value to store.
    pub(super) value: String,
}

/// One character, `$$` or `$(NAME)`.
struct ExpansionToken<'a> {
    range: Range<usize>,
    /// The text after kubelet's expansion, or `None` for a `$(NAME)` that kubelet may replace.
    expanded: Option<&'a str>,
}

/// Extends `secret` to the end of `text`, if `text` is one word and `secret` starts at its
/// beginning or after its first `=`. No shell parses such a word, so a quote does not end it.
pub(super) fn extend_secret_range(text: &str, secret: Range<usize>) -> Range<usize> {
    let starts_value = secret.start == 0 || text.find('=') == Some(secret.start - 1);
    let is_single_word = !text.contains(char::is_whitespace) && !has_reference(text);
    if starts_value && is_single_word {
        secret.start..text.len()
    } else {
        secret
    }
}

fn tokenize_text<'a>(
    text: &'a str,
    may_be_defined: &dyn Fn(&str) -> bool,
) -> Vec<ExpansionToken<'a>> {
    let mut tokens = Vec::new();
    let mut offset = 0;
    while let Some(character) = text[offset..].chars().next() {
        let rest = &text[offset..];
        let variable = rest
            .strip_prefix("$(")
            .and_then(|inner| inner.split_once(')'));
        let (length, expanded) = match variable {
            Some((name, _)) => {
                let length = name.len() + "$()".len();
                (
                    length,
                    if may_be_defined(name) {
                        None
                    } else {
                        Some(&rest[..length])
                    },
                )
            }
            None if rest.starts_with("$$") => ("$$".len(), Some("$")),
            None => (character.len_utf8(), Some(&rest[..character.len_utf8()])),
        };
        tokens.push(ExpansionToken {
            range: offset..offset + length,
            expanded,
        });
        offset += length;
    }
    tokens
}

/// Returns the parts of `text` that cover `secret_ranges`, except for the variables in them.
///
/// With `prefers_whole_text`, a `text` without variables and references is one part.
pub(super) fn select_replaced_parts(
    text: &str,
    secret_ranges: &[Range<usize>],
    prefers_whole_text: bool,
    may_be_defined: &dyn Fn(&str) -> bool,
) -> Vec<ReplacedSubstring> {
    let tokens = tokenize_text(text, may_be_defined);
    let replaces_whole_text = prefers_whole_text
        && !has_reference(text)
        && tokens.iter().all(|token| token.expanded.is_some());
    let mut parts: Vec<ReplacedSubstring> = Vec::new();
    for ExpansionToken { range, expanded } in tokens {
        let Some(expanded) = expanded else { continue };
        // A `$` directly before a secret is replaced too, or it would form `$$` with the reference.
        let next_non_dollar = text.len() - text[range.start..].trim_start_matches('$').len();
        let end = range.end.max(next_non_dollar + 1);
        let overlaps_secret = secret_ranges
            .iter()
            .any(|secret| secret.start < end && range.start < secret.end);
        if !replaces_whole_text && !overlaps_secret {
            continue;
        }
        match parts.last_mut() {
            Some(previous) if previous.range.end == range.start => {
                previous.range.end = range.end;
                previous.value += expanded;
            }
            _ => parts.push(ReplacedSubstring {
                range,
                value: expanded.into(),
            }),
        }
    }
    parts
}
