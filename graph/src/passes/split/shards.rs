//! Which products a tensor split shards, and where it cuts them.
//!
//! A product whose input can be computed in parts, such as heads or an MLP's columns, takes each
//! part where it is, and the results are summed. Any other product is cut by its weight's rows.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::cuts::{follows, is_attention, is_weighted, lcm};
use crate::{Dim, Graph, Op, Tensor, Value};

/// A product is worth a round trip if it does a quarter of the work of its layer's largest.
const MINOR: usize = 4;
/// Kernels like widths that are multiples of these, so cuts are too, where enough are left.
const TIDY: [usize; 2] = [32, 8];

/// A device and its range.
pub(super) type Shard = (usize, Range<usize>);

/// How a value can be computed in parts along an axis.
#[derive(Clone, Copy)]
struct Grain {
    /// Cuts fall on its multiples.
    step: usize,
    /// Whether attention is among what is cut.
    attends: bool,
}

pub(super) struct Shards {
    fractions: Vec<f64>,
    grains: HashMap<(Value, usize), Grain>,
    /// The products that are sums over devices, and the step at which their input is cut.
    summed: HashMap<Value, usize>,
    major: HashSet<Value>,
    /// The bytes by which each device is short of its share so far.
    owed: Vec<f64>,
}

impl Shards {
    pub fn new(graph: &Graph, fractions: Vec<f64>) -> Self {
        let (owed, major) = (vec![0.0; fractions.len()], major_products(graph));
        let mut shards =
            Self { fractions, grains: HashMap::new(), summed: HashMap::new(), major, owed };
        for value in graph.values() {
            if let Some(step) = shards.step_of_sum(graph, value) {
                shards.summed.insert(value, step);
                continue;
            }
            for axis in 0..graph[value].ty.shape.len() {
                let grain = shards.grain(graph, value, axis);
                shards.grains.extend(grain.map(|grain| ((value, axis), grain)));
            }
        }
        shards
    }

    /// Whether computing a part of the value spares a part of some weight.
    pub fn is_cuttable(&self, value: Value, axis: usize) -> bool {
        self.grains.contains_key(&(value, axis))
    }

    /// The ranges of its input's columns, for a product that is a sum over devices.
    pub fn terms(&mut self, graph: &Graph, product: Value) -> Option<Vec<Shard>> {
        let (step, weight) = (*self.summed.get(&product)?, weight(graph, product)?);
        Some(self.divide(weight.spec().row_len(), step, weight.spec().bytes()))
    }

    /// The ranges of its own columns, for a product that is worth joining from parts.
    pub fn columns(&mut self, graph: &Graph, product: Value) -> Option<Vec<Shard>> {
        let spec = weight(graph, product).filter(|_| self.major.contains(&product))?.spec();
        Some(self.divide(spec.shape[spec.shape.len() - 2], 1, spec.bytes()))
    }

    fn step_of_sum(&self, graph: &Graph, product: Value) -> Option<usize> {
        let (spec, input) = (weight(graph, product)?.spec(), graph[product].inputs[0]);
        let grain = self.grains.get(&(input, graph[input].ty.shape.len() - 1))?;
        let step = lcm(grain.step, spec.dtype.block_len());
        let divides = spec.row_len() > step && spec.row_len().is_multiple_of(step);
        (divides && (grain.attends || self.major.contains(&product))).then_some(step)
    }

    fn grain(&self, graph: &Graph, value: Value, axis: usize) -> Option<Grain> {
        let (node, follows) = (&graph[value], follows(graph, value, axis)?);
        if is_weighted(graph, value) {
            return Some(Grain { step: 1, attends: false });
        }
        let mut cut = node.inputs.iter().zip(follows).filter_map(|(&input, follow)| {
            let (follow, grain) = (follow?, self.grains.get(&(input, follow?.axis))?);
            Some(Grain { step: follow.step_for(grain.step)?, ..*grain })
        });
        if is_attention(&node.op) {
            cut.next()?;
            let [heads, shared] = [0, 1].map(|x| graph[node.inputs[x]].ty.shape[1].fixed());
            return Some(Grain { step: self.heads_in_a_step(heads?, shared?), attends: true });
        }
        cut.reduce(|a, b| Grain { step: lcm(a.step, b.step), attends: a.attends || b.attends })
    }

    /// The query heads of one KV head stay together, unless there are devices enough to hold
    /// each KV head several times.
    fn heads_in_a_step(&self, heads: usize, kv_heads: usize) -> usize {
        let group = heads / kv_heads;
        let copies = (1..=self.fractions.len() / kv_heads).rfind(|&x| group.is_multiple_of(x));
        group / copies.unwrap_or(1)
    }

    /// Steps that do not divide evenly go to the devices that have so far had too little, so that
    /// the layers together are even where no single one can be.
    fn divide(&mut self, len: usize, step: usize, bytes: usize) -> Vec<Shard> {
        let devices = self.fractions.len();
        let mut tidy = TIDY.into_iter().map(|width| lcm(width, step));
        let step = tidy.find(|&step| len / step >= devices).unwrap_or(step);
        let steps = len.div_ceil(step);
        let mut counts = Vec::from_iter(self.fractions.iter().map(|x| (x * steps as f64) as usize));
        let each = bytes as f64 / steps as f64;
        for ((owed, fraction), &count) in self.owed.iter_mut().zip(&self.fractions).zip(&counts) {
            *owed += fraction * bytes as f64 - each * count as f64;
        }
        let mut order = Vec::from_iter((0..devices).filter(|&x| self.fractions[x] > 0.0));
        order.sort_by(|&a, &b| self.owed[b].total_cmp(&self.owed[a]));
        let left_over = steps - counts.iter().sum::<usize>();
        for device in order.into_iter().cycle().take(left_over) {
            counts[device] += 1;
            self.owed[device] -= each;
        }
        let mut end = 0;
        let ranges = counts.into_iter().map(|count| {
            let start = end;
            end = len.min(start + count * step);
            start..end
        });
        ranges.enumerate().filter(|(_, range)| !range.is_empty()).collect()
    }
}

fn weight(graph: &Graph, product: Value) -> Option<&Tensor> {
    match &graph[*graph[product].inputs.get(1).filter(|_| is_weighted(graph, product))?].op {
        Op::Constant(weight) => Some(weight),
        _ => None,
    }
}

fn major_products(graph: &Graph) -> HashSet<Value> {
    let work = |value: Value| {
        let for_a_token: usize = graph[value].ty.shape.iter().filter_map(Dim::fixed).product();
        weight(graph, value).map_or(0, |weight| for_a_token.saturating_mul(weight.spec().row_len()))
    };
    let (layer_of, mut most) = (graph.layer_of(), HashMap::new());
    for value in graph.values() {
        let most = most.entry(layer_of[value.0]).or_insert(1);
        *most = work(value).max(*most);
    }
    graph.values().filter(|&x| work(x).saturating_mul(MINOR) >= most[&layer_of[x.0]]).collect()
}
