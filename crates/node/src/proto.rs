//! The gRPC code that is generated from `proto/`.

use std::path::Path;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint, Error};

/// The subset of the Container Storage Interface that the driver implements.
#[allow(missing_docs, reason = "the code is generated")]
pub mod csi {
    tonic::include_proto!("csi.v1");
}

/// Kubelet's plug-in registration protocol.
#[allow(missing_docs, reason = "the code is generated")]
pub mod registration {
    tonic::include_proto!("pluginregistration");
}

/// The Secrets Store CSI Driver's protocol for provider plug-ins.
#[allow(missing_docs, reason = "the code is generated")]
pub mod provider {
    tonic::include_proto!("v1alpha1");
}

/// Connects to the gRPC server at `socket_path`, with the HTTP/2 authority that kubelet sends.
pub async fn connect_unix_socket(socket_path: &Path) -> Result<Channel, Error> {
    let socket_path = socket_path.to_owned();
    let connector = tower::service_fn(move |_| {
        let connection = UnixStream::connect(socket_path.clone());
        async { connection.await.map(TokioIo::new) }
    });
    Endpoint::from_static("http://localhost")
        .connect_with_connector(connector)
        .await
}
