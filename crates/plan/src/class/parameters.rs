//! The `parameters` of a SecretProviderClass, and the login that they specify.

use std::collections::BTreeMap;
use std::time::Duration;

use keymount_api::ClassSpec;
use keymount_common::text;
use keymount_vault::{
    PemSource, ServerAddress, TlsConfig, VaultEndpoint, normalize_path, parse_server_name,
};

use crate::error::{ClassError, Error, ErrorReason, FieldContext};
use crate::model::LoginConfig;
use crate::vault_config::{ConfigError, VaultConfig, parse_interval};
use crate::warnings::warn_unknown_name;

/// A volume attribute: the role to use if the class specifies none.
pub const DEFAULT_ROLE_ATTRIBUTE: &str = "keymount.dev/role";

const PARAMETER_NAMES: [&str; 14] = [
    "roleName",
    "objects",
    "audience",
    "refreshInterval",
    "vaultAddress",
    "vaultNamespace",
    "vaultAuthMountPath",
    "vaultKubernetesMountPath",
    "vaultCACertPath",
    "vaultCADirectory",
    "vaultTLSServerName",
    "vaultTLSClientCertPath",
    "vaultTLSClientKeyPath",
    "vaultSkipTLSVerify",
];

struct ParameterValue<'a> {
    /// The parameter, attribute or annotation that set the value, for error messages.
    source_key: &'a str,
    value: &'a str,
}

/// Parameter values by their canonical names in [`PARAMETER_NAMES`].
#[derive(Default)]
pub(crate) struct ClassParameters<'a> {
    values: BTreeMap<&'static str, ParameterValue<'a>>,
    is_openbao: bool,
}

impl<'a> ClassParameters<'a> {
    pub(super) fn from_spec(spec: &'a ClassSpec, warnings: &mut Vec<String>) -> Self {
        let mut parameters = Self {
            values: BTreeMap::new(),
            is_openbao: spec.provider.trim() == "openbao",
        };
        // The keys are sorted, which is also their order of precedence: bao…, openbao…, vault….
        for (key, value) in &spec.parameters {
            if let Some(name) = parameters.resolve_name("parameter", key, warnings)
                && !value.trim().is_empty()
            {
                parameters.insert_if_absent(name, key.trim(), value);
            }
        }
        parameters
    }

    pub(crate) fn insert_if_absent(
        &mut self,
        name: &'static str,
        source_key: &'a str,
        value: &'a str,
    ) {
        self.values
            .entry(name)
            .or_insert(ParameterValue { source_key, value });
    }

    /// Returns the canonical name for `key`, or warns that this `kind` of key is unknown.
    fn resolve_name(
        &self,
        kind: &str,
        key: &str,
        warnings: &mut Vec<String>,
    ) -> Option<&'static str> {
        let key = key.trim();
        let canonical = match key.strip_prefix("bao").or(key.strip_prefix("openbao")) {
            Some(suffix) if self.is_openbao => format!("vault{suffix}"),
            _ => key.to_owned(),
        };
        let name = PARAMETER_NAMES.into_iter().find(|name| *name == canonical);
        if name.is_none() {
            warn_unknown_name(warnings, kind, key, &PARAMETER_NAMES);
        }
        name
    }

    /// Merges a volume's attributes. A pod may override what it reads, which Vault's policy
    /// restricts, but not the server or the role that it logs in with.
    pub(super) fn merge_attributes(
        &mut self,
        attributes: &'a BTreeMap<String, String>,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        for (key, value) in attributes {
            if key == DEFAULT_ROLE_ATTRIBUTE {
                self.insert_if_absent("roleName", key, value);
                continue;
            }
            let Some(name) = self.resolve_name("volume attribute", key, warnings) else {
                continue;
            };
            let current = self.get(name);
            let may_override = match name {
                "objects" | "refreshInterval" => true,
                "roleName" => current.is_none(),
                _ => false,
            };
            if may_override {
                self.values.insert(
                    name,
                    ParameterValue {
                        source_key: key,
                        value,
                    },
                );
            } else if current != Some(value.trim()) {
                return Err(Error::new(
                    format!("volume attribute {key}"),
                    ClassError::ForbiddenOverride,
                ));
            }
        }
        Ok(())
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a str> {
        let value = self.values.get(name)?.value;
        // `objects` is YAML, in which the indentation of the first line is significant.
        let value = if name == "objects" {
            value
        } else {
            value.trim()
        };
        (!value.is_empty()).then_some(value)
    }

    /// Passes the value of `name` to `parser`, and attributes a failure to the key that set it.
    fn parse_with<T, E: Into<ErrorReason>>(
        &self,
        name: &str,
        parser: impl FnOnce(Option<&str>) -> Result<T, E>,
    ) -> Result<T, Error> {
        let field = self
            .values
            .get(name)
            .map_or(name, |parameter| parameter.source_key);
        parser(self.get(name)).in_field(field)
    }

    pub(super) fn parse_refresh_interval(&self, config: &VaultConfig) -> Result<Duration, Error> {
        self.parse_with("refreshInterval", |value| {
            value.map_or(Ok(config.refresh_interval), parse_interval)
        })
    }

    pub(crate) fn parse_login(&self, config: &VaultConfig) -> Result<LoginConfig, Error> {
        let mount_parameter = match (
            self.get("vaultAuthMountPath"),
            self.get("vaultKubernetesMountPath"),
        ) {
            (Some(_), Some(_)) => {
                return Err(Error::new(
                    "vaultAuthMountPath",
                    ClassError::ConflictingAuthMounts,
                ));
            }
            (None, Some(_)) => "vaultKubernetesMountPath",
            (_, None) => "vaultAuthMountPath",
        };
        let audiences: &[&str] = match self.get("audience") {
            Some(audience) => &[audience],
            None if self.is_openbao => &["openbao", "vault", ""],
            None => &["vault", ""],
        };
        Ok(LoginConfig {
            role: self.parse_with("roleName", |role| {
                role.map(str::to_owned).ok_or(ClassError::MissingRole)
            })?,
            mount: self.parse_with(mount_parameter, |mount| {
                normalize_path(mount.unwrap_or(&config.auth_mount))
            })?,
            audiences: audiences.iter().map(ToString::to_string).collect(),
            endpoint: self.parse_endpoint(config)?,
        })
    }

    fn parse_endpoint(&self, config: &VaultConfig) -> Result<VaultEndpoint, Error> {
        let address = self.parse_with("vaultAddress", |address| config.resolve_address(address))?;
        let namespace = self.parse_with("vaultNamespace", |namespace| {
            match namespace.or(config.namespace.as_deref()) {
                Some(namespace) if !namespace.bytes().all(|byte| byte.is_ascii_graphic()) => {
                    Err(ClassError::InvalidNamespace)
                }
                namespace => Ok(namespace.map(str::to_owned)),
            }
        })?;
        let tls = match address.url().scheme() {
            "http" => TlsConfig::default(),
            _ => self.parse_tls_config(&address, config)?,
        };
        Ok(VaultEndpoint {
            address,
            namespace,
            tls,
            timeout: None,
            max_attempts: None,
        })
    }

    fn parse_tls_config(
        &self,
        address: &ServerAddress,
        config: &VaultConfig,
    ) -> Result<TlsConfig, Error> {
        let client_identity = self.parse_client_identity(config)?;

        let ca_parameter = match self.get("vaultCACertPath") {
            Some(_) => "vaultCACertPath",
            None => "vaultCADirectory",
        };
        let ca = self.parse_with(ca_parameter, |path| config.resolve_ca(path))?;

        let mut server_name = self.parse_with("vaultTLSServerName", |name| {
            name.map(parse_server_name)
                .transpose()
                .map_err(ConfigError::from)
        })?;
        // The admin's server name applies only to the admin's address.
        if server_name.is_none() && config.address.as_ref() == Some(address) {
            server_name.clone_from(&config.server_name);
        }

        let skip_verify =
            self.parse_with("vaultSkipTLSVerify", |value| -> Result<_, ErrorReason> {
                let skip_verify = value
                    .map_or(Some(false), text::parse_bool)
                    .ok_or(ClassError::InvalidBool)?;
                if skip_verify {
                    config.authorize_skip_verify()?;
                }
                Ok(skip_verify)
            })?;
        Ok(TlsConfig {
            ca,
            client_identity,
            server_name,
            skip_verify,
            proxy: None,
        })
    }

    /// Returns the client certificate and its key.
    fn parse_client_identity(
        &self,
        config: &VaultConfig,
    ) -> Result<Option<(PemSource, PemSource)>, Error> {
        let resolve_file = |name| {
            self.parse_with(name, |path| {
                path.map(|path| config.resolve_tls_file(path)).transpose()
            })
        };
        match (
            resolve_file("vaultTLSClientCertPath")?,
            resolve_file("vaultTLSClientKeyPath")?,
        ) {
            (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
            (None, None) => {
                let certificate = config.client_cert.clone().map(PemSource::File);
                let key = config.client_key.clone().map(PemSource::File);
                Ok(certificate.zip(key))
            }
            _ => Err(Error::new(
                "vaultTLSClientCertPath",
                ClassError::IncompleteClientIdentity,
            )),
        }
    }
}
