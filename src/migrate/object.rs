//! References to the objects that a migration plan mentions.

use std::fmt;

use kube::api::ObjectMeta;
use serde::Serialize;

/// The identity of a namespaced object. The order of the fields is the sort order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct ObjectRef {
    /// The namespace of the object.
    pub namespace: String,
    /// The kind of the object, without its group.
    pub kind: String,
    /// The name of the object.
    pub name: String,
}

/// A statement about one object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct ObjectMessage {
    /// The object concerned.
    #[serde(flatten)]
    pub object: ObjectRef,
    /// The statement, which quotes no secret value.
    pub message: String,
}

impl ObjectRef {
    pub(super) fn new(kind: &str, metadata: &ObjectMeta) -> Self {
        Self {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            kind: kind.into(),
            name: metadata.name.clone().unwrap_or_default(),
        }
    }

    pub(super) fn with_message(&self, message: impl ToString) -> ObjectMessage {
        ObjectMessage {
            object: self.clone(),
            message: message.to_string(),
        }
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}
