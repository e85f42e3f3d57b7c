//! Arithmetic on named sizes.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Dim, Error, Result, Sizes};

/// The most terms and factors in an expression, nested ones included.
const MAX_PARTS: usize = 128;

/// A whole number that depends on named sizes, such as `batch * ((height + 1) / 2)`.
///
/// It is a sum of products in one normal form, so sizes that were worked out in different ways
/// compare as equal. Arithmetic fails if it overflows, or if the result is too long to be a size.
///
/// ```
/// use strata_core::{Dim, SizeExpr, Sizes};
///
/// let n = SizeExpr::from(&Dim::from("n"));
/// let half = |x: &SizeExpr| x.plus(&1.into())?.over(&2.into());
/// let quarter = half(&half(&n)?)?;
/// assert_eq!(quarter.to_string(), "(n + 3) / 4");
/// assert_eq!(quarter.at(&Sizes::new().with("n", 9))?, 3);
/// # Ok::<(), strata_core::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SizeExpr(BTreeMap<Vec<Factor>, i64>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
enum Factor {
    Name(String),
    /// A division that rounds down. The numerator's coefficients are positive, and below the divisor.
    Quotient(SizeExpr, i64),
}

impl SizeExpr {
    /// Returns the number of elements in a shape.
    pub fn product(shape: &[Dim]) -> Result<Self> {
        shape.iter().try_fold(1.into(), |product: Self, dim| product.times(&dim.into()))
    }

    /// Returns the number, if it depends on no name.
    pub fn constant(&self) -> Option<i64> {
        self.0.keys().all(Vec::is_empty).then(|| self.constant_term())
    }

    pub fn plus(&self, other: &Self) -> Result<Self> {
        Self::sum(self.terms().chain(other.terms()).map(|(term, n)| (term.to_vec(), Some(n))))
    }

    pub fn minus(&self, other: &Self) -> Result<Self> {
        let negated = other.terms().map(|(term, n)| (term.to_vec(), n.checked_neg()));
        Self::sum(self.terms().map(|(term, n)| (term.to_vec(), Some(n))).chain(negated))
    }

    pub fn times(&self, other: &Self) -> Result<Self> {
        Self::sum(self.terms().flat_map(|(a, m)| {
            other.terms().map(move |(b, n)| {
                let mut term = [a, b].concat();
                term.sort();
                (term, m.checked_mul(n))
            })
        }))
    }

    /// Divides by a positive number and rounds down, or by an expression that leaves no remainder.
    pub fn over(&self, divisor: &Self) -> Result<Self> {
        match divisor.constant() {
            Some(divisor @ 1..) => self.over_number(divisor),
            _ => self.exactly_over(divisor).ok_or_else(|| {
                Error::Input(format!("the size {self} cannot be divided by {divisor}"))
            }),
        }
    }

    /// Returns a number that it is never below, given that named sizes are 1 or more.
    pub fn lowest(&self) -> Option<i64> {
        let grows = self.terms().all(|(term, n)| term.is_empty() || n > 0);
        self.evaluate(&|_| Some(1)).filter(|_| grows)
    }

    /// Returns its value at these sizes.
    pub fn at(&self, sizes: &Sizes) -> Result<i64> {
        self.names().into_iter().try_for_each(|name| sizes.of(&name.into()).map(drop))?;
        self.evaluate(&|name| sizes.get(name)?.try_into().ok()).ok_or_else(too_large)
    }

    /// Returns the named sizes that it depends on.
    pub fn names(&self) -> Vec<&str> {
        let factors = self.0.keys().flatten();
        Vec::from_iter(factors.flat_map(|factor| match factor {
            Factor::Name(name) => vec![name.as_str()],
            Factor::Quotient(numerator, _) => numerator.names(),
        }))
    }

    /// Writes it as a formula in which `/` rounds down, with `quote` around each name.
    pub fn formula(&self, quote: &str) -> String {
        let mut text = String::new();
        for (term, n) in self.terms().rev() {
            let is_alone = term.len() == 1 && n == 1;
            let factors = term.iter().map(|factor| match factor {
                Factor::Name(name) => format!("{quote}{name}{quote}"),
                Factor::Quotient(x, by) if is_alone => format!("({}) / {by}", x.formula(quote)),
                Factor::Quotient(x, by) => format!("(({}) / {by})", x.formula(quote)),
            });
            let size = n.unsigned_abs();
            let coefficient = (size != 1 || term.is_empty()).then(|| size.to_string());
            text += match (text.is_empty(), n < 0) {
                (true, false) => "",
                (true, true) => "0 - ",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            text += &Vec::from_iter(coefficient.into_iter().chain(factors)).join(" * ");
        }
        if text.is_empty() { "0".into() } else { text }
    }

    fn terms(&self) -> impl DoubleEndedIterator<Item = (&[Factor], i64)> {
        self.0.iter().map(|(term, &n)| (&term[..], n))
    }

    fn constant_term(&self) -> i64 {
        self.0.get(&Vec::new()).copied().unwrap_or(0)
    }

    /// Collects terms. A coefficient of `None` has overflowed.
    fn sum(terms: impl IntoIterator<Item = (Vec<Factor>, Option<i64>)>) -> Result<Self> {
        let mut sum = Self::default();
        for (term, n) in terms {
            let total = sum.0.entry(term).or_default();
            *total = n.and_then(|n| total.checked_add(n)).ok_or_else(too_large)?;
        }
        sum.0.retain(|_, n| *n != 0);
        if sum.parts() > MAX_PARTS { Err(too_large()) } else { Ok(sum) }
    }

    fn parts(&self) -> usize {
        let of_factor = |factor: &Factor| match factor {
            Factor::Name(_) => 1,
            Factor::Quotient(numerator, _) => 1 + numerator.parts(),
        };
        self.0.len() + self.0.keys().flatten().map(of_factor).sum::<usize>()
    }

    fn over_number(&self, divisor: i64) -> Result<Self> {
        let map = |x: &Self, change: &dyn Fn(i64) -> i64| {
            Self::sum(x.terms().map(|(term, n)| (term.to_vec(), Some(change(n)))))
        };
        let whole = map(self, &|n| n.div_euclid(divisor))?;
        let rest = map(self, &|n| n.rem_euclid(divisor))?;
        let named = rest.terms().filter(|(term, _)| !term.is_empty());
        let common = named.fold(divisor, |common, (_, n)| gcd(common, n));
        let rest = map(&rest, &|n| n / common)?;
        let divisor = divisor / common;
        let named = Vec::from_iter(rest.terms().filter(|(term, _)| !term.is_empty()));
        let quotient = match named[..] {
            [] => Self::default(),
            // (x / a + c) / b is (x + c * a) / (a * b).
            [([Factor::Quotient(x, a)], 1)] => {
                let a = Self::from(*a);
                x.plus(&a.times(&rest.constant_term().into())?)?.over(&a.times(&divisor.into())?)?
            }
            _ => Self::sum([(vec![Factor::Quotient(rest.clone(), divisor)], Some(1))])?,
        };
        whole.plus(&quotient)
    }

    /// Does the long division of polynomials.
    fn exactly_over(&self, divisor: &Self) -> Option<Self> {
        let leading = |x: &Self| {
            x.terms()
                .max_by_key(|&(term, _)| (term.len(), term))
                .map(|(term, n)| (term.to_vec(), n))
        };
        let (factors, by) = leading(divisor)?;
        let mut rest = self.clone();
        let mut quotient = Self::default();
        while let Some((mut term, n)) = leading(&rest) {
            for factor in &factors {
                term.remove(term.iter().position(|other| other == factor)?);
            }
            let part = Self::sum([(term, n.checked_div(by).filter(|x| x * by == n))]).ok()?;
            rest = rest.minus(&part.times(divisor).ok()?).ok()?;
            quotient = quotient.plus(&part).ok()?;
        }
        Some(quotient)
    }

    fn evaluate(&self, size: &dyn Fn(&str) -> Option<i64>) -> Option<i64> {
        self.terms().try_fold(0_i64, |sum, (term, n)| {
            sum.checked_add(term.iter().try_fold(n, |product, factor| {
                product.checked_mul(match factor {
                    Factor::Name(name) => size(name)?,
                    Factor::Quotient(x, by) => x.evaluate(size)?.checked_div_euclid(*by)?,
                })
            })?)
        })
    }
}

impl From<i64> for SizeExpr {
    fn from(number: i64) -> Self {
        Self(BTreeMap::from_iter((number != 0).then_some((Vec::new(), number))))
    }
}

impl From<&Dim> for SizeExpr {
    fn from(dim: &Dim) -> Self {
        match dim {
            Dim::Fixed(len) => i64::try_from(*len).unwrap_or(i64::MAX).into(),
            Dim::Named(name) => Self([(vec![Factor::Name(name.to_string())], 1)].into()),
            Dim::Derived(size) => (**size).clone(),
        }
    }
}

impl TryFrom<SizeExpr> for Dim {
    type Error = Error;

    /// Fails for a negative number.
    fn try_from(size: SizeExpr) -> Result<Self> {
        if let Some(len) = size.constant() {
            let negative = |_| Error::Input(format!("a size cannot be {len}"));
            return usize::try_from(len).map(Self::Fixed).map_err(negative);
        }
        if let [([Factor::Name(name)], 1)] = Vec::from_iter(size.terms())[..] {
            return Ok(name.as_str().into());
        }
        Ok(Self::Derived(size.into()))
    }
}

impl fmt::Display for SizeExpr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.formula(""))
    }
}

fn too_large() -> Error {
    Error::Input("a size is too large, or its formula too long".into())
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
