//! Reads the settings that Qwen3.8-Flash-Next has beyond those of the other hybrids.

use strata_core::Unary;

use super::FlashNext;
use super::ngrams::{Ngrams, Stored};
use super::streams::Streams;
use crate::error::Result;
use crate::families::hybrid::{Hybrid, Indexer};
use crate::families::llama::{MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH};
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

const MAX_STREAMS: usize = 64;
const MAX_BLOCK_LEN: usize = 64;
const MAX_NGRAM_LEN: usize = 16;
const MAX_SHARDS: usize = 1 << 16;
/// The released model's indexer chooses this many tokens, in blocks of this many.
const RELEASED: [usize; 2] = [2048, 4];

const GGUF_STREAMS: [&str; 2] = ["hyper_connection.count", "hyper_connection.low_rank"];
const GGUF_INDEXER: [&str; 3] =
    ["attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.top_k"];
const GGUF_BLOCK_LENS: &str = "attention.compress_ratios";
const GGUF_ROW_LEN: &str = "embedding_length_per_layer_input";
const GGUF_NGRAMS: &[&str] = &[
    "ple.conv_kernel",
    "ple.eos_token_id",
    "ple.head_offsets",
    "ple.head_vocab_sizes",
    "ple.heads_per_ngram",
    "ple.image_token_id",
    "ple.layer_multipliers",
    "ple.layers",
    "ple.ngram_size",
];

impl FlashNext {
    pub fn from_config(config: &Metadata) -> Result<Self> {
        let mut model = Hybrid::from_config(config, true, 1.0)?;
        model.normalize_shares(config.get("norm_topk_prob")?.unwrap_or(true));
        model.delta_net.output_gate = match config.get("output_gate_type")? {
            None | Some("silu") => Unary::Silu,
            Some("sigmoid") => Unary::Sigmoid,
            _ => return Err(config.unsupported("output_gate_type", &["sigmoid", "silu"])),
        };
        config.expect("indexer_kv_heads", 1)?;
        let block_len = config.require_size("indexer_compress_ratio", MAX_BLOCK_LEN)?;
        let keys = ["indexer_n_heads", "indexer_head_dim", "indexer_budget"];
        model.attention.indexer = Some(indexer(config, keys, block_len)?);
        let streams = streams(config, ["hc_count", "hc_lowrank"], &model)?;
        let layer = ngram_layer(config, "ple_layer_ids", 1, &model)?;
        let ngrams = layer.map(|layer| config_ngrams(config, layer, model.width)).transpose()?;
        Ok(Self { model, streams, ngrams })
    }

    pub fn from_gguf(keys: &Metadata, weights: &Weights) -> Result<Self> {
        let own = [&GGUF_STREAMS[..], &GGUF_INDEXER, &[GGUF_BLOCK_LENS, GGUF_ROW_LEN], GGUF_NGRAMS];
        let mut model = Hybrid::from_gguf("qwen4exp", &keys.without(&own.concat()), weights)?;
        model.delta_net.output_gate = Unary::Sigmoid;
        model.attention.indexer = Some(indexer(keys, GGUF_INDEXER, gguf_block_len(keys)?)?);
        let streams = streams(keys, GGUF_STREAMS, &model)?;
        let layer = ngram_layer(keys, "ple.layers", 0, &model)?;
        let ngrams = layer.map(|layer| gguf_ngrams(keys, layer)).transpose()?;
        Ok(Self { model, streams, ngrams })
    }
}

fn streams(source: &Metadata, [count, rank]: [&str; 2], model: &Hybrid) -> Result<Streams> {
    Ok(Streams {
        count: source.require_size(count, MAX_STREAMS)?,
        width: model.width,
        rank: source.require_size(rank, MAX_WIDTH)?,
        eps: model.eps,
    })
}

fn indexer(
    source: &Metadata,
    [heads, len, budget]: [&str; 3],
    block_len: usize,
) -> Result<Indexer> {
    let tokens = source.require_size(budget, MAX_CONTEXT)?;
    if !tokens.is_multiple_of(block_len) {
        let problem = format!("`{budget}` = {tokens} is not whole blocks of {block_len}");
        return Err(source.invalid(problem));
    }
    Ok(Indexer {
        heads: source.require_size(heads, MAX_HEADS)?,
        head_dim: source.require_size(len, MAX_HEAD_DIM)?,
        block_len,
        chosen: tokens / block_len,
    })
}

/// Under transformers 5 the converter writes 0 for every layer, as if attention were dense. The
/// model was trained sparse, so any length that the file does give holds for all.
fn gguf_block_len(keys: &Metadata) -> Result<usize> {
    let mut lens: Vec<usize> = keys.get(GGUF_BLOCK_LENS)?.unwrap_or_default();
    lens.retain(|&len| len > 0);
    lens.dedup();
    match (&lens[..], RELEASED) {
        (&[len @ ..=MAX_BLOCK_LEN], _) => Ok(len),
        ([], [tokens, len]) if keys.get(GGUF_INDEXER[2])? == Some(tokens) => {
            let place = &keys.place;
            tracing::warn!(
                "{place}: `{GGUF_BLOCK_LENS}` is all 0; using Qwen3.8's blocks of {len}"
            );
            Ok(len)
        }
        ([], _) => Err(keys.invalid(format!(
            "`{GGUF_BLOCK_LENS}` gives no block length; convert the model again, under the \
             transformers version that llama.cpp's requirements name"
        ))),
        _ => {
            Err(keys.unsupported(GGUF_BLOCK_LENS, &[&format!("one length up to {MAX_BLOCK_LEN}")]))
        }
    }
}

/// `first` is the number by which the file knows layer 0.
fn ngram_layer(
    source: &Metadata,
    key: &str,
    first: usize,
    model: &Hybrid,
) -> Result<Option<usize>> {
    let layers = first..first + model.hyperparameters.layers;
    match source.get::<Vec<usize>>(key)?.unwrap_or_default()[..] {
        [] => Ok(None),
        [layer] if layers.contains(&layer) => Ok(Some(layer - first)),
        _ => Err(source.unsupported(key, &["one of the model's layers"])),
    }
}

/// The longest n-gram, and the heads of all lengths together.
fn ngram_sizes(source: &Metadata, [len_key, heads_key]: [&str; 2]) -> Result<[usize; 2]> {
    match source.size(len_key, MAX_NGRAM_LEN)?.unwrap_or(3) {
        1 => Err(source.unsupported(len_key, &[&format!("2 to {MAX_NGRAM_LEN}")])),
        len => Ok([len, (len - 1) * source.size(heads_key, MAX_HEADS)?.unwrap_or(8)]),
    }
}

fn config_ngrams(config: &Metadata, layer: usize, width: usize) -> Result<Ngrams> {
    let [len, heads] = ngram_sizes(config, ["ngram_size", "heads_per_ngram"])?;
    let boundary = config.token_ids("eos_token_id")?.first().copied();
    Ok(Ngrams {
        layer,
        len,
        heads,
        row_len: config.size("ple_embed_dim", MAX_WIDTH)?.unwrap_or(width) / heads,
        taps: Hybrid::taps(config, "ple_conv_kernel_size")?,
        boundary: boundary.ok_or_else(|| config.missing("eos_token_id"))?,
        stored: Stored::InShards(config.size("split_ngram_parts", MAX_SHARDS)?.unwrap_or(512)),
    })
}

fn gguf_ngrams(keys: &Metadata, layer: usize) -> Result<Ngrams> {
    let [len, heads] = ngram_sizes(keys, ["ple.ngram_size", "ple.heads_per_ngram"])?;
    let list = |key, len| match keys.require::<Vec<u64>>(key)? {
        list if list.len() == len => Ok(list),
        list => Err(keys.invalid(format!("`{key}` has {} numbers; expected {len}", list.len()))),
    };
    Ok(Ngrams {
        layer,
        len,
        heads,
        row_len: keys.require_size(GGUF_ROW_LEN, MAX_WIDTH)?,
        taps: Hybrid::taps(keys, "ple.conv_kernel")?,
        boundary: keys.require("ple.eos_token_id")?,
        stored: Stored::Whole([
            list("ple.layer_multipliers", len)?,
            list("ple.head_offsets", heads)?,
            list("ple.head_vocab_sizes", heads)?,
        ]),
    })
}
