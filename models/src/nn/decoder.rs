//! A decoder-only language model, described layer by layer.

use std::sync::Arc;

use strata_core::decoder::Step;
use strata_core::{Builder, Unary, Value};

use super::linear::Linear;
use super::lora::adapt_embedding;
use super::module::{Module, SequenceModule, StepContext};
use super::norm::RmsNorm;
use super::params::Params;
use super::rope::Rope;
use crate::error::Result;

/// A decoder-only language model: an embedding, a list of layers, the norm `output_norm`, and a
/// head. Each layer may differ from the others, and reads the tensors under `blk.INDEX.`.
///
/// ```
/// use strata_core::decoder::Step;
/// use strata_core::{Builder, Value};
/// use strata_models::nn::{Decoder, DecoderLayer, Mlp, Params, RmsNorm, Rope, SelfAttention};
///
/// /// Twelve layers, of which every other one has a sliding window.
/// fn logits(g: &Builder, w: &Params, step: &Step) -> strata_models::Result<Value> {
///     let norm = RmsNorm::new(768, 1e-5);
///     let attention = SelfAttention::new(768, 12, 4, 64, Rope::new(10_000.0, 64));
///     let layers = [Some(128), None].into_iter().cycle().take(12).map(|window| {
///         DecoderLayer::new(norm, attention.with_window(window), Mlp::new(768, 2048))
///     });
///     Decoder::new(32_000, norm, layers).forward(g, w, step)
/// }
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct Decoder {
    /// The table from token ids to the first layer's input.
    pub embedding: TokenEmbedding,
    /// The layers in order. Each is a [`DecoderLayer`], or a block of your own.
    pub layers: Vec<Arc<dyn SequenceModule>>,
    /// The norm after the last layer.
    pub norm: RmsNorm,
    /// The name of that norm.
    pub norm_name: &'static str,
    /// The projection to logits.
    pub head: LmHead,
}

impl Decoder {
    /// Returns a decoder whose `hidden_size` is the size of `norm`.
    pub fn new<L: SequenceModule + 'static>(
        vocab_size: usize,
        norm: RmsNorm,
        layers: impl IntoIterator<Item = L>,
    ) -> Self {
        Self {
            embedding: TokenEmbedding::new(vocab_size, norm.size),
            layers: layers.into_iter().map(|layer| Arc::new(layer) as _).collect(),
            norm,
            norm_name: "output_norm",
            head: LmHead::new(norm.size, vocab_size),
        }
    }

    /// Adds the model to `g`, and returns the logits of the wanted tokens: `[wanted, vocab_size]`.
    pub fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Value> {
        self.logits(g, w, self.hidden_states(g, w, step)?, step)
    }

    /// Adds the embedding and the layers, and returns the last layer's output for all tokens.
    pub fn hidden_states(&self, g: &Builder, w: &Params, step: &Step) -> Result<Value> {
        let context = StepContext::new(step);
        // Layers share the rotations, so those must not belong to the first layer that needs them.
        for rope in self.layers.iter().filter_map(|layer| layer.rope()) {
            context.rotations(g, rope)?;
        }
        let mut x = step.with_image_embeddings(g, self.embedding.forward(g, w, step.tokens)?)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let _scope = g.layer(format!("block.{index}"));
            x = layer.forward(g, &w.layer(index), x, &context)?;
        }
        Ok(x)
    }

    /// Adds the norm and the head for the wanted tokens of `x`, the result of [`Self::hidden_states`].
    pub fn logits(&self, g: &Builder, w: &Params, x: Value, step: &Step) -> Result<Value> {
        let x = self.norm.forward(g, w, self.norm_name, g.gather(x, step.wanted)?)?;
        self.head.forward(g, w, x)
    }
}

/// A pre-norm transformer block (arXiv:2002.04745): `x += attention(norm(x))`, and then
/// `x += mlp(norm(x))`. Its norms read `attn_norm` and `ffn_norm`. [`Decoder`] has an example.
#[derive(Clone)]
#[non_exhaustive]
pub struct DecoderLayer {
    /// The kind of norm that comes before each of the two parts.
    pub norm: RmsNorm,
    /// The part that reads earlier tokens, which may also be a recurrent layer.
    pub attention: Arc<dyn SequenceModule>,
    /// The part that transforms each token, which may also be a mixture of experts.
    pub mlp: Arc<dyn Module>,
    /// The name of the norm before the MLP.
    pub mlp_norm_name: &'static str,
    /// A factor on what each part adds to `x`.
    pub residual_scale: f32,
}

impl DecoderLayer {
    /// Returns a block that adds each part's result as it is.
    pub fn new(
        norm: RmsNorm,
        attention: impl SequenceModule + 'static,
        mlp: impl Module + 'static,
    ) -> Self {
        Self {
            norm,
            attention: Arc::new(attention),
            mlp: Arc::new(mlp),
            mlp_norm_name: "ffn_norm",
            residual_scale: 1.0,
        }
    }
}

impl SequenceModule for DecoderLayer {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let h = self.norm.forward(g, w, "attn_norm", x)?;
        let h = self.attention.forward(g, w, h, context)?;
        let x = g.add(x, scaled(g, h, self.residual_scale)?)?;

        let h = self.norm.forward(g, w, self.mlp_norm_name, x)?;
        let h = self.mlp.forward(g, w, h)?;
        Ok(g.add(x, scaled(g, h, self.residual_scale)?)?)
    }

    fn rope(&self) -> Option<&Rope> {
        self.attention.rope()
    }
}

/// The table from token ids to vectors. It reads `token_embd.weight` `[vocab_size, hidden_size]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TokenEmbedding {
    /// The number of rows.
    pub vocab_size: usize,
    /// The length of each row.
    pub hidden_size: usize,
    /// A factor on the rows.
    pub scale: f32,
    /// If set, the rows then go through an RMS norm that has this `eps` and no weight.
    pub norm_eps: Option<f32>,
}

impl TokenEmbedding {
    /// Returns an embedding whose rows are used as they are.
    pub fn new(vocab_size: usize, hidden_size: usize) -> Self {
        Self { vocab_size, hidden_size, scale: 1.0, norm_eps: None }
    }

    /// Adds the lookup of `ids [tokens]` to `g`.
    pub fn forward(&self, g: &Builder, w: &Params, ids: Value) -> Result<Value> {
        let shape = [self.vocab_size, self.hidden_size];
        let rows = g.gather(w.weight("token_embd", &shape)?, ids)?;
        let rows = scaled(g, adapt_embedding(g, w, "token_embd", shape, [ids, rows])?, self.scale)?;
        let norm = self.norm_eps.map(|eps| RmsNorm::new(self.hidden_size, eps));
        norm.map_or(Ok(rows), |norm| norm.unweighted(g, rows))
    }
}

/// The projection from hidden states to logits. It reads the [`Linear`] layer `output`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LmHead {
    /// The length of a token's input.
    pub hidden_size: usize,
    /// The number of logits for each token.
    pub vocab_size: usize,
    /// Whether the embedding's table serves as the matrix where there is no `output.weight`
    /// (arXiv:1608.05859).
    pub tied: bool,
    /// Whether `output.bias` is added.
    pub bias: bool,
    /// A factor on the logits.
    pub scale: f32,
    /// If set, each logit `x` then becomes `soft_cap * tanh(x / soft_cap)` (arXiv:2408.00118).
    pub soft_cap: Option<f32>,
}

impl LmHead {
    /// Returns a head that may be tied, and has no bias.
    pub fn new(hidden_size: usize, vocab_size: usize) -> Self {
        Self { hidden_size, vocab_size, tied: true, bias: false, scale: 1.0, soft_cap: None }
    }

    /// Adds the projection of `x [rows, hidden_size]` to `g`.
    pub fn forward(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let name = if self.tied && !w.has_weight("output") { "token_embd" } else { "output" };
        let mut logits = Linear::new(self.hidden_size, self.vocab_size).forward(g, w, name, x)?;
        if self.bias {
            logits = g.add(logits, w.bias("output", &[self.vocab_size])?)?;
        }
        let Some(cap) = self.soft_cap else { return scaled(g, logits, self.scale) };
        scaled(g, g.unary(Unary::Tanh, scaled(g, logits, self.scale / cap)?)?, cap)
    }
}

/// Multiplies `x` by `factor`. A factor of 1 adds no node.
pub(super) fn scaled(g: &Builder, x: Value, factor: f32) -> Result<Value> {
    Ok(if factor == 1.0 { x } else { g.mul(x, g.scalar(factor))? })
}
