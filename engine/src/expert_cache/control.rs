//! Snapshots, activity counts and usage profiles of the expert cache.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use strata_core::offload::{Activity, ExpertCacheControl, Snapshot};
use strata_core::{Error, Handle, Result, Rounding};

use super::policy::Policy;
use super::profile::ExpertProfile;
use super::stack::ExpertStack;
use super::state::{ExpertCache, Totals};

/// What a snapshot holds: all that decides where later experts run, and the totals.
struct SavedState {
    policies: Vec<(Weak<ExpertStack>, Arc<Policy>)>,
    totals: Totals,
    fallback: Snapshot,
}

impl ExpertCacheControl for ExpertCache {
    fn snapshot(&self) -> Result<Handle> {
        let saved = |weak: &Weak<ExpertStack>| Some((weak.clone(), weak.upgrade()?.policy()));
        let policies = self.state.lock().stacks.iter().filter_map(saved).collect();
        let totals = *self.totals.lock();
        Ok(Handle::new(SavedState {
            policies,
            totals,
            fallback: Snapshot::of(&*self.fallback.device)?,
        }))
    }

    fn restore(&self, snapshot: &Handle) -> Result<()> {
        let SavedState { policies, totals, fallback } = snapshot.get()?;
        let mut state = self.state.lock();
        for (stack, policy) in policies.iter().filter_map(|(weak, x)| Some((weak.upgrade()?, x))) {
            if policy.capacity() != stack.slots() {
                return Err(Error::Input("the expert cache was resized after its snapshot".into()));
            }
            self.sync_slots(&mut state, &stack, policy)?;
        }
        *self.totals.lock() = *totals;
        fallback.restore(&*self.fallback.device)
    }

    fn lend(&self, bytes: usize) -> Result<()> {
        self.in_order(|state| self.lend_slots(state, bytes))
    }

    fn resize(&self, share: f64) -> Result<()> {
        self.in_order(|state| self.resize_slots(state, share))
    }

    fn reclaim(&self) -> Result<()> {
        self.in_order(|state| self.reclaim_slots(state))
    }

    fn offloaded_experts(&self) -> HashMap<usize, Rounding> {
        let (experts, rounding) = self.state.lock().on_fallback.clone();
        // A fallback device that is an expert cache itself has passed some of them on.
        let nested = self
            .fallback
            .device
            .expert_cache()
            .map(ExpertCacheControl::offloaded_experts)
            .unwrap_or_default();
        experts.into_iter().map(|x| (x, nested.get(&x).copied().unwrap_or(rounding))).collect()
    }

    fn activity(&self) -> Activity {
        let Totals { activity: own, busy } = *self.totals.lock();
        let own = Activity { gpu: busy.saturating_sub(own.cpu + own.transfer), ..own };
        // A nested expert cache has counted the experts that it was given by where they ran.
        match self.fallback.device.expert_cache().map(ExpertCacheControl::activity) {
            Some(nested) => Activity { helped: 0, cpu: Duration::ZERO, ..own } + nested,
            None => own,
        }
    }

    fn save_profile(&self, path: &Path) -> Result<()> {
        // The expert caches of other devices add their stacks to the same file.
        let mut profile = ExpertProfile::read(path).unwrap_or_default();
        for stack in self.state.lock().live_stacks() {
            profile.0.insert(stack.fingerprint, stack.policy().usage().clone());
        }
        profile.write(path)
    }
}
