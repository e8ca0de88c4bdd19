//! `kustomize build`: its inputs, its command line and its output.

mod inputs;
mod overrides;

use std::path::Path;

use keymount_api::source::{KustomizeOptions, is_default};
use serde_json::Value;

use self::inputs::KustomizationWalker;
use crate::charts::ChartDownload;
use crate::error::Error;
use crate::files::{self, TreeNode};
use crate::input_files::InputFiles;
use crate::manifest::{self, Manifest};
use crate::process::{self, ToolInvocation};
use crate::target::RenderTarget;
use crate::yaml;

/// The file names that Kustomize accepts for a kustomization.
pub const KUSTOMIZATION_FILE_NAMES: [&str; 3] =
    ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// A kustomization whose inputs have been listed.
pub(crate) struct KustomizeBuild {
    directory: String,
    kustomization_path: String,
    /// The content that replaces the kustomization, if the Application has overrides.
    overridden_content: Option<String>,
    pub(crate) uses_helm: bool,
}

impl KustomizeBuild {
    /// Adds all files that the kustomization in `directory` reads to `inputs`, and its remote
    /// charts to `downloads`.
    pub(crate) fn new(
        inputs: &mut InputFiles,
        directory: &TreeNode,
        options: &KustomizeOptions,
        downloads: &mut Vec<ChartDownload>,
    ) -> Result<Self, Error> {
        let mut root = inputs::read_kustomization(inputs, directory.clone())?;
        let mut overridden_content = None;
        if !is_default(options) {
            let mut options = options.clone();
            if options.ignore_missing_components {
                options.components.retain(|path| {
                    !matches!(inputs.add_optional_path(&directory.path, path), Ok(None))
                });
            }
            overrides::apply_overrides(&mut root.fields, &options)?;
            overridden_content = Some(Value::Object(root.fields.clone()).to_string());
        }

        let mut walker = KustomizationWalker::new(inputs, downloads);
        walker.visit_recursively(&root)?;
        Ok(Self {
            directory: root.directory.path,
            kustomization_path: root.path,
            overridden_content,
            uses_helm: walker.uses_helm,
        })
    }

    /// Writes the overrides to the staged kustomization, and returns the command that builds it.
    pub(crate) fn prepare_invocation(
        &self,
        target: &RenderTarget,
        input_directory: &Path,
    ) -> Result<ToolInvocation, Error> {
        if let Some(content) = &self.overridden_content {
            std::fs::write(input_directory.join(&self.kustomization_path), content)?;
        }
        let mut arguments = vec![
            "build".to_owned(),
            input_directory.join(&self.directory).display().to_string(),
        ];
        if self.uses_helm {
            arguments.push("--enable-helm".into());
            arguments.push(format!(
                "--helm-command={}",
                process::find_executable("helm")?.display()
            ));
            arguments.extend(target.build_capability_flags("--helm-", "", &[]));
        }
        Ok(ToolInvocation {
            tool: "kustomize",
            arguments,
            stdin: Vec::new(),
        })
    }

    pub(crate) fn parse_output(&self, stdout: &[u8]) -> Result<Vec<Manifest>, Error> {
        let documents =
            yaml::parse_documents(&files::join_path(&self.directory, "(output)"), stdout)?;
        manifest::collect_rendered_manifests(&self.kustomization_path, documents)
    }
}
