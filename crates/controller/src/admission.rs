//! Parses the AdmissionReview of a webhook request, and builds that of the response.

use axum::Json;
use axum::extract::DefaultBodyLimit;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::StatusCode;
use json_patch::Patch;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Fits both versions of an updated object at the API server's size limit, and the review itself.
pub(crate) const BODY_LIMIT: DefaultBodyLimit = DefaultBodyLimit::max(7 << 20);

const MAX_WARNINGS: usize = 10;

#[derive(Deserialize)]
struct AdmissionReview<T> {
    request: AdmissionRequest<T>,
}

/// The fields of `AdmissionReview.request` that the webhooks use.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AdmissionRequest<T> {
    pub(crate) uid: String,
    pub(crate) namespace: String,
    pub(crate) object: T,
    pub(crate) old_object: Option<T>,
}

/// A webhook's decision on one request.
pub(crate) enum AdmissionDecision {
    Allow,
    Mutate(Patch),
    Deny { message: String },
}

/// Parses a request body. A malformed body or an invalid namespace gives status 400.
pub(crate) fn parse_request<T: DeserializeOwned>(
    body: &[u8],
) -> Result<AdmissionRequest<T>, StatusCode> {
    let review: AdmissionReview<T> =
        serde_json::from_slice(body).map_err(|_| StatusCode::BAD_REQUEST)?;
    if !keymount_api::is_valid_name(&review.request.namespace) {
        return Err(StatusCode::BAD_REQUEST);
    }
    Ok(review.request)
}

/// Returns the response to the request with `uid`.
pub(crate) fn build_response(
    uid: &str,
    decision: AdmissionDecision,
    mut warnings: Vec<String>,
) -> Json<Value> {
    let mut response = match decision {
        AdmissionDecision::Allow => json!({"allowed": true}),
        AdmissionDecision::Mutate(patch) => {
            let patch = BASE64_STANDARD.encode(patch.to_string());
            json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
        }
        AdmissionDecision::Deny { message } => {
            json!({"allowed": false, "status": {"code": 400, "message": message}})
        }
    };
    response["uid"] = uid.into();
    warnings.dedup();
    response["warnings"] = warnings
        .iter()
        .take(MAX_WARNINGS)
        .map(|warning| format!("keymount: {warning}"))
        .collect();
    Json(json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": response,
    }))
}
