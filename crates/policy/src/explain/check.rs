//! The result of one diagnostic check. Its serialized form is the JSON output of `explain`.

use std::fmt;

use serde::Serialize;

/// The subject of a check, in the order in which a mount depends on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckKind {
    /// The webhook injected what the pod requests.
    Injector,
    /// The CSI driver runs on the pod's node.
    Driver,
    /// The SecretProviderClass or the injected volume is valid.
    Class,
    /// The ServiceAccount exists.
    #[serde(rename = "account")]
    ServiceAccount,
    /// The user's Vault is the pod's, and is unsealed.
    Vault,
    /// The auth role exists, and is bound to the ServiceAccount.
    Role,
    /// The role accepts the audience of the pod's token.
    Audience,
    /// The role's policies grant each request.
    Policy,
    /// Each requested path exists.
    Path,
    /// Each requested key exists.
    Key,
    /// The node reports no error.
    Node,
}

/// The outcome of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckState {
    /// The check passed.
    Ok,
    /// The check failed.
    Broken,
    /// The check could not be performed.
    Unchecked,
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct CheckResult {
    /// What was checked.
    #[serde(rename = "link")]
    pub kind: CheckKind,
    /// The outcome.
    pub state: CheckState,
    /// The details. It is empty if the check was skipped for the same reason as an earlier one.
    pub message: String,
    /// The advice for a failed check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl CheckResult {
    pub(super) fn new_passed(kind: CheckKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            state: CheckState::Ok,
            message: message.into(),
            fix: None,
        }
    }

    pub(super) fn new_unchecked(kind: CheckKind, reason: impl fmt::Display) -> Self {
        Self {
            kind,
            state: CheckState::Unchecked,
            message: reason.to_string(),
            fix: None,
        }
    }

    pub(super) fn new_failed(
        kind: CheckKind,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            kind,
            state: CheckState::Broken,
            message: message.into(),
            fix: Some(fix.into()),
        }
    }

    pub(super) fn is_failed(&self) -> bool {
        self.state == CheckState::Broken
    }
}

/// Writes the serialized name, and honours the formatter's width.
impl fmt::Display for CheckKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Splits an error message into its first sentence and the advice that follows it.
pub(super) fn split_advice(message: &str) -> Option<(&str, &str)> {
    message.split_once(". ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_kind_displays_serialized_name_with_padding() {
        assert_eq!(format!("{:<8}|", CheckKind::ServiceAccount), "account |");
    }
}
