//! The consecutive failures to fetch one secret, and the time of the next attempt.

use std::time::{Duration, SystemTime};

use keymount_common::backoff::Backoff;
use keymount_common::clock;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};
use crate::schedule::{self, PollFailure};

/// The most recent error of a secret, with its backoff state.
#[derive(Serialize, Deserialize)]
pub(crate) struct RetryState {
    #[serde(rename = "error")]
    pub error: Error,
    /// The time of the first failure.
    #[serde(rename = "since")]
    pub since: SystemTime,
    #[serde(rename = "count")]
    failure_count: u32,
    #[serde(rename = "retry_at")]
    pub retry_at: SystemTime,
}

impl RetryState {
    /// Returns the state that follows `previous` after `error`.
    ///
    /// `custom_backoff` is set if the user has configured the delays.
    pub(crate) fn from_failure(
        previous: Option<&Self>,
        error: Error,
        custom_backoff: Option<Backoff>,
    ) -> Self {
        let now = clock::now();
        let failure_count = match previous {
            // The failures of an outage must not give the first rejection after it the maximum
            // delay.
            Some(previous) if error.is_permanent() && !previous.error.is_permanent() => 1,
            Some(previous) => previous.failure_count.saturating_add(1),
            None => 1,
        };
        let backoff = match custom_backoff {
            Some(backoff) => backoff,
            None if error.is_permanent() => schedule::PERMANENT_ERROR_BACKOFF,
            None => schedule::TRANSIENT_ERROR_BACKOFF,
        };
        Self {
            error,
            since: previous.map_or(now, |previous| previous.since),
            failure_count,
            retry_at: now + backoff.compute_jittered_delay(failure_count),
        }
    }

    /// Returns the period that replaces the poll `interval` while the secret is failing.
    pub(crate) fn compute_poll_period(&self, interval: Duration) -> Duration {
        let failure = if !self.error.is_permanent() {
            PollFailure::Transient
        } else if self.error.kind() == ErrorKind::MissingPath {
            PollFailure::MissingPath
        } else {
            PollFailure::Denied
        };
        schedule::compute_poll_period(interval, self.failure_count, failure)
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use keymount_vault::VaultError;

    use super::*;

    #[derive(Debug)]
    struct RetryDelays {
        reissue_seconds: u64,
        poll_seconds: u64,
    }

    /// Returns the delays after consecutive logins have failed with `errors`.
    fn compute_delays(errors: impl IntoIterator<Item = VaultError>) -> RetryDelays {
        let mut state = None;
        for source in errors {
            state = Some(RetryState::from_failure(
                state.as_ref(),
                Error::Login { source },
                None,
            ));
        }
        let state = state.unwrap();
        RetryDelays {
            reissue_seconds: clock::duration_until(state.retry_at).as_secs(),
            poll_seconds: state
                .compute_poll_period(Duration::from_secs(120))
                .as_secs(),
        }
    }

    fn create_unbound_account_error() -> VaultError {
        VaultError::PermissionDenied("service account name not authorized".into())
    }

    #[test]
    fn api_server_outage_has_same_backoff_as_vault_outage() {
        for error in [
            VaultError::PermissionDenied("permission denied".into()),
            VaultError::TimedOut,
        ] {
            assert_matches!(
                compute_delays(vec![error; 20]),
                RetryDelays {
                    reissue_seconds: ..=30,
                    poll_seconds: 30
                }
            );
        }
        assert_matches!(
            compute_delays(vec![create_unbound_account_error(); 20]),
            RetryDelays {
                reissue_seconds: 100..,
                poll_seconds: 600
            }
        );
    }

    #[test]
    fn rejection_after_outage_resets_backoff() {
        let mut errors = vec![VaultError::TimedOut; 20];
        errors.push(create_unbound_account_error());
        assert_matches!(
            compute_delays(errors),
            RetryDelays {
                reissue_seconds: ..=2,
                poll_seconds: 240
            }
        );
    }
}
