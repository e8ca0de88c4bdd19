//! The HTTPS endpoint at which a node sends the files of a pod, to be synced to Secrets.
//!
//! A request is accepted only from a keymount node, for a pod on that node that mounts the class.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use k8s_openapi::api::core::v1::Pod;
use keymount_api::secret_sync::{AUDIENCE, PATH, SecretSyncRequest};
use keymount_api::{CLASS_ATTRIBUTE, PodRef, SecretProviderClass, describe_error, is_valid_name};
use keymount_common::clock;
use keymount_plan::SecretFile;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;

use super::provenance::{SecretSource, SecretUpdate};
use super::writer::{self, WriteError};
use crate::context::ControllerContext;
use crate::pod;

/// Fits the files of one volume in base64, with their names.
const MAX_BODY_BYTES: usize = 2 * SecretFile::MAX_TOTAL_BYTES;
const TOKEN_REVIEW_TTL: Duration = Duration::from_secs(60);
/// Limits the age that a node reports, so that subtracting it from the clock cannot overflow.
const MAX_VALUE_AGE: Duration = Duration::from_hours(365 * 24);

/// The reason that a request fails. The node reports the message in an Event.
#[derive(Debug, thiserror::Error)]
enum SyncRequestError {
    #[error("the caller is not a keymount node")]
    Unauthenticated,
    #[error("the request is malformed or too large")]
    MalformedBody,
    #[error("no pod {pod} on node {node_name} mounts this class")]
    Forbidden { pod: PodRef, node_name: String },
    #[error("the class was just edited or deleted")]
    ClassChanged,
    #[error("{}", describe_error(.0))]
    Api(Box<kube::Error>),
    #[error(transparent)]
    Write(#[from] WriteError),
}

impl From<kube::Error> for SyncRequestError {
    fn from(error: kube::Error) -> Self {
        Self::Api(Box::new(error))
    }
}

impl IntoResponse for SyncRequestError {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::MalformedBody => StatusCode::BAD_REQUEST,
            Self::Forbidden { .. } => StatusCode::FORBIDDEN,
            Self::ClassChanged => StatusCode::CONFLICT,
            Self::Write(error) if error.is_rejection() => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Write(_) | Self::Api(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, self.to_string()).into_response()
    }
}

struct SyncEndpoint {
    context: Arc<ControllerContext>,
    /// By token.
    token_reviews: Mutex<HashMap<String, CachedTokenReview>>,
}

/// The result of a successful TokenReview.
struct CachedTokenReview {
    node_name: String,
    reviewed_at: Instant,
}

impl CachedTokenReview {
    fn is_fresh(&self) -> bool {
        self.reviewed_at.elapsed() < TOKEN_REVIEW_TTL
    }
}

pub(crate) fn build_router(context: Arc<ControllerContext>) -> Router {
    let endpoint = SyncEndpoint {
        context,
        token_reviews: Mutex::default(),
    };
    Router::new()
        .route(PATH, post(handle_sync_request))
        .with_state(Arc::new(endpoint))
}

async fn handle_sync_request(
    State(endpoint): State<Arc<SyncEndpoint>>,
    request: Request,
) -> Result<StatusCode, SyncRequestError> {
    let (parts, body) = request.into_parts();
    let token = find_bearer_token(&parts.headers).ok_or(SyncRequestError::Unauthenticated)?;
    let node_name = endpoint.authenticate_node(token).await?;

    let sync_request = {
        let body = axum::body::to_bytes(body, MAX_BODY_BYTES).await;
        let body = body.map_err(|_| SyncRequestError::MalformedBody)?;
        serde_json::from_slice(&body).map_err(|_| SyncRequestError::MalformedBody)?
    };
    endpoint.sync_secrets(&node_name, sync_request).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn find_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(AUTHORIZATION)?.to_str().ok()?;
    authorization
        .strip_prefix("Bearer ")
        .filter(|token| !token.is_empty())
}

impl SyncEndpoint {
    /// Returns the name of the node that runs the pod to which `token` is bound.
    async fn authenticate_node(&self, token: &str) -> Result<String, SyncRequestError> {
        if let Some(review) = self.token_reviews.lock().get(token)
            && review.is_fresh()
        {
            return Ok(review.node_name.clone());
        }

        let ControllerContext { client, config, .. } = &*self.context;
        let spec = TokenReviewSpec {
            token: Some(token.into()),
            audiences: Some(vec![AUDIENCE.into()]),
        };
        let review = TokenReview {
            spec,
            ..TokenReview::default()
        };
        let review = Api::all(client.clone())
            .create(&PostParams::default(), &review)
            .await?;
        let expected_username = format!(
            "system:serviceaccount:{}:{}",
            client.default_namespace(),
            config.node_account
        );
        let node_name = review
            .status
            .and_then(|status| extract_node_name(status, &expected_username))
            .ok_or(SyncRequestError::Unauthenticated)?;

        let mut reviews = self.token_reviews.lock();
        reviews.retain(|_, review| review.is_fresh());
        let review = CachedTokenReview {
            node_name: node_name.clone(),
            reviewed_at: Instant::now(),
        };
        reviews.insert(token.to_owned(), review);
        Ok(node_name)
    }

    /// Authorizes `request` for `node_name`, and writes the Secrets.
    async fn sync_secrets(
        &self,
        node_name: &str,
        request: SecretSyncRequest,
    ) -> Result<(), SyncRequestError> {
        let read_at = clock::now() - request.age.min(MAX_VALUE_AGE);
        let pod_ref = &request.pod;
        let forbidden_error = || SyncRequestError::Forbidden {
            pod: pod_ref.clone(),
            node_name: node_name.to_owned(),
        };
        let names = [&pod_ref.namespace, &pod_ref.name, &request.class];
        if !names.into_iter().all(|name| is_valid_name(name)) {
            return Err(forbidden_error());
        }

        let pods = self.context.create_api::<Pod>(&pod_ref.namespace);
        let classes = self
            .context
            .create_api::<SecretProviderClass>(&pod_ref.namespace);
        let (pod, class) =
            tokio::try_join!(pods.get_opt(&pod_ref.name), classes.get_opt(&request.class))?;
        let pod = pod.ok_or_else(forbidden_error)?;
        let driver_name = &self.context.config.driver_name;
        let is_authorized = pod::has_uid(&pod, &pod_ref.uid)
            && is_class_mounted_on_node(&pod, node_name, driver_name, &request.class);
        if !is_authorized {
            return Err(forbidden_error());
        }
        let class = class
            .filter(|class| class.format_spec_version() == request.spec_version)
            .ok_or(SyncRequestError::ClassChanged)?;
        if pod::is_terminated(&pod) {
            return Ok(());
        }

        let mut owners = pod.owner_references().to_vec();
        if owners.is_empty() {
            owners.push(pod_ref.to_owner_reference());
        }
        let update = SecretUpdate {
            source: SecretSource::Pod {
                name: pod_ref.name.clone(),
                uid: pod_ref.uid.clone(),
            },
            owners,
            files: request.files,
            per_source_files: request.per_pod_files,
            optional_files: request.optional_files,
            read_at,
            is_pod_starting: request.is_pod_starting,
            reissue_at: None,
            is_partial: false,
        };
        Ok(writer::write_secrets(&self.context, &class, &update).await?)
    }
}

/// Returns the node name in a TokenReview that authenticated `expected_username`.
fn extract_node_name(status: TokenReviewStatus, expected_username: &str) -> Option<String> {
    let user = status.user?;
    if status.authenticated != Some(true) || user.username.as_deref() != Some(expected_username) {
        return None;
    }
    user.extra?
        .remove("authentication.kubernetes.io/node-name")?
        .pop()
}

/// Returns whether `pod` was scheduled to `node_name` and has a volume of `class_name`.
fn is_class_mounted_on_node(
    pod: &Pod,
    node_name: &str,
    driver_name: &str,
    class_name: &str,
) -> bool {
    // A kubelet can create a mirror pod in any namespace, so a mirror pod authorizes nothing.
    if pod
        .annotations()
        .contains_key("kubernetes.io/config.mirror")
    {
        return false;
    }
    let Some(spec) = &pod.spec else { return false };
    if spec.node_name.as_deref() != Some(node_name) {
        return false;
    }
    spec.volumes
        .iter()
        .flatten()
        .filter_map(|volume| volume.csi.as_ref())
        .filter(|csi| csi.driver == driver_name)
        .filter_map(|csi| csi.volume_attributes.as_ref()?.get(CLASS_ATTRIBUTE))
        .any(|name| name.trim() == class_name)
}

#[cfg(test)]
mod tests {
    use keymount_api::DEFAULT_DRIVER_NAME;
    use serde_json::json;

    use super::*;

    #[test]
    fn mirror_pod_does_not_authorize_its_node() {
        let csi =
            json!({"driver": DEFAULT_DRIVER_NAME, "volumeAttributes": {CLASS_ATTRIBUTE: "db"}});
        let spec =
            json!({"nodeName": "one", "containers": [], "volumes": [{"name": "db", "csi": csi}]});
        let mut pod: Pod = serde_json::from_value(json!({"spec": spec})).unwrap();
        assert!(is_class_mounted_on_node(
            &pod,
            "one",
            DEFAULT_DRIVER_NAME,
            "db"
        ));

        pod.annotations_mut()
            .insert("kubernetes.io/config.mirror".into(), "hash".into());
        assert!(!is_class_mounted_on_node(
            &pod,
            "one",
            DEFAULT_DRIVER_NAME,
            "db"
        ));
    }
}
