//! The problems that the `policy` commands report about requests, roles and policies.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::requirements::{AccessRequirement, UnresolvedKind, UnresolvedRequirement, WorkloadRef};

/// The type of a finding. Its serialized name is the rule ID, and findings are sorted in this
/// order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FindingKind {
    /// A manifest cannot be read or rendered.
    Unreadable,
    /// The injector or the node would reject the pod, or the auth mount does not exist.
    #[serde(rename = "refused")]
    Rejected,
    /// A workload has no namespace.
    NoNamespace,
    /// A path or name would be interpreted as a pattern or a template.
    NotLiteral,
    /// One role cannot describe all the workloads that use it exactly.
    SharedRole,
    /// A namespace would get a path outside its allowlist.
    BeyondLimits,
    /// A role or policy is not managed by `policy apply` from this source.
    #[serde(rename = "not-ours")]
    Unmanaged,
    /// An exact grant would hide a wildcard rule of another policy.
    HiddenRule,
    /// A change removes access that a skipped workload may need.
    Incomplete,
    /// Another policy denies a required path.
    #[serde(rename = "denied-by-hand")]
    DeniedByOtherPolicy,
    /// A role does not exist.
    MissingRole,
    /// A role is not bound to the workload's ServiceAccount.
    NotBound,
    /// A role accepts none of the workload's audiences.
    WrongAudience,
    /// A role lacks a required capability.
    MissingGrant,
    /// A required path does not exist.
    MissingPath,
    /// A required key does not exist.
    MissingKey,

    /// A generated exact grant overrides a `deny` of another policy.
    OverriddenDeny,
    /// A rule has a wildcard path.
    Wildcard,
    /// A rule grants a capability that no workload needs.
    UnusedGrant,
    /// A role is bound to a wildcard.
    OpenRole,
    /// A role is bound to a ServiceAccount that does not use it.
    UnusedBinding,
    /// No workload uses a role.
    UnusedRole,
    /// The tokens of a role cannot be renewed or revoked.
    Unrenewable,

    /// A path is known only when the pod runs.
    ComputedPath,
    /// A workload names a SecretProviderClass that was not read.
    MissingClass,
    /// No workload mounts a SecretProviderClass.
    UnusedClass,
    /// A workload gets a path only because it shares a role or policy.
    #[serde(rename = "pooled-paths")]
    SharedPaths,
    /// A wildcard rule of another policy already grants a path, so no exact rule is written.
    #[serde(rename = "left-to-wildcard")]
    CoveredByWildcard,
    /// No secrets engine is mounted at a path.
    Unmounted,
    /// A workload is skipped because it uses another Vault or Vault namespace.
    OtherVault,
    /// The address in the manifests is assumed to be the user's Vault.
    SameVault,
    /// Something could not be checked.
    Unchecked,
}

/// How serious a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A pod will fail, or nothing can safely be granted.
    Error,
    /// Vault grants more than is used, or more than can be revoked.
    Warning,
    /// Something was skipped, or could not be evaluated.
    Note,
}

/// One problem, and the objects that it concerns.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    /// The severity of `kind`.
    pub severity: Severity,
    /// The type of the problem.
    #[serde(rename = "rule")]
    pub kind: FindingKind,
    /// The name of the affected role.
    pub role: Option<String>,
    /// The affected workload.
    pub workload: Option<Arc<WorkloadRef>>,
    /// The affected Vault path.
    pub path: Option<String>,
    /// The description. If it begins with a verb, its subject is the workload or else the role.
    pub message: String,
    /// The manifest file.
    pub file: Option<String>,
    /// The line in `file`.
    pub line: Option<usize>,
    /// The index of the responsible manifest, from which the caller sets `file` and `line`.
    #[serde(skip)]
    pub manifest_index: Option<usize>,
}

impl FindingKind {
    fn severity(self) -> Severity {
        match self {
            Self::Unreadable
            | Self::Rejected
            | Self::NoNamespace
            | Self::NotLiteral
            | Self::SharedRole
            | Self::BeyondLimits
            | Self::Unmanaged
            | Self::HiddenRule
            | Self::Incomplete
            | Self::DeniedByOtherPolicy
            | Self::MissingRole
            | Self::NotBound
            | Self::WrongAudience
            | Self::MissingGrant
            | Self::MissingPath
            | Self::MissingKey => Severity::Error,
            Self::OverriddenDeny
            | Self::Wildcard
            | Self::UnusedGrant
            | Self::OpenRole
            | Self::UnusedBinding
            | Self::UnusedRole
            | Self::Unrenewable => Severity::Warning,
            Self::ComputedPath
            | Self::MissingClass
            | Self::UnusedClass
            | Self::SharedPaths
            | Self::CoveredByWildcard
            | Self::Unmounted
            | Self::OtherVault
            | Self::SameVault
            | Self::Unchecked => Severity::Note,
        }
    }
}

impl Finding {
    /// Creates a finding that concerns no particular object yet.
    pub fn new(kind: FindingKind, message: impl Into<String>) -> Self {
        Self {
            severity: kind.severity(),
            kind,
            role: None,
            workload: None,
            path: None,
            message: message.into(),
            file: None,
            line: None,
            manifest_index: None,
        }
    }

    /// Creates the finding that reports `unresolved`.
    pub fn from_unresolved(unresolved: &UnresolvedRequirement) -> Self {
        let (kind, advice) = match unresolved.kind {
            UnresolvedKind::ComputedPath => (
                FindingKind::ComputedPath,
                ". Grant it in a policy of your own, on the same role",
            ),
            UnresolvedKind::Rejected => (FindingKind::Rejected, ""),
            UnresolvedKind::MissingClass => (FindingKind::MissingClass, ""),
            UnresolvedKind::MissingNamespace => (FindingKind::NoNamespace, ""),
            UnresolvedKind::UnusedClass => (FindingKind::UnusedClass, ""),
        };
        let mut finding = Self::new(kind, format!("{}{advice}", unresolved.message));
        finding.role = unresolved.login.as_ref().map(|login| login.role.clone());
        finding.with_workload(&unresolved.workload, unresolved.manifest_index)
    }

    pub(crate) fn with_workload(self, workload: &Arc<WorkloadRef>, manifest_index: usize) -> Self {
        Self {
            workload: Some(workload.clone()),
            manifest_index: Some(manifest_index),
            ..self
        }
    }

    /// Sets the workload, manifest and role to those of `requirement`.
    pub(crate) fn with_requirement(self, requirement: &AccessRequirement) -> Self {
        self.with_workload(&requirement.workload, requirement.manifest_index)
            .with_role(&requirement.login.role)
    }

    pub(crate) fn with_role(self, role: &str) -> Self {
        Self {
            role: Some(role.into()),
            ..self
        }
    }

    pub(crate) fn with_path(self, path: &str) -> Self {
        Self {
            path: Some(path.into()),
            ..self
        }
    }

    /// Returns whether the finding prevents all policy writes. A denied path does not: it is only
    /// omitted.
    pub fn blocks_apply(&self) -> bool {
        matches!(
            self.kind,
            FindingKind::Unreadable
                | FindingKind::Rejected
                | FindingKind::NoNamespace
                | FindingKind::NotLiteral
                | FindingKind::SharedRole
                | FindingKind::BeyondLimits
                | FindingKind::Unmanaged
                | FindingKind::HiddenRule
                | FindingKind::Incomplete
        )
    }

    /// Returns whether requirements may have been missed, so that their grants would appear unused.
    pub fn may_hide_requirements(&self) -> bool {
        matches!(
            self.kind,
            FindingKind::MissingClass | FindingKind::OtherVault | FindingKind::Unchecked
        )
    }
}

impl fmt::Display for FindingKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}
