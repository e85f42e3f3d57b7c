//! Controls the expert caches of a group's members as one.

use std::path::Path;

use super::queue::Queues;
use crate::offload::{Activity, ExpertCacheControl, Snapshot};
use crate::{Device, Handle, Result};

impl Queues {
    pub(super) fn expert_caches(&self) -> impl Iterator<Item = &dyn ExpertCacheControl> {
        self.shared.members.iter().filter_map(|member| member.expert_cache())
    }

    /// Waits until every member has finished its queued calls, and returns the members.
    fn idle_members(&self) -> Result<impl Iterator<Item = &dyn Device>> {
        self.wait(self.shared.deadline)?;
        Ok(self.shared.members.iter().map(|member| &**member as &dyn Device))
    }
}

impl ExpertCacheControl for Queues {
    fn snapshot(&self) -> Result<Handle> {
        self.idle_members()?.map(Snapshot::of).collect::<Result<Vec<_>>>().map(Handle::new)
    }

    fn restore(&self, snapshot: &Handle) -> Result<()> {
        let mut each = snapshot.get::<Vec<Snapshot>>()?.iter().zip(self.idle_members()?);
        each.try_for_each(|(snapshot, member)| snapshot.restore(member))
    }

    fn activity(&self) -> Activity {
        self.expert_caches().fold(Activity::default(), |sum, cache| sum + cache.activity())
    }

    fn save_profile(&self, path: &Path) -> Result<()> {
        self.idle_members()?.filter_map(|x| x.expert_cache()).try_for_each(|x| x.save_profile(path))
    }
}
