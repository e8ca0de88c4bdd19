//! Finds the role as which each workload logs in, and the Vault requests that it makes.

mod cluster;
mod model;
mod plan_requests;
mod pod_set;
mod pod_summary;
mod workloads;

pub use cluster::list_cluster_manifests;
pub use model::{
    AccessRequirement, AccessRequirements, UnresolvedKind, UnresolvedRequirement, WorkloadLogin,
    WorkloadRef,
};
pub(crate) use plan_requests::{PlanRequests, PlannedRequest};
