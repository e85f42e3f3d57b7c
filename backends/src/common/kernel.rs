//! A GPU kernel's handle, and the checks that keep a launch within its buffers.

use std::any::TypeId;
use std::sync::OnceLock;

use strata_core::{Buffer, Cost, Device, Error, Handle, Kernel, Launch, Result, fingerprint};
use strata_shaders::{Binding, BufferRequirement, Dispatch, KernelPlan};

/// A device's copy of the IQ formats' codebooks, which is uploaded when a kernel first needs it.
#[derive(Default)]
pub(crate) struct CodebookBuffer(OnceLock<Buffer>);

impl CodebookBuffer {
    /// Uploads the codebooks if `plan` reads them and the device does not have them yet.
    pub fn load_for(&self, device: &dyn Device, plan: &KernelPlan) -> Result<()> {
        let mut bindings = plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
        if self.0.get().is_none() && bindings.any(|x| x.buffer == Binding::CODEBOOKS) {
            let bytes = strata_shaders::codebooks();
            let buffer = device.allocate(bytes.len())?;
            device.write(&buffer, 0, &bytes)?;
            // Another thread's copy is as good.
            _ = self.0.set(buffer);
        }
        Ok(())
    }

    /// Returns the buffer that a binding names, which is the codebooks or one of the launch's own.
    pub fn buffer_for<'a>(&'a self, launch: &'a Launch, binding: &Binding) -> Result<&'a Buffer> {
        let buffer = match binding.buffer {
            Binding::CODEBOOKS => self.0.get(),
            place => launch.buffers.get(place),
        };
        buffer.ok_or_else(|| Error::Input(format!("{} lacks a buffer", launch.kernel.name)))
    }
}

/// The contents of a GPU kernel's handle. A caller can change the public fields of a [`Kernel`] and
/// a [`Buffer`], so bounds checks rely on this alone.
struct CompiledKernel<P> {
    dispatches: Vec<(Dispatch, P)>,
    needs: Vec<BufferRequirement>,
    worst_cost: Cost,
}

/// Builds a [`Kernel`] from a plan. `program` compiles each dispatch into the backend's own object.
/// `compiler` identifies any compiler that is not part of the driver, for the fingerprint.
pub(crate) fn build_kernel<P: Send + Sync + 'static>(
    plan: KernelPlan,
    compiler: &str,
    program: impl Fn(&Dispatch) -> Result<P>,
) -> Result<Kernel> {
    // Cargo gives a type another id when a dependency of its crate, such as naga, changes version.
    let backend = (env!("SOURCE_DIGEST"), TypeId::of::<P>());
    let fingerprint = fingerprint((plan.fingerprint(), backend, compiler));
    let KernelPlan { name, dispatches, scratch, needs, rounding, worst_cost } = plan;
    let programs = dispatches.iter().map(program).collect::<Result<Vec<_>>>()?;
    let dispatches = dispatches.into_iter().zip(programs).collect();
    let handle = Handle::new(CompiledKernel { dispatches, needs, worst_cost });
    Ok(Kernel { handle, name, scratch, rounding, fingerprint })
}

/// Returns the dispatches of a launch's kernel and their programs, without checking its buffers.
#[cfg(any(feature = "hip", feature = "cuda"))]
pub(crate) fn dispatches<P: 'static>(launch: &Launch) -> Result<&[(Dispatch, P)]> {
    Ok(&launch.kernel.handle.get::<CompiledKernel<P>>()?.dispatches)
}

/// Returns the most work that a launch can be.
pub(super) fn worst_cost<P: 'static>(launch: &Launch) -> Result<Cost> {
    Ok(launch.kernel.handle.get::<CompiledKernel<P>>()?.worst_cost)
}

/// One allocation of a driver. Two are equal if they are the same memory.
pub(crate) trait Allocation: PartialEq {
    fn bytes(&self) -> usize;
}

/// Returns the dispatches of a launch, or an error if they could reach outside its buffers. `slabs`
/// returns the allocations behind a buffer.
pub(crate) fn checked_dispatches<P: 'static, S: Allocation + 'static>(
    launch: &Launch,
    slabs: fn(&Buffer) -> Result<&[S]>,
) -> Result<&[(Dispatch, P)]> {
    let CompiledKernel { dispatches, needs, .. } =
        launch.kernel.handle.get::<CompiledKernel<P>>()?;
    let refuse = |fault| Err(Error::Input(format!("kernel \"{}\" {fault}", launch.kernel.name)));
    let buffers = launch.buffers.iter().map(slabs).collect::<Result<Vec<_>>>()?;
    if buffers.len() < needs.len() {
        return refuse(format!("needs {} buffers, but has {}", needs.len(), buffers.len()));
    }
    for (place, (need, &buffer)) in needs.iter().zip(&buffers).enumerate() {
        if !holds(buffer, &need.slabs) {
            let needs = &need.slabs;
            let has = Vec::from_iter(buffer.iter().map(S::bytes));
            return refuse(format!("needs {needs:?} bytes in buffer {place}, which has {has:?}"));
        }
        // A kernel keeps indices in scratch, and trusts them when it reads them back.
        if need.is_written && buffers.iter().filter(|other| other[0] == buffer[0]).count() > 1 {
            return refuse(format!("writes buffer {place}, which it is given twice"));
        }
    }
    Ok(dispatches)
}

/// Returns whether each slab has at least its size, counted in the 16-byte vectors that kernels
/// read.
pub(super) fn holds(slabs: &[impl Allocation], sizes: &[usize]) -> bool {
    let fits = |(slab, size): (&_, &usize)| Allocation::bytes(slab) / 16 >= size.div_ceil(16);
    slabs.len() >= sizes.len() && slabs.iter().zip(sizes).all(fits)
}
