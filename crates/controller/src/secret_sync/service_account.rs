//! Syncs Secrets that have no pod. A ServiceAccount's annotation lists SecretProviderClasses, and
//! the leader reads Vault as that ServiceAccount.
//!
//! Each pair of a ServiceAccount and a class is one work item, with its own state and schedule.

mod class_sync;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::ServiceAccount;
use keymount_api::event::{EventReason, emit_event};
use keymount_api::{is_valid_name, watch_with_backoff};
use keymount_common::clock;
use keymount_plan::secret_objects::SYNC_ANNOTATION;
use kube::api::PartialObjectMeta;
use kube::runtime::controller::Action;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::class_sync::ClassSync;
use super::cache::SyncCache;
use super::list_synced_classes;
use crate::context::ControllerContext;
use crate::object_key::ObjectKey;
use crate::work_queue::{WorkItem, WorkQueue, requeue_at};

type ServiceAccountMetadata = PartialObjectMeta<ServiceAccount>;

/// The work item for one class of one ServiceAccount.
struct ClassBinding {
    sync: Mutex<ClassSync>,
    events: Arc<PendingEvents>,
    /// Aborts a reconciliation in progress when the ServiceAccount no longer lists the class.
    cancellation: CancellationToken,
    _trigger_task: AbortOnDropHandle<()>,
}

/// The events that have occurred since the last reconciliation of a [`ClassBinding`].
#[derive(Default)]
struct PendingEvents {
    /// The class has changed, or a token or lease renewal has completed.
    has_update: AtomicBool,
    /// A Secret of the class was deleted or modified externally.
    has_drift: AtomicBool,
}

impl ClassBinding {
    /// Reconciles if an event has occurred, or if a retry or refresh is due.
    async fn reconcile_if_due(&self) -> Action {
        let mut sync = self.sync.lock().await;
        let has_update = self.events.has_update.swap(false, Ordering::Relaxed);
        let has_drift = self.events.has_drift.swap(false, Ordering::Relaxed);
        let is_due = sync.due_at.is_some_and(|due_at| due_at <= clock::now());
        if has_drift {
            sync.force_full_write();
        }
        if has_update || has_drift || is_due {
            sync.reconcile().await;
        }
        sync.due_at.map_or(Action::await_change(), requeue_at)
    }
}

/// Watches ServiceAccounts, and syncs the classes that they list.
pub(crate) async fn run_controller(context: &Arc<ControllerContext>, cache: &SyncCache) {
    let (queue, controller) = WorkQueue::with_controller();
    let results = controller.run(reconcile_binding, |_, never, _| *never, Arc::new(()));
    let mut index = BindingIndex {
        context,
        cache,
        queue,
        accounts: HashMap::new(),
    };
    tokio::select! {
        () = results.for_each(|_| async {}) => {}
        () = index.watch_service_accounts() => {}
    }
}

async fn reconcile_binding(binding: Arc<WorkItem<ClassBinding>>, _: Arc<()>) -> Result<Action, !> {
    // kube would propagate a panic, and so stop all of the leader's reconcilers.
    let reconciliation = AssertUnwindSafe(binding.reconcile_if_due()).catch_unwind();
    match binding
        .cancellation
        .run_until_cancelled(reconciliation)
        .await
    {
        Some(Ok(action)) => Ok(action),
        Some(Err(_)) => {
            tracing::error!(?binding, "stopped syncing a class after a panic");
            // The binding's state can be inconsistent, so it is not reconciled again.
            binding.cancellation.cancel();
            Ok(Action::await_change())
        }
        None => Ok(Action::await_change()),
    }
}

/// Derives the work items from the annotations of ServiceAccounts.
struct BindingIndex<'a> {
    context: &'a Arc<ControllerContext>,
    cache: &'a SyncCache,
    queue: Arc<WorkQueue<ClassBinding>>,
    /// The keys of the work items, by ServiceAccount UID. An account with no item has no entry.
    accounts: HashMap<String, BTreeSet<ObjectKey>>,
}

impl BindingIndex<'_> {
    async fn watch_service_accounts(&mut self) {
        let api = Api::<ServiceAccountMetadata>::all(self.context.client.clone());
        let mut events = pin!(watch_with_backoff(api, watcher::Config::default()));
        // The known accounts that the list in progress has not returned yet.
        let mut unlisted_uids = HashSet::new();
        while let Some(event) = events.next().await {
            let Ok(event) = event else { continue };
            match event {
                Event::Init => unlisted_uids = self.accounts.keys().cloned().collect(),
                Event::InitApply(account) | Event::Apply(account) => {
                    unlisted_uids.remove(&account.uid().unwrap_or_default());
                    self.update_account(&account);
                }
                Event::InitDone => {
                    for uid in unlisted_uids.drain() {
                        self.remove_account(&uid);
                    }
                }
                Event::Delete(account) => self.remove_account(&account.uid().unwrap_or_default()),
            }
        }
    }

    /// Adds and removes work items to match the annotation of `account`.
    fn update_account(&mut self, account: &ServiceAccountMetadata) {
        let uid = account.uid().unwrap_or_default();
        let previous_keys = self.accounts.remove(&uid).unwrap_or_default();
        let mut keys = BTreeSet::new();
        for class_name in list_synced_classes(&account.metadata) {
            if !is_valid_name(&class_name) {
                let message =
                    format!("{SYNC_ANNOTATION} must list names of classes, separated by commas");
                let subject = account.object_ref(&());
                emit_event(
                    &self.context.client,
                    subject,
                    EventReason::SecretSyncFailed,
                    &message,
                );
                continue;
            }
            let key = ObjectKey::new(
                account.namespace().unwrap_or_default(),
                format!("{uid}/{class_name}"),
            );
            if !previous_keys.contains(&key) {
                self.add_binding(&key, account, &class_name);
            }
            keys.insert(key);
        }

        for key in previous_keys.difference(&keys) {
            self.remove_binding(key);
        }
        if !keys.is_empty() {
            self.accounts.insert(uid, keys);
        }
    }

    fn remove_account(&mut self, uid: &str) {
        for key in self.accounts.remove(uid).unwrap_or_default() {
            self.remove_binding(&key);
        }
    }

    /// Adds a work item that is reconciled now, and again whenever its class changes, a token or
    /// lease renewal completes, or one of its Secrets drifts.
    fn add_binding(&self, key: &ObjectKey, account: &ServiceAccountMetadata, class_name: &str) {
        let sync = ClassSync::new(self.context.clone(), account.clone(), class_name);
        let events = Arc::new(PendingEvents::default());

        let trigger = self.queue.create_trigger(key);
        let mut class_changes = sync.subscribe_to_class();
        let renewals = sync.subscribe_to_renewals();
        let drift_notifier = self
            .cache
            .subscribe_to_drift(ObjectKey::new(&key.namespace, class_name));
        // Created before the task starts, so that it receives every later notification.
        let mut drift = Box::pin(drift_notifier.clone().notified_owned());
        let pending = events.clone();
        let trigger_task = tokio::spawn(async move {
            loop {
                tokio::select! {
                    Ok(()) = class_changes.changed() => {
                        pending.has_update.store(true, Ordering::Relaxed);
                    }
                    () = renewals.notified() => pending.has_update.store(true, Ordering::Relaxed),
                    () = &mut drift => {
                        drift.set(drift_notifier.clone().notified_owned());
                        pending.has_drift.store(true, Ordering::Relaxed);
                    }
                }
                trigger.request_reconcile();
            }
        });

        let binding = ClassBinding {
            sync: Mutex::new(sync),
            events,
            cancellation: CancellationToken::new(),
            _trigger_task: AbortOnDropHandle::new(trigger_task),
        };
        self.queue.insert_item(key, binding);
    }

    fn remove_binding(&self, key: &ObjectKey) {
        if let Some(binding) = self.queue.remove_item(key) {
            binding.cancellation.cancel();
        }
    }
}
