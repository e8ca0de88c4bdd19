//! Measures the reconciler's speed and memory, through the installed chart and a real Gitea. `make
//! bench` runs it.
//!
//! Each Application has a Deployment with no replicas, a Service, a ServiceAccount and a ConfigMap.
//! A measurement ends when a watch reports the change.

mod fixture;
mod flux;
mod watch;

use std::thread::sleep;
use std::time::{Duration, Instant};

use fixture::{ManyAppsFixture, print_memory};
use flux::FluxControllers;
use keymount_benches::*;
use keymount_harness::*;

const RUNS: usize = 3;
const SAMPLES: usize = 11;

fn main() {
    let apps = std::env::var("KEYMOUNT_BENCH_APPS").map_or(500, |count| count.parse().unwrap());
    if is_selected("folders") {
        (1..RUNS).for_each(|_| drop(measure_cold_start(apps, false)));
        let applications = measure_cold_start(apps, false);
        measure_pushes(&applications);
        measure_self_heal(&applications);
        measure_idle(&applications);
    }
    if is_selected("kustomizations") {
        measure_cold_start(apps, true);
    }
    if is_selected("direct") {
        ManyAppsFixture::new(apps, false).apply_directly();
    }
    if let Some(flux) = is_selected("flux")
        .then(FluxControllers::from_environment)
        .flatten()
    {
        for is_raised in [false, true] {
            measure_webhook_latency(&measure_cold_start(apps, true));
            flux.measure_deployment(&ManyAppsFixture::new(apps, true), is_raised);
        }
    }
    if is_selected("thousands") {
        let applications = measure_cold_start(apps * 10, false);
        measure_pushes(&applications);
        measure_self_heal(&applications);
    }
}

fn measure_cold_start(count: usize, is_kustomized: bool) -> ManyAppsFixture {
    let applications = ManyAppsFixture::new(count, is_kustomized);
    chart::install(json!({}));
    chart::recreate_pods("controller");
    let title = format!(
        "{count} apps as {}",
        if is_kustomized {
            "kustomizations"
        } else {
            "directories"
        }
    );
    let apps = (0..count).map(|index| {
        applications
            .fixture
            .build_application(&index.to_string(), json!({}))
    });
    applications.measure_cold_start(&title, &[chart::get_leader_pid()], apps.collect(), "Ready");
    applications
}

fn measure_webhook_latency(applications: &ManyAppsFixture) {
    applications.measure_latency("from a webhook to applied", SAMPLES, |index| {
        let value = applications.push_change(index);
        let request = chart::build_push_webhook(&applications.fixture.repo.get_url());
        let start = Instant::now();
        assert_eq!(send_request(request).status / 100, 2);
        (start, value)
    });
    print_memory("after the pushes", &[chart::get_leader_pid()]);
}

fn measure_pushes(applications: &ManyAppsFixture) {
    measure_webhook_latency(applications);
    let fixture = &applications.fixture;
    fixture
        .repo
        .add_webhook(&chart::get_webhook_url(), chart::get_webhook_secret());
    let fetch_count = fixture.repo.count_fetches();
    applications.measure_latency(
        "from the end of `git push`, by Gitea's webhook",
        SAMPLES,
        |index| {
            let value = applications.push_change(index);
            (Instant::now(), value)
        },
    );
    print_result(
        "  fetches for each push",
        format!(
            "{:.1}",
            (fixture.repo.count_fetches() - fetch_count) as f64 / SAMPLES as f64
        ),
    );

    sleep(Duration::from_secs(3));
    let before = chart::list_api_writes().len();
    fixture.wait_for_config_map_value("app-0", &applications.push_change(0));
    sleep(Duration::from_secs(3));
    let writes = chart::list_api_writes().split_off(before);
    print_result(
        "  API writes for a commit that changes one object",
        writes.len(),
    );
    writes
        .iter()
        .take(8)
        .for_each(|write| println!("    {}", write.split('?').next().unwrap()));
}

fn measure_self_heal(applications: &ManyAppsFixture) {
    applications.measure_latency("from an edit to its self-heal", SAMPLES, |index| {
        let name = format!("app-{index}");
        let (value, start) = (
            applications.fixture.get_config_map_value(&name),
            Instant::now(),
        );
        applications.fixture.set_config_map_value(&name, "drift");
        (start, value)
    });
}

fn measure_idle(applications: &ManyAppsFixture) {
    sleep(Duration::from_secs(3));
    let (writes, fetch_count) = (
        applications.count_api_writes(),
        applications.fixture.repo.count_fetches(),
    );
    let time = measure_duration(|| {
        wait_until("a poll passes", || {
            applications.fixture.repo.count_fetches() > fetch_count
        });
        sleep(Duration::from_secs(5));
    });
    print_result(
        &format!("  API writes at rest, but for the Lease, in {time:.0?} with a poll"),
        applications.count_api_writes() - writes,
    );
    print_memory("at rest", &[chart::get_leader_pid()]);
}
