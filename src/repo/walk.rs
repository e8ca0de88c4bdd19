//! Lists the manifest files, charts and kustomizations below some paths.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use keymount_guard::{Rule, Severity};
use keymount_source::{Checkout, KUSTOMIZATION_FILE_NAMES};

use super::Error;
use super::finding::LocatedFinding;

const MANIFEST_EXTENSIONS: [&str; 3] = [".yaml", ".yml", ".json"];

/// The files to read and the directories to render. All paths are absolute and sorted.
pub(super) struct PathListing {
    /// Excludes the templates of charts.
    pub(super) files: Vec<ManifestFile>,
    /// The directories of charts and kustomizations.
    pub(super) render_directories: Vec<PathBuf>,
    pub(super) problems: Vec<LocatedFinding>,
}

/// A file that may contain manifests.
pub(super) struct ManifestFile {
    pub(super) path: PathBuf,
    /// Whether the user named this file, and not just a directory above it.
    pub(super) is_explicit: bool,
}

/// Lists everything below `paths`, except the files that git ignores and does not track.
pub(super) fn list_paths(paths: &[PathBuf]) -> Result<PathListing, Error> {
    let mut collector = PathCollector::default();
    for path in paths {
        let path = path
            .canonicalize()
            .map_err(|error| Error::Path(path.clone(), error))?;
        if let Some(chart) = path
            .ancestors()
            .find(|directory| directory.join("Chart.yaml").is_file())
        {
            collector.charts.insert(chart.to_owned());
        }
        if path.is_dir() {
            collector.add_directory(&path);
        } else {
            collector.add_explicit_file(path);
        }
    }
    Ok(collector.into_listing())
}

#[derive(Default)]
struct PathCollector {
    /// Whether each file is explicit, by path.
    files: BTreeMap<PathBuf, bool>,
    charts: BTreeSet<PathBuf>,
    kustomizations: BTreeSet<PathBuf>,
    problems: Vec<LocatedFinding>,
}

impl PathCollector {
    fn add_explicit_file(&mut self, path: PathBuf) {
        // The file may be a patch of the kustomization beside it, or the input of a generator.
        if let Some(directory) = path.parent()
            && KUSTOMIZATION_FILE_NAMES
                .iter()
                .any(|name| directory.join(name).is_file())
        {
            self.kustomizations.insert(directory.to_owned());
        }
        self.files.insert(path, true);
    }

    fn add_directory(&mut self, directory: &Path) {
        for path in Checkout::from_path(directory).list_tracked_ignored_files(directory) {
            self.classify_file(path);
        }
        let walker = ignore::WalkBuilder::new(directory)
            .hidden(false)
            .ignore(false)
            .filter_entry(|entry| entry.file_name() != ".git")
            .build();
        for result in walker {
            match result {
                Ok(entry) if is_file_or_link_to_file(&entry) => {
                    self.classify_file(entry.into_path())
                }
                Ok(_) => {}
                Err(error) => self.problems.push(LocatedFinding::from_location(
                    Rule::Unreadable,
                    Severity::Error,
                    directory,
                    0,
                    error.to_string(),
                )),
            }
        }
    }

    fn classify_file(&mut self, path: PathBuf) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name == "Chart.yaml" {
            self.charts.extend(path.parent().map(Path::to_owned));
        } else if KUSTOMIZATION_FILE_NAMES.contains(&&*name) {
            self.kustomizations
                .extend(path.parent().map(Path::to_owned));
        } else if MANIFEST_EXTENSIONS
            .iter()
            .any(|extension| name.ends_with(extension))
        {
            self.files.entry(path).or_insert(false);
        }
    }

    fn into_listing(self) -> PathListing {
        let Self {
            files,
            charts,
            kustomizations,
            problems,
        } = self;
        let mut render_directories = kustomizations;
        render_directories.extend(
            charts
                .iter()
                .filter(|chart| !is_subchart(chart, &charts))
                .cloned(),
        );
        let files = files
            .into_iter()
            .filter(|(path, _)| !is_chart_template(path, &charts))
            .map(|(path, is_explicit)| ManifestFile { path, is_explicit })
            .collect();
        PathListing {
            files,
            render_directories: render_directories.into_iter().collect(),
            problems,
        }
    }
}

fn is_file_or_link_to_file(entry: &ignore::DirEntry) -> bool {
    entry.file_type().is_some_and(|file_type| {
        file_type.is_file() || (file_type.is_symlink() && entry.path().is_file())
    })
}

fn is_subchart(chart: &Path, charts: &BTreeSet<PathBuf>) -> bool {
    chart
        .parent()
        .is_some_and(|parent| is_chart_subdirectory(parent, "charts", charts))
}

/// Only `templates` and `files` count, because a chart may be the root of a repository that also
/// has manifests and kustomizations.
fn is_chart_template(file: &Path, charts: &BTreeSet<PathBuf>) -> bool {
    !charts.is_empty()
        && file.ancestors().any(|ancestor| {
            is_chart_subdirectory(ancestor, "templates", charts)
                || is_chart_subdirectory(ancestor, "files", charts)
        })
}

/// Returns whether `path` is `<chart>/<name>` for one of `charts`.
fn is_chart_subdirectory(path: &Path, name: &str, charts: &BTreeSet<PathBuf>) -> bool {
    path.ends_with(name) && path.parent().is_some_and(|parent| charts.contains(parent))
}
