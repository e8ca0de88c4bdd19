//! Server addresses, and the patterns with which the admin allows them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use url::{Host, Url};

const EXPECTED_ADDRESS: &str = "not an address like https://vault.example.com:8200";

/// The normalized base URL of a Vault server or a proxy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServerAddress(Url);

/// Why a string is not a [`ServerAddress`]. It never quotes the input, which may contain a
/// password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidAddress {
    /// The input is not a URL.
    #[error("{EXPECTED_ADDRESS} ({0})")]
    Syntax(url::ParseError),
    /// The scheme is not `https`, `http` or `unix`.
    #[error("{EXPECTED_ADDRESS} (it must begin with https:// or http://)")]
    UnsupportedScheme,
    /// The URL has a user, password, query or fragment.
    #[error("{EXPECTED_ADDRESS} (it must contain no user, password, query or fragment)")]
    UnexpectedComponent,
}

impl FromStr for ServerAddress {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let url = Url::parse(text.trim().trim_end_matches('/')).map_err(InvalidAddress::Syntax)?;
        // keymount never connects to a socket, but a socket may be an alias of `vault.address`.
        if !matches!(url.scheme(), "http" | "https" | "unix") {
            return Err(InvalidAddress::UnsupportedScheme);
        }
        let has_credentials = !url.username().is_empty() || url.password().is_some();
        if has_credentials || url.query().is_some() || url.fragment().is_some() {
            return Err(InvalidAddress::UnexpectedComponent);
        }
        Ok(Self(url))
    }
}

impl ServerAddress {
    /// Returns the base URL.
    pub fn url(&self) -> &Url {
        &self.0
    }

    /// Returns the address that represents `vault.address` where the admin's settings are unknown.
    pub fn placeholder() -> Option<Self> {
        "https://vault.invalid".parse().ok()
    }

    /// Returns whether this is [`Self::placeholder`].
    pub fn is_placeholder(&self) -> bool {
        Self::placeholder().as_ref() == Some(self)
    }

    /// Returns whether the host is a Service name, which only the cluster's DNS resolves.
    pub fn is_in_cluster(&self) -> bool {
        self.0
            .domain()
            .is_some_and(|host| host.ends_with(".svc") || host.contains(".svc."))
    }

    /// Returns whether the address is a Unix socket.
    pub fn is_socket(&self) -> bool {
        self.0.scheme() == "unix"
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

/// The servers and proxies that a client may contact.
pub trait AddressAllowlist: Send + Sync {
    /// Returns whether a request, or a redirect, may go to `url`.
    fn allows_url(&self, url: &Url) -> bool;

    /// Returns whether a request may go through `proxy`.
    fn allows_proxy(&self, proxy: &ServerAddress) -> bool;
}

/// `[scheme://]host[:port]`, where `*` matches any text within one label of the host, or any port.
#[derive(Clone, Debug)]
pub struct AddressPattern {
    scheme: String,
    labels: Vec<String>,
    /// `None` matches any port.
    port: Option<u16>,
}

/// A string that is not an [`AddressPattern`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{pattern:?} is not a pattern like https://*.vault-internal:8200")]
pub struct InvalidAddressPattern {
    pattern: String,
}

impl FromStr for AddressPattern {
    type Err = InvalidAddressPattern;

    fn from_str(text: &str) -> Result<Self, InvalidAddressPattern> {
        let invalid = || InvalidAddressPattern {
            pattern: text.to_owned(),
        };
        let normalized = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let (scheme, authority) = normalized
            .split_once("://")
            .unwrap_or(("https", &normalized));
        let default_port = match scheme {
            "https" => 443,
            "http" => 80,
            _ => return Err(invalid()),
        };
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, "*")) => (host, None),
            // In `[fd00::1]`, the last colon belongs to the IPv6 address.
            Some((host, port)) if !port.ends_with(']') => {
                (host, Some(port.parse().map_err(|_| invalid())?))
            }
            _ => (authority, Some(default_port)),
        };
        let labels: Vec<_> = host.split('.').map(str::to_owned).collect();
        if !labels.iter().all(|label| is_valid_label_pattern(label)) {
            return Err(invalid());
        }
        Ok(Self {
            scheme: scheme.to_owned(),
            labels,
            port,
        })
    }
}

impl AddressPattern {
    /// Returns whether the scheme, host and port of `url` match.
    pub fn matches(&self, url: &Url) -> bool {
        if url.scheme() != self.scheme {
            return false;
        }
        if self.port.is_some() && self.port != url.port_or_known_default() {
            return false;
        }
        // `10.0.*.*` describes IP addresses, and must not match `10.0.example.com`.
        if self.is_numeric() && !matches!(url.host(), Some(Host::Ipv4(_))) {
            return false;
        }
        let host_labels: Vec<_> = url.host_str().unwrap_or_default().split('.').collect();
        host_labels.len() == self.labels.len()
            && self
                .labels
                .iter()
                .zip(host_labels)
                .all(|(pattern, label)| matches_label(pattern, label))
    }

    fn is_numeric(&self) -> bool {
        let mut bytes = self.labels.iter().flat_map(|label| label.bytes());
        bytes.all(|byte| byte == b'*' || byte.is_ascii_digit())
    }
}

fn is_valid_label_pattern(label: &str) -> bool {
    !label.is_empty() && !label.contains(['/', '@']) && label.matches('*').count() <= 1
}

fn matches_label(pattern: &str, label: &str) -> bool {
    match pattern.split_once('*') {
        Some((prefix, suffix)) => label
            .strip_prefix(prefix)
            .is_some_and(|rest| rest.ends_with(suffix)),
        None => pattern == label,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_matches_scheme_labels_and_port() {
        for (pattern, url, expected) in [
            (
                "https://*.vault-internal:8200",
                "https://vault-1.vault-internal:8200/v1/x",
                true,
            ),
            (
                "https://*.vault-internal:8200",
                "http://vault-1.vault-internal:8200",
                false,
            ),
            (
                "https://*.vault-internal:8200",
                "https://vault-1.vault-internal:8201",
                false,
            ),
            (
                "https://*.vault-internal:8200",
                "https://a.b.vault-internal:8200",
                false,
            ),
            (
                "https://*.vault-internal:8200",
                "https://a.vault-internal.example.com:8200",
                false,
            ),
            ("vault-*.example.com", "https://VAULT-eu.example.com", true),
            (
                "vault-*.example.com",
                "https://vault-eu.example.com@other.example.com",
                false,
            ),
            ("https://10.244.*.*:*", "https://10.244.3.4:9", true),
            (
                "https://10.244.*.*:*",
                "https://10.244.example.com:9",
                false,
            ),
            ("https://[fd00::1]:8200", "https://[fd00::1]:8200", true),
        ] {
            let matches = pattern
                .parse::<AddressPattern>()
                .unwrap()
                .matches(&url.parse().unwrap());
            assert_eq!(matches, expected, "{pattern} against {url}");
        }
    }

    #[test]
    fn parse_normalizes_equivalent_addresses() {
        assert_eq!(
            " https://Vault.example.com:443/ ".parse::<ServerAddress>(),
            "https://vault.example.com".parse()
        );
    }
}
