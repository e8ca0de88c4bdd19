//! Compares the injector with `vault agent`.

use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::*;

const AGENT_COUNT: usize = 20;
const SLOT_DURATION: Duration = Duration::from_millis(50);

fn build_template(fixture: &TestFixture) -> String {
    format!(
        "{{{{ with secret \"secret/data/{}/s0\" }}}}{{{{ .Data.data.value }}}}{{{{ end }}}}",
        fixture.name
    )
}

fn build_annotations(fixture: &TestFixture) -> Value {
    json!({"vault.hashicorp.com/agent-inject": "true", "vault.hashicorp.com/role": fixture.name, "vault.hashicorp.com/agent-inject-template-app": build_template(fixture)})
}

/// Each pod has its own ServiceAccount, so that pods share nothing, as with agents.
pub(crate) fn measure_injected_files(bench: &NodeBenchmark) {
    let (fixture, driver) = (bench.fixture, bench.start_keymount(PodPopulation::Accounts));
    // Agent annotations do not revoke tokens by default. keymount's own annotation enables
    // revocation.
    let annotations = merge_json(
        build_annotations(fixture),
        json!({"keymount.dev/inject": "true"}),
    );
    let admitted = fixture
        .dry_run_pod(&fixture.build_annotated_pod("app", annotations, json!({})))
        .unwrap()
        .pod;
    let attributes = admitted["spec"]["volumes"][0]["csi"]["volumeAttributes"]
        .as_object()
        .unwrap();
    let injected = |call: &CsiCall| {
        let mut call = call.clone();
        call.request.volume_context.remove("secretProviderClass");
        call.request.volume_context.extend(
            attributes
                .iter()
                .map(|(key, value)| (key.clone(), get_string(value))),
        );
        call
    };
    let calls: Vec<_> = driver.calls.iter().map(injected).collect();
    driver.mount(&calls[..1]);
    driver.unmount(&calls[..1]);

    wait_for_memory_trim();
    let before = driver.read_memory();
    let (mut times, mut agents) = (Vec::new(), Vec::new());
    for (index, call) in calls.iter().enumerate() {
        if let Some(program) = bench
            .peers
            .agent
            .as_ref()
            .filter(|_| index % (POD_COUNT / AGENT_COUNT) == 0)
        {
            agents.push(run_in_time_slot(SLOT_DURATION, || {
                start_agent(program, fixture, call)
            }));
        }
        times.push(run_in_time_slot(SLOT_DURATION, || {
            measure_duration(|| RUNTIME.block_on(call.publish()).unwrap())
        }));
    }
    wait_for_memory_trim();
    let (after, median) = (driver.read_memory(), compute_quantile(&times, 0.5));
    let kib_per_pod =
        (after.private + after.state - before.private - before.state) / POD_COUNT as f64;
    print_result(
        "An injected pod's file is ready: median",
        format!("{median:.1?}"),
    );
    print_result(
        "  private memory and state that each pod adds",
        format!("{kib_per_pod:.0} KiB"),
    );
    print_result(&format!("  the node with {POD_COUNT} of them"), &after);
    if !agents.is_empty() {
        let peer_result =
            compute_quantile(&Vec::from_iter(agents.iter().map(|(time, ..)| *time)), 0.5);
        let size = agents
            .iter()
            .map(|(_, agent, _)| read_memory_kib(&agent.0.id().to_string(), "RssAnon"));
        let size = size.sum::<f64>() / AGENT_COUNT as f64;
        print_result(
            "vault agent's first render: median",
            format!(
                "{peer_result:.1?} ({:.0}x)",
                peer_result.div_duration_f64(median)
            ),
        );
        print_result(
            "  private memory of each",
            format!("{:.0} MiB ({:.0}x)", size / 1024.0, size / kib_per_pod),
        );
        print_result(
            "  against a pod's share of the whole node process",
            format!("{:.0}x", size * POD_COUNT as f64 / after.total_kib()),
        );
    }
    driver.unmount(&calls);
}

/// Starts an agent, and returns the time until its file exists.
fn start_agent(
    program: &str,
    fixture: &TestFixture,
    call: &CsiCall,
) -> (Duration, DaemonProcess, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let [jwt, config, out] = ["jwt", "agent.json", "out"].map(|name| directory.path().join(name));
    fs::write(&jwt, super::get_pod_jwt(call)).unwrap();
    let method = json!({"type": "kubernetes", "config": {"role": fixture.name, "token_path": jwt}});
    fs::write(&config, json!({"auto_auth": {"method": [method]}, "template": [{"contents": build_template(fixture), "destination": out}]}).to_string()).unwrap();
    let start = Instant::now();
    let mut command = Command::new(program);
    let agent = DaemonProcess(
        command
            .args(["agent", "-config"])
            .arg(config)
            .env_remove("VAULT_TOKEN")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    while !out.exists() {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "the agent rendered nothing"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
    (start.elapsed(), agent, directory)
}

pub(crate) fn measure_webhook_and_wrapper(fixture: &TestFixture) {
    let variables: Value = (0..PATH_COUNT).map(|index| json!({"name": format!("V{index}"), "value": format!("vault:secret/data/{}/s{index}#value", fixture.name)})).collect();
    let annotations = merge_json(
        build_annotations(fixture),
        json!({"keymount.dev/inject": "true"}),
    );
    let pod = fixture.build_annotated_pod("wrapped", annotations, json!({"env": variables}));

    // Call the controller's Service directly, as the API server does.
    let (client, url) = chart::create_controller_client();
    let review =
        json!({"request": {"uid": "1", "namespace": fixture.name, "object": pod}}).to_string();
    let call = || {
        assert_contains_all(
            &send_request(client.post(format!("{url}/v1/inject")).body(review.clone())).body,
            &["JSONPatch"],
        )
    };
    call();
    let times: Vec<_> = (0..2000).map(|_| measure_duration(call)).collect();
    print_result(
        "The webhook, with a template and 5 references: median, p99",
        format!(
            "{:.2?}, {:.2?}",
            compute_quantile(&times, 0.5),
            compute_quantile(&times, 0.99)
        ),
    );

    let pod = fixture.create_pod_from(pod).wait_until_running();
    let run = |prefix: &str| {
        measure_duration(|| {
            pod.exec_bytes(&format!(
                "i=0; while [ $((i+=1)) -le 2000 ]; do {prefix} /bin/true || exit 1; done"
            ))
        })
    };
    let added = run("/.keymount/bin/keymount-env").saturating_sub(run("")) / 2000;
    print_result(
        "keymount-env adds to each start, in a pod",
        format!("{added:.2?}"),
    );
    pod.delete_and_wait();
}
