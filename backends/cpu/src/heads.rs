//! The norm, RoPE and KV cache write that queries, keys and values go through before attention.

use half::f16;
use half::slice::HalfFloatSliceExt;
use strata_core::task::{HeadTransform, Heads};
use strata_core::{DType, RopeStyle};

use super::attention::kv_format::Int8;
use super::math;
use super::memory::{Operands, Workspace};
use super::simd::Simd;
use super::thread_pool::ThreadPool;

pub(super) fn heads<S: Simd>(x: &Operands, pool: &mut ThreadPool, heads: &Heads) {
    let shapes = || heads.transforms.iter().map(|lane| x.spec(lane.input).around(0));
    let (rows, cost) = shapes().fold((0, 0), |(_, cost), [_, rows, len]| (rows, cost + len));
    pool.for_rows(rows, cost, &|row, workspace| {
        heads.transforms.iter().for_each(|lane| run_lane::<S>(x, lane, row, workspace));
    });
}

/// Takes one row of the queries, keys or values through its norm and RoPE, and stores it.
fn run_lane<S: Simd>(x: &Operands, lane: &HeadTransform, row: usize, workspace: &mut Workspace) {
    let input = x.spec(lane.input);
    let output = x.spec(lane.output);
    let slot = lane.slots.map_or(row, |slots| x.ids(slots)[row] as usize);
    if slot >= output.shape[0] {
        return;
    }
    let [_, _, len] = output.around(0);
    let head_dim = output.row_len();
    let [values] = workspace.floats([len]);
    let mut start = 0;
    for part in [lane.input].into_iter().chain(lane.tail) {
        let part_dim = x.spec(part).row_len();
        let given = x.floats(part)[row * len / head_dim * part_dim..].chunks(part_dim);
        for (head, given) in values.chunks_mut(head_dim).zip(given) {
            head[start..][..part_dim].copy_from_slice(given);
        }
        start += part_dim;
    }
    if let Some(norm) = lane.norm {
        let weight = x.floats(norm.weight);
        values
            .chunks_mut(head_dim)
            .for_each(|head| math::rms_norm::<S>(&mut head[..weight.len()], weight, norm.eps));
    }
    if let Some(rope) = lane.rope {
        let pairs = x.spec(rope.rotations).row_len();
        let angles = x.floats(rope.rotations)[row * 2 * pairs..][..2 * pairs].split_at(pairs);
        let first = lane.tail.map_or(0, |_| input.row_len());
        values
            .chunks_mut(head_dim)
            .for_each(|head| apply_rope(&mut head[first..], angles, rope.style));
    }
    let place = slot * len..(slot + 1) * len;
    // SAFETY: rows have distinct slots, as scatter demands.
    match output.dtype {
        DType::F16 => {
            unsafe { x.output::<f16>(lane.output).part(place) }.convert_from_f32_slice(values)
        }
        DType::Int8 => {
            let [start, end] = [place.start, place.end].map(|at| DType::Int8.bytes(at));
            Int8::encode(values, unsafe { x.output(lane.output).part(start..end) })
        }
        _ => unsafe { x.output(lane.output).part(place) }.copy_from_slice(values),
    }
}

/// Applies RoPE to one head.
fn apply_rope(head: &mut [f32], (cosines, sines): (&[f32], &[f32]), style: RopeStyle) {
    let angles = cosines.iter().zip(sines);
    let rotate_pair = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    };
    match style {
        RopeStyle::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            first.iter_mut().zip(second).zip(angles).for_each(|((a, b), by)| rotate_pair(a, b, by));
        }
        RopeStyle::Interleaved => {
            head.as_chunks_mut()
                .0
                .iter_mut()
                .zip(angles)
                .for_each(|([a, b], by)| rotate_pair(a, b, by));
        }
    }
}
