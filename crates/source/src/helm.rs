//! `helm template`: the values files that a release reads, and the parsing of its output.

mod dependencies;
mod invocation;

use std::collections::BTreeMap;

use keymount_api::source::HelmOptions;

pub(crate) use self::dependencies::add_chart_inputs;
use crate::error::{Error, FileError, SpecError, UnsupportedFeature};
use crate::files::{self, NodeKind, TreeNode};
use crate::input_files::InputFiles;
use crate::manifest::{self, BoundedManifests, Manifest};
use crate::tree::FileTree;
use crate::yaml;

/// The trees of the sources that have a `ref`, by that name.
pub(crate) type ReferencedTrees = BTreeMap<String, FileTree>;

/// A chart with the files that supply its values.
pub(crate) struct HelmRelease {
    /// The directory of the chart among the inputs.
    pub(crate) chart_directory: String,
    value_files: Vec<ValueFile>,
}

/// An entry of `helm.valueFiles` or `helm.fileParameters`.
struct ValueFile {
    /// The parameter that receives the content, or `None` for a file of values.
    parameter: Option<String>,
    location: ValueFileLocation,
}

enum ValueFileLocation {
    Repository {
        tree: FileTree,
        node: TreeNode,
    },
    /// A path in a packaged chart, whose existence is unknown until the render.
    PackagedChart(String),
}

impl HelmRelease {
    /// Locates the value files in `options`. `inputs` is `None` for a packaged chart.
    pub(crate) fn new(
        mut inputs: Option<&mut InputFiles>,
        chart_directory: &str,
        options: &HelmOptions,
        referenced_trees: &ReferencedTrees,
    ) -> Result<Self, Error> {
        let values_paths = options.value_files.iter().map(|path| (None, path));
        let parameter_paths = options
            .file_parameters
            .iter()
            .map(|parameter| (Some(parameter.name.clone()), &parameter.path));

        let mut value_files = Vec::new();
        for (parameter, path) in values_paths.chain(parameter_paths) {
            let is_optional = parameter.is_none() && options.ignore_missing_value_files;
            let location = locate_value_file(
                inputs.as_deref_mut(),
                chart_directory,
                referenced_trees,
                path,
                is_optional,
            )?;
            if let Some(location) = location {
                value_files.push(ValueFile {
                    parameter,
                    location,
                });
            }
        }
        Ok(Self {
            chart_directory: chart_directory.to_owned(),
            value_files,
        })
    }

    /// Returns the value files that are in a git repository.
    pub(crate) fn iter_repository_files(&self) -> impl Iterator<Item = &TreeNode> {
        self.value_files
            .iter()
            .filter_map(|file| match &file.location {
                ValueFileLocation::Repository { node, .. } => Some(node),
                ValueFileLocation::PackagedChart(_) => None,
            })
    }

    /// Parses Helm's stdout, in which a `# Source: <chart>/<path>` line precedes each template.
    pub(crate) fn parse_output(&self, stdout: &[u8]) -> Result<Vec<Manifest>, Error> {
        let stdout = String::from_utf8_lossy(stdout);
        let mut manifests = BoundedManifests::default();
        for (index, section) in stdout.split("---\n# Source: ").enumerate() {
            let (template, content) = match index {
                0 => ("", section),
                _ => section.split_once('\n').unwrap_or((section, "")),
            };
            let path_in_chart = template
                .split_once('/')
                .map_or("Chart.yaml", |(_, path)| path);
            let file = files::join_path(&self.chart_directory, path_in_chart);

            let documents =
                yaml::parse_documents(&file, content.as_bytes()).map_err(|error| match error {
                    Error::File { reason, .. } => {
                        Error::in_file(&file, FileError::InvalidOutput(reason.into()))
                    }
                    other => other,
                })?;
            manifests.try_extend(manifest::collect_rendered_manifests(&file, documents)?)?;
        }
        Ok(manifests.into_vec())
    }
}

/// Resolves `path`, which is relative to the chart, to the repository root (`/path`) or to another
/// source (`$ref/path`). Returns `None` for a missing file that `is_optional`.
fn locate_value_file(
    inputs: Option<&mut InputFiles>,
    chart_directory: &str,
    referenced_trees: &ReferencedTrees,
    path: &str,
    is_optional: bool,
) -> Result<Option<ValueFileLocation>, Error> {
    if path.contains("://") || path.contains('*') {
        return Err(UnsupportedFeature::ValueFileUrlOrGlob.into());
    }
    if let Some((ref_name, path)) = path.strip_prefix('$').and_then(|path| path.split_once('/')) {
        let tree = referenced_trees
            .get(ref_name)
            .ok_or_else(|| SpecError::UnknownRef(ref_name.into()))?;
        return locate_in_repository(&mut InputFiles::new(tree.clone()), "", path, is_optional);
    }
    let Some(inputs) = inputs else {
        let path_in_chart = files::resolve_relative_path("", path.trim_start_matches('/'))
            .ok_or_else(|| Error::in_file(path, FileError::OutsideChart))?;
        return Ok(Some(ValueFileLocation::PackagedChart(path_in_chart)));
    };
    let directory = if path.starts_with('/') {
        ""
    } else {
        chart_directory
    };
    locate_in_repository(inputs, directory, path, is_optional)
}

fn locate_in_repository(
    inputs: &mut InputFiles,
    directory: &str,
    path: &str,
    is_optional: bool,
) -> Result<Option<ValueFileLocation>, Error> {
    let path = path.trim_start_matches('/');
    if is_optional && inputs.add_optional_path(directory, path)?.is_none() {
        return Ok(None);
    }
    let node = inputs.add_required_path(directory, path)?;
    if node.kind != NodeKind::File {
        return Err(Error::in_file(&node.path, FileError::ValueFileIsDirectory));
    }
    Ok(Some(ValueFileLocation::Repository {
        tree: inputs.tree.clone(),
        node,
    }))
}
