//! The ops that choose elements by their indices.

use strata_core::{Binary, Dim, SizeExpr, Unary};

use super::super::array::{Array, Elem, product};
use super::super::call::{Call, axis_below};
use super::super::{Imported, require};
use super::Single;

pub(super) fn find(op: &str) -> Option<Single> {
    Some(match op {
        "Gather" => gather,
        "GatherElements" => gather_elements,
        "GatherND" => gather_nd,
        "Pad" => pad,
        "Trilu" => triangle,
        "OneHot" => one_hot,
        _ => return None,
    })
}

/// Returns `y`, with NaN wherever its index is outside an axis of `len`. A kernel gives zeros there,
/// which would pass for a result. The axes of `ids` are followed by `trailing` others in `y`.
fn checked(c: &Call, y: Array, ids: &Array, len: &Dim, trailing: usize) -> Imported<Array> {
    let ids = c.splice(ids, ids.rank()..ids.rank(), &vec![1.into(); trailing])?;
    // A negative index counts from the end, so it may be one larger in size.
    let is_inside = c.less(c.max(&ids, c.sub(-1, &ids)?)?, len)?;
    let are_inside = is_inside.numbers("").is_ok_and(|each| each.iter().all(|&x| x == 1.0));
    if are_inside { Ok(y) } else { c.select(is_inside, y, f32::NAN) }
}

fn gather(c: &Call) -> Imported<Array> {
    let [x, ids] = [c.arg(0)?, c.arg(1)?];
    let axis = c.axis(x, 0)?;
    let y = c.take(x, axis, ids)?;
    // One known index is checked with the plan, and ids with the inputs.
    if ids.items().is_some_and(|items| items.len() <= 1) || c.ids(ids).is_some() {
        return Ok(y);
    }
    checked(c, y, ids, &x.shape[axis], x.rank() - axis - 1)
}

fn gather_elements(c: &Call) -> Imported<Array> {
    let [mut x, ids] = [c.arg(0)?.clone(), c.arg(1)?.clone()];
    let axis = c.axis(&x, 0)?;
    require(ids.rank() == x.rank(), "the inputs differ in rank")?;
    for other in (0..x.rank()).filter(|&other| other != axis) {
        x = c.narrow(&x, other, [0.into(), ids.shape[other].clone()], 1)?;
    }
    let last = x.rank() - 1;
    let y = c.pick(&c.swap(&x, axis, last)?, &c.swap(&ids, axis, last)?)?;
    checked(c, c.swap(&y, axis, last)?, &ids, &x.shape[axis], 0)
}

/// Merges the axes that are indexed, and looks up one index in them.
fn gather_nd(c: &Call) -> Imported<Array> {
    let [x, ids] = [c.arg(0)?, c.arg(1)?];
    let last = ids.rank().checked_sub(1).ok_or("the indices have no axes")?;
    let batch = usize::try_from(c.int("batch_dims", 0)).unwrap_or(usize::MAX);
    let count = ids.fixed(last)?;
    require(batch <= last && count <= x.rank().saturating_sub(batch), "an input has too few axes")?;
    let batches = [&ids.shape[..batch], &vec![1.into(); last - batch]].concat();
    let mut flat = c.reshape(&c.iota(&product(&batches)?)?, batches)?;
    let mut indices = Vec::new();
    for (place, len) in x.shape[batch..batch + count].iter().enumerate() {
        let own =
            c.splice(&c.narrow(ids, last, [place.into(), 1.into()], 1)?, last..last + 1, &[])?;
        flat = c.add(c.mul(flat, len)?, c.counted_from_start(&own, len)?)?;
        indices.push((own, len));
    }
    let table = c.splice(x, 0..batch + count, &[product(&x.shape[..batch + count])?])?;
    let check = |y, (ids, len): (Array, &Dim)| checked(c, y, &ids, len, table.rank() - 1);
    indices.into_iter().try_fold(c.take(&table, 0, &flat)?, check)
}

fn pad(c: &Call) -> Imported<Array> {
    let mut x = c.arg(0)?.clone();
    let mode = c.choice("mode", &["constant", "edge", "reflect", "wrap"])?;
    let axes = c.axes(3, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    let pads = c.list("pads", 1)?.ok_or("it lacks `pads`")?;
    require(pads.len() == 2 * axes.len(), "`pads` needs two numbers for each axis")?;
    let value = c.optional(2).filter(|value| value.shape != [Dim::Fixed(0)]);
    let value =
        c.reshape(value.unwrap_or(&c.float("value", 0.0).into()), Vec::new())?.typed(x.elem);
    for (place, &axis) in axes.iter().enumerate() {
        // Negative padding cuts.
        let ends = [&pads[place], &pads[axes.len() + place]];
        let cut = ends.map(|pad| SizeExpr::from(pad.constant().unwrap_or(0).min(0)));
        let added = [ends[0].minus(&cut[0])?, ends[1].minus(&cut[1])?];
        let len = SizeExpr::from(&x.shape[axis]).plus(&cut[0])?.plus(&cut[1])?;
        let start = SizeExpr::from(0).minus(&cut[0])?;
        x = c.narrow(&x, axis, [start.try_into()?, len.try_into()?], 1)?;
        if added.iter().any(|pad| pad.constant() != Some(0)) {
            x = match mode {
                "constant" => padded(c, &x, axis, added, &value)?,
                _ => c.take(&x, axis, &padding_sources(c, mode, &x.shape[axis], added)?)?,
            };
        }
    }
    Ok(x)
}

/// Adds entries of `value` before and after those of an axis.
pub(super) fn padded(
    c: &Call,
    x: &Array,
    axis: usize,
    [before, after]: [SizeExpr; 2],
    value: &Array,
) -> Imported<Array> {
    let border = |len: SizeExpr| {
        let mut shape = x.shape.clone();
        shape[axis] = len.try_into()?;
        match shape[axis] {
            Dim::Fixed(0) => c.narrow(x, axis, [0.into(), 0.into()], 1),
            _ => c.expand(value, shape),
        }
    };
    Ok(c.concat(&[&border(before)?, x, &border(after)?], axis)?.typed(x.elem))
}

/// Returns the entry that each place of a padded axis repeats.
fn padding_sources(
    c: &Call,
    mode: &str,
    len: &Dim,
    [before, after]: [SizeExpr; 2],
) -> Imported<Array> {
    let total = before.plus(&len.into())?.plus(&after)?.try_into()?;
    let place = c.sub(c.iota(&total)?, before)?;
    let last = c.sub(len, 1)?;
    let modulo = |period: Array| {
        let turns = c.unary(Unary::Floor, c.div(c.add(&place, 0.5)?, &period)?)?;
        c.sub(&place, c.mul(turns, period)?)
    };
    match mode {
        "edge" => c.clamp(&place, 0, last),
        "wrap" => modulo(len.into()),
        _ => {
            let within = modulo(c.max(c.mul(&last, 2)?, 1)?)?;
            c.sub(&last, c.unary(Unary::Abs, c.sub(within, &last)?)?)
        }
    }
}

/// Returns a matrix of each element's column less its row.
pub(super) fn diagonals(c: &Call, rows: &Dim, columns: &Dim) -> Imported<Array> {
    c.sub(c.iota(columns)?, c.along(&c.iota(rows)?, 0, 2)?)
}

fn triangle(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let [.., rows, columns] = &x.shape[..] else { return Err("it needs two axes".into()) };
    let edge = c.reshape(c.optional(1).unwrap_or(&0.into()), Vec::new())?;
    let is_outside = match c.int("upper", 1) {
        0 => c.less(edge, diagonals(c, rows, columns)?)?,
        _ => c.less(diagonals(c, rows, columns)?, edge)?,
    };
    Ok(c.select(is_outside, 0, x)?.typed(x.elem))
}

fn one_hot(c: &Call) -> Imported<Array> {
    let [ids, values] = [c.arg(0)?, c.arg(2)?];
    let depth = Dim::try_from(c.reshape(c.arg(1)?, Vec::new())?.sizes("depth")?.remove(0))?;
    let axis = axis_below(c.int("axis", -1), ids.rank() + 1)?;
    let ids = c.counted_from_start(&c.cast(ids, Elem::INT64)?, &depth)?;
    let classes = c.along(&c.iota(&depth)?, axis, ids.rank() + 1)?;
    let is_on = c.binary(Binary::Equal, c.splice(&ids, axis..axis, &[1.into()])?, classes)?;
    c.select(is_on, c.take(values, 0, &1.into())?, c.take(values, 0, &0.into())?)
}
