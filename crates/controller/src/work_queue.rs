//! Runs kube's [`Controller`] on work items that are not Kubernetes objects.
//!
//! The leader reconciles units such as "one SecretProviderClass of one ServiceAccount", which it
//! derives from its watches. A [`WorkQueue`] keeps those units in a reflector store, so that kube
//! provides the deduplication, the requeue timers and the concurrency limit.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::channel::mpsc;
use futures::stream;
use k8s_openapi::NamespaceResourceScope;
use keymount_common::clock;
use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::Controller;
use kube::runtime::controller::Action;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, de};

use crate::object_key::ObjectKey;

/// kube cannot cancel a requeue, so the key of a removed item stays in memory until its requeue is
/// due. This limit prevents that memory from growing with the churn of items.
const MAX_REQUEUE_DELAY: Duration = Duration::from_mins(10);

/// Returns a requeue for `due_at`, or for an earlier time if that is far ahead. The reconciler must
/// therefore check whether its item is due.
pub(crate) fn requeue_at(due_at: SystemTime) -> Action {
    Action::requeue(clock::duration_until(due_at).min(MAX_REQUEUE_DELAY))
}

/// The work items of one [`Controller`], by key.
pub(crate) struct WorkQueue<T: 'static> {
    store: Store<WorkItem<T>>,
    writer: Mutex<Writer<WorkItem<T>>>,
    triggers: mpsc::UnboundedSender<ObjectRef<WorkItem<T>>>,
}

impl<T: Send + Sync + 'static> WorkQueue<T> {
    /// Returns an empty queue, and the controller that reconciles its items.
    pub(crate) fn with_controller() -> (Arc<Self>, Controller<WorkItem<T>>) {
        let (store, mut writer) = reflector::store();
        // A controller does not start until its store has received an initial list.
        writer.apply_watcher_event(&Event::InitDone);

        let (triggers, requests) = mpsc::unbounded();
        let controller =
            Controller::for_stream(stream::pending(), store.clone()).reconcile_on(requests);
        let queue = Self {
            store,
            writer: Mutex::new(writer),
            triggers,
        };
        (Arc::new(queue), controller)
    }

    /// Returns the item with `key`, unless it was removed or completed.
    pub(crate) fn get_item(&self, key: &ObjectKey) -> Option<Arc<WorkItem<T>>> {
        self.store.get(&to_object_ref(key))
    }

    /// Adds or replaces the item with `key`, and requests its reconciliation.
    pub(crate) fn insert_item(&self, key: &ObjectKey, value: T) {
        let item = WorkItem {
            metadata: ObjectMeta {
                namespace: Some(key.namespace.clone()),
                name: Some(key.name.clone()),
                ..ObjectMeta::default()
            },
            value: Arc::new(value),
        };
        self.writer.lock().apply_watcher_event(&Event::Apply(item));
        self.create_trigger(key).request_reconcile();
    }

    /// Removes the item with `key` and returns it. A reconciliation in progress continues.
    pub(crate) fn remove_item(&self, key: &ObjectKey) -> Option<Arc<WorkItem<T>>> {
        let mut writer = self.writer.lock();
        let item = self.get_item(key)?;
        writer.apply_watcher_event(&Event::Delete(WorkItem::clone(&item)));
        Some(item)
    }

    /// Removes `item`, unless it was replaced during its reconciliation.
    pub(crate) fn complete_item(&self, item: &WorkItem<T>) {
        let mut writer = self.writer.lock();
        let current = self.store.get(&ObjectRef::from_obj(item));
        if current.is_some_and(|current| Arc::ptr_eq(&current.value, &item.value)) {
            writer.apply_watcher_event(&Event::Delete(item.clone()));
        }
    }

    /// Returns a trigger for the item with `key`. The trigger does not keep the item alive.
    pub(crate) fn create_trigger(&self, key: &ObjectKey) -> ReconcileTrigger<T> {
        ReconcileTrigger {
            item: to_object_ref(key),
            sender: self.triggers.clone(),
        }
    }
}

fn to_object_ref<T>(key: &ObjectKey) -> ObjectRef<WorkItem<T>> {
    ObjectRef::new(&key.name).within(&key.namespace)
}

/// Requests reconciliations of one work item.
pub(crate) struct ReconcileTrigger<T> {
    item: ObjectRef<WorkItem<T>>,
    sender: mpsc::UnboundedSender<ObjectRef<WorkItem<T>>>,
}

impl<T> ReconcileTrigger<T> {
    /// Requests a reconciliation, which replaces any requeue that is scheduled for later.
    pub(crate) fn request_reconcile(&self) {
        // Sending fails only if the controller has stopped because this replica lost leadership.
        let _ = self.sender.unbounded_send(self.item.clone());
    }
}

/// A value with the name and namespace by which a [`Controller`] identifies it.
pub(crate) struct WorkItem<T> {
    metadata: ObjectMeta,
    value: Arc<T>,
}

impl<T> Deref for WorkItem<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Clone for WorkItem<T> {
    fn clone(&self) -> Self {
        Self {
            metadata: self.metadata.clone(),
            value: self.value.clone(),
        }
    }
}

/// Omits the value, which can contain secrets.
impl<T> fmt::Debug for WorkItem<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("WorkItem")
            .field("namespace", &self.metadata.namespace)
            .field("name", &self.metadata.name)
            .finish_non_exhaustive()
    }
}

/// [`Controller`] requires this trait even if it starts no watch of its own.
impl<'de, T> Deserialize<'de> for WorkItem<T> {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(de::Error::custom("a work item exists only in memory"))
    }
}

impl<T> Resource for WorkItem<T> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "WorkItem".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        "internal.keymount.dev".into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "workitems".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use kube::runtime::controller::Config;
    use tokio::time::{Instant, sleep};
    use tokio_util::task::AbortOnDropHandle;

    use super::*;

    const REQUEUE_DELAY: Duration = Duration::from_secs(10);

    /// A controller that records when it reconciles, and requeues each item.
    struct QueueFixture {
        queue: Arc<WorkQueue<Arc<()>>>,
        key: ObjectKey,
        reconcile_seconds: Arc<Mutex<Vec<u64>>>,
        _controller: AbortOnDropHandle<()>,
    }

    impl QueueFixture {
        fn new(config: Config) -> Self {
            let started_at = Instant::now();
            let (queue, controller) = WorkQueue::with_controller();
            let reconcile_seconds = Arc::new(Mutex::new(Vec::new()));
            let results = controller.with_config(config).run(
                move |_, seconds: Arc<Mutex<Vec<u64>>>| async move {
                    seconds.lock().push(started_at.elapsed().as_secs());
                    Ok::<_, !>(Action::requeue(REQUEUE_DELAY))
                },
                |_, never, _| *never,
                reconcile_seconds.clone(),
            );
            Self {
                queue,
                key: ObjectKey::new("shop", "database"),
                reconcile_seconds,
                _controller: AbortOnDropHandle::new(tokio::spawn(results.for_each(|_| async {}))),
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn trigger_replaces_scheduled_requeue_and_removal_stops_reconciliation() {
        let fixture = QueueFixture::new(Config::default());
        let QueueFixture { queue, key, .. } = &fixture;

        queue.insert_item(key, Arc::default());
        sleep(Duration::from_secs(13)).await;
        queue.create_trigger(key).request_reconcile();
        sleep(Duration::from_secs(12)).await;
        queue.remove_item(key);
        sleep(Duration::from_secs(60)).await;
        queue.insert_item(key, Arc::default());
        sleep(Duration::from_secs(1)).await;

        assert_eq!(*fixture.reconcile_seconds.lock(), [0, 10, 13, 23, 85]);
    }

    #[tokio::test(start_paused = true)]
    async fn debounce_restarts_on_insert_and_extends_requeue() {
        let fixture = QueueFixture::new(Config::default().debounce(Duration::from_secs(2)));
        let QueueFixture { queue, key, .. } = &fixture;

        queue.insert_item(key, Arc::default());
        sleep(Duration::from_secs(1)).await;
        queue.insert_item(key, Arc::default());
        sleep(Duration::from_secs(20)).await;

        assert_eq!(*fixture.reconcile_seconds.lock(), [3, 15]);
    }

    #[tokio::test(start_paused = true)]
    async fn completing_replaced_item_keeps_its_replacement() {
        let QueueFixture { queue, key, .. } = &QueueFixture::new(Config::default());
        queue.insert_item(key, Arc::default());
        let replaced = queue.get_item(key).unwrap();
        queue.insert_item(key, Arc::default());

        queue.complete_item(&replaced);
        let replacement = queue.get_item(key).unwrap();
        queue.complete_item(&replacement);

        assert!(queue.get_item(key).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn stopping_controller_drops_items_despite_live_trigger() {
        let fixture = QueueFixture::new(Config::default());
        let value = Arc::new(());
        fixture.queue.insert_item(&fixture.key, value.clone());
        let _trigger = fixture.queue.create_trigger(&fixture.key);
        sleep(Duration::from_secs(1)).await;

        drop(fixture);
        sleep(Duration::from_secs(1)).await;

        assert_eq!(Arc::strong_count(&value), 1);
    }
}
