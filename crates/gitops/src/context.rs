//! The validated inputs of one Application.

use std::sync::Arc;

use keymount_api::application_status::ResourceKey;
use keymount_api::project::GuardMode;
use keymount_common::text::compute_stable_digest;
use keymount_guard::Waivers;
use keymount_source::{SourceAccess, SourceCache};

use crate::cluster::Cluster;
use crate::cluster::api_resource::ApiResource;
use crate::cluster::client::ClusterClient;
use crate::model::application_id::ApplicationId;
use crate::model::permissions::{PermissionError, Permissions};
use crate::model::spec::ValidatedSpec;
use crate::registry::ApplicationRegistry;
use crate::ssa::ObjectApplier;

/// Everything that is known about an Application before git or its destination is queried.
///
/// The caller builds a new one whenever the Application or its configuration changes.
pub struct ApplicationContext {
    /// The identity under which it owns objects.
    pub id: ApplicationId,
    /// `metadata.name`.
    pub name: String,
    /// `metadata.namespace`.
    pub namespace: String,
    /// The generation of the Application that this context was built from.
    pub generation: i64,
    /// The parsed spec.
    pub spec: ValidatedSpec,
    /// What its projects and tenancy allow.
    pub permissions: Permissions,
    /// Which of the guard's findings reject a revision.
    pub guard: GuardMode,
    /// The number of resources that its inventory can store.
    pub max_objects: usize,
    /// The waivers of the Application's own annotation.
    pub waivers: Waivers,
    /// The credentials and restrictions for reading its sources.
    pub access: SourceAccess,
    /// The shared cache of repositories and charts.
    pub sources: Arc<SourceCache>,
    /// A client for the destination, with the Application's permissions.
    pub client: ClusterClient,
    /// The cluster that holds the Application.
    pub local_cluster: Arc<Cluster>,
    /// The state that all Applications share.
    pub registry: Arc<ApplicationRegistry>,
}

impl ApplicationContext {
    /// Returns the destination cluster.
    pub(crate) fn destination(&self) -> &Arc<Cluster> {
        &self.client.cluster
    }

    /// Checks that the Application may apply or delete the resource `key`.
    pub(crate) fn check_write(&self, key: &ResourceKey) -> Result<(), PermissionError> {
        self.permissions
            .check_write(&self.id, self.destination(), key)
    }

    /// Creates an applier for the object `key` in the destination.
    pub(crate) fn create_applier<'a>(
        &'a self,
        resource: &'a ApiResource,
        key: &'a ResourceKey,
    ) -> ObjectApplier<'a> {
        ObjectApplier {
            client: &self.client,
            resource,
            key,
        }
    }

    /// Computes the digest of every render input but the sources. It is stored in `status.inputs`.
    pub(crate) fn compute_spec_digest(&self) -> String {
        let spec = serde_json::to_string(&self.spec.raw).unwrap_or_default();
        let server = &self.destination().server;
        let restrictions = self.permissions.serialize_restrictions();
        compute_stable_digest(&format!("{spec}{server}{restrictions}"))
    }
}
