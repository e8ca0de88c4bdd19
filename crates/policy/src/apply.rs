//! The I/O of `policy apply`: reads the state that a diff depends on, and writes the changes.

use std::collections::BTreeSet;

use keymount_vault::{CliClient, CliClientError};

use crate::concurrency::try_join_bounded;
use crate::desired_state::{DesiredRole, POLICY_NAME_PREFIX};
use crate::diff::{OwnershipMarker, RoleChange, WriteOperation};
use crate::live_state::ReadError;
use crate::snapshot::VaultSnapshot;

/// Reads the desired roles, the roles that were applied from `source` before, and the policies of
/// both.
pub async fn read_snapshot(
    vault: &CliClient,
    desired_roles: &[DesiredRole],
    source: &str,
) -> Result<VaultSnapshot, ReadError> {
    let mut snapshot = VaultSnapshot::read_auth_mounts(vault).await?;
    let policy_names = vault.list_acl_policies().await?;
    let generated_names = policy_names
        .into_iter()
        .filter(|name| name.starts_with(POLICY_NAME_PREFIX));
    snapshot
        .read_policies(vault, generated_names.collect())
        .await?;

    let mut role_ids: BTreeSet<_> = desired_roles.iter().map(DesiredRole::to_id).collect();
    for marker in snapshot
        .policies
        .values()
        .filter_map(OwnershipMarker::from_policy)
    {
        if marker.source == source {
            role_ids.insert(marker.to_role_id());
        }
    }
    snapshot.read_roles(vault, role_ids).await?;
    Ok(snapshot)
}

/// Writes `changes`. If it is interrupted at any point, another `policy apply` completes the work.
pub async fn write_changes(
    vault: &CliClient,
    changes: &[RoleChange],
) -> Result<(), CliClientError> {
    try_join_bounded(changes.iter().map(|change| write_change(vault, change))).await?;
    Ok(())
}

async fn write_change(vault: &CliClient, change: &RoleChange) -> Result<(), CliClientError> {
    let RoleChange {
        mount,
        role,
        policy,
        ..
    } = change;
    for operation in &change.writes {
        match operation {
            WriteOperation::WritePolicy { text } => vault.write_acl_policy(policy, text).await?,
            WriteOperation::WriteRole { fields } => vault.write_role(mount, role, fields).await?,
            WriteOperation::DeleteRole => vault.delete_role(mount, role).await?,
            WriteOperation::DeletePolicy => vault.delete_acl_policy(policy).await?,
        }
    }
    Ok(())
}
