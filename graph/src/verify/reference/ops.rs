//! The entry point for every op, and the elementwise, layout and dense ops.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use half::f16;
use rayon::prelude::*;

use super::math::{dot, softmax, to_f64};
use super::recurrent::advance;
use super::{attention, batched, blocks, experts, sample};
use crate::{
    Binary, DType, Dim, Error, Norm, Op, PADDING, Reduce, Result, RopeStyle, ScaleGrowth, Spec,
    Tensor, Unary,
};

/// Computes the result of one node. The inputs must be as the builder would accept them.
pub fn evaluate(op: &Op, inputs: &[&Tensor], spec: &Spec) -> Result<Tensor> {
    let values = match (op, inputs) {
        (Op::Constant(tensor), []) => return Ok(tensor.clone()),
        (Op::Iota(_), []) => {
            return Tensor::from_u32(&spec.shape, (0..spec.elements() as u32).collect());
        }
        (Op::Reshape(_), [x]) if x.dtype() == spec.dtype => return x.reshape(&spec.shape),
        (Op::Transfer, [x]) => return Ok((*x).clone()),
        (Op::Scatter, [state, entries, slots]) => return scatter(state, entries, slots),
        (Op::Sample { vocabulary }, [logits, settings]) => {
            return sample::sample(logits, settings, *vocabulary);
        }
        (Op::EditLogits, [logits, settings, edits]) => sample::edit(logits, settings, edits)?,
        (Op::TopK { k, groups }, [scores]) => return experts::top_k(scores, *k, *groups),
        (Op::Convolve { .. } | Op::DeltaRule(_) | Op::SelectiveScan, _) => {
            return advance(op, inputs, spec).map(|[result, _]| result);
        }
        (Op::BlockIds { len }, [ids]) => return blocks::block_ids(ids, *len),
        (Op::TopBlocks { blocks, count }, _) => return blocks::top_blocks(*blocks, *count, inputs),
        (Op::BlockMean { len }, [state, slots]) => {
            blocks::block_mean(state, &slots.to_u32()?, *len)
        }
        (Op::BlockAttention { blocks, scale }, _) => blocks::attention(*blocks, *scale, inputs)?,
        (Op::Reshape(_), [x]) => to_f64(x),
        (Op::Unary(op), [x]) => to_f64(x).into_iter().map(|x| unary(*op, x)).collect(),
        (Op::Binary(op), [a, b]) => {
            let pairs = broadcast(a, spec).into_iter().zip(broadcast(b, spec));
            pairs.map(|(a, b)| binary(*op, a, b)).collect()
        }
        (Op::Reduce { kind, axis }, [x]) => reduce(*kind, x, *axis),
        (Op::Softmax, [x]) => to_f64(x).chunks(spec.row_len()).flat_map(softmax).collect(),
        (Op::Norm { kind, eps }, [x, weight]) => norm(*kind, f64::from(*eps), x, weight),
        (Op::Transpose { axes }, [x]) => {
            let strides = x.spec().strides();
            strided(x, spec, 0, &axes.iter().map(|&axis| strides[axis]).collect::<Vec<_>>())
        }
        (Op::Slice { axis, range }, [x]) => {
            let strides = x.spec().strides();
            strided(x, spec, range.start * strides[*axis], &strides)
        }
        (Op::Concat { axis }, [a, b]) => concat(a, b, *axis),
        (Op::Gather, [table, ids]) => gather(table, &ids.to_u32()?),
        (Op::MatMul, [x, w]) => matmul(x, w),
        (Op::HeadMatMul, [x, w]) => {
            let [rows, heads, depth] = x.spec().around(1);
            let ids = Vec::from_iter((0..heads as u32).cycle().take(rows * heads));
            experts::matmul(x, &w.reshape(&[heads, spec.row_len(), depth])?, &ids, None)
        }
        (Op::Pick, [x, ids]) => experts::pick(x, ids)?,
        (Op::ExpertMatMul { .. }, [x, w, ids, bias @ ..]) => {
            experts::matmul(x, w, &ids.to_u32()?, bias.first().copied())
        }
        (Op::Mix, [y, weights]) => experts::mix(y, weights),
        (Op::Rotations { frequencies, scale, growth }, [positions]) => {
            rotations(&positions.to_u32()?, frequencies, f64::from(*scale), *growth)
        }
        (Op::Rope(style), [x, rotations]) => rope(*style, x, rotations),
        (Op::Attention { settings, keys, spans, sinks }, _) => {
            attention::attention(settings, *keys, *spans, *sinks, inputs)?
        }
        (Op::Where, [condition, a, b]) => {
            let pairs = broadcast(a, spec).into_iter().zip(broadcast(b, spec));
            let conditions = broadcast(condition, spec);
            pairs.zip(conditions).map(|((a, b), holds)| if holds != 0.0 { a } else { b }).collect()
        }
        (Op::ToFloat, [ids]) => ids.to_u32()?.into_iter().map(f64::from).collect(),
        (Op::ToIds, [x]) => {
            let id = |x: f64| if x >= 0.0 { x as u32 } else { PADDING };
            return Tensor::from_u32(&spec.shape, to_f64(x).into_iter().map(id).collect());
        }
        (&Op::Narrow { axis, start: Dim::Fixed(start), step, .. }, [x]) => {
            let mut strides = x.spec().strides();
            let offset = start * strides[axis];
            strides[axis] = strides[axis].saturating_mul(step);
            strided(x, spec, offset, &strides)
        }
        (Op::Expand(_), [x]) => broadcast(x, spec),
        _ if batched::is_batched(op) => {
            batched::rows(op, inputs, spec, &Vec::from_iter(0..spec.rows()))
        }
        _ => return Err(Error::Input(format!("{} cannot be evaluated", op.name()))),
    };
    Tensor::from_f32(&spec.shape, values.into_iter().map(|value| value as f32).collect())
}

fn unary(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Relu => x.max(0.0),
        Unary::Relu2 => x.max(0.0).powi(2),
        Unary::Silu => x / (1.0 + (-x).exp()),
        Unary::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        Unary::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh()),
        Unary::Erf => libm::erf(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Floor => x.floor(),
        Unary::Round => x.round_ties_even(),
        Unary::IsNan => x.is_nan().into(),
    }
}

fn binary(op: Binary, a: f64, b: f64) -> f64 {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Maximum => a.max(b),
        Binary::Minimum => a.min(b),
        Binary::Pow => a.powf(b),
        Binary::Less => (a < b).into(),
        Binary::Equal => (a == b).into(),
    }
}

/// Reads a tensor of the shape `result` from `x`, at an offset and with the given strides.
fn strided(x: &Tensor, result: &Spec, offset: usize, strides: &[usize]) -> Vec<f64> {
    let values = x.to_f32();
    let result_strides = result.strides();
    let source = |flat: usize| {
        let axes = result_strides.iter().zip(&result.shape).zip(strides);
        offset + axes.map(|((step, len), stride)| flat / step % len * stride).sum::<usize>()
    };
    let elements = (0..result.elements()).into_par_iter().with_min_len(1 << 16);
    elements.map(|flat| f64::from(values[source(flat)])).collect()
}

fn broadcast(x: &Tensor, result: &Spec) -> Vec<f64> {
    let mut strides = vec![0; result.shape.len() - x.shape().len()];
    let axes = x.shape().iter().zip(x.spec().strides());
    strides.extend(axes.map(|(&len, stride)| if len == 1 { 0 } else { stride }));
    strided(x, result, 0, &strides)
}

fn reduce(kind: Reduce, x: &Tensor, axis: usize) -> Vec<f64> {
    let [outer, len, inner] = x.spec().around(axis);
    let values = to_f64(x);
    let reduce_one = |i: usize| {
        let run = (0..len).map(|j| values[(i / inner * len + j) * inner + i % inner]);
        match kind {
            Reduce::Sum => run.sum(),
            Reduce::Mean => run.sum::<f64>() / len as f64,
            Reduce::Max => run.fold(f64::NEG_INFINITY, f64::max),
        }
    };
    (0..outer * inner).map(reduce_one).collect()
}

fn norm(kind: Norm, eps: f64, x: &Tensor, weight: &Tensor) -> Vec<f64> {
    let mut values = to_f64(x);
    let weight = to_f64(weight);
    let len = weight.len() as f64;
    for row in values.chunks_mut(weight.len()) {
        let mean = match kind {
            Norm::Rms => 0.0,
            Norm::Layer => row.iter().sum::<f64>() / len,
        };
        let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / len;
        for (x, weight) in row.iter_mut().zip(&weight) {
            *x = (*x - mean) / (variance + eps).sqrt() * weight;
        }
    }
    values
}

fn concat(a: &Tensor, b: &Tensor, axis: usize) -> Vec<f64> {
    let run = |x: &Tensor| x.shape()[axis..].iter().product();
    let first = to_f64(a);
    let second = to_f64(b);
    first.chunks(run(a)).zip(second.chunks(run(b))).flat_map(|(a, b)| [a, b].concat()).collect()
}

fn gather(table: &Tensor, ids: &[u32]) -> Vec<f64> {
    let [_, entries, len] = table.spec().around(0);
    let entry = |id: usize| match id < entries {
        true => table.decode(id * len..(id + 1) * len),
        false => vec![0.0; len],
    };
    ids.iter().flat_map(|&id| entry(id as usize)).map(f64::from).collect()
}

fn scatter(state: &Tensor, entries: &Tensor, slots: &Tensor) -> Result<Tensor> {
    let mut stored = state.bytes().to_vec();
    let [_, _, len] = state.spec().around(0);
    for (entry, slot) in entries.to_f32().chunks(len).zip(slots.to_u32()?) {
        let bytes: Vec<u8> = match state.dtype() {
            DType::F16 => entry.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
            DType::Int8 => crate::ir::quant::to_int8(entry),
            _ => entry.iter().flat_map(|x| x.to_le_bytes()).collect(),
        };
        if let Some(place) = stored.chunks_mut(bytes.len()).nth(slot as usize) {
            place.copy_from_slice(&bytes);
        }
    }
    Tensor::new(state.dtype(), state.shape(), stored)
}

fn matmul(x: &Tensor, w: &Tensor) -> Vec<f64> {
    let depth = w.spec().row_len();
    let rows = to_f64(x);
    let column = |n: usize| {
        let weights = w.decode(n * depth..(n + 1) * depth);
        rows.chunks(depth).map(|row| dot(row, &weights)).collect()
    };
    let columns: Vec<Vec<f64>> = (0..w.spec().rows()).into_par_iter().map(column).collect();
    (0..x.spec().rows()).flat_map(|row| columns.iter().map(move |column| column[row])).collect()
}

fn rotations(
    positions: &[u32],
    frequencies: &[f64],
    scale: f64,
    growth: Option<ScaleGrowth>,
) -> Vec<f64> {
    let mut table = Vec::new();
    for &position in positions {
        let grown = |x: ScaleGrowth| f64::from(x.rate) * f64::from(position / x.period).ln_1p();
        let scale = scale * (1.0 + growth.map_or(0.0, grown));
        let angles = frequencies.iter().map(|frequency| frequency * f64::from(position));
        table.extend(angles.clone().map(|angle| scale * angle.cos()));
        table.extend(angles.map(|angle| scale * angle.sin()));
    }
    table
}

fn rope(style: RopeStyle, x: &Tensor, rotations: &Tensor) -> Vec<f64> {
    let mut values = to_f64(x);
    let table = to_f64(rotations);
    let pairs = rotations.spec().row_len();
    for (row, angles) in values.chunks_mut(x.spec().strides()[0]).zip(table.chunks(2 * pairs)) {
        for head in row.chunks_mut(x.spec().row_len()) {
            for pair in 0..pairs {
                let (i, j) = match style {
                    RopeStyle::Halves => (pair, pair + pairs),
                    RopeStyle::Interleaved => (2 * pair, 2 * pair + 1),
                };
                let (cos, sin) = (angles[pair], angles[pairs + pair]);
                (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
            }
        }
    }
    values
}
