//! The expiry and renewal state of a token or a lease.

use std::time::{Duration, SystemTime};

use keymount_common::clock;
use keymount_vault::VaultError;
use serde::{Deserialize, Serialize};

use crate::schedule;

/// The TTL that represents a credential that never expires.
const UNLIMITED_TTL: Duration = Duration::from_secs(200 * 365 * 86_400);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The percentage of the TTL after which a credential whose renewals fail is reissued.
const FALLBACK_REISSUE_PERCENT: u8 = 90;

/// When a token or lease expires, and when it is renewed next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LeaseState {
    /// The duration that a full renewal grants.
    #[serde(rename = "ttl")]
    pub ttl: Duration,
    #[serde(rename = "expires")]
    pub expires_at: SystemTime,
    /// `None` once `expires_at` is final.
    #[serde(rename = "renew_at")]
    pub renew_at: Option<SystemTime>,
    /// Whether a renewal has ever succeeded. If so, a denial means that the token is revoked, and
    /// not that it lacks the permission to renew.
    #[serde(rename = "proven")]
    has_renewed: bool,
    /// Set while renewals are failing.
    #[serde(rename = "trouble")]
    pub renewal_failure: Option<RenewalFailure>,
    #[serde(rename = "failures")]
    failure_count: u32,
}

/// A series of consecutive failed renewals. It is stored as a two-element array.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "(SystemTime, VaultError)", into = "(SystemTime, VaultError)")]
pub(crate) struct RenewalFailure {
    /// The time of the first failure.
    pub since: SystemTime,
    /// The error of the most recent failure.
    pub error: VaultError,
}

impl From<(SystemTime, VaultError)> for RenewalFailure {
    fn from((since, error): (SystemTime, VaultError)) -> Self {
        Self { since, error }
    }
}

impl From<RenewalFailure> for (SystemTime, VaultError) {
    fn from(failure: RenewalFailure) -> Self {
        (failure.since, failure.error)
    }
}

impl LeaseState {
    /// The TTL is counted from `sent_at`, the time of the request, so that it is never
    /// overestimated.
    pub(crate) fn new(sent_at: SystemTime, ttl: Duration, is_renewable: bool) -> Self {
        Self {
            ttl,
            expires_at: sent_at + ttl,
            renew_at: is_renewable.then(|| schedule::compute_renewal_time(sent_at, ttl)),
            has_renewed: false,
            renewal_failure: None,
            failure_count: 0,
        }
    }

    pub(crate) fn new_unlimited(sent_at: SystemTime) -> Self {
        Self::new(sent_at, UNLIMITED_TTL, false)
    }

    /// Applies the `result` of a renewal request that was sent at `sent_at`.
    pub(crate) fn record_renewal(
        &mut self,
        sent_at: SystemTime,
        result: Result<Duration, VaultError>,
    ) {
        let error = match result {
            Ok(granted_ttl) => return self.extend_expiry(sent_at, granted_ttl),
            Err(error) => error,
        };
        let is_denied = matches!(error, VaultError::PermissionDenied(_));
        if is_revoked(&error) || (is_denied && self.has_renewed) {
            self.mark_revoked();
        } else if is_denied || is_not_renewable(&error) {
            // A role without the default policy is denied every renewal.
            self.renew_at = None;
            self.renewal_failure = None;
        } else {
            // This includes the status 400 that Vault returns while the engine's database is down.
            self.schedule_retry(error);
        }
    }

    pub(crate) fn mark_revoked(&mut self) {
        self.ttl = Duration::ZERO;
        self.expires_at = clock::now();
        self.renew_at = None;
    }

    /// Returns the expiry if no renewal will extend it.
    pub(crate) fn final_expiry(&self) -> Option<SystemTime> {
        let is_final = self.renew_at.is_none() && self.ttl < UNLIMITED_TTL;
        is_final.then_some(self.expires_at)
    }

    /// Returns when to issue a replacement, if renewals are failing.
    pub(crate) fn compute_fallback_reissue_time(&self) -> Option<SystemTime> {
        self.renewal_failure.as_ref()?;
        let renewed_at = self.expires_at - self.ttl;
        Some(schedule::compute_reissue_time(
            renewed_at,
            self.expires_at,
            FALLBACK_REISSUE_PERCENT,
            0.0,
        ))
    }

    fn extend_expiry(&mut self, sent_at: SystemTime, granted_ttl: Duration) {
        self.expires_at = sent_at + granted_ttl;
        // Vault grants less than the TTL only when the max TTL is reached.
        self.renew_at = if granted_ttl >= self.ttl {
            Some(schedule::compute_renewal_time(sent_at, self.ttl))
        } else {
            None
        };
        self.has_renewed = true;
        self.renewal_failure = None;
        self.failure_count = 0;
    }

    /// Backs off, but caps the delay so that several more attempts fit before the expiry.
    fn schedule_retry(&mut self, error: VaultError) {
        let since = self
            .renewal_failure
            .take()
            .map_or_else(clock::now, |failure| failure.since);
        self.renewal_failure = Some(RenewalFailure { since, error });
        self.failure_count += 1;

        let remaining = clock::duration_until(self.expires_at);
        let delay = schedule::TRANSIENT_ERROR_BACKOFF
            .compute_jittered_delay(self.failure_count)
            .min(remaining / 4)
            .max(MIN_RETRY_DELAY);
        self.renew_at = if remaining.is_zero() {
            None
        } else {
            Some(clock::now() + delay)
        };
    }
}

/// Whether `error` says that the token or lease no longer exists.
///
/// A plain denial does not: a role may be allowed to renew a lease but not to look it up. Vault
/// has no error codes for these cases, so its message is the only source.
pub(crate) fn is_revoked(error: &VaultError) -> bool {
    let phrases = ["lease not found", "invalid lease", "lease expired"];
    error.is_invalid_token()
        || phrases
            .iter()
            .any(|phrase| error.message().contains(phrase))
}

fn is_not_renewable(error: &VaultError) -> bool {
    ["not renewable", "max TTL"]
        .iter()
        .any(|phrase| error.message().contains(phrase))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const MINUTE: Duration = Duration::from_secs(60);

    /// Renews as Vault would until the expiry is final. Returns the minimum remaining TTL.
    async fn renew_until_max_ttl(state: &mut LeaseState, max_expiry: SystemTime) -> Duration {
        let mut min_remaining = Duration::MAX;
        while state.renew_at.is_some() {
            clock::sleep_until(state.renew_at).await;
            min_remaining = min_remaining.min(clock::duration_until(state.expires_at));
            let max_grant = Duration::from_secs(clock::duration_until(max_expiry).as_secs());
            state.record_renewal(clock::now(), Ok(max_grant.min(state.ttl)));
        }
        min_remaining
    }

    #[tokio::test(start_paused = true)]
    async fn lease_is_reissued_shortly_before_max_ttl() {
        for (ttl_seconds, max_ttl_seconds) in [(10, 60), (3600, 3600), (3600, 86_400), (300, 301)] {
            let issued_at = clock::now();
            let ttl = ttl_seconds * SECOND;
            let max_ttl = max_ttl_seconds * SECOND;
            let mut state = LeaseState::new(issued_at, ttl, true);
            assert!(
                renew_until_max_ttl(&mut state, issued_at + max_ttl).await >= ttl.mul_f64(0.66)
            );

            let expires_at = state.final_expiry().unwrap();
            assert!(expires_at <= issued_at + max_ttl);
            for jitter in [0.0, 1.0] {
                let reissue_at = schedule::compute_reissue_time(issued_at, expires_at, 90, jitter);
                let age = clock::duration_between(issued_at, reissue_at.max(clock::now()));
                // The final expiry is known only within the last TTL, which caps the margin.
                let max_age = max_ttl - max_ttl.mul_f64(0.08).min(ttl.mul_f64(0.66));
                assert!(
                    (max_ttl.mul_f64(0.85)..max_age).contains(&age),
                    "{age:?} of {max_ttl:?}"
                );
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn failing_renewal_has_bounded_retries_until_expiry() {
        let mut state = LeaseState::new(clock::now(), 10 * MINUTE, true);
        let mut attempt_count = 0;
        while state.renew_at.is_some() {
            clock::sleep_until(state.renew_at).await;
            let error = VaultError::HttpStatus(400, "failed to renew entry".into());
            state.record_renewal(clock::now(), Err(error));
            assert_eq!(
                state.compute_fallback_reissue_time(),
                Some(state.expires_at - MINUTE)
            );
            attempt_count += 1;
        }
        assert!((15..70).contains(&attempt_count), "{attempt_count}");
        assert!(clock::elapsed_since(state.expires_at) < SECOND);
    }
}
