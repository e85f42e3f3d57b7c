//! Hyper-connections, which take the place of residual connections.

use strata_core::{Builder, Dim, Reduce, Tensor, Unary, Value, dims};

use crate::error::Result;
use crate::families::common::limits::MAX_SIZE;
use crate::families::common::{ModelConfig, key};
use crate::nn::{Linear, Params, RmsNorm};

const MAX_STREAMS: usize = 64;

/// Hyper-connections (arXiv:2409.19606). The residual is `[rows, num_streams, hidden_size]`. A layer
/// reads a gated mean of the streams, and adds its result to each with a weight that depends on all.
pub(super) struct HyperConnections {
    pub num_streams: usize,
    pub hidden_size: usize,
    /// The rank of the projection that gives the gates.
    rank: usize,
    norm: RmsNorm,
}

impl HyperConnections {
    pub fn read(config: &ModelConfig, norm: RmsNorm) -> Result<Self> {
        Ok(Self {
            num_streams: config
                .require_size(key("hc_count", "hyper_connection.count"), MAX_STREAMS)?,
            hidden_size: config.hidden_size,
            rank: config.require_size(key("hc_lowrank", "hyper_connection.low_rank"), MAX_SIZE)?,
            norm,
        })
    }

    /// Returns the length of all streams of a token together.
    pub fn total_size(&self) -> usize {
        self.num_streams * self.hidden_size
    }

    /// Returns the streams `x` with the result of `layer` added.
    pub fn residual(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        x: Value,
        layer: impl FnOnce(Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = self.flatten(g, self.normalize(g, w, &format!("{name}_norm"), x)?)?;
        let sizes = [self.rank, self.num_streams];
        let [down, inject] =
            Linear::fused(&format!("{name}_down_inject"), self.total_size(), sizes);
        let low_rank = down.forward(g, w, &format!("{name}_down"), normed)?;
        let weights = inject.forward(g, w, &format!("{name}_inject"), normed)?;
        let weights = g.unary(Unary::Sigmoid, self.divide_by_num_streams(g, weights)?)?;
        let weights = g.mul(weights, g.scalar(2.0))?;
        let weights = g.reshape(weights, dims![rows(g, x)?, self.num_streams, 1])?;
        let result = layer(self.gated_mean(g, w, name, normed, low_rank)?)?;
        Ok(g.add(x, g.mul(self.unsqueeze(g, result)?, weights)?)?)
    }

    /// Returns the gated mean of the streams for a last layer, which writes nothing back.
    pub fn merge(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        let normed = self.flatten(g, self.normalize(g, w, &format!("{name}_norm"), x)?)?;
        let down = Linear::new(self.total_size(), self.rank);
        let low_rank = down.forward(g, w, &format!("{name}_down"), normed)?;
        self.gated_mean(g, w, name, normed, low_rank)
    }

    /// Returns the mean of the streams `normed`, each times gates that are computed from `low_rank`.
    fn gated_mean(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        normed: Value,
        low_rank: Value,
    ) -> Result<Value> {
        let low_rank = g.unary(Unary::Silu, self.divide_by_num_streams(g, low_rank)?)?;
        let up = Linear::new(self.rank, self.total_size());
        let gates = g.unary(Unary::Sigmoid, up.forward(g, w, &format!("{name}_up"), low_rank)?)?;
        let mean = g.reduce(Reduce::Mean, self.unflatten(g, g.mul(gates, normed)?)?, 1)?;
        Ok(g.reshape(mean, dims![rows(g, normed)?, self.hidden_size])?)
    }

    /// Normalizes each stream by itself, with weights of its own.
    pub fn normalize(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        self.norm.forward_grouped(g, w, name, x, self.num_streams)
    }

    /// Returns streams that all equal `x [rows, hidden_size]`.
    pub fn repeat(&self, g: &Builder, x: Value) -> Result<Value> {
        let ones = Tensor::from_f32(&[self.num_streams, 1], vec![1.0; self.num_streams])?;
        Ok(g.mul(self.unsqueeze(g, x)?, g.constant("ones", ones))?)
    }

    /// Reshapes `x [rows, hidden_size]` so that it broadcasts over the streams.
    pub fn unsqueeze(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.reshape(x, dims![rows(g, x)?, 1, self.hidden_size])?)
    }

    /// Reshapes the streams to `[rows, total_size]`.
    pub fn flatten(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.reshape(x, dims![rows(g, x)?, self.total_size()])?)
    }

    /// Reshapes `x [rows, total_size]` to streams.
    pub fn unflatten(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.reshape(x, dims![rows(g, x)?, self.num_streams, self.hidden_size])?)
    }

    fn divide_by_num_streams(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.mul(x, g.scalar((self.num_streams as f32).recip()))?)
    }
}

/// Returns the first axis of `x`, which counts either all tokens or the wanted ones.
fn rows(g: &Builder, x: Value) -> Result<Dim> {
    Ok(g.type_of(x)?.shape.first().cloned().unwrap_or(Dim::Fixed(1)))
}
