//! The task that revokes released tokens, and with them their leases.
//!
//! This is the only code that revokes. While it runs, an unpublished volume, a failed mount and a
//! cancelled mount all have their tokens revoked. A process stops it before shutting down, so the
//! tokens of running pods stay valid, and their records remain for the next process.

use std::sync::Arc;
use std::time::Duration;

use keymount_common::clock;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::schedule;
use crate::token::{ReleasedToken, TokenRecord, TokenStore};

const MAX_CONCURRENT_REVOCATIONS: usize = 8;
/// Vault counts TTLs in whole seconds, so a token may outlive its computed expiry by this much.
const EXPIRY_TOLERANCE: Duration = Duration::from_secs(2);

/// The handle of the revocation task. Dropping the handle aborts the task.
#[must_use = "tokens are revoked only while the handle exists"]
pub struct Revoker(AbortOnDropHandle<()>);

impl Revoker {
    pub(crate) fn spawn(store: Arc<TokenStore>) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(run_revocation_loop(
            store,
        ))))
    }

    /// Stops the task. No token that is released after this returns is revoked.
    pub async fn stop(self) {
        self.0.abort();
        // The result is the cancellation error.
        let _ = self.0.await;
    }
}

async fn run_revocation_loop(store: Arc<TokenStore>) {
    let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_REVOCATIONS));
    let mut revocations = JoinSet::new();
    loop {
        tokio::select! {
            tokens = store.take_released_tokens() => {
                for token in tokens {
                    revocations.spawn(dispose_token(store.clone(), permits.clone(), token));
                }
            }
            Some(_) = revocations.join_next() => {}
        }
    }
}

/// Revokes `token` after its revocation delay, if it has one, and then removes its record.
async fn dispose_token(store: Arc<TokenStore>, permits: Arc<Semaphore>, token: ReleasedToken) {
    if let Some(delay) = token.record.revocation_delay() {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        revoke_with_retries(&store, &permits, &token.record).await;
    }
    store.remove_record(&token.record);
}

/// Retries until Vault has responded to the revocation, or the token has expired.
async fn revoke_with_retries(store: &TokenStore, permits: &Semaphore, token: &TokenRecord) {
    let mut failure_count = 0;
    while clock::elapsed_since(token.lease_state().expires_at) < EXPIRY_TOLERANCE {
        let permit = permits.acquire().await;
        // The future is boxed, so that a waiting task does not hold its memory.
        match Box::pin(
            store
                .vault
                .revoke_token(&token.login.endpoint, &token.secret),
        )
        .await
        {
            Ok(()) => return,
            // The token is already invalid, or it is not allowed to revoke itself.
            Err(error) if error.is_rejection() => return,
            Err(error) => tracing::debug!(?error, "cannot revoke a token yet"),
        }
        drop(permit);
        failure_count += 1;
        tokio::time::sleep(schedule::TRANSIENT_ERROR_BACKOFF.compute_jittered_delay(failure_count))
            .await;
    }
}

#[cfg(test)]
mod tests {
    use keymount_vault::LoginResponse;
    use tempfile::TempDir;

    use super::*;
    use crate::state_store::StateStore;
    use crate::test_support::{create_login, create_vault_config};
    use crate::token::Token;

    struct TokenFixture {
        directory: TempDir,
        store: Arc<TokenStore>,
    }

    impl TokenFixture {
        fn new() -> Self {
            let directory = tempfile::tempdir().unwrap();
            let records = StateStore::open(directory.path().into()).unwrap();
            let vault = Arc::new(keymount_vault::VaultClient::new(create_vault_config()));
            Self {
                directory,
                store: Arc::new(TokenStore::new(vault, Some(records))),
            }
        }

        /// Registers a batch token, which the revoker disposes of without a request to Vault.
        fn register_token(&self) -> Arc<Token> {
            let response = LoginResponse {
                token: "token".into(),
                ttl: Duration::from_secs(3600),
                is_renewable: false,
                is_batch: true,
                is_use_limited: false,
                service_account_uid: None,
            };
            self.store
                .register_login(response, create_login(), None, clock::now())
        }

        /// Counts the records once every task is idle.
        async fn count_records(&self) -> usize {
            tokio::time::sleep(Duration::from_secs(1)).await;
            std::fs::read_dir(self.directory.path()).unwrap().count()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn token_is_disposed_of_after_last_reference_is_dropped() {
        let fixture = TokenFixture::new();
        let _revoker = Revoker::spawn(fixture.store.clone());
        let token = fixture.register_token();
        let other_reference = token.clone();

        drop(token);
        assert_eq!(fixture.count_records().await, 1);
        drop(other_reference);
        assert_eq!(fixture.store.pending_revocation_count(), 1);
        assert_eq!(fixture.count_records().await, 0);
        assert_eq!(fixture.store.pending_revocation_count(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn token_of_cancelled_task_is_disposed_of() {
        let fixture = TokenFixture::new();
        let _revoker = Revoker::spawn(fixture.store.clone());
        let token = fixture.register_token();
        let task = tokio::spawn(async move {
            let _token = token;
            std::future::pending::<()>().await;
        });
        assert_eq!(fixture.count_records().await, 1);

        task.abort();
        assert_eq!(fixture.count_records().await, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn token_released_after_stop_keeps_its_record() {
        let fixture = TokenFixture::new();
        let revoker = Revoker::spawn(fixture.store.clone());
        let token = fixture.register_token();

        revoker.stop().await;
        drop(token);
        assert_eq!(fixture.count_records().await, 1);
    }
}
