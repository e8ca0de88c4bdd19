//! Terminal styles. `anstream` strips them if the output is not a terminal, or if `NO_COLOR` is
//! set.

use std::fmt::Display;

/// A text style. Each discriminant is an ANSI SGR code.
#[derive(Clone, Copy)]
pub(super) enum TextStyle {
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

impl TextStyle {
    /// Returns `text`, sanitized and enclosed in this style's escape sequences.
    pub(super) fn apply_to(self, text: impl Display) -> String {
        format!("\x1b[{}m{}\x1b[0m", self as u8, sanitize_text(text))
    }
}

/// Replaces control characters, so that text from a manifest cannot move the cursor.
pub(super) fn sanitize_text(text: impl Display) -> String {
    let is_unsafe = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    text.to_string().replace(is_unsafe, "\u{fffd}")
}

/// Also replaces newlines, so that text from a manifest cannot add a line to the output.
pub(super) fn sanitize_line(text: impl Display) -> String {
    sanitize_text(text).replace('\n', " ")
}
