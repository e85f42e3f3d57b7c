//! `Resize`, as lookups and weighted sums along one axis at a time.

use strata_core::{Dim, SizeExpr, Unary};

use super::super::array::{Array, to_dims};
use super::super::call::Call;
use super::super::{Imported, require};
use super::Single;

/// A share by which a place is nudged before it is rounded, since a GPU's division is not exact.
const NUDGE: f32 = 5e-7;
/// A named size can be scaled by multiples of one over this.
const FINEST_SCALE: i64 = 1024;

pub(super) fn find(op: &str) -> Option<Single> {
    (op == "Resize").then_some(resize)
}

fn resize(c: &Call) -> Imported<Array> {
    require(c.opset() >= 11, "its form before opset 11 is not supported")?;
    let mut x = c.arg(0)?.clone();
    require(!c.flag("antialias"), "`antialias` is not supported")?;
    c.choice("keep_aspect_ratio_policy", &["stretch"])?;
    c.attribute("extrapolation_value");
    let axes = c.axes(usize::MAX, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    let given = |place| c.optional(place).filter(|list| list.shape != [Dim::Fixed(0)]);
    let scales = given(2).map(|scales| scales.numbers("scales")).transpose()?;
    let lens = match &scales {
        Some(scales) => {
            axes.iter().zip(scales).map(|(&x_axis, &by)| scaled(&x.shape[x_axis], by)).collect()
        }
        None => to_dims(given(3).ok_or("it lacks `scales` and `sizes`")?.sizes("sizes")?),
    }?;
    require(lens.len() == axes.len(), "it needs a size or a scale for each axis")?;
    let resizer = Resizer::read(c)?;
    for (place, (axis, len)) in axes.into_iter().zip(lens).enumerate() {
        let scale = scales.as_ref().map(|scales| scales[place]);
        if len != x.shape[axis] || scale.is_some_and(|scale| scale != 1.0) {
            let places = resizer.places(&x.shape[axis], &len, scale)?;
            x = resizer.sample(&x, axis, &places)?;
        }
    }
    Ok(x)
}

fn scaled(len: &Dim, scale: f32) -> Imported<Dim> {
    require(scale > 0.0 && scale < 1e6, "a scale is out of range")?;
    if let Some(len) = len.fixed() {
        return Ok(((len as f32 * scale) as usize).into());
    }
    let steps = scale * FINEST_SCALE as f32;
    require(steps.fract() == 0.0, format_args!("the size {len} cannot be scaled by {scale}"))?;
    Ok(SizeExpr::from(len).times(&(steps as i64).into())?.over(&FINEST_SCALE.into())?.try_into()?)
}

/// The settings of a node.
struct Resizer<'a> {
    c: &'a Call<'a>,
    mode: &'static str,
    mapping: &'static str,
    rounding: &'static str,
    /// The coefficient of the cubic kernel.
    a: f32,
    excludes_outside: bool,
}

impl<'a> Resizer<'a> {
    fn read(c: &'a Call<'a>) -> Imported<Self> {
        let mappings = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"];
        let roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];
        Ok(Self {
            c,
            mode: c.choice("mode", &["nearest", "linear", "cubic"])?,
            mapping: c.choice("coordinate_transformation_mode", &mappings)?,
            rounding: c.choice("nearest_mode", &roundings)?,
            a: c.float("cubic_coeff_a", -0.75),
            excludes_outside: c.flag("exclude_outside"),
        })
    }

    /// Returns where each entry of the result lies in the input.
    fn places(&self, from: &Dim, to: &Dim, scale: Option<f32>) -> Imported<Array> {
        let c = self.c;
        let index = c.iota(to)?;
        let shrunk = |x: Array| match scale {
            Some(scale) => c.div(x, scale),
            None => c.div(c.mul(x, from)?, to),
        };
        let centred = || c.sub(shrunk(c.add(&index, 0.5)?)?, 0.5);
        match self.mapping {
            "half_pixel" => centred(),
            "pytorch_half_pixel" => c.mul(centred()?, c.less(1, to)?),
            "asymmetric" => shrunk(index),
            _ => c.div(c.mul(index, c.sub(from, 1)?)?, c.max(c.sub(to, 1)?, 1)?),
        }
    }

    fn sample(&self, x: &Array, axis: usize, places: &Array) -> Imported<Array> {
        let c = self.c;
        let last = c.sub(&x.shape[axis], 1)?;
        let entries = |ids: &Array| c.take(x, axis, &c.clamp(ids, 0, &last)?);
        if self.mode == "nearest" {
            let nudge = c.mul(c.add(places, 1.0)?, NUDGE)?;
            let shift = if self.rounding.starts_with("round") { 0.5 } else { 0.0 };
            return entries(&match self.rounding {
                "floor" | "round_prefer_ceil" => {
                    c.unary(Unary::Floor, c.add(c.add(places, shift)?, nudge)?)?
                }
                _ => c.ceil(c.sub(c.sub(places, shift)?, nudge)?)?,
            });
        }
        let below = c.unary(Unary::Floor, places)?;
        let [mut sum, mut total] = [0.0, 0.0].map(Array::from);
        for tap in if self.mode == "linear" { 0..2 } else { -1..3 } {
            let ids = c.add(&below, tap)?;
            let mut weight = self.weight(&c.unary(Unary::Abs, c.sub(&ids, places)?)?, tap)?;
            if self.excludes_outside {
                weight = c.select(c.max(c.less(&ids, 0)?, c.less(&last, &ids)?)?, 0.0, weight)?;
            }
            sum = c.add(c.mul(entries(&ids)?, c.along(&weight, axis, x.rank())?)?, sum)?;
            total = c.add(weight, total)?;
        }
        if self.excludes_outside {
            sum = c.div(sum, c.along(&total, axis, x.rank())?)?;
        }
        c.cast(&sum, x.elem)
    }

    /// Returns the weights of one tap, from its distances.
    fn weight(&self, distance: &Array, tap: i64) -> Imported<Array> {
        let Self { c, a, .. } = *self;
        let coefficients = match (self.mode, tap) {
            ("linear", _) => return c.sub(1.0, distance),
            (_, 0 | 1) => [a + 2.0, -a - 3.0, 0.0, 1.0],
            _ => [a, -5.0 * a, 8.0 * a, -4.0 * a],
        };
        let step = |sum, &next: &f32| c.add(c.mul(sum, distance)?, next);
        coefficients[1..].iter().try_fold(Array::from(coefficients[0]), step)
    }
}
