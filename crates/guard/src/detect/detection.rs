//! The result of a scan: a byte range and the type of secret in it.

use std::borrow::Cow;
use std::ops::Range;

/// A secret found in a text.
#[derive(Clone, Debug, PartialEq)]
pub struct Detection {
    /// The byte range of the secret in the scanned text.
    pub range: Range<usize>,
    /// The type of secret, such as "a password in a URI". It contains no part of the value.
    pub description: Cow<'static, str>,
}

impl Detection {
    /// Creates a detection of `secret`, which must be a subslice of `text`.
    pub(super) fn from_substring(
        text: &str,
        secret: &str,
        description: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self {
            range: locate_substring(text, secret),
            description: description.into(),
        }
    }
}

/// Returns the byte range of `substring` in `text`, or all of `text` if it is not a subslice.
pub(super) fn locate_substring(text: &str, substring: &str) -> Range<usize> {
    text.substr_range(substring)
        .map_or(0..text.len(), Range::from)
}

/// Sorts `detections` by position and merges those that overlap.
///
/// A merged detection spans all of its parts, and has the description of the earliest in the input.
pub(super) fn merge_overlapping(detections: Vec<Detection>) -> Vec<Detection> {
    let mut ranked: Vec<_> = detections.into_iter().enumerate().collect();
    ranked.sort_by_key(|(_, detection)| detection.range.start);

    let mut merged: Vec<Detection> = Vec::with_capacity(ranked.len());
    let mut description_rank = 0;
    for (rank, detection) in ranked {
        match merged.last_mut() {
            Some(previous) if detection.range.start < previous.range.end => {
                previous.range.end = previous.range.end.max(detection.range.end);
                if rank < description_rank {
                    previous.description = detection.description;
                    description_rank = rank;
                }
            }
            _ => {
                merged.push(detection);
                description_rank = rank;
            }
        }
    }
    merged
}
