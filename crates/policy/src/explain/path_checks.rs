//! Checks that each path that a volume requests exists, and has the requested keys.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use keymount_common::text;
use keymount_vault::{CliClient, CliClientError, EngineMount, VaultError, VaultRequest};

use super::check::CheckKind::{Key, Path};
use super::check::CheckResult;
use crate::concurrency::MAX_CONCURRENT_REQUESTS;
use crate::mount_table::MountTable;
use crate::requirements::{PlanRequests, PlannedRequest};

/// One distinct request of a volume, and the mount that serves it.
pub(super) struct ResolvedRequest<'a> {
    /// The request as the node sends it. It is not rewritten if the mount is unknown.
    pub(super) request: VaultRequest,
    /// The mount, or else the result of the path check.
    pub(super) mount: Result<EngineMount, CheckResult>,
    /// Each use of the response.
    uses: Vec<&'a PlannedRequest>,
}

impl ResolvedRequest<'_> {
    pub(super) fn is_optional(&self) -> bool {
        self.uses.iter().all(|planned| planned.is_optional)
    }
}

/// The key names and the version of a stored secret.
struct SecretMetadata {
    keys: BTreeSet<String>,
    version: Option<u64>,
}

/// Groups equal requests, and finds the mount of each.
pub(super) async fn resolve_requests<'a>(
    vault: &CliClient,
    requests: &'a PlanRequests,
) -> Vec<ResolvedRequest<'a>> {
    let mut groups: Vec<Vec<&PlannedRequest>> = Vec::new();
    for planned in &requests.resolved {
        if planned.request == VaultRequest::for_pod_token() {
            continue;
        }
        match groups
            .iter_mut()
            .find(|group| group[0].request == planned.request)
        {
            Some(group) => group.push(planned),
            None => groups.push(vec![planned]),
        }
    }
    stream::iter(groups)
        .map(|uses| resolve_request(vault, uses))
        .buffered(MAX_CONCURRENT_REQUESTS)
        .collect()
        .await
}

/// `uses` is not empty, and all its requests are equal.
async fn resolve_request<'a>(
    vault: &CliClient,
    uses: Vec<&'a PlannedRequest>,
) -> ResolvedRequest<'a> {
    let request = &uses[0].request;
    match vault.find_mount(&request.path).await {
        Ok(mount) => ResolvedRequest {
            request: mount.rewrite_request(request),
            mount: Ok(mount),
            uses,
        },
        Err(error) => {
            let check = diagnose_unknown_mount(vault, &request.path, &error).await;
            ResolvedRequest {
                request: request.clone(),
                mount: Err(check),
                uses,
            }
        }
    }
}

/// Vault returns "permission denied" both if the user lacks permissions and if nothing is mounted.
async fn diagnose_unknown_mount(
    vault: &CliClient,
    path: &str,
    error: &CliClientError,
) -> CheckResult {
    let mount_table = MountTable::read_from_vault(vault).await.unwrap_or_default();
    let prefixes = mount_table.list_prefixes();
    let is_mounted =
        mount_table.find_mount(path).is_some() || path.split('/').next() == Some("auth");
    if prefixes.is_empty() || is_mounted {
        return CheckResult::new_unchecked(Path, error);
    }
    CheckResult::new_failed(
        Path,
        format!(
            "no secrets engine is mounted at {path}; there are {}",
            text::format_quoted_list(prefixes)
        ),
        "Correct the path, or enable the engine",
    )
}

pub(super) async fn check_paths(
    vault: &CliClient,
    requests: &[ResolvedRequest<'_>],
) -> Vec<CheckResult> {
    stream::iter(requests)
        .map(|resolved| check_path(vault, resolved))
        .buffered(MAX_CONCURRENT_REQUESTS)
        .concat()
        .await
}

async fn check_path(vault: &CliClient, resolved: &ResolvedRequest<'_>) -> Vec<CheckResult> {
    match &resolved.mount {
        Err(check) => vec![check.clone()],
        Ok(mount) if mount.is_static_read(&resolved.request) => {
            check_static_secret(vault, resolved, mount).await
        }
        Ok(mount) => vec![check_dynamic_secret(vault, &resolved.request.path, mount).await],
    }
}

async fn check_static_secret(
    vault: &CliClient,
    resolved: &ResolvedRequest<'_>,
    mount: &EngineMount,
) -> Vec<CheckResult> {
    let path = &resolved.request.path;
    let metadata = match read_secret_metadata(vault, &resolved.request, mount).await {
        Ok(metadata) => metadata,
        Err(error) => return report_read_error(resolved, &error),
    };
    let version = metadata
        .version
        .map_or_default(|version| format!(", at v{version}"));
    let mut checks = vec![CheckResult::new_passed(
        Path,
        format!("{path} exists{version}"),
    )];
    for planned in &resolved.uses {
        if let Some(key) = &planned.key {
            checks.push(check_key(path, key, planned.is_optional, &metadata.keys));
        }
    }
    checks
}

/// Prefers the KV v2 request that returns no values, unless the user is denied that.
async fn read_secret_metadata(
    vault: &CliClient,
    request: &VaultRequest,
    mount: &EngineMount,
) -> Result<SecretMetadata, CliClientError> {
    if let Some(subkeys_request) = mount.build_subkeys_request(request) {
        match vault.send_request(&subkeys_request).await {
            Ok(response) => {
                let keys = response
                    .subkeys()
                    .map_or_default(|values| values.keys().cloned().collect());
                return Ok(SecretMetadata {
                    keys,
                    version: response.kv_version(),
                });
            }
            Err(error) if matches!(error.vault_error(), Some(VaultError::PermissionDenied(_))) => {}
            Err(error) => return Err(error),
        }
    }
    let response = vault.send_request(request).await?;
    let keys = response
        .secret_values()
        .map_or_default(|values| values.keys().cloned().collect());
    Ok(SecretMetadata {
        keys,
        version: response.kv_version(),
    })
}

fn report_read_error(resolved: &ResolvedRequest, error: &CliClientError) -> Vec<CheckResult> {
    let path = &resolved.request.path;
    let Some(VaultError::NotFound(message)) = error.vault_error() else {
        return vec![
            CheckResult::new_unchecked(Path, error),
            CheckResult::new_unchecked(Key, ""),
        ];
    };
    if resolved.is_optional() {
        return vec![CheckResult::new_passed(
            Path,
            format!("{path} does not exist, and is optional"),
        )];
    }
    let details = if message.is_empty() {
        String::new()
    } else {
        format!(": {message}")
    };
    vec![CheckResult::new_failed(
        Path,
        format!("nothing is stored at {path}{details}"),
        "Correct the path, or write the secret",
    )]
}

fn check_key(
    path: &str,
    key: &str,
    is_optional: bool,
    existing_keys: &BTreeSet<String>,
) -> CheckResult {
    if existing_keys.contains(key) || existing_keys.contains(key.trim()) {
        return CheckResult::new_passed(Key, format!("{path} has {key:?}"));
    }
    if is_optional {
        return CheckResult::new_passed(Key, format!("{path} has no {key:?}, which is optional"));
    }
    let key_names = existing_keys.iter().map(String::as_str);
    let fix = match text::find_closest_match(key, key_names.clone()) {
        Some(closest) => format!("Add the key in Vault, or correct it: did you mean {closest:?}?"),
        None => "Add the key in Vault".into(),
    };
    CheckResult::new_failed(
        Key,
        format!(
            "{path} has no key {key:?}; its keys are {}",
            text::format_quoted_list(key_names)
        ),
        fix,
    )
}

/// Checks that the engine's role for `path` exists. The request itself is never sent.
async fn check_dynamic_secret(vault: &CliClient, path: &str, mount: &EngineMount) -> CheckResult {
    let skipped = CheckResult::new_unchecked(
        Path,
        format!("{path} is not tried, as that could issue or write something"),
    );
    let Some(role_path) = find_engine_role_path(path, mount) else {
        return skipped;
    };
    let request = VaultRequest::from_exact_path("GET", role_path.clone(), None);
    let Err(error) = vault.send_request(&request).await else {
        return CheckResult::new_passed(Path, format!("{role_path} exists, for {path}"));
    };
    match error.vault_error() {
        // A 404 with a message means that the engine does not support `role_path`.
        Some(VaultError::NotFound(message)) if message.is_empty() => CheckResult::new_failed(
            Path,
            format!("{path} needs {role_path}, which does not exist"),
            "Correct the path, or create that role",
        ),
        _ => skipped,
    }
}

/// Returns the path at which most engines store the role that `path` names.
fn find_engine_role_path(path: &str, mount: &EngineMount) -> Option<String> {
    let segments: Vec<_> = mount.strip_prefix(path).split('/').collect();
    match segments[..] {
        ["creds" | "sts" | "issue" | "sign", name] | ["issuer", _, "issue" | "sign", name] => {
            Some(format!("{}roles/{name}", mount.prefix))
        }
        ["static-creds", name] => Some(format!("{}static-roles/{name}", mount.prefix)),
        _ => None,
    }
}
