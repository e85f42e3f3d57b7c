//! The element types of the KV cache.

use bytemuck::pod_read_unaligned;
use strata_core::DType;

use crate::math::ROUNDER;
use crate::matmul::float::Element;
use crate::simd::{Simd, vectorized};

/// A way to store one head of a key or value.
pub(crate) trait KvFormat: 'static {
    /// Returns the number of elements in that many bytes.
    fn len(bytes: usize) -> usize;
    /// Returns roughly the byte at which an element is, for prefetching.
    fn offset(at: usize) -> usize;
    /// Loads a vector from element `at`, which is a multiple of its size. Past the end it has
    /// zeros.
    fn vector<S: Simd>(head: &[u8], at: usize) -> S;
    /// Loads two such vectors, from a multiple of their size together.
    fn pair<S: Simd>(head: &[u8], at: usize) -> [S; 2];
}

impl<E: Element> KvFormat for E {
    #[inline(always)]
    fn len(bytes: usize) -> usize {
        bytes / E::BYTES
    }

    #[inline(always)]
    fn offset(at: usize) -> usize {
        at * E::BYTES
    }

    #[inline(always)]
    fn vector<S: Simd>(head: &[u8], at: usize) -> S {
        E::load(&head[at * E::BYTES..])
    }

    #[inline(always)]
    fn pair<S: Simd>(head: &[u8], at: usize) -> [S; 2] {
        let start = at * E::BYTES;
        let bytes = S::LANES * E::BYTES;
        match head.get(start..start + 2 * bytes) {
            Some(both) => [E::load(both), E::load(&both[bytes..])],
            None => [E::load(&head[start..]), E::load(head.get(start + bytes..).unwrap_or(&[]))],
        }
    }
}

/// The format [`DType::Int8`]. Heads are whole blocks, and a vector never spans two scales.
pub(crate) struct Int8;

const LEN: usize = DType::Int8.block_len();
const BYTES: usize = DType::Int8.block_bytes();
/// The values that share a scale.
const RUN: usize = LEN / 2;

impl KvFormat for Int8 {
    #[inline(always)]
    fn len(bytes: usize) -> usize {
        bytes / BYTES * LEN
    }

    #[inline(always)]
    fn offset(at: usize) -> usize {
        at * BYTES / LEN
    }

    #[inline(always)]
    fn vector<S: Simd>(head: &[u8], at: usize) -> S {
        let block = &head[at / LEN * BYTES..][..BYTES];
        let at = at % LEN / S::LANES * S::LANES;
        let scale: u16 = pod_read_unaligned(&block[LEN + at / RUN * 2..][..2]);
        S::load_bytes(&block[at..]) * S::splat(f32::from_bits(u32::from(scale) << 16))
    }

    #[inline(always)]
    fn pair<S: Simd>(head: &[u8], at: usize) -> [S; 2] {
        let block = &head[at / LEN * BYTES..][..BYTES];
        let at = at & (LEN - 2 * S::LANES);
        [Self::vector(block, at), Self::vector(block, at + S::LANES)]
    }
}

impl Int8 {
    pub fn decode<S: Simd>(head: &[u8], out: &mut [f32]) {
        vectorized!(S, {
            for (block, out) in head.chunks_exact(BYTES).zip(out.chunks_exact_mut(LEN)) {
                for at in (0..LEN).step_by(S::LANES) {
                    Self::vector::<S>(block, at).store(&mut out[at..]);
                }
            }
        })
    }

    pub fn encode(values: &[f32], out: &mut [u8]) {
        for (values, block) in values.chunks_exact(LEN).zip(out.chunks_exact_mut(BYTES)) {
            let (quants, scales) = block.split_at_mut(LEN);
            let runs = values.chunks_exact(RUN).zip(quants.chunks_exact_mut(RUN));
            for ((values, quants), to) in runs.zip(scales.chunks_exact_mut(2)) {
                let scale = scale_for(values);
                to.copy_from_slice(&scale.to_le_bytes()[2..]);
                for (quant, value) in quants.iter_mut().zip(values) {
                    *quant = (value / scale + ROUNDER).to_bits() as u8;
                }
            }
        }
    }
}

/// Returns the scale for a run of values. Magnitudes are compared as bits, since a maximum of
/// floats would drop a NaN.
fn scale_for(values: &[f32]) -> f32 {
    let sizes = values.iter().map(|x| x.abs().to_bits());
    let largest = f32::from_bits(sizes.fold(1e-30_f32.to_bits(), u32::max));
    let least = (largest * (1.0 / 127.0)).to_bits();
    if largest.is_finite() { f32::from_bits(least.next_multiple_of(1 << 20)) } else { f32::NAN }
}
