//! Converts rendered manifests to a desired state: each gets its key, its API resource and its stages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keymount_api::application::GROUP;
use keymount_api::application_status::ResourceKey;
use keymount_common::object::str_or_empty;
use keymount_common::text::{compute_stable_digest, truncate_bytes};
use keymount_source::Manifest;
use serde_json::Value;

use super::child_spec::propagate_parent_spec;
use crate::cluster::api_resource::{ApiResource, split_api_version};
use crate::cluster::discovery::Discovery;
use crate::context::ApplicationContext;
use crate::error::Error;
use crate::model::app_of_apps::convert_argo_resource;
use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::model::manifest::{ManifestError, normalize_metadata, normalize_secret_data};
use crate::model::sync_annotations::SyncAnnotations;

/// A hook Job must outlive its completion for long enough that a sync can read its result.
const MIN_HOOK_TTL_SECONDS: i64 = 60;
/// With the suffix, a generated name fits in a label value, which has 63 bytes.
const MAX_GENERATED_PREFIX_BYTES: usize = 56;
const GENERATED_SUFFIX_LENGTH: usize = 7;

/// Builds the desired state of one render.
pub(super) struct DesiredStateBuilder<'a> {
    context: &'a ApplicationContext,
    discovery: &'a Discovery,
    revisions: &'a [String],
    source_digest: &'a str,
    /// The API resources that the render's own CustomResourceDefinitions will serve.
    defined_resources: Vec<Arc<ApiResource>>,
    resources: BTreeMap<ResourceKey, LocatedResource>,
    duplicate_warnings: Vec<String>,
    skipped: BTreeSet<ResourceKey>,
}

struct LocatedResource {
    resource: DesiredResource,
    /// The file and line of its manifest.
    location: String,
}

struct ResourceIdentity {
    key: ResourceKey,
    api_resource: Option<Arc<ApiResource>>,
}

impl<'a> DesiredStateBuilder<'a> {
    pub(super) fn new(
        context: &'a ApplicationContext,
        discovery: &'a Discovery,
        revisions: &'a [String],
        source_digest: &'a str,
    ) -> Self {
        Self {
            context,
            discovery,
            revisions,
            source_digest,
            defined_resources: Vec::new(),
            resources: BTreeMap::new(),
            duplicate_warnings: Vec::new(),
            skipped: BTreeSet::new(),
        }
    }

    pub(super) fn build_desired_state(
        mut self,
        manifests: Vec<Manifest>,
    ) -> Result<DesiredState, Error> {
        let limit = self.context.max_objects;
        if manifests.len() > limit {
            return Err(Error::TooManyResources {
                count: manifests.len(),
                limit,
            });
        }
        self.defined_resources = manifests
            .iter()
            .filter(|manifest| manifest.object["kind"] == "CustomResourceDefinition")
            .flat_map(|crd| ApiResource::from_crd(&crd.object))
            .map(Arc::new)
            .collect();

        for manifest in manifests {
            let location = format_location(&manifest);
            let kind = str_or_empty(&manifest.object["kind"]);
            let name = str_or_empty(&manifest.object["metadata"]["name"]);
            let description = format!("{kind} {name}");
            match self.convert_manifest(manifest.object) {
                Ok(Some(resource)) => self.insert_resource(resource, location),
                Ok(None) => {}
                Err(error) => {
                    return Err(Error::Manifest {
                        location: format!("{location}: {}", description.trim()),
                        error,
                    });
                }
            }
        }
        let mut desired = DesiredState {
            resources: self
                .resources
                .into_values()
                .map(|located| located.resource)
                .collect(),
            duplicate_warnings: self.duplicate_warnings,
            skipped: self.skipped,
        };
        advance_prerequisites(&mut desired);
        Ok(desired)
    }

    /// Adds `resource`. Of two declarations of one key, the later one wins, unless only it is a hook.
    fn insert_resource(&mut self, mut resource: DesiredResource, location: String) {
        if let Some(earlier) = self.resources.get_mut(&resource.key) {
            // Charts repeat a ServiceAccount as a hook, so that their hook Jobs can use it. It must outlive
            // those, so the non-hook is kept, and is applied at the hook's stage.
            match (earlier.resource.is_hook(), resource.is_hook()) {
                (false, true) => {
                    earlier.resource.advance_to_stage(resource.first_stage());
                    return;
                }
                (true, false) => resource.advance_to_stage(earlier.resource.first_stage()),
                _ => self.duplicate_warnings.push(format!(
                    "{} is declared in {} and again in {location}",
                    resource.key, earlier.location
                )),
            }
        }
        self.resources
            .insert(resource.key.clone(), LocatedResource { resource, location });
    }

    /// Returns `None` for a manifest that is not applied.
    fn convert_manifest(
        &mut self,
        mut object: Value,
    ) -> Result<Option<DesiredResource>, ManifestError> {
        let context = self.context;
        normalize_metadata(&mut object)?;
        let is_child = context.destination().is_local() && convert_argo_resource(&mut object);
        let annotations = SyncAnnotations::parse(&object, &context.spec.options)?;
        if annotations.stages.is_empty() {
            if let Ok(identity) = self.resolve_identity(&mut object, false) {
                self.skipped.insert(identity.key);
            }
            return Ok(None);
        }
        let is_hook = annotations.hook.is_some();
        if is_hook && context.spec.raw.compare_only {
            return Ok(None);
        }
        let ResourceIdentity { key, api_resource } = self.resolve_identity(&mut object, is_hook)?;
        if context.spec.skips_child(&key) {
            return Ok(None);
        }

        if is_child {
            context.permissions.restrict_child(&mut object);
        }
        match key.group_kind() {
            ("", "Secret") => normalize_secret_data(&mut object)?,
            (GROUP, "Application") if !context.id.matches_key(&key) => {
                propagate_parent_spec(&context.spec, self.revisions, &mut object);
            }
            ("rbac.authorization.k8s.io", "ClusterRole") => remove_aggregated_rules(&mut object),
            ("batch", "Job") if is_hook => extend_job_ttl(&mut object),
            _ => {}
        }
        Ok(Some(DesiredResource::new(
            key,
            api_resource,
            &object,
            annotations,
        )))
    }

    /// Determines the key and API resource of `object`, and writes its final name and namespace into it.
    fn resolve_identity(
        &self,
        object: &mut Value,
        is_hook: bool,
    ) -> Result<ResourceIdentity, ManifestError> {
        let (group, version) = split_api_version(str_or_empty(&object["apiVersion"]));
        let namespace = get_metadata_string(object, "namespace")?;
        let name = get_metadata_string(object, "name")?;
        let name_prefix = get_metadata_string(object, "generateName")?;
        let mut key = ResourceKey::new(group, str_or_empty(&object["kind"]), namespace, name);
        if name.is_empty() {
            if !is_hook || name_prefix.is_empty() {
                return Err(ManifestError::MissingName);
            }
            key.name = self.generate_hook_name(name_prefix, object);
        }

        let versions = self.list_known_versions(&key);
        let api_resource = versions
            .iter()
            .find(|resource| resource.version == version)
            .copied();
        let is_namespaced = api_resource
            .or(versions.first().copied())
            .map(|resource| resource.is_namespaced);
        if is_namespaced == Some(false) {
            key.namespace.clear();
        } else if key.namespace.is_empty() {
            key.namespace
                .clone_from(&self.context.spec.raw.destination.namespace);
        }
        if is_namespaced == Some(true) && key.namespace.is_empty() {
            return Err(ManifestError::MissingNamespace);
        }
        if !is_valid_path_segment(&key.name) || !is_valid_path_segment(&key.namespace) {
            return Err(ManifestError::InvalidName);
        }

        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.insert("name".into(), key.name.clone().into());
            metadata.insert("namespace".into(), key.namespace.clone().into());
            metadata.retain(|field, value| field != "generateName" && *value != "");
        }
        Ok(ResourceIdentity {
            key,
            api_resource: api_resource.cloned(),
        })
    }

    /// The name is deterministic, so that the inventory can record the hook before it is created.
    fn generate_hook_name(&self, prefix: &str, object: &Value) -> String {
        let digest = compute_stable_digest(&format!(
            "{}{}{}",
            self.context.id, self.source_digest, object["spec"]
        ));
        format!(
            "{}{}",
            truncate_bytes(prefix, MAX_GENERATED_PREFIX_BYTES),
            &digest[..GENERATED_SUFFIX_LENGTH]
        )
    }

    /// Lists the versions of the kind of `key` that are served, and then those that the render defines.
    fn list_known_versions(&self, key: &ResourceKey) -> Vec<&Arc<ApiResource>> {
        let defined = self.defined_resources.iter().filter(|defined| {
            (defined.group.as_str(), defined.kind.as_str()) == key.group_kind()
                && !self.conflicts_with_discovery(defined)
        });
        self.discovery
            .list_versions(&key.group, &key.kind)
            .iter()
            .chain(defined)
            .collect()
    }

    /// A rendered definition may add a version, but must not give another kind or scope to a served URL.
    fn conflicts_with_discovery(&self, defined: &ApiResource) -> bool {
        self.discovery
            .iter_preferred()
            .find(|served| served.group == defined.group && served.plural == defined.plural)
            .is_some_and(|served| {
                served.kind != defined.kind || served.is_namespaced != defined.is_namespaced
            })
    }
}

/// Moves each Namespace and CustomResourceDefinition forward to the first resource that needs it.
fn advance_prerequisites(desired: &mut DesiredState) {
    let mut prerequisites = Vec::new();
    for resource in &desired.resources {
        let stage = resource.first_stage();
        prerequisites.push((
            ResourceKey::new("", "Namespace", "", &resource.key.namespace),
            stage,
        ));
        if let Some(api_resource) = &resource.api_resource {
            let name = format!("{}.{}", api_resource.plural, api_resource.group);
            prerequisites.push((
                ResourceKey::new(
                    "apiextensions.k8s.io",
                    "CustomResourceDefinition",
                    "",
                    &name,
                ),
                stage,
            ));
        }
    }
    for (key, stage) in prerequisites {
        if let Some(index) = desired.find_index(&key) {
            desired.resources[index].advance_to_stage(stage);
        }
    }
}

/// Kubernetes fills in the rules of an aggregated ClusterRole, and would overwrite even an empty list.
fn remove_aggregated_rules(cluster_role: &mut Value) {
    if cluster_role["aggregationRule"].is_object()
        && let Some(fields) = cluster_role.as_object_mut()
    {
        fields.remove("rules");
    }
}

fn extend_job_ttl(job: &mut Value) {
    if let Some(ttl) = job.pointer_mut("/spec/ttlSecondsAfterFinished")
        && let Some(seconds) = ttl.as_i64()
    {
        *ttl = seconds.max(MIN_HOOK_TTL_SECONDS).into();
    }
}

fn get_metadata_string<'a>(
    object: &'a Value,
    field: &'static str,
) -> Result<&'a str, ManifestError> {
    match &object["metadata"][field] {
        Value::Null => Ok(""),
        Value::String(text) => Ok(text),
        _ => Err(ManifestError::NonStringMetadata(field)),
    }
}

fn is_valid_path_segment(name: &str) -> bool {
    !name.contains(['/', '%']) && !matches!(name, "." | "..")
}

fn format_location(manifest: &Manifest) -> String {
    match manifest.line {
        0 => manifest.file.to_string(),
        line => format!("{}:{line}", manifest.file),
    }
}
