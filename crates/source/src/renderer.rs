//! Renders one source. Helm and Kustomize run in a sandbox, on a private copy of their inputs.

use std::path::Path;
use std::process::Output;
use std::sync::Arc;

use tempfile::TempDir;

use crate::charts::{ChartArchive, ResolvedChart};
use crate::directory;
use crate::error::{Error, ToolError};
use crate::input_files::ByteBudget;
use crate::manifest::Manifest;
use crate::process::{self, ChildProcess, ToolInvocation};
use crate::resources::{RenderResources, run_blocking};
use crate::sandbox::RendererSandbox;
use crate::source_plan::{SourcePlan, SourceType};
use crate::stderr_redaction::summarize_failure;
use crate::target::RenderTarget;
use crate::values::ClusterValues;

/// The settings that all sources of one Application share.
#[derive(Clone)]
pub(crate) struct RenderContext {
    pub(crate) resources: Arc<RenderResources>,
    pub(crate) target: Arc<RenderTarget>,
    pub(crate) require_sandbox: bool,
}

/// The private directories of one renderer process.
struct RendererDirectories {
    inputs: TempDir,
    /// Holds Helm values, and is the process's home and temporary directory.
    tmpfs: TempDir,
}

/// A renderer that has been spawned, and is waiting for its stdin.
struct RendererProcess {
    tool: &'static str,
    child: ChildProcess,
    stdin: Vec<u8>,
    directories: RendererDirectories,
}

/// Returns the manifests of `plan`. `charts` has one element per entry of `plan.chart_downloads`.
pub(crate) async fn render_source(
    context: &RenderContext,
    plan: &Arc<SourcePlan>,
    charts: &[ResolvedChart],
    cluster_values: ClusterValues,
) -> Result<Vec<Manifest>, Error> {
    let plan = plan.clone();
    if let SourceType::Directory(_) = plan.source_type {
        let _permit = context.resources.parser_permits.acquire().await;
        return run_blocking(move || collect_manifests(&plan, &[])).await;
    }

    let mut budget = ByteBudget::new();
    let mut archives = Vec::new();
    for chart in charts {
        archives.push(chart.fetch_archive(&mut budget).await?);
    }

    let _permit = context.resources.renderer_permits.acquire().await;
    let RendererProcess {
        tool,
        child,
        stdin,
        directories,
    } = {
        let context = context.clone();
        let plan = plan.clone();
        run_blocking(move || spawn_renderer(&context, &plan, &archives, cluster_values, budget))
            .await?
    };
    let output = child
        .wait_with_output(&stdin)
        .await
        .map_err(|reason| Error::Tool { tool, reason })?;
    run_blocking(move || process_output(&plan, tool, &output, directories)).await
}

fn spawn_renderer(
    context: &RenderContext,
    plan: &SourcePlan,
    archives: &[ChartArchive],
    cluster_values: ClusterValues,
    mut budget: ByteBudget,
) -> Result<RendererProcess, Error> {
    let directories = RendererDirectories {
        inputs: context.resources.disk.create_subdirectory()?,
        tmpfs: context.resources.tmpfs.create_subdirectory()?,
    };
    let input_directory = directories.inputs.path();
    let tmpfs_directory = directories.tmpfs.path();
    stage_inputs(plan, archives, input_directory, &mut budget)?;

    let ToolInvocation {
        tool,
        arguments,
        stdin,
    } = match &plan.source_type {
        SourceType::Helm(release) => release.prepare_invocation(
            &plan.source.helm,
            &context.target,
            cluster_values,
            input_directory,
            tmpfs_directory,
            &mut budget,
        )?,
        SourceType::Kustomize(build) => {
            build.prepare_invocation(&context.target, input_directory)?
        }
        SourceType::Directory(_) => unreachable!("a directory source needs no renderer"),
    };

    let program = process::find_executable(tool)?;
    let mut command = process::build_isolated_command(&program);
    command
        .args(arguments)
        .current_dir(input_directory)
        .env("HOME", tmpfs_directory)
        .env("TMPDIR", tmpfs_directory);

    let mut executables = vec![program];
    if plan.uses_helm() {
        executables.push(process::find_executable("helm")?);
    }
    let sandbox = RendererSandbox {
        executables: &executables,
        input_directory,
        scratch_directory: tmpfs_directory,
        is_required: context.require_sandbox,
    };
    let child = sandbox.spawn_process(tool, &mut command)?;
    Ok(RendererProcess {
        tool,
        child,
        stdin,
        directories,
    })
}

fn stage_inputs(
    plan: &SourcePlan,
    archives: &[ChartArchive],
    root: &Path,
    budget: &mut ByteBudget,
) -> Result<(), Error> {
    if let Some(inputs) = &plan.inputs {
        inputs.stage_files(root, budget)?;
    }
    for (download, archive) in plan.chart_downloads.iter().zip(archives) {
        archive.stage_at(&root.join(&download.destination), budget)?;
    }
    // The links come last, so that extracting a chart cannot write through one.
    if let Some(inputs) = &plan.inputs {
        inputs.stage_symlinks(root)?;
    }
    Ok(())
}

/// Returns the manifests of a renderer that succeeded, or the redacted error of one that failed.
fn process_output(
    plan: &SourcePlan,
    tool: &'static str,
    output: &Output,
    directories: RendererDirectories,
) -> Result<Vec<Manifest>, Error> {
    drop(directories.tmpfs);
    if output.status.success() {
        return collect_manifests(plan, &output.stdout);
    }
    let source_directory = match &plan.source_type {
        SourceType::Helm(release) => &release.chart_directory,
        SourceType::Directory(_) | SourceType::Kustomize(_) => &plan.source.path,
    };
    let summary = summarize_failure(output, directories.inputs.path(), source_directory);
    Err(Error::Tool {
        tool,
        reason: ToolError::Render(summary),
    })
}

/// Parses the `stdout` of a renderer, or the files of a directory source.
fn collect_manifests(plan: &SourcePlan, stdout: &[u8]) -> Result<Vec<Manifest>, Error> {
    match &plan.source_type {
        SourceType::Directory(files) => match &plan.inputs {
            Some(inputs) => directory::read_manifests(&inputs.tree, files),
            None => Ok(Vec::new()),
        },
        SourceType::Helm(release) => release.parse_output(stdout),
        SourceType::Kustomize(build) => build.parse_output(stdout),
    }
}
