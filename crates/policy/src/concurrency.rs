//! Bounds the number of concurrent Vault requests.

use futures::{StreamExt, TryStreamExt, stream};

pub(crate) const MAX_CONCURRENT_REQUESTS: usize = 32;

/// Runs `requests` concurrently, and stops at the first error. The results are in completion order.
pub(crate) async fn try_join_bounded<T, E>(
    requests: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
) -> Result<Vec<T>, E> {
    stream::iter(requests)
        .buffer_unordered(MAX_CONCURRENT_REQUESTS)
        .try_collect()
        .await
}
