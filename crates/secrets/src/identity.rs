//! The Kubernetes identity with which a secret set logs in to Vault.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures::future::BoxFuture;
use keymount_api::PodRef;
use keymount_common::credential::Credential;
use keymount_common::json::Json;
use keymount_plan::LoginConfig;
use serde::{Deserialize, Serialize};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Requests a ServiceAccount token for an audience, for an identity that kubelet gives no tokens.
pub type TokenRequester =
    Arc<dyn Fn(&str) -> BoxFuture<'static, Result<Credential, BoxError>> + Send + Sync>;

/// A pod or ServiceAccount, with the source of its ServiceAccount tokens.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VaultIdentity {
    /// The UID of the pod or ServiceAccount that owns the secret set.
    #[serde(rename = "holder")]
    owner_uid: String,
    /// The namespace of the ServiceAccount.
    #[serde(rename = "namespace")]
    pub namespace: String,
    /// The name of the ServiceAccount.
    #[serde(rename = "account")]
    pub service_account: String,
    /// ServiceAccount tokens, by the audience that they were requested for.
    #[serde(rename = "jwts")]
    jwts: BTreeMap<String, Credential>,
    #[serde(rename = "account_uid")]
    pub(crate) service_account_uid: Option<String>,
    #[serde(skip)]
    token_requester: Option<TokenRequester>,
}

impl VaultIdentity {
    /// Creates the identity of `pod` from the tokens that kubelet sent, keyed by audience.
    pub fn from_pod(
        pod: &PodRef,
        service_account: String,
        jwts: BTreeMap<String, Credential>,
    ) -> Self {
        let claims = jwts.values().next().map_or_default(decode_claims);
        let uid_claim = claims.get("kubernetes.io").get("serviceaccount").get("uid");
        Self {
            owner_uid: pod.uid.clone(),
            namespace: pod.namespace.clone(),
            service_account,
            jwts,
            service_account_uid: uid_claim.as_str().map(str::to_owned),
            token_requester: None,
        }
    }

    /// Creates the identity of a ServiceAccount that calls `token_requester` for each login.
    pub fn from_service_account(
        namespace: String,
        service_account: String,
        uid: String,
        token_requester: TokenRequester,
    ) -> Self {
        Self {
            owner_uid: uid.clone(),
            namespace,
            service_account,
            jwts: BTreeMap::new(),
            service_account_uid: Some(uid),
            token_requester: Some(token_requester),
        }
    }

    /// Returns the ServiceAccount token for `audience`, or `None` if kubelet sent none.
    pub(crate) async fn get_jwt(&self, audience: &str) -> Result<Option<Credential>, BoxError> {
        if let Some(request_token) = &self.token_requester {
            return request_token(audience).await.map(Some);
        }
        if let Some(jwt) = self.jwts.get(audience) {
            return Ok(Some(jwt.clone()));
        }
        // The token that was requested for `""` has the API server's audiences.
        Ok(self
            .jwts
            .get("")
            .filter(|jwt| has_audience(jwt, audience))
            .cloned())
    }
}

/// Identifies the secret sets that may share one Vault token and its reads.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SessionKey {
    #[serde(rename = "login")]
    pub login: Arc<LoginConfig>,
    #[serde(rename = "namespace")]
    namespace: String,
    #[serde(rename = "account")]
    service_account: String,
    #[serde(rename = "account_uid")]
    service_account_uid: Option<String>,
    /// Set if the role can distinguish pods, as a JWT role can. The session is then private.
    #[serde(rename = "holder")]
    owner_uid: Option<String>,
}

impl SessionKey {
    /// Returns the key that all pods of the ServiceAccount of `identity` share.
    pub(crate) fn new(identity: &VaultIdentity, login: &Arc<LoginConfig>) -> Self {
        Self {
            login: login.clone(),
            namespace: identity.namespace.clone(),
            service_account: identity.service_account.clone(),
            service_account_uid: identity.service_account_uid.clone(),
            owner_uid: None,
        }
    }

    /// Returns the key of the session that only `identity` uses.
    pub(crate) fn to_private(&self, identity: &VaultIdentity) -> Self {
        Self {
            owner_uid: Some(identity.owner_uid.clone()),
            ..self.clone()
        }
    }

    pub(crate) fn is_private(&self) -> bool {
        self.owner_uid.is_some()
    }
}

fn has_audience(jwt: &Credential, audience: &str) -> bool {
    decode_claims(jwt)
        .get("aud")
        .iter_strings()
        .any(|claimed| claimed == audience)
}

/// Decodes the claims without verifying them: `jwt` came from kubelet, and Vault verifies it.
fn decode_claims(jwt: &Credential) -> Json {
    let Some(encoded) = jwt.expose_secret().split('.').nth(1) else {
        return Json::default();
    };
    let Ok(payload) = URL_SAFE_NO_PAD.decode(encoded) else {
        return Json::default();
    };
    Json::parse(&payload).unwrap_or_default()
}
