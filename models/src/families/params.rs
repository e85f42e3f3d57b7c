//! A family's view of the weights: one set of names for both formats, with shapes checked.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use strata_core::{Builder, Value};

use crate::error::Result;
use crate::files::weights::{Format, Weights};

/// Pairs of a name in GGUF and in safetensors, without the layer's prefix and the last part.
pub(crate) type Names = [(&'static str, &'static str)];

/// Tensors that the settings already determine, and that are read with them or not at all.
const DERIVED: &[&str] = &["rope_freqs.weight", "rotary_emb.inv_freq"];

#[derive(Clone)]
pub(crate) struct Params<'a> {
    g: &'a Builder,
    weights: &'a Weights,
    names: &'static Names,
    prefix: String,
    used: Rc<RefCell<HashMap<String, Value>>>,
}

impl<'a> Params<'a> {
    pub fn new(g: &'a Builder, weights: &'a Weights, names: &'static Names) -> Self {
        Self { g, weights, names, prefix: String::new(), used: Rc::default() }
    }

    pub fn layer(&self, index: usize) -> Self {
        let prefix = match self.weights.format {
            Format::Gguf => format!("blk.{index}."),
            Format::Safetensors => format!("model.layers.{index}."),
        };
        Self { prefix, ..self.clone() }
    }

    pub fn has_weight(&self, name: &str) -> bool {
        self.weights.contains(&self.name_in_file(name, "weight"))
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Value> {
        self.constant(self.name_in_file(name, "weight"), shape)
    }

    /// `x` times the transpose of a weight `[outputs, inputs]`, plus a bias if there is to be one.
    pub fn linear(&self, name: &str, x: Value, shape: [usize; 2], biased: bool) -> Result<Value> {
        let _scope = self.g.scope(name);
        let y = self.g.matmul(x, self.weight(name, &shape)?)?;
        if !biased {
            return Ok(y);
        }
        Ok(self.g.add(y, self.constant(self.name_in_file(name, "bias"), &shape[..1])?)?)
    }

    /// [`Self::linear`] with each of the experts `ids`, from a stack `[experts, outputs, inputs]`.
    pub fn experts(
        &self,
        name: &str,
        [x, ids]: [Value; 2],
        shape: [usize; 3],
        biased: bool,
    ) -> Result<Value> {
        let _scope = self.g.scope(name);
        let bias = biased.then(|| self.constant(self.name_in_file(name, "bias"), &shape[..2]));
        Ok(self.g.expert_matmul(x, self.weight(name, &shape)?, ids, bias.transpose()?)?)
    }

    pub fn rms_norm(&self, name: &str, x: Value, len: usize, eps: f32) -> Result<Value> {
        let _scope = self.g.scope(name);
        Ok(self.g.rms_norm(x, self.weight(name, &[len])?, eps)?)
    }

    /// A tensor that we pass over is a term that the model was trained with and would now lack.
    pub fn check_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        let is_unused = |name: &&String| {
            !used.contains_key(*name) && !DERIVED.iter().any(|end| name.ends_with(end))
        };
        match self.weights.tensors.keys().find(is_unused) {
            Some(name) => Err(self.weights.invalid(name, "has no place in this architecture")),
            None => Ok(()),
        }
    }

    /// A tensor that is asked for twice is one constant, and so one copy on the device.
    fn constant(&self, name: String, shape: &[usize]) -> Result<Value> {
        let tensor = self.weights.get(&name, shape)?;
        let mut used = self.used.borrow_mut();
        Ok(*used.entry(name).or_insert_with_key(|name| self.g.constant(name, tensor.clone())))
    }

    fn name_in_file(&self, name: &str, part: &str) -> String {
        let name = match self.names.iter().find(|(in_gguf, _)| *in_gguf == name) {
            Some((_, other)) if self.weights.format == Format::Safetensors => other,
            _ => name,
        };
        format!("{}{name}.{part}", self.prefix)
    }
}
