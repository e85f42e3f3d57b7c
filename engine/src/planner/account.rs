use std::fmt;

use super::limits::Limit;
use crate::Bytes;

/// How one memory is divided: a device's, or RAM. Sizes are in bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Account {
    pub name: String,
    /// `None` if nothing limits it, or nothing tells.
    pub limit: Option<u64>,
    /// Where the limit comes from.
    pub basis: String,
    /// The part of the limit that is kept free.
    pub reserve: u64,
    /// What it holds at the most, by name. Some may be 0.
    pub parts: Vec<(&'static str, u64)>,
}

impl Account {
    pub(super) fn new(name: String, limit: &Limit, parts: Vec<(&'static str, u64)>) -> Self {
        Self { name, limit: limit.bytes, basis: limit.basis.clone(), reserve: limit.reserve, parts }
    }

    /// The peak that the plan expects.
    pub fn total(&self) -> u64 {
        self.parts.iter().map(|&(_, bytes)| bytes).fold(0, u64::saturating_add)
    }

    /// The size of the part of that name.
    pub fn part(&self, name: &str) -> u64 {
        self.parts.iter().find(|&&(other, _)| other == name).map_or(0, |&(_, bytes)| bytes)
    }

    pub(super) fn usable(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.reserve))
    }

    pub(super) fn left(&self) -> u64 {
        self.usable().saturating_sub(self.total())
    }

    pub(super) fn excess(&self) -> u64 {
        self.total().saturating_sub(self.usable())
    }
}

/// As a shortfall: what it needs, and what it has.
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
