//! The rules of `ignoreDifferences`, which select fields that keep their live values.

use std::sync::LazyLock;

use keymount_api::application::IgnoreDifferencesRule;
use keymount_api::application_status::ResourceKey;
use regex::Regex;
use serde_json::{Map, Value};
use wildmatch::WildMatch;

use super::field_path::{FieldPath, PathSegment};
use super::managed_fields::list_entries;

/// One parsed rule of `ignoreDifferences`.
pub(crate) struct IgnoreRule {
    raw: IgnoreDifferencesRule,
    /// The paths of its JSON pointers and jq expressions.
    paths: Vec<FieldPath>,
}

/// Why a rule of `ignoreDifferences` is invalid.
#[derive(Debug, thiserror::Error)]
pub enum IgnoreRuleError {
    /// An entry of `jsonPointers` is relative.
    #[error("the pointer {0:?} must start with /")]
    RelativePointer(String),
    /// An entry of `jqPathExpressions` is outside the supported subset of jq.
    #[error("the jq expression {0:?} is not supported; use paths and select(.a == \"b\")")]
    UnsupportedExpression(String),
}

impl IgnoreRule {
    pub(crate) fn parse(raw: &IgnoreDifferencesRule) -> Result<Self, IgnoreRuleError> {
        let mut paths = Vec::new();
        for pointer in &raw.json_pointers {
            let path = parse_json_pointer(pointer);
            paths.push(path.ok_or_else(|| IgnoreRuleError::RelativePointer(pointer.clone()))?);
        }
        for expression in &raw.jq_path_expressions {
            let path = parse_jq_path(expression);
            paths.push(
                path.ok_or_else(|| IgnoreRuleError::UnsupportedExpression(expression.clone()))?,
            );
        }
        Ok(Self {
            raw: raw.clone(),
            paths,
        })
    }

    /// Returns the paths that the rule ignores in the object `live`.
    pub(super) fn list_paths(&self, key: &ResourceKey, live: &Value) -> Vec<FieldPath> {
        if !self.matches_key(key) {
            return Vec::new();
        }
        let mut paths = self.paths.clone();
        for entry in list_entries(live) {
            if self
                .raw
                .managed_fields_managers
                .iter()
                .any(|manager| entry["manager"] == **manager)
            {
                collect_leaf_paths(&entry["fieldsV1"], FieldPath::new(), &mut paths);
            }
        }
        paths
    }

    fn matches_key(&self, key: &ResourceKey) -> bool {
        let rule = &self.raw;
        WildMatch::new(&rule.group).matches(&key.group)
            && WildMatch::new(&rule.kind).matches(&key.kind)
            && (rule.name.is_empty() || rule.name == key.name)
            && (rule.namespace.is_empty() || rule.namespace == key.namespace)
    }
}

/// Parses a JSON pointer. Unlike `jsonptr`, it accepts a `~` that starts no escape.
fn parse_json_pointer(pointer: &str) -> Option<FieldPath> {
    let mut path = FieldPath::new();
    for encoded in pointer.strip_prefix('/')?.split('/') {
        let name = encoded.replace("~1", "/").replace("~0", "~");
        path.push(PathSegment::Field(name));
    }
    Some(path)
}

/// Parses the subset of jq that consists of field paths, indexes, `[]` and `select(.a == "b")`.
fn parse_jq_path(expression: &str) -> Option<FieldPath> {
    const FIELD_GROUPS: [&str; 4] = ["bare", "quoted", "subscript", "index"];
    #[expect(
        clippy::unwrap_used,
        reason = "the pattern is a constant, which the tests compile"
    )]
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(concat!(
            r#"^(?:\.(?<bare>[A-Za-z0-9_]+)|\."(?<quoted>[^"\\]*)""#,
            r#"|\.?\[(?:"(?<subscript>[^"\\]*)"|(?<index>[0-9]+))\]|(?<wildcard>\.?\[\])"#,
            r#"|select\( *(?<subject>(?:\.[A-Za-z0-9_]+)*|\.) *== *(?<expected>"[^"\\]*"|[a-z0-9]+) *\)"#,
            r"|[ \n|?])",
        ))
        .unwrap()
    });

    let mut path = FieldPath::new();
    let mut rest = expression;
    while !rest.is_empty() {
        let token = TOKEN.captures(rest)?;
        if let Some(name) = FIELD_GROUPS.iter().find_map(|group| token.name(group)) {
            path.push(PathSegment::Field(name.as_str().into()));
        } else if token.name("wildcard").is_some() {
            path.push(PathSegment::Wildcard);
        } else if let (Some(subject), Some(expected)) =
            (token.name("subject"), token.name("expected"))
        {
            path.push(PathSegment::Filter {
                pointer: subject.as_str().trim_end_matches('.').replace('.', "/"),
                expected: serde_json::from_str(expected.as_str()).ok()?,
            });
        }
        rest = &rest[token[0].len()..];
    }
    if path.is_empty() { None } else { Some(path) }
}

/// Adds to `paths` the path of each leaf of the `FieldsV1` value `set`, which is at `prefix`.
fn collect_leaf_paths(set: &Value, prefix: FieldPath, paths: &mut Vec<FieldPath>) {
    let Some(members) = set.as_object() else {
        return;
    };
    if members.is_empty() && !prefix.is_empty() {
        paths.push(prefix);
        return;
    }
    for (member, subset) in members {
        let mut path = prefix.clone();
        match member.split_once(':') {
            Some(("f", name)) => path.push(PathSegment::Field(name.into())),
            Some(("k", encoded_keys)) => {
                let keys: Map<_, _> = serde_json::from_str(encoded_keys).unwrap_or_default();
                path.push(PathSegment::Wildcard);
                for (name, expected) in keys {
                    path.push(PathSegment::Filter {
                        pointer: format!("/{name}"),
                        expected,
                    });
                }
            }
            _ => continue,
        }
        collect_leaf_paths(subset, path, paths);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ssa::field_path::copy_values;

    fn apply_rule(rule: Value, mut desired: Value, live: Value) -> Value {
        let mut rule: IgnoreDifferencesRule = serde_json::from_value(rule).unwrap();
        rule.group = "*".into();
        rule.kind = "Thing".into();
        let key = ResourceKey::new("a.b", "Thing", "", "x");
        let paths = IgnoreRule::parse(&rule).unwrap().list_paths(&key, &live);
        copy_values(&mut desired, &live, &paths);
        desired
    }

    #[test]
    fn json_pointers_preserve_live_values_without_adding_fields() {
        let rule = json!({"jsonPointers": ["/a~1b", "/gone", "/theirs", "/list/1", "/no/such"]});
        let desired = json!({"a/b": 1, "gone": 1, "ours": 1, "list": [1, 1]});
        let live = json!({"a/b": 2, "theirs": 2, "ours": 2, "list": [2, 2]});
        assert_eq!(
            apply_rule(rule, desired, live),
            json!({"a/b": 2, "ours": 1, "list": [1, 2]})
        );
    }

    #[test]
    fn jq_select_matches_list_items_at_different_index() {
        let rule = json!({"jqPathExpressions": [r#".c[]? | select(.name == "b") | .image"#, r#".notes["x.y"]"#]});
        let item = |name, image| json!({"name": name, "image": image});
        let desired = json!({"c": [item("a", 1), item("b", 1)], "notes": {"x.y": 1}});
        let live =
            json!({"c": [item("sidecar", 3), item("a", 2), item("b", 2)], "notes": {"x.y": 2}});
        assert_eq!(
            apply_rule(rule, desired, live),
            json!({"c": [item("a", 1), item("b", 2)], "notes": {"x.y": 2}})
        );
    }

    #[test]
    fn fields_of_ignored_manager_are_preserved() {
        let fields = json!({"f:hooks": {"k:{\"name\":\"a\"}": {".": {}, "f:ca": {}}}});
        let live = json!({
            "metadata": {"managedFields": [{"manager": "injector", "fieldsV1": fields}]},
            "hooks": [{"name": "a", "ca": 2, "url": 2}, {"name": "b", "ca": 2}],
        });
        let desired = json!({"hooks": [{"name": "a", "ca": 1, "url": 1}, {"name": "b", "ca": 1}]});
        assert_eq!(
            apply_rule(
                json!({"managedFieldsManagers": ["injector"]}),
                desired,
                live
            ),
            json!({"hooks": [{"name": "a", "ca": 2, "url": 1}, {"name": "b", "ca": 1}]})
        );
    }
}
