//! The files that one render reads. The fingerprint covers exactly these, and a renderer sees no
//! others.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::Path;

use ring::digest;

use crate::error::{Error, FileError, UnsupportedFeature};
use crate::files::{self, NodeKind, ObjectId, TreeNode};
use crate::tree::FileTree;

const MAX_VISITED_PATHS: usize = 200_000;
const MAX_SYMLINKS_PER_PATH: usize = 40;
const MAX_DIRECTORY_DEPTH: usize = 64;
const MAX_STAGED_BYTES: usize = 128 << 20;
const FINGERPRINT_BYTES: usize = 16;

/// The number of bytes that may still be copied for one renderer: files, charts and values
/// together.
pub(crate) struct ByteBudget {
    remaining_bytes: usize,
}

impl ByteBudget {
    pub(crate) fn new() -> Self {
        Self {
            remaining_bytes: MAX_STAGED_BYTES,
        }
    }

    pub(crate) fn remaining_bytes(&self) -> usize {
        self.remaining_bytes
    }

    /// Deducts `byte_count`, or fails with an error that names `file`.
    pub(crate) fn consume_bytes(&mut self, file: &str, byte_count: usize) -> Result<(), Error> {
        if byte_count > self.remaining_bytes {
            return Err(Error::in_file(
                file,
                FileError::SourceTooLarge(MAX_STAGED_BYTES),
            ));
        }
        self.remaining_bytes -= byte_count;
        Ok(())
    }
}

/// Computes the fingerprint of a render from length-prefixed parts.
pub(crate) struct FingerprintHasher(digest::Context);

impl FingerprintHasher {
    pub(crate) fn new() -> Self {
        Self(digest::Context::new(&digest::SHA256))
    }

    pub(crate) fn update(&mut self, part: impl AsRef<[u8]>) {
        let part = part.as_ref();
        self.0.update(&(part.len() as u64).to_le_bytes());
        self.0.update(part);
    }

    pub(crate) fn finish(self) -> String {
        hex::encode(&self.0.finish().as_ref()[..FINGERPRINT_BYTES])
    }
}

/// The subset of a tree that one render reads. Resolving a path adds it to the subset.
pub(crate) struct InputFiles {
    pub(crate) tree: FileTree,
    /// The kustomizations and `Chart.yaml` files that are rendered, and not merely copied.
    pub(crate) rendered_roots: Vec<String>,
    /// The inputs that were added by their own path, and not as part of a directory.
    pub(crate) named_paths: BTreeSet<String>,
    /// Files and directories, by path.
    entries: BTreeMap<String, InputEntry>,
    /// The real path of the target, by the path of the link.
    symlinks: BTreeMap<String, String>,
    visited_path_count: usize,
}

#[derive(Clone, Copy)]
struct InputEntry {
    kind: NodeKind,
    id: ObjectId,
}

enum PathLookup {
    Found(TreeNode),
    /// Nothing exists at this real path.
    Missing(String),
}

/// The state of resolving one path, segment by segment.
struct PathCursor {
    /// The existing nodes from the root to the current position. It is empty above the root.
    ancestors: Vec<TreeNode>,
    /// The segments after the last existing node.
    missing_segments: Vec<String>,
    symlink_count: usize,
}

impl PathCursor {
    /// Returns the last existing node, or an error about `reported_path` above the root.
    fn get_current_node(&self, reported_path: &str) -> Result<&TreeNode, Error> {
        self.ancestors
            .last()
            .ok_or_else(|| build_outside_error(reported_path))
    }
}

impl InputFiles {
    pub(crate) fn new(tree: FileTree) -> Self {
        Self {
            tree,
            rendered_roots: Vec::new(),
            named_paths: BTreeSet::new(),
            entries: BTreeMap::new(),
            symlinks: BTreeMap::new(),
            visited_path_count: 0,
        }
    }

    /// Adds the file or directory at `path`, relative to `directory`, if it exists. Symbolic links
    /// are followed.
    pub(crate) fn add_optional_path(
        &mut self,
        directory: &str,
        path: &str,
    ) -> Result<Option<TreeNode>, Error> {
        match self.look_up_path(directory, path)? {
            PathLookup::Found(node) => Ok(Some(node)),
            PathLookup::Missing(_) => Ok(None),
        }
    }

    /// Like [`Self::add_optional_path`], but fails if the path does not exist.
    pub(crate) fn add_required_path(
        &mut self,
        directory: &str,
        path: &str,
    ) -> Result<TreeNode, Error> {
        match self.look_up_path(directory, path)? {
            PathLookup::Found(node) => Ok(node),
            PathLookup::Missing(real_path) => Err(Error::in_file(&real_path, FileError::NotFound)),
        }
    }

    /// Like [`Self::add_optional_path`], but returns the real path whether or not it exists.
    pub(crate) fn resolve_real_path(
        &mut self,
        directory: &str,
        path: &str,
    ) -> Result<String, Error> {
        match self.look_up_path(directory, path)? {
            PathLookup::Found(node) => Ok(node.path),
            PathLookup::Missing(real_path) => Ok(real_path),
        }
    }

    fn look_up_path(&mut self, directory: &str, path: &str) -> Result<PathLookup, Error> {
        let Some(full_path) = files::resolve_relative_path(directory, path) else {
            return Err(build_outside_error(&files::join_path(directory, path)));
        };
        let mut cursor = PathCursor {
            ancestors: vec![self.tree.get_root()],
            missing_segments: Vec::new(),
            symlink_count: 0,
        };
        self.advance_cursor(&mut cursor, &full_path, &full_path)?;

        let node = cursor
            .ancestors
            .pop()
            .ok_or_else(|| build_outside_error(&full_path))?;
        if !cursor.missing_segments.is_empty() {
            return Ok(PathLookup::Missing(files::join_path(
                &node.path,
                &cursor.missing_segments.join("/"),
            )));
        }
        self.add_node(&node);
        self.named_paths.insert(node.path.clone());
        Ok(PathLookup::Found(node))
    }

    /// Moves `cursor` along `path` as the kernel would. Errors name `reported_path`.
    fn advance_cursor(
        &mut self,
        cursor: &mut PathCursor,
        path: &str,
        reported_path: &str,
    ) -> Result<(), Error> {
        for segment in path
            .split('/')
            .filter(|segment| !matches!(*segment, "" | "."))
        {
            self.count_visit(reported_path)?;
            let parent = cursor.get_current_node(reported_path)?;
            if segment == ".." {
                if cursor.missing_segments.pop().is_none() {
                    cursor.ancestors.pop();
                }
                continue;
            }
            let child = if cursor.missing_segments.is_empty() {
                self.tree.find_child(parent, segment)?
            } else {
                None
            };
            let Some(child) = child else {
                cursor.missing_segments.push(segment.to_owned());
                continue;
            };
            match child.kind {
                NodeKind::Submodule => return Err(UnsupportedFeature::Submodule(child.path).into()),
                NodeKind::Symlink => self.follow_symlink(cursor, child)?,
                NodeKind::File | NodeKind::Directory => cursor.ancestors.push(child),
            }
        }
        Ok(())
    }

    fn follow_symlink(&mut self, cursor: &mut PathCursor, link: TreeNode) -> Result<(), Error> {
        cursor.symlink_count += 1;
        let target = String::from_utf8_lossy(&self.tree.read_cached_content(&link)?).into_owned();
        if cursor.symlink_count > MAX_SYMLINKS_PER_PATH {
            return Err(Error::in_file(&link.path, FileError::SymlinkLoop));
        }
        if target.starts_with('/') {
            return Err(build_outside_error(&link.path));
        }
        self.advance_cursor(cursor, &target, &link.path)?;

        let real_path = cursor.get_current_node(&link.path)?.path.clone();
        if !cursor.missing_segments.is_empty() {
            return Err(Error::in_file(&link.path, FileError::DanglingSymlink));
        }
        self.add_symlink(link.path, real_path);
        Ok(())
    }

    fn count_visit(&mut self, path: &str) -> Result<(), Error> {
        self.visited_path_count += 1;
        if self.visited_path_count > MAX_VISITED_PATHS {
            return Err(Error::in_file(path, FileError::TooManyFiles));
        }
        Ok(())
    }

    /// Adds a file, or a directory without its contents.
    pub(crate) fn add_node(&mut self, node: &TreeNode) {
        // The id of a directory would also change with files that are not inputs.
        let id = if node.kind == NodeKind::Directory {
            ObjectId::default()
        } else {
            node.id
        };
        self.entries.insert(
            node.path.clone(),
            InputEntry {
                kind: node.kind,
                id,
            },
        );
    }

    /// Adds everything in and below `directory`, and the targets of its symbolic links.
    pub(crate) fn add_recursively(&mut self, directory: &TreeNode) -> Result<(), Error> {
        let mut visited_directories = HashSet::new();
        let mut pending = vec![directory.clone()];
        while let Some(node) = pending.pop() {
            match node.kind {
                NodeKind::Submodule => return Err(UnsupportedFeature::Submodule(node.path).into()),
                NodeKind::Symlink => pending.push(self.add_required_path("", &node.path)?),
                NodeKind::File => self.add_node(&node),
                NodeKind::Directory => {
                    if visited_directories.insert(node.path.clone()) {
                        self.add_node(&node);
                        pending.extend(self.list_directory(&node)?);
                    }
                }
            }
        }
        Ok(())
    }

    /// Makes the input at `real_path` also appear at `link_path`.
    pub(crate) fn add_symlink(&mut self, link_path: String, real_path: String) {
        self.symlinks.insert(link_path, real_path);
    }

    /// Returns the entries of `directory` without adding them.
    pub(crate) fn list_directory(&mut self, directory: &TreeNode) -> Result<Vec<TreeNode>, Error> {
        if directory.path.matches('/').count() > MAX_DIRECTORY_DEPTH {
            return Err(Error::in_file(
                &directory.path,
                FileError::DirectoryTooDeep(MAX_DIRECTORY_DEPTH),
            ));
        }
        let children = self.tree.list_children(directory)?;
        for child in &children {
            self.count_visit(&child.path)?;
        }
        Ok(children)
    }

    pub(crate) fn iter_file_paths(&self) -> impl Iterator<Item = &str> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.kind == NodeKind::File)
            .map(|(path, _)| path.as_str())
    }

    pub(crate) fn update_fingerprint(&self, hasher: &mut FingerprintHasher) {
        for (path, entry) in &self.entries {
            hasher.update(path);
            hasher.update(entry.id);
        }
        for (link_path, real_path) in &self.symlinks {
            hasher.update(link_path);
            hasher.update(real_path);
        }
    }

    /// Writes the files and directories below `root`.
    pub(crate) fn stage_files(&self, root: &Path, budget: &mut ByteBudget) -> Result<(), Error> {
        for (path, &InputEntry { kind, id }) in &self.entries {
            if kind == NodeKind::Directory {
                fs::create_dir_all(root.join(path))?;
                continue;
            }
            let bytes = self.tree.read_content(&TreeNode {
                path: path.clone(),
                kind,
                id,
            })?;
            budget.consume_bytes(path, bytes.len())?;
            files::write_file(&root.join(path), &bytes)?;
        }
        Ok(())
    }

    /// Creates the symbolic links below `root`. This must follow the staging of all files and
    /// charts, so that no write goes through a link.
    pub(crate) fn stage_symlinks(&self, root: &Path) -> Result<(), Error> {
        for (link_path, real_path) in &self.symlinks {
            let link = root.join(link_path);
            files::create_parent_directories(&link)?;
            std::os::unix::fs::symlink(root.join(real_path), link)?;
        }
        Ok(())
    }
}

fn build_outside_error(path: &str) -> Error {
    Error::in_file(path, FileError::OutsideRepository)
}
