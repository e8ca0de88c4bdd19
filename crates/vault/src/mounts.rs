//! Finds the secrets engine that serves a path, and rewrites requests for KV v2.

use keymount_common::credential::Credential;
use keymount_common::json::Json;

use crate::endpoints::{FindMountRequest, build_request};
use crate::{VaultClient, VaultEndpoint, VaultError, VaultRequest};

/// A secrets engine and the path at which it is mounted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineMount {
    /// The mount path, with a trailing slash.
    pub prefix: String,
    /// The type of the engine.
    pub engine: EngineType,
}

/// The types of secrets engine that keymount treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineType {
    /// KV version 1.
    Kv1,
    /// KV version 2, whose API paths have a segment such as `data/` after the mount.
    Kv2,
    /// PKI.
    Pki,
    /// Any other engine. A read may issue a credential.
    Other,
}

impl EngineType {
    /// Reads the `type` and `options` of Vault's description of a mount.
    pub(crate) fn from_mount_info(info: &Json) -> Self {
        match (
            info.get("type").as_str(),
            info.get("options").get("version").as_str(),
        ) {
            (Some("kv"), Some("2")) => Self::Kv2,
            (Some("kv" | "generic"), _) => Self::Kv1,
            (Some("pki"), _) => Self::Pki,
            _ => Self::Other,
        }
    }

    /// Returns whether this is either version of KV.
    pub fn is_kv(self) -> bool {
        matches!(self, Self::Kv1 | Self::Kv2)
    }
}

impl VaultClient {
    /// Returns the mount that contains `path`.
    ///
    /// The lookup needs only some capability below the mount, and consumes no use of a use-limited
    /// token.
    pub async fn find_mount(
        &self,
        endpoint: &VaultEndpoint,
        token: &Credential,
        path: &str,
    ) -> Result<EngineMount, VaultError> {
        let request = build_request(FindMountRequest { path: path.into() })?;
        let response = self.send_request(endpoint, Some(token), &request).await?;
        let info = response.data();
        let prefix = info
            .get("path")
            .as_str()
            .and_then(|mount_name| find_mount_prefix(path, mount_name))
            .ok_or(VaultError::MalformedResponse)?;
        Ok(EngineMount {
            prefix,
            engine: EngineType::from_mount_info(info),
        })
    }
}

/// Returns the prefix of `path` that ends with the mount that Vault calls `mount_name`.
///
/// That name may omit the start of the path, such as `auth/`. If the path enters a namespace, the
/// name also starts with the namespaces of the request. So its longest suffix in `path` is used.
fn find_mount_prefix(path: &str, mount_name: &str) -> Option<String> {
    let path = format!("/{path}/");
    let mount_name = format!("/{mount_name}");
    for (slash_index, _) in mount_name.match_indices('/') {
        let suffix = &mount_name[slash_index..];
        if suffix != "/"
            && let Some(start) = path.find(suffix)
        {
            return Some(path[1..start + suffix.len()].to_owned());
        }
    }
    None
}

impl EngineMount {
    /// Returns the mount path without its trailing slash.
    pub(crate) fn name(&self) -> &str {
        self.prefix.trim_suffix('/')
    }

    /// Returns whether `path` is the mount itself or below it.
    pub fn contains_path(&self, path: &str) -> bool {
        path.starts_with(&self.prefix) || self.prefix.strip_suffix('/') == Some(path)
    }

    /// Returns `path`, which this mount must contain, relative to the mount.
    pub fn strip_prefix<'a>(&self, path: &'a str) -> &'a str {
        path.get(self.prefix.len()..).unwrap_or_default()
    }

    /// Returns whether `request` only reads stored data, so that it creates no lease and every
    /// caller gets the same response.
    pub fn is_static_read(&self, request: &VaultRequest) -> bool {
        request.is_read() && self.engine != EngineType::Other
    }

    /// Returns the API path that a read of `path` uses, which is the path that a policy must grant.
    pub fn resolve_read_path(&self, path: &str) -> String {
        self.rewrite_request(&VaultRequest::from_exact_path("GET", path, None))
            .path
    }

    /// Returns `request` in the form that the engine expects.
    ///
    /// KV v2 stores secrets below `data/`, lists them below `metadata/`, and takes the values of a
    /// write in a `data` field. Requests for other engines are unchanged.
    pub fn rewrite_request(&self, request: &VaultRequest) -> VaultRequest {
        let mut rewritten = request.clone();
        if self.engine != EngineType::Kv2 {
            return rewritten;
        }
        let relative_path = self.strip_prefix(&request.path);
        let has_api_segment = has_kv2_api_segment(request, relative_path);
        if !has_api_segment {
            let segment = if request.is_list() {
                "metadata"
            } else {
                "data"
            };
            let path = format!("{}{segment}/{relative_path}", self.prefix);
            rewritten.path = path.trim_end_matches('/').to_owned();
        }
        let writes_data =
            !request.is_read() && (!has_api_segment || relative_path.starts_with("data/"));
        if writes_data
            && let Some(body) = &request.body
            && let Ok(values) = Json::parse(body.as_bytes())
            && values.get("data").as_object().is_none()
        {
            rewritten.body = Some(Json::from([("data", values)]).encode());
        }
        rewritten
    }

    /// Returns the request for only the key names of the secret that the rewritten `request` reads.
    /// Only KV v2 has such an endpoint.
    pub fn build_subkeys_request(&self, request: &VaultRequest) -> Option<VaultRequest> {
        if self.engine != EngineType::Kv2 {
            return None;
        }
        let name = self.strip_prefix(&request.path).strip_prefix("data/")?;
        Some(VaultRequest {
            path: format!("{}subkeys/{name}", self.prefix),
            ..request.clone()
        })
    }
}

/// Returns whether `relative_path` already starts with a KV v2 API segment that suits `request`.
fn has_kv2_api_segment(request: &VaultRequest, relative_path: &str) -> bool {
    if request.is_list() {
        return relative_path == "metadata" || relative_path.starts_with("metadata/");
    }
    match relative_path.split_once('/') {
        Some(("data" | "metadata" | "subkeys", _)) => true,
        Some(("delete" | "undelete" | "destroy", _)) => !request.is_read(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_mount_prefix_handles_auth_and_namespace_prefixes() {
        for (path, mount_name, expected) in [
            ("kv/a/kv/b", "kv/", Some("kv/")),
            ("kv", "kv/", Some("kv/")),
            ("auth/token/create", "token/", Some("auth/token/")),
            ("team/kv/a", "team/kv/", Some("team/kv/")),
            ("team/kv/a", "admin/team/kv/", Some("team/kv/")),
            ("team/kv/a", "other/", None),
        ] {
            assert_eq!(
                find_mount_prefix(path, mount_name).as_deref(),
                expected,
                "{path} at {mount_name}"
            );
        }
    }

    #[test]
    fn rewrite_request_inserts_api_segment_only_for_kv2() {
        for (engine, method, path, expected) in [
            (EngineType::Kv2, "GET", "team/kv/app", "team/kv/data/app"),
            (
                EngineType::Kv2,
                "GET",
                "team/kv/config",
                "team/kv/data/config",
            ),
            (
                EngineType::Kv2,
                "GET",
                "team/kv/database/x",
                "team/kv/data/database/x",
            ),
            (EngineType::Kv2, "GET", "team/kv/data", "team/kv/data/data"),
            (
                EngineType::Kv2,
                "GET",
                "team/kv/data/app",
                "team/kv/data/app",
            ),
            (
                EngineType::Kv2,
                "GET",
                "team/kv/metadata/app",
                "team/kv/metadata/app",
            ),
            (EngineType::Kv2, "LIST", "team/kv/", "team/kv/metadata"),
            (
                EngineType::Kv2,
                "GET",
                "team/kv/app?list=true",
                "team/kv/metadata/app",
            ),
            (EngineType::Kv1, "GET", "team/kv/app", "team/kv/app"),
        ] {
            let mount = EngineMount {
                prefix: "team/kv/".into(),
                engine,
            };
            let request = VaultRequest::new(method, path, None).unwrap();
            assert_eq!(mount.rewrite_request(&request).path, expected);
        }
    }
}
