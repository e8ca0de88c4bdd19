//! Measures mounts of five secrets, sequentially and concurrently.

use super::upstream::MIN_MOUNT_INTERVAL;
use super::*;

const BURSTS: usize = 5;
/// A driver runs no more bursts once they have taken this long in total.
const BURST_TIME_BUDGET: Duration = Duration::from_secs(20);

pub(crate) fn measure_sequential_mounts(bench: &NodeBenchmark, population: PodPopulation) {
    let peers = [UpstreamSetup::Plain, UpstreamSetup::Sidecar]
        .into_iter()
        .filter_map(|setup| bench.start_upstream(setup, population, &[]));
    let drivers: Vec<_> = peers
        .chain([bench.start_keymount(population)])
        .rev()
        .collect();
    let (times, direct_times) = run_alternating_mounts(bench.fixture, &drivers, population);
    wait_for_memory_trim();

    let [median, p99] =
        [0.5, 0.99].map(|fraction| move |times: &[Duration]| compute_quantile(times, fraction));
    let format_ratio = |time: Duration, keymount_result| {
        format!(
            "{time:.1?} ({:.1}x)",
            time.div_duration_f64(keymount_result)
        )
    };
    let both = |peer_result: &[Duration]| {
        format!(
            "{}, {}",
            format_ratio(median(peer_result), median(&times[0])),
            format_ratio(p99(peer_result), p99(&times[0]))
        )
    };
    print_result(
        &format!("One mount at a time, {POD_COUNT} {}", population.name()),
        "median, p99 (against keymount)",
    );
    print_result(
        "  only its requests, straight to Vault",
        both(&direct_times),
    );
    let keymount_result = drivers[0].read_memory().total_kib();
    for (driver, times) in drivers.iter().zip(&times) {
        print_result(&format!("  {}", driver.name), both(times));
        let ends = [&times[..20], &times[POD_COUNT - 20..]].map(median);
        print_result(
            "    median of the first 20, of the last 20",
            format!("{:.1?}, {:.1?}", ends[0], ends[1]),
        );
        let memory = driver.read_memory();
        print_result(
            "    memory then",
            format!("{memory}, {:.1}x", memory.total_kib() / keymount_result),
        );
    }
    for driver in drivers {
        driver.unmount(&driver.calls);
    }
}

/// Runs rounds of one mount per driver plus the direct requests, in shuffled order. The rounds are
/// slow enough to stay below every rate limit. Returns each driver's durations, and the direct
/// ones.
fn run_alternating_mounts(
    fixture: &TestFixture,
    drivers: &[MeasuredDriver],
    population: PodPopulation,
) -> (Vec<Vec<Duration>>, Vec<Duration>) {
    let (mut times, mut order) = (
        vec![Vec::new(); drivers.len() + 1],
        Vec::from_iter(0..=drivers.len()),
    );
    let (slot_duration, mut random) = (
        MIN_MOUNT_INTERVAL / order.len() as u32,
        fastrand::Rng::with_seed(1),
    );
    // Replicas share a login for as long as keymount lets them.
    let mut login: Option<(Instant, String)> = None;
    for pod in 0..POD_COUNT {
        random.shuffle(&mut order);
        for &driver_index in &order {
            let mount = || match drivers.get(driver_index) {
                Some(driver) => RUNTIME.block_on(driver.calls[pod].publish()).unwrap(),
                None => {
                    login.take_if(|(login_time, _)| {
                        population != PodPopulation::Replicas
                            || login_time.elapsed().as_secs() >= 10
                    });
                    let (login_time, token) = login.take().unzip();
                    let token =
                        RUNTIME.block_on(request_directly(fixture, &drivers[0].calls[pod], token));
                    login = Some((login_time.unwrap_or_else(Instant::now), token));
                }
            };
            times[driver_index].push(run_in_time_slot(slot_duration, || measure_duration(mount)));
        }
    }
    drivers
        .iter()
        .for_each(|driver| driver.wait_for_statuses(POD_COUNT));
    let direct_times = times.pop().unwrap();
    (times, direct_times)
}

#[derive(Default)]
struct BurstResults {
    mounts: Vec<Duration>,
    unmounts: Vec<Duration>,
    /// The driver's memory after the last burst.
    memory: String,
}

impl BurstResults {
    fn run_burst(&mut self, driver: &MeasuredDriver) {
        self.mounts.push(driver.mount(&driver.calls));
        if self.mounts.len() == BURSTS || self.is_over_budget() {
            wait_for_memory_trim();
            self.memory = driver.read_memory().to_string();
        }
        self.unmounts.push(driver.unmount(&driver.calls));
    }

    fn is_over_budget(&self) -> bool {
        self.mounts.iter().sum::<Duration>() >= BURST_TIME_BUDGET
    }
}

pub(crate) fn measure_bursts(bench: &NodeBenchmark) {
    let fixture = bench.fixture;
    for population in [PodPopulation::Replicas, PodPopulation::Accounts] {
        let keymount = bench.start_keymount(population);
        let (mut keymount_result, mut peer_result, mut direct_times) =
            (BurstResults::default(), BurstResults::default(), Vec::new());
        for _ in 0..BURSTS {
            let all = keymount
                .calls
                .iter()
                .map(|call| request_directly(fixture, call, None));
            direct_times.push(measure_duration(|| RUNTIME.block_on(join_all(all))));
            keymount_result.run_burst(&keymount);
            if !peer_result.is_over_budget() {
                bench
                    .start_upstream(UpstreamSetup::Plain, population, &[])
                    .inspect(|upstream| peer_result.run_burst(upstream));
            }
        }

        let rate =
            |times: &[Duration]| POD_COUNT as f64 / compute_quantile(times, 0.5).as_secs_f64();
        let format_ratio = |times: &[Duration]| {
            format!(
                "{:.1}/s ({:.1}x), median of {}",
                rate(times),
                rate(&keymount_result.mounts) / rate(times),
                times.len()
            )
        };
        print_result(
            &format!("{POD_COUNT} mounts at once, {}", population.name()),
            "rate (keymount's against it)",
        );
        print_result(
            "  a login and the reads for each, straight to Vault",
            format_ratio(&direct_times),
        );
        for (name, bursts) in [
            (keymount.name, &keymount_result),
            (UpstreamSetup::Plain.name(), &peer_result),
        ] {
            if !bursts.mounts.is_empty() {
                print_result(&format!("  {name}"), format_ratio(&bursts.mounts));
                print_result("    memory then", &bursts.memory);
                print_result("    unmounts", format!("{:.0}/s", rate(&bursts.unmounts)));
            }
        }
    }
}
