//! The origin of a synced Secret's data, and the rule that decides which source may overwrite it.

use std::fmt;
use std::time::SystemTime;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keymount_api::{FIELD_MANAGER, is_valid_name};
use keymount_common::clock;
use keymount_plan::secret_objects::SecretData;
use kube::api::ObjectMeta;

/// The label of the upstream Secrets Store CSI Driver. It lets each driver adopt the other's
/// Secrets.
pub(crate) const MANAGED_LABEL: &str = "secrets-store.csi.k8s.io/managed";

const CLASS_ANNOTATION: &str = "keymount.dev/class";
const SPEC_VERSION_ANNOTATION: &str = "keymount.dev/edition";
const SOURCE_ANNOTATION: &str = "keymount.dev/source";
const READ_AT_ANNOTATION: &str = "keymount.dev/read-at";
const REISSUE_AT_ANNOTATION: &str = "keymount.dev/reissue-at";

/// The identity that read a Secret's values from Vault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SecretSource {
    Pod { name: String, uid: String },
    ServiceAccount { name: String },
}

impl SecretSource {
    fn parse(text: &str) -> Option<Self> {
        let segments: Vec<_> = text.split('/').collect();
        match segments[..] {
            ["pod", name, uid] if is_valid_name(name) => Some(Self::Pod {
                name: name.into(),
                uid: uid.into(),
            }),
            ["serviceaccount", name] if is_valid_name(name) => {
                Some(Self::ServiceAccount { name: name.into() })
            }
            _ => None,
        }
    }
}

/// Formats the value of the `keymount.dev/source` annotation.
impl fmt::Display for SecretSource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pod { name, uid } => write!(formatter, "pod/{name}/{uid}"),
            Self::ServiceAccount { name } => write!(formatter, "serviceaccount/{name}"),
        }
    }
}

/// The values that one source provides for the Secrets of a SecretProviderClass.
pub(super) struct SecretUpdate {
    pub(super) source: SecretSource,
    pub(super) owners: Vec<OwnerReference>,
    pub(super) files: SecretData,
    /// The names of the files whose content differs between sources, such as leased credentials.
    pub(super) per_source_files: Vec<String>,
    /// The names of the files that may be absent from `files`.
    pub(super) optional_files: Vec<String>,
    pub(super) read_at: SystemTime,
    /// Whether the source is a pod that waits for these Secrets in order to start.
    pub(super) is_pod_starting: bool,
    pub(super) reissue_at: Option<SystemTime>,
    /// Whether a certificate's files are omitted because the Secret already has a valid one.
    pub(super) is_partial: bool,
}

/// The annotations that record where a Secret's data came from.
#[derive(Default)]
pub(crate) struct SecretProvenance {
    pub(crate) class_name: Option<String>,
    pub(crate) spec_version: Option<String>,
    /// Present only if the data is specific to one source, as a lease is.
    pub(crate) source: Option<SecretSource>,
    pub(crate) read_at: Option<SystemTime>,
    pub(crate) reissue_at: Option<SystemTime>,
}

impl SecretProvenance {
    /// Reads the annotations of a Secret. An invalid annotation is treated as absent.
    pub(crate) fn from_metadata(metadata: &ObjectMeta) -> Self {
        let get_annotation = |key| metadata.annotations.as_ref()?.get(key).map(String::as_str);
        Self {
            class_name: get_annotation(CLASS_ANNOTATION)
                .filter(|name| is_valid_name(name))
                .map(str::to_owned),
            spec_version: get_annotation(SPEC_VERSION_ANNOTATION).map(str::to_owned),
            source: get_annotation(SOURCE_ANNOTATION).and_then(SecretSource::parse),
            read_at: get_annotation(READ_AT_ANNOTATION).and_then(clock::parse_rfc3339),
            reissue_at: get_annotation(REISSUE_AT_ANNOTATION).and_then(clock::parse_rfc3339),
        }
    }

    /// Sets the annotation of each field that has a value, and removes the others.
    pub(super) fn write_annotations(self, metadata: &mut ObjectMeta) {
        let annotations = metadata.annotations.get_or_insert_default();
        for (key, value) in [
            (CLASS_ANNOTATION, self.class_name),
            (SPEC_VERSION_ANNOTATION, self.spec_version),
            (
                SOURCE_ANNOTATION,
                self.source.as_ref().map(SecretSource::to_string),
            ),
            (READ_AT_ANNOTATION, self.read_at.map(clock::format_rfc3339)),
            (
                REISSUE_AT_ANNOTATION,
                self.reissue_at.map(clock::format_rfc3339),
            ),
        ] {
            match value {
                Some(value) => annotations.insert(key.into(), value),
                None => annotations.remove(key),
            };
        }
    }

    /// Returns whether `update` overwrites stored data that differs from it.
    ///
    /// `active_source` is the source of the stored data, if it is still active and is not the
    /// source of `update`.
    pub(super) fn is_superseded_by(
        &self,
        update: &SecretUpdate,
        spec_version: &str,
        active_source: Option<&SecretSource>,
    ) -> bool {
        if self.spec_version.as_deref() != Some(spec_version) {
            return true;
        }
        match (active_source, &update.source) {
            // A ServiceAccount outlives pods, so its values take precedence.
            (Some(SecretSource::ServiceAccount { .. }), _) => false,
            (Some(SecretSource::Pod { .. }), SecretSource::ServiceAccount { .. }) => true,
            // A new pod's variables must contain its own lease, which lasts as long as the pod.
            (Some(SecretSource::Pod { .. }), SecretSource::Pod { .. }) => update.is_pod_starting,
            (None, _) if update.is_pod_starting && self.source.is_some() => true,
            (None, _) => self.read_at.is_none_or(|stored| stored <= update.read_at),
        }
    }
}

/// Returns whether a field manager other than keymount was the last to write a Secret's data.
pub(crate) fn is_data_modified_externally(metadata: &ObjectMeta) -> bool {
    // Timestamps have a resolution of one second, so a tie counts as an external write.
    let last_write = metadata
        .managed_fields
        .iter()
        .flatten()
        .filter(|entry| {
            entry
                .fields_v1
                .as_ref()
                .is_some_and(|fields| fields.0.get("f:data").is_some())
        })
        .map(|entry| (&entry.time, entry.manager.as_deref() != Some(FIELD_MANAGER)))
        .max();
    last_write.is_some_and(|(_, is_external)| is_external)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    const STORED_VERSION: &str = "1";
    const STORED_READ_SECONDS: u64 = 10;

    fn build_pod_source(name: &str) -> SecretSource {
        SecretSource::Pod {
            name: name.into(),
            uid: name.into(),
        }
    }

    fn build_update(read_seconds: u64) -> SecretUpdate {
        SecretUpdate {
            source: build_pod_source("b"),
            owners: Vec::new(),
            files: SecretData::new(),
            per_source_files: Vec::new(),
            optional_files: Vec::new(),
            read_at: UNIX_EPOCH + Duration::from_secs(read_seconds),
            is_pod_starting: false,
            reissue_at: None,
            is_partial: false,
        }
    }

    fn build_starting_update(read_seconds: u64) -> SecretUpdate {
        SecretUpdate {
            is_pod_starting: true,
            ..build_update(read_seconds)
        }
    }

    fn is_overwritten(
        active_source: Option<SecretSource>,
        spec_version: &str,
        update: &SecretUpdate,
    ) -> bool {
        let stored = SecretProvenance {
            spec_version: Some(STORED_VERSION.into()),
            read_at: Some(UNIX_EPOCH + Duration::from_secs(STORED_READ_SECONDS)),
            source: active_source.clone(),
            ..SecretProvenance::default()
        };
        stored.is_superseded_by(update, spec_version, active_source.as_ref())
    }

    #[test]
    fn newer_values_overwrite_secret_unless_its_source_is_active() {
        let older = STORED_READ_SECONDS - 1;
        let newer = STORED_READ_SECONDS + 1;
        assert!(is_overwritten(None, STORED_VERSION, &build_update(newer)));
        assert!(
            !is_overwritten(None, STORED_VERSION, &build_update(older)),
            "an older read must not revert it"
        );
        assert!(
            !is_overwritten(None, STORED_VERSION, &build_starting_update(older)),
            "a pod that starts from another pod's cached values must not revert it"
        );
        assert!(
            is_overwritten(None, "2", &build_update(older)),
            "an edited class always applies"
        );

        let other_pod = Some(build_pod_source("a"));
        assert!(!is_overwritten(
            other_pod.clone(),
            STORED_VERSION,
            &build_update(newer)
        ));
        assert!(is_overwritten(
            other_pod,
            STORED_VERSION,
            &build_starting_update(newer)
        ));

        let service_account = Some(SecretSource::ServiceAccount { name: "a".into() });
        assert!(!is_overwritten(
            service_account,
            STORED_VERSION,
            &build_starting_update(newer)
        ));
    }
}
