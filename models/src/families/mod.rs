//! The built-in model families, and the registry that finds the one for a file.
//!
//! A family is one file with a function `build`. It reads a [`ModelConfig`], which hides whether
//! the settings come from config.json or from a GGUF, and composes the layers of [`crate::nn`].
//! `llama.rs` is the one to read first, and docs/adding-a-family.md explains how to add one.
//!
//! [`from_config`] and [`from_gguf`] look a file up in [`REGISTRY`] and call its `build`. The
//! [`BuiltInModel`] that they return arranges the file's tensors, and then builds the graph.
//!
//! [`bert`] is an encoder and generates no text, so [`crate::EncoderModel`] opens it instead.

pub(crate) mod bert;
mod common;
mod deepseek2;
mod flash_next;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod minimax_m2;
mod mistral;
mod mistral3;
mod mixtral;
mod muse_glimmer;
mod nemotron_h;
mod olmo2;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen3_moe;
mod qwen3_next;
mod smollm3;

use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;
use common::{Constructor, ModelConfig};

pub(crate) use common::limits::{self, MAX_CONTEXT};
pub(crate) use common::{BuiltInModel, ollama, warn_of_draft_head};
pub use common::{Forward, Hyperparameters};

/// Every built-in family: its `model_type`s in config.json, its `general.architecture`s in GGUF,
/// and its constructor.
const REGISTRY: &[Registration] = &[
    Registration(&["llama"], &["llama"], llama::build),
    // A GGUF calls these two `llama`.
    Registration(&["mistral"], &[], mistral::build),
    Registration(&["mixtral"], &[], mixtral::build),
    Registration(&["qwen2"], &["qwen2"], qwen2::build),
    Registration(&["qwen3"], &["qwen3"], qwen3::build),
    Registration(&["qwen3_moe"], &["qwen3moe"], qwen3_moe::build),
    Registration(&["granite", "granitemoe"], &["granite", "granitemoe"], granite::build),
    Registration(&["granitemoehybrid"], &["granitehybrid"], granite::build),
    Registration(&["gpt_oss"], &["gpt-oss"], gpt_oss::build),
    Registration(&["qwen3_5", "qwen3_5_moe"], &["qwen35", "qwen35moe"], qwen35::build),
    Registration(&["qwen4_exp"], &["qwen4exp"], flash_next::build),
    Registration(&["phi3"], &["phi3"], phi3::build),
    Registration(&["glm4_moe"], &["glm4moe"], glm4_moe::build),
    Registration(&["gemma3"], &["gemma3"], gemma3::build),
    Registration(&["gemma4", "gemma4_unified"], &["gemma4"], gemma4::build),
    Registration(&["muse_glimmer"], &["muse-glimmer"], muse_glimmer::build),
    Registration(&["deepseek_v3", "glm4_moe_lite", "kimi_k2"], &["deepseek2"], deepseek2::build),
    Registration(&["qwen3_next"], &["qwen3next"], qwen3_next::build),
    Registration(&["mistral3", "ministral3"], &["mistral3"], mistral3::build),
    Registration(&["nemotron_h"], &["nemotron_h", "nemotron_h_moe"], nemotron_h::build),
    Registration(&["minimax_m2"], &["minimax-m2"], minimax_m2::build),
    Registration(&["lfm2", "lfm2_moe"], &["lfm2", "lfm2moe"], lfm2::build),
    Registration(&["smollm3"], &["smollm3"], smollm3::build),
    Registration(&["olmo2", "olmo3"], &["olmo2"], olmo2::build),
    Registration(&["gpt2"], &["gpt2"], gpt2::build),
];

/// One row of [`REGISTRY`].
struct Registration(&'static [&'static str], &'static [&'static str], Constructor);

/// Returns the model that a config.json describes. `config` is the result of [`text_settings`].
pub(crate) fn from_config(config: &Metadata) -> Result<BuiltInModel> {
    let model_type: &str = config.require("model_type")?;
    refuse_encoder(config, model_type)?;
    // The language model of a multimodal release, when saved alone, has this suffix.
    let Some(build) = by_model_type(model_type.strip_suffix("_text").unwrap_or(model_type)) else {
        let known = REGISTRY.iter().flat_map(|Registration(model_types, ..)| *model_types);
        return Err(config.unsupported("model_type", &Vec::from_iter(known.copied())));
    };
    BuiltInModel::new(build, ModelConfig::from_json(model_type, config)?)
}

/// Returns the model that a GGUF describes.
pub(crate) fn from_gguf(file: &Metadata, weights: &Weights) -> Result<BuiltInModel> {
    let name = file.require("general.architecture")?;
    refuse_encoder(file, name)?;
    let keys = common::gguf_keys::settings(file, name, weights)?;
    let architecture = if name == ollama::GPT_OSS { "gpt-oss" } else { name };
    let build = match architecture {
        "llama" if keys.get("expert_count")?.unwrap_or(0_usize) > 0 => by_model_type("mixtral"),
        _ => by_architecture(architecture),
    };
    let Some(build) = build else {
        let known = REGISTRY.iter().flat_map(|Registration(_, architectures, _)| *architectures);
        let known = Vec::from_iter(known.copied());
        if ollama::OTHER_ARCHITECTURES.contains(&name) {
            let what = format!("Ollama's own architecture `{name}`");
            return Err(Error::unsupported(&file.place, what, &known));
        }
        return Err(file.unsupported("general.architecture", &known));
    };
    BuiltInModel::new(build, ModelConfig::from_gguf(architecture, keys, weights)?)
}

/// Returns the language model's settings, which multimodal releases keep under `text_config`.
pub(crate) fn text_settings(config: Metadata) -> Result<Metadata> {
    let model_type = config.get("model_type")?;
    // These only add a vision tower to a language model of another type.
    if matches!(model_type, Some("idefics3" | "smolvlm")) {
        let text = config.nested("text_config")?.ok_or_else(|| config.missing("text_config"))?;
        return Ok(text.with_defaults(serde_json::json!({"model_type": "llama"})));
    }
    let is_known = model_type.and_then(by_model_type).is_some();
    let defaults = matches!(model_type, Some("gemma3" | "gemma3_text")).then(gemma3::defaults);
    let defaults = defaults.unwrap_or_default();
    let Some(mut text) = config.nested("text_config")?.filter(|_| is_known) else {
        return Ok(config.with_defaults(defaults));
    };
    for key in ["model_type", "tie_word_embeddings"] {
        let outer = config.values.get(key).filter(|value| !value.is_null() && **value != false);
        text.values.extend(outer.map(|value| (key.to_owned(), value.clone())));
    }
    Ok(text.with_defaults(defaults))
}

fn refuse_encoder(file: &Metadata, architecture: &str) -> Result<()> {
    let is_encoder = bert::MODEL_TYPES.contains(&architecture);
    if is_encoder { Err(Error::Encoder { place: file.place.clone() }) } else { Ok(()) }
}

fn by_model_type(name: &str) -> Option<Constructor> {
    REGISTRY
        .iter()
        .find_map(|&Registration(names, _, build)| names.contains(&name).then_some(build))
}

fn by_architecture(name: &str) -> Option<Constructor> {
    REGISTRY
        .iter()
        .find_map(|&Registration(_, names, build)| names.contains(&name).then_some(build))
}
