//! Helm values that come from cluster objects: `helm.valuesFrom` and `templateResourceRefs`.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use keymount_api::source::{HelmOptions, ResourceReference, TemplateResourceRef, ValuesFrom};
use keymount_common::json::Json;
use serde_json::{Map, Value, json};

use crate::error::{Error, FileError, SpecError};
use crate::yaml;

/// The value of every key that a template reads in a render without a cluster.
const PLACEHOLDER_VALUE: &str = "stand-in";

/// The cluster values of one source. They may be secret, so they have no `Debug` and are not part
/// of the fingerprint.
#[derive(Clone, Default, Hash)]
pub(crate) struct ClusterValues {
    /// `helm.values` after template expansion, if the Application has `templateResourceRefs`.
    pub(crate) expanded_values: Option<Vec<u8>>,
    /// The values files from `helm.valuesFrom`.
    pub(crate) documents: Vec<Vec<u8>>,
}

/// A cluster object that the Helm values of an Application come from.
pub struct RequiredObject {
    /// The identity of the object.
    pub reference: ResourceReference,
    /// Whether the render may proceed if the object does not exist.
    pub is_optional: bool,
}

/// One key of a Secret that was read for a render.
pub struct SecretInput {
    /// The `namespace/name` of the Secret.
    pub secret: String,
    /// The key in the Secret's data.
    pub key: String,
    /// The value, and the way in which it reached Helm.
    pub content: SecretContent,
}

/// The value of a [`SecretInput`].
pub enum SecretContent {
    /// The parsed documents of a `valuesFrom` key, all of which were passed to Helm.
    HelmValues(Value),
    /// The raw value of a key that the `helm.values` template could read, and the parsed output of
    /// that template. The template may not have used the key.
    TemplateInput(Vec<u8>, Arc<Value>),
}

pub(crate) fn list_required_objects<'a>(
    helm_options: impl Iterator<Item = &'a HelmOptions>,
    resource_refs: &[TemplateResourceRef],
) -> Result<Vec<RequiredObject>, Error> {
    let mut objects = Vec::new();
    for resource_ref in resource_refs {
        objects.push(RequiredObject {
            reference: resource_ref.resource.clone(),
            is_optional: resource_ref.optional,
        });
    }
    for values_from in helm_options.flat_map(|helm| &helm.values_from) {
        if !matches!(values_from.kind.as_str(), "ConfigMap" | "Secret") {
            return Err(SpecError::InvalidValuesFromKind.into());
        }
        objects.push(RequiredObject {
            reference: build_reference(values_from),
            is_optional: values_from.optional,
        });
    }
    Ok(objects)
}

/// Expands `helm.values` as a template over `objects`, which has one element per entry of
/// `resource_refs`. Returns `None` if `helm.values` is not a template or is not used.
pub(crate) fn expand_inline_values(
    helm: &HelmOptions,
    resource_refs: &[TemplateResourceRef],
    objects: &[Value],
    secret_inputs: &mut Vec<SecretInput>,
) -> Result<Option<Vec<u8>>, Error> {
    if resource_refs.is_empty() || !helm.values_object.is_empty() {
        return Ok(None);
    }
    let resources = resource_refs
        .iter()
        .zip(objects)
        .map(|(resource_ref, object)| {
            let json = Json::parse(object.to_string().as_bytes()).unwrap_or(Json::Null);
            (resource_ref.identifier.clone(), json)
        });
    let expanded =
        keymount_template::render_helm_values(&helm.values, resources).map_err(|error| {
            Error::in_file("helm.values", FileError::InvalidTemplate(error.to_string()))
        })?;
    let parsed = Arc::new(parse_values("helm.values", &expanded)?);

    for secret in objects.iter().filter(|object| is_secret(object)) {
        for (key, bytes) in decode_data(secret) {
            secret_inputs.push(SecretInput {
                secret: format_namespaced_name(secret),
                key: key.clone(),
                content: SecretContent::TemplateInput(bytes, parsed.clone()),
            });
        }
    }
    Ok(Some(expanded))
}

/// Returns the content of every key of the objects in `helm.valuesFrom`.
pub(crate) fn read_values_from(
    helm: &HelmOptions,
    get_object: impl Fn(&ResourceReference) -> Value,
    secret_inputs: &mut Vec<SecretInput>,
) -> Result<Vec<Vec<u8>>, Error> {
    let mut documents = Vec::new();
    for values_from in &helm.values_from {
        let object = get_object(&build_reference(values_from));
        let object_name = format_namespaced_name(&object);
        for (key, bytes) in decode_data(&object) {
            let origin = format!("the key {key} of the {} {object_name}", values_from.kind);
            let values = parse_values(&origin, &bytes)?;
            if is_secret(&object) {
                secret_inputs.push(SecretInput {
                    secret: object_name.clone(),
                    key: key.clone(),
                    content: SecretContent::HelmValues(values),
                });
            }
            documents.push(bytes);
        }
    }
    Ok(documents)
}

/// Returns one object per entry of `resource_refs`. Every word of the `helm.values` templates is a
/// key of its data, so that any key that a template reads exists.
pub(crate) fn build_placeholder_objects<'a>(
    helm_options: impl Iterator<Item = &'a HelmOptions>,
    resource_refs: &[TemplateResourceRef],
) -> Vec<Value> {
    let mut keys = Vec::new();
    for helm in helm_options {
        // A key is written as `.data.name`, or in quotes if it contains `-` or `.`.
        for punctuation in ["_", "_-."] {
            let is_separator = |character: char| {
                !character.is_ascii_alphanumeric() && !punctuation.contains(character)
            };
            keys.extend(helm.values.split(is_separator));
        }
    }
    resource_refs
        .iter()
        .map(|resource_ref| build_placeholder_object(&resource_ref.resource, &keys))
        .collect()
}

fn build_placeholder_object(reference: &ResourceReference, keys: &[&str]) -> Value {
    let value = if reference.kind == "Secret" {
        BASE64_STANDARD.encode(PLACEHOLDER_VALUE)
    } else {
        PLACEHOLDER_VALUE.into()
    };
    let data: Map<_, _> = keys
        .iter()
        .map(|key| (key.to_string(), json!(value)))
        .collect();
    json!({"metadata": {"name": reference.name, "namespace": reference.namespace}, "data": data})
}

fn build_reference(values_from: &ValuesFrom) -> ResourceReference {
    let ValuesFrom {
        kind,
        name,
        namespace,
        ..
    } = values_from.clone();
    ResourceReference {
        api_version: String::new(),
        kind,
        name,
        namespace,
    }
}

fn is_secret(object: &Value) -> bool {
    object["apiVersion"] == "v1" && object["kind"] == "Secret"
}

fn format_namespaced_name(object: &Value) -> String {
    let metadata = &object["metadata"];
    let namespace = metadata["namespace"].as_str().unwrap_or_default();
    let name = metadata["name"].as_str().unwrap_or_default();
    format!("{namespace}/{name}")
}

/// Returns the `data` of a ConfigMap or a Secret, decoded and sorted by key.
fn decode_data(object: &Value) -> BTreeMap<&String, Vec<u8>> {
    let mut data = BTreeMap::new();
    for (key, value) in object["data"].as_object().into_iter().flatten() {
        let text = value.as_str().unwrap_or_default();
        let bytes = if is_secret(object) {
            BASE64_STANDARD.decode(text).unwrap_or_default()
        } else {
            text.into()
        };
        data.insert(key, bytes);
    }
    data
}

/// Returns the documents in `bytes` as an array. An error names `origin`, and omits the parser's
/// message, which might quote a value.
fn parse_values(origin: &str, bytes: &[u8]) -> Result<Value, Error> {
    let build_error = |line| Error::at_line(origin, line, FileError::InvalidClusterValues);
    let documents = match yaml::parse_documents(origin, bytes) {
        Ok(documents) => documents,
        Err(Error::File { line, .. }) => return Err(build_error(line)),
        Err(_) => return Err(build_error(0)),
    };
    if let Some(invalid) = documents
        .iter()
        .find(|document| !document.value.is_object())
    {
        return Err(build_error(invalid.line));
    }
    Ok(documents
        .into_iter()
        .map(|document| document.value)
        .collect())
}
