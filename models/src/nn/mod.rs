//! The layers that language models are made of.
//!
//! A layer is a plain struct of sizes, and holds no weights. Its `forward` method adds nodes to a
//! [`Builder`], and takes the weights that it needs from [`Params`] by name. Each layer lists those
//! names, which are the ones that GGUF files use.
//!
//! | layers | role |
//! |---|---|
//! | [`Linear`], [`RmsNorm`], [`LayerNorm`], [`Rope`], [`CausalConv1d`] | the parts of other layers |
//! | [`Mlp`], [`MixtureOfExperts`] | a [`Module`] transforms each token by itself |
//! | [`SelfAttention`], [`GatedAttention`], [`LatentAttention`], [`DeltaNet`], [`Mamba2`] | a [`SequenceModule`] also reads earlier tokens |
//! | [`DecoderLayer`] | one of each kind, with norms and residual connections |
//! | [`Decoder`] | a [`TokenEmbedding`], a list of layers, a norm and an [`LmHead`] |
//!
//! Activations are `[tokens, hidden_size]`: the tokens of all sequences in a step share one axis.
//! A layer of your own implements one of the two traits, and then fits wherever these do.

mod attention;
mod conv;
mod decoder;
mod delta_net;
mod encoder;
mod experts;
mod latent_attention;
mod linear;
mod lora;
mod mamba2;
mod mlp;
mod module;
mod names;
mod norm;
mod params;
mod rope;

#[cfg(doc)]
use strata_core::Builder;

pub use attention::{GatedAttention, SelfAttention};
pub use conv::CausalConv1d;
pub use decoder::{Decoder, DecoderLayer, LmHead, TokenEmbedding};
pub use delta_net::DeltaNet;
pub use experts::{MixtureOfExperts, SigmoidRouting};
pub use latent_attention::LatentAttention;
pub use linear::Linear;
pub use mamba2::Mamba2;
pub use mlp::{GatedActivation, Mlp};
pub use module::{Module, SequenceModule, StepContext};
pub use norm::{LayerNorm, RmsNorm};
pub use params::{Params, StateDict};
pub use rope::{LongRope, Rope, Yarn};

pub(crate) use attention::split_heads;
pub(crate) use encoder::{BatchShape, EncoderBatch, EncoderLayer};
pub(crate) use names::TensorNames;
