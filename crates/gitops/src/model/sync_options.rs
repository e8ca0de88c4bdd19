//! Argo CD's sync options, as `spec.syncPolicy.syncOptions` and an annotation give them.

use keymount_common::text::{parse_bool, truncate_bytes};
use kube::api::PropagationPolicy;

const MAX_QUOTED_OPTION_BYTES: usize = 64;

/// The sync options of an Application or of one of its resources.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SyncOptions {
    /// `Prune`: applies when the desired state no longer has the resource.
    pub(crate) prune: DeletionPolicy,
    /// `Delete`: applies when the Application is deleted.
    pub(crate) delete: DeletionPolicy,
    pub(crate) propagation: PropagationPolicy,
    pub(crate) create_namespace: bool,
    pub(crate) prune_last: bool,
    /// Recreates an object whose update is invalid.
    pub(crate) force: bool,
    /// `FailOnSharedResource`, or `spec.stopOnConflict`.
    pub(crate) stop_on_conflict: bool,
}

/// Whether a resource may be deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DeletionPolicy {
    Allowed,
    Confirm,
    Never,
}

/// A sync option whose name or value is not supported.
#[derive(Debug, thiserror::Error)]
#[error("the option {option:?} is not supported")]
pub struct UnsupportedOptionError {
    option: String,
}

impl Default for SyncOptions {
    fn default() -> Self {
        Self {
            prune: DeletionPolicy::Allowed,
            delete: DeletionPolicy::Allowed,
            propagation: PropagationPolicy::Background,
            create_namespace: false,
            prune_last: false,
            force: false,
            stop_on_conflict: false,
        }
    }
}

impl SyncOptions {
    /// Sets the options of a `list` such as `Prune=false,Force=true`.
    pub(crate) fn set_options(&mut self, list: &str) -> Result<(), UnsupportedOptionError> {
        for option in list
            .split(',')
            .map(str::trim)
            .filter(|option| !option.is_empty())
        {
            self.set_option(option)
                .ok_or_else(|| UnsupportedOptionError {
                    option: truncate_bytes(option, MAX_QUOTED_OPTION_BYTES).into(),
                })?;
        }
        Ok(())
    }

    /// Returns `None` if `option` is not supported.
    fn set_option(&mut self, option: &str) -> Option<()> {
        let (name, value) = option.split_once('=')?;
        match name {
            "Prune" => self.prune = parse_deletion_policy(value)?,
            "Delete" => self.delete = parse_deletion_policy(value)?,
            "CreateNamespace" => self.create_namespace = parse_bool(value)?,
            "PruneLast" => self.prune_last = parse_bool(value)?,
            "Force" => self.force = parse_bool(value)?,
            "FailOnSharedResource" => self.stop_on_conflict |= parse_bool(value)?,
            "PrunePropagationPolicy" => self.propagation = parse_propagation_policy(value)?,
            // These are validated, but have no effect.
            "ServerSideApply"
            | "Replace"
            | "RespectIgnoreDifferences"
            | "ApplyOutOfSyncOnly"
            | "SkipDryRunOnMissingResource"
            | "Validate" => {
                parse_bool(value)?;
            }
            _ => return None,
        }
        Some(())
    }
}

fn parse_deletion_policy(value: &str) -> Option<DeletionPolicy> {
    if value == "confirm" {
        return Some(DeletionPolicy::Confirm);
    }
    let is_allowed = parse_bool(value)?;
    Some(if is_allowed {
        DeletionPolicy::Allowed
    } else {
        DeletionPolicy::Never
    })
}

fn parse_propagation_policy(value: &str) -> Option<PropagationPolicy> {
    match value {
        "foreground" => Some(PropagationPolicy::Foreground),
        "background" => Some(PropagationPolicy::Background),
        "orphan" => Some(PropagationPolicy::Orphan),
        _ => None,
    }
}
