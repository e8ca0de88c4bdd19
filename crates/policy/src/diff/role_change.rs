//! The planned change to one role and its policy. Its serialized form is the JSON output of `policy
//! apply`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use crate::acl::{AclRule, Capabilities};
use crate::ids::RoleId;
use crate::requirements::WorkloadRef;

/// What happens to a role.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeAction {
    /// The role is created.
    Create,
    /// A managed role or its policy is updated.
    Update,
    /// An unmanaged role or policy becomes managed.
    Adopt,
    /// The generated policy is deleted, and the role remains with its other policies.
    Release,
    /// The role and its generated policy are deleted.
    Delete,
}

/// The change to one role and its generated policy.
#[derive(Debug, PartialEq, Serialize)]
pub struct RoleChange {
    /// What happens to the role.
    pub action: ChangeAction,
    /// The auth mount, without `auth/`.
    pub mount: String,
    /// The name of the role.
    pub role: String,
    /// The name of the generated policy.
    pub policy: String,
    /// The bound ServiceAccounts as displayed: `namespace/name`, or a description of a selector.
    #[serde(rename = "accounts")]
    pub service_accounts: ValueDiff<BTreeSet<String>>,
    /// The accepted audiences.
    pub audiences: ValueDiff<Vec<String>>,
    /// Every path of the generated policy, including the unchanged ones.
    pub paths: BTreeMap<String, PathChange>,
    /// The rules of the role's other policies, except Vault's built-in rules in `default`.
    #[serde(rename = "others")]
    pub other_rules: Vec<Arc<AclRule>>,
    /// The writes, in an order that is safe to interrupt.
    #[serde(skip)]
    pub(crate) writes: Vec<WriteOperation>,
}

/// One write to the role or the policy of a [`RoleChange`].
#[derive(Debug, PartialEq)]
pub(crate) enum WriteOperation {
    WritePolicy { text: String },
    WriteRole { fields: Value },
    DeleteRole,
    DeletePolicy,
}

/// A value before and after a change.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct ValueDiff<T> {
    /// The value in Vault now.
    pub before: T,
    /// The value after the change.
    pub after: T,
}

/// The change to one path of a generated policy.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct PathChange {
    /// The capabilities that the generated policy grants.
    #[serde(flatten)]
    pub granted: ValueDiff<Capabilities>,
    /// The capabilities after the change, across all the role's policies and ServiceAccounts.
    pub effective: Capabilities,
    /// The workloads that require the path.
    pub workloads: BTreeSet<Arc<WorkloadRef>>,
    /// Whether the path controls Vault itself.
    pub sensitive: bool,
}

impl<T: PartialEq> ValueDiff<T> {
    /// Returns whether the two values differ.
    pub fn is_changed(&self) -> bool {
        self.before != self.after
    }
}

impl RoleChange {
    /// Returns the API path of the role.
    pub fn role_path(&self) -> String {
        RoleId::new(&self.mount, &self.role).to_string()
    }

    /// Returns whether the change unbinds a ServiceAccount or removes a capability.
    pub fn removes_access(&self) -> bool {
        !self
            .service_accounts
            .before
            .is_subset(&self.service_accounts.after)
            || self
                .paths
                .values()
                .any(|path| !path.granted.after.contains(path.granted.before))
    }
}
