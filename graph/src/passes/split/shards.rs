//! Decides which products a tensor split shards, and where it cuts them.
//!
//! A product whose input can be computed in parts, such as heads or an MLP's columns, takes each
//! part where it is, and the results are summed (row-parallel, in Megatron's terms). Any other
//! product is cut by its weight's rows (column-parallel).

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::cuts::{input_cuts, is_attention, is_weighted, lcm};
use crate::{Dim, Graph, Op, Tensor, Value};

/// A product is major, and so worth a round trip, if its layer's largest does at most this many
/// times its work.
const MAJOR_RATIO: usize = 4;
/// Kernels prefer widths that are multiples of these, so cuts are too if every device still gets a
/// shard.
const ALIGNMENTS: [usize; 2] = [32, 8];

/// A device and the range that it computes.
pub(super) type Shard = (usize, Range<usize>);

/// How a value can be computed in parts along an axis.
#[derive(Clone, Copy)]
struct Granularity {
    /// Cuts fall on multiples of this.
    step: usize,
    /// Whether attention is among what is cut.
    attends: bool,
}

/// The decisions of a tensor split.
pub(super) struct Shards {
    fractions: Vec<f64>,
    granularities: HashMap<(Value, usize), Granularity>,
    /// The products that are sums over devices, and the step at which their input is cut.
    summed: HashMap<Value, usize>,
    major: HashSet<Value>,
    /// The bytes by which each device is short of its share so far.
    deficit: Vec<f64>,
}

impl Shards {
    pub fn new(graph: &Graph, fractions: Vec<f64>) -> Self {
        let deficit = vec![0.0; fractions.len()];
        let major = major_products(graph);
        let mut shards = Self {
            fractions,
            granularities: HashMap::new(),
            summed: HashMap::new(),
            major,
            deficit,
        };
        for value in graph.values() {
            if let Some(step) = shards.step_of_sum(graph, value) {
                shards.summed.insert(value, step);
                continue;
            }
            for axis in 0..graph[value].ty.shape.len() {
                let granularity = shards.granularity(graph, value, axis);
                shards
                    .granularities
                    .extend(granularity.map(|granularity| ((value, axis), granularity)));
            }
        }
        shards
    }

    /// Returns whether computing only a part of the value saves reading a part of some weight.
    pub fn is_cuttable(&self, value: Value, axis: usize) -> bool {
        self.granularities.contains_key(&(value, axis))
    }

    /// Returns each device's range of the input's columns, for a product that is a sum over
    /// devices.
    pub fn terms(&mut self, graph: &Graph, product: Value) -> Option<Vec<Shard>> {
        let step = *self.summed.get(&product)?;
        let weight = weight(graph, product)?;
        Some(self.divide(weight.spec().row_len(), step, weight.spec().bytes()))
    }

    /// Returns each device's range of the result's columns, for a major product.
    pub fn columns(&mut self, graph: &Graph, product: Value) -> Option<Vec<Shard>> {
        let spec = weight(graph, product).filter(|_| self.major.contains(&product))?.spec();
        Some(self.divide(spec.shape[spec.shape.len() - 2], 1, spec.bytes()))
    }

    /// Returns the step at which a product's input is cut, if the product should be a sum over
    /// devices.
    fn step_of_sum(&self, graph: &Graph, product: Value) -> Option<usize> {
        let spec = weight(graph, product)?.spec();
        let input = graph[product].inputs[0];
        let granularity = self.granularities.get(&(input, graph[input].ty.shape.len() - 1))?;
        let step = lcm(granularity.step, spec.dtype.block_len());
        let divides = spec.row_len() > step && spec.row_len().is_multiple_of(step);
        (divides && (granularity.attends || self.major.contains(&product))).then_some(step)
    }

    fn granularity(&self, graph: &Graph, value: Value, axis: usize) -> Option<Granularity> {
        let node = &graph[value];
        let input_cuts = input_cuts(graph, value, axis)?;
        if is_weighted(graph, value) {
            return Some(Granularity { step: 1, attends: false });
        }
        let mut cut = node.inputs.iter().zip(input_cuts).filter_map(|(&input, input_cut)| {
            let input_cut = input_cut?;
            let granularity = self.granularities.get(&(input, input_cut.axis))?;
            Some(Granularity { step: input_cut.step_for(granularity.step)?, ..*granularity })
        });
        if is_attention(&node.op) {
            cut.next()?;
            let [heads, shared] = [0, 1].map(|x| graph[node.inputs[x]].ty.shape[1].fixed());
            return Some(Granularity {
                step: self.heads_in_a_step(heads?, shared?),
                attends: true,
            });
        }
        cut.reduce(|a, b| Granularity {
            step: lcm(a.step, b.step),
            attends: a.attends || b.attends,
        })
    }

    /// Returns how many query heads stay together: those of one KV head, unless there are enough
    /// devices to hold each KV head several times.
    fn heads_in_a_step(&self, heads: usize, kv_heads: usize) -> usize {
        let group = heads / kv_heads;
        let copies = (1..=self.fractions.len() / kv_heads).rfind(|&x| group.is_multiple_of(x));
        group / copies.unwrap_or(1)
    }

    /// Divides `len` among the devices in multiples of `step`. The remainder goes to the devices
    /// that have had too little so far, so that the layers together are even where no single one
    /// can be.
    fn divide(&mut self, len: usize, step: usize, bytes: usize) -> Vec<Shard> {
        let devices = self.fractions.len();
        let mut aligned = ALIGNMENTS.into_iter().map(|width| lcm(width, step));
        let step = aligned.find(|&step| len / step >= devices).unwrap_or(step);
        let steps = len.div_ceil(step);
        let mut counts = Vec::from_iter(self.fractions.iter().map(|x| (x * steps as f64) as usize));
        let each = bytes as f64 / steps as f64;
        for ((deficit, fraction), &count) in
            self.deficit.iter_mut().zip(&self.fractions).zip(&counts)
        {
            *deficit += fraction * bytes as f64 - each * count as f64;
        }
        let mut order = Vec::from_iter((0..devices).filter(|&x| self.fractions[x] > 0.0));
        order.sort_by(|&a, &b| self.deficit[b].total_cmp(&self.deficit[a]));
        let left_over = steps - counts.iter().sum::<usize>();
        for device in order.into_iter().cycle().take(left_over) {
            counts[device] += 1;
            self.deficit[device] -= each;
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

/// Returns the products that are large for their layer. See [`MAJOR_RATIO`].
fn major_products(graph: &Graph) -> HashSet<Value> {
    let work = |value: Value| {
        let for_a_token: usize = graph[value].ty.shape.iter().filter_map(Dim::fixed).product();
        weight(graph, value).map_or(0, |weight| for_a_token.saturating_mul(weight.spec().row_len()))
    };
    let layer_of = graph.layer_of();
    let mut most = HashMap::new();
    for value in graph.values() {
        let most = most.entry(layer_of[value.0]).or_insert(1);
        *most = work(value).max(*most);
    }
    graph
        .values()
        .filter(|&x| work(x).saturating_mul(MAJOR_RATIO) >= most[&layer_of[x.0]])
        .collect()
}
