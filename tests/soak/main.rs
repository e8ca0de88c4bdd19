//! Creates and deletes pods and pushes commits while random faults hit every component around
//! keymount. `make soak` runs it.
//!
//! `pods`, `git_workload` and `kv_writer` generate load, and `faults` injects failures.
//! `fault_timeline` tracks the time since the last one. The `*_checks` modules record violations of
//! the invariants in `results`, and `self_test` proves that each check can fail.

mod canaries;
mod container_checks;
mod context;
mod credentials;
mod fault_timeline;
mod faults;
mod git_workload;
mod kv_writer;
mod leak_checks;
mod load_balancer;
mod pods;
mod processes;
mod raft;
mod resource_checks;
mod resource_usage;
mod results;
mod self_test;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;

use context::SoakContext;
use fastrand::Rng;
use fault_timeline::GRACE_PERIOD;
use results::{Invariant, log_progress};

#[derive(Parser)]
struct SoakOptions {
    /// The seed for the order of faults, pods and commits. It does not fix their interleaving.
    #[arg(long, default_value_t = fastrand::u32(..))]
    seed: u32,
    /// How long faults are injected.
    #[arg(long, default_value_t = 20)]
    minutes: u64,
    /// Injects only these faults, simultaneously and for a long duration. The names are those in
    /// the log.
    #[arg(long, value_delimiter = ',', value_parser = faults::parse_fault)]
    faults: Vec<faults::Fault>,
    /// Violates each invariant deliberately, with no faults, and passes only if every check fails.
    #[arg(long)]
    self_test: bool,
}

const SECOND: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    let options = SoakOptions::parse();
    // A panic ends the process. Otherwise the other threads would keep checking a cluster that no
    // longer recovers.
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::exit(2);
    }));
    log_progress(format!("SEED={} MINUTES={}", options.seed, options.minutes));
    let context = &SoakContext::build();
    let idle_baseline = resource_usage::IdleBaseline::measure();
    pods::start_long_running_pods(context);
    let mut seeds = Rng::with_seed(options.seed.into());
    let (mut churn, mut commit_generator) = (
        pods::PodChurn::new(seeds.fork()),
        git_workload::CommitGenerator::new(seeds.fork()),
    );
    let (mut containers, mut resources) = (
        container_checks::ContainerChecker::default(),
        resource_checks::ResourceChecker::default(),
    );
    let mut resource_usage = resource_usage::ResourceUsageChecker::default();
    // Kubelet waits up to 122 s between attempts to mount.
    let timeout = if options.self_test {
        20 * SECOND
    } else {
        180 * SECOND
    };

    let (is_loading, is_checking) = (&AtomicBool::new(true), &AtomicBool::new(true));
    thread::scope(|scope| {
        scope.spawn(|| repeat_while(is_checking, SECOND, || context.timeline.probe(context)));
        scope.spawn(|| repeat_while(is_checking, SECOND, || containers.run_checks(context)));
        scope.spawn(|| repeat_while(is_checking, 2 * SECOND, || resources.run_checks(context)));
        scope.spawn(|| repeat_while(is_checking, 3 * SECOND, || resource_usage.record_samples()));
        scope.spawn(|| {
            repeat_while(is_checking, 5 * SECOND, || {
                context.canaries.collect_tokens_and_logs()
            })
        });
        scope.spawn(|| {
            repeat_while(is_checking, 20 * SECOND, || {
                context.canaries.search_api(&context.results)
            })
        });
        scope.spawn(|| {
            repeat_while(is_checking, 15 * SECOND, || {
                context.static_secrets.rotate(context)
            })
        });
        thread::scope(|load| {
            load.spawn(|| {
                repeat_while(is_loading, 4 * SECOND, || churn.replace_random_pod(context))
            });
            load.spawn(|| {
                repeat_while(is_loading, 6 * SECOND, || {
                    commit_generator.commit_random_change(context)
                })
            });
            let duration = Duration::from_mins(options.minutes);
            if options.self_test {
                self_test::violate_invariants(context, duration);
            } else if options.faults.is_empty() {
                faults::inject_random_faults(context, seeds.fork(), duration);
            } else {
                faults::repeat_faults(context, &options.faults, duration);
            }
            is_loading.store(false, Ordering::Relaxed);
        });
        commit_generator.commit_valid_tree(context);

        log_progress("fault injection has ended; waiting for recovery");
        keymount_harness::wait_until("the grace period has elapsed", || {
            context.timeline.compute_time_since_fault() > GRACE_PERIOD + 5 * SECOND
        });
        context.results.wait_and_record(timeout, || {
            vec![
                (Invariant::Starts, pods::list_pending_pods(context)),
                (
                    Invariant::Converges,
                    resource_checks::find_unsynced_resources(context),
                ),
            ]
        });
        is_checking.store(false, Ordering::Relaxed);
    });
    resource_usage.record_checks(&context.results);

    log_progress("deleting the pods and checking for leaks");
    pods::delete_all_pods(context);
    context.results.wait_and_record(timeout, || {
        let mut violations =
            leak_checks::find_leaks(context, containers.credentials.list_seen_users());
        violations.push((
            Invariant::NoLeakedDescriptor,
            idle_baseline.find_descriptor_leaks(),
        ));
        violations
    });
    leak_checks::count_lost_login_responses(context);
    context.canaries.search_api(&context.results);
    context.canaries.search_disk(&context.results);
    context
        .results
        .record_check(Invariant::NoCrash, processes::list_crashes(context));

    let passed = context.results.print_summary(options.self_test);
    log_progress(format!(
        "SEED={} {}",
        options.seed,
        if passed { "passed" } else { "FAILED" }
    ));
    if passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn repeat_while(is_running: &AtomicBool, interval: Duration, mut step: impl FnMut()) {
    let mut next_run_at = Instant::now();
    while is_running.load(Ordering::Relaxed) {
        if Instant::now() >= next_run_at {
            step();
            next_run_at = Instant::now() + interval;
        }
        thread::sleep(SECOND / 5);
    }
}
