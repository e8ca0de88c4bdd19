//! Finds the file and line that a finding comes from.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use base64::prelude::{BASE64_STANDARD, Engine};
use keymount_common::text::decode_text_lossy;
use keymount_guard::detect::{self, Detection};
use keymount_guard::{Finding, LocatedManifest, Rule, Severity};
use keymount_source::spans::{self, YamlNode, YamlNodeKind};
use rayon::prelude::*;

use super::finding::LocatedFinding;

const MAX_MATCHES_PER_PATTERN: usize = 20;
/// A shorter line of a secret could occur in a file by chance.
const MIN_DISTINCTIVE_LINE_BYTES: usize = 16;
const MIN_ENCODED_VALUE_BYTES: usize = 8;

/// Returns the text of `path` with invalid bytes replaced, or an empty string if it is unreadable.
pub(crate) fn read_text_lossy(path: &Path) -> String {
    let bytes = keymount_source::read_file(path).unwrap_or_default();
    decode_text_lossy(&bytes).into_owned()
}

/// Returns the sensitive values in the text of a kustomization that cannot be built.
pub(super) fn scan_kustomization(path: &Path) -> Vec<LocatedFinding> {
    let text = read_text_lossy(path);
    let mut findings = Vec::new();
    for detection in detect::scan_value("", &text) {
        let line = count_line_breaks(&text[..detection.range.start]) + 1;
        let message = format!("holds {}. Move it to Vault", detection.description);
        findings.push(LocatedFinding::from_location(
            Rule::SensitiveValue,
            Severity::Error,
            path,
            line,
            message,
        ));
    }
    findings
}

/// Locates `findings`, which refer to `manifests` by index.
pub(super) fn locate_findings(
    manifests: &[LocatedManifest],
    findings: &[Finding],
) -> Vec<LocatedFinding> {
    let mut findings_by_file = BTreeMap::<_, Vec<_>>::new();
    let mut rendered_findings = Vec::new();
    for finding in findings {
        let manifest = &manifests[finding.manifest_index];
        if manifest.line > 0 {
            findings_by_file
                .entry(&manifest.file)
                .or_default()
                .push((finding, manifest));
        } else {
            rendered_findings.push((finding, manifest));
        }
    }

    let mut located: Vec<_> = findings_by_file
        .into_par_iter()
        .flat_map_iter(|(file, findings)| locate_in_file(file, findings))
        .collect();
    let mut input_cache = RenderInputCache::default();
    for (finding, manifest) in rendered_findings {
        located.extend(input_cache.locate_in_inputs(finding, manifest));
    }
    located
}

/// Parses `file` a second time, with positions. Only files that have findings incur this cost.
fn locate_in_file(file: &Path, findings: Vec<(&Finding, &LocatedManifest)>) -> Vec<LocatedFinding> {
    let text = read_text_lossy(file);
    let documents = spans::parse_documents(&text);
    let mut located = Vec::new();
    for (finding, manifest) in findings {
        let line = find_line(&text, &documents, finding, manifest).unwrap_or(manifest.line);
        located.push(LocatedFinding::from_finding(finding, manifest, file, line));
    }
    located
}

/// Returns the line of the secret in a multi-line value, and otherwise the line of the field.
fn find_line(
    text: &str,
    documents: &[Rc<YamlNode>],
    finding: &Finding,
    manifest: &LocatedManifest,
) -> Option<usize> {
    let document =
        documents.get(documents.partition_point(|document| document.line < manifest.line))?;
    let object = document.find_object(manifest.kind(), manifest.name())?;
    let (field_line, node) = object.find_nearest(&finding.pointer);
    let node = node.resolve_alias();

    let (
        Some(secret),
        YamlNodeKind::Scalar {
            text: value,
            is_literal_block,
        },
    ) = (&finding.secret, &node.kind)
    else {
        return Some(field_line);
    };
    // In a Secret, the offset may refer to the decoded value.
    if manifest.kind() == "Secret" {
        return Some(field_line);
    }
    if *is_literal_block {
        let preceding_text = value.get(..secret.offset)?.trim_start_matches('\n');
        return Some(node.line + count_line_breaks(preceding_text));
    }
    let raw_text = text.get(node.range.clone())?;
    match raw_text.find(&secret.value) {
        Some(offset) => Some(node.line + count_line_breaks(&raw_text[..offset])),
        None => Some(field_line),
    }
}

fn count_line_breaks(text: &str) -> usize {
    text.matches('\n').count()
}

/// The input files of renders, each read and scanned once.
#[derive(Default)]
struct RenderInputCache<'a> {
    files: HashMap<&'a Path, ScannedFile>,
}

struct ScannedFile {
    text: String,
    detections: Vec<Detection>,
}

/// The evidence that a finding comes from a position, in order of importance. The greatest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LocationScore {
    matches_value: bool,
    is_near_key: bool,
    file_mentions_kind: bool,
}

struct CandidateLocation<'a> {
    file: &'a Path,
    line: usize,
    score: LocationScore,
}

impl<'a> RenderInputCache<'a> {
    /// Searches the inputs of a render, since a renderer does not report where a value came from.
    /// Returns `None` for a Secret's value that is in no file, which the chart must have generated.
    fn locate_in_inputs(
        &mut self,
        finding: &Finding,
        manifest: &'a LocatedManifest,
    ) -> Option<LocatedFinding> {
        let best = self.find_best_location(finding, manifest);
        let may_be_generated = finding.rule == Rule::SecretInGit && manifest.origin.is_chart();
        let matches_value = best.as_ref().is_some_and(|best| best.score.matches_value);
        if may_be_generated && !matches_value {
            return None;
        }
        Some(match best {
            Some(best) => LocatedFinding::from_finding(finding, manifest, best.file, best.line),
            None => LocatedFinding::from_finding(finding, manifest, &manifest.file, 0),
        })
    }

    /// Returns the first of the locations with the highest score.
    fn find_best_location(
        &mut self,
        finding: &Finding,
        manifest: &'a LocatedManifest,
    ) -> Option<CandidateLocation<'a>> {
        let mut best: Option<CandidateLocation> = None;
        for file in iter_searchable_files(manifest) {
            let scanned = self
                .files
                .entry(file)
                .or_insert_with(|| ScannedFile::from_path(file));
            let value_matches = scanned
                .find_value_offsets(finding)
                .into_iter()
                .map(|offset| (offset, true));
            let key_matches = scanned
                .find_key_offsets(finding, manifest)
                .into_iter()
                .map(|offset| (offset, false));
            for (offset, matches_value) in value_matches.chain(key_matches) {
                let score = LocationScore {
                    matches_value,
                    is_near_key: scanned.has_key_near(&finding.key, offset),
                    file_mentions_kind: scanned.text.contains(manifest.kind()),
                };
                if best.as_ref().is_none_or(|best| score > best.score) {
                    let line = count_line_breaks(&scanned.text[..offset]) + 1;
                    best = Some(CandidateLocation { file, line, score });
                }
            }
        }
        best
    }
}

/// Returns the template or kustomization, the other inputs, and the file of the Application.
fn iter_searchable_files(manifest: &LocatedManifest) -> impl Iterator<Item = &Path> {
    let origin = &manifest.origin;
    std::iter::once(&*manifest.file)
        .chain(origin.input_files.iter().map(PathBuf::as_path))
        .chain(
            origin
                .application
                .iter()
                .map(|application| &*application.file),
        )
        .filter(|file| {
            file.extension()
                .is_none_or(|extension| extension != "md" && extension != "tgz")
        })
}

impl ScannedFile {
    fn from_path(path: &Path) -> Self {
        let text = read_text_lossy(path);
        Self {
            detections: detect::scan_value("", &text),
            text,
        }
    }

    /// Returns the offsets at which the secret value of `finding` occurs, in any form.
    fn find_value_offsets(&self, finding: &Finding) -> Vec<usize> {
        let Some(secret) = &finding.secret else {
            return Vec::new();
        };
        let value = secret.value.as_str();
        // The value of a Secret may be built around a password, or be written in base64.
        let is_secret_data = finding.rule == Rule::SecretInGit;
        let sensitive_parts: Vec<&str> = if is_secret_data {
            detect::scan_value(&finding.key, value)
                .into_iter()
                .map(|detection| &value[detection.range])
                .collect()
        } else {
            vec![value]
        };

        let mut offsets = Vec::new();
        for detection in &self.detections {
            let detected_text = &self.text[detection.range.clone()];
            if detected_text == value || sensitive_parts.contains(&detected_text) {
                offsets.push(detection.range.start);
            }
        }
        for line in sensitive_parts
            .iter()
            .copied()
            .filter_map(find_distinctive_line)
        {
            offsets.extend(self.find_offsets(line));
        }
        if is_secret_data {
            for encoded in [
                BASE64_STANDARD.encode(value),
                format!("\"{value}\" | b64enc"),
            ] {
                if encoded.len() >= MIN_ENCODED_VALUE_BYTES {
                    offsets.extend(self.find_offsets(&encoded));
                }
            }
        }
        offsets
    }

    /// Returns the offsets of the finding's key, if this file may define or generate the object.
    fn find_key_offsets(&self, finding: &Finding, manifest: &LocatedManifest) -> Vec<usize> {
        if finding.key.is_empty()
            || !(self.text.contains(manifest.kind()) || self.text.contains("Generator"))
        {
            return Vec::new();
        }
        self.find_offsets(&finding.key).collect()
    }

    fn find_offsets(&self, pattern: &str) -> impl Iterator<Item = usize> {
        self.text
            .match_indices(pattern)
            .take(MAX_MATCHES_PER_PATTERN)
            .map(|(offset, _)| offset)
    }

    /// Returns whether `key` is on the line of `offset` or on the line before it.
    fn has_key_near(&self, key: &str, offset: usize) -> bool {
        let (before, after) = self.text.split_at(offset);
        let mut nearby_text = before.rsplit('\n').take(2).chain(after.lines().take(1));
        nearby_text.any(|text| text.contains(key))
    }
}

/// Skips the header of a PEM block, which all keys share.
fn find_distinctive_line(secret: &str) -> Option<&str> {
    secret
        .lines()
        .find(|line| line.len() >= MIN_DISTINCTIVE_LINE_BYTES && !line.starts_with("-----"))
}
