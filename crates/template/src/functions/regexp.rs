//! Functions on regular expressions. The pattern is always the first argument.
//!
//! In the worst case, one search costs the size of the pattern times the length of the text, and
//! that is charged in advance. Finding all matches can take time quadratic in the text, but rarely
//! does. Charging for that would reject ordinary templates, so it has a time limit instead.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use regex::bytes::{Captures, Regex};

use super::definition::{FunctionResult, TemplateFunction, define_function};
use crate::budget::OutputBuffer;
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::limits::{LimitExceeded, MAX_PATTERN_TIME};
use crate::value::Value;

pub(super) const FUNCTIONS: &[TemplateFunction] = &[
    define_function("regexMatch", 2..=2, is_match),
    define_function("sprig_regexMatch", 2..=2, is_match),
    // consul-template takes the text last, and Sprig takes the replacement last.
    define_function("regexReplaceAll", 3..=3, |args| {
        let search = RegexSearch::new(args, 2)?;
        replace_matches(args, &search, args.get_bytes(1)?, expand_replacement)
    }),
    define_function("sprig_regexReplaceAll", 3..=3, |args| {
        let search = RegexSearch::new(args, 1)?;
        replace_matches(args, &search, args.get_bytes(2)?, expand_replacement)
    }),
    define_function("sprig_regexReplaceAllLiteral", 3..=3, |args| {
        let search = RegexSearch::new(args, 1)?;
        replace_matches(
            args,
            &search,
            args.get_bytes(2)?,
            |output, _, replacement| output.push(replacement),
        )
    }),
    define_function("sprig_regexFind", 2..=2, find_first_match),
    define_function("sprig_regexFindAll", 3..=3, find_all_matches),
    define_function("sprig_regexSplit", 3..=3, split_at_matches),
    define_function("sprig_regexQuoteMeta", 1..=1, escape_metacharacters),
];

/// A compiled pattern and a text, for which the cost of one search has been charged.
struct RegexSearch<'a> {
    regex: Rc<Regex>,
    text: &'a [u8],
    /// The time that the render has spent iterating over matches.
    total_time: &'a Cell<Duration>,
}

impl<'a> RegexSearch<'a> {
    /// Compiles the first argument, for a search of the argument at `text_index`.
    fn new(args: &CallArguments<'a, '_>, text_index: usize) -> Result<Self, ErrorKind> {
        let cache = &args.context.regex_cache;
        let pattern = cache.compile_pattern(args.get_str(0)?, args.budget)?;
        let text = args.get_bytes(text_index)?;
        args.budget
            .charge_steps(pattern.steps_per_text_byte * (text.len() + 1))?;
        Ok(Self {
            regex: pattern.regex,
            text,
            total_time: &cache.search_time,
        })
    }

    /// Iterates over the matches, and yields an error once the time limit is exceeded.
    fn iter_matches(&self) -> impl Iterator<Item = Result<Captures<'a>, ErrorKind>> {
        let mut matches = self
            .regex
            .captures_iter(self.text)
            .filter(|captures| !self.is_inside_character(captures));
        std::iter::from_fn(move || {
            if self.total_time.get() > MAX_PATTERN_TIME {
                return Some(Err(LimitExceeded::Pattern.into()));
            }
            let start = Instant::now();
            let next_match = matches.next();
            self.total_time.set(self.total_time.get() + start.elapsed());
            next_match.map(Ok)
        })
    }

    /// Unlike Go, the `regex` crate also finds an empty match before a UTF-8 continuation byte.
    fn is_inside_character(&self, captures: &Captures) -> bool {
        let matched = captures.get_match();
        matched.is_empty()
            && self
                .text
                .get(matched.start())
                .is_some_and(|byte| byte & 0xc0 == 0x80)
    }
}

fn is_match(args: &CallArguments) -> FunctionResult {
    let search = RegexSearch::new(args, 1)?;
    Ok(Value::Bool(search.regex.is_match(search.text)))
}

fn find_first_match(args: &CallArguments) -> FunctionResult {
    let search = RegexSearch::new(args, 1)?;
    let matched = search.regex.find(search.text);
    args.budget
        .new_string(matched.map_or_default(|matched| matched.as_bytes()))
}

/// `sprig_regexFindAll PATTERN TEXT LIMIT`
fn find_all_matches(args: &CallArguments) -> FunctionResult {
    let search = RegexSearch::new(args, 1)?;
    let matches = search.iter_matches().take(args.get_limit(2)?);
    args.budget
        .try_new_list(matches.map(|captures| args.budget.new_string(&captures?[0])))
}

fn replace_matches(
    args: &CallArguments,
    search: &RegexSearch,
    replacement: &[u8],
    write_replacement: fn(&mut OutputBuffer, &Captures, &[u8]) -> Result<(), ErrorKind>,
) -> FunctionResult {
    args.budget.build_string(|output| {
        let mut copied_end = 0;
        for captures in search.iter_matches() {
            let captures = captures?;
            let matched = captures.get_match();
            output.push(&search.text[copied_end..matched.start()])?;
            write_replacement(output, &captures, replacement)?;
            copied_end = matched.end();
        }
        output.push(&search.text[copied_end..])
    })
}

/// Expands `$1` and `${name}`, one reference at a time, so that no expansion exceeds the budget.
fn expand_replacement(
    output: &mut OutputBuffer,
    captures: &Captures,
    replacement: &[u8],
) -> Result<(), ErrorKind> {
    output.budget.charge_decode(replacement)?;
    let mut rest = replacement;
    while !rest.is_empty() {
        output.budget.charge_steps(1)?;
        let prefix_length = if rest.starts_with(b"$$") { 2 } else { 1 };
        let length = prefix_length
            + rest[prefix_length..]
                .iter()
                .take_while(|&&byte| byte != b'$')
                .count();
        let (segment, tail) = rest.split_at(length);
        let mut expanded = Vec::new();
        captures.expand(segment, &mut expanded);
        output.push(expanded)?;
        rest = tail;
    }
    Ok(())
}

/// `sprig_regexSplit PATTERN TEXT LIMIT`
fn split_at_matches(args: &CallArguments) -> FunctionResult {
    let search = RegexSearch::new(args, 1)?;
    let max_part_count = args.get_limit(2)?;
    let mut parts = Vec::new();
    let mut part_start = 0;
    let mut last_match_start = None;
    for captures in search.iter_matches() {
        if parts.len() + 1 >= max_part_count {
            break;
        }
        let matched = captures?.get_match();
        // An empty match at either end of the text does not produce an empty part.
        if matched.end() > 0 {
            parts.push(&search.text[part_start..matched.start()]);
        }
        part_start = matched.end();
        last_match_start = Some(matched.start());
    }
    if max_part_count > 0 && last_match_start != Some(search.text.len()) {
        parts.push(&search.text[part_start..]);
    }
    args.budget.new_string_list(parts)
}

fn escape_metacharacters(args: &CallArguments) -> FunctionResult {
    let text = args.get_bytes_for_decoding(0)?;
    // Copying the result is a second pass over the text.
    args.budget.charge_scan(text)?;
    let mut escaped = Vec::with_capacity(text.len());
    for &byte in text {
        if br"\.+*?()|[]{}^$".contains(&byte) {
            escaped.push(b'\\');
        }
        escaped.push(byte);
    }
    args.budget.new_string(escaped)
}
