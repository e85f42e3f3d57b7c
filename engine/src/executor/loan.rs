//! Long steps, which borrow their scratch from the expert cache.
//!
//! A long chunk of a prompt needs gigabytes of scratch, and decode needs that memory for experts.
//! So such a bucket keeps only its plan. Its program is loaded when a step needs it, and dropped at
//! the next step in another bucket.

use std::collections::BTreeMap;

use strata_core::{Gate, Place, Plan, members};

use super::program::LoadedProgram;
use crate::{Bucket, Engine, Result};

/// The buckets that borrow memory, and whether any is borrowed now.
#[derive(Default)]
pub(super) struct Loan {
    /// The most rows of a bucket that borrows nothing, if there is a limit.
    pub reserved_rows: Option<usize>,
    /// The plans of the prepared buckets that are larger. Their kernels have passed the gate.
    pub plans: BTreeMap<Bucket, Plan>,
    pub is_taken: bool,
}

impl Loan {
    pub fn new(reserved_rows: Option<usize>) -> Self {
        Self { reserved_rows, ..Self::default() }
    }

    pub fn is_needed_by(&self, bucket: Bucket) -> bool {
        self.reserved_rows.is_some_and(|rows| bucket.rows > rows)
    }
}

impl Engine {
    /// Returns the most tokens of a prompt in a step that borrows nothing.
    pub(crate) fn reserved_chunk(&self) -> usize {
        self.chunk().min(self.loan.reserved_rows.unwrap_or(usize::MAX))
    }

    /// Makes a prepared bucket ready for a step, by borrowing memory or by giving it back.
    pub(crate) fn activate(&mut self, bucket: Bucket) -> Result<()> {
        match self.loan.plans.get(&bucket) {
            None => self.repay(),
            Some(_) if self.programs.contains_key(&bucket) => Ok(()),
            Some(plan) => {
                let plan = plan.clone();
                let gate = std::mem::replace(&mut self.session.options.gate, Gate::Open);
                let loaded = self.load_on_loan(bucket, plan);
                self.session.options.gate = gate;
                loaded
            }
        }
    }

    /// Borrows memory for a plan, and loads it in place of any other program that borrows.
    pub(super) fn load_on_loan(&mut self, bucket: Bucket, plan: Plan) -> Result<()> {
        self.drop_borrowers()?;
        self.loan.is_taken = true;
        let places = plan.places();
        for (index, device) in members(self.device()).iter().enumerate() {
            let Some(cache) = device.expert_cache() else { continue };
            let memory = device.memory_info();
            let is_own = |place: &&Place| {
                matches!(place, Place::Slot(_) | Place::Port(_)) && plan.device_of(**place) == index
            };
            let costs = places.iter().filter(is_own).map(|&x| Ok(memory.cost(plan.bytes(x)?)));
            cache.lend(costs.sum::<Result<u64>>()? as usize)?;
        }
        let program = self.session.load_briefly(plan)?;
        self.loan.plans.entry(bucket).or_insert_with(|| program.plan().clone());
        self.programs.insert(bucket, LoadedProgram::new(program));
        Ok(())
    }

    /// Borrows `bytes` from the first device's expert cache, until the next step.
    pub(crate) fn borrow_on_first_device(&mut self, bytes: usize) -> Result<()> {
        self.drop_borrowers()?;
        self.loan.is_taken = true;
        Ok(members(self.device())[0].expert_cache().map_or(Ok(()), |cache| cache.lend(bytes))?)
    }

    /// Gives the expert cache back any memory that it has lent.
    pub(crate) fn repay(&mut self) -> Result<()> {
        if self.loan.is_taken {
            self.drop_borrowers()?;
            let mut caches = members(self.device()).iter().filter_map(|x| x.expert_cache());
            caches.try_for_each(|cache| cache.reclaim())?;
            self.loan.is_taken = false;
        }
        Ok(())
    }

    /// Frees the programs that have borrowed memory, once the device has finished with them.
    pub(super) fn drop_borrowers(&mut self) -> Result<()> {
        self.drain("a long step")?;
        self.programs.retain(|&bucket, _| !self.loan.is_needed_by(bucket));
        Ok(())
    }
}
