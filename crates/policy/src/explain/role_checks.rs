//! Checks that the pod could log in: the role exists, is bound to it, and accepts its audience.

use keymount_common::text;
use keymount_plan::{LoginConfig, PodInfo};
use keymount_vault::{CliClient, CliClientError, VaultError};

use super::check::CheckKind::{Audience, Role};
use super::check::CheckResult;
use crate::ids::RoleId;
use crate::live_state::{self, AuthRole, has_accepted_audience};

/// Reads the role of `login`. It returns `None` for an invalid role name, which could redirect the
/// user's request to another path.
pub(super) async fn read_login_role(
    vault: &CliClient,
    login: &LoginConfig,
) -> Result<Option<AuthRole>, CliClientError> {
    if !login
        .role
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    {
        return Ok(None);
    }
    live_state::read_role(vault, &login.mount, &login.role)
        .await
        .map(Some)
}

/// Returns the role check and the audience check for the result of [`read_login_role`].
///
/// `is_config_known` is whether the admin's default auth mount was read, and not assumed.
pub(super) fn check_role(
    role: &Result<Option<AuthRole>, CliClientError>,
    login: &LoginConfig,
    pod: &PodInfo,
    is_config_known: bool,
) -> Vec<CheckResult> {
    let id = RoleId::new(&login.mount, &login.role);
    let role_check = match role {
        Ok(Some(role)) => {
            return vec![
                check_binding(role, &id, pod),
                check_audience(role, &id, login),
            ];
        }
        Ok(None) => report_missing_role(&id),
        Err(error) => report_read_error(error, &id, is_config_known),
    };
    vec![role_check, CheckResult::new_unchecked(Audience, "")]
}

fn report_read_error(error: &CliClientError, id: &RoleId, is_config_known: bool) -> CheckResult {
    let Some(VaultError::NotFound(message)) = error.vault_error() else {
        return CheckResult::new_unchecked(Role, error);
    };
    if !is_config_known {
        return CheckResult::new_unchecked(
            Role,
            format!("there is no {id}, but the admin's default auth mount is not visible to you"),
        );
    }
    // A 404 has a message only if no auth method handles the path.
    if message.is_empty() {
        return report_missing_role(id);
    }
    CheckResult::new_failed(
        Role,
        format!("Vault has no Kubernetes or JWT auth at auth/{}", id.mount),
        "Enable it there, or correct vaultAuthMountPath, keymount.dev/auth-mount or the chart \
         value vault.authMount",
    )
}

fn report_missing_role(id: &RoleId) -> CheckResult {
    CheckResult::new_failed(
        Role,
        format!("the role {id} does not exist"),
        "Correct the role's name, or create it with `keymount policy apply`",
    )
}

fn check_binding(role: &AuthRole, id: &RoleId, pod: &PodInfo) -> CheckResult {
    let account = format!("{}/{}", pod.namespace, pod.service_account);
    match role.is_bound_to(&pod.namespace, &pod.service_account) {
        Some(true) if role.bound_cidrs.is_empty() => {
            CheckResult::new_passed(Role, format!("{id} admits {account}"))
        }
        Some(true) => {
            let cidrs = format_names(&role.bound_cidrs);
            let reason = format!(
                "{id} admits {account} only from {cidrs} (token_bound_cidrs), and requests come \
                 from the node"
            );
            CheckResult::new_unchecked(Role, reason)
        }
        None => CheckResult::new_unchecked(
            Role,
            format!("{id} admits by labels or claims, which only a login would test"),
        ),
        Some(false) => {
            let names = format_names(&role.service_accounts);
            let namespaces = format_names(&role.namespaces);
            CheckResult::new_failed(
                Role,
                format!(
                    "{id} does not admit {account}: it binds the accounts {names} in the \
                     namespaces {namespaces}"
                ),
                format!(
                    "Run the pod as an account that the role binds, or give {account} a role \
                     with `keymount policy apply`"
                ),
            )
        }
    }
}

fn check_audience(role: &AuthRole, id: &RoleId, login: &LoginConfig) -> CheckResult {
    if role.audiences.is_empty() {
        return CheckResult::new_passed(Audience, "any");
    }
    let expected = format_names(&role.audiences);
    if role.accepts_audiences(&login.audiences) {
        return CheckResult::new_passed(Audience, expected);
    }
    let preferred = login.audiences.first().map_or_default(String::as_str);
    CheckResult::new_failed(
        Audience,
        format!(
            "{id} expects the audience {expected}, and the pod tries {}",
            format_names(&login.audiences)
        ),
        format!(
            "Set the role's audience to {preferred:?}, or name the role's in the class's \
             `audience` or keymount.dev/audience, and in the chart value vault.audiences"
        ),
    )
}

/// Returns a failed check if none of kubelet's `token_audiences` suits `login`.
pub(super) fn check_token_audiences(
    login: &LoginConfig,
    token_audiences: Option<&[String]>,
) -> Option<CheckResult> {
    let audience = login.audiences.first()?;
    if has_accepted_audience(&login.audiences, token_audiences?) {
        return None;
    }
    Some(CheckResult::new_failed(
        Audience,
        format!("kubelet gets pods no token for the audience {audience:?}"),
        "Add it to the chart value vault.audiences",
    ))
}

fn format_names(names: &[String]) -> String {
    text::format_quoted_list(names.iter().map(String::as_str))
}
