//! Builds the Plan of a volume that the webhook adds.
//!
//! The volume's attributes are the pod's annotations. The webhook and the node validate them with
//! the same code, so a manually written volume cannot bypass a restriction.

mod login;

use std::collections::BTreeMap;
use std::sync::Arc;

use keymount_api::{CLASS_ATTRIBUTE, is_valid_name};
use serde::{Deserialize, Serialize};

pub use self::login::PublishSecretData;
pub(crate) use self::login::find_tls_secret;
use crate::annotations::AnnotationDialect::{BankVaults, Keymount, VaultAgent};
use crate::annotations::{AnnotationDialect, PodAnnotations};
use crate::context::VolumeContext;
use crate::error::{AnnotationError, Error};
use crate::model::Plan;
use crate::pod_info::PodInfo;
use crate::vault_config::VaultConfig;
use crate::{agent, variables};

/// The attribute that marks an injected volume. It is [`FILES`], [`ENVIRONMENT`] or [`WRAPPER`].
pub const VOLUME_ATTRIBUTE: &str = "keymount.dev/volume";
/// The volume contains the files of Vault Agent annotations.
pub const FILES: &str = "files";
/// The volume contains the values file of each container.
pub const ENVIRONMENT: &str = "environment";
/// The volume contains `keymount-env`.
pub const WRAPPER: &str = "wrapper";

/// What defines the content of a keymount volume.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum VolumeKind {
    /// A SecretProviderClass.
    #[serde(rename = "Class")]
    Class,
    /// The pod's annotations, which are copied to the volume's attributes.
    #[serde(rename = "Injected")]
    Injected,
    /// Nothing: the volume contains only `keymount-env`.
    #[serde(rename = "Wrapper")]
    Wrapper,
}

/// The reason that a CSI volume is not a valid keymount volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidVolume {
    /// The volume names no valid class, or is marked as both a class volume and an injected one.
    #[error("set the volume's volumeAttributes.secretProviderClass to the name of a class")]
    MissingClass,
    /// The volume is writable, which only a volume of Vault Agent files may be.
    #[error("the volume must be read-only. Set readOnly: true beside its driver")]
    NotReadOnly,
}

/// Classifies any volume of keymount's CSI driver by its `volumeAttributes`.
pub fn parse_volume_kind(
    attributes: &BTreeMap<String, String>,
    read_only: bool,
) -> Result<VolumeKind, InvalidVolume> {
    let content = attributes.get(VOLUME_ATTRIBUTE).map(String::as_str);
    let kind = match (attributes.get(CLASS_ATTRIBUTE), content) {
        (Some(class), None) if is_valid_name(class.trim()) => VolumeKind::Class,
        (None, Some(WRAPPER)) => VolumeKind::Wrapper,
        (None, Some(_)) => VolumeKind::Injected,
        _ => return Err(InvalidVolume::MissingClass),
    };
    if !read_only && content != Some(FILES) {
        return Err(InvalidVolume::NotReadOnly);
    }
    Ok(kind)
}

/// Builds the Plan for an injected volume of `pod` with the `volumeAttributes` in `attributes`.
///
/// Unknown Vault Agent annotations are appended to `warnings`.
pub fn from_injected(
    attributes: &BTreeMap<String, String>,
    secret_data: PublishSecretData,
    pod: &PodInfo,
    config: &VaultConfig,
    warnings: &mut Vec<String>,
) -> Result<Plan, Error> {
    let annotations = PodAnnotations(attributes);
    let content = attributes.get(VOLUME_ATTRIBUTE).map(String::as_str);
    let dialects = select_dialects(annotations, content == Some(FILES))?;
    for dialect in dialects {
        annotations.validate_dialect(*dialect, warnings)?;
    }
    let context = VolumeContext {
        annotations,
        pod,
        config,
    };
    let login = Arc::new(login::parse_login(context, dialects, secret_data)?);
    match content {
        Some(FILES) => agent::build_plan(context, login),
        Some(ENVIRONMENT) => variables::build_plan(context, login),
        _ => Err(Error::new(
            VOLUME_ATTRIBUTE,
            AnnotationError::InvalidVolumeKind,
        )),
    }
}

/// Returns the dialects whose annotations configure a volume's login, in order of precedence.
pub(crate) fn select_dialects(
    annotations: PodAnnotations,
    is_files_volume: bool,
) -> Result<&'static [AnnotationDialect], Error> {
    let uses_bank_vaults = annotations.requests_injection(BankVaults)?;
    let uses_vault_agent = annotations.requests_injection(VaultAgent)?;
    Ok(if is_files_volume {
        &[Keymount, VaultAgent]
    } else if uses_bank_vaults {
        &[Keymount, BankVaults]
    } else if uses_vault_agent {
        &[Keymount, VaultAgent]
    } else {
        &[Keymount]
    })
}
