//! Some rows and columns of a task's result, by the reference, from what is on the device.

use super::blocks::pages_seen;
use super::transfer::{entries, start_of};
use crate::reference::evaluate;
use crate::task::{Definition, NodeInput, OperandId};
use crate::{
    DeviceKind, Error, Keys, Launch, Op, PADDING, Place, Program, Result, Spec, Stage, Tensor,
};

/// Rising indices along the first axis and along the last. `None` stands for all.
#[derive(Clone, Copy)]
pub(super) struct Pick<'a> {
    pub rows: Option<&'a [usize]>,
    pub columns: Option<&'a [usize]>,
}

impl<'a> Pick<'a> {
    pub const ALL: Self = Self::rows(None);

    pub const fn rows(rows: Option<&'a [usize]>) -> Self {
        Self { rows, columns: None }
    }

    pub fn take(self, tensor: Tensor) -> Result<Tensor> {
        let Spec { dtype, shape } = self.spec(tensor.spec());
        let rows = match self.rows {
            None => tensor,
            Some(rows) => {
                let len = tensor.spec().bytes() / tensor.shape()[0];
                let mut bytes = vec![0_u8; rows.len() * len];
                bytes.chunks_mut(len).zip(rows).for_each(|(out, i)| tensor.copy_to(i * len, out));
                Tensor::new(dtype, &Self::rows(self.rows).spec(tensor.spec()).shape, bytes)?
            }
        };
        let Some(columns) = self.columns else { return Ok(rows) };
        let values = rows.to_f32();
        let rows = values.chunks(rows.spec().row_len());
        Tensor::from_f32(&shape, rows.flat_map(|row| columns.iter().map(|&i| row[i])).collect())
    }

    pub fn spec(self, whole: &Spec) -> Spec {
        let mut spec = whole.clone();
        for (indices, axis) in [(self.rows, 0), (self.columns, whole.shape.len().max(1) - 1)] {
            indices.inspect(|indices| spec.shape[axis] = indices.len());
        }
        spec
    }

    /// What this needs of an input that is broadcast to `result`.
    fn of_broadcast(self, input: &[usize], result: &[usize]) -> Self {
        let has_rows = input.len() == result.len() && input.first() == result.first();
        let columns = self.columns.filter(|_| input.last() == result.last());
        Self { rows: self.rows.filter(|_| has_rows), columns }
    }
}

/// One stage of a program.
#[derive(Clone, Copy)]
pub(super) struct Excerpt<'a> {
    pub program: &'a Program,
    pub stage: &'a Stage,
    pub launch: &'a Launch,
    /// Whether to compare all of a result, where a sample would otherwise do.
    pub is_exhaustive: bool,
    /// Nodes of the task whose picked values are given: a recurrent one, whose state the launch
    /// has replaced, or products of rounded inputs.
    pub known: &'a [(&'a Definition, Tensor)],
}

impl Excerpt<'_> {
    /// What an operand holds now. A weight comes from the host, so its upload is checked too.
    pub fn operand(&self, operand: OperandId, rows: Option<&[usize]>) -> Result<Tensor> {
        if let Some(weight) = self.weight(operand) {
            return self.take_from_host(weight, rows);
        }
        let (spec, buffer) = (self.stage.task.spec(operand), &self.launch.buffers[operand]);
        let regions = match rows {
            Some(rows) => entries(buffer, spec.bytes() / spec.shape[0], rows),
            None => vec![start_of(buffer, spec.bytes())],
        };
        let (spec, mut bytes) =
            (Pick::rows(rows).spec(spec), self.program.fetch(&regions)?.concat());
        bytes.truncate(spec.bytes());
        Tensor::new(spec.dtype, &spec.shape, bytes)
    }

    fn weight(&self, operand: OperandId) -> Option<&Tensor> {
        let Place::Weight(value) = self.stage.places[operand] else { return None };
        let Op::Constant(weight) = &self.program.plan().graph[value].op else { return None };
        Some(weight)
    }

    fn take_from_host(&self, weight: &Tensor, rows: Option<&[usize]>) -> Result<Tensor> {
        let taken = Pick::rows(rows).take(weight.clone());
        // Only the CPU needs these pages again.
        if self.program.device().info().kind != DeviceKind::Cpu {
            weight.release();
        }
        taken
    }

    pub fn value(&self, source: NodeInput, pick: Pick) -> Result<Tensor> {
        match source {
            NodeInput::Literal(value) => Ok(Tensor::scalar(value)),
            NodeInput::Operand(operand) => {
                Pick { rows: None, ..pick }.take(self.operand(operand, pick.rows)?)
            }
            NodeInput::Result(index) => self.node(&self.stage.task.definition[index], pick),
        }
    }

    pub fn shape(&self, source: NodeInput) -> &[usize] {
        match source {
            NodeInput::Literal(_) => &[],
            NodeInput::Operand(operand) => &self.stage.task.spec(operand).shape,
            NodeInput::Result(index) => &self.stage.task.definition[index].spec.shape,
        }
    }

    /// Hands as much of `pick` to the inputs as the op allows, and takes the rest from the result.
    pub fn node(&self, node: &Definition, pick: Pick) -> Result<Tensor> {
        let (rows, shape) = (Pick::rows(pick.rows), &node.spec.shape);
        if let Some((_, known)) = self.known.iter().find(|(other, _)| std::ptr::eq(*other, node)) {
            return Ok(known.clone());
        }
        let (handed, picks) = match &node.op {
            Op::BlockMean { len } => return self.block_mean(node, *len, pick),
            Op::BlockAttention { blocks, .. } => {
                return self.block_attention(node, blocks.page_size, pick);
            }
            Op::Gather => return self.gather(node, pick),
            Op::Attention { .. } => return self.attention(node, pick.rows),
            Op::Unary(_) | Op::Binary(_) => {
                let of_input = |&input: &NodeInput| pick.of_broadcast(self.shape(input), shape);
                (pick, node.inputs.iter().map(of_input).collect())
            }
            Op::Norm { .. } | Op::Softmax if shape.len() > 1 => (rows, vec![rows, Pick::ALL]),
            Op::Rope(_) | Op::Rotations { .. } | Op::Sample { .. } => (rows, vec![rows; 2]),
            Op::TopK { .. } | Op::Pick | Op::Mix | Op::Transfer => (rows, vec![rows; 2]),
            Op::Reduce { axis: 1.., .. }
            | Op::Concat { axis: 1.. }
            | Op::Slice { axis: 1.., .. } => (rows, vec![rows; 2]),
            _ => (Pick::ALL, vec![Pick::ALL; node.inputs.len()]),
        };
        let inputs = node.inputs.iter().zip(picks).map(|(&input, pick)| self.value(input, pick));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let result = evaluate(&node.op, &Vec::from_iter(&inputs), &handed.spec(&node.spec))?;
        let columns = pick.columns.filter(|_| handed.columns.is_none());
        Pick { rows: pick.rows.filter(|_| handed.rows.is_none()), columns }.take(result)
    }

    /// The inputs from which a product gives just the picked elements.
    pub fn product_inputs(&self, node: &Definition, pick: Pick) -> Result<Vec<Tensor>> {
        let [input, matrix] = node.inputs[..] else { return self.expert_inputs(node, pick) };
        Ok(vec![
            self.value(input, Pick::rows(pick.rows))?,
            self.value(matrix, Pick::rows(pick.columns))?,
        ])
    }

    /// The stack has only the chosen experts, each cut down to the rows behind the columns.
    fn expert_inputs(&self, node: &Definition, pick: Pick) -> Result<Vec<Tensor>> {
        let stored =
            if let NodeInput::Operand(id) = node.inputs[1] { self.weight(id) } else { None };
        let stack = stored.ok_or_else(|| Error::Input("experts are not a weight".into()))?;
        let ([count, len, depth], tokens) = (stack.spec().around(1), Pick::rows(pick.rows));
        let ids = self.value(node.inputs[2], tokens)?;
        let named = Vec::from_iter(ids.to_u32()?.into_iter().map(|id| id.min(count as u32 - 1)));
        let kept = rising(named.iter().map(|&id| id as usize));
        let columns = pick.columns.map_or_else(|| (0..len).collect(), <[usize]>::to_vec);
        let rows = kept.iter().flat_map(|expert| columns.iter().map(move |x| expert * len + x));
        let all_rows = stack.reshape(&[count * len, depth])?;
        let stack = self.take_from_host(&all_rows, Some(&Vec::from_iter(rows)))?;

        let mut inputs = vec![
            self.value(node.inputs[0], tokens)?,
            stack.reshape(&[kept.len(), columns.len(), depth])?,
            renumber(&Tensor::from_u32(ids.shape(), named)?, &kept)?,
        ];
        let bias = node.inputs.get(3).map(|&x| self.value(x, Pick { rows: Some(&kept), ..pick }));
        inputs.extend(bias.transpose()?);
        Ok(inputs)
    }

    /// From a table of only the entries that the ids name.
    fn gather(&self, node: &Definition, pick: Pick) -> Result<Tensor> {
        let (table, ids) = (node.inputs[0], node.inputs[1]);
        let handed = Pick::rows(pick.rows.filter(|_| !self.shape(ids).is_empty()));
        let ids = self.value(ids, handed)?;
        let named = ids.to_u32()?.into_iter().map(|id| id as usize);
        let kept = rising(named.filter(|&id| id < self.shape(table)[0]).chain([0]));
        let table = self.value(table, Pick::rows(Some(&kept)))?;
        let result =
            evaluate(&node.op, &[&table, &renumber(&ids, &kept)?], &handed.spec(&node.spec))?;
        Pick::rows(pick.rows.filter(|_| handed.rows.is_none())).take(result)
    }

    /// From a cache of only the pages that the rows see. Keys that are not paged are one page.
    fn attention(&self, node: &Definition, rows: Option<&[usize]>) -> Result<Tensor> {
        let Op::Attention { settings, keys, sinks } = node.op else {
            return self.node(node, Pick::ALL);
        };
        let (pick, len) = (Pick::rows(rows), self.shape(node.inputs[1])[0]);
        let input = |place: usize, pick| self.value(node.inputs[place], pick);
        let (page_size, [positions, sequences, table]) = match keys {
            Keys::Paged { page_size } => {
                (page_size, [input(3, pick)?, input(4, pick)?, input(5, Pick::ALL)?])
            }
            Keys::Rows { causal } => {
                let last_key = |row| if causal { row } else { len - 1 } as u32;
                let [positions, sequences] = [(0..len).map(last_key).collect(), vec![0; len]]
                    .map(|ids| pick.take(Tensor::from_u32(&[len], ids)?));
                (len, [positions?, sequences?, Tensor::from_u32(&[1, 1], vec![0])?])
            }
        };
        let pages = pages_seen([&positions, &sequences, &table], page_size)?;
        let pages = rising(pages.into_iter().filter(|page| page * page_size < len));
        let slots = pages.iter().flat_map(|page| page * page_size..len.min((page + 1) * page_size));
        let slots = Vec::from_iter(slots);
        let cache = Pick::rows(Some(&slots));

        let mut inputs = vec![input(0, pick)?, input(1, cache)?, input(2, cache)?];
        inputs.extend([positions, sequences, renumber(&table, &pages)?]);
        inputs.extend(sinks.then(|| input(node.inputs.len() - 1, Pick::ALL)).transpose()?);
        let op = Op::Attention { settings, keys: Keys::Paged { page_size }, sinks };
        evaluate(&op, &Vec::from_iter(&inputs), &pick.spec(&node.spec))
    }
}

pub(super) fn rising(indices: impl IntoIterator<Item = usize>) -> Vec<usize> {
    std::collections::BTreeSet::from_iter(indices).into_iter().collect()
}

/// Each id as its place in `kept`, or else as one past any table.
pub(super) fn renumber(ids: &Tensor, kept: &[usize]) -> Result<Tensor> {
    let place = |id| kept.binary_search(&(id as usize)).map_or(PADDING, |place| place as u32);
    Tensor::from_u32(ids.shape(), ids.to_u32()?.into_iter().map(place).collect())
}
