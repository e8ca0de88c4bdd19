//! `keymount status`.

use std::io::{self, BufWriter, Write};

use keymount_api::application::Application;
use keymount_api::application_status::{HealthStatus, ResourceStatus, SyncStatus};
use keymount_gitops::{ApplicationId, TreeNode, build_application_tree, is_child_resource};
use kube::ResourceExt;
use serde_json::{Value, json};
use tower::BoxError;

use super::CommandOutcome;
use super::cluster::ClusterArgs;
use super::color::{TextStyle, sanitize_text};
use super::output::{OutputFormat, compute_column_width};
use super::target::list_applications;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount status
  keymount status shop
  keymount status --format json")]
pub(super) struct StatusCommand {
    /// Only this Application, with its descendants and its objects
    name: Option<String>,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl StatusCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let client = self.cluster.create_client().await?;
        let namespace = self.cluster.namespace.as_deref();
        let name = self
            .name
            .as_deref()
            .map(|name| name.trim_start_matches("app/"));
        let mut applications = list_applications(&client, namespace, name).await?;
        if name.is_some() && applications.iter().any(has_child_applications) {
            applications = list_applications(&client, namespace, None).await?;
        }
        let tree = build_application_tree(&applications, name);
        if let Some(name) = name
            && tree.is_empty()
        {
            return Err(format!("there is no Application {name:?}").into());
        }

        let mut stdout = BufWriter::new(anstream::stdout().lock());
        match self.format {
            OutputFormat::Json => {
                let entries: Vec<_> = tree.iter().map(build_json_entry).collect();
                writeln!(stdout, "{:#}", json!({"applications": entries}))?;
            }
            OutputFormat::Text if tree.is_empty() => writeln!(stdout, "no Applications")?,
            OutputFormat::Text => {
                write_application_table(&mut stdout, &tree)?;
                if name.is_some() {
                    for root in tree.iter().filter(|node| node.depth == 0) {
                        write_resource_table(&mut stdout, &root.application.status.resources)?;
                    }
                }
            }
        }
        stdout.flush()?;
        Ok(CommandOutcome::from_success(
            tree.iter().all(|node| node.application.status.is_ready()),
        ))
    }
}

fn has_child_applications(application: &Application) -> bool {
    application
        .status
        .resources
        .iter()
        .any(|resource| is_child_resource(&resource.key))
}

fn build_json_entry(
    TreeNode {
        application,
        parent,
        ..
    }: &TreeNode,
) -> Value {
    json!({
        "namespace": application.namespace(),
        "name": application.name_any(),
        "parent": parent,
        "status": application.status,
    })
}

fn write_application_table(output: &mut impl Write, tree: &[TreeNode]) -> io::Result<()> {
    let labels: Vec<_> = tree.iter().map(format_tree_label).collect();
    let width = compute_column_width(&labels).max("APPLICATION".len());
    let heading = format!(
        "{:<width$}  SYNC       HEALTH       REVISION",
        "APPLICATION"
    );
    writeln!(output, "{}", TextStyle::Bold.apply_to(heading))?;

    for (node, label) in tree.iter().zip(labels) {
        let status = &node.application.status;
        let sync = format_sync_cell(status.sync.status);
        let health = format_health_cell(Some(status.health.status));
        let revision = sanitize_text(status.sync.revisions.abbreviate_revision());
        writeln!(output, "{label:<width$}  {sync}  {health}  {revision}")?;

        let indent = "  ".repeat(node.depth + 1);
        for condition in status.iter_reportable_conditions() {
            let line = format!("{}: {}", condition.reason, condition.message);
            writeln!(output, "{indent}{}", TextStyle::Dim.apply_to(line))?;
        }
    }
    Ok(())
}

fn format_tree_label(node: &TreeNode) -> String {
    let id = ApplicationId::from_application(node.application);
    match node.depth {
        0 => id.to_string(),
        depth => format!("{}└ {id}", "  ".repeat(depth - 1)),
    }
}

fn write_resource_table(output: &mut impl Write, resources: &[ResourceStatus]) -> io::Result<()> {
    let labels: Vec<_> = resources
        .iter()
        .map(|resource| sanitize_text(&resource.key))
        .collect();
    let width = compute_column_width(&labels).max("OBJECT".len());
    let heading = format!("{:<width$}  SYNC       HEALTH", "OBJECT");
    writeln!(output, "\n{}", TextStyle::Bold.apply_to(heading))?;

    for (resource, label) in resources.iter().zip(labels) {
        let sync = format_sync_cell(resource.status);
        let health = format_health_cell(resource.health.as_ref().map(|health| health.status));
        let details = sanitize_text(resource.format_details());
        writeln!(output, "{label:<width$}  {sync}  {health}  {details}")?;
    }
    Ok(())
}

fn format_sync_cell(status: SyncStatus) -> String {
    let style = if status == SyncStatus::Synced {
        TextStyle::Green
    } else {
        TextStyle::Yellow
    };
    style.apply_to(format!("{:<9}", status.as_str()))
}

fn format_health_cell(status: Option<HealthStatus>) -> String {
    let style = match status {
        None | Some(HealthStatus::Healthy) => TextStyle::Green,
        Some(HealthStatus::Degraded | HealthStatus::Unknown) => TextStyle::Red,
        Some(_) => TextStyle::Yellow,
    };
    style.apply_to(format!("{:<11}", status.map_or("", HealthStatus::as_str)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_with_headings_when_names_are_short() {
        let application =
            serde_json::from_value(json!({"metadata": {"namespace": "a", "name": "b"}})).unwrap();
        let mut output = Vec::new();
        write_application_table(
            &mut output,
            &[TreeNode {
                application: &application,
                parent: None,
                depth: 0,
            }],
        )
        .unwrap();

        let table = anstream::adapter::strip_str(str::from_utf8(&output).unwrap()).to_string();
        let find_column = |word| table.lines().find_map(|line| line.find(word)).unwrap();
        assert_eq!(find_column("SYNC"), find_column("Unknown"));
    }
}
