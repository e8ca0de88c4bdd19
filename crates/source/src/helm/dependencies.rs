//! The equivalent of `helm dependency build` for a chart in a repository.

use std::collections::HashSet;

use crate::charts::{ChartDownload, ChartReference, parse_chart_range};
use crate::error::{Error, FileError};
use crate::files::{self, TreeNode};
use crate::input_files::InputFiles;
use crate::version::is_exact_version;

const DEPENDENCY_FILES: [&str; 2] = ["Chart.yaml", "requirements.yaml"];
const LOCK_FILES: [&str; 2] = ["Chart.lock", "requirements.lock"];

/// Adds `chart` and its `file://` dependencies to `inputs`, and the remote dependencies that are
/// not vendored to `downloads`.
pub(crate) fn add_chart_inputs(
    inputs: &mut InputFiles,
    chart: &TreeNode,
    downloads: &mut Vec<ChartDownload>,
) -> Result<(), Error> {
    let mut pending = vec![chart.clone()];
    let mut visited = HashSet::new();
    while let Some(chart) = pending.pop() {
        if !visited.insert(chart.path.clone()) {
            continue;
        }
        inputs.add_recursively(&chart)?;
        let chart_file = inputs.add_required_path(&chart.path, "Chart.yaml")?;
        inputs.rendered_roots.push(chart_file.path);
        pending.extend(add_dependencies(inputs, &chart, downloads)?);
    }
    Ok(())
}

/// Adds the direct dependencies of `chart`, and returns the directories of the local ones.
fn add_dependencies(
    inputs: &mut InputFiles,
    chart: &TreeNode,
    downloads: &mut Vec<ChartDownload>,
) -> Result<Vec<TreeNode>, Error> {
    let declared = read_dependencies(inputs, chart, DEPENDENCY_FILES)?;
    if declared.is_empty() {
        return Ok(Vec::new());
    }
    let locked = read_dependencies(inputs, chart, LOCK_FILES)?;
    let charts_directory = inputs.resolve_real_path(&chart.path, "charts")?;
    let vendored = match inputs.add_optional_path("", &charts_directory)? {
        Some(directory) => inputs.list_directory(&directory)?,
        None => Vec::new(),
    };

    let mut local_charts = Vec::new();
    let mut added = HashSet::new();
    for mut dependency in declared {
        let is_vendored = vendored
            .iter()
            .any(|node| is_vendored_copy(node, &dependency.name));
        if is_vendored || dependency.repository.is_empty() {
            continue;
        }
        if !added.insert((dependency.name.clone(), dependency.version.clone())) {
            continue;
        }
        let destination = format!("{charts_directory}/dependency-{}", added.len());
        if let Some(path) = dependency.repository.strip_prefix("file://") {
            let local_chart = inputs.add_required_path(&chart.path, path)?;
            inputs.add_symlink(destination, local_chart.path.clone());
            local_charts.push(local_chart);
            continue;
        }
        if !locked.is_empty() {
            let Some(version) = find_locked_version(&locked, &dependency) else {
                let lock_file = files::join_path(&chart.path, "Chart.lock");
                return Err(Error::in_file(
                    &lock_file,
                    FileError::StaleChartLock(dependency.name),
                ));
            };
            dependency.version = version;
        }
        downloads.push(ChartDownload {
            chart: dependency,
            destination: format!("{destination}.tgz"),
        });
    }
    Ok(local_charts)
}

fn read_dependencies(
    inputs: &mut InputFiles,
    chart: &TreeNode,
    file_names: [&str; 2],
) -> Result<Vec<ChartReference>, Error> {
    let mut dependencies = Vec::new();
    for name in file_names {
        let Some(file) = inputs.add_optional_path(&chart.path, name)? else {
            continue;
        };
        let config = inputs.tree.read_config(&file)?;
        for entry in config["dependencies"].as_array().into_iter().flatten() {
            dependencies.push(ChartReference::from_entry(entry, "repository"));
        }
    }
    Ok(dependencies)
}

fn find_locked_version(locked: &[ChartReference], dependency: &ChartReference) -> Option<String> {
    let candidates = locked.iter().filter(|entry| entry.name == dependency.name);
    let entry =
        parse_chart_range(&dependency.version)?.find_highest(candidates, |entry| &entry.version)?;
    Some(entry.version.clone())
}

/// Returns whether an entry of `charts/` is named `<chart_name>[-<version>][.tgz]`.
fn is_vendored_copy(node: &TreeNode, chart_name: &str) -> bool {
    let file_name = node.path.rsplit('/').next().unwrap_or_default();
    let Some(suffix) = file_name.strip_prefix(chart_name) else {
        return false;
    };
    match suffix.strip_prefix('-') {
        Some(version) => is_exact_version(version.trim_end_matches(".tgz")),
        None => matches!(suffix, "" | ".tgz"),
    }
}
