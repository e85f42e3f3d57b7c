//! What an expression evaluates to.

use std::rc::Rc;
use std::sync::Arc;

use strata_core::{Dim, SizeExpr, Value};

use super::Block;
use super::syntax::LineResult;
use crate::error::excerpt;

const MAX_LIST_DEPTH: usize = 8;
/// Every whole number up to this has an exact `f64`.
const MAX_WHOLE: f64 = (1_u64 << 53) as f64;

/// The value of an expression. Only a tensor is part of the graph; the others are known while it is
/// built.
#[derive(Clone)]
pub(super) enum ExprValue<'a> {
    None,
    Flag(bool),
    Number(f64),
    /// Also a named size.
    Text(Arc<str>),
    /// An expression of named sizes.
    Size(Rc<SizeExpr>),
    List {
        items: Rc<[ExprValue<'a>]>,
        depth: usize,
    },
    Block(&'a Block),
    Tensor(Value),
}

impl<'a> ExprValue<'a> {
    pub fn list(items: Vec<Self>) -> LineResult<Self> {
        let depth_of = |item: &Self| if let Self::List { depth, .. } = item { *depth } else { 0 };
        match 1 + items.iter().map(depth_of).max().unwrap_or(0) {
            depth @ ..=MAX_LIST_DEPTH => Ok(Self::List { items: items.into(), depth }),
            _ => Err(format!("lists nest past the limit of {MAX_LIST_DEPTH} levels")),
        }
    }

    pub fn items(&self) -> LineResult<&[Self]> {
        if let Self::List { items, .. } = self { Ok(items) } else { Err(self.is_not("a list")) }
    }

    pub fn flag(&self) -> LineResult<bool> {
        if let Self::Flag(flag) = self { Ok(*flag) } else { Err(self.is_not("true or false")) }
    }

    pub fn text(&self) -> LineResult<Arc<str>> {
        if let Self::Text(text) = self { Ok(text.clone()) } else { Err(self.is_not("a 'text'")) }
    }

    pub fn number(&self) -> LineResult<f64> {
        if let Self::Number(number) = self { Ok(*number) } else { Err(self.is_not("a number")) }
    }

    pub fn float(&self) -> LineResult<f32> {
        let float = self.number()? as f32;
        if float.is_finite() || !self.number()?.is_finite() {
            Ok(float)
        } else {
            Err(self.is_not("a number that fits an f32"))
        }
    }

    pub fn count(&self) -> LineResult<usize> {
        match self {
            Self::Number(x @ 0.0..=MAX_WHOLE) if x.fract() == 0.0 => Ok(*x as usize),
            _ => Err(self.is_not("a whole number of 0 or more")),
        }
    }

    /// Returns this number as an index below `len`, where -1 is the last.
    pub fn index_below(&self, len: usize) -> LineResult<usize> {
        let number = self.number()?;
        let index = Self::Number(if number < 0.0 { number + len as f64 } else { number }).count();
        let outside = || self.is_not(&format!("a whole number from -{len} to below {len}"));
        index.ok().filter(|&index| index < len).ok_or_else(outside)
    }

    pub fn dim(&self) -> LineResult<Dim> {
        match self {
            Self::Text(name) => Ok(Dim::Named(name.clone())),
            Self::Size(size) => Dim::try_from((**size).clone()).map_err(|error| error.to_string()),
            Self::Tensor(_) => Err(self.is_not("a size (quote one that shares an input's name)")),
            _ => self.count().map(Dim::Fixed),
        }
    }

    /// Returns a size or a whole number as a term of an expression of sizes.
    pub fn size(&self) -> LineResult<SizeExpr> {
        match self {
            Self::Number(x) if x.fract() == 0.0 && x.abs() <= MAX_WHOLE => Ok((*x as i64).into()),
            _ => Ok((&self.dim()?).into()),
        }
    }

    /// Returns the message for a value that is not of the `expected` kind.
    pub fn is_not(&self, expected: &str) -> String {
        let found = match self {
            Self::None => "none".into(),
            Self::Flag(flag) => flag.to_string(),
            Self::Number(number) => excerpt(&number.to_string()),
            Self::Text(text) => format!("'{}'", excerpt(text)),
            Self::Size(size) => format!("the size {}", excerpt(&size.to_string())),
            Self::List { items, .. } => format!("a list of {}", items.len()),
            Self::Block(block) => format!("the block `{}`", block.name),
            Self::Tensor(_) => "a tensor".into(),
        };
        format!("expected {expected}, found {found}")
    }
}

impl From<&Dim> for ExprValue<'_> {
    fn from(dim: &Dim) -> Self {
        match dim {
            Dim::Fixed(len) => Self::Number(*len as f64),
            Dim::Named(name) => Self::Text(name.clone()),
            Dim::Derived(size) => Self::Size(Rc::new((**size).clone())),
        }
    }
}
