//! Renders git directories, Helm charts and kustomizations to manifests that record their file
//! and line.
//!
//! Rendering has two stages. [`SourceCache::resolve_sources`] pins the revisions and lists every
//! input file, which is cheap. [`PreparedRender::render_manifests`] then returns all manifests or
//! an error, never a partial result. See `docs/reference/sources.md`.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

pub mod oci;
pub mod repository_url;
pub mod spans;
pub mod version;

mod access;
mod ascii_regex;
mod cache;
mod charts;
mod checkout;
mod credentials;
mod directory;
mod error;
mod files;
mod git;
mod helm;
mod http_client;
mod input_files;
mod kustomize;
mod manifest;
mod prepared_render;
mod process;
mod renderer;
mod resources;
mod sandbox;
mod source_cache;
mod source_plan;
mod stderr_redaction;
mod target;
mod tree;
mod values;
mod yaml;

pub use access::SourceAccess;
pub use checkout::Checkout;
pub use credentials::{RepositoryCredentials, SECRET_TYPE_LABEL};
pub use error::{
    ChartResource, Error, FileError, GitError, RemoteError, RequestError, SpecError, ToolError,
    UnsupportedFeature, YamlError,
};
pub use files::read_file;
pub use kustomize::KUSTOMIZATION_FILE_NAMES;
pub use manifest::{Manifest, parse_manifests, parse_manifests_leniently};
pub use prepared_render::PreparedRender;
pub use repository_url::{compute_repository_key, format_source_url, is_local_source};
pub use source_cache::SourceCache;
pub use source_plan::validate_source;
pub use target::{Capabilities, RenderTarget};
pub use values::{RequiredObject, SecretContent, SecretInput};
pub use yaml::parse_first_document;
