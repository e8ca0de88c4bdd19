//! The render and guard stages: from an Application's sources to a desired state that may be applied.

mod builder;
mod child_spec;
pub(crate) mod guard;
mod nondeterministic_fields;
pub(crate) mod values_from;
pub(crate) mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_api::application_status::{ApplicationStatus, GuardFinding, Severity};
use keymount_api::source::ApplicationSource;
use keymount_common::text::compute_stable_digest;
use keymount_source::{Capabilities, PreparedRender, RenderTarget};

use self::builder::DesiredStateBuilder;
use self::guard::ScanCandidate;
use self::values_from::ClusterValues;
use crate::cluster::discovery::{DISCOVERY_MAX_AGE, Discovery};
use crate::cluster::watch::ValuesWatch;
use crate::context::ApplicationContext;
use crate::error::Error;
use crate::model::desired_state::DesiredState;
use crate::model::spec::ValidatedSpec;
use crate::util::compute_transient_hash;

/// A desired state, and the inputs that it was rendered from.
#[derive(Clone, Default)]
pub(crate) struct RenderOutput {
    pub(crate) desired: Arc<DesiredState>,
    /// The resolved revision of each source.
    pub(crate) revisions: Vec<String>,
    /// The stable digest of the sources' content.
    pub(crate) source_digest: String,
    /// The stable digest of the other inputs.
    pub(crate) spec_digest: String,
    pub(crate) findings: Vec<GuardFinding>,
    scan_candidates: Arc<[ScanCandidate]>,
    /// The cluster's capabilities, if a chart or an unserved kind makes the render depend on them.
    capabilities: Option<Arc<Capabilities>>,
    /// The hash of the sources and of the Helm values from the cluster. It must not leave this process.
    content_hash: u64,
}

/// What a render can reuse, or fall back to.
pub(crate) struct PreviousRender {
    output: Option<RenderOutput>,
    /// The stored `status.inputs`.
    synced_inputs: String,
    /// The revisions of the last successful sync.
    synced_revisions: Vec<String>,
}

/// The parameters of one render.
#[derive(Clone, Copy)]
pub(crate) struct RenderJob<'a> {
    pub(crate) context: &'a ApplicationContext,
    pub(crate) previous: &'a PreviousRender,
    /// Revisions must be resolved at or after this time.
    pub(crate) resolve_after: Instant,
    /// Renders even if the previous output has the same inputs.
    pub(crate) is_forced: bool,
}

/// What resolving the sources yielded, whether or not they render.
#[derive(Default)]
pub(crate) struct ResolvedSources {
    revisions: Vec<String>,
    fingerprint: String,
    pub(crate) values: ClusterValues,
    watches: Vec<Arc<ValuesWatch>>,
}

/// The result of [`RenderJob::render_with_fallback`].
struct RenderAttempt {
    /// After a failure, the last good output, if it is still valid.
    output: Option<RenderOutput>,
    resolved: ResolvedSources,
    error: Option<Error>,
}

/// Resolved sources that can be rendered repeatedly.
struct SourceRenderer<'a> {
    context: &'a ApplicationContext,
    prepared: &'a PreparedRender,
    values: &'a ClusterValues,
    source_digest: &'a str,
}

/// Builds the parameters with which the sources of the Application `name` are rendered.
pub fn build_render_target(
    name: &str,
    spec: &ValidatedSpec,
    capabilities: Option<Arc<Capabilities>>,
) -> RenderTarget {
    RenderTarget {
        name: name.into(),
        namespace: spec.raw.destination.namespace.clone(),
        project: spec.raw.project.clone(),
        capabilities,
    }
}

impl RenderOutput {
    /// Formats the inputs as `status.inputs` stores them.
    pub(crate) fn format_inputs(&self) -> String {
        format!("{}.{}", self.source_digest, self.spec_digest)
    }

    /// Returns whether the stored `status.inputs`, `inputs`, were rendered from the same sources.
    pub(crate) fn has_same_sources(&self, inputs: &str) -> bool {
        inputs.starts_with(&self.source_digest)
    }

    /// Returns whether the output depends on capabilities that have changed since.
    pub(crate) fn has_outdated_capabilities(&self, discovery: &Discovery) -> bool {
        self.capabilities
            .as_ref()
            .is_some_and(|used| !Arc::ptr_eq(used, &discovery.capabilities))
    }
}

impl PreviousRender {
    pub(crate) fn new(output: Option<RenderOutput>, status: &ApplicationStatus) -> Self {
        let synced_revisions = status
            .history
            .last()
            .map_or_default(|entry| entry.revisions.as_slice().to_vec());
        Self {
            output,
            synced_inputs: status.inputs.clone(),
            synced_revisions,
        }
    }
}

impl RenderJob<'_> {
    /// Renders the target revision. If that fails or the guard rejects it, falls back to the last good one.
    async fn render_with_fallback(&self) -> RenderAttempt {
        let mut resolved = ResolvedSources::default();
        let error = match self.render_and_scan(&mut resolved).await {
            Ok(output)
                if output
                    .findings
                    .iter()
                    .any(|finding| finding.severity == Severity::Error) =>
            {
                Error::Guard(output.findings)
            }
            Ok(output) => {
                return RenderAttempt {
                    output: Some(output),
                    resolved,
                    error: None,
                };
            }
            Err(error) => error,
        };
        let last_good = self.find_last_good_output().await;
        RenderAttempt {
            output: last_good
                .filter(|output| check_permissions(self.context, &output.desired).is_ok()),
            resolved,
            error: Some(error),
        }
    }

    /// Renders the target revision, and adds the guard's findings.
    pub(crate) async fn render_and_scan(
        &self,
        resolved: &mut ResolvedSources,
    ) -> Result<RenderOutput, Error> {
        let mut output = self
            .render_sources(&self.context.spec.sources, resolved)
            .await?;
        let is_synced = output.format_inputs() == self.previous.synced_inputs;
        output.findings = guard::evaluate_candidates(
            self.context,
            &output.desired,
            &output.scan_candidates,
            is_synced,
        )
        .await?;
        Ok(output)
    }

    /// Returns the previous output if the spec is unchanged. After a restart there is none, so it renders
    /// the last synced revisions again, for self-heal to continue.
    async fn find_last_good_output(&self) -> Option<RenderOutput> {
        let previous = self.previous;
        if let Some(output) = &previous.output
            && output.spec_digest == self.context.compute_spec_digest()
        {
            return Some(output.clone());
        }
        let mut pinned_sources = self.context.spec.sources.clone();
        if previous.synced_revisions.len() != pinned_sources.len() {
            return None;
        }
        for (source, revision) in pinned_sources.iter_mut().zip(&previous.synced_revisions) {
            source.target_revision.clone_from(revision);
        }
        let job = RenderJob {
            is_forced: false,
            ..*self
        };
        let output = job
            .render_sources(&pinned_sources, &mut ResolvedSources::default())
            .await
            .ok()?;
        (output.format_inputs() == previous.synced_inputs).then_some(output)
    }

    /// Resolves `sources` into `resolved`, and renders them unless the previous output has the same inputs.
    async fn render_sources(
        &self,
        sources: &[ApplicationSource],
        resolved: &mut ResolvedSources,
    ) -> Result<RenderOutput, Error> {
        let context = self.context;
        let discovery = context
            .destination()
            .discover_resources(DISCOVERY_MAX_AGE)
            .await?;
        let prepared = self.resolve_sources(sources, resolved).await?;
        let revisions = resolved.revisions.clone();

        // Pinned children have the revisions in their manifests, so every commit changes the output.
        let pinned_revisions = if context.spec.raw.pin_children {
            revisions.join(",")
        } else {
            String::new()
        };
        let content_hash = compute_transient_hash((
            prepared.fingerprint(),
            &pinned_revisions,
            prepared.hash_cluster_values(),
        ));
        let spec_digest = context.compute_spec_digest();
        let with_same_sources = self
            .previous
            .output
            .as_ref()
            .filter(|previous| previous.content_hash == content_hash);
        let source_digest = match with_same_sources {
            Some(previous) => previous.source_digest.clone(),
            // The digest is stored, so it covers the versions of the values' objects, and not their content.
            None => compute_stable_digest(&format!(
                "{}{pinned_revisions}{}",
                prepared.fingerprint(),
                resolved.values.object_versions()
            )),
        };
        let with_same_inputs = with_same_sources
            .filter(|previous| previous.spec_digest == spec_digest && !self.is_forced);
        if let Some(previous) = with_same_inputs
            && !previous.has_outdated_capabilities(&discovery)
        {
            check_permissions(context, &previous.desired)?;
            return Ok(RenderOutput {
                revisions,
                ..previous.clone()
            });
        }

        let renderer = SourceRenderer {
            context,
            prepared: &prepared,
            values: &resolved.values,
            source_digest: &source_digest,
        };
        let (mut desired, discovery) = renderer.render_with_current_discovery(discovery).await?;
        let are_sources_unchanged =
            with_same_sources.is_some() || self.previous.synced_inputs.starts_with(&source_digest);
        if prepared.uses_helm() && are_sources_unchanged {
            let repeated = renderer
                .render_desired_state(&discovery, &discovery.capabilities)
                .await?;
            let previous_repeated =
                match with_same_inputs.and_then(|previous| previous.capabilities.as_ref()) {
                    Some(capabilities) => Some(
                        renderer
                            .render_desired_state(&discovery, capabilities)
                            .await?,
                    ),
                    None => None,
                };
            let previous = with_same_sources.map(|previous| &*previous.desired);
            nondeterministic_fields::preserve_random_values(
                &mut desired,
                &repeated,
                previous,
                previous_repeated.as_ref(),
            );
        }
        check_permissions(context, &desired)?;

        let depends_on_capabilities = prepared.uses_helm() || desired.has_unserved_kinds();
        Ok(RenderOutput {
            scan_candidates: desired
                .resources
                .iter()
                .flat_map(guard::scan_resource)
                .collect(),
            desired: Arc::new(desired),
            revisions,
            source_digest,
            spec_digest,
            findings: Vec::new(),
            capabilities: depends_on_capabilities.then(|| discovery.capabilities.clone()),
            content_hash,
        })
    }

    /// Resolves the revisions of `sources`, and reads their Helm values from the cluster.
    async fn resolve_sources(
        &self,
        sources: &[ApplicationSource],
        resolved: &mut ResolvedSources,
    ) -> Result<PreparedRender, Error> {
        let context = self.context;
        let target = build_render_target(&context.name, &context.spec, None);
        let mut prepared = context
            .sources
            .resolve_sources(sources, target, &context.access, self.resolve_after)
            .await?;
        resolved.revisions = prepared.revisions().to_vec();
        resolved.fingerprint = prepared.fingerprint().into();
        resolved.values =
            ClusterValues::fetch(context, &mut prepared, &mut resolved.watches).await?;
        Ok(prepared)
    }
}

impl SourceRenderer<'_> {
    /// Renders with `discovery`, or with a newer one if the result may depend on a kind that was just
    /// installed. Returns the discovery that it used.
    async fn render_with_current_discovery(
        &self,
        mut discovery: Arc<Discovery>,
    ) -> Result<(DesiredState, Arc<Discovery>), Error> {
        let cluster = self.context.destination();
        if self.prepared.uses_helm() {
            discovery = cluster.discover_resources(Duration::ZERO).await?;
        }
        let mut desired = self
            .render_desired_state(&discovery, &discovery.capabilities)
            .await?;
        if desired.has_unserved_kinds() {
            let latest = cluster.discover_resources(Duration::ZERO).await?;
            if latest.capabilities != discovery.capabilities {
                desired = self
                    .render_desired_state(&latest, &latest.capabilities)
                    .await?;
                discovery = latest;
            }
        }
        Ok((desired, discovery))
    }

    /// Renders once. Charts see `capabilities`, and manifests are resolved against `discovery`.
    async fn render_desired_state(
        &self,
        discovery: &Discovery,
        capabilities: &Arc<Capabilities>,
    ) -> Result<DesiredState, Error> {
        let manifests = self
            .values
            .render_manifests(&self.prepared.with_capabilities(capabilities.clone()))
            .await?;
        guard::check_tainted_values(self.context, discovery, &self.values.taint, &manifests)?;
        let builder = DesiredStateBuilder::new(
            self.context,
            discovery,
            self.prepared.revisions(),
            self.source_digest,
        );
        builder
            .build_desired_state(manifests)
            .map_err(|error| self.values.redact_error(error))
    }
}

/// Checks that the Application may apply every resource of `desired` whose kind is served.
fn check_permissions(context: &ApplicationContext, desired: &DesiredState) -> Result<(), Error> {
    for resource in desired
        .resources
        .iter()
        .filter(|resource| resource.api_resource.is_some())
    {
        context
            .check_write(&resource.key)
            .map_err(|error| Error::for_resource(&resource.key, error))?;
    }
    Ok(())
}
