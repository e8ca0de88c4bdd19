//! Adds values to KV secrets. It keeps their other keys, and never overwrites a value.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use keymount_vault::{CliClient, EngineMount, KvSecret, VaultError};

use super::error::Error;

/// The values to store, by Vault path and then by key.
pub(super) type SecretsByPath = BTreeMap<String, BTreeMap<String, String>>;

/// A write is retried if another client changes the secret between the read and the write.
const MAX_WRITE_ATTEMPTS: usize = 3;
const MAX_CONCURRENT_REQUESTS: usize = 16;

/// The values to add to one secret.
struct SecretUpdate<'a> {
    client: &'a CliClient,
    mount: EngineMount,
    path: &'a str,
    values: &'a BTreeMap<String, String>,
}

/// Stores `secrets`, and maps each of their paths to the path that a policy must grant. Nothing is
/// written if any key already has a different value.
pub(super) async fn write_secrets(
    client: &CliClient,
    secrets: &SecretsByPath,
) -> Result<BTreeMap<String, String>, Error> {
    let mut updates: Vec<SecretUpdate> = Vec::new();
    for (path, values) in secrets {
        let mount = match updates.last() {
            Some(previous) if previous.mount.contains_path(path) => previous.mount.clone(),
            _ => find_kv_mount(client, path).await?,
        };
        updates.push(SecretUpdate {
            client,
            mount,
            path,
            values,
        });
    }

    let conflicts = stream::iter(&updates)
        .map(SecretUpdate::fetch_conflicts)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_concat()
        .await?;
    if !conflicts.is_empty() {
        return Err(Error::Conflict(conflicts));
    }
    stream::iter(&updates)
        .map(Ok)
        .try_for_each_concurrent(MAX_CONCURRENT_REQUESTS, SecretUpdate::write_and_verify)
        .await?;
    Ok(updates
        .iter()
        .map(|update| {
            (
                update.path.to_owned(),
                update.mount.resolve_read_path(update.path),
            )
        })
        .collect())
}

async fn find_kv_mount(client: &CliClient, path: &str) -> Result<EngineMount, Error> {
    match client.find_mount(path).await {
        Ok(mount) if mount.engine.is_kv() => Ok(mount),
        Ok(_) => Err(Error::NoKvEngine(path.to_owned())),
        Err(error) => match error.vault_error() {
            // Vault also responds with "permission denied" where nothing is mounted.
            Some(denial @ VaultError::PermissionDenied(_)) if !denial.is_invalid_token() => {
                Err(Error::NoKvEngine(path.to_owned()))
            }
            _ => Err(error.into()),
        },
    }
}

impl SecretUpdate<'_> {
    async fn fetch_conflicts(&self) -> Result<Vec<String>, Error> {
        let secret = self.client.read_kv_secret(&self.mount, self.path).await?;
        Ok(self.find_conflicts(&secret))
    }

    /// Returns the `PATH#KEY` of each key that has a different value in `secret`.
    fn find_conflicts(&self, secret: &KvSecret) -> Vec<String> {
        self.values
            .iter()
            .filter(|(key, value)| {
                secret
                    .data
                    .get(*key)
                    .is_some_and(|stored| stored.as_str() != Some(value))
            })
            .map(|(key, _)| format!("{}#{key}", self.path))
            .collect()
    }

    /// Writes with check-and-set. Succeeds only after a read that returns every value.
    async fn write_and_verify(&self) -> Result<(), Error> {
        let mut last_rejection = None;
        let mut attempt_count = 0;
        loop {
            let mut secret = self.client.read_kv_secret(&self.mount, self.path).await?;
            let conflicts = self.find_conflicts(&secret);
            if !conflicts.is_empty() {
                return Err(Error::Conflict(conflicts));
            }
            if self.values.keys().all(|key| secret.data.contains_key(key)) {
                return Ok(());
            }
            if attempt_count == MAX_WRITE_ATTEMPTS {
                return Err(last_rejection
                    .map_or_else(|| Error::VerificationFailed(self.path.into()), Error::Vault));
            }
            attempt_count += 1;

            for (key, value) in self.values {
                secret.data.insert(key.clone(), value.as_str().into());
            }
            last_rejection = match self
                .client
                .write_kv_secret(&self.mount, self.path, secret)
                .await
            {
                Ok(()) => None,
                // Vault responds with 400 if the check-and-set version is out of date.
                Err(error)
                    if matches!(error.vault_error(), Some(VaultError::HttpStatus(400, _))) =>
                {
                    Some(error)
                }
                Err(error) => return Err(error.into()),
            };
        }
    }
}
