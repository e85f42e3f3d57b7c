//! Dense layers and normalizations.

use strata_core::{Norm, Reduce, Unary};

use super::super::array::{Array, product};
use super::super::call::Call;
use super::super::{Imported, require};
use super::Single;

pub(super) fn find(op: &str) -> Option<Single> {
    Some(match op {
        "MatMul" => |c| c.matmul(c.arg(0)?, c.arg(1)?),
        "Gemm" => gemm,
        "RMSNormalization" | "SimplifiedLayerNormalization" => |c| norm(c, Norm::Rms),
        "BatchNormalization" => batch_norm,
        "InstanceNormalization" => |c| group_norm(c, c.arg(0)?.fixed(1)?),
        "GroupNormalization" => |c| group_norm(c, c.count("num_groups", 0)?),
        _ => return None,
    })
}

fn gemm(c: &Call) -> Imported<Array> {
    require([c.arg(0)?.rank(), c.arg(1)?.rank()] == [2, 2], "only matrices are supported")?;
    let matrix =
        |place, flag| c.transpose(c.arg(place)?, if c.flag(flag) { &[1, 0] } else { &[0, 1] });
    let y =
        c.mul(c.matmul(&matrix(0, "transA")?, &matrix(1, "transB")?)?, c.float("alpha", 1.0))?;
    let beta = c.float("beta", 1.0);
    c.optional(2).map_or(Ok(y.clone()), |bias| c.add(&y, c.mul(bias, beta)?))
}

/// Gives the result, the mean, and one over the deviation.
pub(super) fn layer_norm(c: &Call) -> Imported<Vec<Array>> {
    let x = c.arg(0)?;
    let mut outputs = vec![norm(c, Norm::Layer)?];
    if c.node.outputs.len() > 1 {
        let axes = Vec::from_iter(c.axis(x, -1)?..x.rank());
        let mean = c.reduce(Reduce::Mean, x, &axes)?;
        let centred = c.sub(x, &mean)?;
        let variance = c.reduce(Reduce::Mean, &c.mul(&centred, &centred)?, &axes)?;
        outputs.extend([mean, c.unary(Unary::Rsqrt, c.add(variance, c.float("epsilon", 1e-5))?)?]);
    }
    Ok(outputs)
}

fn norm(c: &Call, kind: Norm) -> Imported<Array> {
    let x = c.arg(0)?;
    let y = c.norm(kind, x, c.axis(x, -1)?, c.float("epsilon", 1e-5), Some(c.arg(1)?))?;
    c.optional(2).map_or(Ok(y.clone()), |bias| c.add(&y, bias))
}

/// The factor and the shift depend on constants alone, so they are folded.
fn batch_norm(c: &Call) -> Imported<Array> {
    require(!c.flag("training_mode"), "training is not supported")?;
    let x = c.arg(0)?;
    let deviation = c.unary(Unary::Sqrt, c.add(c.arg(4)?, c.float("epsilon", 1e-5))?)?;
    let factor = c.div(c.arg(1)?, deviation)?;
    let shift = c.sub(c.arg(2)?, c.mul(c.arg(3)?, &factor)?)?;
    per_channel(c, x, [&factor, &shift])
}

fn per_channel(c: &Call, x: &Array, [factor, shift]: [&Array; 2]) -> Imported<Array> {
    c.add(c.mul(x, c.along(factor, 1, x.rank())?)?, c.along(shift, 1, x.rank())?)
}

fn group_norm(c: &Call, groups: usize) -> Imported<Array> {
    let x = c.arg(0)?;
    let channels = x.fixed(1)?;
    require(
        groups > 0 && channels.is_multiple_of(groups),
        "the groups do not divide the channels",
    )?;
    let grouped = c.splice(x, 1..2, &[groups.into(), (channels / groups).into()])?;
    let y = c.norm(Norm::Layer, &grouped, 2, c.float("epsilon", 1e-5), None)?;
    let terms = [c.arg(1)?, c.arg(2)?];
    // Before opset 21 there is a factor for each group, rather than for each channel.
    match product(&terms[0].shape)?.fixed() == Some(channels) {
        true => per_channel(c, &c.reshape(&y, x.shape.clone())?, terms),
        false => c.reshape(&per_channel(c, &y, terms)?, x.shape.clone()),
    }
}
