//! Arranges experts as the stacks `[num_experts, out_features, in_features]` that kernels read.
//!
//! Each family saves them in a way of its own in safetensors. A GGUF may have gates and ups in one
//! tensor, or each expert in tensors of its own.

use std::sync::Arc;

use strata_core::{DType, Tensor};

use super::limits::MAX_EXPERTS;
use crate::error::Result;
use crate::formats::lazy;
use crate::formats::weights::{Packed, Weights, scale_name};
use crate::nn::MixtureOfExperts;

pub const ROUTER: &str = "ffn_gate_inp.weight";
pub const GATE: &str = "ffn_gate_exps.weight";
pub const UP: &str = "ffn_up_exps.weight";
pub const DOWN: &str = "ffn_down_exps.weight";
const GATE_UP: &str = "ffn_gate_up_exps.weight";

/// A function that finds one layer's experts and router in a family's safetensors, and leaves them
/// under the names [`ROUTER`], [`GATE`], [`UP`] and [`DOWN`].
pub type ExpertLayout = fn(&mut ExpertTensors) -> Result<()>;

/// Stacks the experts of every layer of a model in safetensors.
pub fn stack_all_layers(
    weights: &mut Weights,
    num_layers: usize,
    experts: &MixtureOfExperts,
    layout: ExpertLayout,
) -> Result<()> {
    let mut prefixes = (0..num_layers).map(|index| format!("model.layers.{index}."));
    prefixes.try_for_each(|prefix| stack_layer(weights, &prefix, experts, layout))
}

/// Stacks the experts of the layer whose tensors' names start with `prefix`.
pub fn stack_layer(
    weights: &mut Weights,
    prefix: &str,
    experts: &MixtureOfExperts,
    layout: ExpertLayout,
) -> Result<()> {
    let MixtureOfExperts { num_experts, intermediate_size, .. } = *experts;
    let hidden_size = experts.latent_size.unwrap_or(experts.hidden_size);
    layout(&mut ExpertTensors { weights, prefix, num_experts, intermediate_size, hidden_size })
}

/// Undoes the converter's `--fuse-gate-up-exps`.
pub fn split_gates_from_ups(weights: &mut Weights) -> Result<()> {
    let prefixes = weights.tensors.keys().filter_map(|name| name.strip_suffix(GATE_UP));
    for prefix in Vec::from_iter(prefixes.map(str::to_owned)) {
        let name = [&prefix, GATE_UP].concat();
        let &[num_experts @ ..=MAX_EXPERTS, rows @ (2..), hidden_size] =
            weights.tensors[&name].shape()
        else {
            return Err(weights.invalid(&name, "is not a stack of gates and ups"));
        };
        ExpertTensors {
            weights,
            prefix: &prefix,
            num_experts,
            intermediate_size: rows / 2,
            hidden_size,
        }
        .split_gate_up(GATE_UP)?;
    }
    Ok(())
}

/// Stacks the experts of the first Mixtral GGUFs, which are named `ffn_gate.EXPERT.weight`.
pub fn stack_separate_experts(weights: &mut Weights) -> Result<()> {
    let gate = |prefix: &str, expert: usize| format!("{prefix}ffn_gate.{expert}.weight");
    let prefixes = weights.tensors.keys().filter_map(|name| name.strip_suffix("ffn_gate.0.weight"));
    for prefix in Vec::from_iter(prefixes.map(str::to_owned)) {
        let num_experts =
            (0..MAX_EXPERTS).take_while(|&x| weights.contains(&gate(&prefix, x))).count();
        let first = weights.tensors[&gate(&prefix, 0)].spec();
        let intermediate_size = first.rows();
        let hidden_size = first.row_len();
        ExpertTensors { weights, prefix: &prefix, num_experts, intermediate_size, hidden_size }
            .stack_named(["ffn_gate", "ffn_up", "ffn_down"], |matrix, expert| {
                format!("{matrix}.{expert}.weight")
            })?;
    }
    Ok(())
}

/// The tensors of one layer with experts, by their names within the layer.
pub struct ExpertTensors<'a> {
    pub weights: &'a mut Weights,
    /// What comes before those names.
    pub prefix: &'a str,
    pub num_experts: usize,
    pub intermediate_size: usize,
    pub hidden_size: usize,
}

impl ExpertTensors<'_> {
    /// Removes and returns a tensor, which must have this shape.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = self.name_in_file(name);
        let tensor = self.weights.get(&name, shape)?.clone();
        self.weights.tensors.remove(&name);
        Ok(tensor)
    }

    /// Removes and returns a tensor of raw bytes, which must have this shape.
    pub fn take_packed(&mut self, name: &str, shape: &[usize]) -> Result<Packed> {
        let name = self.name_in_file(name);
        self.weights.unreadable.remove(&name);
        let packed = self.weights.packed.remove(&name);
        let packed =
            packed.ok_or_else(|| self.weights.invalid(&name, "is missing, or is not U8"))?;
        self.weights.check_shape(&name, &packed.shape, shape)?;
        Ok(packed)
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let tensor = self.weights.take(&self.name_in_file(from))?;
        self.weights.insert(&self.name_in_file(to), tensor)
    }

    /// Adds a stack that is converted as it is read. `fill` writes one row of one expert, given the
    /// two indices, and `release` lets the source leave RAM.
    pub fn add_converted(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        fill: impl Fn(usize, usize, &mut [u8]) + Send + Sync + 'static,
        release: impl Fn() + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        let fill = Arc::new(fill);
        let part = |expert| {
            let fill = fill.clone();
            let fill_row = move |row, out: &mut [u8]| fill(expert, row, out);
            lazy::converted(dtype, &shape[1..], fill_row, release.clone())
        };
        self.stack(name, (0..shape[0]).map(part).collect::<Result<_>>()?)
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.contains(&self.name_in_file(name))
    }

    /// Splits the stack `from`, in which each expert has its gate's rows and then its up's.
    pub fn split_gate_up(&mut self, from: &str) -> Result<()> {
        let Self { num_experts, intermediate_size, hidden_size, .. } = *self;
        let both = self.take(from, &[num_experts, 2 * intermediate_size, hidden_size])?;
        let rows = both.reshape(&[2 * num_experts * intermediate_size, hidden_size])?;
        for (half, name) in [GATE, UP].into_iter().enumerate() {
            let starts = (0..num_experts).map(|expert| (2 * expert + half) * intermediate_size);
            let parts = starts.map(|start| rows.narrow(start..start + intermediate_size));
            self.stack(name, parts.collect::<Result<_, _>>()?)?;
        }
        Ok(())
    }

    /// Stacks the experts under `scope`, which transformers saves one by one or already stacked.
    pub fn stack_either(&mut self, scope: &str) -> Result<()> {
        let stacked = format!("{scope}.gate_up_proj");
        if !self.has(&stacked) {
            return self.stack_each(scope, ["gate_proj", "up_proj", "down_proj"]);
        }
        self.split_gate_up(&stacked)?;
        self.rename(&format!("{scope}.down_proj"), DOWN)
    }

    /// Stacks the tensors `SCOPE.EXPERT.NAME.weight`. `matrices` names the gate, up and down.
    pub fn stack_each(&mut self, scope: &str, matrices: [&str; 3]) -> Result<()> {
        self.stack_named(matrices, |matrix, expert| format!("{scope}.{expert}.{matrix}.weight"))
    }

    /// Stacks experts that have no gate. `matrices` names the up and the down.
    pub fn stack_ungated(&mut self, scope: &str, [up, down]: [&str; 2]) -> Result<()> {
        let name_of = |matrix: &str, expert| format!("{scope}.{expert}.{matrix}.weight");
        self.stack_matrices(&[(up, UP), (down, DOWN)], name_of)
    }

    /// Stacks three tensors of each expert. `name_of` gives the name of one matrix of one expert.
    fn stack_named(
        &mut self,
        [gate, up, down]: [&str; 3],
        name_of: impl Fn(&str, usize) -> String,
    ) -> Result<()> {
        self.stack_matrices(&[(gate, GATE), (up, UP), (down, DOWN)], name_of)
    }

    /// Stacks each of `matrices`, which are pairs of an expert's name for it and the stack's.
    fn stack_matrices(
        &mut self,
        matrices: &[(&str, &str)],
        name_of: impl Fn(&str, usize) -> String,
    ) -> Result<()> {
        let up_shape = [self.intermediate_size, self.hidden_size];
        let down_shape = [self.hidden_size, self.intermediate_size];
        for &(from, to) in matrices {
            let shape = if to == DOWN { down_shape } else { up_shape };
            let name = |expert| name_of(from, expert);
            let parts = (0..self.num_experts).map(|expert| self.take(&name(expert), &shape));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            if let Some(odd) = parts.iter().position(|part| part.dtype() != parts[0].dtype()) {
                let problem = "has another type than the first expert's";
                return Err(self.weights.invalid(&self.name_in_file(&name(odd)), problem));
            }
            self.stack(to, parts)?;
            self.stack_scales(to, name)?;
        }
        Ok(())
    }

    /// Stacks the scales that go with the stack `to`, if its matrices have any. `name_of` gives the
    /// name of an expert's matrix.
    fn stack_scales(&mut self, to: &str, name_of: impl Fn(usize) -> String) -> Result<()> {
        let first = self.weights.tensors.get(&self.name_in_file(&scale_name(&name_of(0))));
        let Some(len) = first.map(|scales| scales.spec().elements()) else { return Ok(()) };
        let mut values = Vec::new();
        for expert in 0..self.num_experts {
            values.extend(self.take(&scale_name(&name_of(expert)), &[len])?.to_f32());
        }
        let shape = if len == 1 { vec![self.num_experts] } else { vec![self.num_experts, len] };
        self.weights.insert(&self.name_in_file(&scale_name(to)), Tensor::from_f32(&shape, values)?)
    }

    /// Adds the stack of one matrix for each expert. They are all of one type and shape.
    fn stack(&mut self, name: &str, parts: Vec<Tensor>) -> Result<()> {
        self.weights.insert(&self.name_in_file(name), lazy::stacked(parts)?)
    }

    fn name_in_file(&self, name: &str) -> String {
        [self.prefix, name].concat()
    }
}
