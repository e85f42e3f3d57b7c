//! The op graph of strata-graph, and all that runs it without knowing a vendor or a model.
//!
//! A [`Builder`] makes a [`Graph`]. A [`Session`] binds it to a [`Device`] and lowers it, for
//! each set of [`Sizes`], to a [`Plan`] of fused [`task::Task`]s. The resulting [`Program`] runs
//! that one plan in either [`Mode`]. The [`reference`] interpreter is the judge of all of it,
//! and the [`Gate`] asks it about each kernel before that is used.

mod error;
mod ir;
mod passes;
mod runtime;
mod verify;

pub use error::{Error, Result};
pub use ir::builder::{Builder, Paging, Runs, Scope};
pub use ir::dtype::DType;
pub use ir::graph::{Graph, Node, Value};
pub use ir::layers::Layer;
pub use ir::lookups::Lookup;
pub use ir::op::{
    Attention, Binary, DeltaRule, Keys, Norm, Op, PADDING, PagedBlocks, Pairing, Reduce, RopeStyle,
    Unary,
};
pub use ir::shape::{Dim, Sizes, Spec, Type};
pub use ir::tensor::{Backing, Storage, Tensor};
pub use ir::{codebook, decoder, sampling, task};
pub use passes::{Home, Placement};
pub use runtime::capabilities::{Kernels, Knob, MemoryInfo};
pub use runtime::device::{
    Buffer, DeferredBytes, Device, DeviceInfo, DeviceKind, Handle, Kernel, Launch, Readback,
    Recording, Rounding, fingerprint,
};
pub use runtime::group::{Group, members};
pub use runtime::host_memory::{CarveOut, DriverPool, HostMemory, MirrorLabels, Ram, Watchdog};
pub use runtime::plan::{Place, Plan, Stage, Traffic};
pub use runtime::program::{Mode, Pending, Program};
pub use runtime::session::{Options, Session};
pub use runtime::{offload, wrapper};
pub use verify::gate::{Audit, Gate};
pub use verify::{compare, conformance, reference};
