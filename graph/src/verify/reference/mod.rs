//! The reference: each op in plain scalar Rust, with sums in f64. It shares no arithmetic with any
//! backend, and is itself checked against Hugging Face transformers.
//!
//! [`evaluate`] computes one node, and is the place to start reading. [`Interpreter`] runs a whole
//! graph with it, [`run_task`] runs one task, and [`ReferenceDevice`] offers that as a device.

mod attention;
pub(crate) mod batched;
mod blocks;
mod device;
mod experts;
mod interpreter;
mod math;
mod ops;
mod recurrent;
mod rounding;
mod sample;

pub(crate) use blocks::block_scores;
pub use device::ReferenceDevice;
pub use interpreter::{Interpreter, run_task};
pub use ops::evaluate;
pub use recurrent::advance;
pub(crate) use rounding::{rounded_entries, rounded_product};
