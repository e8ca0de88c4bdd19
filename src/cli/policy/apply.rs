//! `keymount policy apply`.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Write};

use keymount_policy::apply::{read_snapshot, write_changes};
use keymount_policy::desired_state::{DesiredRole, derive_roles};
use keymount_policy::diff::{ChangeAction, ChangePlanner, RoleChange};
use keymount_policy::finding::{Finding, FindingKind, Severity};
use keymount_policy::mount_table::MountTable;
use keymount_policy::snapshot::VaultSnapshot;
use keymount_vault::CliClient;
use serde_json::json;
use tower::BoxError;

use super::input::{InputArgs, PolicyInput};
use super::report::{format_changes, format_findings};
use crate::cli::CommandOutcome;
use crate::cli::output::{OutputFormat, format_count, print_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount policy apply .
  keymount policy apply apps/shop -n shop --dry-run
  keymount policy apply . --limits /etc/keymount/limits.yaml --yes

Vault is configured as for the vault command: VAULT_ADDR, VAULT_TOKEN or ~/.vault-token, VAULT_CACERT and related variables.")]
pub(in crate::cli) struct ApplyCommand {
    /// Apply the changes without confirmation
    #[arg(short, long)]
    yes: bool,
    /// Only show the changes
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Adopt roles and policies that were created manually, or from another source
    #[arg(long)]
    adopt: bool,
    /// Remove what appears unused, even though some workloads or classes were skipped
    #[arg(long)]
    partial: bool,
    /// The source name that is recorded in the policies from these files [default: their repository
    /// and path]
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    #[arg(long, default_value = "text")]
    format: OutputFormat,
    #[command(flatten)]
    input: InputArgs,
}

impl ApplyCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        self.input.require_explicit_input()?;
        let vault = CliClient::from_environment()?;
        let mut input = self.input.load_input(Some(&vault)).await?;
        let source = match &self.source {
            Some(source) => source.clone(),
            None => self.input.derive_source_name().await?,
        };
        let mount_table = MountTable::read_from_vault(&vault).await?;
        let jwt_mounts = VaultSnapshot::read_auth_mounts(&vault)
            .await?
            .list_jwt_mounts();

        input.check_allowlist(&mount_table);
        let roles = derive_roles(
            &input.requirements,
            &mount_table,
            &jwt_mounts,
            &mut input.findings,
        );
        let changes = if input.findings.iter().any(Finding::blocks_apply) {
            // Some roles are missing, and the diff would show them as deleted.
            Vec::new()
        } else {
            self.plan_changes(&vault, &roles, &source, &mut input.findings)
                .await?
        };
        self.validate_changes(&changes, &mount_table, &mut input);

        let has_allowlist = input.allowlist.is_some();
        let findings = input.into_findings();
        if self.format == OutputFormat::Text {
            write!(
                anstream::stdout(),
                "{}{}",
                format_changes(&changes, has_allowlist),
                format_findings(&findings)
            )?;
        }

        let is_blocked = findings.iter().any(Finding::blocks_apply);
        let is_approved =
            !is_blocked && !changes.is_empty() && self.confirm_changes(&vault, changes.len())?;
        if is_approved {
            // Vault can have changed while the prompt was open.
            if !self.yes
                && changes
                    != self
                        .plan_changes(&vault, &roles, &source, &mut Vec::new())
                        .await?
            {
                return Err("Vault has changed since the diff was shown. Run this again".into());
            }
            write_changes(&vault, &changes).await.map_err(|error| {
                format!("{error}. Some changes may have been applied; run this again for the rest")
            })?;
        }

        let role_count = format_count(changes.len(), "role");
        let mut stdout = io::stdout();
        match self.format {
            OutputFormat::Json => print_json(&json!({
                "source": source,
                "applied": is_approved,
                "changes": changes,
                "findings": findings,
            }))?,
            OutputFormat::Text if is_blocked => writeln!(stdout, "Nothing has changed.")?,
            OutputFormat::Text if changes.is_empty() => writeln!(stdout, "Vault is up to date.")?,
            OutputFormat::Text if is_approved => writeln!(stdout, "Changed {role_count}.")?,
            OutputFormat::Text => {
                writeln!(
                    stdout,
                    "Nothing has changed. To change {role_count} without confirmation, pass --yes."
                )?;
            }
        }
        let has_errors = findings
            .iter()
            .any(|finding| finding.severity == Severity::Error);
        Ok(CommandOutcome::from_success(
            (is_approved || changes.is_empty()) && !has_errors,
        ))
    }

    /// Compares `roles` with Vault, and returns the changes that make Vault match them.
    async fn plan_changes(
        &self,
        vault: &CliClient,
        roles: &[DesiredRole],
        source: &str,
        findings: &mut Vec<Finding>,
    ) -> Result<Vec<RoleChange>, BoxError> {
        let mut snapshot = read_snapshot(vault, roles, source).await?;
        let run_planner = |snapshot: &VaultSnapshot, findings: &mut Vec<Finding>| {
            ChangePlanner {
                snapshot,
                source,
                adopt: self.adopt,
            }
            .plan_changes(roles, findings)
        };

        // Other roles can list a policy that is about to change, so their auth mounts are read in
        // full.
        let draft = run_planner(&snapshot, &mut Vec::new());
        let affected_mounts: BTreeSet<_> = draft
            .iter()
            .filter(|change| change.action != ChangeAction::Create)
            .map(|change| change.mount.as_str())
            .collect();
        if !affected_mounts.is_empty() {
            snapshot.read_all_roles(vault, affected_mounts).await?;
        }
        Ok(run_planner(&snapshot, findings))
    }

    /// Adds findings for changes that may break a skipped workload, or that violate the allowlist.
    fn validate_changes(
        &self,
        changes: &[RoleChange],
        mount_table: &MountTable,
        input: &mut PolicyInput,
    ) {
        // A class that still exists can be mounted by a workload that was not read.
        let removes_role_of_class = changes.iter().any(|change| {
            matches!(change.action, ChangeAction::Delete | ChangeAction::Release)
                && input.requirements.unused_class_roles.contains(&change.role)
        });
        let may_remove_needed_access = input.findings.iter().any(Finding::may_hide_requirements)
            && changes.iter().any(RoleChange::removes_access);
        if !self.partial && (removes_role_of_class || may_remove_needed_access) {
            let message = "this removes permissions that skipped workloads may need. \
                           Fix that, or pass --partial";
            input
                .findings
                .push(Finding::new(FindingKind::Incomplete, message));
        }

        if let Some(allowlist) = &input.allowlist {
            for change in changes {
                input
                    .findings
                    .extend(allowlist.check_added_namespaces(change, mount_table));
            }
        }
    }

    /// Returns whether `--yes` was given, or the user confirms at an interactive prompt.
    fn confirm_changes(&self, vault: &CliClient, role_count: usize) -> io::Result<bool> {
        if self.yes {
            return Ok(true);
        }
        if self.dry_run || self.format != OutputFormat::Text || !io::stdin().is_terminal() {
            return Ok(false);
        }
        eprint!(
            "Change {} at {}? [y/N] ",
            format_count(role_count, "role"),
            vault.address()
        );
        let mut response = String::new();
        io::stdin().read_line(&mut response)?;
        Ok(matches!(
            response.trim().to_lowercase().as_str(),
            "y" | "yes"
        ))
    }
}
