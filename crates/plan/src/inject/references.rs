//! Finds the references that a container's processes will receive, by expanding its variables as
//! kubelet does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{Container, EnvVar};
use keymount_env::{TextSegment, is_reference, split_inline_references, split_variable_value};
use regex::Regex;

pub use super::env_sources::{
    EnvSource, SourceKind, SourceObjects, iter_env_sources, iter_sourced_variables,
};
use super::env_sources::{KeySelector, iter_imported_variables};
use super::pod::iter_exec_commands;
use crate::error::{Error, ErrorReason, InjectionError};
use crate::pod_info::PodInfo;
use crate::reference::VaultReference;
use crate::variables::ContainerReferences;

/// Variables can grow exponentially by including each other. No process can receive this much.
const MAX_CONTAINER_EXPANSION_BYTES: usize = 8 << 20;
pub(super) const MAX_POD_EXPANSION_BYTES: usize = 4 * MAX_CONTAINER_EXPANSION_BYTES;

/// The placeholder for a value that only kubelet knows. No real variable can contain NUL.
const UNKNOWN_VALUE: &str = "\0";

static REFERENCE_WITHOUT_KEY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(>>)?vault:[A-Za-z][\w.-]*/[^#]*$|\$\{(>>)?vault:[A-Za-z][\w.-]*/[^#{}]*\}")
        .expect("the pattern is valid")
});
static TRANSIT_CIPHERTEXT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("^vault:v[0-9]+:").expect("the pattern is valid"));

/// The result of scanning one container.
#[derive(Default)]
pub struct ReferenceScan {
    /// The references to resolve for the container.
    pub container_references: ContainerReferences,
    /// The new values of variables that must be rewritten as `${vault:…}`. Kubelet substitutes
    /// them into other text, where the end of a bare reference could not be found.
    pub(super) delimited_variables: BTreeMap<VariableLocation, String>,
    /// The names in `$(NAME)` expressions that kubelet will not expand.
    pub undefined_names: BTreeSet<String>,
    /// The variables that contain transit ciphertext, which bank-vaults could decrypt.
    pub ciphertext_variables: Vec<String>,
    /// The number of bytes that were copied from sources or substituted.
    pub(super) expanded_bytes: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct VariableLocation {
    /// The index in `env`, or `None` for a variable from `envFrom`.
    pub(super) env_index: Option<usize>,
    pub(super) name: String,
}

struct ExpandedVariable {
    value: String,
    /// The index in `env`, or `None` for a variable from `envFrom`.
    env_index: Option<usize>,
    /// The kind of object that stores the value, or `None` if the value is in the pod's spec.
    source_kind: Option<SourceKind>,
}

/// Finds and validates the references in the variables, arguments, probes and hooks of `container`.
pub fn scan_container(
    container: &Container,
    sources: &SourceObjects,
    pod: &PodInfo,
) -> Result<ReferenceScan, Error> {
    let mut scanner = ContainerScanner {
        container,
        pod,
        variables: BTreeMap::new(),
        scan: ReferenceScan::default(),
    };
    scanner.define_variables(sources)?;
    // Commands are scanned before variables, because expansion can add delimiters to a variable.
    scanner.scan_commands()?;
    scanner.scan_variables()?;
    Ok(scanner.scan)
}

struct ContainerScanner<'a> {
    container: &'a Container,
    pod: &'a PodInfo,
    /// The variables that are defined so far.
    variables: BTreeMap<String, ExpandedVariable>,
    scan: ReferenceScan,
}

impl ContainerScanner<'_> {
    /// Defines the variables of `envFrom` and then those of `env`, in kubelet's order.
    fn define_variables(&mut self, sources: &SourceObjects) -> Result<(), Error> {
        for imported in iter_imported_variables(self.container, sources) {
            let size = size_of::<ExpandedVariable>() + imported.name.len() + imported.value.len();
            self.scan
                .add_expanded_bytes(size)
                .map_err(|reason| self.build_error("envFrom", reason))?;
            let variable = ExpandedVariable {
                value: imported.value.into(),
                env_index: None,
                source_kind: Some(imported.source_kind),
            };
            self.variables.insert(imported.name, variable);
        }
        for (index, variable) in self.container.env.iter().flatten().enumerate() {
            let value = self
                .resolve_value(variable, sources)
                .map_err(|reason| self.build_error(&variable.name, reason))?;
            let Some(value) = value else { continue };
            let source_kind =
                KeySelector::from_variable(variable).map(|selector| selector.source.kind);
            self.variables.insert(
                variable.name.clone(),
                ExpandedVariable {
                    value,
                    env_index: Some(index),
                    source_kind,
                },
            );
        }
        Ok(())
    }

    /// Returns the value of `variable`, or `None` if its optional source is absent.
    fn resolve_value(
        &mut self,
        variable: &EnvVar,
        sources: &SourceObjects,
    ) -> Result<Option<String>, InjectionError> {
        let Some(value_from) = &variable.value_from else {
            return self
                .expand_variables(variable.value.as_deref().unwrap_or_default())
                .map(Some);
        };
        let value = if let Some(selector) = KeySelector::from_variable(variable) {
            match selector.get_value(sources) {
                Some(value) => {
                    self.scan.add_expanded_bytes(value.len())?;
                    value
                }
                None if selector.source.optional => return Ok(None),
                None => UNKNOWN_VALUE,
            }
        } else {
            match value_from
                .field_ref
                .as_ref()
                .map(|field| field.field_path.as_str())
            {
                Some("metadata.namespace") => &self.pod.namespace,
                Some("spec.serviceAccountName") => &self.pod.service_account,
                _ => UNKNOWN_VALUE,
            }
        };
        Ok(Some(value.to_owned()))
    }

    fn scan_commands(&mut self) -> Result<(), Error> {
        let container = self.container;
        for (field, arguments) in [("command", &container.command), ("args", &container.args)] {
            for argument in arguments.iter().flatten() {
                self.expand_and_scan_argument(argument)
                    .map_err(|reason| self.build_error(field, reason))?;
            }
        }
        for command in iter_exec_commands(container) {
            for argument in command.arguments {
                let result = if command.is_probe {
                    self.expand_and_scan_argument(argument)
                } else {
                    self.scan_argument(argument)
                };
                result.map_err(|reason| self.build_error(command.field, reason))?;
            }
        }
        Ok(())
    }

    fn expand_and_scan_argument(&mut self, argument: &str) -> Result<(), ErrorReason> {
        let expanded = self.expand_variables(argument)?;
        self.scan_argument(&expanded)
    }

    fn scan_argument(&mut self, argument: &str) -> Result<(), ErrorReason> {
        self.scan
            .add_references(&split_inline_references(argument.as_bytes()), self.pod)
    }

    fn scan_variables(&mut self) -> Result<(), Error> {
        for (name, variable) in &self.variables {
            self.scan
                .add_variable(name, variable, self.pod)
                .map_err(|reason| self.build_error(name, reason))?;
        }
        // `vault:login` also sets `VAULT_ADDR`, unless the container defines it.
        let found = &mut self.scan.container_references;
        if found.references.contains("vault:login") && self.variables.contains_key("VAULT_ADDR") {
            found.declared_names.insert("VAULT_ADDR".to_owned());
        }
        Ok(())
    }

    /// Expands `text` by kubelet's rules: `$$` becomes `$`, and `$(NAME)` is unchanged unless
    /// `NAME` is already defined.
    fn expand_variables(&mut self, mut text: &str) -> Result<String, InjectionError> {
        let mut expanded = String::new();
        // No `$(` after the last `)` is closed. Searching from each one would take quadratic time.
        let unclosed_suffix_length = text.len() - text.rfind(')').unwrap_or(0);
        while let Some((before, after)) = text.split_once('$') {
            expanded += before;
            if let Some(expression) = after.strip_prefix('(')
                && expression.len() >= unclosed_suffix_length
                && let Some((name, rest)) = expression.split_once(')')
            {
                expanded += &self.substitute_variable(name)?;
                text = rest;
            } else {
                expanded.push('$');
                text = after.trim_prefix('$');
            }
        }
        Ok(expanded + text)
    }

    /// Returns the text that replaces `$(name)`.
    fn substitute_variable(&mut self, name: &str) -> Result<String, InjectionError> {
        let Some(variable) = self.variables.get_mut(name) else {
            self.scan.undefined_names.insert(name.to_owned());
            return Ok(format!("$({name})"));
        };
        self.scan.add_expanded_bytes(variable.value.len())?;
        if is_reference(variable.value.as_bytes()) {
            variable.value = delimit_reference(&variable.value)?;
            let location = VariableLocation {
                env_index: variable.env_index,
                name: name.to_owned(),
            };
            self.scan
                .delimited_variables
                .insert(location, escape_expansion(&variable.value));
        }
        Ok(match variable.source_kind {
            // References are copied to the pod's spec, so they must not include stored text.
            Some(_) => redact_literals(&variable.value),
            None => variable.value.clone(),
        })
    }

    fn build_error(&self, field: &str, reason: impl Into<ErrorReason>) -> Error {
        Error::new(
            format!("container {:?}, {field}", self.container.name),
            reason,
        )
    }
}

impl ReferenceScan {
    fn add_expanded_bytes(&mut self, byte_count: usize) -> Result<(), InjectionError> {
        self.expanded_bytes += byte_count;
        if self.expanded_bytes > MAX_CONTAINER_EXPANSION_BYTES {
            return Err(InjectionError::ContainerExpansionTooLarge {
                max_bytes: MAX_CONTAINER_EXPANSION_BYTES,
            });
        }
        Ok(())
    }

    fn add_variable(
        &mut self,
        name: &str,
        variable: &ExpandedVariable,
        pod: &PodInfo,
    ) -> Result<(), ErrorReason> {
        let segments = split_variable_value(variable.value.as_bytes());
        if variable.source_kind == Some(SourceKind::Secret)
            && segments.iter().any(is_write_with_body)
        {
            return Err(InjectionError::RequestBodyFromSecret.into());
        }
        if REFERENCE_WITHOUT_KEY.is_match(&variable.value) {
            return Err(InjectionError::ReferenceWithoutKey.into());
        }
        if TRANSIT_CIPHERTEXT.is_match(&variable.value) {
            self.ciphertext_variables.push(name.to_owned());
        }
        self.add_references(&segments, pod)
    }

    fn add_references(
        &mut self,
        segments: &[TextSegment],
        pod: &PodInfo,
    ) -> Result<(), ErrorReason> {
        for segment in segments {
            let TextSegment::Reference(reference) = segment else {
                continue;
            };
            let reference = String::from_utf8_lossy(reference).into_owned();
            if reference.contains(UNKNOWN_VALUE) {
                return Err(InjectionError::UnknownVariableInReference.into());
            }
            VaultReference::parse(&reference, pod)?;
            self.container_references.references.insert(reference);
        }
        Ok(())
    }
}

fn is_write_with_body(segment: &TextSegment) -> bool {
    match segment {
        TextSegment::Reference(reference) => {
            reference.starts_with(b">>")
                && reference.iter().filter(|byte| **byte == b'#').count() > 1
        }
        TextSegment::Literal(_) => false,
    }
}

/// Encloses a bare `reference` in `${` and `}`.
fn delimit_reference(reference: &str) -> Result<String, InjectionError> {
    let delimited = format!("${{{reference}}}");
    let expected = TextSegment::Reference(reference.as_bytes());
    if split_inline_references(delimited.as_bytes()).get(1) != Some(&expected) {
        return Err(InjectionError::UnbalancedBraces);
    }
    Ok(delimited)
}

/// Replaces everything in `value` but its inline references with [`UNKNOWN_VALUE`].
fn redact_literals(value: &str) -> String {
    split_inline_references(value.as_bytes())
        .into_iter()
        .map(|segment| match segment {
            TextSegment::Reference(reference) => {
                format!("${{{}}}", String::from_utf8_lossy(reference))
            }
            TextSegment::Literal(_) => UNKNOWN_VALUE.to_owned(),
        })
        .collect()
}

/// Escapes `text`, so that kubelet's expansion of the result is `text`.
pub fn escape_expansion(text: &str) -> String {
    if text.contains("$$") || text.contains("$(") {
        text.replace('$', "$$")
    } else {
        text.to_owned()
    }
}
