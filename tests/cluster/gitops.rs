//! The reconciler, with a real Gitea, a real registry and a second API server.

mod app_of_apps;
mod clusters;
mod commands;
mod drift;
mod failures;
mod health;
mod hooks;
mod ownership;
mod ownership_transfer;
mod projects;
mod prune;
mod rendering;
mod secret_scan;
mod secrets;
mod syncing;
mod tenants;
mod values;
mod webhooks;

use keymount_harness::manifests::*;
use keymount_harness::*;

const NO_NAMES: [&str; 0] = [];

/// Builds a chart template for a ConfigMap whose value is the result of `expression`.
fn build_config_map_template(name: &str, expression: &str) -> String {
    format!(
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  value: {{{{ {expression} | quote }}}}\n"
    )
}

/// Builds the spec of an Application without automated sync.
fn build_manual_sync_spec() -> Value {
    json!({"syncPolicy": null})
}
