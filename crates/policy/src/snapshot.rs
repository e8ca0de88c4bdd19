//! Reads many roles and policies in advance, so that diffs and audits need no I/O.

use std::collections::{BTreeMap, BTreeSet};

use keymount_vault::{AuthMount, CliClient, NotFoundExt};

use crate::acl::{Acl, AclPolicy, AclRule};
use crate::concurrency::try_join_bounded;
use crate::ids::RoleId;
use crate::live_state::{self, AuthRole, ReadError};

/// The auth mounts, roles and policies that have been read from Vault.
#[derive(Default)]
pub struct VaultSnapshot {
    /// The auth mounts at which pods can log in, by path.
    pub(crate) auth_mounts: BTreeMap<String, AuthMount>,
    /// The roles that have been read.
    pub roles: BTreeMap<RoleId, AuthRole>,
    pub(crate) policies: BTreeMap<String, AclPolicy>,
}

impl VaultSnapshot {
    /// Creates a snapshot with the auth mounts at which pods can log in, and no roles or policies.
    pub async fn read_auth_mounts(vault: &CliClient) -> Result<Self, ReadError> {
        let mut auth_mounts = vault.list_auth_mounts().await?;
        auth_mounts
            .retain(|_, mount| matches!(mount.type_name.as_str(), "kubernetes" | "jwt" | "oidc"));
        Ok(Self {
            auth_mounts,
            ..Self::default()
        })
    }

    /// Returns the paths of the JWT and OIDC auth mounts.
    pub fn list_jwt_mounts(&self) -> Vec<String> {
        self.auth_mounts
            .iter()
            .filter(|(_, mount)| mount.type_name != "kubernetes")
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Reads every role of `mounts`, and the policies of those roles.
    pub async fn read_all_roles(
        &mut self,
        vault: &CliClient,
        mounts: BTreeSet<&str>,
    ) -> Result<(), ReadError> {
        let mut role_ids = BTreeSet::new();
        for mount in mounts {
            if self.auth_mounts.contains_key(mount) {
                let names = vault.list_roles(mount).await?;
                role_ids.extend(names.iter().map(|name| RoleId::new(mount, name)));
            }
        }
        self.read_roles(vault, role_ids).await
    }

    /// Reads those of `role_ids` that exist, their policies, and the `default` policy.
    pub(crate) async fn read_roles(
        &mut self,
        vault: &CliClient,
        role_ids: BTreeSet<RoleId>,
    ) -> Result<(), ReadError> {
        let reads = role_ids
            .iter()
            .filter(|id| self.auth_mounts.contains_key(&id.mount))
            .map(async |id| {
                live_state::read_role(vault, &id.mount, &id.name)
                    .await
                    .allow_not_found()
            });
        let roles = try_join_bounded(reads).await?;
        self.roles
            .extend(roles.into_iter().flatten().map(|role| (role.to_id(), role)));

        let policy_names = self
            .roles
            .values()
            .flat_map(AuthRole::iter_token_policies)
            .chain(["default"]);
        self.read_policies(vault, policy_names.map(str::to_owned).collect())
            .await
    }

    /// Reads those of `names` that exist and are not in the snapshot yet.
    pub(crate) async fn read_policies(
        &mut self,
        vault: &CliClient,
        names: BTreeSet<String>,
    ) -> Result<(), ReadError> {
        let reads = names
            .iter()
            .filter(|name| !self.policies.contains_key(*name))
            .map(|name| live_state::read_policy(vault, name));
        let policies = try_join_bounded(reads).await?;
        self.policies.extend(
            policies
                .into_iter()
                .flatten()
                .map(|policy| (policy.name.clone(), policy)),
        );
        Ok(())
    }

    /// Iterates over the existing policies of `role`.
    pub(crate) fn iter_policies<'a>(
        &'a self,
        role: &'a AuthRole,
    ) -> impl Iterator<Item = &'a AclPolicy> {
        role.iter_token_policies()
            .filter_map(|name| self.policies.get(name))
    }

    /// Iterates over the rules of all policies of `role`.
    pub(crate) fn iter_rules<'a>(
        &'a self,
        role: &'a AuthRole,
    ) -> impl Iterator<Item = &'a AclRule> {
        self.iter_policies(role)
            .flat_map(|policy| &policy.rules)
            .map(AsRef::as_ref)
    }

    /// Returns the ACL of a ServiceAccount that logs in as `role`.
    pub(crate) fn build_acl(&self, role: &AuthRole, namespace: &str, name: &str) -> Acl {
        Acl::new(
            self.iter_policies(role),
            &role.build_identity(&self.auth_mounts, namespace, name),
        )
    }

    /// Returns the ACL that the ServiceAccount would have without `excluded_policy`.
    pub(crate) fn build_acl_excluding(
        &self,
        role: &AuthRole,
        namespace: &str,
        name: &str,
        excluded_policy: &str,
    ) -> Acl {
        let policies = self
            .iter_policies(role)
            .filter(|policy| policy.name != excluded_policy);
        Acl::new(
            policies,
            &role.build_identity(&self.auth_mounts, namespace, name),
        )
    }
}
