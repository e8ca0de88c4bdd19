//! The admin's Vault settings: the default connection, and the overrides that a manifest may use.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use clap::{Args, FromArgMatches};
use keymount_vault::{
    AddressAllowlist, AddressPattern, InvalidAddress, InvalidServerName, PemSource, ServerAddress,
    parse_server_name,
};
use url::Url;

pub(crate) const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const MAX_POLL_INTERVAL: Duration = Duration::from_hours(365 * 24);

// The `--vault-*` flags of the node and the controller.
#[expect(
    missing_docs,
    reason = "clap would print it in place of the subcommand's description"
)]
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Vault")]
pub struct VaultConfig {
    /// The default Vault address, for classes that specify none
    #[arg(long = "vault-address", value_name = "URL")]
    pub address: Option<ServerAddress>,
    /// An alias of --vault-address that classes use. The alias itself is never contacted
    #[arg(long = "vault-address-alias", value_name = "URL")]
    pub address_aliases: Vec<ServerAddress>,
    /// Another address that classes may use and Vault may redirect to. `*` matches within a label
    #[arg(long = "vault-allowed-address", value_name = "PATTERN")]
    pub allowed_addresses: Vec<AddressPattern>,
    /// A proxy that injected pods may use to reach Vault
    #[arg(long = "vault-allowed-proxy", value_name = "PATTERN")]
    pub allowed_proxies: Vec<AddressPattern>,
    /// The default Vault namespace
    #[arg(long = "vault-namespace", value_name = "NAME")]
    pub namespace: Option<String>,
    /// The default auth mount
    #[arg(
        long = "vault-auth-mount",
        value_name = "PATH",
        default_value = "kubernetes"
    )]
    pub auth_mount: String,
    /// The CA of Vault's certificate, reloaded when it changes [default: the system's roots]
    #[arg(long = "vault-ca-cert", value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// A CA path in classes that is an alias of --vault-ca-cert
    #[arg(long = "vault-ca-cert-alias", value_name = "PATH")]
    pub ca_cert_aliases: Vec<PathBuf>,
    /// The default client certificate
    #[arg(
        long = "vault-client-cert",
        value_name = "FILE",
        requires = "client_key"
    )]
    pub client_cert: Option<PathBuf>,
    /// The private key of the default client certificate
    #[arg(
        long = "vault-client-key",
        value_name = "FILE",
        requires = "client_cert"
    )]
    pub client_key: Option<PathBuf>,
    /// The name that the certificate of --vault-address is verified against
    #[arg(long = "vault-tls-server-name", value_name = "NAME", value_parser = parse_server_name)]
    pub server_name: Option<String>,
    /// A directory whose files classes may use in their TLS parameters
    #[arg(long = "vault-tls-dir", value_name = "DIR")]
    pub tls_dirs: Vec<PathBuf>,
    /// Allow classes to skip verification of Vault's certificate
    #[arg(long = "vault-allow-skip-verify")]
    pub allow_skip_verify: bool,
    /// The interval between reads of static secrets, for classes that specify none
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_interval)]
    pub refresh_interval: Duration,
    /// Whether manifests may use any address, proxy and TLS file. It is set only to analyze
    /// manifests without the admin's settings, and never to contact a server.
    #[arg(skip)]
    pub is_unrestricted: bool,
}

/// A connection setting that is invalid, or that the admin does not allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    InvalidAddress(#[from] InvalidAddress),
    #[error(transparent)]
    InvalidServerName(#[from] InvalidServerName),
    #[error("{value:?} must be a duration from 1s to 365d, such as 30s, 5m or 1h")]
    InvalidInterval { value: String },
    #[error("no address is set; set the chart value vault.address")]
    MissingAddress,
    #[error(
        "{address} is a socket, and keymount runs no agent. Remove the parameter, or have it mean \
         vault.address with the chart value vault.addressAliases={{{address}}}"
    )]
    SocketAddress { address: String },
    #[error(
        "{address} is not an address that the admin allows. If it is another name of \
         {default_address}, add the chart value vault.addressAliases={{{address}}}; if it is \
         another Vault, add vault.allowedAddresses={{{origin}}}"
    )]
    AddressNotAllowed {
        address: String,
        origin: String,
        default_address: String,
    },
    #[error(
        "the admin does not allow this proxy. Add the chart value vault.allowedProxies={{{proxy}}}"
    )]
    ProxyNotAllowed { proxy: String },
    #[error(transparent)]
    TlsFileNotAllowed(#[from] TlsFileNotAllowed),
    #[error("{0}; or, if vault.caCert holds this CA, add vault.caCertAliases={{{path}}}", path = .0.path.display())]
    CaNotAllowed(TlsFileNotAllowed),
    #[error(
        "skipping verification of Vault's certificate requires the admin's permission. Remove it \
         and put Vault's CA in the chart value vault.caCert, or set vault.allowSkipVerify=true"
    )]
    SkipVerifyNotAllowed,
}

/// A TLS file outside the directories of `--vault-tls-dir`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} is not a file that the admin mounted for classes. Mount it with the chart values \
     vault.tlsMounts[0].mountPath={} and vault.tlsMounts[0].secretName=<its Secret>",
    .path.display(),
    self.suggest_mount_path().display()
)]
pub struct TlsFileNotAllowed {
    path: PathBuf,
}

impl TlsFileNotAllowed {
    /// Assumes that a path without an extension is a directory.
    fn suggest_mount_path(&self) -> &Path {
        match self.path.parent() {
            Some(parent) if self.path.extension().is_some() => parent,
            _ => &self.path,
        }
    }
}

impl Default for VaultConfig {
    fn default() -> Self {
        Self::from_arguments(&[]).expect("every flag is optional")
    }
}

impl VaultConfig {
    /// Parses a server's `arguments` in the `--flag=value` form that the chart uses. Flags that do
    /// not belong to this struct are skipped.
    pub fn from_arguments(arguments: &[String]) -> Result<Self, clap::Error> {
        let command = clap::Command::new("keymount")
            .no_binary_name(true)
            .args_override_self(true);
        let command = Self::augment_args(command);
        let is_known_flag = |argument: &&String| {
            let name = argument
                .split('=')
                .next()
                .and_then(|flag| flag.strip_prefix("--"));
            command
                .get_arguments()
                .any(|known| known.get_long() == name)
        };
        let known_flags: Vec<_> = arguments.iter().filter(is_known_flag).collect();
        Self::from_arg_matches(&command.try_get_matches_from(known_flags)?)
    }

    /// Returns these settings if they have an address, and otherwise unrestricted ones with a
    /// placeholder address.
    pub fn or_unrestricted(mut self) -> Self {
        self.is_unrestricted = self.address.is_none();
        if self.is_unrestricted {
            self.address = ServerAddress::placeholder();
        }
        self
    }

    /// Creates unrestricted settings from only the defaults that determine a login.
    pub fn new_unrestricted(
        address_aliases: Vec<ServerAddress>,
        namespace: Option<String>,
        auth_mount: &str,
    ) -> Self {
        Self {
            address: ServerAddress::placeholder(),
            address_aliases,
            allowed_addresses: Vec::new(),
            allowed_proxies: Vec::new(),
            namespace,
            auth_mount: auth_mount.trim_matches('/').into(),
            ca_cert: None,
            ca_cert_aliases: Vec::new(),
            client_cert: None,
            client_key: None,
            server_name: None,
            tls_dirs: Vec::new(),
            allow_skip_verify: false,
            refresh_interval: Duration::from_mins(2),
            is_unrestricted: true,
        }
    }

    fn matches_allowed_address(&self, url: &Url) -> bool {
        self.allowed_addresses
            .iter()
            .any(|pattern| pattern.matches(url))
    }

    /// Returns the address to use for a manifest that specifies `requested`.
    pub(crate) fn resolve_address(
        &self,
        requested: Option<&str>,
    ) -> Result<ServerAddress, ConfigError> {
        let address = match requested.map(str::parse::<ServerAddress>).transpose()? {
            Some(address) if !self.address_aliases.contains(&address) => address,
            _ => return self.address.clone().ok_or(ConfigError::MissingAddress),
        };
        // The path must match too: behind a gateway, another path may be another service.
        let is_default = self.address.as_ref() == Some(&address);
        if self.is_unrestricted || is_default || self.matches_allowed_address(address.url()) {
            return Ok(address);
        }
        if address.is_socket() {
            return Err(ConfigError::SocketAddress {
                address: address.to_string(),
            });
        }
        Err(ConfigError::AddressNotAllowed {
            address: address.to_string(),
            origin: address.url().origin().ascii_serialization(),
            default_address: self
                .address
                .as_ref()
                .map_or("vault.address".into(), ServerAddress::to_string),
        })
    }

    pub(crate) fn resolve_proxy(&self, requested: &str) -> Result<ServerAddress, ConfigError> {
        let proxy: ServerAddress = requested.parse()?;
        if !self.is_unrestricted && !self.allows_proxy(&proxy) {
            return Err(ConfigError::ProxyNotAllowed {
                proxy: proxy.to_string(),
            });
        }
        Ok(proxy)
    }

    /// Returns the CA to use for a manifest that specifies `requested`. `None` is the system's roots.
    pub(crate) fn resolve_ca(
        &self,
        requested: Option<&str>,
    ) -> Result<Option<PemSource>, ConfigError> {
        match requested.map(Path::new) {
            Some(path) if !self.ca_cert_aliases.iter().any(|alias| alias == path) => self
                .authorize_tls_file(path)
                .map(Some)
                .map_err(ConfigError::CaNotAllowed),
            _ => Ok(self.ca_cert.clone().map(PemSource::File)),
        }
    }

    pub(crate) fn resolve_tls_file(&self, requested: &str) -> Result<PemSource, ConfigError> {
        Ok(self.authorize_tls_file(Path::new(requested))?)
    }

    fn authorize_tls_file(&self, path: &Path) -> Result<PemSource, TlsFileNotAllowed> {
        let has_parent_component = path
            .components()
            .any(|component| component == Component::ParentDir);
        let is_allowed = self.is_unrestricted
            || self
                .tls_dirs
                .iter()
                .any(|directory| path.starts_with(directory));
        if has_parent_component || !is_allowed {
            return Err(TlsFileNotAllowed {
                path: path.to_owned(),
            });
        }
        Ok(PemSource::File(path.to_owned()))
    }

    pub(crate) fn authorize_skip_verify(&self) -> Result<(), ConfigError> {
        if self.allow_skip_verify || self.is_unrestricted {
            Ok(())
        } else {
            Err(ConfigError::SkipVerifyNotAllowed)
        }
    }
}

impl AddressAllowlist for VaultConfig {
    fn allows_url(&self, url: &Url) -> bool {
        let has_default_origin = self
            .address
            .as_ref()
            .is_some_and(|address| address.url().origin() == url.origin());
        has_default_origin || self.matches_allowed_address(url)
    }

    fn allows_proxy(&self, proxy: &ServerAddress) -> bool {
        self.allowed_proxies
            .iter()
            .any(|pattern| pattern.matches(proxy.url()))
    }
}

pub(crate) fn parse_interval(value: &str) -> Result<Duration, ConfigError> {
    match humantime::parse_duration(value) {
        Ok(interval) if (MIN_POLL_INTERVAL..=MAX_POLL_INTERVAL).contains(&interval) => Ok(interval),
        _ => Err(ConfigError::InvalidInterval {
            value: value.to_owned(),
        }),
    }
}
