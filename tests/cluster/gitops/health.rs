//! Health. An Application has the worst health status among its resources.

use super::*;

#[test]
fn workloads_are_healthy_when_running_and_degraded_on_failure() {
    let fixture = GitOpsFixture::new("health");
    let backend =
        json!({"spec": {"defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}}});
    let healthy = [
        build_deployment("web", 1),
        build_workload("StatefulSet", "db"),
        build_workload("DaemonSet", "agent"),
        build_object("networking.k8s.io/v1", "Ingress", "no-address", backend),
    ];
    let app = fixture.deploy_manifests("app", &healthy);
    let pods = fixture.get_object("pods");
    assert_eq!(
        get_array(&pods["items"])
            .iter()
            .filter(|pod| pod["status"]["phase"] == "Running")
            .count(),
        3
    );

    let unschedulable = json!({"spec": {"nodeSelector": {"node": "none"}}});
    let stuck = build_deployment("stuck", 1)
        .with_patch(json!({"spec": {"progressDeadlineSeconds": 1, "template": unschedulable}}));
    let paused = build_deployment("paused", 0).with_patch(json!({"spec": {"paused": true}}));
    for (added, health) in [
        (build_pending_service("waiting"), "Progressing"),
        (stuck, "Degraded"),
        (paused, "Suspended"),
        (build_job("failing", "exit 1"), "Degraded"),
    ] {
        let name = get_string(&added["metadata"]["name"]);
        fixture
            .write_manifests("app", &[&healthy[..], &[added]].concat())
            .commit();
        app.refresh();
        wait_until(
            &format!("the Application is {health} because of {name}"),
            || {
                let actual = &app.get_status()["health"];
                actual["status"] == health && get_string(&actual["message"]).contains(&name)
            },
        );
        assert!(app.get_condition_message("Healthy").is_none());
        assert!(health == "Suspended" || app.get_condition_message("Ready").is_none());
    }
}

#[test]
fn custom_resource_health_is_derived_from_conditions() {
    let fixture = GitOpsFixture::new("conditions");
    let group = format!("{}.test", fixture.name);
    let app = fixture.deploy_manifests(
        "app",
        &[
            build_crd(&group, "Widget", "v1"),
            build_object(&format!("{group}/v1"), "Widget", "thing", json!({})),
        ],
    );
    for (kind, status, health) in [
        ("Ready", "False", "Progressing"),
        ("Stalled", "True", "Degraded"),
        ("Ready", "True", "Healthy"),
    ] {
        let conditions =
            json!([{"type": kind, "status": status, "message": "as its operator says"}]);
        let url = format!("/apis/{group}/v1/namespaces/{}/widgets/thing", fixture.name);
        call_api("PATCH", &url, json!({"status": {"conditions": conditions}}));
        let message =
            get_string(&app.wait_for_status_field("/health/status", health)["health"]["message"]);
        assert_eq!(
            message.contains("as its operator says"),
            health != "Healthy",
            "{message}"
        );
    }
}

#[test]
fn health_message_includes_pod_mount_error() {
    let fixture = GitOpsFixture::new("stuck-mount");
    let missing = format!("secret/data/{}/value", fixture.name);
    fixture.apply_class(
        "app",
        &format!("- {{objectName: value, secretPath: {missing}, secretKey: value}}"),
    );
    let template = json!({"spec": fixture.build_pod("web", "app")["spec"]});
    fixture
        .write_manifests(
            "app",
            &[build_deployment("web", 1).with_patch(json!({"spec": {"template": template}}))],
        )
        .commit();
    let app = fixture.create_application("app", json!({}));
    wait_until("the health message has the mount error", || {
        get_string(&app.get_status()["health"]["message"]).contains(&missing)
    });
    fixture.write_secret_entry("value", "x");
    assert!(
        !app.wait_until_ready()
            .get_status()
            .to_string()
            .contains(&missing)
    );
}
