//! Chooses a Vault path and manifest edits for each sensitive value, or else a manual step.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use k8s_openapi::api::core::v1::Container;
use keymount_env::has_reference;
use keymount_guard::{Finding, FindingLocation, Leak, LeakLocation, Rule, find_leaks};
use keymount_plan::inject::iter_exec_commands;
use serde_json::Value;

use super::config_map_consumers::{ConfigMapConsumers, ConsumerEdit};
use super::containers::{ContainerInstance, ContainerLocation};
use super::literal::{extend_secret_range, select_replaced_parts};
use super::manifest_index::{ManifestIndex, SourceObject, is_rendered};
use super::manual_reason::ManualReason;

/// The fields of a container in which `keymount-env` is certain to resolve a reference.
const RESOLVED_FIELDS: [&str; 6] = [
    "env",
    "command",
    "args",
    "livenessProbe",
    "readinessProbe",
    "startupProbe",
];

/// The path components that KV v2 reserves for its own endpoints.
const RESERVED_KV_COMPONENTS: [&str; 6] = [
    "data", "metadata", "subkeys", "delete", "undelete", "destroy",
];

/// Where extracted values are stored.
pub(crate) struct ExtractOptions {
    /// Values are stored at `<prefix>/<namespace>/<name>`.
    pub prefix: String,
    /// The namespace of objects that specify none.
    pub namespace: String,
}

/// All leaks in one string of a manifest.
pub(super) struct LeakSite {
    manifest_index: usize,
    /// It is never empty.
    pub(super) leaks: Vec<Leak>,
}

/// The move of one [`LeakSite`] to Vault.
pub(super) struct SecretExtraction {
    pub(super) site: LeakSite,
    pub(super) source_index: usize,
    pub(super) vault_path: String,
    pub(super) values: Vec<KvEntry>,
    pub(super) change: ManifestChange,
}

/// A key and value to store in Vault.
pub(super) struct KvEntry {
    pub(super) key: String,
    pub(super) value: String,
}

pub(super) enum ManifestChange {
    /// Removes the key from its ConfigMap, and gives each consumer a reference.
    RemoveConfigMapKey(Vec<ConsumerEdit>),
    /// Replaces parts of a container's string with references. There is one range for each value.
    ReplaceLiteral {
        container: ContainerLocation,
        ranges: Vec<Range<usize>>,
    },
}

#[derive(Default)]
pub(super) struct ExtractionSet {
    pub(super) automatic: Vec<SecretExtraction>,
    /// The values that cannot be moved. Each finding's message is the manual step.
    pub(super) manual: Vec<Finding>,
}

impl LeakSite {
    /// Returns the first leak. All leaks of a site have the same pointer.
    pub(super) fn first_leak(&self) -> &Leak {
        &self.leaks[0]
    }

    pub(super) fn create_finding(&self, message: String) -> Finding {
        let leak = self.first_leak();
        FindingLocation::new(self.manifest_index, &leak.pointer, &leak.key)
            .create_error(Rule::SensitiveValue, message)
            .with_secret(leak.range.start, leak.secret.clone())
    }
}

impl SecretExtraction {
    /// Iterates over the reference to each of `values`.
    pub(super) fn iter_references(&self) -> impl Iterator<Item = String> {
        self.values
            .iter()
            .map(|entry| format_reference(&self.vault_path, &entry.key))
    }

    /// Returns the containers that receive a reference.
    pub(super) fn list_containers(&self) -> Vec<&ContainerLocation> {
        match &self.change {
            ManifestChange::RemoveConfigMapKey(edits) => {
                edits.iter().map(|edit| &edit.container).collect()
            }
            ManifestChange::ReplaceLiteral { container, .. } => vec![container],
        }
    }
}

impl ExtractionSet {
    pub(super) fn add_manual_step(&mut self, site: &LeakSite, reason: ManualReason) {
        self.manual.push(site.create_finding(reason.to_string()));
    }
}

/// Classifies every unwaived sensitive value in scope as automatic or manual.
pub(super) fn find_extractions(index: &ManifestIndex, options: &ExtractOptions) -> ExtractionSet {
    let consumers = ConfigMapConsumers::new(index);
    let mut extractions = ExtractionSet::default();
    for (source_index, source) in index.sources.iter().enumerate() {
        if !index.is_in_scope(&source.file) {
            continue;
        }
        for site in find_leak_sites(index, source.manifest_index) {
            let mut manifests = source.instances.iter().chain([&source.manifest_index]);
            if manifests
                .any(|manifest_index| index.is_waived(*manifest_index, &site.first_leak().key))
            {
                continue;
            }
            let vault_path = format_vault_path(index, source, options);
            match plan_change(index, &consumers, source_index, &site, &vault_path) {
                Ok((values, change)) => {
                    extractions.automatic.push(SecretExtraction {
                        site,
                        source_index,
                        vault_path,
                        values,
                        change,
                    });
                }
                Err(reason) => extractions.add_manual_step(&site, reason),
            }
        }
    }
    report_rendered_values(index, &mut extractions);
    qualify_colliding_keys(index, &mut extractions.automatic);
    exclude_conflicting_values(&mut extractions);
    extractions
}

fn find_leak_sites(index: &ManifestIndex, manifest_index: usize) -> Vec<LeakSite> {
    find_leaks(&index.get_manifest(manifest_index).object)
        .chunk_by(|left, right| left.pointer == right.pointer)
        .map(|leaks| LeakSite {
            manifest_index,
            leaks: leaks.to_vec(),
        })
        .collect()
}

fn format_reference(vault_path: &str, key: &str) -> String {
    format!("${{vault:{vault_path}#{key}}}")
}

/// Converts `name` to a path component or key that has no special meaning in a reference.
fn sanitize_name(name: &str) -> String {
    let name = name.replace(
        |character: char| !character.is_ascii_alphanumeric() && !"_.-".contains(character),
        "_",
    );
    if name.trim_matches('.').is_empty() {
        format!("_{name}")
    } else {
        name
    }
}

fn format_vault_path(
    index: &ManifestIndex,
    source: &SourceObject,
    options: &ExtractOptions,
) -> String {
    let namespace = match index.find_common_namespace(source) {
        Some("") => sanitize_name(&options.namespace),
        Some(namespace) if RESERVED_KV_COMPONENTS.contains(&namespace) => format!("_{namespace}"),
        Some(namespace) => sanitize_name(namespace),
        None => "shared".into(),
    };
    let metadata = &source.manifest.object["metadata"];
    let name = metadata["name"]
        .as_str()
        .or(metadata["generateName"].as_str())
        .unwrap_or_default();
    format!("{}/{namespace}/{}", options.prefix, sanitize_name(name))
}

/// Returns the values to store for `site`, and the change that replaces them in the manifests.
fn plan_change(
    index: &ManifestIndex,
    consumers: &ConfigMapConsumers,
    source_index: usize,
    site: &LeakSite,
    vault_path: &str,
) -> Result<(Vec<KvEntry>, ManifestChange), ManualReason> {
    let source = &index.sources[source_index];
    let leak = site.first_leak();
    match leak.location {
        LeakLocation::ConfigMapFile => return Err(ManualReason::InsideFile),
        LeakLocation::Script => return Err(ManualReason::InsideScript),
        _ => {}
    }
    let text = source
        .manifest
        .object
        .pointer(&leak.pointer)
        .and_then(Value::as_str)
        .ok_or(ManualReason::NotString)?;
    if leak.location != LeakLocation::ConfigMapValue {
        return plan_literal_change(index, source_index, site, text);
    }
    if has_reference(text) {
        return Err(ManualReason::ConfigMapValueWithReference);
    }
    let key = sanitize_name(&leak.key);
    let edits = consumers.plan_edits(source, &leak.key, &format_reference(vault_path, &key))?;
    Ok((
        vec![KvEntry {
            key,
            value: text.into(),
        }],
        ManifestChange::RemoveConfigMapKey(edits),
    ))
}

/// Plans the change for the variable or argument `text`.
fn plan_literal_change(
    index: &ManifestIndex,
    source_index: usize,
    site: &LeakSite,
    text: &str,
) -> Result<(Vec<KvEntry>, ManifestChange), ManualReason> {
    let leak = site.first_leak();
    let container = ContainerLocation::find_enclosing(source_index, &leak.pointer)
        .ok_or(ManualReason::OutsideContainer)?;
    let relative_pointer = &leak.pointer[container.pointer.len()..];
    let field = relative_pointer.split('/').nth(1).unwrap_or_default();
    if !RESOLVED_FIELDS.contains(&field) {
        return Err(ManualReason::OutsideContainer);
    }
    container.check_accepts_references(index)?;
    let instances = container.list_instances(index);
    if !instances
        .iter()
        .all(|instance| contains_literal(instance.container, leak, text))
    {
        return Err(ManualReason::OverriddenByOverlay);
    }
    let is_variable = leak.location == LeakLocation::Variable;
    if is_variable {
        container.check_variable_unused_by_kubelet(index, &leak.key)?;
    }

    let secret_ranges: Vec<_> = site
        .leaks
        .iter()
        .map(|leak| extend_secret_range(text, leak.range.clone()))
        .collect();
    let parts = select_replaced_parts(text, &secret_ranges, is_variable, &|name| {
        may_be_defined(&instances, name)
    });
    if parts.is_empty() || parts.iter().any(|part| part.value.contains("${vault:")) {
        return Err(ManualReason::MixedWithReferences);
    }

    let base_key = if is_variable {
        sanitize_name(&leak.key)
    } else {
        sanitize_name(&format!("{}{relative_pointer}", container.get_name(index)).replace('/', "."))
    };
    let mut values = Vec::new();
    let mut ranges = Vec::new();
    for (part_index, part) in parts.into_iter().enumerate() {
        let key = if part_index == 0 {
            base_key.clone()
        } else {
            format!("{base_key}.{}", part_index + 1)
        };
        values.push(KvEntry {
            key,
            value: part.value,
        });
        ranges.push(part.range);
    }
    Ok((values, ManifestChange::ReplaceLiteral { container, ranges }))
}

/// Returns whether `container` still has `text` as the variable or as an argument of `leak`.
fn contains_literal(container: &Container, leak: &Leak, text: &str) -> bool {
    if leak.location == LeakLocation::Variable {
        let mut variables = container.env.iter().flatten();
        return variables
            .any(|variable| variable.name == leak.key && variable.value.as_deref() == Some(text));
    }
    let arguments = container.command.iter().chain(&container.args).flatten();
    let exec_arguments = iter_exec_commands(container).flat_map(|command| command.arguments);
    arguments
        .chain(exec_arguments)
        .any(|argument| argument == text)
}

/// Returns whether kubelet may expand `$(name)` in one of `instances`. Services and `envFrom`
/// define names that the manifest does not show.
fn may_be_defined(instances: &[ContainerInstance], name: &str) -> bool {
    let is_service_variable = name.contains("_SERVICE_") || name.contains("_PORT");
    is_service_variable
        || instances
            .iter()
            .map(|instance| instance.container)
            .any(|container| {
                container.env_from.is_some()
                    || container
                        .env
                        .iter()
                        .flatten()
                        .any(|variable| variable.name == name)
            })
}

/// Adds a manual step for each value that is in a render's output but in no source file in scope.
fn report_rendered_values(index: &ManifestIndex, extractions: &mut ExtractionSet) {
    for (manifest_index, manifest) in index.tree.entries.iter().enumerate() {
        let application = manifest.origin.application.as_ref();
        let is_in_scope = index.is_in_scope(&manifest.file)
            || application.is_some_and(|application| index.is_in_scope(&application.file));
        if !is_rendered(manifest) || !is_in_scope {
            continue;
        }
        let leaks_by_source: Vec<_> = index
            .iter_sources(manifest_index)
            .map(|source| (source, find_leaks(&source.manifest.object)))
            .collect();
        for site in find_leak_sites(index, manifest_index) {
            let leak = site.first_leak();
            if index.is_waived(manifest_index, &leak.key) {
                continue;
            }
            let is_same_leak = |other: &Leak| other.key == leak.key && other.secret == leak.secret;
            let reason = match leaks_by_source
                .iter()
                .find(|(_, leaks)| leaks.iter().any(is_same_leak))
            {
                Some((source, _)) if index.is_in_scope(&source.file) => continue,
                Some(_) => ManualReason::SourceOutOfScope,
                None if leak.location == LeakLocation::ConfigMapFile => ManualReason::InsideFile,
                None if manifest.origin.is_chart() => ManualReason::RenderedByChart,
                None => ManualReason::GeneratedByKustomization,
            };
            extractions.add_manual_step(&site, reason);
        }
    }
}

/// The first extraction that uses a key of a Vault path.
struct KeyOwner<'a> {
    source_index: usize,
    kind: &'a str,
    value: String,
}

/// Prefixes a container's key with the container's name, if the key has another value in the same
/// object or in an object of another kind. Objects of the same kind are separate environments.
fn qualify_colliding_keys(index: &ManifestIndex, extractions: &mut [SecretExtraction]) {
    // ConfigMap keys come first, so that they keep their names.
    extractions.sort_by_key(|extraction| {
        matches!(extraction.change, ManifestChange::ReplaceLiteral { .. })
    });
    let mut owners = HashMap::new();
    for extraction in extractions {
        let source_index = extraction.source_index;
        let kind = index.sources[source_index].manifest.kind();
        for entry in &mut extraction.values {
            let owner = owners
                .entry((extraction.vault_path.clone(), entry.key.clone()))
                .or_insert_with(|| KeyOwner {
                    source_index,
                    kind,
                    value: entry.value.clone(),
                });
            if let ManifestChange::ReplaceLiteral { container, .. } = &extraction.change
                && owner.value != entry.value
                && (owner.source_index == source_index || owner.kind != kind)
            {
                entry.key = format!("{}.{}", sanitize_name(container.get_name(index)), entry.key);
            }
        }
    }
}

/// Replaces the extractions that would store different values under one key with manual steps.
fn exclude_conflicting_values(extractions: &mut ExtractionSet) {
    let candidates = std::mem::take(&mut extractions.automatic);
    let mut values_by_reference: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for extraction in &candidates {
        for (reference, entry) in extraction.iter_references().zip(&extraction.values) {
            values_by_reference
                .entry(reference)
                .or_default()
                .insert(&entry.value);
        }
    }
    values_by_reference.retain(|_, values| values.len() > 1);
    let conflicts: BTreeSet<String> = values_by_reference.into_keys().collect();

    for extraction in candidates {
        if extraction
            .iter_references()
            .any(|reference| conflicts.contains(&reference))
        {
            let reason = ManualReason::ConflictingValue {
                vault_path: extraction.vault_path,
            };
            extractions.add_manual_step(&extraction.site, reason);
        } else {
            extractions.automatic.push(extraction);
        }
    }
}
