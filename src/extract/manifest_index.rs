//! Relates the objects in files to the objects that reach a cluster.
//!
//! A *source object* is an object in a file. Its *instances* are the manifests that it becomes:
//! itself, or one for each kustomization that reads it.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use keymount_guard::object_index::ObjectIndex;
use keymount_guard::workload::Workload;
use keymount_guard::{LocatedManifest, WAIVE_ANNOTATION, Waivers};
use keymount_source::KUSTOMIZATION_FILE_NAMES;
use regex::Regex;

use super::manual_reason::ManualReason;
use crate::repo::{WorkingTree, format_path, read_text_lossy};

/// Matches a patch that addresses variables by index, or replaces a whole list or mapping. Such a
/// patch can undo an edit, or change the wrong variable after one.
static POSITIONAL_PATCH: LazyLock<Regex> = LazyLock::new(|| {
    let alternatives = [
        r"ontainers/\d+/env\b",
        r#"/spec/\w*ontainers(/\d+)?["'\s,}]"#,
        r"\benv\.\d",
        r#"\$patch"?: *"?replace"#,
        r#"/template/metadata(/annotations)?["'\s,}]"#,
    ];
    Regex::new(&alternatives.join("|")).expect("the pattern is valid")
});

/// An object in a file.
pub(super) struct SourceObject<'a> {
    pub(super) manifest_index: usize,
    pub(super) manifest: &'a LocatedManifest,
    /// The canonical path of the file.
    pub(super) file: PathBuf,
    /// The manifest indexes of the object's instances.
    pub(super) instances: BTreeSet<usize>,
    /// The number of kustomizations that read the file.
    render_count: usize,
}

/// A *manifest index* is an index into the working tree's manifests, and a *source index* is an
/// index into `sources`.
pub(super) struct ManifestIndex<'a> {
    pub(super) tree: &'a WorkingTree,
    pub(super) objects: ObjectIndex<'a>,
    pub(super) sources: Vec<SourceObject<'a>>,
    /// For each manifest, the source indexes of itself, or of its base and its patches.
    pub(super) sources_by_manifest: Vec<Vec<usize>>,
    /// For each manifest, its valid pod templates.
    pub(super) workloads_by_manifest: Vec<Vec<Workload>>,
    /// The paths below which files may change.
    scope: &'a [PathBuf],
}

type SourcesByFile<'a> = HashMap<&'a Path, BTreeSet<usize>>;

pub(super) fn is_kustomization(file: &Path) -> bool {
    KUSTOMIZATION_FILE_NAMES
        .iter()
        .any(|name| file.ends_with(name))
}

/// Returns whether `manifest` is the output of a render, which has no line number.
pub(super) fn is_rendered(manifest: &LocatedManifest) -> bool {
    manifest.line == 0
}

/// Formats `KIND NAME in FILE`.
pub(super) fn describe_manifest(manifest: &LocatedManifest) -> String {
    format!(
        "{} {} in {}",
        manifest.kind(),
        manifest.name(),
        format_path(&manifest.file)
    )
}

impl<'a> ManifestIndex<'a> {
    pub(super) fn new(tree: &'a WorkingTree, scope: &'a [PathBuf]) -> Self {
        let manifest_count = tree.entries.len();
        let objects = ObjectIndex::new(&tree.entries);
        let workloads_by_manifest = (0..manifest_count)
            .map(|manifest_index| {
                Workload::from_manifest(&objects, manifest_index)
                    .into_iter()
                    .flatten()
                    .collect()
            })
            .collect();
        let mut index = Self {
            tree,
            objects,
            sources: Vec::new(),
            sources_by_manifest: vec![Vec::new(); manifest_count],
            workloads_by_manifest,
            scope,
        };
        let sources_by_file = index.add_source_objects();
        index.add_rendered_instances(&sources_by_file);
        index
    }

    fn add_source_objects(&mut self) -> SourcesByFile<'a> {
        let mut sources_by_identity = HashMap::new();
        let mut sources_by_file = SourcesByFile::new();
        for (manifest_index, manifest) in self.tree.entries.iter().enumerate() {
            if is_rendered(manifest) {
                continue;
            }
            // A file that is read through several symlinks gives one source object.
            let file = manifest
                .file
                .canonicalize()
                .unwrap_or_else(|_| manifest.file.to_path_buf());
            let namespace = &manifest.object["metadata"]["namespace"];
            let identity = (
                file.clone(),
                manifest.line,
                manifest.kind(),
                manifest.name(),
                namespace,
            );
            let source_index = *sources_by_identity
                .entry(identity)
                .or_insert(self.sources.len());
            if source_index == self.sources.len() {
                self.sources.push(SourceObject {
                    manifest_index,
                    manifest,
                    file,
                    instances: BTreeSet::new(),
                    render_count: 0,
                });
            }
            sources_by_file
                .entry(&manifest.file)
                .or_default()
                .insert(source_index);
            self.sources_by_manifest[manifest_index].push(source_index);
            if manifest.is_complete() {
                self.sources[source_index].instances.insert(manifest_index);
            }
        }
        sources_by_file
    }

    fn add_rendered_instances(&mut self, sources_by_file: &SourcesByFile) {
        let mut inputs_by_render: HashMap<_, Vec<usize>> = HashMap::new();
        for (manifest_index, manifest) in self.tree.entries.iter().enumerate() {
            // The templates of a chart are not source objects.
            if !is_rendered(manifest) || manifest.origin.is_chart() {
                continue;
            }
            let inputs = inputs_by_render
                .entry(Arc::as_ptr(&manifest.origin))
                .or_insert_with(|| {
                    let files = manifest.origin.input_files.iter();
                    let inputs: Vec<_> = files
                        .filter_map(|file| sources_by_file.get(file.as_path()))
                        .flatten()
                        .copied()
                        .collect();
                    for source_index in &inputs {
                        self.sources[*source_index].render_count += 1;
                    }
                    inputs
                });
            let matches = self.match_source_objects(manifest, inputs);
            for source_index in &matches {
                self.sources[*source_index].instances.insert(manifest_index);
            }
            self.sources_by_manifest[manifest_index] = matches;
        }
    }

    /// Returns the source objects among `candidates` from which `rendered` was most likely built.
    /// A kustomization can add a prefix and a suffix to a name, and can set the namespace.
    fn match_source_objects(&self, rendered: &LocatedManifest, candidates: &[usize]) -> Vec<usize> {
        let get_match_length = |source_index: &usize| {
            let source = self.sources[*source_index].manifest;
            let is_match =
                source.kind() == rendered.kind() && rendered.name().contains(source.name());
            is_match.then_some(source.name().len())
        };
        let Some(longest) = candidates.iter().filter_map(get_match_length).max() else {
            return Vec::new();
        };
        let mut matches: Vec<_> = candidates
            .iter()
            .copied()
            .filter(|candidate| get_match_length(candidate) == Some(longest))
            .collect();

        let namespace = rendered.namespace();
        let get_namespace = |source_index: &usize| self.sources[*source_index].manifest.namespace();
        if !namespace.is_empty()
            && matches
                .iter()
                .any(|source| get_namespace(source) == namespace)
        {
            matches.retain(|source| {
                get_namespace(source) == namespace || get_namespace(source).is_empty()
            });
        }
        matches
    }

    pub(super) fn get_manifest(&self, manifest_index: usize) -> &'a LocatedManifest {
        &self.tree.entries[manifest_index]
    }

    fn iter_instances(&self, source: &SourceObject) -> impl Iterator<Item = &'a LocatedManifest> {
        source
            .instances
            .iter()
            .map(|manifest_index| self.get_manifest(*manifest_index))
    }

    /// Iterates over the source objects from which the manifest at `manifest_index` is built.
    pub(super) fn iter_sources(
        &self,
        manifest_index: usize,
    ) -> impl Iterator<Item = &SourceObject<'a>> {
        self.sources_by_manifest[manifest_index]
            .iter()
            .map(|source_index| &self.sources[*source_index])
    }

    pub(super) fn is_in_scope(&self, file: &Path) -> bool {
        self.scope.iter().any(|path| file.starts_with(path))
    }

    /// Returns whether the manifest or its Application has a waiver for `key`.
    pub(super) fn is_waived(&self, manifest_index: usize, key: &str) -> bool {
        let manifest = self.get_manifest(manifest_index);
        let has_waiver = |waivers: &Waivers| {
            waivers
                .find_waiver(manifest.kind(), manifest.name(), key)
                .is_some()
        };
        has_waiver(&Waivers::from_object_annotation(
            manifest.get_annotation(WAIVE_ANNOTATION),
        )) || manifest
            .origin
            .application
            .as_ref()
            .is_some_and(|application| has_waiver(&application.waivers))
    }

    /// Rejects an object that is out of scope, or whose edit would have unknown effects.
    pub(super) fn check_editable(&self, source: &SourceObject) -> Result<(), ManualReason> {
        if !self.is_in_scope(&source.file) {
            return Err(ManualReason::ObjectOutOfScope {
                object: describe_manifest(source.manifest),
            });
        }
        let origins: BTreeSet<_> = self
            .iter_instances(source)
            .map(|instance| Arc::as_ptr(&instance.origin))
            .collect();
        if origins.is_empty() || origins.len() < source.render_count {
            return Err(ManualReason::UnknownRenderOutput {
                object: describe_manifest(source.manifest),
            });
        }
        Ok(())
    }

    /// Returns the first input file of the renders of `source` whose path and text satisfy
    /// `predicate`.
    pub(super) fn find_render_input(
        &self,
        source: &SourceObject,
        predicate: impl Fn(&Path, &str) -> bool,
    ) -> Option<String> {
        let files: BTreeSet<_> = self
            .iter_instances(source)
            .filter(|instance| is_rendered(instance))
            .flat_map(|instance| &instance.origin.input_files)
            .collect();
        files
            .into_iter()
            .find(|file| predicate(file, &read_text_lossy(file)))
            .map(|file| format_path(file))
    }

    /// Returns the file of a patch that could undo an edit to the containers of `source`.
    pub(super) fn find_positional_patch(&self, source: &SourceObject) -> Option<String> {
        // Kustomize merges lists by name only in built-in kinds. In other kinds it replaces them.
        let is_custom_kind = source.manifest.object["apiVersion"]
            .as_str()
            .is_some_and(|version| version.contains('.'));
        let has_patch = source
            .instances
            .iter()
            .flat_map(|instance| self.iter_sources(*instance))
            .any(|other| other.manifest_index != source.manifest_index);
        self.find_render_input(source, |file, text| {
            // "ontainers" matches both `containers` and `initContainers`.
            POSITIONAL_PATCH.is_match(text)
                || (is_custom_kind
                    && is_kustomization(file)
                    && (has_patch || text.contains("ontainers")))
        })
    }

    /// Returns the namespace of the instances of `source`: `Some("")` if none has a namespace, and
    /// `None` if they differ.
    pub(super) fn find_common_namespace(&self, source: &SourceObject) -> Option<&'a str> {
        let mut namespaces = self
            .iter_instances(source)
            .map(LocatedManifest::namespace)
            .filter(|namespace| !namespace.is_empty());
        let first = namespaces.next().unwrap_or_default();
        namespaces
            .all(|namespace| namespace == first)
            .then_some(first)
    }
}
