//! Argo CD's directory source: a directory of plain manifests.

use bstr::ByteSlice;
use globset::{GlobBuilder, GlobMatcher};
use keymount_api::source::DirectoryOptions;

use crate::error::{Error, FileError, SpecError, UnsupportedFeature};
use crate::files::{NodeKind, TreeNode};
use crate::input_files::InputFiles;
use crate::manifest::{BoundedManifests, Manifest, parse_manifests};
use crate::tree::FileTree;

const MAX_TOTAL_BYTES: usize = 32 << 20;
const MAX_GLOB_BYTES: usize = 4096;
const MAX_GLOB_ALTERNATIONS: usize = 32;
const SKIP_MARKER: &[u8] = b"# +argocd:skip-file-rendering";

/// Adds the manifest files in `directory` to `inputs`, and returns them in depth-first name order.
pub(crate) fn collect_manifest_files(
    inputs: &mut InputFiles,
    directory: &TreeNode,
    options: &DirectoryOptions,
) -> Result<Vec<TreeNode>, Error> {
    let include = compile_glob("include", &options.include)?;
    let exclude = compile_glob("exclude", &options.exclude)?;
    let is_included = |path: &str| include.as_ref().is_none_or(|glob| glob.is_match(path));
    let is_excluded = |path: &str| exclude.as_ref().is_some_and(|glob| glob.is_match(path));

    let mut files = Vec::new();
    let mut pending = inputs.list_directory(directory)?;
    pending.reverse();
    while let Some(node) = pending.pop() {
        let relative_path = node.path[directory.path.len()..].trim_start_matches('/');
        let extension = relative_path
            .rsplit_once('.')
            .map_or_default(|(_, extension)| extension);
        let is_selected = matches!(extension, "yaml" | "yml" | "json" | "jsonnet")
            && is_included(relative_path)
            && !is_excluded(relative_path);
        match node.kind {
            NodeKind::Directory if options.recurse => {
                pending.extend(inputs.list_directory(&node)?.into_iter().rev());
            }
            NodeKind::Submodule
                if options.recurse && !is_excluded(&format!("{relative_path}/")) =>
            {
                return Err(UnsupportedFeature::Submodule(node.path).into());
            }
            NodeKind::File | NodeKind::Symlink if is_selected && extension == "jsonnet" => {
                return Err(UnsupportedFeature::Jsonnet(node.path).into());
            }
            NodeKind::File if is_selected => {
                inputs.add_node(&node);
                files.push(node);
            }
            NodeKind::Symlink if is_selected => {
                let target = inputs.add_required_path("", &node.path)?;
                if target.kind == NodeKind::File {
                    files.push(target);
                }
            }
            _ => {}
        }
    }
    Ok(files)
}

/// Returns `None` for an empty `pattern`.
fn compile_glob(field: &'static str, pattern: &str) -> Result<Option<GlobMatcher>, SpecError> {
    if pattern.is_empty() {
        return Ok(None);
    }
    // Compiling a very large glob panics.
    if pattern.len() > MAX_GLOB_BYTES || pattern.matches('{').count() > MAX_GLOB_ALTERNATIONS {
        return Err(SpecError::GlobTooLong(field));
    }
    // In Argo CD, `**/` requires its slash, and `*` already matches across directories.
    let glob = GlobBuilder::new(&pattern.replace("**", "*"))
        .empty_alternates(true)
        .build()
        .map_err(|error| SpecError::InvalidGlob {
            field,
            reason: error.kind().clone(),
        })?;
    Ok(Some(glob.compile_matcher()))
}

/// Parses `files`, except those with Argo CD's skip marker.
pub(crate) fn read_manifests(tree: &FileTree, files: &[TreeNode]) -> Result<Vec<Manifest>, Error> {
    let mut manifests = BoundedManifests::default();
    let mut total_bytes = 0;
    for file in files {
        let bytes = tree.read_content(file)?;
        total_bytes += bytes.len();
        if total_bytes > MAX_TOTAL_BYTES {
            return Err(Error::in_file(
                &file.path,
                FileError::DirectoryTooLarge(MAX_TOTAL_BYTES),
            ));
        }
        let is_skipped = bytes
            .lines()
            .any(|line| line.trim_ascii_end() == SKIP_MARKER);
        if !is_skipped {
            manifests.try_extend(parse_manifests(&file.path, &bytes)?)?;
        }
    }
    Ok(manifests.into_vec())
}
