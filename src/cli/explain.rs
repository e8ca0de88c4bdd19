//! `keymount explain`.

use std::io::{self, Write};

use k8s_openapi::api::core::v1::Pod;
use keymount_api::{describe_error, is_valid_name};
use keymount_policy::explain::{
    CheckResult, CheckState, PodExplanation, VaultChecker, VolumeContents, explain_pod,
};
use keymount_vault::CliClient;
use kube::Api;
use tower::BoxError;

use super::CommandOutcome;
use super::cluster::ClusterArgs;
use super::color::{TextStyle, sanitize_text};
use super::output::{OutputFormat, compute_column_width, print_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount explain pod/api-0 -n shop
  keymount explain pod/api-0 --format json

Vault is configured as for the vault command. Checks that your permissions do not allow are shown as unchecked.")]
pub(super) struct ExplainCommand {
    #[arg(value_name = "pod/NAME", value_parser = parse_pod_name)]
    pod: String,
    /// VAULT_ADDR is the pod's Vault, under another name
    #[arg(long)]
    same_vault: bool,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, thiserror::Error)]
enum ExplainError {
    #[error("expected pod/NAME")]
    InvalidPodName,
    #[error(
        "there is no pod {name} in {namespace}. If the injector rejected it, see \
         `kubectl -n {namespace} get events --field-selector reason=FailedCreate`"
    )]
    PodNotFound { name: String, namespace: String },
}

fn parse_pod_name(argument: &str) -> Result<String, ExplainError> {
    match argument.split_once('/').unwrap_or(("pod", argument)) {
        ("pod" | "pods" | "po", name) if is_valid_name(name) => Ok(name.into()),
        _ => Err(ExplainError::InvalidPodName),
    }
}

impl ExplainCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let client = self.cluster.create_client().await?;
        let pods = Api::<Pod>::default_namespaced(client.clone());
        let Some(pod) = pods
            .get_opt(&self.pod)
            .await
            .map_err(|error| describe_error(&error))?
        else {
            let namespace = client.default_namespace().to_owned();
            return Err(ExplainError::PodNotFound {
                name: self.pod,
                namespace,
            }
            .into());
        };

        let checker = VaultChecker::new(CliClient::from_environment(), self.same_vault);
        let explanation = explain_pod(&client, &pod, &checker).await;
        match self.format {
            OutputFormat::Text => write_explanation(&mut anstream::stdout(), &explanation)?,
            OutputFormat::Json => print_json(&explanation)?,
        }
        Ok(CommandOutcome::from_success(explanation.cause.is_none()))
    }
}

fn write_explanation(output: &mut impl Write, explanation: &PodExplanation) -> io::Result<()> {
    let PodExplanation {
        namespace,
        pod,
        phase,
        cause,
        checks,
        volumes,
    } = explanation;
    let heading = format!("pod/{pod} in {namespace} is {phase}");
    writeln!(output, "{}\n", TextStyle::Bold.apply_to(heading))?;
    for check in checks {
        writeln!(output, "{}", format_check(check, cause.as_ref()).trim_end())?;
    }
    for volume in volumes {
        write_volume(output, volume)?;
    }

    if let Some(cause) = cause {
        let message = sanitize_text(&cause.message);
        let fix = sanitize_text(cause.fix.as_deref().unwrap_or_default());
        writeln!(output, "\n{} {message}", TextStyle::Bold.apply_to("Cause:"))?;
        writeln!(output, "{}   {fix}", TextStyle::Bold.apply_to("Fix:"))
    } else if checks.iter().all(|check| check.state == CheckState::Ok) {
        writeln!(output, "\nEvery check passed.")
    } else {
        writeln!(output, "\nNo check failed, but some could not be run.")
    }
}

/// Formats one check, and marks it if it is the root `cause`.
fn format_check(check: &CheckResult, cause: Option<&CheckResult>) -> String {
    let (label, style) = match check.state {
        CheckState::Broken if cause == Some(check) => ("▶ broken", TextStyle::Red),
        CheckState::Broken => ("  broken", TextStyle::Red),
        CheckState::Unchecked => ("  unchecked", TextStyle::Yellow),
        CheckState::Ok => ("  ok", TextStyle::Green),
    };
    let label = style.apply_to(format!("{label:<11}"));
    format!(
        "{label}  {:<8}  {}",
        check.kind,
        sanitize_text(&check.message)
    )
}

fn write_volume(output: &mut impl Write, volume: &VolumeContents) -> io::Result<()> {
    write!(
        output,
        "\n{}",
        TextStyle::Bold.apply_to(format!("volume {}", volume.name))
    )?;
    for (label, value) in [
        ("class", &volume.class),
        ("changed", &volume.changed_at),
        ("expires", &volume.expires_at),
        ("pod replaced at", &volume.rollout_at),
    ] {
        if let Some(value) = value {
            write!(output, ", {label} {}", sanitize_text(value))?;
        }
    }
    writeln!(output)?;

    let name_width = compute_column_width(volume.items.iter().map(|item| &item.name));
    let source_width = compute_column_width(volume.items.iter().map(|item| &item.source));
    for item in &volume.items {
        let line = format!(
            "  {:<name_width$}  {:<source_width$}  {}",
            item.name, item.source, item.version
        );
        writeln!(output, "{}", sanitize_text(line))?;
    }
    Ok(())
}
