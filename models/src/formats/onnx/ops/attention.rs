//! The `Attention` op, without its cache of past keys.

use strata_core::{Binary, Dim, SizeExpr};

use super::super::array::{Array, Elem, product};
use super::super::call::Call;
use super::super::{Imported, require};
use super::Single;
use super::indexing::{diagonals, padded};
use super::shapes::repeated;

pub(super) fn find(op: &str) -> Option<Single> {
    (op == "Attention").then_some(attention)
}

fn attention(c: &Call) -> Imported<Array> {
    require((4..7).all(|place| c.optional(place).is_none()), "a KV cache is not supported")?;
    require(c.float("softcap", 0.0) == 0.0, "`softcap` is not supported")?;
    c.attribute("qk_matmul_output_mode");
    let q = with_heads(c, c.arg(0)?, "q_num_heads")?;
    let shared = |place| {
        let x = with_heads(c, c.arg(place)?, "kv_num_heads")?;
        let group = q.fixed(1)?.checked_div(x.fixed(1)?).ok_or("there are no heads")?;
        repeated(c, &x, 1, group.into(), true)
    };
    let [k, v] = [shared(1)?, shared(2)?];
    let scale = c.float("scale", (q.fixed(3)? as f32).sqrt().recip());
    let bias = bias(c, &q.shape[2], &k.shape[2])?;

    let y = c.attention([&q, &k, &v], bias.as_ref(), scale).or_else(|_| {
        let scores = c.mul(c.matmul(&q, &c.swap(&k, 2, 3)?)?, scale)?;
        let scores = bias.as_ref().map_or(Ok(scores.clone()), |bias| c.add(&scores, bias))?;
        // A row that sees no key gives zeros.
        let is_hidden = c.binary(Binary::Equal, &scores, f32::NEG_INFINITY)?;
        c.matmul(&c.select(is_hidden, 0.0, c.softmax(&scores, 3)?)?, &v)
    })?;
    if c.arg(0)?.rank() == 4 {
        return Ok(y);
    }
    let y = c.swap(&y, 1, 2)?;
    c.splice(&y, 2..4, &[product(&y.shape[2..])?])
}

/// Returns an input as `[B, H, T, D]`.
fn with_heads(c: &Call, x: &Array, attribute: &str) -> Imported<Array> {
    c.attribute(attribute);
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    require(x.rank() == 3, "an input needs three or four axes")?;
    let heads = c.count(attribute, 0)?;
    c.swap(&c.splice(x, 2..3, &[heads.into(), (x.fixed(2)? / heads).into()])?, 1, 2)
}

/// Returns what the mask and causality add to the scores.
fn bias(c: &Call, queries: &Dim, keys: &Dim) -> Imported<Option<Array>> {
    let hidden = Array::from(f32::NEG_INFINITY);
    let given = |mask: &Array| {
        let bias =
            if mask.elem == Elem::Bool { c.select(mask, 0.0, &hidden)? } else { mask.clone() };
        let last = bias.rank().checked_sub(1).ok_or("the mask has no axes")?;
        // A short mask hides the keys after it.
        match SizeExpr::from(keys).minus(&(&bias.shape[last]).into())?.constant() {
            Some(rest @ 1..) if c.opset() >= 24 => {
                padded(c, &bias, last, [0.into(), rest.into()], &hidden)
            }
            _ => Ok(bias),
        }
    };
    let bias = c.optional(3).map(given).transpose()?;
    if !c.flag("is_causal") {
        return Ok(bias);
    }
    let is_later = c.less(0, diagonals(c, queries, keys)?)?;
    c.select(is_later, hidden, bias.unwrap_or(0.0.into())).map(Some)
}
