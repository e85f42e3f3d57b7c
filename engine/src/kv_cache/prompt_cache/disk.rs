//! The disk tier. A thread of its own does all the I/O, in the order in which it was asked for.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex};

use super::Block;
use super::folder::{BlockFolder, disk_bytes};
use super::key::{BlockKey, Digest};
use super::lru::Lru;
use crate::Counters;

/// The bytes that may wait to be written before the disk counts as behind.
pub(super) const WRITE_QUEUE_BYTES: usize = 64 << 20;
/// The longest that [`DiskTier::wait`] takes, so that a scheduler soon sees new requests.
const WAIT: Duration = Duration::from_millis(2);
/// The folder is listed again whenever this fraction of its limit has been written, to count what
/// other models and processes have added.
const RESCAN_DIVISOR: u64 = 16;

/// A block on its way from the disk. It becomes `None` if its file is missing or bad.
pub(super) type PendingBlock = Arc<OnceLock<Option<Block>>>;

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

/// What the thread and its owner both see. No I/O is done while it is locked.
struct DiskState {
    files: Lru<()>,
    /// The blocks that wait to be written.
    queued: BTreeSet<BlockKey>,
    queued_bytes: usize,
    unfinished_jobs: usize,
    read_errors: u64,
    write_errors: u64,
}

struct Shared {
    state: Mutex<DiskState>,
    job_finished: Condvar,
}

/// The blocks in a folder. Dropping it waits for the writes that are queued.
pub(super) struct DiskTier {
    shared: Arc<Shared>,
    thread: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl DiskTier {
    /// Opens the tier within `parent`, and deletes the oldest blocks beyond `limit` bytes.
    pub fn open(parent: &Path, limit: u64) -> io::Result<Self> {
        let state = DiskState {
            files: Lru::new(limit),
            queued: BTreeSet::new(),
            queued_bytes: 0,
            unfinished_jobs: 0,
            read_errors: 0,
            write_errors: 0,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), job_finished: Condvar::new() });
        let folder = BlockFolder::open(parent)?;
        let mut worker = Worker { folder, shared: shared.clone(), limit, written: 0 };
        worker.rescan()?;
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = thread::Builder::new().name("prompt cache".into()).spawn(move || {
            for job in queue {
                job(&mut worker);
                worker.shared.state.lock().unfinished_jobs -= 1;
                worker.shared.job_finished.notify_all();
            }
        })?;
        Ok(Self { shared, thread: Some((jobs, thread)) })
    }

    pub fn contains(&self, key: &BlockKey) -> bool {
        let state = self.shared.state.lock();
        state.files.get(key).is_some() || state.queued.contains(key)
    }

    /// Returns the keys in [`BlockKey::all_after`].
    pub fn keys_after(&self, pages: Digest) -> Vec<BlockKey> {
        let state = self.shared.state.lock();
        let queued = state.queued.range(BlockKey::all_after(pages)).copied();
        state.files.keys_after(pages).chain(queued).collect()
    }

    pub fn write(&self, key: BlockKey, block: Block, used_at: SystemTime) {
        let mut state = self.shared.state.lock();
        state.queued.insert(key);
        state.queued_bytes += block.len();
        drop(state);
        self.submit(move |worker| worker.write(key, &block, used_at));
    }

    pub fn read(&self, key: BlockKey, len: usize) -> PendingBlock {
        let pending = PendingBlock::default();
        let result = pending.clone();
        self.submit(move |worker| _ = result.set(worker.read(key, len)));
        pending
    }

    /// Records a use of those of `keys` that it has.
    pub fn touch(&self, keys: Vec<BlockKey>, used_at: SystemTime) {
        self.submit(move |worker| keys.into_iter().for_each(|key| worker.touch(key, used_at)));
    }

    /// Deletes every block that ends with one of these prefixes, or within the page after it.
    pub fn forget(&self, prefixes: &[Digest]) {
        let keys = Vec::from_iter(prefixes.iter().flat_map(|&pages| self.keys_after(pages)));
        self.submit(move |worker| keys.into_iter().for_each(|key| _ = worker.remove(key)));
    }

    pub fn is_behind(&self) -> bool {
        self.shared.state.lock().queued_bytes >= WRITE_QUEUE_BYTES
    }

    pub fn unfinished_jobs(&self) -> usize {
        self.shared.state.lock().unfinished_jobs
    }

    /// Waits briefly for a job to finish, if any is left.
    pub fn wait(&self) {
        let mut state = self.shared.state.lock();
        if state.unfinished_jobs > 0 {
            self.shared.job_finished.wait_for(&mut state, WAIT);
        }
    }

    pub fn report(&self, counters: &mut Counters) {
        let state = self.shared.state.lock();
        counters.cache_disk_bytes = state.files.bytes;
        counters.cache_disk_limit = state.files.limit;
        counters.cache_pending += state.unfinished_jobs;
        counters.cache_read_errors = state.read_errors;
        counters.cache_write_errors = state.write_errors;
    }

    fn submit(&self, job: impl FnOnce(&mut Worker) + Send + 'static) {
        self.shared.state.lock().unfinished_jobs += 1;
        if let Some((jobs, _)) = &self.thread {
            _ = jobs.send(Box::new(job));
        }
    }
}

impl Drop for DiskTier {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.thread.take() {
            drop(jobs);
            _ = thread.join();
        }
    }
}

/// The state of the tier's thread.
struct Worker {
    folder: BlockFolder,
    shared: Arc<Shared>,
    limit: u64,
    /// The bytes written since the folder was last listed.
    written: u64,
}

impl Worker {
    fn rescan(&mut self) -> io::Result<()> {
        let files = self.folder.scan(self.limit)?;
        let excess = files.excess();
        let _outdated = std::mem::replace(&mut self.shared.state.lock().files, files);
        self.written = 0;
        excess.into_iter().try_for_each(|key| self.remove(key))
    }

    fn write(&mut self, key: BlockKey, block: &[u8], used_at: SystemTime) {
        let result = self.write_within_limit(key, block, used_at);
        let mut state = self.shared.state.lock();
        state.queued.remove(&key);
        state.queued_bytes -= block.len();
        state.write_errors += u64::from(result.is_err());
        let errors = state.write_errors;
        drop(state);
        // A full disk fails every write, so the warnings grow rarer.
        if let Err(error) = result
            && errors.is_power_of_two()
        {
            let folder = self.folder.path.display();
            tracing::warn!("cannot write to the prompt cache in {folder}: {error}");
        }
    }

    /// Deletes older blocks to make room, and writes the block unless it is the oldest itself.
    fn write_within_limit(
        &mut self,
        key: BlockKey,
        block: &[u8],
        used_at: SystemTime,
    ) -> io::Result<()> {
        let bytes = disk_bytes(block.len());
        let victims = self.shared.state.lock().files.victims(key, bytes, used_at, |()| true);
        let Some(victims) = victims else { return Ok(()) };
        victims.into_iter().try_for_each(|victim| self.remove(victim))?;
        self.folder.write(key, block, used_at)?;
        self.shared.state.lock().files.insert(key, (), bytes, used_at);
        self.written += bytes;
        if self.written > self.limit / RESCAN_DIVISOR { self.rescan() } else { Ok(()) }
    }

    fn read(&self, key: BlockKey, len: usize) -> Option<Block> {
        let error = match self.folder.read(key, len) {
            Ok(block) => return Some(Arc::new(block)),
            Err(error) => error,
        };
        self.shared.state.lock().files.remove(&key);
        // A missing file has been evicted, perhaps by another process.
        if error.kind() != ErrorKind::NotFound {
            self.shared.state.lock().read_errors += 1;
            let path = self.folder.path_of(key);
            tracing::warn!("the prompt cache cannot use {}: {error}", path.display());
        }
        if error.kind() == ErrorKind::InvalidData {
            _ = self.folder.remove(key);
        }
        None
    }

    fn touch(&self, key: BlockKey, used_at: SystemTime) {
        let is_newer = self.shared.state.lock().files.touch(key, used_at);
        if is_newer && self.folder.touch(key, used_at).is_err() {
            self.shared.state.lock().files.remove(&key);
        }
    }

    fn remove(&self, key: BlockKey) -> io::Result<()> {
        self.shared.state.lock().files.remove(&key);
        self.folder.remove(key)
    }
}
