//! The admin's limits file: the Vault path prefixes that each namespace may request.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use keymount_common::text;
use keymount_guard::{FindingLocation, LocatedManifest, Rule};
use keymount_plan::VaultConfig;
use keymount_vault::{EngineMount, EngineType, VaultRequest};
use serde::Deserialize;
use wildmatch::WildMatch;

use crate::diff::RoleChange;
use crate::finding::{Finding, FindingKind};
use crate::mount_table::MountTable;
use crate::requirements::{AccessRequirement, AccessRequirements, UnresolvedKind};
use crate::role_usage::{RoleUsage, group_by_role};

const NAMESPACE_PLACEHOLDER: &str = "{namespace}";

/// The schema of the limits file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LimitsFile {
    #[serde(default)]
    kv2: Vec<String>,
    namespaces: BTreeMap<String, Vec<String>>,
}

/// The Vault path prefixes that each namespace may request.
pub struct PathAllowlist {
    /// The KV v2 mounts that the file names, for commands that do not contact Vault.
    mount_table: MountTable,
    entries: Vec<AllowlistEntry>,
}

/// The prefixes of the namespaces that match one pattern.
struct AllowlistEntry {
    namespace_pattern: WildMatch,
    prefixes: Vec<String>,
}

/// Why the contents of a limits file are unusable.
#[derive(Debug, thiserror::Error)]
pub enum AllowlistError {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file is not YAML.
    #[error(transparent)]
    Syntax(#[from] keymount_source::Error),
    /// A field is unknown, missing or of the wrong type.
    #[error(transparent)]
    Schema(#[from] serde_path_to_error::Error<serde_json::Error>),
    /// A prefix is empty, or has a wildcard or an unknown placeholder.
    #[error(
        "{0:?} is not a prefix of whole segments, such as secret/shop or \
         secret/{NAMESPACE_PLACEHOLDER}"
    )]
    InvalidPrefix(String),
}

/// An unusable limits file.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct AllowlistFileError {
    path: PathBuf,
    reason: AllowlistError,
}

impl PathAllowlist {
    /// Reads and parses the limits file at `path`.
    pub fn from_file(path: &Path) -> Result<Self, AllowlistFileError> {
        keymount_source::read_file(path)
            .map_err(AllowlistError::from)
            .and_then(|bytes| Self::parse(&bytes))
            .map_err(|reason| AllowlistFileError {
                path: path.into(),
                reason,
            })
    }

    /// Parses the contents of a limits file.
    pub fn parse(bytes: &[u8]) -> Result<Self, AllowlistError> {
        let file: LimitsFile =
            serde_path_to_error::deserialize(keymount_source::parse_first_document(bytes)?)?;
        let mut mounts = Vec::new();
        for name in &file.kv2 {
            mounts.push(EngineMount {
                prefix: normalize_prefix(name)? + "/",
                engine: EngineType::Kv2,
            });
        }
        let mut entries = Vec::new();
        for (pattern, prefixes) in &file.namespaces {
            entries.push(AllowlistEntry {
                namespace_pattern: WildMatch::new(pattern),
                prefixes: prefixes
                    .iter()
                    .map(|prefix| normalize_prefix(prefix))
                    .collect::<Result<_, _>>()?,
            });
        }
        Ok(Self {
            mount_table: MountTable::from_kv_mounts(mounts),
            entries,
        })
    }

    /// Reports each path that a namespace would get outside its prefixes.
    ///
    /// All workloads of a role get the same policies, so each of its namespaces must be allowed all
    /// its paths.
    pub fn check_requirements(
        &self,
        requirements: &AccessRequirements,
        mount_table: &MountTable,
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (role_id, usage) in group_by_role(requirements) {
            self.check_role(&role_id.name, &usage, mount_table, &mut findings);
        }
        findings.sort();
        findings.dedup();
        findings
    }

    fn check_role(
        &self,
        role: &str,
        usage: &RoleUsage,
        mount_table: &MountTable,
        findings: &mut Vec<Finding>,
    ) {
        let workload_by_namespace: BTreeMap<_, _> = usage
            .workloads
            .iter()
            .map(|(workload, manifest_index)| {
                (workload.namespace.as_str(), (*workload, *manifest_index))
            })
            .collect();
        let mut checked_paths = BTreeSet::new();
        for AccessRequirement {
            workload,
            request,
            manifest_index,
            ..
        } in &usage.requirements
        {
            let path = &request.path;
            let create_finding = |message| {
                Finding::new(FindingKind::BeyondLimits, message)
                    .with_role(role)
                    .with_path(path)
            };
            if !self.allows_request(&workload.namespace, request, mount_table) {
                let message = format!(
                    "requests {path}, but {}",
                    self.describe_limits(&workload.namespace)
                );
                findings.push(create_finding(message).with_workload(workload, *manifest_index));
                continue;
            }
            if !checked_paths.insert(path) {
                continue;
            }
            for (namespace, (other_workload, other_index)) in &workload_by_namespace {
                if !self.allows_request(namespace, request, mount_table) {
                    let limits = self.describe_limits(namespace);
                    let message = format!(
                        "would get {path} by sharing the role {role} with {workload}, but {limits}"
                    );
                    findings
                        .push(create_finding(message).with_workload(other_workload, *other_index));
                }
            }
        }
    }

    /// Checks the rules of the role's other policies, which a newly bound namespace also gets.
    pub fn check_added_namespaces(
        &self,
        change: &RoleChange,
        mount_table: &MountTable,
    ) -> Vec<Finding> {
        let before = collect_namespaces(&change.service_accounts.before);
        let after = collect_namespaces(&change.service_accounts.after);
        let mut findings = Vec::new();
        for namespace in after.difference(&before) {
            for rule in change
                .other_rules
                .iter()
                .filter(|rule| rule.grants_access())
            {
                let request = VaultRequest::from_exact_path(
                    "GET",
                    expand_namespace_template(&rule.path, namespace),
                    None,
                );
                if !self.allows_request(namespace, &request, mount_table) {
                    let message = format!(
                        "would give {rule} to a new namespace, but {}",
                        self.describe_limits(namespace)
                    );
                    findings.push(
                        Finding::new(FindingKind::BeyondLimits, message)
                            .with_role(&change.role)
                            .with_path(&rule.path),
                    );
                }
            }
        }
        findings
    }

    /// Returns the violations as findings of `keymount check`, which no waiver suppresses.
    ///
    /// A workload without a namespace is also a violation, because no limits can be applied to it.
    pub fn check_manifests(
        &self,
        manifests: &[LocatedManifest],
        config: &VaultConfig,
        default_namespace: Option<&str>,
    ) -> Vec<keymount_guard::Finding> {
        let requirements = AccessRequirements::from_manifests(manifests, config, default_namespace);
        let missing_namespaces = requirements
            .unresolved
            .iter()
            .filter(|unresolved| unresolved.kind == UnresolvedKind::MissingNamespace)
            .map(Finding::from_unresolved);
        self.check_requirements(&requirements, &MountTable::default())
            .into_iter()
            .chain(missing_namespaces)
            .filter_map(|finding| convert_to_guard_finding(finding, manifests))
            .collect()
    }

    /// Iterates over the prefixes of `namespace`, with their placeholders unexpanded.
    fn iter_prefixes(&self, namespace: &str) -> impl Iterator<Item = &String> {
        self.entries
            .iter()
            .filter(move |entry| entry.namespace_pattern.matches(namespace))
            .flat_map(|entry| &entry.prefixes)
    }

    fn describe_limits(&self, namespace: &str) -> String {
        let prefixes: Vec<_> = self
            .iter_prefixes(namespace)
            .map(|prefix| prefix.replace(NAMESPACE_PLACEHOLDER, namespace))
            .collect();
        let prefixes = text::format_quoted_list(prefixes.iter().map(String::as_str));
        format!("the limits of the namespace {namespace} are {prefixes}")
    }

    fn allows_request(
        &self,
        namespace: &str,
        request: &VaultRequest,
        mount_table: &MountTable,
    ) -> bool {
        let kv2_mount = mount_table
            .find_mount(&request.path)
            .or_else(|| self.mount_table.find_mount(&request.path))
            .map(|engine| &engine.mount)
            .filter(|mount| mount.engine == EngineType::Kv2);
        // A KV v2 secret is compared by its name, without an API segment such as `data/`.
        let path = match kv2_mount {
            Some(mount) => {
                remove_api_segment(mount, &mount.rewrite_request(request).path, |_| true)
            }
            None => request.path.clone(),
        };
        self.iter_prefixes(namespace).any(|prefix| {
            // The segment is removed before the placeholder is expanded, because a namespace may be
            // named `data`.
            let prefix = match kv2_mount {
                Some(mount) => &remove_api_segment(mount, prefix, |segment| {
                    matches!(segment, "data" | "metadata")
                }),
                None => prefix,
            };
            has_path_prefix(&path, &prefix.replace(NAMESPACE_PLACEHOLDER, namespace))
        })
    }
}

fn normalize_prefix(prefix: &str) -> Result<String, AllowlistError> {
    let path = prefix.trim().trim_end_matches("/*").trim_matches('/');
    let is_literal_segment = |segment: &str| {
        !matches!(segment, "" | "." | ".." | "+")
            && !segment
                .replace(NAMESPACE_PLACEHOLDER, "")
                .contains(['*', '{', '}'])
    };
    if !path.split('/').all(is_literal_segment) {
        return Err(AllowlistError::InvalidPrefix(prefix.into()));
    }
    Ok(path.into())
}

/// Returns whether the segments of `path` begin with those of `prefix`.
fn has_path_prefix(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix.trim_end_matches('/'))
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Removes the first segment below `mount` from `path`, if `is_api_segment` accepts it.
fn remove_api_segment(mount: &EngineMount, path: &str, is_api_segment: fn(&str) -> bool) -> String {
    let Some(relative_path) = path.strip_prefix(&mount.prefix) else {
        return path.into();
    };
    let (segment, name) = relative_path.split_once('/').unwrap_or((relative_path, ""));
    if is_api_segment(segment) {
        format!("{}{name}", mount.prefix)
    } else {
        path.into()
    }
}

/// Returns the namespaces of `namespace/name` bindings.
fn collect_namespaces(bindings: &BTreeSet<String>) -> BTreeSet<&str> {
    bindings
        .iter()
        .filter_map(|binding| binding.split_once('/'))
        .map(|(namespace, _)| namespace)
        .collect()
}

/// Replaces each segment of a rule's path that is a template for the ServiceAccount's namespace.
fn expand_namespace_template(rule_path: &str, namespace: &str) -> String {
    let segments = rule_path.trim_start_matches('/').split('/').map(|segment| {
        let is_template =
            segment.starts_with("{{") && segment.ends_with(".service_account_namespace}}");
        if is_template { namespace } else { segment }
    });
    segments.collect::<Vec<_>>().join("/")
}

fn convert_to_guard_finding(
    finding: Finding,
    manifests: &[LocatedManifest],
) -> Option<keymount_guard::Finding> {
    let manifest_index = finding.manifest_index?;
    let (pointer, message) = match finding.workload {
        Some(workload) if manifests[manifest_index].kind() == "SecretProviderClass" => (
            "/spec/parameters/objects",
            format!("{workload} {}", finding.message),
        ),
        _ => ("", finding.message),
    };
    let location = FindingLocation::new(manifest_index, pointer, &finding.path.unwrap_or_default());
    Some(location.create_error(Rule::BeyondLimits, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefix_matches_whole_segments_of_secret_name() {
        let file = "\u{feff}kv2: [kv]\r\nnamespaces:\r\n  '*': ['kv/{namespace}/']\r\n  shop: [kv/data/all/*, old/shop]\r\n";
        let allowlist = PathAllowlist::parse(file.as_bytes()).unwrap();
        for (namespace, path, expected) in [
            ("shop", "kv/shop/db", true),
            ("shop", "kv/data/shop/db", true),
            ("shop", "kv/metadata/shop", true),
            ("shop", "kv/all/x", true),
            ("shop", "old/shop/x", true),
            ("shop", "kv/shopping", false),
            ("shop", "old/data/shop/x", false),
            ("bank", "kv/all/x", false),
            ("data", "kv/data/shop/db", false),
        ] {
            let request = VaultRequest::new("GET", path, None).unwrap();
            let is_allowed = allowlist.allows_request(namespace, &request, &MountTable::default());
            assert_eq!(is_allowed, expected, "{namespace} {path}");
        }
    }

    #[test]
    fn parse_rejects_invalid_schema_and_prefixes() {
        for file in [
            "",
            "namespace: {}",
            "namespaces: {a: ['']}",
            "namespaces: {a: [kv/a*]}",
            "namespaces: {a: kv}",
        ] {
            assert!(PathAllowlist::parse(file.as_bytes()).is_err(), "{file}");
        }
    }
}
