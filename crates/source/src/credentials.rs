//! Argo CD's repository Secrets and trust ConfigMaps, and the choice among them for a URL.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keymount_common::text;
use kube::ResourceExt;

use crate::error::{Error, RemoteError, SpecError, UnsupportedFeature};
use crate::repository_url::RepositoryUrl;

/// The label that marks a Secret as a repository, a credential template or a cluster.
pub const SECRET_TYPE_LABEL: &str = "argocd.argoproj.io/secret-type";

const UNSUPPORTED_KEYS: [&str; 4] = [
    "githubAppPrivateKey",
    "gcpServiceAccountKey",
    "useAzureWorkloadIdentity",
    "azureServicePrincipalClientSecret",
];

/// The credentials and trust settings that one Application may use. The default has none.
#[derive(Default)]
pub struct RepositoryCredentials {
    /// Sorted by name.
    secrets: Vec<RepositorySecret>,
    known_hosts: String,
    ca_bundles: BTreeMap<String, String>,
    uses_user_config: bool,
}

/// A repository with every setting that affects what it serves, which makes it the cache key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct RemoteRepository {
    pub(crate) location: RepositoryUrl,
    pub(crate) settings: ConnectionSettings,
    /// The URL prefix to which the credentials in `settings` may be sent.
    pub(crate) credential_scope: RepositoryUrl,
    pub(crate) known_hosts: String,
    /// CA certificates in PEM format, by host name.
    pub(crate) ca_bundles: BTreeMap<String, String>,
    /// Whether git and ssh run with the user's own configuration.
    pub(crate) uses_user_config: bool,
}

impl RemoteRepository {
    /// Returns an error that names this repository.
    pub(crate) fn build_error(&self, reason: RemoteError) -> Error {
        self.location.build_error(reason)
    }
}

impl RepositoryCredentials {
    /// Reads repository Secrets, and the ConfigMaps with SSH host keys and CA certificates. Other
    /// Secrets and ConfigMaps are ignored.
    pub fn new<'a>(
        secrets: impl IntoIterator<Item = &'a Secret>,
        trust_config_maps: impl IntoIterator<Item = &'a ConfigMap>,
    ) -> Self {
        let mut secrets: Vec<_> = secrets
            .into_iter()
            .filter_map(RepositorySecret::parse)
            .collect();
        secrets.sort_by(|left, right| left.name.cmp(&right.name));
        let mut credentials = Self {
            secrets,
            ..Self::default()
        };
        for config_map in trust_config_maps {
            credentials.add_trust_settings(config_map);
        }
        credentials
    }

    /// Returns the credentials of the command line: git and ssh use the user's own configuration,
    /// credential helpers and agent.
    pub fn for_local_user() -> Self {
        Self {
            uses_user_config: true,
            ..Self::default()
        }
    }

    fn add_trust_settings(&mut self, config_map: &ConfigMap) {
        for (key, value) in config_map.data.iter().flatten() {
            let destination = match config_map.metadata.name.as_deref() {
                Some("argocd-ssh-known-hosts-cm") if key == "ssh_known_hosts" => {
                    &mut self.known_hosts
                }
                Some("argocd-tls-certs-cm") => {
                    self.ca_bundles.entry(key.to_lowercase()).or_default()
                }
                _ => continue,
            };
            destination.push_str(&normalize_line_endings(value));
        }
    }

    /// Returns the URL of the repository whose Secret has `alias` in its `name` key.
    pub(crate) fn find_url_by_alias(&self, alias: &str) -> Option<&str> {
        let secret = self.secrets.iter().find(|secret| secret.alias == alias)?;
        Some(&secret.location.original)
    }

    /// Returns `location` with the trust settings, but with no Secret.
    pub(crate) fn build_anonymous_remote(&self, location: RepositoryUrl) -> RemoteRepository {
        let is_ssh = location.url.scheme() == "ssh";
        RemoteRepository {
            settings: ConnectionSettings::default(),
            credential_scope: location.clone(),
            location,
            known_hosts: if is_ssh {
                self.known_hosts.clone()
            } else {
                String::new()
            },
            ca_bundles: if is_ssh {
                BTreeMap::new()
            } else {
                self.ca_bundles.clone()
            },
            uses_user_config: self.uses_user_config,
        }
    }

    /// Returns `location` with the settings of the Secret that matches it best.
    pub(crate) fn authenticate_remote(
        &self,
        location: RepositoryUrl,
    ) -> Result<RemoteRepository, Error> {
        let matching_secrets: Vec<_> = self
            .secrets
            .iter()
            .filter(|secret| secret.applies_to(&location))
            .collect();
        let mut remote = self.build_anonymous_remote(location);

        // `max_by_key` returns the last maximum, so reversing resolves a tie to the first name.
        let best_match = matching_secrets
            .iter()
            .rev()
            .max_by_key(|secret| secret.compute_precedence());
        if let Some(secret) = best_match {
            remote.settings = secret.settings.clone()?;
            remote.credential_scope = secret.location.clone();
        }

        // A Secret without credentials still configures the connection to its repository.
        for secret in matching_secrets {
            if let Ok(settings) = &secret.settings
                && !settings.has_credentials()
            {
                remote.settings.merge_transport_settings(settings);
            }
        }
        Ok(remote)
    }
}

/// A Secret of the type `repository` or `repo-creds`.
struct RepositorySecret {
    /// The `namespace/name` of the Secret.
    name: String,
    /// The name by which a chart dependency may refer to the repository.
    alias: String,
    location: RepositoryUrl,
    /// Whether the Secret also applies to the URLs below `location`.
    is_prefix: bool,
    /// An error is reported only if this Secret is selected.
    settings: Result<ConnectionSettings, Error>,
}

/// The criteria for choosing among matching Secrets, in order of importance. The greatest wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SecretPrecedence {
    may_have_credentials: bool,
    is_exact_match: bool,
    path_length: usize,
    is_valid: bool,
}

impl RepositorySecret {
    /// Returns `None` for a Secret of another type, or one without a valid URL.
    fn parse(secret: &Secret) -> Option<Self> {
        let is_template = match secret.labels().get(SECRET_TYPE_LABEL)?.as_str() {
            "repository" => false,
            "repo-creds" => true,
            _ => return None,
        };
        let name = format!(
            "{}/{}",
            secret.namespace().unwrap_or_default(),
            secret.name_any()
        );
        let fields = SecretFields { secret, name };

        let url = fields.get_text("url").ok()?;
        let is_chart_repository = matches!(fields.get_text("type"), Ok("helm" | "oci"))
            || fields.get_text("enableOCI") == Ok("true");
        let location = if is_chart_repository {
            RepositoryUrl::parse_chart_repository(url)
        } else if url.contains('@') && !url.contains(':') {
            // A prefix for a whole SSH server may omit the colon.
            RepositoryUrl::parse_git(&format!("{url}:"))
        } else {
            RepositoryUrl::parse_git(url)
        };
        let location = location.ok()?;
        Some(Self {
            alias: fields.get_text("name").unwrap_or_default().to_owned(),
            // The Secret of a registry applies to the charts below it.
            is_prefix: is_template || location.is_oci(),
            location,
            settings: ConnectionSettings::from_fields(&fields),
            name: fields.name,
        })
    }

    fn applies_to(&self, location: &RepositoryUrl) -> bool {
        self.location.is_prefix_of(&location.url)
            && (self.is_prefix || location.is_prefix_of(&self.location.url))
    }

    fn compute_precedence(&self) -> SecretPrecedence {
        SecretPrecedence {
            may_have_credentials: self
                .settings
                .as_ref()
                .map_or(true, ConnectionSettings::has_credentials),
            is_exact_match: !self.is_prefix,
            path_length: self.location.url.path().trim_end_matches(".git").len(),
            is_valid: self.settings.is_ok(),
        }
    }
}

/// Typed access to the data of a repository Secret.
struct SecretFields<'a> {
    secret: &'a Secret,
    /// The `namespace/name` of the Secret, for error messages.
    name: String,
}

impl<'a> SecretFields<'a> {
    /// Returns the trimmed value of `key`, which is empty if the key is absent.
    fn get_text(&self, key: &'static str) -> Result<&'a str, Error> {
        let Some(bytes) = self.secret.data.as_ref().and_then(|data| data.get(key)) else {
            return Ok("");
        };
        match str::from_utf8(&bytes.0) {
            Ok(value) if !value.contains('\0') => Ok(value.trim()),
            _ => Err(SpecError::SecretValueNotText {
                secret: self.name.clone(),
                key,
            }
            .into()),
        }
    }

    fn is_enabled(&self, key: &'static str) -> Result<bool, Error> {
        Ok(text::parse_bool(self.get_text(key)?) == Some(true))
    }

    fn build_authorization_header(&self) -> Result<String, Error> {
        let username = self.get_text("username")?;
        let password = self.get_text("password")?;
        let token = self.get_text("bearerToken")?;
        if password.is_empty() && !token.is_empty() {
            if token.contains(char::is_control) {
                return Err(SpecError::MultilineBearerToken(self.name.clone()).into());
            }
            return Ok(format!("Bearer {token}"));
        }
        if username.is_empty() && password.is_empty() {
            return Ok(String::new());
        }
        let username = if username.is_empty() {
            "x-access-token"
        } else {
            username
        };
        Ok(format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("{username}:{password}"))
        ))
    }
}

/// The credentials and transport settings of one Secret. An unset string is empty.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct ConnectionSettings {
    /// The value of the `Authorization` header.
    pub(crate) authorization: String,
    pub(crate) ssh_key: String,
    pub(crate) client_cert: String,
    pub(crate) client_key: String,
    pub(crate) proxy: String,
    pub(crate) no_proxy: String,
    pub(crate) skip_tls_verification: bool,
    /// Whether a registry is reached without TLS.
    pub(crate) use_plain_http: bool,
}

impl ConnectionSettings {
    fn from_fields(fields: &SecretFields) -> Result<Self, Error> {
        for key in UNSUPPORTED_KEYS {
            if !matches!(fields.get_text(key), Ok("" | "false")) {
                return Err(UnsupportedFeature::SecretField {
                    secret: fields.name.clone(),
                    key,
                }
                .into());
            }
        }
        Ok(Self {
            authorization: fields.build_authorization_header()?,
            ssh_key: normalize_line_endings(fields.get_text("sshPrivateKey")?),
            client_cert: normalize_line_endings(fields.get_text("tlsClientCertData")?),
            client_key: normalize_line_endings(fields.get_text("tlsClientCertKey")?),
            proxy: fields.get_text("proxy")?.into(),
            no_proxy: fields.get_text("noProxy")?.into(),
            skip_tls_verification: fields.is_enabled("insecure")?,
            use_plain_http: fields.is_enabled("insecureOCIForceHttp")?,
        })
    }

    pub(crate) fn has_credentials(&self) -> bool {
        !self.authorization.is_empty() || !self.ssh_key.is_empty() || !self.client_cert.is_empty()
    }

    /// Returns the value of the `Authorization` header, if there is one.
    pub(crate) fn get_authorization(&self) -> Option<&str> {
        Some(self.authorization.as_str()).filter(|value| !value.is_empty())
    }

    fn merge_transport_settings(&mut self, other: &Self) {
        self.skip_tls_verification |= other.skip_tls_verification;
        self.use_plain_http |= other.use_plain_http;
        if self.proxy.is_empty() {
            self.proxy.clone_from(&other.proxy);
            self.no_proxy.clone_from(&other.no_proxy);
        }
    }
}

/// Ends every line with a single line feed, without which OpenSSH cannot read a key.
fn normalize_line_endings(text: &str) -> String {
    text.lines().flat_map(|line| [line, "\n"]).collect()
}
