//! Buffers, and the views of them that a kernel gets.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};
use strata_core::task::{Access, OperandId, Task};
use strata_core::{Buffer, Error, Launch, Result, Spec, Tensor};

pub(super) const CACHE_LINE: usize = 64;

/// The contents of a buffer's handle. It is whole pages from the system, which are aligned and take
/// no RAM until they are written.
pub(super) struct CpuBuffer(MmapRaw);

impl CpuBuffer {
    pub fn zeroed(bytes: usize) -> Option<Self> {
        let pages = MmapMut::map_anon(bytes).ok()?;
        // Attention takes a few lines from each small page, and would wait on address translation.
        // It is only advice, which a kernel without huge pages turns down.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Some(Self(pages.into()))
    }

    /// Returns a pointer to `len` bytes at `offset`, or an error if the buffer does not have them.
    pub fn pointer_to(buffer: &Buffer, offset: usize, len: usize) -> Result<*mut u8> {
        let memory: &Self = buffer.handle.get()?;
        if offset.saturating_add(len) > memory.len() {
            let size = memory.len();
            return Err(Error::Input(format!("{len} bytes at {offset} pass a buffer of {size}")));
        }
        Ok(memory.start().wrapping_add(offset))
    }

    fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    fn len(&self) -> usize {
        self.0.len()
    }
}

/// A task with the buffers of one launch.
pub(super) struct Operands<'a> {
    pub task: &'a Task,
    buffers: &'a [Buffer],
}

impl<'a> Operands<'a> {
    /// Checks that each buffer is of the right kind and size, and that one that is written appears
    /// only once.
    pub fn check(task: &Task, launch: &Launch) -> Result<()> {
        let buffers = &launch.buffers;
        let scratch = &launch.kernel.scratch;
        let misfit = || Error::Input(format!("the buffers do not suit {}", launch.kernel.name));
        if buffers.len() != task.operands.len() + scratch.len() {
            return Err(misfit());
        }
        for (i, buffer) in buffers.iter().enumerate() {
            let (bytes, access) = match task.operands.get(i) {
                Some(operand) => (operand.spec.bytes(), operand.access),
                None => (scratch[i - task.operands.len()], Access::Write),
            };
            let uses = || buffers.iter().filter(|other| other.handle.is_same(&buffer.handle));
            let suits = match access {
                Access::Weight => match buffer.handle.get::<Tensor>() {
                    Ok(weight) => weight.spec() == task.spec(i),
                    Err(_) => CpuBuffer::pointer_to(buffer, 0, bytes).is_ok(),
                },
                Access::Read => CpuBuffer::pointer_to(buffer, 0, bytes).is_ok(),
                _ => CpuBuffer::pointer_to(buffer, 0, bytes).is_ok() && uses().count() == 1,
            };
            suits.then_some(()).ok_or_else(misfit)?;
        }
        Ok(())
    }

    /// Joins a task with the buffers of a launch.
    ///
    /// # Safety
    /// The launch has passed [`Self::check`], and nothing else uses its buffers meanwhile.
    pub unsafe fn new(task: &'a Task, buffers: &'a [Buffer]) -> Self {
        Self { task, buffers }
    }

    pub fn spec(&self, operand: OperandId) -> &'a Spec {
        self.task.spec(operand)
    }

    /// Returns the bytes of an operand that the task only reads.
    pub fn bytes(&self, operand: OperandId) -> &'a [u8] {
        let access = self.task.operands[operand].access;
        if access == Access::Weight
            && let Ok(weight) = self.buffers[operand].handle.get::<Tensor>()
        {
            return weight.bytes();
        }
        assert!(matches!(access, Access::Read | Access::Weight));
        // SAFETY: the buffer is that large, and no written operand shares it.
        unsafe { slice::from_raw_parts(self.memory(operand).start(), self.spec(operand).bytes()) }
    }

    /// Returns a range of [`Self::bytes`]. A stack of experts may not be contiguous, but each
    /// expert is.
    pub fn part(&self, operand: OperandId, range: Range<usize>) -> &'a [u8] {
        match self.buffers[operand].handle.get::<Tensor>() {
            Ok(weight) => weight.part(range),
            Err(_) => &self.bytes(operand)[range],
        }
    }

    pub fn floats(&self, operand: OperandId) -> &'a [f32] {
        bytemuck::cast_slice(self.bytes(operand))
    }

    pub fn ids(&self, operand: OperandId) -> &'a [u32] {
        bytemuck::cast_slice(self.bytes(operand))
    }

    /// Returns an operand that the task writes or updates.
    pub fn output<T: Pod>(&self, operand: OperandId) -> SharedSlice<'a, T> {
        assert!(matches!(self.task.operands[operand].access, Access::Write | Access::Update));
        SharedSlice::new(self.memory(operand), self.spec(operand).bytes())
    }

    pub fn scratch<T: Pod>(&self, index: usize) -> SharedSlice<'a, T> {
        let memory = self.memory(self.task.operands.len() + index);
        SharedSlice::new(memory, memory.len())
    }

    fn memory(&self, index: usize) -> &'a CpuBuffer {
        self.buffers[index].handle.get().expect("checked")
    }
}

/// A buffer of which several threads write different parts.
#[derive(Clone, Copy)]
pub(super) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    memory: PhantomData<&'a CpuBuffer>,
}

// SAFETY: callers of `part` keep their parts apart.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T: Pod> SharedSlice<'a, T> {
    fn new(memory: &'a CpuBuffer, bytes: usize) -> Self {
        Self { start: memory.start().cast(), len: bytes / size_of::<T>(), memory: PhantomData }
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// Returns a range of the buffer, to write.
    ///
    /// # Safety
    /// No other part that overlaps this one is in use while it is.
    pub unsafe fn part(self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the buffer, and the caller has it alone.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// Returns the whole buffer, to read.
    ///
    /// # Safety
    /// Nothing writes the buffer while the result is in use.
    pub unsafe fn written(self) -> &'a [T] {
        // SAFETY: as the caller promises.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

/// One thread's working memory. It only grows, so it settles after the first step.
#[derive(Default)]
pub(super) struct Workspace(Vec<f32>);

impl Workspace {
    /// Returns slices of these lengths. Each starts on a cache line, and holds whatever was left
    /// there.
    pub fn floats<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [f32]; N] {
        const LINE: usize = CACHE_LINE / size_of::<f32>();
        let needed = LINE + lens.iter().map(|len| len.next_multiple_of(LINE)).sum::<usize>();
        if self.0.len() < needed {
            self.0.resize(needed, 0.0);
        }
        let skipped = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        let mut rest = &mut self.0[skipped..];
        lens.map(|len| {
            let (taken, after) = std::mem::take(&mut rest).split_at_mut(len.next_multiple_of(LINE));
            rest = after;
            &mut taken[..len]
        })
    }
}
