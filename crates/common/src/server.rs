//! Process start-up that the `keymount` and `keymount-node` binaries share.

use std::io;

use clap::Args;
use tokio::runtime::Runtime;

use crate::telemetry::{self, LogFormat};

// The logging flags, beside a server's own configuration `C`. A doc comment would become help text.
#[expect(
    missing_docs,
    reason = "clap would print it in place of the subcommand's description"
)]
#[derive(Args)]
pub struct ServerArgs<C: Args> {
    /// error, warn, info, debug or trace. No level logs a secret
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: tracing::Level,
    /// The format of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    #[command(flatten)]
    config: Box<C>,
}

impl<C: Args> ServerArgs<C> {
    /// Installs the logger, and returns the server's own configuration.
    pub fn init_logging(self) -> C {
        telemetry::init_logging(self.log_level, self.log_format);
        *self.config
    }
}

/// Installs the TLS provider, and builds the async runtime.
///
/// The work is I/O-bound, so the thread count, and the memory that threads take, is fixed instead
/// of following the node's core count.
pub fn build_runtime() -> io::Result<Runtime> {
    crate::install_crypto_provider();
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(16)
        .enable_all()
        .build()
}
