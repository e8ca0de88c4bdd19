//! Helm charts in an OCI registry.

use std::fs::File;

use serde_json::Value;

use super::{ArchiveDigests, MAX_ARCHIVE_BYTES};
use crate::credentials::RemoteRepository;
use crate::error::{ChartResource, Error, RemoteError};
use crate::http_client;
use crate::oci::{self, RegistryClient, ResponseError};

const CHART_MEDIA_TYPES: [&str; 2] = [
    "application/vnd.cncf.helm.chart.content.v1.tar+gzip",
    "application/tar+gzip",
];
const MAX_TAG_PAGES: usize = 100;
const MAX_VERSIONS: usize = 100_000;
const SHA256_HEX_LENGTH: usize = 64;

/// Returns the versions of the chart at `remote`.
pub(super) async fn list_versions(remote: &RemoteRepository) -> Result<Vec<String>, Error> {
    let convert_error = |error| convert_oci_error(remote, ChartResource::Tags, error);
    let mut client = RegistryClient::for_chart(remote).map_err(convert_error)?;
    let mut versions = Vec::new();
    let mut link = None;
    for _ in 0..MAX_TAG_PAGES {
        let page = client
            .fetch_tag_page(link.as_deref())
            .await
            .map_err(convert_error)?;
        // A tag cannot contain `+`, so Helm writes it as `_`.
        let version_tags = page.tags.iter().filter(|tag| tag.contains('.'));
        versions.extend(version_tags.map(|tag| tag.replace('_', "+")));
        link = page.next_link;
        if link.is_none() {
            return Ok(versions);
        }
        if versions.len() >= MAX_VERSIONS {
            break;
        }
    }
    Err(remote.build_error(RemoteError::TooManyTags))
}

/// Writes the archive of `version` to `destination`.
pub(super) async fn download_archive(
    remote: &RemoteRepository,
    version: &str,
    destination: &File,
) -> Result<ArchiveDigests, Error> {
    let resource = ChartResource::Artifact(version.to_owned());
    let convert_error = |error| convert_oci_error(remote, resource.clone(), error);
    let mut client = RegistryClient::for_chart(remote).map_err(convert_error)?;
    let manifest = client
        .fetch_manifest(&version.replace('+', "_"))
        .await
        .map_err(convert_error)?;
    let Some(expected) = find_chart_layer_digest(&manifest) else {
        return Err(remote.build_error(RemoteError::NotHelmChart(resource)));
    };
    let response = client
        .request_blob(&format!("sha256:{expected}"))
        .await
        .map_err(convert_error)?;
    let actual = http_client::save_response_body(
        remote,
        &resource,
        response,
        MAX_ARCHIVE_BYTES,
        destination,
    )
    .await?;
    Ok(ArchiveDigests {
        expected: expected.to_owned(),
        actual,
    })
}

/// Returns the SHA-256 of the chart layer, in hex.
fn find_chart_layer_digest(manifest: &Value) -> Option<&str> {
    let is_chart_layer = |layer: &&Value| {
        CHART_MEDIA_TYPES
            .iter()
            .any(|media_type| layer["mediaType"] == *media_type)
    };
    let layer = manifest["layers"].as_array()?.iter().find(is_chart_layer)?;
    let digest = layer["digest"].as_str()?.strip_prefix("sha256:")?;
    let is_valid = digest.len() == SHA256_HEX_LENGTH && hex::decode(digest).is_ok();
    is_valid.then_some(digest)
}

fn convert_oci_error(
    remote: &RemoteRepository,
    resource: ChartResource,
    error: oci::Error,
) -> Error {
    remote.build_error(match error {
        oci::Error::InvalidUrl(error) => RemoteError::InvalidUrl(error),
        oci::Error::Request(error) => RemoteError::Request(error),
        oci::Error::NoTokenService => RemoteError::NoTokenService,
        oci::Error::TokenResponse(error) => convert_response_error(ChartResource::Token, error),
        oci::Error::RegistryResponse(error) => convert_response_error(resource, error),
    })
}

fn convert_response_error(resource: ChartResource, error: ResponseError) -> RemoteError {
    match error {
        ResponseError::Status(status) => RemoteError::Status { resource, status },
        ResponseError::Transfer(error) => RemoteError::Request(error),
        ResponseError::TooLarge => RemoteError::TooLarge {
            resource,
            max_bytes: oci::MAX_DOCUMENT_BYTES,
        },
        ResponseError::NotJson => RemoteError::NotJson(resource),
    }
}
