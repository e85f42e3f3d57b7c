//! A map whose values are computed once, for compiled kernels.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use strata_core::Result;

/// A map that computes each value once, and remembers a failure too. Values for different keys can
/// be computed at the same time.
pub(crate) struct OnceMap<K, V>(Mutex<HashMap<K, OnceSlot<V>>>);

type OnceSlot<V> = Arc<OnceLock<Result<V>>>;

impl<K: Eq + Hash, V: Clone> OnceMap<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Returns the value for `key`. The first caller runs `make`, and the others wait for it.
    pub fn get_or_init(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let cell = self.0.lock().entry(key).or_default().clone();
        cell.get_or_init(make).clone()
    }
}
