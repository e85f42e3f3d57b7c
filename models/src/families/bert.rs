//! BERT (arXiv:1810.04805), with RoBERTa (arXiv:1907.11692) and XLM-RoBERTa (arXiv:1911.02116),
//! which differ from it in where positions start and in the names of the classifier.

use serde_json::json;
use strata_core::{Builder, Unary, Value};

use super::common::limits::{MAX_HEADS, MAX_SIZE};
use super::common::{ModelConfig, gguf_key, json_key, key};
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::{WeightFormat, Weights};
use crate::nn::{EncoderBatch, EncoderLayer, LayerNorm, Linear, Params, TensorNames};

/// The `model_type`s of config.json. The first is also the GGUF architecture of them all.
pub(crate) const MODEL_TYPES: &[&str] = &["bert", "roberta", "xlm-roberta"];

const NAMES: &TensorNames = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("token_types", "embeddings.token_type_embeddings"),
    ("position_embd", "embeddings.position_embeddings"),
    ("token_embd_norm", "embeddings.LayerNorm"),
    ("attn_q", "attention.self.query"),
    ("attn_k", "attention.self.key"),
    ("attn_v", "attention.self.value"),
    ("attn_output", "attention.output.dense"),
    ("attn_output_norm", "attention.output.LayerNorm"),
    ("ffn_up", "intermediate.dense"),
    ("ffn_down", "output.dense"),
    ("layer_output_norm", "output.LayerNorm"),
];
const BERT_CLASSIFIER: &TensorNames = &[("cls", "pooler.dense"), ("cls.output", "classifier")];
const ROBERTA_CLASSIFIER: &TensorNames =
    &[("cls", "classifier.dense"), ("cls.output", "classifier.out_proj")];

/// The starts of the names of pretraining heads and of buffers, which no result depends on.
const UNUSED: &[&str] =
    &["cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids"];

/// An encoder's settings, without its weights.
#[derive(Clone, Debug)]
pub(crate) struct Bert {
    pub vocab_size: usize,
    /// The number of segments that have an embedding.
    pub type_vocab_size: usize,
    /// RoBERTa's padding token. Its id is also its position, and other tokens count on from there.
    pub padding_id: Option<u32>,
    pub layer: EncoderLayer,
    num_layers: usize,
    position_rows: usize,
}

impl Bert {
    pub fn from_config(file: &Metadata) -> Result<Self> {
        let model_type: &str = file.require("model_type")?;
        if !MODEL_TYPES.contains(&model_type) {
            return Err(file.unsupported("model_type", MODEL_TYPES));
        }
        // `auto_map` names Python code that takes the place of transformers' own.
        for key in ["quantization_config", "auto_map"] {
            if file.nested(key)?.is_some() {
                return Err(file.unsupported(key, &[]));
            }
        }
        let mut config = ModelConfig::from_json(model_type, file)?;
        config.set_json_defaults(json!({"layer_norm_eps": 1e-12}));
        let padding_id = match model_type {
            "bert" => None,
            _ => Some(file.get("pad_token_id")?.unwrap_or(1)),
        };
        let type_vocab_size = file.size("type_vocab_size", MAX_SIZE)?.unwrap_or(2);
        Self::new(&config, type_vocab_size, padding_id)
    }

    /// The converter has cut RoBERTa's table of positions, so that it starts at 0 as BERT's does.
    pub fn from_gguf(file: &Metadata, weights: &Weights) -> Result<Self> {
        let architecture: &str = file.require("general.architecture")?;
        if architecture != "bert" {
            return Err(file.unsupported("general.architecture", &["bert"]));
        }
        let config = ModelConfig::from_gguf(architecture, file.under("bert."), weights)?;
        config.ignore_gguf_keys(&["pooling_type", "classifier.output_labels"]);
        let type_vocab_size = file.require_size("tokenizer.ggml.token_type_count", MAX_SIZE)?;
        let bert = Self::new(&config, type_vocab_size, None)?;
        config.refuse_unread_keys()?;
        Ok(bert)
    }

    fn new(config: &ModelConfig, type_vocab_size: usize, padding_id: Option<u32>) -> Result<Self> {
        config.expect(json_key("position_embedding_type"), "absolute")?;
        config.expect(key("is_decoder", "attention.causal"), false)?;
        let hidden_size = config.hidden_size;
        let num_heads =
            config.require_size(key("num_attention_heads", "attention.head_count"), MAX_HEADS)?;
        if !hidden_size.is_multiple_of(num_heads) {
            let problem = format!("{num_heads} heads do not divide a hidden size of {hidden_size}");
            return Err(config.invalid(problem));
        }
        config.expect(gguf_key("attention.head_count_kv"), num_heads)?;
        config.expect(gguf_key("attention.key_length"), hidden_size / num_heads)?;
        config.expect(gguf_key("attention.value_length"), hidden_size / num_heads)?;
        let eps_key = key("layer_norm_eps", "attention.layer_norm_epsilon");
        let eps = config.positive(eps_key)?.ok_or_else(|| config.missing(eps_key))?;
        let layer = EncoderLayer {
            hidden_size,
            num_heads,
            intermediate_size: config
                .require_size(key("intermediate_size", "feed_forward_length"), MAX_SIZE)?,
            activation: activation(config)?,
            norm: LayerNorm::new(hidden_size, eps),
        };
        let bert = Self {
            vocab_size: config.vocab_size,
            type_vocab_size,
            padding_id,
            layer,
            num_layers: config.num_layers,
            position_rows: config.context_length,
        };
        if bert.max_tokens() == 0 {
            return Err(config.invalid("`pad_token_id` leaves no position for a token"));
        }
        Ok(bert)
    }

    /// Returns the position of an input's first token.
    pub fn first_position(&self) -> usize {
        self.padding_id.map_or(0, |id| id as usize + 1)
    }

    /// Returns the number of tokens that there are positions for.
    pub fn max_tokens(&self) -> usize {
        self.position_rows.saturating_sub(self.first_position())
    }

    /// Leaves in safetensors what the graph reads, under the names that it reads.
    pub fn arrange(&self, weights: &mut Weights, classifies: bool) -> Result<()> {
        weights.rename_all("bert.", "")?;
        weights.rename_all("roberta.", "")?;
        let needs_pooler = classifies && self.padding_id.is_none();
        weights.split_off(|name| {
            UNUSED.iter().any(|start| name.starts_with(start))
                || name.starts_with("pooler.") && !needs_pooler
                || name.starts_with("classifier.") && !classifies
        });
        // The first checkpoints have TensorFlow's names for a norm's tensors.
        for (old, new) in [(".gamma", ".weight"), (".beta", ".bias")] {
            for (name, tensor) in weights.split_off(|name| name.ends_with(old)).tensors {
                weights.insert(&name.replace(old, new), tensor)?;
            }
        }
        weights.refuse_unreadable()
    }

    /// Adds the model to `g`. It returns the last hidden states `[tokens, hidden_size]`, or with
    /// `classifies` the logit of each input, `[inputs, 1]`.
    pub fn forward(
        &self,
        g: &Builder,
        weights: &Weights,
        batch: &EncoderBatch,
        classifies: bool,
    ) -> Result<Value> {
        let classifier =
            if self.padding_id.is_some() { ROBERTA_CLASSIFIER } else { BERT_CLASSIFIER };
        let names = [NAMES, classifier].concat();
        let w = Params::of_files(g, weights, &names);
        let mut x = self.embed(g, &w, batch)?;
        for index in 0..self.num_layers {
            let _layer = g.layer(format!("block.{index}"));
            let w = match weights.format {
                WeightFormat::Gguf => w.layer(index),
                WeightFormat::Safetensors => w.with_prefix(&format!("encoder.layer.{index}.")),
            };
            x = self.layer.forward(g, &w, x, batch)?;
        }
        if classifies {
            x = self.classify(g, &w, g.gather(x, batch.first_rows)?)?;
        }
        w.check_all_used()?;
        Ok(x)
    }

    fn embed(&self, g: &Builder, w: &Params, batch: &EncoderBatch) -> Result<Value> {
        let look_up = |name: &str, rows: usize, ids: Value| -> Result<Value> {
            let _scope = g.scope(name);
            Ok(g.gather(w.reshaped_weight(name, &[rows, self.layer.hidden_size])?, ids)?)
        };
        let words = look_up("token_embd", self.vocab_size, batch.ids)?;
        let types = look_up("token_types", self.type_vocab_size, batch.types)?;
        let positions = look_up("position_embd", self.position_rows, batch.positions)?;
        self.layer.norm.forward(g, w, "token_embd_norm", g.add(g.add(words, types)?, positions)?)
    }

    fn classify(&self, g: &Builder, w: &Params, first: Value) -> Result<Value> {
        let size = self.layer.hidden_size;
        let pooled = Linear::new(size, size).with_bias(true).forward(g, w, "cls", first)?;
        let _scope = g.scope("cls.output");
        // A GGUF may store the one row as a vector.
        let weight = w.reshaped_weight("cls.output", &[1, size])?;
        let logits = g.matmul(g.unary(Unary::Tanh, pooled)?, weight)?;
        Ok(g.add(logits, w.bias("cls.output", &[1])?)?)
    }
}

fn activation(config: &ModelConfig) -> Result<Unary> {
    let key = key("hidden_act", "hidden_activation");
    match config.get(key)?.unwrap_or("gelu") {
        "gelu" => Ok(Unary::Gelu),
        "gelu_new" | "gelu_pytorch_tanh" => Ok(Unary::GeluTanh),
        "relu" => Ok(Unary::Relu),
        _ => Err(config.unsupported(key, &["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"])),
    }
}
