//! Models split over several devices, each of which is one device listed again.

mod families;
mod faults;
#[cfg(all(feature = "mpi", target_os = "linux"))]
mod ranks;
mod shards;

use std::sync::Arc;
use std::time::Duration;

use strata_core::{Device, Group};

fn group(members: impl IntoIterator<Item = Arc<dyn Device>>) -> Arc<dyn Device> {
    Group::of(members.into_iter().collect(), Duration::from_secs(60)).unwrap()
}
