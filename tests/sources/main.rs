//! Tests of sources that need only git. Those that need a renderer or a server are in
//! `tests/cluster/sources`.

mod directories;
mod files;
mod repository;
mod revisions;
