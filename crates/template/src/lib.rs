//! The template language of the Vault Agent: Go's `text/template`, with the functions of
//! consul-template and Sprig.
//!
//! Templates are untrusted input to a privileged process. A render therefore does no I/O, is
//! limited in steps, depth and memory, and returns errors that contain no part of any value.
//!
//! [`Template::render`] returns the first Vault call for which it has no response. The caller
//! fetches that response and renders again, until the outcome is [`RenderOutcome::Done`].

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

mod budget;
mod context;
mod error;
mod eval;
mod format;
mod functions;
mod helm_values;
mod json;
mod lexer;
mod limits;
mod options;
mod output;
mod parser;
mod regex_cache;
mod static_analysis;
mod strconv;
mod syntax_tree;
mod template;
#[cfg(test)]
mod tests;
mod traversal;
mod value;
mod vault_call;
mod yaml;

pub use self::error::Error;
pub use self::helm_values::render_helm_values;
pub use self::options::TemplateOptions;
pub use self::output::{RenderOutcome, RenderedOutput, WrittenFile};
pub use self::static_analysis::{CallUsage, StaticAnalysis};
pub use self::template::Template;
pub use self::vault_call::{VaultCall, VaultResponses};
