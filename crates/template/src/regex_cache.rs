//! Compiles Go regular expressions within the render budget, and caches them for one render.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use regex::bytes::{Regex, RegexBuilder};

use crate::budget::RenderBudget;
use crate::error::ErrorKind;
use crate::limits::{LimitExceeded, MAX_PATTERN_BYTES};

/// The `regex` crate does not report the size of a compiled pattern, so these limits are tried in
/// turn, and the first that suffices is the estimate.
const SIZE_LIMITS_KIB: [usize; 4] = [1, 4, 16, 64];
const DFA_CACHE_BYTES: usize = 32 << 10;
const MAX_NESTING: u32 = 32;
const STEPS_PER_COMPILATION: usize = 2_000;
const STEPS_PER_PATTERN_BYTE: usize = 10;
/// Case-folding a character class may visit every code point.
const STEPS_PER_UNICODE_CLASS: usize = 25_000;

/// A compiled regular expression and its worst-case search cost.
#[derive(Clone)]
pub(crate) struct CompiledPattern {
    pub(crate) regex: Rc<Regex>,
    pub(crate) steps_per_text_byte: usize,
}

/// The regular expressions of one render.
#[derive(Default)]
pub(crate) struct RegexCache {
    patterns: RefCell<HashMap<String, CompiledPattern>>,
    /// The total time spent iterating over matches.
    pub(crate) search_time: Cell<Duration>,
}

impl RegexCache {
    /// Returns the compiled form of `pattern`, which has Go's syntax.
    pub(crate) fn compile_pattern(
        &self,
        pattern: &str,
        budget: &RenderBudget,
    ) -> Result<CompiledPattern, ErrorKind> {
        if let Some(compiled) = self.patterns.borrow().get(pattern) {
            return Ok(compiled.clone());
        }
        let compiled = compile_within_limits(pattern, budget)?;
        self.patterns
            .borrow_mut()
            .insert(pattern.into(), compiled.clone());
        Ok(compiled)
    }
}

fn compile_within_limits(
    pattern: &str,
    budget: &RenderBudget,
) -> Result<CompiledPattern, ErrorKind> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(LimitExceeded::Pattern.into());
    }
    let steps_per_attempt = STEPS_PER_COMPILATION
        + STEPS_PER_PATTERN_BYTE * pattern.len()
        + STEPS_PER_UNICODE_CLASS * count_unicode_classes(pattern);
    let mut builder = RegexBuilder::new(&translate_go_pattern(pattern));
    builder
        .dfa_size_limit(DFA_CACHE_BYTES)
        .nest_limit(MAX_NESTING);

    for size_kib in SIZE_LIMITS_KIB {
        budget.charge_steps(steps_per_attempt)?;
        let size_bytes = size_kib << 10;
        match builder.size_limit(size_bytes).build() {
            Ok(regex) => {
                budget.charge_memory(2 * (DFA_CACHE_BYTES + size_bytes))?;
                // A search copies the position of every capture group in every state.
                let steps_per_text_byte = size_kib * regex.captures_len().div_ceil(16);
                return Ok(CompiledPattern {
                    regex: Rc::new(regex),
                    steps_per_text_byte,
                });
            }
            Err(regex::Error::CompiledTooBig(_)) => {}
            Err(_) => {
                return Err(ErrorKind::InvalidOperand(
                    "the regular expression is not valid",
                ));
            }
        }
    }
    Err(LimitExceeded::Pattern.into())
}

/// Returns an upper bound on the classes that may span much of Unicode and be case-folded.
fn count_unicode_classes(pattern: &str) -> usize {
    let property_count = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
    let sets_flags = pattern
        .split("(?")
        .skip(1)
        .any(|group| group.starts_with(['i', 'm', 's', 'u', 'x', 'U', 'R']));
    if !sets_flags {
        return property_count.div_ceil(8);
    }
    let may_be_non_ascii =
        |range_end: &&str| range_end.starts_with(|first: char| first == '\\' || !first.is_ascii());
    property_count + pattern.split('-').skip(1).filter(may_be_non_ascii).count()
}

/// Translates Go's regular expression syntax to that of the `regex` crate.
///
/// In Go, `\d`, `\s`, `\w` and `\b` match only ASCII, and character classes have no set operators.
fn translate_go_pattern(pattern: &str) -> String {
    let mut translated = String::new();
    // The offset in `translated` of the first member of the current character class.
    let mut class_start = None;
    let mut rest = pattern;
    while let Some(length) = measure_next_token(rest, class_start.is_some()) {
        let (token, tail) = rest.split_at(length);
        rest = tail;
        let is_brace_operator = tail.starts_with(|first: char| first.is_ascii_digit())
            || translated.ends_with(['p', 'P', 'x']);
        match (token, class_start) {
            ("[" | "[^", None) => class_start = Some(translated.len() + length),
            // A `]` in the first position is a member of the class.
            ("]", Some(start)) if translated.len() > start => class_start = None,
            ("[" | "&" | "~", Some(_)) => translated.push('\\'),
            ("{", None) if !is_brace_operator => translated.push('\\'),
            _ => {}
        }
        translated.push_str(translate_escape(token));
    }
    translated
}

/// Returns the length of the escape, class opener, POSIX class or character that starts `pattern`.
fn measure_next_token(pattern: &str, is_in_class: bool) -> Option<usize> {
    let mut characters = pattern.chars();
    let length = match characters.next()? {
        '\\' => 1 + characters.next().map_or(0, char::len_utf8),
        '[' if is_in_class && pattern.starts_with("[:") => {
            pattern.find(":]").map_or(1, |end| end + 2)
        }
        '[' if !is_in_class && pattern.starts_with("[^") => 2,
        first => first.len_utf8(),
    };
    Some(length)
}

fn translate_escape(token: &str) -> &str {
    match token {
        r"\d" => "[0-9]",
        r"\D" => "[^0-9]",
        r"\w" => "[0-9A-Za-z_]",
        r"\W" => "[^0-9A-Za-z_]",
        r"\s" => r"[\t\n\f\r ]",
        r"\S" => r"[^\t\n\f\r ]",
        r"\b" => r"(?-u:\b)",
        r"\B" => r"(?-u:\B)",
        r"\<" => "<",
        r"\>" => ">",
        _ => token,
    }
}
