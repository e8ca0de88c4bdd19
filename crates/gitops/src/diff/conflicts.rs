//! Finds the other owner of a resource: an Application of Argo CD, or another one of keymount.

use std::collections::HashMap;
use std::sync::Arc;

use keymount_api::application::Application;
use keymount_api::application_status::ResourceKey;
use kube::api::{DynamicObject, GroupVersionKind, ListParams};
use kube::core::Request;
use kube::{Resource, api};

use crate::cluster::Cluster;
use crate::cluster::api_error::ApiError;
use crate::cluster::api_resource::build_collection_request;
use crate::context::ApplicationContext;
use crate::inventory::blocker::ConflictingOwner;
use crate::model::live_summary::LiveSummary;

/// Finds conflicts during one diff, and caches which Applications exist outside the registry.
pub(super) struct ConflictFinder<'a> {
    context: &'a ApplicationContext,
    /// The key is the URL of an API server and a query.
    existence_cache: HashMap<(String, ApplicationQuery), bool>,
}

#[derive(PartialEq, Eq, Hash)]
enum ApplicationQuery {
    /// An Argo CD Application of this name, in any namespace.
    ArgoCd(String),
    Keymount(ResourceKey),
}

impl<'a> ConflictFinder<'a> {
    pub(super) fn new(context: &'a ApplicationContext) -> Self {
        Self {
            context,
            existence_cache: HashMap::new(),
        }
    }

    /// Finds the other owner of the resource `key`. Unless `is_declared`, only Argo CD counts.
    pub(super) async fn find_conflict(
        &mut self,
        key: &ResourceKey,
        live: Option<&LiveSummary>,
        is_declared: bool,
    ) -> Result<Option<ConflictingOwner>, ApiError> {
        let context = self.context;
        if let Some(argo_owner) = live.and_then(|live| live.argo_owner.as_ref())
            && self.has_argo_application(argo_owner).await?
        {
            return Ok(Some(ConflictingOwner::ArgoCd(argo_owner.clone())));
        }
        if !is_declared {
            return Ok(None);
        }
        let live_owner = live.and_then(|live| live.owner.as_ref());
        if !context.registry.is_standalone() {
            let server = &context.destination().server;
            let owner =
                context
                    .registry
                    .find_conflicting_owner(&context.id, server, key, live_owner);
            return Ok(owner.map(ConflictingOwner::Application));
        }
        // The command line's registry knows no other Application, so the cluster is queried.
        if let Some(owner) = live_owner
            && *owner != context.id
            && let Some(owner_key) = owner.to_resource_key()
            && self
                .has_application(
                    &context.local_cluster,
                    ApplicationQuery::Keymount(owner_key),
                )
                .await?
        {
            return Ok(Some(ConflictingOwner::Application(owner.clone())));
        }
        Ok(None)
    }

    async fn has_argo_application(&mut self, tracked_name: &str) -> Result<bool, ApiError> {
        let context = self.context;
        // Outside Argo CD's own namespace, an Application is tracked as `NAMESPACE_NAME`.
        let name = tracked_name.rsplit('_').next().unwrap_or(tracked_name);
        for cluster in [&context.local_cluster, context.destination()] {
            if self
                .has_application(cluster, ApplicationQuery::ArgoCd(name.into()))
                .await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn has_application(
        &mut self,
        cluster: &Arc<Cluster>,
        query: ApplicationQuery,
    ) -> Result<bool, ApiError> {
        let cache_key = (cluster.server.clone(), query);
        if let Some(exists) = self.existence_cache.get(&cache_key) {
            return Ok(*exists);
        }
        let exists = cache_key.1.run_query(cluster).await?;
        self.existence_cache.insert(cache_key, exists);
        Ok(exists)
    }
}

impl ApplicationQuery {
    /// Returns whether the Application exists in `cluster`.
    async fn run_query(&self, cluster: &Arc<Cluster>) -> Result<bool, ApiError> {
        let (collection, name) = match self {
            Self::ArgoCd(name) => (build_argo_collection_request(), name),
            Self::Keymount(key) => (
                build_collection_request::<Application>(&key.namespace),
                &key.name,
            ),
        };
        let params = ListParams::default().fields(&format!("metadata.name={name}"));
        match cluster
            .create_client(None)
            .list_metadata(&collection, &params)
            .await
        {
            Ok(applications) => Ok(!applications.is_empty()),
            Err(error) if error.is_not_found() => Ok(false),
            // An owner that may not be listed is assumed to exist. Argo CD is the exception, or such a user
            // could apply nothing that has a chart's instance label.
            Err(error) if error.is_forbidden() => Ok(matches!(self, Self::Keymount(_))),
            Err(error) => Err(error),
        }
    }
}

fn build_argo_collection_request() -> Request {
    let kind = GroupVersionKind::gvk("argoproj.io", "v1alpha1", "Application");
    let resource = api::ApiResource::from_gvk_with_plural(&kind, "applications");
    Request::new(DynamicObject::url_path(&resource, None))
}
