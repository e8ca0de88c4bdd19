//! Constructors that the unit tests share. No test sends a request.

use std::sync::Arc;

use keymount_plan::{LoginConfig, VaultConfig};
use serde_json::json;

pub(crate) fn create_vault_config() -> Arc<VaultConfig> {
    Arc::new(VaultConfig::new_unrestricted(
        Vec::new(),
        None,
        "kubernetes",
    ))
}

pub(crate) fn create_login() -> Arc<LoginConfig> {
    let login = json!({
        "endpoint": {"address": "https://vault.invalid/", "tls": {"skip_verify": false}},
        "mount": "kubernetes",
        "role": "app",
        "audiences": ["vault"],
    });
    serde_json::from_value(login).unwrap()
}
