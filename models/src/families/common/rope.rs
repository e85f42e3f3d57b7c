//! Reads the settings of RoPE, and of its scaling to longer contexts.

use strata_core::RopeStyle;

use super::config::{ConfigKey, ModelConfig};
use super::limits::MAX_CONTEXT;
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;
use crate::nn::{Rope, Yarn};

const SCALINGS: &[&str] = &["default", "linear", "llama3", "longrope", "yarn"];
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
        // The sections are for the axes of images, and are read with the vision tower.
        let keys = json_rope_keys(&self.keys)?.without(&["mrope_section", "mrope_interleaved"]);
        let factor = keys.positive(PARTIAL_FACTOR)?.or(self.keys.positive(PARTIAL_FACTOR)?);
        let rotary_dim = (head_dim as f64 * factor.unwrap_or(default_factor)) as usize;
        from_json(&self.keys, &keys, checked(rotary_dim)?)
    }

    /// Returns RoPE over whole heads for the layers of full attention, and for those with a window.
    /// Unless a config.json has settings for each type, only the first is scaled.
    pub fn full_and_window_ropes(&self) -> Result<[Rope; 2]> {
        let head_dim = self.head_dim()?;
        if let Some(weights) = self.gguf_weights {
            let keys = self.gguf_rope_keys();
            let theta = keys.positive("freq_base_swa")?.or(keys.positive("freq_base")?);
            let full = from_gguf(&keys.without(&["freq_base_swa"]), weights, head_dim)?;
            return Ok([full, Rope::new(theta.unwrap_or(DEFAULT_THETA), head_dim)]);
        }
        let keys = json_rope_keys(&self.keys)?;
        let Some(full) = keys.nested("full_attention")? else {
            let theta = keys.positive("rope_theta")?.or(self.keys.positive("rope_theta")?);
            return Ok([self.rope()?, Rope::new(theta.unwrap_or(DEFAULT_THETA), head_dim)]);
        };
        let window = keys.nested("sliding_attention")?.unwrap_or_default();
        Ok([from_json(&self.keys, &full, head_dim)?, from_json(&self.keys, &window, head_dim)?])
    }

    /// Returns a number among RoPE's settings. `key` is its name there, or its full GGUF name.
    pub fn rope_setting(&self, key: ConfigKey) -> Result<Option<f64>> {
        if self.is_gguf() { self.get(key) } else { json_rope_keys(&self.keys)?.get(self.name(key)) }
    }

    /// Returns a [`Self::rope_setting`] that the family applies itself, and removes it.
    pub fn take_rope_setting(&mut self, key: ConfigKey) -> Result<Option<f64>> {
        let value = self.rope_setting(key)?;
        let name = self.name(key);
        if self.is_gguf() {
            self.keys.values.remove(name);
        }
        for object in ["rope_scaling", "rope_parameters"] {
            if let Some(keys) = self.keys.values.get_mut(object).and_then(|x| x.as_object_mut()) {
                keys.remove(name);
            }
        }
        Ok(value)
    }

    /// Returns the keys under `rope.`, among which [`from_gguf`] refuses the unknown ones.
    fn gguf_rope_keys(&self) -> Metadata {
        self.ignore_gguf_keys(&["rope."]);
        self.keys.under("rope.")
    }
}

/// Returns the object `rope_parameters`, which older files call `rope_scaling`.
pub(super) fn json_rope_keys(config: &Metadata) -> Result<Metadata> {
    Ok(config.nested("rope_scaling")?.or(config.nested("rope_parameters")?).unwrap_or_default())
}

/// Reads RoPE from a config.json. `keys` are the result of [`json_rope_keys`].
fn from_json(config: &Metadata, keys: &Metadata, rotary_dim: usize) -> Result<Rope> {
    config.expect("rope_interleaved", false)?;
    let theta = keys.positive("rope_theta")?.or(config.positive("rope_theta")?);
    let theta = theta.unwrap_or(DEFAULT_THETA);
    let require = |key| keys.positive(key)?.ok_or_else(|| keys.missing(key));

    let plain = Rope::new(theta, rotary_dim);
    let type_key = if keys.values.contains_key("rope_type") { "rope_type" } else { "type" };
    let original = "original_max_position_embeddings";
    let (rope, read): (_, &[&str]) = match keys.get(type_key)?.unwrap_or("default") {
        "default" => (plain, &[]),
        // Its type has also been written as `su` and `yarn`.
        name if name == "longrope" || keys.values.contains_key("long_factor") => {
            let read = &["short_factor", "long_factor", "factor", "attention_factor"];
            (json_long_rope(plain, config, keys)?, read)
        }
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
        return gguf_long_rope(keys, weights, rotary_dim);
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

fn json_long_rope(plain: Rope, config: &Metadata, keys: &Metadata) -> Result<Rope> {
    let name = "original_max_position_embeddings";
    let original = config.size(name, MAX_CONTEXT)?;
    let original = original.map_or_else(|| keys.require_size(name, MAX_CONTEXT), Ok)?;
    let divisors = |name| match keys.require::<Vec<f64>>(name)? {
        list if list.len() == plain.frequencies.len() => Ok(list),
        list => Err(keys.invalid(format!(
            "LongRoPE's `{name}` has {} numbers for {} pairs",
            list.len(),
            plain.frequencies.len()
        ))),
    };
    let divisors = [divisors("short_factor")?, divisors("long_factor")?];
    let context: f64 = config.require("max_position_embeddings")?;
    let factor = keys.positive("factor")?.unwrap_or(context / original as f64);
    let usual_scale = (1.0 + factor.max(1.0).log(original.max(2) as f64)).sqrt();
    let scale = keys.positive("attention_factor")?.unwrap_or(usual_scale);
    Ok(Rope { scale, ..plain.long_rope(original, divisors) })
}

fn gguf_long_rope(keys: &Metadata, weights: &Weights, rotary_dim: usize) -> Result<Rope> {
    let [original, scale] = ["scaling.original_context_length", "scaling.attn_factor"];
    keys.refuse_others(&["dimension_count", "freq_base", "scaling.type", original, scale])?;
    keys.expect("dimension_count", rotary_dim)?;
    keys.expect("scaling.type", "longrope")?;
    let divisors = |name| -> Result<Vec<f64>> {
        Ok(weights.get(name, &[rotary_dim / 2])?.to_f32().into_iter().map(f64::from).collect())
    };
    let divisors = [divisors("rope_factors_short.weight")?, divisors("rope_factors_long.weight")?];
    let plain = Rope::new(keys.positive("freq_base")?.unwrap_or(DEFAULT_THETA), rotary_dim);
    let rope = plain.long_rope(keys.require_size(original, MAX_CONTEXT)?, divisors);
    check_frequencies(Rope { scale: keys.positive(scale)?.unwrap_or(1.0), ..rope }, keys)
}

fn check_frequencies(rope: Rope, source: &Metadata) -> Result<Rope> {
    let long = rope.long.iter().flat_map(|long| &long.frequencies);
    if rope
        .frequencies
        .iter()
        .chain(long)
        .all(|frequency| frequency.is_finite() && *frequency >= 0.0)
    {
        return Ok(rope);
    }
    Err(source.invalid("the RoPE settings give a frequency that is negative or not finite"))
}
