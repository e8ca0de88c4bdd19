//! One HTTP client per server and TLS configuration, rebuilt when its certificate files change.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use http::Method;
use keymount_common::text;
use keymount_common::text::decode_text_lossy;
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Client, Identity, RequestBuilder};
use tokio::sync::Semaphore;
use url::{Host, Origin, Url};

use crate::{PemSource, TlsConfig, VaultError};

/// Classes choose TLS server names, so the number of clients is otherwise unbounded.
const MAX_CLIENTS: usize = 64;
/// The limit per server, so that a node that starts 250 pods at once does not overload Vault.
pub(crate) const MAX_CONCURRENT_REQUESTS: usize = 64;
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A newer client is not replaced, so that an outage does not cost one handshake per request.
pub(crate) const MIN_CLIENT_AGE: Duration = Duration::from_secs(1);

/// The HTTP clients, by TLS configuration and server.
#[derive(Default)]
pub(crate) struct ConnectionPool(Mutex<HashMap<(TlsConfig, Origin), PoolEntry>>);

struct PoolEntry {
    client: Arc<PooledClient>,
    material: TlsMaterial,
    files_checked_at: Instant,
    created_at: Instant,
    needs_reconnect: bool,
}

/// The HTTP client for one server, and its concurrency limit.
pub(crate) struct PooledClient {
    http_client: Client,
    server_name: Option<String>,
    request_permits: Arc<Semaphore>,
}

/// The PEM contents from which a client was built.
#[derive(PartialEq)]
struct TlsMaterial {
    ca: Option<Vec<u8>>,
    /// The client certificate, followed by its key.
    identity: Option<Vec<u8>>,
}

impl ConnectionPool {
    /// Returns the client for the origin of `url`, and builds one if none is reusable.
    pub(crate) fn get_client(
        &self,
        tls: &TlsConfig,
        url: &Url,
    ) -> Result<Arc<PooledClient>, VaultError> {
        let key = (tls.clone(), url.origin());
        let mut entries = self.0.lock();
        if let Some(entry) = entries.get_mut(&key)
            && entry.check_reusable(tls)?
        {
            return Ok(entry.client.clone());
        }

        let material = TlsMaterial::read_files(tls)?;
        // Requests in flight on the previous client still count toward the limit.
        let request_permits = match entries.get(&key) {
            Some(previous) => previous.client.request_permits.clone(),
            None => Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)),
        };
        let client = Arc::new(PooledClient {
            http_client: build_http_client(tls, &material, url)?,
            server_name: tls.server_name.clone(),
            request_permits,
        });
        if entries.len() >= MAX_CLIENTS {
            entries.clear();
        }
        let now = Instant::now();
        let entry = PoolEntry {
            client: client.clone(),
            material,
            files_checked_at: now,
            created_at: now,
            needs_reconnect: false,
        };
        entries.insert(key, entry);
        Ok(client)
    }

    /// Makes later requests open a new connection.
    ///
    /// A Service or load balancer routes no new connection to a server that is sealed or has lost
    /// quorum, but it keeps existing connections there for as long as they are in use.
    pub(crate) fn request_reconnect(&self, tls: &TlsConfig, url: &Url) {
        if let Some(entry) = self.0.lock().get_mut(&(tls.clone(), url.origin()))
            && entry.created_at.elapsed() >= MIN_CLIENT_AGE
        {
            entry.needs_reconnect = true;
        }
    }
}

impl PoolEntry {
    /// Returns whether the client is current. It rereads the TLS files at most once per
    /// [`FILE_CHECK_INTERVAL`].
    fn check_reusable(&mut self, tls: &TlsConfig) -> Result<bool, VaultError> {
        if self.needs_reconnect {
            return Ok(false);
        }
        if self.files_checked_at.elapsed() < FILE_CHECK_INTERVAL {
            return Ok(true);
        }
        self.files_checked_at = Instant::now();
        Ok(self.material == TlsMaterial::read_files(tls)?)
    }
}

impl TlsMaterial {
    fn read_files(tls: &TlsConfig) -> Result<Self, VaultError> {
        let ca = match &tls.ca {
            Some(source) if !tls.skip_verify => Some(read_pem(source)?),
            _ => None,
        };
        let identity = match &tls.client_identity {
            Some((certificate, key)) => Some([read_pem(certificate)?, read_pem(key)?].concat()),
            None => None,
        };
        Ok(Self { ca, identity })
    }
}

/// Returns the contents of `source`, with no byte order mark and with a trailing newline.
fn read_pem(source: &PemSource) -> Result<Vec<u8>, VaultError> {
    match source {
        PemSource::Inline(pem) => {
            let pem = decode_text_lossy(pem.expose_secret().as_bytes());
            Ok([&pem, "\n"].concat().into_bytes())
        }
        PemSource::File(path) => read_pem_files(path).map_err(|error| {
            VaultError::InvalidTlsFiles(format!("cannot read {}: {error}", path.display()))
        }),
    }
}

/// Reads the file at `path`, or all files of the directory at `path` in name order.
fn read_pem_files(path: &Path) -> io::Result<Vec<u8>> {
    let mut files: Vec<_> = if path.is_dir() {
        fs::read_dir(path)?
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.is_file())
            .collect()
    } else {
        vec![path.to_owned()]
    };
    files.sort();
    let mut pem = Vec::new();
    for file in files {
        let bytes = fs::read(file)?;
        pem.extend_from_slice(decode_text_lossy(&bytes).as_bytes());
        pem.push(b'\n');
    }
    Ok(pem)
}

fn build_http_client(
    tls: &TlsConfig,
    material: &TlsMaterial,
    url: &Url,
) -> Result<Client, VaultError> {
    let invalid_pem =
        |subject: &str| VaultError::InvalidTlsFiles(format!("{subject} is not valid PEM"));
    let mut builder = Client::builder()
        .user_agent(concat!("keymount/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(3))
        .http2_keep_alive_interval(Duration::from_secs(3))
        .http2_keep_alive_timeout(Duration::from_secs(5))
        .pool_idle_timeout(Duration::from_secs(240))
        .pool_max_idle_per_host(8)
        .tls_danger_accept_invalid_certs(tls.skip_verify);
    if let Some(ca) = &material.ca {
        let roots = Certificate::from_pem_bundle(ca).unwrap_or_default();
        if roots.is_empty() {
            return Err(invalid_pem("the CA"));
        }
        builder = builder.tls_certs_only(roots);
    }
    if let Some(pem) = &material.identity {
        let identity =
            Identity::from_pem(pem).map_err(|_| invalid_pem("the client certificate or key"))?;
        builder = builder.identity(identity);
    }
    if let Some(proxy) = &tls.proxy {
        builder = builder.proxy(reqwest::Proxy::all(proxy.url().clone())?);
    }
    if tls.server_name.is_some()
        && let Some(host) = url.host()
    {
        // A proxy would connect to the TLS server name instead of the allowed host.
        builder = builder
            .no_proxy()
            .dns_resolver(FixedHostResolver(host.to_owned()));
    }
    builder
        .build()
        .map_err(|error| VaultError::InvalidTlsFiles(text::format_root_cause(&error)))
}

impl PooledClient {
    /// Starts a request to `url`, whose certificate is verified against the TLS server name if one
    /// is set.
    pub(crate) fn start_request(&self, method: Method, url: &Url) -> RequestBuilder {
        let mut url = url.clone();
        // reqwest verifies the URL's host. `FixedHostResolver` resolves that name to the real host.
        if let Some(name) = &self.server_name {
            let _ = url.set_host(Some(name));
        }
        self.http_client.request(method, url)
    }

    pub(crate) fn request_permits(&self) -> &Semaphore {
        &self.request_permits
    }
}

/// Resolves every name to the addresses of one host.
struct FixedHostResolver(Host);

impl Resolve for FixedHostResolver {
    fn resolve(&self, _: Name) -> Resolving {
        let lookup = tokio::net::lookup_host(format!("{}:0", self.0));
        Box::pin(async { Ok(Box::new(lookup.await?) as Addrs) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn replacement_client_shares_concurrency_limit_with_previous_client() {
        keymount_common::install_crypto_provider();
        let pool = ConnectionPool::default();
        let tls = TlsConfig::default();
        let url = "http://vault.test".parse().unwrap();
        let previous = pool.get_client(&tls, &url).unwrap();
        let _permit = previous.request_permits.acquire().await.unwrap();
        for entry in pool.0.lock().values_mut() {
            entry.created_at -= MIN_CLIENT_AGE;
        }

        pool.request_reconnect(&tls, &url);

        let replacement = pool.get_client(&tls, &url).unwrap();
        assert!(!Arc::ptr_eq(&previous, &replacement));
        assert_eq!(
            replacement.request_permits.available_permits(),
            MAX_CONCURRENT_REQUESTS - 1
        );
    }
}
