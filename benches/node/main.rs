//! Measures the node's speed and memory, through the installed chart and against a real Vault.
//! `make bench` runs it.
//!
//! The benchmark calls the CSI socket as kubelet does. The upstream driver and provider get the
//! same calls in the same run, if the environment has their paths.

mod audit;
mod driver;
mod injector;
mod load;
mod mounts;
mod pods;
mod refresh;
mod stress;
mod upstream;
mod upstream_parity;

use std::fs;
use std::time::{Duration, Instant, SystemTime};

use driver::MeasuredDriver;
use futures::future::join_all;
use keymount_benches::*;
use keymount_harness::kubelet::{CsiCall, KubeletPauseGuard, TOKENS_ATTRIBUTE};
use keymount_harness::*;
use pods::{PodCache, PodPopulation};
use upstream::{PeerPrograms, UpstreamSetup};

const POD_COUNT: usize = 200;
const PATH_COUNT: usize = 5;

type BenchmarkPart = (&'static str, fn(&NodeBenchmark));

/// The parts that need kubelet.
const WITH_KUBELET: [BenchmarkPart; 2] = [
    ("load", load::measure_node_load),
    ("injector", |bench| {
        injector::measure_webhook_and_wrapper(bench.fixture)
    }),
];
/// The parts that call the driver in place of kubelet.
const AS_KUBELET: [BenchmarkPart; 9] = [
    ("injector", injector::measure_injected_files),
    ("files", upstream_parity::compare_files),
    ("mount", |bench| {
        mounts::measure_sequential_mounts(bench, PodPopulation::Replicas)
    }),
    ("mount", |bench| {
        mounts::measure_sequential_mounts(bench, PodPopulation::Accounts)
    }),
    ("burst", mounts::measure_bursts),
    ("refresh", refresh::measure_refresh),
    ("apps", |bench| {
        mounts::measure_sequential_mounts(bench, PodPopulation::Apps)
    }),
    ("leases", stress::measure_leases),
    ("limits", stress::measure_limits),
];

struct NodeBenchmark<'a> {
    fixture: &'a TestFixture,
    /// The entries of the class `static`.
    objects: String,
    peers: PeerPrograms,
    pods: PodCache,
}

fn main() {
    if !WITH_KUBELET
        .iter()
        .chain(&AS_KUBELET)
        .any(|(name, _)| is_selected(name))
    {
        return;
    }
    // The fixture is leaked: removing the lab is faster than deleting its thousands of pods.
    let fixture = &*Box::leak(Box::new(TestFixture::new_exclusive("bench")));
    chart::install(json!({}));
    fixture.write_role(&fixture.name, json!({"bound_service_account_names": "*"}));
    let objects: String = (0..PATH_COUNT)
        .map(|index| fixture.write_secret_entry(&format!("s{index}"), &generate_random_hex()))
        .collect();
    fixture.apply_class("static", &objects);
    let bench = NodeBenchmark {
        fixture,
        objects,
        peers: PeerPrograms::from_environment(),
        pods: PodCache::default(),
    };

    let run = |parts: &[BenchmarkPart]| {
        parts
            .iter()
            .filter(|(name, _)| is_selected(name))
            .for_each(|(_, part)| part(&bench))
    };
    run(&WITH_KUBELET);
    let _kubelet = KubeletPauseGuard::new();
    run(&AS_KUBELET);
}

/// Waits until the node has returned unused memory to the kernel, which it does every two seconds.
fn wait_for_memory_trim() {
    std::thread::sleep(Duration::from_secs(3));
}

/// Runs `action`, then sleeps until `slot_duration` has passed, so that a driver's work after its
/// response does not slow the next measurement.
fn run_in_time_slot<T>(slot_duration: Duration, action: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), action());
    std::thread::sleep(
        slot_duration
            .saturating_sub(start.elapsed())
            .max(slot_duration / 4),
    );
    result
}

fn get_pod_jwt(call: &CsiCall) -> String {
    get_string(
        &serde_json::from_str::<Value>(&call.request.volume_context[TOKENS_ATTRIBUTE]).unwrap()["vault"]
            ["token"],
    )
}

fn clone_with_class(call: &CsiCall, class: &str) -> CsiCall {
    let mut call = call.clone();
    call.request
        .volume_context
        .insert("secretProviderClass".into(), class.into());
    call
}

/// Sends a mount's requests directly to Vault on a warm connection: a login unless `token` is
/// given, then the reads concurrently. Returns the token.
async fn request_directly(fixture: &TestFixture, call: &CsiCall, token: Option<String>) -> String {
    let TestFixture { vault, name, .. } = fixture;
    let fetch_body = async |request: reqwest::RequestBuilder| {
        request
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .bytes()
            .await
            .unwrap()
    };
    let token = match token {
        Some(token) => token,
        None => {
            let login = json!({"role": name, "jwt": get_pod_jwt(call)}).to_string();
            let auth = fetch_body(
                HTTP_CLIENT
                    .post(format!("{}/v1/auth/kubernetes/login", vault.address))
                    .body(login),
            )
            .await;
            get_string(&serde_json::from_slice::<Value>(&auth).unwrap()["auth"]["client_token"])
        }
    };
    let read = |index| {
        HTTP_CLIENT
            .get(format!("{}/v1/secret/data/{name}/s{index}", vault.address))
            .header("X-Vault-Token", &token)
    };
    join_all((0..PATH_COUNT).map(read).map(fetch_body)).await;
    token
}
