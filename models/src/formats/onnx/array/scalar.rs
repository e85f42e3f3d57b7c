//! The types of elements, and the elements of known arrays.

use std::rc::Rc;

use strata_core::{Binary, SizeExpr};

use crate::formats::onnx::{Imported, refuse};

/// What kind of number an array holds. In the graph they are all `f32`.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::formats::onnx) enum Elem {
    Float,
    Bool,
    Int { bits: u32, signed: bool },
}

impl Elem {
    pub const INT64: Self = Self::Int { bits: 64, signed: true };
    pub const INT32: Self = Self::Int { bits: 32, signed: true };
    pub const UINT8: Self = Self::Int { bits: 8, signed: false };
    /// ONNX's number for that type.
    pub const BFLOAT16: i32 = 16;

    /// Returns the kind that one of ONNX's types is, and its bits in a file.
    pub fn of(data_type: i64) -> Imported<(Self, usize)> {
        let int = |bits, signed| Ok((Self::Int { bits, signed }, bits as usize));
        match data_type {
            1 => Ok((Self::Float, 32)),
            10 | 16 => Ok((Self::Float, 16)),
            11 => Ok((Self::Float, 64)),
            9 => Ok((Self::Bool, 8)),
            21 | 22 => int(4, data_type == 22),
            2 | 3 => int(8, data_type == 3),
            4 | 5 => int(16, data_type == 5),
            12 | 6 => int(32, data_type == 6),
            13 | 7 => int(64, data_type == 7),
            8 => refuse("strings are not supported"),
            14 | 15 => refuse("complex numbers are not supported"),
            17..=20 | 23 | 24 | 27 | 28 => refuse("floats of 8 bits or fewer are not supported"),
            _ => refuse(format_args!("the element type {data_type} is not supported")),
        }
    }

    /// Returns the lowest and the highest value of an integer type that floats hold exactly.
    pub fn range(self) -> Option<[f32; 2]> {
        let Self::Int { bits: bits @ ..=16, signed } = self else { return None };
        let lowest = if signed { -(1 << (bits - 1)) } else { 0 };
        Some([lowest as f32, (lowest + (1 << bits) - 1) as f32])
    }
}

/// One element of a known array.
#[derive(Clone)]
pub(in crate::formats::onnx) enum Scalar {
    Float(f32),
    Int(i64),
    /// A whole number that depends on named sizes.
    Size(Rc<SizeExpr>),
}

impl Scalar {
    pub fn number(&self) -> Option<f32> {
        match self {
            Self::Float(x) => Some(*x),
            Self::Int(x) => Some(*x as f32),
            Self::Size(_) => None,
        }
    }

    /// Returns it as a size, if it is whole.
    pub fn size(&self) -> Option<SizeExpr> {
        match self {
            Self::Float(x) => (x.fract() == 0.0).then(|| (*x as i64).into()),
            Self::Int(x) => Some((*x).into()),
            Self::Size(size) => Some((**size).clone()),
        }
    }

    /// Computes an op on whole numbers, if its result is one whatever the named sizes are.
    pub fn combine(&self, op: Binary, other: &Self) -> Option<Self> {
        let [a, b] = [self.size()?, other.size()?];
        // Returns whether `low + gap <= high` at all sizes.
        let is_below = |low: &SizeExpr, high: &SizeExpr, gap: i64| {
            let least = || high.minus(low).ok()?.lowest();
            match low.constant().zip(high.constant()) {
                Some((low, high)) => i128::from(low) + i128::from(gap) <= high.into(),
                None => least().is_some_and(|least| least >= gap),
            }
        };
        let truth = |yes: bool, no: bool| (yes || no).then(|| i64::from(yes).into());
        let result = match op {
            Binary::Add => a.plus(&b).ok(),
            Binary::Sub => a.minus(&b).ok(),
            Binary::Mul => a.times(&b).ok(),
            Binary::Less => truth(is_below(&a, &b, 1), is_below(&b, &a, 0)),
            Binary::Equal => truth(a == b, is_below(&a, &b, 1) || is_below(&b, &a, 1)),
            Binary::Maximum | Binary::Minimum if is_below(&a, &b, 0) => {
                Some(if op == Binary::Maximum { b } else { a })
            }
            Binary::Maximum | Binary::Minimum if is_below(&b, &a, 0) => {
                Some(if op == Binary::Maximum { a } else { b })
            }
            Binary::Pow => {
                a.constant()?.checked_pow(b.constant()?.try_into().ok()?).map(Into::into)
            }
            _ => None,
        };
        result.map(Self::from)
    }

    /// Divides whole numbers, rounding towards zero.
    pub fn quotient(&self, other: &Self) -> Option<Self> {
        let [a, b] = [self.size()?, other.size()?];
        match a.constant().zip(b.constant()) {
            Some((a, b)) => a.checked_div(b).map(Self::Int),
            None if a.lowest()? >= 0 => a.over(&b).ok().map(Self::from),
            None => None,
        }
    }
}

impl From<SizeExpr> for Scalar {
    fn from(size: SizeExpr) -> Self {
        size.constant().map_or_else(|| Self::Size(size.into()), Self::Int)
    }
}
