//! Compares Vault's roles with the requirements of workloads: what is missing, and what is
//! excessive.

mod existence;

use std::collections::{BTreeMap, BTreeSet};

use keymount_common::text;

pub use existence::find_missing_secrets;

use crate::acl::{Acl, AclDecision, AclRule, Capabilities};
use crate::desired_state::format_policy_name;
use crate::finding::{Finding, FindingKind};
use crate::ids::ServiceAccountId;
use crate::live_state::AuthRole;
use crate::mount_table::MountTable;
use crate::requirements::{AccessRequirement, AccessRequirements};
use crate::role_usage::{RoleUsage, group_by_role};
use crate::snapshot::VaultSnapshot;

/// The paths with which the node renews and revokes a token. Vault's `default` policy grants them
/// all.
const TOKEN_LIFECYCLE_PATHS: [&str; 4] = [
    "auth/token/renew-self",
    "auth/token/revoke-self",
    "sys/leases/renew",
    "sys/leases/lookup",
];

/// Audits the roles of a snapshot. It does no I/O.
pub struct RoleAuditor<'a> {
    /// The roles and policies to audit.
    pub snapshot: &'a VaultSnapshot,
    /// The secrets engines, which determine the path of each request.
    pub mount_table: &'a MountTable,
    /// The namespaces whose workloads were read, or `None` for all. Others may also use a role.
    pub namespace_scope: Option<&'a BTreeSet<String>>,
}

/// The capabilities of each rule that some request needs.
type UsedCapabilities<'a> = BTreeMap<&'a AclRule, Capabilities>;

impl RoleAuditor<'_> {
    /// Returns the findings for every role that a workload uses or that the snapshot contains.
    pub fn audit_roles(&self, requirements: &AccessRequirements) -> Vec<Finding> {
        let usages = group_by_role(requirements);
        let mut findings = Vec::new();
        for (id, usage) in &usages {
            let role_findings = match self.snapshot.roles.get(id) {
                Some(role) => self.audit_used_role(role, usage),
                None => {
                    let finding = Finding::new(
                        FindingKind::MissingRole,
                        format!("logs in as {id}, which does not exist"),
                    );
                    usage
                        .workloads
                        .iter()
                        .map(|(workload, index)| finding.clone().with_workload(workload, *index))
                        .collect()
                }
            };
            findings.extend(
                role_findings
                    .into_iter()
                    .map(|finding| finding.with_role(&id.name)),
            );
        }
        for (id, role) in &self.snapshot.roles {
            if !usages.contains_key(id) {
                findings.extend(
                    self.audit_unused_role(role)
                        .into_iter()
                        .map(|finding| finding.with_role(&role.name)),
                );
            }
        }
        findings
    }

    fn audit_used_role(&self, role: &AuthRole, usage: &RoleUsage) -> Vec<Finding> {
        let service_accounts = usage.collect_service_accounts();
        let acls: BTreeMap<_, _> = service_accounts
            .iter()
            .map(|account| {
                (
                    account,
                    self.snapshot
                        .build_acl(role, &account.namespace, &account.name),
                )
            })
            .collect();
        let mut used = UsedCapabilities::new();

        let mut findings = check_logins(role, usage);
        for requirement in &usage.requirements {
            if let Some(acl) = acls.get(&requirement.workload.to_service_account_id()) {
                findings.extend(self.check_requirement(role, requirement, acl, &mut used));
            }
        }
        findings.extend(check_token_lifecycle(role, acls.values(), &mut used));
        findings.extend(self.find_excess_grants(role, usage, &used));
        findings.extend(
            check_wildcard_binding(role)
                .or_else(|| self.check_unused_bindings(role, &service_accounts)),
        );
        findings
    }

    fn audit_unused_role(&self, role: &AuthRole) -> Vec<Finding> {
        let mut findings = Vec::from_iter(check_wildcard_binding(role));
        let bindings = role.list_bindings();
        if self.namespace_scope.is_none()
            || (!bindings.is_empty() && self.are_all_in_scope(&bindings))
        {
            findings.push(Finding::new(
                FindingKind::UnusedRole,
                "no workload here logs in as it",
            ));
        }
        if !findings.is_empty() {
            findings.extend(
                self.iter_custom_grants(role)
                    .filter(|rule| rule.is_wildcard())
                    .map(report_wildcard),
            );
        }
        findings
    }

    fn is_in_scope(&self, account: &ServiceAccountId) -> bool {
        self.namespace_scope
            .is_none_or(|scope| scope.contains(&account.namespace))
    }

    fn are_all_in_scope(&self, accounts: &BTreeSet<ServiceAccountId>) -> bool {
        accounts.iter().all(|account| self.is_in_scope(account))
    }

    /// Iterates over the role's rules that grant access, except Vault's built-in rules.
    fn iter_custom_grants<'a>(&'a self, role: &'a AuthRole) -> impl Iterator<Item = &'a AclRule> {
        self.snapshot
            .iter_rules(role)
            .filter(|rule| !rule.is_built_in() && rule.grants_access())
    }

    /// Checks that `acl` allows `requirement`, and records in `used` the rules that apply to it.
    fn check_requirement<'a>(
        &self,
        role: &AuthRole,
        requirement: &AccessRequirement,
        acl: &'a Acl,
        used: &mut UsedCapabilities<'a>,
    ) -> Option<Finding> {
        let (path, required) = self.mount_table.compute_grant(&requirement.request);
        let decision = acl.evaluate_path(&path);
        for rule in decision.iter_candidate_rules() {
            let capabilities = used.entry(rule).or_default();
            *capabilities = capabilities.merge(required);
        }
        let finding = if !decision.allows(required) {
            report_missing_grant(role, &path, required, &decision)
        } else if let Some(rule) = decision.rules.iter().find(|rule| rule.has_conditions) {
            Finding::new(
                FindingKind::Unchecked,
                format!("needs {required} on {path}, and {rule} sets conditions"),
            )
        } else {
            self.check_overridden_deny(role, requirement, &path)?
        };
        Some(finding.with_requirement(requirement).with_path(&path))
    }

    /// Detects a `deny` that was written after the generated exact grant, and so has no effect on
    /// it.
    fn check_overridden_deny(
        &self,
        role: &AuthRole,
        requirement: &AccessRequirement,
        path: &str,
    ) -> Option<Finding> {
        if !self.snapshot.iter_rules(role).any(AclRule::is_deny) {
            return None;
        }
        let workload = &requirement.workload;
        let generated_policy = format_policy_name(&role.mount, &role.name);
        let other_policies = self.snapshot.build_acl_excluding(
            role,
            &workload.namespace,
            &workload.service_account,
            &generated_policy,
        );
        let rule = other_policies.find_deny_rule(path)?;
        let message = format!(
            "gets {path} in spite of {rule}, since an exact grant takes precedence. `policy \
             apply` removes it"
        );
        Some(Finding::new(FindingKind::OverriddenDeny, message))
    }

    /// Reports wildcard rules and, if every request of the role is known, unused capabilities.
    fn find_excess_grants(
        &self,
        role: &AuthRole,
        usage: &RoleUsage,
        used: &UsedCapabilities,
    ) -> Vec<Finding> {
        let is_usage_complete =
            !usage.has_computed_paths && self.are_all_in_scope(&role.list_bindings());
        let mut findings = Vec::new();
        for rule in self.iter_custom_grants(role) {
            let unused = rule
                .capabilities
                .difference(used.get(rule).copied().unwrap_or_default());
            if rule.is_wildcard() {
                findings.push(report_wildcard(rule));
            } else if is_usage_complete && !unused.is_empty() {
                let message = format!("no workload needs the {unused} of {rule}");
                findings
                    .push(Finding::new(FindingKind::UnusedGrant, message).with_path(&rule.path));
            }
        }
        findings
    }

    fn check_unused_bindings(
        &self,
        role: &AuthRole,
        used_accounts: &BTreeSet<ServiceAccountId>,
    ) -> Option<Finding> {
        let unused: Vec<_> = role
            .list_bindings()
            .difference(used_accounts)
            .filter(|account| self.is_in_scope(account))
            .map(ToString::to_string)
            .collect();
        if unused.is_empty() {
            return None;
        }
        let accounts = text::format_quoted_list(unused.iter().map(String::as_str));
        Some(Finding::new(
            FindingKind::UnusedBinding,
            format!("admits {accounts}, where no workload uses it"),
        ))
    }
}

/// Checks the role's binding and audience for each workload.
fn check_logins(role: &AuthRole, usage: &RoleUsage) -> Vec<Finding> {
    let role_name = &role.name;
    let mut findings = Vec::new();
    for (workload, manifest_index) in &usage.workloads {
        let account = workload.to_service_account_id();
        let finding = match role.is_bound_to(&account.namespace, &account.name) {
            Some(true) => continue,
            Some(false) => Finding::new(
                FindingKind::NotBound,
                format!("the role {role_name} does not admit its account, {account}"),
            ),
            None => Finding::new(
                FindingKind::Unchecked,
                format!(
                    "whether the role {role_name} admits {account} depends on its selector or \
                     claims"
                ),
            ),
        };
        findings.push(finding.with_workload(workload, *manifest_index));
    }
    for (audiences, workload) in &usage.audiences {
        if !role.accepts_audiences(audiences) {
            let expected = text::format_quoted_list(role.audiences.iter().map(String::as_str));
            let actual = text::format_quoted_list(audiences.iter().map(String::as_str));
            let message = format!(
                "the role {role_name} expects the audience {expected}, and the pod has {actual}"
            );
            findings.push(
                Finding::new(FindingKind::WrongAudience, message)
                    .with_workload(workload, usage.workloads[workload]),
            );
        }
    }
    findings
}

/// Checks that the role's tokens can be renewed and revoked, and records in `used` the rules for
/// that.
fn check_token_lifecycle<'a>(
    role: &AuthRole,
    acls: impl Iterator<Item = &'a Acl>,
    used: &mut UsedCapabilities<'a>,
) -> Option<Finding> {
    let mut denied_paths = BTreeSet::new();
    for acl in acls {
        for path in TOKEN_LIFECYCLE_PATHS {
            let decision = acl.evaluate_path(path);
            used.extend(
                decision
                    .rules
                    .iter()
                    .map(|rule| (rule.as_ref(), Capabilities::UPDATE)),
            );
            if !decision.allows(Capabilities::UPDATE) {
                denied_paths.insert(path);
            }
        }
    }
    let reason = if role.is_batch {
        "they are batch tokens. Set token_type=service".to_owned()
    } else if role.is_use_limited {
        "their uses are limited. Set token_num_uses=0".to_owned()
    } else if !denied_paths.is_empty() {
        format!(
            "they lack update on {}. Give them the default policy",
            text::format_quoted_list(denied_paths)
        )
    } else {
        return None;
    };
    Some(Finding::new(
        FindingKind::Unrenewable,
        format!("its tokens and their leases cannot be renewed or revoked: {reason}"),
    ))
}

fn check_wildcard_binding(role: &AuthRole) -> Option<Finding> {
    let binding = role
        .list_bindings()
        .into_iter()
        .find(ServiceAccountId::has_wildcard)?;
    Some(Finding::new(
        FindingKind::OpenRole,
        format!("admits any account that matches {binding}"),
    ))
}

fn report_missing_grant(
    role: &AuthRole,
    path: &str,
    required: Capabilities,
    decision: &AclDecision,
) -> Finding {
    if let Some(rule) = decision.unresolved_rules.first() {
        return Finding::new(
            FindingKind::Unchecked,
            format!("needs {required} on {path}, which depends on its entity: see {rule}"),
        );
    }
    let deny_rule = decision.rules.iter().find(|rule| rule.is_deny());
    let reason = match deny_rule.or(decision.rules.first()) {
        Some(rule) => format!("{rule} decides that path"),
        None => format!("no policy of the role {} has a rule for it", role.name),
    };
    Finding::new(
        FindingKind::MissingGrant,
        format!("needs {required} on {path}, but {reason}"),
    )
}

fn report_wildcard(rule: &AclRule) -> Finding {
    Finding::new(FindingKind::Wildcard, format!("{rule} is a wildcard")).with_path(&rule.path)
}
