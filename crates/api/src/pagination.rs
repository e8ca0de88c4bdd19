//! Lists objects one page at a time, to bound memory use.

use std::fmt::Debug;

use kube::Api;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

use crate::client::has_status_code;

const PAGE_SIZE: u32 = 500;

/// A field selector for pods that have not terminated.
pub const NON_TERMINAL_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// Lists all objects of `api`, and collects the `Some` results of `filter_map`.
///
/// The list is empty if the cluster does not serve the kind.
pub async fn list_paginated<K: Clone + DeserializeOwned + Debug, T>(
    api: Api<K>,
    filter_map: impl FnMut(K) -> Option<T>,
) -> kube::Result<Vec<T>> {
    list_paginated_by_fields(api, "", filter_map).await
}

/// Like [`list_paginated`], for the objects that match `field_selector`.
pub async fn list_paginated_by_fields<K: Clone + DeserializeOwned + Debug, T>(
    api: Api<K>,
    field_selector: &str,
    mut filter_map: impl FnMut(K) -> Option<T>,
) -> kube::Result<Vec<T>> {
    let mut params = ListParams::default()
        .fields(field_selector)
        .limit(PAGE_SIZE);
    let mut results = Vec::new();
    loop {
        let is_first_page = params.continue_token.is_none();
        let page = match api.list(&params).await {
            Ok(page) => page,
            Err(error) if is_first_page && has_status_code(&error, 404) => return Ok(results),
            Err(error) => return Err(error),
        };
        results.extend(page.items.into_iter().filter_map(&mut filter_map));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(results);
        }
    }
}
