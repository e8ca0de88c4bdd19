//! Rules, and the findings that report their violations.

use std::fmt;

pub use keymount_api::application_status::Severity;
use keymount_common::text::truncate_bytes;
use serde::Serialize;

/// The maximum length of [`Finding::key`], which is that of a ConfigMap key.
const MAX_KEY_BYTES: usize = 253;

/// A rule of `keymount check`. The variant name in kebab case is the public rule id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// A ConfigMap, an environment variable or a command contains a secret.
    SensitiveValue,
    /// A Secret or inline Helm values contain a literal secret.
    SecretInGit,
    /// The node, the injector or the reconciler would reject the object.
    Refused,
    /// The object is accepted with a warning, for example about an unknown parameter.
    Doubtful,
    /// A pod uses a feature that only the Vault Agent has, or runs its own agent.
    NeedsAgent,
    /// A pod has a `vault:` reference, but does not request injection.
    NotOptedIn,
    /// A referenced SecretProviderClass is not in the checked manifests.
    MissingClass,
    /// `secretObjects` names a file that the SecretProviderClass does not produce.
    MissingFile,
    /// A referenced Secret, or a key of it, is not in the checked manifests.
    MissingSecret,
    /// A Secret is never synced, because no pod mounts its SecretProviderClass.
    UnmountedClass,
    /// A `$(NAME)` refers to a variable that kubelet will not know.
    UndefinedVariable,
    /// A `${NAME}` is in a field that no shell expands.
    UnexpandedVariable,
    /// A field that must be a string has another type.
    NonStringValue,
    /// Two Applications declare the same object.
    DuplicateObject,
    /// A rotating volume is mounted with `subPath`.
    SubPath,
    /// A Secret that several pods share is synced from the lease of one pod.
    SharedLease,
    /// A workload reads a Vault path outside the `--limits` of its namespace.
    BeyondLimits,
    /// A waiver matches no finding.
    UnusedWaiver,
    /// A file cannot be parsed or rendered.
    Unreadable,
    /// A chart or a kustomization cannot be rendered offline or on its own.
    Unchecked,
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A violation of a rule. It does not implement `Debug`, because it may contain a secret.
pub struct Finding {
    /// The violated rule.
    pub rule: Rule,
    /// An error if the violation is certain, and otherwise a warning.
    pub severity: Severity,
    /// The index of the manifest among the checked manifests.
    pub manifest_index: usize,
    /// A JSON pointer into the object of that manifest.
    pub pointer: String,
    /// The key that a waiver must name to suppress this finding.
    pub key: String,
    /// The problem and the fix, worded to follow `key`.
    pub message: String,
    /// The sensitive value, from which the caller determines the source line.
    pub secret: Option<SecretMatch>,
}

/// A sensitive value inside a string. It does not implement `Debug`.
pub struct SecretMatch {
    /// The byte offset of the value in the string at [`Finding::pointer`].
    pub offset: usize,
    /// The sensitive value.
    pub value: String,
}

impl Finding {
    /// Attaches the sensitive `value`, which starts at `offset` of the reported string.
    pub fn with_secret(self, offset: usize, value: String) -> Self {
        Self {
            secret: Some(SecretMatch { offset, value }),
            ..self
        }
    }
}

/// A field of a manifest, for which findings can be created.
#[derive(Clone)]
pub struct FindingLocation {
    pub(crate) manifest_index: usize,
    pub(crate) pointer: String,
    pub(crate) key: String,
}

impl FindingLocation {
    /// Creates a location. The parameters become the [`Finding`] fields of the same names.
    pub fn new(manifest_index: usize, pointer: impl Into<String>, key: &str) -> Self {
        Self {
            manifest_index,
            pointer: pointer.into(),
            key: truncate_bytes(key, MAX_KEY_BYTES).into(),
        }
    }

    /// Creates an error at this location.
    pub fn create_error(&self, rule: Rule, message: impl Into<String>) -> Finding {
        self.create_finding(rule, Severity::Error, message)
    }

    /// Creates a warning at this location.
    pub fn create_warning(&self, rule: Rule, message: impl Into<String>) -> Finding {
        self.create_finding(rule, Severity::Warning, message)
    }

    /// Creates a finding with the given `severity` at this location.
    pub fn create_finding(
        &self,
        rule: Rule,
        severity: Severity,
        message: impl Into<String>,
    ) -> Finding {
        let Self {
            manifest_index,
            pointer,
            key,
        } = self.clone();
        Finding {
            rule,
            severity,
            manifest_index,
            pointer,
            key,
            message: message.into(),
            secret: None,
        }
    }
}
