//! Checks that the paths and keys that workloads request exist.
//!
//! It reads KV secrets and the configuration of other engines, and never a path that could issue a
//! credential.

use std::collections::{BTreeMap, HashMap};

use keymount_common::json::Json;
use keymount_common::text;
use keymount_vault::{CliClient, CliClientError, SecretsEngine, VaultError, VaultRequest};

use crate::concurrency::try_join_bounded;
use crate::finding::{Finding, FindingKind};
use crate::mount_table::MountTable;
use crate::requirements::{AccessRequirement, AccessRequirements};

/// A harmless read that shows whether a requested path exists.
#[derive(PartialEq, Eq, Hash)]
struct ExistenceProbe {
    request: VaultRequest,
    /// Whether the response has the keys that a pod would get.
    returns_secret_keys: bool,
    /// The KV v2 request that returns the keys without their values. It is tried first.
    subkeys_request: Option<VaultRequest>,
}

enum ProbeResult {
    Found { keys: Vec<String> },
    NotFound,
    Forbidden,
}

/// Reports each mandatory path or key that does not exist, or that the user's token cannot check.
pub async fn find_missing_secrets(
    vault: &CliClient,
    mount_table: &MountTable,
    requirements: &AccessRequirements,
) -> Result<Vec<Finding>, CliClientError> {
    let mut findings = Vec::new();
    let mut requirements_by_probe = HashMap::<_, Vec<_>>::new();
    for requirement in &requirements.resolved {
        if requirement.is_token_request() || requirement.is_optional {
            continue;
        }
        let path = &requirement.request.path;
        if mount_table.is_unmounted(path) {
            let finding = Finding::new(
                FindingKind::MissingPath,
                format!("needs {path}, where nothing is mounted"),
            );
            findings.push(finding.with_requirement(requirement).with_path(path));
        } else if let Some(engine) = mount_table.find_mount(path)
            && let Some(probe) = ExistenceProbe::for_request(engine, &requirement.request)
        {
            requirements_by_probe
                .entry(probe)
                .or_default()
                .push(requirement);
        }
    }
    let checks = requirements_by_probe
        .iter()
        .map(|(probe, requirements)| probe.check_requirements(vault, requirements));
    findings.extend(try_join_bounded(checks).await?.into_iter().flatten());
    Ok(findings)
}

/// Returns the path segment that stores the configuration behind `operation`, such as `roles` for
/// `creds`.
fn find_configuration_segment(engine_type: &str, operation: &str) -> Option<&'static str> {
    match (engine_type, operation) {
        ("database" | "aws" | "azure" | "consul" | "rabbitmq" | "kubernetes" | "ssh", "creds")
        | ("pki" | "ssh", "issue" | "sign") => Some("roles"),
        ("database" | "aws", "static-creds") => Some("static-roles"),
        ("transit", "decrypt") => Some("keys"),
        _ => None,
    }
}

impl ExistenceProbe {
    /// Returns `None` if no harmless read shows whether the path of `request` exists.
    fn for_request(engine: &SecretsEngine, request: &VaultRequest) -> Option<Self> {
        let mount = &engine.mount;
        let request = mount.rewrite_request(request);
        let relative_path = request.path.strip_prefix(&mount.prefix)?;
        if mount.engine.is_kv() {
            if !request.is_read() {
                return None;
            }
            return Some(Self {
                subkeys_request: mount.build_subkeys_request(&request),
                request,
                returns_secret_keys: true,
            });
        }
        let (operation, name) = relative_path.split_once('/')?;
        if name.contains('/') {
            return None;
        }
        let segment = find_configuration_segment(&engine.type_name, operation)?;
        Some(Self {
            request: VaultRequest::from_exact_path(
                "GET",
                format!("{}{segment}/{name}", mount.prefix),
                None,
            ),
            returns_secret_keys: false,
            subkeys_request: None,
        })
    }

    async fn check_requirements(
        &self,
        vault: &CliClient,
        requirements: &[&AccessRequirement],
    ) -> Result<Vec<Finding>, CliClientError> {
        let result = self.send_requests(vault).await?;
        Ok(requirements
            .iter()
            .filter_map(|requirement| self.evaluate_result(&result, requirement))
            .collect())
    }

    async fn send_requests(&self, vault: &CliClient) -> Result<ProbeResult, CliClientError> {
        if let Some(request) = &self.subkeys_request
            && let Ok(response) = vault.send_request(request).await
        {
            return Ok(ProbeResult::from_values(response.subkeys()));
        }
        match vault.send_request(&self.request).await {
            Ok(response) => Ok(ProbeResult::from_values(response.secret_values())),
            Err(error) => match error.vault_error() {
                Some(VaultError::NotFound(_)) => Ok(ProbeResult::NotFound),
                Some(VaultError::PermissionDenied(_) | VaultError::HttpStatus(400..500, _)) => {
                    Ok(ProbeResult::Forbidden)
                }
                _ => Err(error),
            },
        }
    }

    fn evaluate_result(
        &self,
        result: &ProbeResult,
        requirement: &AccessRequirement,
    ) -> Option<Finding> {
        let path = &self.request.path;
        let finding = match result {
            ProbeResult::NotFound => Finding::new(
                FindingKind::MissingPath,
                format!("needs {path}, which does not exist"),
            ),
            ProbeResult::Forbidden => Finding::new(
                FindingKind::Unchecked,
                format!("needs {path}, which your token cannot read"),
            ),
            ProbeResult::Found { keys } => {
                let key = requirement.key.as_ref()?;
                if !self.returns_secret_keys
                    || keys
                        .iter()
                        .any(|existing| existing == key || existing == key.trim())
                {
                    return None;
                }
                let keys = text::format_quoted_list(keys.iter().map(String::as_str));
                Finding::new(
                    FindingKind::MissingKey,
                    format!("needs the key {key:?} of {path}, whose keys are {keys}"),
                )
            }
        };
        Some(finding.with_requirement(requirement).with_path(path))
    }
}

impl ProbeResult {
    fn from_values(values: Option<&BTreeMap<String, Json>>) -> Self {
        Self::Found {
            keys: values
                .into_iter()
                .flat_map(BTreeMap::keys)
                .cloned()
                .collect(),
        }
    }
}
