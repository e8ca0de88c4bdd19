//! Runs the checks that need Vault, with the user's own address and token.

use std::fmt::Display;
use std::time::Duration;

use futures::join;
use keymount_plan::{Plan, VaultConfig};
use keymount_vault::{CliClient, CliClientError, ServerAddress, VaultEndpoint, VaultError};

use super::check::{CheckKind, CheckResult};
use super::kubernetes_checks::ObservedPod;
use super::policy_checks::PolicyChecker;
use super::volume_checks::ObservedVolume;
use super::{path_checks, role_checks};
use crate::requirements::PlanRequests;

/// The Kubernetes checks are worth printing even if Vault never responds.
const VAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Checks volumes against the user's Vault.
pub struct VaultChecker {
    client: Result<CliClient, CliClientError>,
    is_same_vault: bool,
}

/// Why the user's Vault is not the pod's.
#[derive(Debug, thiserror::Error)]
enum VaultMismatch<'a> {
    #[error("the pod uses the Vault namespace {pod_namespace:?}. Set VAULT_NAMESPACE to that")]
    Namespace { pod_namespace: &'a str },
    #[error(
        "the pod uses another Vault, {pod_address}, and yours is {user_address}. Log in there, or \
         pass --same-vault if they are one"
    )]
    Address {
        pod_address: &'a ServerAddress,
        user_address: &'a ServerAddress,
    },
}

impl VaultChecker {
    /// If `client` is an error, that is reported as the reason for skipping the checks.
    ///
    /// `is_same_vault` is the user's assertion that their address leads to the pod's Vault.
    pub fn new(client: Result<CliClient, CliClientError>, is_same_vault: bool) -> Self {
        Self {
            client,
            is_same_vault,
        }
    }

    pub(super) async fn check_volume(
        &self,
        volume: &ObservedVolume,
        pod: &ObservedPod,
    ) -> Vec<CheckResult> {
        let Some(plan) = &volume.plan else {
            return skip_vault_checks("");
        };
        let mut checks = tokio::time::timeout(VAULT_TIMEOUT, self.check_plan(plan, volume, pod))
            .await
            .unwrap_or_else(|_| skip_vault_checks("your Vault did not respond in time"));
        if let Some(failure) =
            role_checks::check_token_audiences(&plan.login, volume.token_audiences.as_deref())
        {
            checks.retain(|check| check.kind != CheckKind::Audience);
            checks.push(failure);
        }
        checks
    }

    async fn check_plan(
        &self,
        plan: &Plan,
        volume: &ObservedVolume,
        pod: &ObservedPod,
    ) -> Vec<CheckResult> {
        let vault = match &self.client {
            Ok(vault) => vault,
            Err(error) => return skip_vault_checks(error),
        };
        let address_check =
            match self.check_address(vault, &plan.login.endpoint, volume.config.as_ref()) {
                Ok(check) => check,
                Err(mismatch) => return skip_vault_checks(mismatch),
            };
        let planned = PlanRequests::from_plan(plan, &pod.info);
        let (role, requests) = join!(
            role_checks::read_login_role(vault, &plan.login),
            path_checks::resolve_requests(vault, &planned)
        );
        if let Err(error) = &role {
            match error.vault_error() {
                Some(VaultError::Sealed) => {
                    return vec![CheckResult::new_failed(
                        CheckKind::Vault,
                        error.to_string(),
                        "Unseal it",
                    )];
                }
                // The role is missing or forbidden, but the paths may still be readable.
                Some(cause) if cause.is_rejection() && !cause.is_invalid_token() => {}
                _ => return skip_vault_checks(error),
            }
        }

        let check_policies = async {
            let Ok(Some(role)) = &role else {
                return vec![CheckResult::new_unchecked(CheckKind::Policy, "")];
            };
            let is_volume_healthy = volume
                .report
                .as_ref()
                .is_some_and(|report| report.status.error.is_none());
            PolicyChecker {
                vault,
                pod,
                role,
                requests: &requests,
                is_volume_healthy,
            }
            .check_policies()
            .await
        };
        let (policy_results, path_results) =
            join!(check_policies, path_checks::check_paths(vault, &requests));

        let mut checks =
            role_checks::check_role(&role, &plan.login, &pod.info, volume.config.is_some());
        checks.push(address_check);
        checks.extend(policy_results);
        checks.extend(path_results);
        checks.extend(
            planned
                .computed_paths
                .iter()
                .map(|description| CheckResult::new_unchecked(CheckKind::Path, description)),
        );
        checks
    }

    /// Checks that the user's Vault is the pod's. The user's token is never sent to an address from
    /// the cluster.
    fn check_address<'a>(
        &self,
        vault: &'a CliClient,
        pod_endpoint: &'a VaultEndpoint,
        config: Option<&VaultConfig>,
    ) -> Result<CheckResult, VaultMismatch<'a>> {
        let user_namespace = vault.namespace().unwrap_or_default().trim_matches('/');
        let pod_namespace = pod_endpoint
            .namespace
            .as_deref()
            .unwrap_or_default()
            .trim_matches('/');
        // Without the admin's settings, a pod that names no namespace may have any default.
        let is_pod_namespace_known = config.is_some() || !pod_namespace.is_empty();
        if is_pod_namespace_known && user_namespace != pod_namespace {
            return Err(VaultMismatch::Namespace { pod_namespace });
        }

        let user_address = vault.address();
        let pod_address = &pod_endpoint.address;
        let uses_default_vault =
            config.is_some_and(|config| config.address.as_ref() == Some(pod_address));
        let is_alias = uses_default_vault
            && config.is_some_and(|config| config.address_aliases.contains(user_address));
        if user_address == pod_address || self.is_same_vault || is_alias {
            return Ok(CheckResult::new_passed(
                CheckKind::Vault,
                user_address.to_string(),
            ));
        }
        let assumption = if pod_address.is_placeholder() {
            format!("the node's address is not visible to you; taking it to be {user_address}")
        } else if uses_default_vault && pod_address.is_in_cluster() {
            // That name does not resolve outside the cluster, so the user's address must differ.
            format!("the pod uses {pod_address}; taking that to be your {user_address}")
        } else {
            return Err(VaultMismatch::Address {
                pod_address,
                user_address,
            });
        };
        Ok(CheckResult::new_unchecked(CheckKind::Vault, assumption))
    }
}

/// Reports every check that needs Vault as unchecked. Only the first one states `reason`.
fn skip_vault_checks(reason: impl Display) -> Vec<CheckResult> {
    let dependent_kinds = [
        CheckKind::Role,
        CheckKind::Audience,
        CheckKind::Policy,
        CheckKind::Path,
        CheckKind::Key,
    ];
    let mut checks = vec![CheckResult::new_unchecked(CheckKind::Vault, reason)];
    checks.extend(dependent_kinds.map(|kind| CheckResult::new_unchecked(kind, "")));
    checks
}
