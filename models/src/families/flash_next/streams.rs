//! Hyper-connections. The residual is `[rows, streams, width]`. A layer reads a gated mean of the
//! streams, and adds its result to each with a weight that depends on them all.

use strata_core::{Builder, Dim, Reduce, Tensor, Unary, Value, dims};

use crate::error::Result;
use crate::families::params::Params;

#[derive(Clone, Copy)]
pub(super) struct Streams {
    pub count: usize,
    pub width: usize,
    /// Of the matrix that gives the gates.
    pub rank: usize,
    pub eps: f32,
}

impl Streams {
    /// The streams with the result of `layer` added.
    pub fn around(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        x: Value,
        layer: impl FnOnce(Value) -> Result<Value>,
    ) -> Result<Value> {
        let [norm, down, inject, both] =
            ["norm", "down", "inject", "down_inject"].map(|part| format!("{name}_{part}"));
        let normed = self.joined(g, self.norm(g, w, &norm, x)?)?;
        let parts = [(&*down, self.rank), (&*inject, self.count)];
        let [low, weights] = w.linears(&both, normed, parts, self.count * self.width)?;
        let weights =
            g.mul(g.unary(Unary::Sigmoid, self.per_stream(g, weights)?)?, g.scalar(2.0))?;
        let weights = g.reshape(weights, dims![rows(g, x)?, self.count, 1])?;
        let result = layer(self.gated_mean(g, w, name, normed, low)?)?;
        Ok(g.add(x, g.mul(self.as_one(g, result)?, weights)?)?)
    }

    /// What a last layer reads, which writes nothing back.
    pub fn merge(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        let normed = self.joined(g, self.norm(g, w, &format!("{name}_norm"), x)?)?;
        let shape = [self.rank, self.count * self.width];
        self.gated_mean(
            g,
            w,
            name,
            normed,
            w.linear(&format!("{name}_down"), normed, shape, false)?,
        )
    }

    fn gated_mean(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        normed: Value,
        low: Value,
    ) -> Result<Value> {
        let low = g.unary(Unary::Silu, self.per_stream(g, low)?)?;
        let gates =
            w.linear(&format!("{name}_up"), low, [self.count * self.width, self.rank], false)?;
        let gated = self.apart(g, g.mul(g.unary(Unary::Sigmoid, gates)?, normed)?)?;
        Ok(g.reshape(g.reduce(Reduce::Mean, gated, 1)?, dims![rows(g, normed)?, self.width])?)
    }

    /// Each stream by itself, with weights of its own.
    pub fn norm(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        let _scope = g.scope(name);
        Ok(g.grouped_rms_norm(x, w.centred(name, &[self.count, self.width])?, self.eps)?)
    }

    /// Streams that are all `x [rows, width]`.
    pub fn repeat(&self, g: &Builder, x: Value) -> Result<Value> {
        let ones = Tensor::from_f32(&[self.count, 1], vec![1.0; self.count])?;
        Ok(g.mul(self.as_one(g, x)?, g.constant("ones", ones))?)
    }

    /// `x [rows, width]` in a shape that broadcasts over the streams.
    pub fn as_one(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.reshape(x, dims![rows(g, x)?, 1, self.width])?)
    }

    pub fn joined(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.reshape(x, dims![rows(g, x)?, self.count * self.width])?)
    }

    pub fn apart(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.reshape(x, dims![rows(g, x)?, self.count, self.width])?)
    }

    fn per_stream(&self, g: &Builder, x: Value) -> Result<Value> {
        Ok(g.mul(x, g.scalar((self.count as f32).recip()))?)
    }
}

fn rows(g: &Builder, x: Value) -> Result<Dim> {
    Ok(g.type_of(x)?.shape.first().cloned().unwrap_or(Dim::Fixed(1)))
}
