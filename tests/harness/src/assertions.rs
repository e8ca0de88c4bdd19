//! Polling with a timeout, and assertions on text.

use std::thread;
use std::time::{Duration, Instant};

/// Far longer than any condition needs, so that a busy machine does not fail a test.
const DEFAULT_TIMEOUT_SECONDS: u64 = 150;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(400);

fn get_timeout() -> Duration {
    let seconds = match std::env::var("LAB_TIMEOUT") {
        Ok(seconds) => seconds
            .parse()
            .expect("LAB_TIMEOUT must be a number of seconds"),
        Err(_) => DEFAULT_TIMEOUT_SECONDS,
    };
    Duration::from_secs(seconds)
}

/// Polls `probe` until it returns a value. On timeout, panics with `description`.
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let timeout = get_timeout();
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(
            start.elapsed() < timeout,
            "timed out after {timeout:?} waiting until {description}"
        );
        thread::sleep((start.elapsed() / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

/// Polls `condition` until it is true. On timeout, panics with `description`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Asserts that `text` contains each of `fragments`.
#[track_caller]
pub fn assert_contains_all(text: &str, fragments: &[&str]) {
    for fragment in fragments {
        assert!(text.contains(fragment), "{fragment:?} is not in: {text}");
    }
}

pub(crate) fn contains_all(text: &str, fragments: &[&str]) -> bool {
    fragments.iter().all(|fragment| text.contains(fragment))
}
