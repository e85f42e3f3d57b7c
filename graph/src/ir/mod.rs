//! The intermediate representation: what a computation is, apart from where it runs.
//!
//! A [`builder::Builder`] adds nodes to a [`graph::Graph`]. Each node applies an [`op::Op`] to
//! earlier values, and [`infer`] gives it a [`shape::Type`] or refuses it. A shape may hold named
//! sizes, such as `tokens`, which get their numbers when a plan is made. A weight is a constant
//! [`tensor::Tensor`], whose [`dtype::DType`] may be one of the block formats in [`quant`].
//!
//! The passes lower a graph to [`task::Task`]s, which are all that a backend sees.
//!
//! Start with [`op`], then read [`builder`] and [`task`]. For language models, [`decoder`] defines
//! the inputs and outputs that the engine expects.

pub(crate) mod builder;
pub mod codebook;
mod composites;
pub(crate) mod cost;
pub mod decoder;
pub(crate) mod dtype;
pub(crate) mod graph;
mod infer;
pub(crate) mod layers;
pub(crate) mod lookups;
pub(crate) mod op;
pub(crate) mod quant;
pub mod sampling;
mod serde_arc;
pub(crate) mod shape;
pub(crate) mod size_expr;
mod strided;
pub mod task;
pub(crate) mod tensor;
pub(crate) mod window;
