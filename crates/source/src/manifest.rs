//! Converts YAML documents to Kubernetes objects that record their file and line.

use std::fmt;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::error::{Error, FileError};
use crate::yaml::{self, YamlDocument};

/// A Kubernetes object with the location that it came from.
#[derive(Clone, PartialEq)]
pub struct Manifest {
    /// The object, which has a string `apiVersion` and `kind`, and an object `metadata`.
    pub object: Value,
    /// The path relative to the repository root: for Helm the template, and for Kustomize the
    /// kustomization.
    pub file: Arc<str>,
    /// The line on which the document starts, or 0 if it is unknown.
    pub line: usize,
}

/// Omits the content of the object, which may be a Secret.
impl fmt::Debug for Manifest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { object, file, line } = self;
        write!(
            formatter,
            "{} {} at {file}:{line}",
            object["kind"], object["metadata"]["name"]
        )
    }
}

/// The manifests of one render, with a memory limit that small files with many aliases cannot
/// exceed together.
#[derive(Default)]
pub(crate) struct BoundedManifests {
    manifests: Vec<Manifest>,
    estimated_bytes: usize,
}

impl BoundedManifests {
    pub(crate) fn try_extend(&mut self, manifests: Vec<Manifest>) -> Result<(), Error> {
        for manifest in manifests {
            self.estimated_bytes = self
                .estimated_bytes
                .saturating_add(yaml::estimate_size(&manifest.object, 0));
            if self.estimated_bytes > yaml::MAX_PARSED_BYTES {
                return Err(Error::in_file(&manifest.file, FileError::ManifestsTooLarge));
            }
            self.manifests.push(manifest);
        }
        Ok(())
    }

    pub(crate) fn into_vec(self) -> Vec<Manifest> {
        self.manifests
    }
}

/// Returns the objects that kubectl would read from `bytes`, the content of `file`.
///
/// A file that contains only other data has no objects. An incomplete manifest is an error.
pub fn parse_manifests(file: &str, bytes: &[u8]) -> Result<Vec<Manifest>, Error> {
    let documents = yaml::parse_documents(file, bytes)?;
    if documents
        .iter()
        .all(|document| is_other_data(&document.value))
    {
        return Ok(Vec::new());
    }
    collect_manifests(file, documents)
}

/// Returns the objects in a file that no Application is known to deploy.
///
/// Documents without a `kind` are skipped, and a patch needs no `apiVersion` or `metadata`.
pub fn parse_manifests_leniently(bytes: &[u8]) -> Result<Vec<Manifest>, Error> {
    let mut collector = ManifestCollector::new("", ValidationMode::Lenient);
    for YamlDocument { line, value } in yaml::parse_documents("", bytes)? {
        if value["kind"].is_string() {
            // The valid items of a list are collected even if another item is invalid.
            let _ = collector.add_object(value, line);
        }
    }
    Ok(collector.manifests)
}

/// Returns the objects that a renderer produced from `file`. They have no line numbers, since the
/// lines of the output are not those of the file.
pub(crate) fn collect_rendered_manifests(
    file: &str,
    mut documents: Vec<YamlDocument>,
) -> Result<Vec<Manifest>, Error> {
    for document in &mut documents {
        document.line = 0;
    }
    collect_manifests(file, documents)
}

/// Fails unless every document is a complete object or a list of them.
fn collect_manifests(file: &str, documents: Vec<YamlDocument>) -> Result<Vec<Manifest>, Error> {
    let mut collector = ManifestCollector::new(file, ValidationMode::Strict);
    for YamlDocument { line, value } in documents {
        collector
            .add_object(value, line)
            .map_err(|reason| Error::at_line(file, line, reason))?;
    }
    Ok(collector.manifests)
}

/// Returns whether `document` is clearly not a manifest. A scalar may be one that was truncated in
/// its first word.
fn is_other_data(document: &Value) -> bool {
    match document {
        Value::Object(fields) => !["apiVersion", "kind", "metadata"]
            .iter()
            .any(|key| fields.contains_key(*key)),
        Value::Array(items) => items.iter().all(|item| item.get("apiVersion").is_none()),
        _ => false,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ValidationMode {
    Strict,
    /// Supplies a missing `apiVersion` or `metadata`.
    Lenient,
}

/// Collects the objects of one file, and flattens lists.
struct ManifestCollector {
    file: Arc<str>,
    mode: ValidationMode,
    manifests: Vec<Manifest>,
}

impl ManifestCollector {
    fn new(file: &str, mode: ValidationMode) -> Self {
        Self {
            file: file.into(),
            mode,
            manifests: Vec::new(),
        }
    }

    /// Adds `object`, or every valid item of it if it is a list. Returns the first error.
    fn add_object(&mut self, mut object: Value, line: usize) -> Result<(), FileError> {
        if self.mode == ValidationMode::Lenient {
            insert_missing_fields(&mut object);
        }
        let api_version = get_required_string(&object, "apiVersion")?;
        let kind = get_required_string(&object, "kind")?;
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(items) = object.get_mut("items")
        {
            return self.add_list_items(items.take(), &api_version, item_kind, line);
        }
        if !object["metadata"].is_object() {
            return Err(FileError::IncompleteManifest("metadata"));
        }
        self.manifests.push(Manifest {
            object,
            file: self.file.clone(),
            line,
        });
        Ok(())
    }

    fn add_list_items(
        &mut self,
        items: Value,
        api_version: &str,
        item_kind: &str,
        line: usize,
    ) -> Result<(), FileError> {
        let items = match items {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            _ => return Err(FileError::IncompleteManifest("items")),
        };
        let mut first_error = None;
        for mut item in items {
            // The API server omits the type from the items of a typed list.
            if item.is_object() && item["kind"].is_null() && item["apiVersion"].is_null() {
                item["apiVersion"] = api_version.into();
                item["kind"] = item_kind.into();
            }
            if let Err(error) = self.add_object(item, line) {
                first_error.get_or_insert(error);
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}

fn insert_missing_fields(object: &mut Value) {
    if !object.is_object() {
        return;
    }
    if object["apiVersion"].is_null() {
        object["apiVersion"] = "v1".into();
    }
    if object["metadata"].is_null() {
        object["metadata"] = Map::new().into();
    }
}

fn get_required_string(object: &Value, field: &'static str) -> Result<String, FileError> {
    match object[field].as_str() {
        Some(value) if !value.is_empty() => Ok(value.to_owned()),
        _ => Err(FileError::IncompleteManifest(field)),
    }
}
