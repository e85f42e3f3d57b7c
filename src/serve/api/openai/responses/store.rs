//! Keeps finished responses in memory, within a limit in bytes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Image;
use crate::serve::api::openai::envelope::Serialized;

/// About what an entry or an item takes besides its text: pointers, keys and the allocator's share.
const OVERHEAD_BYTES: usize = 256;

/// A finished response. It holds its whole conversation, so it outlives those that it continues.
pub struct StoredResponse {
    /// The response as the client has received it.
    pub body: Serialized,
    /// The [`History`](super::input::History) that the model has replied to.
    pub history: Serialized,
    pub images: Vec<Image>,
    pub output: Vec<Serialized>,
}

impl StoredResponse {
    fn bytes(&self) -> usize {
        let texts = [&self.body, &self.history].into_iter().chain(&self.output);
        let images = self.images.iter().map(|image| image.bytes().len());
        texts.map(|text| text.get().len()).chain(images).map(|len| len + OVERHEAD_BYTES).sum()
    }
}

/// The stored responses. When they exceed the limit, the least recently used are dropped.
pub struct ResponseStore {
    max_bytes: usize,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Each response, with the tick of its last use.
    by_id: HashMap<String, (u64, Arc<StoredResponse>)>,
    /// The ids, by the tick of their last use.
    by_use: BTreeMap<u64, String>,
    tick: u64,
    bytes: usize,
}

impl ResponseStore {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, entries: Mutex::default() }
    }

    /// Stores a response, and returns false if it alone is over the limit.
    pub fn insert(&self, id: &str, response: StoredResponse) -> bool {
        let Some(room) = self.max_bytes.checked_sub(response.bytes()) else { return false };
        let mut entries = self.entries.lock();
        while entries.bytes > room
            && let Some((_, oldest)) = entries.by_use.pop_first()
        {
            entries.remove(&oldest);
        }
        entries.push(id, Arc::new(response));
        true
    }

    /// Returns a response, which becomes the last one to be dropped.
    pub fn get(&self, id: &str) -> Option<Arc<StoredResponse>> {
        let mut entries = self.entries.lock();
        let response = entries.remove(id)?;
        entries.push(id, response.clone());
        Some(response)
    }

    /// Drops a response, and returns whether it was stored.
    pub fn remove(&self, id: &str) -> bool {
        self.entries.lock().remove(id).is_some()
    }

    /// Returns an output item of a stored response, by the id that [`item_id`] gave it.
    pub fn item(&self, id: &str) -> Option<Serialized> {
        let (_, place) = id.split_once('_')?;
        let (response, index) = place.split_once('_')?;
        let response = self.get(&format!("{RESPONSE_PREFIX}{response}"))?;
        response.output.get(index.parse::<usize>().ok()?).cloned()
    }
}

impl Entries {
    fn push(&mut self, id: &str, response: Arc<StoredResponse>) {
        self.tick += 1;
        self.bytes += response.bytes();
        self.by_use.insert(self.tick, id.into());
        self.by_id.insert(id.into(), (self.tick, response));
    }

    fn remove(&mut self, id: &str) -> Option<Arc<StoredResponse>> {
        let (tick, response) = self.by_id.remove(id)?;
        self.by_use.remove(&tick);
        self.bytes -= response.bytes();
        Some(response)
    }
}

/// How the id of a response begins.
pub const RESPONSE_PREFIX: &str = "resp_";

/// Makes the id of an output item. It names its response, so the store needs no index of items.
pub fn item_id(kind: &str, response_id: &str, index: usize) -> String {
    format!("{kind}_{}_{index}", response_id.trim_start_matches(RESPONSE_PREFIX))
}
