//! The versions that a chart repository offers, stored on disk with one file per chart.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader};

use keymount_common::text;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

pub(super) const MAX_INDEX_BYTES: usize = 128 << 20;
const MAX_CHARTS: usize = 20_000;

/// The entries of an index, by chart name.
pub(super) type IndexEntries = HashMap<String, Vec<IndexEntry>>;

/// One version of a chart in an `index.yaml`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct IndexEntry {
    pub(super) version: String,
    #[serde(default)]
    pub(super) urls: Vec<String>,
    pub(super) digest: Option<String>,
}

/// Parses an `index.yaml`. Returns `None` if it is malformed or exceeds a limit.
pub(super) fn parse_index(file: File) -> Option<IndexEntries> {
    #[derive(Deserialize)]
    struct IndexFile {
        entries: IndexEntries,
    }

    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_events: 8_000_000,
            max_nodes: 4_000_000,
            max_total_scalar_bytes: MAX_INDEX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let IndexFile { entries } =
        serde_saphyr::from_reader_with_options(BufReader::new(file), options).ok()?;
    (entries.len() <= MAX_CHARTS).then_some(entries)
}

/// An index on disk, since a whole one is too large to keep in memory.
pub(super) struct StoredIndex {
    directory: TempDir,
}

impl StoredIndex {
    pub(super) fn create(directory: TempDir, entries: IndexEntries) -> io::Result<Self> {
        for (chart_name, versions) in entries {
            fs::write(
                directory
                    .path()
                    .join(text::compute_stable_digest(&chart_name)),
                serde_json::to_vec(&versions)?,
            )?;
        }
        Ok(Self { directory })
    }

    /// Returns the versions of a chart, or `None` if the index does not have the chart.
    pub(super) fn read_entries(&self, chart_name: &str) -> io::Result<Option<Vec<IndexEntry>>> {
        let Ok(json) = fs::read(
            self.directory
                .path()
                .join(text::compute_stable_digest(chart_name)),
        ) else {
            return Ok(None);
        };
        Ok(Some(serde_json::from_slice(&json)?))
    }
}
