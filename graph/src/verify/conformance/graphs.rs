//! Seeded random graphs, in which values have several readers and ops meet in unplanned ways.

use super::case::Case;
use super::op_case::{CaseBuilder, ROWS, case_fused_and_not};
use crate::{
    Attention, Binary, DType, Paging, Reduce, Result, RopeStyle, Tensor, Unary, Value, dims,
};

const WIDTHS: [usize; 3] = [12, 20, 40];
const HEAD_DIM: usize = 4;
const PAGE_SIZE: usize = 16;

pub(super) fn case(seed: u64) -> Case {
    let rows = [1, 3, 11][seed as usize % 3];
    case_fused_and_not(format!("random/{seed}"), &[rows], |t| {
        let inputs = WIDTHS.iter().map(|&width| Ok((t.floats(&[width], 1.0)?, width)));
        let mut generator = GraphGenerator { t, values: inputs.collect::<Result<_>>()? };
        for _ in 0..24 {
            let value = generator.add_node()?;
            generator.values.push(value);
        }
        let last = generator.values[generator.values.len() - 1];
        Ok([last, generator.recent(), generator.pick(&generator.values)]
            .map(|(value, _)| value)
            .into())
    })
}

/// A generator that adds random nodes, mostly on the values that it added last.
struct GraphGenerator<'a> {
    t: &'a CaseBuilder,
    /// The values so far, each `[rows, width]`, with their widths.
    values: Vec<(Value, usize)>,
}

impl GraphGenerator<'_> {
    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.t.rng().usize(..choices.len())]
    }

    fn recent(&self) -> (Value, usize) {
        self.pick(&self.values[self.values.len() - 3..])
    }

    fn of_width(&self, width: usize) -> Value {
        self.pick(&Vec::from_iter(self.values.iter().filter(|x| x.1 == width))).0
    }

    fn add_node(&self) -> Result<(Value, usize)> {
        use {Binary::*, Unary::*};
        let t = self.t;
        let (x, width) = self.recent();
        let new_width = self.pick(&WIDTHS);
        let choice = t.rng().usize(..16);
        let value = match choice {
            0..3 => t.unary(self.pick(&[Neg, Abs, Tanh, Sigmoid, Silu, Relu, Softplus]), x)?,
            3..8 => {
                let mut pair = [x, self.operand(width)?];
                t.rng().shuffle(&mut pair);
                t.binary(self.pick(&[Add, Sub, Mul, Maximum]), pair[0], pair[1])?
            }
            8 | 9 => self.norm(x, width)?,
            10..13 => return Ok((self.product(x, [new_width, width])?, new_width)),
            13 => {
                let start = t.rng().usize(..=width);
                t.slice(t.concat(x, self.of_width(width), 1)?, 1, start..start + width)?
            }
            14 => {
                let weights = t.softmax(t.matmul(self.norm(x, width)?, self.norm(x, width)?)?)?;
                let values = t.transpose(self.of_width(new_width), &[1, 0])?;
                return Ok((t.matmul(weights, values)?, new_width));
            }
            _ => self.attend(x, width)?,
        };
        Ok((value, width))
    }

    fn operand(&self, width: usize) -> Result<Value> {
        let t = self.t;
        let choice = self.t.rng().usize(..7);
        match choice {
            0 => Ok(t.scalar(self.pick(&[-0.75, 0.5, 1.25]))),
            1 => t.unary(Unary::Neg, t.weight(DType::F16, &[width], 1.0)?),
            2 => t.reduce(Reduce::Max, self.recent().0, 1),
            3 => {
                let (x, depth) = self.recent();
                self.product(x, [width, depth])
            }
            _ => Ok(self.of_width(width)),
        }
    }

    fn norm(&self, x: Value, width: usize) -> Result<Value> {
        self.t.rms_norm(x, self.t.weight(DType::F32, &[width], 0.7)?, 0.01)
    }

    fn product(&self, x: Value, shape: [usize; 2]) -> Result<Value> {
        let dtype = self.pick(&[DType::F32, DType::F16]);
        self.t.matmul(x, self.t.weight(dtype, &shape, (shape[1] as f32).sqrt().recip())?)
    }

    /// Adds attention whose queries, keys and values each have a norm and RoPE or not, at random.
    fn attend(&self, x: Value, width: usize) -> Result<Value> {
        let t = self.t;
        let heads = width / HEAD_DIM;
        let positions = t.iota(ROWS)?;
        let coin = || t.rng().bool();
        let rotations = t.rotations(positions, &[1.0, 0.1], 1.0)?;
        let transform = |x| {
            let x = t.reshape(x, dims![ROWS, heads, HEAD_DIM])?;
            let x = if coin() { self.norm(x, HEAD_DIM)? } else { x };
            if coin() { t.rope(x, rotations, self.pick(RopeStyle::ALL)) } else { Ok(x) }
        };
        let stored = || {
            let cache =
                t.initial_state(t.random(DType::F32, &[PAGE_SIZE, heads, HEAD_DIM], 1.0)?)?;
            t.scatter(cache, transform(self.of_width(width))?, positions)
        };
        let pages = t.constant("pages", Tensor::from_u32(&[1, 1], vec![0])?);
        let paging = Paging { positions, sequences: t.ids(&[0])?, pages, page_size: PAGE_SIZE };
        let qkv = [transform(x)?, stored()?, stored()?];
        let settings = Attention::new(0.2);
        let mixed = match coin() {
            true => t.paged_attention(qkv, paging, None, settings)?,
            false => t.add(qkv[0], t.gather(qkv[1], positions)?)?,
        };
        t.reshape(mixed, dims![ROWS, width])
    }
}
