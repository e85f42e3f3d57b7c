//! The prompt cache: KV offload to RAM and to disk, for sequences that the device has no room for.
//!
//! Its unit is the *block*: one page, or one slot of recurrent state, over all layers and devices.
//! A block's key is a digest of the model and of every token up to its end (`key`, `identity`). So
//! sequences share the blocks of a common prefix, and a chat's next turn adds only its own.
//!
//! A [`PromptCache`] copies blocks from and to the device, and keeps them in two tiers,
//! each within its limit (`lru`): RAM, and a folder if the user names one (`disk`, `folder`). It
//! knows nothing of sequences. The KV cache's `offload` and `restore` say which blocks to move.

mod disk;
mod folder;
mod identity;
mod key;
mod lru;

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::buffers::{KvBuffers, READ_BATCH_BYTES};
use super::pool::{PAGE_SIZE, Pool};
use crate::{Config, Counters, Engine, Error, Result};
use disk::{DiskTier, PendingBlock, WRITE_QUEUE_BYTES};
use folder::BlockFolder;
use key::Digest;
pub(super) use key::{BlockKey, HashChain};
use lru::Lru;
pub(super) use lru::now;

/// The most bytes that go to the device between two steps, and that are read ahead from the disk.
const UPLOAD_BATCH_BYTES: usize = 128 << 20;
/// The RAM that a block takes beyond its contents.
const BLOCK_OVERHEAD_BYTES: u64 = 512;
const DEFAULT_DISK_BYTES: u64 = 32 << 30;

/// The contents of a block. RAM keeps one for as long as a write or an upload shares it.
type Block = Arc<Vec<u8>>;

/// A block's key, and its id in its pool on the device.
pub(super) type DeviceBlock = (BlockKey, u32);

/// The limits and the folder that a [`Config`] gives the prompt cache.
#[derive(Clone)]
pub(crate) struct PromptCacheOptions {
    ram: u64,
    pub disk: u64,
    folder: Option<PathBuf>,
}

impl PromptCacheOptions {
    pub fn of(config: &Config) -> Self {
        let disk = config.cache_disk.unwrap_or(DEFAULT_DISK_BYTES);
        let folder = config.prompt_cache_dir.clone().filter(|_| disk > 0);
        Self { ram: config.cache_ram.unwrap_or(0), disk, folder }
    }

    /// Makes the folder, if there is one, and checks that it can be written.
    pub fn check_folder(&self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        BlockFolder::open(folder).map(drop).map_err(|why| unusable(folder, why))
    }

    /// Returns the RAM to plan for: the tier itself, and the blocks on their way to or from disk.
    pub fn planned_ram(&self) -> u64 {
        let in_transit = WRITE_QUEUE_BYTES + READ_BATCH_BYTES + UPLOAD_BATCH_BYTES;
        self.ram.saturating_add(if self.folder.is_some() { in_transit as u64 } else { 0 })
    }
}

fn unusable(folder: &Path, why: io::Error) -> Error {
    Error::Input(format!("cannot keep the prompt cache in {}: {why}", folder.display()))
}

/// The blocks that one restored sequence still lacks, in order. Those from disk have no source
/// until their read is queued.
pub(super) struct Upload(VecDeque<(DeviceBlock, Option<PendingBlock>)>);

/// How far an [`Upload`] has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum UploadStatus {
    Unfinished,
    Done,
    /// A block was missing or bad, and is no longer listed.
    Missed,
}

/// Blocks of the KV cache in RAM and on disk.
pub(crate) struct PromptCache {
    pub buffers: KvBuffers,
    model: Digest,
    ram: Lru<Block>,
    disk: Option<DiskTier>,
    /// The limit of the larger tier.
    capacity: u64,
    /// Whether an evicted block that RAM has no room for waits for the disk, rather than be lost.
    pub(super) may_wait: bool,
}

impl PromptCache {
    /// Opens the prompt cache of an engine whose buckets are prepared, unless it is turned off.
    pub fn open(engine: &Engine) -> Result<Option<Self>> {
        let options = &engine.prompt_cache_options;
        if options.ram == 0 && options.folder.is_none() {
            return Ok(None);
        }
        let disk = options.folder.as_ref().map(|folder| {
            DiskTier::open(folder, options.disk).map_err(|why| unusable(folder, why))
        });
        let disk = disk.transpose()?;
        Ok(Some(Self {
            buffers: KvBuffers::of(engine)?,
            // RAM only ever holds the blocks of this engine.
            model: if disk.is_some() { identity::model_digest(engine) } else { 0 },
            ram: Lru::new(options.ram),
            capacity: options.ram.max(if disk.is_some() { options.disk } else { 0 }),
            disk,
            may_wait: false,
        }))
    }

    pub(super) fn chain<'a>(&self, tokens: &'a [u32]) -> HashChain<'a> {
        HashChain::new(self.model, tokens)
    }

    pub(super) fn block_bytes(&self, pool: Pool) -> usize {
        self.buffers.block_bytes(pool)
    }

    /// Returns whether a tier could hold a block together with the pages before it.
    pub(super) fn could_hold(&self, key: &BlockKey) -> bool {
        self.could_hold_pages(key.end / PAGE_SIZE)
    }

    pub(super) fn could_hold_pages(&self, pages: usize) -> bool {
        pages as u64 * self.block_bytes(Pool::Pages) as u64 <= self.capacity
    }

    pub(super) fn contains(&self, key: &BlockKey) -> bool {
        self.ram.get(key).is_some() || self.is_on_disk(key)
    }

    pub(super) fn is_on_disk(&self, key: &BlockKey) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.contains(key))
    }

    /// Returns the lengths at which blocks end, with these whole pages or within the next page.
    pub(super) fn ends_after(&self, pages: Digest) -> BTreeSet<usize> {
        let on_disk = self.disk.iter().flat_map(|disk| disk.keys_after(pages));
        self.ram.keys_after(pages).chain(on_disk).map(|key| key.end).collect()
    }

    /// Copies from the device those of `blocks` that neither tier has, since they are about to be
    /// evicted. The disk gets them only as far as it keeps up.
    pub(super) fn save(&mut self, blocks: &[DeviceBlock], used_at: SystemTime) -> Result<()> {
        self.touch(blocks, used_at);
        let missing = Vec::from_iter(blocks.iter().copied().filter(|x| !self.contains(&x.0)));
        self.copy(&missing, used_at, false)
    }

    /// Copies from the device those of `blocks` that the disk lacks, and queues all their writes.
    pub(super) fn persist(&mut self, blocks: &[DeviceBlock], used_at: SystemTime) -> Result<()> {
        self.touch(blocks, used_at);
        let missing = Vec::from_iter(blocks.iter().copied().filter(|x| !self.is_on_disk(&x.0)));
        self.copy(&missing, used_at, true)
    }

    fn copy(&mut self, blocks: &[DeviceBlock], used_at: SystemTime, must: bool) -> Result<()> {
        for pool in Pool::ALL {
            let own = Vec::from_iter(blocks.iter().filter(|(key, _)| key.pool == pool));
            for batch in own.chunks(self.buffers.batch_len(pool)) {
                let ids = Vec::from_iter(batch.iter().map(|block| block.1));
                for (block, bytes) in batch.iter().zip(self.buffers.read(pool, &ids)?) {
                    self.insert(block.0, Arc::new(bytes), used_at, must);
                }
            }
        }
        Ok(())
    }

    fn insert(&mut self, key: BlockKey, block: Block, used_at: SystemTime, must_write: bool) {
        let bytes = block.len() as u64 + BLOCK_OVERHEAD_BYTES;
        let victims = self.ram.victims(key, bytes, used_at, |block| Arc::strong_count(block) == 1);
        if let Some(victims) = &victims {
            victims.iter().for_each(|victim| self.ram.remove(victim));
            self.ram.insert(key, block.clone(), bytes, used_at);
        }
        let Some(disk) = &self.disk else { return };
        // The write of a block that is in RAM anyway takes no further memory.
        let is_accepted = must_write || victims.is_some();
        while !is_accepted && self.may_wait && disk.is_behind() {
            disk.wait();
        }
        if is_accepted || self.may_wait || !disk.is_behind() {
            disk.write(key, block, used_at);
        }
    }

    fn touch(&mut self, blocks: &[DeviceBlock], used_at: SystemTime) {
        blocks.iter().for_each(|&(key, _)| _ = self.ram.touch(key, used_at));
        if let Some(disk) = &self.disk {
            disk.touch(blocks.iter().map(|block| block.0).collect(), used_at);
        }
    }

    /// Returns an upload of these blocks, and keeps them from being evicted meanwhile. Their ids
    /// come later, through [`Upload::assign`].
    pub(super) fn begin_upload(&mut self, keys: &[BlockKey]) -> Upload {
        let blocks = Vec::from_iter(keys.iter().map(|&key| (key, 0)));
        self.touch(&blocks, now());
        let in_ram = |key: &BlockKey| Some(Arc::new(Some(self.ram.get(key)?.clone()).into()));
        Upload(blocks.into_iter().map(|block| (block, in_ram(&block.0))).collect())
    }

    /// Writes to the device the next batch of blocks, as far as they have come from the disk.
    pub(super) fn upload(&mut self, Upload(blocks): &mut Upload) -> Result<UploadStatus> {
        let mut batch_bytes = 0;
        let mut batch_len = 0;
        for ((key, _), source) in blocks.iter_mut() {
            if batch_bytes >= UPLOAD_BATCH_BYTES {
                break;
            }
            let len = self.block_bytes(key.pool);
            source.get_or_insert_with(|| match &self.disk {
                Some(disk) => disk.read(*key, len),
                None => Arc::new(None.into()),
            });
            batch_bytes += len;
            batch_len += 1;
        }
        let mut written = 0;
        for ((key, id), source) in blocks.iter().take(batch_len) {
            match source.as_ref().and_then(|source| source.get()) {
                Some(Some(block)) => self.buffers.write(key.pool, *id, block)?,
                Some(None) => return Ok(UploadStatus::Missed),
                None => break,
            }
            written += 1;
        }
        if written > 0 {
            blocks.drain(..written);
            self.buffers.flush()?;
        }
        Ok(if blocks.is_empty() { UploadStatus::Done } else { UploadStatus::Unfinished })
    }

    /// Empties RAM, and deletes from the disk all that a sequence of `tokens` could resume from.
    pub(super) fn forget(&mut self, tokens: &[u32]) {
        self.ram = Lru::new(self.ram.limit);
        if let Some(disk) = &self.disk {
            disk.forget(&self.chain(tokens).pages);
        }
    }

    pub(super) fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// Returns whether so much waits to be written that no more should be queued.
    pub(super) fn is_disk_behind(&self) -> bool {
        self.disk.as_ref().is_some_and(DiskTier::is_behind)
    }

    pub(super) fn is_disk_busy(&self) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.unfinished_jobs() > 0)
    }

    /// Waits briefly for the disk, if it has work.
    pub(super) fn wait_for_disk(&self) {
        self.disk.iter().for_each(DiskTier::wait);
    }

    pub(super) fn report(&self, counters: &mut Counters) {
        counters.cache_ram_bytes = self.ram.bytes;
        counters.cache_ram_limit = self.ram.limit;
        self.disk.iter().for_each(|disk| disk.report(counters));
    }
}

impl Upload {
    /// Gives each block the id that it goes to.
    pub fn assign(&mut self, ids: Vec<u32>) {
        self.0.iter_mut().zip(ids).for_each(|(((_, own), _), id)| *own = id);
    }
}
