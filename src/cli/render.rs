//! `keymount render`.

use std::sync::Arc;
use std::time::Instant;

use keymount_gitops::{
    ApplicationContext, Cluster, ClusterValues, ValidatedSpec, build_render_target,
};
use keymount_source::SourceAccess;
use kube::ResourceExt;
use tower::BoxError;

use super::CommandOutcome;
use super::output::{OutputFormat, print_objects};
use super::target::{ResolvedTarget, TargetArgs, TargetOrigin};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount render overlays/prod
  keymount render charts/api -f prod.yaml
  keymount render apps/shop.yaml")]
pub(super) struct RenderCommand {
    #[command(flatten)]
    target: TargetArgs,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
}

impl RenderCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let target = self.target.resolve_target().await?;
        let spec = ValidatedSpec::parse(&target.application.spec)?;
        let render_target = build_render_target(&target.application.name_any(), &spec, None);
        let context = self.build_cluster_context(&target).await?;
        let access = match &context {
            Some(context) => context.access.clone(),
            None => SourceAccess::for_local_user(),
        };
        let mut render = target
            .sources
            .resolve_sources(&spec.sources, render_target, &access, Instant::now())
            .await?;

        let resource_refs = &spec.raw.template_resource_refs;
        let mut cluster_values = ClusterValues::default();
        if let Some(context) = context {
            render = render.with_capabilities(context.client.cluster.fetch_capabilities().await?);
            cluster_values = ClusterValues::fetch(&context, &mut render, &mut Vec::new()).await?;
        } else if !render.list_required_objects(resource_refs)?.is_empty() {
            eprintln!(
                "Values from the cluster are omitted or replaced by placeholders. \
                 `render app/NAME` reads them."
            );
            render.load_placeholder_values(resource_refs)?;
        }

        let mut manifests = cluster_values.render_manifests(&render).await?;
        for manifest in &mut manifests {
            cluster_values.taint.redact_object(&mut manifest.object);
        }
        print_objects(
            manifests.into_iter().map(|manifest| manifest.object),
            self.format,
        )?;
        Ok(CommandOutcome::Clean)
    }

    /// Returns `None` for a directory or a file, which are rendered offline.
    async fn build_cluster_context(
        &self,
        target: &ResolvedTarget,
    ) -> Result<Option<Arc<ApplicationContext>>, BoxError> {
        let TargetOrigin::Cluster = target.origin else {
            return Ok(None);
        };
        let local_cluster = Arc::new(Cluster::local(self.target.cluster.create_client().await?));
        let (context, _) = target.build_context(&local_cluster).await?;
        Ok(Some(context))
    }
}
