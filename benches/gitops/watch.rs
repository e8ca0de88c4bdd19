//! Observes changes with a watch, because polling would add load and latency.

use std::collections::HashSet;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::{WatchStreamExt, watcher};
use tokio_util::task::AbortOnDropHandle;

use keymount_harness::*;

/// The changes to one kind in one namespace, each with the time at which it was received.
pub(crate) struct ObjectWatcher {
    changes: mpsc::Receiver<(Instant, DynamicObject)>,
    _task: AbortOnDropHandle<()>,
}

pub(crate) fn get_api_resource(object: &Value) -> ApiResource {
    let kind: kube::api::TypeMeta = serde_json::from_value(object.clone()).unwrap();
    ApiResource::from_gvk(&kind.try_into().unwrap())
}

pub(crate) fn has_condition(object: &DynamicObject, condition: &str) -> bool {
    get_array(&object.data["status"]["conditions"])
        .iter()
        .any(|entry| entry["type"] == condition && entry["status"] == "True")
}

impl ObjectWatcher {
    /// Watches the objects with the same kind and namespace as `example`.
    pub(crate) fn start(example: &Value) -> Self {
        let client = RUNTIME.block_on(kube::Client::try_default()).unwrap();
        let namespace = get_string(&example["metadata"]["namespace"]);
        let api = kube::Api::namespaced_with(client, &namespace, &get_api_resource(example));
        let (sender, changes) = mpsc::channel();
        let objects = watcher(api, Default::default())
            .default_backoff()
            .applied_objects();
        let task = RUNTIME.spawn(objects.for_each(move |object| {
            if let Ok(object) = object {
                let _ = sender.send((Instant::now(), object));
            }
            async {}
        }));
        Self {
            changes,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub(crate) fn discard_pending(&self) {
        self.changes.try_iter().for_each(drop);
    }

    /// Waits until `count` objects have satisfied `predicate`, and returns when the last one was
    /// received.
    pub(crate) fn wait_for_objects(
        &self,
        count: usize,
        predicate: impl Fn(&DynamicObject) -> bool,
    ) -> Instant {
        let mut passed = HashSet::new();
        loop {
            let (time, object) = self
                .changes
                .recv_timeout(Duration::from_secs(300))
                .expect("nothing changes");
            if predicate(&object) && passed.insert(object.metadata.name) && passed.len() == count {
                return time;
            }
        }
    }
}
