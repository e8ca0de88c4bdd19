//! The results of a render. Their `Debug` output omits all content, which may be secret.

use std::fmt;

use crate::vault_call::VaultCall;

/// The result of a render that did not fail.
#[derive(Debug)]
pub enum RenderOutcome {
    /// The render stopped at this call. The caller must fetch its response and render again.
    NeedsResponse(VaultCall),
    /// The render is complete.
    Done(RenderedOutput),
}

/// The output of a complete render.
pub struct RenderedOutput {
    /// The text that the template printed.
    pub content: Vec<u8>,
    /// The additional files from `writeToFile`.
    pub written_files: Vec<WrittenFile>,
}

/// A file from `writeToFile`, with the `append` and `newline` flags already applied.
pub struct WrittenFile {
    /// The path as the template gave it. The caller must confine it to the volume.
    pub path: String,
    /// The requested owner, or an empty string.
    pub user: String,
    /// The requested group, or an empty string.
    pub group: String,
    /// The requested permission bits.
    pub mode: Option<u32>,
    /// The content of the file.
    pub content: Vec<u8>,
}

impl fmt::Debug for RenderedOutput {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("RenderedOutput")
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for WrittenFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("WrittenFile")
            .finish_non_exhaustive()
    }
}
