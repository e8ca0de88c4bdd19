//! Parses every way of declaring secrets into a [`Plan`]: who logs in where, which requests are
//! made, and which files are written.
//!
//! A `Plan` is plain data. Building one performs no I/O, and enforces the admin's [`VaultConfig`].
//!
//! - [`from_class`] parses a SecretProviderClass.
//! - [`from_injected`] parses a volume that the webhook added for a pod's annotations.
//! - [`inject`] computes those volumes, and the patch that adds them to the pod.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

pub mod agent;
mod annotations;
mod class;
mod context;
mod error;
mod file_name;
pub mod inject;
pub mod injected_volume;
mod model;
mod pod_info;
mod reference;
pub mod secret_objects;
mod variables;
mod vault_config;
mod warnings;

pub use annotations::{Annotation, AnnotationDialect, PodAnnotations};
pub use class::{DEFAULT_ROLE_ATTRIBUTE, from_class, is_built_in_provider, parse_refresh_interval};
pub use error::{Error, ErrorReason};
pub use file_name::{FileName, FileNameRule, InvalidFileName};
pub use injected_volume::from_injected;
pub use model::{
    ContainerVariables, DocumentFormat, FileMapping, LoginConfig, OutputPresence, OutputSource,
    Plan, PlanOutput, RefreshPolicy, SecretFile, ValueEncoding, VolumeLayout,
};
pub use pod_info::PodInfo;
pub use reference::{ReferenceError, VaultReference};
pub use variables::{ContainerReferences, VARIABLES_ATTRIBUTE, parse_env_from_paths};
pub use vault_config::VaultConfig;
