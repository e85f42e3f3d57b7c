//! Cases for the elementwise, layout, reducing and sampling ops.

use super::case::Case;
use super::op_case::{CaseBuilder, ROWS, case, gated_case};
use crate::sampling::{Edits, SETTINGS_WORDS, Sampling};
use crate::verify::random::{floats, logit_edits};
use crate::{Binary, DType, Op, PADDING, Reduce, Result, ScaleGrowth, Tensor, Unary, Value, dims};

pub(super) fn cases() -> Vec<Case> {
    [maps(), along_an_axis(), gathers(), samples()].into_iter().flatten().collect()
}

fn maps() -> Vec<Case> {
    let unary = |&op: &Unary| {
        case(format!("map/{}", op.name()), &[3], move |t| Ok(vec![t.unary(op, domain(t, op)?)?]))
    };
    let mut cases: Vec<_> = Unary::ALL.iter().map(unary).collect();
    cases.extend([
        case("map/broadcast", &[9], |t| {
            let column = t.floats(&[1, 37], 1.0)?;
            let x = t.binary(Binary::Sub, t.extremes(&[5, 37])?, column)?;
            Ok(vec![t.binary(Binary::Div, x, t.weight(DType::BF16, &[5, 1], 1.0)?)?])
        }),
        case("map/literals", &[130], |t| {
            let x = t.mul(t.floats(&[131], 2.0)?, t.scalar(-1.5))?;
            let x = t.binary(Binary::Maximum, t.add(t.scalar(0.25), x)?, t.scalar(-2.0))?;
            Ok(vec![t.binary(Binary::Minimum, x, t.weight(DType::F16, &[131], 3.0)?)?])
        }),
        case("map/slices", &[3], |t| {
            let x = t.floats(&[2 * 45], 2.0)?;
            let gate = t.unary(Unary::Silu, t.slice(x, 1, 0..45)?)?;
            Ok(vec![t.mul(gate, t.slice(x, 1, 45..90)?)?])
        }),
        case("map/transpose", &[9], |t| {
            Ok(vec![t.transpose(t.extremes(&[3, 5, 7])?, &[2, 0, 3, 1])?])
        }),
        case("map/reshaped slice", &[2], |t| {
            let x = t.reshape(t.floats(&[60], 1.0)?, dims![ROWS, 5, 12])?;
            Ok(vec![t.slice(x, 1, 1..4)?])
        }),
    ]);
    cases
}

/// Adds an input of three rows: near 0, ordinary, and as far out as the result of `op` stays
/// finite.
fn domain(t: &CaseBuilder, op: Unary) -> Result<Value> {
    let farthest = if matches!(op, Unary::Exp | Unary::Sin | Unary::Cos) { 45.0 } else { 3e5 };
    let row = |scale| floats(&mut t.rng(), 67, scale);
    let mut values = [0.05, 3.0, farthest].map(row).concat();
    if matches!(op, Unary::Log | Unary::Sqrt | Unary::Rsqrt) {
        values.iter_mut().for_each(|x| *x = x.abs() + 1e-6);
    }
    match op {
        Unary::Round => values[67..71].copy_from_slice(&[0.5, 1.5, 2.5, -2.5]),
        Unary::IsNan => values[..3].copy_from_slice(&[f32::NAN, -f32::NAN, f32::INFINITY]),
        _ => {}
    }
    t.per_row(Tensor::from_f32(&[3, 67], values)?)
}

fn along_an_axis() -> Vec<Case> {
    let reduce = |kind: Reduce, axis: usize, entry: [usize; 2]| {
        case(format!("reduce/{}", kind.name()), &[9], move |t| {
            // One sign, so that a sum does not cancel and a maximum is below zero.
            let len = t.rows * entry[0] * entry[1];
            let values = floats(&mut t.rng(), len, 1e5).iter().map(|x| -x.abs()).collect();
            let x = t.per_row(Tensor::from_f32(&[t.rows, entry[0], entry[1]], values)?)?;
            Ok(vec![t.reduce(kind, x, axis)?])
        })
    };
    vec![
        reduce(Reduce::Sum, 2, [3, 1031]),
        reduce(Reduce::Mean, 0, [5, 7]),
        reduce(Reduce::Max, 1, [13, 21]),
        case("softmax/short", &[9], |t| Ok(vec![t.softmax(t.extremes(&[3, 5])?)?])),
        case("softmax/long and masked", &[2], |t| {
            let mut values = floats(&mut t.rng(), 2 * 1301, 20.0);
            values[..700].fill(f32::NEG_INFINITY);
            Ok(vec![t.softmax(t.per_row(Tensor::from_f32(&[2, 1301], values)?)?)?])
        }),
        case("norm/rms", &[2, 8], |t| {
            Ok(vec![t.rms_norm(t.extremes(&[1027])?, t.weight(DType::F16, &[1027], 1.0)?, 1e-5)?])
        }),
        case("norm/layer far from zero", &[33], |t| {
            let values = floats(&mut t.rng(), 33 * 3 * 77, 1e5).iter().map(|x| x + 3e7).collect();
            let x = t.per_row(Tensor::from_f32(&[33, 3, 77], values)?)?;
            Ok(vec![t.layer_norm(x, t.weight(DType::F32, &[77], 1.0)?, 1e-5)?])
        }),
        case("concat", &[9], |t| {
            Ok(vec![t.concat(t.extremes(&[2, 7])?, t.floats(&[3, 7], 1.0)?, 1)?])
        }),
        case("iota", &[130], |t| Ok(vec![t.iota(ROWS)?])),
        case("rotations/far positions", &[9], |t| {
            let positions = t.ids(&[0, 1, 2, 1023, 4097, 65_535, 131_071, 262_143, 262_144])?;
            let frequencies: Vec<_> = (0..40).map(|i| 5e5_f64.powf(f64::from(-i) / 40.0)).collect();
            Ok(vec![t.rotations(positions, &frequencies, 1.25)?])
        }),
        case("rotations/growing scale", &[5], |t| {
            let growth = Some(ScaleGrowth { rate: 0.1, period: 16_384 });
            let op = Op::Rotations { frequencies: [1.0, 0.01].into(), scale: 1.25, growth };
            Ok(vec![t.apply(op, &[t.ids(&[0, 16_383, 16_384, 32_767, 262_144])?])?])
        }),
    ]
}

fn gathers() -> Vec<Case> {
    const IDS: &[u32] = &[10, 0, 3, 11, 3, PADDING, 7, 1 << 31, 9];
    let weight = |&dtype: &DType| {
        case(format!("gather/{dtype}"), &[9], move |t| {
            let len = if dtype.block_len() > 1 { 3 * dtype.block_len() } else { 45 };
            Ok(vec![t.gather(t.weight(dtype, &[11, len], 1.0)?, t.ids(IDS)?)?])
        })
    };
    let mut cases: Vec<_> = DType::WEIGHTS.iter().map(weight).collect();
    cases.extend([
        case("gather/every code of f8_e4m3", &[9], |t| {
            let codes = Tensor::new(DType::F8_E4M3, &[256, 1], Vec::from_iter(0..=u8::MAX))?;
            let ids = t.fixed(Tensor::from_u32(&[256], (0..256).collect())?)?;
            Ok(vec![t.gather(t.constant("codes", codes), ids)?])
        }),
        case("gather/every scale of nvfp4", &[9], |t| {
            let block = |scale: u8| [scale; 4].into_iter().chain((0..32).map(|i| i * 7));
            let blocks = Vec::from_iter((0..=u8::MAX).flat_map(block));
            let blocks = Tensor::new(DType::NVFP4, &[256, 64], blocks)?;
            let ids = t.fixed(Tensor::from_u32(&[256], (0..256).collect())?)?;
            Ok(vec![t.gather(t.constant("blocks", blocks), ids)?])
        }),
        case("gather/computed", &[9], |t| {
            let ids = t.fixed(Tensor::from_u32(&[3, 3], IDS.to_vec())?)?;
            Ok(vec![t.gather(t.extremes(&[3, 7])?, ids)?])
        }),
        case("gather/state", &[9], |t| {
            Ok(vec![
                t.gather(t.initial_state(t.random(DType::F16, &[11, 3, 6], 1.0)?)?, t.ids(IDS)?)?,
            ])
        }),
    ]);
    cases
}

/// Returns the sampler's cases. All settings are data, so cases of one shape share a kernel.
fn samples() -> Vec<Case> {
    let setting = |temperature, top_k, top_p, min_p| Sampling { temperature, top_k, top_p, min_p };
    let all = setting(0.8, 40, 0.9, 0.02);
    let settings = [
        ("greedy", Sampling::GREEDY),
        ("temperature", setting(1.5, 0, 1.0, 0.0)),
        ("cold", setting(1e-3, 0, 1.0, 0.0)),
        ("top-k", setting(4.0, 5, 1.0, 0.0)),
        ("top-k of 1", setting(4.0, 1, 1.0, 0.0)),
        ("wide top-k", setting(4.0, 600, 1.0, 0.0)),
        ("top-k past the end", setting(4.0, 5000, 1.0, 0.0)),
        ("top-p", setting(2.0, 0, 0.6, 0.0)),
        ("top-p of 0", setting(2.0, 0, 0.0, 0.0)),
        ("min-p", setting(2.0, 0, 1.0, 0.4)),
        ("all cuts", all),
    ];
    let named = |name: &str, rows, vocabulary, sampling| {
        case(format!("sample/{name}"), &[rows], move |t| sample(t, vocabulary, sampling))
    };
    let mut cases = Vec::from(settings.map(|(name, sampling)| named(name, 33, 1003, sampling)));
    for (name, is_masked) in [("sample/penalties", false), ("sample/mask", true)] {
        cases.push(gated_case(name, &[5], move |t| edit_logits(t, is_masked)));
    }
    cases.push(named("large vocabulary", 3, 50_021, setting(1.0, 0, 0.95, 0.0)));
    cases.push(named("top-k of a large vocabulary", 3, 50_021, setting(9.0, 40, 0.8, 0.0)));
    cases
}

/// Builds a sampler's case. Past the vocabulary are values that would win or spoil the row if they
/// were read.
fn sample(t: &CaseBuilder, vocabulary: usize, sampling: Sampling) -> Result<Vec<Value>> {
    let mut logits = Vec::new();
    for row in 0..t.rows {
        let mut values = floats(&mut t.rng(), vocabulary, 1.5);
        values.iter_mut().for_each(|x| *x *= x.abs());
        match row % 11 {
            1 | 2 => values.iter_mut().for_each(|x| *x = x.round()),
            3 => values.fill(-3.0),
            4 => values.iter_mut().for_each(|x| *x *= 1e5),
            5 => values[vocabulary - 1] = 12.0,
            6 => values[row * 31] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][row / 11 % 3],
            _ => {}
        }
        logits.extend(values.into_iter().chain([1e9, f32::NAN]));
    }
    let logits = t.per_row(Tensor::from_f32(&[t.rows, vocabulary + 2], logits)?)?;
    let words = (0..t.rows as u32).flat_map(|row| sampling.words(7, row)).collect();
    let settings = t.per_row(Tensor::from_u32(&[t.rows, SETTINGS_WORDS], words)?)?;
    Ok(vec![t.sample(logits, settings, vocabulary)?])
}

fn edit_logits(t: &CaseBuilder, is_masked: bool) -> Result<Vec<Value>> {
    let len = 5003;
    let words = Edits::row_len(len, 700);
    let [settings, edits] = logit_edits(t.rows, [len, words], is_masked);
    let logits = Tensor::from_f32(&[t.rows, len], floats(&mut t.rng(), t.rows * len, 3.0))?;
    let settings = t.per_row(Tensor::from_u32(&[t.rows, SETTINGS_WORDS], settings)?)?;
    let edits = t.per_row(Tensor::from_u32(&[t.rows, words], edits)?)?;
    Ok(vec![t.edit_logits(t.per_row(logits)?, settings, edits)?])
}
