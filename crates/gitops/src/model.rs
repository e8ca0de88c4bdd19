//! The data that the reconcile stages share. Nothing here performs I/O.

pub(crate) mod app_of_apps;
pub(crate) mod application_id;
pub(crate) mod application_info;
pub(crate) mod desired_resource;
pub(crate) mod desired_state;
pub(crate) mod health;
pub(crate) mod live_summary;
pub(crate) mod manifest;
pub(crate) mod permissions;
pub(crate) mod project_rules;
pub(crate) mod spec;
pub(crate) mod sync_annotations;
pub(crate) mod sync_options;
pub(crate) mod tracking;
