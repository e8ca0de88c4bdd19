//! The requests that a template makes to Vault, and their responses.

use std::collections::BTreeMap;
use std::sync::Arc;

use keymount_common::json::Json;

/// A request to Vault.
///
/// A path is exactly as the template gave it, and may include a query such as `?version=3`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum VaultCall {
    /// `secret "path"`
    Read {
        /// The path to read.
        path: String,
    },
    /// `secret "path" "key=value"`
    Write {
        /// The path to write to.
        path: String,
        /// The fields of the request body.
        args: BTreeMap<String, String>,
    },
    /// `secrets "path"`
    List {
        /// The path whose keys are listed.
        path: String,
    },
    /// `pkiCert "path" "key=value"`
    Certificate {
        /// The path that issues the certificate.
        path: String,
        /// The fields of the request body.
        args: BTreeMap<String, String>,
    },
}

/// The complete response body of each call. The list of a nonexistent path is `Json::Null`.
pub type VaultResponses = BTreeMap<VaultCall, Arc<Json>>;
