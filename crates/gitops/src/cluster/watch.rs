//! Watches on managed objects, one for each kind in use, and on the objects that supply Helm values.
//!
//! A watch only saves requests and wakes Applications. An object that it lacks is read from the API
//! server.

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use keymount_api::application_status::ResourceKey;
use keymount_common::backoff::Backoff;
use keymount_common::weak_map::WeakMap;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Cluster;
use super::api_resource::ApiResource;
use crate::model::application_id::ApplicationId;
use crate::model::live_summary::LiveSummary;
use crate::model::tracking::MANAGED_LABEL;
use crate::registry::ApplicationRegistry;

const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// A watch that has run for this long resets its backoff.
const BACKOFF_RESET_INTERVAL: Duration = Duration::from_secs(60);
const LIST_PAGE_SIZE: u32 = 50;
/// Each refresh also polls git, and an object that supplies values may change continuously.
const MIN_VALUES_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_EVENT_BATCH_SIZE: usize = 1000;

type SummaryCache = Arc<Mutex<HashMap<ResourceKey, LiveSummary>>>;
type SubscriberSet = Arc<Mutex<HashSet<ApplicationId>>>;

/// The running watches of one cluster.
#[derive(Default)]
pub(super) struct WatchSet {
    /// The key is an API resource and a namespace, which is empty for all namespaces.
    by_resource: WeakMap<(Arc<ApiResource>, String), ResourceWatch>,
    by_values_object: WeakMap<ResourceKey, ValuesWatch>,
}

/// A watch on the managed objects of one kind. It stops when no Application holds it.
pub(crate) struct ResourceWatch {
    summaries: SummaryCache,
    _task: AbortOnDropHandle<()>,
}

/// A watch on one object that supplies Helm values. It stops when no Application holds it.
pub struct ValuesWatch {
    /// The Applications that have read the object since it last changed.
    subscribers: SubscriberSet,
    _task: AbortOnDropHandle<()>,
}

impl ResourceWatch {
    /// Returns the last summary that the watch delivered for `key`.
    pub(crate) fn get_summary(&self, key: &ResourceKey) -> Option<LiveSummary> {
        self.summaries.lock().get(key).cloned()
    }
}

impl Cluster {
    /// Starts or joins the watch on `resource`. It is limited to `namespace` only if the cluster's
    /// credentials are.
    pub(crate) fn watch_resource(
        &self,
        resource: &Arc<ApiResource>,
        namespace: &str,
        registry: &Arc<ApplicationRegistry>,
    ) -> Arc<ResourceWatch> {
        let namespace = if self.namespaces.is_empty() {
            ""
        } else {
            namespace
        };
        self.watches
            .by_resource
            .get_or_create((resource.clone(), namespace.into()), |_| {
                let summaries = SummaryCache::default();
                let worker = ResourceWatchWorker {
                    api: self.create_dynamic_api(resource, namespace),
                    resource: resource.clone(),
                    server: self.server.clone(),
                    summaries: summaries.clone(),
                    registry: registry.clone(),
                };
                let task = tokio::spawn(worker.run_watch());
                ResourceWatch {
                    summaries,
                    _task: AbortOnDropHandle::new(task),
                }
            })
    }

    /// Refreshes `subscriber` at the next change of the object `key`. Call this before reading the
    /// object, so that no change is missed.
    pub(crate) fn watch_values_object(
        &self,
        resource: &ApiResource,
        key: &ResourceKey,
        subscriber: &ApplicationId,
        registry: &Arc<ApplicationRegistry>,
    ) -> Arc<ValuesWatch> {
        let watch = self
            .watches
            .by_values_object
            .get_or_create(key.clone(), |_| {
                let subscribers = SubscriberSet::default();
                let task = tokio::spawn(refresh_subscribers_on_change(
                    self.create_dynamic_api(resource, &key.namespace),
                    watcher::Config::default().fields(&format!("metadata.name={}", key.name)),
                    subscribers.clone(),
                    registry.clone(),
                ));
                ValuesWatch {
                    subscribers,
                    _task: AbortOnDropHandle::new(task),
                }
            });
        watch.subscribers.lock().insert(subscriber.clone());
        watch
    }

    fn create_dynamic_api(&self, resource: &ApiResource, namespace: &str) -> Api<DynamicObject> {
        let client = self.kube_client.clone();
        let resource = resource.to_kube_resource();
        match namespace {
            "" => Api::all_with(client, &resource),
            namespace => Api::namespaced_with(client, namespace, &resource),
        }
    }
}

async fn refresh_subscribers_on_change(
    api: Api<DynamicObject>,
    config: watcher::Config,
    subscribers: SubscriberSet,
    registry: Arc<ApplicationRegistry>,
) {
    let events = keymount_api::watch_with_backoff(api, config);
    let mut batches = pin!(events.ready_chunks(MAX_EVENT_BATCH_SIZE));
    while let Some(batch) = batches.next().await {
        let has_changed = batch.into_iter().any(|event| {
            matches!(
                event,
                Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_))
            )
        });
        if !has_changed {
            continue;
        }
        let now = Instant::now();
        let ids = std::mem::take(&mut *subscribers.lock());
        for id in &ids {
            registry.request_refresh(id, now);
        }
        tokio::time::sleep(MIN_VALUES_REFRESH_INTERVAL).await;
    }
}

/// The task behind a [`ResourceWatch`].
struct ResourceWatchWorker {
    api: Api<DynamicObject>,
    resource: Arc<ApiResource>,
    server: String,
    summaries: SummaryCache,
    registry: Arc<ApplicationRegistry>,
}

impl ResourceWatchWorker {
    /// Unlike `watch_with_backoff`, which resumes, this lists again after each failure, because the
    /// cached summaries can no longer be trusted.
    async fn run_watch(self) {
        let mut failure_count = 0;
        loop {
            let started_at = Instant::now();
            let config = watcher::Config::default()
                .labels(MANAGED_LABEL)
                .page_size(LIST_PAGE_SIZE);
            let mut events = pin!(watcher(self.api.clone(), config));
            while let Some(Ok(event)) = events.next().await {
                self.handle_event(event);
            }
            self.summaries.lock().clear();
            if started_at.elapsed() > BACKOFF_RESET_INTERVAL {
                failure_count = 0;
            }
            failure_count += 1;
            tracing::debug!(
                server = self.server,
                kind = self.resource.kind,
                "watch interrupted"
            );
            tokio::time::sleep(RESTART_BACKOFF.compute_jittered_delay(failure_count)).await;
        }
    }

    fn handle_event(&self, event: Event<DynamicObject>) {
        match event {
            Event::Init => self.summaries.lock().clear(),
            Event::InitApply(object) => {
                let (key, summary) = self.summarize_object(object);
                self.summaries.lock().insert(key, summary);
            }
            // An object that was deleted before the list has no event.
            Event::InitDone => self.registry.wake_all_applications(),
            Event::Apply(object) => {
                let (key, summary) = self.summarize_object(object);
                let previous = self.summaries.lock().insert(key.clone(), summary.clone());
                if previous.as_ref() != Some(&summary) {
                    self.wake_affected_applications(&key, previous, summary);
                }
            }
            Event::Delete(object) => {
                let (key, summary) = self.summarize_object(object);
                let previous = self.summaries.lock().remove(&key);
                self.wake_affected_applications(&key, previous, summary);
            }
        }
    }

    fn wake_affected_applications(
        &self,
        key: &ResourceKey,
        previous: Option<LiveSummary>,
        current: LiveSummary,
    ) {
        let previous_owner = previous.and_then(|summary| summary.owner);
        let owners = previous_owner.iter().chain(&current.owner);
        self.registry.wake_for_resource(&self.server, key, owners);
    }

    fn summarize_object(&self, mut object: DynamicObject) -> (ResourceKey, LiveSummary) {
        let namespace = object.namespace().unwrap_or_default();
        let key = ResourceKey::new(
            &self.resource.group,
            &self.resource.kind,
            &namespace,
            &object.name_any(),
        );
        let mut value = object.data.take();
        object.metadata.managed_fields = None;
        value["metadata"] = serde_json::to_value(object.metadata).unwrap_or_default();
        let summary = LiveSummary::from_object(&key, &value);
        (key, summary)
    }
}
