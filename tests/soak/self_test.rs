//! Violates each invariant deliberately, to prove that its check can fail.

use std::io::Write;
use std::net::TcpStream;
use std::os::fd::IntoRawFd;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Signal;

use crate::container_checks::RunningContainer;
use crate::context::SoakContext;
use crate::{SECOND, pods, processes};
use keymount_harness::manifests::*;
use keymount_harness::*;

pub(crate) fn violate_invariants(context: &SoakContext, duration: Duration) {
    let start = Instant::now();
    let fixture = &context.fixture;
    let find_container = |name: &str| {
        RunningContainer::list_running_containers()
            .into_iter()
            .find(|container| container.pod == name)
            .unwrap()
    };
    let create_pod_with_class = |name, class: &str| {
        let mut pod = pods::build_pod(context, name);
        pod["spec"]["volumes"][0]["csi"]["volumeAttributes"]["secretProviderClass"] = class.into();
        fixture.create_pod_from(pod);
    };

    let killed_pid = processes::find_node_pid().unwrap();
    thread::sleep(2 * SECOND);
    processes::send_signal(killed_pid, Signal::KILL);
    wait_until("the node process has restarted", || {
        processes::find_node_pid() != Some(killed_pid)
            && chart::get_endpoint("node", "/readyz").status == 200
    });

    create_pod_with_class("static-waiting", "absent");
    create_pod_with_class("lease-partial", "static");
    let value = pods::build_class_entry("value", &context.static_secrets.private.path);
    fixture.apply_class_with(
        "slow",
        &value,
        json!({"parameters": {"refreshInterval": "24h"}}),
    );
    create_pod_with_class("static-outdated", "slow");
    fs::write(
        format!(
            "/proc/{}/root/secrets/password",
            find_container("files-permanent").pid
        ),
        "",
    )
    .unwrap();
    let user = &find_container("long-permanent")
        .read_files("/secrets")
        .unwrap()["username"];
    context
        .postgres
        .run_query("postgres", "", &format!("drop role \"{user}\""))
        .unwrap();

    fixture.delete_object("configmaps/anchor-one");
    fixture
        .get_application("two")
        .patch(json!({}).with_argo_annotation("skip-reconcile", "true"));
    fixture.delete_object("configmaps/anchor-two");
    fixture.apply_manifest(build_config_map(
        "leaked",
        &context.static_secrets.private.canary,
    ));
    leak_lease(context);
    let mount = get_lab_path("kubernetes.io~csi");
    fs::create_dir(&mount).unwrap();
    keymount_harness::run_command(&["mount", "-t", "tmpfs", "leaked", mount.to_str().unwrap()]);

    // The node holds a file descriptor and a buffer for each incomplete request.
    let node = get_string(&chart::list_pods("node")[0]["status"]["podIP"]);
    while start.elapsed() < duration {
        let mut connection = TcpStream::connect((node.as_str(), 8095)).unwrap();
        write!(
            connection,
            "GET /metrics HTTP/1.1\r\nPadding: {}",
            "x".repeat(200_000)
        )
        .unwrap();
        let _leaked_descriptor = connection.into_raw_fd();
        thread::sleep(SECOND);
    }
}

fn leak_lease(
    SoakContext {
        fixture, postgres, ..
    }: &SoakContext,
) {
    let jwt = keymount_harness::run_command(&[
        "kubectl",
        "-n",
        &fixture.name,
        "create",
        "token",
        "app",
        "--audience=vault",
    ]);
    let login = fixture.vault.write(
        "auth/kubernetes/login",
        json!({"role": fixture.name, "jwt": jwt.trim()}),
    );
    let request = HTTP_CLIENT.get(format!(
        "{}/v1/{}/creds/long",
        fixture.vault.address, postgres.mount
    ));
    assert_eq!(
        send_request(request.header("X-Vault-Token", get_string(&login["auth"]["client_token"])))
            .status,
        200
    );
}
