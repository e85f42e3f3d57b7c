//! Sparse attention, in which an indexer chooses the blocks of positions that a token sees.

use strata_core::decoder::{BLOCK_POSITIONS, Blocks};
use strata_core::{Builder, Value};

use crate::error::Result;
use crate::families::common::limits::{MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS};
use crate::families::common::{ConfigKey, ModelConfig, gguf_key, json_key, key};
use crate::nn::{GatedAttention, Linear, Params, RmsNorm, StepContext, split_heads};

const MAX_BLOCK_SIZE: usize = 64;
/// The key for the number of tokens that the indexer chooses.
const BUDGET: ConfigKey = key("indexer_budget", "attention.indexer.top_k");
const RELEASED_BUDGET: usize = 2048;
const RELEASED_BLOCK_SIZE: usize = 4;

/// Gated attention in which a token sees the best few blocks, and the block that is not whole yet.
/// The indexer scores a block by a few small heads of its own, against the mean of the block's keys.
pub(super) struct SparseAttention {
    attention: GatedAttention,
    indexer_heads: usize,
    indexer_head_dim: usize,
    indexer_norm: RmsNorm,
    /// The number of positions in a block.
    block_size: usize,
    /// The number of blocks that a token sees.
    top_k: usize,
}

/// What the indexers of all layers share in one step.
pub(super) struct IndexerBlocks<'a> {
    blocks: Blocks<'a>,
    /// The rotations at the first position of each token's block.
    rotations: Value,
}

impl SparseAttention {
    /// Reads the indexer for `attention`. Its heads have the same kind of norm as `norm`.
    pub fn read(config: &ModelConfig, attention: GatedAttention, norm: RmsNorm) -> Result<Self> {
        config.expect(json_key("indexer_kv_heads"), 1)?;
        let block_size = match config.is_gguf() {
            true => gguf_block_size(config)?,
            false => config.require_size(json_key("indexer_compress_ratio"), MAX_BLOCK_SIZE)?,
        };
        let budget = config.require_size(BUDGET, MAX_CONTEXT)?;
        if !budget.is_multiple_of(block_size) {
            let name = config.name(BUDGET);
            let problem = format!("`{name}` = {budget} is not whole blocks of {block_size}");
            return Err(config.invalid(problem));
        }
        let heads = key("indexer_n_heads", "attention.indexer.head_count");
        let head_dim = key("indexer_head_dim", "attention.indexer.key_length");
        let indexer_heads = config.require_size(heads, MAX_HEADS)?;
        let indexer_head_dim = config.require_size(head_dim, MAX_HEAD_DIM)?;
        Ok(Self {
            attention,
            indexer_heads,
            indexer_head_dim,
            indexer_norm: norm.with_size(indexer_head_dim),
            block_size,
            top_k: budget / block_size,
        })
    }

    /// Adds the rotations of tokens and of blocks to `g`, before any layer, since all share them.
    pub fn blocks<'a>(&self, g: &Builder, context: &StepContext<'a>) -> Result<IndexerBlocks<'a>> {
        let rope = &self.attention.0.rope;
        context.rotations(g, rope)?;
        let blocks = Blocks::new(context.step, self.block_size)?;
        let rotations = match context.rotations_on_axes(g, rope, BLOCK_POSITIONS)? {
            Some(rotations) => rotations,
            None => blocks.rotations(g, &rope.frequencies, rope.scale as f32)?,
        };
        Ok(IndexerBlocks { blocks, rotations })
    }

    pub fn forward(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        context: &StepContext,
        shared: &IndexerBlocks,
    ) -> Result<Value> {
        self.attention.forward_with(g, w, x, context, |qkv| {
            let chosen = self.choose_blocks(g, w, x, context, shared)?;
            Ok(shared.blocks.attend(g, qkv, chosen, self.attention.0.scale)?)
        })
    }

    /// Adds the indexer to `g`, and returns the blocks that each token sees.
    fn choose_blocks(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        context: &StepContext,
        shared: &IndexerBlocks,
    ) -> Result<Value> {
        let Self { indexer_heads: heads, indexer_head_dim: head_dim, .. } = *self;
        let GatedAttention(attention) = &self.attention;
        let [q, k] =
            Linear::fused("indexer.qk_proj", attention.hidden_size, [heads * head_dim, head_dim]);
        let q = q.forward(g, w, "indexer.q_proj", x)?;
        let k = k.forward(g, w, "indexer.k_proj", x)?;

        let q = split_heads(g, q, heads, head_dim)?;
        let k = shared.blocks.mean(g, split_heads(g, k, 1, head_dim)?)?;
        let q = self.indexer_norm.forward(g, w, "indexer.q_norm", q)?;
        let k = self.indexer_norm.forward(g, w, "indexer.k_norm", k)?;
        let q = attention.rope.apply(g, q, context.rotations(g, &attention.rope)?)?;
        let k = attention.rope.apply(g, k, shared.rotations)?;
        Ok(shared.blocks.choose(g, q, k, self.top_k)?)
    }
}

/// Returns the block size from a GGUF's list with one for each layer. Under transformers 5 the
/// converter writes 0 for every layer, as if attention were dense. The model was trained sparse,
/// so any size that the file does give holds for all.
fn gguf_block_size(config: &ModelConfig) -> Result<usize> {
    const SIZES: &str = "attention.compress_ratios";
    let mut sizes: Vec<usize> = config.get(gguf_key(SIZES))?.unwrap_or_default();
    sizes.retain(|&size| size > 0);
    sizes.dedup();
    match sizes[..] {
        [size @ ..=MAX_BLOCK_SIZE] => Ok(size),
        [] if config.get(BUDGET)? == Some(RELEASED_BUDGET) => {
            let place = config.place();
            tracing::warn!(
                "{place}: `{SIZES}` is all 0; using Qwen3.8's blocks of {RELEASED_BLOCK_SIZE}"
            );
            Ok(RELEASED_BLOCK_SIZE)
        }
        [] => Err(config.invalid(format!(
            "`{SIZES}` gives no block length; convert the model again, under the transformers \
             version that llama.cpp's requirements name"
        ))),
        _ => {
            let known = format!("one length up to {MAX_BLOCK_SIZE}");
            Err(config.unsupported(gguf_key(SIZES), &[&known]))
        }
    }
}
