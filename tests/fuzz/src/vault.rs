//! Properties of ACL policies and templates.

use std::sync::Arc;

use keymount_common::json::Json;
use keymount_policy::acl::{Acl, AclPolicy, EntityIdentity, PathPattern, is_literal_path};
use keymount_template::{RenderOutcome, Template, TemplateOptions, VaultResponses};
use serde_json::json;

use crate::{CANARY, plans};

/// A naive reference implementation of the pattern matching in Vault's documentation.
fn matches_naively(pattern: &str, path: &str) -> bool {
    match (pattern.split_once('/'), path.split_once('/')) {
        (Some((pattern_segment, pattern_rest)), Some((path_segment, rest))) => {
            (pattern_segment == "+" || pattern_segment == path_segment)
                && matches_naively(pattern_rest, rest)
        }
        (Some(_), None) => false,
        (None, _) => match pattern.strip_suffix('*') {
            Some(start) => path.starts_with(start),
            None => pattern == path || pattern == "+" && !path.contains('/'),
        },
    }
}

/// The first line is a path. The decision on it is independent of the rules' order and syntax.
pub(crate) fn check_policies(input: &str) {
    let (path, text) = input.split_once('\n').unwrap_or(("", input));
    let Ok(policy) = AclPolicy::parse("p", text) else {
        return;
    };
    let as_json = policy
        .rules
        .iter()
        .rev()
        .map(|rule| json!({&rule.path: {"capabilities": rule.capabilities}}));
    let reordered =
        AclPolicy::parse("p", &json!({"path": Vec::from_iter(as_json)}).to_string()).unwrap();
    let identity = EntityIdentity::for_service_account("auth_k", "shop", "web", true);
    let decide = |policy| {
        let acl = Acl::new([policy], &identity);
        (
            acl.evaluate_path(path).capabilities,
            acl.evaluate_path(path).unresolved_rules.len(),
            acl.find_deny_rule(path).is_some(),
        )
    };
    assert_eq!(decide(&policy), decide(&reordered));

    // Vault rejects a policy with `+*`.
    for rule in policy.rules.iter().filter(|rule| !rule.path.contains("+*")) {
        let (matches, bare) = (
            PathPattern::new(&rule.path).matches(path),
            rule.path.strip_prefix('/').unwrap_or(&rule.path),
        );
        assert_eq!(matches, matches_naively(bare, path), "{rule}");
        assert!(
            !is_literal_path(&rule.path) || matches == (bare == path),
            "{rule}"
        );
    }
}

/// A render ends within its limits, and no error shows a value.
pub(crate) fn check_templates(source: &str) {
    let Ok(template) = Template::parse(source, TemplateOptions::default()) else {
        return;
    };
    let (env, mut responses) = (
        plans::build_pod_info().build_template_environment(),
        VaultResponses::new(),
    );
    template.analyze_calls(&env, &["POD_NAME"]);
    let data = json!({"password": *CANARY, "username": *CANARY, "port": 5432, "keys": [*CANARY, 1.5, null, true]});
    let response = json!({"data": {"data": data, "password": *CANARY, "keys": [*CANARY], "metadata": {"version": 1}}});
    let response = Arc::new(Json::parse(response.to_string().as_bytes()).unwrap());
    while responses.len() < 5 {
        match template.render(&env, &responses) {
            Ok(RenderOutcome::NeedsResponse(call)) => {
                assert!(responses.insert(call, response.clone()).is_none())
            }
            Ok(RenderOutcome::Done(rendered)) => return assert!(rendered.content.len() <= 1 << 20),
            Err(error) => return assert!(!error.to_string().contains(&CANARY[..10]), "{error}"),
        }
    }
}
