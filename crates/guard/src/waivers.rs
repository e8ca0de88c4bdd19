//! Parses the annotation that marks findings as false positives.
//!
//! Each line is `KEY: reason` on an object, or `Kind/name/KEY: reason` on an Application.

use wildmatch::WildMatch;

/// The annotation that contains waivers.
pub const WAIVE_ANNOTATION: &str = "keymount.dev/waive";

/// The parsed content of a [`WAIVE_ANNOTATION`].
#[derive(Clone, Debug, Default)]
pub struct Waivers {
    /// The waivers of the well-formed lines.
    pub valid: Vec<Waiver>,
    /// The 1-based numbers of the lines that are malformed or have no reason. They waive nothing.
    pub malformed_lines: Vec<usize>,
}

/// One line of a [`WAIVE_ANNOTATION`], which suppresses the findings for one key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Waiver {
    /// The objects that an Application's waiver applies to. `None` means the annotated object.
    selector: Option<ObjectSelector>,
    /// The key whose findings are suppressed.
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct ObjectSelector {
    kind: String,
    /// A wildcard pattern, because a generated name ends in a hash.
    name_pattern: String,
}

impl Waivers {
    /// Parses the annotation of an object, whose lines are `KEY: reason`.
    pub fn from_object_annotation(annotation: &str) -> Self {
        Self::parse(annotation, |key| {
            Some(Waiver {
                selector: None,
                key: key.into(),
            })
        })
    }

    /// Parses the annotation of an Application, whose lines are `Kind/name/KEY: reason`.
    pub fn from_application_annotation(annotation: &str) -> Self {
        Self::parse(annotation, |target| {
            let (kind, rest) = target.split_once('/')?;
            let (name_pattern, key) = rest.split_once('/')?;
            let selector = ObjectSelector {
                kind: kind.into(),
                name_pattern: name_pattern.into(),
            };
            Some(Waiver {
                selector: Some(selector),
                key: key.into(),
            })
        })
    }

    /// `parse_target` parses the part of a line that precedes the reason.
    fn parse(annotation: &str, parse_target: fn(&str) -> Option<Waiver>) -> Self {
        let mut waivers = Self::default();
        for (index, line) in annotation.lines().enumerate() {
            if line.trim().is_empty() {
                continue;
            }
            // The separator includes the space, because a .NET variable name may contain a colon.
            if let Some((target, reason)) = line.split_once(": ")
                && !reason.trim().is_empty()
                && let Some(waiver) = parse_target(target.trim())
                && !waiver.key.is_empty()
            {
                waivers.valid.push(waiver);
            } else {
                waivers.malformed_lines.push(index + 1);
            }
        }
        waivers
    }

    /// Returns the waiver that applies to `key` of the object with the given `kind` and `name`.
    pub fn find_waiver(&self, kind: &str, name: &str, key: &str) -> Option<&Waiver> {
        self.valid.iter().find(|waiver| {
            waiver.key == key
                && waiver
                    .selector
                    .as_ref()
                    .is_none_or(|selector| selector.matches(kind, name))
        })
    }
}

impl ObjectSelector {
    fn matches(&self, kind: &str, name: &str) -> bool {
        self.kind == kind && WildMatch::new(&self.name_pattern).matches(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_waiver_requires_reason_and_matches_one_key() {
        let waivers = Waivers::from_object_annotation(
            "A: a sample\r\n\r\nB\nC: \nDb:Password: the demo's\n*: all\nPod/p/D: elsewhere\n\
             example.com/e: an annotation",
        );
        for (key, expected) in [
            ("A", true),
            ("B", false),
            ("C", false),
            ("Db:Password", true),
            ("D", false),
            ("example.com/e", true),
        ] {
            assert_eq!(
                waivers.find_waiver("Pod", "p", key).is_some(),
                expected,
                "{key}"
            );
        }
        assert_eq!(waivers.malformed_lines, [3, 4]);
    }

    #[test]
    fn application_waiver_matches_kind_and_name_pattern() {
        let waivers = Waivers::from_application_annotation(
            "ConfigMap/web-*/A: a sample\nB: for every object",
        );
        assert!(waivers.find_waiver("ConfigMap", "web-5k2", "A").is_some());
        assert!(waivers.find_waiver("ConfigMap", "db", "A").is_none());
        assert!(waivers.find_waiver("Pod", "web-1", "A").is_none());
        assert!(waivers.find_waiver("Pod", "web-1", "B").is_none());
    }
}
