//! How layers get their weights: by one set of names for both file formats, with shapes checked.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use strata_core::{Builder, Tensor, Value};

use super::lora::Update;
use super::names::{self, TensorNames};
use crate::error::{Error, Result};
use crate::formats::lora::{LowRankUpdate, cannot_adapt};
use crate::formats::weights::{WeightFormat, Weights};

/// The ends of the names of tensors that have no effect on the logits, and so may go unused.
const IGNORED: &[&str] = &[
    // The settings already determine these.
    "rope_factors_long.weight",
    "rope_factors_short.weight",
    "rope_freqs.weight",
    "rotary_emb.inv_freq",
    // Inputs, keys and values are never rounded to 8-bit or 4-bit floats here.
    ".input_global_scale",
    ".input_scale",
    ".input_scale_ub",
    ".k_scale",
    ".kv_scale",
    ".q_scale",
    ".v_scale",
    "activation_scale",
    // Heads for classification and embedding
    "cls.output.bias",
    "cls.output.weight",
    "dense_2.bias",
    "dense_2.weight",
];

/// Tensors of your own by name, for [`Params::new`]. Collect it from pairs of a name and a tensor.
///
/// Names and layouts are those of GGUF: `blk.0.attn_q.weight` is `[out_features, in_features]`.
pub struct StateDict(Weights);

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for StateDict {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(tensors: I) -> Self {
        let mut weights = Weights::new("the state dict", WeightFormat::Gguf);
        weights.tensors.extend(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)));
        Self(weights)
    }
}

/// A view of a model's tensors that adds each one to the graph when a layer asks for it.
///
/// A layer asks by the GGUF name, such as `attn_q`, and gives the shape that it expects. A tensor
/// that is missing or has another shape is an error that names it.
#[derive(Clone)]
pub struct Params<'a> {
    g: &'a Builder,
    pub(crate) weights: &'a Weights,
    /// The family's own names for safetensors.
    names: &'a TensorNames,
    /// What comes before each name in the file, such as `blk.3.`.
    prefix: String,
    /// The tensors that this view, or any that was made from it, has given out.
    used: Rc<RefCell<HashSet<String>>>,
}

impl<'a> Params<'a> {
    /// Returns a view of `tensors` that adds them to `g`.
    pub fn new(g: &'a Builder, tensors: &'a StateDict) -> Self {
        Self::of_files(g, &tensors.0, &[])
    }

    pub(crate) fn of_files(g: &'a Builder, weights: &'a Weights, names: &'a TensorNames) -> Self {
        Self { g, weights, names, prefix: String::new(), used: Rc::default() }
    }

    /// Returns the view for one layer, in which `attn_q` stands for `blk.INDEX.attn_q`.
    pub fn layer(&self, index: usize) -> Self {
        self.with_prefix(&match self.format() {
            WeightFormat::Gguf => format!("blk.{index}."),
            WeightFormat::Safetensors => format!("model.layers.{index}."),
        })
    }

    /// Returns the view in which every name has `prefix` before it, in place of any earlier one.
    pub fn with_prefix(&self, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), ..self.clone() }
    }

    pub(crate) fn format(&self) -> WeightFormat {
        self.weights.format
    }

    /// Returns the shape of `NAME.weight`, or `None` if there is no such tensor.
    pub fn weight_shape(&self, name: &str) -> Option<&[usize]> {
        self.weights.tensors.get(&self.name_in_file(name, ".weight")).map(Tensor::shape)
    }

    /// Returns the shape of a tensor whose name does not end in `.weight`, if there is one.
    pub(crate) fn tensor_shape(&self, name: &str) -> Option<&[usize]> {
        self.weights.tensors.get(&self.name_in_file(name, "")).map(Tensor::shape)
    }

    /// Returns whether there is a tensor `NAME.weight`.
    pub fn has_weight(&self, name: &str) -> bool {
        self.weight_shape(name).is_some()
    }

    /// Returns whether there is a tensor `NAME.bias`.
    pub fn has_bias(&self, name: &str) -> bool {
        self.weights.contains(&self.name_in_file(name, ".bias"))
    }

    /// Returns the tensor `NAME.weight`.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Value> {
        self.constant(self.name_in_file(name, ".weight"), shape)
    }

    /// Accepts a tensor `NAME.weight` that a file may have though the model does not use it.
    pub(crate) fn skip_weight(&self, name: &str) {
        self.used.borrow_mut().insert(self.name_in_file(name, ".weight"));
    }

    /// Returns the tensor `NAME.bias`.
    pub fn bias(&self, name: &str, shape: &[usize]) -> Result<Value> {
        self.constant(self.name_in_file(name, ".bias"), shape)
    }

    /// Returns a tensor whose name does not end in `.weight`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Value> {
        self.constant(self.name_in_file(name, ""), shape)
    }

    /// Returns `NAME.weight` in this shape. A file may store it flat, or with other axes of length 1.
    pub fn reshaped_weight(&self, name: &str, shape: &[usize]) -> Result<Value> {
        let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&x| x != 1));
        let is_alike = |found: &&[usize]| {
            long_axes(found) == long_axes(shape) || *found == [shape.iter().product::<usize>()]
        };
        match self.weight_shape(name).filter(is_alike) {
            Some(found) if found != shape => {
                let dims = shape.iter().map(|&len| len.into()).collect();
                Ok(self.g.reshape(self.weight(name, found)?, dims)?)
            }
            _ => self.weight(name, shape),
        }
    }

    /// Returns `NAME.scale` if there is one, as matrices of 8-bit and 4-bit floats have. It has the
    /// shape `per_row`, with a factor for each row, or else a factor for each matrix.
    pub(super) fn scales(&self, name: &str, per_row: &[usize]) -> Result<Option<Value>> {
        let name = self.name_in_file(name, ".scale");
        let Some(found) = self.weights.tensors.get(&name) else { return Ok(None) };
        let matrices = [per_row[..per_row.len() - 1].iter().product::<usize>()];
        let shape = if found.shape() == per_row { per_row } else { &matrices[..] };
        self.constant(name, shape).map(Some)
    }

    /// Returns whether a scale or an adapter changes the matrix `name`.
    pub(super) fn is_modified(&self, name: &str) -> bool {
        let matrix = self.name_in_file(name, "");
        self.weights.contains(&format!("{matrix}.scale"))
            || self.weights.adapters.iter().any(|adapter| adapter.updates.contains_key(&matrix))
    }

    /// Returns every adapter's update of the matrix `name`, which has that many outputs. `a_shape`
    /// gives the shape of an update's first factor, for a rank.
    pub(super) fn updates(
        &self,
        name: &str,
        outputs: usize,
        a_shape: impl Fn(usize) -> [usize; 2],
    ) -> Result<Vec<Update>> {
        let matrix = self.name_in_file(name, "");
        let mut updates = Vec::new();
        for (index, adapter) in self.weights.adapters.iter().enumerate() {
            let Some(LowRankUpdate { a, b, scale }) = adapter.updates.get(&matrix) else {
                continue;
            };
            let rank = b.spec().row_len();
            let found = [a.shape(), b.shape()];
            let expected = [a_shape(rank), [outputs, rank]];
            if found[0] != expected[0] || found[1] != expected[1] {
                let problem = format!(
                    "the update of `{matrix}` is {found:?}, but the model calls for {expected:?}; \
                     the adapter is for another model"
                );
                return Err(Error::invalid(&adapter.place, problem));
            }
            updates.push(Update {
                a: self.g.constant(&format!("{matrix}.lora_a.{index}"), a.clone()),
                b: self.g.constant(&format!("{matrix}.lora_b.{index}"), b.clone()),
                scale: self.g.scalar(*scale),
            });
            self.used.borrow_mut().insert(update_name(&matrix));
        }
        Ok(updates)
    }

    /// Fails if no layer has asked for some tensor, since the model was trained with that term.
    pub fn check_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        for adapter in &self.weights.adapters {
            let mut matrices = adapter.updates.keys();
            if let Some(matrix) = matrices.find(|matrix| !used.contains(&update_name(matrix))) {
                return Err(cannot_adapt(&adapter.place, matrix));
            }
        }
        let is_unused = |name: &&String| {
            !used.contains(*name) && !IGNORED.iter().any(|end| name.ends_with(end))
        };
        // AutoGPTQ gives a bias of zeros to each layer that had none.
        let is_zero_bias = |name: &String| {
            name.ends_with(".bias") && self.weights.tensors[name].bytes().iter().all(|&x| x == 0)
        };
        match self.weights.tensors.keys().filter(is_unused).find(|name| !is_zero_bias(name)) {
            Some(name) => Err(self.weights.invalid(name, "has no place in this architecture")),
            None => Ok(()),
        }
    }

    /// Adds a tensor to the graph. One that is asked for twice is still one copy on the device.
    fn constant(&self, name: String, shape: &[usize]) -> Result<Value> {
        let value = self.g.constant(&name, self.weights.get(&name, shape)?.clone());
        self.used.borrow_mut().insert(name);
        Ok(value)
    }

    fn name_in_file(&self, name: &str, ending: &str) -> String {
        let name = match self.names.iter().chain(names::USUAL).find(|pair| pair.0 == name) {
            Some((_, in_safetensors)) if self.format() == WeightFormat::Safetensors => {
                in_safetensors
            }
            _ => name,
        };
        [&self.prefix, name, ending].concat()
    }
}

/// Returns the name under which a matrix's updates count as used.
fn update_name(matrix: &str) -> String {
    format!("{matrix}.lora")
}
