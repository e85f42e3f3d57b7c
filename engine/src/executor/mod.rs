//! Runs steps of a model on a device.

pub(crate) mod bucket;
pub(crate) mod engine;
pub(crate) mod head;
mod host_input;
pub(crate) mod layout;
pub(crate) mod prefill;
mod program;
mod session;
pub(crate) mod step;

pub(crate) use engine::{fitting_chunk, usual_chunk};
