//! Counts one node's requests to Vault and the API server, with real pods and the real kubelet.
//!
//! The pods share nothing, because replicas rarely share a node in a large cluster. The counts for
//! pod start and deletion include the polls that are due in that time.

use super::*;

const RUNNING_POD_COUNT: usize = 30;
/// The chart's default.
const INTERVAL: Duration = Duration::from_secs(120);

pub(crate) fn measure_node_load(bench: &NodeBenchmark) {
    let fixture = bench.fixture;
    let members: Vec<_> = (0..RUNNING_POD_COUNT)
        .map(|index| PodPopulation::Apps.create_identity(bench, index))
        .collect();
    let statuses =
        || get_array(&fixture.get_object("secretproviderclasspodstatuses")["items"]).len();
    let start = |(account, class): &(String, String)| {
        fixture.create_pod_with(account, class, |pod| {
            pod["spec"]["serviceAccountName"] = account.as_str().into()
        })
    };

    let pods = measure_phase(
        fixture,
        &format!("{RUNNING_POD_COUNT} pods start, each with its own account and class"),
        || {
            let pods: Vec<_> = members.iter().map(start).collect();
            let pods: Vec<_> = pods
                .into_iter()
                .map(PodHandle::wait_until_running)
                .collect();
            wait_until("every status is written", || {
                statuses() == RUNNING_POD_COUNT
            });
            pods
        },
    );
    measure_phase(
        fixture,
        &format!("They rest for one refresh interval, {INTERVAL:?}"),
        || std::thread::sleep(INTERVAL),
    );
    let watches = audit::list_open_watches();
    let nodes = watches
        .iter()
        .filter(|watch| audit::get_service_account(watch) == audit::NODE_SERVICE_ACCOUNT);
    print_result(
        "  watches that the node holds",
        audit::format_counts(nodes.map(audit::classify_api_request)),
    );
    measure_phase(fixture, "They end", || {
        pods.iter()
            .for_each(|pod| fixture.delete_object(&format!("pods/{}", pod.name)));
        pods.iter().for_each(PodHandle::delete_and_wait);
        wait_until("the node is idle", || {
            statuses() == 0 && chart::get_node_metric("keymount_pending_revocations") == 0.0
        });
    });
}

fn measure_phase<T>(fixture: &TestFixture, title: &str, action: impl FnOnce() -> T) -> T {
    let (tokens, start) = (count_token_requests(), SystemTime::now());
    let result = action();
    let window = start..SystemTime::now();
    print_result(title, "requests");
    print_result(
        "  to Vault",
        audit::format_counts(
            audit::list_vault_requests(fixture, &window)
                .iter()
                .map(audit::classify_vault_request),
        ),
    );
    let api = audit::list_api_requests(&window);
    for (caller, account) in [
        ("the node", audit::NODE_SERVICE_ACCOUNT),
        ("the controller", "keymount-controller"),
        ("Vault", "vault-reviewer"),
    ] {
        let requests = api
            .iter()
            .filter(|entry| audit::get_service_account(entry) == account);
        print_result(
            &format!("  to the API server, by {caller}"),
            audit::format_counts(requests.map(audit::classify_api_request)),
        );
    }
    print_result(
        "  to the API server, by kubelet for tokens",
        count_token_requests() - tokens,
    );
    result
}

/// Counts token requests from the API server's metrics, because the audit log excludes kubelet.
fn count_token_requests() -> usize {
    let metrics = get_string(&call_api("GET", "/metrics", Value::Null));
    let counts = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total{") && line.contains("subresource=\"token\"")
    });
    counts
        .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
        .sum()
}
