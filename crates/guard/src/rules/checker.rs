//! The state that the rules share. Each sibling module adds its rules as methods.

use std::collections::BTreeMap;

use keymount_plan::{PodInfo, VaultConfig};

use crate::finding::{Finding, FindingLocation, Rule};
use crate::object_index::ObjectIndex;

/// Collects findings, and the references that [`RuleChecker::check_classes`] validates afterwards.
pub(super) struct RuleChecker<'a> {
    pub(super) objects: &'a ObjectIndex<'a>,
    pub(super) vault_config: &'a VaultConfig,
    pub(super) findings: Vec<Finding>,
    pub(super) class_mounts: Vec<ClassMount>,
    pub(super) secret_reads: Vec<SecretRead>,
}

/// A use of a SecretProviderClass by a pod volume, or by a ServiceAccount that syncs it.
pub(super) struct ClassMount {
    /// The manifest index of the SecretProviderClass.
    pub(super) class_index: usize,
    pub(super) location: FindingLocation,
    /// The pod that mounts the volume. For a ServiceAccount, it has no name.
    pub(super) pod: PodInfo,
    /// The `volumeAttributes`, which override parameters of the class.
    pub(super) attributes: BTreeMap<String, String>,
    /// The number of pods, or 0 if no container mounts the volume.
    pub(super) pod_count: u64,
}

/// A reference from a pod to a Secret.
pub(super) struct SecretRead {
    /// The index of the manifest that provides the Secret, which may be a SecretProviderClass.
    pub(super) provider_index: usize,
    pub(super) location: FindingLocation,
    pub(super) secret_name: String,
}

impl<'a> RuleChecker<'a> {
    pub(super) fn new(objects: &'a ObjectIndex<'a>, vault_config: &'a VaultConfig) -> Self {
        Self {
            objects,
            vault_config,
            findings: Vec::new(),
            class_mounts: Vec::new(),
            secret_reads: Vec::new(),
        }
    }

    /// Appends everything that `other` collected.
    pub(super) fn merge_results(&mut self, other: Self) {
        self.findings.extend(other.findings);
        self.class_mounts.extend(other.class_mounts);
        self.secret_reads.extend(other.secret_reads);
    }

    pub(super) fn report_error(
        &mut self,
        location: &FindingLocation,
        rule: Rule,
        message: impl Into<String>,
    ) {
        self.findings.push(location.create_error(rule, message));
    }

    pub(super) fn report_warning(
        &mut self,
        location: &FindingLocation,
        rule: Rule,
        message: impl Into<String>,
    ) {
        self.findings.push(location.create_warning(rule, message));
    }
}
