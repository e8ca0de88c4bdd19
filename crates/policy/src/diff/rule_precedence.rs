//! Prevents a generated exact grant from overriding a rule of the role's other policies.

use crate::acl::{Acl, AclRule, Capabilities};

/// The effect of adding an exact rule, ordered from the least to the most serious.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum GrantEffect<'a> {
    /// The exact rule only adds capabilities.
    Additive,
    /// This wildcard rule grants the required capabilities and more, which the exact rule would
    /// hide.
    CoveredBy(&'a AclRule),
    /// This wildcard rule grants other capabilities, which the exact rule would hide.
    Hides(&'a AclRule),
    /// This rule denies the path, and the exact rule would override it.
    DeniedBy(&'a AclRule),
}

/// Evaluates adding an exact rule with `required` on `path` to `other_policies`.
pub(super) fn evaluate_grant<'a>(
    other_policies: &'a Acl,
    path: &str,
    required: Capabilities,
) -> GrantEffect<'a> {
    if let Some(rule) = other_policies.find_deny_rule(path) {
        return GrantEffect::DeniedBy(rule);
    }
    match find_hidden_rule(other_policies, path, required) {
        None => GrantEffect::Additive,
        Some(rule) if other_policies.evaluate_path(path).allows(required) => {
            GrantEffect::CoveredBy(rule)
        }
        Some(rule) => GrantEffect::Hides(rule),
    }
}

/// Returns a wildcard rule whose conditions or further capabilities the exact rule would hide.
fn find_hidden_rule<'a>(
    other_policies: &'a Acl,
    path: &str,
    required: Capabilities,
) -> Option<&'a AclRule> {
    let decision = other_policies.evaluate_path(path);
    // Vault evaluates a path with a trailing slash only for a list, so other capabilities are
    // irrelevant there.
    let is_list_path = path.ends_with('/');
    for rule in decision.iter_candidate_rules() {
        let grants_more = !is_list_path && !required.contains(rule.capabilities);
        if (rule.has_conditions || grants_more) && rule.is_wildcard() {
            return Some(rule);
        }
    }

    // An exact rule without the slash also applies to the list below it.
    let has_exact_rule = decision.rules.iter().any(|rule| !rule.is_wildcard());
    if has_exact_rule || required.contains(Capabilities::LIST) {
        return None;
    }
    let list_rules = other_policies
        .evaluate_path(&format!("{}/", path.trim_end_matches('/')))
        .rules;
    list_rules
        .iter()
        .map(AsRef::as_ref)
        .find(|rule: &&AclRule| {
            rule.capabilities.contains(Capabilities::LIST) && rule.is_wildcard()
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::acl::{AclPolicy, EntityIdentity};

    fn build_acl(policy_text: &str) -> Acl {
        Acl::new(
            [&AclPolicy::parse("manual", policy_text).unwrap()],
            &EntityIdentity::default(),
        )
    }

    #[test]
    fn deny_rule_is_detected_behind_another_matching_rule() {
        for (allowed, denied, path) in [
            (
                "kv/{{identity.entity.metadata.a}}/*",
                "kv/{{identity.entity.metadata.b}}/*",
                "kv/bank/x",
            ),
            ("kv/*", "kv/bank/*", "kv/bank/"),
        ] {
            let acl = build_acl(&format!(
                r#"path "{allowed}" {{ capabilities = ["read"] }} path "{denied}" {{ capabilities = ["deny"] }}"#
            ));
            let effect = evaluate_grant(&acl, path, Capabilities::LIST);
            assert!(
                matches!(effect, GrantEffect::DeniedBy(rule) if rule.path == denied),
                "{path}"
            );
        }
    }

    #[test]
    fn grant_is_additive_only_if_it_overrides_no_other_rule() {
        for (path, body, expected) in [
            ("kv/*", r#"capabilities = ["read"]"#, "additive"),
            ("kv/a", r#"capabilities = ["update"]"#, "additive"),
            ("kv/*", r#"capabilities = ["read", "update"]"#, "covered"),
            (
                "kv/+",
                r#"capabilities = ["read"] min_wrapping_ttl = 5"#,
                "covered",
            ),
            ("kv/*", r#"capabilities = ["update"]"#, "hides"),
            ("kv/a/*", r#"capabilities = ["list"]"#, "hides"),
            ("kv/*", r#"capabilities = ["deny"]"#, "denied"),
            (
                "kv/{{identity.entity.name}}*",
                r#"capabilities = ["deny"]"#,
                "denied",
            ),
        ] {
            let acl = build_acl(&format!("path {path:?} {{ {body} }}"));
            let effect = match evaluate_grant(&acl, "kv/a", Capabilities::READ) {
                GrantEffect::Additive => "additive",
                GrantEffect::CoveredBy(_) => "covered",
                GrantEffect::Hides(_) => "hides",
                GrantEffect::DeniedBy(_) => "denied",
            };
            assert_eq!(effect, expected, "{path} {body}");
        }
    }
}
