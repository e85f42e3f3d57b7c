//! Experts as the stacks `[experts, outputs, inputs]` that kernels read. Each family saves them in
//! a way of its own in safetensors, and a GGUF may have gates and ups in one tensor, or each
//! expert in tensors of its own.

use std::sync::Arc;

use strata_core::{DType, Tensor};

use super::experts::MAX_EXPERTS;
use crate::error::Result;
use crate::formats::lazy;
use crate::formats::weights::{Packed, Weights};

pub(super) const ROUTER: &str = "ffn_gate_inp.weight";
pub(super) const GATE: &str = "ffn_gate_exps.weight";
pub(super) const UP: &str = "ffn_up_exps.weight";
pub(super) const DOWN: &str = "ffn_down_exps.weight";
const GATE_UP: &str = "ffn_gate_up_exps.weight";

/// Undoes the converter's `--fuse-gate-up-exps`.
pub(crate) fn split_gates_from_ups(weights: &mut Weights) -> Result<()> {
    let prefixes = weights.tensors.keys().filter_map(|name| name.strip_suffix(GATE_UP));
    for prefix in Vec::from_iter(prefixes.map(str::to_owned)) {
        let name = [&prefix, GATE_UP].concat();
        let &[experts @ ..=MAX_EXPERTS, rows @ (2..), width] = weights.tensors[&name].shape()
        else {
            return Err(weights.invalid(&name, "is not a stack of gates and ups"));
        };
        Layer { weights, prefix: &prefix, experts, inner: rows / 2, width }
            .stack_halves(GATE_UP)?;
    }
    Ok(())
}

/// Stacks the experts of the first Mixtral GGUFs, which are named `ffn_gate.EXPERT.weight`.
pub(super) fn stack_separate_experts(weights: &mut Weights) -> Result<()> {
    let gate = |prefix: &str, expert: usize| format!("{prefix}ffn_gate.{expert}.weight");
    let prefixes = weights.tensors.keys().filter_map(|name| name.strip_suffix("ffn_gate.0.weight"));
    for prefix in Vec::from_iter(prefixes.map(str::to_owned)) {
        let experts = (0..MAX_EXPERTS).take_while(|&x| weights.contains(&gate(&prefix, x))).count();
        let first = weights.tensors[&gate(&prefix, 0)].spec();
        let (inner, width) = (first.rows(), first.row_len());
        Layer { weights, prefix: &prefix, experts, inner, width }
            .stack_named(["ffn_gate", "ffn_up", "ffn_down"], |matrix, expert| {
                format!("{matrix}.{expert}.weight")
            })?;
    }
    Ok(())
}

/// The tensors of one layer, by their names within it.
pub(super) struct Layer<'a> {
    pub weights: &'a mut Weights,
    /// What comes before those names.
    pub prefix: &'a str,
    pub experts: usize,
    /// The width within an expert.
    pub inner: usize,
    pub width: usize,
}

impl Layer<'_> {
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = self.name_in_file(name);
        let tensor = self.weights.get(&name, shape)?.clone();
        self.weights.tensors.remove(&name);
        Ok(tensor)
    }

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
    pub fn add(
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

    /// For files in which each expert's gate and up projections are the halves of one matrix.
    pub fn stack_halves(&mut self, from: &str) -> Result<()> {
        let Self { experts, inner, width, .. } = *self;
        let both = self.take(from, &[experts, 2 * inner, width])?;
        let rows = both.reshape(&[2 * experts * inner, width])?;
        for (half, name) in [GATE, UP].into_iter().enumerate() {
            let starts = (0..experts).map(|expert| (2 * expert + half) * inner);
            let parts = starts.map(|start| rows.narrow(start..start + inner));
            self.stack(name, parts.collect::<Result<_, _>>()?)?;
        }
        Ok(())
    }

    /// For files with three tensors for each expert: `SCOPE.EXPERT.NAME.weight`.
    pub fn stack_each(&mut self, scope: &str, matrices: [&str; 3]) -> Result<()> {
        self.stack_named(matrices, |matrix, expert| format!("{scope}.{expert}.{matrix}.weight"))
    }

    /// `name_of` gives the name of one of the three matrices of one expert.
    fn stack_named(
        &mut self,
        [gate, up, down]: [&str; 3],
        name_of: impl Fn(&str, usize) -> String,
    ) -> Result<()> {
        let (wide, narrow) = ([self.inner, self.width], [self.width, self.inner]);
        for (from, to, shape) in [(gate, GATE, wide), (up, UP, wide), (down, DOWN, narrow)] {
            let name = |expert| name_of(from, expert);
            let parts = (0..self.experts).map(|expert| self.take(&name(expert), &shape));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            if let Some(odd) = parts.iter().position(|part| part.dtype() != parts[0].dtype()) {
                let problem = "has another type than the first expert's";
                return Err(self.weights.invalid(&self.name_in_file(&name(odd)), problem));
            }
            self.stack(to, parts)?;
        }
        Ok(())
    }

    /// Adds the stack of one matrix for each expert. They are all of one type and shape.
    fn stack(&mut self, name: &str, parts: Vec<Tensor>) -> Result<()> {
        self.weights.insert(&self.name_in_file(name), lazy::stacked(parts)?)
    }

    fn name_in_file(&self, name: &str) -> String {
        [self.prefix, name].concat()
    }
}
