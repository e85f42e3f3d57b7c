//! The paged KV cache: which pages of keys and values, and which slots of recurrent state, belong
//! to which sequence.
//!
//! The data is on the device, and this module only hands out ids. A [`KvCache`] has three pools of
//! reference-counted ids: pages of [`PAGE_SIZE`] tokens, pages of sliding-window layers, and state
//! slots. Before a step, [`KvCache::make_room`] takes what a sequence needs, and
//! [`KvCache::extend`] gives each row its place in a [`SlotMapping`].
//!
//! A sequence that ends stays cached, and `reuse` starts new ones from the longest prefix that it
//! can find. Recurrent state and windows cannot be cut back to just any length, so a sequence keeps
//! *checkpoints* at the lengths to which it may have to return.
//!
//! The main pool may start small. `growth` then chooses its size, and the engine resizes the
//! `paged_states` on the devices to match.
//!
//! A scheduler may add a [`PromptCache`]. `offload` then copies cached sequences to RAM or to disk
//! before they are evicted, and `restore` brings them back.
//!
//! The device runs steps in order, so a page that a queued step still reads can be given to a later
//! step at once.

mod buffers;
mod growth;
mod manager;
mod offload;
mod paged_states;
mod pool;
mod prompt_cache;
mod restore;
mod reuse;
mod sequence;

pub(crate) use buffers::KvBuffers;
pub(crate) use manager::{KvCache, SlotMapping};
pub(crate) use paged_states::{PagedState, paged_states};
pub(crate) use pool::PAGE_SIZE;
pub(crate) use prompt_cache::{PromptCache, PromptCacheOptions};
