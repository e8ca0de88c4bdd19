//! Writes the Secrets of a SecretProviderClass.
//!
//! A Secret's own annotations and resource version resolve conflicts, so any replica can write it.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, Secret, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keymount_api::{
    FIELD_MANAGER, SecretObject, SecretProviderClass, describe_error, has_status_code,
};
use keymount_common::backoff::Backoff;
use keymount_common::text;
use keymount_plan::secret_objects::{self, SecretData, SecretObjectError};
use kube::ResourceExt;
use kube::api::PostParams;

use super::list_synced_classes;
use super::provenance::{MANAGED_LABEL, SecretProvenance, SecretSource, SecretUpdate};
use crate::context::ControllerContext;
use crate::object_key::ObjectKey;
use crate::pod;

/// Lists the labels and annotations that were copied from the class, so that they are removed when
/// the class no longer has them.
const COPIED_KEYS_ANNOTATION: &str = "keymount.dev/copied";

const MAX_NAME_BYTES: usize = 253;
const MAX_LOCKED_ATTEMPTS: u32 = 10;
const CONFLICT_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(10), Duration::from_millis(500));

/// The failure to write one Secret.
#[derive(Debug, thiserror::Error)]
#[error("Secret {secret_name:?}: {kind}")]
pub(super) struct WriteError {
    secret_name: String,
    kind: WriteErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum WriteErrorKind {
    #[error("the class names it twice")]
    DuplicateName,
    #[error(transparent)]
    InvalidSecretObject(#[from] SecretObjectError),
    /// A partial update has no stored certificate to keep.
    #[error("it was deleted")]
    Deleted,
    #[error(
        "the class {class_name:?} also writes it, with different data. Change the \
         secretName in one of them"
    )]
    ClassConflict { class_name: String },
    #[error(
        "it exists and is not managed by keymount. Choose another secretName, delete it, \
         or allow its adoption with the label {MANAGED_LABEL}=true"
    )]
    NotManaged,
    #[error("it has the type {actual_type}, which cannot change. Delete it, and it is recreated")]
    TypeMismatch { actual_type: String },
    #[error("{}", describe_error(.0))]
    Api(Box<kube::Error>),
}

impl WriteError {
    /// Returns whether the class or the existing Secret prevents the write, as opposed to a failed
    /// API request.
    pub(super) fn is_rejection(&self) -> bool {
        !matches!(self.kind, WriteErrorKind::Api(_))
    }
}

impl WriteErrorKind {
    fn is_conflict(&self) -> bool {
        matches!(self, Self::Api(error) if has_status_code(error, 409))
    }
}

impl From<kube::Error> for WriteErrorKind {
    fn from(error: kube::Error) -> Self {
        Self::Api(Box::new(error))
    }
}

/// Writes every Secret of `class` that can be written, and returns the first failure.
pub(super) async fn write_secrets(
    context: &ControllerContext,
    class: &SecretProviderClass,
    update: &SecretUpdate,
) -> Result<(), WriteError> {
    let namespace = class.metadata.namespace.as_deref().unwrap_or_default();
    let secret_objects = &class.spec.secret_objects;
    let mut first_error = None;
    for (index, desired) in secret_objects.iter().enumerate() {
        let name = desired.secret_name.trim();
        let is_duplicate = secret_objects[..index]
            .iter()
            .any(|other| other.secret_name.trim() == name);
        let result = if is_duplicate {
            Err(WriteErrorKind::DuplicateName)
        } else {
            SecretWriter {
                context,
                class,
                desired,
                update,
                namespace,
                name,
            }
            .write_with_retries()
            .await
        };
        if let Err(kind) = result {
            let secret_name = text::truncate_bytes(name, MAX_NAME_BYTES).to_owned();
            first_error.get_or_insert(WriteError { secret_name, kind });
        }
    }

    let Some(error) = first_error else {
        return Ok(());
    };
    context.metrics.secret_failures.inc();
    Err(error)
}

/// Writes the Secret of one entry of `secretObjects`.
struct SecretWriter<'a> {
    context: &'a ControllerContext,
    class: &'a SecretProviderClass,
    desired: &'a SecretObject,
    update: &'a SecretUpdate,
    namespace: &'a str,
    name: &'a str,
}

impl SecretWriter<'_> {
    /// Most updates change nothing, so they run concurrently. After a conflict, this replica
    /// serializes its writes of the Secret.
    async fn write_with_retries(&self) -> Result<(), WriteErrorKind> {
        let locks = &self.context.secret_write_locks;
        let key = ObjectKey::new(self.namespace, self.name);
        if locks.get(&key).is_none() {
            match self.write_once().await {
                Err(error) if error.is_conflict() => {}
                result => return result,
            }
        }

        let lock = locks.get_or_create(key, |_| tokio::sync::Mutex::default());
        let _guard = lock.lock().await;
        for attempt in 1..MAX_LOCKED_ATTEMPTS {
            match self.write_once().await {
                Err(error) if error.is_conflict() => {}
                result => return result,
            }
            tokio::time::sleep(CONFLICT_BACKOFF.compute_jittered_delay(attempt)).await;
        }
        self.write_once().await
    }

    async fn write_once(&self) -> Result<(), WriteErrorKind> {
        let secret_type = secret_objects::resolve_secret_type(self.desired)?;
        let secrets = self.context.create_api::<Secret>(self.namespace);
        let existing = secrets.get_opt(self.name).await?;
        let stored_data = existing
            .as_ref()
            .map(|secret| secret.data.clone().unwrap_or_default());
        let data = self.build_data(stored_data.as_ref())?;
        if let Some(existing) = &existing {
            check_adoptable(existing, secret_type)?;
        }

        let mut secret = existing.clone().unwrap_or_default();
        let provenance = SecretProvenance::from_metadata(&secret.metadata);
        let should_replace = match &stored_data {
            Some(stored_data) => {
                self.should_replace_data(&provenance, *stored_data == data)
                    .await?
            }
            None => true,
        };
        if should_replace {
            secret.metadata.name = Some(self.name.into());
            secret.type_ = Some(secret_type.into());
            // The API server omits an empty map, so an empty one would never compare as unchanged.
            secret.data = if data.is_empty() { None } else { Some(data) };
            copy_class_metadata(&mut secret, self.desired);
            self.build_provenance(provenance)
                .write_annotations(&mut secret.metadata);
        }
        add_owners(&mut secret, &self.update.owners);

        let params = PostParams {
            field_manager: Some(FIELD_MANAGER.into()),
            ..PostParams::default()
        };
        match existing {
            Some(existing) if existing == secret => return Ok(()),
            Some(_) => secrets.replace(self.name, &params, &secret).await?,
            None => secrets.create(&params, &secret).await?,
        };
        self.context.metrics.secret_writes.inc();
        tracing::info!(
            namespace = self.namespace,
            secret = self.name,
            source = %self.update.source,
            "wrote a Secret"
        );
        Ok(())
    }

    /// Maps the update's files to keys. A partial update takes its omitted keys from `stored_data`.
    fn build_data(&self, stored_data: Option<&SecretData>) -> Result<SecretData, WriteErrorKind> {
        let SecretUpdate {
            files,
            optional_files,
            is_partial,
            ..
        } = self.update;
        let fallback = if *is_partial {
            Some(stored_data.ok_or(WriteErrorKind::Deleted)?)
        } else {
            None
        };
        Ok(secret_objects::build_secret_data(
            self.desired,
            files,
            optional_files,
            fallback,
        )?)
    }

    /// Returns whether the update replaces the data and provenance of the existing Secret.
    async fn should_replace_data(
        &self,
        stored: &SecretProvenance,
        is_data_equal: bool,
    ) -> Result<bool, WriteErrorKind> {
        if let Some(class_name) = self.find_conflicting_class(stored).await? {
            if !is_data_equal {
                return Err(WriteErrorKind::ClassConflict {
                    class_name: class_name.to_owned(),
                });
            }
            return Ok(false);
        }

        let spec_version = self.class.format_spec_version();
        let other_source = stored
            .source
            .as_ref()
            .filter(|source| **source != self.update.source);
        if is_data_equal {
            // Only the provenance can be outdated.
            if stored.spec_version.as_ref() != Some(&spec_version) {
                return Ok(true);
            }
            let Some(source) = other_source else {
                return Ok(false);
            };
            return Ok(!self.is_source_active(source).await?);
        }

        let active_source = match other_source {
            Some(source) if self.is_source_active(source).await? => Some(source),
            _ => None,
        };
        Ok(stored.is_superseded_by(self.update, &spec_version, active_source))
    }

    /// Returns the name of another class that wrote the Secret and still declares it.
    async fn find_conflicting_class<'p>(
        &self,
        stored: &'p SecretProvenance,
    ) -> kube::Result<Option<&'p str>> {
        let Some(class_name) = stored.class_name.as_deref() else {
            return Ok(None);
        };
        if class_name == self.class.name_any() {
            return Ok(None);
        }
        let classes = self
            .context
            .create_api::<SecretProviderClass>(self.namespace);
        let Some(class) = classes.get_opt(class_name).await? else {
            return Ok(None);
        };
        let declares_secret = class
            .spec
            .secret_objects
            .iter()
            .any(|secret| secret.secret_name.trim() == self.name);
        Ok(declares_secret.then_some(class_name))
    }

    /// Returns whether `source` is a running pod, or a ServiceAccount that still syncs the class.
    async fn is_source_active(&self, source: &SecretSource) -> kube::Result<bool> {
        match source {
            SecretSource::Pod { name, uid } => {
                let pod = self
                    .context
                    .create_api::<Pod>(self.namespace)
                    .get_opt(name)
                    .await?;
                Ok(pod.is_some_and(|pod| pod::has_uid(&pod, uid) && !pod::is_terminated(&pod)))
            }
            SecretSource::ServiceAccount { name } => {
                let accounts = self.context.create_api::<ServiceAccount>(self.namespace);
                let Some(account) = accounts.get_opt(name).await? else {
                    return Ok(false);
                };
                Ok(list_synced_classes(&account.metadata).contains(&self.class.name_any()))
            }
        }
    }

    /// Returns the provenance of the Secret once the update has replaced its data.
    fn build_provenance(&self, stored: SecretProvenance) -> SecretProvenance {
        let mut provenance = SecretProvenance {
            class_name: Some(self.class.name_any()),
            spec_version: Some(self.class.format_spec_version()),
            read_at: Some(self.update.read_at),
            source: None,
            reissue_at: None,
        };
        if self.update.is_partial {
            provenance.source = stored.source;
            provenance.reissue_at = stored.reissue_at;
        } else if self.has_per_source_data() {
            provenance.source = Some(self.update.source.clone());
            provenance.reissue_at = self.update.reissue_at;
        }
        provenance
    }

    fn has_per_source_data(&self) -> bool {
        secret_objects::map_keys_to_files(self.desired, &self.update.files)
            .iter()
            .any(|(_, file)| self.update.per_source_files.iter().any(|name| name == file))
    }
}

/// Rejects an existing Secret that keymount may not or cannot update.
fn check_adoptable(existing: &Secret, expected_type: &str) -> Result<(), WriteErrorKind> {
    if existing
        .labels()
        .get(MANAGED_LABEL)
        .is_none_or(|value| value != "true")
    {
        return Err(WriteErrorKind::NotManaged);
    }
    if let Some(actual_type) = &existing.type_
        && actual_type != expected_type
    {
        return Err(WriteErrorKind::TypeMismatch {
            actual_type: actual_type.clone(),
        });
    }
    Ok(())
}

/// Replaces the labels and annotations that an earlier write copied with those of `desired`.
fn copy_class_metadata(secret: &mut Secret, desired: &SecretObject) {
    let previous_keys = secret
        .annotations_mut()
        .remove(COPIED_KEYS_ANNOTATION)
        .unwrap_or_default();
    for entry in previous_keys.split(',') {
        match entry.split_once(':') {
            Some(("label", key)) => secret.labels_mut().remove(key),
            Some((_, key)) => secret.annotations_mut().remove(key),
            None => continue,
        };
    }

    secret.labels_mut().extend(desired.labels.clone());
    secret
        .labels_mut()
        .insert(MANAGED_LABEL.into(), "true".into());
    secret.annotations_mut().extend(desired.annotations.clone());

    let label_keys = desired.labels.keys().map(|key| format!("label:{key}"));
    let annotation_keys = desired
        .annotations
        .keys()
        .map(|key| format!("annotation:{key}"));
    let copied_keys: Vec<_> = label_keys.chain(annotation_keys).collect();
    if !copied_keys.is_empty() {
        secret
            .annotations_mut()
            .insert(COPIED_KEYS_ANNOTATION.into(), copied_keys.join(","));
    }
}

/// Adds each of `owners` that `secret` lacks, as an owner that is not a controller and does not
/// block deletion.
fn add_owners(secret: &mut Secret, owners: &[OwnerReference]) {
    for owner in owners {
        if secret
            .owner_references()
            .iter()
            .all(|existing| existing.uid != owner.uid)
        {
            let reference = OwnerReference {
                controller: None,
                block_owner_deletion: None,
                ..owner.clone()
            };
            secret.owner_references_mut().push(reference);
        }
    }
}
