//! ACL policies and their rules.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::capabilities::Capabilities;
use super::pattern::PathPattern;
use super::syntax::{self, SyntaxError, SyntaxNode};

/// The path prefixes of the rules in Vault's unmodified `default` policy.
const DEFAULT_POLICY_PREFIXES: [&str; 15] = [
    "auth/token/lookup-self",
    "auth/token/renew-self",
    "auth/token/revoke-self",
    "cubbyhole/",
    "identity/entity/id/{{",
    "identity/entity/name/{{",
    "identity/oidc/provider/+/authorize",
    "sys/capabilities-self",
    "sys/control-group/request",
    "sys/internal/ui/",
    "sys/leases/lookup",
    "sys/leases/renew",
    "sys/renew",
    "sys/tools/hash",
    "sys/wrapping/",
];

/// A parsed ACL policy.
#[derive(Clone, Debug, Default)]
pub struct AclPolicy {
    /// The name of the policy in Vault.
    pub name: String,
    /// The HCL or JSON source.
    pub text: String,
    /// The `path` blocks, in source order.
    pub rules: Vec<Arc<AclRule>>,
}

/// One `path` block of a policy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct AclRule {
    /// The name of the policy that contains the rule.
    pub policy: String,
    /// The path pattern, with its templates unexpanded.
    pub path: String,
    /// The capabilities that the rule grants, or `deny`.
    pub capabilities: Capabilities,
    /// Whether the rule also restricts parameters, or requires wrapping, MFA or approval.
    #[serde(skip)]
    pub has_conditions: bool,
}

/// A policy that cannot be parsed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("policy {policy}: {reason}")]
pub struct PolicyParseError {
    policy: String,
    reason: ParseErrorReason,
}

#[derive(Clone, Debug, thiserror::Error)]
enum ParseErrorReason {
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    #[error("path {path:?} has the unknown capability {capability:?}")]
    UnknownCapability { path: String, capability: String },
}

impl AclPolicy {
    /// Parses `text`, which is HCL or JSON.
    pub fn parse(name: &str, text: &str) -> Result<Self, PolicyParseError> {
        match parse_rules(name, text) {
            Ok(rules) => Ok(Self {
                name: name.into(),
                text: text.into(),
                rules,
            }),
            Err(reason) => Err(PolicyParseError {
                policy: name.into(),
                reason,
            }),
        }
    }
}

fn parse_rules(policy_name: &str, text: &str) -> Result<Vec<Arc<AclRule>>, ParseErrorReason> {
    let document = syntax::parse_document(text)?;
    let mut rules = Vec::new();
    for (_, blocks) in document.iter_fields().filter(|(key, _)| *key == "path") {
        for (path, body) in blocks.iter_fields() {
            rules.push(Arc::new(AclRule::from_block(policy_name, path, body)?));
        }
    }
    Ok(rules)
}

/// Expands the `policy = "..."` shorthand of Vault 0.4, which Vault still accepts.
fn expand_legacy_policy(values: &[&str]) -> Vec<&'static str> {
    match values {
        ["read"] => vec!["read", "list"],
        ["write"] => vec!["create", "read", "update", "delete", "list"],
        ["sudo"] => vec!["create", "read", "update", "delete", "list", "sudo"],
        ["deny"] => vec!["deny"],
        _ => Vec::new(),
    }
}

impl AclRule {
    fn from_block(
        policy_name: &str,
        path: &str,
        body: &SyntaxNode,
    ) -> Result<Self, ParseErrorReason> {
        let mut rule = Self {
            policy: policy_name.into(),
            path: path.into(),
            capabilities: Capabilities::NONE,
            has_conditions: false,
        };
        for (key, value) in body.iter_fields() {
            match key.to_ascii_lowercase().as_str() {
                "capabilities" => rule.add_capabilities(&value.collect_scalars())?,
                "policy" => {
                    rule.add_capabilities(&expand_legacy_policy(&value.collect_scalars()))?
                }
                "comment" | "subscribe_event_types" => {}
                _ => rule.has_conditions = true,
            }
        }
        Ok(rule)
    }

    fn add_capabilities(&mut self, names: &[&str]) -> Result<(), ParseErrorReason> {
        for &name in names {
            let Some(capability) = Capabilities::from_name(name) else {
                return Err(ParseErrorReason::UnknownCapability {
                    path: self.path.clone(),
                    capability: name.into(),
                });
            };
            self.capabilities = self.capabilities.merge(capability);
        }
        Ok(())
    }

    /// Returns whether this is one of the rules that Vault's `default` policy has initially.
    pub(crate) fn is_built_in(&self) -> bool {
        self.policy == "default"
            && DEFAULT_POLICY_PREFIXES
                .iter()
                .any(|prefix| self.path.starts_with(prefix))
    }

    pub(crate) fn is_deny(&self) -> bool {
        self.capabilities == Capabilities::DENY
    }

    pub(crate) fn is_wildcard(&self) -> bool {
        !PathPattern::new(&self.path).is_exact()
    }

    /// Returns whether the rule grants at least one capability.
    pub(crate) fn grants_access(&self) -> bool {
        !self.capabilities.is_empty() && !self.is_deny()
    }
}

impl fmt::Display for AclRule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "path {:?} [{}] of policy {}",
            self.path, self.capabilities, self.policy
        )
    }
}
