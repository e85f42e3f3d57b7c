//! One node's inputs and attributes, as the translation of its op reads them.

use std::cell::Cell;
use std::ops::Deref;

use strata_core::SizeExpr;

use super::array::{Array, Emitter};
use super::file::Node;
use super::import::Importer;
use super::{Imported, Refusal, proto, refuse, require};
use crate::error::excerpt;

/// Attributes that change nothing here: they are about training, or about types that are refused,
/// or allow less precision than we use.
const IGNORED: [&str; 8] = [
    "accuracy_level",
    "momentum",
    "round_mode",
    "saturate",
    "seed",
    "softmax_precision",
    "stash_type",
    "storage_order",
];

/// A node that is being translated. It stands in for the [`Emitter`] too.
pub(super) struct Call<'a> {
    importer: &'a Importer<'a>,
    pub node: &'a Node,
    /// A bit for each attribute that has been read.
    read: Cell<u64>,
}

impl Deref for Call<'_> {
    type Target = Emitter;

    fn deref(&self) -> &Emitter {
        &self.importer.g
    }
}

impl<'a> Call<'a> {
    pub fn new(importer: &'a Importer<'a>, node: &'a Node) -> Self {
        Self { importer, node, read: Cell::new(0) }
    }

    pub fn opset(&self) -> i64 {
        self.importer.opset
    }

    pub fn optional(&self, place: usize) -> Option<&'a Array> {
        let name = self.node.inputs.get(place).filter(|name| !name.is_empty())?;
        self.importer.values.get(name.as_str())
    }

    pub fn arg(&self, place: usize) -> Imported<&'a Array> {
        self.optional(place).ok_or_else(|| Refusal(format!("it lacks input {}", place + 1)))
    }

    pub fn args(&self) -> Imported<Vec<&'a Array>> {
        (0..self.node.inputs.len().max(1)).map(|place| self.arg(place)).collect()
    }

    pub fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        let place = self.node.attributes.iter().position(|attribute| attribute.name == name)?;
        self.read.set(self.read.get() | 1 << place);
        Some(&self.node.attributes[place])
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.int)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    /// Returns an attribute that must be 1 or more.
    pub fn count(&self, name: &str, default: i64) -> Imported<usize> {
        let count = self.int(name, default);
        require((1..1 << 31).contains(&count), format_args!("`{name}` cannot be {count}"))?;
        Ok(count as usize)
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.attribute(name).map_or(default, |attribute| attribute.float)
    }

    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    /// Returns an attribute that must be one of `choices`, of which the first is the default.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Imported<&'static str> {
        let Some(attribute) = self.attribute(name) else { return Ok(choices[0]) };
        let text = String::from_utf8_lossy(&attribute.text);
        let unknown = || Refusal(format!("`{name}` = {} is not supported", excerpt(&text)));
        choices.iter().copied().find(|choice| *choice == text).ok_or_else(unknown)
    }

    /// Returns the attribute `axis` as an axis of `x`.
    pub fn axis(&self, x: &Array, default: i64) -> Imported<usize> {
        axis_below(self.int("axis", default), x.rank())
    }

    /// Returns a list that is an attribute in older opsets, and an input in newer ones.
    pub fn list(&self, name: &str, place: usize) -> Imported<Option<Vec<SizeExpr>>> {
        match self.ints(name) {
            Some(ints) => Ok(Some(ints.iter().map(|&x| x.into()).collect())),
            None => self.optional(place).map(|list| list.sizes(name)).transpose(),
        }
    }

    /// Returns such a list of distinct axes below `rank`.
    pub fn axes(&self, place: usize, rank: usize) -> Imported<Option<Vec<usize>>> {
        self.list("axes", place)?.map(|axes| distinct_axes(&axes, rank)).transpose()
    }

    /// Refuses an attribute that the translation did not read, since it may change the result.
    pub fn check_attributes(&self) -> Imported<()> {
        for (place, proto::Attribute { name, .. }) in self.node.attributes.iter().enumerate() {
            let is_known = self.read.get() >> place & 1 == 1 || IGNORED.contains(&name.as_str());
            require(is_known, format_args!("the attribute `{}` is not supported", excerpt(name)))?;
        }
        Ok(())
    }
}

/// Returns an axis that may count from the end.
pub(super) fn axis_below(axis: i64, rank: usize) -> Imported<usize> {
    match usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }) {
        Ok(axis) if axis < rank => Ok(axis),
        _ => refuse(format_args!("there is no axis {axis} among {rank}")),
    }
}

pub(super) fn distinct_axes(axes: &[SizeExpr], rank: usize) -> Imported<Vec<usize>> {
    let mut found = Vec::new();
    for axis in axes {
        let axis = axis_below(axis.constant().ok_or("an axis depends on a size")?, rank)?;
        require(!found.contains(&axis), format_args!("it names axis {axis} twice"))?;
        found.push(axis);
    }
    Ok(found)
}
