//! Reads auth roles and ACL policies from Vault, with the user's own token.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use keymount_common::json::Json;
use keymount_vault::{AuthMount, CliClient, CliClientError};
use serde_json::{Map, Value};
use wildmatch::WildMatch;

use crate::acl::{Acl, AclPolicy, EntityIdentity, PolicyParseError};
use crate::ids::{RoleId, ServiceAccountId};

/// Why roles or policies cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// A request failed.
    #[error(transparent)]
    Vault(#[from] CliClientError),
    /// A policy cannot be parsed.
    #[error(transparent)]
    Policy(#[from] PolicyParseError),
}

/// A role of Kubernetes or JWT auth.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AuthRole {
    /// The auth mount, without `auth/`.
    pub(crate) mount: String,
    pub(crate) name: String,
    /// Each of these names may log in from each of `namespaces`. Both lists may contain `*`.
    pub(crate) service_accounts: Vec<String>,
    pub(crate) namespaces: Vec<String>,
    /// The ServiceAccounts that a JWT role lists in its bound claim `sub`.
    pub(crate) subjects: Vec<ServiceAccountId>,
    /// Whether a login also depends on namespace labels or JWT claims, which are not known here.
    pub(crate) has_selector: bool,
    pub(crate) is_jwt: bool,
    /// The accepted audiences. An empty list accepts any audience.
    pub(crate) audiences: Vec<String>,
    /// The policies that the role lists. [`Self::iter_token_policies`] adds `default`.
    pub(crate) policies: Vec<String>,
    pub(crate) has_default_policy: bool,
    pub(crate) is_batch: bool,
    pub(crate) is_use_limited: bool,
    /// Whether `alias_name_source` is `serviceaccount_name`.
    pub(crate) uses_name_as_alias: bool,
    /// The value of `token_bound_cidrs`.
    pub(crate) bound_cidrs: Vec<String>,
    /// The claim fields of a JWT role, which a write would otherwise replace.
    pub(crate) claim_settings: Map<String, Value>,
}

impl AuthRole {
    fn from_response_data(mount: &str, name: &str, data: &Json) -> Self {
        let mut role = Self {
            mount: mount.into(),
            name: name.into(),
            is_jwt: get_non_empty_string(data, "role_type").is_some(),
            audiences: match get_non_empty_string(data, "audience") {
                Some(audience) => vec![audience.into()],
                None => get_strings(data, "bound_audiences"),
            },
            policies: get_strings(data, "token_policies"),
            has_default_policy: !data.get("token_no_default_policy").is_true(),
            is_batch: data.get("token_type").as_str() == Some("batch"),
            is_use_limited: data
                .get("token_num_uses")
                .as_u64()
                .is_some_and(|use_count| use_count > 0),
            uses_name_as_alias: data.get("alias_name_source").as_str()
                == Some("serviceaccount_name"),
            bound_cidrs: get_strings(data, "token_bound_cidrs"),
            claim_settings: collect_claim_settings(data),
            ..Self::default()
        };
        role.read_bindings(data);
        role
    }

    /// Sets the fields that determine who may log in.
    fn read_bindings(&mut self, data: &Json) {
        let claims = data.get("bound_claims");
        let subject_claim = claims.get("sub");
        let subjects = subject_claim.iter_strings().chain(subject_claim.as_str());
        self.subjects = subjects
            .filter_map(ServiceAccountId::from_subject)
            .collect();

        let claim_count = claims.as_object().map_or(0, BTreeMap::len);
        let has_other_claims = if self.subjects.is_empty() {
            claim_count > 0
        } else {
            claim_count > 1
        };
        self.has_selector = has_other_claims
            || get_non_empty_string(data, "bound_service_account_namespace_selector").is_some();

        let bound_subject = get_non_empty_string(data, "bound_subject");
        match bound_subject.and_then(ServiceAccountId::from_subject) {
            Some(service_account) => {
                self.namespaces = vec![service_account.namespace];
                self.service_accounts = vec![service_account.name];
            }
            None if !self.subjects.is_empty() => {}
            None if self.is_jwt && has_other_claims => self.service_accounts = vec!["*".into()],
            None if self.is_jwt && bound_subject.is_none() => {
                self.namespaces = vec!["*".into()];
                self.service_accounts = vec!["*".into()];
            }
            None => {
                self.namespaces = get_strings(data, "bound_service_account_namespaces");
                self.service_accounts = get_strings(data, "bound_service_account_names");
            }
        }
    }

    pub(crate) fn to_id(&self) -> RoleId {
        RoleId::new(&self.mount, &self.name)
    }

    /// Returns whether the ServiceAccount may log in, or `None` if that depends on the role's
    /// selector.
    pub(crate) fn is_bound_to(&self, namespace: &str, name: &str) -> Option<bool> {
        let is_subject = self.subjects.iter().any(|subject| {
            matches_glob(&subject.namespace, namespace) && matches_glob(&subject.name, name)
        });
        if is_subject {
            return if self.has_selector { None } else { Some(true) };
        }
        let is_name_bound = self
            .service_accounts
            .iter()
            .any(|pattern| matches_glob(pattern, name));
        let is_namespace_bound = self
            .namespaces
            .iter()
            .any(|pattern| matches_glob(pattern, namespace));
        if is_name_bound && !is_namespace_bound && self.has_selector {
            return None;
        }
        Some(is_name_bound && is_namespace_bound)
    }

    /// Returns every ServiceAccount that the role names. The names may contain `*`.
    pub(crate) fn list_bindings(&self) -> BTreeSet<ServiceAccountId> {
        let mut bindings: BTreeSet<_> = self.subjects.iter().cloned().collect();
        for namespace in &self.namespaces {
            bindings.extend(
                self.service_accounts
                    .iter()
                    .map(|name| ServiceAccountId::new(namespace, name)),
            );
        }
        bindings
    }

    /// Returns whether the role accepts a token for any of `token_audiences`.
    pub(crate) fn accepts_audiences(&self, token_audiences: &[String]) -> bool {
        has_accepted_audience(&self.audiences, token_audiences)
    }

    /// Iterates over the policy names of the role's tokens, excluding those of the entity and its
    /// groups.
    pub(crate) fn iter_token_policies(&self) -> impl Iterator<Item = &str> {
        let adds_default =
            self.has_default_policy && !self.policies.iter().any(|name| name == "default");
        self.policies
            .iter()
            .map(String::as_str)
            .chain(adds_default.then_some("default"))
    }

    /// Returns the entity of a ServiceAccount that logs in. `auth_mounts` may lack the role's
    /// mount.
    pub(crate) fn build_identity(
        &self,
        auth_mounts: &BTreeMap<String, AuthMount>,
        namespace: &str,
        name: &str,
    ) -> EntityIdentity {
        match auth_mounts.get(&self.mount) {
            None => EntityIdentity::default(),
            Some(mount) if self.is_jwt => EntityIdentity::from_accessor(&mount.accessor),
            Some(mount) => EntityIdentity::for_service_account(
                &mount.accessor,
                namespace,
                name,
                self.uses_name_as_alias,
            ),
        }
    }
}

/// Returns whether `accepted` is empty or contains one of `token_audiences`.
/// An empty token audience represents the API server's own audience.
pub(crate) fn has_accepted_audience(accepted: &[String], token_audiences: &[String]) -> bool {
    let has_api_server_token = token_audiences.iter().any(String::is_empty);
    accepted.is_empty()
        || accepted.iter().any(|audience| {
            token_audiences.contains(audience)
                || (has_api_server_token && is_api_server_audience(audience))
        })
}

fn is_api_server_audience(audience: &str) -> bool {
    audience.contains("://") || audience.starts_with("kubernetes.")
}

fn matches_glob(pattern: &str, name: &str) -> bool {
    pattern == name || (pattern.contains('*') && WildMatch::new(pattern).matches(name))
}

fn get_non_empty_string<'a>(data: &'a Json, field: &str) -> Option<&'a str> {
    data.get(field).as_str().filter(|value| !value.is_empty())
}

fn get_strings(data: &Json, field: &str) -> Vec<String> {
    data.get(field).iter_strings().map(str::to_owned).collect()
}

fn collect_claim_settings(data: &Json) -> Map<String, Value> {
    let mut settings = Map::new();
    for field in ["bound_claims", "bound_claims_type", "user_claim"] {
        let value = data.get(field);
        if !value.is_null()
            && let Ok(value) = serde_json::from_str(&value.encode())
        {
            settings.insert(field.into(), value);
        }
    }
    settings
}

pub(crate) async fn read_role(
    vault: &CliClient,
    mount: &str,
    name: &str,
) -> Result<AuthRole, CliClientError> {
    let response = vault.read_role(mount, name).await?;
    Ok(AuthRole::from_response_data(mount, name, response.data()))
}

/// Reads and parses a policy. It returns `None` if the policy does not exist.
pub(crate) async fn read_policy(
    vault: &CliClient,
    name: &str,
) -> Result<Option<AclPolicy>, ReadError> {
    match vault.read_acl_policy(name).await? {
        Some(text) => Ok(Some(AclPolicy::parse(name, &text)?)),
        None => Ok(None),
    }
}

/// Reads the ACL of a ServiceAccount that logs in as `role`. A missing policy grants nothing.
pub(crate) async fn read_acl(
    vault: &CliClient,
    role: &AuthRole,
    namespace: &str,
    name: &str,
) -> Result<Acl, ReadError> {
    let policies = try_join_all(
        role.iter_token_policies()
            .map(|policy_name| read_policy(vault, policy_name)),
    )
    .await?;
    let policies: Vec<_> = policies.into_iter().flatten().collect();
    let has_alias_template = policies
        .iter()
        .flat_map(|policy| &policy.rules)
        .any(|rule| rule.path.contains(".aliases."));
    // If the user may not list auth mounts, the templated rules remain unresolved.
    let auth_mounts = if has_alias_template {
        vault.list_auth_mounts().await.unwrap_or_default()
    } else {
        BTreeMap::new()
    };
    Ok(Acl::new(
        &policies,
        &role.build_identity(&auth_mounts, namespace, name),
    ))
}
