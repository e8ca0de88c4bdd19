//! Faults that affect the whole node or cluster. Each test has exclusive use of the cluster.

mod crashes;
mod gitops;
mod injection;
mod operations;
