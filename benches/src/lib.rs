//! Selection, measurement and reporting helpers that the benchmarks share.

pub mod dashboard_client;
pub mod etcd;

use std::fs;
use std::time::{Duration, Instant};

use keymount_harness as lab;

/// The `keymount` binary of the release images.
pub const RELEASE_BINARY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/image/keymount");

/// Returns whether the command line names `part`, or names no part. The first `true` re-executes
/// the benchmark in a fresh lab, so a benchmark with no selected part starts none.
pub fn is_selected(part: &str) -> bool {
    // Cargo adds `--bench` to whatever names were given.
    let names: Vec<_> = std::env::args()
        .skip(1)
        .filter(|name| !name.starts_with('-'))
        .collect();
    let is_part_selected = names.is_empty() || names.iter().any(|name| name == part);
    if is_part_selected && std::env::var_os("LAB_DIR").is_none() {
        let mut runner =
            std::process::Command::new(format!("{}/scripts/lab-runner", lab::REPOSITORY_ROOT));
        panic!(
            "{}",
            std::os::unix::process::CommandExt::exec(
                runner
                    .args(std::env::args())
                    .current_dir(lab::REPOSITORY_ROOT)
            )
        );
    }
    is_part_selected
}

/// Returns the path of a peer's program or files from the environment `variable`, and prints a note
/// if it is not set.
pub fn find_peer_path(variable: &str) -> Option<String> {
    let program = std::env::var(variable).ok().filter(|path| !path.is_empty());
    if program.is_none() {
        print_result(variable, "skipped: set it to a path");
    }
    program
}

/// Prints one row of results.
pub fn print_result(label: &str, value: impl std::fmt::Display) {
    println!("{label:<66}{value}");
}

/// Returns how long `action` takes.
pub fn measure_duration<T>(action: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    action();
    start.elapsed()
}

/// Returns the element of `times` at the quantile `fraction`, from 0 to 1.
pub fn compute_quantile(times: &[Duration], fraction: f64) -> Duration {
    let mut times = times.to_vec();
    times.sort();
    times[((times.len() - 1) as f64 * fraction) as usize]
}

/// Returns a memory `field` of `/proc/<pid>/status`, in KiB.
pub fn read_memory_kib(pid: &str, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix(field)?
                .split_whitespace()
                .nth(1)?
                .parse()
                .ok()
        })
        .unwrap()
}

/// Formats a memory `field` of `/proc/<pid>/status` in MiB.
pub fn format_memory_mib(pid: &str, field: &str) -> String {
    format!("{:.1} MiB", read_memory_kib(pid, field) / 1024.0)
}

/// Returns the CPU time of the processes `pids`, including their exited children.
pub fn read_cpu_time(pids: &[String]) -> Duration {
    let ticks = pids.iter().map(|pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(4)
            .map(|field| field.parse::<u64>().unwrap())
            .sum::<u64>()
    });
    Duration::from_millis(ticks.sum::<u64>() * 10)
}
