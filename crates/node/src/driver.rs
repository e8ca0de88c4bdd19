//! The CSI driver: the pods on this node, and the operations that kubelet requests for them.

mod publish;
mod recovery;

use std::path::PathBuf;
use std::sync::Arc;

use keymount_common::weak_map::WeakMap;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::context::NodeContext;
use crate::pod::PodWorker;

/// More concurrent mounts would only queue in Vault, and would fragment the heap.
const MAX_CONCURRENT_MOUNTS: usize = 32;

pub(crate) struct CsiDriver {
    pub node: Arc<NodeContext>,
    /// Keyed by pod UID.
    pub pods: WeakMap<String, PodWorker>,
    /// Kubelet's directory of pods. Every target is below it.
    pub pods_directory: PathBuf,
    /// The publish and unpublish calls that are running. It is closed at shutdown.
    pub active_calls: TaskTracker,
    env_binary_directory: PathBuf,
    mount_permits: Semaphore,
}

impl CsiDriver {
    pub(crate) fn new(
        node: NodeContext,
        env_binary_directory: PathBuf,
        active_calls: TaskTracker,
    ) -> Self {
        Self {
            pods_directory: node.config.kubelet_dir.join("pods"),
            node: Arc::new(node),
            pods: WeakMap::default(),
            active_calls,
            env_binary_directory,
            mount_permits: Semaphore::new(MAX_CONCURRENT_MOUNTS),
        }
    }

    fn get_or_create_worker(&self, pod_uid: String) -> Arc<PodWorker> {
        self.pods.get_or_create(pod_uid, |_| PodWorker::default())
    }
}
