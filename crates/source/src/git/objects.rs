//! Reads the objects of a repository through one `git cat-file` process that all Applications
//! share. Every read blocks.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use hex::FromHex;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::transport::isolate_environment;
use crate::files::{self, NodeKind, ObjectId};
use crate::process;

/// `git cat-file` is stopped after this time to free its memory. A restart takes milliseconds.
const CAT_FILE_LIFETIME: Duration = Duration::from_secs(3);
const MAX_CACHED_BLOB_BYTES: usize = 16 << 10;
/// The position of the tree id in a commit object, which starts with `tree <40 hex digits>`.
const COMMIT_TREE_ID_RANGE: std::ops::Range<usize> = 5..45;

/// An entry of a git tree object.
pub(crate) struct TreeEntry {
    pub(crate) name: Box<str>,
    pub(crate) kind: NodeKind,
    pub(crate) id: ObjectId,
}

/// The identity of a commit and of its root tree.
pub(super) struct CommitHeader {
    pub(super) sha: String,
    pub(super) root_tree: ObjectId,
}

/// The object database of one cached repository.
pub(crate) struct ObjectStore {
    git_directory: TempDir,
    cat_file: Arc<Mutex<Option<CatFileProcess>>>,
    trees: GenerationalCache<Arc<[TreeEntry]>>,
    small_blobs: GenerationalCache<Arc<[u8]>>,
}

impl ObjectStore {
    pub(super) fn new(git_directory: TempDir) -> Self {
        Self {
            git_directory,
            cat_file: Arc::default(),
            trees: GenerationalCache::new(),
            small_blobs: GenerationalCache::new(),
        }
    }

    pub(super) fn git_directory(&self) -> &Path {
        self.git_directory.path()
    }

    /// Evicts the cached objects that were not used since the previous call.
    pub(super) fn advance_generation(&self) {
        self.trees.advance_generation();
        self.small_blobs.advance_generation();
    }

    /// Returns the commit that the hex `object_name` is or points to.
    pub(super) fn find_commit(&self, object_name: &str) -> io::Result<Option<CommitHeader>> {
        let Some(GitObject { sha, content }) =
            self.find_object(&format!("{object_name}^{{commit}}"))?
        else {
            return Ok(None);
        };
        let root_tree = content
            .get(COMMIT_TREE_ID_RANGE)
            .and_then(|digits| ObjectId::from_hex(digits).ok());
        Ok(root_tree.map(|root_tree| CommitHeader { sha, root_tree }))
    }

    pub(crate) fn read_object(&self, id: &ObjectId) -> io::Result<Vec<u8>> {
        match self.find_object(&hex::encode(id))? {
            Some(object) => Ok(object.content),
            None => Err(io::Error::other("the object is missing from the git cache")),
        }
    }

    /// Reads a file that every fingerprint needs, such as a kustomization.
    pub(crate) fn read_cached_blob(&self, id: &ObjectId) -> io::Result<Arc<[u8]>> {
        let load_blob = || Ok(self.read_object(id)?.into());
        self.small_blobs
            .get_or_load(id, load_blob, |blob| blob.len() < MAX_CACHED_BLOB_BYTES)
    }

    /// Returns the entries of a tree, sorted by name.
    pub(crate) fn read_tree(&self, id: &ObjectId) -> io::Result<Arc<[TreeEntry]>> {
        let load_tree = || {
            parse_tree(&self.read_object(id)?)
                .ok_or_else(|| io::Error::other("its git tree is malformed"))
        };
        self.trees.get_or_load(id, load_tree, |_| true)
    }

    fn find_object(&self, name: &str) -> io::Result<Option<GitObject>> {
        let mut idle_process = self.cat_file.lock();
        let mut process = match idle_process.take() {
            Some(process) => process,
            None => {
                self.schedule_cat_file_shutdown()?;
                CatFileProcess::spawn(self.git_directory())?
            }
        };
        // After an error the pipe may hold a partial response, so the process is dropped.
        let object = process.request_object(name)?;
        *idle_process = Some(process);
        Ok(object)
    }

    fn schedule_cat_file_shutdown(&self) -> io::Result<()> {
        let cat_file = Arc::downgrade(&self.cat_file);
        std::thread::Builder::new().spawn(move || {
            std::thread::sleep(CAT_FILE_LIFETIME);
            if let Some(cat_file) = cat_file.upgrade() {
                // The process is killed after the lock is released.
                let process = cat_file.lock().take();
                drop(process);
            }
        })?;
        Ok(())
    }
}

/// Returns `None` for a tree that git would not check out, such as one with an entry named `..`.
fn parse_tree(mut remaining: &[u8]) -> Option<Arc<[TreeEntry]>> {
    let mut entries = Vec::new();
    while !remaining.is_empty() {
        let (mode, rest) = remaining.split_once_str(" ")?;
        let (name, rest) = rest.split_once_str("\0")?;
        let (id, rest) = rest.split_first_chunk()?;
        let kind = match mode {
            b"40000" | b"040000" => NodeKind::Directory,
            b"120000" => NodeKind::Symlink,
            b"160000" => NodeKind::Submodule,
            _ => NodeKind::File,
        };
        if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
            return None;
        }
        entries.push(TreeEntry {
            name: name.to_str_lossy().into(),
            kind,
            id: *id,
        });
        remaining = rest;
    }
    entries.sort_by(|left, right| left.name.cmp(&right.name));
    let has_unique_names = entries.is_sorted_by(|left, right| left.name < right.name);
    if has_unique_names {
        Some(entries.into())
    } else {
        None
    }
}

struct GitObject {
    sha: String,
    content: Vec<u8>,
}

/// A running `git cat-file --batch`, which is killed on drop.
struct CatFileProcess {
    child: Child,
    stdin: ChildStdin,
    stdout: BufReader<ChildStdout>,
}

impl CatFileProcess {
    fn spawn(git_directory: &Path) -> io::Result<Self> {
        let mut git = Command::new(process::find_executable("git").map_err(io::Error::other)?);
        isolate_environment(&mut git, git_directory);
        git.args(["-c", "core.deltaBaseCacheLimit=8m", "cat-file", "--batch"]);
        let mut child = git
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let stdin = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self {
            child,
            stdin,
            stdout: BufReader::new(stdout),
        })
    }

    fn request_object(&mut self, name: &str) -> io::Result<Option<GitObject>> {
        self.stdin.write_all(format!("{name}\n").as_bytes())?;
        let mut header = String::new();
        self.stdout.read_line(&mut header)?;
        let header_fields: Vec<_> = header.split_whitespace().collect();
        let (sha, size) = match header_fields[..] {
            [sha, _type, size] => (sha, size),
            [_name, "missing" | "ambiguous"] => return Ok(None),
            _ => return Err(io::Error::other("git cat-file exited unexpectedly")),
        };
        let size: usize = size.parse().map_err(io::Error::other)?;
        files::check_file_size(size as u64)?;

        // A line feed follows the content.
        let mut content = vec![0; size + 1];
        self.stdout.read_exact(&mut content)?;
        content.pop();
        Ok(Some(GitObject {
            sha: sha.to_owned(),
            content,
        }))
    }
}

impl Drop for CatFileProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A cache of the objects that were used in the current or the previous generation. A generation
/// starts when a new commit is fetched.
struct GenerationalCache<T> {
    generations: Mutex<CacheGenerations<T>>,
}

struct CacheGenerations<T> {
    current: HashMap<ObjectId, T>,
    previous: HashMap<ObjectId, T>,
}

impl<T: Clone> GenerationalCache<T> {
    fn new() -> Self {
        let generations = CacheGenerations {
            current: HashMap::new(),
            previous: HashMap::new(),
        };
        Self {
            generations: Mutex::new(generations),
        }
    }

    fn advance_generation(&self) {
        let CacheGenerations { current, previous } = &mut *self.generations.lock();
        // Commits that are fetched in quick succession share a generation.
        if current.len() * 2 >= previous.len() {
            *previous = std::mem::take(current);
        }
    }

    fn get_or_load(
        &self,
        id: &ObjectId,
        load_value: impl FnOnce() -> io::Result<T>,
        should_cache: impl Fn(&T) -> bool,
    ) -> io::Result<T> {
        let CacheGenerations { current, previous } = &mut *self.generations.lock();
        if let Some(value) = current.get(id) {
            return Ok(value.clone());
        }
        let value = match previous.remove(id) {
            Some(value) => value,
            None => load_value()?,
        };
        if should_cache(&value) {
            current.insert(*id, value.clone());
        }
        Ok(value)
    }
}
