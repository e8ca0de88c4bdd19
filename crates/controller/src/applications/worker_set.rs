//! Watches Applications, and starts, updates and stops their workers.
//!
//! This does not use kube's `Controller`, because its store would keep the status of every
//! Application, which can list thousands of resources.

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use keymount_api::application::{Application, REFRESH_ANNOTATION};
use keymount_api::application_status::ApplicationStatus;
use keymount_api::watch_with_backoff;
use keymount_gitops::{ApplicationId, ApplicationInfo};
use keymount_source::compute_repository_key;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::worker::{self, ApplicationUpdate, WorkerContext};

const LIST_PAGE_SIZE: u32 = 100;
/// New and changed Applications share one fetch of their repository in each period of this length.
const FETCH_BATCH_INTERVAL: Duration = Duration::from_millis(500);

/// The workers of all Applications.
pub(super) struct WorkerSet {
    context: Arc<WorkerContext>,
    workers: HashMap<ApplicationId, WorkerHandle>,
    /// By repository key: the time of the next or the latest batched fetch.
    fetch_times: HashMap<String, Instant>,
}

struct WorkerHandle {
    updates: watch::Sender<ApplicationUpdate>,
    /// `None` while the list that returned the Application is in progress.
    task: Option<AbortOnDropHandle<()>>,
}

impl WorkerSet {
    pub(super) fn new(context: WorkerContext) -> Self {
        Self {
            context: Arc::new(context),
            workers: HashMap::new(),
            fetch_times: HashMap::new(),
        }
    }

    pub(super) async fn watch_applications(&mut self) {
        let api = Api::<Application>::all(self.context.controller.client.clone());
        let mut events = pin!(watch_with_backoff(
            api,
            watcher::Config::default().page_size(LIST_PAGE_SIZE)
        ));
        let mut listed_ids = HashSet::new();
        let mut list_started_at = Instant::now();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => {
                    listed_ids.clear();
                    list_started_at = Instant::now();
                }
                Ok(Event::InitApply(application)) => {
                    let id = ApplicationId::from_application(&application);
                    self.publish_update(&id, application, Some(list_started_at));
                    listed_ids.insert(id);
                }
                Ok(Event::InitDone) => self.finish_list(&std::mem::take(&mut listed_ids)),
                Ok(Event::Apply(application)) => {
                    let id = ApplicationId::from_application(&application);
                    self.publish_update(&id, application, None);
                    self.start_worker(&id);
                }
                Ok(Event::Delete(application)) => {
                    self.remove_worker(&ApplicationId::from_application(&application))
                }
                Err(error) => tracing::warn!(%error, "cannot watch Applications"),
            }
        }
    }

    /// Starts the workers of `listed_ids`, and removes all others. Workers do not start earlier
    /// because, until every Application is registered, a resource's owner could appear to be
    /// deleted.
    fn finish_list(&mut self, listed_ids: &HashSet<ApplicationId>) {
        let known_ids: Vec<_> = self.workers.keys().cloned().collect();
        for id in known_ids {
            if listed_ids.contains(&id) {
                self.start_worker(&id);
            } else {
                self.remove_worker(&id);
            }
        }
    }

    /// Registers `application` and sends it to its worker, unless only its status has changed.
    ///
    /// `list_started_at` is set if the Application was returned by a list.
    fn publish_update(
        &mut self,
        id: &ApplicationId,
        mut application: Application,
        list_started_at: Option<Instant>,
    ) {
        application.metadata.managed_fields = None;
        application.metadata.resource_version = None;
        application
            .annotations_mut()
            .remove("kubectl.kubernetes.io/last-applied-configuration");

        let mut previous = self
            .workers
            .get(id)
            .map(|worker| worker.updates.borrow().clone());
        if let Some(update) = &previous {
            if update.application.metadata == application.metadata {
                return;
            }
            // The Application was deleted and created again.
            if update.application.metadata.uid != application.metadata.uid {
                self.remove_worker(id);
                previous = None;
            }
        }

        let info = worker::build_application_info(
            &application,
            &self.context.controller.list_trusted_namespaces(),
        );
        let resolve_after = match list_started_at {
            Some(list_started_at) if previous.is_none() => list_started_at,
            _ => self.select_resolve_time(&application, &info, previous.as_ref()),
        };
        let wakeup = self
            .context
            .registry
            .register_application(id, info, resolve_after);

        // A worker reads the stored status only when it starts.
        if self
            .workers
            .get(id)
            .is_some_and(|worker| worker.task.is_some())
        {
            application.status = ApplicationStatus::default();
        }
        let update = ApplicationUpdate {
            application: Arc::new(application),
            resolve_after,
            wakeup,
        };
        if let Some(worker) = self.workers.get(id) {
            worker.updates.send_replace(update);
        } else {
            self.workers.insert(
                id.clone(),
                WorkerHandle {
                    updates: watch::Sender::new(update),
                    task: None,
                },
            );
        }
    }

    /// Returns the time after which the revisions of `application` must have been resolved.
    fn select_resolve_time(
        &mut self,
        application: &Application,
        info: &ApplicationInfo,
        previous: Option<&ApplicationUpdate>,
    ) -> Instant {
        let is_urgent = !application.operation.is_null()
            || application.annotations().contains_key(REFRESH_ANNOTATION)
            || application.metadata.deletion_timestamp.is_some();
        if is_urgent {
            return Instant::now();
        }
        // Removing the refresh annotation causes another fetch, because a second refresh request
        // that was made while it was present has changed nothing in the object.
        if let Some(previous) = previous
            && previous.application.spec == application.spec
            && !previous
                .application
                .annotations()
                .contains_key(REFRESH_ANNOTATION)
        {
            return previous.resolve_after;
        }
        self.schedule_batched_fetch(info.sources.first().map_or("", |source| &source.repo_url))
    }

    /// Returns now, unless the repository had a fetch within the batch interval. In that case,
    /// returns the end of that interval.
    fn schedule_batched_fetch(&mut self, repository_url: &str) -> Instant {
        let now = Instant::now();
        self.fetch_times
            .retain(|_, fetch_time| *fetch_time + FETCH_BATCH_INTERVAL > now);
        let fetch_time = self
            .fetch_times
            .entry(compute_repository_key(repository_url))
            .or_insert(now);
        if *fetch_time < now {
            *fetch_time += FETCH_BATCH_INTERVAL;
        }
        *fetch_time
    }

    fn start_worker(&mut self, id: &ApplicationId) {
        if let Some(handle) = self.workers.get_mut(id)
            && handle.task.is_none()
        {
            let task = tokio::spawn(worker::run_worker(
                self.context.clone(),
                handle.updates.subscribe(),
            ));
            handle.task = Some(AbortOnDropHandle::new(task));
        }
    }

    fn remove_worker(&mut self, id: &ApplicationId) {
        self.workers.remove(id);
        self.context.registry.unregister_application(id);
    }
}
