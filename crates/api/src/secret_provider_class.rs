//! The `SecretProviderClass` custom resource of the Secrets Store CSI Driver.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::impl_resource;

/// Declares the secrets in a volume, and the login that reads them.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SecretProviderClass {
    /// Standard object metadata.
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// The provider and its parameters.
    #[serde(default)]
    pub spec: ClassSpec,
}

impl_resource!(
    SecretProviderClass,
    "secrets-store.csi.x-k8s.io",
    "v1",
    "SecretProviderClass",
    "secretproviderclasses"
);

/// The spec of a SecretProviderClass.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassSpec {
    /// `vault`, `openbao`, or the name of a provider plug-in on the node.
    pub provider: String,
    /// The provider's settings.
    pub parameters: BTreeMap<String, String>,
    /// Kubernetes Secrets to keep in sync with the volume's files.
    pub secret_objects: Vec<SecretObject>,
}

/// A Kubernetes Secret that is synced from the volume's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SecretObject {
    /// The Secret's name.
    pub secret_name: String,
    /// The Secret's type. Defaults to Opaque.
    pub r#type: String,
    /// Labels to set on the Secret.
    pub labels: BTreeMap<String, String>,
    /// Annotations to set on the Secret.
    pub annotations: BTreeMap<String, String>,
    /// The Secret's keys. If empty, each file of the volume becomes a key.
    pub data: Vec<SecretObjectData>,
}

/// Maps one file of the volume to one key of the Secret.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SecretObjectData {
    /// The name of a file in the volume.
    pub object_name: String,
    /// The key in the Secret.
    pub key: String,
}

impl SecretProviderClass {
    /// Returns `uid/generation`, which changes when the spec changes or the object is recreated.
    pub fn format_spec_version(&self) -> String {
        let uid = self.metadata.uid.as_deref().unwrap_or_default();
        let generation = self.metadata.generation.unwrap_or_default();
        format!("{uid}/{generation}")
    }
}

impl ClassSpec {
    /// Returns whether any of `secret_objects` includes the file `file_name`.
    pub fn is_file_synced(secret_objects: &[SecretObject], file_name: &str) -> bool {
        secret_objects.iter().any(|secret| {
            secret.data.is_empty()
                || secret
                    .data
                    .iter()
                    .any(|entry| entry.object_name.trim() == file_name)
        })
    }
}
