//! Builds the graph of an ONNX file, or lists all that stands in the way.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet};

use strata_core::{Dim, Graph};

use super::array::{Array, Elem, Emitter, MAX_RANK};
use super::call::Call;
use super::file::{Constant, Node, OnnxFile};
use super::overflow::OverflowCheck;
use super::{Imported, Refusal, ops, patterns, proto, refuse, require};
use crate::error::{Error, Result, excerpt};

/// How many kinds of problem an error lists, and how many nodes for each.
const SHOWN: [usize; 2] = [200, 5];
const MAX_SIZE_NAME_BYTES: usize = 256;

/// The state of an import.
pub(super) struct Importer<'a> {
    pub g: Emitter,
    pub opset: i64,
    /// The value of each name so far. A name is absent if its node was refused or skipped.
    pub values: HashMap<&'a str, Array>,
    producers: HashMap<&'a str, &'a Node>,
    /// For the result of a node that changes nothing, the name of its input.
    aliases: HashMap<&'a str, &'a str>,
    /// The names that a node or the caller reads.
    read: HashSet<&'a str>,
    overflow: OverflowCheck,
    /// Each problem, with the nodes or tensors that have it.
    problems: BTreeMap<String, Vec<String>>,
}

impl OnnxFile {
    /// Translates the model. If that fails, the error has every op that is not supported.
    pub fn graph(&self) -> Result<Graph> {
        let read = self.nodes.iter().flat_map(|node| &node.inputs).chain(&self.outputs);
        let mut importer = Importer {
            g: Emitter::default(),
            opset: self.opset,
            values: HashMap::new(),
            producers: HashMap::new(),
            aliases: HashMap::new(),
            read: read.map(String::as_str).collect(),
            overflow: OverflowCheck::default(),
            problems: BTreeMap::new(),
        };
        let invalid = |problem| Error::invalid(&self.weights.place, problem);
        let nodes = self.sorted_nodes().map_err(|Refusal(problem)| invalid(problem))?;
        importer.add_leaves(self);
        for node in nodes {
            let added = importer.add(node);
            importer.note(&excerpt(&node.op), &node.name, added);
        }
        for name in &self.outputs {
            let Importer { g, values, overflow, .. } = &importer;
            let added = values.get(name.as_str()).map(|x| g.output(name, &overflow.apply(g, x)?));
            importer.note("output", name, added.unwrap_or(Ok(())));
        }
        match importer.problems.is_empty() {
            true => Ok(importer.g.finish()),
            false => Err(invalid(report(&importer.problems))),
        }
    }

    /// Returns the nodes that the outputs need, each after its inputs and otherwise in the file's
    /// order. Some converters add nodes at the end, whatever the standard says.
    fn sorted_nodes(&self) -> Imported<Vec<&Node>> {
        require(!self.outputs.is_empty(), "the graph has no outputs")?;
        let given = self.constants.keys().chain(self.inputs.iter().map(|input| &input.name));
        let mut makers: HashMap<_, _> = given.map(|name| (name, None)).collect();
        for (index, node) in self.nodes.iter().enumerate() {
            for name in node.outputs.iter().filter(|name| !name.is_empty()) {
                let is_new = makers.insert(name, Some(index)).is_none();
                require(is_new, format_args!("two values are named \"{}\"", excerpt(name)))?;
            }
        }
        let maker = |name: &String| match makers.get(name) {
            Some(maker) => Ok(*maker),
            None => refuse(format_args!("nothing gives the value \"{}\"", excerpt(name))),
        };
        // For each needed node, the number of its inputs that other nodes have yet to give.
        let mut waiting = BTreeMap::new();
        let mut readers = vec![Vec::new(); self.nodes.len()];
        let mut unseen = Vec::new();
        self.outputs.iter().try_for_each(|name| maker(name).map(|x| unseen.extend(x)))?;
        while let Some(index) = unseen.pop() {
            if waiting.contains_key(&index) {
                continue;
            }
            let before = unseen.len();
            for name in self.nodes[index].inputs.iter().filter(|name| !name.is_empty()) {
                unseen.extend(maker(name)?.inspect(|&maker| readers[maker].push(index)));
            }
            waiting.insert(index, unseen.len() - before);
        }
        let mut ready: BinaryHeap<_> =
            waiting.iter().filter(|(_, count)| **count == 0).map(|(&x, _)| Reverse(x)).collect();
        let mut sorted = Vec::new();
        while let Some(Reverse(index)) = ready.pop() {
            sorted.push(&self.nodes[index]);
            for &reader in &readers[index] {
                let count = waiting.entry(reader).or_default();
                *count -= 1;
                ready.extend((*count == 0).then_some(Reverse(reader)));
            }
        }
        require(sorted.len() == waiting.len(), "the graph's nodes form a cycle")?;
        Ok(sorted)
    }
}

impl<'a> Importer<'a> {
    /// Returns the name of the first value that `name` is a mere copy of.
    pub fn original(&self, name: &'a str) -> &'a str {
        self.aliases.get(name).copied().unwrap_or(name)
    }

    /// Returns the node that gives a value, if its op is `op`.
    pub fn producer(&self, name: &'a str, op: &str) -> Option<&'a Node> {
        self.producers.get(self.original(name)).copied().filter(|node| node.op == op)
    }

    /// Adds the inputs, then the constants in the order in which nodes read them.
    fn add_leaves(&mut self, file: &'a OnnxFile) {
        // An input that has an initializer is a weight, which older exporters list as both.
        for input in file.inputs.iter().filter(|input| !file.constants.contains_key(&input.name)) {
            let added = self.input(input).map(|x| _ = self.values.insert(&input.name, x));
            self.note("input", &input.name, added);
        }
        let mut seen = HashSet::new();
        for name in file.nodes.iter().flat_map(|node| &node.inputs).chain(&file.outputs) {
            let array = match file.constants.get(name).filter(|_| seen.insert(name)) {
                None => continue,
                Some(Ok(Constant::Known(array))) => array.clone(),
                Some(Ok(Constant::Weight(elem, tensor))) => self.g.initializer(name, *elem, tensor),
                Some(Err(Refusal(problem))) => {
                    self.note("tensor", name, refuse(problem));
                    continue;
                }
            };
            self.values.insert(name, array);
        }
    }

    fn input(&self, input: &proto::ValueInfo) -> Imported<Array> {
        let ty = input.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).ok_or("it is not a tensor")?;
        let dims = &ty.shape.as_ref().ok_or("the file does not give its number of axes")?.dims;
        require(dims.len() <= MAX_RANK, "it has too many axes")?;
        let dim = |(axis, dim): (usize, &proto::Dimension)| match (dim.len, dim.name.as_str()) {
            (Some(len @ 0..), _) => Dim::Fixed(len as usize),
            // Converters write these where they know of no name.
            (_, "" | "?" | "None") => format!("{}_{axis}", excerpt(&input.name)).as_str().into(),
            (_, name) => name[..name.floor_char_boundary(MAX_SIZE_NAME_BYTES)].into(),
        };
        let shape = dims.iter().enumerate().map(dim).collect();
        self.g.input(&input.name, Elem::of(ty.data_type.into())?.0, shape)
    }

    /// Translates a node. It is skipped if an input is absent, but its op is still looked up.
    fn add(&mut self, node: &'a Node) -> Imported<()> {
        let translate = ops::find(&node.op).ok_or("the op is not supported")?;
        if !node.inputs.iter().all(|x| x.is_empty() || self.values.contains_key(x.as_str())) {
            return Ok(());
        }
        self.g.name_nodes(&node.name);
        let call = Call::new(self, node);
        let mut results = translate(&call)?;
        call.check_attributes()?;
        if let Some(result) = results.first_mut()
            && let Some(fused) = patterns::recognize(self, node).filter(|x| x.shape == result.shape)
        {
            *result = fused;
        }
        let mut extra = node.outputs.iter().enumerate().skip(results.len());
        if let Some((place, _)) = extra.find(|(_, x)| !x.is_empty() && self.read.contains(&***x)) {
            return refuse(format_args!("its output {} is not supported", place + 1));
        }
        if let ("Identity" | "Cast" | "CastLike" | "Dropout", [input, ..], [output, ..]) =
            (node.op.as_str(), &node.inputs[..], &node.outputs[..])
            && self.values.get(input.as_str()).is_some_and(|x| x.elem == results[0].elem)
        {
            self.aliases.insert(output, self.original(input));
        }
        for (name, result) in node.outputs.iter().zip(results).filter(|(x, _)| !x.is_empty()) {
            self.overflow.add(&self.g, &node.op, &result)?;
            self.values.insert(name, result);
            self.producers.insert(name, node);
        }
        Ok(())
    }

    fn note(&mut self, kind: &str, name: &str, outcome: Imported<()>) {
        if let Err(Refusal(problem)) = outcome {
            self.problems.entry(format!("{kind}: {problem}")).or_default().push(excerpt(name));
        }
    }
}

fn report(problems: &BTreeMap<String, Vec<String>>) -> String {
    let mut text = String::from("this ONNX model cannot be run:");
    let more = |len: usize, shown: usize| match len.saturating_sub(shown) {
        0 => String::new(),
        rest => format!(" and {rest} more"),
    };
    for (problem, names) in problems.iter().take(SHOWN[0]) {
        let quoted = Vec::from_iter(names.iter().take(SHOWN[1]).map(|name| format!("{name:?}")));
        text += &format!("\n  {problem} (at {}{})", quoted.join(", "), more(names.len(), SHOWN[1]));
    }
    text + &more(problems.len(), SHOWN[0])
}
