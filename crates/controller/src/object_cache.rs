//! Reflectors that run in the background and report changes.

use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::task::JoinSet;

/// A set of reflectors, which stop when it is dropped.
#[derive(Default)]
pub(crate) struct ReflectorSet {
    tasks: JoinSet<()>,
    changed: Arc<Notify>,
}

impl ReflectorSet {
    /// Starts a reflector for the objects that `config` selects, and returns its store.
    pub(crate) fn spawn_reflector<K>(&mut self, api: Api<K>, config: watcher::Config) -> Store<K>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let (store, mut writer) = reflector::store();
        let changed = self.changed.clone();
        self.tasks.spawn(async move {
            let mut events = pin!(keymount_api::watch_with_backoff(api, config));
            while let Some(event) = events.next().await {
                let Ok(event) = event else { continue };
                writer.apply_watcher_event(&event);
                // The store shows the result of a list only when the list is complete.
                if !matches!(event, Event::Init | Event::InitApply(_)) {
                    changed.notify_one();
                }
            }
        });
        store
    }

    /// Waits until any store has changed since the previous call.
    pub(crate) async fn wait_for_change(&self) {
        self.changed.notified().await;
    }
}

/// Returns the configuration of a watch for the objects named `name`.
pub(crate) fn select_by_name(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}
