//! `keymount diff`.

use std::io::Write;
use std::sync::Arc;

use keymount_api::application::Application;
use keymount_api::application_status::{GuardFinding, Severity};
use keymount_gitops::{Cluster, ResourceChange, preview_sync};
use keymount_guard::WAIVE_ANNOTATION;
use kube::{Client, ResourceExt};
use serde_json::json;
use tower::BoxError;

use super::CommandOutcome;
use super::color::{TextStyle, sanitize_text};
use super::output::OutputFormat;
use super::target::{self, TargetArgs, TargetOrigin};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount diff overlays/dev -n dev
  keymount diff apps/shop.yaml
  keymount diff app/shop")]
pub(super) struct DiffCommand {
    #[command(flatten)]
    target: TargetArgs,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
}

impl DiffCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let mut target = self.target.resolve_target().await?;
        let client = self.target.cluster.create_client().await?;
        let local_cluster = Arc::new(Cluster::local(client.clone()));
        if let TargetOrigin::File { .. } = target.origin {
            load_live_state(&client, &mut target.application).await;
        }
        if let Some(store) = target.create_directory_status_store(&local_cluster) {
            target.application.status = store.read_status().await?;
        }

        let (context, _) = target.build_context(&local_cluster).await?;
        let (changes, findings) = preview_sync(&context, &target.application.status).await?;
        match self.format {
            OutputFormat::Text => print_text_diff(&changes, &findings)?,
            OutputFormat::Json => print_json_diff(&changes, &findings)?,
        }
        let is_rejected = findings
            .iter()
            .any(|finding| finding.severity == Severity::Error);
        Ok(CommandOutcome::from_success(
            changes.is_empty() && !is_rejected,
        ))
    }
}

/// Gives `application` the metadata and status of its live version, but keeps its own waivers.
async fn load_live_state(client: &Client, application: &mut Application) {
    let live = target::find_application(
        client,
        application.namespace().as_deref(),
        &application.name_any(),
    )
    .await;
    // If the chart is not installed there is no inventory, but the resources can still be compared.
    let Ok(Some(live)) = live else { return };

    let waivers = application.annotations_mut().remove_entry(WAIVE_ANNOTATION);
    application.metadata = live.metadata;
    application.status = live.status;
    application.annotations_mut().remove(WAIVE_ANNOTATION);
    application.annotations_mut().extend(waivers);
}

fn print_text_diff(changes: &[ResourceChange], findings: &[GuardFinding]) -> Result<(), BoxError> {
    let mut stdout = anstream::stdout().lock();
    for change in changes {
        let diff = change.format_unified_diff()?;
        let heading = format!("{} {}", change.action(), change.key);
        writeln!(stdout, "{}", TextStyle::Bold.apply_to(heading))?;
        for line in diff.lines() {
            writeln!(stdout, "{}", style_diff_line(line))?;
        }
    }
    for finding in findings {
        let line = match finding.severity {
            Severity::Error => TextStyle::Red.apply_to(format!("rejected: {finding}")),
            Severity::Warning => TextStyle::Yellow.apply_to(format!("warning: {finding}")),
        };
        writeln!(stdout, "{line}")?;
    }
    Ok(())
}

fn style_diff_line(line: &str) -> String {
    match line.as_bytes().first() {
        Some(b'+') => TextStyle::Green.apply_to(line),
        Some(b'-') => TextStyle::Red.apply_to(line),
        Some(b'@') => TextStyle::Dim.apply_to(line),
        _ => sanitize_text(line),
    }
}

fn print_json_diff(changes: &[ResourceChange], findings: &[GuardFinding]) -> Result<(), BoxError> {
    let mut entries = Vec::new();
    for change in changes {
        entries.push(json!({
            "action": change.action().as_str(),
            "kind": change.key.kind,
            "namespace": change.key.namespace,
            "name": change.key.name,
            "diff": change.format_unified_diff()?,
        }));
    }
    let report = json!({"changes": entries, "findings": findings});
    writeln!(anstream::stdout().lock(), "{report:#}")?;
    Ok(())
}
