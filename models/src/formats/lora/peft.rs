//! An adapter in the folder that the PEFT library saves.

use std::collections::BTreeMap;

use fancy_regex::Regex;
use serde_json::{Map, Value};

use super::{Adapter, LowRankUpdate, refuse_other_tensors, take_pairs};
use crate::error::Result;
use crate::formats::folder::Folder;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;
use crate::formats::{lazy, safetensors};

/// The settings and the tensors. Naming either file names its folder.
pub(super) const FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

/// The keys that turn on other arithmetic than plain LoRA's.
const VARIANTS: &[&str] = &[
    "alora_invocation_tokens",
    "arrow_config",
    "invocation_string",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];

/// The named initializations that leave the model's weights alone. Others, such as PiSSA, give an
/// adapter for changed weights.
const INITIALIZATIONS: &[&str] = &["gaussian", "eva", "orthogonal"];

/// Parts of the names of tensors that have no effect: those for audio, and the copy of a frozen
/// embedding or output head that PEFT saves.
const SKIPPED: &[&str] = &[".audio_tower.", ".base_layer."];
/// Parts of the names of tensors that have an effect only on images.
const VISION: &[&str] = &[
    ".connector.",
    ".embed_vision.",
    ".multi_modal_projector.",
    ".vision_model.",
    ".vision_tower.",
    ".visual.",
];

/// Reads an adapter, with the names and layouts of safetensors. It also returns what is left of its
/// file.
pub(super) fn read(folder: &mut Folder) -> Result<(Adapter, Weights)> {
    let [config, tensors] = FILES;
    let config = Metadata::read_json(&folder.require(config)?)?;
    refuse_variants(&config)?;
    let mut source = safetensors::read_one(folder, tensors)?;
    source.split_off(|name| SKIPPED.iter().any(|part| name.contains(part)));
    let vision = source.split_off(|name| VISION.iter().any(|part| name.contains(part)));
    // An update whose second factor is still zero was never trained.
    let changes_vision = (vision.tensors.iter())
        .any(|(name, x)| !name.contains(".lora_A.") && x.to_f32().iter().any(|&x| x != 0.0));
    source.rename_all("base_model.model.", "")?;

    let mut pairs = take_pairs(&mut source, [".lora_A.weight", ".lora_B.weight"])?;
    for (module, [a, b]) in take_pairs(&mut source, [".lora_embedding_A", ".lora_embedding_B"])? {
        config.expect("ensure_weight_tying", false)?;
        pairs.push((module, [lazy::transposed(a)?, b]));
    }
    refuse_other_tensors(&source)?;

    let is_rank_stabilized = config.get("use_rslora")? == Some(true);
    let alphas = alpha_patterns(&config)?;
    let usual_alpha: f32 = config.require("lora_alpha")?;
    let mut updates = BTreeMap::new();
    for (module, [a, b]) in pairs {
        let own = alphas.iter().find(|(pattern, _)| pattern.is_match(&module).unwrap_or(false));
        let alpha = own.map_or(usual_alpha, |&(_, alpha)| alpha);
        let rank = b.spec().row_len() as f32;
        let scale = alpha / if is_rank_stabilized { rank.sqrt() } else { rank };
        // A multimodal model's text layers go by the names that they would have alone.
        updates.insert(
            module.replace("language_model.", "").replace("text_model.", ""),
            LowRankUpdate { a, b, scale },
        );
    }
    Ok((Adapter { place: folder.place.clone(), updates, changes_vision }, source))
}

fn refuse_variants(config: &Metadata) -> Result<()> {
    config.expect("peft_type", "LORA")?;
    let is_on = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        _ => true,
    };
    if let Some(key) = VARIANTS.iter().find(|&&key| config.values.get(key).is_some_and(is_on)) {
        return Err(config.unsupported(key, &[]));
    }
    match config.values.get("init_lora_weights").and_then(Value::as_str) {
        Some(name) if !INITIALIZATIONS.contains(&name) => {
            Err(config.unsupported("init_lora_weights", INITIALIZATIONS))
        }
        _ => Ok(()),
    }
}

/// Returns the patterns of the modules that have an alpha of their own. The first match counts.
fn alpha_patterns(config: &Metadata) -> Result<Vec<(Regex, f32)>> {
    let read = |(pattern, alpha): (String, Value)| {
        let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok();
        let both = regex.zip(alpha.as_f64().map(|alpha| alpha as f32));
        both.ok_or_else(|| config.unsupported("alpha_pattern", &[]))
    };
    let patterns: Map<String, Value> = config.get("alpha_pattern")?.unwrap_or_default();
    patterns.into_iter().map(read).collect()
}
