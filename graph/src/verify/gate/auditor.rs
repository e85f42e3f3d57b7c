//! Computes some rows and columns of a task's result on the reference, from the device's own
//! inputs.

use super::regions::{entries, start_of};
use super::subset::{Subset, renumber, sorted_unique};
use crate::reference::evaluate;
use crate::task::{Definition, NodeInput, OperandId};
use crate::{
    DeviceKind, Error, Keys, Launch, Op, PADDING, Place, Program, Result, Spec, Stage, Tensor,
};

/// About how much of an operand is read at once, where only some columns are kept.
const PART_BYTES: usize = 4 << 20;

/// One stage of a program, with the means to read its operands and compute what it should give.
#[derive(Clone, Copy)]
pub(super) struct StageAuditor<'a> {
    pub program: &'a Program,
    pub stage: &'a Stage,
    pub launch: &'a Launch,
    /// Whether to compare all of a result, where a sample would otherwise do.
    pub is_exhaustive: bool,
    /// Nodes of the task whose sampled values are already known: a recurrent one, whose state the
    /// launch has replaced, or products of rounded inputs.
    pub known: &'a [(&'a Definition, Tensor)],
}

impl StageAuditor<'_> {
    /// Reads what an operand holds now. A weight comes from the host, so its upload is checked too.
    pub fn operand(&self, operand: OperandId, rows: Option<&[usize]>) -> Result<Tensor> {
        if let Some(weight) = self.weight(operand) {
            return self.take_from_host(weight, rows);
        }
        let spec = self.stage.task.spec(operand);
        let buffer = &self.launch.buffers[operand];
        let regions = match rows {
            Some(rows) => entries(buffer, spec.bytes() / spec.shape[0], rows),
            None => vec![start_of(buffer, spec.bytes())],
        };
        let spec = Subset::rows(rows).spec(spec);
        let mut bytes = self.program.fetch(&regions)?.concat();
        bytes.truncate(spec.bytes());
        Tensor::new(spec.dtype, &spec.shape, bytes)
    }

    /// Reads rows of an operand a few at a time, and joins what `sample` keeps of each part. All the
    /// rows of a long chunk would take hundreds of megabytes, and seconds to allocate.
    pub fn operand_in_parts(
        &self,
        operand: OperandId,
        rows: &[usize],
        sample: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let spec = self.stage.task.spec(operand);
        let part_rows = (PART_BYTES * spec.shape[0]).div_ceil(spec.bytes());
        let parts = rows.chunks(part_rows).map(|rows| sample(self.operand(operand, Some(rows))?));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let first = parts.first().ok_or_else(|| Error::Internal("a sample has no rows".into()))?;
        let Spec { dtype, shape } = Subset::rows(Some(rows)).spec(first.spec());
        Tensor::new(dtype, &shape, Vec::from_iter(parts.iter().map(Tensor::bytes)).concat())
    }

    fn weight(&self, operand: OperandId) -> Option<&Tensor> {
        let Place::Weight(value) = self.stage.places[operand] else { return None };
        let Op::Constant(weight) = &self.program.plan().graph[value].op else { return None };
        Some(weight)
    }

    fn take_from_host(&self, weight: &Tensor, rows: Option<&[usize]>) -> Result<Tensor> {
        let taken = Subset::rows(rows).take(weight.clone());
        // Only the CPU needs these pages again.
        if self.program.device().info().kind != DeviceKind::Cpu {
            weight.release();
        }
        taken
    }

    /// Reads or computes a subset of a node's input.
    pub fn value(&self, source: NodeInput, subset: Subset) -> Result<Tensor> {
        match source {
            NodeInput::Literal(value) => Ok(Tensor::scalar(value)),
            NodeInput::Operand(operand) => {
                let columns = |rows| Subset { rows: None, ..subset }.take(rows);
                match subset.rows.filter(|_| subset.columns.is_some()) {
                    Some(rows) => self.operand_in_parts(operand, rows, columns),
                    None => columns(self.operand(operand, subset.rows)?),
                }
            }
            NodeInput::Result(index) => self.node(&self.stage.task.definition[index], subset),
        }
    }

    pub fn shape(&self, source: NodeInput) -> &[usize] {
        match source {
            NodeInput::Literal(_) => &[],
            NodeInput::Operand(operand) => &self.stage.task.spec(operand).shape,
            NodeInput::Result(index) => &self.stage.task.definition[index].spec.shape,
        }
    }

    /// Computes a subset of a node's result. It passes as much of the subset down to the inputs as
    /// the op allows, and takes the rest from the result.
    pub fn node(&self, node: &Definition, subset: Subset) -> Result<Tensor> {
        let rows = Subset::rows(subset.rows);
        let shape = &node.spec.shape;
        if let Some((_, known)) = self.known.iter().find(|(other, _)| std::ptr::eq(*other, node)) {
            return Ok(known.clone());
        }
        let (passed_down, subsets) = match &node.op {
            Op::BlockMean { len } => return self.block_mean(node, *len, subset),
            Op::BlockAttention { blocks, .. } => {
                return self.block_attention(node, blocks.page_size, subset);
            }
            Op::Gather => return self.gather(node, subset),
            Op::Attention { .. } => return self.attention(node, subset.rows),
            Op::Unary(_) | Op::Binary(_) | Op::Where => {
                let of_input = |&input: &NodeInput| subset.of_broadcast(self.shape(input), shape);
                (subset, node.inputs.iter().map(of_input).collect())
            }
            Op::Norm { .. } | Op::Softmax if shape.len() > 1 => (rows, vec![rows, Subset::ALL]),
            Op::Rope(_) | Op::Rotations { .. } | Op::Sample { .. } => (rows, vec![rows; 2]),
            Op::EditLogits => (rows, vec![rows; 3]),
            Op::TopK { .. } | Op::Pick | Op::Mix | Op::Transfer => (rows, vec![rows; 2]),
            Op::Reduce { axis: 1.., .. }
            | Op::Concat { axis: 1.. }
            | Op::Narrow { axis: 1.., .. }
            | Op::Slice { axis: 1.., .. } => (rows, vec![rows; 2]),
            Op::Transpose { axes } if axes.first() == Some(&0) => (rows, vec![rows]),
            _ => (Subset::ALL, vec![Subset::ALL; node.inputs.len()]),
        };
        let inputs =
            node.inputs.iter().zip(subsets).map(|(&input, subset)| self.value(input, subset));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let result = evaluate(&node.op, &Vec::from_iter(&inputs), &passed_down.spec(&node.spec))?;
        let columns = subset.columns.filter(|_| passed_down.columns.is_none());
        Subset { rows: subset.rows.filter(|_| passed_down.rows.is_none()), columns }.take(result)
    }

    /// Returns the inputs from which a product gives just the elements of the subset.
    pub fn product_inputs(&self, node: &Definition, subset: Subset) -> Result<Vec<Tensor>> {
        let [input, matrix] = node.inputs[..] else { return self.expert_inputs(node, subset) };
        // With heads, the weights have a row for each head and column.
        let firsts = (0..self.shape(matrix)[0]).step_by(node.spec.row_len());
        let weight_rows = subset.columns.map(|columns| {
            Vec::from_iter(firsts.flat_map(|first| columns.iter().map(move |x| first + x)))
        });
        Ok(vec![
            self.value(input, Subset::rows(subset.rows))?,
            self.value(matrix, Subset::rows(weight_rows.as_deref()))?,
        ])
    }

    /// Returns such inputs for an expert product. The stack has only the chosen experts, each cut
    /// down to the rows that give the sampled columns.
    fn expert_inputs(&self, node: &Definition, subset: Subset) -> Result<Vec<Tensor>> {
        let stored =
            if let NodeInput::Operand(id) = node.inputs[1] { self.weight(id) } else { None };
        let stack = stored.ok_or_else(|| Error::Internal("experts are not a weight".into()))?;
        let [count, len, depth] = stack.spec().around(1);
        let tokens = Subset::rows(subset.rows);
        let ids = self.value(node.inputs[2], tokens)?;
        let named = Vec::from_iter(ids.to_u32()?.into_iter().map(|id| id.min(count as u32 - 1)));
        let kept = sorted_unique(named.iter().map(|&id| id as usize));
        let columns = subset.columns.map_or_else(|| (0..len).collect(), <[usize]>::to_vec);
        let rows = kept.iter().flat_map(|expert| columns.iter().map(move |x| expert * len + x));
        let all_rows = stack.reshape(&[count * len, depth])?;
        let stack = self.take_from_host(&all_rows, Some(&Vec::from_iter(rows)))?;

        let mut inputs = vec![
            self.value(node.inputs[0], tokens)?,
            stack.reshape(&[kept.len(), columns.len(), depth])?,
            renumber(&Tensor::from_u32(ids.shape(), named)?, &kept)?,
        ];
        let bias =
            node.inputs.get(3).map(|&x| self.value(x, Subset { rows: Some(&kept), ..subset }));
        inputs.extend(bias.transpose()?);
        Ok(inputs)
    }

    /// Computes a gather from a table of only the entries that the ids name.
    fn gather(&self, node: &Definition, subset: Subset) -> Result<Tensor> {
        let table = node.inputs[0];
        let ids = node.inputs[1];
        let passed_down = Subset::rows(subset.rows.filter(|_| !self.shape(ids).is_empty()));
        let ids = self.value(ids, passed_down)?;
        let named = ids.to_u32()?.into_iter().map(|id| id as usize);
        let kept = sorted_unique(named.filter(|&id| id < self.shape(table)[0]).chain([0]));
        let table = self.value(table, Subset::rows(Some(&kept)))?;
        let result =
            evaluate(&node.op, &[&table, &renumber(&ids, &kept)?], &passed_down.spec(&node.spec))?;
        Subset::rows(subset.rows.filter(|_| passed_down.rows.is_none())).take(result)
    }

    /// Computes attention from only the pages that the rows see. Keys that are not paged count as
    /// one page.
    fn attention(&self, node: &Definition, rows: Option<&[usize]>) -> Result<Tensor> {
        let Op::Attention { settings, keys, spans, sinks } = node.op else {
            return self.node(node, Subset::ALL);
        };
        let subset = Subset::rows(rows);
        let len = self.shape(node.inputs[1])[0];
        let input = |place: usize, subset| self.value(node.inputs[place], subset);
        let (page_size, [positions, sequences, table]) = match keys {
            Keys::Paged { page_size } => {
                (page_size, [input(3, subset)?, input(4, subset)?, input(5, Subset::ALL)?])
            }
            Keys::Rows { causal } => {
                let last_key = |row| if causal { row } else { len - 1 } as u32;
                let [positions, sequences] = [(0..len).map(last_key).collect(), vec![0; len]]
                    .map(|ids| subset.take(Tensor::from_u32(&[len], ids)?));
                (len, [positions?, sequences?, Tensor::from_u32(&[1, 1], vec![0])?])
            }
        };
        let span_ends = spans.then(|| input(6, subset)).transpose()?;
        let mut pages = pages_seen([&positions, &sequences, &table], page_size)?;
        if let Some(ends) = &span_ends {
            pages.extend(pages_seen([ends, &sequences, &table], page_size)?);
        }
        let pages = sorted_unique(pages.into_iter().filter(|page| page * page_size < len));
        let slots = pages.iter().flat_map(|page| page * page_size..len.min((page + 1) * page_size));
        let slots = Vec::from_iter(slots);
        let cache = Subset::rows(Some(&slots));

        let mut inputs = vec![input(0, subset)?, input(1, cache)?, input(2, cache)?];
        inputs.extend([positions, sequences, renumber(&table, &pages)?]);
        inputs.extend(span_ends);
        inputs.extend(sinks.then(|| input(node.inputs.len() - 1, Subset::ALL)).transpose()?);
        let op = Op::Attention { settings, keys: Keys::Paged { page_size }, spans, sinks };
        evaluate(&op, &Vec::from_iter(&inputs), &subset.spec(&node.spec))
    }

    /// Computes block means from only the blocks that the rows are in.
    fn block_mean(&self, node: &Definition, len: usize, subset: Subset) -> Result<Tensor> {
        let rows = Subset::rows(subset.rows);
        let slots = self.value(node.inputs[1], rows)?;
        let count = self.shape(node.inputs[0])[0];
        let named = slots.to_u32()?.into_iter().map(|slot| slot as usize).filter(|&x| x < count);
        let kept = sorted_unique(named.chain([0]).flat_map(|x| x - x % len..x - x % len + len));
        let state = self.value(node.inputs[0], Subset::rows(Some(&kept)))?;
        evaluate(&node.op, &[&state, &renumber(&slots, &kept)?], &rows.spec(&node.spec))
    }

    /// Returns the inputs of an op on a paged KV cache, cut down to the pages that the rows see.
    /// The queries are followed by `caches` inputs, each with `per_page` entries in a page.
    pub fn paged_inputs(
        &self,
        node: &Definition,
        [caches, per_page, page_size]: [usize; 3],
        rows: Subset,
    ) -> Result<Vec<Tensor>> {
        let input = |place: usize, subset| self.value(node.inputs[place], subset);
        let positions = input(caches + 1, rows)?;
        let sequences = input(caches + 2, rows)?;
        let table = input(caches + 3, Subset::ALL)?;
        let pages = pages_seen([&positions, &sequences, &table], page_size)?;
        let len = self.shape(node.inputs[1])[0];
        let pages = Vec::from_iter(pages.into_iter().filter(|page| page * per_page < len));
        let entries = Vec::from_iter(pages.iter().flat_map(|x| x * per_page..(x + 1) * per_page));

        let mut inputs = vec![input(0, rows)?];
        for cache in 1..=caches {
            inputs.push(input(cache, Subset::rows(Some(&entries)))?);
        }
        inputs.extend([positions, sequences, renumber(&table, &pages)?]);
        Ok(inputs)
    }

    fn block_attention(
        &self,
        node: &Definition,
        page_size: usize,
        subset: Subset,
    ) -> Result<Tensor> {
        let rows = Subset::rows(subset.rows);
        let mut inputs = self.paged_inputs(node, [2, page_size, page_size], rows)?;
        inputs.push(self.value(node.inputs[6], rows)?);
        evaluate(&node.op, &Vec::from_iter(&inputs), &rows.spec(&node.spec))
    }
}

/// Returns page 0, and each page that holds a position up to that of a row.
fn pages_seen([positions, sequences, table]: [&Tensor; 3], page_size: usize) -> Result<Vec<usize>> {
    let ids = table.to_u32()?;
    let mut pages = vec![0];
    for (position, sequence) in positions.to_u32()?.into_iter().zip(sequences.to_u32()?) {
        let own = ids.chunks(table.spec().row_len()).nth(sequence as usize).unwrap_or_default();
        let seen = if position == PADDING { 0 } else { position as usize / page_size + 1 };
        pages.extend(own.iter().take(seen).map(|&page| page as usize));
    }
    Ok(sorted_unique(pages))
}
