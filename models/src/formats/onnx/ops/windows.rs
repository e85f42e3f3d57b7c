//! Convolution and pooling, in one or two dimensions.

use strata_core::{Dim, Op, Reduce, SizeExpr, Window};

use super::super::array::{Array, product};
use super::super::call::Call;
use super::super::{Imported, refuse, require};
use super::Single;
use super::indexing::padded;

/// ONNX's axes of an image, in the order in which the graph stores them.
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const MAX_EXTENT: i64 = 1 << 14;
const AUTO_PAD: [&str; 5] = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""];

pub(super) fn find(op: &str) -> Option<Single> {
    Some(match op {
        "Conv" => |c| with_bias(c, conv(c, c.arg(0)?, c.arg(1)?)?, c.optional(2)),
        "ConvTranspose" => |c| with_bias(c, transposed_conv(c)?, c.optional(2)),
        "MaxPool" => |c| pool(c, Reduce::Max),
        "AveragePool" => |c| pool(c, Reduce::Mean),
        _ => return None,
    })
}

pub(super) fn with_bias(c: &Call, y: Array, bias: Option<&Array>) -> Imported<Array> {
    bias.map_or(Ok(y.clone()), |bias| c.add(&y, c.along(bias, 1, y.rank())?))
}

/// Returns images or weights with two axes of pixels. A signal is an image of one row.
fn planar(c: &Call, x: &Array) -> Imported<Array> {
    match x.rank() {
        3 => c.splice(x, 2..2, &[1.into()]),
        4 => Ok(x.clone()),
        _ => refuse("only one or two dimensions are supported"),
    }
}

/// Returns an attribute with `per_axis` numbers for each axis of pixels, as pairs for two axes.
fn pairs(c: &Call, name: &str, per_axis: usize, default: usize) -> Imported<Vec<[usize; 2]>> {
    let Some(ints) = c.ints(name) else { return Ok(vec![[default; 2]; per_axis]) };
    let axes = c.arg(0)?.rank() - 2;
    let is_valid = ints.iter().all(|x| (default as i64..=MAX_EXTENT).contains(x));
    require(is_valid && ints.len() == per_axis * axes, format_args!("`{name}` is not valid"))?;
    let pair =
        |own: &[i64]| [if axes == 2 { own[0] as usize } else { default }, own[axes - 1] as usize];
    Ok(ints.chunks(axes).map(pair).collect())
}

/// Returns the window that the attributes state, and the value of `auto_pad`.
fn stated_window(c: &Call, size: [usize; 2]) -> Imported<(Window, &'static str)> {
    require(
        size.iter().all(|&len| (1..=MAX_EXTENT as usize).contains(&len)),
        "the kernel is too large or empty",
    )?;
    let pads = pairs(c, "pads", 2, 0)?;
    let [stride, dilation] = [pairs(c, "strides", 1, 1)?[0], pairs(c, "dilations", 1, 1)?[0]];
    let window = Window { size, stride, dilation, before: pads[0], after: pads[1] };
    Ok((window, c.choice("auto_pad", &AUTO_PAD)?))
}

/// Returns the number of pixels from a window's first tap to its last.
fn span(window: &Window, axis: usize) -> usize {
    (window.size[axis] - 1) * window.dilation[axis] + 1
}

/// Returns the window over planar images, with any automatic padding worked out.
fn window(c: &Call, x: &Array, size: [usize; 2]) -> Imported<Window> {
    let (mut window, auto_pad) = stated_window(c, size)?;
    for axis in (0..2).filter(|_| auto_pad.starts_with("SAME")) {
        let stride = window.stride[axis];
        let rest = if stride == 1 { 0 } else { x.fixed(2 + axis)? % stride };
        let total = span(&window, axis).saturating_sub(if rest == 0 { stride } else { rest });
        window.before[axis] = if auto_pad == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
        window.after[axis] = total - window.before[axis];
    }
    Ok(window)
}

/// Applies an op to planar images, and returns its result with the rank of the node's input.
fn apply(c: &Call, op: Op, x: &Array, weights: Option<&Array>) -> Imported<Array> {
    let arranged = |x: &Array, order: [usize; 4]| {
        c.arranged(x, &order, order.map(|axis| x.shape[axis].clone()).into())
    };
    let mut inputs = vec![arranged(x, CHANNELS_LAST)?];
    inputs.extend(weights.map(|w| arranged(w, [2, 3, 1, 0])).transpose()?);
    let value = c.emit(op, &inputs)?;
    let stored = c.shape_of(value)?;
    let shape = [0, 3, 1, 2].map(|axis| stored[axis].clone()).into();
    let y = Array::in_order(x.elem, CHANNELS_LAST.into(), shape, value);
    if c.arg(0)?.rank() == 3 { c.splice(&y, 2..3, &[]) } else { Ok(y) }
}

pub(super) fn conv(c: &Call, x: &Array, w: &Array) -> Imported<Array> {
    let [x, w] = [planar(c, x)?, planar(c, w)?];
    let groups = c.count("group", 1)?;
    c.attribute("kernel_shape");
    let window = window(c, &x, [w.fixed(2)?, w.fixed(3)?])?;
    // Some exporters name the number of channels too.
    let mut shape = x.shape.clone();
    if shape[1].fixed().is_none() {
        shape[1] = product(&[w.shape[1].clone(), groups.into()])?;
    }
    apply(c, Op::Conv { window, groups }, &c.expand(&x, shape)?, Some(&w))
}

/// Spreads the pixels apart by the stride, and convolves them with the mirrored weights.
fn transposed_conv(c: &Call) -> Imported<Array> {
    let [mut x, w] = [planar(c, c.arg(0)?)?, planar(c, c.arg(1)?)?];
    let groups = c.count("group", 1)?;
    c.attribute("kernel_shape");
    let (stated, auto_pad) = stated_window(c, [w.fixed(2)?, w.fixed(3)?])?;
    require(!auto_pad.starts_with("SAME"), "`auto_pad` is not supported")?;
    let extra = pairs(c, "output_padding", 1, 0)?[0];

    let w = c.swap(&c.splice(&w, 0..1, &[groups.into(), (w.fixed(0)? / groups).into()])?, 1, 2)?;
    let mut w = c.splice(&w, 0..2, &[product(&w.shape[..2])?])?;
    let mut window = Window { dilation: stated.dilation, ..Window::new(stated.size) };
    for (axis, extra) in extra.into_iter().enumerate() {
        let (at, stride) = (2 + axis, stated.stride[axis] as i64);
        let taps = &w.shape[at].clone();
        w = c.take(&w, at, &c.sub(c.sub(taps, 1)?, c.iota(taps)?)?)?;
        let spread = c.splice(&x, at + 1..at + 1, &[1.into()])?;
        let spread = padded(c, &spread, at + 1, [0.into(), (stride - 1).into()], &0.0.into())?;
        x = c.splice(&spread, at..at + 2, &[product(&spread.shape[at..at + 2])?])?;

        // Padding that comes out negative cuts pixels instead.
        let reach = span(&stated, axis) as i64 - 1;
        let before = reach - stated.before[axis] as i64;
        let after = reach - stated.after[axis] as i64 + extra as i64 - (stride - 1);
        let len = SizeExpr::from(&x.shape[at]).plus(&(before.min(0) + after.min(0)).into())?;
        x = c.narrow(&x, at, [Dim::Fixed(-before.min(0) as usize), len.try_into()?], 1)?;
        (window.before[axis], window.after[axis]) = (before.max(0) as usize, after.max(0) as usize);
    }
    apply(c, Op::Conv { window, groups }, &x, Some(&w))
}

fn pool(c: &Call, kind: Reduce) -> Imported<Array> {
    let mut x = planar(c, c.arg(0)?)?;
    c.attribute("kernel_shape").ok_or("it lacks `kernel_shape`")?;
    let mut window = window(c, &x, pairs(c, "kernel_shape", 1, 1)?[0])?;
    let stated_after = window.after;
    if kind == Reduce::Mean && c.flag("count_include_pad") {
        for axis in 0..2 {
            let pads = [window.before[axis], window.after[axis]].map(|len| (len as i64).into());
            x = padded(c, &x, 2 + axis, pads, &0.0.into())?;
        }
        (window.before, window.after) = ([0; 2], [0; 2]);
    }
    if c.flag("ceil_mode") && !c.choice("auto_pad", &AUTO_PAD)?.starts_with("SAME") {
        // A last window may hang over the edge, but not start in the padding after it.
        for (axis, stated) in stated_after.into_iter().enumerate() {
            let room = (span(&window, axis) - 1).saturating_sub(stated);
            window.after[axis] += room.min(window.stride[axis] - 1);
        }
    }
    apply(c, Op::Pool { kind, window }, &x, None)
}
