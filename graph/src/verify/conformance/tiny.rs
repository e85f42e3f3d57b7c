//! A tiny language model that needs no file.

use std::cell::RefCell;

use crate::decoder::{KvCacheShape, LOGITS, Step, TOKENS};
use crate::verify::random::{self, Rng};
use crate::{Attention, Builder, DType, Graph, Result, RopeStyle, Unary, Value, dims};

/// A Llama with seeded random weights, whose graph is as [`crate::decoder`] describes.
#[derive(Clone, Copy, Debug)]
pub struct TinyDecoder {
    pub seed: u64,
    /// The type of every matrix. `hidden_size`, `intermediate_size` and `heads * head_dim` must be
    /// whole blocks.
    pub weights: DType,
    pub layers: usize,
    pub vocabulary: usize,
    pub hidden_size: usize,
    /// The length of the vector inside the MLP.
    pub intermediate_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The window of every second layer.
    pub window: Option<usize>,
}

impl Default for TinyDecoder {
    fn default() -> Self {
        Self {
            seed: 1,
            weights: DType::F16,
            layers: 2,
            vocabulary: 101,
            hidden_size: 64,
            intermediate_size: 64,
            heads: 2,
            kv_heads: 1,
            head_dim: 32,
            window: Some(24),
        }
    }
}

impl TinyDecoder {
    /// Returns the whole graph, with the output [`LOGITS`].
    pub fn graph(&self, cache: KvCacheShape) -> Result<Graph> {
        let g = Builder::new();
        g.output(LOGITS, self.logits(&g, &Step::declare(&g, cache)?)?)?;
        Ok(g.finish())
    }

    /// Adds the model to a graph, and gives the logits of the wanted rows.
    pub fn logits(&self, g: &Builder, step: &Step) -> Result<Value> {
        let layers = TinyLayers { g, shape: self, rng: RefCell::new(Rng::with_seed(self.seed)) };
        let frequency = |i| 1e4_f64.powf(-2.0 * i as f64 / self.head_dim as f64);
        let frequencies: Vec<_> = (0..self.head_dim / 2).map(frequency).collect();
        let rotations = g.rotations(step.paging.positions, &frequencies, 1.0)?;
        let embedding = layers.weight(self.weights, &[self.vocabulary, self.hidden_size], 1.0)?;
        let mut x = g.gather(embedding, step.tokens)?;
        for layer in 0..self.layers {
            let _scope = g.layer(format!("block.{layer}"));
            let window = self.window.filter(|_| layer % 2 == 1);
            x = g.add(x, layers.attention(layers.norm(x)?, step, rotations, window)?)?;
            x = g.add(x, layers.mlp(layers.norm(x)?)?)?;
        }
        layers.linear(layers.norm(g.gather(x, step.wanted)?)?, [self.vocabulary, self.hidden_size])
    }
}

/// The layers of a [`TinyDecoder`], which draw their weights as they are added.
struct TinyLayers<'a> {
    g: &'a Builder,
    shape: &'a TinyDecoder,
    rng: RefCell<Rng>,
}

impl TinyLayers<'_> {
    fn attention(
        &self,
        x: Value,
        step: &Step,
        rotations: Value,
        window: Option<usize>,
    ) -> Result<Value> {
        let g = self.g;
        let &TinyDecoder { hidden_size, heads, kv_heads, head_dim, .. } = self.shape;
        let split = |heads| {
            g.reshape(
                self.linear(x, [heads * head_dim, hidden_size])?,
                dims![TOKENS, heads, head_dim],
            )
        };
        let [q, k, v] = [split(heads)?, split(kv_heads)?, split(kv_heads)?];
        let rope = |x| g.rope(x, rotations, RopeStyle::Halves);
        let settings = Attention::new((head_dim as f32).sqrt().recip()).with_window(window);
        let mixed = step.attend(g, [rope(q)?, rope(k)?, v], None, settings)?;
        self.linear(
            g.reshape(mixed, dims![TOKENS, heads * head_dim])?,
            [hidden_size, heads * head_dim],
        )
    }

    fn mlp(&self, x: Value) -> Result<Value> {
        let &TinyDecoder { hidden_size, intermediate_size, .. } = self.shape;
        let gate = self.g.unary(Unary::Silu, self.linear(x, [intermediate_size, hidden_size])?)?;
        self.linear(
            self.g.mul(gate, self.linear(x, [intermediate_size, hidden_size])?)?,
            [hidden_size, intermediate_size],
        )
    }

    fn norm(&self, x: Value) -> Result<Value> {
        self.g.rms_norm(x, self.weight(DType::F32, &[self.shape.hidden_size], 1.0)?, 1e-5)
    }

    fn linear(&self, x: Value, shape: [usize; 2]) -> Result<Value> {
        let scale = (shape[1] as f32).sqrt().recip();
        self.g.matmul(x, self.weight(self.shape.weights, &shape, scale)?)
    }

    fn weight(&self, dtype: DType, shape: &[usize], scale: f32) -> Result<Value> {
        let tensor = random::tensor(&mut self.rng.borrow_mut(), dtype, shape, scale)?;
        Ok(self.g.constant("weight", tensor))
    }
}
