//! `keymount check`.

mod report;

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use keymount_guard::Severity;
use keymount_plan::VaultConfig;
use keymount_policy::path_allowlist::PathAllowlist;
use tower::BoxError;

use super::CommandOutcome;
use super::output::print_json;
use crate::repo::WorkingTree;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  keymount check .
  keymount check apps/shop.yaml --format github
  keymount check . --limits /etc/keymount/limits.yaml
  keymount check . --vault-address https://vault.vault.svc:8200

With --vault-address, classes and pods are also validated against the other --vault-… flags, as on a node.")]
pub(super) struct CheckCommand {
    /// Files, directories, charts, kustomizations and Applications
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    #[arg(long, default_value = "text")]
    format: ReportFormat,
    /// The Vault path prefixes that each namespace may request
    #[arg(long, value_name = "FILE", env = "KEYMOUNT_LIMITS")]
    limits: Option<PathBuf>,
    /// For --limits, the namespace of objects that specify none
    #[arg(short = 'n', long = "namespace", value_name = "NAMESPACE")]
    default_namespace: Option<String>,
    #[command(flatten)]
    vault: VaultConfig,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ReportFormat {
    Text,
    Json,
    Sarif,
    /// Annotations, for GitHub Actions
    Github,
}

impl CheckCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        let tree = WorkingTree::open(&self.paths).await?;
        let vault_config = self.vault.or_unrestricted();
        let mut findings = tree.check_manifests(&vault_config);
        if let Some(path) = &self.limits {
            let allowlist = PathAllowlist::from_file(path)?;
            let violations = allowlist.check_manifests(
                &tree.entries,
                &vault_config,
                self.default_namespace.as_deref(),
            );
            findings.extend(tree.locate_findings(&violations));
            findings.sort();
        }

        // The process is about to exit, and freeing a large tree takes a tenth as long as checking
        // it.
        let tree = ManuallyDrop::new(tree);
        match self.format {
            ReportFormat::Text => {
                anstream::stdout().write_all(report::format_text(&findings, &tree).as_bytes())?
            }
            ReportFormat::Json => print_json(&report::JsonReport {
                findings: &findings,
            })?,
            ReportFormat::Sarif => print_json(&report::build_sarif(&findings))?,
            ReportFormat::Github => {
                io::stdout().write_all(report::format_github_annotations(&findings).as_bytes())?
            }
        }
        let has_errors = findings
            .iter()
            .any(|finding| finding.severity == Severity::Error);
        Ok(CommandOutcome::from_success(!has_errors))
    }
}
