//! Keeps the values that a chart derives from randomness or the clock stable while its sources are
//! unchanged. A field is random if two renders of the same inputs differ in it.

use std::collections::BTreeSet;

use crate::model::desired_resource::DesiredResource;
use crate::model::desired_state::DesiredState;
use crate::ssa::field_path::{FieldPath, copy_values, find_differing_paths};

/// Gives the random fields of `desired` the values that they have in `previous`. Without `previous`, it
/// marks them to keep their live values.
///
/// `repeated` is a second render of the inputs of `desired`. `previous_repeated` is a second render of the
/// inputs of `previous`, and is given if only the cluster's capabilities have changed since.
pub(super) fn preserve_random_values(
    desired: &mut DesiredState,
    repeated: &DesiredState,
    previous: Option<&DesiredState>,
    previous_repeated: Option<&DesiredState>,
) {
    for resource in &mut desired.resources {
        let Some(previous_resource) =
            previous.and_then(|previous| previous.get_resource(&resource.key))
        else {
            resource.nondeterministic_paths = find_random_paths(resource, repeated);
            continue;
        };
        let paths = match previous_repeated {
            Some(previous_repeated) => find_random_paths(previous_resource, previous_repeated),
            None => find_random_paths(resource, repeated),
        };
        if !paths.is_empty() {
            let mut manifest = resource.parse_manifest();
            copy_values(&mut manifest, &previous_resource.parse_manifest(), &paths);
            resource.set_manifest(&manifest);
        }
        resource
            .nondeterministic_paths
            .clone_from(&previous_resource.nondeterministic_paths);
    }
    if let Some(previous) = previous {
        preserve_random_names(desired, repeated, previous, previous_repeated);
    }
}

/// Returns the paths at which `resource` differs from its counterpart in `repeated`.
fn find_random_paths(resource: &DesiredResource, repeated: &DesiredState) -> Vec<FieldPath> {
    match repeated.get_resource(&resource.key) {
        Some(other) if other.manifest_hash != resource.manifest_hash => {
            find_differing_paths(&resource.parse_manifest(), &other.parse_manifest())
        }
        _ => Vec::new(),
    }
}

/// Replaces the resources whose names are random by those of `previous`, for each kind whose number of
/// such resources is unchanged.
fn preserve_random_names(
    desired: &mut DesiredState,
    repeated: &DesiredState,
    previous: &DesiredState,
    previous_repeated: Option<&DesiredState>,
) {
    let has_new_random_name = |resource: &DesiredResource| {
        let key = &resource.key;
        !previous.contains_resource(key)
            && (!repeated.contains_resource(key)
                || previous_repeated.is_some_and(|state| state.contains_resource(key)))
    };
    let reference = previous_repeated.unwrap_or(repeated);
    let previously_random: Vec<_> = previous
        .resources
        .iter()
        .filter(|resource| {
            resource.api_resource.is_some() && !reference.contains_resource(&resource.key)
        })
        .collect();

    let group_kinds: BTreeSet<_> = previously_random
        .iter()
        .map(|resource| resource.key.group_kind())
        .collect();
    for group_kind in group_kinds {
        let originals: Vec<_> = previously_random
            .iter()
            .copied()
            .filter(|resource| resource.key.group_kind() == group_kind)
            .collect();
        let is_replacement = |resource: &DesiredResource| {
            resource.key.group_kind() == group_kind && has_new_random_name(resource)
        };
        let replacement_count = desired
            .resources
            .iter()
            .filter(|resource| is_replacement(resource))
            .count();
        if replacement_count == originals.len() {
            desired
                .resources
                .retain(|resource| !is_replacement(resource));
            desired.resources.extend(originals.into_iter().cloned());
        }
    }
    desired
        .resources
        .sort_by(|left, right| left.key.cmp(&right.key));
    desired
        .resources
        .dedup_by(|left, right| left.key == right.key);
}
