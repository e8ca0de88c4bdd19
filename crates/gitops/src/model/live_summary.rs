//! The summary that is kept in memory for a live object.

use keymount_api::application_status::{HealthAssessment, ResourceKey};
use keymount_common::object::str_or_empty;
use serde_json::Value;

use super::application_id::ApplicationId;
use super::health::{assess_health, find_deletion_blocker};
use super::tracking::{
    find_argo_owner_by_annotation, find_argo_owner_by_label, find_owner, get_annotation,
};
use crate::util::compute_transient_hash;

/// The identity, ownership and health of a live object. It holds none of the object's values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LiveSummary {
    pub(crate) uid: String,
    pub(crate) generation: i64,
    /// The result of [`compute_content_hash`].
    pub(crate) content_hash: u64,
    pub(crate) health: Option<HealthAssessment>,
    pub(crate) owner: Option<ApplicationId>,
    /// The name of the Argo CD Application that tracks the object.
    pub(crate) argo_owner: Option<String>,
    pub(crate) deletion: DeletionState,
    /// The object has `IgnoreExtraneous`, so it counts as synced when it requires pruning.
    pub(crate) ignores_extraneous: bool,
}

/// Whether a live object is being deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DeletionState {
    NotRequested,
    InProgress,
    /// A condition says why the deletion cannot finish. The health message repeats that.
    Blocked,
}

impl LiveSummary {
    pub(crate) fn from_object(key: &ResourceKey, object: &Value) -> Self {
        let owner = find_owner(key, object);
        let mut argo_owner = find_argo_owner_by_annotation(key, object);
        // Charts set Argo CD's tracking label too, so it counts only until keymount adopts the object.
        if argo_owner.is_none() && owner.is_none() {
            argo_owner = find_argo_owner_by_label(object);
        }
        let deletion = if !is_terminating(object) {
            DeletionState::NotRequested
        } else if find_deletion_blocker(object).is_some() {
            DeletionState::Blocked
        } else {
            DeletionState::InProgress
        };
        let compare_options = get_annotation(object, "argocd.argoproj.io/compare-options");
        Self {
            uid: str_or_empty(&object["metadata"]["uid"]).into(),
            generation: object["metadata"]["generation"]
                .as_i64()
                .unwrap_or_default(),
            content_hash: compute_content_hash(object),
            health: assess_health(key, object),
            owner,
            argo_owner: argo_owner.map(String::from),
            deletion,
            ignores_extraneous: compare_options
                .is_some_and(|options| options.contains("IgnoreExtraneous")),
        }
    }

    pub(crate) fn is_terminating(&self) -> bool {
        self.deletion != DeletionState::NotRequested
    }

    pub(crate) fn is_owned_by(&self, id: &ApplicationId) -> bool {
        self.owner.as_ref() == Some(id)
    }
}

/// Returns whether `object` has a deletion timestamp.
pub(crate) fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Hashes everything in `object` but its status and the metadata that the API server maintains.
pub(crate) fn compute_content_hash(object: &Value) -> u64 {
    let fields = object.as_object().into_iter().flatten();
    let body: Vec<_> = fields
        .filter(|(name, _)| !matches!(name.as_str(), "apiVersion" | "kind" | "metadata" | "status"))
        .collect();
    let metadata = [
        "uid",
        "labels",
        "annotations",
        "finalizers",
        "ownerReferences",
    ]
    .map(|name| &object["metadata"][name]);
    compute_transient_hash((body, metadata))
}
