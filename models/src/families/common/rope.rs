//! Reads the settings of RoPE, and of its scaling to longer contexts.

use strata_core::RopeStyle;

use super::config::ModelConfig;
use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;
use crate::nn::{Rope, Yarn};

const SCALINGS: &[&str] = &["default", "linear", "llama3", "yarn"];
const DEFAULT_THETA: f64 = 10_000.0;
const PARTIAL_FACTOR: &str = "partial_rotary_factor";
const YARN_SCALE: &str = "scaling.yarn_attn_factor";

impl ModelConfig<'_> {
    /// Returns RoPE over the whole of each head, and refuses a file that asks for less.
    pub fn rope(&self) -> Result<Rope> {
        let head_dim = self.head_dim()?;
        if let Some(weights) = self.gguf_weights {
            return from_gguf(&self.gguf_rope_keys(), weights, head_dim);
        }
        let keys = json_rope_keys(&self.keys)?;
        self.keys.expect(PARTIAL_FACTOR, 1.0)?;
        keys.expect(PARTIAL_FACTOR, 1.0)?;
        from_json(&self.keys, &keys, head_dim)
    }

    /// Returns [`Self::rope`] for a family whose rows of Q and K are permuted by llama.cpp's
    /// converter, as Llama's are. The elements of a pair are then neighbours.
    pub fn permuted_rope(&self) -> Result<Rope> {
        let mut rope = self.rope()?;
        if self.is_gguf() {
            rope.style = RopeStyle::Interleaved;
        }
        Ok(rope)
    }

    /// Returns RoPE over the start of each head. `default_factor` is the fraction of a head that
    /// is rotated where a config.json has no `partial_rotary_factor`.
    pub fn partial_rope(&self, default_factor: f64) -> Result<Rope> {
        let head_dim = self.head_dim()?;
        let checked = |rotary_dim: usize| {
            if (2..=head_dim).contains(&rotary_dim) && rotary_dim.is_multiple_of(2) {
                return Ok(rotary_dim);
            }
            Err(self
                .invalid(format!("RoPE cannot turn {rotary_dim} of a head's {head_dim} elements")))
        };
        if let Some(weights) = self.gguf_weights {
            let keys = self.gguf_rope_keys();
            return from_gguf(&keys, weights, checked(keys.require("dimension_count")?)?);
        }
        // The sections are for the axes of images, and text has the same position on all.
        let keys = json_rope_keys(&self.keys)?.without(&["mrope_section", "mrope_interleaved"]);
        let factor = keys.positive(PARTIAL_FACTOR)?.or(self.keys.positive(PARTIAL_FACTOR)?);
        let rotary_dim = (head_dim as f64 * factor.unwrap_or(default_factor)) as usize;
        from_json(&self.keys, &keys, checked(rotary_dim)?)
    }

    /// Returns the keys under `rope.`, among which [`from_gguf`] refuses the unknown ones.
    fn gguf_rope_keys(&self) -> Metadata {
        self.ignore_gguf_keys(&["rope."]);
        self.keys.under("rope.")
    }
}

/// Returns the object `rope_parameters`, which older files call `rope_scaling`.
fn json_rope_keys(config: &Metadata) -> Result<Metadata> {
    Ok(config.nested("rope_scaling")?.or(config.nested("rope_parameters")?).unwrap_or_default())
}

/// Reads RoPE from a config.json. `keys` are the result of [`json_rope_keys`].
fn from_json(config: &Metadata, keys: &Metadata, rotary_dim: usize) -> Result<Rope> {
    config.expect("rope_interleaved", false)?;
    // Its type has been written as `longrope`, `su` and `yarn`.
    if keys.values.contains_key("long_factor") {
        return Err(long_rope(keys));
    }
    let theta = keys.positive("rope_theta")?.or(config.positive("rope_theta")?);
    let theta = theta.unwrap_or(DEFAULT_THETA);
    let require = |key| keys.positive(key)?.ok_or_else(|| keys.missing(key));

    let plain = Rope::new(theta, rotary_dim);
    let type_key = if keys.values.contains_key("rope_type") { "rope_type" } else { "type" };
    let original = "original_max_position_embeddings";
    let (rope, read): (_, &[&str]) = match keys.get(type_key)?.unwrap_or("default") {
        "default" => (plain, &[]),
        "linear" => (plain.linear(require("factor")?), &["factor"]),
        "llama3" => {
            let range = [require("low_freq_factor")?, require("high_freq_factor")?];
            let rope = plain.llama3(require("factor")?, require(original)?, range);
            (rope, &["factor", "low_freq_factor", "high_freq_factor"])
        }
        "yarn" => {
            let names = ["factor", original, "beta_fast", "beta_slow", "truncate"];
            let mut yarn = read_yarn(keys, names)?;
            yarn.attention_factor = keys.positive("attention_factor")?;
            let read = &["factor", "beta_fast", "beta_slow", "truncate", "attention_factor"];
            (plain.yarn(theta, &yarn), read)
        }
        _ => return Err(keys.unsupported(type_key, SCALINGS)),
    };
    let common = ["rope_type", "type", "rope_theta", PARTIAL_FACTOR, original];
    keys.refuse_others(&[&common, read].concat())?;
    check_frequencies(rope, config)
}

/// Reads RoPE from a GGUF. `keys` are those under `ARCHITECTURE.rope.`.
fn from_gguf(keys: &Metadata, weights: &Weights, rotary_dim: usize) -> Result<Rope> {
    if weights.contains("rope_factors_long.weight") {
        return Err(long_rope(keys));
    }
    let yarn_names = [
        "scaling.factor",
        "scaling.original_context_length",
        "scaling.yarn_beta_fast",
        "scaling.yarn_beta_slow",
        "scaling.yarn_truncate",
    ];
    let others =
        ["dimension_count", "freq_base", "scale_linear", "scaling.type", "scaling.finetuned"];
    keys.refuse_others(&[&yarn_names[..], &others, &[YARN_SCALE]].concat())?;
    keys.expect("dimension_count", rotary_dim)?;
    let theta = keys.positive("freq_base")?.unwrap_or(DEFAULT_THETA);

    let mut plain = Rope::new(theta, rotary_dim);
    // The converter stores Llama 3's scaling as a divisor for each frequency.
    if weights.contains("rope_freqs.weight") {
        let divisors = weights.get("rope_freqs.weight", &[rotary_dim / 2])?.to_f32();
        plain = plain.divided_by(divisors.into_iter().map(f64::from));
    }
    let rope = match keys.get("scaling.type")? {
        Some("none") => plain,
        None | Some("linear") => {
            let factor = keys.positive("scaling.factor")?.or(keys.positive("scale_linear")?);
            plain.linear(factor.unwrap_or(1.0))
        }
        Some("yarn") => plain.yarn(theta, &read_yarn(keys, yarn_names)?),
        _ => return Err(keys.unsupported("scaling.type", &["none", "linear", "yarn"])),
    };
    // The converter writes this key for a scale and for a factor on the scale alike, so only
    // the usual scale has one meaning.
    if keys.positive(YARN_SCALE)?.is_some_and(|scale| (scale - rope.scale).abs() > 1e-6) {
        return Err(keys.unsupported(YARN_SCALE, &[&rope.scale.to_string()]));
    }
    check_frequencies(rope, keys)
}

/// Reads YaRN's settings under the names that the format gives them.
fn read_yarn(
    keys: &Metadata,
    [factor, original_context, beta_fast, beta_slow, truncate]: [&str; 5],
) -> Result<Yarn> {
    let require = |key| keys.positive(key)?.ok_or_else(|| keys.missing(key));
    let mut yarn = Yarn::new(require(factor)?, require(original_context)?);
    yarn.beta_fast = keys.positive(beta_fast)?.unwrap_or(yarn.beta_fast);
    yarn.beta_slow = keys.positive(beta_slow)?.unwrap_or(yarn.beta_slow);
    yarn.truncate = keys.get(truncate)?.unwrap_or(yarn.truncate);
    Ok(yarn)
}

fn long_rope(keys: &Metadata) -> Error {
    Error::unsupported(&keys.place, "the RoPE scaling LongRoPE", SCALINGS)
}

fn check_frequencies(rope: Rope, source: &Metadata) -> Result<Rope> {
    if rope.frequencies.iter().all(|frequency| frequency.is_finite() && *frequency >= 0.0) {
        return Ok(rope);
    }
    Err(source.invalid("the RoPE settings give a frequency that is negative or not finite"))
}
