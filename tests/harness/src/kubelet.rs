//! A CSI client that imitates kubelet, for calls that a real kubelet does not make on demand.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use keymount_node::proto::connect_unix_socket;
use keymount_node::proto::csi::node_client::NodeClient;
use keymount_node::proto::csi::{self, volume_capability};
use serde_json::{Value, json};

use crate::command::run_command;
use crate::json_value::get_string;
use crate::lab::{DRIVER_NAME, get_lab_path};
use crate::test_fixture::TestFixture;

/// The volume attribute in which kubelet passes ServiceAccount tokens.
pub const TOKENS_ATTRIBUTE: &str = "csi.storage.k8s.io/serviceAccount.tokens";

/// The publish and unpublish calls for the volume of one pod.
#[derive(Clone)]
pub struct CsiCall {
    /// The driver's Unix socket.
    pub socket: PathBuf,
    /// The publish request, which a test may modify before sending.
    pub request: csi::NodePublishVolumeRequest,
}

impl CsiCall {
    /// Creates a pod that is never scheduled, and prepares the calls for its volume.
    pub fn new(fixture: &TestFixture, pod_name: &str, service_account: &str, class: &str) -> Self {
        let mut pod = fixture.build_pod(pod_name, class);
        pod["spec"]["schedulerName"] = "none".into();
        pod["spec"]["serviceAccountName"] = service_account.into();
        Self::for_pod(fixture, &pod)
    }

    /// Creates `pod`, and prepares the calls for its volume.
    ///
    /// `pod` must come from [`TestFixture::build_pod`], and no kubelet may run it.
    pub fn for_pod(fixture: &TestFixture, pod: &Value) -> Self {
        let get_field = |pointer| pod.pointer(pointer).and_then(Value::as_str).unwrap();
        let pod_name = get_field("/metadata/name");
        let service_account = get_field("/spec/serviceAccountName");
        let class = get_field("/spec/volumes/0/csi/volumeAttributes/secretProviderClass");

        let uid = get_string(&fixture.create_object("pods", pod.clone())["metadata"]["uid"]);
        let bound_object = json!({"kind": "Pod", "name": pod_name, "uid": uid});
        let token_request =
            json!({"spec": {"audiences": ["vault"], "boundObjectRef": bound_object}});
        let token = fixture.create_object(
            &format!("serviceaccounts/{service_account}/token"),
            token_request,
        );
        let tokens = json!({"vault": token["status"]}).to_string();

        let attributes = [
            ("csi.storage.k8s.io/pod.name", pod_name),
            ("csi.storage.k8s.io/pod.namespace", &fixture.name),
            ("csi.storage.k8s.io/pod.uid", &uid),
            ("csi.storage.k8s.io/serviceAccount.name", service_account),
            ("secretProviderClass", class),
            (TOKENS_ATTRIBUTE, &tokens),
        ];
        let request = csi::NodePublishVolumeRequest {
            volume_id: format!("csi-{uid}"),
            target_path: format!(
                "/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/secrets/mount"
            ),
            volume_capability: Some(csi::VolumeCapability {
                mount: Some(volume_capability::MountVolume::default()),
            }),
            readonly: true,
            secrets: BTreeMap::new(),
            volume_context: attributes
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .into(),
        };
        Self {
            socket: format!("/var/lib/kubelet/plugins/{DRIVER_NAME}/csi.sock").into(),
            request,
        }
    }

    /// The directory at which the volume is mounted.
    pub fn target_path(&self) -> &Path {
        self.request.target_path.as_ref()
    }

    /// Returns whether `/proc/mounts` lists the target path.
    pub fn is_mounted(&self) -> bool {
        fs::read_to_string("/proc/mounts")
            .unwrap()
            .contains(&self.request.target_path)
    }

    /// Calls `NodeGetCapabilities` and then `NodePublishVolume`, each on a new connection, as kubelet
    /// does.
    pub async fn publish(&self) -> Result<(), tonic::Status> {
        fs::create_dir_all(self.target_path().parent().unwrap()).unwrap();
        self.connect()
            .await
            .node_get_capabilities(csi::NodeGetCapabilitiesRequest {})
            .await?;
        self.connect()
            .await
            .node_publish_volume(self.request.clone())
            .await?;
        Ok(())
    }

    /// Calls `NodeUnpublishVolume`.
    pub async fn unpublish(&self) -> Result<(), tonic::Status> {
        let request = csi::NodeUnpublishVolumeRequest {
            volume_id: self.request.volume_id.clone(),
            target_path: self.request.target_path.clone(),
        };
        self.connect().await.node_unpublish_volume(request).await?;
        Ok(())
    }

    async fn connect(&self) -> NodeClient<tonic::transport::Channel> {
        NodeClient::new(connect_unix_socket(&self.socket).await.unwrap())
    }
}

/// Keeps kubelet stopped until dropped. A running kubelet removes the directories of pods that it
/// does not run.
pub struct KubeletPauseGuard {
    pid: String,
}

impl KubeletPauseGuard {
    /// Sends SIGSTOP to the lab's kubelet.
    #[expect(
        clippy::new_without_default,
        reason = "stopping a process is not a default value"
    )]
    pub fn new() -> Self {
        let pid = fs::read_to_string(get_lab_path("pids/kubelet"))
            .unwrap()
            .trim()
            .to_owned();
        run_command(&["kill", "-STOP", &pid]);
        Self { pid }
    }
}

impl Drop for KubeletPauseGuard {
    fn drop(&mut self) {
        run_command(&["kill", "-CONT", &self.pid]);
    }
}
