//! The servers, fixture and results that all threads of a run share.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::canaries::CanaryRegistry;
use crate::fault_timeline::FaultTimeline;
use crate::git_workload::CommitHistory;
use crate::kv_writer::StaticSecrets;
use crate::raft::RaftCluster;
use crate::results::{SoakResults, log_progress};
use crate::{SECOND, pods};
use keymount_harness::postgres::PostgresServer;
use keymount_harness::*;

pub(crate) struct SoakContext {
    pub fixture: GitOpsFixture,
    pub postgres: PostgresServer,
    pub raft: RaftCluster,
    pub(crate) static_secrets: StaticSecrets,
    pub history: CommitHistory,
    pub canaries: CanaryRegistry,
    pub timeline: FaultTimeline,
    pub results: SoakResults,
    /// Force-deleted pods. A kubelet that restarts unpublishes their volumes before it stops their
    /// containers.
    pub force_deleted_pods: Mutex<HashSet<String>>,
}

impl SoakContext {
    pub(crate) fn build() -> Self {
        let raft = RaftCluster::start();
        log_progress("Vault is a Raft cluster of three");
        let fixture = GitOpsFixture::new("soak");
        chart::install(json!({
            "log": {"level": "trace"},
            "vault": {"refreshInterval": "5s", "allowedAddresses": [format!("https://{HOST}:*")]},
            "gitops": {"pollInterval": "3s"},
        }));
        log_progress("the chart is installed");
        let canaries = CanaryRegistry::default();
        let context = Self {
            postgres: PostgresServer::start(&fixture, "20s", "60s"),
            static_secrets: StaticSecrets::new(&fixture, &canaries),
            history: CommitHistory::start(&fixture),
            timeline: FaultTimeline::default(),
            results: SoakResults::default(),
            force_deleted_pods: Mutex::default(),
            fixture,
            raft,
            canaries,
        };
        pods::apply_classes(&context);
        context
    }
}

/// Calls the API server. Returns `None` if it fails or is down, and `Null` for status 404.
pub(crate) fn try_call_api(method: &str, path: &str, body: Value) -> Option<Value> {
    let mut request = HTTP_CLIENT.request(
        method.parse().unwrap(),
        format!("https://{HOST}:6443{path}"),
    );
    if !body.is_null() {
        request = request
            .header("Content-Type", "application/json")
            .body(body.to_string());
    }
    let HttpResponse { status, body } = send_request(request.timeout(4 * SECOND));
    match status {
        200..300 => Some(serde_json::from_str(&body).unwrap_or(Value::String(body))),
        404 => Some(Value::Null),
        _ => None,
    }
}

pub(crate) fn try_list_objects(path: &str) -> Option<Vec<Value>> {
    try_call_api("GET", path, Value::Null)?["items"]
        .as_array()
        .cloned()
}

pub(crate) fn get_name(object: &Value) -> String {
    get_string(&object["metadata"]["name"])
}
