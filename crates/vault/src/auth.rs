//! Login, and the renewal, lookup and revocation of tokens and leases.

use std::time::Duration;

use keymount_common::credential::Credential;
use keymount_common::json::Json;
use vaultrs::api::auth::kubernetes::requests::LoginWithKubernetesRequest;
use vaultrs::api::token::requests::{RenewTokenSelfRequest, RevokeTokenSelfRequest};

use crate::endpoints::{LookupLeaseRequest, RenewLeaseRequest, build_request};
use crate::{VaultClient, VaultEndpoint, VaultError, parse_seconds};

/// The token that a login returned, and its properties.
pub struct LoginResponse {
    /// The Vault token.
    pub token: Credential,
    /// The time until the token expires. It is zero for a token that never expires.
    pub ttl: Duration,
    /// Whether the TTL can be extended.
    pub is_renewable: bool,
    /// Whether this is a batch token, which cannot be renewed or revoked.
    pub is_batch: bool,
    /// Whether the role sets `token_num_uses`.
    pub is_use_limited: bool,
    /// Set only by Kubernetes auth, whose roles cannot distinguish the pods of one ServiceAccount.
    pub service_account_uid: Option<String>,
}

impl LoginResponse {
    /// Reads the `auth` object of a login response. Only the token is required.
    fn parse(auth: &Json) -> Result<Self, VaultError> {
        let token = auth.get("client_token").as_str().unwrap_or_default();
        if token.is_empty() {
            return Err(VaultError::MalformedResponse);
        }
        let metadata = auth.get("metadata");
        let is_kubernetes_auth = !metadata.get("service_account_secret_name").is_null();
        let service_account_uid = if is_kubernetes_auth {
            metadata
                .get("service_account_uid")
                .as_str()
                .map(str::to_owned)
        } else {
            None
        };
        Ok(Self {
            token: token.into(),
            ttl: parse_seconds(auth.get("lease_duration")).unwrap_or_default(),
            is_renewable: auth.get("renewable").is_true(),
            is_batch: auth.get("token_type").as_str() == Some("batch"),
            is_use_limited: auth
                .get("num_uses")
                .as_u64()
                .is_some_and(|use_count| use_count > 0),
            service_account_uid,
        })
    }
}

impl VaultClient {
    /// Logs in as `role` at `auth/{mount}`. Kubernetes and JWT auth accept the same request.
    pub async fn login(
        &self,
        endpoint: &VaultEndpoint,
        mount: &str,
        role: &str,
        jwt: &Credential,
    ) -> Result<LoginResponse, VaultError> {
        let request = build_request(LoginWithKubernetesRequest {
            mount: mount.into(),
            role: role.into(),
            jwt: jwt.expose_secret().into(),
        })?;
        let response = self
            .send_request(endpoint, None, &request)
            .await
            .map_err(|error| error.redact_credential(jwt))?;
        LoginResponse::parse(response.0.get("auth"))
    }

    /// Requests a TTL of `increment` for `token`, and returns the TTL that Vault granted.
    pub async fn renew_token(
        &self,
        endpoint: &VaultEndpoint,
        token: &Credential,
        increment: Duration,
    ) -> Result<Duration, VaultError> {
        let request = build_request(RenewTokenSelfRequest {
            increment: Some(increment.as_secs().to_string()),
        })?;
        let response = self.send_request(endpoint, Some(token), &request).await?;
        parse_lease_duration(response.0.get("auth"))
    }

    /// Requests a TTL of `increment` for a lease, and returns the TTL that Vault granted.
    pub async fn renew_lease(
        &self,
        endpoint: &VaultEndpoint,
        token: &Credential,
        lease_id: &str,
        increment: Duration,
    ) -> Result<Duration, VaultError> {
        let request = build_request(RenewLeaseRequest {
            increment: increment.as_secs(),
            lease_id: lease_id.into(),
        })?;
        let response = self.send_request(endpoint, Some(token), &request).await?;
        parse_lease_duration(&response.0)
    }

    /// Checks that a lease exists. It fails if the lease has expired or was revoked.
    pub async fn lookup_lease(
        &self,
        endpoint: &VaultEndpoint,
        token: &Credential,
        lease_id: &str,
    ) -> Result<(), VaultError> {
        let request = build_request(LookupLeaseRequest {
            lease_id: lease_id.into(),
        })?;
        self.send_request(endpoint, Some(token), &request).await?;
        Ok(())
    }

    /// Revokes `token`, and with it every lease that it obtained.
    pub async fn revoke_token(
        &self,
        endpoint: &VaultEndpoint,
        token: &Credential,
    ) -> Result<(), VaultError> {
        let request = build_request(RevokeTokenSelfRequest {})?;
        self.send_request(endpoint, Some(token), &request).await?;
        Ok(())
    }
}

fn parse_lease_duration(object: &Json) -> Result<Duration, VaultError> {
    parse_seconds(object.get("lease_duration")).ok_or(VaultError::MalformedResponse)
}
