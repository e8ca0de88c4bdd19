//! `keymount node`: the CSI driver, which manages each volume from publish to unpublish.
//!
//! A mount goes through these modules, in order:
//!
//! 1. `csi` receives kubelet's call, and `request` validates it.
//! 2. `driver::publish` runs the steps of the mount, and rolls back a failed one.
//! 3. `volume::source` turns the SecretProviderClass into a Plan.
//! 4. `volume::files` renders the Plan with [`keymount_secrets::SecretSet::render_plan`], and
//!    writes the files to the tmpfs through `filesystem`.
//! 5. `pod::worker` sends `secretObjects` to the controller, and then refreshes the pod's volumes
//!    in the background.
//!
//! `driver::recovery` hands the pods over from one process to the next. The serialized names in
//! this crate are node state format 1. They must not change, because both an upgraded and a
//! rolled-back node read the records.

#![cfg(target_os = "linux")]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

mod config;
mod context;
mod controller_client;
mod csi;
mod driver;
mod env_binary;
mod error;
mod filesystem;
mod gauges;
mod metrics;
mod pod;
mod pod_status;
pub mod proto;
mod provider;
mod registration;
mod request;
mod server;
mod socket;
mod volume;

pub use config::NodeConfig;
pub use server::{Error, run};
