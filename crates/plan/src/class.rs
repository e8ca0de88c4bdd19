//! Builds the Plan of a SecretProviderClass.

mod objects;
pub(crate) mod parameters;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keymount_api::ClassSpec;

use self::parameters::ClassParameters;
pub use self::parameters::DEFAULT_ROLE_ATTRIBUTE;
use crate::error::{ClassError, Error};
use crate::model::{Plan, RefreshPolicy, VolumeLayout};
use crate::pod_info::PodInfo;
use crate::vault_config::VaultConfig;

/// Returns whether keymount implements the class's provider itself, without a plug-in.
pub fn is_built_in_provider(spec: &ClassSpec) -> bool {
    matches!(spec.provider.trim(), "vault" | "openbao")
}

/// Returns the class's `refreshInterval`, or the admin's default.
pub fn parse_refresh_interval(spec: &ClassSpec, config: &VaultConfig) -> Result<Duration, Error> {
    ClassParameters::from_spec(spec, &mut Vec::new()).parse_refresh_interval(config)
}

/// Builds the Plan for a volume of `pod` that mounts the class `spec` with the `volumeAttributes`
/// in `attributes`.
///
/// Unknown names are appended to `warnings` even on failure, because a misspelling often explains
/// the error.
pub fn from_class(
    spec: &ClassSpec,
    attributes: &BTreeMap<String, String>,
    pod: &PodInfo,
    config: &VaultConfig,
    warnings: &mut Vec<String>,
) -> Result<Plan, Error> {
    let mut parameters = ClassParameters::from_spec(spec, warnings);
    parameters.merge_attributes(attributes, warnings)?;
    // `objects` is parsed first for its warnings, but an error in the login is reported first.
    let outputs = match parameters.get("objects") {
        Some(yaml) => objects::parse_objects(yaml, pod, warnings),
        None => Err(Error::new("objects", ClassError::MissingObjects)),
    };
    let login = parameters.parse_login(config)?;
    let poll_interval = parameters.parse_refresh_interval(config)?;
    Ok(Plan {
        login: Arc::new(login),
        outputs: outputs?,
        refresh_policy: RefreshPolicy::from_poll_interval(poll_interval),
        layout: VolumeLayout::Atomic,
        blocking: true,
    })
}
