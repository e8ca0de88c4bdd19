//! One watch per SecretProviderClass in use, so that a node's load depends on its own pods and
//! not on the size of the cluster.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use keymount_common::clock;
use keymount_common::weak_map::WeakMap;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::client::{WatchError, watch_with_backoff};
use crate::names::REFRESH_ANNOTATION;
use crate::secret_provider_class::{ClassSpec, SecretProviderClass};

const INITIAL_LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// Shares one watch among all users of a SecretProviderClass.
pub struct ClassCache {
    client: Client,
    watches: WeakMap<ClassKey, ClassWatch>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct ClassKey {
    namespace: String,
    name: String,
}

/// The watch on one SecretProviderClass. Dropping it stops the watch.
pub struct ClassWatch {
    key: ClassKey,
    /// Receives each change of the class.
    pub state: watch::Receiver<ClassState>,
    _task: AbortOnDropHandle<()>,
}

/// What a watch has observed of its SecretProviderClass.
#[derive(Clone)]
pub enum ClassState {
    /// The first list has not completed.
    Pending,
    /// The watch failed, and no earlier version of the class is cached.
    Failed(WatchError),
    /// The class does not exist.
    Absent,
    /// The most recently observed version of the class.
    Found(Arc<CachedClass>),
}

/// One observed version of a SecretProviderClass.
pub struct CachedClass {
    /// The class's spec.
    pub spec: ClassSpec,
    /// The result of [`SecretProviderClass::format_spec_version`].
    pub spec_version: String,
    /// The value of the class's [`REFRESH_ANNOTATION`].
    pub refresh_request: Option<String>,
    /// When this process received this version. All pods of the class refresh as of this time,
    /// so that they share reads.
    pub observed_at: SystemTime,
}

/// The reason that a SecretProviderClass is unavailable.
#[derive(Debug, thiserror::Error)]
pub enum ClassLookupError {
    /// The class does not exist.
    #[error(
        "SecretProviderClass {class:?} does not exist in namespace {namespace}. Create it there, \
         or correct the name"
    )]
    Missing {
        /// The name of the class.
        class: String,
        /// The namespace that was searched.
        namespace: String,
    },
    /// The API server failed or timed out.
    #[error(
        "cannot read SecretProviderClass {class:?} from the API server: {}",
        .cause.as_ref().map_or("it did not respond".into(), WatchError::to_string)
    )]
    Api {
        /// The name of the class.
        class: String,
        /// The last error of the watch, or `None` if the first list timed out.
        cause: Option<WatchError>,
    },
}

impl ClassCache {
    /// Creates a cache with no watches.
    pub fn new(client: Client) -> Self {
        Self {
            client,
            watches: WeakMap::default(),
        }
    }

    /// Returns the watch on the class `name` in `namespace`, starting it if necessary.
    pub fn watch_class(&self, namespace: &str, name: &str) -> Arc<ClassWatch> {
        let key = ClassKey {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        };
        self.watches.get_or_create(key, |key| {
            let (sender, state) = watch::channel(ClassState::Pending);
            let api = Api::namespaced(self.client.clone(), &key.namespace);
            let task = tokio::spawn(run_class_watch(api, key.name.clone(), sender));
            ClassWatch {
                key: key.clone(),
                state,
                _task: AbortOnDropHandle::new(task),
            }
        })
    }
}

impl ClassWatch {
    /// Returns the class, after waiting a limited time for the first list to complete.
    pub async fn wait_for_class(&self) -> Result<Arc<CachedClass>, ClassLookupError> {
        let mut receiver = self.state.clone();
        let first_list = receiver.wait_for(|state| !matches!(state, ClassState::Pending));
        // After a timeout the state is still `Pending`.
        let _ = tokio::time::timeout(INITIAL_LIST_TIMEOUT, first_list).await;

        let class = self.key.name.clone();
        match self.state.borrow().clone() {
            ClassState::Found(cached) => Ok(cached),
            ClassState::Absent => Err(ClassLookupError::Missing {
                class,
                namespace: self.key.namespace.clone(),
            }),
            ClassState::Failed(error) => Err(ClassLookupError::Api {
                class,
                cause: Some(error),
            }),
            ClassState::Pending => Err(ClassLookupError::Api { class, cause: None }),
        }
    }

    /// Returns the class if it is cached, without waiting.
    pub fn get_cached_class(&self) -> Option<Arc<CachedClass>> {
        match &*self.state.borrow() {
            ClassState::Found(cached) => Some(cached.clone()),
            _ => None,
        }
    }
}

impl From<SecretProviderClass> for CachedClass {
    fn from(class: SecretProviderClass) -> Self {
        Self {
            spec_version: class.format_spec_version(),
            refresh_request: class.annotations().get(REFRESH_ANNOTATION).cloned(),
            spec: class.spec,
            observed_at: clock::now(),
        }
    }
}

async fn run_class_watch(
    api: Api<SecretProviderClass>,
    name: String,
    sender: watch::Sender<ClassState>,
) {
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let mut events = pin!(watch_with_backoff(api, config));
    let mut is_listed = false;
    while let Some(event) = events.next().await {
        let state = match event {
            Ok(Event::Init) => {
                is_listed = false;
                continue;
            }
            Ok(Event::InitApply(class) | Event::Apply(class)) => {
                is_listed = true;
                ClassState::Found(Arc::new(class.into()))
            }
            Ok(Event::InitDone) if is_listed => continue,
            Ok(Event::InitDone | Event::Delete(_)) => ClassState::Absent,
            // The cached class stays in use while the API server is unavailable.
            Err(_) if matches!(*sender.borrow(), ClassState::Found(_)) => continue,
            Err(error) => ClassState::Failed(error),
        };
        sender.send_replace(state);
    }
}
