//! Speculative decoding: drafts the next few tokens cheaply, so that one step can verify them all.
//!
//! A draft is accepted if it is the token that the sampler picks at that position anyway, so drafts
//! never change the output. They come from `suffix`, which looks up what followed the latest tokens
//! before, or from `mtp`, which runs the model's multi-token-prediction head.
//!
//! Each request has a [`Drafter`], which tracks the acceptance rate of both sources, weighs them
//! against their `costs`, and makes a [`Proposal`] before each decode step. That depends on the
//! tokens so far and never on a clock, so a run repeats exactly. The scheduler verifies the drafts,
//! and the KV cache drops those rejected.

mod costs;
mod drafter;
mod mtp;
mod suffix;

pub(crate) use drafter::{Drafter, Proposal};
pub(crate) use mtp::MtpPart;
