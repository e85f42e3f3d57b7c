//! The ids that a graph looks up, and the tables that they must stay within.

use std::collections::{HashMap, HashSet};

use super::graph::MAX_EXACT;
use crate::{Dim, Error, Graph, Keys, Op, PADDING, Result, Sizes, Tensor, Value};

/// One node's use of ids as indices into a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lookup {
    /// The input, constant or node that gives the ids.
    pub ids: Value,
    pub table: Value,
    /// Ids stay below this length, times the first number, over the second.
    bound: (Dim, usize, usize),
    /// Whether an id may be [`PADDING`].
    allows_padding: bool,
    /// Whether two rows with one id would race.
    pub distinct: bool,
    /// Whether the ids lead into a paged KV cache, where one past the end has no meaning.
    is_paged: bool,
}

impl Lookup {
    /// Returns the number that the ids must stay below.
    pub fn capacity(&self, sizes: &Sizes) -> Result<usize> {
        let (len, times, over) = &self.bound;
        Ok(sizes.of(len)?.saturating_mul(*times) / over)
    }
}

impl Graph {
    /// Returns every use of ids in the graph.
    pub fn lookups(&self) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        for node in self.nodes() {
            let mut add =
                |[ids, table, axis]: [usize; 3], [times, over]: [usize; 2], allows_padding| {
                    let ids = self.owner(node.inputs[ids]);
                    let table = node.inputs[table];
                    let bound = (self[table].ty.shape[axis].clone(), times, over);
                    let table = self.owner(table);
                    let distinct = node.op.changes_state();
                    let is_paged = matches!(
                        node.op,
                        Op::Attention { .. } | Op::BlockAttention { .. } | Op::TopBlocks { .. }
                    );
                    lookups.push(Lookup { ids, table, bound, allows_padding, distinct, is_paged });
                };
            match node.op {
                Op::Gather => add([1, 0, 0], [1, 1], true),
                Op::Pick => add([1, 0, 1], [1, 1], true),
                Op::ExpertMatMul { .. } => add([2, 1, 0], [1, 1], false),
                Op::Scatter => add([2, 0, 0], [1, 1], true),
                Op::Attention { keys: Keys::Paged { page_size }, spans, .. } => {
                    if spans {
                        add([6, 5, 1], [page_size, 1], true);
                    }
                    add([3, 5, 1], [page_size, 1], true);
                    add([4, 5, 0], [1, 1], false);
                    add([5, 1, 0], [1, page_size], false);
                }
                Op::BlockAttention { blocks, .. } => {
                    add([3, 5, 1], [blocks.page_size, 1], true);
                    add([4, 5, 0], [1, 1], false);
                    add([5, 1, 0], [1, blocks.page_size], false);
                }
                Op::TopBlocks { blocks, .. } => {
                    add([2, 4, 1], [blocks.page_size, 1], true);
                    add([3, 4, 0], [1, 1], false);
                    add([4, 1, 0], [blocks.len, blocks.page_size], false);
                }
                Op::BlockMean { .. } => add([1, 0, 0], [1, 1], true),
                Op::Convolve { .. } | Op::DeltaRule(_) | Op::SelectiveScan => {
                    add([node.inputs.len() - 1, 0, 0], [1, 1], true);
                }
                _ => {}
            }
        }
        lookups
    }

    /// Returns, for each input of positions, sequences or pages, the number that its ids must stay
    /// below.
    pub(crate) fn paging_limits(&self, sizes: &Sizes) -> HashMap<String, usize> {
        let mut limits = HashMap::new();
        for lookup in self.lookups() {
            let node = &self[lookup.ids];
            // A part of the graph that a plan leaves out may have sizes that it was not given.
            if let (Op::Input, true, Ok(capacity)) =
                (&node.op, lookup.is_paged, lookup.capacity(sizes))
            {
                let limit = limits.entry(node.name.clone()).or_insert(capacity);
                *limit = capacity.min(*limit);
            }
        }
        limits
    }

    /// Checks that `inputs` are exactly the graph's, and returns the named sizes that they imply.
    /// Ids past the end of their table are refused, since a kernel would give zeros for them or
    /// read another entry.
    pub fn check_inputs(&self, inputs: &[(&str, Tensor)]) -> Result<Sizes> {
        let mut given = vec![None; self.nodes.len()];
        for (name, tensor) in inputs {
            if given[self.input(name)?.0].replace(tensor).is_some() {
                return Err(Error::Input(format!("input \"{name}\" is given twice")));
            }
        }
        let sizes = self.inputs().try_fold(Sizes::new(), |sizes, (name, value)| {
            let ty = &self[value].ty;
            let missing = || Error::Input(format!("input \"{name}\" ({ty}) is not given"));
            self.infer_sizes(value, given[value.0].ok_or_else(missing)?, sizes)
        })?;
        let mut checked = HashSet::new();
        for lookup in self.lookups() {
            let capacity = lookup.capacity(&sizes)?;
            if checked.insert((lookup.ids, capacity, lookup.allows_padding, lookup.distinct)) {
                self.check_ids(&lookup, capacity, given[lookup.ids.0], &sizes)?;
            }
        }
        for node in self.nodes.iter().filter(|node| matches!(node.op, Op::ToFloat)) {
            let input = self.owner(node.inputs[0]);
            let ids = given[input.0].map(Tensor::to_u32).transpose()?.unwrap_or_default();
            if let Some(id) = ids.into_iter().find(|&id| id as usize > MAX_EXACT) {
                let name = &self[input].name;
                return Err(Error::Input(format!(
                    "\"{name}\" has {id}, but is used as floats, which are exact up to {MAX_EXACT}"
                )));
            }
        }
        Ok(sizes)
    }

    /// Runs the part of [`Self::check_inputs`] that needs no input. Call it before constants are
    /// folded, which removes those lookups.
    pub fn check_fixed_ids(&self) -> Result<()> {
        let sizes = Sizes::new();
        self.lookups().iter().try_for_each(|lookup| {
            match (self[lookup.ids].ty.resolve(&sizes), lookup.capacity(&sizes)) {
                (Ok(_), Ok(capacity)) => self.check_ids(lookup, capacity, None, &sizes),
                _ => Ok(()),
            }
        })
    }

    /// Returns `sizes` with those that an input's tensor determines, or refuses a tensor that does
    /// not fit.
    fn infer_sizes(&self, input: Value, tensor: &Tensor, sizes: Sizes) -> Result<Sizes> {
        let node = &self[input];
        let mut more = sizes.clone();
        for (dim, &len) in node.ty.shape.iter().zip(tensor.shape()) {
            if let (Dim::Named(name), Err(_)) = (dim, more.of(dim)) {
                more = more.with(name, len);
            }
        }
        if node.ty.resolve(&more).is_ok_and(|spec| spec == *tensor.spec()) {
            return Ok(more);
        }
        let known = if sizes == Sizes::new() { String::new() } else { format!(" with {sizes}") };
        let name = &node.name;
        let ty = &node.ty;
        let found = tensor.spec();
        Err(Error::Input(format!("input \"{name}\" is {ty}{known}, found {found}")))
    }

    fn check_ids(
        &self,
        lookup: &Lookup,
        capacity: usize,
        given: Option<&Tensor>,
        sizes: &Sizes,
    ) -> Result<()> {
        let node = &self[lookup.ids];
        let table = &self[lookup.table].name;
        let refuse = |problem| Err(Error::Input(format!("\"{}\" {problem}", node.name)));
        let ids = match (&node.op, given) {
            (Op::Constant(ids), _) | (_, Some(ids)) => ids.to_u32()?,
            (Op::Iota(len), _) if sizes.of(len)? > capacity => {
                let len = sizes.of(len)?;
                return refuse(format!("counts to {len}, but \"{table}\" has room for {capacity}"));
            }
            (Op::Sample { vocabulary }, _) if *vocabulary > capacity => {
                return refuse(format!(
                    "draws from {vocabulary}, but \"{table}\" has room for {capacity}"
                ));
            }
            _ => return Ok(()),
        };
        let mut seen = HashSet::new();
        for (place, &id) in
            ids.iter().enumerate().filter(|x| !lookup.allows_padding || *x.1 != PADDING)
        {
            if id as usize >= capacity {
                return refuse(format!(
                    "has id {id} at element {place}, but \"{table}\" has room for ids below {capacity}"
                ));
            }
            if lookup.distinct && !seen.insert(id) {
                return refuse(format!(
                    "has slot {id} twice, so two rows would race for it in \"{table}\""
                ));
            }
        }
        Ok(())
    }
}
