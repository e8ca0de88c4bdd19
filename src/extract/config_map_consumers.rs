//! Finds the consumers of a ConfigMap key, and the edit that gives each the same value from Vault.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, EnvVar};
use keymount_common::object::array_or_empty;
use keymount_guard::object_index::ObjectKind;
use keymount_guard::workload::Workload;
use keymount_plan::inject::iter_exec_commands;
use keymount_plan::{PodAnnotations, parse_env_from_paths};
use kube::ResourceExt;
use serde_json::Value;

use super::containers::{ContainerInstance, ContainerLocation};
use super::manifest_index::{
    ManifestIndex, SourceObject, describe_manifest, is_kustomization, is_rendered,
};
use super::manual_reason::ManualReason;
use crate::repo::read_text_lossy;

/// The change to one container that consumes a ConfigMap key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ConsumerEdit {
    pub(super) container: ContainerLocation,
    pub(super) change: EnvChange,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum EnvChange {
    /// Adds a variable of this name, which `envFrom` used to define.
    AddVariable(String),
    /// Replaces the `configMapKeyRef` of the variable at this index of `env`.
    ReplaceValueFrom(usize),
}

/// A field that refers to a ConfigMap by name.
struct ConfigMapUse<'a> {
    manifest_index: usize,
    /// The JSON pointer to `selector`, or to the name if that is a plain string.
    pointer: String,
    /// The mapping that contains the name, or null if the name is a plain string.
    selector: &'a Value,
}

/// An item of a container's `env` or `envFrom`.
struct EnvItem<'a> {
    instance: ContainerInstance<'a>,
    container_pointer: String,
    /// Whether the item is in `env`.
    is_variable: bool,
    item_index: usize,
}

/// How likely a ConfigMap is to be the one that a manifest refers to. Fields are in order of
/// weight.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MatchRank {
    is_same_render: bool,
    common_path_length: usize,
    is_same_namespace: bool,
}

pub(super) struct ConfigMapConsumers<'a> {
    index: &'a ManifestIndex<'a>,
    uses_by_name: HashMap<&'a str, Vec<ConfigMapUse<'a>>>,
    /// The manifest indexes of the ConfigMaps with each name.
    config_maps_by_name: HashMap<&'a str, Vec<usize>>,
}

impl ConfigMapUse<'_> {
    fn may_read_key(&self, key: &str) -> bool {
        if let Some(selected_key) = self.selector["key"].as_str() {
            return selected_key == key;
        }
        let items = array_or_empty(&self.selector["items"]);
        items.is_empty() || items.iter().any(|item| item["key"] == key)
    }
}

impl<'a> ConfigMapConsumers<'a> {
    pub(super) fn new(index: &'a ManifestIndex<'a>) -> Self {
        let mut consumers = Self {
            index,
            uses_by_name: HashMap::new(),
            config_maps_by_name: HashMap::new(),
        };
        for (manifest_index, manifest) in index.tree.entries.iter().enumerate() {
            if manifest.kind() == "CustomResourceDefinition" {
                continue;
            }
            // A patch or a base that has instances is represented by those.
            if !manifest.is_complete()
                && index
                    .iter_sources(manifest_index)
                    .any(|source| !source.instances.is_empty())
            {
                continue;
            }
            if manifest.kind() == "ConfigMap" && manifest.is_complete() {
                consumers
                    .config_maps_by_name
                    .entry(manifest.name())
                    .or_default()
                    .push(manifest_index);
            }
            consumers.collect_uses(manifest_index, &manifest.object, "");
        }
        consumers
    }

    /// Records the uses below `value`. Custom resources refer to ConfigMaps in many ways, but have
    /// "ConfigMap" in the name of the field or of its parent, or in a `kind`.
    fn collect_uses(&mut self, manifest_index: usize, value: &'a Value, pointer: &str) {
        let is_config_map_field = || {
            let field = pointer
                .rsplit('/')
                .find(|token| token.parse::<usize>().is_err());
            field
                .unwrap_or_default()
                .to_ascii_lowercase()
                .contains("configmap")
        };
        let mut add_use = |name: &'a str, selector| {
            let config_map_use = ConfigMapUse {
                manifest_index,
                pointer: pointer.into(),
                selector,
            };
            self.uses_by_name
                .entry(name)
                .or_default()
                .push(config_map_use);
        };
        match value {
            Value::String(name) if is_config_map_field() => add_use(name, &Value::Null),
            Value::Array(items) => {
                for (item_index, item) in items.iter().enumerate() {
                    self.collect_uses(manifest_index, item, &format!("{pointer}/{item_index}"));
                }
            }
            Value::Object(fields) => {
                if let Some(name) = value["name"].as_str()
                    && (is_config_map_field() || value["kind"] == "ConfigMap")
                {
                    add_use(name, value);
                }
                for (field_name, field) in fields {
                    self.collect_uses(manifest_index, field, &format!("{pointer}/{field_name}"));
                }
            }
            _ => {}
        }
    }

    /// Returns the manifest indexes of the best-ranked ConfigMaps that `name` can denote in the
    /// manifest at `referrer_index`.
    fn resolve_config_map(&self, name: &str, referrer_index: usize) -> Vec<usize> {
        let referrer = self.index.get_manifest(referrer_index);
        let rank_candidate = |manifest_index: &usize| {
            let config_map = self.index.get_manifest(*manifest_index);
            let is_same_namespace = referrer.namespace() == config_map.namespace();
            if !is_same_namespace
                && !referrer.namespace().is_empty()
                && !config_map.namespace().is_empty()
            {
                return None;
            }
            let components = referrer.file.iter().zip(config_map.file.iter());
            Some(MatchRank {
                is_same_render: Arc::ptr_eq(&referrer.origin, &config_map.origin),
                common_path_length: components.take_while(|(left, right)| left == right).count(),
                is_same_namespace,
            })
        };
        let candidates = self
            .config_maps_by_name
            .get(name)
            .map_or_default(Vec::as_slice);
        let Some(best_rank) = candidates.iter().filter_map(rank_candidate).max() else {
            return Vec::new();
        };
        candidates
            .iter()
            .copied()
            .filter(|candidate| rank_candidate(candidate).as_ref() == Some(&best_rank))
            .collect()
    }

    /// Returns the edits that give the consumers of `key` the `reference` instead.
    pub(super) fn plan_edits(
        &self,
        config_map: &SourceObject,
        key: &str,
        reference: &str,
    ) -> Result<Vec<ConsumerEdit>, ManualReason> {
        self.check_key_removable(config_map, key)?;
        let mut is_used = false;
        let mut instances_by_edit: BTreeMap<ConsumerEdit, BTreeSet<usize>> = BTreeMap::new();
        for &instance in &config_map.instances {
            let name = self.index.get_manifest(instance).name();
            let uses = self.uses_by_name.get(name).map_or_default(Vec::as_slice);
            for config_map_use in uses.iter().filter(|candidate| candidate.may_read_key(key)) {
                let consumer_index = config_map_use.manifest_index;
                let targets = self.resolve_config_map(name, consumer_index);
                if !targets.contains(&instance) {
                    continue;
                }
                if let Some(&other) = targets
                    .iter()
                    .find(|target| !config_map.instances.contains(target))
                {
                    return Err(ManualReason::AmbiguousConfigMap {
                        consumer: describe_manifest(self.index.get_manifest(consumer_index)),
                        other_config_map: describe_manifest(self.index.get_manifest(other)),
                    });
                }
                is_used = true;
                if let Some(edit) = self.plan_consumer_edit(config_map_use, key)? {
                    instances_by_edit
                        .entry(edit)
                        .or_default()
                        .insert(consumer_index);
                }
            }
        }
        // An interrupted run may have given the workloads their references already.
        if !is_used && !self.has_variable_with_value(reference) {
            return Err(ManualReason::NoConsumer);
        }
        for (edit, instances) in &instances_by_edit {
            edit.container.check_accepts_references(self.index)?;
            let source = &self.index.sources[edit.container.source_index];
            if *instances != source.instances {
                return Err(ManualReason::SharedConsumer {
                    consumer: describe_manifest(source.manifest),
                });
            }
        }
        Ok(instances_by_edit.into_keys().collect())
    }

    fn has_variable_with_value(&self, value: &str) -> bool {
        let workloads = self.index.workloads_by_manifest.iter().flatten();
        workloads
            .flat_map(Workload::iter_containers)
            .flat_map(|(_, container)| get_env(container))
            .any(|variable| variable.value.as_deref() == Some(value))
    }

    /// Rejects a key whose removal from its file would be ineffective, or could break a render.
    fn check_key_removable(
        &self,
        config_map: &SourceObject,
        key: &str,
    ) -> Result<(), ManualReason> {
        let index = self.index;
        index.check_editable(config_map)?;
        for &instance in &config_map.instances {
            let object = &index.get_manifest(instance).object;
            let definition_count = index
                .iter_sources(instance)
                .filter(|source| !source.manifest.object["data"][key].is_null())
                .count();
            if object["data"][key] != config_map.manifest.object["data"][key]
                || definition_count > 1
            {
                return Err(ManualReason::OverriddenByOverlay);
            }
            if object["immutable"] == true {
                return Err(ManualReason::ImmutableConfigMap);
            }
        }

        let field_paths = [
            format!("data.{key}"),
            format!("data/{key}"),
            format!("data.[{key}]"),
        ];
        let refers_to_key = |file: &Path, text: &str| {
            (is_kustomization(file) && text.contains(key))
                || field_paths.iter().any(|path| text.contains(path))
        };
        if let Some(file) = index.find_render_input(config_map, refers_to_key) {
            return Err(ManualReason::KeyUsedByRenderInput { file });
        }
        for problem in &index.tree.problems {
            if may_use_config_map(Path::new(&problem.file), config_map.manifest.name()) {
                return Err(ManualReason::UnreadableConsumerFile {
                    file: problem.file.clone(),
                });
            }
        }
        Ok(())
    }

    /// Returns the edit for one use of `key`, or `None` if another variable shadows the key.
    fn plan_consumer_edit(
        &self,
        config_map_use: &ConfigMapUse,
        key: &str,
    ) -> Result<Option<ConsumerEdit>, ManualReason> {
        let manifest = self.index.get_manifest(config_map_use.manifest_index);
        let consumer = describe_manifest(manifest);
        let Some(item) = self.find_env_item(config_map_use) else {
            if config_map_use.pointer.contains("/volumes/") {
                return Err(ManualReason::MountedAsFile { consumer });
            }
            return Err(ManualReason::UnsupportedConsumer { consumer });
        };
        let container = item.instance.container;
        let variable = match get_env(container).get(item.item_index) {
            Some(variable) if item.is_variable => variable.name.clone(),
            _ => match self.resolve_imported_name(&item, key, &consumer)? {
                Some(name) => name,
                None => return Ok(None),
            },
        };

        // Kubelet expands a probe only from values in the pod's spec, and the reference would
        // be one.
        let expression = format!("$({variable})");
        let mut probe_arguments = iter_exec_commands(container)
            .filter(|command| command.is_probe)
            .flat_map(|command| command.arguments);
        if probe_arguments.any(|argument| argument.contains(&expression)) {
            return Err(ManualReason::UsedInProbe { consumer, variable });
        }
        if is_rendered(manifest) && manifest.origin.is_chart() {
            return Err(ManualReason::ConsumerFromChart { consumer });
        }
        let Some(edit) = self.locate_edit(&item, &variable, key) else {
            return Err(ManualReason::PatchedVariables { consumer });
        };
        edit.container
            .check_variable_unused_by_kubelet(self.index, &variable)?;
        Ok(Some(edit))
    }

    /// Returns the item of a container's list that encloses `config_map_use`.
    fn find_env_item(&self, config_map_use: &ConfigMapUse) -> Option<EnvItem<'a>> {
        self.index.workloads_by_manifest[config_map_use.manifest_index]
            .iter()
            .find_map(|workload| {
                workload
                    .iter_containers()
                    .find_map(|(container_pointer, container)| {
                        let relative = config_map_use
                            .pointer
                            .strip_prefix(&container_pointer)?
                            .strip_prefix('/')?;
                        let mut tokens = relative.split('/');
                        let is_variable = tokens.next()? == "env";
                        let item_index = tokens.next()?.parse().ok()?;
                        Some(EnvItem {
                            instance: ContainerInstance {
                                workload,
                                container,
                            },
                            container_pointer,
                            is_variable,
                            item_index,
                        })
                    })
            })
    }

    /// Finds the one source object that defines `item`. Returns `None` if a patch interferes.
    fn locate_edit(&self, item: &EnvItem, variable: &str, key: &str) -> Option<ConsumerEdit> {
        let manifest = self
            .index
            .get_manifest(item.instance.workload.manifest_index);
        let plan_edit = |container: ContainerLocation| {
            let source = container.get_value(self.index);
            let change = if !item.is_variable {
                source["envFrom"].as_array()?;
                EnvChange::AddVariable(variable.to_owned())
            } else if is_rendered(manifest) {
                let env = array_or_empty(&source["env"]);
                EnvChange::ReplaceValueFrom(env.iter().position(|entry| entry["name"] == variable)?)
            } else {
                EnvChange::ReplaceValueFrom(item.item_index)
            };
            Some(ConsumerEdit { container, change })
        };
        let containers =
            ContainerLocation::find_in_sources(self.index, item.instance, &item.container_pointer);
        let mut edits = containers.into_iter().filter_map(plan_edit);
        let edit = edits.next()?;
        if edits.next().is_some() {
            return None;
        }

        let source_env = &edit.container.get_value(self.index)["env"];
        let is_effective = match edit.change {
            // A patch's variables precede those of its base, so they could not expand the new one.
            EnvChange::AddVariable(_) => {
                let env = get_env(item.instance.container);
                let first_name = env.first().map(|first| first.name.as_str());
                !is_expanded_in(env, variable) || source_env[0]["name"].as_str() == first_name
            }
            EnvChange::ReplaceValueFrom(env_index) => {
                source_env[env_index]["valueFrom"]["configMapKeyRef"]["key"] == key
            }
        };
        is_effective.then_some(edit)
    }

    /// Returns the name of the variable that `key` becomes through the `envFrom` entry `item`, or
    /// `None` if another definition overrides it.
    fn resolve_imported_name(
        &self,
        item: &EnvItem,
        key: &str,
        consumer: &str,
    ) -> Result<Option<String>, ManualReason> {
        let ContainerInstance {
            workload,
            container,
        } = item.instance;
        let imports = container.env_from.as_deref().unwrap_or_default();
        let prefix = imports
            .get(item.item_index)
            .and_then(|import| import.prefix.as_deref())
            .unwrap_or_default();
        let name = format!("{prefix}{key}");

        let env = get_env(container);
        if let Some(env_index) = env.iter().position(|variable| variable.name == name) {
            if is_expanded_in(&env[..=env_index], &name) || has_optional_source(&env[env_index]) {
                return Err(ManualReason::RedefinedVariable {
                    consumer: consumer.to_owned(),
                    variable: name,
                });
            }
            return Ok(None);
        }

        let mut unknown_import = None;
        for later in imports.iter().skip(item.item_index + 1) {
            let Some(later_key) = name.strip_prefix(later.prefix.as_deref().unwrap_or_default())
            else {
                continue;
            };
            let (kind, object_name, candidates) = if let Some(config_map) = &later.config_map_ref {
                (
                    "ConfigMap",
                    &config_map.name,
                    self.resolve_config_map(&config_map.name, workload.manifest_index),
                )
            } else if let Some(secret) = &later.secret_ref {
                let found = self.index.objects.resolve_reference(
                    ObjectKind::Secret,
                    &secret.name,
                    workload.manifest_index,
                );
                ("Secret", &secret.name, Vec::from_iter(found))
            } else {
                continue;
            };
            match self.check_key_presence(&candidates, object_name, later_key) {
                Some(true) => return Ok(None),
                Some(false) => {}
                None => unknown_import = Some(format!("{kind} {object_name}")),
            }
        }
        let env_from_paths = parse_env_from_paths(
            PodAnnotations(workload.pod.annotations()),
            &workload.get_pod_info(),
        );
        if env_from_paths.is_ok_and(|paths| !paths.is_empty()) {
            unknown_import = Some("a whole Vault path".into());
        }
        match unknown_import {
            Some(import) => Err(ManualReason::UnknownImport {
                consumer: consumer.to_owned(),
                import,
                variable: name,
            }),
            None => Ok(Some(name)),
        }
    }

    /// Returns whether the object `name` has `key`, or `None` unless all its `candidates` agree.
    fn check_key_presence(&self, candidates: &[usize], name: &str, key: &str) -> Option<bool> {
        let mut results = candidates.iter().map(|candidate| {
            Some(
                self.index
                    .objects
                    .list_keys(*candidate, name)?
                    .contains(key),
            )
        });
        let first = results.next()??;
        results.all(|result| result == Some(first)).then_some(first)
    }
}

fn get_env(container: &Container) -> &[EnvVar] {
    container.env.as_deref().unwrap_or_default()
}

/// Returns whether the value of one of `variables` contains `$(name)`.
fn is_expanded_in(variables: &[EnvVar], name: &str) -> bool {
    let expression = format!("$({name})");
    variables
        .iter()
        .filter_map(|variable| variable.value.as_ref())
        .any(|value| value.contains(&expression))
}

fn has_optional_source(variable: &EnvVar) -> bool {
    let Some(value_from) = &variable.value_from else {
        return false;
    };
    match (&value_from.secret_key_ref, &value_from.config_map_key_ref) {
        (Some(secret), _) => secret.optional == Some(true),
        (None, Some(config_map)) => config_map.optional == Some(true),
        (None, None) => false,
    }
}

/// Searches an unparsable `file`, or the templates of a chart that does not render, for signs that
/// it uses the ConfigMap `name`.
fn may_use_config_map(file: &Path, name: &str) -> bool {
    let mentions_config_map = |path: &Path| {
        let text = read_text_lossy(path);
        // "onfigMap" matches both `configMap` and `ConfigMap`.
        text.contains(name) && text.contains("onfigMap")
    };
    if file.ends_with("Chart.yaml") {
        let mut templates = ignore::Walk::new(file.with_file_name("templates")).flatten();
        templates.any(|template| mentions_config_map(template.path()))
    } else {
        mentions_config_map(file)
    }
}
