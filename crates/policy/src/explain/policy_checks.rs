//! Checks that the role's policies grant each request of a volume.

use futures::future::join_all;
use keymount_common::text;
use keymount_vault::{CliClient, EngineMount, EngineType, VaultRequest};

use super::check::CheckKind::Policy;
use super::check::CheckResult;
use super::kubernetes_checks::ObservedPod;
use super::path_checks::ResolvedRequest;
use crate::acl::{Acl, AclDecision, Capabilities, is_literal_path, to_acl_path};
use crate::ids::ServiceAccountId;
use crate::live_state::{AuthRole, ReadError, read_acl};

/// Evaluates the requests of one volume against the policies of its role.
pub(super) struct PolicyChecker<'a> {
    pub(super) vault: &'a CliClient,
    pub(super) pod: &'a ObservedPod,
    pub(super) role: &'a AuthRole,
    pub(super) requests: &'a [ResolvedRequest<'a>],
    /// Whether the node reports no error. If so, a request in a template's branch may be unused.
    pub(super) is_volume_healthy: bool,
}

impl PolicyChecker<'_> {
    /// Checks the role's policies. If they do not suffice, it adds those of the entity and its
    /// groups.
    pub(super) async fn check_policies(&self) -> Vec<CheckResult> {
        let checks = match self.check_requests(self.role).await {
            Ok(checks) => checks,
            Err(error) => return vec![CheckResult::new_unchecked(Policy, error)],
        };
        if !checks.iter().any(CheckResult::is_failed) {
            return checks;
        }
        let entity_policies = self.read_entity_policies().await.unwrap_or_default();
        if entity_policies.is_empty() {
            return checks;
        }
        let mut extended_role = self.role.clone();
        extended_role.policies.extend(entity_policies);
        self.check_requests(&extended_role).await.unwrap_or(checks)
    }

    /// Checks every request against the policies of `effective_role`.
    async fn check_requests(
        &self,
        effective_role: &AuthRole,
    ) -> Result<Vec<CheckResult>, ReadError> {
        let acl = read_acl(
            self.vault,
            effective_role,
            &self.pod.info.namespace,
            &self.pod.info.service_account,
        )
        .await?;
        Ok(self
            .requests
            .iter()
            .map(|resolved| self.check_request(&acl, resolved))
            .collect())
    }

    /// Returns the policy names of the ServiceAccount's entity and its groups, if the user can read
    /// them.
    async fn read_entity_policies(&self) -> Option<Vec<String>> {
        let auth_mount = self
            .vault
            .list_auth_mounts()
            .await
            .ok()?
            .remove(&self.role.mount)?;
        let account =
            ServiceAccountId::new(&self.pod.info.namespace, &self.pod.info.service_account);
        let alias_name = if self.role.is_jwt {
            account.to_subject()
        } else if self.role.uses_name_as_alias {
            account.to_string()
        } else {
            self.pod.service_account_uid()?.to_owned()
        };
        let entity = self
            .vault
            .lookup_entity(&auth_mount.accessor, &alias_name)
            .await
            .ok()?;
        let group_ids = entity.data().get("group_ids").iter_strings();
        let groups = join_all(group_ids.map(|id| self.vault.read_group(id))).await;
        let mut policies = Vec::new();
        for response in groups.iter().flatten().chain([&entity]) {
            policies.extend(
                response
                    .data()
                    .get("policies")
                    .iter_strings()
                    .map(str::to_owned),
            );
        }
        Some(policies)
    }

    fn check_request(&self, acl: &Acl, resolved: &ResolvedRequest) -> CheckResult {
        let request = &resolved.request;
        let path = to_acl_path(request);
        let capability = request.determine_required_capability();
        let Ok(mount) = &resolved.mount else {
            return CheckResult::new_unchecked(
                Policy,
                format!("what Vault checks for {path} depends on its engine"),
            );
        };
        if is_unauthenticated_read(request, mount) {
            return CheckResult::new_passed(Policy, format!("{path} is public"));
        }
        let decision = acl.evaluate_path(&path);
        if decision.allows(Capabilities::required_by(request)) {
            let rules = format_rules(&decision);
            if !self.is_volume_healthy && decision.rules.iter().any(|rule| rule.has_conditions) {
                let reason = format!(
                    "{capability} on {path} is by {rules}, whose conditions may reject the request"
                );
                return CheckResult::new_unchecked(Policy, reason);
            }
            return CheckResult::new_passed(Policy, format!("{capability} on {path}, by {rules}"));
        }
        if let Some(rule) = decision.unresolved_rules.first() {
            return CheckResult::new_unchecked(
                Policy,
                format!("{capability} on {path} depends on {rule}"),
            );
        }
        if self.is_volume_healthy && resolved.is_optional() {
            return CheckResult::new_unchecked(
                Policy,
                format!("no {capability} on {path}, which the pod has not needed so far"),
            );
        }
        self.report_denial(request, &path, &decision)
    }

    fn report_denial(
        &self,
        request: &VaultRequest,
        path: &str,
        decision: &AclDecision,
    ) -> CheckResult {
        let reason = if decision.rules.is_empty() {
            format!(
                "no rule matches in its policies, {}",
                text::format_quoted_list(self.role.iter_token_policies())
            )
        } else {
            format!("the deciding rule is {}", format_rules(decision))
        };
        let fix = if decision.capabilities == Capabilities::DENY {
            "If the deny is not meant for this pod, narrow it".into()
        } else if !is_literal_path(path) {
            "No rule can name this path alone. Correct it".into()
        } else {
            // An exact rule hides a glob, so it must repeat the glob's capabilities.
            let capabilities = decision
                .capabilities
                .merge(Capabilities::required_by(request));
            let names = text::format_quoted_list(capabilities.names());
            format!(
                "Run `keymount policy apply`, or add to a policy of the role: path {path:?} {{ \
                 capabilities = [{names}] }}"
            )
        };
        let capability = request.determine_required_capability();
        CheckResult::new_failed(
            Policy,
            format!(
                "the role {} lacks {capability} on {path}: {reason}",
                self.role.name
            ),
            fix,
        )
    }
}

/// Returns whether `request` reads a CA's certificates or revocation lists, which needs no token.
fn is_unauthenticated_read(request: &VaultRequest, mount: &EngineMount) -> bool {
    if mount.engine != EngineType::Pki || !request.is_read() {
        return false;
    }
    let segments: Vec<_> = mount.strip_prefix(&request.path).split('/').collect();
    matches!(
        segments[..],
        ["ca" | "ca_chain" | "cert", ..]
            | ["crl"]
            | ["crl", "pem" | "delta", ..]
            | ["issuer", _, "pem" | "der" | "json" | "crl", ..]
    )
}

fn format_rules(decision: &AclDecision) -> String {
    decision
        .rules
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(" and ")
}
