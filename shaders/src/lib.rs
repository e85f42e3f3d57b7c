//! The GPU kernels of strata-graph, the selection of a kernel for each task, and their translation
//! to C. Nothing here knows the driver that will run a kernel.
//!
//! A kernel is a Jinja template of WGSL in the crate's `wgsl/` folder. Shapes become constants and
//! loops are unrolled in the text, because drivers do not reliably unroll.
//!
//! A backend describes its device as a [`Target`], and creates one [`Shaders`] for it.
//! [`Shaders::select`] turns a task into a [`KernelPlan`]: a list of [`Dispatch`]es, each with a
//! rendered [`Shader`]. wgpu compiles that WGSL as it is, and the native backends first translate it
//! with [`print()`].
//!
//! | module | holds |
//! |---|---|
//! | `kernels` | for each kind of task, the candidate kernels and their template parameters |
//! | `builder`, `template` | what those use to bind buffers and to render a template |
//! | `cards` | the target and the tile sizes of each generation of GPU |
//! | `weights` | the layout of weights on a device |
//! | `codegen` | the translation from WGSL to CUDA, HIP and OpenCL C |

mod builder;
mod candidate;
mod cards;
mod codegen;
mod kernels;
mod knobs;
mod plan;
mod shaders;
mod target;
mod template;
mod weights;

pub use candidate::Verdict;
pub use cards::Card;
pub use codegen::{CSource, Dialect, print};
pub use plan::{Binding, BufferRequirement, Dispatch, KernelPlan, Shader};
pub use shaders::Shaders;
pub use target::{Target, Tuning};
pub use weights::{WeightLayout, codebooks};
