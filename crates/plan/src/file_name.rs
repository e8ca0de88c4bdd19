//! Validated paths of files in a volume.

use std::collections::HashSet;

use keymount_common::text;
use serde::{Deserialize, Serialize};

const MAX_PATH_BYTES: usize = 2048;
const MAX_COMPONENT_BYTES: usize = 255;
const MAX_COMPONENT_COUNT: usize = 32;

/// A relative path that cannot escape its volume or collide with the layout's `..data` entries.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct FileName(String);

/// The error for a path that is not a valid [`FileName`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} cannot name a file in the volume: {rule}")]
pub struct InvalidFileName {
    name: String,
    /// The rule that the path violates. Unlike the whole error, it does not quote the path.
    pub rule: FileNameRule,
}

/// A rule that a file name violates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileNameRule {
    /// The path is empty.
    #[error("it is empty")]
    Empty,
    /// The path starts with `/`.
    #[error("it must be a relative path")]
    Absolute,
    /// The path starts with `..` or has a `..` component.
    #[error("it must not begin with `..` or hold a `..` element")]
    ParentDirectory,
    /// The path has an empty or `.` component.
    #[error("it must not hold `./` or `//`, or end in `/`")]
    NotNormalized,
    /// The path contains a control character.
    #[error("it must not hold control characters")]
    ControlCharacter,
    /// The path or one of its components is too long, or it has too many components.
    #[error(
        "the limits are {MAX_COMPONENT_BYTES} bytes for an element, {MAX_COMPONENT_COUNT} elements \
         and {MAX_PATH_BYTES} bytes"
    )]
    TooLong,
}

fn validate_path(path: &str) -> Result<(), FileNameRule> {
    let has_component = |predicate: fn(&str) -> bool| path.split('/').any(predicate);
    if path.is_empty() {
        return Err(FileNameRule::Empty);
    }
    if path.starts_with('/') {
        return Err(FileNameRule::Absolute);
    }
    if path.starts_with("..") || has_component(|component| component == "..") {
        return Err(FileNameRule::ParentDirectory);
    }
    if has_component(|component| matches!(component, "" | ".")) {
        return Err(FileNameRule::NotNormalized);
    }
    if path.contains(char::is_control) {
        return Err(FileNameRule::ControlCharacter);
    }
    if path.len() > MAX_PATH_BYTES
        || path.split('/').count() > MAX_COMPONENT_COUNT
        || has_component(|component| component.len() > MAX_COMPONENT_BYTES)
    {
        return Err(FileNameRule::TooLong);
    }
    Ok(())
}

impl TryFrom<String> for FileName {
    type Error = InvalidFileName;

    fn try_from(name: String) -> Result<Self, InvalidFileName> {
        match validate_path(&name) {
            Ok(()) => Ok(Self(name)),
            Err(rule) => Err(InvalidFileName {
                name: text::truncate_bytes(&name, 80).to_owned(),
                rule,
            }),
        }
    }
}

impl FileName {
    /// Validates `name`.
    pub fn new(name: &str) -> Result<Self, InvalidFileName> {
        name.to_owned().try_into()
    }

    /// Returns the path.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Iterates over the paths of the directories that contain this file, outermost first.
    pub fn iter_parent_directories(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('/').map(|(end, _)| &self.0[..end])
    }

    /// Returns the name of the entry in the volume's root that is or contains this file.
    pub fn first_component(&self) -> &str {
        self.iter_parent_directories().next().unwrap_or(&self.0)
    }

    /// Returns whether the paths are equal, or one is a parent directory of the other.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.starts_with(other) || other.starts_with(self)
    }

    fn starts_with(&self, prefix: &Self) -> bool {
        self.0
            .strip_prefix(prefix.as_str())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Returns a path that occurs twice in `names`, or as both a file and a directory.
    pub fn find_conflict<'a>(names: impl Iterator<Item = &'a Self> + Clone) -> Option<&'a str> {
        let mut files = HashSet::new();
        for name in names.clone() {
            if !files.insert(name.as_str()) {
                return Some(name.as_str());
            }
        }
        names
            .flat_map(Self::iter_parent_directories)
            .find(|directory| files.contains(directory))
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use super::*;

    #[test]
    fn valid_name_never_escapes_volume() {
        let mut rng = fastrand::Rng::with_seed(1);
        let tokens = ["..", ".", "/", "a", "..data", "\0", " ", "é"];
        let mut valid_count = 0;
        for _ in 0..20_000 {
            let name: String = (0..rng.usize(..7))
                .map(|_| tokens[rng.usize(..tokens.len())])
                .collect();
            if FileName::new(&name).is_err() {
                continue;
            }
            valid_count += 1;
            let mut components = Path::new(&name).components();
            assert!(
                components.all(|component| matches!(component, Component::Normal(_))),
                "{name:?}"
            );
            assert!(!name.starts_with("..") && !name.contains('\0'), "{name:?}");
        }
        assert!(valid_count > 1000);
    }

    #[test]
    fn find_conflict_detects_duplicate_and_parent_directory() {
        let find_conflict = |names: &[&str]| {
            let names: Vec<_> = names
                .iter()
                .map(|name| FileName::new(name).unwrap())
                .collect();
            FileName::find_conflict(names.iter()).map(str::to_owned)
        };
        assert_eq!(
            find_conflict(&["a/b/c", "x", "a/b"]).as_deref(),
            Some("a/b")
        );
        assert_eq!(find_conflict(&["x", "x"]).as_deref(), Some("x"));
        assert_eq!(find_conflict(&["a/b", "a/c", "ab"]), None);
    }
}
