//! What all backends that run the shared kernels have in common.

use std::any::TypeId;
use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use strata_core::offload::{HostStack, SlotCopy, StagingBuffer};
use strata_core::{
    Buffer, Device, Error, Handle, Kernel, Launch, Result, Spec, Tensor, fingerprint,
};
use strata_shaders::{Binding, Dispatch, KernelPlan, Layout, Need};

/// Copies to staging memory are shared among threads in parts of this size.
pub(crate) const BYTES_PER_THREAD: usize = 256 << 10;
/// Up to this size the caller copies alone: in decode the cores are busy with other experts.
pub(crate) const LONE_COPY_BYTES: usize = 5 << 20;

/// Different keys are made at the same time, and each only once.
pub(crate) struct MadeOnce<K, V>(Mutex<HashMap<K, Making<V>>>);

type Making<V> = Arc<OnceLock<Result<V>>>;

impl<K: Eq + Hash, V: Clone> MadeOnce<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let cell = lock(&self.0).entry(key).or_default().clone();
        cell.get_or_init(make).clone()
    }
}

/// A device's copy of the codebooks, made when a kernel first needs it.
#[derive(Default)]
pub(crate) struct Codebooks(OnceLock<Buffer>);

impl Codebooks {
    pub fn load_for(&self, device: &dyn Device, recipe: &KernelPlan) -> Result<()> {
        let mut bindings = recipe.dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
        if self.0.get().is_none() && bindings.any(|x| x.buffer == Binding::CODEBOOKS) {
            let bytes = strata_shaders::codebooks();
            let buffer = device.allocate(bytes.len())?;
            device.write(&buffer, 0, &bytes)?;
            // Another thread's copy is as good.
            _ = self.0.set(buffer);
        }
        Ok(())
    }

    /// The buffer that a binding names: this one, or one of the launch's.
    pub fn or_of<'a>(&'a self, launch: &'a Launch, binding: &Binding) -> Result<&'a Buffer> {
        let buffer = match binding.buffer {
            Binding::CODEBOOKS => self.0.get(),
            place => launch.buffers.get(place),
        };
        buffer.ok_or_else(|| Error::Input(format!("{} lacks a buffer", launch.kernel.name)))
    }
}

/// What a kernel's handle holds. A caller can change the public fields of a [`Kernel`] and a
/// [`Buffer`], so no check relies on those.
struct Compiled<P> {
    dispatches: Vec<(Dispatch, P)>,
    needs: Vec<Need>,
}

/// A recipe as a kernel, with the backend's own program for each dispatch. `compiler` names any
/// compiler that is not part of the driver.
pub(crate) fn kernel<P: Send + Sync + 'static>(
    recipe: KernelPlan,
    compiler: &str,
    program: impl Fn(&Dispatch) -> Result<P>,
) -> Result<Kernel> {
    // Cargo gives a type another id when a dependency of its crate, such as naga, changes version.
    let backend = (env!("SOURCE_DIGEST"), TypeId::of::<P>());
    let fingerprint = fingerprint((recipe.fingerprint(), backend, compiler));
    let KernelPlan { name, dispatches, scratch, needs, rounding } = recipe;
    let programs = dispatches.iter().map(program).collect::<Result<Vec<_>>>()?;
    let dispatches = dispatches.into_iter().zip(programs).collect();
    let handle = Handle::new(Compiled { dispatches, needs });
    Ok(Kernel { handle, name, scratch, rounding, fingerprint })
}

/// What [`kernel`] was given.
#[cfg(any(feature = "hip", feature = "cuda"))]
pub(crate) fn dispatches<P: 'static>(launch: &Launch) -> Result<&[(Dispatch, P)]> {
    Ok(&launch.kernel.handle.get::<Compiled<P>>()?.dispatches)
}

/// One allocation of a driver. Two are equal if they are the same memory.
pub(crate) trait Slab: PartialEq {
    fn bytes(&self) -> usize;
}

/// The dispatches of a launch, if they stay within its buffers. `slabs` opens a buffer.
pub(crate) fn checked_dispatches<P: 'static, S: Slab + 'static>(
    launch: &Launch,
    slabs: fn(&Buffer) -> Result<&[S]>,
) -> Result<&[(Dispatch, P)]> {
    let Compiled { dispatches, needs } = launch.kernel.handle.get::<Compiled<P>>()?;
    let refuse = |fault| Err(Error::Input(format!("kernel \"{}\" {fault}", launch.kernel.name)));
    let buffers = launch.buffers.iter().map(slabs).collect::<Result<Vec<_>>>()?;
    if buffers.len() < needs.len() {
        return refuse(format!("needs {} buffers, but has {}", needs.len(), buffers.len()));
    }
    for (place, (need, &buffer)) in needs.iter().zip(&buffers).enumerate() {
        if !holds(buffer, &need.slabs) {
            let (needs, has) = (&need.slabs, Vec::from_iter(buffer.iter().map(S::bytes)));
            return refuse(format!("needs {needs:?} bytes in buffer {place}, which has {has:?}"));
        }
        // A kernel keeps indices in scratch, and trusts them when it reads them back.
        if need.is_written && buffers.iter().filter(|other| other[0] == buffer[0]).count() > 1 {
            return refuse(format!("writes buffer {place}, which it is given twice"));
        }
    }
    Ok(dispatches)
}

/// Whether each slab has at least its size, in the whole vectors that kernels read.
fn holds(slabs: &[impl Slab], sizes: &[usize]) -> bool {
    let fits = |(slab, size): (&_, &usize)| Slab::bytes(slab) / 16 >= size.div_ceil(16);
    slabs.len() >= sizes.len() && slabs.iter().zip(sizes).all(fits)
}

/// The runs of rows, of about `bytes` in the file, in which a slab is uploaded.
pub(crate) fn pieces(
    layout: &Layout,
    rows: usize,
    bytes: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let step = (bytes / layout.row_bytes / Layout::ROW_STEP).max(1) * Layout::ROW_STEP;
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

pub(crate) fn check_stack(slabs: &[impl Slab], layout: &Layout, spec: &Spec) -> Result<()> {
    let misfit = || Error::Input(format!("the buffer is not a stack of {spec}"));
    holds(slabs, &layout.slab_bytes()).then_some(()).ok_or_else(misfit)
}

/// How much of a dock `moves` read.
pub(crate) fn dock_bytes(moves: &[SlotCopy], stride: usize) -> usize {
    moves.iter().map(|x| x.index.saturating_add(1).saturating_mul(stride)).max().unwrap_or(0)
}

/// Calls `queue` with each dispatch that `moves` take, its offset in the dock, and its slab.
/// `place` is from [`strata_shaders::Shaders::place`].
pub(crate) fn each_placement(
    (layout, mut place): (&Layout, Dispatch),
    moves: &[SlotCopy],
    stack: &Spec,
    mut queue: impl FnMut(&Dispatch, usize, usize) -> Result<()>,
) -> Result<()> {
    if let Some(SlotCopy { slot, .. }) = moves.iter().find(|x| x.slot >= stack.shape[0]) {
        return Err(Error::Input(format!("a stack of {stack} has no slot {slot}")));
    }
    let locate = |x: &SlotCopy| layout.locate(x.slot, stack.shape[1]);
    let are_neighbours = |a: &SlotCopy, b: &SlotCopy| {
        (a.index + 1, a.slot + 1, locate(a).0) == (b.index, b.slot, locate(b).0)
    };
    moves.chunk_by(are_neighbours).try_for_each(|run| {
        let (slab, within) = locate(&run[0]);
        (place.rows, place.grid[2]) = (Some(within as u32), run.len() as u32);
        queue(&place, run[0].index * StagingBuffer::stride(stack), slab)
    })
}

/// Calls `queue` with each dispatch that scatters `rows` to a buffer, and with the parts of its
/// source, which come to about `most_bytes`. `scatter` is from [`strata_shaders::Shaders::scatter`].
pub(crate) fn each_scatter(
    mut scatter: Dispatch,
    rows: &[(usize, &[u8])],
    to: &Buffer,
    most_bytes: usize,
    mut queue: impl FnMut(&Dispatch, &[&[u8]]) -> Result<()>,
) -> Result<()> {
    let len = 4 * scatter.rows.unwrap_or(0) as usize;
    let word_offset = |&(offset, row): &(usize, &[u8])| {
        let fits = row.len() == len && offset % 4 == 0 && offset.saturating_add(len) <= to.bytes;
        let words = u32::try_from(offset / 4).ok().filter(|_| fits).map(u32::to_le_bytes);
        words.ok_or_else(|| Error::Input(format!("a row at {offset} does not fit its buffer")))
    };
    let rows_at_once = (most_bytes / (4 + len)).clamp(1, u16::MAX.into());
    rows.chunks(rows_at_once).try_for_each(|rows| {
        let offsets = rows.iter().map(word_offset).collect::<Result<Vec<_>>>()?;
        let parts = offsets.iter().zip(rows).flat_map(|(offset, &(_, row))| [&offset[..], row]);
        scatter.grid[1] = rows.len() as u32;
        queue(&scatter, &Vec::from_iter(parts))
    })
}

/// Each by itself, since a stack may be made of tensors that lie apart in their file.
pub(crate) fn experts(
    stack: &HostStack,
    experts: impl Iterator<Item = usize>,
) -> Result<Vec<Tensor>> {
    experts.map(|expert| stack.expert(expert)).collect()
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
