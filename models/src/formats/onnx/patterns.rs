//! Recognizes attention, norms and activations that an exporter has spelled out.
//!
//! Each pattern is matched backwards from its last node, and gives that node's result anew. The
//! nodes in between stay in the graph only if something else reads them.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use strata_core::{Dim, Norm, Unary};

use super::array::{Array, Elem};
use super::call::{Call, axis_below};
use super::file::Node;
use super::import::Importer;

/// How far a constant may be from its true value, which allows for f16.
const TOLERANCE: f32 = 5e-4;
/// A score that is replaced with less than this might as well have it added.
const MASKED: f32 = -1e30;
/// How many factors and masks may lie between the scores' product and their softmax.
const MAX_SCORE_OPS: usize = 5;

/// Returns the result of `node` from one op, if it ends a pattern.
pub(super) fn recognize<'a>(importer: &Importer<'a>, node: &'a Node) -> Option<Array> {
    let matcher = Matcher(importer);
    match node.op.as_str() {
        "MatMul" => matcher.attention(node),
        "Mul" | "Div" => matcher.activation(node).or_else(|| matcher.norm(node)),
        _ => None,
    }
}

/// A graph whose values are followed back by name.
struct Matcher<'i, 'a>(&'i Importer<'a>);

/// The input of a softmax: `scale * q k + bias`.
struct Scores<'a> {
    factors: [&'a str; 2],
    scale: f32,
    bias: Option<Array>,
}

impl<'a> Matcher<'_, 'a> {
    fn inputs<const N: usize>(&self, node: &'a Node) -> Option<[&'a str; N]> {
        let inputs: &[String; N] = node.inputs.first_chunk()?;
        Some(inputs.each_ref().map(|name| self.0.original(name)))
    }

    /// Returns the first inputs of the node that gives `name`, if its op is `op`.
    fn from<const N: usize>(&self, op: &str, name: &'a str) -> Option<[&'a str; N]> {
        self.inputs(self.0.producer(name, op)?)
    }

    fn array(&self, name: &str) -> Option<&Array> {
        self.0.values.get(name).filter(|x| x.elem == Elem::Float)
    }

    fn number(&self, name: &str) -> Option<f32> {
        self.0.values.get(name)?.number()
    }

    /// Returns the number and the other input of an `op` whose inputs may come in either order.
    fn with_number(&self, op: &str, name: &'a str) -> Option<(f32, &'a str)> {
        either(self.from(op, name)?, |a, b| Some((self.number(a)?, b)))
    }

    /// Returns the number and the value whose product is `name`.
    fn scaled(&self, name: &'a str) -> Option<(f32, &'a str)> {
        let divided =
            || self.from("Div", name).and_then(|[x, by]| Some((self.number(by)?.recip(), x)));
        self.with_number("Mul", name).or_else(divided)
    }

    /// Returns the value that `name` is about `factor` times.
    fn times(&self, factor: f32, name: &'a str) -> Option<&'a str> {
        self.scaled(name).filter(|(found, _)| (found / factor - 1.0).abs() < TOLERANCE).map(|x| x.1)
    }

    /// Returns the value that `name` is the square or the cube of.
    fn base(&self, power: f32, name: &'a str) -> Option<&'a str> {
        if let Some([x, exponent]) = self.from("Pow", name) {
            return (self.number(exponent)? == power).then_some(x);
        }
        let rest = |name| if power == 2.0 { Some(name) } else { self.base(power - 1.0, name) };
        either(self.from("Mul", name)?, |x, other| (rest(other)? == x).then_some(x))
    }

    /// Matches `x sigmoid(x)`, and `x (1 + erf(..)) / 2` or its form with tanh, in any grouping.
    fn activation(&self, node: &'a Node) -> Option<Array> {
        let [a, b] = self.inputs(node)?;
        let gated = |x: &'a str, gate: &'a str| self.gelu_gate(gate).filter(|found| found.1 == x);
        let halved = |x: &'a str, other: &'a str| {
            let of_x = || gated(self.times(0.5, x)?, other);
            let of_both =
                || either(self.from("Mul", other)?, gated).filter(|_| self.number(x) == Some(0.5));
            gated(x, self.times(0.5, other).unwrap_or_default()).or_else(of_x).or_else(of_both)
        };
        let silu =
            |x: &'a str, gate| (self.from("Sigmoid", gate)? == [x]).then_some((Unary::Silu, x));
        let (op, x) = match node.op.as_str() {
            "Mul" => either([a, b], silu).or_else(|| either([a, b], halved))?,
            _ => either(self.from("Mul", a)?, gated).filter(|_| self.number(b) == Some(2.0))?,
        };
        self.0.g.unary(op, self.array(x)?).ok()
    }

    /// Matches `1 + erf(x / sqrt(2))` or its approximation, and returns the kind of GELU and `x`.
    fn gelu_gate(&self, name: &'a str) -> Option<(Unary, &'a str)> {
        let (_, curve) = self.with_number("Add", name).filter(|(one, _)| *one == 1.0)?;
        if let Some([inner]) = self.from("Erf", curve) {
            return Some((Unary::Gelu, self.times(FRAC_1_SQRT_2, inner)?));
        }
        let [inner] = self.from("Tanh", curve)?;
        either(self.from("Add", self.times(FRAC_2_PI.sqrt(), inner)?)?, |x, cubic| {
            (self.base(3.0, self.times(0.044715, cubic)?)? == x).then_some((Unary::GeluTanh, x))
        })
    }

    /// Matches `d / sqrt(mean(d^2) + eps)` over the last axis, where `d` may be `x - mean(x)`.
    fn norm(&self, node: &'a Node) -> Option<Array> {
        let inverse = |name| match self.from("Div", name) {
            Some([one, root]) if self.number(one) == Some(1.0) => Some(root),
            _ => self.from("Reciprocal", name).map(|[root]| root),
        };
        let quotient = |d: &'a str, root: &'a str| {
            let [sum] = self.from("Sqrt", root)?;
            let (eps, variance) = self.with_number("Add", sum)?;
            (self.base(2.0, self.averaged(variance)?)? == d).then_some((d, eps))
        };
        let [a, b] = self.inputs(node)?;
        let (d, eps) = match node.op.as_str() {
            "Div" => quotient(a, b)?,
            _ => either([a, b], |d, factor| quotient(d, inverse(factor)?))?,
        };
        let (kind, x) = match self.from("Sub", d) {
            Some([x, mean]) if self.averaged(mean) == Some(x) => (Norm::Layer, x),
            _ => (Norm::Rms, d),
        };
        let x = self.array(x)?;
        self.0.g.norm(kind, x, x.rank() - 1, eps, None).ok()
    }

    /// Returns the value whose mean along the last axis is `name`.
    fn averaged(&self, name: &'a str) -> Option<&'a str> {
        let [x] = self.from("ReduceMean", name)?;
        let (_, rows) = self.array(x)?.shape.split_last()?;
        (self.array(name)?.shape == [rows, &[Dim::Fixed(1)]].concat()).then_some(x)
    }

    /// Matches `softmax(scores) v`.
    fn attention(&self, node: &'a Node) -> Option<Array> {
        let g = &self.0.g;
        let [mut weights, v] = self.inputs(node)?;
        // PyTorch turns the NaN of a row that sees no key into zeros, as the fused op does.
        if let Some([is_nan, zero, kept]) = self.from("Where", weights) {
            let is_guard = self.from("IsNaN", is_nan)? == [kept] && self.number(zero)? == 0.0;
            weights = is_guard.then_some(kept)?;
        }
        let softmax = self.0.producer(weights, "Softmax")?;
        let rank = self.array(weights)?.rank();
        let axis = Call::new(self.0, softmax).int("axis", if self.0.opset < 13 { 1 } else { -1 });
        (axis_below(axis, rank).ok()? + 1 == rank).then_some(())?;

        let [logits] = self.inputs(softmax)?;
        let Scores { factors, mut scale, bias } = self.scores(logits, MAX_SCORE_OPS)?;
        let [q, k] = factors.map(|name| {
            let (factor, name) = self.scaled(name).unwrap_or((1.0, name));
            scale *= factor;
            name
        });
        let [q, k, v] = [self.array(q)?.clone(), self.keys(k)?, self.array(v)?.clone()];
        if rank == 4 {
            return g.attention([&q, &k, &v], bias.as_ref(), scale).ok();
        }
        // Without an axis of heads, each entry of the batch is one head.
        let with_head =
            |x: &Array| g.splice(x, x.rank().checked_sub(2)?..x.rank() - 2, &[1.into()]).ok();
        let bias = match bias {
            Some(bias) if bias.rank() > 2 => Some(with_head(&bias)?),
            bias => bias,
        };
        let y =
            g.attention([&with_head(&q)?, &with_head(&k)?, &with_head(&v)?], bias.as_ref(), scale);
        g.splice(&y.ok()?, 1..2, &[]).ok()
    }

    /// Returns the keys that `name` is the transpose of.
    fn keys(&self, name: &'a str) -> Option<Array> {
        let transposed = self.array(name)?;
        let last = transposed.rank().checked_sub(1)?;
        let keys = self.0.g.swap(transposed, last.checked_sub(1)?, last).ok()?;
        // PyTorch merges the batch and the heads to transpose them, which would take a copy.
        let unmerged = || {
            let [swapped] = self.from("Reshape", name)?;
            let node = self.0.producer(swapped, "Transpose")?;
            let [merged] = self.inputs(node)?;
            let [original] = self.from("Reshape", merged)?;
            let is_swap = Call::new(self.0, node).ints("perm")? == [0, 2, 1]
                && keys.shape.ends_with(self.array(merged)?.shape.get(1..)?);
            self.array(original).filter(|x| is_swap && x.shape == keys.shape).cloned()
        };
        unmerged().or(Some(keys))
    }

    fn scores(&self, name: &'a str, depth: usize) -> Option<Scores<'a>> {
        let g = &self.0.g;
        if let Some(factors) = self.from("MatMul", name) {
            return Some(Scores { factors, scale: 1.0, bias: None });
        }
        let inner = |name| self.scores(name, depth.checked_sub(1)?);
        if let Some((factor, name)) = self.scaled(name).filter(|(factor, _)| *factor > 0.0) {
            let Scores { factors, scale, bias } = inner(name)?;
            let bias = bias.map(|bias| g.mul(bias, factor)).transpose().ok()?;
            return Some(Scores { factors, scale: scale * factor, bias });
        }
        if let Some([condition, a, b]) = self.from("Where", name) {
            let condition = self.0.values.get(condition)?;
            let fill = |name| self.number(name).filter(|&fill| fill < MASKED);
            let scores = inner(if fill(a).is_some() { b } else { a })?;
            let kept = scores.bias.clone().unwrap_or(0.0.into());
            let bias = match fill(a) {
                Some(fill) => g.select(condition, fill, kept),
                None => g.select(condition, kept, fill(b)?),
            };
            return Some(Scores { bias: Some(bias.ok()?), ..scores });
        }
        either(self.from("Add", name)?, |name, term| {
            let scores = inner(name)?;
            let term = self.array(term)?;
            let bias = scores.bias.as_ref().map_or(Ok(term.clone()), |bias| g.add(bias, term));
            Some(Scores { bias: Some(bias.ok()?), ..scores })
        })
    }
}

/// Tries `matches` on a pair in both orders.
fn either<'a, T>(
    [a, b]: [&'a str; 2],
    matches: impl Fn(&'a str, &'a str) -> Option<T>,
) -> Option<T> {
    matches(a, b).or_else(|| matches(b, a))
}
