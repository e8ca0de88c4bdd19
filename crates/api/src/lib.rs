//! The Kubernetes API as keymount uses it: custom resource types, the client, Events, and the
//! request that a node sends to the controller.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

pub mod application;
pub mod application_status;
pub mod class_cache;
mod client;
mod connection_pool;
mod crd;
pub mod event;
mod names;
mod pagination;
mod pod;
mod pod_status;
pub mod project;
mod resource;
mod secret_provider_class;
pub mod secret_sync;
pub mod source;

pub use client::{
    WatchError, create_in_cluster_client, create_scoped_api, describe_error, has_status_code,
    query_with_namespace_fallback, request_refresh, watch_with_backoff,
};
pub use crd::{generate_keymount_crds, generate_upstream_crds};
pub use names::{
    CLASS_ATTRIBUTE, DEFAULT_DRIVER_NAME, FIELD_MANAGER, MAX_NAME_BYTES, REFRESH_ANNOTATION,
    is_valid_name,
};
pub use pagination::{NON_TERMINAL_PODS, list_paginated, list_paginated_by_fields};
pub use pod::{PodRef, find_node_arguments};
pub use pod_status::{
    MountStatus, ObjectVersion, PodStatus, RefreshResult, VolumeReport, VolumeStatus,
};
pub use secret_provider_class::{ClassSpec, SecretObject, SecretObjectData, SecretProviderClass};
