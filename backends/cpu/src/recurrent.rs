//! The ops that carry state from row to row. A thread takes some columns of the state through all
//! rows, so they stay in its first cache, and a row's sums never depend on the other rows.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use strata_core::PADDING;
use strata_core::task::{Convolve, DeltaRuleWork, DeltaShape, Recurrence, ScanShape, ScanWork};

use super::expression::{ElementRun, RUN};
use super::math;
use super::memory::{Operands, SharedSlice};
use super::simd::{Simd, vectorized};
use super::thread_pool::ThreadPool;

/// The vectors across a panel of the delta rule's matrix.
const VECTORS: usize = 4;
/// The lines in a panel of a selective scan's matrix.
const SCAN_LINES: usize = 32;

/// One thread's part of the recurrent state: the same columns of some lines of every slot. A line
/// is a run along the state's last axis.
struct StatePanel<'a> {
    state: SharedSlice<'a, f32>,
    slots: usize,
    slot_len: usize,
    line_len: usize,
    first_line: usize,
    columns: Range<usize>,
}

impl<'a> StatePanel<'a> {
    fn new(
        x: &Operands<'a>,
        recurrence: Recurrence,
        first_line: usize,
        columns: Range<usize>,
    ) -> Self {
        let spec = x.spec(recurrence.state);
        let state = x.output(recurrence.state);
        let [_, slots, slot_len] = spec.around(0);
        let line_len = spec.row_len();
        Self { state, slots, slot_len, line_len, first_line, columns }
    }

    fn line(&mut self, slot: u32, line: usize) -> &mut [f32] {
        let start = slot as usize * self.slot_len + (self.first_line + line) * self.line_len;
        // SAFETY: the panel is this thread's alone, and is borrowed one line at a time.
        unsafe { self.state.part(start + self.columns.start..start + self.columns.end) }
    }

    /// Loads `lines`, each `width` long, from slot `from` or with zeros, if the row starts a run of
    /// a sequence.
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

    /// Stores `lines` in slot `to`, if there is such a slot.
    fn store(&mut self, to: u32, lines: &[f32], width: usize) {
        let len = self.columns.len();
        if (to as usize) < self.slots {
            for (index, line) in lines.chunks(width).enumerate() {
                self.line(to, index).copy_from_slice(&line[..len]);
            }
        }
    }
}

/// Runs a causal convolution along the rows, for each channel by itself.
pub(super) fn convolve<S: Simd>(x: &Operands, pool: &mut ThreadPool, work: &Convolve) {
    let shape = &x.spec(work.output).shape;
    let taps = x.spec(work.weight).row_len();
    let channels = shape[1];
    let history = (taps - 1) * work.dilation * RUN;
    let from = x.ids(work.recurrence.from);
    let to = x.ids(work.recurrence.to);
    let input = x.floats(work.input);
    let output = x.output::<f32>(work.output);
    pool.for_rows(channels.div_ceil(RUN), RUN * taps * shape[0], &|item, workspace| {
        let column = item * RUN;
        let len = RUN.min(channels - item * RUN);
        let mut panel = StatePanel::new(x, work.recurrence, 0, column..column + len);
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
            let unary = math::unary::<S>;
            let products = [&*sums, &[]];
            let run = ElementRun { operands: x, unary, shape, row, column, expert: 0, products };
            // SAFETY: each item has columns of its own.
            run.evaluate(&work.value, unsafe { output.part(place) });
        }
    });
}

/// Runs the gated delta rule of a DeltaNet layer.
pub(super) fn delta_rule<S: Simd>(x: &Operands, pool: &mut ThreadPool, work: &DeltaRuleWork) {
    let shape = DeltaShape::new(x.spec(work.recurrence.state), x.spec(work.qkv));
    let DeltaShape { heads, key_len, value_len, .. } = shape;
    let from = x.ids(work.recurrence.from);
    let to = x.ids(work.recurrence.to);
    let log_decay = x.floats(work.log_decay);
    let beta = x.floats(work.beta);
    let width = VECTORS * S::LANES;
    let output = x.output::<f32>(work.output);
    let panels = value_len.div_ceil(width);
    pool.for_rows(heads * panels, from.len() * key_len * width, &|item, workspace| {
        let head = item / panels;
        let column = item % panels * width;
        let len = width.min(value_len - column);
        let mut panel = StatePanel::new(x, work.recurrence, head * key_len, column..column + len);
        let [matrix, values] = workspace.floats([key_len * width, width]);
        let parts = shape.parts(head, work.settings.pairing);
        for (row, qkv) in x.floats(work.qkv).chunks(x.spec(work.qkv).row_len()).enumerate() {
            let [q, k, v] = parts.clone().map(|part| &qkv[part]);
            let own = row * heads + head;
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

/// Updates a panel of the matrix with one row, and replaces `values` with the row's result. The
/// query reads the old matrix in the same pass as the key, and what the row adds is made up for
/// afterwards.
fn step<S: Simd>(matrix: &mut [f32], [q, k]: [&[f32]; 2], values: &mut [f32], factors: [f32; 3]) {
    let [decay, beta, eps] = factors;
    let [q_scale, k_scale] = [q, k].map(|x| (math::dot::<S>(x, x) + eps).sqrt().recip());
    let q_scale = q_scale / (k.len() as f32).sqrt();
    let overlap = math::dot::<S>(q, k);
    vectorized!(S, {
        let mut recalled = [S::zero(); VECTORS];
        let mut answer = [S::zero(); VECTORS];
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

/// Runs the selective scan of a Mamba-2 layer.
pub(super) fn selective_scan<S: Simd>(x: &Operands, pool: &mut ThreadPool, work: &ScanWork) {
    let shape = ScanShape::new(x.spec(work.recurrence.state), x.spec(work.xbc));
    let ScanShape { heads, head_dim, state_size, .. } = shape;
    let from = x.ids(work.recurrence.from);
    let to = x.ids(work.recurrence.to);
    let gate = x.floats(work.gate);
    let (a, d) = x.floats(work.ad).split_at(heads);
    let output = x.output::<f32>(work.output);
    let width = state_size.next_multiple_of(S::LANES);
    let panels = head_dim.div_ceil(SCAN_LINES);
    pool.for_rows(heads * panels, from.len() * SCAN_LINES * width, &|item, workspace| {
        let head = item / panels;
        let first = head * head_dim + item % panels * SCAN_LINES;
        let lines = SCAN_LINES.min((head + 1) * head_dim - first);
        let mut panel = StatePanel::new(x, work.recurrence, first, 0..state_size);
        let [matrix, b, c] = workspace.floats([lines * width, width, width]);
        b.fill(0.0);
        c.fill(0.0);
        let [_, b_part, c_part] = shape.parts(head);
        for (row, xbc) in x.floats(work.xbc).chunks(x.spec(work.xbc).row_len()).enumerate() {
            let dt = x.floats(work.dt)[row * heads + head];
            let inputs = &xbc[first..][..lines];
            let start = row * heads * head_dim + first;
            // SAFETY: each item has lines of its own.
            let out = unsafe { output.part(start..start + lines) };
            b[..state_size].copy_from_slice(&xbc[b_part.clone()]);
            c[..state_size].copy_from_slice(&xbc[c_part.clone()]);
            panel.start(row, from[row], matrix, width);
            scan_step::<S>(matrix, [inputs, b, c], [(a[head] * dt).exp(), dt], out);
            panel.store(to[row], matrix, width);
            for ((out, input), gate) in out.iter_mut().zip(inputs).zip(&gate[start..]) {
                *out = (*out + d[head] * input) * gate;
            }
        }
    });
}

/// Updates a panel of the scan's matrix with one row, and writes each line's product with `c`.
fn scan_step<S: Simd>(
    matrix: &mut [f32],
    [x, b, c]: [&[f32]; 3],
    [decay, dt]: [f32; 2],
    sums: &mut [f32],
) {
    vectorized!(S, {
        for ((line, x), sum) in matrix.chunks_exact_mut(b.len()).zip(x).zip(sums) {
            let input = S::splat(dt * x);
            let mut total = S::zero();
            let factors = b.chunks_exact(S::LANES).zip(c.chunks_exact(S::LANES));
            for (part, (b, c)) in line.chunks_exact_mut(S::LANES).zip(factors) {
                let new = S::load(b).mul_add(input, S::load(part) * S::splat(decay));
                new.store(part);
                total = new.mul_add(S::load(c), total);
            }
            *sum = total.sum();
        }
    })
}
