//! The request with which a node has the controller write a class's `secretObjects`.
//!
//! The two run different versions during an upgrade, so the serialized names must not change.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use crate::pod::PodRef;

/// The controller's endpoint. It accepts a [`SecretSyncRequest`] as JSON, and responds with 204,
/// or with an error status and a plain-text message.
pub const PATH: &str = "/v1/mirror";

/// The audience of the ServiceAccount token with which a node authenticates.
pub const AUDIENCE: &str = "keymount-controller";

/// The files of one volume, from which the controller builds Secrets.
#[derive(Serialize, Deserialize)]
pub struct SecretSyncRequest {
    /// The pod that mounts the volume.
    #[serde(rename = "pod")]
    pub pod: PodRef,
    /// The name of the SecretProviderClass.
    #[serde(rename = "class")]
    pub class: String,
    /// The spec version of the class from which the files were rendered.
    #[serde(rename = "edition")]
    pub spec_version: String,
    /// The content of each synced file, by name.
    #[serde(rename = "files")]
    pub files: BTreeMap<String, ByteString>,
    /// The files whose content differs between pods, such as leased credentials.
    #[serde(rename = "personal")]
    pub per_pod_files: Vec<String>,
    /// The files that may be absent. An absent file produces no key.
    #[serde(rename = "optional", default)]
    pub optional_files: Vec<String>,
    /// The age of the oldest value. It is not a timestamp, because the clocks of nodes differ.
    #[serde(rename = "age")]
    pub age: Duration,
    /// Whether the pod is waiting for these Secrets in order to start.
    #[serde(rename = "starting")]
    pub is_pod_starting: bool,
}
