//! A finding with the file and line at which to fix it.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use keymount_guard::{Finding, LocatedManifest, Rule, Severity};
use serde::Serialize;

/// A finding as `keymount check` prints it. The order of the fields is the sort order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct LocatedFinding {
    /// The path of the file, as [`format_path`] returns it.
    pub file: String,
    /// The line number, from 1.
    pub line: usize,
    /// The rule that is violated.
    pub rule: Rule,
    /// The data key, variable or field concerned, or an empty string.
    pub key: String,
    /// Whether the finding is an error or a warning.
    pub severity: Severity,
    /// The description and the advice, which quote no secret value.
    pub message: String,
    /// The kind of the object, or an empty string for a finding about a file.
    pub kind: String,
    /// The namespace of the object, or an empty string.
    pub namespace: String,
    /// The name of the object, or an empty string.
    pub name: String,
}

impl LocatedFinding {
    /// Returns a finding that names no object. A `line` of 0 stands for the whole file.
    pub(crate) fn from_location(
        rule: Rule,
        severity: Severity,
        file: &Path,
        line: usize,
        message: String,
    ) -> Self {
        Self {
            file: format_path(file),
            line: line.max(1),
            rule,
            key: String::new(),
            severity,
            message,
            kind: String::new(),
            namespace: String::new(),
            name: String::new(),
        }
    }

    /// Adds the kind, namespace and name of `manifest`.
    pub(crate) fn with_manifest(self, manifest: &LocatedManifest) -> Self {
        Self {
            kind: manifest.kind().into(),
            namespace: manifest.namespace().into(),
            name: manifest.name().into(),
            ..self
        }
    }

    pub(super) fn from_finding(
        finding: &Finding,
        manifest: &LocatedManifest,
        file: &Path,
        line: usize,
    ) -> Self {
        let located = Self::from_location(
            finding.rule,
            finding.severity,
            file,
            line,
            finding.message.clone(),
        );
        Self {
            key: finding.key.clone(),
            ..located.with_manifest(manifest)
        }
    }

    /// Ignores the object, whose name and namespace may differ between renders of the same line.
    pub(super) fn is_duplicate_of(&self, other: &Self) -> bool {
        self.file == other.file
            && self.line == other.line
            && self.rule == other.rule
            && self.key == other.key
            && self.message == other.message
    }
}

/// Formats `path` relative to the current directory if it is below it, unless that is `/`.
pub(crate) fn format_path(path: &Path) -> String {
    static CURRENT_DIRECTORY: LazyLock<PathBuf> =
        LazyLock::new(|| std::env::current_dir().unwrap_or_default());

    match path.strip_prefix(&*CURRENT_DIRECTORY) {
        Ok(relative_path) if CURRENT_DIRECTORY.parent().is_some() => {
            relative_path.display().to_string()
        }
        _ => path.display().to_string(),
    }
}
