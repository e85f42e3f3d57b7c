//! Attention whose output is gated element by element. With an indexer it is sparse: a token sees
//! the best few blocks of positions, and the block that is not whole yet.

use strata_core::decoder::{Blocks, Step, TOKENS};
use strata_core::{Attention, Builder, RopeStyle, Unary, Value, dims};

use super::{centred_norm, in_heads};
use crate::error::Result;
use crate::families::params::Params;
use crate::families::rope::Rope;

#[derive(Clone)]
pub(in crate::families) struct GatedAttention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// It turns the start of each head.
    pub rope: Rope,
    pub indexer: Option<Indexer>,
}

/// Scores a block by a few small heads of its own, against the mean of the block's keys.
#[derive(Clone, Copy)]
pub(in crate::families) struct Indexer {
    pub heads: usize,
    pub head_dim: usize,
    pub block_len: usize,
    /// How many blocks a token sees.
    pub chosen: usize,
}

/// What every layer needs to know of the tokens in a step.
pub(in crate::families) struct Rows<'a> {
    pub step: &'a Step,
    rotations: Value,
    /// For an indexer: the blocks, and the rotations at the start of each row's.
    blocks: Option<(Blocks<'a>, Value)>,
}

impl GatedAttention {
    pub fn rows<'a>(&self, g: &Builder, step: &'a Step) -> Result<Rows<'a>> {
        let (frequencies, scale) = (&self.rope.frequencies, self.rope.scale as f32);
        let rotations = g.rotations(step.paging.positions, frequencies, scale)?;
        let blocks = self.indexer.map(|indexer| -> Result<_> {
            let blocks = Blocks::new(step, indexer.block_len)?;
            Ok((blocks, blocks.rotations(g, frequencies, scale)?))
        });
        Ok(Rows { step, rotations, blocks: blocks.transpose()? })
    }

    pub(super) fn mix(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        rows: &Rows,
        width: usize,
        eps: f32,
    ) -> Result<Value> {
        let Self { heads, kv_heads, head_dim: len, .. } = *self;
        let (joined, kv) = (heads * len, kv_heads * len);
        let parts = [("attn_q", 2 * joined), ("attn_k", kv), ("attn_v", kv)];
        let [q_and_gate, k, v] = w.linears("attn_qkv", x, parts, width)?;
        let q_and_gate = in_heads(g, q_and_gate, heads, 2 * len)?;
        let (k, v) = (in_heads(g, k, kv_heads, len)?, in_heads(g, v, kv_heads, len)?);
        let q = centred_norm(g, w, "attn_q_norm", g.slice(q_and_gate, 2, 0..len)?, len, eps)?;
        let k = centred_norm(g, w, "attn_k_norm", k, len, eps)?;
        let qkv = [turn(g, q, rows.rotations)?, turn(g, k, rows.rotations)?, v];

        let scale = (len as f32).sqrt().recip();
        let seen = match self.indexer.zip(rows.blocks) {
            None => rows.step.attend(g, qkv, None, Attention { scale, window: None })?,
            Some((indexer, (blocks, at_blocks))) => {
                let [q, k] = indexer.queries_and_keys(g, w, x, &blocks, width, eps)?;
                let (q, k) = (turn(g, q, rows.rotations)?, turn(g, k, at_blocks)?);
                blocks.attend(g, qkv, blocks.choose(g, q, k, indexer.chosen)?, scale)?
            }
        };
        let gate = g.unary(Unary::Sigmoid, g.slice(q_and_gate, 2, len..2 * len)?)?;
        let gated = g.reshape(g.mul(seen, gate)?, dims![TOKENS, joined])?;
        w.linear("attn_output", gated, [width, joined], false)
    }
}

impl Indexer {
    /// Each token's queries, and the key of its block so far, before they are turned.
    fn queries_and_keys(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        blocks: &Blocks,
        width: usize,
        eps: f32,
    ) -> Result<[Value; 2]> {
        let Self { heads, head_dim: len, .. } = *self;
        let parts = [("indexer.q_proj", heads * len), ("indexer.k_proj", len)];
        let [q, k] = w.linears("indexer.qk_proj", x, parts, width)?;
        let (q, k) = (in_heads(g, q, heads, len)?, blocks.mean(g, in_heads(g, k, 1, len)?)?);
        Ok([
            centred_norm(g, w, "indexer.q_norm", q, len, eps)?,
            centred_norm(g, w, "indexer.k_norm", k, len, eps)?,
        ])
    }
}

fn turn(g: &Builder, x: Value, rotations: Value) -> Result<Value> {
    Ok(g.rope(x, rotations, RopeStyle::Halves)?)
}
