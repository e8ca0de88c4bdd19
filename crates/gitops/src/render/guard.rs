//! The guard stage: finds sensitive values in a render, and decides which of them reject it.

use keymount_api::application::Application;
use keymount_api::application_status::{GuardFinding, ResourceKey, Severity};
use keymount_api::project::GuardMode;
use keymount_guard::{Leak, TaintedValues, WAIVE_ANNOTATION, Waivers, find_leaks};
use keymount_source::Manifest;
use kube::ResourceExt;

use crate::cluster::discovery::Discovery;
use crate::context::ApplicationContext;
use crate::error::Error;
use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::model::tracking::get_annotation;
use crate::util::compute_transient_hash;

/// A sensitive value that its own object's annotation does not waive.
pub(super) struct ScanCandidate {
    resource: ResourceKey,
    /// The ConfigMap key, variable or field that holds the value.
    field: String,
    message: String,
    is_in_config_map: bool,
    /// For comparison with the live object. It is never stored.
    value_hash: u64,
}

/// Parses the waivers in the annotation of `application`, which apply to all of its resources.
pub fn parse_application_waivers(application: &Application) -> Waivers {
    let annotation = application.annotations().get(WAIVE_ANNOTATION);
    Waivers::from_application_annotation(annotation.map_or_default(String::as_str))
}

/// Finds the sensitive values in `resource`.
pub(super) fn scan_resource(resource: &DesiredResource) -> Vec<ScanCandidate> {
    let key = &resource.key;
    let manifest = resource.parse_manifest();
    let waivers = Waivers::from_object_annotation(
        get_annotation(&manifest, WAIVE_ANNOTATION).unwrap_or_default(),
    );
    find_leaks(&manifest)
        .into_iter()
        .filter(|leak| {
            waivers
                .find_waiver(&key.kind, &key.name, &leak.key)
                .is_none()
        })
        .map(|leak| ScanCandidate {
            resource: key.clone(),
            message: leak.format_message(),
            is_in_config_map: leak.is_in_config_map(),
            value_hash: compute_transient_hash(&leak.secret),
            field: leak.key,
        })
        .collect()
}

/// Converts the `candidates` of `desired` to findings, with errors first.
///
/// In standard mode, only a ConfigMap value that is not live yet is an error. `is_synced` says that this
/// render has been synced, so that all of its values count as live.
pub(super) async fn evaluate_candidates(
    context: &ApplicationContext,
    desired: &DesiredState,
    candidates: &[ScanCandidate],
    is_synced: bool,
) -> Result<Vec<GuardFinding>, Error> {
    let mut findings = Vec::new();
    for same_resource in candidates.chunk_by(|left, right| left.resource == right.resource) {
        let mut live_leaks = None;
        for candidate in same_resource {
            let resource = &candidate.resource;
            if context
                .waivers
                .find_waiver(&resource.kind, &resource.name, &candidate.field)
                .is_some()
            {
                continue;
            }
            let is_error = match context.guard {
                GuardMode::Strict => true,
                GuardMode::Standard if candidate.is_in_config_map && !is_synced => {
                    if live_leaks.is_none() {
                        live_leaks = Some(fetch_live_leaks(context, desired, resource).await?);
                    }
                    !live_leaks
                        .iter()
                        .flatten()
                        .any(|leak| candidate.matches_leak(leak))
                }
                GuardMode::Standard | GuardMode::Warn => false,
            };
            findings.push(candidate.to_finding(if is_error {
                Severity::Error
            } else {
                Severity::Warning
            }));
        }
    }
    Ok(sort_findings(findings))
}

/// Fails if one of `manifests` exposes a Helm value that came from a Secret.
pub(super) fn check_tainted_values(
    context: &ApplicationContext,
    discovery: &Discovery,
    taint: &TaintedValues,
    manifests: &[Manifest],
) -> Result<(), Error> {
    let mut findings: Vec<_> = manifests
        .iter()
        .flat_map(|manifest| taint.scan_object(&manifest.object))
        .collect();
    if findings.is_empty() {
        return Ok(());
    }
    // The manifests do not have the default namespace yet.
    for finding in findings
        .iter_mut()
        .filter(|finding| finding.namespace.is_empty())
    {
        if discovery
            .iter_preferred()
            .any(|resource| resource.kind == finding.kind && resource.is_namespaced)
        {
            finding
                .namespace
                .clone_from(&context.spec.raw.destination.namespace);
        }
    }
    Err(Error::Guard(sort_findings(findings)))
}

impl ScanCandidate {
    fn matches_leak(&self, leak: &Leak) -> bool {
        leak.key == self.field && compute_transient_hash(&leak.secret) == self.value_hash
    }

    fn to_finding(&self, severity: Severity) -> GuardFinding {
        GuardFinding {
            severity,
            kind: self.resource.kind.clone(),
            namespace: self.resource.namespace.clone(),
            name: self.resource.name.clone(),
            key: self.field.clone(),
            message: format!(
                "{}; or, if it is no secret, waive it with the annotation {WAIVE_ANNOTATION}",
                self.message
            ),
        }
    }
}

async fn fetch_live_leaks(
    context: &ApplicationContext,
    desired: &DesiredState,
    key: &ResourceKey,
) -> Result<Vec<Leak>, Error> {
    let Some(api_resource) = desired
        .get_resource(key)
        .and_then(|resource| resource.api_resource.as_ref())
    else {
        return Ok(Vec::new());
    };
    let live = context
        .client
        .get_if_served(&api_resource.to_endpoint(key))
        .await
        .map_err(|error| Error::for_resource(key, error))?;
    Ok(live.as_ref().map_or_default(find_leaks))
}

fn sort_findings(mut findings: Vec<GuardFinding>) -> Vec<GuardFinding> {
    findings.sort();
    findings.dedup();
    findings
}
