//! Converts typed endpoints to [`VaultRequest`]s, and defines the endpoints that `vaultrs` lacks.
//!
//! An endpoint supplies only the method, path, query and body. `Endpoint::exec` is never called:
//!
//! - The `vaultrs` HTTP client has no response size limit, and sends the token to any redirect
//!   target.
//! - The errors of `rustify` contain response bodies, and its log events contain paths.
//! - The `vaultrs` response types reject a response that lacks any of their fields, so responses
//!   are read field by field from [`VaultResponse`](crate::VaultResponse).
//!
//! The `Debug` output of a `vaultrs` request contains its credentials, so no request is stored or
//! logged.

use rustify::Endpoint;
use rustify::enums::RequestMethod;
use rustify_derive::Endpoint;

use crate::{VaultError, VaultRequest};

/// Converts `endpoint` to a request for [`VaultClient`](crate::VaultClient).
///
/// A serialization error is discarded, because it may quote the body.
pub(crate) fn build_request(endpoint: impl Endpoint) -> Result<VaultRequest, VaultError> {
    match (endpoint.query(), endpoint.body()) {
        (Ok(query), Ok(body)) => assemble_request(endpoint.method(), &endpoint.path(), query, body),
        _ => Err(VaultError::MalformedResponse),
    }
}

/// The non-generic part of [`build_request`], which is compiled once for all endpoints.
fn assemble_request(
    method: RequestMethod,
    path: &str,
    query: Option<String>,
    body: Option<Vec<u8>>,
) -> Result<VaultRequest, VaultError> {
    let method: http::Method = method.into();
    let body = match body {
        Some(body) => Some(String::from_utf8(body).map_err(|_| VaultError::MalformedResponse)?),
        // Some load balancers reject a POST without `Content-Length`.
        None if method == http::Method::POST => Some("{}".to_owned()),
        None => None,
    };
    Ok(VaultRequest {
        method: method.as_str().to_owned(),
        // Some `vaultrs` paths begin with a slash, and those for tokens with a tab before it.
        path: path.trim_start_matches(['\t', '/']).to_owned(),
        query: query.filter(|query| !query.is_empty()),
        body,
    })
}

/// Extends a lease by `increment` seconds.
#[derive(Endpoint)]
#[endpoint(path = "sys/leases/renew", method = "POST")]
pub(crate) struct RenewLeaseRequest {
    pub(crate) increment: u64,
    pub(crate) lease_id: String,
}

/// Reads the metadata of a lease.
#[derive(Endpoint)]
#[endpoint(path = "sys/leases/lookup", method = "POST")]
pub(crate) struct LookupLeaseRequest {
    pub(crate) lease_id: String,
}

/// Reads the mount that contains `path`.
#[derive(Endpoint)]
#[endpoint(path = "sys/internal/ui/mounts/{self.path}")]
pub(crate) struct FindMountRequest {
    #[endpoint(skip)]
    pub(crate) path: String,
}

/// Creates or updates an auth role. The `vaultrs` requests cannot express a partial update, a
/// namespace selector, or a claim with several values.
#[derive(Endpoint)]
#[endpoint(path = "auth/{self.mount}/role/{self.name}", method = "POST")]
pub(crate) struct WriteRoleRequest {
    #[endpoint(skip)]
    pub(crate) mount: String,
    #[endpoint(skip)]
    pub(crate) name: String,
    #[endpoint(raw)]
    pub(crate) fields: Vec<u8>,
}

/// Lists ACL policies. The `vaultrs` policy requests use `sys/policy`, which needs different
/// grants.
#[derive(Endpoint)]
#[endpoint(path = "sys/policies/acl", method = "LIST")]
pub(crate) struct ListAclPoliciesRequest {}

/// Reads an ACL policy.
#[derive(Endpoint)]
#[endpoint(path = "sys/policies/acl/{self.name}")]
pub(crate) struct ReadAclPolicyRequest {
    #[endpoint(skip)]
    pub(crate) name: String,
}

/// Creates or replaces an ACL policy.
#[derive(Endpoint)]
#[endpoint(path = "sys/policies/acl/{self.name}", method = "POST")]
pub(crate) struct WriteAclPolicyRequest {
    #[endpoint(skip)]
    pub(crate) name: String,
    pub(crate) policy: String,
}

/// Deletes an ACL policy.
#[derive(Endpoint)]
#[endpoint(path = "sys/policies/acl/{self.name}", method = "DELETE")]
pub(crate) struct DeleteAclPolicyRequest {
    #[endpoint(skip)]
    pub(crate) name: String,
}

/// Finds the entity that has an alias. The method is POST, but the request changes nothing.
#[derive(Endpoint)]
#[endpoint(path = "identity/lookup/entity", method = "POST")]
pub(crate) struct LookupEntityRequest {
    pub(crate) alias_mount_accessor: String,
    pub(crate) alias_name: String,
}

#[cfg(test)]
mod tests;
