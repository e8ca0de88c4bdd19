//! `keymount extract`.

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

use keymount_vault::CliClient;
use tower::BoxError;

use super::CommandOutcome;
use super::color::{TextStyle, sanitize_text};
use super::output::{OutputFormat, print_json};
use crate::extract::{
    ExtractOptions, ExtractionPlan, ExtractionReport, RequiredRole, ValueLocation,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount extract apps/shop
  keymount extract apps/shop --write --prefix kv/prod

Vault is configured as for the vault command: VAULT_ADDR, VAULT_TOKEN or ~/.vault-token, VAULT_CACERT and related variables.")]
pub(super) struct ExtractCommand {
    /// The files and directories that may be changed
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Store the values and change the files, instead of showing the plan
    #[arg(long)]
    write: bool,
    /// A path in a KV engine. Values are stored at PREFIX/<namespace>/<object's name>
    #[arg(long, default_value = "secret", value_parser = parse_prefix)]
    prefix: String,
    /// The namespace of objects that specify none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
}

#[derive(Debug, thiserror::Error)]
#[error("it must be a path such as kv/prod, of letters, digits, `_`, `.` and `-`")]
struct InvalidPrefix;

fn parse_prefix(argument: &str) -> Result<String, InvalidPrefix> {
    let is_valid_segment = |segment: &str| {
        !segment.trim_matches('.').is_empty()
            && segment
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    let path = argument.trim_matches('/');
    if !path.split('/').all(is_valid_segment) {
        return Err(InvalidPrefix);
    }
    Ok(path.into())
}

impl ExtractCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let options = ExtractOptions {
            prefix: self.prefix,
            namespace: self.namespace,
        };
        let mut plan = ExtractionPlan::from_paths(&self.paths, &options).await?;
        if self.write && !plan.is_empty() {
            plan.apply_changes(&CliClient::from_environment()?).await?;
        }

        let report = &plan.report;
        match self.format {
            OutputFormat::Text => write!(anstream::stdout(), "{}", format_report(report))?,
            OutputFormat::Json => print_json(report)?,
        }
        let is_complete = report.manual.is_empty() && (report.written || report.moves.is_empty());
        Ok(CommandOutcome::from_success(is_complete))
    }
}

fn format_report(report: &ExtractionReport) -> String {
    let moves = report.moves.iter().map(|value| {
        format!(
            "{} -> {}",
            format_location(&value.subject),
            value.to.join(", ")
        )
    });
    let manual_steps = report
        .manual
        .iter()
        .map(|manual| format!("{}\n    {}", format_location(&manual.subject), manual.step));

    let mut text = String::new();
    append_section(
        &mut text,
        if report.written {
            "Moved to Vault"
        } else {
            "To move to Vault"
        },
        moves,
    );
    append_section(
        &mut text,
        if report.written {
            "Changed"
        } else {
            "To change"
        },
        &report.files,
    );
    append_section(&mut text, "Manual steps", manual_steps);
    append_section(
        &mut text,
        "These comments repeat a value, and stay as they are",
        &report.comments,
    );
    for role in &report.roles {
        append_role_section(&mut text, role, report.written);
    }
    append_section(
        &mut text,
        "These containers have no `command`, so the injector will read it from their \
         image's registry",
        &report.without_command,
    );
    text + select_advice(report) + "\n"
}

fn format_location(
    ValueLocation {
        file,
        line,
        kind,
        name,
        key,
        ..
    }: &ValueLocation,
) -> String {
    format!("{file}:{line}: {kind} {name} {key}")
        .trim_end()
        .into()
}

/// Appends a title, indented `lines` and a blank line. Appends nothing if there are no lines.
fn append_section(text: &mut String, title: &str, lines: impl IntoIterator<Item = impl Display>) {
    let body: String = lines
        .into_iter()
        .map(|line| format!("  {}\n", sanitize_text(line)))
        .collect();
    if !body.is_empty() {
        *text += &format!("{}\n{body}\n", TextStyle::Bold.apply_to(title));
    }
}

fn append_role_section(text: &mut String, role: &RequiredRole, is_written: bool) {
    let title = format!(
        "The Vault role {}, bound to the service account {} in {}, needs",
        role.name, role.service_account, role.namespace
    );
    let rules = role.paths.iter().map(|path| {
        if is_written {
            format!("path \"{path}\" {{ capabilities = [\"read\"] }}")
        } else {
            format!("read {path}")
        }
    });
    append_section(text, &title, rules);
}

fn select_advice(report: &ExtractionReport) -> &'static str {
    if report.written {
        "Before you deploy, create these roles, as `keymount policy apply` does.\n\
         The old values are still in git's history: rotate them."
    } else if !report.moves.is_empty() {
        "Nothing has changed. Add --write to do this. \
         The old values will stay in git's history, so plan to rotate them."
    } else if report.manual.is_empty() {
        "Nothing to extract."
    } else {
        "Nothing else can be moved automatically. \
         These values will stay in git's history, so plan to rotate them."
    }
}
