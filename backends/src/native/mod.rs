//! The memory and transfers that CUDA, HIP and Level Zero share, since all three hand out
//! addresses.
//!
//! A driver implements [`NativeGpu`] and [`GpuEvent`]: allocation, copies, two queues, and events
//! that order them. On those, [`NativeAllocation`] owns memory and checks addresses,
//! [`StagingPool`] writes and reads through pinned buffers, and [`WeightUploader`] loads weights
//! and streams experts. [`kernel_cache`] keeps compiled kernels on disk.

#![allow(unsafe_code)]

mod device_staging;
mod driver;
pub(crate) mod kernel_cache;
mod memory;
mod progress;
mod rows;
mod staging;
mod weights;

pub(crate) use self::driver::*;
pub(crate) use self::memory::*;
pub(crate) use self::staging::StagingPool;
pub(crate) use self::weights::{RepackFn, WeightUploader};
