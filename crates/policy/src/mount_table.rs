//! Maps paths to secrets engines, which determine the path and capabilities that a request needs.

use keymount_vault::{CliClient, CliClientError, EngineMount, SecretsEngine, VaultRequest};

use crate::acl::{Capabilities, to_acl_path};

/// The operations of engines other than KV, as the second segment of a path.
const NON_KV_OPERATIONS: [&str; 9] = [
    "creds",
    "static-creds",
    "sts",
    "issue",
    "sign",
    "cert",
    "encrypt",
    "decrypt",
    "datakey",
];

/// The known secrets engines.
#[derive(Clone, Default)]
pub struct MountTable {
    engines: Vec<SecretsEngine>,
    /// Whether `engines` has every engine of the Vault.
    is_complete: bool,
}

impl MountTable {
    /// Creates an incomplete table from KV mounts that the user named.
    pub fn from_kv_mounts(mounts: impl IntoIterator<Item = EngineMount>) -> Self {
        let engines = mounts.into_iter().map(|mount| SecretsEngine {
            mount,
            type_name: "kv".into(),
        });
        Self {
            engines: engines.collect(),
            is_complete: false,
        }
    }

    /// Reads the complete table from `sys/mounts`.
    pub async fn read_from_vault(vault: &CliClient) -> Result<Self, CliClientError> {
        Ok(Self {
            engines: vault.list_secrets_engines().await?,
            is_complete: true,
        })
    }

    /// Returns the engine whose mount contains `path`.
    pub fn find_mount(&self, path: &str) -> Option<&SecretsEngine> {
        self.engines
            .iter()
            .find(|engine| engine.mount.contains_path(path))
    }

    pub(crate) fn list_prefixes(&self) -> Vec<&str> {
        self.engines
            .iter()
            .map(|engine| engine.mount.prefix.as_str())
            .collect()
    }

    /// Returns whether it is certain that nothing is mounted at `path`.
    pub(crate) fn is_unmounted(&self, path: &str) -> bool {
        self.is_complete && !path.starts_with("auth/") && self.find_mount(path).is_none()
    }

    /// Returns whether `path` is in a key-value store. For an unknown mount, the path's form
    /// decides.
    pub(crate) fn is_kv(&self, path: &str) -> bool {
        match self.find_mount(path) {
            Some(engine) => engine.mount.engine.is_kv() || engine.type_name == "cubbyhole",
            None => path.contains("/data/"),
        }
    }

    /// Returns the path that a policy must name for `request`, and the capabilities to grant there.
    pub(crate) fn compute_grant(&self, request: &VaultRequest) -> (String, Capabilities) {
        let rewritten = match self.find_mount(&request.path) {
            Some(engine) => engine.mount.rewrite_request(request),
            None => request.clone(),
        };
        let mut capabilities = Capabilities::required_by(request);
        // The first write to a KV path needs `create`. Elsewhere, that would let a pod create keys
        // or roles.
        if capabilities == Capabilities::UPDATE && self.is_kv(&rewritten.path) {
            capabilities = capabilities.merge(Capabilities::CREATE);
        }
        (to_acl_path(&rewritten), capabilities)
    }
}

/// Returns whether the form of `path` shows that it is sent unchanged, whichever engine is mounted.
pub fn is_engine_independent(path: &str) -> bool {
    // Only the second segment is an operation. A later one may be the name of a secret.
    if let [mount, operation, _] = path.splitn(3, '/').collect::<Vec<_>>()[..] {
        let may_be_kv = mount == "secret" || mount.starts_with("kv");
        if matches!(operation, "data" | "metadata")
            || (!may_be_kv && NON_KV_OPERATIONS.contains(&operation))
        {
            return true;
        }
    }
    is_system_path(path)
}

/// Returns whether `path` controls Vault itself.
pub(crate) fn is_system_path(path: &str) -> bool {
    matches!(path.split('/').next(), Some("sys" | "auth" | "identity"))
}
