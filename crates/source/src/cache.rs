//! In-memory caches: a map with idle expiry, and the last response to a request.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Error;

const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(IDLE_TIMEOUT.as_secs() / 10);

/// A map that evicts a value once it is unreferenced and has not been used for [`IDLE_TIMEOUT`].
pub(crate) struct IdleCache<K, V> {
    state: Mutex<CacheState<K, V>>,
}

struct CacheState<K, V> {
    entries: HashMap<K, CacheEntry<V>>,
    swept_at: tokio::time::Instant,
}

struct CacheEntry<V> {
    value: Arc<V>,
    used_at: tokio::time::Instant,
}

impl<K, V> Default for IdleCache<K, V> {
    fn default() -> Self {
        let state = CacheState {
            entries: HashMap::new(),
            swept_at: tokio::time::Instant::now(),
        };
        Self {
            state: Mutex::new(state),
        }
    }
}

impl<K: Eq + Hash + Clone, V> IdleCache<K, V> {
    pub(crate) fn get_or_insert(&self, key: &K, create_value: impl FnOnce() -> V) -> Arc<V> {
        let Ok(value) = self.get_or_try_insert(key, || Ok::<_, Infallible>(create_value()));
        value
    }

    pub(crate) fn get_or_try_insert<E>(
        &self,
        key: &K,
        create_value: impl FnOnce() -> Result<V, E>,
    ) -> Result<Arc<V>, E> {
        let mut state = self.state.lock();
        let now = tokio::time::Instant::now();
        let value = if let Some(entry) = state.entries.get_mut(key) {
            entry.used_at = now;
            entry.value.clone()
        } else {
            let value = Arc::new(create_value()?);
            state.entries.insert(
                key.clone(),
                CacheEntry {
                    value: value.clone(),
                    used_at: now,
                },
            );
            value
        };
        if now - state.swept_at > SWEEP_INTERVAL {
            state.swept_at = now;
            state.entries.retain(|_, entry| {
                now - entry.used_at < IDLE_TIMEOUT || Arc::strong_count(&entry.value) > 1
            });
        }
        Ok(value)
    }

    /// Returns the value for `key` without resetting its idle time.
    pub(crate) fn peek(&self, key: &K) -> Option<Arc<V>> {
        self.state
            .lock()
            .entries
            .get(key)
            .map(|entry| entry.value.clone())
    }

    pub(crate) fn len(&self) -> usize {
        self.state.lock().entries.len()
    }
}

/// The last response to one request to a remote. Concurrent callers share a single request.
pub(crate) struct ResponseCache<T> {
    last_response: Mutex<Option<CachedResponse<T>>>,
    /// Held while a request is in flight.
    request_lock: tokio::sync::Mutex<()>,
}

struct CachedResponse<T> {
    requested_at: Instant,
    result: Result<T, Error>,
}

impl<T: Clone> ResponseCache<T> {
    pub(crate) fn new() -> Self {
        Self {
            last_response: Mutex::default(),
            request_lock: tokio::sync::Mutex::default(),
        }
    }

    /// Returns the result of a request that started at or after `not_before`. `request` runs only
    /// if there is no such result.
    pub(crate) async fn get_or_fetch(
        &self,
        not_before: Instant,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        if let Some(result) = self.get_fresh_result(not_before) {
            return result;
        }
        let _guard = self.request_lock.lock().await;
        if let Some(result) = self.get_fresh_result(not_before) {
            return result;
        }
        let requested_at = Instant::now();
        let result = request.await;
        *self.last_response.lock() = Some(CachedResponse {
            requested_at,
            result: result.clone(),
        });
        result
    }

    /// Like [`Self::get_or_fetch`], for an immutable resource: only an error expires.
    pub(crate) async fn get_or_fetch_immutable(
        &self,
        not_before: Instant,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        if let Some(value) = self.get_last_value() {
            return Ok(value);
        }
        // Another caller's request may succeed while this one waits for the lock.
        let request_unless_cached = async {
            match self.get_last_value() {
                Some(value) => Ok(value),
                None => request.await,
            }
        };
        self.get_or_fetch(not_before, request_unless_cached).await
    }

    /// Returns the last result if its request started at or after `not_before`.
    pub(crate) fn get_fresh_result(&self, not_before: Instant) -> Option<Result<T, Error>> {
        match &*self.last_response.lock() {
            Some(response) if response.requested_at >= not_before => Some(response.result.clone()),
            _ => None,
        }
    }

    /// Returns the start time of the last completed request.
    pub(crate) fn get_last_request_time(&self) -> Option<Instant> {
        self.last_response
            .lock()
            .as_ref()
            .map(|response| response.requested_at)
    }

    /// Returns the last result, of any age, unless it is an error.
    pub(crate) fn get_last_value(&self) -> Option<T> {
        self.last_response
            .lock()
            .as_ref()?
            .result
            .as_ref()
            .ok()
            .cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn cache_evicts_only_idle_unreferenced_values() {
        let cache = IdleCache::default();
        let get_or_insert = |key, value| cache.get_or_insert(&key, || value);
        let _reference = get_or_insert("referenced", 1);
        get_or_insert("idle", 1);
        for _ in 0..3 {
            get_or_insert("used", 1);
            tokio::time::advance(IDLE_TIMEOUT * 2 / 3).await;
        }

        assert_eq!(*get_or_insert("referenced", 2), 1);
        assert_eq!(*get_or_insert("used", 2), 1);
        assert_eq!(*get_or_insert("idle", 2), 2);
    }
}
