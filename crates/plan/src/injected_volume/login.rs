//! Converts a pod's annotations to a Vault login.

use std::collections::BTreeMap;
use std::time::Duration;

use keymount_common::text;
use keymount_vault::{PemSource, TlsConfig, VaultEndpoint};

use crate::agent::parse_duration;
use crate::annotations::AnnotationDialect::{BankVaults, Keymount, VaultAgent};
use crate::annotations::{Annotation, AnnotationDialect, PodAnnotations};
use crate::class::parameters::ClassParameters;
use crate::context::VolumeContext;
use crate::error::{AnnotationError, Error};
use crate::model::LoginConfig;

/// The data of a volume's `nodePublishSecretRef`. It is `None` at admission, which does not read it.
pub type PublishSecretData<'a> = Option<&'a BTreeMap<String, String>>;

/// Alternative annotations for one setting, in order of precedence.
type AnnotationNames = &'static [(AnnotationDialect, &'static str)];

/// The cluster's CA. The node reads its own copy, which is the same public certificate.
const CLUSTER_CA_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
/// `/var/run` is a symlink to `/run`.
const CLUSTER_CA_ALIAS: &str = "/run/secrets/kubernetes.io/serviceaccount/ca.crt";

const MIN_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RETRIES: i64 = 4;

/// The annotations that are equivalent to each parameter of a SecretProviderClass.
const PARAMETER_ANNOTATIONS: [(&str, AnnotationNames); 7] = [
    (
        "roleName",
        &[
            (Keymount, "role"),
            (VaultAgent, "role"),
            (VaultAgent, "auth-config-role"),
            (BankVaults, "vault-role"),
        ],
    ),
    ("audience", &[(Keymount, "audience")]),
    (
        "vaultAuthMountPath",
        &[
            (Keymount, "auth-mount"),
            (VaultAgent, "auth-path"),
            (BankVaults, "vault-path"),
        ],
    ),
    (
        "vaultNamespace",
        &[
            (Keymount, "vault-namespace"),
            (VaultAgent, "namespace"),
            (BankVaults, "vault-namespace"),
        ],
    ),
    (
        "vaultAddress",
        &[(VaultAgent, "service"), (BankVaults, "vault-addr")],
    ),
    ("vaultTLSServerName", &[(VaultAgent, "tls-server-name")]),
    (
        "vaultSkipTLSVerify",
        &[
            (VaultAgent, "tls-skip-verify"),
            (BankVaults, "vault-skip-verify"),
        ],
    ),
];

/// The Secret that contains a pod's own TLS files.
#[derive(Clone, Copy)]
pub(crate) struct TlsSecret<'a> {
    /// The annotation whose value is the Secret's name.
    pub(crate) annotation: Annotation<'a>,
    /// The directory in which the Vault Agent would find the Secret's keys. It is `None` for
    /// bank-vaults, which reads only the key `ca.crt`.
    mount_path: Option<&'static str>,
}

pub(crate) fn find_tls_secret<'a>(
    annotations: PodAnnotations<'a>,
    dialects: &[AnnotationDialect],
) -> Option<TlsSecret<'a>> {
    if dialects.contains(&BankVaults) {
        let annotation = annotations.get(BankVaults, "vault-tls-secret")?;
        return Some(TlsSecret {
            annotation,
            mount_path: None,
        });
    }
    if !dialects.contains(&VaultAgent) {
        return None;
    }
    let paths = ["ca-cert", "ca-key", "client-cert", "client-key"]
        .map(|name| annotations.get(VaultAgent, name));
    for (name, mount_path) in [
        ("tls-secret", "/vault/tls"),
        ("agent-extra-secret", "/vault/custom"),
    ] {
        let is_used = paths
            .iter()
            .flatten()
            .any(|path| path.value().starts_with(mount_path));
        if is_used && let Some(annotation) = annotations.get(VaultAgent, name) {
            return Some(TlsSecret {
                annotation,
                mount_path: Some(mount_path),
            });
        }
    }
    None
}

pub(super) fn parse_login(
    context: VolumeContext,
    dialects: &[AnnotationDialect],
    secret_data: PublishSecretData,
) -> Result<LoginConfig, Error> {
    let tls_secret = find_tls_secret(context.annotations, dialects);
    let parser = LoginParser {
        context,
        dialects,
        tls_secret,
        secret_data,
    };
    parser.validate_auth_method()?;
    let mut login = parser.parse_class_parameters()?;
    parser.apply_client_settings(&mut login.endpoint)?;
    parser.apply_tls_files(&mut login.endpoint.tls)?;
    Ok(login)
}

struct LoginParser<'a> {
    context: VolumeContext<'a>,
    dialects: &'a [AnnotationDialect],
    tls_secret: Option<TlsSecret<'a>>,
    secret_data: PublishSecretData<'a>,
}

impl<'a> LoginParser<'a> {
    /// Returns the first of `names` that is set and belongs to one of the volume's dialects.
    fn find_annotation(&self, names: AnnotationNames) -> Option<Annotation<'a>> {
        names
            .iter()
            .filter(|(dialect, _)| self.dialects.contains(dialect))
            .find_map(|(dialect, name)| self.context.annotations.get(*dialect, name))
    }

    fn validate_auth_method(&self) -> Result<(), Error> {
        if let Some(method) =
            self.find_annotation(&[(VaultAgent, "auth-type"), (BankVaults, "vault-auth-method")])
            && !matches!(method.value(), "kubernetes" | "jwt")
        {
            return Err(Error::new(
                method.key,
                AnnotationError::UnsupportedAuthMethod,
            ));
        }
        if let Some(provider) = self.find_annotation(&[(BankVaults, "provider")])
            && provider.value() != "vault"
        {
            return Err(Error::new(
                provider.key,
                AnnotationError::UnsupportedProvider,
            ));
        }
        Ok(())
    }

    /// Parses the annotations that have an equivalent parameter in a SecretProviderClass.
    fn parse_class_parameters(&self) -> Result<LoginConfig, Error> {
        let default_role = self.context.pod.format_default_role();
        let mut parameters = ClassParameters::default();
        for (parameter, names) in PARAMETER_ANNOTATIONS {
            let Some(annotation) = self.find_annotation(names) else {
                continue;
            };
            let mut value = annotation.value();
            // The agent's `auth-path` includes the `auth/` prefix.
            if VaultAgent.strip_prefix(annotation.key) == Some("auth-path")
                && let Some(mount) = value.trim_start_matches('/').strip_prefix("auth/")
            {
                value = mount;
            }
            parameters.insert_if_absent(parameter, annotation.key, value);
        }
        if self.context.annotations.requests_injection(Keymount)? {
            parameters.insert_if_absent("roleName", "keymount.dev/role", &default_role);
        } else {
            // The agent has no default role. The empty value makes the error name its annotation.
            parameters.insert_if_absent("roleName", "vault.hashicorp.com/role", "");
        }
        parameters.parse_login(self.context.config)
    }

    fn apply_client_settings(&self, endpoint: &mut VaultEndpoint) -> Result<(), Error> {
        if let Some(proxy) = self.find_annotation(&[(VaultAgent, "proxy-address")]) {
            if endpoint.tls.server_name.is_some() {
                return Err(Error::new(proxy.key, AnnotationError::ProxyWithServerName));
            }
            endpoint.tls.proxy =
                Some(proxy.parse_with(|address| self.context.config.resolve_proxy(address))?);
        }
        if let Some(timeout) = self.find_annotation(&[
            (VaultAgent, "client-timeout"),
            (BankVaults, "vault-client-timeout"),
        ]) {
            endpoint.timeout = Some(
                timeout
                    .parse_with(parse_duration)?
                    .clamp(MIN_TIMEOUT, MAX_TIMEOUT),
            );
        }
        if let Some(retries) = self.find_annotation(&[(VaultAgent, "client-max-retries")]) {
            let retry_count: i64 = retries
                .parse_with(|count| count.parse().map_err(|_| AnnotationError::InvalidNumber))?;
            endpoint.max_attempts = Some(retry_count.clamp(0, MAX_RETRIES) as u32 + 1);
        }
        Ok(())
    }

    fn apply_tls_files(&self, tls: &mut TlsConfig) -> Result<(), Error> {
        if let Some(
            secret @ TlsSecret {
                mount_path: None, ..
            },
        ) = self.tls_secret
        {
            tls.ca = Some(self.read_secret_key(secret, "ca.crt")?);
        } else if let Some(path) =
            self.find_annotation(&[(VaultAgent, "ca-cert"), (VaultAgent, "ca-key")])
        {
            tls.ca = self.resolve_ca(path)?;
        }

        let certificate = self.find_annotation(&[(VaultAgent, "client-cert")]);
        let key = self.find_annotation(&[(VaultAgent, "client-key")]);
        match (certificate, key) {
            (Some(certificate), Some(key)) => {
                tls.client_identity = Some((
                    self.resolve_client_file(certificate)?,
                    self.resolve_client_file(key)?,
                ));
            }
            (Some(unpaired), None) | (None, Some(unpaired)) => {
                return Err(Error::new(
                    unpaired.key,
                    AnnotationError::IncompleteClientIdentity,
                ));
            }
            (None, None) => {}
        }
        Ok(())
    }

    fn resolve_ca(&self, path: Annotation) -> Result<Option<PemSource>, Error> {
        if let Some(pem) = self.read_mounted_secret(path.value())? {
            return Ok(Some(pem));
        }
        if matches!(path.value(), CLUSTER_CA_PATH | CLUSTER_CA_ALIAS) {
            return Ok(Some(PemSource::File(CLUSTER_CA_PATH.into())));
        }
        path.parse_with(|path| self.context.config.resolve_ca(Some(path)))
    }

    fn resolve_client_file(&self, path: Annotation) -> Result<PemSource, Error> {
        match self.read_mounted_secret(path.value())? {
            Some(pem) => Ok(pem),
            None => path.parse_with(|path| self.context.config.resolve_tls_file(path)),
        }
    }

    /// Reads `path` from the pod's TLS Secret. Returns `None` if `path` is outside its mount path.
    fn read_mounted_secret(&self, path: &str) -> Result<Option<PemSource>, Error> {
        if let Some(secret) = self.tls_secret
            && let Some(mount_path) = secret.mount_path
            && let Some(key) = path.strip_prefix(mount_path)
        {
            return self
                .read_secret_key(secret, key.trim_matches('/'))
                .map(Some);
        }
        Ok(None)
    }

    /// Reads `key` of the pod's TLS Secret. An empty `key` denotes the directory, and reads all keys.
    fn read_secret_key(&self, secret: TlsSecret, key: &str) -> Result<PemSource, Error> {
        let Some(data) = self.secret_data else {
            return Ok(PemSource::Inline("".into()));
        };
        let values: Vec<_> = data
            .iter()
            .filter(|(name, _)| key.is_empty() || *name == key)
            .map(|(_, pem)| pem.as_str())
            .collect();
        if values.is_empty() {
            let reason = AnnotationError::MissingTlsKey {
                key: key.to_owned(),
                available_keys: text::format_quoted_list(data.keys().map(String::as_str)),
            };
            return Err(Error::new(secret.annotation.key, reason));
        }
        Ok(PemSource::Inline(values.join("\n").as_str().into()))
    }
}
