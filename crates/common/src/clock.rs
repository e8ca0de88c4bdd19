//! Wall-clock time that never jumps, and that tests can pause.
//!
//! Deadlines are stored across restarts, so they are `SystemTime`s. They advance with tokio's
//! monotonic clock, so that a corrected system clock neither skips nor repeats a renewal.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// Simultaneous readings of the system clock and the monotonic clock.
struct ClockOrigin {
    system: SystemTime,
    monotonic: Instant,
}

static ORIGIN: LazyLock<ClockOrigin> = LazyLock::new(|| ClockOrigin {
    system: SystemTime::now(),
    monotonic: Instant::now(),
});

/// Returns the system time at the first call, plus the monotonic time elapsed since.
pub fn now() -> SystemTime {
    let origin = &*ORIGIN;
    let current = Instant::now();
    // Each test has its own paused clock, which can be behind the origin.
    let ahead = current.saturating_duration_since(origin.monotonic);
    let behind = origin.monotonic.saturating_duration_since(current);
    origin.system + ahead - behind
}

/// Returns the time from `start` to `end`, or zero if `end` is earlier.
pub fn duration_between(start: SystemTime, end: SystemTime) -> Duration {
    end.duration_since(start).unwrap_or_default()
}

/// Returns the time elapsed since `start`, or zero if `start` is in the future.
pub fn elapsed_since(start: SystemTime) -> Duration {
    duration_between(start, now())
}

/// Returns the time remaining until `end`, or zero if `end` has passed.
pub fn duration_until(end: SystemTime) -> Duration {
    duration_between(now(), end)
}

/// Sleeps until `deadline`. Never completes if `deadline` is `None`.
pub async fn sleep_until(deadline: Option<SystemTime>) {
    match deadline {
        Some(deadline) => tokio::time::sleep(duration_until(deadline)).await,
        None => std::future::pending().await,
    }
}

/// Formats `time` as an RFC 3339 timestamp in UTC, with milliseconds.
pub fn format_rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Parses an RFC 3339 timestamp in UTC.
pub fn parse_rfc3339(timestamp: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339(timestamp).ok()
}
