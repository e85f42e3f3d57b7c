//! Model families: each reads its settings, and builds the graph from token ids to logits.

mod experts;
mod flash_next;
mod gguf_keys;
mod gpt_oss;
mod granite;
mod hybrid;
mod llama;
mod mixtral;
pub(crate) mod ollama;
mod params;
mod qwen35;
mod qwen3_moe;
mod rope;
pub(crate) mod stacks;

use std::sync::Arc;

use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;
use crate::formats::weights::{WeightFormat, Weights};
use crate::host_input::HostInput;
use flash_next::FlashNext;
use llama::Llama;
use params::{Names, Params};
use qwen35::Qwen35;

/// What the engine and its user need to know of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// As the model's files name it, such as `llama` or `qwen3`.
    pub architecture: String,
    /// The number of transformer blocks.
    pub layers: usize,
    /// The rows of the embedding and of the output head, and so the length of a row of logits.
    pub vocabulary_rows: usize,
    /// The longest sequence that the model was made for.
    pub trained_context: usize,
}

/// What a model, or its draft head, computes in a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Forward {
    /// `[wanted, vocabulary_rows]`.
    pub logits: Value,
    /// `[tokens, draft_width]`: what a draft head goes on from, in the families that have one.
    pub hidden: Option<Value>,
}

pub(crate) trait Family: Send + Sync {
    fn hyperparameters(&self) -> &Hyperparameters;

    /// For each of GGUF's names for a tensor, that in safetensors.
    fn names(&self) -> &'static Names;

    /// Brings tensors from safetensors into the arrangement that the graph reads.
    fn arrange(&self, weights: &mut Weights) -> Result<()>;

    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward>;

    /// Takes out of the weights what is looked up on the host.
    fn take_table(&self, _weights: &mut Weights) -> Result<Option<Box<dyn HostInput>>> {
        Ok(None)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        None
    }
}

/// Multi-token prediction: one more block, which guesses the token after next.
pub(crate) trait DraftHead {
    /// The length of a hidden row.
    fn width(&self) -> usize;

    /// Takes the head's tensors out of a model's, or out of a file that has little else.
    fn take(&self, weights: &mut Weights) -> Result<Option<Weights>>;

    /// `shared` are the model's weights, for the embedding and the output.
    fn draft(
        &self,
        g: &Builder,
        shared: &Params,
        own: &Params,
        step: &Step,
        hidden: Value,
    ) -> Result<Forward>;
}

/// The values of `model_type` in config.json.
const MODEL_TYPES: &[&str] = &[
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "granitemoe",
    "gpt_oss",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4_exp",
];
/// The values of `general.architecture` in GGUF, where Mistral and Mixtral are a `llama`.
const ARCHITECTURES: &[&str] = &[
    "llama",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "granitemoe",
    "gpt-oss",
    "qwen35",
    "qwen35moe",
    "qwen4exp",
];

/// The settings of the language model, which the hybrids' releases keep beside those for images.
pub(crate) fn text_settings(config: Metadata) -> Result<Metadata> {
    let is_known = config.get("model_type")?.is_some_and(|name: &str| MODEL_TYPES.contains(&name));
    let Some(mut text) = config.nested("text_config")?.filter(|_| is_known) else {
        return Ok(config);
    };
    for key in ["model_type", "quantization_config", "tie_word_embeddings"] {
        let outer = config.values.get(key).filter(|value| !value.is_null() && **value != false);
        text.values.extend(outer.map(|value| (key.to_owned(), value.clone())));
    }
    Ok(text)
}

pub(crate) fn from_config(config: &Metadata) -> Result<Box<dyn Family>> {
    let name = config.require("model_type")?;
    if let Some(quantization) = config.nested("quantization_config")?
        && (name, quantization.get("quant_method")?) != ("gpt_oss", Some("mxfp4"))
    {
        let known = ["float safetensors", "gpt-oss in MXFP4", "GGUF"];
        return Err(config.unsupported("quantization_config", &known));
    }
    Ok(Box::new(match name {
        "llama" | "mistral" | "qwen2" | "qwen3" => Llama::from_config(name, config)?,
        "mixtral" => mixtral::from_config(config)?,
        "qwen3_moe" => qwen3_moe::from_config(config)?,
        "granitemoe" => granite::from_config(config)?,
        "gpt_oss" => gpt_oss::from_config(config)?,
        "qwen3_5" | "qwen3_5_text" => return Ok(Box::new(Qwen35::from_config(config, false)?)),
        "qwen3_5_moe" | "qwen3_5_moe_text" => {
            return Ok(Box::new(Qwen35::from_config(config, true)?));
        }
        "qwen4_exp" | "qwen4_exp_text" => return Ok(Box::new(FlashNext::from_config(config)?)),
        _ => return Err(config.unsupported("model_type", MODEL_TYPES)),
    }))
}

pub(crate) fn from_gguf(file: &Metadata, weights: &Weights) -> Result<Box<dyn Family>> {
    let name = file.require("general.architecture")?;
    let keys = &gguf_keys::settings(file, name, weights)?;
    Ok(Box::new(match name {
        "llama" if keys.get("expert_count")?.unwrap_or(0_usize) > 0 => {
            mixtral::from_gguf(keys, weights)?
        }
        "llama" | "qwen2" | "qwen3" => Llama::from_gguf(name, keys, weights)?,
        "qwen3moe" => qwen3_moe::from_gguf(keys, weights)?,
        "granitemoe" => granite::from_gguf(keys, weights)?,
        "gpt-oss" | ollama::GPT_OSS => gpt_oss::from_gguf(keys, weights)?,
        "qwen35" | "qwen35moe" => return Ok(Box::new(Qwen35::from_gguf(name, keys, weights)?)),
        "qwen4exp" => return Ok(Box::new(FlashNext::from_gguf(keys, weights)?)),
        _ if ollama::OTHER_ARCHITECTURES.contains(&name) => {
            let what = format!("Ollama's own architecture `{name}`");
            return Err(Error::unsupported(&file.place, what, ARCHITECTURES));
        }
        _ => return Err(file.unsupported("general.architecture", ARCHITECTURES)),
    }))
}

/// Leaves in `weights` what the family's graph reads, as it reads it. Gives any draft head's.
pub(crate) fn arrange(family: &dyn Family, weights: &mut Weights) -> Result<Option<Weights>> {
    match weights.format {
        WeightFormat::Gguf => {
            stacks::split_gates_from_ups(weights)?;
            stacks::stack_separate_experts(weights)?;
        }
        WeightFormat::Safetensors => family.arrange(weights)?,
    }
    weights.table = family.take_table(weights)?.map(Arc::from);
    let head = family.draft_head().map_or(Ok(None), |head| head.take(weights));
    Ok(head.inspect_err(warn_of_head).unwrap_or_default())
}

/// A head only saves time, so a fault in one that nobody asked for does not stop the model.
pub(crate) fn warn_of_head(error: &Error) {
    tracing::warn!("{error}; going on without the MTP head");
}

/// Builds the graph, and refuses a model that has a tensor for which the graph has no use.
pub(crate) fn build(
    family: &dyn Family,
    weights: &Weights,
    g: &Builder,
    step: &Step,
) -> Result<Forward> {
    let params = Params::new(g, weights, family.names());
    let forward = family.forward(g, &params, step)?;
    params.check_all_used()?;
    Ok(forward)
}

/// As [`build`], for a draft head with the weights `own`.
pub(crate) fn build_draft(
    family: &dyn Family,
    [shared, own]: [&Weights; 2],
    g: &Builder,
    step: &Step,
    hidden: Value,
) -> Result<Forward> {
    let _scope = g.scope("draft");
    let [shared, params] = [shared, own].map(|weights| Params::new(g, weights, family.names()));
    let forward = head_of(family, &own.place)?.draft(g, &shared, &params, step, hidden)?;
    params.check_all_used()?;
    Ok(forward)
}

pub(crate) fn head_of<'a>(family: &'a dyn Family, place: &str) -> Result<&'a dyn DraftHead> {
    let problem = || format!("a {} model has no MTP head", family.hyperparameters().architecture);
    family.draft_head().ok_or_else(|| Error::invalid(place, problem()))
}
