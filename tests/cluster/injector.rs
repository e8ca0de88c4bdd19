//! Annotated pods, through the webhook.

mod admission;
mod entrypoints;
mod files;
mod variables;

use keymount_harness::*;

/// Builds Vault Agent Injector annotations that opt in with the fixture's role. The keys of
/// `annotations` omit the `vault.hashicorp.com/` prefix.
pub(crate) fn build_agent_annotations(fixture: &TestFixture, annotations: Value) -> Value {
    let annotations = merge_json(
        json!({"agent-inject": "true", "role": fixture.name}),
        annotations,
    );
    annotations
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, value)| (format!("vault.hashicorp.com/{name}"), value.clone()))
        .collect()
}

/// Builds keymount's own annotations that opt in with the fixture's role.
pub(crate) fn build_keymount_annotations(fixture: &TestFixture) -> Value {
    json!({"keymount.dev/inject": "true", "keymount.dev/role": fixture.name})
}

/// Builds a container's `env` from pairs of name and value.
pub(crate) fn build_env<const N: usize>(variables: [(&str, &str); N]) -> Value {
    variables
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect()
}

/// Sets `restartPolicy: Never`.
pub(crate) fn disable_restart(mut pod: Value) -> Value {
    pod["spec"]["restartPolicy"] = "Never".into();
    pod
}

/// Builds a template that prints one field of a response's `.Data`.
pub(crate) fn build_field_template(call: &str, field: &str) -> String {
    format!("{{{{ with secret {call} }}}}{{{{ .Data.{field} }}}}{{{{ end }}}}")
}
