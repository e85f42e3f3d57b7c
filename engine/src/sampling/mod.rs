//! The host's part in choosing a token.
//!
//! The device samples each step's tokens with a [`Sampler`]'s settings. Its random noise is keyed by
//! seed and position, so a token does not depend on how steps are batched. [`Penalties`], [`Dry`],
//! a logit bias and a constraint become edits to the logits, which the device applies too. Where it
//! cannot, the host reads the logits back and calls [`sample`], which follows the same definition. A
//! [`SamplerChain`] has filters that only the host can run.
//!
//! [`Logprobs`] are computed from the unchanged logits. A [`LoopDetector`] watches the output for a
//! [`Loop`].

mod chain;
mod dry;
mod logits;
mod loops;
mod penalties;
mod sampler;

pub use chain::{SamplerChain, SamplerStage};
pub use dry::Dry;
pub(crate) use dry::DryState;
pub use logits::Logprobs;
pub use loops::Loop;
pub(crate) use loops::LoopDetector;
pub use penalties::Penalties;
pub(crate) use penalties::PenaltyState;
pub use sampler::Sampler;
pub(crate) use sampler::sample;
