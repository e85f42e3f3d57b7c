//! The per-layer embedding. The rows that a token's n-grams hash to give a value, and a key for each
//! stream. A stream takes as much of the value as it agrees with its key.

use strata_core::decoder::{Step, TOKENS};
use strata_core::{Binary, Builder, DType, Reduce, Tensor, Unary, Value, dims};

use super::streams::Streams;
use super::table::{NgramHash, NgramTable};
use crate::error::Result;
use crate::families::hybrid::short_convolution;
use crate::families::params::Params;
use crate::formats::weights::Weights;
use crate::host_input::HOST_INPUT;

const GGUF_TABLE: &str = "per_layer_token_embd";

pub(super) struct Ngrams {
    pub layer: usize,
    /// The tokens in the longest.
    pub len: usize,
    /// Over all lengths. Each gives a token one row of the table.
    pub heads: usize,
    pub row_len: usize,
    pub taps: usize,
    pub boundary: u32,
    pub stored: Stored,
}

pub(super) enum Stored {
    /// In GGUF the hash's numbers are keys: its multipliers, and its heads' offsets and sizes.
    Whole([Vec<u64>; 3]),
    /// In safetensors they are tensors, and the table is cut into this many.
    InShards(usize),
}

impl Ngrams {
    pub fn add(
        &self,
        g: &Builder,
        w: &Params,
        streams: &Streams,
        x: Value,
        step: &Step,
    ) -> Result<Value> {
        let (found_len, wide) = (self.heads * self.row_len, streams.count * streams.width);
        let found = g.input(HOST_INPUT, DType::F32, dims![TOKENS, found_len])?;
        let keys = streams.apart(g, w.linear("ple_key", found, [wide, found_len], false)?)?;
        let value = w.linear("ple_value", found, [streams.width, found_len], false)?;

        let keys = streams.norm(g, w, "ple_norm_key", keys)?;
        let queries = streams.norm(g, w, "ple_norm_query", x)?;
        let scores = g.reduce(Reduce::Sum, g.mul(keys, queries)?, 2)?;
        let scores = g.mul(scores, g.scalar((streams.width as f32).sqrt().recip()))?;
        let shares = g.unary(Unary::Sigmoid, signed_root(g, scores)?)?;
        let taken = g.mul(shares, streams.as_one(g, value)?)?;

        let normed = streams.joined(g, streams.norm(g, w, "ple_norm_conv", taken)?)?;
        let recent =
            short_convolution(g, w, "ple_conv1d", normed, step, [wide, self.taps, self.len])?;
        Ok(g.add(x, g.add(taken, streams.apart(g, recent)?)?)?)
    }

    pub fn take_table(&self, weights: &mut Weights) -> Result<NgramTable> {
        let scope = format!("model.layers.{}.ple.ple_embedding", self.layer);
        let (names, [multipliers, offsets, sizes]) = match &self.stored {
            Stored::Whole(numbers) => (vec![format!("{GGUF_TABLE}.weight")], numbers.clone()),
            Stored::InShards(count) => {
                let mut take = |name, len| weights.take_integers(&format!("{scope}.{name}"), len);
                let numbers = [
                    take("layer_multipliers", self.len)?,
                    take("ngram_heads_offsets", self.heads)?,
                    take("ngram_heads_vocab_sizes", self.heads)?,
                ];
                (shard_names(weights, &format!("{scope}.ngram_embedding"), *count), numbers)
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
        weights.check_shape(name, shard.shape(), &[shard.spec().rows(), self.row_len])?;
        Ok(shard)
    }
}

/// `sign(x) * sqrt(|x|)`. The floor is transformers', and keeps 0 from becoming NaN.
fn signed_root(g: &Builder, x: Value) -> Result<Value> {
    let size = g.binary(Binary::Maximum, g.unary(Unary::Abs, x)?, g.scalar(1e-6))?;
    Ok(g.mul(x, g.unary(Unary::Rsqrt, size)?)?)
}

fn shard_names(weights: &Weights, table: &str, count: usize) -> Vec<String> {
    match format!("{table}.weight") {
        whole if weights.contains(&whole) => vec![whole],
        _ => (0..count).map(|index| format!("{table}.shard_{index}.weight")).collect(),
    }
}

/// A table of 8-bit floats comes with one.
fn take_scale(weights: &mut Weights) -> Result<f32> {
    let name = format!("{GGUF_TABLE}.scale");
    if !weights.contains(&name) {
        return Ok(1.0);
    }
    let scale = weights.get(&name, &[1])?.to_f32()[0];
    weights.take(&name).map(|_| scale)
}
