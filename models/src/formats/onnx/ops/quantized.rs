//! The ops of quantized models. They follow the file's rounding, and compute with floats.

use half::f16;
use strata_core::{DType, Dim, Reduce, Tensor, Unary};

use super::super::array::{Array, Elem, product};
use super::super::call::Call;
use super::super::{Imported, require};
use super::Single;
use super::reductions::lowest;
use super::shapes::repeated;
use super::windows::{conv, with_bias};

pub(super) fn find(op: &str) -> Option<Single> {
    Some(match op {
        "QuantizeLinear" | "com.microsoft.QuantizeLinear" => quantize_linear,
        "DequantizeLinear" | "com.microsoft.DequantizeLinear" => |c| {
            c.attribute("output_dtype");
            let [scale, zero] = spread_parameters(c)?;
            Ok(c.mul(centred(c, c.arg(0)?, Some(&zero))?, scale)?.typed(Elem::Float))
        },
        "MatMulInteger" => |c| integer_matmul(c, [0, 2, 1, 3]),
        "ConvInteger" => |c| integer_conv(c, [0, 2, 1, 3]),
        "QLinearMatMul" => |c| {
            let scale = c.mul(per_row(c, c.arg(1)?)?, c.arg(4)?)?;
            requantize(c, &integer_matmul(c, [0, 2, 3, 5])?, scale)
        },
        "QLinearConv" => |c| {
            let y = with_bias(c, integer_conv(c, [0, 2, 3, 5])?, c.optional(8))?;
            requantize(c, &y, c.mul(c.arg(1)?, c.along(c.arg(4)?, 1, y.rank())?)?)
        },
        "com.microsoft.MatMulNBits" => block_matmul,
        _ => return None,
    })
}

/// Subtracts any zero point. A weight whose zero points are all 0 keeps its compact type.
fn centred(c: &Call, x: &Array, zero: Option<&Array>) -> Imported<Array> {
    let is_zero =
        |zero: &Array| c.constant_numbers(zero, "").is_ok_and(|x| x.iter().all(|&x| x == 0.0));
    zero.filter(|zero| !is_zero(zero)).map_or(Ok(x.clone()), |zero| c.sub(x, zero))
}

/// Rounds values that are already scaled to an integer type, with saturation.
fn rounded(c: &Call, scaled: Array, zero: &Array, elem: Elem) -> Imported<Array> {
    let [low, high] = elem.range().ok_or("only integers of up to 16 bits are supported")?;
    Ok(c.clamp(c.add(c.unary(Unary::Round, scaled)?, zero)?, low, high)?.typed(elem))
}

/// Returns the scale and the zero point, shaped to broadcast over the first input.
fn spread_parameters(c: &Call) -> Imported<[Array; 2]> {
    let x = c.arg(0)?;
    let block = c.int("block_size", 0);
    c.attribute("axis");
    let spread = |parameter: &Array| {
        if product(&parameter.shape)? == Dim::Fixed(1) {
            return c.reshape(parameter, Vec::new());
        }
        let axis = c.axis(x, 1)?;
        if block == 0 {
            return c.along(parameter, axis, x.rank());
        }
        let each = repeated(c, parameter, axis, c.count("block_size", 0)?.into(), true)?;
        c.narrow(&each, axis, [0.into(), x.shape[axis].clone()], 1)
    };
    Ok([spread(c.arg(1)?)?, c.optional(2).map_or(Ok(0.into()), spread)?])
}

fn quantize_linear(c: &Call) -> Imported<Array> {
    let [scale, zero] = spread_parameters(c)?;
    c.attribute("precision");
    let elem = match (c.int("output_dtype", 0), c.optional(2)) {
        (_, Some(zero)) => zero.elem,
        (0, None) => Elem::UINT8,
        (data_type, None) => Elem::of(data_type)?.0,
    };
    rounded(c, c.div(c.arg(0)?, scale)?, &zero, elem)
}

pub(super) fn dynamic_quantize(c: &Call) -> Imported<Vec<Array>> {
    let x = c.arg(0)?;
    let axes = Vec::from_iter(0..x.rank());
    let low = c.min(c.reshape(&lowest(c, x, &axes)?, Vec::new())?, 0.0)?;
    let high = c.max(c.reshape(&c.reduce(Reduce::Max, x, &axes)?, Vec::new())?, 0.0)?;
    let range = c.sub(high, &low)?;
    let scale = c.select(c.less(0.0, &range)?, c.div(&range, 255.0)?, 1.0)?;
    let zero = rounded(c, c.div(c.neg(low)?, &scale)?, &0.into(), Elem::UINT8)?;
    Ok(vec![rounded(c, c.div(x, &scale)?, &zero, Elem::UINT8)?, scale, zero])
}

/// Returns a parameter of the left matrix. A list of them has one for each row.
fn per_row(c: &Call, parameter: &Array) -> Imported<Array> {
    match product(&parameter.shape)? {
        Dim::Fixed(1) => c.reshape(parameter, Vec::new()),
        _ if parameter.rank() == 1 => c.along(parameter, 0, 2),
        _ => Ok(parameter.clone()),
    }
}

/// The arguments are the places of the inputs: each matrix, and then its zero point.
fn integer_matmul(c: &Call, [a, a_zero, b, b_zero]: [usize; 4]) -> Imported<Array> {
    let a_zero = c.optional(a_zero).map(|zero| per_row(c, zero)).transpose()?;
    let a = centred(c, c.arg(a)?, a_zero.as_ref())?;
    Ok(c.matmul(&a, &centred(c, c.arg(b)?, c.optional(b_zero))?)?.typed(Elem::INT32))
}

fn integer_conv(c: &Call, [x, x_zero, w, w_zero]: [usize; 4]) -> Imported<Array> {
    let w = c.arg(w)?;
    let w_zero = c.optional(w_zero).map(|zero| c.along(zero, 0, w.rank())).transpose()?;
    let x = centred(c, c.arg(x)?, c.optional(x_zero))?;
    Ok(conv(c, &x, &centred(c, w, w_zero.as_ref())?)?.typed(Elem::INT32))
}

/// Takes integer sums with their `scale` to the scale and the zero point of inputs 7 and 8.
fn requantize(c: &Call, sums: &Array, scale: Array) -> Imported<Array> {
    let zero = c.arg(7)?;
    rounded(c, c.mul(sums, c.div(scale, c.arg(6)?)?)?, zero, zero.elem)
}

/// Multiplies with weights of 2, 4 or 8 bits, which are expanded to the type of their scales.
fn block_matmul(c: &Call) -> Imported<Array> {
    let [depth, len, block] = [c.count("K", 0)?, c.count("N", 0)?, c.count("block_size", 0)?];
    let bits = c.count("bits", 4)?;
    require(
        [2, 4, 8].contains(&bits) && block.is_multiple_of(8),
        "these blocks are not supported",
    )?;
    require(c.optional(4).is_none(), "`g_idx` is not supported")?;
    c.expand_weights(len * depth)?;
    let blocks = depth.div_ceil(block);
    let numbers = |x: &Array, what: &str, per_row: usize| {
        let numbers = c.constant_numbers(x, what)?;
        require(numbers.len() == len * per_row, format_args!("`{what}` does not suit K and N"))?;
        Imported::Ok((numbers, per_row))
    };
    let field = |(bytes, per_row): &(Vec<f32>, usize), row: usize, index: usize| {
        let byte = bytes[row * per_row + index * bits / 8] as u32;
        (byte >> (index * bits % 8) & ((1 << bits) - 1)) as f32
    };
    let quants = numbers(c.arg(1)?, "B", blocks * block * bits / 8)?;
    let (scales, _) = numbers(c.arg(2)?, "scales", blocks)?;
    let are_packed = c.optional(3).is_some_and(|zeros| zeros.elem != Elem::Float);
    let per_row = if are_packed { (blocks * bits).div_ceil(8) } else { blocks };
    let zeros = c.optional(3).map(|zeros| numbers(zeros, "zero_points", per_row)).transpose()?;
    let weight = |row: usize, k: usize| {
        let zero = match &zeros {
            Some(zeros) if are_packed => field(zeros, row, k / block),
            Some((zeros, _)) => zeros[row * blocks + k / block],
            None => (1 << (bits - 1)) as f32,
        };
        (field(&quants, row, k) - zero) * scales[row * blocks + k / block]
    };

    let name = format!("{}.weight", c.node.name);
    let w = if c.stored_weight(c.arg(2)?).is_some_and(|scales| scales.dtype() == DType::F16) {
        let halves = (0..len * depth).map(|at| f16::from_f32(weight(at / depth, at % depth)));
        let rows = Tensor::new(DType::F16, &[len, depth], Vec::from_iter(halves))?;
        c.swap(&c.weight(&name, Elem::Float, &rows), 0, 1)?
    } else {
        let floats = (0..len * depth).map(|at| weight(at % len, at / len)).collect();
        c.weight(&name, Elem::Float, &Tensor::from_f32(&[depth, len], floats)?)
    };
    let y = c.matmul(c.arg(0)?, &w)?;
    c.optional(5).map_or(Ok(y.clone()), |bias| c.add(&y, bias))
}
