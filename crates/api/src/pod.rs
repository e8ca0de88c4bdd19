//! Identifies pods.

use std::fmt;

use k8s_openapi::api::core::v1::{ObjectReference, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, Serialize};

/// The identity of one pod. It is displayed as `namespace/name`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodRef {
    /// The pod's namespace.
    #[serde(rename = "namespace")]
    pub namespace: String,
    /// The pod's name.
    #[serde(rename = "name")]
    pub name: String,
    /// The pod's UID, which distinguishes it from an earlier pod of the same name.
    #[serde(rename = "uid")]
    pub uid: String,
}

impl PodRef {
    /// Returns an owner reference, so that an object is garbage-collected with the pod.
    pub fn to_owner_reference(&self) -> OwnerReference {
        OwnerReference {
            api_version: "v1".into(),
            kind: "Pod".into(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            ..Default::default()
        }
    }

    /// Returns a reference for use as the `involvedObject` of an Event.
    pub fn to_object_reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..Default::default()
        }
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// Returns the arguments of the container in `spec` that runs `keymount node`, if there is one.
pub fn find_node_arguments(spec: &PodSpec) -> Option<&[String]> {
    spec.containers
        .iter()
        .filter_map(|container| container.args.as_deref())
        .find(|arguments| {
            arguments
                .first()
                .is_some_and(|subcommand| subcommand == "node")
        })
}
