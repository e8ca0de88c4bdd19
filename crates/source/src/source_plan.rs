//! Detects the type of a source and lists its inputs, without a download or a renderer.

mod overrides;

use keymount_api::source::{ApplicationSource, DirectoryOptions, is_default};
use serde_json::{Value, json};

use crate::charts::{ChartDownload, ChartReference};
use crate::directory;
use crate::error::{Error, FileError, SpecError, UnsupportedFeature};
use crate::files::{NodeKind, TreeNode};
use crate::helm::{self, HelmRelease, ReferencedTrees};
use crate::input_files::{FingerprintHasher, InputFiles};
use crate::kustomize::{KUSTOMIZATION_FILE_NAMES, KustomizeBuild};
use crate::target::RenderTarget;
use crate::tree::FileTree;

/// Everything that the render of one source reads.
pub(crate) struct SourcePlan {
    /// The source with the repository's overrides applied and the build variables expanded.
    pub(crate) source: ApplicationSource,
    /// `None` for a packaged chart.
    pub(crate) inputs: Option<InputFiles>,
    pub(crate) source_type: SourceType,
    pub(crate) chart_downloads: Vec<ChartDownload>,
}

/// The way in which a source is rendered.
pub(crate) enum SourceType {
    /// These plain manifest files.
    Directory(Vec<TreeNode>),
    Helm(HelmRelease),
    Kustomize(KustomizeBuild),
}

/// Rejects a source that is invalid or unsupported, whatever its repository contains.
pub fn validate_source(source: &ApplicationSource) -> Result<(), Error> {
    if let Some(feature) = find_unsupported_feature(source) {
        return Err(feature.into());
    }
    let has_chart = !source.chart.is_empty();
    let selected_types = [
        has_chart || !is_default(&source.helm),
        !is_default(&source.kustomize),
        has_directory_options(&source.directory),
    ];
    if selected_types
        .into_iter()
        .filter(|is_selected| *is_selected)
        .count()
        > 1
    {
        return Err(SpecError::ConflictingSourceTypes.into());
    }
    if has_chart && !source.r#ref.is_empty() {
        return Err(SpecError::ChartWithRef.into());
    }
    Ok(())
}

fn find_unsupported_feature(source: &ApplicationSource) -> Option<UnsupportedFeature> {
    if !source.plugin.values().all(is_empty_value) {
        Some(UnsupportedFeature::Field("source.plugin"))
    } else if !source.directory.jsonnet.values().all(is_empty_value) {
        Some(UnsupportedFeature::Field("directory.jsonnet"))
    } else if source.helm.pass_credentials {
        Some(UnsupportedFeature::Field("helm.passCredentials"))
    } else if source.chart.is_empty() && source.repo_url.starts_with("oci://") {
        Some(UnsupportedFeature::OciArtifact)
    } else {
        None
    }
}

fn is_empty_value(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

fn has_directory_options(options: &DirectoryOptions) -> bool {
    options.recurse || !options.include.is_empty() || !options.exclude.is_empty()
}

impl SourcePlan {
    /// For a packaged chart, `tree` is `None` and `revision` is the chart version.
    pub(crate) fn new(
        source: ApplicationSource,
        tree: Option<FileTree>,
        revision: &str,
        target: &RenderTarget,
        referenced_trees: &ReferencedTrees,
    ) -> Result<Self, Error> {
        match tree {
            Some(tree) => Self::from_tree(source, tree, revision, target, referenced_trees),
            None => Self::from_packaged_chart(source, revision, target, referenced_trees),
        }
    }

    fn from_packaged_chart(
        mut source: ApplicationSource,
        version: &str,
        target: &RenderTarget,
        referenced_trees: &ReferencedTrees,
    ) -> Result<Self, Error> {
        overrides::expand_build_variables(&mut source, version, target);
        let chart_directory = source
            .chart
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .to_owned();
        let release = HelmRelease::new(None, &chart_directory, &source.helm, referenced_trees)?;
        let chart = ChartReference {
            repository: source.repo_url.clone(),
            name: source.chart.clone(),
            version: version.into(),
        };
        Ok(Self {
            source,
            inputs: None,
            source_type: SourceType::Helm(release),
            chart_downloads: vec![ChartDownload {
                chart,
                destination: chart_directory,
            }],
        })
    }

    fn from_tree(
        mut source: ApplicationSource,
        tree: FileTree,
        revision: &str,
        target: &RenderTarget,
        referenced_trees: &ReferencedTrees,
    ) -> Result<Self, Error> {
        let mut inputs = InputFiles::new(tree);
        let mut chart_downloads = Vec::new();
        // A source with a `ref` and no `path` only supplies files to other sources.
        if source.path.is_empty() && !source.r#ref.is_empty() {
            let source_type = SourceType::Directory(Vec::new());
            return Ok(Self {
                source,
                inputs: Some(inputs),
                source_type,
                chart_downloads,
            });
        }

        let directory = inputs.add_required_path("", &source.path)?;
        if directory.kind != NodeKind::Directory {
            return Err(Error::in_file(&directory.path, FileError::SourcePathIsFile));
        }
        for name in [
            ".argocd-source.yaml",
            &format!(".argocd-source-{}.yaml", target.name),
        ] {
            if let Some(file) = inputs.add_optional_path(&directory.path, name)? {
                let patch = inputs.tree.read_config(&file)?;
                source = overrides::apply_override_file(&source, &file.path, patch)?;
                validate_source(&source)?;
            }
        }
        overrides::expand_build_variables(&mut source, revision, target);

        // Explicit options select the type. Without any, the files in the directory do.
        let has_file = |name| matches!(inputs.tree.find_child(&directory, name), Ok(Some(_)));
        let should_detect = is_default(&source.helm) && !has_directory_options(&source.directory);
        let source_type = if !is_default(&source.kustomize)
            || (should_detect && KUSTOMIZATION_FILE_NAMES.into_iter().any(has_file))
        {
            let build = KustomizeBuild::new(
                &mut inputs,
                &directory,
                &source.kustomize,
                &mut chart_downloads,
            )?;
            SourceType::Kustomize(build)
        } else if !is_default(&source.helm) || (should_detect && has_file("Chart.yaml")) {
            helm::add_chart_inputs(&mut inputs, &directory, &mut chart_downloads)?;
            let release = HelmRelease::new(
                Some(&mut inputs),
                &directory.path,
                &source.helm,
                referenced_trees,
            )?;
            SourceType::Helm(release)
        } else {
            let files =
                directory::collect_manifest_files(&mut inputs, &directory, &source.directory)?;
            SourceType::Directory(files)
        };
        Ok(Self {
            source,
            inputs: Some(inputs),
            source_type,
            chart_downloads,
        })
    }

    pub(crate) fn uses_helm(&self) -> bool {
        match &self.source_type {
            SourceType::Directory(_) => false,
            SourceType::Helm(_) => true,
            SourceType::Kustomize(build) => build.uses_helm,
        }
    }

    /// Returns whether the tree is rooted at `/`, so that its paths are shown with a leading slash.
    pub(crate) fn has_absolute_paths(&self) -> bool {
        self.inputs
            .as_ref()
            .is_some_and(|inputs| inputs.tree.is_file_system_root())
    }

    pub(crate) fn iter_file_paths(&self) -> impl Iterator<Item = &str> {
        let value_files = self.iter_value_files().map(|node| node.path.as_str());
        value_files.chain(self.inputs.iter().flat_map(InputFiles::iter_file_paths))
    }

    pub(crate) fn update_fingerprint(&self, hasher: &mut FingerprintHasher) {
        // The name of the revision does not affect the render.
        let source = ApplicationSource {
            target_revision: String::new(),
            ..self.source.clone()
        };
        hasher.update(json!(source).to_string());
        if let Some(inputs) = &self.inputs {
            inputs.update_fingerprint(hasher);
        }
        for node in self.iter_value_files() {
            hasher.update(&node.path);
            hasher.update(node.id);
        }
    }

    /// Returns Helm's value files, which may be in the repository of another source.
    fn iter_value_files(&self) -> impl Iterator<Item = &TreeNode> {
        let release = match &self.source_type {
            SourceType::Helm(release) => Some(release),
            SourceType::Directory(_) | SourceType::Kustomize(_) => None,
        };
        release
            .into_iter()
            .flat_map(HelmRelease::iter_repository_files)
    }
}
