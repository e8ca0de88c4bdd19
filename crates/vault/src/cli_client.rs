//! A client with the user's own address and token, configured like the `vault` command.

mod error;
mod settings;

use std::path::Path;

use keymount_common::credential::Credential;

pub use error::{CliClientError, NotFoundExt, SettingError};
use settings::EnvironmentSettings;

use crate::endpoints::build_request;
use crate::{
    EngineMount, ServerAddress, VaultClient, VaultEndpoint, VaultError, VaultRequest, VaultResponse,
};

/// A Vault client configured from the `VAULT_*` environment variables.
pub struct CliClient {
    client: VaultClient,
    endpoint: VaultEndpoint,
    token: Credential,
}

impl CliClient {
    /// Reads the `VAULT_*` variables and `~/.vault-token`. It sends no request.
    pub fn from_environment() -> Result<Self, CliClientError> {
        Self::from_variables(
            &|name| std::env::var(name).ok(),
            std::env::home_dir().as_deref(),
        )
    }

    pub(crate) fn from_variables(
        read_variable: &dyn Fn(&str) -> Option<String>,
        home_directory: Option<&Path>,
    ) -> Result<Self, CliClientError> {
        let settings = EnvironmentSettings {
            read_variable,
            home_directory,
        };
        Ok(Self {
            client: VaultClient::without_allowlist(),
            endpoint: settings.read_endpoint()?,
            token: settings.read_token()?,
        })
    }

    /// Returns the value of `VAULT_NAMESPACE`.
    pub fn namespace(&self) -> Option<&str> {
        self.endpoint.namespace.as_deref()
    }

    /// Returns the value of `VAULT_ADDR`.
    pub fn address(&self) -> &ServerAddress {
        &self.endpoint.address
    }

    /// Sends a request for an arbitrary path.
    pub async fn send_request(
        &self,
        request: &VaultRequest,
    ) -> Result<VaultResponse, CliClientError> {
        let result = self
            .client
            .send_request(&self.endpoint, Some(&self.token), request)
            .await;
        result.map_err(|error| self.wrap_error(&request.path, error))
    }

    /// Sends the request of a typed endpoint.
    pub(crate) async fn send_endpoint(
        &self,
        endpoint: impl rustify::Endpoint,
    ) -> Result<VaultResponse, CliClientError> {
        let path = endpoint.path();
        let request = build_request(endpoint).map_err(|error| self.wrap_error(&path, error))?;
        self.send_request(&request).await
    }

    /// Returns the mount that contains `path`. Vault also returns "permission denied" if there is
    /// none.
    pub async fn find_mount(&self, path: &str) -> Result<EngineMount, CliClientError> {
        let result = self
            .client
            .find_mount(&self.endpoint, &self.token, path)
            .await;
        result.map_err(|error| self.wrap_error(path, error))
    }

    fn wrap_error(&self, path: &str, error: VaultError) -> CliClientError {
        CliClientError::RequestFailed {
            address: self.address().to_string(),
            path: path.into(),
            error,
        }
    }
}

#[cfg(test)]
mod tests;
