//! Redaction of a Secret's values from the API server's error messages.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keymount_common::object::str_or_empty;
use serde_json::Value;

/// The phrases after which the API server quotes parts of a request body.
const QUOTE_MARKERS: [&str; 4] = [
    ", got ",
    "invalid character",
    "Invalid value: \"{",
    "Invalid value: \"map[",
];
/// Shorter values would match ordinary words of the message.
const MIN_REDACTED_VALUE_BYTES: usize = 4;

/// Returns `message` without what it quotes of `secret`.
pub(crate) fn redact_secret_values(message: &str, secret: &Value) -> String {
    let quote_start = QUOTE_MARKERS
        .iter()
        .filter_map(|marker| message.find(marker))
        .min();
    let mut redacted = message[..quote_start.unwrap_or(message.len())]
        .trim_end_matches([':', ' '])
        .to_owned();
    for (_, value) in secret["data"].as_object().into_iter().flatten() {
        let encoded = str_or_empty(value);
        let decoded =
            String::from_utf8_lossy_owned(BASE64_STANDARD.decode(encoded).unwrap_or_default());
        for form in [encoded, decoded.trim()] {
            if form.len() >= MIN_REDACTED_VALUE_BYTES {
                redacted = redacted.replace(form, "(hidden)");
            }
        }
    }
    redacted
}
