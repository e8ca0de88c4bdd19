//! Finds the `FailedMount` Events that keep a workload's pods from starting, for its health message.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Event, Pod};
use keymount_api::application_status::{HealthAssessment, ResourceKey};
use keymount_common::backoff::Backoff;
use keymount_common::object::str_or_empty;
use keymount_common::text::truncate_bytes;
use kube::api::ListParams;
use serde_json::Value;

use crate::cluster::api_error::ApiError;
use crate::cluster::api_resource::{ApiResource, build_collection_request};
use crate::cluster::client::ClusterClient;
use crate::cluster::discovery::Discovery;
use crate::cycle::ReconcileCycle;
use crate::inventory::{Inventory, InventoryEntry};

const INITIAL_DELAY: Duration = Duration::from_secs(3);
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(4);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);
const PENDING_PODS_SELECTOR: &str = "status.phase=Pending";
const MAX_LISTED_EVENTS: u32 = 500;
/// A pod's name has at least this much of the name of its workload.
const POD_NAME_PREFIX_BYTES: usize = 50;
const MAX_MESSAGE_BYTES: usize = 1000;

/// Polls for mount errors while a workload is not healthy.
#[derive(Default)]
pub(crate) struct MountErrorPoller {
    schedule: Option<PollSchedule>,
}

struct PollSchedule {
    unhealthy_since: Instant,
    next_poll_at: Instant,
}

impl MountErrorPoller {
    /// Updates the mount errors in `inventory`, if that is due. The interval grows with the time for which
    /// a workload has been unhealthy.
    pub(crate) async fn poll_mount_errors(
        &mut self,
        cycle: &ReconcileCycle<'_>,
        inventory: &mut Inventory,
        is_sync_running: bool,
    ) {
        let has_unhealthy_workload = inventory
            .iter()
            .any(|(key, entry)| is_unhealthy_workload(key, entry));
        let discovery = match &cycle.discovery {
            Some(discovery) if has_unhealthy_workload => discovery,
            _ => {
                self.schedule = None;
                for entry in inventory.values_mut() {
                    entry.mount_error = None;
                }
                return;
            }
        };
        let now = Instant::now();
        let schedule = self.schedule.get_or_insert(PollSchedule {
            unhealthy_since: now,
            next_poll_at: now + INITIAL_DELAY,
        });
        if schedule.next_poll_at <= now {
            let interval = schedule.unhealthy_since.elapsed().max(MIN_POLL_INTERVAL);
            schedule.next_poll_at =
                now + Backoff::new(interval, MAX_POLL_INTERVAL).compute_jittered_delay(1);
            update_mount_errors(&cycle.context.client, discovery, inventory).await;
            // The message of a waiting sync repeats the health message, so it must be built again.
            if is_sync_running {
                cycle.requeue_at(now);
            }
        }
        cycle.requeue_at(schedule.next_poll_at);
    }
}

fn has_pods(key: &ResourceKey) -> bool {
    matches!(
        key.group_kind(),
        ("apps", _) | ("batch", "Job") | ("", "Pod")
    )
}

fn is_unhealthy_workload(key: &ResourceKey, entry: &InventoryEntry) -> bool {
    let health = entry.live_summary().and_then(|live| live.health.as_ref());
    has_pods(key) && health.is_some_and(|health| !health.is_healthy_or_suspended())
}

/// Failed requests are ignored, because a tenant may lack the permission to read Events.
async fn update_mount_errors(
    client: &ClusterClient,
    discovery: &Discovery,
    inventory: &mut Inventory,
) {
    let mut events_by_namespace = HashMap::new();
    for (key, entry) in inventory {
        entry.mount_error = None;
        if !has_pods(key)
            || entry.live_summary().is_none()
            || entry
                .compute_health()
                .as_ref()
                .is_none_or(HealthAssessment::is_healthy_or_suspended)
        {
            continue;
        }
        if !events_by_namespace.contains_key(&key.namespace) {
            let events = list_failed_mount_events(client, &key.namespace)
                .await
                .unwrap_or_default();
            events_by_namespace.insert(key.namespace.clone(), events);
        }
        let events = &events_by_namespace[&key.namespace];
        if !events.is_empty()
            && let Some(api_resource) = discovery.find_version_or_preferred(key, &entry.version)
        {
            let pods = list_workload_pods(client, &api_resource, key)
                .await
                .unwrap_or_default();
            entry.mount_error = format_mount_error(key, &pods, events);
        }
    }
}

async fn list_failed_mount_events(
    client: &ClusterClient,
    namespace: &str,
) -> Result<Vec<Value>, ApiError> {
    // The API server has pods in its cache, but reads every Event of the namespace from etcd.
    let params = ListParams::default().fields(PENDING_PODS_SELECTOR).limit(1);
    let pending_pods = client
        .list_metadata(&build_collection_request::<Pod>(namespace), &params)
        .await?;
    if pending_pods.is_empty() {
        return Ok(Vec::new());
    }
    let params = ListParams::default()
        .fields("reason=FailedMount")
        .limit(MAX_LISTED_EVENTS);
    client
        .list_objects(&build_collection_request::<Event>(namespace), &params)
        .await
}

/// Lists the pending pods that the workload `key` selects, or the workload itself if it is a Pod.
async fn list_workload_pods(
    client: &ClusterClient,
    api_resource: &ApiResource,
    key: &ResourceKey,
) -> Result<Vec<Value>, ApiError> {
    let Some(workload) = client.get(&api_resource.to_endpoint(key)).await? else {
        return Ok(Vec::new());
    };
    if key.kind == "Pod" {
        return Ok(vec![workload]);
    }
    let labels = workload["spec"]["selector"]["matchLabels"]
        .as_object()
        .into_iter()
        .flatten();
    let requirements: Vec<_> = labels
        .map(|(name, value)| format!("{name}={}", str_or_empty(value)))
        .collect();
    let params = ListParams::default()
        .fields(PENDING_PODS_SELECTOR)
        .labels(&requirements.join(","));
    client
        .list_objects(&build_collection_request::<Pod>(&key.namespace), &params)
        .await
}

/// Formats the most informative of the `events` about one of the pending `pods` of the workload `key`.
fn format_mount_error(key: &ResourceKey, pods: &[Value], events: &[Value]) -> Option<String> {
    let name_prefix = truncate_bytes(&key.name, POD_NAME_PREFIX_BYTES);
    let is_about_pending_pod = |event: &&Value| {
        pods.iter().any(|pod| {
            pod["metadata"]["uid"] == event["involvedObject"]["uid"]
                && pod["status"]["phase"] == "Pending"
                && str_or_empty(&pod["metadata"]["name"]).starts_with(name_prefix)
        })
    };
    // A driver's error says more than kubelet's timeout. Only the text of an Event tells them apart.
    let event = events
        .iter()
        .filter(is_about_pending_pod)
        .max_by_key(|event| {
            let is_driver_error = str_or_empty(&event["message"]).contains("rpc error");
            (is_driver_error, str_or_empty(&event["lastTimestamp"]))
        })?;
    let pod_name = str_or_empty(&event["involvedObject"]["name"]);
    Some(format!(
        "pod {pod_name}: {}",
        truncate_bytes(str_or_empty(&event["message"]), MAX_MESSAGE_BYTES)
    ))
}
