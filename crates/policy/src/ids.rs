//! Identifiers of Vault auth roles and Kubernetes ServiceAccounts.

use std::fmt;

use keymount_plan::LoginConfig;

/// The prefix of the `sub` claim of a ServiceAccount token.
const SUBJECT_PREFIX: &str = "system:serviceaccount:";

/// Identifies an auth role. It displays as the role's API path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoleId {
    /// The auth mount, without `auth/`.
    pub(crate) mount: String,
    pub(crate) name: String,
}

impl RoleId {
    pub(crate) fn new(mount: &str, name: &str) -> Self {
        Self {
            mount: mount.into(),
            name: name.into(),
        }
    }

    /// Identifies the role of `login`. Vault ignores case in role names, and stores them in
    /// lowercase.
    pub(crate) fn from_login(login: &LoginConfig) -> Self {
        Self {
            mount: login.mount.clone(),
            name: login.role.to_lowercase(),
        }
    }
}

impl fmt::Display for RoleId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "auth/{}/role/{}", self.mount, self.name)
    }
}

/// Identifies a ServiceAccount, and displays as `namespace/name`. In a role binding, both may
/// contain `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ServiceAccountId {
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl ServiceAccountId {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// Parses the `sub` claim of a ServiceAccount token.
    pub(crate) fn from_subject(subject: &str) -> Option<Self> {
        let (namespace, name) = subject.strip_prefix(SUBJECT_PREFIX)?.split_once(':')?;
        Some(Self::new(namespace, name))
    }

    /// Returns the `sub` claim of the ServiceAccount's tokens.
    pub(crate) fn to_subject(&self) -> String {
        format!("{SUBJECT_PREFIX}{}:{}", self.namespace, self.name)
    }

    pub(crate) fn has_wildcard(&self) -> bool {
        self.namespace.contains('*') || self.name.contains('*')
    }
}

impl fmt::Display for ServiceAccountId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}
