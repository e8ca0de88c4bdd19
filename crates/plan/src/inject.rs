//! Computes the volumes that a pod's annotations and references request, and the patch that adds
//! them. It performs no I/O.
//!
//! The webhook applies the patch. The commands that read repositories use the same code to predict
//! what the webhook would do.

mod agent_annotations;
mod entrypoint;
mod env_sources;
mod legacy_injectors;
mod mutation;
mod opt_in;
mod patch;
mod pod;
pub mod references;
#[cfg(test)]
mod tests;

pub use entrypoint::ImageEntrypoint;
pub use legacy_injectors::{
    BANK_VAULTS_WEBHOOK_SUFFIX, InstalledInjectors, LEGACY_INJECTOR_CONTAINERS,
    find_legacy_injector_container,
};
pub use mutation::PodMutation;
pub use opt_in::{InjectionRequest, check_unresolved_references};
pub use pod::{
    ExecCommand, PodContainer, build_pod_info, is_injected_volume, iter_containers,
    iter_exec_commands,
};
