//! `keymount policy who`.

use std::io::Write;

use keymount_policy::finding::Finding;
use keymount_policy::mount_table::MountTable;
use keymount_policy::path_access::find_path_access;
use keymount_vault::{CliClient, VaultRequest};
use serde_json::json;
use tower::BoxError;

use super::input::InputArgs;
use super::report::{format_access_table, format_findings};
use crate::cli::CommandOutcome;
use crate::cli::output::{OutputFormat, print_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount policy who secret/shop/db
  keymount policy who database/creds/shop apps/ --format json

With no PATH, it reads the cluster.")]
pub(in crate::cli) struct WhoCommand {
    /// The path as written in a manifest. A trailing slash means a LIST request
    #[arg(value_name = "VAULT_PATH")]
    path: String,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
    #[command(flatten)]
    input: InputArgs,
}

impl WhoCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let method = if self.path.ends_with('/') {
            "LIST"
        } else {
            "GET"
        };
        let request = VaultRequest::new(method, &self.path, None)?;
        let vault = CliClient::from_environment()?;
        let input = self.input.load_input(Some(&vault)).await?;
        let mount_table = MountTable::read_from_vault(&vault).await?;
        let snapshot = input.read_used_auth_mounts(&vault).await?;

        let (path, readers) =
            find_path_access(&request, &input.requirements, &snapshot, &mount_table);
        let findings = input.into_findings();
        match self.format {
            OutputFormat::Text => {
                write!(anstream::stderr(), "{}", format_findings(&findings))?;
                write!(
                    anstream::stdout(),
                    "{}",
                    format_access_table(&path, &readers)
                )?;
            }
            OutputFormat::Json => {
                print_json(&json!({"path": path, "readers": readers, "findings": findings}))?
            }
        }
        Ok(CommandOutcome::from_success(
            !findings.iter().any(Finding::blocks_apply),
        ))
    }
}
