//! Administrative operations on mounts, auth roles, ACL policies and identities.

use std::collections::BTreeMap;

use keymount_common::json::Json;
use vaultrs::api::auth::kubernetes::requests::{
    DeleteKubernetesRoleRequest, ListRolesRequest, ReadKubernetesRoleRequest,
};
use vaultrs::api::identity::group::requests::ReadGroupByIdRequest;
use vaultrs::api::sys::requests::{ListAuthsRequest, ListMountsRequest};

use crate::endpoints::{
    DeleteAclPolicyRequest, ListAclPoliciesRequest, LookupEntityRequest, ReadAclPolicyRequest,
    WriteAclPolicyRequest, WriteRoleRequest,
};
use crate::{CliClient, CliClientError, EngineMount, EngineType, NotFoundExt, VaultResponse};

/// An entry of `sys/mounts`.
#[derive(Clone, Debug)]
pub struct SecretsEngine {
    /// The mount path, and how requests below it are treated.
    pub mount: EngineMount,
    /// Vault's name for the engine, such as `kv` or `database`.
    pub type_name: String,
}

/// An entry of `sys/auth`.
#[derive(Clone, Debug)]
pub struct AuthMount {
    /// Vault's name for the auth method, such as `kubernetes` or `jwt`.
    pub type_name: String,
    /// The identifier by which entity aliases and templated policies refer to the mount.
    pub accessor: String,
}

impl CliClient {
    /// Lists the secrets engines, ordered by mount path.
    pub async fn list_secrets_engines(&self) -> Result<Vec<SecretsEngine>, CliClientError> {
        let response = self.send_endpoint(ListMountsRequest {}).await?;
        let engines = iter_data_fields(&response).map(|(prefix, info)| SecretsEngine {
            mount: EngineMount {
                prefix: prefix.clone(),
                engine: EngineType::from_mount_info(info),
            },
            type_name: read_string(info, "type"),
        });
        Ok(engines.collect())
    }

    /// Lists the auth methods by mount path, without `auth/` or a trailing slash.
    pub async fn list_auth_mounts(&self) -> Result<BTreeMap<String, AuthMount>, CliClientError> {
        let response = self
            .send_endpoint(ListAuthsRequest {})
            .await
            .allow_not_found()?
            .unwrap_or_default();
        let mounts = iter_data_fields(&response).map(|(path, info)| {
            let mount = AuthMount {
                type_name: read_string(info, "type"),
                accessor: read_string(info, "accessor"),
            };
            (path.trim_end_matches('/').to_owned(), mount)
        });
        Ok(mounts.collect())
    }

    /// Lists the role names of a Kubernetes or JWT auth mount. Both methods use the same role
    /// paths.
    pub async fn list_roles(&self, mount: &str) -> Result<Vec<String>, CliClientError> {
        collect_keys(
            self.send_endpoint(ListRolesRequest {
                mount: mount.into(),
            })
            .await,
        )
    }

    /// Reads a role of a Kubernetes or JWT auth mount.
    pub async fn read_role(
        &self,
        mount: &str,
        name: &str,
    ) -> Result<VaultResponse, CliClientError> {
        self.send_endpoint(ReadKubernetesRoleRequest {
            mount: mount.into(),
            name: name.into(),
        })
        .await
    }

    /// Creates a role, or updates the given `fields` of an existing one.
    pub async fn write_role(
        &self,
        mount: &str,
        name: &str,
        fields: &serde_json::Value,
    ) -> Result<(), CliClientError> {
        let fields = fields.to_string().into_bytes();
        self.send_endpoint(WriteRoleRequest {
            mount: mount.into(),
            name: name.into(),
            fields,
        })
        .await?;
        Ok(())
    }

    /// Deletes a role of a Kubernetes or JWT auth mount.
    pub async fn delete_role(&self, mount: &str, name: &str) -> Result<(), CliClientError> {
        self.send_endpoint(DeleteKubernetesRoleRequest {
            mount: mount.into(),
            name: name.into(),
        })
        .await?;
        Ok(())
    }

    /// Lists the names of the ACL policies.
    pub async fn list_acl_policies(&self) -> Result<Vec<String>, CliClientError> {
        collect_keys(self.send_endpoint(ListAclPoliciesRequest {}).await)
    }

    /// Returns the text of an ACL policy, or `None` if the policy does not exist.
    pub async fn read_acl_policy(&self, name: &str) -> Result<Option<String>, CliClientError> {
        let response = self
            .send_endpoint(ReadAclPolicyRequest { name: name.into() })
            .await
            .allow_not_found()?;
        Ok(response.map(|response| read_string(response.data(), "policy")))
    }

    /// Creates or replaces an ACL policy.
    pub async fn write_acl_policy(&self, name: &str, text: &str) -> Result<(), CliClientError> {
        self.send_endpoint(WriteAclPolicyRequest {
            name: name.into(),
            policy: text.into(),
        })
        .await?;
        Ok(())
    }

    /// Deletes an ACL policy.
    pub async fn delete_acl_policy(&self, name: &str) -> Result<(), CliClientError> {
        self.send_endpoint(DeleteAclPolicyRequest { name: name.into() })
            .await?;
        Ok(())
    }

    /// Reads the entity that has `alias_name` on the auth mount with `mount_accessor`.
    /// The response is empty if there is no such entity.
    pub async fn lookup_entity(
        &self,
        mount_accessor: &str,
        alias_name: &str,
    ) -> Result<VaultResponse, CliClientError> {
        let request = LookupEntityRequest {
            alias_mount_accessor: mount_accessor.into(),
            alias_name: alias_name.into(),
        };
        self.send_endpoint(request).await
    }

    /// Reads the identity group with `id`.
    pub async fn read_group(&self, id: &str) -> Result<VaultResponse, CliClientError> {
        self.send_endpoint(ReadGroupByIdRequest { id: id.into() })
            .await
    }
}

/// Returns the keys of a list response. Vault reports an empty list as 404.
fn collect_keys(
    result: Result<VaultResponse, CliClientError>,
) -> Result<Vec<String>, CliClientError> {
    let response = result.allow_not_found()?.unwrap_or_default();
    Ok(response
        .data()
        .get("keys")
        .iter_strings()
        .map(str::to_owned)
        .collect())
}

fn iter_data_fields(response: &VaultResponse) -> impl Iterator<Item = (&String, &Json)> {
    response.data().as_object().into_iter().flatten()
}

/// Returns the string `field` of `object`, or an empty string if there is none.
fn read_string(object: &Json, field: &str) -> String {
    object.get(field).as_str().unwrap_or_default().to_owned()
}
