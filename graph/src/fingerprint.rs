//! Hashes that identify tasks, kernels and builds.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Returns a hash that is the same in every process of one build.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
