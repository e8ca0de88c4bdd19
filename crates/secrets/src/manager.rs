//! The state that all secret sets in a process share.

use std::sync::Arc;
use std::time::Duration;

use keymount_plan::VaultConfig;
use keymount_vault::VaultClient;

use crate::client::CachingClient;
use crate::render::OutputRenderer;
use crate::revoker::Revoker;
use crate::session::SessionRegistry;
use crate::state_store::{LoadError, StateStore};
use crate::token::{RecoveredTokens, TokenStore};

/// The Vault client, token store and shared sessions of one process.
pub struct SecretManager {
    pub(crate) client: CachingClient,
    pub(crate) sessions: SessionRegistry,
    pub(crate) renderer: OutputRenderer,
    /// The maximum age of another pod's response from which a pod may start while Vault is
    /// unreachable. `None` disables that fallback.
    pub(crate) outage_max_age: Option<Duration>,
    tokens: Arc<TokenStore>,
}

impl SecretManager {
    /// Creates a manager. If `store` is set, each token is persisted there from login to
    /// revocation.
    pub fn new(
        config: Arc<VaultConfig>,
        store: Option<StateStore>,
        outage_max_age: Option<Duration>,
    ) -> Self {
        let vault = Arc::new(VaultClient::new(config));
        let tokens = Arc::new(TokenStore::new(vault.clone(), store));
        Self {
            client: CachingClient::new(vault, tokens.clone()),
            sessions: SessionRegistry::default(),
            renderer: OutputRenderer::default(),
            outage_max_age,
            tokens,
        }
    }

    /// Starts the task that revokes released tokens. No token is revoked unless this task runs.
    pub fn spawn_revoker(&self) -> Revoker {
        Revoker::spawn(self.tokens.clone())
    }

    /// Loads the tokens of the previous process.
    ///
    /// Dropping the result releases every token that no [`SecretSet`](crate::SecretSet) has
    /// resumed.
    pub fn recover_tokens(&self) -> Result<RecoveredTokens, LoadError> {
        self.tokens.recover_tokens()
    }

    /// Returns the number of tokens that are released but not yet revoked.
    pub fn pending_revocation_count(&self) -> usize {
        self.tokens.pending_revocation_count()
    }
}
