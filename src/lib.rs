//! Runs large language models, and any other static op graph, on a GPU or on the CPU.
//!
//! There are two levels. A [`Model`] turns a prompt into an iterator of tokens:
//!
//! ```
//! use strata_graph::Model;
//!
//! # let path = "tests/fixtures/qwen3";
//! let mut model = Model::load(path)?; // a model.toml, a GGUF, a folder or "hf:owner/name"
//! model.settings_mut().max_new = Some(16);
//! for token in model.generate("Why is the sky blue?")? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), strata_graph::Error>(())
//! ```
//!
//! The [`graph`] module builds and runs graphs of your own. An [`Encoder`] turns texts into
//! embeddings, or scores documents for a query. None of them prints anything: warnings
//! go to `tracing`, and progress to callbacks.

mod diagnosis;
mod encoder;
mod function;
mod load;
mod model;
mod parity;
#[cfg(feature = "serve")]
pub mod serve;
mod tokens;

pub use diagnosis::diagnose;
pub use encoder::Encoder;
#[doc(hidden)]
pub use load::Setup;
#[cfg(feature = "download")]
pub use load::pull;
pub use model::{Model, Options, Prompt};
pub use strata_core::offload::Activity;
pub use strata_engine::{Cancel, Error, ErrorKind, Finish, Loop, Result, Timings};
pub use strata_models::{
    Amount, Chat, Download, Draft, GenerateSettings, Image, Lora, ModelSettings, Reasoning,
    Residence, RuntimeSettings, Settings, Size, Split, VisionDevice,
};
pub use tokens::{Token, Tokens};

/// Build a graph, put it on a device, and run it eagerly or from a recording.
///
/// ```
/// use strata_graph::graph::{Backend, Builder, DType, Function, Tensor, dims, open};
///
/// let g = Builder::new();
/// let x = g.input("x", DType::F32, dims!["rows", 2])?;
/// let w = g.constant("w", Tensor::from_f32(&[1, 2], vec![10.0, 1.0])?);
/// g.output("y", g.matmul(x, w)?)?;
///
/// let mut function = Function::new(g.finish(), open(Backend::Auto)?)?;
/// let inputs = [("x", Tensor::from_f32(&[2, 2], vec![1.0, 2.0, 3.0, 4.0])?)];
/// assert_eq!(function.run(&inputs)?["y"].to_f32(), [12.0, 34.0]);
/// assert!(function.parity(&inputs)?.passed());
/// # Ok::<(), strata_graph::Error>(())
/// ```
pub mod graph {
    #[cfg(feature = "mpi")]
    pub use strata_backends::mpi::MpiWorld;
    #[cfg(feature = "wgpu")]
    pub use strata_backends::wgpu::{WgpuDevice, WgpuOptions};
    pub use strata_backends::{Backend, Selection, open};
    pub use strata_core::reference::Interpreter;
    pub use strata_core::{
        Attention, Binary, Buffer, Builder, DType, Device, DeviceInfo, DeviceKind, Dim, Error,
        Gate, Graph, Group, Home, Keys, Mode, Node, Norm, Op, PADDING, Paging, Placement, Plan,
        Program, Reduce, Result, RopeStyle, Session, SizeExpr, Sizes, Spec, Tensor, Type, Unary,
        Value, Window, compare, dims,
    };

    pub use crate::function::Function;
    pub use crate::parity::Parity;
}

/// The layers that the built-in models are made of, for use with tensors of your own.
///
/// A layer is a struct of sizes. Its `forward` method adds it to a [`graph::Builder`], and takes
/// its weights by name from [`nn::Params`]. Each layer's page lists the names that it reads.
///
/// ```
/// use strata_graph::graph::{Backend, Builder, DType, Function, Tensor, dims, open};
/// use strata_graph::nn::{Mlp, Module, Params, RmsNorm, StateDict};
///
/// let tensors = StateDict::from_iter([
///     ("norm.weight", Tensor::from_f32(&[2], vec![1.0, 2.0])?),
///     ("ffn_gate.weight", Tensor::from_f32(&[1, 2], vec![1.0, 0.0])?),
///     ("ffn_up.weight", Tensor::from_f32(&[1, 2], vec![0.0, 1.0])?),
///     ("ffn_down.weight", Tensor::from_f32(&[2, 1], vec![1.0, -1.0])?),
/// ]);
/// let g = Builder::new();
/// let w = Params::new(&g, &tensors);
/// let x = g.input("x", DType::F32, dims!["tokens", 2])?;
/// let h = RmsNorm::new(2, 1e-6).forward(&g, &w, "norm", x)?;
/// g.output("y", Mlp::new(2, 1).forward(&g, &w, h)?)?;
///
/// let mut function = Function::new(g.finish(), open(Backend::Auto)?)?;
/// let y = function.run(&[("x", Tensor::from_f32(&[1, 2], vec![3.0, 3.0])?)])?["y"].to_f32();
/// // The norm gives [1, 2], and silu(1) * 2 is 1.462.
/// assert!((y[0] - 1.462).abs() < 0.01 && (y[1] + 1.462).abs() < 0.01);
/// # Ok::<(), strata_graph::Error>(())
/// ```
///
/// Attention and whole decoders also need the inputs that [`nn::decoder::Step`] declares.
pub mod nn {
    pub use strata_core::decoder;
    pub use strata_models::nn::*;
    pub use strata_models::{Error, Result};
}
