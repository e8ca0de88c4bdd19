//! Measures the requests of 100 idle replicas, and how soon they receive a new value.

use super::upstream::MIN_MOUNT_INTERVAL;
use super::*;

const REPLICAS: usize = 100;
/// The shortest interval in which upstream can refresh all replicas.
const INTERVAL: Duration = MIN_MOUNT_INTERVAL.saturating_mul(REPLICAS as u32);

pub(crate) fn measure_refresh(bench: &NodeBenchmark) {
    let keymount = bench.start_keymount(PodPopulation::Replicas);
    measure_requested_refresh(bench.fixture, &keymount);
    count_idle_requests(bench, keymount);
}

fn measure_requested_refresh(fixture: &TestFixture, keymount: &MeasuredDriver) {
    let calls = &keymount.calls[..REPLICAS];
    keymount.mount(calls);
    let value = generate_random_hex();
    fixture.write_secret_entry("s0", &value);
    let is_new =
        |call: &CsiCall| fs::read_to_string(call.target_path().join("s0")).unwrap() == value;
    let (start, command) = (
        Instant::now(),
        [
            RELEASE_BINARY,
            "refresh",
            "class/static",
            "-n",
            &fixture.name,
        ],
    );
    std::thread::scope(|scope| {
        let command = scope.spawn(|| run_command(&command));
        wait_until("all have it", || calls.iter().all(is_new));
        print_result(
            &format!("`keymount refresh` to new bytes in {REPLICAS} pods"),
            format!("{:.0?}", start.elapsed()),
        );
        command.join().unwrap();
        print_result(
            "  until the command has every pod's result",
            format!("{:.0?}", start.elapsed()),
        );
    });
    keymount.unmount(calls);
}

/// Upstream has no timer: it reads again when kubelet republishes a volume whose files are older than its
/// interval. So both get one republish of each volume in an interval, which is the least that would do.
fn count_idle_requests(bench: &NodeBenchmark, keymount: MeasuredDriver) {
    let (fixture, interval) = (bench.fixture, format!("{}s", INTERVAL.as_secs()));
    fixture.apply_class_with(
        "static",
        &bench.objects,
        json!({"parameters": {"refreshInterval": interval}}),
    );
    let flags = [
        "--enable-secret-rotation",
        &format!("--rotation-poll-interval={}s", INTERVAL.as_secs() - 1),
    ];
    let peer_result = bench.start_upstream(UpstreamSetup::Plain, PodPopulation::Replicas, &flags);
    let drivers: Vec<_> = [keymount].into_iter().chain(peer_result).collect();
    // The first round mounts, and the second is counted.
    let round = || {
        let start = SystemTime::now();
        for pod in 0..REPLICAS {
            drivers
                .iter()
                .for_each(|driver| RUNTIME.block_on(driver.calls[pod].publish()).unwrap());
            std::thread::sleep(
                (MIN_MOUNT_INTERVAL * (pod as u32 + 1)).saturating_sub(start.elapsed().unwrap()),
            );
        }
        start..start + INTERVAL
    };
    round();
    // For the last status.
    std::thread::sleep(MIN_MOUNT_INTERVAL);
    let window = round();

    let (vault, api) = (
        audit::list_vault_requests(fixture, &window),
        audit::list_api_requests(&window),
    );
    print_result(
        &format!("{REPLICAS} replicas at rest, in one refresh interval"),
        "requests",
    );
    for (driver, (is_keymount, account)) in drivers.iter().zip([
        (true, audit::NODE_SERVICE_ACCOUNT),
        (false, upstream::SERVICE_ACCOUNT_NAME),
    ]) {
        // Upstream's processes are on the host, and keymount's in a pod.
        let is_from_driver =
            |entry: &&Value| (entry["request"]["remote_address"] != HOST) == is_keymount;
        print_result(
            &format!("  {} to Vault", driver.name),
            audit::format_counts(
                vault
                    .iter()
                    .filter(is_from_driver)
                    .map(audit::classify_vault_request),
            ),
        );
        let requests = api
            .iter()
            .filter(|entry| audit::get_service_account(entry) == account);
        print_result(
            "    to the API server",
            audit::format_counts(requests.map(audit::classify_api_request)),
        );
        driver.unmount(&driver.calls[..REPLICAS]);
    }
    fixture.apply_class("static", &bench.objects);
}
