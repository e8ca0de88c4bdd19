//! Finds the deletions that applying the object again would not undo, and that require confirmation.
//!
//! These checks protect the user, so their requests are not limited to what a tenant may read.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use keymount_api::application::GROUP;
use keymount_api::application_status::ResourceKey;
use keymount_common::object::{array_or_empty, str_or_empty};
use kube::api::ListParams;
use serde_json::Value;

use crate::cluster::api_resource::{
    ApiResource, build_collection_request, is_custom_group, split_api_version,
};
use crate::cluster::discovery::{DISCOVERY_MAX_AGE, Discovery};
use crate::context::ApplicationContext;
use crate::error::ResourceError;
use crate::inventory::blocker::DeletionProtection;
use crate::model::live_summary::is_terminating;
use crate::util::run_concurrently;

/// The number of owners that are read above a claim: a StatefulSet, an operator's resource, and a margin.
const MAX_OWNER_DEPTH: usize = 4;

/// The objects that own a PersistentVolumeClaim, directly or through other objects.
pub(super) enum VolumeClaimOwners {
    /// The name of a claim, by the UID of its owner.
    Known(HashMap<String, String>),
    /// Listing the claims or reading their owners is forbidden.
    Forbidden,
}

/// An object whose owners have yet to be visited.
struct DependentObject {
    object: Value,
    /// The claim that it is, or that it owns.
    claim_name: String,
    depth: usize,
}

/// Returns whether the object `live` may be deleted in order to be created again.
pub(crate) async fn is_safe_to_recreate(
    context: &ApplicationContext,
    key: &ResourceKey,
    live: &Value,
) -> Result<bool, ResourceError> {
    let claim_owners = VolumeClaimOwners::fetch(context, [key.namespace.as_str()].into()).await?;
    let is_container = matches!(key.group_kind(), ("", "Namespace") | (GROUP, "Application"));
    Ok(!is_container && find_protection(context, &claim_owners, key, live).is_none())
}

/// Returns why deleting the object `live` requires confirmation. For the contents of a Namespace, see
/// [`find_namespace_protection`].
pub(super) fn find_protection(
    context: &ApplicationContext,
    claim_owners: &VolumeClaimOwners,
    key: &ResourceKey,
    live: &Value,
) -> Option<DeletionProtection> {
    let is_local = context.destination().is_local();
    match key.group_kind() {
        ("", "PersistentVolumeClaim" | "PersistentVolume")
        | ("snapshot.storage.k8s.io", "VolumeSnapshot" | "VolumeSnapshotContent") => {
            Some(DeletionProtection::HoldsData)
        }
        ("apiextensions.k8s.io", _) => Some(DeletionProtection::DefinesKind),
        ("apps", "StatefulSet")
            if live["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete" =>
        {
            Some(DeletionProtection::DeletesVolumeClaims)
        }
        _ if is_local && context.id.matches_key(key) => Some(DeletionProtection::OwnApplication),
        _ if is_local && live["metadata"]["labels"]["app.kubernetes.io/name"] == "keymount" => {
            Some(DeletionProtection::KeymountComponent)
        }
        _ => claim_owners.find_owner_protection(key, live),
    }
}

/// Returns why `namespace` is not known to be empty.
pub(super) async fn find_namespace_protection(
    context: &ApplicationContext,
    namespace: &str,
) -> Result<Option<DeletionProtection>, ResourceError> {
    let client = context.client.without_impersonation();
    let discovery = context
        .destination()
        .discover_resources(Duration::ZERO)
        .await?;
    let resources: Vec<_> = discovery
        .iter_preferred()
        .filter(|resource| {
            resource.is_namespaced && resource.is_persisted && !is_ephemeral_kind(resource)
        })
        .collect();
    let collections: Vec<_> = resources
        .iter()
        .map(|resource| resource.build_collection_request(namespace))
        .collect();
    let params = ListParams::default();
    let lists = run_concurrently(
        collections
            .iter()
            .map(|collection| client.list_metadata(collection, &params))
            .collect(),
    )
    .await;

    for (resource, list) in resources.into_iter().zip(lists) {
        let objects = match list {
            Ok(objects) => objects,
            Err(error) if error.is_not_found() => continue,
            Err(error) => {
                return Ok(Some(DeletionProtection::NamespaceNotListable {
                    plural: resource.plural.clone(),
                    error,
                }));
            }
        };
        if let Some(object) = objects
            .iter()
            .find(|object| is_namespace_content(&discovery, resource, object))
        {
            let name = str_or_empty(&object["metadata"]["name"]).into();
            return Ok(Some(DeletionProtection::NamespaceNotEmpty {
                kind: resource.kind.clone(),
                name,
            }));
        }
    }
    Ok(discovery
        .unavailable_groups
        .first()
        .cloned()
        .map(DeletionProtection::NamespaceGroupUnavailable))
}

impl VolumeClaimOwners {
    /// Fetches the owners of the claims in `namespaces`. An empty name stands for all namespaces, because a
    /// cluster-scoped object may own claims in any.
    pub(super) async fn fetch(
        context: &ApplicationContext,
        mut namespaces: BTreeSet<&str>,
    ) -> Result<Self, ResourceError> {
        if namespaces.contains("") {
            namespaces = [""].into();
        }
        match fetch_claim_owners(context, namespaces).await {
            Ok(owners) => Ok(Self::Known(owners)),
            Err(error) if error.is_forbidden() => Ok(Self::Forbidden),
            Err(error) => Err(error),
        }
    }

    fn find_owner_protection(&self, key: &ResourceKey, live: &Value) -> Option<DeletionProtection> {
        match self {
            Self::Known(owners) => {
                let claim_name = owners.get(str_or_empty(&live["metadata"]["uid"]))?;
                Some(DeletionProtection::OwnsVolumeClaim(claim_name.clone()))
            }
            Self::Forbidden => {
                is_custom_group(&key.group).then_some(DeletionProtection::UnknownVolumeClaims)
            }
        }
    }
}

async fn fetch_claim_owners(
    context: &ApplicationContext,
    namespaces: BTreeSet<&str>,
) -> Result<HashMap<String, String>, ResourceError> {
    let client = context.client.without_impersonation();
    let discovery = context
        .destination()
        .discover_resources(DISCOVERY_MAX_AGE)
        .await?;
    let mut pending = Vec::new();
    for namespace in namespaces {
        let collection = build_collection_request::<PersistentVolumeClaim>(namespace);
        for object in client
            .list_metadata(&collection, &ListParams::default())
            .await?
        {
            let claim_name = str_or_empty(&object["metadata"]["name"]).to_owned();
            pending.push(DependentObject {
                object,
                claim_name,
                depth: 0,
            });
        }
    }

    let mut owners = HashMap::new();
    while let Some(DependentObject {
        object,
        claim_name,
        depth,
    }) = pending.pop()
    {
        for reference in array_or_empty(&object["metadata"]["ownerReferences"]) {
            // The claim of a pod's generic ephemeral volume holds only scratch data.
            let is_ephemeral = reference["kind"] == "Pod"
                && reference["name"]
                    .as_str()
                    .is_some_and(|pod| claim_name.starts_with(pod));
            if is_ephemeral {
                continue;
            }
            let was_visited = owners
                .insert(str_or_empty(&reference["uid"]).into(), claim_name.clone())
                .is_some();
            if was_visited || depth >= MAX_OWNER_DEPTH {
                continue;
            }
            let Some(resource) = find_owner_resource(&discovery, reference) else {
                continue;
            };
            let namespace = if resource.is_namespaced {
                str_or_empty(&object["metadata"]["namespace"])
            } else {
                ""
            };
            let key = ResourceKey::new(
                &resource.group,
                &resource.kind,
                namespace,
                str_or_empty(&reference["name"]),
            );
            if let Some(owner) = client.get(&resource.to_endpoint(&key)).await? {
                pending.push(DependentObject {
                    object: owner,
                    claim_name: claim_name.clone(),
                    depth: depth + 1,
                });
            }
        }
    }
    Ok(owners)
}

/// Finds the preferred version of the kind that the owner reference `reference` names.
fn find_owner_resource<'a>(discovery: &'a Discovery, reference: &Value) -> Option<&'a ApiResource> {
    let (group, _) = split_api_version(str_or_empty(&reference["apiVersion"]));
    let versions = discovery.list_versions(group, str_or_empty(&reference["kind"]));
    Some(versions.first()?)
}

fn is_ephemeral_kind(resource: &ApiResource) -> bool {
    matches!(resource.kind.as_str(), "Event" | "Endpoints" | "Lease")
        && !is_custom_group(&resource.group)
}

/// Returns whether `object` makes its namespace count as not empty.
fn is_namespace_content(discovery: &Discovery, resource: &ApiResource, object: &Value) -> bool {
    let metadata = &object["metadata"];
    let is_in_every_namespace = matches!(
        (resource.kind.as_str(), str_or_empty(&metadata["name"])),
        ("ServiceAccount", "default")
            | ("ConfigMap", "kube-root-ca.crt" | "openshift-service-ca.crt")
    );
    if is_in_every_namespace || is_terminating(object) {
        return false;
    }
    // An owner in the same namespace counts in place of its dependents, unless they hold data.
    let has_namespaced_owner = array_or_empty(&metadata["ownerReferences"])
        .iter()
        .filter_map(|reference| find_owner_resource(discovery, reference))
        .any(|owner| owner.is_namespaced);
    !has_namespaced_owner || resource.kind == "PersistentVolumeClaim"
}
