//! Sends a volume's files to the controller, which is the only component that writes Secrets.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use keymount_api::secret_sync::{self, SecretSyncRequest};
use keymount_common::text;
use kube::Api;
use parking_lot::Mutex;
use reqwest::Certificate;

use crate::config::NodeConfig;

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const HTTPS_PORT: u16 = 443;

/// Why the `secretObjects` of a volume have not been written.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SecretSyncError {
    #[error(
        "Secret sync is disabled. Remove secretObjects, or set the chart value controller.enabled=true"
    )]
    Disabled,
    #[error("the class was just edited")]
    ClassChanged,
    #[error("cannot read the node's token: {0}")]
    ReadToken(io::Error),
    #[error(transparent)]
    EncodeRequest(serde_json::Error),
    #[error("the API server did not respond")]
    DiscoveryTimeout,
    #[error("the controller is not ready: {}", keymount_api::describe_error(.0))]
    Discovery(Box<kube::Error>),
    #[error("the controller's Service has no IP")]
    MissingClusterIp,
    #[error("{}", text::format_root_cause(.0))]
    BuildClient(reqwest::Error),
    #[error("the controller is unreachable: {}", text::format_root_cause(.0))]
    Unreachable(reqwest::Error),
    /// The controller responded with an error status and this explanation.
    #[error("{body}")]
    Rejected { body: String },
}

/// The client of the controller's Secret sync endpoint.
pub(crate) struct ControllerClient {
    kube: kube::Client,
    service_name: Option<String>,
    token_path: Option<PathBuf>,
    cached_endpoint: Mutex<Option<ControllerEndpoint>>,
}

/// An HTTP client that is pinned to the controller's address and CA.
#[derive(Clone)]
struct ControllerEndpoint {
    http: reqwest::Client,
    url: String,
}

impl ControllerEndpoint {
    async fn post_body(self, token: &str, body: Vec<u8>) -> reqwest::Result<reqwest::Response> {
        self.http
            .post(self.url)
            .bearer_auth(token)
            .body(body)
            .send()
            .await
    }
}

impl ControllerClient {
    pub(crate) fn new(kube: kube::Client, config: &NodeConfig) -> Self {
        Self {
            kube,
            service_name: config.controller_service.clone(),
            token_path: config.controller_token.clone(),
            cached_endpoint: Mutex::default(),
        }
    }

    /// Returns once the controller has written the Secrets of `request`.
    pub(crate) async fn sync_secrets(
        &self,
        request: &SecretSyncRequest,
    ) -> Result<(), SecretSyncError> {
        let (Some(service_name), Some(token_path)) = (&self.service_name, &self.token_path) else {
            return Err(SecretSyncError::Disabled);
        };
        let token = fs::read_to_string(token_path).map_err(SecretSyncError::ReadToken)?;
        let body = serde_json::to_vec(request).map_err(SecretSyncError::EncodeRequest)?;

        let response = self.send_request(service_name, token.trim(), body).await?;
        if response.status().is_success() {
            return Ok(());
        }
        Err(SecretSyncError::Rejected {
            body: response.text().await.unwrap_or_default(),
        })
    }

    async fn send_request(
        &self,
        service_name: &str,
        token: &str,
        body: Vec<u8>,
    ) -> Result<reqwest::Response, SecretSyncError> {
        let cached_endpoint = self.cached_endpoint.lock().clone();
        if let Some(endpoint) = cached_endpoint
            && let Ok(response) = endpoint.post_body(token, body.clone()).await
        {
            return Ok(response);
        }
        // After a failure, the address or the CA may have changed.
        let endpoint = self.discover_endpoint(service_name).await?;
        *self.cached_endpoint.lock() = Some(endpoint.clone());
        endpoint
            .post_body(token, body)
            .await
            .map_err(SecretSyncError::Unreachable)
    }

    /// Reads the address from the Service object, because DNS may itself be waiting for a secret.
    /// The ConfigMap with the same name holds the CA.
    async fn discover_endpoint(
        &self,
        service_name: &str,
    ) -> Result<ControllerEndpoint, SecretSyncError> {
        let services = Api::<Service>::default_namespaced(self.kube.clone());
        let config_maps = Api::<ConfigMap>::default_namespaced(self.kube.clone());
        let lookup =
            async { tokio::try_join!(services.get(service_name), config_maps.get(service_name)) };
        let (service, config_map) = tokio::time::timeout(DISCOVERY_TIMEOUT, lookup)
            .await
            .map_err(|_| SecretSyncError::DiscoveryTimeout)?
            .map_err(|error| SecretSyncError::Discovery(Box::new(error)))?;

        let cluster_ip = service
            .spec
            .and_then(|spec| spec.cluster_ip?.parse::<IpAddr>().ok())
            .ok_or(SecretSyncError::MissingClusterIp)?;
        let ca_bundle = config_map
            .data
            .and_then(|mut data| data.remove("ca.crt"))
            .unwrap_or_default();
        let host = format!("{service_name}.{}.svc", self.kube.default_namespace());
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .resolve(&host, SocketAddr::new(cluster_ip, HTTPS_PORT))
            .tls_certs_only(Certificate::from_pem_bundle(ca_bundle.as_bytes()).unwrap_or_default())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT)
            .pool_max_idle_per_host(2)
            .build()
            .map_err(SecretSyncError::BuildClient)?;
        Ok(ControllerEndpoint {
            http,
            url: format!("https://{host}{}", secret_sync::PATH),
        })
    }
}
