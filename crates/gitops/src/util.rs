//! Helpers for messages, concurrency and in-memory hashes.

use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};

use futures::StreamExt;

/// The number of messages that [`join_messages`] shows in full.
const MAX_JOINED_MESSAGES: usize = 5;
/// The number of API requests that one Application may have in flight.
const MAX_CONCURRENT_REQUESTS: usize = 8;

/// Joins the first five of `messages` and counts the rest. Returns `None` if there are none.
pub(crate) fn join_messages(messages: impl IntoIterator<Item = impl Display>) -> Option<String> {
    let mut messages = messages.into_iter();
    let shown: Vec<_> = messages
        .by_ref()
        .take(MAX_JOINED_MESSAGES)
        .map(|message| message.to_string())
        .collect();
    if shown.is_empty() {
        return None;
    }
    let joined = shown.join("; ");
    match messages.count() {
        0 => Some(joined),
        omitted_count => Some(format!("{joined}; and {omitted_count} more")),
    }
}

/// Runs `requests` with bounded concurrency, and returns their results in the same order.
pub(crate) async fn run_concurrently<T>(requests: Vec<impl Future<Output = T>>) -> Vec<T> {
    futures::stream::iter(requests)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .collect()
        .await
}

/// Hashes `value` for comparisons within this process.
///
/// The result must never be stored: it differs between builds, and may cover secret values.
pub(crate) fn compute_transient_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
