//! Process crashes, and CSI calls that repeat or race.

use std::collections::HashSet;
use std::fs;
use std::process::{Command, Stdio};

use futures::future::join_all;

use keymount_harness::kubelet::{CsiCall, KubeletPauseGuard};
use keymount_harness::postgres::PostgresServer;
use keymount_harness::*;

/// Makes `pod` log in every second with the credentials in its files, using the host's psql, and
/// print the user or the error.
fn add_database_login_loop(pod: &mut Value, postgres: &PostgresServer) {
    let psql = run_command(&["sh", "-c", "realpath $(command -v psql)"]);
    let script = format!(
        "trap exit TERM; while :; do until cd -P /secrets/..data && u=$(cat username) && p=$(cat password); do :; done 2>/dev/null; cd /
         PGPASSWORD=$p {} -XAt -h {HOST} -p {} -U $u postgres -c 'select current_user' 2>&1; sleep 1; done",
        psql.trim(),
        postgres.port
    );
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    for directory in ["usr", "lib", "lib64"]
        .into_iter()
        .filter(|directory| fs::exists(format!("/{directory}")).unwrap())
    {
        pod["spec"]["volumes"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": directory, "hostPath": {"path": format!("/{directory}")}}));
        let mount =
            json!({"name": directory, "mountPath": format!("/{directory}"), "readOnly": true});
        pod["spec"]["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap()
            .push(mount);
    }
}

#[test]
fn database_logins_succeed_through_node_kill_and_upgrade_for_all_token_types() {
    let fixture = TestFixture::new_exclusive("logins");
    chart::recreate_pods("node");
    let postgres = PostgresServer::start(&fixture, "10s", "60s");
    postgres.write_role(&fixture, "long", "1h", "2h");
    // Tokens that cannot renew a lease get a 60 s TTL, because an unrenewed 10 s lease cannot
    // outlast a restart.
    postgres.write_role(&fixture, "minute", "60s", "60s");
    let cases = [
        ("usual", "app", json!({})),
        ("lasting", "long", json!({})),
        (
            "short-token",
            "long",
            json!({"token_ttl": "10s", "token_max_ttl": "50s"}),
        ),
        (
            "batch",
            "long",
            json!({"token_type": "batch", "token_ttl": "60s"}),
        ),
        ("use-limit", "minute", json!({"token_num_uses": 2})),
        (
            "no-default",
            "minute",
            json!({"token_no_default_policy": true}),
        ),
    ];
    let pods = cases.map(|(name, database_role, settings)| {
        let role = format!("{}-{name}", fixture.name);
        fixture.write_role(&role, settings);
        let objects = postgres.build_class_entries(&format!("creds/{database_role}"))
            + &fixture.write_secret_entry("static", "x");
        fixture.apply_class_with(
            name,
            &objects,
            json!({"parameters": {"roleName": role, "refreshInterval": "20s"}}),
        );
        fixture.create_pod_with(name, name, |pod| add_database_login_loop(pod, &postgres))
    });
    let pods = pods.map(PodHandle::wait_until_running);
    let wait_for_logins = |count: usize| {
        wait_until(&format!("there are {count} logins"), || {
            pods[0].read_log().lines().count() >= count
        })
    };

    wait_for_logins(30);
    let login_count = fixture
        .vault
        .count_logins(&format!("{}-lasting", fixture.name));
    run_command(&["kill", "-KILL", &chart::get_node_pid()]);
    wait_for_logins(90);
    chart::install(merge_json(
        chart::build_test_values(),
        json!({"node": {"podAnnotations": {"upgrade": generate_random_hex()}}}),
    ));
    wait_for_logins(180);

    let user_counts = pods.each_ref().map(|pod| {
        let log = pod.read_log();
        assert!(log.lines().count() > 170, "{}: {log}", pod.name);
        assert!(
            log.lines().all(|line| line.starts_with("v-")),
            "{}: {log}",
            pod.name
        );
        log.lines().collect::<HashSet<_>>().len()
    });
    // The test runs for about 190 s, and a credential is reissued every 54 s.
    assert_eq!(user_counts[0], 4);
    assert_eq!(
        fixture
            .vault
            .count_requests(&format!("{}/creds/app", postgres.mount)),
        4
    );
    assert_eq!(user_counts[1], 1, "a restart issues nothing");
    assert_eq!(
        fixture
            .vault
            .count_logins(&format!("{}-lasting", fixture.name)),
        login_count,
        "a restart issues nothing"
    );
    assert!(
        user_counts[2..].iter().all(|count| (4..=6).contains(count)),
        "{user_counts:?}"
    );
}

#[test]
fn pod_never_starts_on_volume_left_empty_by_crash() {
    let fixture = TestFixture::new_exclusive("crash");
    chart::recreate_pods("node");
    fixture.apply_class("app", &fixture.write_secret_entry("value", "whole"));
    // The first symlink is created after the mount, and before the files become visible.
    let pid = chart::get_node_pid();
    let trace = [
        "-f",
        "-p",
        &pid,
        "-e",
        "trace=?symlink,symlinkat",
        "-e",
        "inject=?symlink,symlinkat:signal=KILL",
    ];
    let mut tracer = DaemonProcess(
        Command::new("strace")
            .args(trace)
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    wait_until("every thread is traced", || {
        let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        threads.all(|thread| {
            fs::read_to_string(thread.path().join("status"))
                .is_ok_and(|status| !status.contains("TracerPid:\t0\n"))
        })
    });

    let pod = fixture.create_pod("app", "app");
    wait_until("the process is killed", || {
        tracer.0.try_wait().unwrap().is_some()
    });
    fixture.set_granted_paths(&["nothing"]);
    assert!(
        fs::read_to_string("/proc/mounts")
            .unwrap()
            .contains(pod.get_volume_directory().to_str().unwrap())
    );
    assert!(!pod.get_volume_directory().join("value").exists());

    fixture.wait_for_event("app", "FailedMount", "permission denied");
    assert_eq!(pod.get_phase(), "Pending");
    fixture.set_granted_paths(&[&format!("secret/data/{}/*", fixture.name)]);
    let pod = pod.wait_until_running();
    assert_eq!(pod.exec_shell("cat /secrets/value"), "whole");
    pod.delete_and_wait();
    wait_until(
        "all tokens are revoked, including the killed process's",
        || fixture.vault.list_token_accessors(&fixture.name).is_empty(),
    );
}

#[test]
fn repeated_concurrent_and_failed_csi_calls_leak_nothing() {
    let fixture = TestFixture::new_exclusive("races");
    let valid_entry = fixture.write_secret_entry("value", "x");
    let pki = fixture.enable_pki();
    fixture.apply_class(
        "app",
        &(fixture.build_certificate_entries(&pki, "1h") + &valid_entry),
    );
    fixture.apply_class(
        "broken",
        &(fixture
            .build_certificate_entries(&pki, "1h")
            .replace("private_key", "absent")
            + &valid_entry),
    );
    let mut call = CsiCall::new(&fixture, "app", "app", "app");
    let broken = CsiCall::new(&fixture, "broken", "app", "broken");
    // Kubelet 1.35 can send the tokens in `secrets` instead of the volume context.
    call.request.secrets.extend(
        call.request
            .volume_context
            .remove_entry(kubelet::TOKENS_ATTRIBUTE),
    );
    let _paused_kubelet = KubeletPauseGuard::new();

    let concurrent_calls = (0..8).map(|_| call.publish());
    for result in RUNTIME.block_on(join_all(concurrent_calls)) {
        result.unwrap();
    }
    assert_eq!(
        fs::read_to_string("/proc/mounts")
            .unwrap()
            .matches(&format!(" {} ", call.request.target_path))
            .count(),
        1
    );
    assert_eq!(fixture.vault.count_requests(&format!("{pki}/issue/web")), 1);

    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..30 {
        let send_call = async |publish| {
            if publish {
                call.publish().await
            } else {
                call.unpublish().await
            }
        };
        let concurrent_calls = (0..4).map(|_| send_call(rng.bool()));
        for result in RUNTIME.block_on(join_all(concurrent_calls)) {
            result.unwrap();
        }
        let is_complete = ["value", "tls.crt", "tls.key"]
            .iter()
            .all(|name| call.target_path().join(name).exists());
        assert_eq!(call.is_mounted(), is_complete);
        assert_eq!(call.target_path().exists(), is_complete);
    }
    for _ in 0..2 {
        RUNTIME.block_on(call.unpublish()).unwrap();
    }
    for _ in 0..50 {
        assert_eq!(
            RUNTIME.block_on(broken.publish()).unwrap_err().code(),
            tonic::Code::NotFound
        );
    }
    assert!(!call.target_path().exists());
    assert!(!broken.target_path().exists());
    wait_until("all tokens are revoked", || {
        fixture.vault.list_token_accessors(&fixture.name).is_empty()
    });
}

#[test]
fn pods_keep_files_during_vault_and_api_server_outage_and_recover() {
    let fixture = TestFixture::new_exclusive("blackout");
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "one"),
        merge_json(
            crate::secret_sync::build_secret_objects_spec(&["value"]),
            json!({"parameters": {"refreshInterval": "1s"}}),
        ),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();
    // Without the KV v2 `data/` segment, this path would return the engine's own configuration.
    let kv = fixture.enable_engine("kv", json!({"type": "kv-v2"}));
    wait_for_value("the engine accepts writes", || {
        fixture
            .vault
            .try_call(
                "POST",
                &format!("{kv}/data/config"),
                json!({"data": {"a": "b"}}),
            )
            .ok()
    });
    let entry = format!("- {{objectName: config, secretPath: {kv}/config, format: dotenv}}");
    fixture.apply_class_with(
        "short",
        &entry,
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let short = fixture.create_pod("short", "short").wait_until_running();

    fixture.vault.seal();
    fixture.wait_for_event("app", "SecretsStale", "Vault is sealed");
    pod.trigger_pod_sync();
    let node = get_string(&chart::list_pods("node")[0]["status"]["podIP"]);
    run_command(&["lab", "stop", "apiserver"]);
    let killed_pid = chart::get_node_pid();
    run_command(&["kill", "-KILL", &killed_pid]);
    wait_until("a new process has failed to refresh", || {
        let metrics = send_request(HTTP_CLIENT.get(format!("http://{node}:8095/metrics"))).body;
        chart::get_node_pid() != killed_pid
            && metrics.contains("keymount_refresh_failures_total{cause=\"Sealed\"}")
    });
    assert_eq!(pod.read_file("value"), "one");

    run_command(&["lab", "start", "apiserver"]);
    fixture.vault.unseal();
    wait_for_value("Vault accepts requests", || {
        fixture.vault.try_call("GET", "secret/config", "").ok()
    });
    fixture.write_secret_entry("value", "two");
    pod.wait_for_file_content("value", "two");
    wait_until("the Secret has the new value", || {
        fixture.get_secret_value("app", "value").unwrap() == "two"
    });
    fixture.vault.write(
        &format!("{kv}/data/config"),
        json!({"data": {"a": "later"}}),
    );
    wait_until(
        "the path without `data/` still resolves to the secret",
        || short.read_file("config").contains("later"),
    );
    assert_eq!(
        fixture
            .create_pod("new", "app")
            .wait_until_running()
            .read_file("value"),
        "two"
    );
    assert_eq!(
        pod.get_object()["status"]["containerStatuses"][0]["restartCount"],
        0
    );
    chart::recreate_pods("node");
}
