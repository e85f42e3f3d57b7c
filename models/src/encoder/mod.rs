//! Encoders: models that turn a text into a vector, or a pair of texts into a score.
//!
//! [`open`] builds the graph of a folder or a GGUF, and [`sentence_transformers`] reads what a
//! folder says of the steps around it. An [`EncoderPipeline`] takes those steps: it tokenizes
//! ([`pipeline`]), packs inputs into the rows of a step ([`batch`]), and makes a result of each
//! input's rows ([`head`]).

mod batch;
mod head;
mod open;
mod pipeline;
mod sentence_transformers;

pub use open::EncoderModel;
pub use pipeline::{EncoderInput, EncoderPipeline};
