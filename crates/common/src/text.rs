//! String functions for messages, object names and user input.

use std::borrow::Cow;
use std::error::Error;

/// The number of bytes of a user-supplied name that are compared or shown.
const MAX_NAME_BYTES: usize = 64;

/// The number of names that [`format_quoted_list`] shows.
const MAX_LISTED_NAMES: usize = 20;

/// The length of the result of [`compute_stable_digest`].
const DIGEST_HEX_DIGITS: usize = 16;

/// Returns the candidate that `name` is most likely a misspelling of.
pub fn find_closest_match<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let name = truncate_bytes(name, MAX_NAME_BYTES).to_lowercase();
    let compute_similarity = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        strsim::normalized_damerau_levenshtein(&name, &candidate)
            + strsim::sorensen_dice(&name, &candidate)
    };
    candidates
        .into_iter()
        .map(|candidate| (compute_similarity(candidate), candidate))
        .max_by(|(left, _), (right, _)| left.total_cmp(right))
        .map(|(_, candidate)| candidate)
}

/// Returns the longest prefix of `text` of at most `max_bytes` that ends at a character boundary.
pub fn truncate_bytes(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Formats `names` for a message: the first 20 in quotes, then the count of the rest.
pub fn format_quoted_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let quoted: Vec<_> = names
        .by_ref()
        .take(MAX_LISTED_NAMES)
        .map(|name| format!("{:?}", truncate_bytes(name, MAX_NAME_BYTES)))
        .collect();
    match names.count() {
        0 if quoted.is_empty() => "none".to_owned(),
        0 => quoted.join(", "),
        omitted_count => format!("{} and {omitted_count} more", quoted.join(", ")),
    }
}

/// Returns the message of the innermost source of `error`, which is the most specific one.
pub fn format_root_cause(error: &(dyn Error + 'static)) -> String {
    let mut root_cause = error;
    while let Some(source) = root_cause.source() {
        root_cause = source;
    }
    root_cause.to_string()
}

/// Returns the first 16 hex digits of the SHA-256 of `text`.
///
/// The result is persisted, so the algorithm must not change. Do not pass a secret value: its
/// digest would allow offline guessing.
pub fn compute_stable_digest(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    hex::encode(&digest.as_ref()[..DIGEST_HEX_DIGITS / 2])
}

/// Returns `name` if it has at most `max_bytes`, and otherwise a prefix followed by its digest.
pub fn shorten_name(name: &str, max_bytes: usize) -> String {
    if name.len() <= max_bytes {
        return name.to_owned();
    }
    let prefix = truncate_bytes(name, max_bytes - "-".len() - DIGEST_HEX_DIGITS);
    let prefix = prefix.trim_end_matches(['.', '-']);
    format!("{prefix}-{}", compute_stable_digest(name))
}

/// Parses a boolean in the syntax of Go's `strconv.ParseBool` or of YAML 1.1.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "t" | "true" | "yes" | "on" => Some(true),
        "0" | "f" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// The bytes are not valid in the encoding that they declare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the text is not valid UTF-8")]
pub struct InvalidEncoding;

/// Decodes a user's file: UTF-8, or the encoding of its byte order mark, which is removed.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, InvalidEncoding> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    if has_errors {
        Err(InvalidEncoding)
    } else {
        Ok(text)
    }
}

/// Like [`decode_text`], but replaces invalid sequences with U+FFFD.
pub fn decode_text_lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
