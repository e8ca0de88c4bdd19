//! The clients and stores that all pods on the node share.

use std::sync::Arc;

use keymount_api::PodRef;
use keymount_api::class_cache::ClassCache;
use keymount_api::event::{self, EventReason};
use keymount_secrets::{SecretManager, StateStore};

use crate::config::NodeConfig;
use crate::controller_client::ControllerClient;
use crate::metrics::NodeMetrics;
use crate::pod_status::PodStatusWriter;

/// The dependencies of every volume operation.
pub(crate) struct NodeContext {
    pub config: NodeConfig,
    pub kube: kube::Client,
    pub secret_manager: SecretManager,
    /// Holds one record for each pod, named by its UID.
    pub pod_store: StateStore,
    pub classes: ClassCache,
    pub statuses: Arc<PodStatusWriter>,
    pub controller: ControllerClient,
    pub metrics: NodeMetrics,
}

impl NodeContext {
    pub(crate) fn emit_pod_event(&self, pod: &PodRef, reason: EventReason, message: &str) {
        event::emit_event(&self.kube, pod.to_object_reference(), reason, message);
    }
}
