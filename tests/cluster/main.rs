//! End-to-end tests against the installed chart, a real kubelet and a real Vault. `make test` runs
//! them in the lab.

mod agent_templates;
mod chart;
mod connections;
mod dashboard;
mod errors;
mod examples;
mod explain;
mod extract;
mod gitops;
mod guard;
mod injector;
mod kubernetes_limits;
mod leaks;
mod leases;
mod lifecycle;
mod migrate;
mod mounting;
mod policy;
mod providers;
mod refresh;
mod restart;
mod scale;
mod secret_sync;
mod sources;
mod templates;
// This module must sort last by name. Its tests need exclusive use of the cluster, so they should
// start after the others have finished.
mod whole_cluster_faults;
