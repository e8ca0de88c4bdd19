//! Evaluates Vault ACL policies as Vault does.
//!
//! Only the most specific matching pattern applies to a path. Rules with that same pattern are
//! merged, unless one of them denies. So an exact grant overrides a `deny` on a glob, and hides the
//! glob's other capabilities.

mod capabilities;
mod identity;
mod pattern;
mod policy;
mod syntax;

use std::collections::HashMap;
use std::sync::Arc;

use keymount_vault::VaultRequest;

pub use capabilities::Capabilities;
pub use identity::EntityIdentity;
use identity::{ExpandedPath, PathBounds};
pub use pattern::{PathPattern, is_literal_path};
pub use policy::{AclPolicy, AclRule, PolicyParseError};

/// The combined policies of one token.
#[derive(Default)]
pub struct Acl {
    exact_rules: HashMap<String, Vec<Arc<AclRule>>>,
    /// Ordered from the most to the least specific pattern.
    wildcard_rules: Vec<(PathPattern, Vec<Arc<AclRule>>)>,
    /// The templated rules with a parameter whose value is known only after a login.
    unresolved_rules: Vec<(PathBounds, Arc<AclRule>)>,
}

/// The result of evaluating one path.
#[derive(Clone, Debug, Default)]
pub struct AclDecision<'a> {
    /// The capabilities that `rules` grant.
    pub capabilities: Capabilities,
    /// The rules of the most specific matching pattern. It is empty if no pattern matches.
    pub rules: &'a [Arc<AclRule>],
    /// The templated rules that may apply instead, depending on the entity or its groups.
    pub unresolved_rules: Vec<&'a AclRule>,
}

impl<'a> AclDecision<'a> {
    /// Iterates over the rules that apply or may apply.
    pub(crate) fn iter_candidate_rules(&self) -> impl Iterator<Item = &'a AclRule> {
        self.rules
            .iter()
            .map(Arc::as_ref)
            .chain(self.unresolved_rules.iter().copied())
    }

    pub(crate) fn allows(&self, required: Capabilities) -> bool {
        self.capabilities.contains(required)
    }
}

/// Returns the path that Vault checks for a rewritten `request`. For a list, it ends in a slash.
pub(crate) fn to_acl_path(request: &VaultRequest) -> String {
    if request.is_list() {
        format!("{}/", request.path)
    } else {
        request.path.clone()
    }
}

impl Acl {
    /// Combines `policies`, and expands their templated paths with `identity`.
    pub fn new<'a>(
        policies: impl IntoIterator<Item = &'a AclPolicy>,
        identity: &EntityIdentity,
    ) -> Self {
        let mut acl = Self::default();
        let mut wildcard_rules = HashMap::<_, Vec<_>>::new();
        for rule in policies.into_iter().flat_map(|policy| &policy.rules) {
            match identity.expand_path(&rule.path) {
                ExpandedPath::Resolved(path) => {
                    let pattern = PathPattern::new(&path);
                    let rules = if pattern.is_exact() {
                        acl.exact_rules.entry(pattern.into()).or_default()
                    } else {
                        wildcard_rules.entry(pattern).or_default()
                    };
                    rules.push(rule.clone());
                }
                ExpandedPath::Unresolved(bounds) => {
                    acl.unresolved_rules.push((bounds, rule.clone()))
                }
                ExpandedPath::Inapplicable => {}
            }
        }
        acl.wildcard_rules = wildcard_rules.into_iter().collect();
        acl.wildcard_rules.sort_by(|(left, _), (right, _)| {
            right.compute_priority().cmp(&left.compute_priority())
        });
        acl
    }

    /// Evaluates `path` as `sys/capabilities` does. A path with a trailing slash is evaluated as a
    /// list.
    pub fn evaluate_path(&self, path: &str) -> AclDecision<'_> {
        let path = path.trim_start_matches('/');
        let trimmed_path = path.trim_suffix('/');
        let rules = self
            .exact_rules
            .get(path)
            .or_else(|| self.exact_rules.get(trimmed_path))
            .or_else(|| self.find_wildcard_rules(trimmed_path))
            .or_else(|| self.find_wildcard_rules(path))
            .map_or_default(Vec::as_slice);
        let unresolved_rules = self
            .unresolved_rules
            .iter()
            .filter(|(bounds, _)| bounds.may_match(path))
            .map(|(_, rule)| rule.as_ref())
            .collect();
        AclDecision {
            capabilities: rules.iter().map(|rule| rule.capabilities).collect(),
            rules,
            unresolved_rules,
        }
    }

    /// Returns a `deny` rule that an exact rule for `path` would override, for any entity.
    pub fn find_deny_rule(&self, path: &str) -> Option<&AclRule> {
        let decision = self.evaluate_path(path);
        if let Some(rule) = decision.iter_candidate_rules().find(|rule| rule.is_deny()) {
            return Some(rule);
        }
        if !path.ends_with('/') || decision.allows(Capabilities::LIST) {
            return None;
        }
        // Vault matches a list without its slash first. A pattern that matches there and does not
        // grant `list` hides a `deny` on the paths below.
        self.find_wildcard_rules(path)?
            .iter()
            .map(Arc::as_ref)
            .find(|rule| rule.is_deny())
    }

    fn find_wildcard_rules(&self, path: &str) -> Option<&Vec<Arc<AclRule>>> {
        let (_, rules) = self
            .wildcard_rules
            .iter()
            .find(|(pattern, _)| pattern.matches(path))?;
        Some(rules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the capabilities on `path`, followed by `?` if an unresolved rule may apply.
    fn describe_decision(policy_text: &str, path: &str) -> String {
        let identity = EntityIdentity::for_service_account("auth_k", "shop", "web", false);
        let acl = Acl::new([&AclPolicy::parse("p", policy_text).unwrap()], &identity);
        let decision = acl.evaluate_path(path);
        let suffix = if decision.unresolved_rules.is_empty() {
            ""
        } else {
            "?"
        };
        format!("{}{suffix}", decision.capabilities)
    }

    /// Expands space-separated `PATH=CAPABILITY` pairs to HCL.
    fn build_policy_text(rules: &str) -> String {
        let format_rule = |rule: &str| {
            let (path, capability) = rule.split_once('=').unwrap();
            format!(r#"path "{path}" {{ capabilities = ["{capability}"] }}"#)
        };
        rules.split(' ').map(format_rule).collect()
    }

    #[test]
    fn only_most_specific_pattern_applies() {
        let namespace_rule =
            "a/{{identity.entity.aliases.auth_k.metadata.service_account_namespace}}/*=read";
        for (rules, path, expected) in [
            ("a/*=deny a/b=read", "a/b", "read"),
            ("a/*=update a/b=read", "a/b", "read"),
            ("a/b=update /a/b=read", "a/b", "read, update"),
            ("a/b=read a/b=deny a/b=list", "a/b", "deny"),
            ("a/*=read a/+=list", "a/b", "list"),
            ("a/b*=read a/+=list", "a/b", "read"),
            ("a/+/+=read a/+/c=list", "a/b/c", "list"),
            ("a/*/c=read", "a/b/c", ""),
            ("a/b=list", "a/b/", "list"),
            ("a/b/=list", "a/b", ""),
            (namespace_rule, "a/shop/x", "read"),
            (namespace_rule, "a/bank/x", ""),
            ("a/{{identity.entity.name}}/x=read", "a/b/x", "?"),
        ] {
            assert_eq!(
                describe_decision(&build_policy_text(rules), path),
                expected,
                "{rules}"
            );
        }
    }

    #[test]
    fn parse_accepts_every_syntax_that_vault_accepts() {
        for text in [
            "# a\r\npath \"a\" {\r\n // b\r\n capabilities = [\"read\", /* c */ \"list\",],\r\n}",
            r#"path "a" { "capabilities" = ["read", "list"] allowed_parameters = { "x" = [1, true] } }"#,
            "path \"a\" {\n comment = <<-END\n }\n END\n policy = \"read\"\n}",
            r#"path = { a = { policy = "read" } }"#,
            r#"{"path": {"a": {"capabilities": ["read"]}}, "path": {"\u0061": {"capabilities": ["list"]}}}"#,
            r#"{"path": [{"a": [{"capabilities": ["read", "list"]}]}]}"#,
        ] {
            assert_eq!(describe_decision(text, "a"), "read, list", "{text}");
        }
    }

    #[test]
    fn parse_rejects_invalid_and_deeply_nested_policies() {
        for text in [
            "path \"a\" {",
            "path \"a\" { capabilities = [\"fly\"] }",
            &"a = [".repeat(9999),
            &"a ".repeat(99999),
        ] {
            assert!(AclPolicy::parse("p", text).is_err());
        }
    }
}
