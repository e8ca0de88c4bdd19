//! The times at which secrets are renewed, reissued, polled and retried.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use keymount_common::backoff::Backoff;
use keymount_common::clock;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// The backoff after failures that may clear by themselves.
pub(crate) const TRANSIENT_ERROR_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// The backoff after failures that persist until someone changes the configuration.
pub(crate) const PERMANENT_ERROR_BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(2), Duration::from_mins(5));

/// Why the most recent poll of a secret failed.
#[derive(Clone, Copy)]
pub(crate) enum PollFailure {
    /// Vault rejected the request, which persists until someone changes the configuration.
    Denied,
    /// Nothing is stored at the path.
    MissingPath,
    /// The error may clear by itself, as an outage does.
    Transient,
}

/// Returns a time about a third into `ttl`, which leaves two thirds for an outage or a restart.
pub(crate) fn compute_renewal_time(start: SystemTime, ttl: Duration) -> SystemTime {
    let fraction = 0.3 + fastrand::f64() * 0.03;
    start + ttl.mul_f64(fraction).max(SECOND / 4)
}

/// Returns the time at which `percent` of a credential's lifetime has elapsed.
///
/// `jitter`, from 0 to 1, makes it slightly earlier, so that replicas do not all reissue at once.
/// A short lifetime keeps a margin of six seconds, which is longer than a restart of this process.
pub(crate) fn compute_reissue_time(
    issued_at: SystemTime,
    expires_at: SystemTime,
    percent: u8,
    jitter: f64,
) -> SystemTime {
    let lifetime = clock::duration_between(issued_at, expires_at);
    let remaining_fraction = f64::from(100u8.saturating_sub(percent)) / 100.0 + jitter * 0.02;
    let min_margin = (6 * SECOND).min(lifetime / 3);
    let margin = lifetime.mul_f64(remaining_fraction).max(min_margin);
    (expires_at - margin).max(issued_at + SECOND / 2)
}

/// Returns when to start replacing a pod that has the credential in its environment. A third of
/// the lifetime remains then, because a rollout takes time.
pub(crate) fn compute_rollout_time(issued_at: SystemTime, expires_at: SystemTime) -> SystemTime {
    expires_at - clock::duration_between(issued_at, expires_at) / 3
}

/// Returns the first tick after `time`.
///
/// Secret sets with the same `phase` (from 0 to 1) tick together and so share one read. Other
/// sessions and nodes are distributed over `period`.
pub(crate) fn compute_next_tick(time: SystemTime, period: Duration, phase: f64) -> SystemTime {
    let origin = UNIX_EPOCH + period.mul_f64(phase);
    let nanos_since_tick =
        clock::duration_between(origin, time).as_nanos() % period.as_nanos().max(1);
    time + period - Duration::from_nanos_u128(nanos_since_tick)
}

/// Returns the period of a poll after `failure_count` consecutive failures.
///
/// A denial lengthens the period. An outage shortens it, so that recovery is detected early.
pub(crate) fn compute_poll_period(
    interval: Duration,
    failure_count: u32,
    failure: PollFailure,
) -> Duration {
    if failure_count == 0 {
        return interval;
    }
    match failure {
        PollFailure::Denied => {
            let max_period = interval.max(10 * MINUTE);
            interval
                .saturating_mul(1 << failure_count.min(5))
                .min(max_period)
        }
        PollFailure::MissingPath => interval,
        PollFailure::Transient => interval.min(30 * SECOND),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pods_with_same_phase_poll_at_same_tick() {
        let period = 2 * MINUTE;
        clock::sleep_until(Some(compute_next_tick(clock::now(), period, 0.25))).await;
        let first_tick = compute_next_tick(clock::now(), period, 0.25);
        tokio::time::sleep(100 * SECOND).await;
        assert_eq!(compute_next_tick(clock::now(), period, 0.25), first_tick);
        assert_eq!(
            compute_next_tick(first_tick, period, 0.25),
            first_tick + period
        );
        assert_eq!(
            compute_next_tick(first_tick, period, 0.75),
            first_tick + MINUTE
        );
    }

    #[test]
    fn denial_lengthens_poll_period_and_outage_shortens_it() {
        let period_seconds = |failure_count, failure| {
            compute_poll_period(2 * MINUTE, failure_count, failure).as_secs()
        };
        assert_eq!(
            [1, 2, 3, 50].map(|failure_count| period_seconds(failure_count, PollFailure::Denied)),
            [240, 480, 600, 600]
        );
        assert_eq!(period_seconds(0, PollFailure::MissingPath), 120);
        assert_eq!(period_seconds(9, PollFailure::MissingPath), 120);
        assert_eq!(period_seconds(9, PollFailure::Transient), 30);
    }

    #[test]
    fn already_expired_credential_is_reissued_after_minimum_delay() {
        let now = SystemTime::now();
        assert_eq!(
            compute_reissue_time(now, now - MINUTE, 90, 0.0),
            now + SECOND / 2
        );
    }
}
