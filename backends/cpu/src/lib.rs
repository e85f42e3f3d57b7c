//! The CPU backend. A launch runs at once, on a pool of threads, and reads weights in place.
//!
//! [`CpuDevice`] is the device. Compiling a task only picks the [`Isa`] to run it with, and `run`
//! then hands it to a kernel: `matmul`, `attention`, or one of the smaller modules. A kernel sees
//! its buffers through `memory::Operands`, and shares out its work through `thread_pool`.
//!
//! Every kernel is generic over [`simd::Simd`]. How work is cut among threads never changes the
//! order of a sum, so results do not depend on the thread count.

#![allow(unsafe_code)]

mod attention;
mod basic_ops;
mod batched;
mod bus;
mod expression;
mod heads;
mod isa;
mod math;
mod matmul;
mod memory;
mod recurrent;
mod routing;
mod sample;
mod simd;
mod thread_pool;

use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use strata_core::offload::Bus;
use strata_core::task::{Task, Work};
use strata_core::{
    Buffer, Device, DeviceInfo, DeviceKind, Error, Handle, Kernel, Kernels, Knob, Launch,
    MemoryInfo, Readback, Recording, Result, Rounding, Spec, Tensor, fingerprint,
};

pub use isa::Isa;
use memory::{CpuBuffer, Operands};
use simd::Simd;
use thread_pool::ThreadPool;

/// Up to this many rows, a kernel gives each row the same bits whatever the row count.
const FEW_ROWS: usize = 8;
const MAX_THREADS: usize = 1024;

/// The options for creating a [`CpuDevice`].
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuOptions {
    /// The number of threads. By default it is as many as the process may run at once.
    pub threads: Option<usize>,
    /// The most capable instruction set to use. By default `STRATA_CPU_ISA` names it, if set.
    pub isa: Option<Isa>,
}

/// The CPU as a [`Device`].
pub struct CpuDevice {
    info: DeviceInfo,
    isa: Isa,
    /// The thread count that it was created with, which stays a choice of the `threads` knob.
    initial_threads: usize,
    /// The threads. This is also the lock on the contents of every buffer.
    pool: Mutex<ThreadPool>,
}

/// The contents of a kernel's handle: a task, and the code for one instruction set.
struct CpuKernel {
    task: Task,
    run: TaskFn,
}

/// The function that runs any task with one instruction set.
type TaskFn = fn(&Operands, &mut ThreadPool) -> Result<()>;

impl CpuDevice {
    /// Creates the device and starts its threads.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let isa = Isa::choose(options.isa)?;
        let threads = options.threads.unwrap_or_else(cores);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Input(format!("threads must be 1 to {MAX_THREADS}, not {threads}")));
        }
        let info = DeviceInfo {
            backend: "cpu",
            name: format!("{} CPU", std::env::consts::ARCH),
            driver: String::new(),
            kind: DeviceKind::Cpu,
            features: vec![isa.to_string(), format!("threads: {threads}")],
            memory: strata_system::read_ram("/".as_ref()).map(|ram| ram.total),
            max_buffer: isize::MAX as usize,
        };
        let pool = start_threads(threads)?;
        Ok(Self { info, isa, initial_threads: threads, pool: Mutex::new(pool) })
    }

    /// Returns the instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    fn lock(&self) -> MutexGuard<'_, ThreadPool> {
        self.pool.lock()
    }

    /// Runs launches in order. They must have passed [`check`].
    fn run(&self, launches: &[Launch]) -> Result<()> {
        let mut pool = self.lock();
        let run_one = |launch: &Launch| {
            let CpuKernel { task, run } = launch.kernel.handle.get()?;
            // SAFETY: the buffers are checked, and the lock keeps all else away from them.
            run(&unsafe { Operands::new(task, &launch.buffers) }, &mut pool)
        };
        catch_unwind(AssertUnwindSafe(|| launches.iter().try_for_each(run_one))).unwrap_or_else(
            |_| {
                let message = "a kernel was given a task that does not fit its operands".into();
                Err(Error::Device { device: self.info.to_string(), message })
            },
        )
    }
}

impl Device for CpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        MemoryInfo {
            free: strata_system::read_ram("/".as_ref()).map(|ram| ram.available),
            can_bind_ram: true,
            ..MemoryInfo::default()
        }
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(self)
    }

    fn bus(&self) -> Option<&dyn Bus> {
        Some(self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let memory = CpuBuffer::zeroed(bytes).ok_or_else(|| Error::OutOfMemory {
            device: self.info.to_string(),
            doing: format!("allocating {} MiB", bytes.div_ceil(1 << 20)),
        })?;
        Ok(Buffer { handle: Handle::new(memory), bytes })
    }

    fn allocate_in_ram(&self, bytes: usize) -> Result<Buffer> {
        self.allocate(bytes)
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        Ok(Buffer { handle: Handle::new(weight.clone()), bytes: weight.spec().bytes() })
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = CpuBuffer::pointer_to(to, offset, bytes.len())?;
        let _lock = self.lock();
        // SAFETY: the range is within the buffer, and the lock is held.
        unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        let from = CpuBuffer::pointer_to(from, 0, len)?;
        let to = CpuBuffer::pointer_to(to, 0, len)?;
        let _lock = self.lock();
        // SAFETY: both ranges are within their buffers, and the lock is held.
        unsafe { to.copy_from(from, len) };
        Ok(())
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        let from = CpuBuffer::pointer_to(from, offset, len)?;
        let _lock = self.lock();
        // SAFETY: the range is within the buffer, and the lock is held.
        Ok(Box::new(unsafe { std::slice::from_raw_parts(from, len) }.to_vec()))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let isa = match choice {
            0 => self.isa,
            1 if self.isa != Isa::Scalar => Isa::Scalar,
            _ => return Ok(None),
        };
        let (name, scratch, rounds) = match &task.work {
            Work::Project(project) => matmul::describe(task, project),
            Work::Attention(attend) => {
                ("attention".into(), attention::scratch(task, attend), false)
            }
            Work::TopBlocks(work) => {
                ("top_blocks".into(), attention::blocks::scratch(task, work), false)
            }
            Work::Convolve(_) => ("convolve".into(), Vec::new(), false),
            Work::Norm { kind, .. } => (kind.name().into(), Vec::new(), false),
            Work::Gemm(work) if batched::winograd::suits(task, work) => {
                ("winograd conv".into(), batched::winograd::scratch(task, work), false)
            }
            Work::Gemm(work) => (
                if work.window.is_some() { "conv" } else { "batch_matmul" }.into(),
                Vec::new(),
                false,
            ),
            Work::Heads(_) => ("heads".into(), Vec::new(), false),
            Work::Route(_) => ("route".into(), Vec::new(), false),
            Work::Mix { .. } => ("mix".into(), Vec::new(), false),
            Work::Map { .. } => ("map".into(), Vec::new(), false),
            _ => (task.definition.iter().map(|node| node.op.name()).collect(), Vec::new(), false),
        };
        let handle = Handle::new(CpuKernel { task: task.clone(), run: isa.entry() });
        let rounding = if rounds { Rounding::Int8Per32 } else { Rounding::None };
        let fingerprint = fingerprint(env!("SOURCE_DIGEST"));
        Ok(Some(Kernel { handle, name: format!("{name} {isa}"), scratch, rounding, fingerprint }))
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        check(launch)?;
        self.run(std::slice::from_ref(launch))
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        launches.iter().try_for_each(check)?;
        Ok(Recording(Handle::new(CheckedLaunches(launches.to_vec()))))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.run(&recording.0.get::<CheckedLaunches>()?.0)
    }

    fn wait(&self, _: Duration) -> Result<()> {
        Ok(())
    }
}

impl Kernels for CpuDevice {
    fn weight_bytes(&self, weight: &Spec) -> Result<usize> {
        Ok(weight.bytes())
    }

    fn scratch(&self, task: &Task) -> Result<Vec<usize>> {
        Ok(self.compile(task, 0)?.map(|kernel| kernel.scratch).unwrap_or_default())
    }

    /// The one knob is the thread count. Fewer threads win where cores share their caches, or some
    /// cores are slow.
    fn knobs(&self) -> Vec<Knob> {
        let all = cores();
        let value = self.lock().threads();
        let mut choices = vec![all.div_ceil(2), (3 * all).div_ceil(4), all, self.initial_threads];
        choices.sort_unstable();
        choices.dedup();
        vec![Knob { name: "threads", value, choices, is_for_prefill: false }]
    }

    fn set_knob(&self, knob: &str, value: usize) -> Result<()> {
        Knob::check(&self.knobs(), knob, value)?;
        *self.lock() = start_threads(value)?;
        Ok(())
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

fn start_threads(threads: usize) -> Result<ThreadPool> {
    ThreadPool::new(threads)
        .map_err(|error| Error::Internal(format!("cannot start {threads} threads: {error}")))
}

/// A recording, which is a list of launches that have passed [`check`].
struct CheckedLaunches(Vec<Launch>);

/// Checks that a launch's buffers suit its task.
fn check(launch: &Launch) -> Result<()> {
    Operands::check(&launch.kernel.handle.get::<CpuKernel>()?.task, launch)
}

/// Runs a task with the instruction set `S`.
fn run<S: Simd>(operands: &Operands, pool: &mut ThreadPool) -> Result<()> {
    let x = operands;
    match x.task.work {
        Work::Project(ref project) => matmul::project::<S>(x, pool, project)?,
        Work::Attention(ref attend) => attention::attend::<S>(x, pool, attend)?,
        Work::Convolve(ref work) => recurrent::convolve::<S>(x, pool, work),
        Work::DeltaRule(ref work) => recurrent::delta_rule::<S>(x, pool, work),
        Work::SelectiveScan(ref work) => recurrent::selective_scan::<S>(x, pool, work),
        Work::TopBlocks(ref work) => attention::blocks::choose::<S>(x, pool, work)?,
        Work::BlockIds { len, ids, output } => attention::blocks::ids(x, pool, len, [ids, output]),
        Work::BlockMean { len, state, slots, output } => {
            attention::blocks::mean::<S>(x, pool, len, [state, slots, output])?;
        }
        Work::Heads(ref heads) => heads::heads::<S>(x, pool, heads),
        Work::Map { ref value, output } => {
            expression::map(x, pool, math::unary::<S>, value, output)
        }
        Work::Route(ref work) => routing::route(x, pool, work),
        Work::Pick { input, ids, output } => routing::pick(x, pool, [input, ids, output]),
        Work::Mix { input, weights, ref value, output } => {
            routing::mix(x, pool, math::unary::<S>, value, [input, weights, output]);
        }
        Work::Gemm(ref work) if batched::winograd::suits(x.task, work) => {
            batched::winograd::run::<S>(x, pool, work);
        }
        Work::Gemm(ref work) => batched::gemm::run::<S>(x, pool, work),
        Work::Pool { kind, window, input, output } => {
            batched::windows::pool::<S>(x, pool, kind, window, [input, output]);
        }
        Work::BatchAttention(ref work) => batched::attention::run::<S>(x, pool, work),
        Work::Convert { input, output } => basic_ops::convert(x, pool, [input, output]),
        Work::Iota { output } => basic_ops::iota(x, pool, output),
        Work::Reduce { kind, axis, input, output } => {
            basic_ops::reduce(x, pool, kind, axis, [input, output]);
        }
        Work::Softmax { input, output } => basic_ops::softmax::<S>(x, pool, [input, output]),
        Work::Norm { kind, eps, input, weight, ref value, output } => {
            basic_ops::norm::<S>(x, pool, kind, eps, value, [input, weight, output]);
        }
        Work::Concat { axis, inputs, output } => basic_ops::concat(x, pool, axis, inputs, output),
        Work::Gather { table, ids, output } => {
            basic_ops::gather::<S>(x, pool, [table, ids, output])?
        }
        Work::Rotations { ref frequencies, scale, growth, positions, output } => {
            basic_ops::rotations(x, pool, frequencies, scale, growth, [positions, output]);
        }
        Work::EditLogits { logits, settings, edits, output } => {
            sample::edit(x, pool, [logits, settings, edits, output]);
        }
        Work::Sample { vocabulary, logits, settings, output } => {
            sample::sample::<S>(x, pool, vocabulary, [logits, settings, output]);
        }
    }
    Ok(())
}
