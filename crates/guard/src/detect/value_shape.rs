//! Distinguishes generated values from human-chosen names by their characters.

use super::text::contains_digit;

/// Returns whether `value` appears to be randomly generated.
///
/// Such a value is long, and alternates between digits, uppercase and lowercase more than words do.
pub(super) fn is_random(value: &str) -> bool {
    if value.len() < 16 || value.contains(char::is_whitespace) {
        return false;
    }
    let hex_digits = value.trim_prefix("0x");
    if hex_digits
        .bytes()
        .all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    {
        return hex_digits.len() >= 24 || hex_digits.bytes().any(|byte| byte.is_ascii_alphabetic());
    }

    let mut pair_count = 0_usize;
    let mut transition_count = 0;
    for &[left, right] in value.as_bytes().array_windows() {
        if !left.is_ascii_alphanumeric() || !right.is_ascii_alphanumeric() {
            continue;
        }
        pair_count += 1;
        if is_camel_case_boundary(left, right) || left.is_ascii_digit() != right.is_ascii_digit() {
            transition_count += 1;
        }
    }
    let max_pairs_per_transition = if contains_digit(value) { 6 } else { 4 };
    transition_count >= 4 && transition_count * max_pairs_per_transition >= pair_count
}

pub(super) fn is_camel_case_boundary(left: u8, right: u8) -> bool {
    left.is_ascii_lowercase() && right.is_ascii_uppercase()
}

/// Returns whether `value` consists of words and separators, like the name of an object.
pub(super) fn is_readable_name(value: &str) -> bool {
    value
        .split(['-', '_', '.', '/', ':', ','])
        .all(is_name_segment)
        && !is_random(value)
}

/// Returns whether `segment` is a word with up to two trailing digits, or a short number.
fn is_name_segment(segment: &str) -> bool {
    let letters = segment.trim_end_matches(|last: char| last.is_ascii_digit());
    let digit_count = segment.len() - letters.len();
    let max_digit_count = if letters.is_empty() { 4 } else { 2 };
    let is_word =
        digit_count <= max_digit_count && letters.bytes().all(|byte| byte.is_ascii_alphabetic());
    is_word || matches!(segment, "k8s" | "k3s" | "e2e" | "p2p")
}
