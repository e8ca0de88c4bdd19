//! One request of a secret set, with its response and refresh state.

use std::sync::Arc;
use std::time::SystemTime;

use keymount_common::backoff::Backoff;
use keymount_common::clock;
use keymount_plan::{LoginConfig, RefreshPolicy};
use keymount_vault::{SerializedResponse, VaultRequest};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::error::Error;
use crate::refresh_strategy::RefreshStrategy;
use crate::retry_state::RetryState;
use crate::session::SharedReader;

/// The entry of a secret set for one login and request.
#[derive(Serialize, Deserialize)]
pub(crate) struct CachedSecret {
    #[serde(rename = "login")]
    pub login: Arc<LoginConfig>,
    #[serde(rename = "request")]
    pub request: VaultRequest,
    #[serde(rename = "users")]
    pub consumers: Vec<SecretConsumer>,
    /// Whether errors must omit the request, because a template may have built it from a secret.
    #[serde(rename = "muted")]
    pub redact_request: bool,
    /// Whether the secret needs its own token, which may have to stay valid when others are
    /// revoked.
    #[serde(rename = "apart")]
    pub needs_dedicated_token: bool,
    /// `None` until a fetch has succeeded.
    #[serde(rename = "value")]
    pub response: Option<SerializedResponse>,
    #[serde(rename = "care")]
    pub strategy: RefreshStrategy,
    /// When the response was issued or last read.
    #[serde(rename = "as_of")]
    pub fetched_at: SystemTime,
    /// When the first credential was replaced by another.
    #[serde(rename = "replaced_at")]
    pub replaced_at: Option<SystemTime>,
    /// When the most recent request about this secret completed.
    #[serde(rename = "tried")]
    pub last_attempt_at: SystemTime,
    /// A random value from 0 to 1 that offsets this secret's schedule from those of other replicas.
    #[serde(rename = "spread")]
    pub jitter: f64,
    /// Set while fetches are failing.
    #[serde(rename = "setback")]
    pub retry_state: Option<RetryState>,
    /// Set for a polled secret.
    #[serde(skip)]
    pub reader: Option<Arc<SharedReader>>,
    /// Set for a leased secret.
    #[serde(skip)]
    pub renewal_task: Option<AbortOnDropHandle<()>>,
}

/// A volume that uses a secret. It is stored as a two-element array.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "(String, RefreshPolicy)", into = "(String, RefreshPolicy)")]
pub(crate) struct SecretConsumer {
    pub volume_id: String,
    pub policy: RefreshPolicy,
}

impl From<(String, RefreshPolicy)> for SecretConsumer {
    fn from((volume_id, policy): (String, RefreshPolicy)) -> Self {
        Self { volume_id, policy }
    }
}

impl From<SecretConsumer> for (String, RefreshPolicy) {
    fn from(consumer: SecretConsumer) -> Self {
        (consumer.volume_id, consumer.policy)
    }
}

impl CachedSecret {
    pub(crate) fn new(
        login: Arc<LoginConfig>,
        request: VaultRequest,
        redact_request: bool,
    ) -> Self {
        let now = clock::now();
        Self {
            login,
            request,
            consumers: Vec::new(),
            redact_request,
            needs_dedicated_token: false,
            response: None,
            strategy: RefreshStrategy::Pending,
            fetched_at: now,
            replaced_at: None,
            last_attempt_at: now,
            jitter: fastrand::f64(),
            retry_state: None,
            reader: None,
            renewal_task: None,
        }
    }

    pub(crate) fn is_used_by(&self, volume_id: &str) -> bool {
        self.consumers
            .iter()
            .any(|consumer| consumer.volume_id == volume_id)
    }

    pub(crate) fn iter_policies(&self) -> impl Iterator<Item = &RefreshPolicy> {
        self.consumers.iter().map(|consumer| &consumer.policy)
    }

    /// Adds the volume with `volume_id` as a consumer, or replaces its `policy`.
    pub(crate) fn set_consumer(&mut self, volume_id: &str, policy: RefreshPolicy) {
        self.remove_consumer(volume_id);
        self.consumers.push(SecretConsumer {
            volume_id: volume_id.to_owned(),
            policy,
        });
        self.consumers.shrink_to_fit();
    }

    pub(crate) fn remove_consumer(&mut self, volume_id: &str) {
        self.consumers
            .retain(|consumer| consumer.volume_id != volume_id);
    }

    /// Stores the `response` to a request sent at `sent_at`. Returns whether the value changed.
    pub(crate) fn record_response(
        &mut self,
        sent_at: SystemTime,
        response: SerializedResponse,
    ) -> bool {
        self.fetched_at = sent_at;
        self.retry_state = None;
        if let Some(previous) = &self.response {
            if self.strategy.is_polled() && previous.has_same_data(&response) {
                return false;
            }
            let is_credential = !matches!(
                self.strategy,
                RefreshStrategy::Polled {
                    rotates_at: None,
                    ..
                }
            );
            if is_credential {
                self.replaced_at.get_or_insert(sent_at);
            }
        }
        self.response = Some(response);
        true
    }

    /// Stores `error`, and schedules the next attempt.
    pub(crate) fn record_error(&mut self, error: Error) {
        let error = if self.redact_request {
            error.redact_request()
        } else {
            error
        };
        let backoff = self
            .iter_policies()
            .find_map(|policy| policy.backoff)
            .map(|(initial_delay, max_delay)| Backoff::new(initial_delay, max_delay));
        self.retry_state = Some(RetryState::from_failure(
            self.retry_state.as_ref(),
            error,
            backoff,
        ));
    }

    /// Keeps the current response permanently: it is no longer polled, renewed or reissued.
    pub(crate) fn stop_refreshing(&mut self) {
        self.strategy = RefreshStrategy::Fixed;
        self.reader = None;
        self.renewal_task = None;
    }
}
