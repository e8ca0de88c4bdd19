//! Measures the commands and endpoints, each with a small input and with one of ten times the usual
//! size. `make bench` runs it.

mod dashboard;
mod endpoints;
use keymount_benches::etcd;
mod explain;
mod repository;

mod policy;

use std::path::Path;
use std::process::Command;

use keymount_benches::*;

/// A part's name, its measurement function, and its input sizes.
type BenchmarkPart = (&'static str, fn(usize), &'static [usize]);

const PARTS: [BenchmarkPart; 8] = [
    ("render", repository::measure_offline_commands, &[2, 250]),
    ("sync", repository::measure_sync, &[2, 250]),
    ("extract", repository::measure_extract, &[2, 1000]),
    ("explain", explain::measure_explain, &[3, 50, 500]),
    ("policy", policy::measure_policy_commands, &[10, 10_000]),
    ("webhooks", endpoints::measure_webhooks, &[10, 10_000]),
    ("mirror", endpoints::measure_secret_sync, &[2, 200]),
    (
        "dashboard",
        dashboard::measure_dashboard,
        &[10, 1000, 10_000],
    ),
];

fn main() {
    for (_, measure, sizes) in PARTS.into_iter().filter(|(part, ..)| is_selected(part)) {
        sizes.iter().copied().for_each(measure);
    }
}

/// Creates a fixture, with the chart's default values instead of the tests' trace logging.
fn create_fixture(name: &str) -> keymount_harness::TestFixture {
    static INSTALL: std::sync::Once = std::sync::Once::new();
    let fixture = keymount_harness::TestFixture::new(name);
    INSTALL.call_once(|| keymount_harness::chart::install(keymount_harness::json!({})));
    fixture
}

/// Prints the median duration of as many runs as fit in about a second.
fn print_median<T>(label: &str, mut action: impl FnMut() -> T) {
    let mut times = vec![measure_duration(&mut action)];
    while times.len() < 200 && times.iter().sum::<std::time::Duration>().as_secs() < 1 {
        times.push(measure_duration(&mut action));
    }
    print_result(
        label,
        format!(
            "{:.2?} (median of {})",
            compute_quantile(&times, 0.5),
            times.len()
        ),
    );
}

/// Runs the release binary, and asserts that it exits with `code`.
fn run_release_binary(directory: impl AsRef<Path>, arguments: &str, code: i32) {
    let output = Command::new(RELEASE_BINARY)
        .args(arguments.split(' '))
        .current_dir(directory)
        .output()
        .unwrap();
    let output_text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    assert_eq!(
        output.status.code(),
        Some(code),
        "{arguments}: {}",
        keymount_common::text::truncate_bytes(&output_text, 2000)
    );
}
