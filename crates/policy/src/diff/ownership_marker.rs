//! The comment that marks a policy as managed by `policy apply`.
//!
//! A role cannot store a comment, so it is managed if it lists the policy that was generated for
//! it.

use keymount_common::text;
use serde::{Deserialize, Serialize};

use crate::acl::AclPolicy;
use crate::desired_state::{DesiredRole, format_policy_name};
use crate::ids::RoleId;

// Both are stored in Vault. A different text would rewrite or orphan every managed policy.
const MARKER_PREFIX: &str = "# keymount: ";
const POLICY_HEADER: &str =
    "# Made by `keymount policy apply`. Keep rules of your own in another policy.\n";

/// The JSON in the first line of a managed policy. Its field names are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct OwnershipMarker {
    /// The repository or cluster from which the policy was generated.
    pub(crate) source: String,
    mount: String,
    role: String,
    /// Whether the role existed before `policy apply` managed it.
    #[serde(
        default,
        rename = "adopted",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub(crate) is_adopted: bool,
    /// The digest of the policy text after the marker.
    digest: String,
}

impl OwnershipMarker {
    /// Returns the policy text of `role`, beginning with a marker.
    pub(crate) fn format_marked_policy(
        role: &DesiredRole,
        source: &str,
        is_adopted: bool,
    ) -> String {
        let body = format!("{POLICY_HEADER}{}", role.format_rules());
        let marker = Self {
            source: source.into(),
            mount: role.mount.clone(),
            role: role.name.clone(),
            is_adopted,
            digest: text::compute_stable_digest(body.trim()),
        };
        format!("{MARKER_PREFIX}{}\n{body}", serde_json::json!(marker))
    }

    /// Parses the marker of `policy`. A copy of a managed policy under another name has none.
    pub(crate) fn from_policy(policy: &AclPolicy) -> Option<Self> {
        let (json, _) = policy.text.strip_prefix(MARKER_PREFIX)?.split_once('\n')?;
        let marker: Self = serde_json::from_str(json).ok()?;
        (policy.name == format_policy_name(&marker.mount, &marker.role)).then_some(marker)
    }

    /// Returns whether `policy`, which has this marker, was edited after it was generated.
    pub(crate) fn is_policy_edited(&self, policy: &AclPolicy) -> bool {
        let (_, body) = policy.text.split_once('\n').unwrap_or_default();
        self.digest != text::compute_stable_digest(body.trim())
    }

    pub(crate) fn to_role_id(&self) -> RoleId {
        RoleId::new(&self.mount, &self.role)
    }
}
