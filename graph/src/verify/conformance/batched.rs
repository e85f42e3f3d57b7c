//! Cases for the ops on batches of images and sequences.

use super::case::Case;
use super::op_case::{CaseBuilder, ROWS, case, gated_case};
use crate::verify::random::floats;
use crate::{Binary, DType, Op, Reduce, Result, Tensor, Unary, Value, Window, dims};

pub(super) fn cases() -> Vec<Case> {
    let uneven =
        Window { size: [2, 3], stride: [2, 1], dilation: [3, 2], before: [1, 0], after: [2, 3] };
    let pool = |&kind: &Reduce| {
        case(format!("pool/{}", kind.name()), &[3], move |t| {
            Ok(vec![t.pool(kind, t.extremes(&[7, 6, 21])?, uneven)?])
        })
    };
    let mut cases = vec![
        gated_case("batch_matmul/bias and gelu", &[133], |t| {
            let y =
                t.batch_matmul(t.floats(&[300], 1.0)?, t.weight(DType::F32, &[300, 140], 0.1)?)?;
            Ok(vec![t.unary(Unary::Gelu, t.add(y, t.weight(DType::F32, &[140], 1.0)?)?)?])
        }),
        gated_case("batch_matmul/odd sizes and a broadcast", &[3], |t| {
            let y = t.batch_matmul(t.extremes(&[2, 9, 19])?, t.floats(&[2, 19, 35], 1.0)?)?;
            Ok(vec![t.mul(y, t.floats(&[1, 9, 1], 1.0)?)?])
        }),
        case("batch_matmul/many rows", &[1030], |t| {
            Ok(vec![t.batch_matmul(t.extremes(&[36])?, t.weight(DType::F32, &[36, 124], 1.0)?)?])
        }),
        case("conv/many pixels", &[2], |t| {
            let w = t.weight(DType::F32, &[2, 2, 4, 20], 1.0)?;
            Ok(vec![t.conv(t.floats(&[33, 34, 4], 1.0)?, w, Window::new([2, 2]), 1)?])
        }),
        gated_case("conv/residual block", &[2], |t| {
            let x = t.floats(&[9, 7, 36], 1.0)?;
            let window = Window::new([3, 3]).with_padding([1, 1]);
            let y = t.conv(x, t.weight(DType::F32, &[3, 3, 36, 36], 0.1)?, window, 1)?;
            let y = t.add(t.add(y, t.weight(DType::F32, &[36], 1.0)?)?, x)?;
            Ok(vec![t.unary(Unary::Relu, y)?])
        }),
        case("conv/many tiles of 3 by 3", &[2], |t| {
            let window = Window { before: [1, 2], after: [1, 0], ..Window::new([3, 3]) };
            let w = t.weight(DType::F32, &[3, 3, 200, 35], 0.1)?;
            let y = t.conv(t.floats(&[15, 13, 200], 1.0)?, w, window, 1)?;
            Ok(vec![t.unary(Unary::Relu, t.add(y, t.floats(&[15, 13, 35], 1.0)?)?)?])
        }),
        case("conv/three channels", &[3], move |t| {
            let w = t.weight(DType::F16, &[2, 3, 3, 17], 1.0)?;
            Ok(vec![t.conv(t.extremes(&[8, 11, 3])?, w, uneven, 1)?])
        }),
        case("conv/groups", &[2], move |t| {
            let w = t.weight(DType::F32, &[2, 3, 5, 18], 1.0)?;
            Ok(vec![t.conv(t.floats(&[7, 6, 15], 1.0)?, w, uneven, 3)?])
        }),
        case("conv/depthwise", &[2], move |t| {
            let w = t.weight(DType::F32, &[2, 3, 1, 37], 1.0)?;
            let y = t.conv(t.floats(&[7, 6, 37], 1.0)?, w, uneven, 37)?;
            Ok(vec![t.binary(Binary::Minimum, y, t.scalar(1.0))?])
        }),
        gated_case("batch_attention/long heads", &[2], |t| attention(t, [67, 70, 2, 64, 64], None)),
        case("batch_attention/masks", &[3], |t| {
            // A padded sequence, one whose first keys are hidden, and one that sees nothing.
            let mut bias = floats(&mut t.rng(), 3 * 41, 1.0);
            bias[30..41].fill(f32::MIN);
            bias[41..41 + 35].fill(f32::NEG_INFINITY);
            bias[82..].fill(f32::NEG_INFINITY);
            let bias = t.per_row(Tensor::from_f32(&[3, 1, 1, 41], bias)?)?;
            attention(t, [9, 41, 3, 20, 36], Some(bias))
        }),
        case("batch_attention/bias for each head", &[2], |t| {
            attention(t, [5, 3, 2, 8, 4], Some(t.weight(DType::F32, &[1, 2, 5, 3], 2.0)?))
        }),
        gated_case("map/where and comparisons", &[9], |t| {
            let a = t.unary(Unary::Round, t.floats(&[45], 2.0)?)?;
            let b = t.unary(Unary::Floor, t.floats(&[1], 2.0)?)?;
            let tie = t.binary(Binary::Equal, a, b)?;
            Ok(vec![t.apply(Op::Where, &[t.binary(Binary::Less, a, b)?, a, tie])?])
        }),
        case("map/pow", &[3], |t| {
            let whole = t.fixed(Tensor::from_f32(&[4, 1], vec![-3.0, 0.0, 2.0, 5.0])?)?;
            let x = t.floats(&[1, 19], 2.0)?;
            let root = t.binary(Binary::Pow, t.unary(Unary::Relu, x)?, t.scalar(0.7))?;
            Ok(vec![t.binary(Binary::Pow, x, whole)?, root])
        }),
        gated_case("map/narrow and expand", &[9], |t| {
            let every_other = Op::Narrow { axis: 0, start: 3.into(), len: ROWS.into(), step: 2 };
            let x = t.apply(every_other, &[t.weight(DType::F32, &[20, 1], 1.0)?])?;
            Ok(vec![t.expand(x, dims![2, ROWS, 17])?])
        }),
        gated_case("argmax", &[9], |t| {
            let id = t.argmax(t.unary(Unary::Round, t.floats(&[11, 3], 2.0)?)?, 1)?;
            Ok(vec![id, t.to_float(id)?, t.to_ids(t.floats(&[7], 9.0)?)?])
        }),
    ];
    cases.extend(Reduce::ALL.iter().map(pool));
    cases
}

fn attention(
    t: &CaseBuilder,
    [queries, keys, heads, len, value_len]: [usize; 5],
    bias: Option<Value>,
) -> Result<Vec<Value>> {
    let q = t.floats(&[queries, heads, len], 3.0)?;
    let k = t.floats(&[keys, heads, len], 1.0)?;
    let v = t.extremes(&[keys, heads, value_len])?;
    Ok(vec![t.batch_attention([q, k, v], bias, (len as f32).sqrt().recip())?])
}
