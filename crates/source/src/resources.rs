//! The scratch directories and concurrency limits that all Applications share.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::{NamedTempFile, TempDir};
use tokio::sync::Semaphore;

use crate::error::Error;

const MAX_CONNECTIONS: usize = 16;
const MAX_PARSERS: usize = 2;
const MIN_RENDERERS: usize = 2;
const MAX_RENDERERS: usize = 4;
const SCRATCH_PREFIX: &str = "keymount-sources-";
const LOCK_FILE_NAME: &str = "lock";

/// The scratch directories and semaphores of one `SourceCache`.
pub(crate) struct RenderResources {
    pub(crate) disk: ScratchDirectory,
    /// Holds private keys and Helm values, which must not be written to disk.
    pub(crate) tmpfs: ScratchDirectory,
    pub(crate) connection_permits: Semaphore,
    /// Limits tree walks and parsing, which would otherwise queue behind slow renderers.
    pub(crate) parser_permits: Semaphore,
    pub(crate) renderer_permits: Semaphore,
}

impl RenderResources {
    pub(crate) fn new(work_directory: &Path) -> io::Result<Self> {
        let core_count = std::thread::available_parallelism().map_or(MIN_RENDERERS, usize::from);
        let tmpfs_directory = if cfg!(target_os = "linux") {
            Path::new("/dev/shm")
        } else {
            work_directory
        };
        Ok(Self {
            disk: ScratchDirectory::new(work_directory)?,
            tmpfs: ScratchDirectory::new(tmpfs_directory)?,
            connection_permits: Semaphore::new(MAX_CONNECTIONS),
            parser_permits: Semaphore::new(MAX_PARSERS),
            renderer_permits: Semaphore::new(core_count.clamp(MIN_RENDERERS, MAX_RENDERERS)),
        })
    }
}

/// A directory that only this process uses, so the partial writes of a killed process are never
/// read.
pub(crate) struct ScratchDirectory {
    directory: TempDir,
    /// Shows other processes that the directory is in use.
    _lock: File,
}

impl ScratchDirectory {
    /// Creates a directory in `parent`, and removes those of processes that have exited.
    fn new(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        remove_stale_directories(parent)?;
        let directory = tempfile::Builder::new()
            .prefix(SCRATCH_PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent.canonicalize()?)?;
        // The file is locked before it gets its name, so no other process sees it unlocked.
        let lock = NamedTempFile::new_in(&directory)?;
        lock.as_file().lock()?;
        Ok(Self {
            _lock: lock.persist(directory.path().join(LOCK_FILE_NAME))?,
            directory,
        })
    }

    pub(crate) fn create_subdirectory(&self) -> io::Result<TempDir> {
        TempDir::with_prefix_in("", &self.directory)
    }
}

fn remove_stale_directories(parent: &Path) -> io::Result<()> {
    for entry in fs::read_dir(parent)?.flatten() {
        if !entry
            .file_name()
            .to_string_lossy()
            .starts_with(SCRATCH_PREFIX)
        {
            continue;
        }
        let is_unlocked =
            File::open(entry.path().join(LOCK_FILE_NAME)).is_ok_and(|lock| lock.try_lock().is_ok());
        if is_unlocked {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

/// Runs `task` on the blocking thread pool.
pub(crate) async fn run_blocking<T: Send + 'static>(
    task: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(task)
        .await
        .map_err(|_| io::Error::other("the task was interrupted"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_scratch_directory_removes_only_unlocked_directories() {
        let parent = TempDir::new().unwrap();
        let locked = ScratchDirectory::new(parent.path()).unwrap();
        let stale_path = ScratchDirectory::new(parent.path())
            .unwrap()
            .directory
            .keep();

        ScratchDirectory::new(parent.path()).unwrap();

        assert!(locked.directory.path().exists());
        assert!(!stale_path.exists());
    }
}
