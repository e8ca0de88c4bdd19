//! Keeps an Application's author from using the permissions of a user who runs a command on it.
//!
//! Such a command reads Helm values, sends a render to another cluster or opens a local path only for a
//! spec that the controller has rendered within the author's permissions. Only the controller can write
//! the status that shows this.

use std::sync::Arc;
use std::time::Duration;

use keymount_api::application::Application;
use keymount_source::{SourceAccess, is_local_source};
use kube::{Api, Client, ResourceExt};

use crate::cluster::Cluster;
use crate::error::{Error, NotAcceptedReason, PrivilegedAction};
use crate::model::spec::ValidatedSpec;

// The controller observes a new generation, such as the end of a manual sync, within a few seconds.
const MAX_POLL_COUNT: u32 = 20;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Returns what rendering `spec` would do with the user's permissions. Returns `None` if it only reads its
/// remote sources and stays in the local cluster.
pub(super) fn find_privileged_action(
    spec: &ValidatedSpec,
    local_cluster: &Arc<Cluster>,
    access: &SourceAccess,
) -> Option<PrivilegedAction> {
    if local_cluster
        .select_destination(&spec.raw.destination, [])
        .is_err()
    {
        return Some(PrivilegedAction::UseRemoteDestination);
    }
    let has_values_from = spec
        .sources
        .iter()
        .any(|source| !source.helm.values_from.is_empty());
    if has_values_from || !spec.raw.template_resource_refs.is_empty() {
        return Some(PrivilegedAction::ReadHelmValues);
    }
    if access.allow_local_urls && spec.sources.iter().any(is_local_source) {
        return Some(PrivilegedAction::OpenLocalPath);
    }
    None
}

/// Waits briefly for the controller to observe the spec of `application`, and returns the destination
/// server that it accepted. `action` is named in the error.
pub(super) async fn require_accepted_spec(
    application: &Application,
    action: PrivilegedAction,
    client: &Client,
) -> Result<String, Error> {
    let api = Api::<Application>::namespaced(
        client.clone(),
        &application.namespace().unwrap_or_default(),
    );
    let mut latest = application.clone();
    for _ in 0..MAX_POLL_COUNT {
        if is_generation_observed(&latest) {
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        match api.get(&application.name_any()).await {
            Ok(fetched)
                if fetched.uid() == application.uid() && fetched.spec == application.spec =>
            {
                latest = fetched
            }
            _ => break,
        }
    }
    match get_accepted_server(&latest) {
        Ok(server) => Ok(server.into()),
        Err(reason) => Err(Error::SpecNotAccepted { action, reason }),
    }
}

/// Returns the server that the controller accepted as the destination of the current spec.
fn get_accepted_server(application: &Application) -> Result<&str, NotAcceptedReason> {
    if application.metadata.deletion_timestamp.is_some() {
        return Err(NotAcceptedReason::Deleting);
    }
    if !is_generation_observed(application) {
        return Err(NotAcceptedReason::NotObserved);
    }
    let mut problems = application.status.iter_problem_conditions();
    match problems.find(|problem| {
        matches!(
            problem.r#type.as_str(),
            "InvalidSpecError" | "ComparisonError"
        )
    }) {
        Some(problem) => Err(NotAcceptedReason::Failed(problem.message.clone())),
        None => Ok(&application.status.server),
    }
}

fn is_generation_observed(application: &Application) -> bool {
    application.metadata.generation == Some(application.status.observed_generation)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn spec_is_accepted_only_after_render_of_current_generation() {
        let get_server = |metadata: Value, condition_type: &str| {
            let conditions = json!([{"type": condition_type, "status": "True"}]);
            let status =
                json!({"observedGeneration": 2, "server": "east", "conditions": conditions});
            let application =
                serde_json::from_value(json!({"metadata": metadata, "spec": {}, "status": status}));
            get_accepted_server(&application.unwrap())
                .ok()
                .map(String::from)
        };
        for condition_type in ["Ready", "GuardError", "SyncError"] {
            assert_eq!(
                get_server(json!({"generation": 2}), condition_type).as_deref(),
                Some("east")
            );
        }
        let rejected = [
            get_server(json!({"generation": 2}), "InvalidSpecError"),
            get_server(json!({"generation": 2}), "ComparisonError"),
            get_server(json!({"generation": 3}), "Ready"),
            get_server(
                json!({"generation": 2, "deletionTimestamp": "2026-01-01T00:00:00Z"}),
                "Ready",
            ),
        ];
        assert_eq!(rejected, [None, None, None, None]);
    }
}
