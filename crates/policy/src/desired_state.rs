//! Derives the roles and policies that grant each workload what it requires, and nothing more.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keymount_api::is_valid_name;
use keymount_common::text;
use serde_json::{Value, json};

use crate::acl::{Capabilities, is_literal_path};
use crate::finding::{Finding, FindingKind};
use crate::ids::{RoleId, ServiceAccountId};
use crate::mount_table::MountTable;
use crate::requirements::{AccessRequirements, WorkloadRef};
use crate::role_usage::{RoleUsage, group_by_role};

/// The prefix of the names of generated policies.
pub(crate) const POLICY_NAME_PREFIX: &str = "keymount.";
const PREFERRED_AUDIENCE: &str = "vault";
const MAX_SUGGESTED_ROLES: usize = 10;

/// A least-privilege role, and the one policy that is generated for it.
#[derive(Clone, Debug)]
pub struct DesiredRole {
    /// The auth mount, without `auth/`.
    pub mount: String,
    /// The role name, in lowercase.
    pub name: String,
    pub(crate) is_jwt: bool,
    pub(crate) service_accounts: BTreeSet<ServiceAccountId>,
    pub(crate) audience: String,
    /// The rules of the policy, by path.
    pub(crate) grants: BTreeMap<String, PathGrant>,
}

/// The capabilities on one path, and the workloads that require them.
#[derive(Clone, Debug, Default)]
pub(crate) struct PathGrant {
    pub(crate) capabilities: Capabilities,
    pub(crate) workloads: BTreeSet<Arc<WorkloadRef>>,
}

/// Derives one role for each role name that workloads use. `jwt_mounts` are the auth mounts of type
/// JWT.
///
/// A role that cannot be expressed exactly is omitted, and reported in `findings`.
pub fn derive_roles(
    requirements: &AccessRequirements,
    mount_table: &MountTable,
    jwt_mounts: &[String],
    findings: &mut Vec<Finding>,
) -> Vec<DesiredRole> {
    let mut roles = Vec::new();
    for (id, usage) in group_by_role(requirements) {
        let grants = collect_grants(&usage, mount_table, findings);
        let is_jwt = jwt_mounts.contains(&id.mount);
        match DesiredRole::from_usage(id, is_jwt, &usage, grants) {
            Ok(role) => {
                findings.extend(role.find_shared_path(&usage));
                roles.push(role);
            }
            Err(finding) => findings.push(*finding),
        }
    }
    roles
}

fn collect_grants(
    usage: &RoleUsage,
    mount_table: &MountTable,
    findings: &mut Vec<Finding>,
) -> BTreeMap<String, PathGrant> {
    let mut grants = BTreeMap::<_, PathGrant>::new();
    for requirement in &usage.requirements {
        let (path, capabilities) = mount_table.compute_grant(&requirement.request);
        let create_finding = |kind, message: String| {
            Finding::new(kind, message)
                .with_requirement(requirement)
                .with_path(&path)
        };
        // Terraform would interpret `%{` as a directive.
        if !is_literal_path(&path) || path.contains("%{") {
            let message = format!(
                "{path:?} would be a pattern in a policy, and not a path. Rename the secret"
            );
            findings.push(create_finding(FindingKind::NotLiteral, message));
            continue;
        }
        if mount_table.is_unmounted(&path) {
            let message =
                format!("nothing is mounted at {path} yet, so it is granted as it is written");
            findings.push(create_finding(FindingKind::Unmounted, message));
        }
        let grant = grants.entry(path).or_default();
        grant.capabilities = grant.capabilities.merge(capabilities);
        grant.workloads.insert(requirement.workload.clone());
    }
    grants
}

/// Returns the name of the policy that is generated for a role. Distinct roles have distinct names.
pub(crate) fn format_policy_name(mount: &str, role: &str) -> String {
    let sanitized_mount = mount.replace(
        |character| !matches!(character, 'a'..='z' | '0'..='9' | '-'),
        "_",
    );
    if sanitized_mount == mount {
        return format!("{POLICY_NAME_PREFIX}{mount}.{role}");
    }
    let digest = text::compute_stable_digest(mount);
    format!(
        "{POLICY_NAME_PREFIX}{sanitized_mount}_{}.{role}",
        &digest[..8]
    )
}

impl DesiredRole {
    fn from_usage(
        id: RoleId,
        is_jwt: bool,
        usage: &RoleUsage,
        grants: BTreeMap<String, PathGrant>,
    ) -> Result<Self, Box<Finding>> {
        let reject_role = |kind, message: String| {
            let finding = Finding::new(kind, message).with_role(&id.name);
            Box::new(match usage.workloads.first_key_value() {
                Some((workload, manifest_index)) => {
                    finding.with_workload(workload, *manifest_index)
                }
                None => finding,
            })
        };
        let Some(audience) = find_common_audience(usage) else {
            return Err(reject_role(
                FindingKind::SharedRole,
                describe_audience_conflict(&id.name, usage),
            ));
        };
        if let Some(message) = describe_invalid_name(&id, audience) {
            return Err(reject_role(FindingKind::NotLiteral, message));
        }
        if let Some(finding) = find_invalid_service_account(usage) {
            return Err(Box::new(finding.with_role(&id.name)));
        }
        let service_accounts = usage.collect_service_accounts();
        if !is_jwt && let Some(message) = describe_unintended_binding(&id.name, &service_accounts) {
            return Err(reject_role(FindingKind::SharedRole, message));
        }
        Ok(Self {
            mount: id.mount,
            name: id.name,
            is_jwt,
            service_accounts,
            audience: audience.into(),
            grants,
        })
    }

    /// Returns a note if one ServiceAccount gets a path only because another one requires it.
    fn find_shared_path(&self, usage: &RoleUsage) -> Option<Finding> {
        if self.service_accounts.len() <= 1 {
            return None;
        }
        self.grants.iter().find_map(|(path, grant)| {
            let requesters: BTreeSet<_> = grant
                .workloads
                .iter()
                .map(|workload| (&workload.namespace, &workload.service_account))
                .collect();
            let (workload, manifest_index) = usage.workloads.iter().find(|(workload, _)| {
                !requesters.contains(&(&workload.namespace, &workload.service_account))
            })?;
            let role = &self.name;
            let requester = grant.workloads.first()?;
            let message = format!(
                "gets {path} by sharing the role {role} with {requester}. A role of its own would \
                 prevent that"
            );
            Some(
                Finding::new(FindingKind::SharedPaths, message)
                    .with_role(role)
                    .with_path(path)
                    .with_workload(workload, *manifest_index),
            )
        })
    }

    pub(crate) fn to_id(&self) -> RoleId {
        RoleId::new(&self.mount, &self.name)
    }

    pub(crate) fn policy_name(&self) -> String {
        format_policy_name(&self.mount, &self.name)
    }

    /// Formats the grants as HCL. This text is an input of the digest in the ownership marker.
    pub(crate) fn format_rules(&self) -> String {
        let mut rules = String::new();
        for (path, grant) in &self.grants {
            let names: Vec<_> = grant
                .capabilities
                .names()
                .map(|name| format!("\"{name}\""))
                .collect();
            rules += &format!(
                "\npath {} {{\n  capabilities = [{}]\n}}\n",
                json!(path),
                names.join(", ")
            );
        }
        rules
    }

    /// Formats the policy. It begins with a comment, because Vault rejects an empty policy.
    pub(crate) fn format_policy(&self) -> String {
        format!("# For {}\n{}", self.to_id(), self.format_rules())
    }

    /// Returns the role fields that keymount manages, with `policies` as `token_policies`.
    pub(crate) fn build_role_fields(&self, policies: &[String]) -> Value {
        if self.is_jwt {
            let subjects: Vec<_> = self
                .service_accounts
                .iter()
                .map(ServiceAccountId::to_subject)
                .collect();
            return json!({
                "role_type": "jwt",
                "user_claim": "sub",
                "bound_audiences": [self.audience],
                "bound_claims": {"sub": subjects},
                "token_policies": policies,
            });
        }
        let names: BTreeSet<_> = self
            .service_accounts
            .iter()
            .map(|account| &account.name)
            .collect();
        let namespaces: BTreeSet<_> = self
            .service_accounts
            .iter()
            .map(|account| &account.namespace)
            .collect();
        json!({
            "bound_service_account_names": names,
            "bound_service_account_namespaces": namespaces,
            "audience": self.audience,
            "token_policies": policies,
        })
    }
}

/// Returns an audience that every workload of the role can use.
fn find_common_audience<'a>(usage: &RoleUsage<'a>) -> Option<&'a str> {
    let used_audiences = usage
        .audiences
        .keys()
        .copied()
        .flatten()
        .map(String::as_str);
    let mut candidates = std::iter::once(PREFERRED_AUDIENCE).chain(used_audiences);
    candidates.find(|candidate| {
        usage
            .audiences
            .keys()
            .all(|audiences| audiences.iter().any(|audience| audience == candidate))
    })
}

fn describe_audience_conflict(role: &str, usage: &RoleUsage) -> String {
    let conflicts: Vec<_> = usage
        .audiences
        .iter()
        .map(|(audiences, workload)| format!("{workload} has {:?}", audiences.join(" ")))
        .collect();
    format!(
        "the role {role} can have one audience, but {}. Give them a role each",
        conflicts.join(", and ")
    )
}

/// Describes the first name that is unsafe to use in a Vault path or in generated text.
fn describe_invalid_name(id: &RoleId, audience: &str) -> Option<String> {
    let describe_rule = |field: &str, value: &str, punctuation: &str| {
        format!("the {field} {value:?} must consist of letters, digits and any of `_{punctuation}`")
    };
    const ROLE_PUNCTUATION: &str = ".-";
    const MOUNT_PUNCTUATION: &str = ".-/";
    const AUDIENCE_PUNCTUATION: &str = ".-/:@";
    if !is_safe_name(&id.name, ROLE_PUNCTUATION) {
        Some(describe_rule("role", &id.name, ROLE_PUNCTUATION))
    } else if !is_safe_name(&id.mount, MOUNT_PUNCTUATION) {
        Some(describe_rule("auth mount", &id.mount, MOUNT_PUNCTUATION))
    } else if !is_safe_name(audience.trim_end_matches('/'), AUDIENCE_PUNCTUATION) {
        Some(describe_rule("audience", audience, AUDIENCE_PUNCTUATION))
    } else {
        None
    }
}

/// Returns whether `name` consists of word characters, with `punctuation` only between them.
fn is_safe_name(name: &str, punctuation: &str) -> bool {
    let is_word_character = |character: char| character.is_ascii_alphanumeric() || character == '_';
    name.starts_with(is_word_character)
        && name.ends_with(is_word_character)
        && name
            .chars()
            .all(|character| is_word_character(character) || punctuation.contains(character))
}

fn find_invalid_service_account(usage: &RoleUsage) -> Option<Finding> {
    let (workload, manifest_index) = usage.workloads.iter().find(|(workload, _)| {
        !is_valid_name(&workload.namespace) || !is_valid_name(&workload.service_account)
    })?;
    let message = format!(
        "{:?} in {:?} cannot be a service account. Correct the names",
        workload.service_account, workload.namespace
    );
    Some(Finding::new(FindingKind::NotLiteral, message).with_workload(workload, *manifest_index))
}

/// A Kubernetes auth role binds each of its names in each of its namespaces. If that would include
/// a ServiceAccount outside `service_accounts`, this describes how to split the role.
fn describe_unintended_binding(
    role: &str,
    service_accounts: &BTreeSet<ServiceAccountId>,
) -> Option<String> {
    let mut names_by_namespace = BTreeMap::<&str, BTreeSet<&str>>::new();
    for account in service_accounts {
        names_by_namespace
            .entry(&account.namespace)
            .or_default()
            .insert(&account.name);
    }
    let all_names: BTreeSet<_> = names_by_namespace.values().flatten().copied().collect();
    let (namespace, name) = names_by_namespace
        .iter()
        .find_map(|(namespace, names)| Some((namespace, all_names.difference(names).next()?)))?;

    let mut namespaces_by_names = BTreeMap::<_, Vec<_>>::new();
    for (namespace, names) in &names_by_namespace {
        namespaces_by_names
            .entry(names)
            .or_default()
            .push(*namespace);
    }
    let mut suggestions = Vec::new();
    for (names, namespaces) in namespaces_by_names.into_iter().take(MAX_SUGGESTED_ROLES) {
        let names = text::format_quoted_list(names.iter().copied());
        suggestions.push(format!(
            "one for {names} in {}",
            text::format_quoted_list(namespaces)
        ));
    }
    Some(format!(
        "the role {role} would also admit {namespace}/{name}, which does not use it: Vault binds \
         every name in every namespace. Split it into roles, {}",
        suggestions.join("; ")
    ))
}
