//! The fields of an Application that other Applications depend on.

use keymount_api::source::ApplicationSource;

use super::application_id::ApplicationId;

/// What the registry needs to know from an Application's own object.
#[derive(Default)]
pub struct ApplicationInfo {
    /// `metadata.generation`.
    pub generation: i64,
    /// The sources that it renders.
    pub sources: Vec<ApplicationSource>,
    /// Of two Applications that declare one resource, the one with the higher priority owns it.
    pub priority: i32,
    /// The namespace whose deployer it impersonates, if any.
    pub tenant: Option<String>,
    /// The Application that applied it, if any.
    pub parent: Option<ApplicationId>,
    /// Whether it applies its desired state without a manual sync.
    pub is_automated: bool,
    /// Whether it has a deletion timestamp.
    pub is_deleting: bool,
}
