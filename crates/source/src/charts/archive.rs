//! Downloaded chart archives, and their extraction within a byte budget.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::read::GzDecoder;
use tempfile::TempDir;

use crate::error::{Error, FileError};
use crate::files;
use crate::input_files::ByteBudget;

/// The name of the archive in its cache directory.
pub(super) const ARCHIVE_FILE_NAME: &str = "chart";
const MAX_ENTRIES: usize = 20_000;

/// A downloaded chart, which stays on disk until this value is dropped.
pub(crate) struct ChartArchive {
    /// `<name>-<version>.tgz`, for error messages.
    display_name: String,
    directory: Arc<TempDir>,
}

impl ChartArchive {
    /// Opens the archive in `directory`, and deducts its compressed size from `budget`.
    pub(super) fn open(
        display_name: String,
        directory: Arc<TempDir>,
        budget: &mut ByteBudget,
    ) -> Result<Self, Error> {
        let archive = Self {
            display_name,
            directory,
        };
        let size = fs::metadata(archive.get_path())?.len();
        budget.consume_bytes(&archive.display_name, size as usize)?;
        Ok(archive)
    }

    /// Copies the archive if `destination` ends in `.tgz`, and otherwise extracts it there.
    pub(crate) fn stage_at(
        &self,
        destination: &Path,
        budget: &mut ByteBudget,
    ) -> Result<(), Error> {
        if destination
            .extension()
            .is_some_and(|extension| extension == "tgz")
        {
            files::create_parent_directories(destination)?;
            fs::copy(self.get_path(), destination)?;
            return Ok(());
        }
        let extracted_bytes = self
            .extract_files(destination, budget.remaining_bytes() as u64)
            .map_err(|error| {
                Error::in_file(&self.display_name, FileError::InvalidArchive(error.kind()))
            })?;
        budget.consume_bytes(&self.display_name, extracted_bytes as usize)
    }

    /// Extracts the regular files without the top directory, and returns the uncompressed size.
    fn extract_files(&self, destination: &Path, max_bytes: u64) -> io::Result<u64> {
        let decoder = GzDecoder::new(File::open(self.get_path())?).take(max_bytes);
        let mut archive = tar::Archive::new(decoder);
        for (index, entry) in archive.entries()?.enumerate() {
            let mut entry = entry?;
            if !entry.header().entry_type().is_file() {
                continue;
            }
            if index >= MAX_ENTRIES {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let relative_path =
                strip_top_directory(&entry.path_bytes()).ok_or(io::ErrorKind::InvalidData)?;
            let path = destination.join(relative_path);
            files::create_parent_directories(&path)?;
            io::copy(&mut entry, &mut File::create(path)?)?;
        }

        // Reading to the end verifies the gzip checksum, and shows whether the limit was reached.
        let mut decoder = archive.into_inner();
        io::copy(&mut decoder, &mut io::sink())?;
        if decoder.limit() == 0 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(max_bytes - decoder.limit())
    }

    fn get_path(&self) -> PathBuf {
        self.directory.path().join(ARCHIVE_FILE_NAME)
    }
}

/// Returns `None` for an entry that is not below the top directory.
fn strip_top_directory(entry_path: &[u8]) -> Option<String> {
    let path = String::from_utf8_lossy(entry_path).replace('\\', "/");
    let (_, relative_path) = path.split_once('/')?;
    files::resolve_relative_path("", relative_path)
}
