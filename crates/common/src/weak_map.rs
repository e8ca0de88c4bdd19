//! A concurrent map that does not keep its values alive.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Shares one value per key. A value is dropped together with its last `Arc`.
pub struct WeakMap<K, V> {
    entries: Mutex<HashMap<K, Weak<V>>>,
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self {
            entries: Mutex::default(),
        }
    }
}

impl<K: Eq + Hash, V> WeakMap<K, V> {
    /// Returns the value for `key` if it is still referenced.
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.entries.lock().get(key)?.upgrade()
    }

    /// Returns the value for `key`, or inserts the result of `create`, which runs under the lock.
    pub fn get_or_create(&self, key: K, create: impl FnOnce(&K) -> V) -> Arc<V> {
        let mut entries = self.entries.lock();
        if let Some(existing) = entries.get(&key).and_then(Weak::upgrade) {
            return existing;
        }
        entries.retain(|_, entry| entry.strong_count() > 0);
        let created = Arc::new(create(&key));
        entries.insert(key, Arc::downgrade(&created));
        created
    }

    /// Returns the values that are still referenced, in arbitrary order.
    pub fn collect_live_values(&self) -> Vec<Arc<V>> {
        self.entries
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect()
    }
}
