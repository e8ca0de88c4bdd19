//! Server-side apply of one object, including adoption from kubectl, Helm and Argo CD.
//!
//! This module knows objects and field managers, and nothing of Applications.

pub(crate) mod adoption;
pub(crate) mod field_path;
mod field_set;
pub(crate) mod ignore_differences;
pub(crate) mod managed_fields;
pub(crate) mod redaction;

use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use keymount_api::application_status::ResourceKey;
use keymount_common::text::{compute_stable_digest, truncate_bytes};
use kube::api::{ListParams, Patch, PropagationPolicy};
use serde_json::{Value, json};

use self::field_path::{FieldPath, PathSegment};
use self::ignore_differences::IgnoreRule;
use self::managed_fields::SYNC_FIELD_MANAGER;
use crate::cluster::api_error::ApiError;
use crate::cluster::api_resource::{ApiResource, ObjectEndpoint, build_collection_request};
use crate::cluster::client::ClusterClient;

const MAX_ERROR_MESSAGE_BYTES: usize = 1000;

/// Applies manifests to the object `key`.
pub(crate) struct ObjectApplier<'a> {
    pub(crate) client: &'a ClusterClient,
    pub(crate) resource: &'a ApiResource,
    pub(crate) key: &'a ResourceKey,
}

/// How [`ObjectApplier::update_object`] treats the live object.
#[derive(Clone, Copy)]
pub(crate) struct UpdateOptions {
    /// keymount has never applied the object, so it adopts the fields of the previous tool.
    pub(crate) is_first_apply: bool,
    /// The update must fail with a conflict if the live object has changed since it was read.
    pub(crate) requires_resource_version: bool,
    /// The API server has accepted this manifest before, so a rejection is due to a manual edit.
    pub(crate) was_accepted_before: bool,
}

/// The result of [`ObjectApplier::update_object`].
pub(crate) enum UpdateOutcome {
    /// The object as it is stored now.
    Applied(Value),
    /// The API server rejected the update as invalid, for example for an immutable field.
    Invalid {
        /// The live object, with the resource version after any change to its field managers.
        live: Value,
        error: ApiError,
    },
}

impl ObjectApplier<'_> {
    pub(crate) fn to_endpoint(&self) -> ObjectEndpoint<'_> {
        self.resource.to_endpoint(self.key)
    }

    /// Returns the paths at which a manifest must keep the values of `live`: those that `rules`
    /// ignore, `extra_paths`, and the replica count of an autoscaled workload.
    pub(crate) async fn find_preserved_paths(
        &self,
        live: &Value,
        rules: &[IgnoreRule],
        extra_paths: &[FieldPath],
    ) -> Result<Vec<FieldPath>, ApiError> {
        let mut paths: Vec<_> = rules
            .iter()
            .flat_map(|rule| rule.list_paths(self.key, live))
            .collect();
        paths.extend_from_slice(extra_paths);
        if managed_fields::was_scaled_by_subresource(live) && self.has_autoscaler().await? {
            paths.push(vec![
                PathSegment::Field("spec".into()),
                PathSegment::Field("replicas".into()),
            ]);
        }
        Ok(paths)
    }

    /// Applies `body`, and returns the stored object.
    pub(crate) async fn apply_manifest(&self, body: &Value) -> Result<Value, ApiError> {
        let result = self
            .client
            .apply(&self.to_endpoint(), SYNC_FIELD_MANAGER, body)
            .await;
        result.map_err(|error| self.sanitize_error(error, body))
    }

    /// Returns the object that [`Self::update_object`] would make of `live`, using dry runs only.
    pub(crate) async fn predict_update(
        &self,
        live: &Value,
        body: &Value,
        is_first_apply: bool,
    ) -> Result<Value, ApiError> {
        let applied = self.dry_run_manifest(body).await?;
        if !is_first_apply {
            return Ok(applied);
        }
        let mut predicted = applied.clone();
        adoption::remove_adopted_fields(live, body, &mut predicted);
        if predicted == applied {
            return Ok(predicted);
        }
        // The API server may set a default in place of a removed field.
        let defaulted = self
            .client
            .dry_run_replace(&self.to_endpoint(), &predicted)
            .await;
        Ok(defaulted.unwrap_or(predicted))
    }

    /// Applies `body` to the existing object `live`.
    ///
    /// It first takes over the fields of other deployment tools. If the apply is invalid, it claims the
    /// fields that block it and tries once more.
    pub(crate) async fn update_object(
        &self,
        mut live: Value,
        mut body: Value,
        options: UpdateOptions,
    ) -> Result<UpdateOutcome, ApiError> {
        if let Some(entries) = adoption::adopt_managed_fields(&live, &body, options.is_first_apply)
        {
            live = self.set_managed_fields(&live, entries).await?;
        }
        if options.requires_resource_version {
            copy_resource_version(&live, &mut body);
        }
        let error = match self.apply_manifest(&body).await {
            Err(error) if error.is_invalid() => error,
            result => return result.map(UpdateOutcome::Applied),
        };

        let forbidden_fields = error.forbidden_fields();
        if let Some(entries) = managed_fields::claim_blocking_fields(
            &live,
            &body,
            forbidden_fields,
            options.was_accepted_before,
        ) {
            live = self.set_managed_fields(&live, entries).await?;
            copy_resource_version(&live, &mut body);
            match self.apply_manifest(&body).await {
                Err(retry_error) if retry_error.is_invalid() => {}
                result => return result.map(UpdateOutcome::Applied),
            }
        }
        Ok(UpdateOutcome::Invalid { live, error })
    }

    /// Returns whether the API server would reject `body` as a new object too, in which case deleting
    /// the live object would leave nothing. It tests that with a dry run under another name.
    pub(crate) async fn is_invalid_as_new_object(&self, mut body: Value) -> bool {
        let trial_key = ResourceKey {
            name: format!("trial-{}", compute_stable_digest(&self.key.name)),
            ..self.key.clone()
        };
        body["metadata"]["name"] = trial_key.name.clone().into();
        let trial = ObjectApplier {
            key: &trial_key,
            ..*self
        };
        // Deleting the live object releases the IP addresses and ports that it has allocated.
        trial
            .dry_run_manifest(&body)
            .await
            .is_err_and(|error| error.is_invalid() && !error.is_allocation_conflict())
    }

    /// Deletes `live` unless it has changed, and returns the object that exists afterwards.
    pub(crate) async fn delete_object(&self, live: &Value) -> Result<Option<Value>, ApiError> {
        self.client
            .delete_if_unchanged(&self.to_endpoint(), live, PropagationPolicy::Background)
            .await
    }

    async fn dry_run_manifest(&self, body: &Value) -> Result<Value, ApiError> {
        let result = self
            .client
            .dry_run_apply(&self.to_endpoint(), SYNC_FIELD_MANAGER, body)
            .await;
        result.map_err(|error| self.sanitize_error(error, body))
    }

    async fn has_autoscaler(&self) -> Result<bool, ApiError> {
        let collection = build_collection_request::<HorizontalPodAutoscaler>(&self.key.namespace);
        let client = self.client.without_impersonation();
        let autoscalers = match client
            .list_objects(&collection, &ListParams::default())
            .await
        {
            Err(error) if error.is_forbidden() => return Ok(false),
            result => result?,
        };
        Ok(autoscalers.iter().any(|autoscaler| {
            let target = &autoscaler["spec"]["scaleTargetRef"];
            target["kind"] == *self.key.kind && target["name"] == *self.key.name
        }))
    }

    async fn set_managed_fields(&self, live: &Value, entries: Value) -> Result<Value, ApiError> {
        let patch = json!({"metadata": {
            "managedFields": entries,
            "resourceVersion": live["metadata"]["resourceVersion"],
        }});
        self.client
            .patch(&self.to_endpoint(), &Patch::Merge(patch))
            .await
    }

    /// Removes the values of a Secret's `body` from the message of `error`, and bounds its length.
    fn sanitize_error(&self, mut error: ApiError, body: &Value) -> ApiError {
        if let Some(message) = error.message_mut() {
            if self.key.group_kind() == ("", "Secret") {
                *message = redaction::redact_secret_values(message, body);
            }
            message.truncate(truncate_bytes(message, MAX_ERROR_MESSAGE_BYTES).len());
        }
        error
    }
}

fn copy_resource_version(live: &Value, body: &mut Value) {
    body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
}
