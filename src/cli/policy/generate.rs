//! `keymount policy generate`.

use std::io::{self, Write};

use keymount_policy::desired_state::derive_roles;
use keymount_policy::finding::Finding;
use keymount_policy::mount_table::{MountTable, is_engine_independent};
use keymount_policy::output::{format_hcl, format_json, format_terraform};
use keymount_policy::requirements::AccessRequirements;
use keymount_policy::snapshot::VaultSnapshot;
use keymount_vault::{CliClient, CliClientError, EngineMount, EngineType};
use tower::BoxError;

use super::input::InputArgs;
use super::report::format_findings;
use crate::cli::CommandOutcome;
use crate::cli::color::sanitize_text;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount policy generate .
  keymount policy generate apps/shop -n shop --kv secret=2 --format terraform > shop.tf
  keymount policy generate --from-cluster --format json

KV versions are read from the Vault at VAULT_ADDR, unless --kv specifies them.")]
pub(in crate::cli) struct GenerateCommand {
    #[arg(long, default_value = "hcl")]
    format: PolicyFormat,
    /// A KV mount and its version, such as secret=2. Vault is then not contacted
    #[arg(long, value_name = "MOUNT=VERSION", value_parser = parse_kv_mount, value_delimiter = ',')]
    kv: Vec<EngineMount>,
    /// An auth mount of the type jwt, for when Vault is not contacted
    #[arg(long, value_name = "MOUNT")]
    jwt: Vec<String>,
    /// Print only this role and its policy
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    #[command(flatten)]
    input: InputArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum PolicyFormat {
    #[value(alias = "text")]
    Hcl,
    /// For the Vault provider
    Terraform,
    Json,
}

#[derive(Debug, thiserror::Error)]
enum GenerateError {
    #[error("it must be a mount and 1 or 2, such as secret=2")]
    InvalidKvMount,
    #[error(
        "the rule for {path} depends on its engine. \
         Set VAULT_ADDR, or pass --kv {mount}=2, or --kv {mount}=1 for any other engine"
    )]
    UnknownEngine { path: String, mount: String },
    #[error("no workload logs in as {name}")]
    UnusedRole { name: String },
}

fn parse_kv_mount(argument: &str) -> Result<EngineMount, GenerateError> {
    let (mount, engine) = match argument.rsplit_once('=') {
        Some((mount, "1")) => (mount, EngineType::Kv1),
        Some((mount, "2")) => (mount, EngineType::Kv2),
        _ => return Err(GenerateError::InvalidKvMount),
    };
    Ok(EngineMount {
        prefix: format!("{}/", mount.trim_matches('/')),
        engine,
    })
}

impl GenerateCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        self.input.require_explicit_input()?;
        let vault = self.create_optional_client()?;
        let mut input = self.input.load_input(vault.as_ref()).await?;
        let (mount_table, jwt_mounts) = if let Some(vault) = &vault {
            let mount_table = MountTable::read_from_vault(vault).await?;
            (
                mount_table,
                VaultSnapshot::read_auth_mounts(vault)
                    .await?
                    .list_jwt_mounts(),
            )
        } else {
            let mount_table = MountTable::from_kv_mounts(self.kv);
            check_engines_known(&input.requirements, &mount_table)?;
            (mount_table, self.jwt)
        };

        input.check_allowlist(&mount_table);
        let mut roles = derive_roles(
            &input.requirements,
            &mount_table,
            &jwt_mounts,
            &mut input.findings,
        );
        let findings = input.into_findings();
        let is_blocked = findings.iter().any(Finding::blocks_apply);
        if is_blocked {
            // Given only some of the roles, Terraform would delete the others.
            roles.clear();
        } else if let Some(name) = self.role {
            roles.retain(|role| role.name.eq_ignore_ascii_case(&name));
            if roles.is_empty() {
                return Err(GenerateError::UnusedRole { name }.into());
            }
        }

        let text = match self.format {
            PolicyFormat::Hcl => format_hcl(&roles),
            PolicyFormat::Terraform => format_terraform(&roles),
            PolicyFormat::Json => format!("{:#}\n", format_json(&roles, &findings)),
        };
        if self.format != PolicyFormat::Json {
            write!(anstream::stderr(), "{}", format_findings(&findings))?;
        }
        io::stdout().write_all(text.as_bytes())?;
        Ok(CommandOutcome::from_success(!is_blocked))
    }

    /// Returns `None` if `--kv` is given or `VAULT_ADDR` is not set.
    fn create_optional_client(&self) -> Result<Option<CliClient>, CliClientError> {
        if !self.kv.is_empty() {
            return Ok(None);
        }
        match CliClient::from_environment() {
            Ok(client) => Ok(Some(client)),
            Err(CliClientError::MissingAddress) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Fails if the rule for a path depends on an engine that is not in `mount_table`.
fn check_engines_known(
    requirements: &AccessRequirements,
    mount_table: &MountTable,
) -> Result<(), GenerateError> {
    for requirement in &requirements.resolved {
        let path = &requirement.request.path;
        if mount_table.find_mount(path).is_none() && !is_engine_independent(path) {
            let mount = path.split('/').next().unwrap_or_default();
            return Err(GenerateError::UnknownEngine {
                path: sanitize_text(path),
                mount: sanitize_text(mount),
            });
        }
    }
    Ok(())
}
