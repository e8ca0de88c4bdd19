//! Formats desired roles and policies as HCL, JSON or Terraform.
//!
//! `desired_state` has rejected every name and path that could terminate a string or a comment.

use keymount_common::text;
use serde_json::{Value, json};

use crate::desired_state::DesiredRole;
use crate::finding::Finding;

/// Formats each policy as HCL, preceded by a comment with its role.
pub fn format_hcl(roles: &[DesiredRole]) -> String {
    roles
        .iter()
        .map(format_hcl_policy)
        .collect::<Vec<_>>()
        .join("\n")
}

fn format_hcl_policy(role: &DesiredRole) -> String {
    let fields = role.build_role_fields(&[role.policy_name()]);
    format!(
        "# Policy {}\n# Role {}: {fields}\n{}",
        role.policy_name(),
        role.to_id(),
        role.format_rules()
    )
}

/// Returns the policies, roles and findings as one JSON document.
pub fn format_json(roles: &[DesiredRole], findings: &[Finding]) -> Value {
    json!({
        "policies": roles.iter().map(build_policy_json).collect::<Vec<_>>(),
        "roles": roles.iter().map(build_role_json).collect::<Vec<_>>(),
        "findings": findings,
    })
}

fn build_policy_json(role: &DesiredRole) -> Value {
    let rules: Vec<_> = role
        .grants
        .iter()
        .map(|(path, grant)| {
            json!({
                "path": path,
                "capabilities": grant.capabilities,
                "workloads": grant.workloads,
            })
        })
        .collect();
    json!({"name": role.policy_name(), "policy": role.format_policy(), "rules": rules})
}

fn build_role_json(role: &DesiredRole) -> Value {
    let fields = role.build_role_fields(&[role.policy_name()]);
    json!({"mount": role.mount, "name": role.name, "data": fields})
}

/// Formats the roles and policies as resources of Terraform's Vault provider.
pub fn format_terraform(roles: &[DesiredRole]) -> String {
    let mut resources = Vec::new();
    for role in roles {
        let label = format_resource_label(role);
        resources.push(format_policy_resource(role, &label));
        resources.push(format_role_resource(role, &label));
    }
    resources.join("\n")
}

/// Replaces the dots that a label cannot contain. A digest keeps the roles `a.b` and `a_b`
/// distinct.
fn format_resource_label(role: &DesiredRole) -> String {
    let policy_name = role.policy_name();
    let label = policy_name.replace('.', "_");
    if role.name.contains('_') {
        format!(
            "{label}_{}",
            &text::compute_stable_digest(&policy_name)[..8]
        )
    } else {
        label
    }
}

fn format_policy_resource(role: &DesiredRole, label: &str) -> String {
    let name = role.policy_name();
    let mut body = String::new();
    for line in role.format_policy().lines() {
        body += format!("    {line}").trim_end();
        body.push('\n');
    }
    format!(
        r#"resource "vault_policy" "{label}" {{
  name   = "{name}"
  policy = <<-EOT
{body}  EOT
}}
"#
    )
}

fn format_role_resource(role: &DesiredRole, label: &str) -> String {
    let fields = role.build_role_fields(&[]);
    let mut arguments = vec![
        ("backend", format_expression(&json!(role.mount))),
        ("role_name", format_expression(&json!(role.name))),
    ];
    for (name, value) in fields.as_object().into_iter().flatten() {
        let expression = if name == "token_policies" {
            format!("[vault_policy.{label}.name]")
        } else {
            format_expression(value)
        };
        arguments.push((name, expression));
    }
    let width = arguments
        .iter()
        .map(|(name, _)| name.len())
        .max()
        .unwrap_or_default();
    let body: String = arguments
        .iter()
        .map(|(name, expression)| format!("  {name:width$} = {expression}\n"))
        .collect();
    let auth_type = if role.is_jwt { "jwt" } else { "kubernetes" };
    format!("resource \"vault_{auth_type}_auth_backend_role\" \"{label}\" {{\n{body}}}\n")
}

fn format_expression(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(format_expression).collect();
            format!("[{}]", items.join(", "))
        }
        // The provider takes the values of a claim as one comma-separated string.
        Value::Object(claims) => {
            let claims: Vec<_> = claims
                .iter()
                .map(|(name, values)| {
                    format!("{name} = join(\",\", {})", format_expression(values))
                })
                .collect();
            format!("{{ {} }}", claims.join(", "))
        }
        scalar => scalar.to_string(),
    }
}
