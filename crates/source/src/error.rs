//! The errors of this crate. No message quotes a file's content, a Helm value or a credential.

mod file;
mod remote;
mod spec;
mod tool;

use std::fmt::{self, Display};

use keymount_common::text;

pub use self::file::{FileError, YamlError};
pub use self::remote::{ChartResource, RemoteError, RequestError};
pub use self::spec::{SpecError, UnsupportedFeature};
pub use self::tool::{GitError, ToolError};

const MAX_MESSAGE_BYTES: usize = 1000;
const MAX_PATH_BYTES: usize = 300;

/// The reason why a source produced no manifests.
#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    /// The Application's spec is invalid or not allowed.
    Spec(SpecError),
    /// The source uses a feature of Argo CD, git or a renderer that keymount does not implement.
    Unsupported(UnsupportedFeature),
    /// A repository is unreachable, or lacks the requested revision or chart.
    Remote {
        /// The repository URL, without a user name.
        url: String,
        /// The cause of the failure.
        reason: RemoteError,
    },
    /// An input file is missing or invalid.
    File {
        /// The path of the file, relative to the repository root.
        file: String,
        /// The line number, or 0 for the whole file.
        line: usize,
        /// The defect of the file.
        reason: FileError,
    },
    /// An external program failed.
    Tool {
        /// The name of the program.
        tool: &'static str,
        /// The cause of the failure.
        reason: ToolError,
    },
    /// An operation in the work directory failed. Errors are cached and cloned, so this holds the
    /// message of the [`std::io::Error`].
    Io(String),
}

impl Error {
    pub(crate) fn in_file(file: &str, reason: FileError) -> Self {
        Self::at_line(file, 0, reason)
    }

    pub(crate) fn at_line(file: &str, line: usize, reason: FileError) -> Self {
        let file = if file.is_empty() {
            "."
        } else {
            text::truncate_bytes(file, MAX_PATH_BYTES)
        };
        Self::File {
            file: file.into(),
            line,
            reason,
        }
    }

    /// Adds the leading slash to the path of a file whose tree is rooted at `/`.
    pub(crate) fn with_absolute_path(mut self) -> Self {
        if let Self::File { file, .. } = &mut self
            && file.contains('/')
            && !file.starts_with('/')
        {
            file.insert(0, '/');
        }
        self
    }
}

/// The message has a bounded length and no control characters, since it is shown in a status.
impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let message = match self {
            Self::Spec(reason) => reason.to_string(),
            Self::Unsupported(feature) => format!("{feature} is not supported"),
            Self::Remote { url, reason } => format!("cannot read {url}: {reason}"),
            Self::File {
                file,
                line: 0,
                reason,
            } => format!("{file}: {reason}"),
            Self::File { file, line, reason } => format!("{file}:{line}: {reason}"),
            Self::Tool { tool, reason } => format!("{tool} failed: {reason}"),
            Self::Io(cause) => format!("cannot use the work directory: {cause}"),
        };
        formatter.write_str(
            &text::truncate_bytes(&message, MAX_MESSAGE_BYTES).replace(char::is_control, " "),
        )
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl From<SpecError> for Error {
    fn from(error: SpecError) -> Self {
        Self::Spec(error)
    }
}

impl From<UnsupportedFeature> for Error {
    fn from(feature: UnsupportedFeature) -> Self {
        Self::Unsupported(feature)
    }
}
