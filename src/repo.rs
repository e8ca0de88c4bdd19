//! The manifests of a working tree: its files, charts, kustomizations and Applications, read and
//! rendered without a cluster or a network.

mod discovery;
mod finding;
mod render;
mod source_location;
mod walk;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keymount_guard::{LocatedManifest, ManifestOrigin, Rule, Severity};
use keymount_plan::VaultConfig;
use rayon::prelude::*;

pub(crate) use self::finding::{LocatedFinding, format_path};
pub(crate) use self::source_location::read_text_lossy;
use self::walk::ManifestFile;

/// The manifests below some paths.
#[derive(Default)]
pub(crate) struct WorkingTree {
    /// The manifests. Those of one render, and those of one directory, are adjacent.
    pub entries: Vec<LocatedManifest>,
    /// One finding for each file or source that could not be read or rendered.
    pub problems: Vec<LocatedFinding>,
    /// The number of Applications that were skipped because a source is in another repository.
    pub external_application_count: usize,
}

/// The reason why a working tree could not be opened.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// This path, given by the user, cannot be resolved.
    #[error("{}: {}", .0.display(), .1)]
    Path(PathBuf, std::io::Error),
    /// The work directory for rendering cannot be created.
    #[error(transparent)]
    Source(#[from] keymount_source::Error),
}

impl WorkingTree {
    /// Reads and renders everything below `paths`. A file that cannot be read is not an error, but
    /// is listed in [`Self::problems`].
    pub(crate) async fn open(paths: &[PathBuf]) -> Result<Self, Error> {
        let listing = walk::list_paths(paths)?;
        let mut tree = Self {
            problems: listing.problems,
            ..Self::default()
        };

        let origin = Arc::new(ManifestOrigin::default());
        let results: Vec<_> = listing
            .files
            .par_iter()
            .map(|file| read_manifest_file(file, &origin))
            .collect();
        for result in results {
            tree.add_result(result);
        }

        if !listing.render_directories.is_empty()
            || tree.entries.iter().any(LocatedManifest::is_application)
        {
            discovery::add_rendered_manifests(&mut tree, &listing.render_directories).await?;
        }
        Ok(tree)
    }

    /// Returns the guard's findings and the [problems](Self::problems), sorted by file and line. A
    /// finding that several renders share is returned once.
    pub(crate) fn check_manifests(&self, vault_config: &VaultConfig) -> Vec<LocatedFinding> {
        let mut findings = self.locate_findings(&keymount_guard::check_manifests(
            &self.entries,
            vault_config,
        ));
        findings.extend(self.problems.iter().cloned());
        findings.sort();
        findings.dedup_by(|finding, previous| finding.is_duplicate_of(previous));
        findings
    }

    /// Returns the file and line of each finding about [`Self::entries`].
    pub(crate) fn locate_findings(
        &self,
        findings: &[keymount_guard::Finding],
    ) -> Vec<LocatedFinding> {
        source_location::locate_findings(&self.entries, findings)
    }

    fn add_result(&mut self, result: ManifestResult) {
        match result {
            Ok(manifests) => self.entries.extend(manifests),
            Err(problem) => self.problems.push(*problem),
        }
    }
}

/// The manifests of one file or render, or the finding that explains why there are none.
type ManifestResult = Result<Vec<LocatedManifest>, Box<LocatedFinding>>;

/// Reads one file. A failure is an error if the file may be a manifest. Otherwise it is a warning,
/// or nothing for malformed JSON, which usually belongs to another program.
fn read_manifest_file(file: &ManifestFile, origin: &Arc<ManifestOrigin>) -> ManifestResult {
    let ManifestFile { path, is_explicit } = file;
    let is_json = path
        .extension()
        .is_some_and(|extension| extension == "json");
    let build_problem = |severity, line, message| {
        Box::new(LocatedFinding::from_location(
            Rule::Unreadable,
            severity,
            path,
            line,
            message,
        ))
    };

    let bytes = match keymount_source::read_file(path) {
        Ok(bytes) => bytes,
        Err(error) => {
            let severity = if is_json && !is_explicit {
                Severity::Warning
            } else {
                Severity::Error
            };
            return Err(build_problem(severity, 0, error.to_string()));
        }
    };
    let manifests = match keymount_source::parse_manifests_leniently(&bytes) {
        Ok(manifests) => manifests,
        Err(error) => {
            let severity = if *is_explicit || has_manifest_markers(&bytes) {
                Severity::Error
            } else if is_json {
                return Ok(Vec::new());
            } else {
                Severity::Warning
            };
            return Err(match error {
                keymount_source::Error::File { line, reason, .. } => {
                    build_problem(severity, line, reason.to_string())
                }
                other => build_problem(severity, 0, other.to_string()),
            });
        }
    };

    let file = Arc::<Path>::from(path.as_path());
    let locate_manifest = |manifest: keymount_source::Manifest| LocatedManifest {
        object: manifest.object,
        file: file.clone(),
        line: manifest.line,
        origin: origin.clone(),
    };
    Ok(manifests.into_iter().map(locate_manifest).collect())
}

fn has_manifest_markers(bytes: &[u8]) -> bool {
    ["apiVersion", "kind:"]
        .iter()
        .any(|marker| memchr::memmem::find(bytes, marker.as_bytes()).is_some())
}
