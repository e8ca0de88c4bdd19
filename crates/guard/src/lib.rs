//! Finds sensitive values and broken references in Kubernetes manifests.
//!
//! The crate does no I/O, so `keymount check`, the reconciler and the admission webhook get the
//! same result for the same input. `docs/reference/guard.md` describes the rules.
//!
//! - [`find_leaks`] scans one object for sensitive values, and [`detect`] scans plain text.
//! - [`check_manifests`] applies every [`Rule`] to the manifests of a repository.
//! - [`TaintedValues`] finds values that a render read from a Secret in the output of that render.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

pub mod detect;
mod finding;
mod json;
mod leaks;
mod manifest;
pub mod object_index;
mod rules;
mod taint;
mod waivers;
pub mod workload;

pub use finding::{Finding, FindingLocation, Rule, SecretMatch, Severity};
pub use leaks::{Leak, LeakLocation, find_leaks, redact_leaks};
pub use manifest::{LocatedManifest, ManifestOrigin, OwningApplication, RenderMethod};
pub use rules::check_manifests;
pub use taint::TaintedValues;
pub use waivers::{WAIVE_ANNOTATION, Waiver, Waivers};
