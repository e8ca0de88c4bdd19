//! `keymount migrate`.

use std::io::{self, Write};

use tower::BoxError;

use super::CommandOutcome;
use super::cluster::ClusterArgs;
use super::color::{TextStyle, sanitize_text};
use super::output::{OutputFormat, print_json};
use crate::migrate::{MigrationPlan, MigrationStep, ObjectMessage, plan_migration};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:
  keymount migrate
  keymount migrate --values >keymount-values.yaml
  keymount migrate -n shop --format json

It changes nothing, and reads no Secret.",
    mut_arg("namespace", |arg| arg.help("List only this namespace's rejections and restarts [default: all]"))
)]
pub(super) struct MigrateCommand {
    /// Print only the chart values
    #[arg(long)]
    values: bool,
    /// The namespace that keymount will be installed in
    #[arg(
        long,
        value_name = "NAMESPACE",
        default_value = "keymount-system",
        value_parser = parse_namespace
    )]
    into: String,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, thiserror::Error)]
#[error("expected the name of a namespace")]
struct InvalidNamespace;

fn parse_namespace(argument: &str) -> Result<String, InvalidNamespace> {
    if !keymount_api::is_valid_name(argument) {
        return Err(InvalidNamespace);
    }
    Ok(argument.into())
}

impl MigrateCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let client = self.cluster.create_client().await?;
        let mut plan = plan_migration(&client, &self.into).await?;
        if self.values {
            match self.format {
                OutputFormat::Text => {
                    write!(io::stdout(), "{}", serde_saphyr::to_string(&plan.values)?)?
                }
                OutputFormat::Json => print_json(&plan.values)?,
            }
            return Ok(CommandOutcome::Clean);
        }

        if let Some(namespace) = &self.cluster.namespace {
            plan.rejections
                .retain(|message| message.object.namespace == *namespace);
            plan.restarts
                .retain(|message| message.object.namespace == *namespace);
        }
        match self.format {
            OutputFormat::Text => write!(anstream::stdout(), "{}", format_plan(&plan)?)?,
            OutputFormat::Json => print_json(&plan)?,
        }
        Ok(CommandOutcome::from_success(plan.rejections.is_empty()))
    }
}

fn format_plan(plan: &MigrationPlan) -> Result<String, BoxError> {
    if plan.components.is_empty() && plan.rejections.is_empty() {
        return Ok(
            "This cluster runs no Secrets Store CSI Driver, Vault injector or Argo CD.\n".into(),
        );
    }
    let values = serde_saphyr::to_string(&plan.values)?;
    let sections = [
        format_section("Found", plan.components.iter().map(format_object_message)),
        format_section("Chart values", values.lines().map(String::from)),
        format_section(
            "To review",
            plan.notes.iter().map(|note| format!("{note}.")),
        ),
        format_section(
            "Would be rejected",
            plan.rejections.iter().map(format_object_message),
        ),
        format_section(
            "Needs a restart",
            plan.restarts.iter().map(format_object_message),
        ),
        format_section("Steps", format_steps(&plan.steps)),
    ];
    Ok(sections.join("\n"))
}

fn format_section(title: &str, lines: impl IntoIterator<Item = String>) -> String {
    let mut body: String = lines
        .into_iter()
        .map(|line| format!("  {}\n", sanitize_text(line)))
        .collect();
    if body.is_empty() {
        body = "  nothing\n".into();
    }
    format!("{}\n{body}", TextStyle::Bold.apply_to(title))
}

fn format_object_message(entry: &ObjectMessage) -> String {
    format!("{}: {}", entry.object, entry.message)
}

fn format_steps(steps: &[MigrationStep]) -> Vec<String> {
    let mut lines = Vec::new();
    for (number, step) in (1..).zip(steps) {
        lines.push(format!("{number:>2}. {}.", step.description));
        lines.extend(
            step.commands
                .iter()
                .map(|command| format!("      {command}")),
        );
    }
    lines
}
