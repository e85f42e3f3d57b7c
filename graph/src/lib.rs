//! The op graph of strata-graph, and all that runs it without knowing a vendor or a model.
//!
//! A [`Builder`] makes a [`Graph`]. A [`Session`] binds it to a [`Device`] and lowers it, for
//! each set of [`Sizes`], to a [`Plan`] of fused [`task::Task`]s. The resulting [`Program`] runs
//! that one plan in either [`Mode`]. The [`reference`] interpreter is the judge of all of it,
//! and the [`Gate`] asks it about each kernel before that is used.

mod blocks;
mod builder;
mod capabilities;
pub mod codebook;
pub mod compare;
pub mod conformance;
pub mod decoder;
mod device;
mod dtype;
mod error;
mod gate;
mod graph;
mod group;
mod indexer;
mod infer;
mod layers;
mod lookups;
pub mod offload;
mod op;
mod passes;
mod plan;
mod program;
mod ram;
pub mod reference;
pub mod sampling;
mod session;
mod shape;
mod strided;
pub mod task;
mod tensor;
mod wire;
pub mod wrapper;

pub use builder::{Builder, Paging, Runs, Scope};
pub use capabilities::{Kernels, Knob, MemoryInfo};
pub use device::{
    Arrival, Buffer, Device, DeviceInfo, DeviceKind, Handle, Kernel, Launch, Readback, Recording,
    Rounding, fingerprint,
};
pub use dtype::DType;
pub use error::{Error, Result};
pub use gate::{Audit, Gate};
pub use graph::{Graph, Node, Value};
pub use group::{Group, members};
pub use layers::Layer;
pub use lookups::Lookup;
pub use op::{
    Attention, Binary, DeltaRule, Keys, Norm, Op, PADDING, PagedBlocks, Pairing, Reduce, RopeStyle,
    Unary,
};
pub use passes::{Home, Placement};
pub use plan::{Place, Plan, Stage, Traffic};
pub use program::{Mode, Pending, Program};
pub use ram::{Ram, Watchdog};
pub use session::{Options, Session};
pub use shape::{Dim, Sizes, Spec, Type};
pub use tensor::{Backing, Storage, Tensor};
