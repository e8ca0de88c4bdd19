//! Where a status, and with it the inventory, is stored.

use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation, TestOperation};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use keymount_api::FIELD_MANAGER;
use keymount_api::application::Application;
use keymount_api::application_status::ApplicationStatus;
use keymount_api::event::{self, EventReason};
use keymount_common::object::str_or_empty;
use kube::api::Patch;
use serde_json::json;

use crate::cluster::api_error::ApiError;
use crate::cluster::api_resource::ObjectEndpoint;
use crate::cluster::client::ClusterClient;

/// The object that holds a status.
pub enum StatusStore {
    /// The `status` subresource of an Application.
    Application {
        /// A client for the cluster that holds the Application.
        client: ClusterClient,
        /// The Application, including its UID.
        object_reference: Box<ObjectReference>,
    },
    /// The key `status` of a ConfigMap, for a directory that the command line syncs.
    ConfigMap {
        /// A client for the cluster that holds the ConfigMap.
        client: ClusterClient,
        /// The namespace of the ConfigMap.
        namespace: String,
        /// The name of the ConfigMap.
        name: String,
    },
}

/// Why a status cannot be read or stored.
#[derive(Debug, thiserror::Error)]
pub enum StatusError {
    /// Reading the ConfigMap failed.
    #[error(transparent)]
    Read(ApiError),
    /// The ConfigMap exists, but has no valid status.
    #[error("the ConfigMap {namespace}/{name} holds no inventory")]
    Malformed {
        /// The namespace of the ConfigMap.
        namespace: String,
        /// The name of the ConfigMap.
        name: String,
    },
    /// Writing the status failed.
    #[error("cannot record the inventory: {0}")]
    Write(ApiError),
}

impl StatusStore {
    /// Reads the status that an earlier sync stored in the ConfigMap. Returns an empty status if there is
    /// none, and for an Application, whose status comes with its object.
    pub async fn read_status(&self) -> Result<ApplicationStatus, StatusError> {
        let Self::ConfigMap {
            client,
            namespace,
            name,
        } = self
        else {
            return Ok(ApplicationStatus::default());
        };
        let endpoint = ObjectEndpoint::new::<ConfigMap>(Some(namespace), name);
        let Some(config_map) = client.get(&endpoint).await.map_err(StatusError::Read)? else {
            return Ok(ApplicationStatus::default());
        };
        serde_json::from_str(str_or_empty(&config_map["data"]["status"])).map_err(|_| {
            StatusError::Malformed {
                namespace: namespace.clone(),
                name: name.clone(),
            }
        })
    }

    pub(super) async fn write_status(&self, status: &ApplicationStatus) -> Result<(), StatusError> {
        let result = match self {
            Self::Application {
                client,
                object_reference,
            } => {
                let name = object_reference.name.as_deref().unwrap_or_default();
                let endpoint =
                    ObjectEndpoint::new::<Application>(object_reference.namespace.as_deref(), name);
                // The test keeps the inventory from being written to a new Application of the same name.
                let operations = vec![
                    PatchOperation::Test(TestOperation {
                        path: PointerBuf::from_tokens(["metadata", "uid"]),
                        value: json!(object_reference.uid),
                    }),
                    PatchOperation::Add(AddOperation {
                        path: PointerBuf::from_tokens(["status"]),
                        value: json!(status),
                    }),
                ];
                client
                    .patch_status(&endpoint, &Patch::Json(json_patch::Patch(operations)))
                    .await
            }
            Self::ConfigMap {
                client,
                namespace,
                name,
            } => {
                let body = json!({
                    "apiVersion": "v1",
                    "kind": "ConfigMap",
                    "metadata": {"name": name},
                    "data": {"status": json!(status).to_string()},
                });
                client
                    .apply(
                        &ObjectEndpoint::new::<ConfigMap>(Some(namespace), name),
                        FIELD_MANAGER,
                        &body,
                    )
                    .await
            }
        };
        result.map(drop).map_err(StatusError::Write)
    }

    /// Logs `message` and posts it as an Event of the Application. A directory has no Events.
    pub(super) fn emit_event(&self, reason: EventReason, message: &str) {
        if let Self::Application {
            client,
            object_reference,
        } = self
        {
            tracing::info!(
                namespace = object_reference.namespace,
                app = object_reference.name,
                "{message}"
            );
            event::emit_event(
                &client.cluster.kube_client,
                ObjectReference::clone(object_reference),
                reason,
                message,
            );
        }
    }

    /// Formats the arguments with which `keymount sync` selects the Application `name`.
    pub(super) fn format_sync_target(&self, name: &str) -> String {
        match self {
            Self::Application {
                object_reference, ..
            } => {
                format!(
                    "{name} -n {}",
                    object_reference.namespace.as_deref().unwrap_or_default()
                )
            }
            Self::ConfigMap { .. } => "DIR".into(),
        }
    }
}
