//! Syncs the `secretObjects` of SecretProviderClasses to Kubernetes Secrets.
//!
//! Values have two possible sources. A node sends the files of a pod to `endpoint`, on any replica.
//! The leader reads Vault for an annotated ServiceAccount in `service_account`. Both pass the
//! values to `writer`. When a Secret drifts or loses its source, `reconciler` requests them from a
//! node again.

pub(crate) mod cache;
pub(crate) mod endpoint;
pub(crate) mod provenance;
pub(crate) mod reconciler;
pub(crate) mod service_account;
mod writer;

use std::collections::BTreeSet;

use keymount_plan::secret_objects::{SYNC_ANNOTATION, parse_synced_classes};
use kube::api::ObjectMeta;

/// Returns the names of the SecretProviderClasses that a ServiceAccount's annotation lists.
fn list_synced_classes(service_account: &ObjectMeta) -> BTreeSet<String> {
    let annotations = service_account.annotations.as_ref();
    let Some(value) = annotations.and_then(|annotations| annotations.get(SYNC_ANNOTATION)) else {
        return BTreeSet::new();
    };
    parse_synced_classes(value).map(str::to_owned).collect()
}
