//! A family's view of the weights: one set of names for both formats, with shapes checked.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;

use strata_core::{Builder, Tensor, Value, dims};

use crate::error::Result;
use crate::formats::weights::{WeightFormat, Weights};

/// Pairs of a name in GGUF and in safetensors, without the layer's prefix and the last part.
pub(crate) type Names = [(&'static str, &'static str)];

/// The ends of the names of tensors that have no part in the logits.
const NOT_TERMS: &[&str] = &[
    // The settings already determine these.
    "rope_freqs.weight",
    "rotary_emb.inv_freq",
    // Inputs are never rounded to 8-bit floats here.
    ".input_scale",
    // Heads for classification and embedding
    "cls.output.bias",
    "cls.output.weight",
    "dense_2.bias",
    "dense_2.weight",
];

#[derive(Clone)]
pub(crate) struct Params<'a> {
    g: &'a Builder,
    pub weights: &'a Weights,
    names: &'static Names,
    prefix: String,
    used: Rc<RefCell<HashSet<String>>>,
}

impl<'a> Params<'a> {
    pub fn new(g: &'a Builder, weights: &'a Weights, names: &'static Names) -> Self {
        Self { g, weights, names, prefix: String::new(), used: Rc::default() }
    }

    pub fn layer(&self, index: usize) -> Self {
        let prefix = match self.weights.format {
            WeightFormat::Gguf => format!("blk.{index}."),
            WeightFormat::Safetensors => format!("model.layers.{index}."),
        };
        Self { prefix, ..self.clone() }
    }

    /// Of weights that are a draft head: what surrounds its block, and the block.
    pub fn draft_head(&self) -> [Self; 2] {
        let block = self.weights.tensors.keys().find_map(|name| name.split_once("nextn."));
        let prefixes = block.map_or(["mtp.", "mtp.layers.0."], |(prefix, _)| [prefix; 2]);
        prefixes.map(|prefix| Self { prefix: prefix.to_owned(), ..self.clone() })
    }

    pub fn format(&self) -> WeightFormat {
        self.weights.format
    }

    pub fn has_weight(&self, name: &str) -> bool {
        self.weights.contains(&self.name_in_file(name, "weight"))
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Value> {
        self.constant(self.name_in_file(name, "weight"), shape)
    }

    pub fn bias(&self, name: &str, len: usize) -> Result<Value> {
        self.constant(self.name_in_file(name, "bias"), &[len])
    }

    /// A weight that files also store flat, or with other axes of length 1.
    pub fn reshaped(&self, name: &str, shape: &[usize]) -> Result<Value> {
        let name = self.name_in_file(name, "weight");
        let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&x| x != 1));
        let is_alike = |found: &&[usize]| {
            long_axes(found) == long_axes(shape) || *found == [shape.iter().product::<usize>()]
        };
        match self.weights.tensors.get(&name).map(Tensor::shape).filter(is_alike) {
            Some(found) if found != shape => {
                let dims = shape.iter().map(|&len| len.into()).collect();
                Ok(self.g.reshape(self.constant(name, found)?, dims)?)
            }
            _ => self.constant(name, shape),
        }
    }

    /// A norm's weight that was trained as a difference from 1. The converter has added the 1.
    pub fn centred(&self, name: &str, shape: &[usize]) -> Result<Value> {
        let stored = self.reshaped(name, shape)?;
        Ok(match self.format() {
            WeightFormat::Gguf => stored,
            WeightFormat::Safetensors => self.g.add(stored, self.g.scalar(1.0))?,
        })
    }

    /// A tensor whose name has no last part.
    pub fn bare(&self, name: &str, shape: &[usize]) -> Result<Value> {
        self.constant(self.path(name), shape)
    }

    /// [`Self::linear`] for each name and number of outputs. A file may have the rows of all of
    /// them in the one matrix `merged`.
    pub fn linears<const N: usize>(
        &self,
        merged: &str,
        x: Value,
        parts: [(&str, usize); N],
        inputs: usize,
    ) -> Result<[Value; N]> {
        let (rows, mut first, mut results) = (parts.iter().map(|part| part.1).sum(), 0, [x; N]);
        for ((name, outputs), result) in parts.into_iter().zip(&mut results) {
            *result =
                self.linear_within(merged, name, x, first..first + outputs, [rows, inputs], false)?;
            first += outputs;
        }
        Ok(results)
    }

    /// Applies [`Self::linear`] with the matrix `name`, which a file may store as the range `rows`
    /// of the matrix `merged`. `shape` is that of `merged`.
    pub fn linear_within(
        &self,
        merged: &str,
        name: &str,
        x: Value,
        rows: Range<usize>,
        shape: [usize; 2],
        biased: bool,
    ) -> Result<Value> {
        if !self.has_weight(merged) {
            return self.linear(name, x, [rows.len(), shape[1]], biased);
        }
        let _scope = self.g.scope(name);
        let y = self.g.matmul(x, self.g.slice(self.weight(merged, &shape)?, 0, rows.clone())?)?;
        if !biased {
            return Ok(y);
        }
        let bias = if self.weights.contains(&self.name_in_file(merged, "bias")) {
            self.g.slice(self.bias(merged, shape[0])?, 0, rows)?
        } else {
            self.bias(name, rows.len())?
        };
        Ok(self.g.add(y, bias)?)
    }

    /// `x` times the transpose of a weight `[outputs, inputs]`, plus a bias if there is to be one.
    pub fn linear(&self, name: &str, x: Value, shape: [usize; 2], biased: bool) -> Result<Value> {
        let _scope = self.g.scope(name);
        let mut y = self.g.matmul(x, self.weight(name, &shape)?)?;
        if let Some(scale) = self.scales(name, 1)? {
            y = self.g.mul(y, scale)?;
        }
        if !biased {
            return Ok(y);
        }
        Ok(self.g.add(y, self.bias(name, shape[0])?)?)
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
        let y = self.g.expert_matmul(x, self.weight(name, &shape)?, ids, bias.transpose()?)?;
        // A scale would have to come before the bias, so such a file's is left unused and refused.
        let scales = if biased { None } else { self.scales(name, shape[0])? };
        let Some(scales) = scales else { return Ok(y) };
        let chosen = self.g.gather(self.g.reshape(scales, dims![shape[0], 1])?, ids)?;
        Ok(self.g.mul(y, chosen)?)
    }

    pub fn rms_norm(&self, name: &str, x: Value, len: usize, eps: f32) -> Result<Value> {
        let _scope = self.g.scope(name);
        Ok(self.g.rms_norm(x, self.weight(name, &[len])?, eps)?)
    }

    /// A tensor that we pass over is a term that the model was trained with and would now lack.
    pub fn check_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        let is_unused = |name: &&String| {
            !used.contains(*name) && !NOT_TERMS.iter().any(|end| name.ends_with(end))
        };
        match self.weights.tensors.keys().find(is_unused) {
            Some(name) => Err(self.weights.invalid(name, "has no place in this architecture")),
            None => Ok(()),
        }
    }

    /// A tensor that is asked for twice is one constant, and so one copy on the device.
    fn constant(&self, name: String, shape: &[usize]) -> Result<Value> {
        let value = self.g.constant(&name, self.weights.get(&name, shape)?.clone());
        self.used.borrow_mut().insert(name);
        Ok(value)
    }

    /// Matrices of 8-bit floats come with a factor each.
    fn scales(&self, name: &str, count: usize) -> Result<Option<Value>> {
        let name = self.name_in_file(name, "scale");
        self.weights.contains(&name).then(|| self.constant(name, &[count])).transpose()
    }

    fn name_in_file(&self, name: &str, part: &str) -> String {
        format!("{}.{part}", self.path(name))
    }

    fn path(&self, name: &str) -> String {
        let name = match self.names.iter().find(|(in_gguf, _)| *in_gguf == name) {
            Some((_, other)) if self.weights.format == WeightFormat::Safetensors => other,
            _ => name,
        };
        [&self.prefix, name].concat()
    }
}
