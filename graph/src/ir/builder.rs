//! Builds graphs one checked node at a time.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::infer;
use crate::{
    Attention, Binary, DType, DeltaRule, Dim, Error, Graph, Keys, Node, Norm, Op, Reduce, Result,
    RopeStyle, Tensor, Type, Unary, Value, Window,
};

/// Builds a [`Graph`], checking each node as it is added. [`Op`] defines what each one means.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    /// The open scopes, outermost first.
    scopes: RefCell<Vec<OpenScope>>,
    /// Each version of state that has been changed in place, with the op that changed it.
    overwritten: RefCell<HashMap<Value, &'static str>>,
    constants: RefCell<HashMap<String, Value>>,
    part: Cell<usize>,
}

/// A scope that has not been dropped yet.
struct OpenScope {
    /// The names of this scope and those around it, joined by dots.
    path: String,
    layer: Option<Arc<str>>,
}

/// A guard that keeps a [`Builder::scope`] or a [`Builder::layer`] open until it is dropped.
#[must_use]
pub struct Scope<'a>(&'a Builder);

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        self.0.scopes.borrow_mut().pop();
    }
}

/// The inputs of [`Keys::Paged`].
#[derive(Clone, Copy, Debug)]
pub struct Paging {
    pub positions: Value,
    pub sequences: Value,
    pub pages: Value,
    pub page_size: usize,
}

/// The inputs that group a step's rows into runs, along which recurrent state is carried.
///
/// The state is `F32` `[slots, ..]`, and both inputs are ids `[T]`. The rows of a run are adjacent
/// and in order.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    /// [`crate::PADDING`] to carry on from the row before, or else the slot that the row starts
    /// from. Before the first row, and past the last slot, there are zeros.
    pub from: Value,
    /// The slot that gets the state after the row, or [`crate::PADDING`]. No two rows name the
    /// same one, and none names a slot that another run starts from.
    pub to: Value,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn finish(self) -> Graph {
        self.graph.into_inner()
    }

    /// Opens a scope, whose name is a prefix of the names of the nodes that are added in it.
    ///
    /// Outside any layer, a scope with a number in its name, such as `block.3` or `block.3.mlp`,
    /// also opens the layer `block.3`.
    pub fn scope(&self, name: impl Into<String>) -> Scope<'_> {
        let path = self.path_to(&name.into());
        let layer = self.open_layer().or_else(|| up_to_first_number(&path).map(Arc::from));
        self.scopes.borrow_mut().push(OpenScope { path, layer });
        Scope(self)
    }

    /// Opens a [`Self::scope`] and declares that its nodes are one layer, whatever its name. A
    /// layer split keeps them on one device. See [`Graph::layers`].
    pub fn layer(&self, name: impl Into<String>) -> Scope<'_> {
        let path = self.path_to(&name.into());
        let layer = Some(path.as_str().into());
        self.scopes.borrow_mut().push(OpenScope { path, layer });
        Scope(self)
    }

    /// Puts each node so far that has no layer into the one that its name gives, up to its first
    /// number: `h.3.up` goes into `h.3`. It is for readers of file formats that define layers so.
    pub fn declare_numbered_layers(&self) {
        for node in self.graph.borrow_mut().nodes.iter_mut().filter(|node| node.layer.is_none()) {
            node.layer = up_to_first_number(&node.name).map(Arc::from);
        }
    }

    /// Starts another function within the graph, such as a draft head, which may share the weights
    /// and inputs so far. A plan changes state only in the parts that its outputs are from.
    pub fn new_part(&self) {
        self.part.set(self.part.get() + 1);
    }

    pub fn type_of(&self, value: Value) -> Result<Type> {
        Ok(node(&self.graph.borrow(), value)?.ty.clone())
    }

    /// Declares an input, which the caller writes before each run. Scopes do not prefix its name.
    pub fn input(&self, name: &str, dtype: DType, shape: Vec<Dim>) -> Result<Value> {
        if self.graph.borrow().input_named.contains_key(name) {
            return Err(node_error(name, "there is already an input of that name"));
        }
        if !matches!(dtype, DType::F32 | DType::U32) {
            return Err(node_error(name, format!("an input is f32 or u32, not {dtype}")));
        }
        self.declare(name, Op::Input, Type { dtype, shape })
    }

    pub(crate) fn find_input(&self, name: &str) -> Option<Value> {
        self.graph.borrow().input_named.get(name).copied()
    }

    /// Returns the most recently added node that `is_wanted` accepts.
    pub(crate) fn find_latest(&self, is_wanted: impl Fn(&Node) -> bool) -> Option<Value> {
        self.graph.borrow().nodes.iter().rposition(is_wanted).map(Value)
    }

    /// Declares state, such as a KV cache, which starts as zeros and persists between runs.
    pub fn state(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Value> {
        let name = self.path_to(name);
        // Devices write whole 32-bit words, so two entries must never share one.
        let is_valid = match (dtype, shape) {
            (DType::F32, [_, _, ..]) => true,
            (DType::F16, [_, .., len]) => len.is_multiple_of(2),
            (DType::Int8, [_, .., len]) => len.is_multiple_of(dtype.block_len()),
            _ => false,
        };
        if !is_valid {
            let needs = "state has two or more axes, and is f32, or f16 with an even last axis, or \
                         int8 with one that divides by 32";
            return Err(node_error(&name, format!("{needs}; found {dtype} {shape:?}")));
        }
        let shape = shape.iter().map(|&len| len.into()).collect();
        self.declare(&name, Op::State, Type { dtype, shape })
    }

    /// Adds a weight or any other fixed tensor. Scopes do not prefix its name. Adding the same
    /// tensor under the same name again returns the same value, so the device holds one copy.
    pub fn constant(&self, name: &str, tensor: Tensor) -> Value {
        if let Some(&known) = self.constants.borrow().get(name)
            && matches!(&self.graph.borrow()[known].op, Op::Constant(x) if x.is_same(&tensor))
        {
            return known;
        }
        let ty = tensor.spec().into();
        let value = self.push(name.into(), Op::Constant(tensor), &[], ty);
        self.constants.borrow_mut().insert(name.into(), value);
        value
    }

    pub fn scalar(&self, value: f32) -> Value {
        self.constant(&value.to_string(), Tensor::scalar(value))
    }

    /// Gives a value a name by which it can be read after a run.
    pub fn output(&self, name: &str, value: Value) -> Result<()> {
        let mut graph = self.graph.borrow_mut();
        if node(&graph, value)?.is_state() {
            return Err(node_error(name, "state cannot be an output; gather from it"));
        }
        if graph.output_named.contains_key(name) {
            return Err(node_error(name, "there is already an output of that name"));
        }
        graph.push_output(name, value);
        Ok(())
    }

    /// Adds a node that is named after its op.
    pub fn apply(&self, op: Op, inputs: &[Value]) -> Result<Value> {
        self.apply_named(op.name(), op, inputs)
    }

    /// Adds a node with a name of the caller's choice, after checking that its inputs suit its op.
    pub fn apply_named(&self, name: &str, op: Op, inputs: &[Value]) -> Result<Value> {
        let name = self.path_to(name);
        let ty = {
            let graph = self.graph.borrow();
            let nodes: Vec<_> = inputs.iter().map(|&x| node(&graph, x)).collect::<Result<_>>()?;
            if let Some(&old) = inputs.iter().find(|x| self.overwritten.borrow().contains_key(x)) {
                let state = &graph[graph.owner(old)].name;
                let change = self.overwritten.borrow()[&old];
                return Err(node_error(
                    &name,
                    format!("reads \"{state}\" as it was before a {change}"),
                ));
            }
            infer::result_type(&op, &nodes).map_err(|message| node_error(&name, message))?
        };
        if op.changes_state() {
            self.overwritten.borrow_mut().insert(inputs[0], op.name());
        }
        Ok(self.push(name, op, inputs, ty))
    }

    fn declare(&self, name: &str, op: Op, ty: Type) -> Result<Value> {
        infer::check_shape(&ty.shape).map_err(|message| node_error(name, message))?;
        Ok(self.push(name.into(), op, &[], ty))
    }

    fn push(&self, name: String, op: Op, inputs: &[Value], ty: Type) -> Value {
        let inputs = inputs.to_vec();
        let part = self.part.get();
        let layer = self.open_layer();
        self.graph.borrow_mut().push(Node { name, op, inputs, ty, device: 0, part, layer })
    }

    fn open_layer(&self) -> Option<Arc<str>> {
        self.scopes.borrow().last()?.layer.clone()
    }

    fn path_to(&self, name: &str) -> String {
        self.scopes
            .borrow()
            .last()
            .map_or_else(|| name.into(), |scope| format!("{}.{name}", scope.path))
    }
}

/// Shorthand for [`Builder::apply`].
impl Builder {
    pub fn iota(&self, len: impl Into<Dim>) -> Result<Value> {
        self.apply(Op::Iota(len.into()), &[])
    }

    pub fn unary(&self, op: Unary, x: Value) -> Result<Value> {
        self.apply(Op::Unary(op), &[x])
    }

    pub fn binary(&self, op: Binary, a: Value, b: Value) -> Result<Value> {
        self.apply(Op::Binary(op), &[a, b])
    }

    pub fn add(&self, a: Value, b: Value) -> Result<Value> {
        self.binary(Binary::Add, a, b)
    }

    pub fn mul(&self, a: Value, b: Value) -> Result<Value> {
        self.binary(Binary::Mul, a, b)
    }

    /// Adds an [`Op::Where`].
    pub fn select(&self, condition: Value, a: Value, b: Value) -> Result<Value> {
        self.apply(Op::Where, &[condition, a, b])
    }

    pub fn to_float(&self, ids: Value) -> Result<Value> {
        self.apply(Op::ToFloat, &[ids])
    }

    pub fn to_ids(&self, x: Value) -> Result<Value> {
        self.apply(Op::ToIds, &[x])
    }

    pub fn reduce(&self, kind: Reduce, x: Value, axis: usize) -> Result<Value> {
        self.apply(Op::Reduce { kind, axis }, &[x])
    }

    pub fn softmax(&self, x: Value) -> Result<Value> {
        self.apply(Op::Softmax, &[x])
    }

    pub fn rms_norm(&self, x: Value, weight: Value, eps: f32) -> Result<Value> {
        self.apply(Op::Norm { kind: Norm::Rms, eps }, &[x, weight])
    }

    /// Normalizes each group of `x [.., G, N]`, then multiplies by `weight [G, N]`.
    pub fn grouped_rms_norm(&self, x: Value, weight: Value, eps: f32) -> Result<Value> {
        let len = self.type_of(weight)?.shape.last().and_then(Dim::fixed).unwrap_or(1);
        let ones = self.constant("ones", Tensor::from_f32(&[len], vec![1.0; len])?);
        self.mul(self.rms_norm(x, ones, eps)?, weight)
    }

    pub fn layer_norm(&self, x: Value, weight: Value, eps: f32) -> Result<Value> {
        self.apply(Op::Norm { kind: Norm::Layer, eps }, &[x, weight])
    }

    pub fn reshape(&self, x: Value, shape: Vec<Dim>) -> Result<Value> {
        self.apply(Op::Reshape(shape), &[x])
    }

    pub fn transpose(&self, x: Value, axes: &[usize]) -> Result<Value> {
        self.apply(Op::Transpose { axes: axes.to_vec() }, &[x])
    }

    pub fn slice(&self, x: Value, axis: usize, range: Range<usize>) -> Result<Value> {
        self.apply(Op::Slice { axis, range }, &[x])
    }

    pub fn narrow(&self, x: Value, axis: usize, start: Dim, len: Dim) -> Result<Value> {
        self.apply(Op::Narrow { axis, start, len, step: 1 }, &[x])
    }

    pub fn expand(&self, x: Value, shape: Vec<Dim>) -> Result<Value> {
        self.apply(Op::Expand(shape), &[x])
    }

    pub fn concat(&self, a: Value, b: Value, axis: usize) -> Result<Value> {
        self.apply(Op::Concat { axis }, &[a, b])
    }

    pub fn gather(&self, table: Value, ids: Value) -> Result<Value> {
        self.apply(Op::Gather, &[table, ids])
    }

    pub fn scatter(&self, state: Value, entries: Value, slots: Value) -> Result<Value> {
        self.apply(Op::Scatter, &[state, entries, slots])
    }

    pub fn matmul(&self, x: Value, w: Value) -> Result<Value> {
        self.apply(Op::MatMul, &[x, w])
    }

    pub fn batch_matmul(&self, a: Value, b: Value) -> Result<Value> {
        self.apply(Op::BatchMatMul, &[a, b])
    }

    pub fn conv(&self, x: Value, w: Value, window: Window, groups: usize) -> Result<Value> {
        self.apply(Op::Conv { window, groups }, &[x, w])
    }

    pub fn pool(&self, kind: Reduce, x: Value, window: Window) -> Result<Value> {
        self.apply(Op::Pool { kind, window }, &[x])
    }

    pub fn batch_attention(
        &self,
        qkv: [Value; 3],
        bias: Option<Value>,
        scale: f32,
    ) -> Result<Value> {
        let inputs = Vec::from_iter(qkv.into_iter().chain(bias));
        self.apply(Op::BatchAttention { scale, bias: bias.is_some() }, &inputs)
    }

    pub fn head_matmul(&self, x: Value, w: Value) -> Result<Value> {
        self.apply(Op::HeadMatMul, &[x, w])
    }

    pub fn top_k(&self, scores: Value, k: usize) -> Result<Value> {
        self.apply(Op::TopK { k, groups: None }, &[scores])
    }

    pub fn pick(&self, x: Value, ids: Value) -> Result<Value> {
        self.apply(Op::Pick, &[x, ids])
    }

    pub fn expert_matmul(
        &self,
        x: Value,
        w: Value,
        ids: Value,
        bias: Option<Value>,
    ) -> Result<Value> {
        let inputs: Vec<_> = [x, w, ids].into_iter().chain(bias).collect();
        self.apply(Op::ExpertMatMul { bias: bias.is_some() }, &inputs)
    }

    pub fn mix(&self, y: Value, weights: Value) -> Result<Value> {
        self.apply(Op::Mix, &[y, weights])
    }

    pub fn rotations(&self, positions: Value, frequencies: &[f64], scale: f32) -> Result<Value> {
        self.apply(
            Op::Rotations { frequencies: frequencies.into(), scale, growth: None },
            &[positions],
        )
    }

    pub fn rope(&self, x: Value, rotations: Value, style: RopeStyle) -> Result<Value> {
        self.apply(Op::Rope(style), &[x, rotations])
    }

    /// Adds attention among the rows of one sequence, with no KV cache.
    pub fn attention(&self, qkv: [Value; 3], causal: bool, settings: Attention) -> Result<Value> {
        let keys = Keys::Rows { causal };
        self.apply(Op::Attention { settings, keys, spans: false, sinks: false }, &qkv)
    }

    /// Adds attention to keys and values in a paged KV cache.
    pub fn paged_attention(
        &self,
        [q, k, v]: [Value; 3],
        paging: Paging,
        sinks: Option<Value>,
        settings: Attention,
    ) -> Result<Value> {
        let mut inputs = vec![q, k, v, paging.positions, paging.sequences, paging.pages];
        inputs.extend(sinks);
        let keys = Keys::Paged { page_size: paging.page_size };
        self.apply(Op::Attention { settings, keys, spans: false, sinks: sinks.is_some() }, &inputs)
    }

    /// Adds attention to a paged KV cache in which each row sees ahead to its entry of `span_ends`.
    pub fn span_attention(
        &self,
        [q, k, v]: [Value; 3],
        paging: Paging,
        span_ends: Value,
        settings: Attention,
    ) -> Result<Value> {
        let inputs = [q, k, v, paging.positions, paging.sequences, paging.pages, span_ends];
        let keys = Keys::Paged { page_size: paging.page_size };
        self.apply(Op::Attention { settings, keys, spans: true, sinks: false }, &inputs)
    }

    pub fn convolve(
        &self,
        state: Value,
        x: Value,
        weight: Value,
        runs: Runs,
        dilation: usize,
    ) -> Result<Value> {
        self.apply(Op::Convolve { dilation }, &[state, x, weight, runs.from, runs.to])
    }

    pub fn delta_rule(
        &self,
        state: Value,
        [qkv, log_decay, beta]: [Value; 3],
        runs: Runs,
        settings: DeltaRule,
    ) -> Result<Value> {
        self.apply(Op::DeltaRule(settings), &[state, qkv, log_decay, beta, runs.from, runs.to])
    }

    /// Adds an [`Op::SelectiveScan`] of `xbc`, `dt`, `gate` and `ad`.
    pub fn selective_scan(&self, state: Value, inputs: [Value; 4], runs: Runs) -> Result<Value> {
        self.apply(Op::SelectiveScan, &[&[state], &inputs[..], &[runs.from, runs.to]].concat())
    }

    pub fn edit_logits(&self, logits: Value, settings: Value, edits: Value) -> Result<Value> {
        self.apply(Op::EditLogits, &[logits, settings, edits])
    }

    pub fn sample(&self, logits: Value, settings: Value, vocabulary: usize) -> Result<Value> {
        self.apply(Op::Sample { vocabulary }, &[logits, settings])
    }
}

/// Returns a dotted path up to and including its first part that is a number.
fn up_to_first_number(path: &str) -> Option<&str> {
    let mut end = 0;
    for part in path.split('.') {
        end += part.len();
        if part.parse::<usize>().is_ok() {
            return Some(&path[..end]);
        }
        end += 1;
    }
    None
}

fn node(graph: &Graph, value: Value) -> Result<&Node> {
    graph.nodes.get(value.0).ok_or_else(|| Error::Input("a value is from another builder".into()))
}

fn node_error(node: &str, message: impl Into<String>) -> Error {
    Error::Node { node: node.into(), message: message.into() }
}
