//! Makes a model's outputs NaN if one of its integers grows past what a float holds exactly.

use strata_core::{Reduce, Unary};

use super::Imported;
use super::array::{Array, Elem, Emitter, MAX_EXACT};

/// The ops whose integers can be larger than their inputs. The sums of quantized products are left
/// out, since they are scaled to floats next.
const GROWING: [&str; 12] = [
    "Add",
    "Sub",
    "Mul",
    "Pow",
    "Sum",
    "CumSum",
    "MatMul",
    "Gemm",
    "ReduceSum",
    "ReduceProd",
    "ReduceL1",
    "ReduceSumSquare",
];

/// The largest magnitude among the integers that the model computes while it runs.
#[derive(Default)]
pub(super) struct OverflowCheck {
    largest: Option<Array>,
}

impl OverflowCheck {
    /// Takes a result of `op` into account. Types of 16 bits or fewer wrap around instead.
    pub fn add(&mut self, g: &Emitter, op: &str, x: &Array) -> Imported<()> {
        if matches!(x.elem, Elem::Int { bits: 17.., .. })
            && x.items().is_none()
            && GROWING.contains(&op)
        {
            let axes = Vec::from_iter(0..x.rank());
            let own = g.reduce(Reduce::Max, &g.unary(Unary::Abs, x)?, &axes)?;
            let own = g.reshape(&own, Vec::new())?;
            self.largest = Some(match &self.largest {
                Some(others) => g.max(others, own)?,
                None => own,
            });
        }
        Ok(())
    }

    /// Returns `output`, or NaN after an overflow. The limit itself may be a rounded result.
    pub fn apply(&self, g: &Emitter, output: &Array) -> Imported<Array> {
        match self.largest.as_ref().filter(|_| output.items().is_none()) {
            Some(largest) => g.select(g.less(largest, MAX_EXACT as f32)?, output, f32::NAN),
            None => Ok(output.clone()),
        }
    }
}
