//! The ops that make, measure, reshape, cut and join tensors.

use strata_core::{Dim, SizeExpr, Tensor};

use super::super::array::{Array, Elem, MAX_KNOWN, MAX_RANK, Scalar, product, to_dims};
use super::super::call::{Call, distinct_axes};
use super::super::file::Constant;
use super::super::{Imported, refuse, require};
use super::Single;

/// An end of a slice from here on means the end of any axis.
const OPEN_END: i64 = i32::MAX as i64;

pub(super) fn find(op: &str) -> Option<Single> {
    Some(match op {
        "Constant" => constant,
        "ConstantOfShape" => constant_of_shape,
        "Range" => range,
        "Shape" => shape,
        "Size" => |c| Ok((&product(&c.arg(0)?.shape)?).into()),
        "Reshape" => reshape,
        "Flatten" => flatten,
        "Squeeze" => squeeze,
        "Unsqueeze" => unsqueeze,
        "Transpose" => transpose,
        "Expand" => |c| {
            let shape = to_dims(c.arg(1)?.sizes("shape")?)?;
            c.expand(c.arg(0)?, c.broadcast(&[&shape, &c.arg(0)?.shape])?)
        },
        "Tile" => tile,
        "Concat" => |c| c.concat(&c.args()?, c.axis(c.arg(0)?, 0)?),
        "Slice" => slice,
        "DepthToSpace" => depth_to_space,
        "SpaceToDepth" => space_to_depth,
        _ => return None,
    })
}

/// Translates a `Constant` that is not a tensor. Those are read with the initializers.
fn constant(c: &Call) -> Imported<Array> {
    let scalar = || c.attribute("value_float").map(|x| x.float.into());
    if let Some(known) = c.attribute("value_int").map(|x| x.int.into()).or_else(scalar) {
        return Ok(known);
    }
    if let Some(ints) = c.ints("value_ints").filter(|ints| ints.len() <= MAX_KNOWN) {
        let items = ints.iter().map(|&x| Scalar::Int(x)).collect();
        return Ok(Array::known(Elem::INT64, &[ints.len()], items));
    }
    let floats = &c.attribute("value_floats").ok_or("this kind of value is not supported")?.floats;
    if floats.len() > MAX_KNOWN {
        return Ok(c.weight(
            &c.node.name,
            Elem::Float,
            &Tensor::from_f32(&[floats.len()], floats.clone())?,
        ));
    }
    Ok(Array::known(
        Elem::Float,
        &[floats.len()],
        floats.iter().map(|&x| Scalar::Float(x)).collect(),
    ))
}

fn constant_of_shape(c: &Call) -> Imported<Array> {
    c.attribute("value");
    let value = match &c.node.tensor {
        None => 0.0.into(),
        Some(Ok(Constant::Known(value))) => c.reshape(value, Vec::new())?,
        Some(Ok(_)) => return refuse("`value` must be one number"),
        Some(Err(refusal)) => return refuse(&refusal.0),
    };
    c.expand(&value, to_dims(c.arg(0)?.sizes("shape")?)?)
}

fn range(c: &Call) -> Imported<Array> {
    let scalar = |place| c.reshape(c.arg(place)?, Vec::new());
    let [start, limit, step] = [scalar(0)?, scalar(1)?, scalar(2)?];
    let len = match [&start, &limit, &step].map(Array::number) {
        [Some(start), Some(limit), Some(step)] => {
            let len = ((f64::from(limit) - f64::from(start)) / f64::from(step)).ceil();
            require(len.is_finite(), "the range has no end")?;
            Dim::Fixed(len.min(2e12) as usize)
        }
        _ => steps(&start.sizes("start")?[0], &limit.sizes("limit")?[0], step.integer("delta")?)?,
    };
    Ok(c.add(c.mul(c.iota(&len)?, step)?, &start)?.typed(start.elem))
}

/// Returns how many steps from `start` stay short of `end`.
fn steps(start: &SizeExpr, end: &SizeExpr, step: i64) -> Imported<Dim> {
    let span = if step < 0 { start.minus(end)? } else { end.minus(start)? };
    let step = step.saturating_abs().min(OPEN_END);
    let count = span.plus(&(step - 1).into())?.over(&step.into())?;
    Ok(if count.constant().is_some_and(|count| count < 0) { 0.into() } else { count.try_into()? })
}

fn shape(c: &Call) -> Imported<Array> {
    let shape = &c.arg(0)?.shape;
    let rank = shape.len() as i64;
    let place = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let [start, end] = [place(c.int("start", 0)), place(c.int("end", rank))];
    Ok(Array::of_sizes(&shape[start..end.max(start)]))
}

fn reshape(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let mut sizes = c.arg(1)?.sizes("shape")?;
    if !c.flag("allowzero") {
        for (size, dim) in sizes.iter_mut().zip(&x.shape).filter(|x| x.0.constant() == Some(0)) {
            *size = dim.into();
        }
    }
    if let Some(open) = sizes.iter().position(|size| size.constant() == Some(-1)) {
        sizes[open] = 1.into();
        sizes[open] =
            SizeExpr::product(&x.shape)?.over(&SizeExpr::product(&to_dims(sizes.clone())?)?)?;
    }
    c.reshape(x, to_dims(sizes)?)
}

fn flatten(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let axis = if c.int("axis", 1) == x.rank() as i64 { x.rank() } else { c.axis(x, 1)? };
    c.reshape(x, vec![product(&x.shape[..axis])?, product(&x.shape[axis..])?])
}

fn squeeze(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let axes = match c.axes(1, x.rank())? {
        Some(axes) => axes,
        None => {
            let lens: Vec<_> = (0..x.rank()).map(|axis| x.fixed(axis)).collect::<Imported<_>>()?;
            (0..x.rank()).filter(|&axis| lens[axis] == 1).collect()
        }
    };
    without_axes(c, x, &axes)
}

/// Removes axes of length 1.
pub(super) fn without_axes(c: &Call, x: &Array, axes: &[usize]) -> Imported<Array> {
    let kept = x.shape.iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    c.reshape(x, kept.map(|(_, dim)| dim.clone()).collect())
}

fn unsqueeze(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let axes = c.list("axes", 1)?.ok_or("it lacks `axes`")?;
    require(axes.len() <= MAX_RANK, "the result has too many axes")?;
    let mut axes = distinct_axes(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    let mut shape = x.shape.clone();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1.into()));
    c.reshape(x, shape)
}

fn transpose(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let axes = c.list("perm", 1)?.map(|axes| distinct_axes(&axes, x.rank())).transpose()?;
    c.transpose(x, &axes.unwrap_or_else(|| (0..x.rank()).rev().collect()))
}

fn tile(c: &Call) -> Imported<Array> {
    let counts = to_dims(c.arg(1)?.sizes("repeats")?)?;
    require(counts.len() == c.arg(0)?.rank(), "`repeats` needs a number for each axis")?;
    counts
        .into_iter()
        .enumerate()
        .try_fold(c.arg(0)?.clone(), |x, (axis, count)| repeated(c, &x, axis, count, false))
}

/// Repeats an axis as a whole, or `each` of its entries in place.
pub(super) fn repeated(
    c: &Call,
    x: &Array,
    axis: usize,
    count: Dim,
    each: bool,
) -> Imported<Array> {
    let place = axis + usize::from(each);
    let x = c.splice(x, place..place, &[1.into()])?;
    let mut shape = x.shape.clone();
    shape[place] = count;
    let len = product(shape.get(axis..axis + 2).ok_or("an input has too few axes")?)?;
    c.splice(&c.expand(&x, shape)?, axis..axis + 2, &[len])
}

fn slice(c: &Call) -> Imported<Array> {
    let mut x = c.arg(0)?.clone();
    let [starts, ends] = [c.list("starts", 1)?, c.list("ends", 2)?];
    let (starts, ends) = starts.zip(ends).ok_or("it lacks `starts` or `ends`")?;
    let axes = c.axes(3, x.rank())?.unwrap_or_else(|| (0..starts.len().min(x.rank())).collect());
    let strides = c.list("steps", 4)?.unwrap_or_else(|| vec![1.into(); starts.len()]);
    let agree = [ends.len(), axes.len(), strides.len()] == [starts.len(); 3];
    require(agree, "`starts`, `ends`, `axes` and `steps` differ in length")?;
    for (place, axis) in axes.into_iter().enumerate() {
        let step = strides[place].constant().filter(|&step| step != 0);
        let step = step.ok_or("a step must be a number other than 0")?.clamp(-OPEN_END, OPEN_END);
        let last = SizeExpr::from(&x.shape[axis]).minus(&i64::from(step < 0).into())?;
        let start = bound(&starts[place], &x.shape[axis], 0, &last)?;
        let end = bound(&ends[place], &x.shape[axis], -i64::from(step < 0), &last)?;
        let len = steps(&start, &end, step)?;
        x = match step < 0 && len != Dim::Fixed(0) {
            true => c.take(&x, axis, &c.add(c.mul(c.iota(&len)?, step)?, start)?)?,
            false => c.narrow(&x, axis, [start.try_into()?, len], step.unsigned_abs() as usize)?,
        };
    }
    Ok(x)
}

/// Returns an end of a slice, counted from the start of an axis of `len` and limited to a range.
/// Where that depends on named sizes it is taken to be within the range, which a plan then checks.
fn bound(at: &SizeExpr, len: &Dim, lowest: i64, highest: &SizeExpr) -> Imported<SizeExpr> {
    let at = match at.constant() {
        Some(OPEN_END..) => return Ok(highest.clone()),
        Some(at) if at <= -OPEN_END => return Ok(lowest.into()),
        _ if SizeExpr::from(0).minus(at)?.lowest().is_some_and(|size| size > 0) => {
            at.plus(&len.into())?
        }
        _ => at.clone(),
    };
    Ok(match at.constant() {
        _ if at.minus(highest)?.lowest().is_some_and(|excess| excess >= 0) => highest.clone(),
        Some(at) => at.max(lowest).into(),
        None => at,
    })
}

pub(super) fn split(c: &Call) -> Imported<Vec<Array>> {
    let x = c.arg(0)?;
    let axis = c.axis(x, 0)?;
    let whole = SizeExpr::from(&x.shape[axis]);
    let count = c.count("num_outputs", c.node.outputs.len() as i64)?;
    require(count == c.node.outputs.len(), "`num_outputs` is not the number of outputs")?;
    let lens = match c.list("split", 1)? {
        Some(lens) => lens,
        None => {
            let others = SizeExpr::from(count as i64 - 1);
            let each = whole.plus(&others)?.over(&(count as i64).into())?;
            [vec![each.clone(); count - 1], vec![whole.minus(&each.times(&others)?)?]].concat()
        }
    };
    require(lens.len() == count, "`split` needs a length for each output")?;
    let mut start = SizeExpr::from(0);
    let part = |len: SizeExpr| {
        let range = [start.clone().try_into()?, len.clone().try_into()?];
        start = start.plus(&len)?;
        c.narrow(x, axis, range, 1)
    };
    lens.into_iter().map(part).collect()
}

fn depth_to_space(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let block = Dim::Fixed(c.count("blocksize", 0)?);
    let [batch, _, height, width] = &x.shape[..] else { return refuse("it needs four axes") };
    let scaled = |len: &Dim| product(&[len.clone(), block.clone()]);
    let depth = SizeExpr::from(&x.shape[1]).over(&(&scaled(&block)?).into())?;
    let depth = Dim::try_from(depth)?;
    let (parts, axes) = match c.choice("mode", &["DCR", "CRD"])? {
        "DCR" => ([block.clone(), block.clone(), depth.clone()], [0, 3, 4, 1, 5, 2]),
        _ => ([depth.clone(), block.clone(), block.clone()], [0, 1, 4, 2, 5, 3]),
    };
    let y = c.transpose(&c.splice(x, 1..2, &parts)?, &axes)?;
    c.reshape(&y, vec![batch.clone(), depth, scaled(height)?, scaled(width)?])
}

fn space_to_depth(c: &Call) -> Imported<Array> {
    let x = c.arg(0)?;
    let block = Dim::Fixed(c.count("blocksize", 0)?);
    let [_, _, height, width] = &x.shape[..] else { return refuse("it needs four axes") };
    let blocks = |len: &Dim| Dim::try_from(SizeExpr::from(len).over(&(&block).into())?);
    let parts = [blocks(height)?, block.clone(), blocks(width)?, block.clone()];
    let axes = match c.choice("mode", &["DCR", "CRD"])? {
        "DCR" => [0, 3, 5, 1, 2, 4],
        _ => [0, 1, 3, 5, 2, 4],
    };
    let y = c.transpose(&c.splice(x, 2..4, &parts)?, &axes)?;
    c.splice(&y, 1..4, &[product(&y.shape[1..4])?])
}
