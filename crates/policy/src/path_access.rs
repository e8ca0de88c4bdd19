//! Finds the workloads that can access one Vault path, and those that request it (`policy who`).

use std::collections::BTreeSet;
use std::sync::Arc;

use keymount_vault::VaultRequest;
use serde::Serialize;

use crate::acl::{Acl, AclRule, Capabilities, EntityIdentity};
use crate::ids::RoleId;
use crate::live_state::AuthRole;
use crate::mount_table::MountTable;
use crate::requirements::{AccessRequirements, WorkloadRef};
use crate::role_usage::{RoleUsage, group_by_role};
use crate::snapshot::VaultSnapshot;

/// The access of one workload to the path, through one role.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PathAccess {
    /// `None` for a role that grants the path, but is bound to no known workload.
    pub workload: Option<Arc<WorkloadRef>>,
    /// The auth mount of the role.
    pub mount: String,
    /// The name of the role.
    pub role: String,
    /// Whether Vault allows the access. `None` if that depends on a selector or an entity.
    #[serde(rename = "can")]
    pub has_access: Option<bool>,
    /// Whether the workload's manifests request the path with this role.
    #[serde(rename = "asks")]
    pub is_requested: bool,
    /// The capabilities of the role on the path.
    pub capabilities: Capabilities,
    /// The rules that apply or may apply.
    pub rules: Vec<AclRule>,
}

/// Returns the path that Vault checks for `request`, and every workload that has or requests access
/// to it.
pub fn find_path_access(
    request: &VaultRequest,
    requirements: &AccessRequirements,
    snapshot: &VaultSnapshot,
    mount_table: &MountTable,
) -> (String, Vec<PathAccess>) {
    let (path, required) = mount_table.compute_grant(request);
    let usages = group_by_role(requirements);
    let role_ids: BTreeSet<_> = snapshot.roles.keys().chain(usages.keys()).collect();
    let mut entries = Vec::new();
    for role_id in role_ids {
        let query = RoleAccessQuery {
            role_id,
            path: &path,
            required,
            is_kv: mount_table.is_kv(&path),
            requesters: usages
                .get(role_id)
                .map_or_default(|usage| find_requesters(usage, &path, mount_table)),
        };
        entries.extend(match snapshot.roles.get(role_id) {
            Some(role) => query.evaluate_role(role, snapshot, &requirements.workloads),
            None => query.evaluate_missing_role(),
        });
    }
    entries.sort();
    (path, entries)
}

fn find_requesters<'a>(
    usage: &RoleUsage<'a>,
    path: &str,
    mount_table: &MountTable,
) -> BTreeSet<&'a Arc<WorkloadRef>> {
    let mut requesters = BTreeSet::new();
    for requirement in &usage.requirements {
        let (requested_path, _) = mount_table.compute_grant(&requirement.request);
        if requested_path == path {
            requesters.insert(&requirement.workload);
        }
    }
    requesters
}

/// Evaluates access to one path through one role.
struct RoleAccessQuery<'a> {
    role_id: &'a RoleId,
    path: &'a str,
    required: Capabilities,
    is_kv: bool,
    /// The workloads that request the path with this role.
    requesters: BTreeSet<&'a Arc<WorkloadRef>>,
}

impl RoleAccessQuery<'_> {
    fn evaluate_role(
        &self,
        role: &AuthRole,
        snapshot: &VaultSnapshot,
        workloads: &BTreeSet<Arc<WorkloadRef>>,
    ) -> Vec<PathAccess> {
        // Most roles grant the path to no entity, which avoids building an ACL for each workload.
        let anonymous_acl = Acl::new(snapshot.iter_policies(role), &EntityIdentity::default());
        let anonymous_access = self.evaluate_acl(None, Some(true), &anonymous_acl);

        let mut entries = Vec::new();
        for workload in workloads {
            let is_requester = self.requesters.contains(workload);
            if !is_requester && anonymous_access.is_none() {
                continue;
            }
            let is_bound = role.is_bound_to(&workload.namespace, &workload.service_account);
            if is_requester || is_bound != Some(false) {
                let acl = snapshot.build_acl(role, &workload.namespace, &workload.service_account);
                entries.extend(self.evaluate_acl(Some(workload), is_bound, &acl));
            }
        }
        if entries.is_empty() {
            entries.extend(anonymous_access.filter(|access| access.has_access == Some(true)));
        }
        entries
    }

    fn evaluate_missing_role(&self) -> Vec<PathAccess> {
        let empty_acl = Acl::default();
        self.requesters
            .iter()
            .filter_map(|workload| self.evaluate_acl(Some(workload), Some(false), &empty_acl))
            .collect()
    }

    /// Returns `None` for a workload that neither requests the path nor can have access to it.
    fn evaluate_acl(
        &self,
        workload: Option<&Arc<WorkloadRef>>,
        is_bound: Option<bool>,
        acl: &Acl,
    ) -> Option<PathAccess> {
        let decision = acl.evaluate_path(self.path);
        let may_be_granted = decision
            .unresolved_rules
            .iter()
            .any(|rule| self.is_sufficient(rule.capabilities));
        let has_access = if self.is_sufficient(decision.capabilities) {
            is_bound
        } else if may_be_granted && is_bound != Some(false) {
            None
        } else {
            Some(false)
        };
        let is_requested = workload.is_some_and(|workload| self.requesters.contains(workload));
        if !is_requested && has_access == Some(false) {
            return None;
        }
        Some(PathAccess {
            workload: workload.cloned(),
            mount: self.role_id.mount.clone(),
            role: self.role_id.name.clone(),
            has_access,
            is_requested,
            capabilities: decision.capabilities,
            rules: decision.iter_candidate_rules().cloned().collect(),
        })
    }

    /// Outside KV, `update` also counts, because a write obtains a certificate or a plaintext.
    fn is_sufficient(&self, granted: Capabilities) -> bool {
        granted.contains(self.required) || (!self.is_kv && granted.contains(Capabilities::UPDATE))
    }
}
