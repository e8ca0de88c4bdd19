//! Reads an image's entrypoint from its registry, for a container that has no `command` to wrap.
//!
//! A pod can name any registry, so responses are limited in size and time, and are never quoted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Container, Pod};
use keymount_api::describe_error;
use keymount_plan::inject::ImageEntrypoint;
use keymount_source::oci::{self, RegistryClient};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use reqwest::Certificate;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OnceCell;
use tower::BoxError;
use url::Url;

use super::image_reference::{ImageReference, normalize_host};
use super::pull_secrets::{self, RegistryCredential};
use crate::config::{RegistryConfig, RegistryMirror};

/// Shorter than the webhook's timeout of ten seconds.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(7);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_CACHE_ENTRIES: usize = 4096;
const DEFAULT_ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};

/// The reason that an image's entrypoint is unknown.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum EntrypointError {
    #[error("its name is not valid")]
    InvalidImageName,
    #[error("its registry is not a host")]
    InvalidRegistry,
    #[error("{registry} did not respond in time")]
    TimedOut { registry: String },
    #[error("{}", describe_error(.0))]
    PullSecret(Arc<kube::Error>),
    /// Every mirror and the registry itself failed.
    #[error("{}", format_failures(.0))]
    AllHostsFailed(Vec<HostFailure>),
}

/// The first error from one registry or mirror.
#[derive(Clone, Debug)]
pub(super) struct HostFailure {
    host: String,
    error: ImageReadError,
}

fn format_failures(failures: &[HostFailure]) -> String {
    let messages: Vec<_> = failures
        .iter()
        .map(|HostFailure { host, error }| format!("{host}: {error}"))
        .collect();
    messages.join("; ")
}

#[derive(Clone, Debug, thiserror::Error)]
enum ImageReadError {
    #[error(transparent)]
    Registry(#[from] oci::Error),
    #[error("the image is not for Linux")]
    NoLinuxManifest,
    #[error("the image's manifest is malformed")]
    MalformedManifest,
    #[error("the image's config is malformed")]
    MalformedConfig,
}

/// Pods share a cached result only if they would send the same requests with the same credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
struct LookupKey {
    image: String,
    architecture: String,
    namespace: String,
    pull_secret_names: Vec<String>,
}

impl LookupKey {
    fn new(pod: &Pod, image: &str) -> Self {
        let spec = pod.spec.as_ref();
        let architecture =
            spec.and_then(|spec| spec.node_selector.as_ref()?.get("kubernetes.io/arch"));
        let pull_secrets = spec
            .and_then(|spec| spec.image_pull_secrets.as_deref())
            .unwrap_or_default();
        Self {
            image: image.to_owned(),
            architecture: architecture
                .map_or(DEFAULT_ARCHITECTURE, String::as_str)
                .to_owned(),
            namespace: pod.namespace().unwrap_or_default(),
            pull_secret_names: pull_secrets
                .iter()
                .map(|secret| secret.name.clone())
                .collect(),
        }
    }
}

/// A lookup that concurrent admission requests share.
struct CachedLookup {
    created_at: Instant,
    result: OnceCell<Result<Arc<ImageEntrypoint>, EntrypointError>>,
}

impl CachedLookup {
    fn is_reusable(&self, max_age: Duration) -> bool {
        self.created_at.elapsed() <= max_age && !matches!(self.result.get(), Some(Err(_)))
    }
}

/// Looks up the entrypoints of images, with a cache.
pub(super) struct EntrypointResolver {
    http_client: reqwest::Client,
    mirrors: Vec<RegistryMirror>,
    cache: Mutex<HashMap<LookupKey, Arc<CachedLookup>>>,
}

impl EntrypointResolver {
    pub(super) fn new(config: &RegistryConfig) -> Result<Self, BoxError> {
        let ca_bundle = match &config.registry_ca_cert {
            Some(path) => std::fs::read(path)?,
            None => Vec::new(),
        };
        // reqwest drops the Authorization header when a redirect changes the host.
        let http_client = reqwest::Client::builder()
            .tls_certs_merge(Certificate::from_pem_bundle(&ca_bundle)?)
            .connect_timeout(CONNECT_TIMEOUT)
            .build()?;
        Ok(Self {
            http_client,
            mirrors: config.mirrors.clone(),
            cache: Mutex::default(),
        })
    }

    /// Returns the entrypoint of `container`'s image, read with the pull secrets of `pod`.
    pub(super) async fn resolve_entrypoint(
        &self,
        client: &Client,
        pod: &Pod,
        container: &Container,
    ) -> Result<Arc<ImageEntrypoint>, EntrypointError> {
        let image_name = container.image.as_deref().unwrap_or_default();
        let image = ImageReference::parse(image_name).ok_or(EntrypointError::InvalidImageName)?;
        let max_age = match container.image_pull_policy.as_deref() {
            // The content of a digest never changes.
            _ if image_name.contains('@') => Duration::MAX,
            Some("Always") => Duration::from_secs(10),
            _ => Duration::from_secs(600),
        };
        let key = LookupKey::new(pod, image_name);
        let lookup = self.get_or_insert_lookup(&key, max_age);

        let result = lookup.result.get_or_init(|| async {
            let secrets = Api::namespaced(client.clone(), &key.namespace);
            let credentials = pull_secrets::fetch_credentials(&secrets, &key.pull_secret_names)
                .await
                .map_err(|error| EntrypointError::PullSecret(Arc::new(error)))?;
            self.fetch_from_any_host(&image, &key.architecture, &credentials)
                .await
                .map(Arc::new)
        });
        match tokio::time::timeout(LOOKUP_TIMEOUT, result).await {
            Ok(result) => result.clone(),
            Err(_) => Err(EntrypointError::TimedOut {
                registry: image.registry.to_owned(),
            }),
        }
    }

    fn get_or_insert_lookup(&self, key: &LookupKey, max_age: Duration) -> Arc<CachedLookup> {
        let mut cache = self.cache.lock();
        if cache.len() >= MAX_CACHE_ENTRIES {
            cache.clear();
        }
        if let Some(lookup) = cache.get(key)
            && lookup.is_reusable(max_age)
        {
            return lookup.clone();
        }
        let lookup = Arc::new(CachedLookup {
            created_at: Instant::now(),
            result: OnceCell::new(),
        });
        cache.insert(key.clone(), lookup.clone());
        lookup
    }

    /// Tries each mirror of the image's registry, and then the registry itself. On each host it
    /// tries every matching credential, and then anonymous access.
    async fn fetch_from_any_host(
        &self,
        image: &ImageReference<'_>,
        architecture: &str,
        credentials: &[RegistryCredential],
    ) -> Result<ImageEntrypoint, EntrypointError> {
        let registry_url = Url::parse(&format!(
            "https://{}",
            oci::resolve_api_host(image.registry)
        ))
        .map_err(|_| EntrypointError::InvalidRegistry)?;
        let mirrors = self
            .mirrors
            .iter()
            .filter(|mirror| normalize_host(&mirror.registry) == image.registry);

        let mut failures = Vec::new();
        for url in mirrors.map(|mirror| &mirror.url).chain([&registry_url]) {
            let host = normalize_host(url.as_str());
            let repository = format!("{}/{}", url.path(), image.repository);
            let repository = repository.trim_start_matches('/').replace("//", "/");
            // A credential is sent only to its own host, so a mirror never receives the registry's.
            let authorizations = credentials
                .iter()
                .filter(|credential| credential.matches_repository(host, &repository))
                .map(|credential| Some(credential.authorization.as_str()));

            let mut first_error = None;
            for authorization in authorizations.chain([None]) {
                let attempt = async {
                    let mut registry = RegistryClient::for_image(
                        &self.http_client,
                        url,
                        &repository,
                        authorization,
                    )?;
                    fetch_entrypoint(&mut registry, image.tag_or_digest, architecture).await
                };
                match attempt.await {
                    Ok(entrypoint) => return Ok(entrypoint),
                    Err(error) => first_error = first_error.or(Some(error)),
                }
            }
            if let Some(error) = first_error {
                failures.push(HostFailure {
                    host: host.to_owned(),
                    error,
                });
            }
        }
        Err(EntrypointError::AllHostsFailed(failures))
    }
}

async fn fetch_entrypoint(
    registry: &mut RegistryClient<'_>,
    tag_or_digest: &str,
    architecture: &str,
) -> Result<ImageEntrypoint, ImageReadError> {
    let mut manifest = registry.fetch_manifest(tag_or_digest).await?;
    if let Some(index) = manifest["manifests"].as_array() {
        let descriptor =
            select_platform(index, architecture).ok_or(ImageReadError::NoLinuxManifest)?;
        manifest = registry.fetch_manifest(get_digest(descriptor)?).await?;
    }
    let config = registry
        .fetch_json_blob(get_digest(&manifest["config"])?)
        .await?;
    let entrypoint = Option::<ImageEntrypoint>::deserialize(&config["config"]);
    Ok(entrypoint
        .map_err(|_| ImageReadError::MalformedConfig)?
        .unwrap_or_default())
}

/// Returns the descriptor for Linux on `architecture`, or else the first one for Linux.
fn select_platform<'a>(index: &'a [Value], architecture: &str) -> Option<&'a Value> {
    let mut linux_descriptors = index
        .iter()
        .filter(|descriptor| descriptor["platform"]["os"] == "linux");
    let exact_match = linux_descriptors
        .clone()
        .find(|descriptor| descriptor["platform"]["architecture"] == architecture);
    exact_match.or_else(|| linux_descriptors.next())
}

/// Returns the digest of `descriptor`, provided that it is safe in a URL path.
fn get_digest(descriptor: &Value) -> Result<&str, ImageReadError> {
    match descriptor["digest"].as_str() {
        Some(digest)
            if digest
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b':') =>
        {
            Ok(digest)
        }
        _ => Err(ImageReadError::MalformedManifest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entrypoint_of_one_empty_string_is_ignored() {
        let config = r#"{"Entrypoint": [""], "Cmd": ["serve"]}"#;
        let entrypoint: ImageEntrypoint = serde_json::from_str(config).unwrap();
        assert_eq!(
            entrypoint.resolve_command(false).collect::<Vec<_>>(),
            ["serve"]
        );
    }
}
