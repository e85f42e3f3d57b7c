//! Keeps the embeddings of the latest images in RAM, so that they are not encoded again.

use std::collections::VecDeque;
use std::sync::Arc;

use strata_models::{ImageDigest, ImageSpan, Vision};

/// How many tokens of images the cache holds. No tile has more.
const CAPACITY_TOKENS: usize = 1 << 14;

/// Returns the most RAM that the cache takes.
pub(crate) fn capacity_bytes(vision: &Vision) -> usize {
    CAPACITY_TOKENS * vision.rows().hidden_size * size_of::<f32>()
}

/// A tile's image, and its index there.
type TileKey = (ImageDigest, usize);

/// The embeddings of tiles. The least recently used is first.
pub(super) struct EmbeddingCache {
    entries: VecDeque<(TileKey, Arc<[f32]>)>,
    /// The bytes that are still free.
    room: usize,
}

impl EmbeddingCache {
    pub fn new(vision: &Vision) -> Self {
        Self { entries: VecDeque::new(), room: capacity_bytes(vision) }
    }

    pub fn get(&mut self, span: &ImageSpan) -> Option<Arc<[f32]>> {
        let key = (*span.image.digest(), span.tile);
        let index = self.entries.iter().position(|entry| entry.0 == key)?;
        let (_, embeddings) = self.entries.remove(index)?;
        self.entries.push_back((key, embeddings.clone()));
        Some(embeddings)
    }

    pub fn insert(&mut self, span: &ImageSpan, embeddings: Vec<f32>) -> Arc<[f32]> {
        let embeddings = Arc::<[f32]>::from(embeddings);
        let bytes = size_of_val(&*embeddings);
        while self.room < bytes
            && let Some((_, oldest)) = self.entries.pop_front()
        {
            self.room += size_of_val(&*oldest);
        }
        self.room -= bytes;
        self.entries.push_back(((*span.image.digest(), span.tile), embeddings.clone()));
        embeddings
    }
}
