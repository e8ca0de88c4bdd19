//! Which Applications declare each resource, and which of them may own it.

use std::sync::Arc;

use keymount_api::application_status::ResourceKey;

use super::{ApplicationEntry, ApplicationRegistry, RegistryState};
use crate::model::application_id::ApplicationId;
use crate::model::desired_state::DesiredState;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct ClusterResourceKey {
    server: Arc<str>,
    key: ResourceKey,
}

/// The resources that an Application declares, and their cluster.
#[derive(Clone)]
pub(crate) struct DeclaredResources {
    pub(crate) server: Arc<str>,
    pub(crate) desired: Arc<DesiredState>,
}

/// Decides which of two Applications owns a resource that both declare. The fields are compared in order.
#[derive(PartialEq, PartialOrd)]
struct ClaimRank {
    is_trusted: bool,
    priority: i32,
}

impl ClusterResourceKey {
    fn new(server: impl Into<Arc<str>>, key: &ResourceKey) -> Self {
        Self {
            server: server.into(),
            key: key.clone(),
        }
    }
}

impl DeclaredResources {
    /// Iterates over the resources that `other` does not declare in the same cluster.
    fn iter_difference(&self, other: Option<&Self>) -> impl Iterator<Item = ClusterResourceKey> {
        let other = other.filter(|other| other.server == self.server);
        self.desired
            .resources
            .iter()
            .filter(move |resource| {
                other.is_none_or(|other| !other.desired.contains_resource(&resource.key))
            })
            .map(|resource| ClusterResourceKey::new(self.server.clone(), &resource.key))
    }
}

impl ApplicationEntry {
    fn get_claim_rank(&self) -> ClaimRank {
        ClaimRank {
            is_trusted: self.info.tenant.is_none(),
            priority: self.info.priority,
        }
    }

    /// Returns whether this Application's claim on `key` binds `other`. No RBAC check has validated a
    /// tenant's claim, so it binds only in the tenant's namespace, or among the tenant's Applications.
    fn is_claim_binding(&self, other: &ApplicationEntry, key: &ResourceKey) -> bool {
        match &self.info.tenant {
            Some(tenant) => *tenant == key.namespace || self.info.tenant == other.info.tenant,
            None => true,
        }
    }
}

impl RegistryState {
    fn iter_claimants<'a>(
        &'a self,
        resource: &ClusterResourceKey,
    ) -> impl Iterator<Item = (&'a ApplicationId, &'a ApplicationEntry)> + use<'a> {
        let ids = self.claimants.get(resource).into_iter().flatten();
        ids.filter_map(|id| self.applications.get_key_value(id))
    }

    fn wake_claimants(&self, resource: &ClusterResourceKey) {
        for (_, entry) in self.iter_claimants(resource) {
            entry.wakeup.notify_one();
        }
    }

    /// Replaces the resources that the Application `id` declares, and wakes the other Applications that
    /// declare an added or removed resource.
    pub(super) fn replace_claims(
        &mut self,
        id: &ApplicationId,
        declared: Option<DeclaredResources>,
    ) {
        let Some(entry) = self.applications.get_mut(id) else {
            return;
        };
        let previous = std::mem::replace(&mut entry.declared, declared.clone());
        if let Some(previous) = &previous {
            for removed in previous.iter_difference(declared.as_ref()) {
                self.remove_claimant(&removed, id);
                self.wake_claimants(&removed);
            }
        }
        if let Some(declared) = &declared {
            for added in declared.iter_difference(previous.as_ref()) {
                self.wake_claimants(&added);
                self.claimants.entry(added).or_default().push(id.clone());
            }
        }
    }

    fn remove_claimant(&mut self, resource: &ClusterResourceKey, id: &ApplicationId) {
        let Some(claimants) = self.claimants.get_mut(resource) else {
            return;
        };
        claimants.retain(|claimant| claimant != id);
        if claimants.is_empty() {
            self.claimants.remove(resource);
        }
    }
}

impl ApplicationRegistry {
    /// Wakes `owners`, and the Applications that declare the resource `key` in the cluster `server`.
    pub(crate) fn wake_for_resource<'a>(
        &self,
        server: &str,
        key: &ResourceKey,
        owners: impl Iterator<Item = &'a ApplicationId>,
    ) {
        let state = self.state.lock();
        state.wake_claimants(&ClusterResourceKey::new(server, key));
        for owner in owners {
            state.wake_application(owner);
        }
    }

    /// Finds the Application that owns the resource `key`, or has a stronger claim on it than `id` does.
    /// `live_owner` is the owner that the live object names.
    pub(crate) fn find_conflicting_owner(
        &self,
        id: &ApplicationId,
        server: &str,
        key: &ResourceKey,
        live_owner: Option<&ApplicationId>,
    ) -> Option<ApplicationId> {
        if live_owner == Some(id) {
            return None;
        }
        let resource = ClusterResourceKey::new(server, key);
        let state = self.state.lock();
        let entry = state.applications.get(id)?;
        let rank = entry.get_claim_rank();

        if let Some(owner_id) = live_owner
            && let Some(owner) = state.applications.get(owner_id)
            && !owner.info.is_deleting
            && owner.get_claim_rank() >= rank
        {
            // An owner that has not rendered yet may still declare the resource.
            let has_not_rendered = owner.declared.is_none();
            if has_not_rendered
                || state
                    .iter_claimants(&resource)
                    .any(|(claimant_id, _)| claimant_id == owner_id)
            {
                return Some(owner_id.clone());
            }
        }

        // Among claimants of equal rank, the earliest wins.
        let mut is_earlier = true;
        for (claimant_id, claimant) in state.iter_claimants(&resource) {
            if claimant_id == id {
                is_earlier = false;
            }
            let claimant_rank = claimant.get_claim_rank();
            let has_precedence = claimant_rank > rank || (claimant_rank == rank && is_earlier);
            let will_apply = claimant.info.is_automated && !claimant.is_spec_rejected;
            if has_precedence && will_apply && claimant.is_claim_binding(entry, key) {
                return Some(claimant_id.clone());
            }
        }
        None
    }

    /// Finds another Application that declares the resource `key`, which `id` would prune.
    pub(crate) fn find_other_claimant(
        &self,
        id: &ApplicationId,
        server: &str,
        key: &ResourceKey,
    ) -> Option<ApplicationId> {
        let state = self.state.lock();
        let entry = state.applications.get(id)?;
        let (claimant_id, _) = state
            .iter_claimants(&ClusterResourceKey::new(server, key))
            .find(|(claimant_id, claimant)| {
                *claimant_id != id && claimant.is_claim_binding(entry, key)
            })?;
        Some(claimant_id.clone())
    }
}
