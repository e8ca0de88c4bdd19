//! Vault leases. Each has its own renewal task, so that a slow request cannot make another expire.

use std::sync::Arc;
use std::time::Duration;

use keymount_common::clock;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::lease_state::{LeaseState, is_revoked};
use crate::notifier::RenewalNotifier;
use crate::token::Token;

/// The lease of a dynamic secret. It ends no later than the token that issued it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Lease {
    /// `None` for a credential that expires with its token and cannot itself be renewed.
    #[serde(rename = "id")]
    pub id: Option<String>,
    #[serde(rename = "term")]
    state: Mutex<LeaseState>,
}

impl Lease {
    pub(crate) fn new(id: Option<&str>, state: LeaseState) -> Self {
        Self {
            id: id.map(str::to_owned),
            state: Mutex::new(state),
        }
    }

    pub(crate) fn state(&self) -> LeaseState {
        self.state.lock().clone()
    }

    /// Requests the usual TTL, or `min_ttl` if that is longer, and records the result in the state.
    pub(crate) async fn renew_ttl(&self, token: &Token, min_ttl: Duration) {
        let Some(id) = &self.id else { return };
        let sent_at = clock::now();
        let increment = self.state().ttl.max(min_ttl);
        let result = token
            .vault()
            .renew_lease(&token.login.endpoint, &token.secret, id, increment)
            .await;
        self.state.lock().record_renewal(sent_at, result);
    }

    /// Looks up the lease, and marks it as revoked if Vault no longer has it.
    pub(crate) async fn detect_revocation(&self, token: &Token) {
        let Some(id) = &self.id else { return };
        let result = token
            .vault()
            .lookup_lease(&token.login.endpoint, &token.secret, id)
            .await;
        if result.is_err_and(|error| is_revoked(&error)) {
            self.state.lock().mark_revoked();
        }
    }

    /// Renews the lease in the background until the returned handle is dropped.
    pub(crate) fn spawn_renewal(
        self: &Arc<Self>,
        token: &Arc<Token>,
        notifier: &Arc<RenewalNotifier>,
    ) -> AbortOnDropHandle<()> {
        // A renewal could be the token's last use, which would revoke the lease.
        if token.is_use_limited {
            self.state.lock().renew_at = None;
        }
        let lease = self.clone();
        let token = token.clone();
        let notifier = notifier.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(renew_at) = lease.state().renew_at {
                clock::sleep_until(Some(renew_at)).await;
                // The future is boxed, so that a sleeping task does not hold its memory.
                Box::pin(lease.renew_ttl(&token, Duration::ZERO)).await;
                notifier.notify_renewal(&lease.state());
            }
        }))
    }
}
