//! The frequencies of rotary position embeddings, and the ways in which models stretch them.

use std::f64::consts::TAU;

use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

const DEFAULT_BASE: f64 = 10_000.0;
const TURNED: &str = "partial_rotary_factor";
const YARN_SCALE: &str = "scaling.yarn_attn_factor";

#[derive(Clone, Debug)]
pub(super) struct Rope {
    /// Radians for each position, for each pair of a head's elements.
    pub frequencies: Vec<f64>,
    /// Multiplies queries and keys.
    pub scale: f64,
}

/// YaRN (arXiv:2309.00071): slows the low frequencies, and sharpens attention to make up for it.
struct Yarn {
    factor: f64,
    original_context: f64,
    /// Pairs that turn this often within the original context keep their frequency.
    fast_turns: f64,
    /// Pairs that turn this seldom are slowed by the whole factor.
    slow_turns: f64,
    truncate: bool,
    scale: Option<f64>,
}

impl Rope {
    /// Reads `rope_parameters`, or `rope_theta` and `rope_scaling` as older files have them.
    pub fn from_config(config: &Metadata, head_dim: usize) -> Result<Self> {
        let keys = parameters(config)?;
        config.expect(TURNED, 1.0)?;
        keys.expect(TURNED, 1.0)?;
        Self::read(config, &keys, head_dim)
    }

    /// For a family that turns only the start of each head: the share `usual`, unless the file
    /// says. Its sections are for the axes of images, and text has the same position on all.
    pub fn partial_from_config(config: &Metadata, head_dim: usize, usual: f64) -> Result<Self> {
        let keys = parameters(config)?.without(&["mrope_section", "mrope_interleaved"]);
        let share = keys.positive(TURNED)?.or(config.positive(TURNED)?).unwrap_or(usual);
        Self::read(config, &keys, turned(config, (head_dim as f64 * share) as usize, head_dim)?)
    }

    /// As [`Self::partial_from_config`], from the keys of [`Self::from_gguf`].
    pub fn partial_from_gguf(keys: &Metadata, weights: &Weights, head_dim: usize) -> Result<Self> {
        let len = turned(keys, keys.require("dimension_count")?, head_dim)?;
        Self::from_gguf(keys, weights, len)
    }

    fn read(config: &Metadata, keys: &Metadata, head_dim: usize) -> Result<Self> {
        config.expect("rope_interleaved", false)?;
        let base = keys.positive("rope_theta")?.or(config.positive("rope_theta")?);
        let base = base.unwrap_or(DEFAULT_BASE);
        let need = |key| keys.positive(key)?.ok_or_else(|| keys.missing(key));

        let plain = Self::plain(base, head_dim);
        let type_key = if keys.values.contains_key("rope_type") { "rope_type" } else { "type" };
        let original = "original_max_position_embeddings";
        let (rope, read): (_, &[&str]) = match keys.get(type_key)?.unwrap_or("default") {
            "default" => (plain, &[]),
            "linear" => (plain.slowed_by(std::iter::repeat(need("factor")?)), &["factor"]),
            "llama3" => {
                let turns = [need("low_freq_factor")?, need("high_freq_factor")?];
                let rope = plain.llama3(need("factor")?, need(original)?, turns);
                (rope, &["factor", "low_freq_factor", "high_freq_factor"])
            }
            "yarn" => {
                let yarn = Yarn {
                    factor: need("factor")?,
                    original_context: need(original)?,
                    fast_turns: keys.positive("beta_fast")?.unwrap_or(32.0),
                    slow_turns: keys.positive("beta_slow")?.unwrap_or(1.0),
                    truncate: keys.get("truncate")?.unwrap_or(true),
                    scale: keys.positive("attention_factor")?,
                };
                let read = &["factor", "beta_fast", "beta_slow", "truncate", "attention_factor"];
                (plain.yarn(base, &yarn), read)
            }
            _ => return Err(keys.unsupported(type_key, &["default", "linear", "llama3", "yarn"])),
        };
        let common = ["rope_type", "type", "rope_theta", TURNED, original];
        keys.refuse_others(&[&common, read].concat())?;
        rope.checked(config)
    }

    /// `keys` are those under `ARCHITECTURE.rope.`.
    pub fn from_gguf(keys: &Metadata, weights: &Weights, head_dim: usize) -> Result<Self> {
        keys.refuse_others(&[
            "dimension_count",
            "freq_base",
            "scale_linear",
            "scaling.type",
            "scaling.factor",
            "scaling.finetuned",
            "scaling.original_context_length",
            YARN_SCALE,
            "scaling.yarn_beta_fast",
            "scaling.yarn_beta_slow",
            "scaling.yarn_truncate",
        ])?;
        keys.expect("dimension_count", head_dim)?;
        let base = keys.positive("freq_base")?.unwrap_or(DEFAULT_BASE);
        let need = |key| keys.positive(key)?.ok_or_else(|| keys.missing(key));

        let mut plain = Self::plain(base, head_dim);
        // The converter turns Llama 3's scaling into a divisor for each frequency.
        if weights.contains("rope_freqs.weight") {
            let divisors = weights.get("rope_freqs.weight", &[head_dim / 2])?.to_f32();
            plain = plain.slowed_by(divisors.into_iter().map(f64::from));
        }
        let rope = match keys.get("scaling.type")? {
            Some("none") => plain,
            None | Some("linear") => {
                let factor = keys.positive("scaling.factor")?.or(keys.positive("scale_linear")?);
                plain.slowed_by(std::iter::repeat(factor.unwrap_or(1.0)))
            }
            Some("yarn") => {
                let yarn = Yarn {
                    factor: need("scaling.factor")?,
                    original_context: need("scaling.original_context_length")?,
                    fast_turns: keys.positive("scaling.yarn_beta_fast")?.unwrap_or(32.0),
                    slow_turns: keys.positive("scaling.yarn_beta_slow")?.unwrap_or(1.0),
                    truncate: keys.get("scaling.yarn_truncate")?.unwrap_or(true),
                    scale: None,
                };
                plain.yarn(base, &yarn)
            }
            _ => return Err(keys.unsupported("scaling.type", &["none", "linear", "yarn"])),
        };
        // The converter writes this key for a scale and for a factor on the scale alike, so only
        // the usual scale has one meaning.
        if keys.positive(YARN_SCALE)?.is_some_and(|scale| (scale - rope.scale).abs() > 1e-6) {
            return Err(keys.unsupported(YARN_SCALE, &[&rope.scale.to_string()]));
        }
        rope.checked(keys)
    }

    fn plain(base: f64, head_dim: usize) -> Self {
        let frequency = |pair| base.powf(-2.0 * pair as f64 / head_dim as f64);
        Self { frequencies: (0..head_dim / 2).map(frequency).collect(), scale: 1.0 }
    }

    fn slowed_by(mut self, divisors: impl Iterator<Item = f64>) -> Self {
        self.frequencies.iter_mut().zip(divisors).for_each(|(frequency, by)| *frequency /= by);
        self
    }

    /// Moves each frequency part of the way to `factor` times slower. `share` gives that part from
    /// the pair's index and frequency.
    fn blended(mut self, factor: f64, share: impl Fn(f64, f64) -> f64) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair as f64, *frequency).clamp(0.0, 1.0);
            *frequency *= 1.0 - share + share / factor;
        }
        self
    }

    /// Pairs that turn under `low` times in the original context are slowed, and over `high` kept.
    fn llama3(self, factor: f64, original_context: f64, [low, high]: [f64; 2]) -> Self {
        self.blended(factor, |_, frequency| {
            (high - frequency * original_context / TAU) / (high - low)
        })
    }

    fn yarn(self, base: f64, yarn: &Yarn) -> Self {
        let pairs = self.frequencies.len() as f64;
        let pair_turning = |turns: f64| pairs * (yarn.original_context / (turns * TAU)).log(base);
        let (mut first, mut last) = (pair_turning(yarn.fast_turns), pair_turning(yarn.slow_turns));
        if yarn.truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let rope = self.blended(yarn.factor, |pair, _| (pair - first) / (last - first).max(0.001));
        Self { scale: yarn.scale.unwrap_or(1.0 + 0.1 * yarn.factor.max(1.0).ln()), ..rope }
    }

    fn checked(self, source: &Metadata) -> Result<Self> {
        if self.frequencies.iter().all(|frequency| frequency.is_finite() && *frequency >= 0.0) {
            return Ok(self);
        }
        Err(source.invalid("the RoPE settings give a frequency that is negative or not finite"))
    }
}

fn parameters(config: &Metadata) -> Result<Metadata> {
    Ok(config.nested("rope_scaling")?.or(config.nested("rope_parameters")?).unwrap_or_default())
}

fn turned(source: &Metadata, len: usize, head_dim: usize) -> Result<usize> {
    if (2..=head_dim).contains(&len) && len.is_multiple_of(2) {
        return Ok(len);
    }
    Err(source.invalid(format!("RoPE cannot turn {len} of a head's {head_dim} elements")))
}
