//! Bounded slicing and searching, shared by the scanners.
//!
//! A scanner reads a fixed number of bytes around each match, so one long line takes linear time.

use aho_corasick::{AhoCorasick, MatchKind};
use keymount_common::text::truncate_bytes;

const MAX_LOOKBEHIND_BYTES: usize = 1024;
const MAX_LOOKAHEAD_BYTES: usize = 8 * 1024;

/// Returns the text between the start of the line and `offset`, up to [`MAX_LOOKBEHIND_BYTES`].
pub(super) fn get_line_prefix(text: &str, offset: usize) -> &str {
    let start = text.ceil_char_boundary(offset.saturating_sub(MAX_LOOKBEHIND_BYTES));
    let window = &text[start..offset];
    match memchr::memrchr(b'\n', window.as_bytes()) {
        Some(newline) => &window[newline + 1..],
        None => window,
    }
}

/// Truncates `text` to the maximum length that is searched for a value.
pub(super) fn limit_lookahead(text: &str) -> &str {
    truncate_bytes(text, MAX_LOOKAHEAD_BYTES)
}

/// Returns the first line of `text`, up to [`MAX_LOOKAHEAD_BYTES`].
pub(super) fn get_first_line(text: &str) -> &str {
    let text = limit_lookahead(text);
    memchr::memchr2(b'\n', b'\r', text.as_bytes()).map_or(text, |end| &text[..end])
}

/// Returns whether the text that follows `line_prefix` is in a comment.
///
/// Default configuration files have many sample credentials in comments.
pub(super) fn is_in_comment(line_prefix: &str) -> bool {
    const COMMENT_MARKERS: [&str; 7] = ["#", "//", ";", "-- ", "<!--", "* ", "/*"];
    let line_prefix = line_prefix.trim_ascii_start();
    starts_with_any(line_prefix, &COMMENT_MARKERS) || line_prefix.contains(" # ")
}

/// Returns the longest prefix of `text` whose bytes satisfy `predicate`.
///
/// `predicate` must give the same result for all non-ASCII bytes, so that no character is split.
pub(super) fn take_while(text: &str, predicate: impl Fn(u8) -> bool) -> &str {
    let end = text.bytes().position(|byte| !predicate(byte));
    &text[..end.unwrap_or(text.len())]
}

#[inline]
pub(super) fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

#[inline]
pub(super) fn ends_with_any(text: &str, suffixes: &[&str]) -> bool {
    suffixes.iter().any(|suffix| text.ends_with(suffix))
}

#[inline]
pub(super) fn contains_any(text: &str, substrings: &[&str]) -> bool {
    substrings.iter().any(|substring| text.contains(substring))
}

pub(super) fn contains_digit(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_digit())
}

/// Whether a searcher distinguishes ASCII case.
#[derive(PartialEq)]
pub(super) enum CaseSensitivity {
    Sensitive,
    Insensitive,
}

/// Builds a searcher that reports the leftmost, longest match of `patterns`.
pub(super) fn build_searcher<'a>(
    patterns: impl IntoIterator<Item = &'a str>,
    case: CaseSensitivity,
) -> AhoCorasick {
    AhoCorasick::builder()
        .ascii_case_insensitive(case == CaseSensitivity::Insensitive)
        .match_kind(MatchKind::LeftmostLongest)
        .build(patterns)
        .expect("the patterns are constants")
}
