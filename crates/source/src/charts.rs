//! Packaged charts. keymount downloads them, so Helm needs neither credentials nor a network.

mod archive;
mod index;
mod registry;

use std::fs::File;
use std::io::Seek;
use std::sync::Arc;
use std::time::Instant;

use keymount_common::text;
use serde_json::Value;
use tempfile::TempDir;
use url::Url;

pub(crate) use self::archive::ChartArchive;
use self::index::{IndexEntries, IndexEntry, StoredIndex};
use crate::cache::{IdleCache, ResponseCache};
use crate::credentials::RemoteRepository;
use crate::error::{ChartResource, Error, RemoteError, SpecError};
use crate::http_client;
use crate::input_files::ByteBudget;
use crate::resources::{RenderResources, run_blocking};
use crate::version::{VersionRange, is_exact_version};

const MAX_ARCHIVE_BYTES: usize = 32 << 20;
/// The index key of the only chart in a registry's repository. That chart has no fixed name, since
/// any part of its path may belong to the repository URL.
const REGISTRY_CHART_KEY: &str = "";

/// A chart that a source, another chart or a kustomization refers to.
#[derive(Clone)]
pub(crate) struct ChartReference {
    pub(crate) repository: String,
    pub(crate) name: String,
    /// A version or a range. An empty string selects the latest version.
    pub(crate) version: String,
}

impl ChartReference {
    /// Reads a chart dependency or an entry of `helmCharts`, which differ in `repository_field`.
    pub(crate) fn from_entry(entry: &Value, repository_field: &str) -> Self {
        let get_field = |name| match &entry[name] {
            Value::Number(number) => number.to_string(),
            other => other.as_str().unwrap_or_default().trim().to_owned(),
        };
        Self {
            repository: get_field(repository_field),
            name: get_field("name"),
            version: get_field("version"),
        }
    }
}

/// A chart that must be downloaded before a render.
pub(crate) struct ChartDownload {
    pub(crate) chart: ChartReference,
    /// The path of the chart among the renderer's inputs.
    pub(crate) destination: String,
}

/// Parses the version of a [`ChartReference`].
pub(crate) fn parse_chart_range(version: &str) -> Option<VersionRange> {
    VersionRange::parse(if version.is_empty() { "*" } else { version })
}

/// The cache of an `index.yaml` repository, or of one chart's repository in a registry, as read
/// with one credential.
pub(crate) struct ChartRepository {
    remote: RemoteRepository,
    resources: Arc<RenderResources>,
    index: ResponseCache<Arc<StoredIndex>>,
    archives: IdleCache<ChartVersion, ResponseCache<Arc<TempDir>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct ChartVersion {
    name: String,
    version: String,
}

/// The SHA-256 digests of an archive, in hex.
struct ArchiveDigests {
    /// From the index or the manifest. An index may have none, or one of another algorithm.
    expected: String,
    actual: String,
}

impl ChartRepository {
    pub(crate) fn new(remote: RemoteRepository, resources: Arc<RenderResources>) -> Self {
        Self {
            remote,
            resources,
            index: ResponseCache::new(),
            archives: IdleCache::default(),
        }
    }

    /// Resolves the version of `reference`. An exact version needs no request.
    pub(crate) async fn resolve_chart(
        self: Arc<Self>,
        reference: &ChartReference,
        not_before: Instant,
    ) -> Result<ResolvedChart, Error> {
        let ChartReference { name, version, .. } = reference;
        let version = if is_exact_version(version) {
            version.clone()
        } else {
            let index = self
                .index
                .get_or_fetch(not_before, Box::pin(self.fetch_index()))
                .await?;
            self.select_entry(&index, name, version)?.version
        };
        Ok(ResolvedChart {
            repository: self,
            name: name.clone(),
            version,
        })
    }

    /// Returns the entry whose version equals `version`, or else the highest one in that range.
    fn select_entry(
        &self,
        index: &StoredIndex,
        name: &str,
        version: &str,
    ) -> Result<IndexEntry, Error> {
        let quoted_version = text::truncate_bytes(version, 100);
        let Some(range) = parse_chart_range(version) else {
            return Err(SpecError::InvalidChartVersion {
                chart: name.into(),
                version: quoted_version.into(),
            }
            .into());
        };
        let key = if self.remote.location.is_oci() {
            REGISTRY_CHART_KEY
        } else {
            name
        };
        let Some(mut entries) = index.read_entries(key)? else {
            return Err(self
                .remote
                .build_error(RemoteError::ChartNotFound(name.into())));
        };
        if let Some(exact_index) = entries.iter().position(|entry| entry.version == version) {
            return Ok(entries.swap_remove(exact_index));
        }
        range
            .find_highest(entries, |entry| &entry.version)
            .ok_or_else(|| {
                self.remote.build_error(RemoteError::ChartVersionNotFound {
                    chart: name.into(),
                    version: quoted_version.into(),
                })
            })
    }

    async fn fetch_index(&self) -> Result<Arc<StoredIndex>, Error> {
        let _permit = self.resources.connection_permits.acquire().await;
        let directory = self.resources.disk.create_subdirectory()?;
        if self.remote.location.is_oci() {
            let versions = registry::list_versions(&self.remote).await?;
            let entries = versions.into_iter().map(|version| IndexEntry {
                version,
                ..IndexEntry::default()
            });
            let entries = IndexEntries::from([(REGISTRY_CHART_KEY.to_owned(), entries.collect())]);
            return Ok(Arc::new(StoredIndex::create(directory, entries)?));
        }

        let mut file = tempfile::tempfile_in(&directory)?;
        self.download_file(
            "index.yaml",
            &ChartResource::Index,
            index::MAX_INDEX_BYTES,
            &file,
        )
        .await?;
        let location = self.remote.location.clone();
        run_blocking(move || {
            file.rewind()?;
            let entries = index::parse_index(file)
                .ok_or_else(|| location.build_error(RemoteError::InvalidIndex))?;
            Ok(Arc::new(StoredIndex::create(directory, entries)?))
        })
        .await
    }

    /// Downloads an archive into a new directory, and verifies its digest.
    async fn download_archive(
        &self,
        chart: &ChartVersion,
        not_before: Instant,
    ) -> Result<Arc<TempDir>, Error> {
        let directory = self.resources.disk.create_subdirectory()?;
        let file = File::create(directory.path().join(archive::ARCHIVE_FILE_NAME))?;
        let resource = ChartResource::Archive {
            name: chart.name.clone(),
            version: chart.version.clone(),
        };

        let ArchiveDigests { expected, actual } = if self.remote.location.is_oci() {
            let _permit = self.resources.connection_permits.acquire().await;
            registry::download_archive(&self.remote, &chart.version, &file).await?
        } else {
            let entry = self.find_download_entry(chart, not_before).await?;
            let Some(link) = entry.urls.first() else {
                return Err(self
                    .remote
                    .build_error(RemoteError::MissingChartUrl(resource)));
            };
            let _permit = self.resources.connection_permits.acquire().await;
            ArchiveDigests {
                actual: self
                    .download_file(link, &resource, MAX_ARCHIVE_BYTES, &file)
                    .await?,
                expected: entry
                    .digest
                    .unwrap_or_default()
                    .trim_start_matches("sha256:")
                    .to_lowercase(),
            }
        };
        if expected.len() == actual.len() && expected != actual {
            return Err(self
                .remote
                .build_error(RemoteError::DigestMismatch(resource)));
        }
        Ok(Arc::new(directory))
    }

    /// Uses the cached index at any age, unless a download of this chart has already failed.
    async fn find_download_entry(
        &self,
        chart: &ChartVersion,
        not_before: Instant,
    ) -> Result<IndexEntry, Error> {
        let is_retry = self
            .archives
            .peek(chart)
            .is_some_and(|download| download.get_last_request_time().is_some());
        if !is_retry
            && let Some(index) = self.index.get_last_value()
            && let Ok(entry) = self.select_entry(&index, &chart.name, &chart.version)
        {
            return Ok(entry);
        }
        let index = self
            .index
            .get_or_fetch(not_before, self.fetch_index())
            .await?;
        self.select_entry(&index, &chart.name, &chart.version)
    }

    /// Downloads `link`, which may be relative to the repository, and returns its SHA-256 in hex.
    async fn download_file(
        &self,
        link: &str,
        resource: &ChartResource,
        max_bytes: usize,
        destination: &File,
    ) -> Result<String, Error> {
        let remote = &self.remote;
        let base_url = format!("{}/", remote.location.url.as_str().trim_end_matches('/'));
        let mut url = Url::parse(&base_url)
            .and_then(|base_url| base_url.join(link))
            .map_err(|error| remote.build_error(RemoteError::InvalidUrl(error)))?;
        let _ = url.set_username("");

        let is_in_scope = |url: &Url| remote.credential_scope.is_prefix_of(url);
        let response = http_client::send_get_request(
            remote,
            url,
            remote.settings.get_authorization(),
            is_in_scope,
        )
        .await
        .map_err(|error| remote.build_error(RemoteError::Request(error)))?;
        http_client::save_response_body(remote, resource, response, max_bytes, destination).await
    }
}

/// One version of a chart, which is assumed to be immutable.
#[derive(Clone)]
pub(crate) struct ResolvedChart {
    repository: Arc<ChartRepository>,
    name: String,
    pub(crate) version: String,
}

impl ResolvedChart {
    /// Returns the text that identifies the chart in a fingerprint.
    pub(crate) fn format_identity(&self) -> String {
        format!(
            "{} {} {}",
            self.repository.remote.location.url, self.name, self.version
        )
    }

    /// Returns the archive, from the cache if possible, and deducts its size from `budget`.
    pub(crate) async fn fetch_archive(
        &self,
        budget: &mut ByteBudget,
    ) -> Result<ChartArchive, Error> {
        let now = Instant::now();
        let chart = ChartVersion {
            name: self.name.clone(),
            version: self.version.clone(),
        };
        let cache = self
            .repository
            .archives
            .get_or_insert(&chart, ResponseCache::new);
        let download = Box::pin(self.repository.download_archive(&chart, now));
        let directory = cache.get_or_fetch_immutable(now, download).await?;
        ChartArchive::open(
            format!("{}-{}.tgz", self.name, self.version),
            directory,
            budget,
        )
    }
}
