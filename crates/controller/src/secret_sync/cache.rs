//! The leader's cache of synced Secrets, and of the mounted volumes that can supply their values.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use keymount_api::{PodRef, PodStatus, VolumeStatus};
use keymount_common::weak_map::WeakMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::provenance::SecretSource;
use crate::object_key::ObjectKey;

/// The fields of pod statuses and of Secret metadata that the reconcilers need.
#[derive(Default)]
pub(crate) struct SyncCache {
    state: Mutex<CacheState>,
    /// Notified when a list completes.
    list_finished: Notify,
    /// Notified when a pod status is added, changed or deleted.
    mount_changed: Notify,
    /// By SecretProviderClass. Notified when one of its Secrets is deleted or modified externally.
    drift_notifiers: WeakMap<ObjectKey, Notify>,
}

/// The part of a [`SyncCache`] that its lock protects.
#[derive(Default)]
pub(crate) struct CacheState {
    /// By SecretProviderClass, and then by the name of the pod status.
    mounts: HashMap<ObjectKey, BTreeMap<String, CachedMount>>,
    secrets: HashMap<ObjectKey, CachedSecret>,
    /// The kinds whose last list has completed. The map of any other kind is incomplete.
    listed_kinds: BTreeSet<WatchedKind>,
}

/// A kind of object that the cache stores.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WatchedKind {
    PodStatus,
    Secret,
}

/// One pod's mount of a SecretProviderClass.
pub(crate) struct CachedMount {
    pub(crate) pod: PodRef,
    pub(crate) secret_names: Vec<String>,
    pub(crate) created_at: Option<Timestamp>,
    pub(crate) status: VolumeStatus,
}

/// One synced Secret.
pub(crate) struct CachedSecret {
    pub(crate) source: Option<SecretSource>,
    /// Whether another field manager changed the data, and no resync has been requested since.
    pub(crate) has_drifted: bool,
}

impl SyncCache {
    /// Discards the objects of `kind`, which are about to be listed again.
    pub(crate) fn begin_list(&self, kind: WatchedKind) {
        let mut state = self.state.lock();
        state.listed_kinds.remove(&kind);
        match kind {
            WatchedKind::PodStatus => state.mounts = HashMap::new(),
            WatchedKind::Secret => state.secrets = HashMap::new(),
        }
    }

    pub(crate) fn finish_list(&self, kind: WatchedKind) {
        self.state.lock().listed_kinds.insert(kind);
        self.list_finished.notify_waiters();
    }

    /// Stores `mount`, and returns the mount that it replaces.
    pub(crate) fn insert_mount(
        &self,
        class: &ObjectKey,
        status_name: String,
        mount: CachedMount,
    ) -> Option<CachedMount> {
        let previous = self
            .state
            .lock()
            .mounts
            .entry(class.clone())
            .or_default()
            .insert(status_name, mount);
        self.mount_changed.notify_waiters();
        previous
    }

    pub(crate) fn remove_mount(&self, class: &ObjectKey, status_name: &str) {
        let mut state = self.state.lock();
        let Some(mounts) = state.mounts.get_mut(class) else {
            return;
        };
        mounts.remove(status_name);
        if mounts.is_empty() {
            state.mounts.remove(class);
        }
        self.mount_changed.notify_waiters();
    }

    pub(crate) fn insert_secret(&self, key: ObjectKey, secret: CachedSecret) {
        self.state.lock().secrets.insert(key, secret);
    }

    pub(crate) fn remove_secret(&self, key: &ObjectKey) {
        self.state.lock().secrets.remove(key);
    }

    /// Returns a notifier for the deletion or external modification of a Secret of `class`.
    pub(crate) fn subscribe_to_drift(&self, class: ObjectKey) -> Arc<Notify> {
        self.drift_notifiers.get_or_create(class, |_| Notify::new())
    }

    pub(crate) fn notify_drift(&self, class: &ObjectKey) {
        if let Some(notifier) = self.drift_notifiers.get(class) {
            notifier.notify_waiters();
        }
    }

    /// Returns every SecretProviderClass that at least one pod mounts.
    pub(crate) fn list_mounted_classes(&self) -> Vec<ObjectKey> {
        self.state.lock().mounts.keys().cloned().collect()
    }

    /// Returns the names of the SecretProviderClasses that `pod` mounts.
    pub(crate) fn list_pod_classes(&self, pod: &PodRef) -> BTreeSet<String> {
        let mut class_names = BTreeSet::new();
        for (class, mounts) in &self.state.lock().mounts {
            if class.namespace == pod.namespace
                && mounts.contains_key(&PodStatus::format_name(pod, &class.name))
            {
                class_names.insert(class.name.clone());
            }
        }
        class_names
    }

    /// Returns the status that the node last reported for `pod`'s volume of `class_name`.
    pub(crate) fn get_volume_status(&self, pod: &PodRef, class_name: &str) -> Option<VolumeStatus> {
        let state = self.state.lock();
        let mounts = state
            .mounts
            .get(&ObjectKey::new(&pod.namespace, class_name))?;
        let mount = mounts.get(&PodStatus::format_name(pod, class_name))?;
        // The status can belong to an earlier pod with the same name.
        if mount.pod != *pod {
            return None;
        }
        Some(mount.status.clone())
    }

    /// Waits until `extract` returns a value for the status of `pod`'s volume of `class_name`.
    pub(crate) async fn wait_for_volume_status<T>(
        &self,
        pod: &PodRef,
        class_name: &str,
        extract: impl Fn(&VolumeStatus) -> Option<T>,
    ) -> T {
        loop {
            // A `Notified` receives `notify_waiters` from its creation, so no change is missed.
            let changed = self.mount_changed.notified();
            if let Some(status) = self.get_volume_status(pod, class_name)
                && let Some(value) = extract(&status)
            {
                return value;
            }
            changed.await;
        }
    }

    /// Waits until no list is in progress, and then calls `operation` with the lock held.
    pub(crate) async fn with_complete_state<T>(
        &self,
        operation: impl FnOnce(&mut CacheState) -> T,
    ) -> T {
        loop {
            let list_finished = self.list_finished.notified();
            {
                let mut state = self.state.lock();
                if state.is_complete() {
                    return operation(&mut state);
                }
            }
            list_finished.await;
        }
    }
}

impl CacheState {
    fn is_complete(&self) -> bool {
        self.listed_kinds.contains(&WatchedKind::PodStatus)
            && self.listed_kinds.contains(&WatchedKind::Secret)
    }

    /// Returns the name of the pod status whose node must send its values, if a Secret of `class`
    /// is missing, has drifted, or contains the values of a pod that no longer exists.
    ///
    /// Clears the drift flag of each Secret that it examines.
    pub(crate) fn select_resync_source(&mut self, class: &ObjectKey) -> Option<String> {
        let mounts = self.mounts.get(class)?;
        let (preferred_name, preferred_mount) = mounts
            .iter()
            .max_by_key(|(_, mount)| (mount.status.error.is_none(), mount.created_at))?;

        for secret_name in &preferred_mount.secret_names {
            let Some(secret) = self
                .secrets
                .get_mut(&ObjectKey::new(&class.namespace, secret_name))
            else {
                return Some(preferred_name.clone());
            };
            let has_drifted = std::mem::take(&mut secret.has_drifted);
            let source_name = match &secret.source {
                None => preferred_name,
                // The ServiceAccount reconciler restores its own Secrets.
                Some(SecretSource::ServiceAccount { .. }) => continue,
                Some(SecretSource::Pod { uid, .. }) => {
                    match mounts.iter().find(|(_, mount)| mount.pod.uid == *uid) {
                        Some((name, _)) => name,
                        None => return Some(preferred_name.clone()),
                    }
                }
            };
            if has_drifted {
                return Some(source_name.clone());
            }
        }
        None
    }
}
