//! The polls, lease lookups and reissues of a secret set. Renewals run in their own tasks.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::{join, join_all};
use keymount_common::clock;
use keymount_plan::LoginConfig;

use super::{SecretIndex, SecretSet};
use crate::cached_secret::CachedSecret;
use crate::error::Error;
use crate::fetch::{FetchOutcome, SecretFetcher};
use crate::lease_state::LeaseState;
use crate::manager::SecretManager;
use crate::refresh_strategy::RefreshStrategy;
use crate::schedule;

/// The TTL to which a stopping process extends short leases, so that they outlast the restart.
const SHUTDOWN_MIN_TTL: Duration = Duration::from_secs(120);
/// A stopping process reissues each secret whose final expiry is nearer than this.
const SHUTDOWN_REISSUE_WINDOW: Duration = Duration::from_secs(15);

/// Selects the secrets that [`SecretSet::refresh_due_secrets`] refreshes.
#[derive(Clone, Copy)]
pub enum RefreshMode {
    /// Refresh only the secrets that are due.
    Scheduled,
    /// Also read each static secret, and look up each lease, unless that was done since this time.
    Forced(SystemTime),
    /// The process is about to exit: make every secret last until the next process runs.
    Shutdown,
}

#[derive(Clone, Copy)]
enum RefreshAction {
    /// Fetch the secret as if for the first time.
    Fetch,
    /// Read a static secret again. A response to a request sent since `not_before` is reused.
    Poll { not_before: SystemTime },
    /// Check that the lease has not been revoked.
    LookupLease,
}

struct ScheduledAction {
    due_at: SystemTime,
    action: RefreshAction,
}

impl SecretSet {
    /// Returns when [`Self::refresh_due_secrets`] next has work to do.
    pub fn compute_next_refresh_time(&self) -> Option<SystemTime> {
        let actions = self
            .secrets
            .iter()
            .filter_map(|secret| self.schedule_next_action(secret));
        let retirements = self.retired_leases.iter().map(|lease| lease.expires_at);
        actions
            .map(|scheduled| scheduled.due_at)
            .chain(retirements)
            .min()
    }

    /// Refreshes the secrets that `mode` selects. Returns whether the files must be rendered again.
    pub async fn refresh_due_secrets(
        &mut self,
        manager: &SecretManager,
        mode: RefreshMode,
    ) -> bool {
        if matches!(mode, RefreshMode::Shutdown) {
            self.extend_leases_for_restart().await;
        }
        self.cancel_obsolete_retries();

        let mut actions = Vec::new();
        for (index, secret) in self.secrets.iter().enumerate() {
            if let Some(action) = self.select_action(secret, mode) {
                actions.push((index, action));
            }
        }
        let fetcher = SecretFetcher::new(manager, self.notifier.clone());
        let outcomes =
            join_all(actions.iter().map(|&(index, action)| {
                Box::pin(self.run_action(manager, &fetcher, index, action))
            }))
            .await;

        let mut has_changed = false;
        for ((index, _), outcome) in actions.into_iter().zip(outcomes) {
            match outcome {
                Some(outcome) => has_changed |= self.store_outcome(index, outcome),
                None => self.secrets[index].last_attempt_at = clock::now(),
            }
        }
        self.release_unused_tokens();
        has_changed
    }

    /// Checks that this identity can log in, by a login that is made at or after `not_before`.
    pub async fn verify_login(
        &self,
        manager: &SecretManager,
        login: &Arc<LoginConfig>,
        not_before: SystemTime,
    ) -> Result<(), Error> {
        manager
            .sessions
            .join_session(&manager.client, &self.identity, login, not_before)
            .await?;
        Ok(())
    }

    /// Clears the failed reissue of each lease whose renewals have since recovered.
    fn cancel_obsolete_retries(&mut self) {
        for index in 0..self.secrets.len() {
            let secret = &self.secrets[index];
            if secret.strategy.lease().is_some() && self.compute_reissue_time(secret).is_none() {
                self.secrets[index].retry_state = None;
            }
        }
    }

    /// Returns the action that `mode` requires for `secret` now.
    fn select_action(&self, secret: &CachedSecret, mode: RefreshMode) -> Option<RefreshAction> {
        match mode {
            RefreshMode::Scheduled => self.find_due_action(secret),
            RefreshMode::Forced(requested_at) => self.select_forced_action(secret, requested_at),
            RefreshMode::Shutdown => {
                let remaining = clock::duration_until(self.find_final_expiry(secret)?);
                (remaining < SHUTDOWN_REISSUE_WINDOW).then_some(RefreshAction::Fetch)
            }
        }
    }

    fn select_forced_action(
        &self,
        secret: &CachedSecret,
        requested_at: SystemTime,
    ) -> Option<RefreshAction> {
        if secret.strategy.is_polled() && secret.fetched_at < requested_at {
            return Some(RefreshAction::Poll {
                not_before: requested_at,
            });
        }
        let due_action = self.find_due_action(secret);
        if secret.last_attempt_at >= requested_at {
            return due_action;
        }
        if matches!(secret.strategy, RefreshStrategy::Pending) {
            return Some(RefreshAction::Fetch);
        }
        if due_action.is_none() && self.can_lookup_lease(secret) {
            return Some(RefreshAction::LookupLease);
        }
        due_action
    }

    fn find_due_action(&self, secret: &CachedSecret) -> Option<RefreshAction> {
        let scheduled = self.schedule_next_action(secret)?;
        (scheduled.due_at <= clock::now()).then_some(scheduled.action)
    }

    fn schedule_next_action(&self, secret: &CachedSecret) -> Option<ScheduledAction> {
        let interval = secret
            .iter_policies()
            .map(|policy| policy.poll_interval)
            .min()?;
        match &secret.strategy {
            RefreshStrategy::Pending => {
                let retry_at = secret.retry_state.as_ref().map(|retry| retry.retry_at);
                Some(ScheduledAction {
                    due_at: retry_at.unwrap_or(secret.last_attempt_at),
                    action: RefreshAction::Fetch,
                })
            }
            RefreshStrategy::Fixed => None,
            RefreshStrategy::Polled { rotates_at, .. } => {
                schedule_poll(secret, interval, *rotates_at)
            }
            RefreshStrategy::Expiring { .. } => self.schedule_reissue(secret),
            RefreshStrategy::Leased { .. } => {
                let candidates = [
                    self.schedule_reissue(secret),
                    self.schedule_lease_lookup(secret, interval),
                ];
                candidates
                    .into_iter()
                    .flatten()
                    .min_by_key(|scheduled| scheduled.due_at)
            }
        }
    }

    fn schedule_reissue(&self, secret: &CachedSecret) -> Option<ScheduledAction> {
        let due_at = apply_backoff(secret, self.compute_reissue_time(secret)?);
        Some(ScheduledAction {
            due_at,
            action: RefreshAction::Fetch,
        })
    }

    fn schedule_lease_lookup(
        &self,
        secret: &CachedSecret,
        interval: Duration,
    ) -> Option<ScheduledAction> {
        if !self.can_lookup_lease(secret) {
            return None;
        }
        let due_at = schedule::compute_next_tick(secret.last_attempt_at, interval, secret.jitter);
        Some(ScheduledAction {
            due_at,
            action: RefreshAction::LookupLease,
        })
    }

    fn can_lookup_lease(&self, secret: &CachedSecret) -> bool {
        let Some(lease) = secret.strategy.lease() else {
            return false;
        };
        lease.id.is_some()
            && lease.state().expires_at > clock::now()
            && self
                .find_token(secret)
                .is_some_and(|token| !token.is_use_limited)
    }

    /// Returns `None` after a lease lookup, which records its result in the lease itself.
    async fn run_action(
        &self,
        manager: &SecretManager,
        fetcher: &SecretFetcher<'_>,
        index: SecretIndex,
        action: RefreshAction,
    ) -> Option<FetchOutcome> {
        let secret = &self.secrets[index];
        if let RefreshAction::Poll { not_before } = action
            && let Some(reader) = &secret.reader
        {
            let result = reader
                .read_secret(&manager.client, &self.identity, not_before, None)
                .await;
            return Some(FetchOutcome::Read {
                reader: reader.clone(),
                result,
            });
        }
        if let RefreshAction::LookupLease = action
            && let Some(lease) = secret.strategy.lease()
            && let Some(token) = self.find_token(secret)
        {
            lease.detect_revocation(token).await;
            return None;
        }
        let request = self.build_fetch_request(index);
        Some(fetcher.fetch_secret(request).await)
    }

    /// Extends short TTLs, and stops the renewal tasks, which would shorten them again.
    async fn extend_leases_for_restart(&mut self) {
        for secret in &mut self.secrets {
            secret.renewal_task = None;
        }
        let mut token_renewals = Vec::new();
        for token in &self.tokens {
            token.stop_renewal();
            if needs_extension(&token.lease_state()) {
                token_renewals.push(token.renew_ttl(SHUTDOWN_MIN_TTL));
            }
        }
        let mut lease_renewals = Vec::new();
        for secret in &self.secrets {
            if let Some(lease) = secret.strategy.lease()
                && needs_extension(&lease.state())
                && let Some(token) = self.find_token(secret)
            {
                lease_renewals.push(lease.renew_ttl(token, SHUTDOWN_MIN_TTL));
            }
        }
        join(join_all(token_renewals), join_all(lease_renewals)).await;
    }
}

/// Schedules the next poll at the session's next tick, or at `rotates_at` if that is earlier.
fn schedule_poll(
    secret: &CachedSecret,
    interval: Duration,
    rotates_at: Option<SystemTime>,
) -> Option<ScheduledAction> {
    let period = match &secret.retry_state {
        Some(retry) => retry.compute_poll_period(interval),
        None => interval,
    };
    let phase = secret.reader.as_ref()?.session.poll_phase;
    let mut due_at = schedule::compute_next_tick(secret.last_attempt_at, period, phase);
    if let Some(rotates_at) = rotates_at {
        due_at = due_at.min(apply_backoff(secret, rotates_at));
    }
    Some(ScheduledAction {
        due_at,
        action: RefreshAction::Poll { not_before: due_at },
    })
}

/// Postpones `due_at` to the retry time of `secret`, if it is failing.
fn apply_backoff(secret: &CachedSecret, due_at: SystemTime) -> SystemTime {
    match &secret.retry_state {
        Some(retry) => due_at.max(retry.retry_at),
        None => due_at,
    }
}

fn needs_extension(state: &LeaseState) -> bool {
    state.renew_at.is_some() && clock::duration_until(state.expires_at) < SHUTDOWN_MIN_TTL
}
