//! The validating webhook, which runs the guard on ConfigMaps that no Application applies.

use std::collections::HashSet;

use axum::body::Bytes;
use axum::routing::post;
use axum::{Json, Router};
use http::StatusCode;
use keymount_guard::{Leak, WAIVE_ANNOTATION, Waivers, find_leaks};
use serde_json::Value;

use crate::admission::{self, AdmissionDecision, AdmissionRequest};

const MAX_REPORTED_LEAKS: usize = 10;

/// The response to a ConfigMap that contains a sensitive value.
#[derive(Clone, Copy, PartialEq)]
enum EnforcementMode {
    Warn,
    Enforce,
}

pub(crate) fn build_router() -> Router {
    Router::new()
        .route(
            "/v1/guard/warn",
            post(|body| handle_review(EnforcementMode::Warn, body)),
        )
        .route(
            "/v1/guard/enforce",
            post(|body| handle_review(EnforcementMode::Enforce, body)),
        )
        .layer(admission::BODY_LIMIT)
}

async fn handle_review(mode: EnforcementMode, body: Bytes) -> Result<Json<Value>, StatusCode> {
    let review = tokio::task::spawn_blocking(move || review_config_map(mode, &body));
    review
        .await
        .unwrap_or(Err(StatusCode::INTERNAL_SERVER_ERROR))
}

fn review_config_map(mode: EnforcementMode, body: &[u8]) -> Result<Json<Value>, StatusCode> {
    let AdmissionRequest::<Value> {
        uid,
        object,
        old_object,
        ..
    } = admission::parse_request(body)?;
    let annotation = object["metadata"]["annotations"][WAIVE_ANNOTATION]
        .as_str()
        .unwrap_or_default();
    let waivers = Waivers::from_object_annotation(annotation);
    let mut leaks = find_leaks(&object);
    leaks.retain(|leak| waivers.find_waiver("", "", &leak.key).is_none());
    if mode == EnforcementMode::Warn || leaks.is_empty() {
        return Ok(admission::build_response(
            &uid,
            AdmissionDecision::Allow,
            format_leaks(&leaks),
        ));
    }

    // Rejecting a leak that is already stored would only prevent fixes to the other keys.
    let stored_leaks = old_object.as_ref().map_or_default(find_leaks);
    let stored_values: HashSet<_> = stored_leaks
        .iter()
        .map(|leak| (&leak.key, &leak.secret))
        .collect();
    let (existing_leaks, new_leaks): (Vec<_>, Vec<_>) = leaks
        .into_iter()
        .partition(|leak| stored_values.contains(&(&leak.key, &leak.secret)));
    let decision = if new_leaks.is_empty() {
        AdmissionDecision::Allow
    } else {
        let summary = format_leaks(&new_leaks).join("; ");
        let message = format!(
            "{summary}. For a false positive, annotate it with {WAIVE_ANNOTATION}: \"KEY: reason\""
        );
        AdmissionDecision::Deny { message }
    };
    Ok(admission::build_response(
        &uid,
        decision,
        format_leaks(&existing_leaks),
    ))
}

fn format_leaks(leaks: &[Leak]) -> Vec<String> {
    leaks
        .iter()
        .take(MAX_REPORTED_LEAKS)
        .map(|leak| format!("{} {}", leak.key, leak.format_message()))
        .collect()
}
