//! Reads a vision tower and its processor, from a checkpoint's folder or from an `mmproj` GGUF.

use std::sync::Arc;

use serde_json::json;
use strata_core::DType;
use strata_core::decoder::{ImageRows, TwoWay};

use super::pixels::Filter;
use super::processor::{ImageProcessor, Sizing};
use super::tower::Tower;
use super::{Kind, Vision, names};
use crate::error::{Error, Result};
use crate::families::limits::{MAX_HEADS, MAX_LAYERS, MAX_SIZE};
use crate::formats::folder::Folder;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;
use crate::text::tokenizer::Tokenizer;

/// The most tokens in an image at its own size, unless `max_image_tokens` is set. Qwen's processor
/// allows 16,384, for which the tower would need gigabytes of scratch.
const DEFAULT_MAX_TOKENS: usize = 4096;
/// The limit on `max_image_tokens`, and on what a file asks for.
const MAX_TOKENS: usize = 1 << 14;
/// The most pixels along a side of a patch, and the most patches along a side of a token.
const MAX_PATCH_SIDE: usize = 64;
/// The most pixels along a side of a tile, or of an image that is cut into tiles.
const MAX_EDGE: usize = 4096;

/// Each kind, with its `model_type`s, its models' GGUF architectures and its GGUF projector type.
const KINDS: &[(Kind, &[&str], &[&str], &str)] = &[
    (Kind::Idefics3, &["idefics3", "smolvlm"], &["llama"], "idefics3"),
    (
        Kind::Qwen,
        &["qwen3_5", "qwen3_5_moe", "qwen4_exp"],
        &["qwen35", "qwen35moe", "qwen4exp"],
        "qwen3vl_merger",
    ),
    (Kind::Gemma3, &["gemma3"], &["gemma3"], "gemma3"),
    (Kind::Gemma4, &["gemma4"], &["gemma4"], "gemma4v"),
];

/// A language model of a family that can have a vision tower, as far as the tower depends on it.
pub(crate) struct TextModel {
    kind: Kind,
    rows: ImageRows,
    vocabulary_rows: usize,
    /// The id of the token at each position of an image, if the tokenizer has one.
    token: Option<u32>,
    pad_token: u32,
    /// The setting `max_image_tokens`.
    max_tokens: Option<usize>,
}

/// Takes the tensors of a vision tower out of a checkpoint's, and leaves the language model's.
pub(crate) fn take_tower(weights: &mut Weights) -> Result<Weights> {
    let tower = weights.split_off(names::is_of_tower);
    if weights.contains("model.text_model.norm.weight") {
        weights.rename_all("model.text_model.", "model.")?;
    }
    Ok(tower)
}

impl TextModel {
    /// Describes a model from the `model_type` of its config.json and its `text` settings.
    pub fn of_folder(
        model_type: &str,
        text: &Metadata,
        tokenizer: Option<&Tokenizer>,
        max_tokens: Option<usize>,
    ) -> Result<Option<Self>> {
        let kind = KINDS.iter().find(|entry| entry.1.contains(&model_type));
        let Some((kind, token)) = kind.and_then(|x| with_token(x.0, tokenizer?)) else {
            return Ok(None);
        };
        let rope = text.nested("rope_scaling")?.or(text.nested("rope_parameters")?);
        let sections = rope.unwrap_or_default().get("mrope_section")?;
        let is_two_way = text.get("use_bidirectional_attention").ok() == Some(Some("vision"));
        Ok(Some(Self {
            kind,
            rows: rows(kind, text.require_size("hidden_size", MAX_SIZE)?, is_two_way, sections),
            vocabulary_rows: text.require_size("vocab_size", MAX_SIZE)?,
            token,
            pad_token: text.get("pad_token_id")?.unwrap_or(0),
            max_tokens,
        }))
    }

    /// Describes a model from its GGUF.
    pub fn of_gguf(
        architecture: &str,
        weights: &Weights,
        tokenizer: Option<&Tokenizer>,
        max_tokens: Option<usize>,
    ) -> Result<Option<Self>> {
        let kind = KINDS.iter().find(|entry| entry.2.contains(&architecture));
        let Some((kind, token)) = kind.and_then(|x| with_token(x.0, tokenizer?)) else {
            return Ok(None);
        };
        let keys = &weights.gguf_keys;
        let sections = keys.get("rope.dimension_sections")?;
        // No key says so, but the Gemma 4 models with per-layer embeddings are causal throughout.
        let is_two_way = keys.get("embedding_length_per_layer_input")?.unwrap_or(0_usize) == 0;
        let table = weights.tensors.get("token_embd.weight");
        Ok(Some(Self {
            kind,
            rows: rows(
                kind,
                keys.require_size("embedding_length", MAX_SIZE)?,
                is_two_way,
                sections,
            ),
            vocabulary_rows: table.map_or(0, |table| table.spec().rows()),
            token,
            pad_token: 0,
            max_tokens,
        }))
    }

    /// Reads the tower that a checkpoint holds. `config` is all of its config.json.
    pub fn read_folder(
        &self,
        folder: &mut Folder,
        config: &Metadata,
        mut weights: Weights,
    ) -> Result<Vision> {
        let kind = self.kind;
        names::from_safetensors(kind, &mut weights)?;
        let processor =
            match folder.optional_json("processor_config.json")?.nested("image_processor")? {
                Some(nested) => nested,
                None => Metadata::read_json(&folder.require("preprocessor_config.json")?)?,
            };
        ["do_resize", "do_rescale"].iter().try_for_each(|key| processor.expect(key, true))?;
        processor.expect("do_pan_and_scan", false)?;
        let keys =
            config.nested("vision_config")?.ok_or_else(|| config.missing("vision_config"))?;
        let keys = keys.with_defaults(json_defaults(kind));
        ["hidden_act", "hidden_activation"]
            .iter()
            .try_for_each(|key| keys.expect(key, "gelu_pytorch_tanh"))?;

        let patch_size = keys.require_size("patch_size", MAX_PATCH_SIDE)?;
        let image_size = keys.size("image_size", MAX_EDGE)?.unwrap_or(patch_size);
        let merge_size = match kind {
            Kind::Idefics3 => config.size("scale_factor", MAX_PATCH_SIDE)?.unwrap_or(2),
            Kind::Qwen => keys.require_size("spatial_merge_size", MAX_PATCH_SIDE)?,
            Kind::Gemma3 => {
                let tokens = config.size("mm_tokens_per_image", MAX_TOKENS)?.unwrap_or(256);
                (image_size / patch_size / tokens.isqrt()).max(1)
            }
            Kind::Gemma4 => keys.require_size("pooling_kernel_size", MAX_PATCH_SIDE)?,
        };
        let [heads, layers] = match kind {
            Kind::Qwen => ["num_heads", "depth"],
            _ => ["num_attention_heads", "num_hidden_layers"],
        };
        let theta = keys.nested("rope_parameters")?.unwrap_or_default().positive("rope_theta")?;
        let eps = keys.positive("layer_norm_eps")?.or(keys.positive("rms_norm_eps")?);
        let mut tower = self.tower(&weights, [patch_size, merge_size]);
        tower.hidden_size = keys.require_size("hidden_size", MAX_SIZE)?;
        tower.intermediate_size = keys.require_size("intermediate_size", MAX_SIZE)?;
        tower.num_layers = keys.require_size(layers, MAX_LAYERS)?;
        tower.num_heads = keys.require_size(heads, MAX_HEADS)?;
        tower.eps = eps.map_or(tower.eps, |eps| eps as f32);
        tower.rope_theta = tower.rope_theta.map(|usual| theta.unwrap_or(usual));
        read_normalization(&mut tower, &processor)?;

        let size = processor.nested("size")?.unwrap_or_default();
        let in_tokens = |keys: [&str; 2]| -> Result<_> {
            let pixels = processor.get::<usize>(keys[0])?.or(size.get(keys[1])?);
            Ok(pixels.map(|pixels| pixels / (patch_size * merge_size).pow(2)))
        };
        let sizing = match usual_sizing(kind, image_size) {
            Sizing::Tiles { side, longest_edge } => {
                let longest_edge = size.size("longest_edge", MAX_EDGE)?.unwrap_or(longest_edge);
                let is_cut = processor.get("do_image_splitting")? != Some(false);
                Sizing::Tiles { side, longest_edge: if is_cut { longest_edge } else { side } }
            }
            Sizing::Native { min_tokens, max_tokens } => Sizing::Native {
                min_tokens: in_tokens(["min_pixels", "shortest_edge"])?.unwrap_or(min_tokens),
                max_tokens: in_tokens(["max_pixels", "longest_edge"])?.unwrap_or(max_tokens),
            },
            Sizing::Budget(usual) => {
                Sizing::Budget(processor.size("max_soft_tokens", MAX_TOKENS)?.unwrap_or(usual))
            }
            square => square,
        };
        let filter = match processor.get::<u8>("resample")? {
            None => usual_filter(kind),
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(_) => return Err(processor.unsupported("resample", &["1", "2", "3"])),
        };
        self.assemble(tower, sizing, filter, weights)
    }

    /// Reads an `mmproj` GGUF. It holds few of the processor's settings, so the others are those of
    /// the released models.
    pub fn read_gguf(&self, file: Metadata, mut weights: Weights) -> Result<Vision> {
        let kind = self.kind;
        if file.get("general.architecture")? != Some("clip") {
            return Err(file.invalid("this is not an mmproj file"));
        }
        let keys = file.under("clip.vision.");
        let wanted = KINDS.iter().find(|entry| entry.0 == kind).map_or("", |entry| entry.3);
        let found = keys.get("projector_type")?.or(file.get("clip.projector_type")?);
        if found != Some(wanted) {
            let what = format!("with this model, the projector type `{}`", found.unwrap_or(""));
            return Err(Error::unsupported(&file.place, what, &[wanted]));
        }
        let output_size = keys.require_size("projection_dim", MAX_SIZE)?;
        if output_size != self.rows.hidden_size {
            return Err(file.invalid(format!(
                "it is for a model whose hidden size is {output_size}, not {}",
                self.rows.hidden_size
            )));
        }
        file.expect("clip.use_silu", false)?;
        let hidden_size = keys.require_size("embedding_length", MAX_SIZE)?;
        names::from_gguf(&mut weights, hidden_size)?;

        let patch_size = keys.require_size("patch_size", MAX_PATCH_SIDE)?;
        let merge_size = keys.size("projector.scale_factor", MAX_PATCH_SIDE)?;
        let merge_size = merge_size.or(keys.size("spatial_merge_size", MAX_PATCH_SIDE)?);
        let merge_size = merge_size.unwrap_or(match kind {
            Kind::Idefics3 | Kind::Qwen => 2,
            Kind::Gemma3 => 4,
            Kind::Gemma4 => 3,
        });
        let mut tower = self.tower(&weights, [patch_size, merge_size]);
        tower.hidden_size = hidden_size;
        tower.intermediate_size = keys.require_size("feed_forward_length", MAX_SIZE)?;
        tower.num_layers = keys.require_size("block_count", MAX_LAYERS)?;
        tower.num_heads = keys.require_size("attention.head_count", MAX_HEADS)?;
        // For Qwen the converter writes the language model's value.
        let eps = keys.positive("attention.layer_norm_epsilon")?.filter(|_| kind != Kind::Qwen);
        tower.eps = eps.map_or(tower.eps, |eps| eps as f32);
        read_normalization(&mut tower, &keys)?;

        let mut sizing = usual_sizing(kind, keys.require_size("image_size", MAX_EDGE)?);
        if let Sizing::Tiles { longest_edge, .. } = &mut sizing {
            *longest_edge = keys.size("preproc_image_size", MAX_EDGE)?.unwrap_or(*longest_edge);
        }
        self.assemble(tower, sizing, usual_filter(kind), weights)
    }

    /// Returns a tower with the settings that are usual for its kind, and without its layers' sizes.
    fn tower(&self, weights: &Weights, [patch_size, merge_size]: [usize; 2]) -> Tower {
        let positions =
            weights.tensors.get("v.position_embd.weight").map_or(0, |x| x.spec().rows());
        Tower {
            kind: self.kind,
            hidden_size: 0,
            intermediate_size: 0,
            num_layers: 0,
            num_heads: 0,
            eps: 1e-6,
            patch_size,
            merge_size,
            position_side: if self.kind == Kind::Gemma4 {
                positions / 2
            } else {
                positions.isqrt()
            },
            rope_theta: match self.kind {
                Kind::Idefics3 | Kind::Gemma3 => None,
                Kind::Qwen => Some(1e4),
                Kind::Gemma4 => Some(1e2),
            },
            output_size: self.rows.hidden_size,
            mean: [0.5; 3],
            deviation: [0.5; 3],
        }
    }

    /// Checks that the parts suit each other, and that the tensors suit the tower.
    fn assemble(
        &self,
        tower: Tower,
        sizing: Sizing,
        filter: Filter,
        weights: Weights,
    ) -> Result<Vision> {
        let kind = self.kind;
        let token_side = tower.patch_size * tower.merge_size;
        let sizing = self.limited(sizing, token_side)?;
        let is_known = |&id: &u32| (id as usize) < self.vocabulary_rows;
        let token = self.token.filter(is_known).unwrap_or(0);
        let processor = ImageProcessor { kind, sizing, filter, token_side, token };

        let side = processor.max_tile_tokens().saturating_mul(tower.merge_size);
        let has_positions = match (sizing, tower.fixed_side()) {
            (Sizing::Square(side) | Sizing::Tiles { side, .. }, Some(patches)) => {
                side / tower.patch_size == patches && patches.is_multiple_of(tower.merge_size)
            }
            _ => kind == Kind::Qwen || side <= tower.position_side,
        };
        let unit = tower.num_heads * if tower.rope_theta.is_some() { 4 } else { 1 };
        if !has_positions || side == 0 || !tower.hidden_size.is_multiple_of(unit) {
            let problem = "the vision tower's sizes do not suit each other, or its tensors";
            return Err(Error::invalid(&weights.place, problem));
        }
        let pad_token = Some(self.pad_token).filter(is_known).unwrap_or(0);
        let row_token = if kind == Kind::Gemma4 { pad_token } else { token };
        let processor = Arc::new(processor);
        let vision = Vision { processor, tower, weights, rows: self.rows, row_token };
        vision.graph(DType::F32, None)?;
        Ok(vision)
    }

    /// Applies `max_image_tokens`.
    fn limited(&self, sizing: Sizing, token_side: usize) -> Result<Sizing> {
        if let Some(tokens) = self.max_tokens.filter(|&tokens| tokens > MAX_TOKENS) {
            let problem = format!("{tokens} is past the limit of {MAX_TOKENS}");
            return Err(Error::invalid("max_image_tokens", problem));
        }
        Ok(match (sizing, self.max_tokens) {
            (Sizing::Native { min_tokens, max_tokens }, most) => {
                let max_tokens = max_tokens.clamp(1, most.unwrap_or(DEFAULT_MAX_TOKENS));
                Sizing::Native { min_tokens: min_tokens.clamp(1, max_tokens), max_tokens }
            }
            (Sizing::Budget(_), Some(most)) => Sizing::Budget(most),
            (Sizing::Tiles { side, longest_edge }, Some(most)) => {
                let tiles = most / (side / token_side).pow(2).max(1);
                let across = tiles.saturating_sub(1).isqrt().max(1);
                Sizing::Tiles { side, longest_edge: longest_edge.min(across * side) }
            }
            (sizing, _) => sizing,
        })
    }
}

/// Returns the kind with the id of its image token, or `None` if the tokenizer lacks the tokens that
/// surround an image.
fn with_token(kind: Kind, tokenizer: &Tokenizer) -> Option<(Kind, Option<u32>)> {
    let [open, token, close] = kind.tokens().map(|name| tokenizer.token_id(name));
    open.and(close).map(|_| (kind, token))
}

fn rows(
    kind: Kind,
    hidden_size: usize,
    is_two_way: bool,
    sections: Option<Vec<usize>>,
) -> ImageRows {
    let two_way = match kind {
        Kind::Gemma3 => TwoWay::AllLayers,
        Kind::Gemma4 if is_two_way => TwoWay::WindowLayers,
        _ => TwoWay::Nowhere,
    };
    let sections = sections.and_then(|sections| sections.first_chunk().copied());
    let rope_sections = (kind == Kind::Qwen).then(|| sections.unwrap_or([11, 11, 10]));
    ImageRows { hidden_size, two_way, rope_sections }
}

/// Returns the settings of a `vision_config` that released files leave to transformers' defaults.
fn json_defaults(kind: Kind) -> serde_json::Value {
    match kind {
        Kind::Idefics3 => json!({
            "hidden_size": 1152,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 16,
        }),
        Kind::Qwen => json!({"patch_size": 16, "spatial_merge_size": 2}),
        Kind::Gemma3 => json!({}),
        Kind::Gemma4 => json!({"patch_size": 16, "pooling_kernel_size": 3}),
    }
}

fn usual_sizing(kind: Kind, image_size: usize) -> Sizing {
    match kind {
        Kind::Idefics3 => Sizing::Tiles { side: image_size, longest_edge: 4 * image_size },
        Kind::Qwen => Sizing::Native { min_tokens: 64, max_tokens: MAX_TOKENS },
        Kind::Gemma3 => Sizing::Square(image_size),
        Kind::Gemma4 => Sizing::Budget(280),
    }
}

fn usual_filter(kind: Kind) -> Filter {
    match kind {
        Kind::Idefics3 => Filter::Lanczos,
        Kind::Qwen | Kind::Gemma4 => Filter::Bicubic,
        Kind::Gemma3 => Filter::Bilinear,
    }
}

/// Reads the mean and the deviation of the channels. Gemma 4's tower always takes -1 to 1.
fn read_normalization(tower: &mut Tower, keys: &Metadata) -> Result<()> {
    keys.expect("do_normalize", tower.kind != Kind::Gemma4)?;
    if tower.kind != Kind::Gemma4 {
        tower.mean = keys.require("image_mean")?;
        tower.deviation = keys.require("image_std")?;
    }
    match tower.deviation.iter().all(|x| x.is_normal()) {
        true => Ok(()),
        false => Err(keys.unsupported("image_std", &[])),
    }
}
