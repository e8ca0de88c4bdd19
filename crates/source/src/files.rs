//! The nodes of a file tree, repository-relative paths, and the size limit of a file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

pub(crate) const MAX_FILE_BYTES: usize = 16 << 20;

/// A git object id. For a file on disk, it encodes the size and the change time.
pub(crate) type ObjectId = [u8; 20];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NodeKind {
    File,
    Directory,
    Symlink,
    Submodule,
}

/// An entry of a commit or of a working tree.
#[derive(Clone)]
pub(crate) struct TreeNode {
    /// Relative to the root, with no symbolic link among its parents.
    pub(crate) path: String,
    pub(crate) kind: NodeKind,
    pub(crate) id: ObjectId,
}

/// Reads a file from disk, with the same size limit as for a file in git.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let expected_length = MAX_FILE_BYTES.min(file.metadata()?.len() as usize);
    let mut bytes = Vec::with_capacity(expected_length + 1);
    file.take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!(
            "is larger than {} MiB",
            MAX_FILE_BYTES >> 20
        )));
    }
    Ok(bytes)
}

/// Writes a file, and creates its parent directories if the first attempt fails.
pub(crate) fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::write(path, bytes).is_ok() {
        return Ok(());
    }
    create_parent_directories(path)?;
    fs::write(path, bytes)
}

pub(crate) fn create_parent_directories(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
}

/// Fails if a file of `length` bytes exceeds [`MAX_FILE_BYTES`].
pub(crate) fn check_file_size(length: u64) -> io::Result<()> {
    if length > MAX_FILE_BYTES as u64 {
        return Err(io::Error::other(format!(
            "it is larger than {} MiB",
            MAX_FILE_BYTES >> 20
        )));
    }
    Ok(())
}

/// Appends `name` to `directory`, which is empty for the root.
pub(crate) fn join_path(directory: &str, name: &str) -> String {
    if directory.is_empty() {
        name.to_owned()
    } else {
        format!("{directory}/{name}")
    }
}

/// Resolves `path` against `directory` lexically. Returns `None` if `path` is absolute or leaves
/// the root.
pub(crate) fn resolve_relative_path(directory: &str, path: &str) -> Option<String> {
    if path.starts_with('/') {
        return None;
    }
    let mut segments = Vec::new();
    for segment in directory.split('/').chain(path.split('/')) {
        match segment {
            "" | "." => {}
            ".." => {
                segments.pop()?;
            }
            name => segments.push(name),
        }
    }
    Some(segments.join("/"))
}
