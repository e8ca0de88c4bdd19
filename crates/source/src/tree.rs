//! One interface to the files of a commit or of a working tree. Every read blocks.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use crate::error::{Error, FileError, UnsupportedFeature};
use crate::files::{self, NodeKind, ObjectId, TreeNode};
use crate::git::GitCommit;
use crate::yaml;

const LFS_POINTER_PREFIX: &[u8] = b"version https://git-lfs.";

/// The files of one revision.
#[derive(Clone)]
pub(crate) enum FileTree {
    Git(Arc<GitCommit>),
    /// The working tree with this root.
    Disk(Arc<Path>),
}

impl FileTree {
    /// Returns whether the root is `/`, as it is for a directory outside any repository.
    pub(crate) fn is_file_system_root(&self) -> bool {
        matches!(self, Self::Disk(root) if root.parent().is_none())
    }

    pub(crate) fn get_root(&self) -> TreeNode {
        let id = match self {
            Self::Git(commit) => commit.root_tree,
            Self::Disk(_) => ObjectId::default(),
        };
        TreeNode {
            path: String::new(),
            kind: NodeKind::Directory,
            id,
        }
    }

    /// Returns the entry of `parent` that has `name`, without following a symbolic link.
    pub(crate) fn find_child(
        &self,
        parent: &TreeNode,
        name: &str,
    ) -> Result<Option<TreeNode>, Error> {
        if parent.kind != NodeKind::Directory || name == ".git" {
            return Ok(None);
        }
        let path = files::join_path(&parent.path, name);
        match self {
            Self::Git(commit) => {
                let entries = commit
                    .objects
                    .read_tree(&parent.id)
                    .map_err(|error| build_read_error(parent, error))?;
                let Ok(index) = entries.binary_search_by(|entry| (*entry.name).cmp(name)) else {
                    return Ok(None);
                };
                let entry = &entries[index];
                Ok(Some(TreeNode {
                    path,
                    kind: entry.kind,
                    id: entry.id,
                }))
            }
            Self::Disk(root) => match fs::symlink_metadata(root.join(&path)) {
                Ok(metadata) => Ok(build_disk_node(path, &metadata)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(build_read_error(parent, error)),
            },
        }
    }

    /// Returns the entries of `directory`, sorted by name.
    pub(crate) fn list_children(&self, directory: &TreeNode) -> Result<Vec<TreeNode>, Error> {
        let mut names = self
            .list_names(directory)
            .map_err(|error| build_read_error(directory, error))?;
        names.sort();
        names
            .iter()
            .filter_map(|name| self.find_child(directory, name).transpose())
            .collect()
    }

    fn list_names(&self, directory: &TreeNode) -> io::Result<Vec<String>> {
        match self {
            Self::Git(commit) => {
                let entries = commit.objects.read_tree(&directory.id)?;
                Ok(entries.iter().map(|entry| entry.name.to_string()).collect())
            }
            Self::Disk(root) => {
                let mut names = Vec::new();
                for entry in fs::read_dir(root.join(&directory.path))? {
                    let name = entry?.file_name().into_string();
                    names.push(name.map_err(|_| io::Error::other("a name in it is not UTF-8"))?);
                }
                Ok(names)
            }
        }
    }

    /// Returns the content of a file, or the target of a symbolic link.
    pub(crate) fn read_content(&self, node: &TreeNode) -> Result<Vec<u8>, Error> {
        let result = match self {
            Self::Git(commit) => commit.objects.read_object(&node.id),
            Self::Disk(root) => read_from_disk(&root.join(&node.path), node.kind),
        };
        let bytes = result.map_err(|error| build_read_error(node, error))?;
        if bytes.starts_with(LFS_POINTER_PREFIX) {
            return Err(UnsupportedFeature::GitLfs(node.path.clone()).into());
        }
        Ok(bytes)
    }

    /// Like [`Self::read_content`], for a small file that is read again after every commit.
    pub(crate) fn read_cached_content(&self, node: &TreeNode) -> Result<Arc<[u8]>, Error> {
        match self {
            Self::Git(commit) => commit
                .objects
                .read_cached_blob(&node.id)
                .map_err(|error| build_read_error(node, error)),
            Self::Disk(_) => self.read_content(node).map(Arc::from),
        }
    }

    /// Returns the first YAML document of a configuration file such as `Chart.yaml`.
    pub(crate) fn read_config(&self, file: &TreeNode) -> Result<Value, Error> {
        yaml::parse_config(&file.path, &self.read_cached_content(file)?)
    }
}

fn read_from_disk(path: &Path, kind: NodeKind) -> io::Result<Vec<u8>> {
    if kind == NodeKind::Symlink {
        return Ok(fs::read_link(path)?.into_os_string().into_encoded_bytes());
    }
    files::check_file_size(path.metadata()?.len())?;
    fs::read(path)
}

/// Returns `None` for a socket, a pipe or a device.
fn build_disk_node(path: String, metadata: &Metadata) -> Option<TreeNode> {
    let kind = if metadata.is_file() {
        NodeKind::File
    } else if metadata.is_dir() {
        NodeKind::Directory
    } else if metadata.is_symlink() {
        NodeKind::Symlink
    } else {
        return None;
    };
    let mut id = ObjectId::default();
    id[..4].copy_from_slice(&(metadata.len() as u32).to_le_bytes());
    id[4..12].copy_from_slice(&metadata.ctime().to_le_bytes());
    id[12..].copy_from_slice(&metadata.ctime_nsec().to_le_bytes());
    Some(TreeNode { path, kind, id })
}

fn build_read_error(node: &TreeNode, error: io::Error) -> Error {
    Error::in_file(&node.path, FileError::Unreadable(error.to_string()))
}
