//! Decides whether a pod requests injection, and whether keymount or a legacy injector handles it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use keymount_env::has_reference;
use kube::ResourceExt;

use super::agent_annotations::find_template_files;
use super::env_sources::{SourceKind, iter_env_sources};
use super::legacy_injectors::InstalledInjectors;
use super::pod::{
    FILES_VOLUME, VALUES_VOLUME, find_volume, iter_containers, require_spec, uses_csi_driver,
};
use crate::annotations::AnnotationDialect::{BankVaults, Keymount, VaultAgent};
use crate::annotations::PodAnnotations;
use crate::error::Error;

/// The kinds of injection that keymount performs for a pod.
pub struct InjectionRequest {
    /// Whether to add the files of Vault Agent annotations.
    pub(super) injects_files: bool,
    /// Whether to resolve references, and to mount the class that `keymount.dev/class` names.
    pub(super) injects_variables: bool,
    pub(super) legacy_injectors: InstalledInjectors,
}

impl InjectionRequest {
    /// Reads the annotations of `pod`.
    ///
    /// An installed legacy injector keeps the pods that use its annotations, unless `is_claimed`
    /// says that the admin has assigned the pod to keymount.
    pub fn from_pod(
        pod: &Pod,
        driver_name: &str,
        legacy_injectors: InstalledInjectors,
        is_claimed: bool,
    ) -> Result<Self, Error> {
        let annotations = PodAnnotations(pod.annotations());
        let spec = require_spec(pod)?;
        let has_keymount_volume = |name| {
            find_volume(spec, name).is_some_and(|volume| uses_csi_driver(volume, driver_name))
        };
        let has_value = |dialect, name, expected| {
            annotations
                .get(dialect, name)
                .is_some_and(|annotation| annotation.value() == expected)
        };
        let has_opted_in = annotations.requests_injection(Keymount)?;

        // keymount sets the `injected` and `skip` markers too. If its volume is present, the marker
        // is from an earlier invocation of this webhook.
        let is_agent_assigned = !has_value(VaultAgent, "agent-inject-status", "injected")
            && (has_opted_in || is_claimed || !legacy_injectors.vault_agent);
        let handles_vault_agent = annotations.requests_injection(VaultAgent)?
            && (is_agent_assigned || has_keymount_volume(FILES_VOLUME));

        let is_bank_vaults_assigned = !has_value(BankVaults, "mutate", "skip")
            && (is_claimed || !legacy_injectors.bank_vaults);
        let handles_bank_vaults = annotations.requests_injection(BankVaults)?
            && (is_bank_vaults_assigned || has_keymount_volume(VALUES_VOLUME));

        Ok(Self {
            injects_files: handles_vault_agent,
            injects_variables: has_opted_in || handles_bank_vaults,
            legacy_injectors,
        })
    }

    /// Returns whether keymount has anything to inject.
    pub fn is_requested(&self) -> bool {
        self.injects_files || self.injects_variables
    }

    /// Returns the ConfigMaps and Secrets that must be read in order to mutate `pod`.
    pub fn list_required_sources(
        &self,
        pod: &Pod,
    ) -> Result<BTreeSet<(SourceKind, String)>, Error> {
        let spec = require_spec(pod)?;
        let mut required = BTreeSet::new();
        if self.injects_variables {
            for source in iter_containers(spec).flat_map(|entry| iter_env_sources(entry.container))
            {
                required.insert((source.kind, source.name.clone()));
            }
        }
        if self.injects_files {
            let files = find_template_files(PodAnnotations(pod.annotations()), spec)?;
            for candidate in files.iter().flat_map(|file| &file.candidates) {
                required.insert((SourceKind::ConfigMap, candidate.config_map.to_owned()));
            }
        }
        Ok(required)
    }
}

/// Returns a warning if `pod` has a reference that neither keymount nor bank-vaults will resolve.
pub fn check_unresolved_references(
    pod: &Pod,
    legacy_injectors: InstalledInjectors,
) -> Option<String> {
    let annotations = PodAnnotations(pod.annotations());
    if legacy_injectors.bank_vaults
        || annotations.requests_injection(Keymount) != Ok(false)
        || annotations.requests_injection(BankVaults) != Ok(false)
    {
        return None;
    }
    let variable = iter_containers(pod.spec.as_ref()?)
        .flat_map(|entry| entry.container.env.iter().flatten())
        .find(|variable| variable.value.as_deref().is_some_and(has_reference))?;
    Some(format!(
        "{} holds a vault: reference that will not be resolved. Add the annotation \
         keymount.dev/inject: \"true\"",
        variable.name
    ))
}
