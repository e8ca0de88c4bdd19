//! `keymount policy`.

mod apply;
mod audit;
mod generate;
mod input;
mod report;
mod who;

use tower::BoxError;

use super::CommandOutcome;

#[derive(clap::Subcommand)]
pub(super) enum PolicyCommand {
    /// Print the policies and roles that grant workloads exactly what they request
    Generate(generate::GenerateCommand),
    /// Show how Vault differs from the generated policies and roles, and update it after
    /// confirmation
    Apply(apply::ApplyCommand),
    /// Find missing and unused grants in Vault's roles
    Audit(audit::AuditCommand),
    /// Show which workloads can read a Vault path, and which do
    Who(who::WhoCommand),
}

impl PolicyCommand {
    pub(super) async fn run(self) -> Result<CommandOutcome, BoxError> {
        match self {
            Self::Generate(command) => command.run().await,
            Self::Apply(command) => command.run().await,
            Self::Audit(command) => command.run().await,
            Self::Who(command) => command.run().await,
        }
    }
}
