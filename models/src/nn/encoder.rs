//! The layers of a bidirectional encoder, for a batch of inputs that share one token axis.

use strata_core::decoder::TOKENS;
use strata_core::{Attention, Builder, DType, Paging, Unary, Value, dims};

use super::attention::split_heads;
use super::linear::Linear;
use super::norm::LayerNorm;
use super::params::Params;
use crate::error::Result;

/// The limits of a batch, which fix the size of its keys and values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchShape {
    /// The most tokens in one input.
    pub input_tokens: usize,
    /// The most tokens in all inputs together.
    pub tokens: usize,
    pub inputs: usize,
    pub page_size: usize,
}

impl BatchShape {
    pub fn pages_per_input(&self) -> usize {
        self.input_tokens.div_ceil(self.page_size)
    }

    /// Returns the slots for keys. Each input starts a page of its own.
    fn slots(&self) -> usize {
        (self.tokens.div_ceil(self.page_size) + self.inputs) * self.page_size
    }
}

/// The graph's inputs for a batch. All but `first_rows` and the page table are ids `[tokens]`.
///
/// Paged attention shows a row its own sequence up to a position. Here that position is always the
/// last one of the row's input, so a row sees all of its input and nothing of any other.
pub(crate) struct EncoderBatch {
    pub ids: Value,
    /// The segment of each token: 0, or 1 for the second text of a pair.
    pub types: Value,
    /// Each token's row in the table of position embeddings.
    pub positions: Value,
    /// The row of each input's first token: `[inputs]`.
    pub first_rows: Value,
    slots: Value,
    paging: Paging,
    shape: BatchShape,
}

impl EncoderBatch {
    pub const IDS: &str = "ids";
    pub const TYPES: &str = "types";
    pub const POSITIONS: &str = "positions";
    pub const FIRST_ROWS: &str = "first_rows";
    pub const SLOTS: &str = "slots";
    pub const LAST_POSITIONS: &str = "last_positions";
    pub const SEQUENCES: &str = "sequences";
    pub const PAGES: &str = "pages";

    /// Adds the inputs to `g`.
    pub fn declare(g: &Builder, shape: BatchShape) -> Result<Self> {
        let per_token = |name: &str| g.input(name, DType::U32, dims![TOKENS]);
        let table = dims![shape.inputs, shape.pages_per_input()];
        Ok(Self {
            ids: per_token(Self::IDS)?,
            types: per_token(Self::TYPES)?,
            positions: per_token(Self::POSITIONS)?,
            first_rows: g.input(Self::FIRST_ROWS, DType::U32, dims![shape.inputs])?,
            slots: per_token(Self::SLOTS)?,
            paging: Paging {
                positions: per_token(Self::LAST_POSITIONS)?,
                sequences: per_token(Self::SEQUENCES)?,
                pages: g.input(Self::PAGES, DType::U32, table)?,
                page_size: shape.page_size,
            },
            shape,
        })
    }
}

/// A Transformer encoder block (arXiv:1706.03762): attention in both directions and then an MLP,
/// each followed by a residual connection and a norm.
///
/// It reads the [`Linear`] layers `attn_q`, `attn_k`, `attn_v`, `attn_output`, `ffn_up` and
/// `ffn_down`, all with biases, and the norms `attn_output_norm` and `layer_output_norm`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EncoderLayer {
    pub hidden_size: usize,
    pub num_heads: usize,
    pub intermediate_size: usize,
    pub activation: Unary,
    pub norm: LayerNorm,
}

impl EncoderLayer {
    /// Adds the block to `g`. Both `x` and the result are `[tokens, hidden_size]`.
    pub fn forward(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        batch: &EncoderBatch,
    ) -> Result<Value> {
        let attended = self.attention(g, w, x, batch)?;
        let x = self.norm.forward(g, w, "attn_output_norm", g.add(x, attended)?)?;
        self.norm.forward(g, w, "layer_output_norm", g.add(x, self.mlp(g, w, x)?)?)
    }

    fn attention(&self, g: &Builder, w: &Params, x: Value, batch: &EncoderBatch) -> Result<Value> {
        let Self { hidden_size, num_heads, .. } = *self;
        let head_dim = hidden_size / num_heads;
        let heads = |linear: Linear, name: &str| {
            split_heads(g, linear.with_bias(true).forward(g, w, name, x)?, num_heads, head_dim)
        };
        let stored = |name: &str, entries: Value| {
            let state = g.state(name, DType::F32, &[batch.shape.slots(), num_heads, head_dim])?;
            g.scatter(state, entries, batch.slots)
        };
        let [q, k, v] = Linear::fused("attn_qkv", hidden_size, [hidden_size; 3]);
        let q = heads(q, "attn_q")?;
        let k = heads(k, "attn_k")?;
        let v = heads(v, "attn_v")?;
        let qkv = [q, stored("keys", k)?, stored("values", v)?];
        let settings = Attention::new((head_dim as f32).sqrt().recip());
        let attended = g.paged_attention(qkv, batch.paging, None, settings)?;
        let attended = g.reshape(attended, dims![TOKENS, hidden_size])?;
        Linear::new(hidden_size, hidden_size).with_bias(true).forward(g, w, "attn_output", attended)
    }

    fn mlp(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let up = Linear::new(self.hidden_size, self.intermediate_size).with_bias(true);
        let down = Linear::new(self.intermediate_size, self.hidden_size).with_bias(true);
        down.forward(g, w, "ffn_down", g.unary(self.activation, up.forward(g, w, "ffn_up", x)?)?)
    }
}
