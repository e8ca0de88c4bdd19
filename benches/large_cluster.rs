//! Measures keymount in a cluster with 150,000 pods that do not use it, and their Deployments,
//! ConfigMaps, Secrets and ServiceAccounts. It needs up to 18 GB of memory. `KEYMOUNT_BENCH_PODS`
//! sets another pod count. `make bench` runs it.

use keymount_benches::etcd;

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use keymount_benches::*;
use keymount_harness::manifests::*;
use keymount_harness::*;
use rayon::prelude::*;

const KIB_PER_POD: usize = 120;
const REPLICAS: usize = 10;
const ADMITTED_POD_COUNT: usize = 1000;

fn main() {
    if !is_selected("crowd") {
        return;
    }
    let pods: usize =
        std::env::var("KEYMOUNT_BENCH_PODS").map_or(150_000, |count| count.parse().unwrap());
    let memory = fs::read_to_string("/proc/meminfo").unwrap();
    let available = memory
        .split_once("MemAvailable:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap();
    if available.parse::<usize>().unwrap() < pods * KIB_PER_POD {
        return print_result(
            "crowd",
            "skipped: too little memory; set KEYMOUNT_BENCH_PODS to fewer",
        );
    }
    let fixture = TestFixture::new_exclusive("crowd");
    chart::install(json!({}));
    let secret = json!({"secretName": "app", "type": "Opaque", "data": [{"objectName": "key", "key": "key"}]});
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("key", "value"),
        json!({"secretObjects": [secret]}),
    );
    let start_consumer = |name| {
        fixture
            .create_pod_with(name, "app", |pod| pod["spec"]["nodeName"] = "lab".into())
            .wait_until_running()
            .wait_for_class_status("app")
    };
    // These would schedule the pods, and delete those whose ReplicaSets do not exist.
    run_command(&["lab", "stop", "scheduler", "controller-manager"]);
    measure_phase("With three pods that use keymount", || {
        ["a", "b", "c"].map(start_consumer)
    });
    measure_phase("At rest", || std::thread::sleep(Duration::from_secs(5)));
    measure_commands(&fixture);

    let dry_run_create = |resource: &str, object: Value| {
        call_api(
            "POST",
            &fixture.get_api_path(&format!("{resource}?dryRun=All")),
            object,
        )
    };
    let pod = dry_run_create("pods", build_unrelated_pod("model"));
    let build_metadata = |index: usize| json!({"namespace": format!("team-{}", index % 500), "name": format!("app-{index}")});
    let replica = |index: usize| {
        let set = format!("app-{}-5d8f7c9b6d", index / REPLICAS);
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": set, "uid": set, "controller": true});
        let extra = json!({"name": format!("{set}-{index}"), "generateName": format!("{set}-"), "ownerReferences": [owner]});
        merge_json(
            build_metadata(index / REPLICAS),
            extra.with_patch(json!({"labels": {"pod-template-hash": "5d8f7c9b6d"}})),
        )
    };
    measure_phase(
        &format!(
            "{} each of Deployments, ConfigMaps, Secrets and accounts",
            pods / REPLICAS
        ),
        || {
            let workload = build_deployment("model", REPLICAS).with_patch(
                json!({"spec": {"template": {"spec": build_unrelated_pod("model")["spec"]}}}),
            );
            for (group, resource, object) in [
                ("apis/apps/v1", "deployments", workload),
                (
                    "api/v1",
                    "configmaps",
                    build_config_map("model", &"setting = 1\n".repeat(200)),
                ),
                (
                    "api/v1",
                    "secrets",
                    manifests::build_secret(
                        "model",
                        json!({"key": generate_random_hex().repeat(100)}),
                    ),
                ),
                (
                    "api/v1",
                    "serviceaccounts",
                    build_object("v1", "ServiceAccount", "model", json!({})),
                ),
            ] {
                etcd::put_objects(
                    &format!("{group}/{resource}"),
                    &dry_run_create(resource, object),
                    0..pods / REPLICAS,
                    build_metadata,
                );
            }
        },
    );
    measure_phase(
        &format!("{pods} pods of {} bytes", pod.to_string().len()),
        || etcd::put_objects("api/v1/pods", &pod, 0..pods, replica),
    );
    measure_phase(
        &format!(
            "{} pods changed, {ADMITTED_POD_COUNT} admitted and deleted, 3 mounts",
            pods / REPLICAS
        ),
        || {
            etcd::put_objects("api/v1/pods", &pod, 0..pods / REPLICAS, replica);
            (0..ADMITTED_POD_COUNT).into_par_iter().for_each(|index| {
                fixture.delete_object(&format!(
                    "pods/{}",
                    fixture
                        .create_pod_from(build_unrelated_pod(&format!("brief-{index}")))
                        .name
                ));
            });
            ["d", "e", "f"].map(start_consumer)
        },
    );
    let listed = call_api("GET", "/api/v1/pods?limit=1", Value::Null);
    assert!(listed["metadata"]["remainingItemCount"].as_u64().unwrap() >= pods as u64);
    measure_phase("At rest", || std::thread::sleep(Duration::from_secs(5)));
    measure_restart();
    measure_commands(&fixture);
}

/// A web server with a sidecar.
fn build_unrelated_pod(name: &str) -> Value {
    let variable = |n| json!({"name": format!("UPSTREAM_{n}"), "value": format!("http://service-{n}.team.svc:8080")});
    let container = |name: &str, port: u16| {
        json!({
            "name": name, "image": format!("lab.test/team/{name}:1.2.3"), "ports": [{"containerPort": port}],
            "env": Value::from_iter((0..6).map(variable)),
            "envFrom": [{"configMapRef": {"name": "app"}}, {"secretRef": {"name": "app"}}],
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
            "readinessProbe": {"httpGet": {"path": "/ready", "port": port}},
        })
    };
    let spec = json!({"serviceAccountName": "app", "containers": [container("web", 8080), container("proxy", 8081)]});
    build_object("v1", "Pod", name, json!({"spec": spec}))
}

fn list_server_processes() -> [(&'static str, String); 3] {
    let api_server = fs::read_to_string(get_lab_path("pids/apiserver"))
        .unwrap()
        .trim()
        .into();
    [
        ("leader", chart::get_leader_pid()),
        ("node", chart::get_node_pid()),
        ("API server", api_server),
    ]
}

fn print_usage(name: &str, pid: &str, since: Duration) {
    let [resident, private, peak] =
        ["VmRSS", "RssAnon", "VmHWM"].map(|field| format_memory_mib(pid, field));
    let time = read_cpu_time(&[pid.into()]) - since;
    print_result(
        &format!("  {name}: resident, private, peak; processor"),
        format!("{resident}, {private}, {peak}; {time:?}"),
    );
}

fn measure_phase<T>(label: &str, action: impl FnOnce() -> T) {
    let before = list_server_processes()
        .map(|(name, pid)| (name, read_cpu_time(std::slice::from_ref(&pid)), pid));
    print_result(label, format!("{:.1?}", measure_duration(action)));
    before
        .iter()
        .for_each(|(name, time, pid)| print_usage(name, pid, *time));
}

/// Kills the node and the leader. Kubelet restarts each in its pod, so the same controller leads
/// again immediately.
fn measure_restart() {
    let [(_, leader), (_, node), _] = list_server_processes();
    let start = Instant::now();
    run_command(&["kill", &leader, &node]);
    wait_until("both are back", || {
        chart::get_leader_pid() != leader && chart::get_node_pid() != node
    });
    wait_until("both are ready", || {
        ["node", "controller"]
            .iter()
            .all(|item| chart::get_endpoint(item, "/readyz").status == 200)
    });
    print_result(
        "A restart of both, and then 10 s",
        format!("{:.1?}", start.elapsed()),
    );
    std::thread::sleep(Duration::from_secs(10));
    list_server_processes()[..2]
        .iter()
        .for_each(|(name, pid)| print_usage(name, pid, Duration::ZERO));
}

fn measure_commands(fixture: &TestFixture) {
    let extra = |text| format!("{text} -n {}", fixture.name);
    for arguments in [
        "status".into(),
        extra("explain pod/a"),
        extra("refresh class/app"),
        "migrate".into(),
        "policy audit".into(),
    ] {
        let start = Instant::now();
        let mut child = Command::new(RELEASE_BINARY)
            .args(arguments.split(' '))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let (status, mut peak) = (format!("/proc/{}/status", child.id()), String::new());
        while child.try_wait().unwrap().is_none() {
            let fields = fs::read_to_string(&status).unwrap();
            peak = fields
                .lines()
                .find_map(|line| line.strip_prefix("VmHWM:"))
                .map_or(peak, |item| item.trim().into());
            std::thread::sleep(Duration::from_millis(1) + start.elapsed() / 200);
        }
        assert!(
            matches!(child.wait().unwrap().code(), Some(0 | 1)),
            "{arguments} could not run"
        );
        print_result(
            &format!("  {arguments}: time, peak"),
            format!("{:.2?}, {peak}", start.elapsed()),
        );
    }
    let pages = keymount_benches::dashboard_client::DashboardClient::open(&[]);
    for (page, text) in [("volumes", " volumes"), ("access", " workloads")] {
        let time = measure_duration(|| assert_contains_all(&pages.fetch_page(page), &[text]));
        print_result(
            &format!("  the dashboard's /{page}: time, peak"),
            format!(
                "{time:.2?}, {}",
                format_memory_mib(&pages.get_pid(), "VmHWM")
            ),
        );
    }
}
