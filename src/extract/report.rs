//! The description of an extraction for the user. It contains no secret value.

use std::collections::{BTreeMap, BTreeSet};

use keymount_guard::workload::Workload;
use keymount_guard::{Finding, Severity, detect};
use keymount_plan::AnnotationDialect::{BankVaults, Keymount, VaultAgent};
use keymount_plan::PodAnnotations;
use kube::ResourceExt;
use serde::Serialize;

use super::extraction::{ExtractOptions, ExtractionSet, SecretExtraction};
use super::file_rewrite::FileRewrite;
use super::manifest_index::ManifestIndex;
use crate::repo::{LocatedFinding, format_path};

/// A shorter value is likely to occur in a comment by coincidence.
const MIN_COMMENT_MATCH_BYTES: usize = 8;

/// What an extraction changes, and what remains for the user to do.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ExtractionReport {
    /// Whether the changes have been applied.
    pub written: bool,
    /// The values that are moved automatically.
    pub moves: Vec<ExtractedValue>,
    /// The values that cannot be moved automatically, and the files that cannot be read.
    pub manual: Vec<ManualStep>,
    /// The files that change.
    pub files: BTreeSet<String>,
    /// The Vault roles that the changed pods need.
    pub roles: Vec<RequiredRole>,
    /// The containers whose entrypoint the webhook will have to read from a registry.
    pub without_command: BTreeSet<String>,
    /// The `FILE:LINE` of each comment that repeats a moved value.
    pub comments: BTreeSet<String>,
}

/// The location of a sensitive value.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct ValueLocation {
    /// The path of the manifest file.
    pub file: String,
    /// The line number, from 1.
    pub line: usize,
    /// The kind of the object.
    pub kind: String,
    /// The namespace of the object.
    pub namespace: String,
    /// The name of the object.
    pub name: String,
    /// The ConfigMap key, variable name or field.
    pub key: String,
}

/// A value that is moved to Vault.
#[derive(Serialize)]
pub(crate) struct ExtractedValue {
    /// Where the value is in the manifests.
    #[serde(flatten)]
    pub subject: ValueLocation,
    /// The `PATH#KEY` of each part of the value.
    pub to: Vec<String>,
}

/// A value that the user must move.
#[derive(Serialize)]
pub(crate) struct ManualStep {
    /// Where the value is in the manifests.
    #[serde(flatten)]
    pub subject: ValueLocation,
    /// Why the value cannot be moved automatically, and what to do.
    pub step: String,
}

/// A Vault role that must exist before the changed manifests are deployed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RequiredRole {
    /// The name of the role.
    pub name: String,
    /// The namespace of the ServiceAccount.
    pub namespace: String,
    /// The ServiceAccount that the role must be bound to.
    pub service_account: String,
    /// The paths that the role must read. Once the values are written, these are policy paths.
    pub paths: BTreeSet<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RoleBinding {
    role: String,
    namespace: String,
    service_account: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LocatedMessage {
    location: ValueLocation,
    message: String,
}

impl From<LocatedFinding> for LocatedMessage {
    fn from(finding: LocatedFinding) -> Self {
        let LocatedFinding {
            file,
            line,
            kind,
            namespace,
            name,
            key,
            message,
            ..
        } = finding;
        Self {
            location: ValueLocation {
                file,
                line,
                kind,
                namespace,
                name,
                key,
            },
            message,
        }
    }
}

impl ExtractionReport {
    pub(super) fn new(
        index: &ManifestIndex,
        extractions: &ExtractionSet,
        rewrites: &[FileRewrite],
        options: &ExtractOptions,
    ) -> Self {
        let mut report = Self {
            moves: list_moved_values(index, &extractions.automatic),
            manual: list_manual_steps(index, &extractions.manual),
            files: rewrites
                .iter()
                .map(|rewrite| format_path(&rewrite.file))
                .collect(),
            comments: find_comments_with_values(rewrites, &extractions.automatic),
            ..Self::default()
        };
        report.add_pod_requirements(index, &extractions.automatic, options);
        report
    }

    fn add_pod_requirements(
        &mut self,
        index: &ManifestIndex,
        extractions: &[SecretExtraction],
        options: &ExtractOptions,
    ) {
        let mut paths_by_role: BTreeMap<RoleBinding, BTreeSet<String>> = BTreeMap::new();
        for extraction in extractions {
            for location in extraction.list_containers() {
                let manifest = index.sources[location.source_index].manifest;
                for instance in location.list_instances(index) {
                    let binding = resolve_role_binding(instance.workload, options);
                    paths_by_role
                        .entry(binding)
                        .or_default()
                        .insert(extraction.vault_path.clone());
                    let container = instance.container;
                    if container.command.as_ref().is_none_or(Vec::is_empty) {
                        self.without_command.insert(format!(
                            "{}/{}/{}",
                            manifest.kind(),
                            manifest.name(),
                            container.name
                        ));
                    }
                }
            }
        }
        for (binding, paths) in paths_by_role {
            self.roles.push(RequiredRole {
                name: binding.role,
                namespace: binding.namespace,
                service_account: binding.service_account,
                paths,
            });
        }
    }
}

fn resolve_role_binding(workload: &Workload, options: &ExtractOptions) -> RoleBinding {
    let mut pod = workload.get_pod_info();
    if pod.namespace.is_empty() {
        pod.namespace.clone_from(&options.namespace);
    }
    let annotations = PodAnnotations(workload.pod.annotations());
    let role = [
        (Keymount, "role"),
        (BankVaults, "vault-role"),
        (VaultAgent, "role"),
    ]
    .into_iter()
    .find_map(|(dialect, name)| annotations.get(dialect, name))
    .map_or_else(|| pod.format_default_role(), |role| role.value().to_owned());
    RoleBinding {
        role,
        namespace: pod.namespace,
        service_account: pod.service_account,
    }
}

/// Resolves `findings` to files and lines, sorted and without duplicates.
fn locate_messages(index: &ManifestIndex, findings: &[Finding]) -> BTreeSet<LocatedMessage> {
    index
        .tree
        .locate_findings(findings)
        .into_iter()
        .map(LocatedMessage::from)
        .collect()
}

fn list_moved_values(
    index: &ManifestIndex,
    extractions: &[SecretExtraction],
) -> Vec<ExtractedValue> {
    // Locating reorders and merges findings, so each carries its destinations as its message.
    // Vault paths and keys are sanitized, and contain no space.
    let mut findings = Vec::new();
    for extraction in extractions {
        let destinations: Vec<_> = extraction
            .values
            .iter()
            .map(|entry| format!("{}#{}", extraction.vault_path, entry.key))
            .collect();
        findings.push(extraction.site.create_finding(destinations.join(" ")));
    }
    locate_messages(index, &findings)
        .into_iter()
        .map(|located| ExtractedValue {
            subject: located.location,
            to: located.message.split(' ').map(str::to_owned).collect(),
        })
        .collect()
}

/// Returns the steps of `findings`, followed by the errors of the files in scope that cannot be
/// read.
fn list_manual_steps(index: &ManifestIndex, findings: &[Finding]) -> Vec<ManualStep> {
    let read_errors = index.tree.problems.iter().filter(|problem| {
        let file = std::path::absolute(&problem.file).unwrap_or_default();
        problem.severity == Severity::Error && index.is_in_scope(&file)
    });
    locate_messages(index, findings)
        .into_iter()
        .chain(read_errors.cloned().map(LocatedMessage::from))
        .map(|located| ManualStep {
            subject: located.location,
            step: located.message,
        })
        .collect()
}

/// Finds the comments that repeat a moved value. Values that are common in prose, such as `admin`
/// or `password`, are skipped.
fn find_comments_with_values(
    rewrites: &[FileRewrite],
    extractions: &[SecretExtraction],
) -> BTreeSet<String> {
    let values: BTreeSet<_> = extractions
        .iter()
        .flat_map(|extraction| &extraction.site.leaks)
        .map(|leak| leak.secret.as_str())
        .filter(|value| value.len() >= MIN_COMMENT_MATCH_BYTES && !detect::is_secret_name(value))
        .collect();
    // A file can be rewritten twice. The map keeps its final content.
    let final_contents: BTreeMap<_, _> = rewrites
        .iter()
        .map(|rewrite| (&rewrite.file, &rewrite.after))
        .collect();

    let mut locations = BTreeSet::new();
    for (file, content) in final_contents {
        for (line_index, line) in String::from_utf8_lossy(content).lines().enumerate() {
            if let Some(comment) = find_comment(line)
                && values.iter().any(|value| comment.contains(value))
            {
                locations.insert(format!("{}:{}", format_path(file), line_index + 1));
            }
        }
    }
    locations
}

fn find_comment(line: &str) -> Option<&str> {
    line.trim_start()
        .strip_prefix('#')
        .or_else(|| line.split_once(" #").map(|(_, comment)| comment))
}
