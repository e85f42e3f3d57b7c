//! The expert caches of a group's members, as one.

use std::path::Path;

use super::Group;
use crate::offload::{Activity, ExpertCacheControl, Snapshot};
use crate::{Device, Handle, Result};

impl Group {
    pub(super) fn caches(&self) -> impl Iterator<Item = &dyn ExpertCacheControl> {
        self.queues.shared.members.iter().filter_map(|member| member.expert_cache())
    }

    /// Each member, once its thread has done all that it was told.
    fn idle_members(&self) -> Result<impl Iterator<Item = &dyn Device>> {
        self.wait(self.queues.shared.deadline)?;
        Ok(self.queues.shared.members.iter().map(|member| &**member as &dyn Device))
    }
}

impl ExpertCacheControl for Group {
    fn snapshot(&self) -> Result<Handle> {
        self.idle_members()?.map(Snapshot::of).collect::<Result<Vec<_>>>().map(Handle::new)
    }

    fn restore(&self, snapshot: &Handle) -> Result<()> {
        let mut each = snapshot.get::<Vec<Snapshot>>()?.iter().zip(self.idle_members()?);
        each.try_for_each(|(snapshot, member)| snapshot.restore(member))
    }

    fn activity(&self) -> Activity {
        self.caches().fold(Activity::default(), |sum, cache| sum + cache.activity())
    }

    fn save_profile(&self, path: &Path) -> Result<()> {
        self.idle_members()?.filter_map(|x| x.expert_cache()).try_for_each(|x| x.save_profile(path))
    }
}
