//! Version ranges in the syntax of Masterminds/semver, which Helm and Argo CD use.

use std::cmp::Ordering;

use semver::{Prerelease, Version};

/// A version range, such as `^1.2` or `>=1 <2 || 3.x`.
pub struct VersionRange {
    /// A version is in the range if it satisfies every constraint of one alternative.
    alternatives: Vec<Vec<VersionConstraint>>,
}

impl VersionRange {
    /// Parses a range, or returns `None` if `text` is not one.
    pub fn parse(text: &str) -> Option<Self> {
        let alternatives = text
            .split("||")
            .map(parse_constraints)
            .collect::<Option<_>>()?;
        Some(Self { alternatives })
    }

    /// Returns the candidate with the highest version in the range. Candidates for which
    /// `get_version` does not return a version are skipped.
    pub fn find_highest<T>(
        &self,
        candidates: impl IntoIterator<Item = T>,
        get_version: impl Fn(&T) -> &str,
    ) -> Option<T> {
        let (_, highest) = candidates
            .into_iter()
            .filter_map(|candidate| {
                Some((parse_candidate_version(get_version(&candidate))?, candidate))
            })
            .filter(|(version, _)| self.contains(version))
            .max_by(|(left, _), (right, _)| left.cmp(right))?;
        Some(highest)
    }

    fn contains(&self, version: &Version) -> bool {
        self.alternatives.iter().any(|constraints| {
            let allows_prerelease = constraints
                .iter()
                .any(|constraint| !constraint.bound.lowest.pre.is_empty());
            (version.pre.is_empty() || allows_prerelease)
                && constraints
                    .iter()
                    .all(|constraint| constraint.is_satisfied_by(version))
        })
    }
}

/// Returns whether `text` is a single version and not a range.
pub fn is_exact_version(text: &str) -> bool {
    Version::parse(text.trim_prefix('v')).is_ok()
}

/// Parses a tag or a chart version, which may omit components but may not have wildcards.
fn parse_candidate_version(text: &str) -> Option<Version> {
    let core = text.split(['-', '+']).next()?;
    if core.contains(['x', 'X', '*']) {
        return None;
    }
    Some(PartialVersion::parse(text)?.lowest)
}

/// A version whose trailing components may be omitted or be wildcards.
struct PartialVersion {
    /// The version with 0 for each unspecified component.
    lowest: Version,
    /// The number of specified components, from 0 to 3.
    specified_count: usize,
}

impl PartialVersion {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim_prefix('v').split('+').next()?;
        let (core, prerelease) = text.split_once('-').unwrap_or((text, ""));
        let mut components = [0; 3];
        let mut specified_count = 0;
        for (index, part) in core.split('.').enumerate() {
            let component = components.get_mut(index)?;
            let is_wildcard = matches!(part, "x" | "X" | "*");
            let follows_wildcard = specified_count < index;
            if !is_wildcard && !follows_wildcard {
                *component = part.parse().ok()?;
                specified_count += 1;
            }
        }
        let [major, minor, patch] = components;
        let lowest = Version {
            pre: Prerelease::new(prerelease).ok()?,
            ..Version::new(major, minor, patch)
        };
        Some(Self {
            lowest,
            specified_count,
        })
    }

    /// Returns the order of `version` relative to this one. Unspecified components match any value.
    fn compare_version(&self, version: &Version) -> Ordering {
        match version.cmp(&self.lowest) {
            Ordering::Greater if self.specified_count < 3 && self.shares_prefix(version, 3) => {
                Ordering::Equal
            }
            ordering => ordering,
        }
    }

    /// Returns whether `version` equals this one in the first `max_count` specified components.
    fn shares_prefix(&self, version: &Version, max_count: usize) -> bool {
        let count = self.specified_count.min(max_count);
        get_components(version)[..count] == get_components(&self.lowest)[..count]
    }

    fn count_leading_zeros(&self) -> usize {
        get_components(&self.lowest)
            .into_iter()
            .take_while(|component| *component == 0)
            .count()
    }
}

fn get_components(version: &Version) -> [u64; 3] {
    [version.major, version.minor, version.patch]
}

#[derive(Clone, Copy)]
enum ComparisonOperator {
    Equal,
    NotEqual,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
    Tilde,
    Caret,
}

/// Each symbol precedes those that are a prefix of it.
const OPERATOR_SYMBOLS: [(&str, ComparisonOperator); 12] = [
    (">=", ComparisonOperator::GreaterOrEqual),
    ("=>", ComparisonOperator::GreaterOrEqual),
    ("<=", ComparisonOperator::LessOrEqual),
    ("=<", ComparisonOperator::LessOrEqual),
    ("!=", ComparisonOperator::NotEqual),
    ("~>", ComparisonOperator::Tilde),
    (">", ComparisonOperator::Greater),
    ("<", ComparisonOperator::Less),
    ("=", ComparisonOperator::Equal),
    ("~", ComparisonOperator::Tilde),
    ("^", ComparisonOperator::Caret),
    ("", ComparisonOperator::Equal),
];

struct VersionConstraint {
    operator: ComparisonOperator,
    bound: PartialVersion,
}

impl VersionConstraint {
    fn is_satisfied_by(&self, version: &Version) -> bool {
        let bound = &self.bound;
        let ordering = bound.compare_version(version);
        match self.operator {
            ComparisonOperator::Equal => ordering.is_eq(),
            ComparisonOperator::NotEqual => ordering.is_ne(),
            ComparisonOperator::Greater => ordering.is_gt(),
            ComparisonOperator::GreaterOrEqual => ordering.is_ge(),
            ComparisonOperator::Less => ordering.is_lt(),
            ComparisonOperator::LessOrEqual => ordering.is_le(),
            ComparisonOperator::Tilde => ordering.is_ge() && bound.shares_prefix(version, 2),
            // A caret pins every component up to the first one that is not zero.
            ComparisonOperator::Caret => {
                ordering.is_ge() && bound.shares_prefix(version, bound.count_leading_zeros() + 1)
            }
        }
    }
}

/// Parses one alternative of a range: constraints that are separated by spaces or commas.
fn parse_constraints(text: &str) -> Option<Vec<VersionConstraint>> {
    let mut tokens = text
        .split([' ', ','])
        .filter(|token| !token.is_empty())
        .peekable();
    let mut constraints = Vec::new();
    while let Some(token) = tokens.next() {
        let (operator, operand) = OPERATOR_SYMBOLS
            .into_iter()
            .find_map(|(symbol, operator)| Some((operator, token.strip_prefix(symbol)?)))?;
        let operand = if operand.is_empty() {
            tokens.next()?
        } else {
            operand
        };
        let bound = PartialVersion::parse(operand)?;

        let is_hyphen_range = tokens.next_if_eq(&"-").is_some();
        if is_hyphen_range {
            let upper_bound = PartialVersion::parse(tokens.next()?)?;
            constraints.push(VersionConstraint {
                operator: ComparisonOperator::GreaterOrEqual,
                bound,
            });
            constraints.push(VersionConstraint {
                operator: ComparisonOperator::LessOrEqual,
                bound: upper_bound,
            });
        } else {
            constraints.push(VersionConstraint { operator, bound });
        }
    }
    if constraints.is_empty() {
        None
    } else {
        Some(constraints)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_highest<'a>(range: &str, tags: &[&'a str]) -> Option<&'a str> {
        VersionRange::parse(range)
            .unwrap()
            .find_highest(tags.iter().copied(), |tag| tag)
    }

    #[test]
    fn range_selects_highest_matching_version() {
        let tags = [
            "0.0.3",
            "0.0.4",
            "0.2.3",
            "0.3.0",
            "1.2.0",
            "v1.2.9",
            "1.10.1",
            "2.0.0-rc.1",
            "2.0.0",
            "2.1.0-b",
            "x",
        ];
        for (range, expected) in [
            ("*", Some("2.0.0")),
            ("1.2.*", Some("v1.2.9")),
            ("v1.x", Some("1.10.1")),
            ("1.2", Some("v1.2.9")),
            ("1.2.9", Some("v1.2.9")),
            (">=1 <2", Some("1.10.1")),
            (">= 1.0, < 1.10", Some("v1.2.9")),
            ("<=1.2", Some("v1.2.9")),
            (">2", None),
            (">=2.0.0-0", Some("2.1.0-b")),
            (">=1.0.0-0 <2.0.0", Some("2.0.0-rc.1")),
            ("~1.2.3", Some("v1.2.9")),
            ("~1", Some("1.10.1")),
            ("^1.2", Some("1.10.1")),
            ("^0.2.1", Some("0.2.3")),
            ("^0.0.3", Some("0.0.3")),
            ("^0", Some("0.3.0")),
            ("0.1 - 1.2", Some("v1.2.9")),
            ("^1 !=1.10.1", Some("v1.2.9")),
            ("0.2.x || 3.x", Some("0.2.3")),
        ] {
            assert_eq!(find_highest(range, &tags), expected, "{range}");
        }
    }

    #[test]
    fn range_skips_wildcard_tags() {
        let tags = ["1.0.0", "1.0.1-hotfix", "2.x", "3.x.0"];
        assert_eq!(find_highest(">=1.0.0-0", &tags), Some("1.0.1-hotfix"));
    }

    #[test]
    fn malformed_range_is_rejected() {
        for text in ["main", "", ">=", "1.2.3.4", "release-1", "1 ||"] {
            assert!(VersionRange::parse(text).is_none(), "{text}");
        }
    }
}
