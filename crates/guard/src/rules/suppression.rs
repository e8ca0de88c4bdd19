//! Removes the findings that are waived or duplicated, and reports invalid and unused waivers.

use std::collections::HashSet;

use crate::finding::{Finding, FindingLocation, Rule};
use crate::json::join_pointer;
use crate::manifest::{LocatedManifest, RenderMethod};
use crate::waivers::{WAIVE_ANNOTATION, Waiver, Waivers};

/// The parts of a finding that are equal in the input and the output of a kustomization.
#[derive(PartialEq, Eq, Hash)]
struct FindingIdentity {
    rule: Rule,
    key: String,
    secret: Option<String>,
}

impl FindingIdentity {
    fn new(finding: &Finding) -> Self {
        Self {
            rule: finding.rule,
            key: finding.key.clone(),
            secret: finding.secret.as_ref().map(|secret| secret.value.clone()),
        }
    }
}

/// Removes each finding in a kustomization's input that also occurs in rendered output.
///
/// The rendered object is the one that has the waivers. A finding in an input remains only if the
/// kustomization overrides the value.
pub(super) fn remove_fragment_duplicates(
    manifests: &[LocatedManifest],
    findings: &mut Vec<Finding>,
) {
    let rendered: HashSet<_> = findings
        .iter()
        .filter(|finding| manifests[finding.manifest_index].origin.method == RenderMethod::Rendered)
        .map(FindingIdentity::new)
        .collect();
    findings.retain(|finding| {
        manifests[finding.manifest_index].is_complete()
            || !rendered.contains(&FindingIdentity::new(finding))
    });
}

/// The scope in which equal waivers count as one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum WaiverScope<'a> {
    Application {
        name: &'a str,
    },
    PlainManifest {
        index: usize,
    },
    /// A waiver in a base is rendered once per overlay, and is used if any overlay needs it.
    RenderedKind {
        kind: &'a str,
    },
}

impl<'a> WaiverScope<'a> {
    /// Returns the scope of the annotation of `manifest`, which is at `index`.
    fn new(manifest: &'a LocatedManifest, index: usize) -> Self {
        if manifest.is_application() {
            Self::Application {
                name: manifest.name(),
            }
        } else if manifest.origin.method == RenderMethod::Plain {
            Self::PlainManifest { index }
        } else {
            Self::RenderedKind {
                kind: manifest.kind(),
            }
        }
    }
}

/// Removes the waived findings, and appends a finding for each malformed or unused waiver.
///
/// `rendered_applications` names the Applications whose objects are among `manifests`.
pub(super) fn apply_waivers(
    manifests: &[LocatedManifest],
    rendered_applications: &HashSet<&str>,
    findings: &mut Vec<Finding>,
) {
    let waivers_by_manifest: Vec<_> = manifests.iter().map(parse_waivers).collect();

    let mut used_waivers = HashSet::new();
    findings.retain(|finding| {
        let index = finding.manifest_index;
        let matched =
            find_matching_waivers(&manifests[index], &waivers_by_manifest[index], finding);
        let is_waived = !matched.is_empty();
        used_waivers.extend(matched);
        !is_waived
    });

    for (index, (manifest, waivers)) in manifests.iter().zip(&waivers_by_manifest).enumerate() {
        if !manifest.is_complete() {
            continue;
        }
        let syntax = if manifest.is_application() {
            "Kind/name/KEY: reason"
        } else {
            "KEY: reason"
        };
        for line in &waivers.malformed_lines {
            let message = format!("line {line} waives nothing. Write `{syntax}`");
            findings
                .push(locate_waiver(index, WAIVE_ANNOTATION).create_error(Rule::Refused, message));
        }

        // The waivers of an Application that was not rendered may apply to unchecked objects.
        if manifest.is_application() && !rendered_applications.contains(manifest.name()) {
            continue;
        }
        for waiver in &waivers.valid {
            if !used_waivers.contains(&(WaiverScope::new(manifest, index), waiver)) {
                let message = "is waived, but has no finding. Remove the waiver";
                findings.push(
                    locate_waiver(index, &waiver.key).create_warning(Rule::UnusedWaiver, message),
                );
            }
        }
    }
}

fn parse_waivers(manifest: &LocatedManifest) -> Waivers {
    let annotation = manifest.get_annotation(WAIVE_ANNOTATION);
    if manifest.is_application() {
        Waivers::from_application_annotation(annotation)
    } else {
        Waivers::from_object_annotation(annotation)
    }
}

/// Returns the waivers of `manifest` and of its Application that apply to `finding`.
fn find_matching_waivers<'a>(
    manifest: &'a LocatedManifest,
    manifest_waivers: &'a Waivers,
    finding: &Finding,
) -> Vec<(WaiverScope<'a>, &'a Waiver)> {
    let find_waiver =
        |waivers: &'a Waivers| waivers.find_waiver(manifest.kind(), manifest.name(), &finding.key);
    let mut matched = Vec::new();
    if let Some(waiver) = find_waiver(manifest_waivers) {
        matched.push((WaiverScope::new(manifest, finding.manifest_index), waiver));
    }
    if let Some(application) = &manifest.origin.application
        && let Some(waiver) = find_waiver(&application.waivers)
    {
        matched.push((
            WaiverScope::Application {
                name: &application.name,
            },
            waiver,
        ));
    }
    matched
}

fn locate_waiver(manifest_index: usize, key: &str) -> FindingLocation {
    FindingLocation::new(
        manifest_index,
        join_pointer("/metadata/annotations", WAIVE_ANNOTATION),
        key,
    )
}
