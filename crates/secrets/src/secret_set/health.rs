//! The freshness and expiry of the secrets of one volume, for statuses and metrics.

use std::time::SystemTime;

use super::SecretSet;
use crate::cached_secret::CachedSecret;
use crate::error::Error;
use crate::schedule;

/// The earliest deadlines and the oldest failure among the secrets of one volume.
#[derive(Default)]
pub struct SecretHealth {
    /// Set if a secret cannot be refreshed.
    pub stale: Option<Staleness>,
    /// The earliest expiry that no renewal will extend.
    pub final_expiry: Option<SystemTime>,
    /// The earliest expiry if no further renewal succeeds.
    pub nearest_expiry: Option<SystemTime>,
    /// When the first credential is due to be reissued.
    pub reissue_at: Option<SystemTime>,
    /// When a process that read the values at its start must be replaced.
    pub rollout_at: Option<SystemTime>,
    /// When the oldest static secret was read.
    pub read_at: Option<SystemTime>,
}

/// An ongoing failure to refresh. Values are ordered by `since`, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Staleness {
    /// The time of the first failure.
    pub since: SystemTime,
    /// The description of the most recent failure.
    pub message: String,
}

impl SecretSet {
    /// Summarizes the secrets that the volume with `volume_id` uses.
    pub fn compute_health(&self, volume_id: &str) -> SecretHealth {
        let mut health = SecretHealth::default();
        for secret in self
            .secrets
            .iter()
            .filter(|secret| secret.is_used_by(volume_id))
        {
            let final_expiry = self.find_final_expiry(secret);
            let scheduled_rollout = final_expiry
                .map(|expires_at| schedule::compute_rollout_time(secret.fetched_at, expires_at));
            update_earliest_time(&mut health.final_expiry, final_expiry);
            update_earliest_time(&mut health.nearest_expiry, final_expiry);
            update_earliest_time(&mut health.reissue_at, self.compute_reissue_time(secret));
            update_earliest_time(
                &mut health.rollout_at,
                secret.replaced_at.or(scheduled_rollout),
            );
            if secret.strategy.is_polled() {
                update_earliest_time(&mut health.read_at, Some(secret.fetched_at));
            }

            // A secret without a response may be optional, so the render reports its error instead.
            if secret.response.is_some()
                && let Some(retry) = &secret.retry_state
            {
                self.keep_oldest_failure(&mut health, secret, retry.since, &retry.error);
            }
            for state in self.iter_lease_states(secret) {
                update_earliest_time(&mut health.nearest_expiry, Some(state.expires_at));
                if let Some(failure) = &state.renewal_failure {
                    let error = Error::from_renewal(&failure.error);
                    self.keep_oldest_failure(&mut health, secret, failure.since, &error);
                }
            }
        }
        health
    }

    fn keep_oldest_failure(
        &self,
        health: &mut SecretHealth,
        secret: &CachedSecret,
        since: SystemTime,
        error: &Error,
    ) {
        if health
            .stale
            .as_ref()
            .is_none_or(|oldest| since <= oldest.since)
        {
            health.stale = Some(Staleness {
                since,
                message: error.describe(&secret.login, &self.identity),
            });
        }
    }
}

fn update_earliest_time(earliest: &mut Option<SystemTime>, candidate: Option<SystemTime>) {
    *earliest = earliest.take().into_iter().chain(candidate).min();
}
