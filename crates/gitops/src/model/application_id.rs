//! The identity of an Application.

use std::fmt;
use std::sync::Arc;

use keymount_api::application::{Application, GROUP};
use keymount_api::application_status::ResourceKey;

/// The identity under which an Application owns its objects.
///
/// It is `NAMESPACE/NAME`, or `configmap:NAMESPACE/NAME` for a directory that the command line syncs.
/// That text is stored in the owner annotation of every managed object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ApplicationId(Arc<str>);

impl ApplicationId {
    /// Creates the id of the Application `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// Returns the id of `application`.
    pub fn from_application(application: &Application) -> Self {
        let metadata = &application.metadata;
        Self::new(
            metadata.namespace.as_deref().unwrap_or_default(),
            metadata.name.as_deref().unwrap_or_default(),
        )
    }

    /// Creates the id of a directory whose inventory is the ConfigMap `name` in `namespace`.
    pub(crate) fn for_directory(namespace: &str, name: &str) -> Self {
        Self(format!("configmap:{namespace}/{name}").into())
    }

    /// Returns the id of the object `key`, if it is an Application.
    pub(crate) fn from_resource_key(key: &ResourceKey) -> Option<Self> {
        if key.group_kind() != (GROUP, "Application") {
            return None;
        }
        Some(Self::new(&key.namespace, &key.name))
    }

    /// Wraps an id that was read from an owner annotation, which may hold any text.
    pub(crate) fn from_stored(text: &str) -> Self {
        Self(text.into())
    }

    /// Returns the key of the Application object, or `None` for a directory or a malformed id.
    pub fn to_resource_key(&self) -> Option<ResourceKey> {
        if self.0.contains(':') {
            return None;
        }
        let (namespace, name) = self.0.split_once('/')?;
        Some(ResourceKey::new(GROUP, "Application", namespace, name))
    }

    /// Returns whether `key` is the object of this Application.
    pub(crate) fn matches_key(&self, key: &ResourceKey) -> bool {
        Self::from_resource_key(key).as_ref() == Some(self)
    }

    /// Returns the stored text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for ApplicationId {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl fmt::Display for ApplicationId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl serde::Serialize for ApplicationId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}
