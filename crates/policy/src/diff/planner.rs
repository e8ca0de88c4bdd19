//! Plans the change to each role: creation, update, adoption, release or deletion.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::ownership_marker::OwnershipMarker;
use super::role_change::{ChangeAction, PathChange, RoleChange, ValueDiff, WriteOperation};
use super::rule_precedence::{GrantEffect, evaluate_grant};
use crate::acl::{Acl, AclPolicy, AclRule, Capabilities};
use crate::desired_state::{DesiredRole, format_policy_name};
use crate::finding::{Finding, FindingKind};
use crate::ids::RoleId;
use crate::live_state::AuthRole;
use crate::mount_table::is_system_path;
use crate::snapshot::VaultSnapshot;

/// Plans the changes that make Vault match the desired roles.
pub struct ChangePlanner<'a> {
    /// The current roles and policies.
    pub snapshot: &'a VaultSnapshot,
    /// The repository or cluster of the desired roles. Only policies from this source are deleted.
    pub source: &'a str,
    /// Whether unmanaged roles and policies may be overwritten (`--adopt`).
    pub adopt: bool,
}

/// Why a role or policy may be overwritten only with `--adopt`.
#[derive(Debug, thiserror::Error)]
enum OwnershipConflict<'a> {
    #[error("the policy {policy} was not made by `policy apply`")]
    UnmanagedPolicy { policy: &'a str },
    #[error("the role {role} was not made by `policy apply`")]
    UnmanagedRole { role: &'a str },
    #[error("the policy {policy} was made from another source, {other_source:?}")]
    OtherSource {
        policy: &'a str,
        other_source: String,
    },
    #[error(
        "{rule} would be lost, and that policy was edited manually. Move the rule to a policy of \
         your own"
    )]
    ManualEdit { rule: &'a AclRule },
    #[error("the role {} at auth/{} also lists the policy {policy}", role.name, role.mount)]
    SharedPolicy { role: &'a RoleId, policy: &'a str },
}

impl ChangePlanner<'_> {
    /// Returns one change for each role that differs, including managed roles that are no longer
    /// desired.
    pub fn plan_changes(
        &self,
        desired_roles: &[DesiredRole],
        findings: &mut Vec<Finding>,
    ) -> Vec<RoleChange> {
        let mut changes = Vec::new();
        for desired in desired_roles {
            changes.extend(self.plan_role(desired, findings));
        }
        let desired_policies: BTreeSet<_> =
            desired_roles.iter().map(DesiredRole::policy_name).collect();
        for policy in self.snapshot.policies.values() {
            if !desired_policies.contains(&policy.name)
                && let Some(marker) = OwnershipMarker::from_policy(policy)
                && marker.source == self.source
            {
                changes.push(self.plan_removal(policy, &marker, findings));
            }
        }
        changes
    }

    /// Returns `None` if the role is up to date, or cannot be written.
    fn plan_role(&self, desired: &DesiredRole, findings: &mut Vec<Finding>) -> Option<RoleChange> {
        if !self.snapshot.auth_mounts.contains_key(&desired.mount) {
            let message = format!(
                "Vault has no Kubernetes or JWT auth at auth/{}. Enable it, or pass \
                 --vault-auth-mount",
                desired.mount
            );
            findings.push(Finding::new(FindingKind::Rejected, message).with_role(&desired.name));
            return None;
        }
        let id = desired.to_id();
        let policy_name = desired.policy_name();
        let live_role = self.snapshot.roles.get(&id);
        let live_policy = self.snapshot.policies.get(&policy_name);

        let is_unmanaged_role = live_role.is_some_and(|role| !role.policies.contains(&policy_name));
        let mut conflict =
            live_policy.and_then(|policy| self.find_policy_conflict(policy, Some(desired)));
        if conflict.is_none() && is_unmanaged_role {
            conflict = Some(OwnershipConflict::UnmanagedRole {
                role: &desired.name,
            });
        }
        let action = match (conflict, live_role) {
            (Some(conflict), _) => {
                self.report_conflict(&conflict, &id, findings);
                ChangeAction::Adopt
            }
            (None, Some(_)) => ChangeAction::Update,
            (None, None) => ChangeAction::Create,
        };

        let role = attach_policy(live_role, desired, &policy_name);
        let mut change = self.describe_current_state(action, &id, live_policy, &role);
        change.service_accounts.after = desired
            .service_accounts
            .iter()
            .map(ToString::to_string)
            .collect();
        change.audiences.after = vec![desired.audience.clone()];
        let granted = self.select_grants(desired, &role, &mut change, findings);

        let was_adopted = live_policy
            .and_then(OwnershipMarker::from_policy)
            .is_some_and(|marker| marker.is_adopted);
        let text = OwnershipMarker::format_marked_policy(
            &granted,
            self.source,
            is_unmanaged_role || was_adopted,
        );
        if live_policy.is_none_or(|policy| policy.text.trim() != text.trim()) {
            change.writes.push(WriteOperation::WritePolicy { text });
        }
        if is_unmanaged_role
            || change.service_accounts.is_changed()
            || change.audiences.is_changed()
        {
            let mut fields = desired.build_role_fields(&role.policies);
            if let Some(live_role) = live_role {
                merge_live_settings(&mut fields, live_role);
            }
            change.writes.push(WriteOperation::WriteRole { fields });
        }

        if live_policy.is_some()
            && change.paths.values().any(|path| path.granted.is_changed())
            && let Some(sharing) = self.find_shared_policy(&policy_name, &id)
        {
            findings.push(
                Finding::new(
                    FindingKind::SharedPaths,
                    format!("{sharing}, and changes with it"),
                )
                .with_role(&id.name),
            );
        }
        if change.writes.is_empty() {
            None
        } else {
            Some(change)
        }
    }

    /// Deletes a managed policy. Its role is deleted too, unless it was adopted or has other
    /// policies.
    fn plan_removal(
        &self,
        policy: &AclPolicy,
        marker: &OwnershipMarker,
        findings: &mut Vec<Finding>,
    ) -> RoleChange {
        let id = marker.to_role_id();
        if let Some(conflict) = self
            .find_policy_conflict(policy, None)
            .or_else(|| self.find_shared_policy(&policy.name, &id))
        {
            self.report_conflict(&conflict, &id, findings);
        }

        let live_role = self.snapshot.roles.get(&id);
        let mut change = self.describe_current_state(
            ChangeAction::Delete,
            &id,
            Some(policy),
            live_role.unwrap_or(&AuthRole::default()),
        );
        if let Some(role) = live_role {
            let lists_policy = role.policies.contains(&policy.name);
            let other_policies: Vec<_> = role
                .policies
                .iter()
                .filter(|name| **name != policy.name)
                .collect();
            if lists_policy
                && !marker.is_adopted
                && other_policies.iter().all(|name| *name == "default")
            {
                change.writes.push(WriteOperation::DeleteRole);
            } else {
                change.action = ChangeAction::Release;
                change.service_accounts.after = change.service_accounts.before.clone();
                change.audiences.after = change.audiences.before.clone();
                if lists_policy {
                    change.writes.push(WriteOperation::WriteRole {
                        fields: build_release_fields(role, &other_policies),
                    });
                }
            }
        }
        // The policy is deleted last, because only its marker shows that the role is managed.
        change.writes.push(WriteOperation::DeletePolicy);
        change
    }

    fn report_conflict(
        &self,
        conflict: &OwnershipConflict,
        role: &RoleId,
        findings: &mut Vec<Finding>,
    ) {
        if !self.adopt {
            let message = format!("{conflict}. To take it over as it is shown, pass --adopt");
            findings.push(Finding::new(FindingKind::Unmanaged, message).with_role(&role.name));
        }
    }

    /// Checks whether `policy` may be replaced by the policy of `desired`, or deleted if that is
    /// `None`.
    fn find_policy_conflict<'a>(
        &self,
        policy: &'a AclPolicy,
        desired: Option<&DesiredRole>,
    ) -> Option<OwnershipConflict<'a>> {
        let Some(marker) = OwnershipMarker::from_policy(policy) else {
            return Some(OwnershipConflict::UnmanagedPolicy {
                policy: &policy.name,
            });
        };
        if marker.source != self.source {
            return Some(OwnershipConflict::OtherSource {
                policy: &policy.name,
                other_source: marker.source,
            });
        }
        if !marker.is_policy_edited(policy) {
            return None;
        }
        let is_preserved = |rule: &AclRule| {
            let grant = desired.and_then(|role| role.grants.get(&rule.path));
            !rule.has_conditions
                && grant.is_some_and(|grant| grant.capabilities.contains(rule.capabilities))
        };
        let rule = policy.rules.iter().find(|rule| !is_preserved(rule))?;
        Some(OwnershipConflict::ManualEdit { rule })
    }

    /// Finds a role other than `owner` that lists `policy`.
    fn find_shared_policy<'a>(
        &'a self,
        policy: &'a str,
        owner: &RoleId,
    ) -> Option<OwnershipConflict<'a>> {
        let (role, _) =
            self.snapshot.roles.iter().find(|(id, role)| {
                *id != owner && role.policies.iter().any(|name| name == policy)
            })?;
        Some(OwnershipConflict::SharedPolicy { role, policy })
    }

    /// Returns `desired` without the grants that would override a rule of the role's other
    /// policies. It also records each path's capabilities in `change`.
    fn select_grants(
        &self,
        desired: &DesiredRole,
        role: &AuthRole,
        change: &mut RoleChange,
        findings: &mut Vec<Finding>,
    ) -> DesiredRole {
        let other_acls: Vec<_> = desired
            .service_accounts
            .iter()
            .map(|account| {
                self.snapshot.build_acl_excluding(
                    role,
                    &account.namespace,
                    &account.name,
                    &change.policy,
                )
            })
            .collect();
        let evaluate_other_policies = |path: &str| -> Capabilities {
            other_acls
                .iter()
                .map(|acl| acl.evaluate_path(path).capabilities)
                .collect()
        };

        // Another policy may still grant a path that the generated policy drops.
        for (path, path_change) in &mut change.paths {
            if !desired.grants.contains_key(path) {
                path_change.effective = evaluate_other_policies(path);
            }
        }

        let mut granted = desired.clone();
        for (path, grant) in &desired.grants {
            let path_change = change.paths.entry(path.clone()).or_default();
            path_change.workloads = grant.workloads.clone();
            path_change.sensitive = is_system_path(path);
            if let Some(mut finding) = check_grant(&other_acls, path, grant.capabilities) {
                finding.workload = grant.workloads.first().cloned();
                findings.push(finding.with_role(&desired.name).with_path(path));
                granted.grants.remove(path);
                path_change.effective = evaluate_other_policies(path);
                continue;
            }
            path_change.granted.after = grant.capabilities;
            path_change.effective = grant.capabilities;
            // Vault evaluates a path with a trailing slash only for a list.
            if !path.ends_with('/') {
                path_change.effective = grant.capabilities.merge(evaluate_other_policies(path));
            }
        }
        granted
    }

    /// Returns a change with the current state as `before`, an empty `after`, and no writes.
    fn describe_current_state(
        &self,
        action: ChangeAction,
        id: &RoleId,
        policy: Option<&AclPolicy>,
        role: &AuthRole,
    ) -> RoleChange {
        let mut paths = BTreeMap::<_, PathChange>::new();
        for rule in policy.iter().flat_map(|policy| &policy.rules) {
            let granted = &mut paths.entry(rule.path.clone()).or_default().granted;
            granted.before = granted.before.merge(rule.capabilities);
        }
        let mut bindings: BTreeSet<_> = role
            .list_bindings()
            .iter()
            .map(ToString::to_string)
            .collect();
        if role.has_selector && !role.is_jwt {
            bindings.insert("(those that its selector admits)".to_owned());
        }
        let policy_name = format_policy_name(&id.mount, &id.name);
        let other_rules = self
            .snapshot
            .iter_policies(role)
            .filter(|policy| policy.name != policy_name)
            .flat_map(|policy| &policy.rules)
            .filter(|rule| !rule.is_built_in())
            .cloned()
            .collect();
        RoleChange {
            action,
            mount: id.mount.clone(),
            role: id.name.clone(),
            policy: policy_name,
            service_accounts: ValueDiff {
                before: bindings,
                after: BTreeSet::new(),
            },
            audiences: ValueDiff {
                before: role.audiences.clone(),
                after: Vec::new(),
            },
            paths,
            other_rules,
            writes: Vec::new(),
        }
    }
}

/// Returns the live role, or else a new role without bindings, with `policy_name` among its
/// policies.
fn attach_policy(
    live_role: Option<&AuthRole>,
    desired: &DesiredRole,
    policy_name: &str,
) -> AuthRole {
    let mut role = live_role.cloned().unwrap_or_else(|| AuthRole {
        mount: desired.mount.clone(),
        is_jwt: desired.is_jwt,
        has_default_policy: true,
        ..AuthRole::default()
    });
    if !role.policies.iter().any(|name| name == policy_name) {
        role.policies.push(policy_name.into());
    }
    role
}

/// Returns a finding if an exact rule would override another policy for any of the ServiceAccounts.
fn check_grant(other_acls: &[Acl], path: &str, required: Capabilities) -> Option<Finding> {
    let is_covered_for_all = other_acls
        .iter()
        .all(|acl| acl.evaluate_path(path).allows(required));
    let finding = match other_acls
        .iter()
        .map(|acl| evaluate_grant(acl, path, required))
        .max()?
    {
        GrantEffect::Additive => return None,
        GrantEffect::CoveredBy(rule) if is_covered_for_all => Finding::new(
            FindingKind::CoveredByWildcard,
            format!(
                "gets {path} from {rule}, which an exact rule would hide. If that is removed, \
                 apply again"
            ),
        ),
        GrantEffect::CoveredBy(rule) | GrantEffect::Hides(rule) => Finding::new(
            FindingKind::HiddenRule,
            format!(
                "granting {required} on {path} would hide {rule}. Add an exact rule to that \
                 policy, with all that the path should have"
            ),
        ),
        GrantEffect::DeniedBy(rule) => Finding::new(
            FindingKind::DeniedByOtherPolicy,
            format!(
                "needs {required} on {path}, which is not granted, since that would override {rule}"
            ),
        ),
    };
    Some(finding)
}

/// Adjusts `fields` for an update of `live_role`. Vault keeps each field that a write omits.
fn merge_live_settings(fields: &mut Value, live_role: &AuthRole) {
    if live_role.is_jwt {
        // A login must satisfy every bound claim, so dropping one would admit more tokens.
        let subjects = fields["bound_claims"]["sub"].take();
        copy_claim_settings(fields, live_role);
        fields["bound_claims"]["sub"] = subjects;
        fields["bound_subject"] = "".into();
    } else if live_role.has_selector {
        fields["bound_service_account_namespace_selector"] = "".into();
    }
}

/// Returns the write that leaves `role` with only `policies`, and otherwise unchanged.
fn build_release_fields(role: &AuthRole, policies: &[&String]) -> Value {
    let mut fields = json!({"token_policies": policies});
    if role.is_jwt {
        fields["role_type"] = "jwt".into();
        copy_claim_settings(&mut fields, role);
    }
    fields
}

fn copy_claim_settings(fields: &mut Value, role: &AuthRole) {
    for (name, value) in &role.claim_settings {
        fields[name] = value.clone();
    }
}
