//! The op graph of strata-graph, and everything that runs it without knowing a vendor or a model.
//!
//! A [`Builder`] makes a [`Graph`]. A [`Session`] binds it to a [`Device`] and lowers it, for each
//! set of [`Sizes`], to a [`Plan`] of fused [`task::Task`]s. The resulting [`Program`] runs that
//! one plan in either [`Mode`]. The [`reference`](mod@reference) interpreter defines the right
//! results, and the [`Gate`] compares each kernel with it before the kernel is used.
//!
//! The source has four parts: `ir` defines graphs and tasks, `passes` turns the one into the other,
//! `runtime` runs them on devices, and `verify` checks the results.

mod error;
mod fingerprint;
mod ir;
mod passes;
mod runtime;
mod verify;

pub use error::{Error, Result};
pub use fingerprint::fingerprint;
pub use ir::builder::{Builder, Paging, Runs, Scope};
pub use ir::cost::Cost;
pub use ir::dtype::DType;
pub use ir::graph::{Graph, Node, Value};
pub use ir::layers::Layer;
pub use ir::lookups::Lookup;
pub use ir::op::{
    Attention, Binary, DeltaRule, ExpertGroups, Keys, Norm, Op, PADDING, PagedBlocks, Pairing,
    Reduce, RopeStyle, ScaleGrowth, Unary,
};
pub use ir::shape::{Dim, Sizes, Spec, Type};
pub use ir::size_expr::SizeExpr;
pub use ir::tensor::{Backing, Storage, Tensor};
pub use ir::window::Window;
pub use ir::{codebook, decoder, sampling, task};
pub use passes::{Home, Placement};
pub use runtime::capabilities::{DriverLimits, Kernels, Knob, MemoryInfo};
pub use runtime::device::{DeferredBytes, Device, DeviceInfo, DeviceKind};
pub use runtime::group::{Group, members};
pub use runtime::host_memory::{CarveOut, DriverPool, HostMemory, Ram, Watchdog};
pub use runtime::plan::{Place, Plan, Stage, Traffic};
pub use runtime::program::{Mode, Pending, Program};
pub use runtime::progress::PROGRESS;
pub use runtime::resources::{Buffer, Handle, Kernel, Launch, Readback, Recording, Rounding};
pub use runtime::session::{Options, Session};
pub use runtime::states::StateLayout;
pub use runtime::{offload, wrapper};
pub use verify::gate::{Audit, Gate};
pub use verify::{compare, conformance, reference};
