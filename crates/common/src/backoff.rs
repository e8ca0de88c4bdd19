//! Exponential backoff between retries.

use std::time::Duration;

/// A delay that grows with each consecutive failure, up to a maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    factor: u32,
}

impl Backoff {
    /// Creates a backoff that doubles from `initial_delay` to `max_delay`.
    pub const fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self {
            initial_delay,
            max_delay,
            factor: 2,
        }
    }

    /// Multiplies the delay by `factor` after each failure, instead of doubling it.
    pub const fn with_factor(self, factor: u32) -> Self {
        Self { factor, ..self }
    }

    /// Returns the delay after `failure_count` consecutive failures. The first failure gives the
    /// initial delay.
    pub fn compute_delay(self, failure_count: u32) -> Duration {
        let multiplier = self.factor.saturating_pow(failure_count.saturating_sub(1));
        self.initial_delay
            .saturating_mul(multiplier)
            .min(self.max_delay)
    }

    /// Returns a random delay between half of [`Self::compute_delay`] and all of it, so that
    /// clients that failed together do not retry together.
    pub fn compute_jittered_delay(self, failure_count: u32) -> Duration {
        self.compute_delay(failure_count)
            .mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

    #[test]
    fn delay_grows_by_factor_until_max_delay() {
        let failure_counts = [0, 1, 2, 3, 6, u32::MAX];
        let doubled = failure_counts.map(|count| BACKOFF.compute_delay(count).as_secs());
        assert_eq!(doubled, [1, 1, 2, 4, 30, 30]);
        assert_eq!(
            BACKOFF.with_factor(3).compute_delay(3),
            Duration::from_secs(9)
        );
    }

    #[test]
    fn jitter_removes_at_most_half_of_delay() {
        fastrand::seed(1);
        let expected_range = Duration::from_secs(4)..=Duration::from_secs(8);
        for _ in 0..100 {
            assert!(expected_range.contains(&BACKOFF.compute_jittered_delay(4)));
        }
    }
}
