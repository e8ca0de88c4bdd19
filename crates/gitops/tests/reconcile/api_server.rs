//! An in-memory API server that stores objects by URL path and records every write.
//!
//! It has no field managers, defaults or controllers, and rejects watches.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::{Method, StatusCode};
use kube::client::Body;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

/// A handle on the server's state.
#[derive(Clone, Default)]
pub(crate) struct MockApiServer(Arc<Mutex<ServerState>>);

#[derive(Default)]
pub(crate) struct ServerState {
    pub(crate) objects: BTreeMap<String, Value>,
    pub(crate) writes: Vec<WriteRequest>,
    /// A path that responds with a 404 that names no object, as a proxy would.
    pub(crate) unroutable_path: Option<String>,
    last_version: u32,
}

pub(crate) struct WriteRequest {
    pub(crate) method: Method,
    pub(crate) path: String,
    pub(crate) query: String,
    pub(crate) impersonated_user: Option<String>,
    pub(crate) body: Value,
}

impl MockApiServer {
    pub(crate) fn lock_state(&self) -> MutexGuard<'_, ServerState> {
        self.0.lock()
    }

    pub(crate) fn create_client(&self) -> kube::Client {
        let server = self.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let server = server.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = serde_json::from_slice(&body.collect_bytes().await.unwrap())
                    .unwrap_or_default();
                let (status, response) = server.lock_state().handle_request(&head, body);
                http::Response::builder()
                    .status(status)
                    .body(Body::from(response.to_string().into_bytes()))
            }
        });
        kube::Client::new(service, "system")
    }
}

impl ServerState {
    fn handle_request(&mut self, head: &http::request::Parts, body: Value) -> (StatusCode, Value) {
        let path = head.uri.path();
        let query = head.uri.query().unwrap_or_default();
        if head.method == Method::GET {
            return self.handle_get(path, query);
        }
        if query.contains("dryRun=All") {
            return (StatusCode::OK, self.build_applied_object(path, body));
        }
        let user = head.headers.get("impersonate-user");
        self.writes.push(WriteRequest {
            method: head.method.clone(),
            path: path.into(),
            query: query.into(),
            impersonated_user: user.map(|user| user.to_str().unwrap().into()),
            body: body.clone(),
        });
        if head.method == Method::DELETE {
            return (StatusCode::OK, self.objects.remove(path).unwrap());
        }
        if path.ends_with("/status") {
            return (StatusCode::OK, json!({}));
        }
        let object = self.build_applied_object(path, body);
        self.objects.insert(path.into(), object.clone());
        (StatusCode::OK, object)
    }

    fn handle_get(&self, path: &str, query: &str) -> (StatusCode, Value) {
        let response = match path {
            "/version" => json!({"gitVersion": "v1.34.0"}),
            "/api" => build_discovery("", &["ConfigMap", "PersistentVolumeClaim"]),
            "/apis" => build_discovery("batch", &["Job"]),
            _ if query.contains("labelSelector") => {
                return build_failure(StatusCode::FORBIDDEN, json!({}));
            }
            _ if path.ends_with("/persistentvolumeclaims") => json!({"items": []}),
            _ if self.unroutable_path.as_deref() == Some(path) => {
                return build_failure(StatusCode::NOT_FOUND, json!({}));
            }
            _ => match self.objects.get(path) {
                Some(object) => object.clone(),
                None => return build_failure(StatusCode::NOT_FOUND, json!({"name": path})),
            },
        };
        (StatusCode::OK, response)
    }

    fn build_applied_object(&mut self, path: &str, mut object: Value) -> Value {
        self.last_version += 1;
        object["metadata"]["resourceVersion"] = self.last_version.to_string().into();
        object["metadata"]["uid"] = match self.objects.get(path) {
            Some(live) => live["metadata"]["uid"].clone(),
            None => format!("uid-{}", self.last_version).into(),
        };
        object
    }
}

fn build_discovery(group: &str, kinds: &[&str]) -> Value {
    let build_resource = |kind: &&str| {
        json!({
            "resource": format!("{}s", kind.to_lowercase()),
            "responseKind": {"group": group, "version": "v1", "kind": kind},
            "scope": "Namespaced",
            "verbs": ["list", "delete"],
        })
    };
    let resources: Vec<_> = kinds.iter().map(build_resource).collect();
    json!({"items": [{"metadata": {"name": group}, "versions": [{"version": "v1", "resources": resources}]}]})
}

fn build_failure(code: StatusCode, details: Value) -> (StatusCode, Value) {
    let status = json!({
        "kind": "Status",
        "status": "Failure",
        "message": code.to_string(),
        "code": code.as_u16(),
        "details": details,
    });
    (code, status)
}
