//! Adds nodes to the graph, and turns arrays into values of the shapes that ops need.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use strata_core::{Builder, DType, Dim, Graph, Op, Reduce, SizeExpr, Tensor, Value};

use super::{Array, Data, Elem, MAX_EXACT, MAX_KNOWN, Scalar, product};
use crate::formats::onnx::{Imported, require};

const MAX_NODES: usize = 500_000;
/// Expanded weights have at most this many times the elements of the file's tensors.
const MAX_EXPANSION: usize = 64;

/// A graph in the making. A node that is asked for twice is added once.
#[derive(Default)]
pub(in crate::formats::onnx) struct Emitter {
    g: Builder,
    /// The name that new nodes get.
    name: RefCell<String>,
    /// Each node so far, by a description of its op and inputs.
    added: RefCell<HashMap<String, Value>>,
    weights: RefCell<HashMap<Value, Tensor>>,
    /// The elements that may still be made by expanding quantized weights.
    allowance: Cell<usize>,
    /// The values that depend on no input.
    constants: RefCell<HashSet<Value>>,
}

impl Emitter {
    pub fn finish(self) -> Graph {
        self.g.finish().without_unused()
    }

    pub fn name_nodes(&self, name: &str) {
        self.name.replace(name.into());
    }

    /// Declares an input. Integers and booleans come as ids.
    pub fn input(&self, name: &str, elem: Elem, shape: Vec<Dim>) -> Imported<Array> {
        let dtype = if elem == Elem::Float { DType::F32 } else { DType::U32 };
        Ok(Array::new(elem, shape.clone(), self.g.input(name, dtype, shape)?))
    }

    /// Declares an output, which is `f32` whatever its type in the file.
    pub fn output(&self, name: &str, x: &Array) -> Imported<()> {
        let is_exact =
            |item: &Scalar| !matches!(item, Scalar::Int(x) if x.unsigned_abs() > MAX_EXACT);
        let are_exact = x.items().unwrap_or_default().iter().all(is_exact);
        require(are_exact, format_args!("it has integers beyond {MAX_EXACT}"))?;
        self.name_nodes(name);
        Ok(self.g.output(name, self.plain(x, x.shape.clone())?)?)
    }

    pub fn weight(&self, name: &str, elem: Elem, tensor: &Tensor) -> Array {
        let value = self.g.constant(name, tensor.clone());
        self.weights.borrow_mut().insert(value, tensor.clone());
        self.constants.borrow_mut().insert(value);
        Array::new(elem, tensor.shape().iter().map(|&len| len.into()).collect(), value)
    }

    /// Adds a weight from the file.
    pub fn initializer(&self, name: &str, elem: Elem, tensor: &Tensor) -> Array {
        self.allowance.update(|left| left.saturating_add(MAX_EXPANSION * tensor.spec().elements()));
        self.weight(name, elem, tensor)
    }

    /// Refuses to expand weights without end, as a small file with many nodes could ask.
    pub fn expand_weights(&self, elements: usize) -> Imported<()> {
        let left = self.allowance.get().checked_sub(elements.saturating_sub(4 * MAX_KNOWN));
        self.allowance.set(left.ok_or("too many nodes share its weights")?);
        Ok(())
    }

    /// Returns the tensor that stores an array, in whatever order, if it is one from the file.
    pub fn stored_weight(&self, x: &Array) -> Option<Tensor> {
        let Data::Stored { value, .. } = x.data else { return None };
        self.weights.borrow().get(&value).cloned()
    }

    /// Returns the elements of a known array, or of a weight as the file has it.
    pub fn constant_numbers(&self, x: &Array, what: &str) -> Imported<Vec<f32>> {
        match self.stored_weight(x).filter(|_| x.order().is_sorted()) {
            Some(tensor) => Ok(tensor.to_f32()),
            None => x.numbers(what),
        }
    }

    pub fn emit(&self, op: Op, inputs: &[Value]) -> Imported<Value> {
        let key = format!("{op:?} {inputs:?}");
        if let Some(&value) = self.added.borrow().get(&key) {
            return Ok(value);
        }
        let value = self.g.apply_named(&self.name.borrow(), op, inputs)?;
        require(value.index() < MAX_NODES, format_args!("the graph is over {MAX_NODES} nodes"))?;
        if inputs.iter().all(|&input| self.is_constant(input)) {
            self.constants.borrow_mut().insert(value);
        }
        self.added.borrow_mut().insert(key, value);
        Ok(value)
    }

    pub(super) fn is_constant(&self, value: Value) -> bool {
        self.constants.borrow().contains(&value)
    }

    pub fn shape_of(&self, value: Value) -> Imported<Vec<Dim>> {
        Ok(self.g.type_of(value)?.shape)
    }

    /// Returns a value in another shape.
    pub(super) fn shaped(&self, value: Value, shape: Vec<Dim>) -> Imported<Value> {
        if self.shape_of(value)? == shape {
            Ok(value)
        } else {
            self.emit(Op::Reshape(shape), &[value])
        }
    }

    /// Returns an array's elements in row-major order, as floats of `shape`.
    pub fn plain(&self, x: &Array, shape: Vec<Dim>) -> Imported<Value> {
        self.arranged(x, &Vec::from_iter(0..x.rank()), shape)
    }

    /// Returns an array's elements with its axes in `order`, as floats of `shape`.
    pub fn arranged(&self, x: &Array, order: &[usize], shape: Vec<Dim>) -> Imported<Value> {
        let wanted = runs(x, order);
        let value = match &x.data {
            Data::Known(items) if wanted.len() <= 1 => self.literal(items, &shape)?,
            Data::Known(items) => self.literal(items, &x.shape)?,
            Data::Stored { value, .. } if self.ids(x).is_some() => {
                self.emit(Op::ToFloat, &[*value])?
            }
            Data::Stored { value, .. } => *value,
        };
        let stored = x.order();
        let place = |run: &Vec<usize>| stored.iter().position(|&axis| axis == run[0]);
        if wanted.is_sorted_by_key(place) {
            return self.shaped(value, shape);
        }
        let mut present = wanted.clone();
        present.sort_by_key(place);
        let lens = present.iter().map(|run| product(&x.dims(run))).collect::<Imported<_>>()?;
        let axes = wanted.iter().filter_map(|run| present.iter().position(|x| x == run)).collect();
        self.shaped(self.emit(Op::Transpose { axes }, &[self.shaped(value, lens)?])?, shape)
    }

    /// Returns the value of an array that is stored as ids in row-major order or any other.
    pub fn ids(&self, x: &Array) -> Option<Value> {
        let Data::Stored { value, .. } = x.data else { return None };
        self.g.type_of(value).is_ok_and(|ty| ty.dtype == DType::U32).then_some(value)
    }

    /// Adds the id of the first highest element along the middle one of three axes.
    pub(super) fn first_highest(&self, value: Value) -> Imported<Value> {
        let _scope = self.g.scope(self.name.borrow().clone());
        Ok(self.g.argmax(value, 1)?)
    }

    /// Adds a constant that is 1 throughout.
    pub(super) fn ones(&self, len: Dim) -> Imported<Value> {
        self.emit(Op::Expand(vec![len]), &[self.literal(&[Scalar::Int(1)], &[])?])
    }

    /// Adds the elements of a known array to the graph.
    fn literal(&self, items: &[Scalar], shape: &[Dim]) -> Imported<Value> {
        require(!items.is_empty(), "tensors with no elements are not supported")?;
        let Some(numbers) = items.iter().map(Scalar::number).collect::<Option<Vec<_>>>() else {
            let mut values = items.iter().map(|item| match item {
                Scalar::Size(size) => self.size_value(size),
                item => self.literal(std::slice::from_ref(item), &[1.into()]),
            });
            let first = values.next().ok_or("it is empty")??;
            return values.try_fold(first, |all, x| self.emit(Op::Concat { axis: 0 }, &[all, x?]));
        };
        let key = format!("{numbers:?} {shape:?}");
        if let Some(&value) = self.added.borrow().get(&key) {
            return Ok(value);
        }
        let shape = Vec::from_iter(shape.iter().filter_map(Dim::fixed));
        let value = self.g.constant("literal", Tensor::from_f32(&shape, numbers)?);
        self.constants.borrow_mut().insert(value);
        self.added.borrow_mut().insert(key, value);
        Ok(value)
    }

    /// Adds a size as a float, by counting up to it.
    fn size_value(&self, size: &SizeExpr) -> Imported<Value> {
        let lowest = size.lowest().ok_or("a difference of sizes cannot be used as a number")?;
        let len = size.minus(&lowest.into())?.plus(&1.into())?.try_into()?;
        let counted = self.emit(Op::ToFloat, &[self.emit(Op::Iota(len), &[])?])?;
        let last = self.emit(Op::Reduce { kind: Reduce::Max, axis: 0 }, &[counted])?;
        let lowest = self.literal(&[Scalar::Int(lowest)], &[])?;
        self.emit(Op::Binary(strata_core::Binary::Add), &[last, lowest])
    }
}

/// Cuts a list of an array's axes into runs that are also stored one after another. Axes of length
/// 1 are left out.
pub(super) fn runs(x: &Array, axes: &[usize]) -> Vec<Vec<usize>> {
    let is_long = |axis: &usize| x.shape[*axis] != Dim::Fixed(1);
    let stored = Vec::from_iter(x.order().into_iter().filter(is_long));
    let axes = Vec::from_iter(axes.iter().copied().filter(is_long));
    let are_neighbours = |a: &usize, b: &usize| stored.windows(2).any(|pair| pair == [*a, *b]);
    axes.chunk_by(are_neighbours).map(<[usize]>::to_vec).collect()
}

/// Cuts `shape` into parts whose products are `lens`, and returns the length of each part.
pub(super) fn partition(shape: &[Dim], lens: &[Dim]) -> Option<Vec<usize>> {
    let mut rest = shape;
    let mut counts = Vec::new();
    for len in lens {
        let count = (0..=rest.len()).find(|&n| product(&rest[..n]).is_ok_and(|x| x == *len))?;
        counts.push(count);
        rest = &rest[count..];
    }
    // Only axes of length 1 are left.
    *counts.last_mut()? += rest.len();
    Some(counts)
}
