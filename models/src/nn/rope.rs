//! Rotary position embeddings, and the ways in which models stretch them to longer contexts.

use std::f64::consts::TAU;

use strata_core::{Builder, Op, RopeStyle, ScaleGrowth, Tensor, Value};

use crate::error::Result;

/// Rotary position embeddings (RoPE, arXiv:2104.09864): each pair of a head's elements is rotated
/// by an angle that is the token's position times the pair's frequency. It has no weights.
///
/// ```
/// use strata_models::nn::{Rope, Yarn};
///
/// let plain = Rope::new(10_000.0, 128);
/// let four_times_longer = plain.yarn(10_000.0, &Yarn::new(4.0, 32_768.0));
/// assert_eq!(four_times_longer.frequencies.len(), 64);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// The radians for each position, for each pair. Elements beyond these pairs are not rotated.
    pub frequencies: Vec<f64>,
    /// A factor on the rotated queries and keys.
    pub scale: f64,
    /// Which two elements make a pair.
    pub style: RopeStyle,
    /// The frequencies that replace the others in a long context.
    pub long: Option<LongRope>,
    /// A further factor on the rotated queries, which grows with the position.
    pub query_growth: Option<ScaleGrowth>,
}

/// The second set of frequencies of LongRoPE (arXiv:2402.13753).
///
/// Keys are rotated before they are cached, so a sequence cannot change sets as it grows. The set
/// is chosen by the longest sequence that the KV cache allows.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    /// The longest context for which the first set is used.
    pub original_context: usize,
    /// The radians for each position, for each pair.
    pub frequencies: Vec<f64>,
}

/// The settings of YaRN (arXiv:2309.00071), which slows the low frequencies, and sharpens
/// attention to make up for it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Yarn {
    /// How many times longer the context becomes.
    pub factor: f64,
    /// The context that the model was first trained with.
    pub original_context: f64,
    /// Pairs that make this many revolutions within the original context keep their frequency.
    pub beta_fast: f64,
    /// Pairs that make this few revolutions are slowed by the whole factor.
    pub beta_slow: f64,
    /// Whether the range of pairs between those two is rounded outwards to whole pairs.
    pub truncate: bool,
    /// The value for [`Rope::scale`], where it is not the paper's.
    pub attention_factor: Option<f64>,
}

impl Yarn {
    /// Returns the paper's settings for a context that is `factor` times longer.
    pub fn new(factor: f64, original_context: f64) -> Self {
        Self {
            factor,
            original_context,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncate: true,
            attention_factor: None,
        }
    }
}

impl Rope {
    /// Returns RoPE with the base `theta` for the first `rotary_dim` elements of each head, in
    /// [`RopeStyle::Halves`]. That is the whole head, except in models with partial rotary.
    pub fn new(theta: f64, rotary_dim: usize) -> Self {
        let frequency = |pair| theta.powf(-2.0 * pair as f64 / rotary_dim as f64);
        let frequencies = (0..rotary_dim / 2).map(frequency).collect();
        Self { frequencies, scale: 1.0, style: RopeStyle::Halves, long: None, query_growth: None }
    }

    /// Returns the RoPE of a layer that has none, and so rotates no pair.
    pub fn none() -> Self {
        Self::new(1.0, 0)
    }

    /// Returns whether no pair is rotated.
    pub fn is_none(&self) -> bool {
        self.frequencies.is_empty()
    }

    /// Applies LongRoPE, which has a divisor for each frequency in a context of up to
    /// `original_context` tokens, and another in a longer one.
    pub fn long_rope(self, original_context: usize, [short, long]: [Vec<f64>; 2]) -> Self {
        let frequencies = self.clone().divided_by(long).frequencies;
        Self { long: Some(LongRope { original_context, frequencies }), ..self.divided_by(short) }
    }

    /// Returns RoPE with the one set of frequencies that serves a context of this length.
    pub fn for_context(&self, context: usize) -> Self {
        let mut rope = self.clone();
        if let Some(long) = rope.long.take().filter(|long| context > long.original_context) {
            rope.frequencies = long.frequencies;
        }
        rope
    }

    /// Applies linear scaling (arXiv:2306.15595), which divides every frequency by `factor`.
    pub fn linear(self, factor: f64) -> Self {
        self.divided_by(std::iter::repeat(factor))
    }

    /// Divides each frequency by a number of its own.
    pub fn divided_by(mut self, divisors: impl IntoIterator<Item = f64>) -> Self {
        self.frequencies.iter_mut().zip(divisors).for_each(|(frequency, by)| *frequency /= by);
        self
    }

    /// Applies Llama 3's scaling. Pairs that make under `low` revolutions in the original context
    /// are slowed by `factor`, and those that make over `high` keep their frequency.
    pub fn llama3(self, factor: f64, original_context: f64, [low, high]: [f64; 2]) -> Self {
        self.interpolated(factor, |_, frequency| {
            (high - frequency * original_context / TAU) / (high - low)
        })
    }

    /// Applies YaRN to frequencies that were made with the base `theta`.
    pub fn yarn(self, theta: f64, yarn: &Yarn) -> Self {
        let pairs = self.frequencies.len() as f64;
        let pair_with =
            |revolutions: f64| pairs * (yarn.original_context / (revolutions * TAU)).log(theta);
        let (mut first, mut last) = (pair_with(yarn.beta_fast), pair_with(yarn.beta_slow));
        if yarn.truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let ramp = |pair, _| (pair - first) / (last - first).max(0.001);
        let scale = yarn.attention_factor.unwrap_or(1.0 + 0.1 * yarn.factor.max(1.0).ln());
        Self { scale, ..self.interpolated(yarn.factor, ramp) }
    }

    /// Adds the cosines and sines for `positions [tokens]` to `g`.
    pub fn rotations(&self, g: &Builder, positions: Value) -> Result<Value> {
        Ok(g.rotations(positions, &self.frequencies, self.scale as f32)?)
    }

    /// Adds the same for queries, with the [`Self::query_growth`].
    pub fn query_rotations(&self, g: &Builder, positions: Value) -> Result<Value> {
        let frequencies = self.frequencies.as_slice().into();
        let op = Op::Rotations { frequencies, scale: self.scale as f32, growth: self.query_growth };
        Ok(g.apply(op, &[positions])?)
    }

    /// Adds the cosines and sines for tokens that have a position on each of three axes, such as a
    /// video's frames, rows and columns (arXiv:2409.12191). `axis_of` gives the axis of each pair.
    pub fn rotations_on_axes(
        &self,
        g: &Builder,
        [first, others @ ..]: &[Value; 3],
        axis_of: impl Fn(usize) -> usize,
    ) -> Result<Value> {
        let pairs = self.frequencies.len();
        let on_axis = |axis, positions| -> Result<Value> {
            let mask = (0..pairs).map(|pair| f32::from(axis_of(pair) == axis)).collect();
            let mask = g.constant(&format!("axis_{axis}"), Tensor::from_f32(&[pairs], mask)?);
            Ok(g.mul(self.rotations(g, positions)?, mask)?)
        };
        (1..).zip(others).try_fold(on_axis(0, *first)?, |sum, (axis, &positions)| {
            Ok(g.add(sum, on_axis(axis, positions)?)?)
        })
    }

    /// Applies RoPE to `x [tokens, heads, head_dim]`, with the result of [`Self::rotations`].
    pub fn apply(&self, g: &Builder, x: Value, rotations: Value) -> Result<Value> {
        Ok(g.rope(x, rotations, self.style)?)
    }

    /// Moves each frequency part of the way to `factor` times slower. `share` gives that part from
    /// the pair's index and frequency.
    fn interpolated(mut self, factor: f64, share: impl Fn(f64, f64) -> f64) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair as f64, *frequency).clamp(0.0, 1.0);
            *frequency *= 1.0 - share + share / factor;
        }
        self
    }
}
