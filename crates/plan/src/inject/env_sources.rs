//! The ConfigMaps and Secrets from which a container takes variables.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvFromSource, EnvVar};

/// The kind of an object that supplies variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceKind {
    /// A ConfigMap.
    ConfigMap,
    /// A Secret.
    Secret,
}

/// The data of each existing ConfigMap and Secret that a pod refers to, by kind and name.
pub type SourceObjects = BTreeMap<(SourceKind, String), BTreeMap<String, String>>;

/// A container's reference to a ConfigMap or Secret.
#[derive(Clone, Copy)]
pub struct EnvSource<'a> {
    /// The kind of the object.
    pub kind: SourceKind,
    /// The name of the object.
    pub name: &'a String,
    /// Whether the pod can start without the object.
    pub optional: bool,
}

impl<'a> EnvSource<'a> {
    fn new(kind: SourceKind, name: &'a String, optional: Option<bool>) -> Self {
        Self {
            kind,
            name,
            optional: optional == Some(true),
        }
    }

    fn from_env_from(source: &'a EnvFromSource) -> Option<Self> {
        if let Some(config_map) = &source.config_map_ref {
            return Some(Self::new(
                SourceKind::ConfigMap,
                &config_map.name,
                config_map.optional,
            ));
        }
        let secret = source.secret_ref.as_ref()?;
        Some(Self::new(SourceKind::Secret, &secret.name, secret.optional))
    }

    pub(super) fn get_data(self, sources: &SourceObjects) -> Option<&BTreeMap<String, String>> {
        sources.get(&(self.kind, self.name.clone()))
    }
}

/// The `configMapKeyRef` or `secretKeyRef` of a variable.
pub(super) struct KeySelector<'a> {
    pub(super) source: EnvSource<'a>,
    key: &'a str,
}

impl<'a> KeySelector<'a> {
    pub(super) fn from_variable(variable: &'a EnvVar) -> Option<Self> {
        let value_from = variable.value_from.as_ref()?;
        if let Some(selector) = &value_from.config_map_key_ref {
            let source = EnvSource::new(SourceKind::ConfigMap, &selector.name, selector.optional);
            return Some(Self {
                source,
                key: &selector.key,
            });
        }
        let selector = value_from.secret_key_ref.as_ref()?;
        let source = EnvSource::new(SourceKind::Secret, &selector.name, selector.optional);
        Some(Self {
            source,
            key: &selector.key,
        })
    }

    pub(super) fn get_value<'s>(&self, sources: &'s SourceObjects) -> Option<&'s str> {
        self.source
            .get_data(sources)?
            .get(self.key)
            .map(String::as_str)
    }
}

/// A variable that `envFrom` defines.
pub(super) struct ImportedVariable<'a> {
    pub(super) source_kind: SourceKind,
    pub(super) name: String,
    pub(super) value: &'a str,
}

/// Iterates over the objects that `container` refers to in `envFrom` and then in `env`.
pub fn iter_env_sources(container: &Container) -> impl Iterator<Item = EnvSource<'_>> {
    let imported = container
        .env_from
        .iter()
        .flatten()
        .filter_map(EnvSource::from_env_from);
    let selectors = container
        .env
        .iter()
        .flatten()
        .filter_map(KeySelector::from_variable);
    imported.chain(selectors.map(|selector| selector.source))
}

/// Iterates over the names and values of the variables that `container` takes from `sources`.
pub fn iter_sourced_variables<'a>(
    container: &'a Container,
    sources: &'a SourceObjects,
) -> impl Iterator<Item = (String, &'a str)> {
    let imported =
        iter_imported_variables(container, sources).map(|variable| (variable.name, variable.value));
    let selected = container.env.iter().flatten().filter_map(|variable| {
        let value = KeySelector::from_variable(variable)?.get_value(sources)?;
        Some((variable.name.clone(), value))
    });
    imported.chain(selected)
}

/// Iterates over the variables that `envFrom` defines, in order.
pub(super) fn iter_imported_variables<'a>(
    container: &'a Container,
    sources: &'a SourceObjects,
) -> impl Iterator<Item = ImportedVariable<'a>> {
    let imports = container.env_from.iter().flatten().filter_map(|env_from| {
        let source = EnvSource::from_env_from(env_from)?;
        let prefix = env_from.prefix.as_deref().unwrap_or_default();
        let variables =
            source
                .get_data(sources)?
                .iter()
                .map(move |(key, value)| ImportedVariable {
                    source_kind: source.kind,
                    name: format!("{prefix}{key}"),
                    value,
                });
        Some(variables)
    });
    imports.flatten()
}
