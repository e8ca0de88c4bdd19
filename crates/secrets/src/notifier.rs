//! Notifications from the background renewal tasks to the owner of a secret set.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::error::{Error, ErrorKind};
use crate::lease_state::LeaseState;

/// Wakes the owner of a [`SecretSet`](crate::SecretSet) after each renewal, and collects failures.
#[derive(Default)]
pub struct RenewalNotifier {
    renewed: Notify,
    has_unsaved_changes: AtomicBool,
    failures: Mutex<Vec<ErrorKind>>,
}

impl RenewalNotifier {
    /// Completes after the next renewal attempt, or at once if one has not been awaited yet.
    pub async fn notified(&self) {
        self.renewed.notified().await;
    }

    /// Returns whether the state of a token or lease has changed since the previous call.
    pub fn take_unsaved_changes(&self) -> bool {
        self.has_unsaved_changes.swap(false, Ordering::Relaxed)
    }

    /// Returns the kind of each request failure since the previous call.
    pub fn take_failures(&self) -> Vec<ErrorKind> {
        std::mem::take(&mut self.failures.lock())
    }

    pub(crate) fn record_failure(&self, kind: ErrorKind) {
        self.failures.lock().push(kind);
    }

    /// Reports a renewal attempt that resulted in `state`.
    pub(crate) fn notify_renewal(&self, state: &LeaseState) {
        if let Some(failure) = &state.renewal_failure {
            self.record_failure(Error::from_renewal(&failure.error).kind());
        }
        self.has_unsaved_changes.store(true, Ordering::Relaxed);
        self.renewed.notify_one();
    }
}
