//! The state that all parts of a controller replica share.

use std::sync::{Arc, Weak};

use k8s_openapi::NamespaceResourceScope;
use keymount_api::class_cache::ClassCache;
use keymount_common::weak_map::WeakMap;
use keymount_gitops::ApplicationRegistry;
use keymount_secrets::SecretManager;
use kube::{Api, Client, Resource};
use parking_lot::Mutex;

use crate::config::Config;
use crate::metrics::ControllerMetrics;
use crate::object_key::ObjectKey;

/// The configuration, clients and caches of one replica.
pub(crate) struct ControllerContext {
    pub(crate) config: Config,
    pub(crate) client: Client,
    pub(crate) secret_manager: SecretManager,
    pub(crate) class_cache: ClassCache,
    /// A lock for each Secret whose writes currently conflict.
    pub(crate) secret_write_locks: WeakMap<ObjectKey, tokio::sync::Mutex<()>>,
    /// Can be upgraded only while this replica is the leader.
    pub(crate) application_registry: Mutex<Weak<ApplicationRegistry>>,
    pub(crate) metrics: ControllerMetrics,
}

impl ControllerContext {
    pub(crate) fn new(config: Config, client: Client) -> Self {
        Self {
            secret_manager: SecretManager::new(Arc::new(config.vault.clone()), None, None),
            class_cache: ClassCache::new(client.clone()),
            secret_write_locks: WeakMap::default(),
            application_registry: Mutex::default(),
            metrics: ControllerMetrics::default(),
            client,
            config,
        }
    }

    /// Returns the API for the objects of kind `K` in `namespace`.
    pub(crate) fn create_api<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Returns the namespaces whose Applications act with the controller's permissions, starting
    /// with the controller's own.
    pub(crate) fn list_trusted_namespaces(&self) -> Vec<String> {
        let mut namespaces = vec![self.client.default_namespace().to_owned()];
        namespaces.extend_from_slice(&self.config.gitops.trusted_namespace);
        namespaces
    }
}
