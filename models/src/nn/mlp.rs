//! The gated MLP, and its activations.

use std::fmt;
use std::sync::Arc;

use strata_core::{Builder, Unary, Value};

use super::linear::Linear;
use super::module::Module;
use super::params::Params;
use crate::error::Result;

/// A gated MLP (arXiv:2002.05202): `down(activation(gate(x), up(x)))`.
///
/// It reads the [`Linear`] layers `ffn_gate`, `ffn_up` and `ffn_down`. The first two may be fused,
/// with the gate's rows first, as `ffn_gate_up` or as an `ffn_up` with twice the rows.
///
/// ```
/// use strata_core::Unary;
/// use strata_models::nn::{GatedActivation, Mlp};
///
/// let swiglu = Mlp::new(4096, 14_336);
/// let mut glu = Mlp::new(4096, 14_336);
/// glu.activation = GatedActivation::of_gate(Unary::Sigmoid);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mlp {
    /// The length of a token's input and output.
    pub hidden_size: usize,
    /// The number of outputs of the gate and of the up projection.
    pub intermediate_size: usize,
    /// Whether all three projections have biases.
    pub bias: bool,
    /// The function that joins the gate and the up projection.
    pub activation: GatedActivation,
    /// If set, the MLP has no gate, and this function of the up projection replaces `activation`.
    pub ungated: Option<Unary>,
}

impl Mlp {
    /// Returns an MLP with SwiGLU and no biases.
    pub fn new(hidden_size: usize, intermediate_size: usize) -> Self {
        let activation = GatedActivation::swiglu();
        Self { hidden_size, intermediate_size, bias: false, activation, ungated: None }
    }

    /// Adds the MLP to `g`, with `suffix` at the end of each of its names.
    pub(super) fn forward_with_suffix(
        &self,
        g: &Builder,
        w: &Params,
        suffix: &str,
        x: Value,
    ) -> Result<Value> {
        let Self { hidden_size, intermediate_size, bias, .. } = *self;
        let [gate_name, up_name, gate_up_name, down_name] =
            ["gate", "up", "gate_up", "down"].map(|part| format!("ffn_{part}{suffix}"));
        let down = Linear::new(intermediate_size, hidden_size).with_bias(bias);
        if let Some(function) = self.ungated {
            let up = Linear::new(hidden_size, intermediate_size).with_bias(bias);
            let activated = g.unary(function, up.forward(g, w, &up_name, x)?)?;
            return down.forward(g, w, &down_name, activated);
        }
        // GGUF gives the fused matrix the up projection's name.
        let up_holds_both = !w.has_weight(&gate_name)
            && w.weight_shape(&up_name) == Some(&[2 * intermediate_size, hidden_size]);
        let fused_name = if up_holds_both { &up_name } else { &gate_up_name };

        let [gate, up] = Linear::fused(fused_name, hidden_size, [intermediate_size; 2]);
        let gate = gate.with_bias(bias).forward(g, w, &gate_name, x)?;
        let up = up.with_bias(bias).forward(g, w, &up_name, x)?;
        down.forward(g, w, &down_name, self.activation.apply(g, gate, up)?)
    }
}

impl Module for Mlp {
    fn forward(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        self.forward_with_suffix(g, w, "", x)
    }
}

type JoinGateAndUp = dyn Fn(&Builder, Value, Value) -> Result<Value> + Send + Sync;

/// The function that joins the gate and the up projection of an MLP or of an expert.
#[derive(Clone)]
pub struct GatedActivation(Arc<JoinGateAndUp>);

impl GatedActivation {
    /// Returns the activation that `join` adds to a graph, given the gate and the up projection.
    pub fn new(
        join: impl Fn(&Builder, Value, Value) -> Result<Value> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(join))
    }

    /// Returns the activation `function(gate) * up`.
    pub fn of_gate(function: Unary) -> Self {
        Self::new(move |g, gate, up| Ok(g.mul(g.unary(function, gate)?, up)?))
    }

    /// Returns SwiGLU, which is `silu(gate) * up`.
    pub fn swiglu() -> Self {
        Self::of_gate(Unary::Silu)
    }

    /// Adds the activation to `g`.
    pub fn apply(&self, g: &Builder, gate: Value, up: Value) -> Result<Value> {
        (self.0)(g, gate, up)
    }
}

impl fmt::Debug for GatedActivation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("GatedActivation").finish_non_exhaustive()
    }
}
