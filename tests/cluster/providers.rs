//! Providers other than Vault. The tests use a mock, because the real ones need their cloud
//! services.

use std::fs;
use std::sync::Arc;

use keymount_node::proto::provider::csi_driver_provider_server::{
    CsiDriverProvider, CsiDriverProviderServer,
};
use keymount_node::proto::provider::{File, MountRequest, MountResponse, ObjectVersion};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

use keymount_harness::*;

/// Serves its value, and a file that echoes parts of the request. It fails if the value is empty.
struct MockProvider(Arc<Mutex<&'static str>>);

#[tonic::async_trait]
impl CsiDriverProvider for MockProvider {
    async fn mount(
        &self,
        request: Request<MountRequest>,
    ) -> Result<Response<MountResponse>, Status> {
        let request = request.into_inner();
        let value = *self.0.lock();
        if value.is_empty() {
            return Err(Status::unavailable("the cloud is down"));
        }
        let [attributes, secrets] = [&request.attributes, &request.secrets]
            .map(|json| serde_json::from_str::<Value>(json).unwrap());
        let tokens: Value =
            serde_json::from_str(&get_string(&attributes[kubelet::TOKENS_ATTRIBUTE])).unwrap();
        let echoed = json!([
            attributes["region"],
            attributes["csi.storage.k8s.io/pod.name"],
            secrets["login"],
            tokens["extra"]["token"].is_string(),
            request.permission
        ]);
        let mut files = Vec::from(
            [("value", value.to_owned()), ("handed", echoed.to_string())].map(|(path, text)| {
                File {
                    path: path.into(),
                    mode: 0o640,
                    contents: text.into(),
                }
            }),
        );
        if attributes["style"] == "writes" {
            for file in files.drain(..) {
                fs::write(
                    format!("{}/{}", request.target_path, file.path),
                    file.contents,
                )
                .unwrap();
            }
        }
        Ok(Response::new(MountResponse {
            object_version: vec![ObjectVersion {
                id: "object".into(),
                version: value.into(),
            }],
            error: None,
            files,
        }))
    }
}

#[test]
fn external_provider_is_called_through_driver() {
    let fixture = TestFixture::new("cloud");
    let value = Arc::new(Mutex::new("one"));
    RUNTIME.block_on(async {
        let socket = tokio::net::UnixListener::bind(format!(
            "/var/run/secrets-store-csi-providers/{}.sock",
            fixture.name
        ))
        .unwrap();
        let incoming = tokio_stream::wrappers::UnixListenerStream::new(socket);
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(
            CsiDriverProviderServer::new(MockProvider(value.clone())),
            incoming,
        ));
    });
    fixture.create_object(
        "secrets",
        json!({"metadata": {"name": "cloud"}, "stringData": {"login": "me"}}),
    );
    let pods = ["returns", "writes"].map(|style| {
        let parameters = json!({"region": "north", "style": style, "refreshInterval": "1s"});
        fixture.apply_class_with(
            style,
            "",
            json!({
                "provider": fixture.name,
                "parameters": parameters,
                "secretObjects": [{"secretName": style}],
            }),
        );
        fixture
            .create_pod_with(style, style, |pod| {
                pod["spec"]["volumes"][0]["csi"]["nodePublishSecretRef"] = json!({"name": "cloud"})
            })
            .wait_until_running()
    });
    for pod in &pods {
        assert_eq!(
            pod.exec_shell("cat /secrets/value /secrets/handed"),
            format!(r#"one["north","{}","me",true,"420"]"#, pod.name)
        );
        assert_eq!(
            pod.wait_for_class_status(&pod.name)["status"]["objects"],
            json!([{"id": "object", "version": "one"}])
        );
    }

    *value.lock() = "two";
    for pod in &pods {
        wait_until("the Secret has the new value", || {
            fixture.get_secret_value(&pod.name, "value").unwrap() == "two"
        });
    }
    *value.lock() = "";
    fixture.wait_for_event("returns", "SecretsStale", "the cloud is down");
    assert_eq!(pods[0].read_file("value"), "two");
    assert_contains_all(
        &fixture.create_pod("late", "returns").wait_for_mount_error(),
        &["the cloud is down"],
    );

    fixture.apply_class_with("absent", "", json!({"provider": "aws"}));
    assert_contains_all(
        &fixture
            .create_pod("absent", "absent")
            .wait_for_mount_error(),
        &["provider \"aws\": it has no socket on this node"],
    );
}
