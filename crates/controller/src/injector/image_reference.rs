//! Parses container image references in the same way as a container runtime.

use keymount_source::oci::DOCKER_HUB;

/// The parts of a container's `image`.
#[derive(Debug, PartialEq)]
pub(super) struct ImageReference<'a> {
    pub(super) registry: &'a str,
    pub(super) repository: String,
    pub(super) tag_or_digest: &'a str,
}

impl<'a> ImageReference<'a> {
    /// Returns `None` if `image` has characters that could change the meaning of a registry URL.
    pub(super) fn parse(image: &'a str) -> Option<Self> {
        let is_allowed_byte =
            |byte: u8| byte.is_ascii_alphanumeric() || b"./:@_-[]".contains(&byte);
        if !image.bytes().all(is_allowed_byte) || image.contains("..") {
            return None;
        }

        let (tagged_name, digest) = match image.split_once('@') {
            Some((tagged_name, digest)) => (tagged_name, Some(digest)),
            None => (image, None),
        };
        let (name, tag) = match tagged_name.rsplit_once(':') {
            // A colon before a slash precedes the registry's port.
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (tagged_name, "latest"),
        };
        let (registry, path) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => {
                (normalize_host(host), path)
            }
            _ => (DOCKER_HUB, name),
        };
        let repository = if registry == DOCKER_HUB && !path.contains('/') {
            format!("library/{path}")
        } else {
            path.to_owned()
        };
        Some(Self {
            registry,
            repository,
            tag_or_digest: digest.unwrap_or(tag),
        })
    }
}

/// Returns the host of a registry name or URL. Every alias of Docker Hub gives `docker.io`.
pub(super) fn normalize_host(registry: &str) -> &str {
    let host = strip_scheme(registry).split('/').next().unwrap_or_default();
    if host.ends_with(".docker.io") {
        DOCKER_HUB
    } else {
        host
    }
}

pub(super) fn strip_scheme(url: &str) -> &str {
    url.split_once("://").map_or(url, |(_, rest)| rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_matches_container_runtime_and_rejects_url_syntax() {
        for (image, registry, repository, tag_or_digest) in [
            ("nginx", DOCKER_HUB, "library/nginx", "latest"),
            (
                "index.docker.io/team/app:1.2",
                DOCKER_HUB,
                "team/app",
                "1.2",
            ),
            ("localhost:5000/app", "localhost:5000", "app", "latest"),
            ("r.test/a/b:1@sha256:ab", "r.test", "a/b", "sha256:ab"),
        ] {
            let expected = ImageReference {
                registry,
                repository: repository.into(),
                tag_or_digest,
            };
            assert_eq!(ImageReference::parse(image), Some(expected));
        }
        assert_eq!(ImageReference::parse("r.test/../x"), None);
        assert_eq!(ImageReference::parse("r.test/a?b"), None);
    }
}
