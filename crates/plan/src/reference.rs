//! Parses `vault:` references, which have the syntax of bank-vaults.

use keymount_common::json::Json;
use keymount_vault::{InvalidRequest, VaultRequest};
use serde::{Deserialize, Serialize};

use crate::pod_info::{PlaceholderError, PodInfo};

/// The version with which bank-vaults denotes the latest one.
const LATEST_VERSION: &str = "-1";

/// A parsed `vault:PATH#KEY[#VERSION]`, `>>vault:PATH#KEY[#BODY]` or `vault:login`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VaultReference {
    /// The source text, by which `keymount-env` looks up the value.
    #[serde(rename = "text")]
    pub text: String,
    /// The request whose response contains the value.
    #[serde(rename = "request")]
    pub request: VaultRequest,
    /// The key in the response's data.
    #[serde(rename = "key")]
    pub key: String,
}

/// An invalid reference. The message does not quote the reference, which may come from a Secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReferenceError {
    /// An inline reference has no closing brace.
    #[error("a `${{vault:` is never closed")]
    Unterminated,
    /// The key is missing, or the reference contains NUL.
    #[error("a reference is vault:PATH#KEY")]
    InvalidSyntax,
    /// The key is a bank-vaults template.
    #[error(
        "a template after `#` is not supported. Join plain references instead: \
         ${{vault:PATH#user}}:${{vault:PATH#password}}"
    )]
    UnsupportedTemplate,
    /// The body of a write is not a JSON object.
    #[error("a write is >>vault:PATH#KEY#BODY, where the body is a JSON object")]
    InvalidBody,
    /// The version of a read is not a number.
    #[error("the version after the last `#` must be a number")]
    InvalidVersion,
    /// A placeholder in the path or the body cannot be expanded.
    #[error(transparent)]
    Placeholder(#[from] PlaceholderError),
    /// The path is invalid.
    #[error(transparent)]
    Request(#[from] InvalidRequest),
}

impl VaultReference {
    /// Parses `text`, and expands its placeholders for `pod`.
    pub fn parse(text: &str, pod: &PodInfo) -> Result<Self, ReferenceError> {
        let is_write = text.starts_with(">>");
        // An unterminated inline reference still starts with `${`.
        let target = text
            .trim_prefix(">>")
            .strip_prefix("vault:")
            .ok_or(ReferenceError::Unterminated)?
            .trim();
        if target == "login" && !is_write {
            return Ok(Self {
                text: text.to_owned(),
                request: VaultRequest::for_pod_token(),
                key: "token".to_owned(),
            });
        }

        let mut parts = target.splitn(3, '#');
        let path = parts.next().unwrap_or_default();
        let key = parts.next().unwrap_or_default();
        let body_or_version = parts.next();
        if key.is_empty() || text.contains('\0') {
            return Err(ReferenceError::InvalidSyntax);
        }
        if key.contains("${") {
            return Err(ReferenceError::UnsupportedTemplate);
        }
        let request = if is_write {
            build_write_request(path, body_or_version, pod)?
        } else {
            build_read_request(path, body_or_version, pod)?
        };
        Ok(Self {
            text: text.to_owned(),
            request,
            key: key.to_owned(),
        })
    }
}

fn build_write_request(
    path: &str,
    body: Option<&str>,
    pod: &PodInfo,
) -> Result<VaultRequest, ReferenceError> {
    let body = pod.expand_placeholders(body.unwrap_or("{}"))?;
    let Ok(body @ Json::Object(_)) = Json::parse(body.as_bytes()) else {
        return Err(ReferenceError::InvalidBody);
    };
    Ok(VaultRequest::new(
        "POST",
        &pod.expand_placeholders(path)?,
        Some(&body),
    )?)
}

pub(crate) fn build_read_request(
    path: &str,
    version: Option<&str>,
    pod: &PodInfo,
) -> Result<VaultRequest, ReferenceError> {
    let mut target = pod.expand_placeholders(path)?;
    if let Some(version) = version
        && version != LATEST_VERSION
    {
        let version: u32 = version
            .parse()
            .map_err(|_| ReferenceError::InvalidVersion)?;
        let separator = if target.contains('?') { '&' } else { '?' };
        target = format!("{target}{separator}version={version}");
    }
    Ok(VaultRequest::new("GET", &target, None)?)
}
