//! Reports objects that more than one Application declares.

use std::collections::HashMap;

use keymount_common::object::str_or_empty;

use super::checker::RuleChecker;
use crate::finding::{FindingLocation, Rule, Severity};
use crate::manifest::{LocatedManifest, OwningApplication};

/// The identity of an object across clusters.
#[derive(PartialEq, Eq, Hash)]
struct ObjectIdentity<'a> {
    cluster: &'a str,
    group: &'a str,
    kind: &'a str,
    namespace: &'a str,
    name: &'a str,
}

impl<'a> ObjectIdentity<'a> {
    fn new(manifest: &'a LocatedManifest, cluster: &'a str) -> Self {
        let api_version = str_or_empty(&manifest.object["apiVersion"]);
        let kind = manifest.kind();
        Self {
            cluster,
            group: api_version
                .rsplit_once('/')
                .map_or_default(|(group, _)| group),
            kind,
            namespace: if is_cluster_scoped(kind) {
                ""
            } else {
                manifest.namespace()
            },
            name: manifest.name(),
        }
    }
}

impl RuleChecker<'_> {
    /// Reports each object that an earlier manifest declares for a different Application.
    pub(super) fn check_duplicate_objects(&mut self) {
        let mut owners_by_object = HashMap::<_, Vec<&OwningApplication>>::new();
        for (index, manifest) in self.objects.manifests.iter().enumerate() {
            let Some(owner) = &manifest.origin.application else {
                continue;
            };
            if manifest.name().is_empty() {
                continue;
            }
            let earlier_owners = owners_by_object
                .entry(ObjectIdentity::new(manifest, &owner.cluster))
                .or_default();
            let conflicting_owner = earlier_owners
                .iter()
                .filter(|other| other.name != owner.name)
                .max_by_key(|other| other.root_directory == owner.root_directory);
            if let Some(other) = conflicting_owner {
                let (severity, advice) = assess_conflict(owner, other);
                let message = format!(
                    "is declared by the Applications {} and {}. {advice}",
                    other.name, owner.name
                );
                let location = FindingLocation::new(index, "/metadata/name", manifest.name());
                self.findings.push(location.create_finding(
                    Rule::DuplicateObject,
                    severity,
                    message,
                ));
            }
            earlier_owners.push(owner);
        }
    }
}

/// Returns the severity of a conflict between two Applications, and the advice for it.
fn assess_conflict(
    owner: &OwningApplication,
    other: &OwningApplication,
) -> (Severity, &'static str) {
    if other.priority != owner.priority {
        (
            Severity::Warning,
            "The one with the higher priority owns it",
        )
    } else if other.root_directory != owner.root_directory {
        (
            Severity::Warning,
            "Unless they are for different clusters, keep one",
        )
    } else {
        (
            Severity::Error,
            "Keep one, or give one a higher spec.priority",
        )
    }
}

/// Returns whether `kind` is known to have no namespace. API discovery is not available offline.
fn is_cluster_scoped(kind: &str) -> bool {
    const CLUSTER_SCOPED_KINDS: &[&str] = &[
        "Namespace",
        "CustomResourceDefinition",
        "PersistentVolume",
        "APIService",
        "CSIDriver",
        "StorageClass",
        "PriorityClass",
        "IngressClass",
        "RuntimeClass",
        "GatewayClass",
    ];
    CLUSTER_SCOPED_KINDS.contains(&kind)
        || (kind.starts_with("Cluster") && kind != "Cluster")
        || kind.ends_with("WebhookConfiguration")
}
