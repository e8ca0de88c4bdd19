//! The sources of an Application at pinned revisions, ready to render.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use keymount_api::source::{HelmOptions, ResourceReference, TemplateResourceRef};
use serde_json::Value;

use crate::charts::ResolvedChart;
use crate::error::Error;
use crate::input_files::{FingerprintHasher, InputFiles};
use crate::manifest::{BoundedManifests, Manifest};
use crate::process;
use crate::renderer::{self, RenderContext};
use crate::source_plan::{SourcePlan, SourceType};
use crate::target::{Capabilities, RenderTarget};
use crate::values::{self, ClusterValues, RequiredObject, SecretInput};

/// The sources of an Application at pinned revisions, with all their input files listed.
#[derive(Clone)]
pub struct PreparedRender {
    revisions: Vec<String>,
    fingerprint: String,
    sources: Vec<PreparedSource>,
    /// One element per source, or empty until the caller loads the values.
    cluster_values: Arc<[ClusterValues]>,
    context: RenderContext,
}

/// One source of a [`PreparedRender`].
#[derive(Clone)]
pub(crate) struct PreparedSource {
    pub(crate) plan: Arc<SourcePlan>,
    /// One element per entry of `plan.chart_downloads`.
    pub(crate) charts: Vec<ResolvedChart>,
}

impl PreparedRender {
    pub(crate) fn new(
        revisions: Vec<String>,
        sources: Vec<PreparedSource>,
        context: RenderContext,
    ) -> Self {
        Self {
            revisions,
            fingerprint: compute_fingerprint(&context.target, &sources),
            sources,
            cluster_values: Arc::default(),
            context,
        }
    }

    /// Returns the revision of each source: a commit SHA, a chart version or `local`.
    pub fn revisions(&self) -> &[String] {
        &self.revisions
    }

    /// Returns a digest of all inputs of the render, except the capabilities and the values that
    /// come from the cluster.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Returns the repository files that the render reads, relative to the repository root.
    pub fn input_files(&self) -> impl Iterator<Item = &str> {
        self.iter_plans().flat_map(SourcePlan::iter_file_paths)
    }

    /// Returns the inputs that are referenced by their own path, and not as part of a directory.
    pub fn iter_named_files(&self) -> impl Iterator<Item = &String> {
        self.iter_inputs().flat_map(|inputs| &inputs.named_paths)
    }

    /// Returns the kustomizations and `Chart.yaml` files that are rendered.
    pub fn iter_rendered_root_files(&self) -> impl Iterator<Item = &String> {
        self.iter_inputs().flat_map(|inputs| &inputs.rendered_roots)
    }

    /// Fails if the render needs Helm or Kustomize, and that program is not on `PATH`.
    pub fn check_tools_installed(&self) -> Result<(), Error> {
        if self.uses_helm() {
            process::find_executable("helm")?;
        }
        if self.uses_kustomize() {
            process::find_executable("kustomize")?;
        }
        Ok(())
    }

    /// Returns whether any source is a kustomization.
    pub fn uses_kustomize(&self) -> bool {
        self.iter_plans()
            .any(|plan| matches!(plan.source_type, SourceType::Kustomize(_)))
    }

    /// Returns whether Helm runs. If so, the output depends on the cluster's capabilities and may
    /// be nondeterministic.
    pub fn uses_helm(&self) -> bool {
        self.iter_plans().any(SourcePlan::uses_helm)
    }

    /// Returns a copy that renders for a cluster with `capabilities`.
    pub fn with_capabilities(&self, capabilities: Arc<Capabilities>) -> Self {
        let mut copy = self.clone();
        Arc::make_mut(&mut copy.context.target).capabilities = Some(capabilities);
        copy
    }

    /// Returns the cluster objects that `resource_refs` and `helm.valuesFrom` refer to.
    pub fn list_required_objects(
        &self,
        resource_refs: &[TemplateResourceRef],
    ) -> Result<Vec<RequiredObject>, Error> {
        values::list_required_objects(self.iter_helm_options(), resource_refs)
    }

    /// Computes the Helm values that come from the cluster, and returns the Secret keys it read.
    ///
    /// `get_object` returns each of the [required objects](Self::list_required_objects), or null
    /// for one that does not exist.
    pub fn load_cluster_values(
        &mut self,
        resource_refs: &[TemplateResourceRef],
        get_object: impl Fn(&ResourceReference) -> Value,
    ) -> Result<Vec<SecretInput>, Error> {
        let template_objects: Vec<_> = resource_refs
            .iter()
            .map(|resource_ref| get_object(&resource_ref.resource))
            .collect();
        self.load_values(resource_refs, &template_objects, get_object)
    }

    /// Prepares a render without a cluster: `helm.valuesFrom` contributes nothing, and every key
    /// that a template reads has the value `stand-in`.
    pub fn load_placeholder_values(
        &mut self,
        resource_refs: &[TemplateResourceRef],
    ) -> Result<(), Error> {
        let template_objects =
            values::build_placeholder_objects(self.iter_helm_options(), resource_refs);
        self.load_values(resource_refs, &template_objects, |_| Value::Null)?;
        Ok(())
    }

    /// Returns a hash of the loaded cluster values, to detect a change.
    ///
    /// The hash would help to guess a secret value, so it must stay in memory.
    pub fn hash_cluster_values(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.cluster_values.hash(&mut hasher);
        hasher.finish()
    }

    /// Renders every source, and returns the manifests in source order.
    pub async fn render_manifests(&self) -> Result<Vec<Manifest>, Error> {
        let mut all_manifests = BoundedManifests::default();
        for (index, PreparedSource { plan, charts }) in self.sources.iter().enumerate() {
            let cluster_values = self.cluster_values.get(index).cloned().unwrap_or_default();
            let mut result =
                renderer::render_source(&self.context, plan, charts, cluster_values).await;
            if plan.has_absolute_paths() {
                result = result
                    .map(make_paths_absolute)
                    .map_err(Error::with_absolute_path);
            }
            all_manifests.try_extend(result?)?;
        }
        Ok(all_manifests.into_vec())
    }

    fn load_values(
        &mut self,
        resource_refs: &[TemplateResourceRef],
        template_objects: &[Value],
        get_values_from_object: impl Fn(&ResourceReference) -> Value,
    ) -> Result<Vec<SecretInput>, Error> {
        let mut all_values = Vec::new();
        let mut secret_inputs = Vec::new();
        for helm in self.iter_helm_options() {
            let expanded_values = values::expand_inline_values(
                helm,
                resource_refs,
                template_objects,
                &mut secret_inputs,
            )?;
            let documents =
                values::read_values_from(helm, &get_values_from_object, &mut secret_inputs)?;
            all_values.push(ClusterValues {
                expanded_values,
                documents,
            });
        }
        self.cluster_values = all_values.into();
        Ok(secret_inputs)
    }

    fn iter_plans(&self) -> impl Iterator<Item = &SourcePlan> {
        self.sources.iter().map(|source| &*source.plan)
    }

    fn iter_inputs(&self) -> impl Iterator<Item = &InputFiles> {
        self.iter_plans().filter_map(|plan| plan.inputs.as_ref())
    }

    fn iter_helm_options(&self) -> impl Iterator<Item = &HelmOptions> {
        self.iter_plans().map(|plan| &plan.source.helm)
    }
}

/// The fingerprint is stored in `status.inputs`, so the order of its parts must not change.
fn compute_fingerprint(target: &RenderTarget, sources: &[PreparedSource]) -> String {
    let mut hasher = FingerprintHasher::new();
    hasher.update(&target.name);
    hasher.update(&target.namespace);
    hasher.update(&target.project);
    for source in sources {
        source.plan.update_fingerprint(&mut hasher);
        for chart in &source.charts {
            hasher.update(chart.format_identity());
        }
    }
    hasher.finish()
}

fn make_paths_absolute(mut manifests: Vec<Manifest>) -> Vec<Manifest> {
    for manifest in &mut manifests {
        manifest.file = format!("/{}", manifest.file).into();
    }
    manifests
}
