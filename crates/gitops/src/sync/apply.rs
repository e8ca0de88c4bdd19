//! Applies desired resources in dependency order, and records the results in the inventory.
//!
//! This module decides whether an object may be updated or recreated. The `ssa` module writes it.

use std::time::{Duration, Instant};

use keymount_api::application::{GROUP, is_managed_finalizer};
use keymount_api::application_status::{HealthStatus, ResourceKey};
use keymount_common::object::{array_or_empty, str_or_empty};
use kube::api::Patch;
use serde_json::{Value, json};

use crate::apply_body::{UpdateBody, build_create_body, build_update_body};
use crate::cluster::api_error::ApiError;
use crate::context::ApplicationContext;
use crate::error::{Error, ResourceError};
use crate::inventory::{
    CachedDiff, DeclarationState, Inventory, InventoryEntry, LiveState, Ownership,
};
use crate::model::desired_resource::{DesiredResource, is_run_to_completion};
use crate::model::health::assess_health;
use crate::model::live_summary::{compute_content_hash, is_terminating};
use crate::model::sync_annotations::has_hook_annotation;
use crate::model::tracking::{find_owner, set_owner};
use crate::progress::{PendingDeletion, StepProgress};
use crate::prune::protection::is_safe_to_recreate;
use crate::ssa::{ObjectApplier, UpdateOptions, UpdateOutcome};
use crate::util::run_concurrently;

/// The number of attempts to write an object that keeps changing.
const MAX_ATTEMPTS: u32 = 5;
const CRD_ESTABLISH_TIMEOUT: Duration = Duration::from_secs(30);
const CRD_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The result of [`apply_resources`].
pub(super) struct ApplyResult<'a> {
    pub(super) applied: Vec<&'a DesiredResource>,
    pub(super) progress: StepProgress,
}

/// The order in which kinds are applied within a stage. The kinds of one group do not need each other.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ApplyGroup {
    NamespacesAndCrds,
    PoliciesAndIdentities,
    Configuration,
    Workloads,
    OtherKinds,
    /// Last, because a webhook whose server is still starting would reject the other objects.
    AdmissionWebhooks,
}

/// The result of one attempt to write an object.
enum WriteOutcome {
    /// The object as it is stored now.
    Written(Value),
    /// An earlier object of the same name is still terminating.
    AwaitingDeletion,
}

/// Writes the object of one desired resource.
struct ResourceWriter<'a> {
    context: &'a ApplicationContext,
    resource: &'a DesiredResource,
    applier: ObjectApplier<'a>,
}

/// Applies `resources`, which must be reserved and sorted by key. A failure does not stop the others.
pub(super) async fn apply_resources<'a>(
    context: &ApplicationContext,
    mut resources: Vec<&'a DesiredResource>,
    inventory: &mut Inventory,
) -> ApplyResult<'a> {
    let mut applied = Vec::new();
    let mut errors = Vec::new();
    let mut pending_deletions = Vec::new();
    // The sort is stable, so each group stays in the inventory's key order.
    resources.sort_by_key(|resource| ApplyGroup::from_key(&resource.key));
    for group in resources
        .chunk_by(|left, right| ApplyGroup::from_key(&left.key) == ApplyGroup::from_key(&right.key))
    {
        let mut requests = Vec::new();
        for (key, entry) in inventory.iter_mut() {
            if let Ok(index) = group.binary_search_by(|resource| resource.key.cmp(key)) {
                requests.push(apply_resource(context, group[index], entry));
            }
        }
        for (&resource, result) in group.iter().zip(run_concurrently(requests).await) {
            match result {
                Ok(None) => applied.push(resource),
                Ok(Some(deletion)) => pending_deletions.push(deletion),
                Err(error) => errors.push(Error::for_resource(&resource.key, error)),
            }
        }
    }
    ApplyResult {
        applied,
        progress: StepProgress::from_results(errors, pending_deletions),
    }
}

/// Applies `resource` and updates its `entry`, or returns the deletion that must finish first.
async fn apply_resource(
    context: &ApplicationContext,
    resource: &DesiredResource,
    entry: &mut InventoryEntry,
) -> Result<Option<PendingDeletion>, ResourceError> {
    let key = &resource.key;
    let api_resource = resource
        .api_resource
        .as_ref()
        .ok_or_else(|| ResourceError::for_unserved_version(resource))?;
    // A resource that could not be read has not been reserved.
    entry.live.require_known()?;

    let writer = ResourceWriter {
        context,
        resource,
        applier: context.create_applier(api_resource, key),
    };
    let mut object = match writer.write_with_retries(entry).await? {
        WriteOutcome::Written(object) => object,
        WriteOutcome::AwaitingDeletion => {
            return Ok(Some(PendingDeletion {
                key: key.clone(),
                blocker: None,
            }));
        }
    };
    if key.group_kind() == ("apiextensions.k8s.io", "CustomResourceDefinition") {
        object = writer.wait_until_established(object).await?;
    }

    let manifest_hash = resource.manifest_hash;
    entry.update_live_state(context, key, api_resource, Some(&object));
    entry.cached_diff = Some(CachedDiff {
        manifest_hash,
        content_hash: compute_content_hash(&object),
        is_equal: true,
    });
    entry.applied_hash = Some(manifest_hash);
    entry.ownership = Ownership::from_uid(str_or_empty(&object["metadata"]["uid"]));
    entry.declaration = DeclarationState::Declared;
    entry.clear_blocker();
    Ok(None)
}

impl ResourceWriter<'_> {
    /// Creates or updates the object, and reads it again after each conflict.
    async fn write_with_retries(
        &self,
        entry: &InventoryEntry,
    ) -> Result<WriteOutcome, ResourceError> {
        let mut attempt = 1;
        loop {
            // The diff does not read an absent hook again, so only other resources are known to be absent.
            let is_known_absent =
                attempt == 1 && matches!(entry.live, LiveState::Absent) && !self.resource.is_hook();
            let live = if is_known_absent {
                None
            } else {
                self.context
                    .client
                    .get_if_served(&self.applier.to_endpoint())
                    .await?
            };
            let result = match live {
                Some(live) => self.overwrite_object(entry, live).await,
                None => self.create_object().await,
            };
            match result {
                Err(error) if error.is_conflict() && attempt < MAX_ATTEMPTS => attempt += 1,
                result => return result,
            }
        }
    }

    async fn create_object(&self) -> Result<WriteOutcome, ResourceError> {
        let body = build_create_body(self.context, self.resource);
        Ok(WriteOutcome::Written(
            self.applier.apply_manifest(&body).await?,
        ))
    }

    async fn recreate_object(&self, live: &Value) -> Result<WriteOutcome, ResourceError> {
        match self.applier.delete_object(live).await? {
            None => self.create_object().await,
            Some(remaining) if is_terminating(&remaining) => Ok(WriteOutcome::AwaitingDeletion),
            Some(_) => Err(ResourceError::ModifiedConcurrently),
        }
    }

    /// Updates the existing object `live`, or recreates it if it is a hook or has `Force=true`.
    async fn overwrite_object(
        &self,
        entry: &InventoryEntry,
        live: Value,
    ) -> Result<WriteOutcome, ResourceError> {
        let Self {
            context,
            resource,
            applier,
        } = self;
        let key = &resource.key;
        if is_terminating(&live) {
            self.remove_cascade_finalizer(&live).await?;
            return Ok(WriteOutcome::AwaitingDeletion);
        }
        let owner = find_owner(key, &live);
        let is_owned = owner.as_ref() == Some(&context.id);
        let has_owner_changed = entry
            .live_summary()
            .is_none_or(|diffed| diffed.owner != owner);
        if owner.is_some() && !is_owned && has_owner_changed {
            return Err(ResourceError::OwnerChanged);
        }
        let must_rerun = resource
            .hook
            .is_some_and(|policy| policy.before_creation || is_run_to_completion(key));
        if must_rerun
            && has_hook_annotation(&live)
            && is_safe_to_recreate(context, key, &live).await?
        {
            return self.recreate_object(&live).await;
        }

        let UpdateBody {
            mut manifest,
            has_live_values,
        } = build_update_body(context, applier, resource, &live).await?;
        set_owner(&mut manifest, key, &context.id);
        let options = UpdateOptions {
            is_first_apply: owner.is_none(),
            requires_resource_version: has_live_values || !is_owned,
            was_accepted_before: entry.applied_hash == Some(resource.manifest_hash),
        };
        let (live, error) = match applier.update_object(live, manifest, options).await? {
            UpdateOutcome::Applied(object) => return Ok(WriteOutcome::Written(object)),
            UpdateOutcome::Invalid { live, error } => (live, error),
        };

        let may_force = resource.force && (is_owned || is_run_to_completion(key));
        if may_force
            && is_safe_to_recreate(context, key, &live).await?
            && !applier
                .is_invalid_as_new_object(build_create_body(context, resource))
                .await
        {
            return self.recreate_object(&live).await;
        }
        Err(error.into())
    }

    /// Lets a terminating child Application that is declared again go at once and without its resources,
    /// which its successor then adopts.
    async fn remove_cascade_finalizer(&self, live: &Value) -> Result<(), ApiError> {
        let metadata = &live["metadata"];
        let (managed, others): (Vec<_>, Vec<_>) = array_or_empty(&metadata["finalizers"])
            .iter()
            .partition(|name| is_managed_finalizer(str_or_empty(name)));
        if self.resource.key.group_kind() != (GROUP, "Application") || managed.is_empty() {
            return Ok(());
        }
        let patch = json!({"metadata": {"finalizers": others, "resourceVersion": metadata["resourceVersion"]}});
        self.context
            .client
            .patch(&self.applier.to_endpoint(), &Patch::Merge(patch))
            .await?;
        Ok(())
    }

    /// Polls the CustomResourceDefinition `crd` until the API server serves it or the timeout expires, so
    /// that its objects can be applied next. Returns its latest version.
    async fn wait_until_established(&self, mut crd: Value) -> Result<Value, ResourceError> {
        let deadline = Instant::now() + CRD_ESTABLISH_TIMEOUT;
        while assess_health(&self.resource.key, &crd)
            .is_some_and(|health| health.status == HealthStatus::Progressing)
            && Instant::now() < deadline
        {
            tokio::time::sleep(CRD_POLL_INTERVAL).await;
            let latest = self.context.client.get(&self.applier.to_endpoint()).await?;
            crd = latest.ok_or(ResourceError::DeletedAfterApply)?;
        }
        Ok(crd)
    }
}

impl ApplyGroup {
    fn from_key(key: &ResourceKey) -> Self {
        match key.group_kind() {
            ("", "Namespace") | ("apiextensions.k8s.io", _) => Self::NamespacesAndCrds,
            ("", "ResourceQuota" | "LimitRange" | "ServiceAccount")
            | ("scheduling.k8s.io" | "storage.k8s.io" | "node.k8s.io", _)
            | ("rbac.authorization.k8s.io", "Role" | "ClusterRole")
            | ("networking.k8s.io", "NetworkPolicy")
            | (GROUP, "AppProject") => Self::PoliciesAndIdentities,
            ("", "Pod" | "ReplicationController") | ("apps" | "batch", _) => Self::Workloads,
            ("" | "rbac.authorization.k8s.io" | "policy" | "secrets-store.csi.x-k8s.io", _) => {
                Self::Configuration
            }
            ("admissionregistration.k8s.io", _) => Self::AdmissionWebhooks,
            _ => Self::OtherKinds,
        }
    }
}
