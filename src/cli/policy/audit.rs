//! `keymount policy audit`.

use std::io::Write;

use keymount_policy::audit::{RoleAuditor, find_missing_secrets};
use keymount_policy::finding::Severity;
use keymount_policy::mount_table::MountTable;
use keymount_vault::CliClient;
use serde_json::json;
use tower::BoxError;

use super::input::InputArgs;
use super::report::format_audit;
use crate::cli::CommandOutcome;
use crate::cli::output::{OutputFormat, print_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount policy audit
  keymount policy audit -n shop
  keymount policy audit apps/shop --format json

With no PATH, it reads the cluster. It issues no credential, and shows no value.")]
pub(in crate::cli) struct AuditCommand {
    #[arg(long, default_value = "text")]
    format: OutputFormat,
    #[command(flatten)]
    input: InputArgs,
}

impl AuditCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let vault = CliClient::from_environment()?;
        let mut input = self.input.load_input(Some(&vault)).await?;
        let mount_table = MountTable::read_from_vault(&vault).await?;
        let snapshot = input.read_used_auth_mounts(&vault).await?;

        input.check_allowlist(&mount_table);
        let auditor = RoleAuditor {
            snapshot: &snapshot,
            mount_table: &mount_table,
            namespace_scope: input.namespace_scope.as_ref(),
        };
        input
            .findings
            .extend(auditor.audit_roles(&input.requirements));
        input
            .findings
            .extend(find_missing_secrets(&vault, &mount_table, &input.requirements).await?);

        let findings = input.into_findings();
        match self.format {
            OutputFormat::Text => write!(
                anstream::stdout(),
                "{}",
                format_audit(&findings, snapshot.roles.len())
            )?,
            OutputFormat::Json => print_json(&json!({"findings": findings}))?,
        }
        Ok(CommandOutcome::from_success(
            findings
                .iter()
                .all(|finding| finding.severity == Severity::Note),
        ))
    }
}
