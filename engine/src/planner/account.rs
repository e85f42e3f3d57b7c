//! The breakdown of one memory into named parts.

use std::fmt;

use super::limits::MemoryLimit;
use crate::Bytes;

/// A breakdown of one device's memory, or of RAM, with its limit. Sizes are in bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Account {
    pub name: String,
    /// The limit, or `None` where there is none or it is unknown.
    pub limit: Option<u64>,
    /// Where the limit comes from.
    pub basis: String,
    /// The part of the limit that is kept free.
    pub reserve: u64,
    /// The name and the peak size of each part. Some may be 0.
    pub parts: Vec<(&'static str, u64)>,
}

impl Account {
    pub(super) fn new(name: String, limit: &MemoryLimit, parts: Vec<(&'static str, u64)>) -> Self {
        Self { name, limit: limit.bytes, basis: limit.basis.clone(), reserve: limit.reserve, parts }
    }

    /// Returns the peak that the plan expects.
    pub fn total(&self) -> u64 {
        self.parts.iter().map(|&(_, bytes)| bytes).fold(0, u64::saturating_add)
    }

    /// Returns the size of the part of that name, or 0 if there is none.
    pub fn part(&self, name: &str) -> u64 {
        self.parts.iter().find(|&&(other, _)| other == name).map_or(0, |&(_, bytes)| bytes)
    }

    /// Returns the limit less the reserve, or `u64::MAX` where there is no limit.
    pub(super) fn usable(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.reserve))
    }

    /// Returns the usable bytes that the plan leaves unused.
    pub(super) fn left(&self) -> u64 {
        self.usable().saturating_sub(self.total())
    }

    /// Returns the bytes by which the plan exceeds what is usable.
    pub(super) fn excess(&self) -> u64 {
        self.total().saturating_sub(self.usable())
    }
}

/// Writes the account as a shortfall: what is needed, and what the limit is.
impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = self.parts.iter().filter(|&&(_, bytes)| bytes > 0);
        let parts = Vec::from_iter(parts.map(|&(name, bytes)| format!("{name} {}", Bytes(bytes))));
        let place = if self.name == "RAM" { "of" } else { "on" };
        write!(f, "needs {} {place} {} ({})", Bytes(self.total()), self.name, parts.join(", "))?;
        let Some(limit) = self.limit else { return Ok(()) };
        write!(f, ", but the limit is {} ({})", Bytes(limit), self.basis)?;
        match self.reserve {
            0 => Ok(()),
            reserve => write!(f, " less a reserve of {}", Bytes(reserve)),
        }
    }
}
