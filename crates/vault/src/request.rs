//! Normalized requests for arbitrary Vault paths. They are part of the node's stored state.

use keymount_common::json::Json;
use keymount_template::VaultCall;
use serde::{Deserialize, Serialize};
use url::form_urlencoded;

/// The limit for a path, and separately for a query.
const MAX_PATH_BYTES: usize = 2048;

/// A request in normalized form, so that equivalent requests are equal and can share a response.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VaultRequest {
    /// `GET`, `LIST`, `POST`, `PATCH` or `DELETE`, except for [`Self::for_pod_token`].
    #[serde(rename = "method")]
    pub method: String,
    /// The path below `/v1/`. It is not percent-encoded, and has no empty, `.` or `..` segment.
    #[serde(rename = "path")]
    pub path: String,
    /// The URL-encoded query, sorted by parameter name.
    #[serde(rename = "query")]
    pub query: Option<String>,
    /// The JSON body.
    #[serde(rename = "body")]
    pub body: Option<String>,
}

/// Why a method or path from a manifest is invalid. It never quotes the input, which may contain a
/// secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidRequest {
    /// The path has no segment.
    #[error("the Vault path is empty")]
    EmptyPath,
    /// The path has a `..` segment or a control character, or the path or query is too long.
    #[error(
        "a Vault path must contain no `..` segment or control character, and at most \
         {MAX_PATH_BYTES} bytes"
    )]
    InvalidPath,
    /// Vault does not support the method.
    #[error("the method must be GET, LIST, POST, PUT, PATCH or DELETE")]
    UnsupportedMethod,
}

impl VaultRequest {
    /// Validates and normalizes a request. `target` may begin with `/v1/`, and may have a query.
    pub fn new(method: &str, target: &str, body: Option<&Json>) -> Result<Self, InvalidRequest> {
        let method = normalize_method(method)?;
        let target = target.trim().trim_start_matches('/').trim_prefix("v1/");
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let query = normalize_query(query)?;
        Ok(Self {
            method,
            path: normalize_path(path)?,
            query,
            body: body.map(Json::encode),
        })
    }

    /// Creates a request with no query, and neither validates nor normalizes `path`.
    pub fn from_exact_path(method: &str, path: impl Into<String>, body: Option<String>) -> Self {
        Self {
            method: method.into(),
            path: path.into(),
            query: None,
            body,
        }
    }

    /// Returns the pseudo-request for a pod's own Vault token.
    ///
    /// It is never sent. The secret manager responds with a token in `data.token`, and keeps that
    /// renewed.
    pub fn for_pod_token() -> Self {
        Self::from_exact_path("LOGIN", "auth/token", None)
    }

    /// Returns the request that a template function makes.
    pub fn from_call(call: &VaultCall) -> Result<Self, InvalidRequest> {
        match call {
            VaultCall::Read { path } => Self::new("GET", path, None),
            VaultCall::List { path } => Self::new("LIST", path, None),
            VaultCall::Write { path, args } | VaultCall::Certificate { path, args } => {
                let fields = args
                    .iter()
                    .map(|(name, value)| (name.clone(), Json::from(value.as_str())));
                Self::new("POST", path, Some(&Json::Object(fields.collect())))
            }
        }
    }

    /// Returns the approximate memory usage of the request.
    pub fn estimate_size_bytes(&self) -> usize {
        let query_bytes = self.query.as_ref().map_or(0, String::len);
        let body_bytes = self.body.as_ref().map_or(0, String::len);
        size_of::<Self>() + self.path.len() + query_bytes + body_bytes
    }

    /// Returns whether the method is `LIST`, or the query has `list=true`.
    pub fn is_list(&self) -> bool {
        let query = self.query.as_deref().unwrap_or_default();
        self.method == "LIST" || query.split('&').any(|parameter| parameter == "list=true")
    }

    /// Returns whether the method is `GET` or `LIST`.
    pub fn is_read(&self) -> bool {
        matches!(self.method.as_str(), "GET" | "LIST")
    }

    /// Returns whether the request renews a token or a lease.
    pub(crate) fn is_renewal(&self) -> bool {
        matches!(
            self.path.as_str(),
            "auth/token/renew-self" | "sys/leases/renew"
        )
    }

    /// Returns the name of the capability that a policy must grant for the request.
    pub fn determine_required_capability(&self) -> &'static str {
        if self.is_list() {
            return "list";
        }
        match self.method.as_str() {
            "GET" => "read",
            "PATCH" => "patch",
            "DELETE" => "delete",
            _ => "update",
        }
    }
}

fn normalize_method(method: &str) -> Result<String, InvalidRequest> {
    let method = method.trim().to_ascii_uppercase();
    match method.as_str() {
        "" => Ok("GET".into()),
        // Vault treats PUT and POST alike.
        "PUT" => Ok("POST".into()),
        "GET" | "LIST" | "POST" | "PATCH" | "DELETE" => Ok(method),
        _ => Err(InvalidRequest::UnsupportedMethod),
    }
}

/// Sorts the parameters of `query` by name. It returns `None` if there are none.
fn normalize_query(query: &str) -> Result<Option<String>, InvalidRequest> {
    if query.len() > MAX_PATH_BYTES {
        return Err(InvalidRequest::InvalidPath);
    }
    let mut parameters: Vec<_> = form_urlencoded::parse(query.as_bytes()).collect();
    parameters.sort_by(|(left, _), (right, _)| left.cmp(right));
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(parameters)
        .finish();
    Ok(if query.is_empty() { None } else { Some(query) })
}

/// Removes the empty and `.` segments of `path`, and validates it.
pub fn normalize_path(path: &str) -> Result<String, InvalidRequest> {
    let segments: Vec<_> = path
        .split('/')
        .filter(|segment| !matches!(*segment, "" | "."))
        .collect();
    if segments.is_empty() {
        return Err(InvalidRequest::EmptyPath);
    }
    if segments.contains(&"..") || path.contains(char::is_control) || path.len() > MAX_PATH_BYTES {
        return Err(InvalidRequest::InvalidPath);
    }
    Ok(segments.join("/"))
}
