//! Registration with kubelet, which calls each socket in its plug-in registry directory, both when
//! the socket appears and when kubelet starts.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io};

use tonic::{Request, Response, Status};

use crate::config::NodeConfig;
use crate::proto::registration::registration_server::{Registration, RegistrationServer};
use crate::proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use crate::socket;

const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub(crate) enum RegistrationError {
    #[error(transparent)]
    Listen(#[from] io::Error),
    #[error(transparent)]
    Serve(#[from] tonic::transport::Error),
}

/// The gRPC service that tells kubelet where the CSI socket is.
#[derive(Clone)]
pub(crate) struct PluginRegistration {
    socket_path: PathBuf,
    info: PluginInfo,
    is_registered: Arc<AtomicBool>,
}

impl PluginRegistration {
    pub(crate) fn new(config: &NodeConfig, csi_socket: &Path) -> Self {
        // Kubelet sends the socket's path as the HTTP/2 authority. The `@` makes that valid, by
        // turning the slashes into part of a user name.
        let socket_name = format!("{}@reg.sock", config.driver_name);
        Self {
            socket_path: config
                .kubelet_dir
                .join("plugins_registry")
                .join(socket_name),
            info: PluginInfo {
                r#type: "CSIPlugin".into(),
                name: config.driver_name.clone(),
                endpoint: csi_socket.display().to_string(),
                supported_versions: vec!["1.0.0".into()],
            },
            is_registered: Arc::default(),
        }
    }

    pub(crate) fn is_registered(&self) -> bool {
        self.is_registered.load(Ordering::Relaxed)
    }

    /// Serves until an error occurs, and recreates the socket whenever it is removed.
    pub(crate) async fn serve_registration(&self) -> Result<(), RegistrationError> {
        loop {
            let incoming = socket::bind_unix_socket(&self.socket_path)?;
            let server = tonic::transport::Server::builder()
                .serve_with_incoming(RegistrationServer::new(self.clone()), incoming);
            tokio::select! {
                result = server => result?,
                () = self.wait_for_socket_removal() => {
                    tracing::warn!("the registration socket was removed; registering again");
                }
            }
            self.is_registered.store(false, Ordering::Relaxed);
        }
    }

    /// Makes kubelet deregister the driver.
    pub(crate) fn remove_socket(&self) {
        let _ = fs::remove_file(&self.socket_path);
    }

    async fn wait_for_socket_removal(&self) {
        while self.socket_path.exists() {
            tokio::time::sleep(SOCKET_CHECK_INTERVAL).await;
        }
    }
}

#[tonic::async_trait]
impl Registration for PluginRegistration {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus {
            plugin_registered,
            error,
        } = request.into_inner();
        if plugin_registered {
            tracing::info!("registered with kubelet");
        } else {
            tracing::error!(error, "kubelet rejected the registration");
            // Kubelet retries only for a new socket, which `serve_registration` then creates.
            self.remove_socket();
        }
        self.is_registered
            .store(plugin_registered, Ordering::Relaxed);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
