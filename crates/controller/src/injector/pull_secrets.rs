//! Reads registry credentials from a pod's `imagePullSecrets`.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1::Secret;
use keymount_api::is_valid_name;
use kube::Api;
use serde_json::Value;

use super::image_reference::{normalize_host, strip_scheme};

/// One entry of a Docker configuration file.
pub(super) struct RegistryCredential {
    /// The key of the entry, such as `*.example.com/team`.
    scope: String,
    /// The value of an `Authorization` header.
    pub(super) authorization: String,
}

impl RegistryCredential {
    /// Returns whether the credential's scope includes `repository` on `host`.
    pub(super) fn matches_repository(&self, host: &str, repository: &str) -> bool {
        let patterns: Vec<_> = normalize_host(&self.scope).split('.').collect();
        let labels: Vec<_> = host.split('.').collect();
        let matches_host = patterns.len() == labels.len()
            && patterns
                .iter()
                .zip(&labels)
                .all(|(pattern, label)| *pattern == "*" || pattern == label);

        let path = strip_scheme(&self.scope)
            .split_once('/')
            .map_or_default(|(_, path)| path.trim_matches('/'));
        let matches_path =
            matches!(path, "" | "v1" | "v2") || Path::new(repository).starts_with(path);
        matches_host && matches_path
    }
}

/// Returns the credentials in the Secrets named `names`, in order. A missing Secret is skipped.
pub(super) async fn fetch_credentials(
    secrets: &Api<Secret>,
    names: &[String],
) -> kube::Result<Vec<RegistryCredential>> {
    let mut credentials = Vec::new();
    for name in names.iter().filter(|name| is_valid_name(name)) {
        let Some(secret) = secrets.get_opt(name).await? else {
            continue;
        };
        let Some(Value::Object(entries)) = parse_auth_entries(&secret) else {
            continue;
        };
        for (scope, entry) in entries {
            if let Some(encoded) = encode_basic_auth(&entry) {
                credentials.push(RegistryCredential {
                    scope,
                    authorization: format!("Basic {encoded}"),
                });
            }
        }
    }
    Ok(credentials)
}

/// Returns the `auths` of `.dockerconfigjson`, or else the legacy `.dockercfg`.
fn parse_auth_entries(secret: &Secret) -> Option<Value> {
    let data = secret.data.as_ref()?;
    let parse_key = |key| serde_json::from_slice::<Value>(&data.get(key)?.0).ok();
    let entries = parse_key(".dockerconfigjson").and_then(|config| config.get("auths").cloned());
    entries.or_else(|| parse_key(".dockercfg"))
}

/// Returns `username:password` in base64.
fn encode_basic_auth(entry: &Value) -> Option<String> {
    if let Some(encoded) = entry["auth"].as_str()
        && !encoded.is_empty()
    {
        return Some(encoded.to_owned());
    }
    let username = entry["username"].as_str()?;
    let password = entry["password"].as_str()?;
    Some(BASE64_STANDARD.encode(format!("{username}:{password}")))
}

#[cfg(test)]
mod tests {
    use keymount_source::oci::DOCKER_HUB;

    use super::*;

    fn is_in_scope(scope: &str, host: &str) -> bool {
        let credential = RegistryCredential {
            scope: scope.into(),
            authorization: String::new(),
        };
        credential.matches_repository(host, "team/app")
    }

    #[test]
    fn credential_matches_only_its_own_registry_and_path() {
        assert!(is_in_scope("https://index.docker.io/v1/", DOCKER_HUB));
        assert!(is_in_scope("*.r.test/team", "eu.r.test"));
        for (scope, host) in [
            ("r.test", "r.test:5000"),
            ("r.test", "r.test.other.test"),
            ("*.r.test", "a.b.r.test"),
            ("r.test/tea", "r.test"),
        ] {
            assert!(!is_in_scope(scope, host), "{scope} {host}");
        }
    }
}
