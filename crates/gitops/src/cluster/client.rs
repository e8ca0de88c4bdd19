//! A client for untyped objects that can impersonate a tenant.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use http::header::ACCEPT;
use keymount_api::FIELD_MANAGER;
use kube::api::{
    DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions,
    PropagationPolicy,
};
use kube::core::Request;
use serde_json::Value;

use super::Cluster;
use super::api_error::ApiError;
use super::api_resource::ObjectEndpoint;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
/// Unlike kube's value, this falls back to whole objects, for aggregated API servers.
const ACCEPT_METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// Sends requests to one cluster, with a tenant's permissions or with this process's own.
#[derive(Clone)]
pub struct ClusterClient {
    /// The cluster that receives the requests.
    pub cluster: Arc<Cluster>,
    impersonated_user: Option<String>,
}

impl ClusterClient {
    pub(super) fn new(cluster: Arc<Cluster>, impersonated_user: Option<String>) -> Self {
        Self {
            cluster,
            impersonated_user,
        }
    }

    /// Returns a client for the same cluster that impersonates nobody.
    pub(crate) fn without_impersonation(&self) -> Self {
        self.cluster.create_client(None)
    }

    /// Gets an object, or `None` if it does not exist. A 404 for its whole kind is an error.
    pub async fn get(&self, endpoint: &ObjectEndpoint<'_>) -> Result<Option<Value>, ApiError> {
        let request = endpoint
            .collection
            .get(endpoint.name, &GetParams::default())?;
        match self.send_request(request).await {
            Ok(object) => Ok(Some(object)),
            Err(error) if error.is_object_absent() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Like [`Self::get`], but treats a kind that is not served yet as having no objects.
    pub(crate) async fn get_if_served(
        &self,
        endpoint: &ObjectEndpoint<'_>,
    ) -> Result<Option<Value>, ApiError> {
        match self.get(endpoint).await {
            Err(error) if error.is_not_found() => Ok(None),
            result => result,
        }
    }

    /// Lists the objects of `collection` in one request.
    pub(crate) async fn list_objects(
        &self,
        collection: &Request,
        params: &ListParams,
    ) -> Result<Vec<Value>, ApiError> {
        self.send_list_request(collection.list(params)?).await
    }

    /// Lists the metadata of the objects of `collection` in one request.
    pub(crate) async fn list_metadata(
        &self,
        collection: &Request,
        params: &ListParams,
    ) -> Result<Vec<Value>, ApiError> {
        let mut request = collection.list(params)?;
        request
            .headers_mut()
            .insert(ACCEPT, HeaderValue::from_static(ACCEPT_METADATA_LIST));
        self.send_list_request(request).await
    }

    /// Applies `object` on the server side as `field_manager`, and forces conflicts.
    pub async fn apply(
        &self,
        endpoint: &ObjectEndpoint<'_>,
        field_manager: &str,
        object: &Value,
    ) -> Result<Value, ApiError> {
        self.send_patch(
            endpoint,
            &build_apply_params(field_manager),
            &Patch::Apply(object),
        )
        .await
    }

    /// Like [`Self::apply`], as a dry run.
    pub(crate) async fn dry_run_apply(
        &self,
        endpoint: &ObjectEndpoint<'_>,
        field_manager: &str,
        object: &Value,
    ) -> Result<Value, ApiError> {
        let params = build_apply_params(field_manager).dry_run();
        self.send_patch(endpoint, &params, &Patch::Apply(object))
            .await
    }

    /// Returns what the API server would store if `object` replaced the live object.
    pub(crate) async fn dry_run_replace(
        &self,
        endpoint: &ObjectEndpoint<'_>,
        object: &Value,
    ) -> Result<Value, ApiError> {
        let params = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let body = object.to_string().into_bytes();
        self.send_request(endpoint.collection.replace(endpoint.name, &params, body)?)
            .await
    }

    /// Sends a JSON patch or a merge patch.
    pub async fn patch(
        &self,
        endpoint: &ObjectEndpoint<'_>,
        patch: &Patch<Value>,
    ) -> Result<Value, ApiError> {
        self.send_patch(endpoint, &PatchParams::apply(FIELD_MANAGER), patch)
            .await
    }

    /// Like [`Self::patch`], for the `status` subresource.
    pub(crate) async fn patch_status(
        &self,
        endpoint: &ObjectEndpoint<'_>,
        patch: &Patch<Value>,
    ) -> Result<Value, ApiError> {
        let params = PatchParams::apply(FIELD_MANAGER);
        let request =
            endpoint
                .collection
                .patch_subresource("status", endpoint.name, &params, patch)?;
        self.send_request(request).await
    }

    /// Deletes the object if it still has the UID and resource version of `live`.
    ///
    /// Returns the object that exists afterwards: one that is terminating, or that had changed.
    pub(crate) async fn delete_if_unchanged(
        &self,
        endpoint: &ObjectEndpoint<'_>,
        live: &Value,
        propagation: PropagationPolicy,
    ) -> Result<Option<Value>, ApiError> {
        let metadata = &live["metadata"];
        let params = DeleteParams {
            preconditions: Some(Preconditions {
                uid: metadata["uid"].as_str().map(String::from),
                resource_version: metadata["resourceVersion"].as_str().map(String::from),
            }),
            propagation_policy: Some(propagation),
            ..DeleteParams::default()
        };
        let request = endpoint.collection.delete(endpoint.name, &params)?;
        if let Err(error) = self.send_request(request).await
            && !error.is_not_found()
            && !error.is_conflict()
        {
            return Err(error);
        }
        self.get(endpoint).await
    }

    async fn send_patch(
        &self,
        endpoint: &ObjectEndpoint<'_>,
        params: &PatchParams,
        patch: &Patch<impl serde::Serialize>,
    ) -> Result<Value, ApiError> {
        self.send_request(endpoint.collection.patch(endpoint.name, params, patch)?)
            .await
    }

    async fn send_list_request(
        &self,
        request: http::Request<Vec<u8>>,
    ) -> Result<Vec<Value>, ApiError> {
        let mut list = self.send_request(request).await?;
        let items = list.get_mut("items").and_then(Value::as_array_mut);
        Ok(items.map_or_default(std::mem::take))
    }

    /// Every request passes through here, so that none can omit the impersonation header.
    async fn send_request(&self, mut request: http::Request<Vec<u8>>) -> Result<Value, ApiError> {
        let headers = request.headers_mut();
        headers
            .entry(ACCEPT)
            .or_insert(HeaderValue::from_static("application/json"));
        if let Some(user) = &self.impersonated_user {
            let user = HeaderValue::from_str(user)
                .map_err(|error| kube::Error::HttpError(error.into()))?;
            headers.insert("impersonate-user", user);
        }
        let response = Box::pin(self.cluster.kube_client.request(request));
        match tokio::time::timeout(REQUEST_TIMEOUT, response).await {
            Ok(result) => Ok(result?),
            Err(_) => Err(ApiError::Timeout {
                server: self.cluster.server.clone(),
            }),
        }
    }
}

/// An apply rejects unknown fields anyway. Field validation would only parse the body a second time,
/// to find duplicate keys.
fn build_apply_params(field_manager: &str) -> PatchParams {
    PatchParams::apply(field_manager)
        .force()
        .validation_ignore()
}
