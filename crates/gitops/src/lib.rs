//! Reconciles one Application against its destination cluster.
//!
//! The controller and the command line both call [`ApplicationReconciler::reconcile`], which does the
//! work that is possible now and returns when to call it again. Start reading there.
//!
//! The table lists the modules from the entry point down to the API client.
//!
//! | Modules | Responsibility |
//! |---|---|
//! | `reconciler` | The reconcile function, and the command line's preview |
//! | `sync` | Sync operations, hooks and self-heal |
//! | `diff`, `prune`, `status` | The other stages of a reconcile |
//! | `state`, `cycle`, `progress` | The state that outlasts a reconcile, the inputs of one, and step results |
//! | `render`, `inventory`, `apply_body` | From sources to the desired state; the state of each resource |
//! | `context`, `error` | The parsed spec, permissions and clients of one Application |
//! | `registry`, `model`, `ssa`, `cluster` | State shared by all Applications; data types; server-side apply; the API client |

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

mod apply_body;
mod cluster;
mod context;
mod cycle;
mod diff;
mod error;
mod inventory;
mod model;
mod progress;
mod prune;
mod reconciler;
mod registry;
mod render;
mod ssa;
mod state;
mod status;
mod sync;
mod util;

pub use keymount_source::SECRET_TYPE_LABEL;

pub use crate::cluster::api_error::ApiError;
pub use crate::cluster::api_resource::ObjectEndpoint;
pub use crate::cluster::client::ClusterClient;
pub use crate::cluster::secret::{ClusterSecret, ClusterSecretError};
pub use crate::cluster::{Cluster, DestinationError};
pub use crate::context::ApplicationContext;
pub use crate::cycle::ReconcileRequest;
pub use crate::error::Error;
pub use crate::model::app_of_apps::{
    TreeNode, build_application_tree, convert_argo_resource, find_parent_id, is_child_resource,
};
pub use crate::model::application_id::ApplicationId;
pub use crate::model::application_info::ApplicationInfo;
pub use crate::model::permissions::{PermissionError, Permissions, ProjectIndex, find_tenant};
pub use crate::model::spec::{SpecError, ValidatedSpec};
pub use crate::reconciler::local_context::ApplicationOrigin;
pub use crate::reconciler::preview::preview_sync;
pub use crate::reconciler::resource_change::{ChangeAction, ResourceChange};
pub use crate::reconciler::{ApplicationReconciler, ReconcileResult};
pub use crate::registry::ApplicationRegistry;
pub use crate::render::build_render_target;
pub use crate::render::guard::parse_application_waivers;
pub use crate::render::values_from::ClusterValues;
pub use crate::ssa::managed_fields::contains_fields;
pub use crate::status::store::{StatusError, StatusStore};
pub use crate::sync::namespace::create_namespace;
