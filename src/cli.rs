//! The command line. Each subcommand parses its flags, calls the library crates, and prints.

mod check;
mod cluster;
mod color;
mod dashboard;
mod diff;
mod explain;
mod extract;
mod migrate;
mod output;
mod policy;
mod refresh;
mod render;
mod status;
mod sync;
mod target;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use keymount_common::server::{self, ServerArgs};
use tower::BoxError;

use self::output::OutputFormat;

const EXIT_FINDINGS: u8 = 1;
const EXIT_ERROR: u8 = 2;

/// Vault secrets for Kubernetes pods, and deployments from git
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  keymount check .
  keymount explain pod/api-0 -n shop
  keymount help migrate

The cluster is selected as in kubectl: KUBECONFIG, --context and -n. NO_COLOR disables colours.
Exit codes: 0 clean, 1 something was found, 2 could not run."
)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Run the CSI driver of one node (the chart does this)
    #[cfg(target_os = "linux")]
    Node(ServerArgs<keymount_node::NodeConfig>),
    /// Run the controller (the chart does this)
    Controller(ServerArgs<keymount_controller::Config>),
    /// Refresh the secrets of running pods from Vault now, and wait for the result
    Refresh(refresh::RefreshCommand),
    /// Find sensitive values and broken references in manifests, offline
    Check(Box<check::CheckCommand>),
    /// Move sensitive values from manifests to Vault, and replace them with references
    Extract(extract::ExtractCommand),
    /// Derive Vault's policies and roles from workloads, and audit them
    #[command(subcommand)]
    Policy(Box<policy::PolicyCommand>),
    /// Print the objects of a directory, kustomization, chart or Application
    Render(render::RenderCommand),
    /// Show what a sync would change
    Diff(diff::DiffCommand),
    /// Apply a directory or an Application, and wait until it is healthy
    Sync(sync::SyncCommand),
    /// Show the tree of Applications
    Status(status::StatusCommand),
    /// Serve web pages of Applications, volumes and access, with your own permissions
    Dashboard(dashboard::DashboardCommand),
    /// Show why a pod does or does not get its secrets, and what to change
    Explain(explain::ExplainCommand),
    /// Plan a migration from the Secrets Store CSI Driver, a Vault injector or Argo CD
    Migrate(migrate::MigrateCommand),
    /// Print a shell's completion script
    #[command(after_help = "Examples:
  source <(keymount completions bash)
  keymount completions fish >~/.config/fish/completions/keymount.fish")]
    Completions { shell: clap_complete::Shell },
    /// Print keymount's CustomResourceDefinitions
    #[command(after_help = "Examples:\n  keymount crds | kubectl apply --server-side -f -")]
    Crds {
        #[arg(long, default_value = "text")]
        format: OutputFormat,
        /// Print the CRDs of the Secrets Store CSI Driver instead
        #[arg(long)]
        upstream: bool,
    },
}

/// The result of a command that ran to completion. It determines the exit code.
#[derive(Clone, Copy)]
enum CommandOutcome {
    Clean,
    Findings,
}

impl CommandOutcome {
    fn from_success(is_success: bool) -> Self {
        if is_success {
            Self::Clean
        } else {
            Self::Findings
        }
    }
}

/// Runs the command that the process's arguments select, and returns its exit code.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let is_output_only = command.is_output_only();
    match run_on_new_runtime(command) {
        Ok(CommandOutcome::Clean) => ExitCode::SUCCESS,
        Ok(CommandOutcome::Findings) => ExitCode::from(EXIT_FINDINGS),
        // A reader such as `head` has closed the pipe. That is harmless unless the command had
        // yet to determine its exit code.
        Err(error) if is_broken_pipe(&error) && is_output_only => ExitCode::SUCCESS,
        Err(error) if is_broken_pipe(&error) => ExitCode::from(EXIT_ERROR),
        Err(error) => {
            eprintln!("keymount: {error}");
            ExitCode::from(EXIT_ERROR)
        }
    }
}

fn run_on_new_runtime(command: CliCommand) -> Result<CommandOutcome, BoxError> {
    let runtime = server::build_runtime()?;
    let is_server = command.is_server();
    let result = runtime.block_on(command.run());
    if is_server {
        // A server has already drained. Dropping the runtime would wait for its blocking tasks.
        runtime.shutdown_background();
    }
    result
}

fn is_broken_pipe(error: &BoxError) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

impl CliCommand {
    fn is_server(&self) -> bool {
        match self {
            #[cfg(target_os = "linux")]
            Self::Node(_) => true,
            Self::Controller(_) => true,
            _ => false,
        }
    }

    /// Returns whether the command only prints, and never has findings.
    fn is_output_only(&self) -> bool {
        matches!(
            self,
            Self::Render(_) | Self::Completions { .. } | Self::Crds { .. }
        )
    }

    async fn run(self) -> Result<CommandOutcome, BoxError> {
        match self {
            Self::Refresh(command) => command.run().await,
            Self::Check(command) => command.run().await,
            Self::Extract(command) => command.run().await,
            Self::Policy(command) => command.run().await,
            Self::Render(command) => command.run().await,
            Self::Diff(command) => command.run().await,
            Self::Sync(command) => command.run().await,
            Self::Status(command) => command.run().await,
            Self::Dashboard(command) => command.run().await,
            Self::Explain(command) => command.run().await,
            Self::Migrate(command) => command.run().await,
            Self::Completions { shell } => print_completions(shell),
            Self::Crds { format, upstream } => print_crds(format, upstream),
            Self::Controller(args) => {
                keymount_controller::run(args.init_logging()).await?;
                Ok(CommandOutcome::Clean)
            }
            #[cfg(target_os = "linux")]
            Self::Node(args) => {
                keymount_node::run(args.init_logging()).await?;
                Ok(CommandOutcome::Clean)
            }
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<CommandOutcome, BoxError> {
    // The generator panics on a write error, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "keymount", &mut script);
    io::stdout().write_all(&script)?;
    Ok(CommandOutcome::Clean)
}

fn print_crds(format: OutputFormat, upstream: bool) -> Result<CommandOutcome, BoxError> {
    let crds = if upstream {
        keymount_api::generate_upstream_crds()
    } else {
        keymount_api::generate_keymount_crds()
    };
    output::print_objects(crds, format)?;
    Ok(CommandOutcome::Clean)
}
