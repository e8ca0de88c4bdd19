//! The encodings that a Helm template can apply to a value.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use keymount_common::json::encode_string;
use percent_encoding::percent_decode_str;
use serde_json::Value;

/// The length from which a value is unlikely to occur in other text by coincidence.
pub(super) const MIN_DISTINCTIVE_BYTES: usize = 8;

/// The length from which one line of a multi-line value is tracked separately.
const MIN_TRACKED_LINE_BYTES: usize = 32;

/// Returns the strings that reveal `value` if they occur in the output of a render.
pub(super) fn list_encodings(value: &[u8]) -> Vec<String> {
    let trimmed = value.trim_ascii();
    let is_short = trimmed.len() < MIN_DISTINCTIVE_BYTES;

    let base64 = BASE64_STANDARD.encode(value);
    let mut encodings = vec![base64.trim_end_matches('=').to_owned()];
    if is_short {
        encodings.push(BASE64_STANDARD_NO_PAD.encode(&base64));
    } else {
        encodings.extend(iter_base64_substrings(base64.as_bytes()));
        encodings.extend(iter_base64_substrings(trimmed));
    }

    if let Ok(text) = str::from_utf8(trimmed) {
        encodings.extend(list_escaped_forms(text));
        if !is_short && let Some(float) = format_as_helm_float(text) {
            encodings.push(float);
        }
        // Indenting a PEM key changes the value, but not its individual lines.
        for line in text.lines().map(str::trim) {
            if line.len() >= MIN_TRACKED_LINE_BYTES && !line.contains(' ') {
                encodings.push(line.to_owned());
            }
        }
    }
    encodings.sort();
    encodings.dedup();
    encodings
}

/// Returns `text` with URL encoding or YAML line folding reversed, where either may apply.
pub(super) fn list_decodings(text: &str) -> Vec<String> {
    let decode_percent = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut decodings = Vec::new();
    if text.contains(['%', '+']) {
        decodings.push(decode_percent(text));
        decodings.push(decode_percent(&text.replace('+', " ")));
    }
    if text.contains('\n') {
        decodings.push(collapse_whitespace(text));
    }
    decodings
}

/// Returns `text` itself, and its forms inside JSON, YAML and HTML.
fn list_escaped_forms(text: &str) -> [String; 6] {
    let strip_quotes = |quoted: &str| quoted[1..quoted.len() - 1].to_owned();
    let mut go_json = String::new();
    encode_string(text, &mut go_json);
    let standard_json = Value::from(text).to_string();
    let yaml_single_quoted = text.replace('\'', "''");
    [
        text.to_owned(),
        strip_quotes(&go_json),
        strip_quotes(&standard_json),
        yaml_single_quoted,
        collapse_whitespace(text),
        escape_html(text),
    ]
}

fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&#34;")
        .replace('\'', "&#39;")
}

/// Normalizes whitespace, because `toYaml` folds a long value at its spaces.
fn collapse_whitespace(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// Formats an integer as Helm does, which parses it as a float and prints it with an exponent.
fn format_as_helm_float(text: &str) -> Option<String> {
    let scientific = format!("{:e}", text.parse::<u64>().ok()? as f64);
    let (mantissa, exponent) = scientific.split_once('e')?;
    Some(format!("{mantissa}e+{exponent:0>2}"))
}

/// Iterates over the substrings that the Base64 encoding of any data containing `value` must have.
///
/// There is one for each alphabet, and each of the three alignments of `value` in a Base64 group.
fn iter_base64_substrings(value: &[u8]) -> impl Iterator<Item = String> {
    (0..3).flat_map(move |padding_length: usize| {
        let padded = [&[0; 2][..padding_length], value].concat();
        // Only these digits are independent of the surrounding bytes.
        let stable_digits = (padding_length * 8).div_ceil(6)..padded.len() * 8 / 6;
        [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD]
            .map(|engine| engine.encode(&padded)[stable_digits.clone()].to_owned())
    })
}
