//! The resource limits of a template and of one render.

use std::time::Duration;

pub(crate) const MAX_SOURCE_BYTES: usize = 64 << 10;
/// The maximum length of the output, of each written file and of any single string.
pub(crate) const MAX_STRING_BYTES: usize = 1 << 20;
/// The maximum total of all allocations in a render. Freed memory is not subtracted.
pub(crate) const MAX_MEMORY_BYTES: usize = 8 << 20;
pub(crate) const MAX_STEPS: usize = 250_000;
/// The maximum nesting of blocks, parentheses, template calls and values.
pub(crate) const MAX_DEPTH: usize = 100;
pub(crate) const MAX_VARIABLES: usize = 1000;
pub(crate) const MAX_VAULT_CALLS: usize = 500;
pub(crate) const MAX_WRITTEN_FILES: usize = 100;
pub(crate) const MAX_PATTERN_BYTES: usize = 1 << 10;
/// The maximum total time that a render spends iterating over regular expression matches.
pub(crate) const MAX_PATTERN_TIME: Duration = Duration::from_millis(500);

/// The limit that a template exceeded.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum LimitExceeded {
    #[error("the template is longer than {} KiB", MAX_SOURCE_BYTES >> 10)]
    Source,
    #[error("the output or a string is longer than {} MiB", MAX_STRING_BYTES >> 20)]
    String,
    #[error("the template allocates more than {} MiB", MAX_MEMORY_BYTES >> 20)]
    Memory,
    #[error("the template takes more than {MAX_STEPS} steps")]
    Steps,
    #[error("blocks, calls or values are nested deeper than {MAX_DEPTH} levels")]
    Depth,
    #[error("more than {MAX_VARIABLES} variables are in scope")]
    Variables,
    #[error("the template makes more than {MAX_VAULT_CALLS} different Vault calls")]
    Calls,
    #[error("the template writes more than {MAX_WRITTEN_FILES} files")]
    Files,
    #[error("the regular expression is too large or too slow")]
    Pattern,
}
