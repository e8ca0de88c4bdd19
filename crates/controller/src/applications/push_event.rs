//! Verifies and parses the push events that GitHub, GitLab and Gitea send to the webhook.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::core::v1::Secret;
use ring::hmac;
use serde::Deserialize;

/// The maximum size of a request body. It equals GitHub's limit on a payload.
pub(crate) const MAX_BODY_BYTES: usize = 25 << 20;

/// The length of an HMAC-SHA256 in hexadecimal digits.
const SIGNATURE_HEX_LENGTH: usize = 64;

/// The reason that a webhook request is rejected.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WebhookError {
    /// No header identifies a supported Git provider.
    #[error("there is no X-GitHub-Event, X-Gitlab-Event or X-Gitea-Event header")]
    UnknownProvider,
    /// No webhook Secret has a value for the provider.
    #[error("keymount has no secret for {provider}; set the key {key}")]
    SecretNotConfigured {
        /// The name of the Git provider.
        provider: &'static str,
        /// The Secret key that must contain the shared secret.
        key: &'static str,
    },
    /// The signature or token matches none of the configured secrets.
    #[error(
        "the signature or token is missing or wrong; give the webhook the same secret as keymount"
    )]
    Unauthenticated,
    /// The body exceeds the size limit.
    #[error("the body is over 25 MiB")]
    BodyTooLarge,
    /// The body is authentic, but is not a valid push event.
    #[error("the body is not a push event in JSON, with a ref and a repository URL")]
    MalformedBody,
}

impl WebhookError {
    /// Returns the HTTP status of the response.
    pub fn status_code(&self) -> StatusCode {
        match self {
            Self::UnknownProvider | Self::MalformedBody => StatusCode::BAD_REQUEST,
            Self::SecretNotConfigured { .. } => StatusCode::FORBIDDEN,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        }
    }
}

/// The webhook conventions of one Git provider.
struct GitProvider {
    name: &'static str,
    event_header: &'static str,
    /// The values of `event_header` that denote a push.
    push_events: &'static [&'static str],
    auth_header: &'static str,
    auth_scheme: AuthScheme,
    /// The Secret keys that can contain the shared secret. The first is the documented one.
    secret_keys: &'static [&'static str],
}

/// The content of a provider's authentication header.
enum AuthScheme {
    /// The HMAC-SHA256 of the body in hexadecimal, after `prefix`.
    Signature { prefix: &'static str },
    /// The shared secret itself.
    Token,
}

/// Gitea is first because it also sends GitHub's headers.
const GIT_PROVIDERS: [GitProvider; 3] = [
    GitProvider {
        name: "Gitea",
        event_header: "x-gitea-event",
        push_events: &["push"],
        auth_header: "x-gitea-signature",
        auth_scheme: AuthScheme::Signature { prefix: "" },
        secret_keys: &["webhook.gitea.secret", "webhook.gogs.secret"],
    },
    GitProvider {
        name: "GitHub",
        event_header: "x-github-event",
        push_events: &["push"],
        auth_header: "x-hub-signature-256",
        auth_scheme: AuthScheme::Signature { prefix: "sha256=" },
        secret_keys: &["webhook.github.secret"],
    },
    GitProvider {
        name: "GitLab",
        event_header: "x-gitlab-event",
        push_events: &["Push Hook", "Tag Push Hook"],
        auth_header: "x-gitlab-token",
        auth_scheme: AuthScheme::Token,
        secret_keys: &["webhook.gitlab.secret"],
    },
];

impl GitProvider {
    /// Returns the non-empty shared secrets that `secrets` contain for this provider.
    fn find_shared_secrets<'a>(&self, secrets: &'a [Arc<Secret>]) -> Vec<&'a [u8]> {
        secrets
            .iter()
            .filter_map(|secret| secret.data.as_ref())
            .flat_map(|data| self.secret_keys.iter().filter_map(|key| data.get(*key)))
            .map(|value| trim_newline(&value.0))
            .filter(|value| !value.is_empty())
            .collect()
    }
}

/// The result of every check that needs only the request headers.
struct ValidatedHeaders<'a> {
    is_push: bool,
    /// The HMAC that the body must have under one of `shared_secrets`. `None` if a token has
    /// already authenticated the request.
    signature: Option<Vec<u8>>,
    shared_secrets: Vec<&'a [u8]>,
}

impl<'a> ValidatedHeaders<'a> {
    fn parse(headers: &HeaderMap, secrets: &'a [Arc<Secret>]) -> Result<Self, WebhookError> {
        let get_header = |name: &str| headers.get(name)?.to_str().ok();
        let (provider, event) = GIT_PROVIDERS
            .iter()
            .find_map(|provider| Some((provider, get_header(provider.event_header)?)))
            .ok_or(WebhookError::UnknownProvider)?;

        let shared_secrets = provider.find_shared_secrets(secrets);
        if shared_secrets.is_empty() {
            return Err(WebhookError::SecretNotConfigured {
                provider: provider.name,
                key: provider.secret_keys[0],
            });
        }

        let credential = headers
            .get(provider.auth_header)
            .ok_or(WebhookError::Unauthenticated)?
            .as_bytes();
        let signature = match provider.auth_scheme {
            AuthScheme::Signature { prefix } => {
                Some(decode_signature(credential, prefix).ok_or(WebhookError::Unauthenticated)?)
            }
            AuthScheme::Token => {
                if !shared_secrets
                    .iter()
                    .any(|secret| is_equal_in_constant_time(secret, credential))
                {
                    return Err(WebhookError::Unauthenticated);
                }
                None
            }
        };

        if parse_content_length(headers).is_some_and(|length| length > MAX_BODY_BYTES) {
            return Err(WebhookError::BodyTooLarge);
        }
        Ok(Self {
            is_push: provider.push_events.contains(&event),
            signature,
            shared_secrets,
        })
    }

    fn is_body_authentic(&self, body: &[u8]) -> bool {
        let Some(signature) = &self.signature else {
            return true;
        };
        self.shared_secrets
            .iter()
            .any(|secret| is_valid_signature(secret, body, signature))
    }
}

/// Returns the value of the `Content-Length` header, if it is present and valid.
pub(crate) fn parse_content_length(headers: &HeaderMap) -> Option<usize> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

fn decode_signature(header: &[u8], prefix: &str) -> Option<Vec<u8>> {
    let digits = header.strip_prefix(prefix.as_bytes())?;
    if digits.len() != SIGNATURE_HEX_LENGTH {
        return None;
    }
    hex::decode(digits).ok()
}

/// Removes the newline that `echo` and editors append to a secret in a file.
fn trim_newline(value: &[u8]) -> &[u8] {
    value.trim_suffix(b"\n").trim_suffix(b"\r")
}

fn is_valid_signature(secret: &[u8], message: &[u8], signature: &[u8]) -> bool {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
    hmac::verify(&key, message, signature).is_ok()
}

/// Compares digests, so that the duration of the comparison reveals nothing about `secret`.
fn is_equal_in_constant_time(secret: &[u8], token: &[u8]) -> bool {
    let token_digest = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &[]), token);
    is_valid_signature(&[], secret, token_digest.as_ref())
}

/// Runs the checks that can reject a request before its body is read.
pub(crate) fn validate_headers(
    headers: &HeaderMap,
    secrets: &[Arc<Secret>],
) -> Result<(), WebhookError> {
    ValidatedHeaders::parse(headers, secrets)?;
    Ok(())
}

/// Authenticates a request against the shared secrets in `secrets`, and then parses its body.
///
/// Returns `None` for a ping or any other event that is not a push.
pub fn verify_request(
    headers: &HeaderMap,
    body: &[u8],
    secrets: &[Arc<Secret>],
) -> Result<Option<PushEvent>, WebhookError> {
    let validated = ValidatedHeaders::parse(headers, secrets)?;
    if body.len() > MAX_BODY_BYTES {
        return Err(WebhookError::BodyTooLarge);
    }
    if !validated.is_body_authentic(body) {
        return Err(WebhookError::Unauthenticated);
    }
    if !validated.is_push {
        return Ok(None);
    }
    let event = PushEvent::parse(headers, body).ok_or(WebhookError::MalformedBody)?;
    Ok(Some(event))
}

/// The fields of a payload that are used. The commit list, which is most of a payload, is skipped.
#[derive(Deserialize)]
struct PushPayload {
    #[serde(rename = "ref")]
    git_ref: String,
    repository: Option<RepositoryPayload>,
    project: Option<RepositoryPayload>,
}

#[derive(Deserialize)]
struct RepositoryPayload {
    default_branch: Option<String>,
    #[serde(alias = "web_url")]
    html_url: Option<String>,
    #[serde(alias = "git_http_url")]
    clone_url: Option<String>,
    ssh_url: Option<String>,
    git_ssh_url: Option<String>,
}

/// A push to one ref of a Git repository.
#[derive(Debug)]
pub struct PushEvent {
    /// The web, HTTPS and SSH URLs of the repository, sorted and without duplicates.
    pub urls: Vec<String>,
    git_ref: String,
    default_branch: Option<String>,
}

impl PushEvent {
    fn parse(headers: &HeaderMap, body: &[u8]) -> Option<Self> {
        // A form is GitHub's default. Clients such as curl also send plain JSON with this type.
        let has_form_type = headers.get(CONTENT_TYPE).is_some_and(|content_type| {
            content_type
                .as_bytes()
                .starts_with(b"application/x-www-form-urlencoded")
        });
        let json = if has_form_type && body.starts_with(b"payload=") {
            let (_, value) = url::form_urlencoded::parse(body).next()?;
            value
        } else {
            Cow::Borrowed(str::from_utf8(body).ok()?)
        };
        let payload: PushPayload = serde_json::from_str(&json).ok()?;

        let mut urls = Vec::new();
        let mut default_branch = None;
        for repository in [payload.project, payload.repository].into_iter().flatten() {
            let RepositoryPayload {
                html_url,
                clone_url,
                ssh_url,
                git_ssh_url,
                ..
            } = repository;
            urls.extend(
                [html_url, clone_url, ssh_url, git_ssh_url]
                    .into_iter()
                    .flatten(),
            );
            default_branch = default_branch.or(repository.default_branch);
        }
        urls.retain(|url| !url.is_empty());
        if urls.is_empty() {
            return None;
        }
        urls.sort();
        urls.dedup();
        Some(Self {
            urls,
            git_ref: payload.git_ref,
            default_branch,
        })
    }

    /// Returns whether this push may have changed the commit that `target_revision` resolves to.
    ///
    /// A false positive costs one fetch.
    pub fn may_affect_revision(&self, target_revision: &str) -> bool {
        let branch = self.git_ref.strip_prefix("refs/heads/");
        let tag = self.git_ref.strip_prefix("refs/tags/");
        let Some(name) = branch.or(tag) else {
            return true;
        };
        match target_revision {
            "" | "HEAD" => {
                branch.is_some()
                    && self
                        .default_branch
                        .as_ref()
                        .is_none_or(|default| default == name)
            }
            target if target == name || self.git_ref.strip_prefix("refs/") == Some(target) => true,
            target if target.starts_with("refs/heads/") || target.starts_with("refs/tags/") => {
                target == self.git_ref
            }
            // A pull request's ref moves with an unknown branch, and any push can add a commit
            // that was missing.
            target if target.starts_with("refs/") || may_be_commit_hash(target) => true,
            target => tag.is_some() && may_be_semver_range(target),
        }
    }
}

fn may_be_commit_hash(revision: &str) -> bool {
    revision.len() >= 7 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn may_be_semver_range(revision: &str) -> bool {
    revision.contains(|character: char| character.is_ascii_digit() || character == '*')
        || revision.chars().all(|character| "xX.".contains(character))
}

#[cfg(test)]
mod tests;
