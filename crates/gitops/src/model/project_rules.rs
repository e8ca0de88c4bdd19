//! The matching rules of one AppProject, with Argo CD's semantics.

use keymount_api::application::ApplicationDestination;
use keymount_api::application_status::ResourceKey;
use keymount_api::project::{KindPattern, ProjectSpec};
use wildmatch::WildMatch;

use crate::cluster::Cluster;

/// What one entry of `destinations` says about a cluster and namespace.
#[derive(Clone, Copy, PartialEq)]
enum RuleEffect {
    Allow,
    Deny,
    NoMatch,
}

/// The result of matching a pattern that may start with `!`.
struct PatternMatch {
    is_negated: bool,
    /// Whether the pattern matches, ignoring its `!`.
    is_match: bool,
}

/// Returns whether `project` allows every repository, destination and kind.
pub(super) fn is_unrestricted(project: &ProjectSpec) -> bool {
    let allows_all_kinds = |patterns: &[KindPattern]| {
        patterns.iter().any(|pattern| {
            pattern.group == "*" && pattern.kind == "*" && matches!(&*pattern.name, "" | "*")
        })
    };
    let allows_all_destinations = |rule: &ApplicationDestination| {
        rule.namespace == "*"
            && (rule.server == "*" || (rule.server.is_empty() && rule.name == "*"))
    };
    project.source_repos.iter().any(|pattern| pattern == "*")
        && !project
            .source_repos
            .iter()
            .any(|pattern| pattern.starts_with('!'))
        && project.destinations.iter().any(allows_all_destinations)
        && !project.destinations.iter().any(is_negated_rule)
        && allows_all_kinds(&project.cluster_resource_whitelist)
        && (project.namespace_resource_whitelist.is_empty()
            || allows_all_kinds(&project.namespace_resource_whitelist))
        && project.cluster_resource_blacklist.is_empty()
        && project.namespace_resource_blacklist.is_empty()
}

/// Returns whether `project` allows Applications in `namespace`.
pub(super) fn allows_source_namespace(project: &ProjectSpec, namespace: &str) -> bool {
    is_allowed_by_patterns(&project.source_namespaces, |pattern| {
        matches_glob(pattern, namespace)
    })
}

/// Returns whether `project` allows the repository `url`.
pub(super) fn allows_repository(project: &ProjectSpec, url: &str) -> bool {
    if project.source_repos == ["*"] {
        return true;
    }
    // A server would resolve these, which could leave the allowed prefix.
    if url.contains(['%', '\\']) || url.split('/').any(|segment| matches!(segment, "." | "..")) {
        return false;
    }
    let url = normalize_repository_url(url);
    is_allowed_by_patterns(&project.source_repos, |pattern| {
        pattern == "*" || matches_glob(&normalize_repository_url(pattern), &url)
    })
}

/// Returns whether `project` allows `namespace` of `cluster`. If `namespace` is empty, only the cluster
/// is checked.
pub(super) fn allows_destination(
    project: &ProjectSpec,
    cluster: &Cluster,
    namespace: &str,
) -> bool {
    let are_all_rules_negated = project.destinations.iter().all(is_negated_rule);
    let mut is_allowed = false;
    for rule in &project.destinations {
        match evaluate_destination_rule(rule, cluster, namespace) {
            RuleEffect::Deny => return false,
            // Beside a plain rule, a negated rule can only deny.
            RuleEffect::Allow if are_all_rules_negated || !is_negated_rule(rule) => {
                is_allowed = true
            }
            RuleEffect::Allow | RuleEffect::NoMatch => {}
        }
    }
    is_allowed
}

/// Returns whether the resource lists of `project` allow the resource `key`.
pub(super) fn allows_resource(project: &ProjectSpec, key: &ResourceKey) -> bool {
    let is_listed = |patterns: &[KindPattern]| {
        patterns.iter().any(|pattern| {
            matches_glob(&pattern.group, &key.group)
                && matches_glob(&pattern.kind, &key.kind)
                && (pattern.name.is_empty() || matches_glob(&pattern.name, &key.name))
        })
    };
    if key.namespace.is_empty() {
        return is_listed(&project.cluster_resource_whitelist)
            && !is_listed(&project.cluster_resource_blacklist);
    }
    (project.namespace_resource_whitelist.is_empty()
        || is_listed(&project.namespace_resource_whitelist))
        && !is_listed(&project.namespace_resource_blacklist)
}

fn evaluate_destination_rule(
    rule: &ApplicationDestination,
    cluster: &Cluster,
    namespace: &str,
) -> RuleEffect {
    let cluster_match = match rule.server.trim_end_matches('/') {
        "" => PatternMatch::new(&rule.name, &cluster.name),
        server => PatternMatch::new(server, &cluster.server),
    };
    let namespace_match = PatternMatch::new(&rule.namespace, namespace);

    if cluster_match.is_excluded() {
        let covers_namespace =
            rule.namespace == "*" || (!namespace_match.is_negated && namespace_match.is_match);
        return if covers_namespace {
            RuleEffect::Deny
        } else {
            RuleEffect::NoMatch
        };
    }
    if !cluster_match.is_included() {
        RuleEffect::NoMatch
    } else if namespace.is_empty() || namespace_match.is_included() {
        RuleEffect::Allow
    } else if namespace_match.is_excluded() {
        RuleEffect::Deny
    } else {
        RuleEffect::NoMatch
    }
}

impl PatternMatch {
    fn new(pattern: &str, value: &str) -> Self {
        match pattern.strip_prefix('!') {
            Some(negated) => Self {
                is_negated: true,
                is_match: matches_glob(negated, value),
            },
            None => Self {
                is_negated: false,
                is_match: matches_glob(pattern, value),
            },
        }
    }

    /// Returns whether a plain pattern matches, or a negated one does not.
    fn is_included(&self) -> bool {
        self.is_match != self.is_negated
    }

    /// Returns whether a negated pattern matches.
    fn is_excluded(&self) -> bool {
        self.is_negated && self.is_match
    }
}

fn is_negated_rule(rule: &ApplicationDestination) -> bool {
    [&rule.server, &rule.name, &rule.namespace]
        .iter()
        .any(|pattern| pattern.starts_with('!'))
}

/// Returns whether some plain pattern matches and no negated one does. `!x` allows everything but `x`
/// only in a list that has no plain pattern.
fn is_allowed_by_patterns(patterns: &[String], matches: impl Fn(&str) -> bool) -> bool {
    let (negated, plain): (Vec<_>, Vec<_>) = patterns
        .iter()
        .partition(|pattern| pattern.starts_with('!'));
    !patterns.is_empty()
        && !negated.iter().any(|pattern| matches(&pattern[1..]))
        && (plain.is_empty() || plain.iter().any(|pattern| matches(pattern)))
}

fn normalize_repository_url(url: &str) -> String {
    url.to_lowercase()
        .trim_end_matches('/')
        .trim_end_matches(".git")
        .to_owned()
}

fn matches_glob(pattern: &str, text: &str) -> bool {
    WildMatch::new(pattern).matches(text)
}
