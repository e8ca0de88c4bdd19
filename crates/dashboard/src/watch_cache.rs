//! A reflector for the objects of one kind that the user may read, and the state of its watch.

use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::NamespaceResourceScope;
use keymount_api::{
    create_scoped_api, describe_error, query_with_namespace_fallback, watch_with_backoff,
};
use kube::api::ListParams;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::{self, Event};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const RESTART_DELAY: Duration = Duration::from_secs(3);
/// The time that a request waits for the first list before it gets a placeholder page.
const INITIAL_LIST_TIMEOUT: Duration = Duration::from_secs(2);
/// Pages are redrawn at least this often, to update their relative times.
const MAX_REDRAW_INTERVAL: Duration = Duration::from_secs(20);

/// The reason that objects cannot be listed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ListError {
    Forbidden { message: String },
    CrdNotInstalled,
    RequestFailed { message: String },
}

impl From<kube::Error> for ListError {
    fn from(error: kube::Error) -> Self {
        match &error {
            kube::Error::Api(status) if matches!(status.code, 401 | 403) => Self::Forbidden {
                message: describe_error(&error),
            },
            kube::Error::Api(status) if status.code == 404 => Self::CrdNotInstalled,
            _ => Self::RequestFailed {
                message: describe_error(&error),
            },
        }
    }
}

/// The objects of a [`WatchCache`], and the state of its watch.
pub(crate) struct WatchState<K: Resource<DynamicType = ()> + 'static> {
    /// `None` before the first list, and after the user loses permission to list.
    store: Option<Store<K>>,
    /// The namespace to which the watch is limited, if any.
    pub(crate) namespace: Option<String>,
    pub(crate) error: Option<ListError>,
}

impl<K: Resource<DynamicType = ()> + Clone + 'static> WatchState<K> {
    pub(crate) fn is_listed(&self) -> bool {
        self.store.is_some()
    }

    /// Returns the objects, sorted by namespace and name.
    pub(crate) fn list_objects(&self) -> Vec<Arc<K>> {
        let mut objects = self.store.as_ref().map_or_default(Store::state);
        objects.sort_unstable_by(|left, right| {
            let left = left.meta();
            let right = right.meta();
            (&left.namespace, &left.name).cmp(&(&right.namespace, &right.name))
        });
        objects
    }

    pub(crate) fn get_object(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.store
            .as_ref()?
            .get(&ObjectRef::new(name).within(namespace))
    }

    /// Records `error`, and returns whether it differs from the previous one. The last list stays
    /// visible during an outage, but not after the permission or the CRD is removed.
    fn record_error(&mut self, error: ListError) -> bool {
        if !matches!(error, ListError::RequestFailed { .. }) {
            self.store = None;
        }
        let is_changed = self.error.as_ref() != Some(&error);
        self.error = Some(error);
        is_changed
    }
}

/// The objects of kind `K`, which a background task keeps current until this is dropped.
pub(crate) struct WatchCache<K: Resource<DynamicType = ()> + 'static>(
    watch::Receiver<WatchState<K>>,
);

impl<K> WatchCache<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    pub(crate) fn start(client: Client, namespace: Option<String>) -> Self {
        let (sender, receiver) = watch::channel(WatchState {
            store: None,
            namespace: None,
            error: None,
        });
        tokio::spawn(async move {
            // Restarting also detects changed permissions, and serves a user who may list but not
            // watch.
            while !sender.is_closed() {
                if let Err(error) =
                    Self::run_reflector(&client, namespace.as_deref(), &sender).await
                {
                    sender.send_if_modified(|state| state.record_error(error));
                }
                sleep(RESTART_DELAY).await;
            }
        });
        Self(receiver)
    }

    /// Lists, and then watches until the watch fails. Only a failed list is an error.
    async fn run_reflector(
        client: &Client,
        namespace: Option<&str>,
        sender: &watch::Sender<WatchState<K>>,
    ) -> Result<(), ListError> {
        let params = &ListParams::default().limit(1);
        let list_one =
            |namespace| async move { create_scoped_api::<K>(client, namespace).list(params).await };
        let (namespace, permission_check) =
            query_with_namespace_fallback(client, namespace, list_one).await;
        permission_check?;

        let (store, mut writer) = reflector::store();
        let mut events = pin!(watch_with_backoff(
            create_scoped_api(client, namespace),
            watcher::Config::default()
        ));
        let mut is_listing = true;
        while let Some(event) = events.next().await {
            let event = match event {
                Ok(event) => event,
                Err(error) if is_listing => {
                    return Err(ListError::RequestFailed {
                        message: error.to_string(),
                    });
                }
                Err(_) => break,
            };
            writer.apply_watcher_event(&event);
            is_listing = matches!(event, Event::Init | Event::InitApply(_));
            if !is_listing {
                let namespace = namespace.map(String::from);
                sender.send_replace(WatchState {
                    store: Some(store.clone()),
                    namespace,
                    error: None,
                });
            }
        }
        Ok(())
    }

    /// Calls `reader` with the current state, after a limited wait for the first list.
    pub(crate) async fn read_state<T>(&self, reader: impl FnOnce(&WatchState<K>) -> T) -> T {
        let mut receiver = self.0.clone();
        let first_result = receiver.wait_for(|state| state.is_listed() || state.error.is_some());
        let _ = timeout(INITIAL_LIST_TIMEOUT, first_result).await;
        reader(&receiver.borrow())
    }

    /// Yields immediately, and then whenever a page may have changed, at most once per
    /// `min_interval`.
    pub(crate) fn watch_changes(&self, min_interval: Duration) -> impl Stream<Item = ()> + use<K> {
        let mut receiver = self.0.clone();
        receiver.mark_unchanged();
        let changes = stream::unfold(receiver, move |mut receiver| async move {
            sleep(min_interval).await;
            match timeout(MAX_REDRAW_INTERVAL, receiver.changed()).await {
                Ok(Err(_closed)) => None,
                Ok(Ok(())) | Err(_) => Some(((), receiver)),
            }
        });
        stream::iter([()]).chain(changes)
    }
}
