//! The WGSL kernels of strata-graph, and the choice of kernel for each task.
//!
//! Kernels are the Jinja templates in `wgsl/`. Shapes become constants and loops are unrolled in
//! the text, so no driver has to guess. [`Shaders::recipe`] turns a task into dispatches of them
//! for a [`Target`], and knows nothing of the driver that will run them.

mod attention;
mod blocks;
mod codebooks;
mod draft;
mod expression;
mod heads;
mod knobs;
mod layout;
mod library;
mod print;
mod project;
mod recipe;
mod recurrent;
mod sample;
mod simple;
mod target;

pub use codebooks::codebooks;
pub use layout::Layout;
pub use library::Shaders;
pub use print::{Dialect, Source, print};
pub use recipe::{Binding, Dispatch, KernelPlan, Need, Shader};
pub use target::{Target, Tuning};
