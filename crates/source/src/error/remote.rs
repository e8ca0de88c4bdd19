//! Errors of git servers, chart repositories and registries.

use std::fmt;

use http::StatusCode;
use keymount_common::text;

use super::{GitError, ToolError};

/// The reason why a repository could not be read. Its text follows the URL in a message.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RemoteError {
    /// The AppProject does not allow the repository.
    #[error("it is not among the project's sourceRepos")]
    NotInSourceRepos,
    /// A chart is needed, and downloads are disabled.
    #[error("charts are not downloaded by this command; run `helm dependency build` first")]
    Offline,
    /// The repository uses SSH, and no Secret has a key for it.
    #[error("no repository Secret has an sshPrivateKey for it")]
    MissingSshKey,
    /// A `file://` URL names another host.
    #[error("it is not a path on this machine")]
    NotLocalPath,
    /// git exited with an error.
    #[error(transparent)]
    Git(GitError),
    /// git did not run to completion.
    #[error("git failed: {0}")]
    GitProcess(ToolError),
    /// The repository has nothing that matches this revision.
    #[error("it has no branch, tag or commit that matches {0:?}")]
    RevisionNotFound(String),
    /// A URL that is derived from the repository's URL or responses does not parse.
    #[error(transparent)]
    InvalidUrl(url::ParseError),
    /// An HTTP request failed.
    #[error(transparent)]
    Request(RequestError),
    /// The response has an error status.
    #[error("it returned {status} for {resource}{}", get_status_advice(*status))]
    Status {
        /// The requested resource.
        resource: ChartResource,
        /// The status of the response.
        status: StatusCode,
    },
    /// The response exceeds its size limit.
    #[error("{resource} is larger than {} MiB", max_bytes >> 20)]
    TooLarge {
        /// The requested resource.
        resource: ChartResource,
        /// The size limit.
        max_bytes: usize,
    },
    /// The response for this resource is not JSON.
    #[error("its response for {0} is not JSON")]
    NotJson(ChartResource),
    /// The registry's challenge has no usable realm.
    #[error("it names no token service with TLS")]
    NoTokenService,
    /// The tag list exceeds its limits.
    #[error("it has too many tags; name an exact version")]
    TooManyTags,
    /// `index.yaml` does not parse within its limits.
    #[error("its index.yaml is not a chart index, or is too large")]
    InvalidIndex,
    /// The index has no chart with this name.
    #[error("it has no chart named {0}")]
    ChartNotFound(String),
    /// No version of a chart is in the requested range.
    #[error("no version of the chart {chart} matches {version:?}")]
    ChartVersionNotFound {
        /// The name of the chart.
        chart: String,
        /// The requested version or range.
        version: String,
    },
    /// The index entry of this chart has no download URL.
    #[error("{0} has no URL")]
    MissingChartUrl(ChartResource),
    /// This OCI artifact has no chart layer.
    #[error("{0} is not a Helm chart")]
    NotHelmChart(ChartResource),
    /// This archive differs from the digest in the index or the manifest.
    #[error("{0} does not match its digest")]
    DigestMismatch(ChartResource),
}

fn get_status_advice(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            "; check the repository Secret for this URL"
        }
        _ => "",
    }
}

/// A resource that is requested from a chart repository or a registry.
#[derive(Clone, Debug, PartialEq)]
pub enum ChartResource {
    /// The `index.yaml` of a chart repository.
    Index,
    /// The archive of a chart.
    Archive {
        /// The name of the chart.
        name: String,
        /// The version of the chart.
        version: String,
    },
    /// The tag list of an OCI repository.
    Tags,
    /// The OCI artifact of this chart version.
    Artifact(String),
    /// A bearer token from a registry's token service.
    Token,
}

impl fmt::Display for ChartResource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Index => formatter.write_str("index.yaml"),
            Self::Archive { name, version } => write!(formatter, "the chart {name} {version}"),
            Self::Tags => formatter.write_str("its tags"),
            Self::Artifact(version) => write!(formatter, "version {version}"),
            Self::Token => formatter.write_str("a token"),
        }
    }
}

/// The reason why an HTTP request got no complete response.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RequestError {
    /// The HTTP client cannot be built from the repository's settings.
    #[error("its CA, client certificate or proxy is malformed, or the system has no CAs")]
    InvalidClientSettings,
    /// A redirect leads from HTTPS to another scheme.
    #[error("it redirects to a URL without TLS")]
    InsecureRedirect,
    /// The redirect limit was reached.
    #[error("it redirects too often")]
    TooManyRedirects,
    /// The connection or the transfer failed with this root cause.
    #[error("{0}")]
    Network(String),
}

/// The URL is omitted, since a redirect may have put a signature in it.
impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        Self::Network(text::format_root_cause(&error.without_url()))
    }
}
