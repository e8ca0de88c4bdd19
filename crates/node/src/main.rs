//! The node image's `keymount`. It has only the `node` command, so that no other code is resident
//! on every node.

use std::process::ExitCode;

#[cfg(target_os = "linux")]
fn main() -> ExitCode {
    use clap::Parser;
    use keymount_common::server::{self, ServerArgs};

    /// Vault secrets for the pods of one node
    #[derive(Parser)]
    #[command(name = "keymount", version)]
    enum Command {
        /// Run the CSI driver
        Node(ServerArgs<keymount_node::NodeConfig>),
    }

    fn run_node(Command::Node(arguments): Command) -> Result<(), tower::BoxError> {
        let runtime = server::build_runtime()?;
        let result = runtime.block_on(keymount_node::run(arguments.init_logging()));
        // Dropping the runtime would wait for blocking tasks, such as a slow template.
        runtime.shutdown_background();
        Ok(result?)
    }

    match run_node(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("keymount: {error}");
            ExitCode::from(2)
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn main() -> ExitCode {
    eprintln!("keymount: the CSI driver runs only on Linux");
    ExitCode::from(2)
}
