//! Reads the objects that supply Helm values, with the Application's permissions.

use std::sync::Arc;

use keymount_api::application_status::ResourceKey;
use keymount_api::source::ResourceReference;
use keymount_common::object::str_or_empty;
use keymount_guard::TaintedValues;
use keymount_source::{Manifest, PreparedRender, RequiredObject, SECRET_TYPE_LABEL};
use serde_json::Value;

use crate::cluster::api_resource::split_api_version;
use crate::cluster::discovery::DISCOVERY_MAX_AGE;
use crate::cluster::watch::ValuesWatch;
use crate::context::ApplicationContext;
use crate::error::{Error, ValuesSourceError};

const MAX_VALUES_SOURCES: usize = 32;

/// What is known of the Helm values that a render takes from the cluster.
#[derive(Default)]
pub struct ClusterValues {
    /// The values that came from Secrets, which no output may show.
    pub taint: TaintedValues,
    object_versions: String,
}

impl ClusterValues {
    /// Reads the objects that `prepared` refers to, and gives it their values.
    ///
    /// The watch on each object, found or not, is added to `watches`, even if this fails.
    pub async fn fetch(
        context: &ApplicationContext,
        prepared: &mut PreparedRender,
        watches: &mut Vec<Arc<ValuesWatch>>,
    ) -> Result<Self, Error> {
        let template_refs = &context.spec.raw.template_resource_refs;
        let required = prepared.list_required_objects(template_refs)?;
        if required.len() > MAX_VALUES_SOURCES {
            return Err(Error::TooManyValuesSources {
                limit: MAX_VALUES_SOURCES,
            });
        }
        let mut objects = Vec::new();
        let mut object_versions = String::new();
        for RequiredObject {
            reference,
            is_optional,
        } in required
        {
            let object = fetch_values_object(context, &reference, is_optional, watches).await?;
            let metadata = &object["metadata"];
            object_versions.extend([
                str_or_empty(&metadata["uid"]),
                str_or_empty(&metadata["resourceVersion"]),
                ",",
            ]);
            objects.push((reference, object));
        }
        let secrets = prepared.load_cluster_values(template_refs, |requested| {
            let found = objects.iter().find(|(reference, _)| reference == requested);
            found.map_or_default(|(_, object)| object.clone())
        })?;
        Ok(Self {
            taint: TaintedValues::new(&secrets),
            object_versions,
        })
    }

    /// Renders `prepared`. An error that would show a Secret's value is replaced.
    pub async fn render_manifests(
        &self,
        prepared: &PreparedRender,
    ) -> Result<Vec<Manifest>, Error> {
        prepared
            .render_manifests()
            .await
            .map_err(|error| self.redact_error(error.into()))
    }

    /// Returns the UID and resource version of each object, which reveal nothing of their values.
    pub(super) fn object_versions(&self) -> &str {
        &self.object_versions
    }

    /// Replaces `error` if it contains a Secret's value. Errors quote the names of fields and objects, which
    /// a chart may have built from one.
    pub(super) fn redact_error(&self, error: Error) -> Error {
        match self.taint.find_origin(&error.to_string()) {
            Some(origin) => Error::RedactedRenderFailure {
                origin: origin.into(),
            },
            None => error,
        }
    }
}

/// Returns null if the object does not exist and `is_optional`.
async fn fetch_values_object(
    context: &ApplicationContext,
    reference: &ResourceReference,
    is_optional: bool,
    watches: &mut Vec<Arc<ValuesWatch>>,
) -> Result<Value, Error> {
    let cluster = &context.local_cluster;
    let tenant = context.permissions.tenant();
    let api_version = if reference.api_version.is_empty() {
        "v1"
    } else {
        &reference.api_version
    };
    let (group, version) = split_api_version(api_version);
    let namespace = match reference.namespace.as_str() {
        "" => tenant.unwrap_or(&context.namespace),
        namespace => namespace,
    };
    let mut key = ResourceKey::new(group, &reference.kind, namespace, &reference.name);
    let build_error = |key: &ResourceKey, error| Error::ValuesSource {
        key: Box::new(key.clone()),
        error,
    };
    if !is_valid_name(&key.name) || !is_valid_name(&key.namespace) {
        return Err(build_error(&key, ValuesSourceError::InvalidName));
    }

    let discovery = cluster.discover_resources(DISCOVERY_MAX_AGE).await?;
    let versions = discovery.list_versions(group, &reference.kind);
    let Some(api_resource) = versions.iter().find(|resource| resource.version == version) else {
        return Err(build_error(
            &key,
            ValuesSourceError::VersionNotServed(api_version.into()),
        ));
    };
    if !api_resource.is_namespaced {
        key.namespace.clear();
    }
    if let Err(error) = context
        .permissions
        .check_values_source(&context.id, cluster, &key)
    {
        return Err(build_error(&key, ValuesSourceError::Permission(error)));
    }
    if !context.registry.is_standalone() {
        watches.push(cluster.watch_values_object(
            api_resource,
            &key,
            &context.id,
            &context.registry,
        ));
    }

    let error = match cluster
        .create_client(tenant)
        .get(&api_resource.to_endpoint(&key))
        .await
    {
        Ok(Some(object))
            if context.permissions.is_restricted() && is_credential_secret(&object) =>
        {
            ValuesSourceError::HoldsCredentials
        }
        Ok(Some(object)) => return Ok(object),
        Ok(None) if is_optional => return Ok(Value::Null),
        Ok(None) => ValuesSourceError::NotFound,
        Err(error) => ValuesSourceError::Api(error),
    };
    Err(build_error(&key, error))
}

/// The name is used as a URL path segment, and in the field selector of a watch.
fn is_valid_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '%', ','])
}

fn is_credential_secret(object: &Value) -> bool {
    object["metadata"]["labels"][SECRET_TYPE_LABEL].is_string()
}
