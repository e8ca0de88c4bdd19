//! Kubernetes reads whose failure makes a check unchecked, instead of failing the command.

use std::fmt::Debug;

use keymount_api::{describe_error, is_valid_name};
use kube::Api;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

/// Why the user cannot read an object, typically a lack of permissions.
#[derive(Debug, thiserror::Error)]
#[error("{}", describe_error(.0))]
pub(super) struct LookupError(kube::Error);

pub(super) type LookupResult<T> = Result<T, LookupError>;

/// Reads one object. An invalid `name` is reported as absent, so that it cannot alter the request's
/// URL.
pub(super) async fn get_object<K: Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    name: &str,
) -> LookupResult<Option<K>> {
    if !is_valid_name(name) {
        return Ok(None);
    }
    api.get_opt(name).await.map_err(LookupError)
}

pub(super) async fn list_objects<K: Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    params: ListParams,
) -> LookupResult<Vec<K>> {
    api.list(&params)
        .await
        .map(|list| list.items)
        .map_err(LookupError)
}
