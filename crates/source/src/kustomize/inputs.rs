//! Lists the files and charts that a kustomization and its bases read.

use std::collections::HashSet;
use std::path::Path;

use keymount_common::text;
use serde_json::{Map, Value};

use super::KUSTOMIZATION_FILE_NAMES;
use crate::charts::{ChartDownload, ChartReference};
use crate::error::{Error, FileError, UnsupportedFeature};
use crate::files::{NodeKind, TreeNode};
use crate::helm;
use crate::input_files::InputFiles;
use crate::yaml::{self, YamlDocument};

const GIT_URL_PREFIXES: [&str; 4] = ["git@", "git::", "github.com/", "github.com:"];

/// A parsed kustomization file.
pub(super) struct Kustomization {
    pub(super) directory: TreeNode,
    pub(super) path: String,
    pub(super) fields: Map<String, Value>,
}

/// Adds the kustomization file in `directory` to `inputs`, and parses it.
pub(super) fn read_kustomization(
    inputs: &mut InputFiles,
    directory: TreeNode,
) -> Result<Kustomization, Error> {
    let mut candidates = Vec::new();
    for name in KUSTOMIZATION_FILE_NAMES {
        candidates.extend(inputs.add_optional_path(&directory.path, name)?);
    }
    let [file] = candidates.as_slice() else {
        return Err(Error::in_file(
            &directory.path,
            FileError::NoUniqueKustomization,
        ));
    };
    inputs.rendered_roots.push(file.path.clone());
    let Value::Object(fields) = inputs.tree.read_config(file)? else {
        return Err(Error::in_file(&file.path, FileError::InvalidKustomization));
    };
    Ok(Kustomization {
        directory,
        path: file.path.clone(),
        fields,
    })
}

/// A traversal of a kustomization and its bases, which adds every path that they refer to.
pub(super) struct KustomizationWalker<'a> {
    inputs: &'a mut InputFiles,
    downloads: &'a mut Vec<ChartDownload>,
    /// The directories of the bases and components that are still to be visited.
    pending_bases: Vec<TreeNode>,
    pub(super) uses_helm: bool,
}

impl<'a> KustomizationWalker<'a> {
    pub(super) fn new(inputs: &'a mut InputFiles, downloads: &'a mut Vec<ChartDownload>) -> Self {
        Self {
            inputs,
            downloads,
            pending_bases: Vec::new(),
            uses_helm: false,
        }
    }

    pub(super) fn visit_recursively(&mut self, root: &Kustomization) -> Result<(), Error> {
        self.visit_kustomization(root)?;
        let mut visited = HashSet::new();
        while let Some(directory) = self.pending_bases.pop() {
            if directory.path == root.directory.path {
                return Err(Error::in_file(&root.path, FileError::KustomizationCycle));
            }
            if visited.insert(directory.path.clone()) {
                let base = read_kustomization(self.inputs, directory)?;
                self.visit_kustomization(&base)?;
            }
        }
        Ok(())
    }

    fn visit_kustomization(&mut self, kustomization: &Kustomization) -> Result<(), Error> {
        for (field, value) in &kustomization.fields {
            // Kustomize matches field names case-insensitively.
            let lowercase_field = field.to_lowercase();
            match lowercase_field.as_str() {
                "generators" | "transformers" | "validators" => {
                    for entry in iter_strings(value) {
                        self.add_plugin(kustomization, entry)?;
                    }
                }
                "helmcharts" => {
                    for entry in iter_items(value) {
                        self.add_chart(kustomization, entry)?;
                    }
                }
                "helmchartinflationgenerator" => {
                    let file = kustomization.path.clone();
                    return Err(UnsupportedFeature::KustomizationField {
                        file,
                        field: field.clone(),
                    }
                    .into());
                }
                _ => {}
            }
            for path in list_referenced_paths(&lowercase_field, value) {
                if !path.is_empty() {
                    self.add_path(kustomization, path)?;
                }
            }
        }
        Ok(())
    }

    /// Adds `path`, and returns its node if it is a file. A directory is queued as a base.
    fn add_path(
        &mut self,
        kustomization: &Kustomization,
        path: &str,
    ) -> Result<Option<TreeNode>, Error> {
        if path.contains("://")
            || GIT_URL_PREFIXES
                .iter()
                .any(|prefix| path.starts_with(prefix))
        {
            return Err(
                UnsupportedFeature::RemoteKustomizeResource(kustomization.path.clone()).into(),
            );
        }
        let real_path = self
            .inputs
            .resolve_real_path(&kustomization.directory.path, path)?;
        let is_in_downloaded_chart = self
            .downloads
            .iter()
            .any(|download| Path::new(&real_path).starts_with(&download.destination));
        if is_in_downloaded_chart {
            return Ok(None);
        }
        let node = self.inputs.add_required_path("", &real_path)?;
        if node.kind == NodeKind::Directory {
            self.pending_bases.push(node);
            return Ok(None);
        }
        Ok(Some(node))
    }

    /// Adds a generator, a transformer or a validator. `entry` is a path or an inline config.
    fn add_plugin(&mut self, kustomization: &Kustomization, entry: &str) -> Result<(), Error> {
        // The config of a plug-in may refer to any file below the kustomization.
        self.inputs.add_recursively(&kustomization.directory)?;
        let configs = self.read_plugin_configs(kustomization, entry)?;

        for YamlDocument { value: config, .. } in &configs {
            for patch in iter_strings(&config["paths"]).chain(config["path"].as_str()) {
                if !is_inline_document(patch) {
                    self.inputs
                        .add_optional_path(&kustomization.directory.path, patch)?;
                }
            }
        }
        for YamlDocument { value: config, .. } in &configs {
            if config["apiVersion"] != "builtin" || config["kind"] == "HelmChartInflationGenerator"
            {
                let kind = text::truncate_bytes(config["kind"].as_str().unwrap_or_default(), 64)
                    .to_owned();
                return Err(UnsupportedFeature::KustomizePlugin {
                    file: kustomization.path.clone(),
                    kind,
                }
                .into());
            }
        }
        Ok(())
    }

    fn read_plugin_configs(
        &mut self,
        kustomization: &Kustomization,
        entry: &str,
    ) -> Result<Vec<YamlDocument>, Error> {
        if is_inline_document(entry) {
            return yaml::parse_documents(&kustomization.path, entry.as_bytes());
        }
        match self.add_path(kustomization, entry)? {
            Some(file) => {
                yaml::parse_documents(&file.path, &self.inputs.tree.read_cached_content(&file)?)
            }
            None => Ok(Vec::new()),
        }
    }

    /// Adds an entry of `helmCharts`. A remote chart is downloaded to the path that Kustomize would
    /// pull it to, so that Kustomize needs no network.
    fn add_chart(&mut self, kustomization: &Kustomization, entry: &Value) -> Result<(), Error> {
        self.uses_helm = true;
        let globals = kustomization
            .fields
            .get("helmGlobals")
            .unwrap_or(&Value::Null);
        if globals.get("configHome").is_some() {
            return Err(UnsupportedFeature::Field("helmGlobals.configHome").into());
        }
        let chart = ChartReference::from_entry(entry, "repo");
        let ChartReference {
            repository,
            name,
            version,
        } = &chart;
        let chart_home = globals["chartHome"]
            .as_str()
            .filter(|path| !path.is_empty())
            .unwrap_or("charts");
        let path = if repository.is_empty() || version.is_empty() {
            format!("{chart_home}/{name}")
        } else {
            format!("{chart_home}/{name}-{version}/{name}")
        };

        let directory = &kustomization.directory.path;
        if repository.is_empty() || self.inputs.add_optional_path(directory, &path)?.is_some() {
            let local_chart = self.inputs.add_required_path(directory, &path)?;
            return helm::add_chart_inputs(self.inputs, &local_chart, self.downloads);
        }
        let destination = self.inputs.resolve_real_path(directory, &path)?;
        self.downloads.push(ChartDownload { chart, destination });
        Ok(())
    }
}

/// Returns the paths in one field of a kustomization.
fn list_referenced_paths<'a>(lowercase_field: &str, value: &'a Value) -> Vec<&'a str> {
    let entries = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    match lowercase_field {
        "resources" | "bases" | "components" | "crds" | "configurations" => {
            iter_strings(value).collect()
        }
        "patchesstrategicmerge" => iter_strings(value)
            .filter(|patch| !is_inline_document(patch))
            .collect(),
        "patches" | "patchesjson6902" | "replacements" | "openapi" => entries
            .iter()
            .filter_map(|entry| entry["path"].as_str().or(entry.as_str()))
            .collect(),
        "configmapgenerator" | "secretgenerator" => {
            entries.iter().flat_map(iter_generator_paths).collect()
        }
        "helmcharts" => iter_items(value).flat_map(iter_chart_value_files).collect(),
        _ => Vec::new(),
    }
}

fn iter_generator_paths(generator: &Value) -> impl Iterator<Item = &str> {
    // An entry of `files` is `path` or `key=path`.
    let files = iter_strings(&generator["files"])
        .map(|file| file.split_once('=').map_or(file, |(_, path)| path));
    files
        .chain(iter_strings(&generator["envs"]))
        .chain(generator["env"].as_str())
}

fn iter_chart_value_files(chart: &Value) -> impl Iterator<Item = &str> {
    iter_strings(&chart["additionalValuesFiles"]).chain(chart["valuesFile"].as_str())
}

fn iter_items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn iter_strings(list: &Value) -> impl Iterator<Item = &str> {
    iter_items(list).filter_map(Value::as_str)
}

fn is_inline_document(entry: &str) -> bool {
    entry.contains(['\n', '{'])
}
