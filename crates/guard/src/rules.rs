//! Applies the rules of `keymount check` to all manifests of a repository.

mod checker;
mod classes;
mod conflicts;
mod pods;
mod suppression;
mod values;
mod variables;

use std::collections::HashSet;

use keymount_plan::VaultConfig;
use rayon::prelude::*;

use self::checker::RuleChecker;
use crate::finding::{Finding, FindingLocation, Rule};
use crate::manifest::LocatedManifest;
use crate::object_index::ObjectIndex;
use crate::workload::Workload;

/// Returns the findings for `manifests` that are not waived, and a finding for each unused waiver.
pub fn check_manifests(manifests: &[LocatedManifest], vault_config: &VaultConfig) -> Vec<Finding> {
    let objects = ObjectIndex::new(manifests);

    // The rules for a single manifest run in parallel, and record how each class is used.
    let partial_results: Vec<_> = (0..manifests.len())
        .into_par_iter()
        .map(|index| check_manifest(&objects, vault_config, index))
        .collect();
    let mut checker = RuleChecker::new(&objects, vault_config);
    for partial in partial_results {
        checker.merge_results(partial);
    }

    checker.check_classes();
    checker.check_duplicate_objects();

    let rendered_applications: HashSet<_> = manifests
        .iter()
        .filter_map(|manifest| manifest.origin.application.as_ref())
        .map(|application| application.name.as_str())
        .collect();
    for (index, manifest) in manifests.iter().enumerate() {
        if manifest.is_application() && !rendered_applications.contains(manifest.name()) {
            checker.check_inline_helm_values(index);
        }
    }

    let mut findings = checker.findings;
    suppression::remove_fragment_duplicates(manifests, &mut findings);
    suppression::apply_waivers(manifests, &rendered_applications, &mut findings);
    findings
}

fn check_manifest<'a>(
    objects: &'a ObjectIndex<'a>,
    vault_config: &'a VaultConfig,
    index: usize,
) -> RuleChecker<'a> {
    let mut checker = RuleChecker::new(objects, vault_config);
    checker.check_values(index);
    for workload in Workload::from_manifest(objects, index) {
        match workload {
            Ok(workload) => {
                checker.check_pod(&workload);
                checker.check_variables(&workload);
            }
            Err(error) => {
                let location = FindingLocation::new(index, &error.pointer, "");
                let message = format!("{error}, so its pods are not checked");
                checker.report_error(&location, Rule::Refused, message);
            }
        }
    }
    checker.check_service_account(index);
    checker
}
