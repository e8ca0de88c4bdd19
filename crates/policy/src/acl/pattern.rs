//! The path patterns of policy rules.

use std::cmp::Reverse;

/// The path of a rule. `+` matches one whole segment, and a trailing `*` matches any suffix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PathPattern {
    /// The pattern without its trailing `*`.
    stem: String,
    is_glob: bool,
    /// Vault matches segment by segment if any segment begins with `+`, even one that is not a
    /// wildcard.
    has_segment_wildcard: bool,
}

/// Returns whether a rule with `path` matches that path and no other, in every version of Vault.
///
/// A policy cannot escape a wildcard or a template, and HCL reads past a closing quote after `${`.
pub fn is_literal_path(path: &str) -> bool {
    PathPattern::new(path).is_exact()
        && !["*", "{{", "}}", "${"]
            .iter()
            .any(|token| path.contains(token))
}

impl PathPattern {
    /// Parses the path of a rule, ignoring a leading slash.
    pub fn new(path: &str) -> Self {
        let path = path.trim_prefix('/');
        Self {
            stem: path.trim_suffix('*').into(),
            is_glob: path.ends_with('*'),
            has_segment_wildcard: path == "+" || path.starts_with("+/") || path.contains("/+"),
        }
    }

    pub(crate) fn is_exact(&self) -> bool {
        !self.is_glob && !self.has_segment_wildcard
    }

    /// Returns whether the pattern matches `path`.
    pub fn matches(&self, path: &str) -> bool {
        if self.has_segment_wildcard {
            self.matches_segments(path)
        } else if self.is_glob {
            path.starts_with(&self.stem)
        } else {
            path == self.stem
        }
    }

    fn matches_segments(&self, path: &str) -> bool {
        let mut patterns = self.stem.split('/').peekable();
        let mut segments = path.split('/');
        while let Some(pattern) = patterns.next() {
            let Some(segment) = segments.next() else {
                return false;
            };
            let is_prefix = self.is_glob && patterns.peek().is_none();
            let is_match =
                pattern == "+" || segment == pattern || (is_prefix && segment.starts_with(pattern));
            if !is_match {
                return false;
            }
        }
        self.is_glob || segments.next().is_none()
    }

    /// Returns the sort key by which the greatest matching pattern applies. Vault prefers, in
    /// order: a later first wildcard, no `*`, fewer `+` segments, a longer pattern, a greater
    /// string.
    pub(super) fn compute_priority(&self) -> impl Ord + '_ {
        let mut first_wildcard_index = self.stem.len();
        let mut wildcard_count = 0;
        if self.has_segment_wildcard {
            first_wildcard_index = self.stem.find('+').unwrap_or(self.stem.len());
            wildcard_count = self
                .stem
                .split('/')
                .filter(|segment| *segment == "+")
                .count();
        }
        (
            first_wildcard_index,
            !self.is_glob,
            Reverse(wildcard_count),
            self.stem.len(),
            &self.stem,
        )
    }
}

impl From<PathPattern> for String {
    fn from(pattern: PathPattern) -> Self {
        if pattern.is_glob {
            pattern.stem + "*"
        } else {
            pattern.stem
        }
    }
}
