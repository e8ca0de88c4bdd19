//! Repository URLs, validated once so that every program reads the same host and path from them.

use std::net::Ipv6Addr;

use keymount_api::source::ApplicationSource;
use keymount_common::text;
use url::Url;

use crate::error::{Error, RemoteError, SpecError, UnsupportedFeature};

const GIT_SCHEMES: &[&str] = &["https", "http", "ssh", "git", "file"];
const CHART_SCHEMES: &[&str] = &["https", "http", "oci"];
const DEFAULT_SSH_PORT: u16 = 22;
const MAX_DISPLAYED_BYTES: usize = 300;

/// The validated URL of a git repository, a chart repository or a registry.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepositoryUrl {
    /// The parsed URL. Its scheme is `ssh` for `git@host:path`, `file` for a plain path, and `oci`
    /// for a registry.
    pub url: Url,
    /// The URL as the user wrote it. For SSH, it shows whether the path is relative to the home
    /// directory.
    pub original: String,
}

impl RepositoryUrl {
    /// Parses a git URL, an scp-style `user@host:path`, or a local path.
    pub fn parse_git(text: &str) -> Result<Self, Error> {
        let with_scheme = if text.contains("://") {
            text.to_owned()
        } else if let Some((host, path)) = text.split_once(':')
            && !host.contains('/')
            && !path.starts_with(':')
        {
            format!("ssh://{host}/{}", path.trim_start_matches('/'))
        } else {
            format!(
                "file://{}",
                std::path::absolute(text).unwrap_or_default().display()
            )
        };
        Self::new(text, &with_scheme, GIT_SCHEMES)
    }

    /// Parses the URL of a chart repository. A URL without a scheme is an OCI registry.
    pub fn parse_chart_repository(text: &str) -> Result<Self, Error> {
        let with_scheme = if text.contains("://") {
            text.to_owned()
        } else {
            format!("oci://{text}")
        };
        Self::new(text, &with_scheme, CHART_SCHEMES)
    }

    pub(crate) fn from_source(source: &ApplicationSource) -> Result<Self, Error> {
        let text = source.repo_url.trim();
        if source.chart.is_empty() {
            Self::parse_git(text)
        } else {
            Self::parse_chart_repository(text)
        }
    }

    /// No error quotes the URL, which may contain a password.
    fn new(original: &str, with_scheme: &str, allowed_schemes: &[&str]) -> Result<Self, Error> {
        let url = Url::parse(with_scheme).map_err(SpecError::InvalidUrl)?;
        if !allowed_schemes.contains(&url.scheme()) {
            return Err(UnsupportedFeature::UrlScheme(url.scheme().into()).into());
        }

        // Without a scheme, `user:password@host/path` parses as a host and a path.
        let is_scp_style = !original.contains("://") && url.scheme() == "ssh";
        if url.password().is_some() || (is_scp_style && url.path().contains('@')) {
            return Err(SpecError::PasswordInUrl.into());
        }

        let is_printable = !original.is_empty() && !original.contains(char::is_control);
        let has_plain_location =
            url.scheme() == "file" || (url.has_host() && is_unambiguous(with_scheme));
        let resembles_option = [original, url.username(), url.host_str().unwrap_or_default()]
            .iter()
            .any(|part| part.starts_with('-'));
        if !is_printable || !has_plain_location || resembles_option {
            return Err(SpecError::AmbiguousUrl.into());
        }
        Ok(Self {
            url,
            original: original.to_owned(),
        })
    }

    /// Returns the host, which is empty for a local path.
    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    /// Returns whether `url` equals this URL, or is below it on the same server.
    pub fn is_prefix_of(&self, url: &Url) -> bool {
        if !is_same_server(&self.url, url) || !is_unambiguous(url.path()) {
            return false;
        }
        let prefix = normalize_path(self.url.path()) + "/";
        let path = normalize_path(url.path()) + "/";
        path.starts_with(&prefix)
    }

    pub(crate) fn is_oci(&self) -> bool {
        self.url.scheme() == "oci"
    }

    /// Returns an error that names this repository.
    pub(crate) fn build_error(&self, reason: RemoteError) -> Error {
        Error::Remote {
            url: self.to_redacted_string(),
            reason,
        }
    }

    /// Omits the user name, which may be a token.
    fn to_redacted_string(&self) -> String {
        let mut url = self.url.clone();
        let _ = url.set_username("");
        text::truncate_bytes(url.as_str(), MAX_DISPLAYED_BYTES).into()
    }
}

fn is_same_server(left: &Url, right: &Url) -> bool {
    left.scheme() == right.scheme()
        && left.host_str().map(str::to_lowercase) == right.host_str().map(str::to_lowercase)
        && get_non_default_port(left) == get_non_default_port(right)
}

/// The `url` crate omits the default ports of HTTP and HTTPS, but not that of SSH.
fn get_non_default_port(url: &Url) -> Option<u16> {
    match url.port() {
        Some(DEFAULT_SSH_PORT) if url.scheme() == "ssh" => None,
        port => port,
    }
}

/// Returns whether every client and server reads the same host and path from `url` as we do.
fn is_unambiguous(url: &str) -> bool {
    const AMBIGUOUS_ESCAPES: [&str; 5] = ["%2e", "%5c", "%25", "..%2f", "%2f.."];

    let url = url.to_lowercase();
    !url.contains([' ', '\\', '?', '#', ';'])
        && !AMBIGUOUS_ESCAPES.iter().any(|escape| url.contains(escape))
        && !url.split('/').any(|segment| matches!(segment, "." | ".."))
        && !has_ambiguous_ssh_authority(&url)
        && url.matches('@').count() <= 1
}

fn has_ambiguous_ssh_authority(url: &str) -> bool {
    let Some(authority) = url.split('/').nth(2) else {
        return false;
    };
    url.starts_with("ssh:") && authority.contains(['%', '[']) && !is_ipv6_authority(authority)
}

fn is_ipv6_authority(authority: &str) -> bool {
    let Some((_, rest)) = authority.split_once('[') else {
        return false;
    };
    let Some((address, _)) = rest.split_once(']') else {
        return false;
    };
    !authority.contains('%') && address.parse::<Ipv6Addr>().is_ok()
}

fn normalize_path(path: &str) -> String {
    path.to_lowercase()
        .trim_end_matches('/')
        .trim_suffix(".git")
        .to_owned()
}

/// Returns whether the repository of `source` is a path on this machine.
pub fn is_local_source(source: &ApplicationSource) -> bool {
    source.chart.is_empty()
        && RepositoryUrl::from_source(source)
            .is_ok_and(|repository| repository.url.scheme() == "file")
}

/// Returns the repository URL of `source` for display, or `None` if it is invalid and so may
/// contain a password.
pub fn format_source_url(source: &ApplicationSource) -> Option<String> {
    let repository = RepositoryUrl::from_source(source).ok()?;
    Some(repository.to_redacted_string())
}

/// Returns a key that is equal for all spellings of one repository URL.
///
/// The key ignores the scheme and the port, so it must not be used to select credentials.
pub fn compute_repository_key(url: &str) -> String {
    match RepositoryUrl::parse_git(url.trim()) {
        Ok(repository) => repository.host().to_lowercase() + &normalize_path(repository.url.path()),
        Err(_) => normalize_path(url),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_prefix(prefix: &str, url: &str) -> bool {
        RepositoryUrl::parse_git(prefix)
            .unwrap()
            .is_prefix_of(&Url::parse(url).unwrap())
    }

    #[test]
    fn equivalent_urls_have_same_repository_key() {
        for url in [
            "https://Git.test/Team/app.git/",
            "ssh://git@git.test:2222/team/app",
            "git@git.test:team/app.git",
        ] {
            assert_eq!(compute_repository_key(url), "git.test/team/app");
        }
    }

    #[test]
    fn prefix_matches_only_same_server_and_whole_segments() {
        assert!(is_prefix(
            "https://git.test/team",
            "https://git.test:443/Team/app.git"
        ));
        assert!(is_prefix("https://git.test", "https://git.test/team/app"));
        assert!(is_prefix(
            "git@git.test:team",
            "ssh://git@git.test:22/team/app"
        ));
        for url in [
            "https://git.test/team2/app",
            "http://git.test/team/app",
            "https://git.test:8443/team/app",
            "https://git.test.other.test/team/app",
            "https://git.test/team/..%2Fother",
        ] {
            assert!(!is_prefix("https://git.test/team", url), "{url}");
        }
    }

    #[test]
    fn invalid_url_is_rejected_without_being_quoted() {
        for url in [
            "https://me:canary@git.test/app",
            "me:canary@git.test/app",
            "https://git.test/team/../canary",
            "https://git.test/team/%2e%2e/canary",
            "https://git.test\\@other.test/canary",
            "https://git.test/app?token=canary",
            "ssh://-canary/app",
            "--upload-pack=canary",
            "ftp://git.test/canary",
            "",
        ] {
            let message = RepositoryUrl::parse_git(url).unwrap_err().to_string();
            assert!(!message.contains("canary"), "{url}");
        }
    }
}
