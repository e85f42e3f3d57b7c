//! Cases for matrix products, alone and with everything that fuses into them.

use super::case::Case;
use super::op_case::{CaseBuilder, case};
use crate::{DType, Result, Unary, Value};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let row_counts = [[1, 33], [2, 9], [3, 130]];
    for (&dtype, rows) in DType::WEIGHTS.iter().zip(row_counts.iter().cycle()) {
        let depth = match dtype.block_len() {
            1 => 301,
            len @ ..256 => 11 * len,
            len => 3 * len,
        };
        cases.push(case(format!("project/{dtype}/plain"), rows, move |t| {
            Ok(vec![product(t, t.extremes(&[depth])?, dtype, [77, depth])?])
        }));
    }
    cases.extend(fused());
    cases
}

fn fused() -> Vec<Case> {
    use DType::*;
    vec![
        case("project/qkv of mixed types", &[1, 8, 33], |t| {
            let x = normed(t, 512)?;
            let q = t.add(product(t, x, Q4_K, [136, 512])?, t.weight(F32, &[136], 1.0)?)?;
            Ok(vec![q, product(t, x, Q8_0, [40, 512])?, product(t, x, Q6_K, [43, 512])?])
        }),
        case("project/float beside quantized", &[2, 9], |t| {
            let x = normed(t, 96)?;
            Ok(vec![product(t, x, BF16, [35, 96])?, product(t, x, Q4_0, [50, 96])?])
        }),
        case("project/q4_k/gated", &[1, 3, 130], |t| gated(t, Q4_K, [150, 256], Unary::Silu)),
        case("project/q5_k/gated and deep", &[33], |t| gated(t, Q5_K, [72, 1280], Unary::Silu)),
        case("project/f16/gated", &[1, 8, 33], |t| gated(t, F16, [67, 128], Unary::GeluTanh)),
        case("project/q8_0/bias and residual", &[1, 33], |t| {
            let y = product(t, t.extremes(&[64])?, Q8_0, [259, 64])?;
            Ok(vec![t.add(t.extremes(&[259])?, t.add(y, t.weight(F16, &[259], 0.01)?)?)?])
        }),
        case("project/q6_k/deep", &[1, 9], |t| {
            let y = product(t, t.extremes(&[4352])?, Q6_K, [24, 4352])?;
            Ok(vec![t.add(t.extremes(&[24])?, y)?])
        }),
        case("project/bf16/whole tiles with views", &[128], |t| {
            let y = product(t, t.floats(&[1088], 1.0)?, BF16, [128, 1088])?;
            let y = t.mul(t.unary(Unary::Relu, y)?, t.floats(&[1], 1.0)?)?;
            Ok(vec![t.add(y, t.slice(t.floats(&[133], 0.1)?, 1, 5..133)?)?])
        }),
        case("project/computed matrix", &[3, 33], |t| {
            let matrix = t.fixed(t.random(F32, &[29, 53], 2e5)?)?;
            Ok(vec![t.matmul(t.extremes(&[53])?, matrix)?])
        }),
        case("project/router", &[259], |t| Ok(vec![product(t, normed(t, 96)?, F32, [11, 96])?])),
        case("project/three axes", &[2], |t| {
            Ok(vec![product(t, t.extremes(&[3, 7])?, F32, [21, 7])?])
        }),
    ]
}

fn product(t: &CaseBuilder, x: Value, dtype: DType, shape: [usize; 2]) -> Result<Value> {
    t.matmul(x, t.weight(dtype, &shape, (shape[1] as f32).sqrt().recip())?)
}

fn normed(t: &CaseBuilder, len: usize) -> Result<Value> {
    t.rms_norm(t.extremes(&[len])?, t.weight(DType::F32, &[len], 1.0)?, 1e-6)
}

fn gated(
    t: &CaseBuilder,
    dtype: DType,
    shape: [usize; 2],
    activation: Unary,
) -> Result<Vec<Value>> {
    let x = normed(t, shape[1])?;
    let gate = t.unary(activation, product(t, x, dtype, shape)?)?;
    Ok(vec![t.mul(gate, product(t, x, dtype, shape)?)?])
}
