//! The start-up and shutdown of the node process.

use std::fs::{self, File};
use std::io;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use keymount_api::class_cache::ClassCache;
use keymount_common::telemetry;
use keymount_secrets::{LoadError, SecretManager, StateStore};
use nix::sys::stat::{Mode, umask};
use tokio_util::task::TaskTracker;

use crate::config::NodeConfig;
use crate::context::NodeContext;
use crate::controller_client::ControllerClient;
use crate::driver::CsiDriver;
use crate::filesystem::tmpfs::{self, ExecPolicy};
use crate::metrics::NodeMetrics;
use crate::pod_status::PodStatusWriter;
use crate::registration::{PluginRegistration, RegistrationError};
use crate::{csi, env_binary, gauges, socket};

/// The time that running calls get at shutdown. With `HANDOVER_TIMEOUT`, it fits in the pod's
/// termination grace period of 30 seconds.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// The time for extending short leases at shutdown.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
const MALLOC_TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// Why the node process cannot start or continue.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The state directory cannot be locked or mounted.
    #[error("cannot open {}: {source}", path.display())]
    OpenState {
        /// The state directory.
        path: PathBuf,
        /// The error of the system call.
        source: io::Error,
    },
    /// The records of the previous process cannot be loaded.
    #[error(transparent)]
    LoadState(#[from] LoadError),
    /// `keymount-env` cannot be copied to the directory that pods mount.
    #[error("cannot install keymount-env: {0}")]
    InstallEnvBinary(io::Error),
    /// The Kubernetes client cannot be created.
    #[error(transparent)]
    KubernetesClient(tower::BoxError),
    /// Core dumps cannot be disabled.
    #[error(transparent)]
    DisableCoreDumps(nix::Error),
    /// A gRPC server has failed.
    #[error(transparent)]
    Grpc(#[from] tonic::transport::Error),
    /// A signal handler, a state store or a listener cannot be set up.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<RegistrationError> for Error {
    fn from(error: RegistrationError) -> Self {
        match error {
            RegistrationError::Listen(error) => Self::Io(error),
            RegistrationError::Serve(error) => Self::Grpc(error),
        }
    }
}

/// Runs the CSI driver until SIGTERM or SIGINT. Volumes stay mounted, and their tokens stay valid.
pub async fn run(config: NodeConfig) -> Result<(), Error> {
    let shutdown_signal = telemetry::listen_for_shutdown()?;
    umask(Mode::from_bits_truncate(0o077));
    // A core dump would write secrets to disk.
    nix::sys::prctl::set_dumpable(false).map_err(Error::DisableCoreDumps)?;

    let plugin_directory = config.kubelet_dir.join("plugins").join(&config.driver_name);
    let driver = Arc::new(create_driver(config, &plugin_directory)?);

    let revoker = driver.node.secret_manager.spawn_revoker();
    let result =
        serve_until_shutdown(&driver, &plugin_directory.join("csi.sock"), shutdown_signal).await;
    // Exiting drops the tokens of running pods. They must stay valid for the next process.
    revoker.stop().await;
    result
}

fn create_driver(config: NodeConfig, plugin_directory: &Path) -> Result<CsiDriver, Error> {
    let state_directory = plugin_directory.join("state");
    open_state_directory(&state_directory).map_err(|source| Error::OpenState {
        path: state_directory.clone(),
        source,
    })?;
    let env_binary_directory = plugin_directory.join("bin");
    env_binary::install_binary(&env_binary_directory).map_err(Error::InstallEnvBinary)?;

    let kube = keymount_api::create_in_cluster_client().map_err(Error::KubernetesClient)?;
    let token_store = StateStore::open(state_directory.join("tokens"))?;
    let active_calls = TaskTracker::new();
    let node = NodeContext {
        secret_manager: SecretManager::new(
            Arc::new(config.vault.clone()),
            Some(token_store),
            config.outage_max_age,
        ),
        pod_store: StateStore::open(state_directory.join("pods"))?,
        classes: ClassCache::new(kube.clone()),
        statuses: PodStatusWriter::spawn(
            kube.clone(),
            config.node_name.clone(),
            active_calls.clone(),
        ),
        controller: ControllerClient::new(kube.clone(), &config),
        metrics: NodeMetrics::default(),
        kube,
        config,
    };
    Ok(CsiDriver::new(node, env_binary_directory, active_calls))
}

async fn serve_until_shutdown(
    driver: &Arc<CsiDriver>,
    csi_socket: &Path,
    shutdown_signal: impl Future<Output = ()>,
) -> Result<(), Error> {
    let config = &driver.node.config;
    driver.resume_pods().await?;
    tokio::spawn(trim_heap_periodically());

    let registration = PluginRegistration::new(config, csi_socket);
    let router = telemetry::build_router(gauges::build_registry(driver), {
        let registration = registration.clone();
        move || (!registration.is_registered()).then_some("not registered with kubelet")
    });
    let http_server =
        telemetry::serve_http(telemetry::bind_listener(config.http_port).await?, router);
    let csi_server = csi::serve_csi(driver.clone(), socket::bind_unix_socket(csi_socket)?);
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        driver = config.driver_name,
        "serving"
    );

    let result = tokio::select! {
        () = http_server => Ok(()),
        result = csi_server => result.map_err(Error::from),
        result = registration.serve_registration() => result.map_err(Error::from),
        () = shutdown_signal => Ok(()),
    };

    tracing::info!("stopping; volumes stay mounted");
    registration.remove_socket();
    driver.active_calls.close();
    let _ = tokio::time::timeout(DRAIN_TIMEOUT, driver.active_calls.wait()).await;
    let _ = tokio::time::timeout(HANDOVER_TIMEOUT, driver.prepare_shutdown()).await;
    result
}

/// Waits for the previous process to exit, and mounts the tmpfs that holds tokens and leases.
///
/// The mount propagates to the host, so it outlives this container.
fn open_state_directory(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let lock_file = File::open(directory.parent().unwrap_or(directory))?;
    if lock_file.try_lock().is_err() {
        tracing::info!("waiting for the previous process to end");
        lock_file.lock()?;
    }
    // The descriptor is never closed, so the kernel releases the lock only when this process exits.
    let _ = lock_file.into_raw_fd();

    if !tmpfs::is_mounted(directory)? {
        tmpfs::mount_tmpfs(directory, "size=1g,mode=700", ExecPolicy::Deny)?;
    }
    Ok(())
}

/// Returns free memory to the kernel. glibc would otherwise keep the memory of a burst of calls.
async fn trim_heap_periodically() {
    loop {
        tokio::time::sleep(MALLOC_TRIM_INTERVAL).await;
        #[cfg(target_env = "gnu")]
        #[expect(
            unsafe_code,
            reason = "there is no safe binding; it takes no pointer, and only calls madvise and brk"
        )]
        unsafe {
            nix::libc::malloc_trim(0);
        }
    }
}
