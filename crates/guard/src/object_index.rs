//! Resolves references between manifests, by kind and name.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use keymount_api::ClassSpec;
use keymount_api::application::remove_null_fields;
use keymount_common::object::{array_or_empty, str_or_empty};
use keymount_plan::inject::references::SourceKind;
use serde::Deserialize;
use serde_json::Value;

use crate::json::iter_fields;
use crate::manifest::LocatedManifest;

/// The kind of object that a reference names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ObjectKind {
    /// A ConfigMap.
    ConfigMap,
    /// A Secret, or an object from which a controller creates one.
    Secret,
    /// A SecretProviderClass.
    SecretProviderClass,
}

impl From<SourceKind> for ObjectKind {
    fn from(kind: SourceKind) -> Self {
        match kind {
            SourceKind::ConfigMap => Self::ConfigMap,
            SourceKind::Secret => Self::Secret,
        }
    }
}

/// A field of a SecretProviderClass has the wrong type. The error never contains the field's value.
#[derive(Debug, thiserror::Error)]
#[error("spec.{field} has the wrong type")]
pub struct InvalidClassSpec {
    /// The dotted path of the field, relative to `spec`.
    pub field: String,
}

/// An index of the ConfigMaps, Secrets and SecretProviderClasses that a list of manifests provides.
pub struct ObjectIndex<'a> {
    /// The indexed manifests. Every manifest index in this crate refers to this slice.
    pub manifests: &'a [LocatedManifest],
    /// The indexes of the manifests that provide each object, in ascending order.
    providers: HashMap<ObjectKey<'a>, Vec<usize>>,
}

#[derive(PartialEq, Eq, Hash)]
struct ObjectKey<'a> {
    kind: ObjectKind,
    name: &'a str,
    /// `None` matches every namespace.
    namespace: Option<&'a str>,
}

impl<'a> ObjectIndex<'a> {
    /// Indexes the complete objects among `manifests`.
    pub fn new(manifests: &'a [LocatedManifest]) -> Self {
        let mut providers = HashMap::<_, Vec<_>>::new();
        for (index, manifest) in manifests.iter().enumerate() {
            if !manifest.is_complete() {
                continue;
            }
            for (kind, name) in list_provided_objects(manifest) {
                for namespace in [Some(manifest.namespace()), None] {
                    providers
                        .entry(ObjectKey {
                            kind,
                            name,
                            namespace,
                        })
                        .or_default()
                        .push(index);
                }
            }
        }
        Self {
            manifests,
            providers,
        }
    }

    /// Returns the index of the manifest that `name` refers to in the manifest at `referrer_index`.
    ///
    /// If several environments declare the name, the manifest of the same render takes precedence,
    /// then one in the same namespace, and then the one in the closest directory.
    pub fn resolve_reference(
        &self,
        kind: ObjectKind,
        name: &str,
        referrer_index: usize,
    ) -> Option<usize> {
        let referrer = &self.manifests[referrer_index];
        let namespaces: &[_] = match referrer.namespace() {
            "" => &[None],
            namespace => &[Some(namespace), Some("")],
        };
        namespaces
            .iter()
            .filter_map(|&namespace| {
                self.providers.get(&ObjectKey {
                    kind,
                    name,
                    namespace,
                })
            })
            .flat_map(|indexes| iter_neighbors(indexes, referrer_index))
            .max_by_key(|&index| {
                let candidate = &self.manifests[index];
                let is_same_render = Arc::ptr_eq(&referrer.origin, &candidate.origin);
                let is_same_namespace = referrer.namespace() == candidate.namespace();
                (
                    is_same_render,
                    is_same_namespace,
                    count_common_path_components(referrer, candidate),
                )
            })
    }

    /// Parses the spec of the SecretProviderClass at `index`.
    pub fn parse_class_spec(&self, index: usize) -> Result<ClassSpec, InvalidClassSpec> {
        let mut spec = self.manifests[index].object["spec"].clone();
        remove_null_fields(&mut spec);
        let mut track = serde_path_to_error::Track::new();
        ClassSpec::deserialize(serde_path_to_error::Deserializer::new(&spec, &mut track)).map_err(
            |_| InvalidClassSpec {
                field: track.path().to_string(),
            },
        )
    }

    /// Returns the keys of the ConfigMap or Secret `name` that the manifest at `index` provides.
    ///
    /// Returns `None` if the manifest does not determine the keys.
    pub fn list_keys(&self, index: usize, name: &str) -> Option<BTreeSet<&'a str>> {
        let manifest = &self.manifests[index];
        let object = &manifest.object;
        let keys: BTreeSet<_> = match manifest.kind() {
            "ConfigMap" | "Secret" if object["type"] != "kubernetes.io/service-account-token" => {
                ["data", "stringData", "binaryData"]
                    .into_iter()
                    .flat_map(|field| iter_fields(&object[field]))
                    .map(|(key, _)| key.as_str())
                    .collect()
            }
            "SecretProviderClass" => list_synced_keys(&object["spec"], name)?,
            _ => return None,
        };
        // An object with no keys is populated by something else, such as a controller.
        (!keys.is_empty()).then_some(keys)
    }
}

/// Returns the kinds and names by which other objects can refer to `manifest`.
fn list_provided_objects(manifest: &LocatedManifest) -> Vec<(ObjectKind, &str)> {
    let spec = &manifest.object["spec"];
    let secret_name = match manifest.kind() {
        "ConfigMap" => return vec![(ObjectKind::ConfigMap, manifest.name())],
        "SecretProviderClass" => {
            return array_or_empty(&spec["secretObjects"])
                .iter()
                .map(|secret_object| (ObjectKind::Secret, get_secret_name(secret_object)))
                .chain([(ObjectKind::SecretProviderClass, manifest.name())])
                .collect();
        }
        "Secret" | "SealedSecret" | "OnePasswordItem" => None,
        "ExternalSecret" => spec["target"]["name"].as_str(),
        "Certificate" => spec["secretName"].as_str(),
        "VaultStaticSecret" | "VaultDynamicSecret" | "VaultPKISecret" => {
            spec["destination"]["name"].as_str()
        }
        _ => return Vec::new(),
    };
    vec![(ObjectKind::Secret, secret_name.unwrap_or(manifest.name()))]
}

fn get_secret_name(secret_object: &Value) -> &str {
    str_or_empty(&secret_object["secretName"]).trim()
}

/// Returns the keys that the `secretObjects` of `class_spec` declare for the Secret `secret_name`.
fn list_synced_keys<'a>(class_spec: &'a Value, secret_name: &str) -> Option<BTreeSet<&'a str>> {
    let secret_object = array_or_empty(&class_spec["secretObjects"])
        .iter()
        .find(|secret_object| get_secret_name(secret_object) == secret_name)?;
    // The keys of a Docker config are inputs, from which a different key is built.
    if secret_object["type"] == "kubernetes.io/dockerconfigjson" {
        return None;
    }
    let data = array_or_empty(&secret_object["data"]);
    Some(
        data.iter()
            .map(|mapping| str_or_empty(&mapping["key"]).trim())
            .collect(),
    )
}

/// Iterates over the two elements of `sorted_indexes` that are adjacent to `index`.
///
/// Manifests are ordered by render and path, so the closest provider is one of these.
fn iter_neighbors(sorted_indexes: &[usize], index: usize) -> impl Iterator<Item = usize> {
    let position = sorted_indexes.partition_point(|other| *other < index);
    sorted_indexes
        .iter()
        .copied()
        .skip(position.saturating_sub(1))
        .take(2)
}

fn count_common_path_components(left: &LocatedManifest, right: &LocatedManifest) -> usize {
    left.file
        .iter()
        .zip(right.file.iter())
        .take_while(|(left, right)| left == right)
        .count()
}
