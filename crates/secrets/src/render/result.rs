//! The files of a whole volume, and the limits that apply across its outputs.

use std::collections::BTreeSet;
use std::time::SystemTime;

use keymount_plan::{FileName, OutputPresence, SecretFile};

use crate::content_error::ContentError;
use crate::error::ErrorKind;

/// The result of rendering a Plan.
#[derive(Default)]
pub struct RenderResult {
    /// The files of every output that succeeded.
    pub files: Vec<SecretFile>,
    /// The names in `files` that belong to outputs that were removed from the class.
    pub retired_files: BTreeSet<FileName>,
    /// The failure of the first output that failed. Its files are absent from `files`.
    pub failure: Option<RenderFailure>,
    /// Set if an outage made the pod start from another pod's responses, which were read then.
    pub peer_read_at: Option<SystemTime>,
    /// Whether an output was skipped because the files of a previous process are still valid.
    pub has_deferred_output: bool,
}

/// Why an output could not be rendered.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct RenderFailure {
    /// The category of the error.
    pub kind: ErrorKind,
    /// Names the file, the error and its remedy.
    pub message: String,
}

impl RenderResult {
    /// Adds all `files` of one output, or none of them.
    pub(crate) fn add_files(
        &mut self,
        presence: OutputPresence,
        files: Vec<SecretFile>,
    ) -> Result<(), ContentError> {
        let is_retired = presence == OutputPresence::Removed;
        if !is_retired {
            self.remove_replaced_files(&files);
        }
        self.check_limits(&files)?;
        if let Some(name) = self.find_name_conflict(&files) {
            return Err(ContentError::FileNameConflict {
                name: name.to_owned(),
            });
        }
        if is_retired {
            self.retired_files
                .extend(files.iter().map(|file| file.name.clone()));
        }
        self.files.extend(files);
        Ok(())
    }

    /// Removes the retired files whose names `new_files` reuse.
    fn remove_replaced_files(&mut self, new_files: &[SecretFile]) {
        let is_reused = |name: &FileName| new_files.iter().any(|file| file.name == *name);
        self.files
            .retain(|file| !(self.retired_files.contains(&file.name) && is_reused(&file.name)));
        self.retired_files.retain(|name| !is_reused(name));
    }

    fn check_limits(&self, new_files: &[SecretFile]) -> Result<(), ContentError> {
        let file_count = self.files.len() + new_files.len();
        let total_bytes: usize = self
            .files
            .iter()
            .chain(new_files)
            .map(|file| file.content.len())
            .sum();
        if file_count > SecretFile::MAX_COUNT || total_bytes > SecretFile::MAX_TOTAL_BYTES {
            return Err(ContentError::VolumeTooLarge);
        }
        Ok(())
    }

    fn find_name_conflict<'a>(&self, new_files: &'a [SecretFile]) -> Option<&'a str> {
        for new_file in new_files {
            if self
                .files
                .iter()
                .any(|file| file.name.conflicts_with(&new_file.name))
            {
                return Some(new_file.name.as_str());
            }
        }
        FileName::find_conflict(new_files.iter().map(|file| &file.name))
    }
}
