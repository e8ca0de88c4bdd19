//! Reads the `VAULT_*` variables and the token file as the `vault` command does.

use std::path::Path;
use std::{fs, io};

use keymount_common::credential::Credential;
use keymount_common::text;
use keymount_common::text::decode_text_lossy;

use super::error::{CliClientError, SettingError};
use crate::{PemSource, ServerAddress, TlsConfig, VaultEndpoint, parse_server_name};

/// The name of the token file in error messages.
const TOKEN_FILE_LABEL: &str = "~/.vault-token";

/// The sources of a user's Vault settings.
pub(super) struct EnvironmentSettings<'a> {
    pub(super) read_variable: &'a dyn Fn(&str) -> Option<String>,
    pub(super) home_directory: Option<&'a Path>,
}

impl EnvironmentSettings<'_> {
    pub(super) fn read_endpoint(&self) -> Result<VaultEndpoint, CliClientError> {
        let tls = TlsConfig {
            ca: self.read_ca(),
            client_identity: self.read_client_identity()?,
            server_name: self.read_server_name()?,
            skip_verify: self.read_bool("VAULT_SKIP_VERIFY")?,
            proxy: self
                .read_address("VAULT_PROXY_ADDR")?
                .or(self.read_address("VAULT_HTTP_PROXY")?),
        };
        Ok(VaultEndpoint {
            address: self
                .read_address("VAULT_ADDR")?
                .ok_or(CliClientError::MissingAddress)?,
            namespace: self.read_string("VAULT_NAMESPACE"),
            tls,
            timeout: None,
            max_attempts: None,
        })
    }

    /// Reads `VAULT_TOKEN`, or else the token that `vault login` saved.
    pub(super) fn read_token(&self) -> Result<Credential, CliClientError> {
        let (name, token) = match self.read_string("VAULT_TOKEN") {
            Some(token) => ("VAULT_TOKEN", token),
            None => (TOKEN_FILE_LABEL, self.read_token_file()?),
        };
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(reject_setting(name, SettingError::InvalidToken));
        }
        Ok(token.as_str().into())
    }

    fn read_token_file(&self) -> Result<String, CliClientError> {
        let home_directory = self.home_directory.ok_or(CliClientError::MissingToken)?;
        let contents = match fs::read(home_directory.join(".vault-token")) {
            Ok(contents) => contents,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(CliClientError::MissingToken);
            }
            Err(error) => {
                return Err(reject_setting(
                    TOKEN_FILE_LABEL,
                    SettingError::Unreadable(error),
                ));
            }
        };
        let contents = decode_text_lossy(&contents);
        let token = contents.trim();
        if token.is_empty() {
            return Err(CliClientError::MissingToken);
        }
        Ok(token.to_owned())
    }

    fn read_ca(&self) -> Option<PemSource> {
        if let Some(file) = self.read_pem_path("VAULT_CACERT") {
            return Some(file);
        }
        if let Some(pem) = self.read_string("VAULT_CACERT_BYTES") {
            return Some(PemSource::Inline(pem.as_str().into()));
        }
        self.read_pem_path("VAULT_CAPATH")
    }

    fn read_client_identity(&self) -> Result<Option<(PemSource, PemSource)>, CliClientError> {
        const CERTIFICATE: &str = "VAULT_CLIENT_CERT";
        const KEY: &str = "VAULT_CLIENT_KEY";
        match (self.read_pem_path(CERTIFICATE), self.read_pem_path(KEY)) {
            (Some(_), None) => Err(reject_setting(
                CERTIFICATE,
                SettingError::RequiresVariable(KEY),
            )),
            (None, Some(_)) => Err(reject_setting(
                KEY,
                SettingError::RequiresVariable(CERTIFICATE),
            )),
            (certificate, key) => Ok(certificate.zip(key)),
        }
    }

    fn read_server_name(&self) -> Result<Option<String>, CliClientError> {
        const NAME: &str = "VAULT_TLS_SERVER_NAME";
        let Some(value) = self.read_string(NAME) else {
            return Ok(None);
        };
        parse_server_name(&value)
            .map(Some)
            .map_err(|error| reject_setting(NAME, SettingError::InvalidServerName(error)))
    }

    fn read_address(&self, name: &'static str) -> Result<Option<ServerAddress>, CliClientError> {
        let Some(value) = self.read_string(name) else {
            return Ok(None);
        };
        match value.parse::<ServerAddress>() {
            Ok(address) if address.is_socket() => {
                Err(reject_setting(name, SettingError::SocketAddress))
            }
            Ok(address) => Ok(Some(address)),
            Err(error) => Err(reject_setting(name, SettingError::InvalidAddress(error))),
        }
    }

    fn read_bool(&self, name: &'static str) -> Result<bool, CliClientError> {
        let Some(value) = self.read_string(name) else {
            return Ok(false);
        };
        text::parse_bool(&value).ok_or_else(|| reject_setting(name, SettingError::InvalidBoolean))
    }

    fn read_pem_path(&self, name: &str) -> Option<PemSource> {
        self.read_string(name)
            .map(|path| PemSource::File(path.into()))
    }

    /// Returns the trimmed value of a variable. An empty variable counts as unset.
    fn read_string(&self, name: &str) -> Option<String> {
        let value = (self.read_variable)(name)?.trim().to_owned();
        if value.is_empty() { None } else { Some(value) }
    }
}

fn reject_setting(name: &'static str, reason: SettingError) -> CliClientError {
    CliClientError::InvalidSetting { name, reason }
}
