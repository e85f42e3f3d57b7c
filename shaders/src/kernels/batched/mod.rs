//! The ops on batches of images and sequences, whose operands are all plain f32.
//!
//! [`gemm`] runs batched products and convolutions in tiles. [`direct`] runs pooling and grouped
//! convolutions, with a thread for each element. [`attention`] attends within each sequence.

pub(super) mod attention;
pub(super) mod direct;
pub(super) mod gemm;

use serde::Serialize;
use strata_core::Window;
use strata_core::task::{OperandId, Task};

/// The parameters of `lib/window.wgsl`.
#[derive(Serialize)]
struct WindowParams {
    #[serde(flatten)]
    window: Window,
    /// The height and width of the input.
    image: [usize; 2],
    /// The height and width of the output.
    places: [usize; 2],
    /// The channels of the input.
    channels: usize,
}

impl WindowParams {
    fn new(task: &Task, window: Window, input: OperandId, output: OperandId) -> Self {
        let [from, to] = [input, output].map(|operand| &task.spec(operand).shape);
        Self { window, image: [from[1], from[2]], places: [to[1], to[2]], channels: from[3] }
    }
}
