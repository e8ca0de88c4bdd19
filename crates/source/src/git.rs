//! Resolves the revisions of one git repository to commits, with shallow fetches.

mod objects;
mod transport;

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use hex::FromHex;
use keymount_common::text;
use keymount_common::weak_map::WeakMap;
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::OwnedMutexGuard;

use self::objects::ObjectStore;
use crate::cache::{IdleCache, ResponseCache};
use crate::credentials::RemoteRepository;
use crate::error::{Error, GitError, RemoteError, SpecError};
use crate::files::ObjectId;
use crate::resources::{RenderResources, run_blocking};
use crate::version::VersionRange;

/// Each fetch that receives objects adds a pack. At this count, the packs are merged and unused
/// objects are dropped.
const MAX_PACKS: usize = 32;
const SHA_LENGTH: usize = 40;
const MIN_ABBREVIATED_SHA_LENGTH: usize = 7;
const MAX_REF_NAME_BYTES: usize = 255;
const MAX_QUOTED_REVISION_BYTES: usize = 100;

/// Object ids by ref name, as `git ls-remote` lists them.
type RefListing = HashMap<String, ObjectId>;

/// The local cache of one git repository, as read with one credential.
pub(crate) struct GitRepository {
    remote: RemoteRepository,
    resources: Arc<RenderResources>,
    objects: Arc<ObjectStore>,
    /// Held while git writes to the repository directory.
    write_lock: Arc<tokio::sync::Mutex<()>>,
    ref_listing: ResponseCache<Arc<RefListing>>,
    /// One entry per requested revision that is not a full SHA.
    fetches_by_name: IdleCache<String, ResponseCache<Arc<GitCommit>>>,
    /// One entry per full or abbreviated SHA.
    fetches_by_sha: IdleCache<String, ResponseCache<Arc<GitCommit>>>,
    /// The commits that are in use, by full SHA.
    live_commits: WeakMap<String, GitCommit>,
}

/// A completely fetched commit, whose objects are retained until this value is dropped.
pub(crate) struct GitCommit {
    pub(crate) sha: String,
    pub(crate) root_tree: ObjectId,
    pub(crate) objects: Arc<ObjectStore>,
    /// A ref that protects the commit from pruning, and tells the server that we have it.
    _ref_file: TempPath,
}

#[derive(Clone, Copy, PartialEq)]
enum FetchDepth {
    /// Only the requested commit, if the server allows that.
    Shallow,
    /// The history of all branches and tags.
    Full,
}

impl GitRepository {
    pub(crate) fn new(
        remote: RemoteRepository,
        resources: Arc<RenderResources>,
    ) -> Result<Self, Error> {
        let git_directory = resources.disk.create_subdirectory()?;
        fs::create_dir_all(git_directory.path().join("objects/pack"))?;
        fs::create_dir_all(git_directory.path().join("refs"))?;
        fs::write(git_directory.path().join("HEAD"), "ref: refs/heads/none\n")?;
        Ok(Self {
            remote,
            resources,
            objects: Arc::new(ObjectStore::new(git_directory)),
            write_lock: Arc::default(),
            ref_listing: ResponseCache::new(),
            fetches_by_name: IdleCache::default(),
            fetches_by_sha: IdleCache::default(),
            live_commits: WeakMap::default(),
        })
    }

    /// Resolves a branch, tag, ref, SHA or version range, and fetches its commit.
    ///
    /// A cached response is reused if its request started at or after `not_before`.
    pub(crate) async fn resolve_commit(
        &self,
        revision: &str,
        not_before: Instant,
    ) -> Result<Arc<GitCommit>, Error> {
        let revision = if revision.is_empty() {
            "HEAD"
        } else {
            revision
        };
        let may_be_sha = may_be_sha(revision);
        if may_be_sha && revision.len() == SHA_LENGTH {
            return self.resolve_sha(revision.to_lowercase(), not_before).await;
        }
        let range = parse_tag_range(revision);
        if range.is_none() && !is_ref_name(revision) {
            return Err(SpecError::InvalidRevision(truncate_revision(revision)).into());
        }

        // A direct fetch and the listing must not return an older commit than the other one did.
        let direct_fetch = self
            .fetches_by_name
            .get_or_insert(&revision.to_owned(), ResponseCache::new);
        let is_listed = is_in_ref_listing(revision);
        let mut not_before = not_before;
        if let Some(requested_at) = direct_fetch.get_last_request_time() {
            not_before = not_before.max(requested_at);
        }
        if is_listed && let Some(requested_at) = self.ref_listing.get_last_request_time() {
            not_before = not_before.max(requested_at);
        }

        // A single name is fetched directly. Several names share one listing, and then only new
        // commits are fetched.
        let is_only_name = range.is_none() && !may_be_sha && self.fetches_by_name.len() == 1;
        if !is_listed || is_only_name {
            let request = Box::pin(self.fetch_commit(revision, FetchDepth::Shallow));
            return direct_fetch.get_or_fetch(not_before, request).await;
        }
        if let Some(abbreviated_fetch) = self.fetches_by_sha.peek(&revision.to_lowercase())
            && let Some(commit) = abbreviated_fetch.get_last_value()
        {
            return Ok(commit);
        }
        if let Some(result) = direct_fetch.get_fresh_result(not_before) {
            return result;
        }
        let listing = self
            .ref_listing
            .get_or_fetch(not_before, Box::pin(self.list_refs()))
            .await?;
        match find_listed_object(&listing, revision, range.as_ref()) {
            Some(id) => self.resolve_sha(hex::encode(id), not_before).await,
            None if may_be_sha => self.resolve_sha(revision.to_lowercase(), not_before).await,
            None => Err(self.build_not_found_error(revision)),
        }
    }

    async fn resolve_sha(&self, sha: String, not_before: Instant) -> Result<Arc<GitCommit>, Error> {
        let request = async {
            if let Some(commit) = self.live_commits.get(&sha) {
                return Ok(commit);
            }
            // An abbreviated SHA cannot be requested, so the whole history is searched for it.
            let depth = if sha.len() < SHA_LENGTH {
                FetchDepth::Full
            } else {
                FetchDepth::Shallow
            };
            Box::pin(self.fetch_commit(&sha, depth)).await
        };
        let cache = self.fetches_by_sha.get_or_insert(&sha, ResponseCache::new);
        cache.get_or_fetch_immutable(not_before, request).await
    }

    async fn list_refs(&self) -> Result<Arc<RefListing>, Error> {
        let stdout = self
            .run_git(&["ls-remote"], &["HEAD", "refs/heads/*", "refs/tags/*"])
            .await?;
        let mut listing = RefListing::new();
        for line in String::from_utf8_lossy(&stdout).lines() {
            if let Some((id, name)) = line.split_once('\t')
                && !name.ends_with("^{}")
                && let Ok(id) = ObjectId::from_hex(id)
            {
                listing.insert(name.to_owned(), id);
            }
        }
        Ok(Arc::new(listing))
    }

    async fn fetch_commit(
        &self,
        revision: &str,
        depth: FetchDepth,
    ) -> Result<Arc<GitCommit>, Error> {
        let write_guard = self.write_lock.clone().lock_owned().await;
        let pack_count = self.remove_stale_files()?;
        let object_name = self.fetch_objects(revision, depth).await?;

        let objects = self.objects.clone();
        let Some(header) = run_blocking(move || Ok(objects.find_commit(&object_name)?)).await?
        else {
            return Err(self.build_not_found_error(revision));
        };
        let mut ref_file =
            NamedTempFile::with_prefix_in("held-", self.objects.git_directory().join("refs"))?;
        writeln!(ref_file, "{}", header.sha)?;
        let commit = self.live_commits.get_or_create(header.sha, |sha| {
            self.objects.advance_generation();
            GitCommit {
                sha: sha.clone(),
                root_tree: header.root_tree,
                objects: self.objects.clone(),
                _ref_file: ref_file.into_temp_path(),
            }
        });

        if pack_count >= MAX_PACKS {
            self.spawn_repack(write_guard);
        }
        Ok(commit)
    }

    /// Fetches the objects of `revision`, and returns its object name in hex.
    async fn fetch_objects(&self, revision: &str, depth: FetchDepth) -> Result<String, Error> {
        if depth == FetchDepth::Shallow {
            match self.run_fetch("--depth=1", &[revision]).await {
                Ok(()) => return self.read_fetch_head(),
                Err(Error::Remote {
                    reason: RemoteError::Git(GitError::UnadvertisedObject(_)),
                    ..
                }) => {}
                Err(Error::Remote {
                    reason: RemoteError::Git(GitError::RefNotFound(_)),
                    ..
                }) => {
                    return Err(self.build_not_found_error(revision));
                }
                Err(error) => return Err(error),
            }
        }
        let refspecs = [
            "+refs/heads/*:refs/all/heads/*",
            "+refs/tags/*:refs/all/tags/*",
        ];
        self.run_fetch("--depth=2147483647", &refspecs).await?;
        Ok(revision.to_owned())
    }

    fn read_fetch_head(&self) -> Result<String, Error> {
        let content = fs::read(self.objects.git_directory().join("FETCH_HEAD"))?;
        Ok(String::from_utf8_lossy(&content)
            .chars()
            .take(SHA_LENGTH)
            .collect())
    }

    async fn run_fetch(&self, depth_flag: &str, refspecs: &[&str]) -> Result<(), Error> {
        let subcommand = [
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-auto-gc",
            "--no-recurse-submodules",
            depth_flag,
        ];
        self.run_git(&subcommand, refspecs).await?;
        Ok(())
    }

    async fn run_git(&self, subcommand: &[&str], refspecs: &[&str]) -> Result<Vec<u8>, Error> {
        let git_directory = self.objects.git_directory();
        transport::run_remote_command(
            &self.remote,
            &self.resources,
            git_directory,
            subcommand,
            refspecs,
        )
        .await
    }

    /// Repacks in the background, and releases `write_guard` afterwards.
    fn spawn_repack(&self, write_guard: OwnedMutexGuard<()>) {
        let objects = self.objects.clone();
        tokio::spawn(async move {
            if let Err(error) = transport::repack_objects(objects.git_directory()).await {
                tracing::warn!(%error, "cannot compact a git cache");
            }
            drop(write_guard);
        });
    }

    /// Removes the files that an earlier, possibly killed, git left behind. Returns the pack count.
    fn remove_stale_files(&self) -> Result<usize, Error> {
        let git_directory = self.objects.git_directory();
        let _ = fs::remove_file(git_directory.join("shallow.lock"));
        let _ = fs::remove_dir_all(git_directory.join("refs/all"));
        let mut pack_count = 0;
        for entry in fs::read_dir(git_directory.join("objects/pack"))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(".pack") {
                pack_count += 1;
            }
            if !name.starts_with("pack-") || name.ends_with(".keep") {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(pack_count)
    }

    fn build_not_found_error(&self, revision: &str) -> Error {
        self.remote
            .build_error(RemoteError::RevisionNotFound(truncate_revision(revision)))
    }
}

/// Returns the ref that `revision` names, or else the highest tag in `range`.
fn find_listed_object(
    listing: &RefListing,
    revision: &str,
    range: Option<&VersionRange>,
) -> Option<ObjectId> {
    for prefix in ["", "refs/", "refs/tags/", "refs/heads/"] {
        if let Some(id) = listing.get(&format!("{prefix}{revision}")) {
            return Some(*id);
        }
    }
    let tags = listing
        .iter()
        .filter_map(|(name, id)| Some((name.strip_prefix("refs/tags/")?, *id)));
    let (_, id) = range?.find_highest(tags, |(tag, _)| tag)?;
    Some(id)
}

fn may_be_sha(revision: &str) -> bool {
    (MIN_ABBREVIATED_SHA_LENGTH..=SHA_LENGTH).contains(&revision.len())
        && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A plain version such as `1.2` is a ref name, so a range needs an operator or a wildcard.
fn parse_tag_range(revision: &str) -> Option<VersionRange> {
    if !revision.contains(|character| "*xX<>=~^|, ".contains(character)) {
        return None;
    }
    VersionRange::parse(revision)
}

/// Returns whether git reads `revision` as one ref, and not as an option, a pattern or a refspec.
fn is_ref_name(revision: &str) -> bool {
    revision.len() <= MAX_REF_NAME_BYTES
        && !revision.starts_with(['-', '+'])
        && !revision.contains("..")
        && !revision
            .contains(|character: char| character.is_control() || " ~^:?*[\\".contains(character))
}

/// The listing has only branches and tags, and not refs such as `refs/pull/1/head`.
fn is_in_ref_listing(revision: &str) -> bool {
    !revision.starts_with("refs/")
        || revision.starts_with("refs/heads/")
        || revision.starts_with("refs/tags/")
}

fn truncate_revision(revision: &str) -> String {
    text::truncate_bytes(revision, MAX_QUOTED_REVISION_BYTES).to_owned()
}
