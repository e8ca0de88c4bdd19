//! Moves sensitive values from manifests to Vault, and replaces them with references. See
//! `docs/how-to/extract.md`.
//!
//! 1. `manifest_index` relates the objects in files to the objects that reach a cluster.
//! 2. `extraction` chooses a Vault path and an edit for each value, or a manual step.
//! 3. `rewrite_order` computes the new content of the files.
//! 4. [`ExtractionPlan::apply_changes`] writes the values to Vault, and then the files.

mod config_map_consumers;
mod containers;
mod edit;
mod error;
mod extraction;
mod file_rewrite;
mod kv_writer;
mod literal;
mod manifest_index;
mod manual_reason;
mod report;
mod rewrite_order;
#[cfg(test)]
mod tests;
mod yaml_editor;

use std::collections::BTreeSet;
use std::path::PathBuf;

use keymount_source::Checkout;
use keymount_vault::CliClient;

pub(crate) use self::error::Error;
pub(crate) use self::extraction::ExtractOptions;
use self::extraction::{ExtractionSet, find_extractions};
use self::file_rewrite::FileRewrite;
use self::kv_writer::{SecretsByPath, write_secrets};
use self::manifest_index::{ManifestIndex, describe_manifest};
use self::manual_reason::ManualReason;
pub(crate) use self::report::{ExtractionReport, RequiredRole, ValueLocation};
use self::rewrite_order::plan_rewrites;
use crate::repo::{self, WorkingTree, format_path};

/// The Vault writes and file changes of one run. It has no `Debug`, because it contains the values.
pub(crate) struct ExtractionPlan {
    /// The description of the plan for the user.
    pub report: ExtractionReport,
    secrets: SecretsByPath,
    rewrites: Vec<FileRewrite>,
}

impl ExtractionPlan {
    /// Plans the extraction of the values below `paths`.
    ///
    /// Only files below `paths` will change, but their whole git working trees are read, because
    /// a ConfigMap can be used anywhere in one.
    pub(crate) async fn from_paths(
        paths: &[PathBuf],
        options: &ExtractOptions,
    ) -> Result<Self, Error> {
        let mut scope = Vec::new();
        for path in paths {
            scope.push(
                path.canonicalize()
                    .map_err(|error| repo::Error::Path(path.clone(), error))?,
            );
        }
        let mut roots = BTreeSet::from_iter(scope.iter().cloned());
        for path in &scope {
            let root = Checkout::from_path(path).root;
            if root.join(".git").exists() {
                roots.insert(root);
            }
        }
        let tree = WorkingTree::open(&Vec::from_iter(roots)).await?;
        Ok(Self::new(&ManifestIndex::new(&tree, &scope), options))
    }

    fn new(index: &ManifestIndex, options: &ExtractOptions) -> Self {
        let mut extractions = find_extractions(index, options);
        let rewrites = loop {
            match plan_rewrites(index, &extractions.automatic) {
                Ok(rewrites) => break rewrites,
                Err(uneditable) => {
                    exclude_uneditable_objects(&mut extractions, index, &uneditable.source_indexes)
                }
            }
        };

        let mut secrets = SecretsByPath::new();
        for extraction in &extractions.automatic {
            let values = extraction
                .values
                .iter()
                .map(|entry| (entry.key.clone(), entry.value.clone()));
            secrets
                .entry(extraction.vault_path.clone())
                .or_default()
                .extend(values);
        }
        let report = ExtractionReport::new(index, &extractions, &rewrites, options);
        Self {
            report,
            secrets,
            rewrites,
        }
    }

    /// Returns whether there is no value to move automatically.
    pub(crate) fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    /// Writes the values to Vault, and then the files. No file changes until every value has been
    /// read back.
    pub(crate) async fn apply_changes(&mut self, client: &CliClient) -> Result<(), Error> {
        let policy_paths = write_secrets(client, &self.secrets).await?;
        for rewrite in &self.rewrites {
            rewrite
                .write_atomically()
                .map_err(|cause| Error::WriteFile {
                    file: format_path(&rewrite.file),
                    cause,
                })?;
        }
        for role in &mut self.report.roles {
            role.paths = role
                .paths
                .iter()
                .filter_map(|path| policy_paths.get(path).cloned())
                .collect();
        }
        self.report.written = true;
        Ok(())
    }
}

/// Replaces each extraction that edits one of the `uneditable` source objects with a manual step.
fn exclude_uneditable_objects(
    extractions: &mut ExtractionSet,
    index: &ManifestIndex,
    uneditable: &BTreeSet<usize>,
) {
    for extraction in std::mem::take(&mut extractions.automatic) {
        let containers = extraction.list_containers();
        let mut edited = containers
            .iter()
            .map(|container| container.source_index)
            .chain([extraction.source_index]);
        match edited.find(|source_index| uneditable.contains(source_index)) {
            Some(source_index) => {
                let object = describe_manifest(index.sources[source_index].manifest);
                extractions
                    .add_manual_step(&extraction.site, ManualReason::UneditableText { object });
            }
            None => extractions.automatic.push(extraction),
        }
    }
}
