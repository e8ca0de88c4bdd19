//! Go's `strconv` package: integer literals, float formats and quoted strings.

use bstr::ByteSlice;

use crate::budget::OutputBuffer;
use crate::error::ErrorKind;

/// Parses an integer in Go's literal syntax: `-12`, `0x1f`, `0b11`, `0o17`, `017` or `1_000`.
pub(crate) fn parse_integer(text: &str) -> Option<i64> {
    let unsigned = text.trim_prefix(['+', '-']);
    if !unsigned.starts_with(|first: char| first.is_ascii_digit()) || unsigned.contains(['+', '-'])
    {
        return None;
    }
    let unsigned = unsigned.replace('_', "");
    let (digits, radix) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&unsigned[2..], 16),
        [b'0', b'o' | b'O', ..] => (&unsigned[2..], 8),
        [b'0', b'b' | b'B', ..] => (&unsigned[2..], 2),
        [b'0', ..] => (&unsigned[..], 8),
        _ => (&unsigned[..], 10),
    };
    let magnitude = i128::from_str_radix(digits, radix).ok()?;
    let value = if text.starts_with('-') {
        -magnitude
    } else {
        magnitude
    };
    value.try_into().ok()
}

/// Formats a finite `value` as `%e` does, and also returns the exponent.
pub(crate) fn format_scientific(value: f64, precision: Option<usize>) -> (String, i32) {
    let text = match precision {
        Some(precision) => format!("{value:.precision$e}"),
        None => format!("{value:e}"),
    };
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    let exponent: i32 = exponent.parse().unwrap_or(0);
    (format!("{mantissa}e{exponent:+03}"), exponent)
}

/// Formats a finite `value` as `%g` does: rounded to `precision` digits, in the shortest form.
pub(crate) fn format_general(value: f64, precision: Option<usize>) -> String {
    let digit_count = precision.map(|precision| precision.max(1));
    let rounded = match digit_count {
        Some(digit_count) => {
            let (text, _) = format_scientific(value, Some(digit_count - 1));
            text.parse().unwrap_or(value)
        }
        None => value,
    };
    let (scientific, exponent) = format_scientific(rounded, None);
    let decimal_exponents = -4..digit_count.unwrap_or(6) as i32;
    if decimal_exponents.contains(&exponent) {
        rounded.to_string()
    } else {
        scientific
    }
}

/// Implements `strconv.Quote`.
pub(crate) fn write_quoted(output: &mut OutputBuffer, bytes: &[u8]) -> Result<(), ErrorKind> {
    output.budget.charge_decode(bytes)?;
    output.push("\"")?;
    for (start, end, character) in bytes.char_indices() {
        let encoded = &bytes[start..end];
        let is_valid_utf8 =
            character != char::REPLACEMENT_CHARACTER || encoded == "\u{fffd}".as_bytes();
        if is_valid_utf8 && !matches!(character, '"' | '\\') && is_printable(character) {
            output.push(encoded)?;
            continue;
        }
        output.budget.charge_steps(1)?;
        let escape = if let Some(letter) = find_escape_letter(character) {
            format!("\\{letter}")
        } else if character.is_ascii() || !is_valid_utf8 {
            encoded
                .iter()
                .map(|byte| format!("\\x{byte:02x}"))
                .collect()
        } else if character <= '\u{ffff}' {
            format!("\\u{:04x}", character as u32)
        } else {
            format!("\\U{:08x}", character as u32)
        };
        output.push(escape)?;
    }
    output.push("\"")
}

/// Returns the character after the backslash, if `character` has an escape such as `\n`.
pub(crate) fn find_escape_letter(character: char) -> Option<char> {
    match character {
        '"' | '\\' => Some(character),
        '\x07' => Some('a'),
        '\x08' => Some('b'),
        '\t' => Some('t'),
        '\n' => Some('n'),
        '\x0b' => Some('v'),
        '\x0c' => Some('f'),
        '\r' => Some('r'),
        _ => None,
    }
}

/// Implements `strconv.IsPrint`.
pub(crate) fn is_printable(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // `escape_debug` escapes the same characters as Go, and also a leading combining mark, which
    // the prefix prevents.
    character.is_alphanumeric() || format!("a{character}").escape_debug().count() == 2
}
