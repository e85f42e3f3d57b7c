//! Experts in safetensors, which each family saves in a way of its own, as the stacks
//! `[experts, outputs, inputs]` that GGUF has. A stack is copied when its bytes are first read, so
//! a model can be inspected, planned and refused without that cost.

use std::sync::OnceLock;

use strata_core::{DType, Spec, Storage, Tensor};

use crate::error::Result;
use crate::files::weights::{Packed, Weights};

pub(super) const ROUTER: &str = "ffn_gate_inp.weight";
pub(super) const GATE: &str = "ffn_gate_exps.weight";
pub(super) const UP: &str = "ffn_up_exps.weight";
pub(super) const DOWN: &str = "ffn_down_exps.weight";

/// The tensors of one layer, by their names within it.
pub(super) struct Layer<'a> {
    pub weights: &'a mut Weights,
    pub index: usize,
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
        let from = self.name_in_file(from);
        let tensor = self.weights.tensors.remove(&from);
        let tensor = tensor.ok_or_else(|| self.weights.invalid(&from, "is missing"))?;
        self.weights.insert(&self.name_in_file(to), tensor)
    }

    /// Adds a tensor of which `fill` writes each expert's part.
    pub fn add(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        fill: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    ) -> Result<()> {
        let spec = Spec::new(dtype, shape.to_vec())?;
        let stack = Stack { spec, fill: Box::new(fill), bytes: OnceLock::new() };
        self.weights.insert(&self.name_in_file(name), Tensor::new(dtype, shape, stack)?)
    }

    /// For files with three tensors for each expert: `SCOPE.EXPERT.NAME.weight`.
    pub fn stack_each(&mut self, scope: &str, [gate, up, down]: [&str; 3]) -> Result<()> {
        let (wide, narrow) = ([self.inner, self.width], [self.width, self.inner]);
        for (from, to, shape) in [(gate, GATE, wide), (up, UP, wide), (down, DOWN, narrow)] {
            let name = |expert| format!("{scope}.{expert}.{from}.weight");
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
    pub fn stack(&mut self, name: &str, parts: Vec<Tensor>) -> Result<()> {
        let shape = [&[parts.len()], parts[0].shape()].concat();
        self.add(name, parts[0].dtype(), &shape, move |expert, out| {
            out.copy_from_slice(parts[expert].bytes());
            parts[expert].release();
        })
    }

    fn name_in_file(&self, name: &str) -> String {
        format!("model.layers.{}.{name}", self.index)
    }
}

type Fill = dyn Fn(usize, &mut [u8]) + Send + Sync;

struct Stack {
    spec: Spec,
    fill: Box<Fill>,
    bytes: OnceLock<Vec<u8>>,
}

impl Storage for Stack {
    fn bytes(&self) -> &[u8] {
        self.bytes.get_or_init(|| {
            let mut bytes = vec![0; self.size()];
            let parts = bytes.chunks_mut(self.size() / self.spec.shape[0]);
            parts.enumerate().for_each(|(expert, out)| (self.fill)(expert, out));
            bytes
        })
    }

    fn size(&self) -> usize {
        self.spec.bytes()
    }
}
