//! The per-template settings of the Vault Agent.

use serde::{Deserialize, Serialize};

/// Settings that affect how a template is parsed and evaluated. They are part of the node state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateOptions {
    /// Replaces `{{`, unless it is empty.
    #[serde(rename = "left_delimiter")]
    pub left_delimiter: Option<String>,
    /// Replaces `}}`, unless it is empty.
    #[serde(rename = "right_delimiter")]
    pub right_delimiter: Option<String>,
    /// Whether reading a missing map key fails the render, instead of printing `<no value>`.
    #[serde(rename = "error_on_missing_key")]
    pub error_on_missing_key: bool,
}
