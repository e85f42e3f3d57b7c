//! The functions that move elements, and reductions along an axis.

use strata_core::{Binary, Dim, Op, Reduce, SizeExpr, Value};

use super::emitter::{partition, runs};
use super::{Array, Data, Elem, Emitter, MAX_RANK, Scalar, indices, product, small};
use crate::formats::onnx::{Imported, refuse, require};

impl Emitter {
    pub fn reshape(&self, x: &Array, shape: Vec<Dim>) -> Imported<Array> {
        require(shape.len() <= MAX_RANK, "the result has too many axes")?;
        let [from, to] = [product(&x.shape)?, product(&shape)?];
        if from != to {
            let is_open = from.fixed().is_none() || to.fixed().is_none();
            require(is_open, format_args!("{from} elements cannot be reshaped to {to}"))?;
            // They are equal only at some sizes, which a plan then checks.
            let flat = self.expand(&self.reshape(x, vec![from])?, vec![to])?;
            return self.reshape(&flat, shape);
        }
        let Data::Stored { value, order } = &x.data else {
            return Ok(Array { shape, ..x.clone() });
        };
        let runs = runs(x, &Vec::from_iter(0..x.rank()));
        let lens: Vec<_> = runs.iter().map(|run| product(&x.dims(run))).collect::<Imported<_>>()?;
        if runs.len() <= 1 {
            return Ok(Array::new(x.elem, shape, *value));
        }
        let Some(counts) = partition(&shape, &lens) else {
            return Ok(Array::new(x.elem, shape.clone(), self.plain(x, vec![to])?));
        };
        // Each new axis lies within one run, and is stored where that run is.
        let places = runs.iter().map(|run| order.iter().position(|&axis| axis == run[0]));
        let places =
            places.zip(counts).flat_map(|(place, count)| std::iter::repeat_n(place, count));
        let places = Vec::from_iter(places);
        let mut order = Vec::from_iter(0..shape.len());
        order.sort_by_key(|&axis| places[axis]);
        Ok(Array::in_order(x.elem, order, shape, *value))
    }

    /// Replaces a range of axes with others that have as many elements.
    pub fn splice(&self, x: &Array, axes: std::ops::Range<usize>, dims: &[Dim]) -> Imported<Array> {
        require(axes.start <= axes.end && axes.end <= x.rank(), "an input has too few axes")?;
        self.reshape(x, [&x.shape[..axes.start], dims, &x.shape[axes.end..]].concat())
    }

    /// Returns a list with axes of length 1 after it, so that it broadcasts along `axis` of `rank`.
    pub fn along(&self, list: &Array, axis: usize, rank: usize) -> Imported<Array> {
        require(axis < rank, "an input has too few axes")?;
        let mut shape = vec![Dim::Fixed(1); rank - axis];
        shape[0] = product(&list.shape)?;
        self.reshape(list, shape)
    }

    /// Axis `i` of the result is axis `axes[i]` of `x`.
    pub fn transpose(&self, x: &Array, axes: &[usize]) -> Imported<Array> {
        let place = |axis: usize| axes.iter().position(|&other| other == axis);
        let places: Option<Vec<_>> = (0..x.rank()).map(place).collect();
        let Some(places) = places.filter(|_| axes.len() == x.rank()) else {
            return refuse(format_args!("an input of {} axes has no order {axes:?}", x.rank()));
        };
        let shape = x.dims(axes);
        if let Some(known) = x.remap(&shape, |index| places.iter().map(|&at| index[at]).collect()) {
            return Ok(known);
        }
        let value = match x.data {
            Data::Stored { value, .. } => value,
            Data::Known(_) => self.plain(x, x.shape.clone())?,
        };
        Ok(Array::in_order(x.elem, x.order().iter().map(|&x| places[x]).collect(), shape, value))
    }

    pub fn swap(&self, x: &Array, a: usize, b: usize) -> Imported<Array> {
        require(a.max(b) < x.rank(), "an input has too few axes")?;
        let mut axes = Vec::from_iter(0..x.rank());
        axes.swap(a, b);
        self.transpose(x, &axes)
    }

    /// Broadcasts to exactly `shape`.
    pub fn expand(&self, x: &Array, shape: Vec<Dim>) -> Imported<Array> {
        let added = shape.len().checked_sub(x.rank()).ok_or("an input has too many axes")?;
        let x = &self.splice(x, 0..0, &vec![1.into(); added])?;
        if x.shape == shape {
            return Ok(x.clone());
        }
        let is_one = |axis: usize| x.shape[axis] == Dim::Fixed(1);
        let source = |index: &[usize]| {
            index.iter().enumerate().map(|(axis, &at)| if is_one(axis) { 0 } else { at }).collect()
        };
        let fits = (0..x.rank()).all(|axis| is_one(axis) || x.shape[axis] == shape[axis]);
        if let Some(known) = x.remap(&shape, source).filter(|_| fits) {
            return Ok(known);
        }
        let order = x.order();
        let is_long = |axis: &usize| !is_one(*axis) || shape[*axis] != Dim::Fixed(1);
        let long = Vec::from_iter(order.iter().copied().filter(is_long));
        let to = long.iter().map(|&axis| shape[axis].clone()).collect();
        let value = self.emit(Op::Expand(to), &[self.arranged(x, &order, x.dims(&long))?])?;
        Ok(Array::in_order(x.elem, order, shape, value))
    }

    /// Takes `len` entries of an axis, `step` apart from `start` on.
    pub fn narrow(
        &self,
        x: &Array,
        axis: usize,
        [start, len]: [Dim; 2],
        step: usize,
    ) -> Imported<Array> {
        require(axis < x.rank(), "an input has too few axes")?;
        let mut shape = x.shape.clone();
        shape[axis] = len.clone();
        if len == Dim::Fixed(0) {
            return Ok(Array { shape, ..Array::known(x.elem, &[0], Vec::new()) });
        }
        if (&start, &shape, step) == (&Dim::Fixed(0), &x.shape, 1) {
            return Ok(x.clone());
        }
        let mut op = Op::Narrow { axis: 1, start: start.clone(), len: len.clone(), step };
        if let [Some(start), Some(len), Some(whole)] =
            [&start, &len, &x.shape[axis]].map(Dim::fixed)
        {
            let last = start.saturating_add(step.saturating_mul(len - 1));
            require(last < whole, format_args!("there is no entry {last} among {whole}"))?;
            let source = |index: &[usize]| with(index, axis, start + index[axis] * step);
            if let Some(known) = x.remap(&shape, source) {
                return Ok(known);
            }
            if step == 1 {
                op = Op::Slice { axis: 1, range: start..start + len };
            }
        }
        let value = self.emit(op, &[self.around(x, &x.order(), axis)?])?;
        Ok(Array::in_order(x.elem, x.order(), shape, value))
    }

    pub fn concat(&self, parts: &[&Array], axis: usize) -> Imported<Array> {
        let rank = parts[0].rank();
        require(
            axis < rank && parts.iter().all(|x| x.rank() == rank),
            "the inputs differ in rank",
        )?;
        let filled = Vec::from_iter(parts.iter().filter(|x| x.shape[axis] != Dim::Fixed(0)));
        let Some(first) = filled.first() else { return Ok(parts[0].clone()) };
        let order = filled.iter().rfind(|x| x.items().is_none()).unwrap_or(first).order();
        filled[1..].iter().try_fold((**first).clone(), |a, b| self.join([&a, b], axis, &order))
    }

    fn join(&self, [a, b]: [&Array; 2], axis: usize, order: &[usize]) -> Imported<Array> {
        let mut shape = a.shape.clone();
        for (at, (own, other)) in shape.iter_mut().zip(&b.shape).enumerate() {
            match (own.fixed(), other.fixed()) {
                _ if at == axis => *own = SizeExpr::from(&*own).plus(&other.into())?.try_into()?,
                (Some(m), Some(n)) => require(m == n, "the inputs differ in another axis")?,
                (None, Some(_)) => *own = other.clone(),
                _ => {}
            }
        }
        if let (Some(first), Some(second), Some(shape)) = (a.items(), b.items(), small(&shape))
            && !shape.contains(&0)
        {
            let outer: usize = shape[..axis].iter().product();
            let pairs = first.chunks(first.len() / outer).zip(second.chunks(second.len() / outer));
            return Ok(Array::known(
                a.elem,
                &shape,
                pairs.flat_map(|(a, b)| [a, b].concat()).collect(),
            ));
        }
        let part = |x: &Array| {
            self.around(&self.expand(x, with(&shape, axis, x.shape[axis].clone()))?, order, axis)
        };
        let value = self.emit(Op::Concat { axis: 1 }, &[part(a)?, part(b)?])?;
        Ok(Array::in_order(a.elem, order.to_vec(), shape, value))
    }

    /// Replaces an axis with the entries that `ids` name. A negative id counts from the end.
    pub fn take(&self, x: &Array, axis: usize, ids: &Array) -> Imported<Array> {
        require(axis < x.rank(), "an input has too few axes")?;
        let shape = [&x.shape[..axis], &ids.shape, &x.shape[axis + 1..]].concat();
        require(shape.len() <= MAX_RANK, "the result has too many axes")?;
        let ids = &self.counted_from_start(ids, &x.shape[axis])?;
        if ids.items().is_some() {
            let places = ids.sizes("indices")?.into_iter().map(Dim::try_from);
            let places: Vec<_> = places.collect::<Result<_, _>>()?;
            if let [place] = &places[..] {
                return self.reshape(&self.narrow(x, axis, [place.clone(), 1.into()], 1)?, shape);
            }
            let places: Option<Vec<_>> = places.iter().map(Dim::fixed).collect();
            if let Some((places, len)) = places.zip(x.shape[axis].fixed()) {
                require(places.iter().all(|&at| at < len), "an index is past the end")?;
                let source = |index: &[usize]| with(index, axis, places[index[axis]]);
                if let Some(known) = x.remap(&with(&x.shape, axis, places.len().into()), source) {
                    return self.reshape(&known, shape);
                }
            }
        }
        let others = Vec::from_iter(x.order().into_iter().filter(|&other| other != axis));
        let table = vec![x.shape[axis].clone(), product(&x.dims(&others))?];
        let table = self.arranged(x, &[&[axis], &others[..]].concat(), table)?;
        let flat = self.as_ids(ids, &ids.order(), vec![product(&ids.shape)?])?;
        let order = (ids.order().into_iter().map(|own| axis + own))
            .chain(others.into_iter().map(|x| if x < axis { x } else { x + ids.rank() - 1 }));
        Ok(Array::in_order(x.elem, order.collect(), shape, self.emit(Op::Gather, &[table, flat])?))
    }

    /// Takes from each run along the last axis the elements that the same run of `ids` names.
    pub fn pick(&self, x: &Array, ids: &Array) -> Imported<Array> {
        let (len, rows) = x.shape.split_last().ok_or("an input has too few axes")?;
        require(
            ids.rank() == x.rank() && ids.shape.starts_with(rows),
            "the inputs' shapes differ",
        )?;
        let order = Vec::from_iter(0..x.rank());
        let shape = vec![product(rows)?, ids.shape[rows.len()].clone()];
        let places = self.as_ids(&self.counted_from_start(ids, len)?, &order, shape)?;
        let value = self.emit(Op::Pick, &[self.rows(x)?, places])?;
        Ok(Array::new(x.elem, ids.shape.clone(), value))
    }

    /// Adds `len` to each negative id.
    pub fn counted_from_start(&self, ids: &Array, len: &Dim) -> Imported<Array> {
        if self.ids(ids).is_some() {
            return Ok(ids.clone());
        }
        self.select(self.binary(Binary::Less, ids, 0)?, self.add(ids, len)?, ids)
    }

    fn as_ids(&self, x: &Array, order: &[usize], shape: Vec<Dim>) -> Imported<Value> {
        match self.ids(x).filter(|_| runs(x, order).len() <= 1) {
            // These stay ids, so an input's are checked against their table.
            Some(ids) => self.shaped(ids, shape),
            None => self.emit(Op::ToIds, &[self.arranged(x, order, shape)?]),
        }
    }

    /// Returns 0, 1, 2 and so on.
    pub fn iota(&self, len: &Dim) -> Imported<Array> {
        if let Some(shape) = small(std::slice::from_ref(len)) {
            let items = indices(&shape).map(|index| Scalar::Int(index[0] as i64)).collect();
            return Ok(Array::known(Elem::INT64, &shape, items));
        }
        Ok(Array::new(Elem::INT64, vec![len.clone()], self.emit(Op::Iota(len.clone()), &[])?))
    }

    /// Shrinks each of `axes` to length 1.
    pub fn reduce(&self, kind: Reduce, x: &Array, axes: &[usize]) -> Imported<Array> {
        let order = x.order();
        order.iter().rev().filter(|axis| axes.contains(axis)).try_fold(x.clone(), |x, &axis| {
            let value =
                self.emit(Op::Reduce { kind, axis: 1 }, &[self.around(&x, &order, axis)?])?;
            Ok(Array::in_order(x.elem, order.clone(), with(&x.shape, axis, 1.into()), value))
        })
    }

    /// Returns the place of the first highest element along an axis, which keeps a length of 1.
    pub fn argmax(&self, x: &Array, axis: usize) -> Imported<Array> {
        let value = self.first_highest(self.around(x, &x.order(), axis)?)?;
        Ok(Array::in_order(Elem::INT64, x.order(), with(&x.shape, axis, 1.into()), value))
    }

    /// Returns an array as a matrix, whose rows are the runs along its last axis.
    pub fn rows(&self, x: &Array) -> Imported<Value> {
        let (len, rows) = x.shape.split_last().ok_or("an input has too few axes")?;
        self.plain(x, vec![product(rows)?, len.clone()])
    }

    /// Returns an array in `order`, with `axis` as the second axis. The first is all that come
    /// before it, and any third all that come after.
    fn around(&self, x: &Array, order: &[usize], axis: usize) -> Imported<Value> {
        let place = order.iter().position(|&other| other == axis).ok_or("there is no such axis")?;
        let [outer, inner] =
            [&order[..place], &order[place + 1..]].map(|axes| product(&x.dims(axes)));
        let inner = Some(inner?).filter(|inner| *inner != Dim::Fixed(1));
        self.arranged(x, order, [outer?, x.shape[axis].clone()].into_iter().chain(inner).collect())
    }
}

/// Returns a list with one item replaced.
fn with<T: Clone>(list: &[T], place: usize, item: T) -> Vec<T> {
    let mut list = list.to_vec();
    list[place] = item;
    list
}
