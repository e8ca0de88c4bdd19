//! Groups requirements by role, and selects those that concern one Vault.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use keymount_plan::VaultConfig;
use keymount_vault::{ServerAddress, VaultEndpoint};

use crate::finding::{Finding, FindingKind};
use crate::ids::{RoleId, ServiceAccountId};
use crate::requirements::{
    AccessRequirement, AccessRequirements, UnresolvedKind, WorkloadLogin, WorkloadRef,
};

/// The workloads that log in as one role, and what they request.
#[derive(Default)]
pub(crate) struct RoleUsage<'a> {
    /// Each workload, with the index of a manifest that names the role.
    pub(crate) workloads: BTreeMap<&'a Arc<WorkloadRef>, usize>,
    /// Each distinct list of token audiences, with the first workload that uses it.
    pub(crate) audiences: BTreeMap<&'a [String], &'a Arc<WorkloadRef>>,
    /// The requirements that have a path.
    pub(crate) requirements: Vec<&'a AccessRequirement>,
    /// Whether the workloads also request paths that are known only at run time.
    pub(crate) has_computed_paths: bool,
}

impl RoleUsage<'_> {
    pub(crate) fn collect_service_accounts(&self) -> BTreeSet<ServiceAccountId> {
        self.workloads
            .keys()
            .map(|workload| workload.to_service_account_id())
            .collect()
    }
}

pub(crate) fn group_by_role(requirements: &AccessRequirements) -> BTreeMap<RoleId, RoleUsage<'_>> {
    let mut usages = BTreeMap::<_, RoleUsage>::new();
    for WorkloadLogin {
        workload,
        login,
        manifest_index,
    } in requirements.iter_logins()
    {
        let usage = usages.entry(RoleId::from_login(login)).or_default();
        usage.workloads.entry(workload).or_insert(manifest_index);
        usage.audiences.entry(&login.audiences).or_insert(workload);
    }
    for requirement in &requirements.resolved {
        if !requirement.is_token_request() {
            usages
                .entry(RoleId::from_login(&requirement.login))
                .or_default()
                .requirements
                .push(requirement);
        }
    }
    for unresolved in &requirements.unresolved {
        if unresolved.kind == UnresolvedKind::ComputedPath
            && let Some(login) = &unresolved.login
        {
            usages
                .entry(RoleId::from_login(login))
                .or_default()
                .has_computed_paths = true;
        }
    }
    usages
}

/// The Vault that a command operates on.
pub struct TargetVault<'a> {
    /// The address at which the user reaches it.
    pub address: Option<&'a ServerAddress>,
    /// The Vault namespace. It is empty for the root namespace.
    pub namespace: &'a str,
    /// The defaults for manifests. Its aliases are the manifests' names for this Vault.
    pub config: &'a VaultConfig,
}

/// Decides whether an endpoint in a manifest is the target Vault.
struct EndpointMatcher<'a> {
    target: &'a TargetVault<'a>,
    /// The address that every workload names, which is assumed to be the target.
    sole_address: Option<ServerAddress>,
    namespace: Option<&'a str>,
    /// Whether any manifest names `namespace`. If none does, those without a namespace match.
    is_namespace_named: bool,
}

impl TargetVault<'_> {
    /// Removes the requirements for another Vault or Vault namespace, and returns notes about them.
    pub fn filter_requirements(&self, requirements: &mut AccessRequirements) -> Vec<Finding> {
        let matcher = EndpointMatcher::new(self, requirements);
        let mut findings = Vec::new();
        for WorkloadLogin {
            workload,
            login,
            manifest_index,
        } in requirements.iter_logins()
        {
            if let Some(mismatch) = matcher.describe_mismatch(&login.endpoint) {
                let finding = Finding::new(
                    FindingKind::OtherVault,
                    format!("is skipped: it {mismatch}"),
                );
                findings.push(finding.with_workload(workload, manifest_index));
            }
        }
        if let Some(address) = &matcher.sole_address
            && self
                .address
                .is_some_and(|user_address| user_address != address)
        {
            let message =
                format!("every workload names {address}, which is assumed to be this Vault");
            findings.push(Finding::new(FindingKind::SameVault, message));
        }
        requirements
            .resolved
            .retain(|requirement| matcher.matches(&requirement.login.endpoint));
        requirements.unresolved.retain(|unresolved| {
            unresolved
                .login
                .as_ref()
                .is_none_or(|login| matcher.matches(&login.endpoint))
        });
        findings
    }

    fn is_default_address(&self, address: &ServerAddress) -> bool {
        self.config.address.as_ref() == Some(address)
    }

    /// Returns the address that every workload names explicitly, unless the user gave aliases.
    /// Pods rarely reach Vault by the same address as its admin.
    fn find_sole_address(&self, requirements: &AccessRequirements) -> Option<ServerAddress> {
        let addresses: HashSet<_> = requirements
            .iter_logins()
            .map(|usage| &usage.login.endpoint.address)
            .collect();
        if !self.config.address_aliases.is_empty() || addresses.len() != 1 {
            return None;
        }
        addresses
            .into_iter()
            .find(|address| !self.is_default_address(address))
            .cloned()
    }
}

impl<'a> EndpointMatcher<'a> {
    fn new(target: &'a TargetVault<'a>, requirements: &AccessRequirements) -> Self {
        let namespace = match target.namespace {
            "" => trim_namespace(target.config.namespace.as_deref()),
            namespace => trim_namespace(Some(namespace)),
        };
        let is_namespace_named = requirements
            .iter_logins()
            .any(|usage| trim_namespace(usage.login.endpoint.namespace.as_deref()) == namespace);
        Self {
            target,
            sole_address: target.find_sole_address(requirements),
            namespace,
            is_namespace_named,
        }
    }

    fn matches(&self, endpoint: &VaultEndpoint) -> bool {
        self.describe_mismatch(endpoint).is_none()
    }

    fn describe_mismatch(&self, endpoint: &VaultEndpoint) -> Option<String> {
        let address = &endpoint.address;
        let is_same_address = self.sole_address.is_some()
            || self.target.is_default_address(address)
            || self.target.address == Some(address);
        if !is_same_address {
            return Some(format!(
                "uses the Vault at {address}. If that is this one, pass --vault-address {address}"
            ));
        }
        let namespace = trim_namespace(endpoint.namespace.as_deref());
        if namespace != self.namespace && (namespace.is_some() || self.is_namespace_named) {
            let namespace = namespace.unwrap_or_default();
            return Some(format!(
                "uses another Vault namespace. Run this with VAULT_NAMESPACE={namespace}"
            ));
        }
        None
    }
}

fn trim_namespace(namespace: Option<&str>) -> Option<&str> {
    namespace.map(|namespace| namespace.trim_matches('/'))
}
