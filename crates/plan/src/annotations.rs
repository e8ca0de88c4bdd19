//! Reads and validates a pod's annotations, in the dialects of keymount, the Vault Agent Injector
//! and bank-vaults.

mod rules;

use std::collections::{BTreeMap, BTreeSet};

use keymount_common::text;

use self::rules::AnnotationRule;
use crate::error::{AnnotationError, Error, ErrorReason, FieldContext};
use crate::warnings::warn_unknown_name;

/// The Vault Agent annotations that declare a secret, longest first where one is a prefix of another.
const SECRET_PREFIXES: [&str; 3] = [
    "agent-inject-secret-",
    "agent-inject-template-file-",
    "agent-inject-template-",
];

/// A family of pod annotations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnnotationDialect {
    /// keymount's own annotations.
    Keymount,
    /// The annotations of the Vault Agent Injector.
    VaultAgent,
    /// The annotations of the bank-vaults webhooks.
    BankVaults,
}

impl AnnotationDialect {
    /// Every dialect.
    pub const ALL: [Self; 3] = [Self::Keymount, Self::VaultAgent, Self::BankVaults];

    /// Returns the key prefixes of this dialect, in order of precedence.
    pub fn prefixes(self) -> &'static [&'static str] {
        match self {
            Self::Keymount => &["keymount.dev/"],
            Self::VaultAgent => &["vault.hashicorp.com/"],
            Self::BankVaults => &[
                "secrets-webhook.security.bank-vaults.io/",
                "vault.security.banzaicloud.io/",
            ],
        }
    }

    /// Returns `key` without this dialect's prefix, or `None` if `key` is not in this dialect.
    pub fn strip_prefix(self, key: &str) -> Option<&str> {
        self.prefixes()
            .iter()
            .find_map(|prefix| key.strip_prefix(prefix))
    }

    /// Returns whether the annotation `key` is rejected because it requires a running agent.
    pub fn requires_agent(key: &str) -> bool {
        if let Some(name) = Self::BankVaults.strip_prefix(key) {
            return name.starts_with("vault-agent") || name.starts_with("vault-ct-");
        }
        let Some(name) = Self::VaultAgent.strip_prefix(key) else {
            return false;
        };
        rules::VAULT_AGENT_RULES
            .iter()
            .filter(|rule| rule.rejection.is_some())
            .flat_map(AnnotationRule::iter_patterns)
            .filter(|pattern| pattern.starts_with("agent-"))
            .any(|pattern| name.starts_with(pattern.trim_end_matches('*')))
    }

    fn get_rules(self) -> &'static [AnnotationRule] {
        match self {
            Self::Keymount => rules::KEYMOUNT_RULES,
            Self::VaultAgent => rules::VAULT_AGENT_RULES,
            Self::BankVaults => rules::BANK_VAULTS_RULES,
        }
    }
}

/// An annotation whose value is not blank.
#[derive(Clone, Copy)]
pub struct Annotation<'a> {
    /// The full key, with its prefix.
    pub key: &'a str,
    /// The value, with its surrounding whitespace.
    pub raw_value: &'a str,
}

impl<'a> Annotation<'a> {
    /// Returns the value without surrounding whitespace.
    pub fn value(self) -> &'a str {
        self.raw_value.trim()
    }

    /// Parses the value with `parser`, and attributes a failure to this annotation.
    pub(crate) fn parse_with<T, E: Into<ErrorReason>>(
        self,
        parser: impl FnOnce(&'a str) -> Result<T, E>,
    ) -> Result<T, Error> {
        parser(self.value()).in_field(self.key)
    }
}

/// The annotations of a pod, or the attributes of an injected volume.
#[derive(Clone, Copy)]
pub struct PodAnnotations<'a>(pub &'a BTreeMap<String, String>);

impl<'a> PodAnnotations<'a> {
    /// Returns the annotation `name` of `dialect`, unless it is absent or blank.
    pub fn get(self, dialect: AnnotationDialect, name: &str) -> Option<Annotation<'a>> {
        dialect
            .prefixes()
            .iter()
            .filter_map(|prefix| self.0.get_key_value(&format!("{prefix}{name}")))
            .map(|(key, raw_value)| Annotation { key, raw_value })
            .find(|annotation| !annotation.value().is_empty())
    }

    /// Parses the annotation `name` of `dialect` as a boolean, if it is set.
    pub fn get_bool(self, dialect: AnnotationDialect, name: &str) -> Result<Option<bool>, Error> {
        let Some(annotation) = self.get(dialect, name) else {
            return Ok(None);
        };
        annotation
            .parse_with(|value| text::parse_bool(value).ok_or(AnnotationError::InvalidBool))
            .map(Some)
    }

    /// Returns whether the boolean annotation `name` of `dialect` is set and true.
    pub fn is_enabled(self, dialect: AnnotationDialect, name: &str) -> Result<bool, Error> {
        Ok(self.get_bool(dialect, name)? == Some(true))
    }

    /// Returns whether the pod requests injection in `dialect`.
    ///
    /// `keymount.dev/inject: "false"` disables every dialect.
    pub fn requests_injection(self, dialect: AnnotationDialect) -> Result<bool, Error> {
        let has_opted_in = match self.get_bool(AnnotationDialect::Keymount, "inject")? {
            Some(false) => return Ok(false),
            Some(true) => true,
            None => false,
        };
        Ok(match dialect {
            AnnotationDialect::Keymount => has_opted_in || self.get(dialect, "class").is_some(),
            AnnotationDialect::VaultAgent => match self.get_bool(dialect, "agent-inject")? {
                Some(is_enabled) => is_enabled,
                None => has_opted_in && !list_secret_names(self).is_empty(),
            },
            AnnotationDialect::BankVaults => self.get(dialect, "vault-role").is_some(),
        })
    }

    /// Rejects the unsupported and unknown annotations of `dialect`.
    pub(crate) fn validate_dialect(
        self,
        dialect: AnnotationDialect,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        let rules = dialect.get_rules();
        let known_names: Vec<_> = rules
            .iter()
            .flat_map(AnnotationRule::iter_patterns)
            .collect();
        for (key, value) in self.0 {
            let Some(name) = dialect.strip_prefix(key) else {
                continue;
            };
            match rules.iter().find(|rule| rule.matches_name(name)) {
                Some(rule) => {
                    if let Some(advice) = rule.rejection
                        && !value.trim().is_empty()
                        && text::parse_bool(value) != Some(false)
                    {
                        return Err(Error::new(key, AnnotationError::Unsupported { advice }));
                    }
                }
                // The Vault Agent Injector ignores unknown annotations, so working pods may have typos.
                None if dialect == AnnotationDialect::VaultAgent => {
                    warn_unknown_name(warnings, "annotation", name, &known_names);
                }
                None => {
                    let suggestion =
                        text::find_closest_match(name, known_names).unwrap_or_default();
                    return Err(Error::new(key, AnnotationError::Unknown { suggestion }));
                }
            }
        }
        Ok(())
    }
}

/// Returns each `NAME` for which a Vault Agent annotation declares a path or a template.
pub fn list_secret_names(annotations: PodAnnotations<'_>) -> BTreeSet<&str> {
    annotations
        .0
        .iter()
        .filter(|(_, value)| !value.trim().is_empty())
        .filter_map(|(key, _)| AnnotationDialect::VaultAgent.strip_prefix(key))
        .filter_map(|name| {
            SECRET_PREFIXES
                .iter()
                .find_map(|prefix| name.strip_prefix(prefix))
        })
        .filter(|secret_name| !secret_name.is_empty())
        .collect()
}
