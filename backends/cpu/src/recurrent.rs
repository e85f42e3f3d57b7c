//! The ops that carry state from row to row. A thread takes some columns of the state through all
//! rows, so they stay in its first cache, and a row's sums never depend on the other rows.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use strata_core::PADDING;
use strata_core::task::{Convolve, DeltaRuleWork, DeltaShape, Recurrence};

use super::expression::{RUN, Run};
use super::math;
use super::memory::{Operands, Shared};
use super::simd::{Simd, vectorized};
use super::thread_pool::Pool;

/// The vectors across a panel of the delta rule's matrix.
const VECTORS: usize = 4;

/// The same columns of some lines of every slot, which no other thread touches. A line is a run
/// along the state's last axis.
struct Panel<'a> {
    state: Shared<'a, f32>,
    slots: usize,
    slot_len: usize,
    line_len: usize,
    first_line: usize,
    columns: Range<usize>,
}

impl<'a> Panel<'a> {
    fn new(
        x: &Operands<'a>,
        recurrence: Recurrence,
        first_line: usize,
        columns: Range<usize>,
    ) -> Self {
        let (spec, state) = (x.spec(recurrence.state), x.output(recurrence.state));
        let ([_, slots, slot_len], line_len) = (spec.around(0), spec.row_len());
        Self { state, slots, slot_len, line_len, first_line, columns }
    }

    fn line(&mut self, slot: u32, line: usize) -> &mut [f32] {
        let start = slot as usize * self.slot_len + (self.first_line + line) * self.line_len;
        // SAFETY: the panel is this thread's alone, and lends one line at a time.
        unsafe { self.state.part(start + self.columns.start..start + self.columns.end) }
    }

    /// Fills `lines`, each `width` long, if the row starts a run.
    fn start(&mut self, row: usize, from: u32, lines: &mut [f32], width: usize) {
        if (from as usize) < self.slots {
            for (index, line) in lines.chunks_mut(width).enumerate() {
                let (own, rest) = line.split_at_mut(self.columns.len());
                own.copy_from_slice(self.line(from, index));
                rest.fill(0.0);
            }
        } else if from != PADDING || row == 0 {
            lines.fill(0.0);
        }
    }

    fn store(&mut self, to: u32, lines: &[f32], width: usize) {
        let len = self.columns.len();
        if (to as usize) < self.slots {
            for (index, line) in lines.chunks(width).enumerate() {
                self.line(to, index).copy_from_slice(&line[..len]);
            }
        }
    }
}

pub(super) fn convolve<S: Simd>(x: &Operands, pool: &mut Pool, work: &Convolve) {
    let (shape, taps) = (&x.spec(work.output).shape, x.spec(work.weight).row_len());
    let (channels, history) = (shape[1], (taps - 1) * work.dilation * RUN);
    let (from, to) = (x.ids(work.recurrence.from), x.ids(work.recurrence.to));
    let (input, output) = (x.floats(work.input), x.output::<f32>(work.output));
    pool.for_rows(channels.div_ceil(RUN), RUN * taps * shape[0], &|item, workspace| {
        let (column, len) = (item * RUN, RUN.min(channels - item * RUN));
        let mut panel = Panel::new(x, work.recurrence, 0, column..column + len);
        let [weights, window, sums] = workspace.floats([taps * RUN, history + RUN, len]);
        let given = x.floats(work.weight)[column * taps..].chunks(taps).take(len);
        for (channel, given) in given.enumerate() {
            (0..taps).for_each(|tap| weights[tap * RUN + channel] = given[tap]);
        }
        for row in 0..shape[0] {
            let place = row * channels + column..row * channels + column + len;
            panel.start(row, from[row], &mut window[..history], RUN);
            window[history..][..len].copy_from_slice(&input[place.clone()]);
            sums.fill(0.0);
            for (weights, line) in weights.chunks(RUN).zip(window.chunks(work.dilation * RUN)) {
                sums.iter_mut().zip(weights).zip(line).for_each(|((sum, w), x)| *sum += w * x);
            }
            window.copy_within(RUN.., 0);
            panel.store(to[row], &window[..history], RUN);
            let (unary, products) = (math::unary::<S>, [&*sums, &[]]);
            let run = Run { operands: x, unary, shape, row, column, expert: 0, products };
            // SAFETY: each item has columns of its own.
            run.evaluate(&work.value, unsafe { output.part(place) });
        }
    });
}

pub(super) fn delta_rule<S: Simd>(x: &Operands, pool: &mut Pool, work: &DeltaRuleWork) {
    let shape = DeltaShape::new(x.spec(work.recurrence.state), x.spec(work.qkv));
    let DeltaShape { heads, key_len, value_len, .. } = shape;
    let (from, to) = (x.ids(work.recurrence.from), x.ids(work.recurrence.to));
    let (log_decay, beta) = (x.floats(work.log_decay), x.floats(work.beta));
    let (width, output) = (VECTORS * S::LANES, x.output::<f32>(work.output));
    let panels = value_len.div_ceil(width);
    pool.for_rows(heads * panels, from.len() * key_len * width, &|item, workspace| {
        let (head, column) = (item / panels, item % panels * width);
        let len = width.min(value_len - column);
        let mut panel = Panel::new(x, work.recurrence, head * key_len, column..column + len);
        let [matrix, values] = workspace.floats([key_len * width, width]);
        let parts = shape.parts(head, work.settings.pairing);
        for (row, qkv) in x.floats(work.qkv).chunks(x.spec(work.qkv).row_len()).enumerate() {
            let ([q, k, v], own) = (parts.clone().map(|part| &qkv[part]), row * heads + head);
            panel.start(row, from[row], matrix, width);
            values[..len].copy_from_slice(&v[column..][..len]);
            values[len..].fill(0.0);
            step::<S>(matrix, [q, k], values, [log_decay[own].exp(), beta[own], work.settings.eps]);
            panel.store(to[row], matrix, width);
            let start = own * value_len + column;
            // SAFETY: each item has columns of its own.
            unsafe { output.part(start..start + len) }.copy_from_slice(&values[..len]);
        }
    });
}

/// Takes a panel past one row, and replaces `values` with the row's result. The query reads the
/// old matrix in the same pass as the key, and what the row adds is made up for afterwards.
fn step<S: Simd>(matrix: &mut [f32], [q, k]: [&[f32]; 2], values: &mut [f32], factors: [f32; 3]) {
    let [decay, beta, eps] = factors;
    let [q_scale, k_scale] = [q, k].map(|x| (math::dot::<S>(x, x) + eps).sqrt().recip());
    let (q_scale, overlap) = (q_scale / (k.len() as f32).sqrt(), math::dot::<S>(q, k));
    vectorized!(S, {
        let (mut recalled, mut answer) = ([S::zero(); VECTORS], [S::zero(); VECTORS]);
        for ((line, &q), &k) in matrix.chunks_exact(VECTORS * S::LANES).zip(q).zip(k) {
            for i in 0..VECTORS {
                let old = S::load(&line[i * S::LANES..]);
                recalled[i] = old.mul_add(S::splat(k), recalled[i]);
                answer[i] = old.mul_add(S::splat(q), answer[i]);
            }
        }
        let mut change = [S::zero(); VECTORS];
        for i in 0..VECTORS {
            let values = &mut values[i * S::LANES..];
            let missed = recalled[i].mul_add(S::splat(-decay * k_scale), S::load(values));
            change[i] = missed * S::splat(beta * k_scale);
            let result = change[i].mul_add(S::splat(overlap), answer[i] * S::splat(decay));
            (result * S::splat(q_scale)).store(values);
        }
        for (line, &k) in matrix.chunks_exact_mut(VECTORS * S::LANES).zip(k) {
            for i in 0..VECTORS {
                let line = &mut line[i * S::LANES..];
                change[i].mul_add(S::splat(k), S::load(line) * S::splat(decay)).store(line);
            }
        }
    })
}
