//! Checks that keymount's CSI driver is installed, and is ready on the pod's node.

use futures::join;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode};
use keymount_api::{DEFAULT_DRIVER_NAME, find_node_arguments};
use keymount_plan::VaultConfig;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::check::CheckKind::Driver;
use super::check::CheckResult;
use super::lookup::{LookupResult, get_object, list_objects};

const KEYMOUNT_SELECTOR: &str = "app.kubernetes.io/name=keymount";

/// The node components of every keymount release, as they concern one node.
pub(super) struct DriverInstallations {
    /// `None` if the pod is not scheduled.
    node_name: Option<String>,
    pods_on_node: LookupResult<Vec<Pod>>,
    daemon_sets: LookupResult<Vec<DaemonSet>>,
    csi_node: LookupResult<Option<CSINode>>,
}

impl DriverInstallations {
    pub(super) async fn from_cluster(kube: &Client, node_name: Option<String>) -> Self {
        let node = node_name.as_deref().unwrap_or_default();
        // The API server's cache indexes pods by node. With an older etcd, a consistent list reads
        // all pods.
        let params = ListParams::default().labels(KEYMOUNT_SELECTOR).match_any();
        let (pods_on_node, daemon_sets, csi_node) = join!(
            list_objects(
                Api::all(kube.clone()),
                params.clone().fields(&format!("spec.nodeName={node}"))
            ),
            list_objects(Api::all(kube.clone()), params.clone()),
            get_object(Api::all(kube.clone()), node),
        );
        Self {
            node_name,
            pods_on_node,
            daemon_sets,
            csi_node,
        }
    }

    fn find_driver_pod(&self, driver: &str) -> Option<&Pod> {
        self.pods_on_node
            .iter()
            .flatten()
            .find(|pod| find_driver_arguments(pod.spec.as_ref(), driver).is_some())
    }

    /// Returns the admin's settings. Those on the pod's node are preferred, because the DaemonSet's
    /// differ during an upgrade.
    pub(super) fn find_vault_config(&self, driver: &str) -> Option<VaultConfig> {
        let pod_spec = self.find_driver_pod(driver).map(|pod| pod.spec.as_ref());
        let template_specs = self
            .daemon_sets
            .iter()
            .flatten()
            .map(|daemon_set| daemon_set.spec.as_ref()?.template.spec.as_ref());
        let arguments = pod_spec
            .into_iter()
            .chain(template_specs)
            .find_map(|spec| find_driver_arguments(spec, driver))?;
        VaultConfig::from_arguments(arguments).ok()
    }

    pub(super) fn check_driver(
        &self,
        driver: &str,
        csi_driver: &LookupResult<Option<CSIDriver>>,
    ) -> CheckResult {
        match csi_driver {
            Ok(None) => CheckResult::new_failed(
                Driver,
                format!("the cluster has no CSI driver {driver:?}"),
                format!(
                    "Name keymount's driver in the volume, by default {DEFAULT_DRIVER_NAME}, or \
                     install the chart"
                ),
            ),
            Ok(Some(csi_driver)) if !is_keymount_driver(csi_driver) => CheckResult::new_unchecked(
                Driver,
                format!("{driver} is not keymount. `keymount migrate` explains how to migrate"),
            ),
            _ => self.check_driver_pod(driver),
        }
    }

    fn check_driver_pod(&self, driver: &str) -> CheckResult {
        let Some(node) = &self.node_name else {
            return CheckResult::new_unchecked(Driver, "the pod is not on a node yet");
        };
        if let Err(error) = &self.pods_on_node {
            return CheckResult::new_unchecked(Driver, error);
        }
        let Some(pod) = self.find_driver_pod(driver) else {
            return CheckResult::new_failed(
                Driver,
                format!("keymount does not run on the node {node}"),
                "Check that the node is up, and that the chart values node.tolerations, \
                 node.nodeSelector and node.affinity include it",
            );
        };
        let namespace = pod.namespace().unwrap_or_default();
        let name = pod.name_any();
        if !has_true_condition(pod, "Ready") {
            return CheckResult::new_failed(
                Driver,
                format!("{namespace}/{name} on the node {node} is not ready"),
                format!("See why: kubectl -n {namespace} describe pod {name}"),
            );
        }
        if let Ok(Some(csi_node)) = &self.csi_node
            && csi_node
                .spec
                .drivers
                .iter()
                .all(|registered| registered.name != driver)
        {
            return CheckResult::new_failed(
                Driver,
                format!("{namespace}/{name} runs, but the kubelet of {node} has not registered it"),
                "Set the chart value node.kubeletDir to kubelet's root directory",
            );
        }
        CheckResult::new_passed(
            Driver,
            format!("{namespace}/{name} is ready on the node {node}"),
        )
    }
}

/// Returns the arguments of the node container in `spec`, if it serves `driver`.
fn find_driver_arguments<'a>(spec: Option<&'a PodSpec>, driver: &str) -> Option<&'a [String]> {
    find_node_arguments(spec?)
        .filter(|arguments| arguments.contains(&format!("--driver-name={driver}")))
}

fn is_keymount_driver(csi_driver: &CSIDriver) -> bool {
    csi_driver
        .labels()
        .get("app.kubernetes.io/name")
        .is_some_and(|name| name == "keymount")
}

pub(super) fn has_true_condition(pod: &Pod, condition_type: &str) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == condition_type && condition.status == "True")
}
