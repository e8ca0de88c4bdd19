//! The CSI Identity and Node gRPC services.

use std::sync::Arc;

use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::driver::CsiDriver;
use crate::error::VolumeError;
use crate::proto::csi::node_service_capability::{Rpc, rpc};
use crate::proto::csi::*;
use crate::request::{PublishRequest, UnpublishRequest};

type RpcResult<T> = Result<Response<T>, Status>;

#[derive(Clone)]
struct CsiService {
    driver: Arc<CsiDriver>,
}

pub(crate) async fn serve_csi(
    driver: Arc<CsiDriver>,
    incoming: UnixListenerStream,
) -> Result<(), tonic::transport::Error> {
    let service = CsiService { driver };
    tonic::transport::Server::builder()
        .add_service(identity_server::IdentityServer::new(service.clone()))
        .add_service(node_server::NodeServer::new(service))
        .serve_with_incoming(incoming)
        .await
}

impl CsiService {
    /// Runs `call` in its own task, so that it completes even if kubelet cancels the request.
    async fn run_to_completion(
        &self,
        call: impl Future<Output = Result<(), VolumeError>> + Send + 'static,
    ) -> Result<(), Status> {
        if self.driver.active_calls.is_closed() {
            return Err(Status::unavailable("keymount is restarting"));
        }
        match self.driver.active_calls.spawn(call).await {
            Ok(result) => result.map_err(Status::from),
            Err(_) => Err(Status::internal("the call failed; see keymount's log")),
        }
    }
}

#[tonic::async_trait]
impl identity_server::Identity for CsiService {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> RpcResult<GetPluginInfoResponse> {
        Ok(Response::new(GetPluginInfoResponse {
            name: self.driver.node.config.driver_name.clone(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> RpcResult<GetPluginCapabilitiesResponse> {
        Ok(Response::new(GetPluginCapabilitiesResponse {}))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> RpcResult<ProbeResponse> {
        Ok(Response::new(ProbeResponse {}))
    }
}

#[tonic::async_trait]
impl node_server::Node for CsiService {
    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> RpcResult<NodePublishVolumeResponse> {
        let request = PublishRequest::parse(request.into_inner(), &self.driver.pods_directory)
            .map_err(VolumeError::from)?;
        self.run_to_completion(self.driver.clone().publish_volume(request))
            .await?;
        Ok(Response::new(NodePublishVolumeResponse {}))
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> RpcResult<NodeUnpublishVolumeResponse> {
        let request = UnpublishRequest::parse(request.get_ref(), &self.driver.pods_directory)
            .map_err(VolumeError::from)?;
        self.run_to_completion(self.driver.clone().unpublish_volume(request))
            .await?;
        Ok(Response::new(NodeUnpublishVolumeResponse {}))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> RpcResult<NodeGetCapabilitiesResponse> {
        let mount_group = NodeServiceCapability {
            rpc: Some(Rpc {
                r#type: rpc::Type::VolumeMountGroup.into(),
            }),
        };
        Ok(Response::new(NodeGetCapabilitiesResponse {
            capabilities: vec![mount_group],
        }))
    }

    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> RpcResult<NodeGetInfoResponse> {
        Ok(Response::new(NodeGetInfoResponse {
            node_id: self.driver.node.config.node_name.clone(),
        }))
    }
}
