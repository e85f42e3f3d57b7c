//! Reads the GGUFs of Ollama's library, whose converter has conventions of its own.

use std::mem::take;

use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

/// Ollama's name for the architecture `gpt-oss`.
pub(crate) const GPT_OSS: &str = "gptoss";

/// The architectures that only Ollama writes, and that no family here implements.
pub(crate) const OTHER_ARCHITECTURES: &[&str] =
    &["deepseekocr", "glm4moelite", "glmocr", "mllama", "nemotron_h_omni", "qwen25vl"];

/// The prefixes of a vision tower, its projector, and an MTP head in Ollama's own layout.
const SKIPPED: &[&str] = &["v.", "mm.", "mtp."];

/// The ends of tensor names, as Ollama and as llama.cpp write them.
const HYBRID_NAMES: &[(&str, &str)] = &[(".ssm_dt", ".ssm_dt.bias")];
const GPT_OSS_NAMES: &[(&str, &str)] = &[
    (".attn_out.bias", ".attn_output.bias"),
    (".attn_out.weight", ".attn_output.weight"),
    (".attn_sinks", ".attn_sinks.weight"),
    (".ffn_norm.weight", ".post_attention_norm.weight"),
];

const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
const LLAMA3_END_OF_TURN: (usize, &str) = (128_009, "<|eot_id|>");

/// Rewrites a file of Ollama's in llama.cpp's conventions, and leaves any other as it is.
pub(crate) fn translate(file: &mut Metadata, weights: &mut Weights) -> Result<()> {
    weights.split_off(|name| SKIPPED.iter().any(|prefix| name.starts_with(prefix)));
    match file.require::<String>("general.architecture")?.as_str() {
        GPT_OSS => {
            if weights.contains("blk.0.ffn_gate_up_exps.weight") {
                return Err(first_gpt_oss_layout(&file.place));
            }
            file.values.entry(format!("{GPT_OSS}.rope.scaling.type")).or_insert("yarn".into());
            name_pre_tokenizer(file, "gpt-4o")?;
            rename(weights, GPT_OSS_NAMES)
        }
        "llama" if has_llama3_vocabulary(file) => name_pre_tokenizer(file, "llama-bpe"),
        "qwen35" | "qwen35moe" => rename(weights, HYBRID_NAMES),
        _ => Ok(()),
    }
}

/// Returns the error for the layout in which gate and up rows alternate, and MXFP4 may be packed
/// another way.
pub(crate) fn first_gpt_oss_layout(place: &str) -> Error {
    Error::Unsupported {
        place: place.into(),
        what: "Ollama's first layout of gpt-oss".into(),
        hint: Some("pull the model again, or use a GGUF made by llama.cpp".into()),
    }
}

fn has_llama3_vocabulary(file: &Metadata) -> bool {
    let (id, text) = LLAMA3_END_OF_TURN;
    file.values.get("tokenizer.ggml.tokens").is_some_and(|tokens| tokens[id] == text)
}

/// Names the pre-tokenizer in a file that does not. Ollama chooses it by the model.
fn name_pre_tokenizer(file: &mut Metadata, name: &str) -> Result<()> {
    if matches!(file.get(PRE_TOKENIZER)?, None | Some("" | "default")) {
        file.values.insert(PRE_TOKENIZER.into(), name.into());
    }
    Ok(())
}

fn rename(weights: &mut Weights, endings: &[(&str, &str)]) -> Result<()> {
    take(&mut weights.tensors).into_iter().try_for_each(|(name, tensor)| {
        let renamed =
            endings.iter().find_map(|&(old, new)| Some([name.strip_suffix(old)?, new].concat()));
        weights.insert(&renamed.unwrap_or(name), tensor)
    })
}
