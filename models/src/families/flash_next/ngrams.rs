//! The embedding of hashed n-grams, which the model's files call the per-layer embedding (`ple`).

use strata_core::decoder::TOKENS;
use strata_core::{Binary, Builder, DType, Reduce, Tensor, Unary, Value, dims};

use super::hyper_connections::HyperConnections;
use super::table::{NgramHash, NgramTable};
use crate::error::Result;
use crate::families::common::limits::{MAX_HEADS, MAX_SIZE};
use crate::families::common::{ModelConfig, gguf_key, json_key, key};
use crate::formats::weights::Weights;
use crate::host_input::HOST_INPUT;
use crate::nn::{CausalConv1d, Linear, Params, StepContext};

const MAX_NGRAM_SIZE: usize = 16;
const MAX_SHARDS: usize = 1 << 16;
const GGUF_TABLE: &str = "per_layer_token_embd";
const GGUF_HEAD_DIM: &str = "embedding_length_per_layer_input";
/// The GGUF keys that are accepted even in a model in which no layer has the embedding.
const GGUF_KEYS: &[&str] = &[
    GGUF_HEAD_DIM,
    "ple.conv_kernel",
    "ple.eos_token_id",
    "ple.head_offsets",
    "ple.head_vocab_sizes",
    "ple.heads_per_ngram",
    "ple.image_token_id",
    "ple.layer_multipliers",
    "ple.ngram_size",
];

/// An embedding of a token's n-grams. The rows of the table that they hash to give a value, and a
/// key for each residual stream. The more a stream agrees with its key, the more of the value it adds.
pub(super) struct NgramEmbedding {
    /// The index of the layer that starts with it.
    pub layer: usize,
    /// The number of tokens in the longest n-gram.
    ngram_size: usize,
    /// The number of hash heads over all n-gram lengths. Each gives a token one row of the table.
    num_heads: usize,
    /// The length of a row of the table.
    head_dim: usize,
    conv_kernel_size: usize,
    /// The token past which no n-gram reaches.
    boundary: u32,
    layout: TableLayout,
}

/// How a file stores the table, and the numbers of its hash function.
enum TableLayout {
    /// The table is one tensor. These are the hash's multipliers, and its heads' offsets and sizes.
    Gguf([Vec<u64>; 3]),
    /// Those numbers are tensors, and the table is cut into shards.
    Safetensors { num_shards: usize },
}

impl NgramEmbedding {
    /// Reads the embedding, or returns `None` if no layer has one.
    pub fn read(config: &ModelConfig) -> Result<Option<Self>> {
        config.ignore_gguf_keys(GGUF_KEYS);
        let Some(layer) = read_layer(config)? else { return Ok(None) };
        let size_key = key("ngram_size", "ple.ngram_size");
        let ngram_size = config.size(size_key, MAX_NGRAM_SIZE)?.unwrap_or(3);
        if ngram_size == 1 {
            return Err(config.unsupported(size_key, &[&format!("2 to {MAX_NGRAM_SIZE}")]));
        }
        let heads_per_ngram =
            config.size(key("heads_per_ngram", "ple.heads_per_ngram"), MAX_HEADS)?;
        let num_heads = (ngram_size - 1) * heads_per_ngram.unwrap_or(8);
        let head_dim = if config.is_gguf() {
            config.require_size(gguf_key(GGUF_HEAD_DIM), MAX_SIZE)?
        } else {
            config.size(json_key("ple_embed_dim"), MAX_SIZE)?.unwrap_or(config.hidden_size)
                / num_heads
        };
        let conv_kernel_size =
            config.conv_kernel_size(key("ple_conv_kernel_size", "ple.conv_kernel"))?;
        let eos = key("eos_token_id", "ple.eos_token_id");
        let boundary = *config.token_ids(eos)?.first().ok_or_else(|| config.missing(eos))?;
        let layout = TableLayout::read(config, ngram_size, num_heads)?;
        Ok(Some(Self {
            layer,
            ngram_size,
            num_heads,
            head_dim,
            conv_kernel_size,
            boundary,
            layout,
        }))
    }

    /// Returns the streams `x` with the embedding added.
    pub fn forward(
        &self,
        g: &Builder,
        w: &Params,
        streams: &HyperConnections,
        x: Value,
        context: &StepContext,
    ) -> Result<Value> {
        let size = self.num_heads * self.head_dim;
        let rows = g.input(HOST_INPUT, DType::F32, dims![TOKENS, size])?;
        let keys = Linear::new(size, streams.total_size()).forward(g, w, "ple_key", rows)?;
        let keys = streams.unflatten(g, keys)?;
        let value = Linear::new(size, streams.hidden_size).forward(g, w, "ple_value", rows)?;

        let keys = streams.normalize(g, w, "ple_norm_key", keys)?;
        let queries = streams.normalize(g, w, "ple_norm_query", x)?;
        let scores = g.reduce(Reduce::Sum, g.mul(keys, queries)?, 2)?;
        let scores = g.mul(scores, g.scalar((streams.hidden_size as f32).sqrt().recip()))?;
        let gates = g.unary(Unary::Sigmoid, signed_sqrt(g, scores)?)?;
        let gated = g.mul(gates, streams.unsqueeze(g, value)?)?;

        let normed = streams.flatten(g, streams.normalize(g, w, "ple_norm_conv", gated)?)?;
        let mut conv = CausalConv1d::new(streams.total_size(), self.conv_kernel_size);
        conv.dilation = self.ngram_size;
        let convolved = conv.forward(g, w, "ple_conv1d", normed, context)?;
        Ok(g.add(x, g.add(gated, streams.unflatten(g, convolved)?)?)?)
    }

    /// Takes the table out of `weights`, to be looked up on the host.
    pub fn take_table(&self, weights: &mut Weights) -> Result<NgramTable> {
        let scope = format!("model.layers.{}.ple.ple_embedding", self.layer);
        let (names, [multipliers, offsets, sizes]) = match &self.layout {
            TableLayout::Gguf(numbers) => (vec![format!("{GGUF_TABLE}.weight")], numbers.clone()),
            TableLayout::Safetensors { num_shards } => {
                let mut take = |name, len| weights.take_integers(&format!("{scope}.{name}"), len);
                let numbers = [
                    take("layer_multipliers", self.ngram_size)?,
                    take("ngram_heads_offsets", self.num_heads)?,
                    take("ngram_heads_vocab_sizes", self.num_heads)?,
                ];
                (shard_names(weights, &format!("{scope}.ngram_embedding"), *num_shards), numbers)
            }
        };
        let heads = offsets.into_iter().zip(sizes).map(|(first, n)| first..first.saturating_add(n));
        let hash = NgramHash { multipliers, heads: heads.collect(), boundary: self.boundary };
        let shards = names.iter().map(|name| self.take_shard(weights, name));
        let shards = shards.collect::<Result<_>>()?;
        let scale = take_scale(weights)?;
        NgramTable::new(&weights.place, hash, shards, scale)
    }

    fn take_shard(&self, weights: &mut Weights, name: &str) -> Result<Tensor> {
        let shard = weights.take(name)?;
        weights.check_shape(name, shard.shape(), &[shard.spec().rows(), self.head_dim])?;
        Ok(shard)
    }
}

impl TableLayout {
    fn read(config: &ModelConfig, ngram_size: usize, num_heads: usize) -> Result<Self> {
        if !config.is_gguf() {
            let num_shards = config.size(json_key("split_ngram_parts"), MAX_SHARDS)?.unwrap_or(512);
            return Ok(Self::Safetensors { num_shards });
        }
        let list = |name, len| match config.require::<Vec<u64>>(gguf_key(name))? {
            list if list.len() == len => Ok(list),
            list => {
                Err(config.invalid(format!("`{name}` has {} numbers; expected {len}", list.len())))
            }
        };
        Ok(Self::Gguf([
            list("ple.layer_multipliers", ngram_size)?,
            list("ple.head_offsets", num_heads)?,
            list("ple.head_vocab_sizes", num_heads)?,
        ]))
    }
}

/// Returns the index of the layer that has the embedding. A config.json counts layers from 1.
fn read_layer(config: &ModelConfig) -> Result<Option<usize>> {
    let key = key("ple_layer_ids", "ple.layers");
    let first = if config.is_gguf() { 0 } else { 1 };
    match config.get::<Vec<usize>>(key)?.unwrap_or_default()[..] {
        [] => Ok(None),
        [layer] if (first..first + config.num_layers).contains(&layer) => Ok(Some(layer - first)),
        _ => Err(config.unsupported(key, &["one of the model's layers"])),
    }
}

/// Returns `sign(x) * sqrt(|x|)`. The floor is transformers', and keeps 0 from becoming NaN.
fn signed_sqrt(g: &Builder, x: Value) -> Result<Value> {
    let magnitude = g.binary(Binary::Maximum, g.unary(Unary::Abs, x)?, g.scalar(1e-6))?;
    Ok(g.mul(x, g.unary(Unary::Rsqrt, magnitude)?)?)
}

/// Returns the names of the table's tensors in safetensors, where it may also be in one piece.
fn shard_names(weights: &Weights, table: &str, count: usize) -> Vec<String> {
    match format!("{table}.weight") {
        whole if weights.contains(&whole) => vec![whole],
        _ => (0..count).map(|index| format!("{table}.shard_{index}.weight")).collect(),
    }
}

/// Takes out the factor that a table of 8-bit floats comes with. It is 1 for any other table.
fn take_scale(weights: &mut Weights) -> Result<f32> {
    let name = format!("{GGUF_TABLE}.scale");
    if !weights.contains(&name) {
        return Ok(1.0);
    }
    let scale = weights.get(&name, &[1])?.to_f32()[0];
    weights.take(&name).map(|_| scale)
}
