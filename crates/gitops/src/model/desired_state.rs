//! The desired state: all resources of one render.

use std::collections::BTreeSet;

use keymount_api::application::GROUP;
use keymount_api::application_status::ResourceKey;

use super::desired_resource::DesiredResource;
use super::spec::ValidatedSpec;
use super::sync_annotations::SyncStage;
use crate::util::compute_transient_hash;

/// The resources that an Application declares.
#[derive(Clone, Default)]
pub(crate) struct DesiredState {
    /// Sorted by key, with no duplicates.
    pub(crate) resources: Vec<DesiredResource>,
    /// A warning for each resource that is declared twice.
    pub(crate) duplicate_warnings: Vec<String>,
    /// The resources that are declared, but annotated to be skipped.
    pub(crate) skipped: BTreeSet<ResourceKey>,
}

impl DesiredState {
    pub(crate) fn get_resource(&self, key: &ResourceKey) -> Option<&DesiredResource> {
        Some(&self.resources[self.find_index(key)?])
    }

    pub(crate) fn contains_resource(&self, key: &ResourceKey) -> bool {
        self.find_index(key).is_some()
    }

    pub(crate) fn find_index(&self, key: &ResourceKey) -> Option<usize> {
        self.resources
            .binary_search_by(|resource| resource.key.cmp(key))
            .ok()
    }

    /// Returns whether the resource `key` must be neither applied nor deleted.
    pub(crate) fn skips_resource(&self, spec: &ValidatedSpec, key: &ResourceKey) -> bool {
        spec.skips_child(key) || (self.skipped.contains(key) && !self.contains_resource(key))
    }

    pub(crate) fn iter_hooks(&self) -> impl Iterator<Item = &DesiredResource> {
        self.resources.iter().filter(|resource| resource.is_hook())
    }

    pub(crate) fn iter_non_hooks(&self) -> impl Iterator<Item = &DesiredResource> {
        self.resources.iter().filter(|resource| !resource.is_hook())
    }

    pub(crate) fn iter_stage(&self, stage: SyncStage) -> impl Iterator<Item = &DesiredResource> {
        self.resources
            .iter()
            .filter(move |resource| resource.stages.contains(&stage))
    }

    pub(crate) fn iter_child_applications(&self) -> impl Iterator<Item = &DesiredResource> {
        self.iter_non_hooks()
            .filter(|resource| resource.key.group_kind() == (GROUP, "Application"))
    }

    pub(crate) fn has_unserved_kinds(&self) -> bool {
        self.resources
            .iter()
            .any(|resource| resource.api_resource.is_none())
    }

    /// Hashes all manifests, including those of hooks.
    pub(crate) fn hash_resources(&self) -> u64 {
        hash_manifests(self.resources.iter())
    }

    pub(crate) fn hash_hooks(&self) -> u64 {
        hash_manifests(self.iter_hooks())
    }
}

fn hash_manifests<'a>(resources: impl Iterator<Item = &'a DesiredResource>) -> u64 {
    let hashes: Vec<_> = resources.map(|resource| resource.manifest_hash).collect();
    compute_transient_hash(hashes)
}
